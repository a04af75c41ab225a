"""A traced model with its free parameters chosen, and all that follows without any data."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.distributions import Distribution, Poisson
from jaxmle.ir import analysis, scans, symmetry
from jaxmle.ir.convolution import CONVOLUTION
from jaxmle.ir.operations import FACTORISING, uses
from jaxmle.ir.program import Op
from jaxmle.model.binding import CLUSTERS, FACTORS, FREQUENCIES, WEIGHTS
from jaxmle.model.parameters import Layout
from jaxmle.model.structure import Structure
from jaxmle.model.terms import Term
from jaxmle.model.tracing import Form, TracedModel
from jaxmle.solver.arrays import Numeric, array_module

MOST_ELEMENTS = 32  # of a parameter array, for each to be examined for its symmetries


class Symmetries(NamedTuple):
    """For each free scalar. A field is None if it applies to none."""

    even: np.ndarray | None  # whether W ignores its sign
    poles: np.ndarray | None  # whether W may have a pole where it is zero
    periods: np.ndarray | None  # infinite unless it is an angle


class Likelihood:
    """A traced model, and for each parameter array the flat positions that are `free`."""

    def __init__(self, traced: TracedModel, free: tuple[Sequence[int], ...]) -> None:
        self.traced, self.program, self.terms = traced, traced.program, traced.terms
        program = self.program
        self.layout = Layout(traced.parameters, traced.slots[: len(free)], free)
        self.rows = [term.rows for term in self.terms]
        self.sources = [v for v, some in zip(program.inputs, free, strict=False) if len(some)]
        self.repeated = any(slot.name == FREQUENCIES for slot in traced.slots)
        self.weighted = any(slot.name == WEIGHTS for slot in traced.slots)
        self.clustered = any(slot.name == CLUSTERS for slot in traced.slots)
        # Then a drop in W is no measure of evidence, and only the sandwich's errors are right.
        self.is_pseudo = self.weighted or self.clustered
        self.moving = program.downstream(self.sources)  # what depends on a free parameter
        self.largest = max([1, *map(program.size, self.moving & program.upstream(self.rows))])

        # The integral of a marginal likelihood hides its size and its symmetries; this shows them.
        self.joint = Likelihood(traced.joint, _with_latent(traced, free)) if traced.joint else None
        self.largest = max(self.largest, self.joint.largest if self.joint else 1)

        active = analysis.active_variables(program, self.sources, differentiated(self.terms))
        self.suits_jets = analysis.is_elementwise_or_linear(program, active, self.layout.size)
        # Fisher scoring steadies the early steps of a mean. With a free scale it does harm:
        # while the scale is far off, its gains hide wild steps of the other parameters.
        self.fisher_scoring = (
            max(len(active.intersection(differentiated([t])) - {t.rows}) for t in self.terms) == 1
        )

    @functools.cached_property
    def structure(self) -> Structure:
        """The model's samples and constraints, and all else that inference asks about it."""
        return Structure(self.traced, self.moving)

    @functools.cached_property
    def work(self) -> float:
        """Roughly how many elements one evaluation of W computes."""
        if self.joint:
            return self.joint.work * self.traced.repeats
        return analysis.work(self.program, self._moving_ops())

    def _moving_ops(self) -> list[Op]:
        """The operations of W that depend on a free parameter."""
        return [op for op in self.program.needed(self.rows) if self.moving & set(op.outputs)]

    @functools.cached_property
    def indexed_lengths(self) -> dict[int, int]:
        """For each input that is used as an index, the shortest axis that it indexes."""
        if self.joint:
            return self.joint.indexed_lengths
        return {
            i: min(lengths)
            for i, slot in enumerate(self.traced.slots)
            if slot.form == Form.NATIVE and slot.dtype.kind == "i"
            if (lengths := analysis.indexed_lengths(self.program, self.program.inputs[i]))
        }

    @functools.cached_property
    def families_of_inputs(self) -> dict[int, list[type[Distribution]]]:
        """For each input that is observed as it stands, the families that it is drawn from."""
        found: dict[int, list[type[Distribution]]] = {}
        for term in self.terms:
            variable = term.value if term.family else analysis.counts_of(self.program, term.rows)
            if variable in self.program.inputs:
                family = type(term.distribution(term.parameters)) if term.family else Poisson
                found.setdefault(self.program.inputs.index(variable), []).append(family)
        return found

    def weight_unit(self, inputs: Sequence[Numeric], per_fit: Sequence[bool]) -> Numeric:
        """Σw²/Σ|w| for each fit. W over this is a log-likelihood of about the right strength."""
        squares = total = 0
        for term in self.terms:
            if term.factor is None:
                continue
            rank, reached = len(self.program.shape(term.rows)), self.program.upstream([term.factor])
            given: dict[str, Numeric] = {WEIGHTS: 1.0, FREQUENCIES: 1.0}
            for i, slot in enumerate(self.traced.slots):
                if slot.name in FACTORS and self.program.inputs[i] in reached:
                    array = array_module(inputs[i]).asarray(inputs[i], slot.dtype)
                    array = array if per_fit[i] else array[None]
                    given[slot.name] = array.reshape(array.shape + (1,) * (rank + 1 - array.ndim))
            sizes, axes = abs(given[WEIGHTS]) * given[FREQUENCIES], tuple(range(1, rank + 1))
            squares += term.observations * (sizes * abs(given[WEIGHTS])).mean(axes)
            total += term.observations * sizes.mean(axes)
        with np.errstate(invalid="ignore"):
            return squares / total

    @functools.cached_property
    def factorises(self) -> bool:
        """Whether it calls a library for a factorisation or a transform."""
        if self.joint:
            return self.joint.factorises
        return any(uses(op, FACTORISING) for op in self.traced.program.ops)

    @functools.cached_property
    def recurs(self) -> bool:
        """Whether W needs a long loop whose every step waits for the one before."""
        return any(scans.is_long_recursion(self.program, op) for op in self._moving_ops())

    @functools.cached_property
    def convolves(self) -> bool:
        """Whether W needs XLA's own convolution."""
        return any(uses(op, [CONVOLUTION]) for op in self.program.needed(self.rows))

    @functools.cached_property
    def symmetries(self) -> Symmetries:
        if self.traced.joint:
            return Likelihood(self.traced.joint, self.layout.free).symmetries
        program, size = self.program, self.layout.size
        even, poles, periods = np.zeros(size, bool), np.zeros(size, bool), np.full(size, np.inf)
        for source, (_, free, span) in zip(program.inputs, self.layout.spans(), strict=False):
            # The elements of a long array are not told apart, which would take too long.
            for i, position in enumerate(free if len(free) <= MOST_ELEMENTS else [], span.start):
                holders, ops = symmetry.element(program, source, position)
                even[i] = symmetry.is_even(program, holders, ops, self.rows)
                poles[i] = symmetry.may_have_pole(holders, ops)
                periods[i] = symmetry.period(program, holders, ops, self.rows)
            if len(free) > MOST_ELEMENTS:
                poles[span] = symmetry.may_have_pole({source}, program.ops)
        return Symmetries(
            even if even.any() else None,
            poles if poles.any() else None,
            periods if np.isfinite(periods).any() else None,
        )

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

    @functools.cached_property
    def only_compared(self) -> list[int]:
        """Those of `must_be_complete` whose NaNs might not make W NaN."""
        program = self.traced.program
        return [
            i
            for i in self.must_be_complete
            if not analysis.spreads_nan(program, program.inputs[i], self.rows)
        ]


def _with_latent(traced: TracedModel, free: tuple[Sequence[int], ...]) -> tuple[Sequence[int], ...]:
    return tuple(
        range(math.prod(slot.shape)) if slot.form == Form.LATENT else some
        for slot, some in zip(traced.slots, free, strict=False)
    )


def differentiated(terms: Sequence[Term]) -> list[int]:
    """The variables whose derivatives the Hessian and the expected information are made of."""
    slopes = [v for term in terms for _, *pair in term.information for v in pair]
    return [term.rows for term in terms] + slopes
