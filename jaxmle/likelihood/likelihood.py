"""W, its score and its curvature, as functions of the flat vector of free parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.likelihood import analysis, derivatives, jets
from jaxmle.likelihood.layout import Layout
from jaxmle.likelihood.operations import is_reorderable
from jaxmle.likelihood.program import Values
from jaxmle.likelihood.tracing import Term, Traced
from jaxmle.solver.records import Local

MOST_FORWARD = 8  # parameters, for forward mode where jets do not apply
WORKING_ELEMENTS = 2**23  # in one array of derivatives on the general path
MISSING = -1  # the key, among prepared values, of NaN for missing data and 0 otherwise


class Likelihood:
    """A traced model with its free parameters chosen. It holds no data."""

    def __init__(self, traced: Traced, free: tuple[Sequence[int], ...]) -> None:
        self.traced, self.program, self.terms = traced, traced.program, traced.terms
        self.layout = Layout(traced.parameters, traced.slots[: len(free)], free)
        self.rows = [term.rows for term in self.terms]
        self.outputs = self.rows + [v for term in self.terms for v in term.parameters]
        self.sources = [
            v for v, positions in zip(self.program.inputs, free, strict=False) if len(positions)
        ]
        self.active = analysis.active_variables(self.program, self.sources, self.outputs)
        self.fused = analysis.suits_jets(self.program, self.active, self.layout.size)
        # Expected information steadies the early steps of a mean. With a free scale it does
        # harm: while the scale is far off, its gains hide wild steps of the other parameters.
        moving_parts = [sum(v in self.active for v in term.parameters) for term in self.terms]
        self.steadied = max(moving_parts) == 1
        self.reorderable = self.fused and all(
            map(is_reorderable, self.program.needed(self.outputs))
        )
        self.kept = analysis.worth_keeping(self.program, self.sources, self.outputs)
        # Terms that are single numbers, made from arrays of data, hide how many rows they had.
        summed = all(term.observations == 1 for term in self.terms) and any(
            math.prod(slot.shape) > 1 for slot in traced.slots[len(free) :]
        )
        self.observations = None if summed else sum(term.observations for term in self.terms)
        moving = self.program.downstream(self.sources)
        self.largest = max([1, *(math.prod(self.program.types[v].shape) for v in moving)])

    @functools.cached_property
    def even(self) -> np.ndarray:
        """The free scalars whose sign W ignores."""
        flags = np.zeros(self.layout.size, bool)
        for variable, (slot, _, span) in zip(
            self.program.inputs, self.layout.spans(), strict=False
        ):
            flags[span] = slot.shape == () and analysis.is_even(self.program, variable, self.rows)
        return flags

    @functools.cached_property
    def must_be_complete(self) -> list[int]:
        """The positions of the data inputs in which any NaN reaches W."""
        used = {v for op in self.program.needed(self.rows) for v in op.inputs}
        slots = list(enumerate(self.traced.slots))[len(self.layout.slots) :]
        return [
            i
            for i, slot in slots
            if slot.dtype.kind == "f"
            and self.program.inputs[i] in used
            and not analysis.may_skip_missing(self.program, self.program.inputs[i])
        ]

    def prepare(self, inputs: Sequence[Any]) -> Values:
        """What stays the same throughout one fit. Wholly free parameters are None in `inputs`."""
        known = {
            v: value
            for v, value in zip(self.program.inputs, inputs, strict=True)
            if value is not None
        }
        known |= zip(
            self.kept, self.program.run(known, self.kept) if self.kept else [], strict=True
        )
        # A NaN that is only compared, as in `group == 2`, would otherwise pass for a number.
        gaps = [jnp.isnan(inputs[i]).any() for i in self._compared]
        known[MISSING] = (
            jnp.where(functools.reduce(jnp.logical_or, gaps), np.nan, 0.0) if gaps else None
        )
        return known

    def depends(self, positions: Sequence[int]) -> set[int]:
        """The keys of `prepare` that depend on the inputs at these positions."""
        reached = self.program.downstream(self.program.inputs[i] for i in positions)
        return reached | ({MISSING} if set(positions) & set(self._compared) else set())

    @functools.cached_property
    def _compared(self) -> list[int]:
        inputs = self.program.inputs
        return [
            i
            for i in self.must_be_complete
            if not analysis.spreads_nan(self.program, inputs[i], self.rows)
        ]


class Surface:
    """W for one set of data: the solver's `Objective`."""

    def __init__(self, likelihood: Likelihood, prepared: Values) -> None:
        self.likelihood, self.prepared = likelihood, prepared

    def rows(self, x: Array) -> list[Array]:
        """The log-densities of each term."""
        return self.likelihood.program.run(self._known(x), self.likelihood.rows)

    def value(self, x: Array) -> Array:
        return self._total([jnp.sum(rows) for rows in self.rows(x)])

    def expand(self, x: Array, exact: Array | bool) -> Local:
        """Where `exact` is false, terms from `observe` give their expected information."""
        if exact is not False and not self.likelihood.steadied:
            exact = True
        if self.likelihood.fused:
            return self._expand_fused(x, exact)
        return self._expand_general(lambda z: z, x, exact)

    def expand_along(self, x: Array, basis: Array, exact: bool = True) -> Local:
        return self._expand_general(lambda z: x + basis @ z, jnp.zeros_like(x), exact)

    def _known(self, x: Array) -> Values:
        likelihood = self.likelihood
        variables = likelihood.program.inputs[: len(likelihood.layout.slots)]
        arrays = likelihood.layout.unpack(x, [self.prepared.get(v) for v in variables])
        return self.prepared | dict(zip(variables, arrays, strict=True))

    def _total(self, sums: Sequence[Array]) -> Array:
        missing = self.prepared[MISSING]
        return functools.reduce(jnp.add, [*sums] if missing is None else [*sums, missing])

    def _expand_fused(self, x: Array, exact: Array | bool) -> Local:
        likelihood, size = self.likelihood, len(x)
        seeds = {}
        for variable, (slot, free, span) in zip(
            likelihood.program.inputs, likelihood.layout.spans(), strict=False
        ):
            seeds[variable] = jets.Jet(
                {
                    span.start + k: np.eye(1, math.prod(slot.shape), position, x.dtype).reshape(
                        slot.shape
                    )
                    for k, position in enumerate(free)
                },
                {},
            )
        values, found = jets.propagate(
            likelihood.program, self._known(x), seeds, likelihood.active, likelihood.outputs
        )
        sums = jets.added(_sum_rows(term, values, found, exact) for term in likelihood.terms)
        zero = jnp.zeros((), x.dtype)
        hessian = [sums.get((max(i, j), min(i, j)), zero) for i in range(size) for j in range(size)]
        return Local(
            self._total([sums["value"]]),
            jnp.stack([sums.get(i, zero) for i in range(size)]),
            -jnp.stack(hessian).reshape(size, size),
        )

    def _expand_general(
        self, point: Callable[[Array], Array], z: Array, exact: Array | bool
    ) -> Local:
        likelihood = self.likelihood

        def curved(z: Array) -> Any:
            outputs = likelihood.program.run(self._known(point(z)), likelihood.outputs)
            values = dict(zip(likelihood.outputs, outputs, strict=True))
            return sum(jnp.sum(_stand_in(term, values, exact)) for term in likelihood.terms)

        forward = likelihood.fused or len(z) <= MOST_FORWARD
        width = max(1, WORKING_ELEMENTS // (likelihood.largest * (len(z) if forward else 1)))
        value, score, hessian = derivatives.expansion(
            lambda z: self.value(point(z)), curved, z, forward, width
        )
        return Local(value, score, -hessian)


def _sum_rows(
    term: Term, values: Values, found: dict[int, jets.Jet], exact: Array | bool
) -> dict[Any, Array]:
    """One term's value and derivatives, summed over its rows in a single loop."""
    rows = jnp.asarray(values[term.rows])
    first, second = found.get(term.rows, jets.CONSTANT)
    if term.family is not None and exact is not True:
        slopes = [
            {
                i: jnp.broadcast_to(d, rows.shape)
                for i, d in found.get(v, jets.CONSTANT).first.items()
            }
            for v in term.parameters
        ]
        information = term.distribution([values[v] for v in term.parameters]).information()
        expected = jets.added(
            (jets.square if a == b else jets.cross)(
                jets.scaled(jnp.broadcast_to(-weight, rows.shape), slopes[a]), slopes[b]
            )
            for (a, b), weight in information.items()
        )
        second = {
            key: jnp.where(exact, second.get(key, 0), expected.get(key, 0))
            for key in second | expected
        }
    parts = {"value": rows} | first | second
    operands = [jnp.broadcast_to(part, rows.shape) for part in parts.values()]
    return dict(zip(parts, _sum_together(operands), strict=True))


@jax.custom_jvp
def _sum_together(arrays: list[Array]) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), range(arrays[0].ndim))


@_sum_together.defjvp
def _sum_apart(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    # JAX cannot transpose a joint reduction.
    return _sum_together(*primals), list(map(jnp.sum, *tangents))


def _stand_in(term: Term, values: Values, exact: Array | bool) -> Array:
    """Rows whose Hessian is the term's own where `exact`, and minus its expected information elsewhere."""
    rows = values[term.rows]
    if term.family is None or exact is True:
        return rows
    frozen = [lax.stop_gradient(values[v]) for v in term.parameters]
    shifts = [values[v] - value for v, value in zip(term.parameters, frozen, strict=True)]
    information = term.distribution(frozen).information()
    bowl = sum(
        (0.5 if a == b else 1) * weight * shifts[a] * shifts[b]
        for (a, b), weight in information.items()
    )
    return jnp.where(exact, rows, -bowl)
