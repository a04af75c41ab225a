"""W, its score and its curvature for one set of data, as functions of the flat vector."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.ir import derivatives, jets
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term
from jaxmle.objective.block_loop import (
    FINISHED,
    SHARE,
    add_trees,
    counted,
    for_curvature,
    over_blocks,
)
from jaxmle.objective.jet_sums import sum_jets
from jaxmle.objective.plan import INVALID, Plan
from jaxmle.objective.predictor_sums import sum_predictors
from jaxmle.solver.arrays import take
from jaxmle.solver.records import QuadraticModel, as_model

MOST_UNSUMMED = 4096
WORKING_ELEMENTS = 2**23  # in one array of derivatives from JAX's own transforms
Choice = Callable[[Term], bool]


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
            return self._summands(_in_columns(part), shared | block, x)[0].sum()

        shared = self.evaluate(x, self.plan.stages[-1].outside_blocks)
        return self._checked(self.total(of_block))

    def value_grad_hessian(
        self, x: Array, exact: Array | bool = True, basis: Array | None = None
    ) -> QuadraticModel:
        """Where `exact` is false, terms with a closed form give their expected information.

        With a square `basis`, it is `expand_along` in the quickest way.
        """
        if not (self.plan.jets if basis is None else self.plan.jets_along_basis):
            expanded = functools.partial(self._expanded, x, basis, exact)
            return self._checked_model(self.total(lambda p, block: expanded(_in_columns(p), block)))
        if self.plan.row_inputs:
            return self._by_predictors(x, exact)
        plan, known, seeds, models = self.plan, self._known(x), self._seeds(x.dtype, basis), []
        for number, stage in enumerate(plan.stages, -len(plan.stages)):
            shared = stage.outside_blocks
            known, seeds = jets.propagate(plan.program, known, seeds, plan.active, shared)
            sums = (
                sum_jets(plan, self.prepared, part, known, seeds, exact, number)
                for part in stage.parts
            )
            models.append(model := functools.reduce(add_trees, sums))
            if stage.variable is not None:
                if SHARE in self.prepared:
                    model = add_trees(
                        model, take(as_model(self.prepared[FINISHED], len(x)), number)
                    )
                reached = jets.keys_reaching(plan.program, stage.summed, known, seeds)
                known[stage.variable], seeds[stage.variable] = model.value, _as_jet(model, reached)
        if len(models) > 1 and SHARE in self.prepared:
            model = jax.tree.map(lambda *each: jnp.stack(each)[self.prepared[SHARE][-1]], *models)
        return self._checked_model(model)

    def expand_along(
        self, x: Array, basis: Array, exact: Array | bool = True, chosen: Choice = _every
    ) -> QuadraticModel:
        """`value_grad_hessian` of z -> W(x + basis @ z) at z = 0, for the chosen terms."""
        expanded = functools.partial(self._expanded, x, basis, exact)
        return self._checked_model(self.total(expanded, chosen))

    def along_pair(self, x: Array, u: Array, v: Array, exact: Array | bool) -> Array:
        """`derivatives.along_pair` of W. The model must allow forward mode."""

        def of_block(part: Part[Term], block: Values) -> Array:
            return derivatives.along_pair(lambda x: self._summands(part, block, x, exact), x, u, v)

        return self._checked(self.total(of_block))

    def _by_predictors(self, x: Array, exact: Array | bool) -> QuadraticModel:
        (stage,), models = self.plan.stages, []
        shared = functools.partial(self.evaluate, variables=stage.outside_blocks)
        for part, inputs in zip(stage.parts, self.plan.row_inputs, strict=True):
            if inputs:
                models.append(sum_predictors(self.plan, part, inputs, shared, x, exact))
            else:
                models.append(self._summed(part, functools.partial(self._expanded, x, None, exact)))
        return self._checked_model(functools.reduce(add_trees, models))

    def _expanded(
        self, x: Array, basis: Array | None, exact: Array | bool, part: Part[Term], block: Values
    ) -> QuadraticModel:
        """One block, by JAX's own transforms."""
        elements = self.likelihood.largest * (part.block or 1) // (part.length or 1)
        value, score, hessian = derivatives.expansion(
            lambda x: self._summands(part, block, x, exact),
            x,
            self.plan.forward,
            max(1, WORKING_ELEMENTS // max(elements, len(x))),
            basis,
        )
        return QuadraticModel(value, score, -hessian)

    def total[Tree](
        self, function: Callable[[Part[Term], Values], Tree], chosen: Choice = _every
    ) -> Tree:
        """The sum, over all blocks of the chosen terms, of a function that returns arrays."""
        names = {(term.name, term.observations) for term in self.likelihood.terms if chosen(term)}
        parts = [
            part._replace(terms=[t for t in part.terms if (t.name, t.observations) in names])
            for part in self.plan.parts
        ]
        return functools.reduce(add_trees, (self._summed(p, function) for p in parts if p.terms))

    def _summed[Tree](
        self, part: Part[Term], function: Callable[[Part[Term], Values], Tree]
    ) -> Tree:
        return over_blocks(
            self.prepared, part, lambda block, _: (function(part, block), None), None
        )

    def _known(self, x: Array) -> Values:
        likelihood = self.likelihood
        variables = likelihood.program.inputs[: len(likelihood.layout.slots)]
        arrays = likelihood.layout.unpack(x, [self.prepared.get(v) for v in variables])
        return self.prepared | dict(zip(variables, arrays, strict=True))

    def _checked(self, value: Array) -> Array:
        invalid = self.prepared.get(INVALID)
        return value if invalid is None else value + invalid

    def _checked_model(self, model: QuadraticModel) -> QuadraticModel:
        return model._replace(value=self._checked(model.value))

    def _summands(
        self, part: Part[Term], block: Values, x: Array, exact: Array | bool = True
    ) -> tuple[Array, Array]:
        """Of W, and of a function with W's Hessian or, if not `exact`, minus the information."""
        terms, wanted = for_curvature(part.terms, exact)
        values = self.evaluate(x, wanted, block)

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


def _in_columns(part: Part[Term]) -> Part[Term]:
    """With its short axes written out, if the plan has done that."""
    return part._replace(terms=list(part.columns or part.terms))


def _as_jet(model: QuadraticModel, keys: list[int]) -> jets.Jet:
    score, hessian = list(model.score), [list(row) for row in -model.curvature]
    second = {(i, j): hessian[i][j] for i in keys for j in keys if i >= j}
    return jets.Jet({i: score[i] for i in keys}, second)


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
