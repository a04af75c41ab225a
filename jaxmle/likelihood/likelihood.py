"""A traced model with its free parameters chosen, and all that follows without any data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.likelihood import analysis
from jaxmle.likelihood.binding import FACTORS, FREQUENCIES, WEIGHTS
from jaxmle.likelihood.layout import Layout
from jaxmle.likelihood.operations import FACTORISING, is_reorderable, uses
from jaxmle.likelihood.program import Values
from jaxmle.likelihood.summation import Part, Summation
from jaxmle.likelihood.terms import Term
from jaxmle.likelihood.tracing import Traced

FUSED_BLOCK = 4096  # elements of a block of rows
GENERAL_BLOCK = 2**17  # the same, times the parameters, where derivatives have an axis of those
MISSING = -1  # the key, among prepared values, of NaN for missing data and 0 otherwise


class Likelihood:
    """`for_one_cpu` allows the sums to be rewritten for a CPU's cache and vector units."""

    def __init__(self, traced: Traced, free: tuple[Sequence[int], ...], for_one_cpu: bool) -> None:
        program, self.traced, self.terms = traced.program, traced, traced.terms
        self.layout = Layout(traced.parameters, traced.slots[: len(free)], free)
        self.rows, size = [term.rows for term in self.terms], self.layout.size
        self.sources = [v for v, some in zip(program.inputs, free, strict=False) if len(some)]
        self.repeated = any(slot.name == FREQUENCIES for slot in traced.slots)
        self.weighted = any(slot.name == WEIGHTS for slot in traced.slots)
        self.moving = program.downstream(self.sources)  # what depends on a free parameter
        self.largest = max([1, *map(program.size, self.moving & program.upstream(self.rows))])

        outputs = _differentiated(self.terms)
        active = analysis.active_variables(program, self.sources, outputs)
        self.fused = analysis.suits_jets(program, active, size)
        self.reorderable = self.fused and all(map(is_reorderable, program.needed(outputs)))
        # Expected information steadies the early steps of a mean. With a free scale it does
        # harm: while the scale is far off, its gains hide wild steps of the other parameters.
        self.steadied = (
            max(len(active.intersection(_differentiated([t])) - {t.rows}) for t in self.terms) == 1
        )

        self.program = program
        self.parts = [Part(list(self.terms), {})]
        stored = set()
        if for_one_cpu:
            elements = FUSED_BLOCK if self.fused else max(GENERAL_BLOCK // max(size, 1), 64)
            summation = Summation(
                program, self.terms, self.sources, elements, 2 * size or 1, self.fused
            )
            self.program, self.parts, stored = summation.program, summation.parts, summation.stored
        summed = [term for part in self.parts for term in part.terms]
        self.active = analysis.active_variables(self.program, self.sources, _differentiated(summed))
        varying = self.sources + [v for part in self.parts for v in part.cuts]
        wanted = [v for term in summed for v in term.summed_variables()]
        kept = {*analysis.worth_keeping(self.program, varying, wanted), *stored}
        self.kept = sorted(kept - self.program.downstream(varying) - set(program.inputs))

    @functools.cached_property
    def factorises(self) -> bool:
        return any(uses(op, FACTORISING) for op in self.traced.program.ops)

    @functools.cached_property
    def convolves(self) -> bool:
        return any(uses(op, ["conv_general_dilated"]) for op in self.traced.program.ops)

    @functools.cached_property
    def even(self) -> np.ndarray:
        """The free scalars whose sign W ignores."""
        program, flags = self.traced.program, np.zeros(self.layout.size, bool)
        for variable, (slot, _, span) in zip(program.inputs, self.layout.spans(), strict=False):
            flags[span] = slot.shape == () and analysis.is_even(program, variable, self.rows)
        return flags

    @functools.cached_property
    def must_be_complete(self) -> list[int]:
        """The positions of the data inputs in which any NaN reaches W."""
        program = self.traced.program
        used = program.upstream(self.rows)
        return [
            i
            for i, slot in list(enumerate(self.traced.slots))[len(self.layout.slots) :]
            if slot.dtype.kind == "f"
            and program.inputs[i] in used
            and not analysis.may_skip_missing(program, program.inputs[i])
        ]

    def given(self, variables: Sequence[int]) -> set[int]:
        """The data and the closed-over arrays that some variables depend on."""
        inputs, slots = self.program.inputs, self.traced.slots
        factors = {v for v, slot in zip(inputs, slots, strict=False) if slot.name in FACTORS}
        return self.program.upstream(variables) & set(inputs[len(self.layout.slots) :]) - factors

    def is_constraint(self, term: Term) -> bool:
        """Whether a term is outside knowledge of some parameters, and not a sample of rows."""
        if term.factor is not None or not term.observations:
            return False
        reached = self.program.upstream([term.rows])
        inputs = zip(self.program.inputs, self.layout.free, strict=False)
        scalars = max(sum(len(free) for v, free in inputs if v in reached), 1)
        lengths = [max(self.program.shape(v), default=1) for v in self.given([term.rows])]
        if term.family is not None:
            return term.observations <= scalars
        return max(lengths, default=1) <= scalars

    def has_rows(self, term: Term) -> bool:
        return bool(term.observations) and not self.is_constraint(term)

    def input_of(self, variable: int | None) -> int | None:
        """The position of the input that a term's `frequency` was spread from."""
        reached = set() if variable is None else self.program.upstream([variable])
        return next((i for i, v in enumerate(self.program.inputs) if v in reached), None)

    def hides_rows(self, term: Term) -> bool:
        """Whether a term is one number that the model made from many observations."""
        return term.family is None and term.observations == 1 and not self.is_constraint(term)

    @functools.cached_property
    def observations(self) -> np.float64:
        """NaN if the model hides their number. Frequencies are not counted in."""
        hidden = any(map(self.hides_rows, self.terms))
        return np.float64(math.nan if hidden else sum(term.observations for term in self.terms))

    def known(self, inputs: Sequence[Any]) -> Values:
        """The inputs by variable. Wholly free parameters are None, and are left out."""
        pairs = zip(self.program.inputs, inputs, strict=True)
        return {v: value for v, value in pairs if value is not None}

    def prepare(self, inputs: Sequence[Any]) -> Values:
        """What stays the same throughout one fit."""
        known = self.known(inputs)
        known |= zip(
            self.kept, self.program.run(known, self.kept) if self.kept else [], strict=True
        )
        # A NaN that is only compared, as in `group == 2`, would otherwise pass for a number.
        gaps = [jnp.isnan(inputs[i]).any() for i in self._compared]
        known[MISSING] = (
            jnp.where(functools.reduce(jnp.logical_or, gaps), math.nan, 0.0) if gaps else None
        )
        return known

    def depends(self, positions: Sequence[int]) -> set[int]:
        """The keys of `prepare` that depend on the inputs at these positions."""
        reached = self.program.downstream(self.program.inputs[i] for i in positions)
        return reached | ({MISSING} if set(positions) & set(self._compared) else set())

    @functools.cached_property
    def _compared(self) -> list[int]:
        program = self.traced.program
        return [
            i
            for i in self.must_be_complete
            if not analysis.spreads_nan(program, program.inputs[i], self.rows)
        ]


def _differentiated(terms: Sequence[Term]) -> list[int]:
    slopes = [v for term in terms for _, *pair in term.information for v in pair]
    return [term.rows for term in terms] + slopes
