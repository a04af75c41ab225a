"""W, its score and its curvature for one set of data, as functions of the flat vector."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.ir import derivatives, jets, map_reduce
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term
from jaxmle.objective.plan import INVALID, Plan
from jaxmle.solver.arrays import take
from jaxmle.solver.records import QuadraticModel, as_model

MOST_UNSUMMED = 4096
WORKING_ELEMENTS = 2**23  # in one array of derivatives from JAX's own transforms
OVERLAP = -2  # the key, among the values of a block, of how many rows the previous block also had
# The key, among prepared values, of (i, n, thinning, stage): sum only the i-th of n shares of the
# blocks, for one thread. With a thinning above 1, sum only that fraction of them, and scale it up.
# Several threads must meet after each of a plan's stages that has blocks. So each call sums and
# returns one stage, counted from the end, and finds rows for earlier ones under the key FINISHED.
SHARE, FINISHED = -3, -4

Choice = Callable[[Term], bool]


def rows_key(cut: int) -> int:
    """The key, among prepared values, of the array that a block's variable is cut from."""
    return FINISHED - 1 - cut


def _every(term: Term) -> bool:
    return True


class Objective:
    """`prepared` is what `Plan.prepare` made of the data."""

    def __init__(self, plan: Plan, prepared: Values) -> None:
        self.plan, self.likelihood, self.prepared = plan, plan.likelihood, prepared

    def evaluate(self, x: Array, variables: Sequence[int], block: Values | None = None) -> Values:
        """Some variables of the program, and all that was known before."""
        known = self._known(x) | (block or {})
        return known | dict(zip(variables, self.plan.program.run(known, variables), strict=True))

    def observed(self, x: Array, term: Term) -> tuple[Array, Distribution]:
        """What a term from `observe` was given."""
        assert term.value is not None
        values = self.evaluate(x, [term.value, *term.parameters])
        return values[term.value], term.distribution([values[v] for v in term.parameters])

    def value(self, x: Array) -> Array:
        def of_block(part: Part[Term], block: Values) -> Array:
            part = part._replace(terms=list(part.columns or part.terms))
            return self._summands(part, shared | block, x)[0].sum()

        shared = self.evaluate(x, self.plan.stages[-1].outside_blocks)
        return self._checked(self.total(of_block))

    def value_grad_hessian(
        self, x: Array, exact: Array | bool = True, basis: Array | None = None
    ) -> QuadraticModel:
        """Where `exact` is false, terms with a closed form give their expected information.

        With a square `basis`, it is `expand_along` in the quickest way.
        """
        if not (self.plan.jets if basis is None else self.plan.jets_along_basis):
            return self._by_transforms(x, basis, exact, _every)
        plan, known, seeds, models = self.plan, self._known(x), self._seeds(x.dtype, basis), []
        for number, stage in enumerate(plan.stages, -len(plan.stages)):
            shared = stage.outside_blocks
            known, seeds = jets.propagate(plan.program, known, seeds, plan.active, shared)
            sums = (self._sum_jets(part, known, seeds, exact, number) for part in stage.parts)
            models.append(model := functools.reduce(_add, sums))
            if stage.variable is not None:
                if FINISHED in self.prepared:
                    model = _add(model, take(as_model(self.prepared[FINISHED], len(x)), number))
                reached = jets.keys_reaching(plan.program, stage.summed, known, seeds)
                known[stage.variable], seeds[stage.variable] = model.value, _as_jet(model, reached)
        if len(models) > 1 and SHARE in self.prepared:
            model = jax.tree.map(lambda *each: jnp.stack(each)[self.prepared[SHARE][-1]], *models)
        return model._replace(value=self._checked(model.value))

    def expand_along(
        self, x: Array, basis: Array, exact: Array | bool = True, chosen: Choice = _every
    ) -> QuadraticModel:
        """`value_grad_hessian` of z -> W(x + basis @ z) at z = 0, for the chosen terms."""
        return self._by_transforms(x, basis, exact, chosen)

    def along_pair(self, x: Array, u: Array, v: Array, exact: Array | bool) -> Array:
        """`derivatives.along_pair` of W. The model must allow forward mode."""

        def of_block(part: Part[Term], block: Values) -> Array:
            return derivatives.along_pair(lambda x: self._summands(part, block, x, exact), x, u, v)

        return self._checked(self.total(of_block))

    def _by_transforms(
        self, x: Array, basis: Array | None, exact: Array | bool, chosen: Choice
    ) -> QuadraticModel:
        def expand(part: Part[Term], block: Values) -> tuple[Array, Array, Array]:
            elements = self.likelihood.largest * (part.block or 1) // (part.length or 1)
            return derivatives.expansion(
                lambda x: self._summands(part, block, x, exact),
                x,
                self.plan.forward,
                max(1, WORKING_ELEMENTS // max(elements, len(x))),
                basis,
            )

        value, score, hessian = self.total(expand, chosen)
        return QuadraticModel(self._checked(value), score, -hessian)

    def total[Tree](
        self, function: Callable[[Part[Term], Values], Tree], chosen: Choice = _every
    ) -> Tree:
        """The sum, over all blocks of the chosen terms, of a function that returns arrays."""
        names = {(term.name, term.observations) for term in self.likelihood.terms if chosen(term)}
        parts = [
            part._replace(terms=[t for t in part.terms if (t.name, t.observations) in names])
            for part in self.plan.parts
        ]

        def summed(part: Part[Term]) -> Tree:
            return self._over_blocks(part, lambda block, _: (function(part, block), None), None)

        return functools.reduce(_add, (summed(part) for part in parts if part.terms))

    def _sum_jets(
        self,
        part: Part[Term],
        known: Values,
        seeds: dict[int, jets.Jet],
        exact: Array | bool,
        stage: int,
    ) -> QuadraticModel:
        initial, before, after = ([carry[i] for carry in part.carries] for i in range(3))
        every = jets.dense(jets.keys_reaching(self.plan.program, initial + after, known, seeds))

        def step(block: Values, state: list[jets.Dual]) -> tuple[QuadraticModel, list[jets.Dual]]:
            values, found = (
                {v: dual[i] for v, dual in zip(before, state, strict=True)} for i in (0, 1)
            )
            model, state = self._by_jets(known | block | values, seeds | found, exact, part)
            return model, jets.filled(state, every)

        start = jets.filled([(known[v], seeds.get(v, jets.CONSTANT)) for v in initial], every)
        return self._over_blocks(part, step, start, stage)

    def _over_blocks[Tree, State](
        self,
        part: Part[Term],
        step: Callable[[Values, State], tuple[Tree, State]],
        state: State,
        stage: int = -1,
    ) -> Tree:
        """The sum of the first result of `step`. The second goes on to the next block."""
        share = self.prepared.get(SHARE)
        if not part.block:
            sums, _ = step({}, state)
            if share is None or stage < -1:  # every thread needs the whole of an inner sum
                return sums
            return jax.tree.map(lambda a: jnp.where(share[0], 0, a), sums)

        one = jax.jit(lambda number, state: step(self._block(part, number), state))

        def add(number: Array, both: tuple[Tree, State]) -> tuple[Tree, State]:
            sums, state = one(number, both[1])
            return _add(both[0], sums), state

        zero = np.zeros((), jax.dtypes.canonicalize_dtype(int))
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, zero, state)[0]), state
        if share is None:
            return lax.fori_loop(zero, zero + part.blocks(), add, start)[0]
        thread, threads, thinning, turn = share.astype(zero.dtype)
        count = part.blocks(thinning)
        wanted = jnp.where((turn == stage) | (threads == 1), count, 0)
        ends = wanted * thread // threads, wanted * (thread + 1) // threads
        if part.carries:  # one thread takes all
            ends = 0 * wanted, jnp.where(thread, 0, wanted)
        sums, _ = lax.fori_loop(*ends, add, start)
        scale = jnp.where(thinning > 1, part.length / (count * part.block), 1)
        return jax.tree.map(lambda a: a * scale.astype(a.dtype), sums)

    def _block(self, part: Part[Term], number: Array) -> Values:
        """The last block reaches back, so that all have one size."""
        first = number * part.block
        start = jnp.minimum(first, part.length - part.block)
        place = part.length - part.block - start if part.backwards else start
        block: Values = {OVERLAP: first - start} if part.length % part.block else {}
        for variable, (whole, axis) in part.cuts.items():
            array = self.prepared[rows_key(variable) if SHARE in self.prepared else whole]
            rows = lax.dynamic_slice_in_dim(
                array, place, part.block, axis, allow_negative_indices=False
            )
            rows = jnp.flip(rows, axis) if part.backwards else rows
            # The state is ready for the first new row, so the repeated ones go to the end.
            is_rolled = part.carries and OVERLAP in block
            block[variable] = jnp.roll(rows, start - first, axis) if is_rolled else rows
        return block

    def _known(self, x: Array) -> Values:
        likelihood = self.likelihood
        variables = likelihood.program.inputs[: len(likelihood.layout.slots)]
        arrays = likelihood.layout.unpack(x, [self.prepared.get(v) for v in variables])
        return self.prepared | dict(zip(variables, arrays, strict=True))

    def _checked(self, value: Array) -> Array:
        invalid = self.prepared.get(INVALID)
        return value if invalid is None else value + invalid

    def _summands(
        self, part: Part[Term], block: Values, x: Array, exact: Array | bool = True
    ) -> tuple[Array, Array]:
        """Of W, and of a function with W's Hessian or, if not `exact`, minus the information."""
        terms = [t._replace(information=()) if exact is True else t for t in part.terms]
        values = self.evaluate(x, [v for term in terms for v in term.summed_variables()], block)

        def summed(exact: Array | bool) -> Array:
            arrays = [counted(part, t, values, [_stand_in(t, values, exact)])[0] for t in terms]
            # Left unsummed, a few rows share one sum with their derivatives, and compile sooner.
            if len(arrays) == 1 and arrays[0].size <= MOST_UNSUMMED:
                return arrays[0]
            return functools.reduce(jnp.add, (lax.reduce_sum(a, range(a.ndim)) for a in arrays))

        value = summed(True)
        return value, summed(exact) if any(term.information for term in terms) else value

    def _seeds(self, dtype: np.dtype, basis: Array | None) -> dict[int, jets.Jet]:
        likelihood, seeds = self.likelihood, {}
        for variable, (slot, free, span) in zip(
            likelihood.program.inputs, likelihood.layout.spans(), strict=False
        ):
            units = (np.eye(1, math.prod(slot.shape), k, dtype).reshape(slot.shape) for k in free)
            first: jets.First = dict(enumerate(units, span.start))
            if basis is not None and first:
                first = dict(
                    enumerate(jnp.tensordot(basis[span].T, np.stack([*first.values()]), 1))
                )
            seeds[variable] = jets.Jet(first, {})
        return seeds

    def _by_jets(
        self, known: Values, seeds: dict[int, jets.Jet], exact: Array | bool, part: Part[Term]
    ) -> tuple[QuadraticModel, list[jets.Dual]]:
        """The sums over one block, and the state after it."""
        plan, size = self.plan, self.likelihood.layout.size
        after = [carry.after for carry in part.carries]
        known, seeds = jets.propagate(plan.program, known, seeds, plan.active, after)
        terms = [t._replace(information=()) if exact is True else t for t in part.columns]
        wanted = [v for term in terms for v in term.summed_variables()]
        # The choice between the two curvatures is then made once, not for each pair of parameters.
        means = [v for term in terms for _, v in term.information]

        products: list[Array] = []

        def summands() -> map_reduce.Groups:
            values, found, middle = jets.propagate_via(
                means, plan.program, known, seeds, plan.active, wanted
            )
            # Terms of one shape are summed in one loop, so what they share is computed once.
            alike = collections.defaultdict(list)
            for term in terms:
                first, second = _outer_jet(term, values, found, exact)
                for key, (slopes, _) in middle.items():
                    if plan.on_cpu and len(slopes) >= jets.MANY_SLOPES and (key, key) in second:
                        bend = jnp.broadcast_to(second.pop((key, key)), values[term.rows].shape)
                        (weights,) = counted(part, term, values, [-bend])
                        products.append(_weighted_products(weights, slopes, size))
                rows = _rows(part, term, values, jets.Jet(first, second), middle, exact)
                alike[plan.program.shape(term.rows)].append(rows)
            return [collections.OrderedDict(jets.added(rows)) for rows in alike.values()]

        if plan.on_cpu:
            summed = _sum_together if part.block else _sum_in_two
            sums = jets.added(
                dict(zip(rows, summed(list(rows.values())), strict=True)) for rows in summands()
            )
        else:
            sums = jets.added(map_reduce.sums_of(summands))
        zero = jnp.zeros_like(sums["value"])
        rows = [[sums.get((max(i, j), min(i, j)), zero) for j in range(size)] for i in range(size)]
        score = [sums.get(i, zero) for i in range(size)]
        curvature = functools.reduce(jnp.add, products, jnp.stack(list(map(jnp.stack, rows))))
        state = [(known[v], seeds.get(v, jets.CONSTANT)) for v in after]
        return QuadraticModel(sums["value"], jnp.stack(score), curvature), state


def counted(part: Part[Term], term: Term, values: Values, arrays: list[Array]) -> list[Array]:
    """Arrays shaped like the rows, times the rows' factors. A factor of zero hides anything."""
    if term.factor is not None:
        factor = values[term.factor]
        arrays = [jnp.where(factor == 0, 0, factor * array) for array in arrays]
    if OVERLAP in values:
        shape = arrays[0].shape
        seen = values[OVERLAP].astype(np.int32) * (shape[0] // part.block)
        row = lax.broadcasted_iota(np.int32, shape, 0)
        fresh = row < shape[0] - seen if part.carries else row >= seen
        arrays = [jnp.where(fresh, array, 0) for array in arrays]
    return arrays


def _add[Tree](a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)


def _as_jet(model: QuadraticModel, keys: list[int]) -> jets.Jet:
    score, hessian = list(model.score), [list(row) for row in -model.curvature]
    second = {(i, j): hessian[i][j] for i in keys for j in keys if i >= j}
    return jets.Jet({i: score[i] for i in keys}, second)


def _outer_jet(
    term: Term, values: Values, found: dict[int, jets.Jet], exact: Array | bool
) -> jets.Jet:
    """Of a term's rows. Where `exact` is false, it has minus the information for the Hessian."""
    first, second = found.get(term.rows, jets.CONSTANT)
    if not term.information:
        return jets.Jet(first, dict(second))
    expected = jets.added(
        jets.square(jets.scaled(-values[weight], slopes), slopes)
        for weight, variable in term.information
        for slopes in [found.get(variable, jets.CONSTANT).first]
    )
    chosen = {k: jnp.where(exact, second.get(k, 0), expected.get(k, 0)) for k in second | expected}
    return jets.Jet(first, chosen)


def _weighted_products(weights: Array, slopes: jets.First, size: int) -> Array:
    """Σ w s sᵀ over the rows, as one product of matrices. A weight of zero hides anything."""
    matrix = jnp.stack([jnp.where(weights == 0, 0, slopes.get(i, 0)).ravel() for i in range(size)])
    return (matrix * weights.ravel()) @ matrix.T


def _rows(
    part: Part[Term],
    term: Term,
    values: Values,
    outer: jets.Jet,
    middle: dict[int, jets.Jet],
    exact: Array | bool,
) -> dict[Hashable, Array]:
    """One term's value, score and curvature, for each row. `middle` is from `propagate_via`."""
    rows = jnp.asarray(values[term.rows])
    (first, second), bends = jets.composed(outer, middle)
    if term.information:
        bends = {key: jnp.where(exact, bend, 0) for key, bend in bends.items()}
    summands = {"value": rows} | first | jets.negated(jets.added([second, bends]))
    arrays = counted(
        part, term, values, [jnp.broadcast_to(a, rows.shape) for a in summands.values()]
    )
    return dict(zip(summands, arrays, strict=True))


def _sum_in_two(arrays: list[Array]) -> list[Array]:
    """The value gets a loop of its own. A CPU overlaps the passes of a loop only if it is short."""
    # One derivative goes with it, because XLA would not fuse a lone sum with its rows.
    return [total for some in (arrays[:2], arrays[2:]) if some for total in _sum_together(some)]


@jax.custom_jvp
def _sum_together(arrays: list[Array]) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(
        arrays, zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), range(arrays[0].ndim)
    )


@_sum_together.defjvp
def _sum_apart(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[Array], list[Array]]:
    # JAX cannot transpose a joint reduction.
    return _sum_together(*primals), list(map(jnp.sum, *tangents, strict=True))


def _stand_in(term: Term, values: Values, exact: Array | bool) -> Array:
    rows = jnp.asarray(values[term.rows])
    if exact is True or not term.information:
        return rows
    shifts = [(w, values[v] - lax.stop_gradient(values[v])) for w, v in term.information]
    bowls = (lax.stop_gradient(-0.5 * values[w]) * lax.square(shift) for w, shift in shifts)
    bowl = functools.reduce(jnp.add, bowls)
    return bowl if exact is False else lax.select(exact, rows, bowl)


def is_differenced(plan: Plan) -> bool:
    """Whether the curvature comes from differences, for want of a second derivative."""
    likelihood, found = plan.likelihood, list[bool]()

    def attempt(inputs: list[Array], x: Array) -> None:
        value = Objective(plan, plan.prepare(inputs)).value
        found.append(
            derivatives.exact_expansion(lambda x: (value(x),) * 2, x, forward=False) is None
        )

    if not likelihood.suits_jets:
        inputs = likelihood.program.shapes(likelihood.program.inputs)
        jax.eval_shape(attempt, inputs, np.zeros(likelihood.layout.size))
    return any(found)
