"""Pad data to a few common lengths, so that a new number of rows compiles nothing.

The padding repeats the last row, which is as possible as any, and has a frequency of zero. That is
done only where the traced model proves its rows independent, and is then checked against the
model without padding.
"""

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from jaxmle.engine import evaluate, precision
from jaxmle.engine.arguments import arguments_of
from jaxmle.engine.build import update_problem
from jaxmle.engine.compile import CACHED_MODELS, UNOPTIMISED_SECONDS, RecentlyUsed
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.engine.problem import Problem
from jaxmle.model.binding import FREQUENCIES
from jaxmle.model.data import Each
from jaxmle.model.roles import Role
from jaxmle.model.tracing import paddable_terms, unflatten
from jaxmle.objective import verification
from jaxmle.solver import tolerances
from jaxmle.solver.arrays import Numeric, take
from jaxmle.solver.records import QuadraticModel

SHORTEST = 64  # padded lengths are this times a power of four
LONGEST_SECONDS = 4 * UNOPTIMISED_SECONDS  # for an evaluation; a longer fit dwarfs its compilation

_proofs = RecentlyUsed[Hashable, list[str | None]](CACHED_MODELS)


def padded_lengths(lengths: np.ndarray) -> np.ndarray:
    """The common length that each of these is padded to."""
    return SHORTEST * 4 ** np.ceil(np.log2(np.maximum(lengths / SHORTEST, 1)) / 2).astype(int)


def masked(problem: Problem, labels: Collection[str], mask: np.ndarray) -> Problem | None:
    """The problem with the rows of the padded `labels` counted only where `mask` is true.

    It is None if the model does not allow that. In a batch, the mask has a row for each fit.
    """
    names = _growing_terms(problem, labels)
    if not names:
        return None
    frequencies = _frequencies(problem, problem.inputs, names, mask)
    return update_problem(problem, problem.start, {FREQUENCIES: frequencies}, None, None)


def _growing_terms(problem: Problem, labels: Collection[str]) -> list[str | None]:
    traced = problem.likelihood.traced
    if problem.likelihood.structure.units.having(
        Role.EVENTS
    ):  # frequencies would make rows of bins
        return []

    def prove() -> list[str | None]:
        with precision.scope(problem.settings.dtype):
            groups = arguments_of(problem, problem.start).in_order()
            arguments = [argument for group in groups for argument in group]
            return paddable_terms(problem.settings.model, arguments, traced.slots, labels)

    # The proof is for every length, so it holds while the code and its trace are the same.
    shapes = tuple(s.shape[s.label in labels :] for s in traced.slots)
    return _proofs.fetch((traced.outline, shapes, frozenset(labels)), prove)


def _frequencies(
    problem: Problem, inputs: Sequence[Numeric], names: Collection[str | None], mask: np.ndarray
) -> dict[str | None, Each | np.ndarray]:
    """Those among the padded `inputs`, with the mask applied to the named terms."""
    likelihood = problem.likelihood
    frequencies: dict[str | None, Each | np.ndarray] = {}
    for term in (term for term in likelihood.terms if term.observations):
        i = likelihood.structure.position_of_frequencies(term)
        if i is not None:
            given = np.asarray(inputs[i])
            frequencies[term.name] = Each(given) if problem.per_fit[i] else given
        if term.name in names:
            both = mask if i is None else (mask.T * given.T).T
            frequencies[term.name] = both if problem.fits is None else Each(both)
    return frequencies


def verify(padded: Problem, exact: Problem) -> None:
    """Record whether a padded single fit equals the same one without padding, at its start."""
    x = np.asarray(exact.start)
    direction = 0.01 * (tolerances.magnitude(x, x) * tolerances.generic_weights(len(x), x.dtype))
    reference = evaluate.as_written_along(exact, x, direction[:, None])
    # The padded side is evaluated by the program that would go on to fit it.
    executor = HostExecutor(padded)
    found = take(executor.expand_along(np.zeros(1, int), x[None], np.diag(direction)[None]), 0)
    unit = 1 if executor.units is None else executor.units[0]
    found = QuadraticModel(*(part * unit for part in found))
    with np.errstate(all="ignore"):
        if verification.is_finite(reference):
            origin, along = np.zeros_like(x), np.ones((len(x), 1), x.dtype)
            same = verification.agrees(found, origin, along, reference)
            padded.executables.padding_verified = bool(same)


def padded_single(problem: Problem) -> Problem | None:
    """A single fit with its longest term padded, if that is safe and worth it."""
    likelihood, executables = problem.likelihood, problem.executables
    length = max(likelihood.program.shape(rows)[:1] for rows in likelihood.rows)
    if not length or problem.settings.devices or executables.seconds(False) > LONGEST_SECONDS:
        return None
    index = np.arange(padded_lengths(np.array(length))[0])
    slots, first = likelihood.traced.slots, len(problem.layout.slots)
    labels = {slot.label for slot in slots[first:] if slot.shape[:1] == length}
    if not (names := _growing_terms(problem, labels)):
        return None
    inputs = list(problem.inputs)
    for i in (i for i in range(first, len(slots)) if slots[i].label in labels):
        inputs[i] = np.asarray(inputs[i]).take(index, axis=0, mode="clip")
    data = unflatten(likelihood.traced.data, inputs[first : len(slots)])
    data[FREQUENCIES] = _frequencies(problem, inputs, names, index < length[0])
    padded = update_problem(problem, problem.start, data, None, None)
    if padded.executables.padding_verified is None:
        verify(padded, problem)
    return padded if padded.executables.padding_verified else None
