"""W, its score and its curvature for one set of data, as functions of the flat vector."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.likelihood import derivatives, jets
from jaxmle.likelihood.likelihood import MISSING, Likelihood
from jaxmle.likelihood.program import Values
from jaxmle.likelihood.summation import Part
from jaxmle.likelihood.terms import Term
from jaxmle.solver.records import Local

MOST_FORWARD = 8  # parameters, for forward mode where jets do not apply
WORKING_ELEMENTS = 2**23  # in one array of derivatives on the general path
FRESH = -2  # the key, among the values of a block, of the rows that no earlier block had

Point = Callable[[Array], Array]


class Surface:
    """The solver's `Objective`."""

    def __init__(self, likelihood: Likelihood, prepared: Values) -> None:
        self.likelihood, self.prepared = likelihood, prepared

    def evaluate(self, x: Array, variables: Sequence[int], block: Values | None = None) -> Values:
        """Some variables of the program, and all that was known before."""
        known = self._known(x) | (block or {})
        return known | dict(
            zip(variables, self.likelihood.program.run(known, variables), strict=True)
        )

    def observed(self, x: Array, term: Term) -> tuple[Array, Distribution]:
        """What a term from `observe` was given."""
        assert term.value is not None
        values = self.evaluate(x, [term.value, *term.parameters])
        return values[term.value], term.distribution([values[v] for v in term.parameters])

    def value(self, x: Array) -> Array:
        return self._checked(self.total(lambda part, block: self._value(part, block, x)))

    def expand(self, x: Array, exact: Array | bool) -> Local:
        """Where `exact` is false, terms with a closed form give their expected information."""
        exact = exact if self.likelihood.steadied else True
        if not self.likelihood.fused:
            return self.expand_general(lambda z: z, x, exact)
        sums = self.total(lambda part, block: self._expand_fused(part, block, x, exact))
        return Local(self._checked(sums[0]), sums[1], -sums[2])

    def expand_along(self, x: Array, basis: Array) -> Local:
        return self.expand_general(lambda z: x + basis @ z, jnp.zeros_like(x), True)

    def expand_general(
        self,
        point: Point,
        z: Array,
        exact: Array | bool,
        chosen: Callable[[Term], bool] = lambda term: True,
    ) -> Local:
        """The expansion in `z` of the chosen terms at `point(z)`, by JAX's own transforms."""
        forward = self.likelihood.fused or len(z) <= MOST_FORWARD

        def expand(part: Part, block: Values) -> tuple[Array, Array, Array]:
            elements = self.likelihood.largest * (part.block or 1) // (part.length or 1)
            return derivatives.expansion(
                lambda z: self._value(part, block, point(z)),
                lambda z: self._value(part, block, point(z), exact),
                z,
                forward,
                max(1, WORKING_ELEMENTS // (max(elements, len(z)) * (len(z) if forward else 1))),
            )

        value, score, hessian = self.total(expand, chosen)
        return Local(self._checked(value), score, -hessian)

    def total(
        self,
        function: Callable[[Part, Values], Any],
        chosen: Callable[[Term], bool] = lambda term: True,
    ) -> Any:
        """The sum, over all blocks of the chosen terms, of a function that returns arrays."""
        names = {(term.name, term.observations) for term in self.likelihood.terms if chosen(term)}
        parts = [
            part._replace(terms=[t for t in part.terms if (t.name, t.observations) in names])
            for part in self.likelihood.parts
        ]
        sums = [self._over_blocks(part, function) for part in parts if part.terms]
        return functools.reduce(_add, sums)

    def _over_blocks(self, part: Part, function: Callable[[Part, Values], Any]) -> Any:
        if not part.block:
            return function(part, {})

        @jax.jit
        def one(first: Array) -> Any:
            # The last block reaches back, so that all have one size.
            start = jnp.minimum(first, part.length - part.block)
            block = {
                variable: lax.dynamic_slice_in_dim(
                    self.prepared[whole], start, part.block, axis, allow_negative_indices=False
                )
                for variable, (whole, axis) in part.cuts.items()
            }
            if part.length % part.block:
                block[FRESH] = first - start
            return function(part, block)

        firsts = np.arange(0, part.length, part.block, dtype=jax.dtypes.canonicalize_dtype(int))
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, firsts[0]))
        return lax.scan(lambda sums, first: (_add(sums, one(first)), None), zeros, firsts)[0]

    def _known(self, x: Array) -> Values:
        likelihood = self.likelihood
        variables = likelihood.program.inputs[: len(likelihood.layout.slots)]
        arrays = likelihood.layout.unpack(x, [self.prepared.get(v) for v in variables])
        return self.prepared | dict(zip(variables, arrays, strict=True))

    def _checked(self, value: Array) -> Array:
        missing = self.prepared[MISSING]
        return value if missing is None else value + missing

    def _value(self, part: Part, block: Values, x: Array, exact: Array | bool = True) -> Array:
        """With `exact` false, a stand-in whose Hessian is minus the expected information."""
        terms = [t._replace(information=()) if exact is True else t for t in part.terms]
        values = self.evaluate(x, [v for term in terms for v in term.summed_variables()], block)
        sums = (counted(part, t, values, [_stand_in(t, values, exact)])[0].sum() for t in terms)
        return functools.reduce(jnp.add, sums)

    def _expand_fused(
        self, part: Part, block: Values, x: Array, exact: Array | bool
    ) -> tuple[Array, Array, Array]:
        likelihood, size, seeds = self.likelihood, len(x), {}
        for variable, (slot, free, span) in zip(
            likelihood.program.inputs, likelihood.layout.spans(), strict=False
        ):
            units = (np.eye(1, math.prod(slot.shape), k, x.dtype).reshape(slot.shape) for k in free)
            seeds[variable] = jets.Jet(dict(enumerate(units, span.start)), {})
        terms = [t._replace(information=()) if exact is True else t for t in part.terms]
        wanted = [v for term in terms for v in term.summed_variables()]
        values, found = jets.propagate(
            likelihood.program, self._known(x) | block, seeds, likelihood.active, wanted
        )
        sums = jets.added(_sum_rows(part, term, values, found, exact) for term in terms)
        zero = jnp.zeros((), x.dtype)
        hessian = [sums.get((max(i, j), min(i, j)), zero) for i in range(size) for j in range(size)]
        score = [sums.get(i, zero) for i in range(size)]
        return sums["value"], jnp.stack(score), jnp.stack(hessian).reshape(size, size)


def counted(part: Part, term: Term, values: Values, arrays: list[Array]) -> list[Array]:
    """Arrays shaped like the rows, times the rows' factors. A factor of zero hides anything."""
    if term.factor is not None:
        factor = values[term.factor]
        arrays = [jnp.where(factor == 0, 0, factor * array) for array in arrays]
    if FRESH in values:
        shape = arrays[0].shape
        seen = values[FRESH].astype(np.int32) * (shape[0] // part.block)
        fresh = lax.broadcasted_iota(np.int32, shape, 0) >= seen
        arrays = [jnp.where(fresh, array, 0) for array in arrays]
    return arrays


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _sum_rows(
    part: Part, term: Term, values: Values, found: dict[int, jets.Jet], exact: Array | bool
) -> dict[Any, Array]:
    """One term's value and derivatives, summed over its rows in a single loop."""
    rows = jnp.asarray(values[term.rows])
    first, second = found.get(term.rows, jets.CONSTANT)
    if term.information:
        expected = jets.added(
            jets.square(jets.scaled(-values[weight], slopes), slopes)
            for weight, variable in term.information
            for slopes in [found.get(variable, jets.CONSTANT).first]
        )
        second = {
            key: jnp.where(exact, second.get(key, 0), expected.get(key, 0))
            for key in second | expected
        }
    summands = {"value": rows} | first | second
    arrays = counted(
        part, term, values, [jnp.broadcast_to(a, rows.shape) for a in summands.values()]
    )
    return dict(zip(summands, _sum_together(arrays), strict=True))


@jax.custom_jvp
def _sum_together(arrays: list[Array]) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), range(arrays[0].ndim))


@_sum_together.defjvp
def _sum_apart(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    # JAX cannot transpose a joint reduction.
    return _sum_together(*primals), list(map(jnp.sum, *tangents))


def _stand_in(term: Term, values: Values, exact: Array | bool) -> Array:
    rows = jnp.asarray(values[term.rows])
    if not term.information:
        return rows
    bowl = sum(
        lax.stop_gradient(values[weight]) * (values[v] - lax.stop_gradient(values[v])) ** 2
        for weight, v in term.information
    )
    return jnp.where(exact, rows, -0.5 * bowl)


def is_differenced(likelihood: Likelihood) -> bool:
    """Whether the curvature comes from differences, for want of a second derivative."""
    found: list[bool] = []

    def attempt(inputs: list[Array], x: Array) -> None:
        value = Surface(likelihood, likelihood.prepare(inputs)).value
        found.append(derivatives.exact_expansion(value, value, x, forward=False) is None)

    if not likelihood.fused:
        inputs = likelihood.program.shapes(likelihood.program.inputs)
        jax.eval_shape(attempt, inputs, np.zeros(likelihood.layout.size))
    return any(found)
