"""Pad data to a few common lengths, so that a new number of rows compiles nothing.

The padding repeats the last row, which is as possible as any, and has a frequency of zero. That is
done only where the traced model proves its rows independent, and is then checked against the
model without padding.
"""

from collections.abc import Collection

import numpy as np

from jaxmle.engine import evaluate, precision
from jaxmle.engine.arguments import arguments_of
from jaxmle.engine.build import update_problem
from jaxmle.engine.compile import UNOPTIMISED_SECONDS
from jaxmle.engine.problem import Problem
from jaxmle.model.binding import FREQUENCIES
from jaxmle.model.data import Each
from jaxmle.model.roles import Role
from jaxmle.model.tracing import paddable_terms
from jaxmle.objective import verification
from jaxmle.solver import tolerances

SHORTEST = 64  # padded lengths are this times a power of four
LONGEST_SECONDS = 4 * UNOPTIMISED_SECONDS  # for an evaluation; a longer fit dwarfs its compilation


def padded_lengths(lengths: np.ndarray) -> np.ndarray:
    """The common length that each of these is padded to."""
    return SHORTEST * 4 ** np.ceil(np.log2(np.maximum(lengths / SHORTEST, 1)) / 2).astype(int)


def masked(problem: Problem, labels: Collection[str], mask: np.ndarray) -> Problem | None:
    """The problem with the rows of the padded `labels` counted only where `mask` is true.

    It is None if the model does not allow that. In a batch, the mask has a row for each fit.
    """
    likelihood = problem.likelihood
    if likelihood.structure.units.having(Role.EVENTS):  # frequencies would make rows of its bins
        return None
    with precision.scope(problem.settings.dtype):
        groups = arguments_of(problem, problem.start).in_order()
        arguments = [argument for group in groups for argument in group]
        names = paddable_terms(problem.settings.model, arguments, likelihood.traced.slots, labels)
    if not names:
        return None
    frequencies: dict[str | None, Each | np.ndarray] = {}
    for term in (term for term in likelihood.terms if term.observations):
        i = likelihood.structure.position_of_frequencies(term)
        if i is not None:
            given = np.asarray(problem.inputs[i])
            frequencies[term.name] = Each(given) if problem.per_fit[i] else given
        if term.name in names:
            both = mask if i is None else (mask.T * given.T).T
            frequencies[term.name] = both if problem.fits is None else Each(both)
    return update_problem(problem, problem.start, {FREQUENCIES: frequencies}, None, None)


def verify(padded: Problem, exact: Problem) -> None:
    """Record whether a padded single fit equals the same one without padding, at its start."""
    x = np.asarray(exact.start)
    direction = 0.01 * (tolerances.magnitude(x, x) * tolerances.generic_weights(len(x), x.dtype))
    found, reference = (
        evaluate.as_written_along(p, x, direction[:, None]) for p in (padded, exact)
    )
    with np.errstate(all="ignore"):
        if verification.is_finite(reference):
            origin, along = np.zeros(1, x.dtype), np.ones((1, 1), x.dtype)
            same = verification.agrees(found, origin, along, reference)
            padded.executables.padding_verified = bool(same)


def padded_single(problem: Problem) -> Problem | None:
    """A single fit with its longest term padded, if that is safe and worth it."""
    likelihood, executables = problem.likelihood, problem.executables
    length = max(likelihood.program.shape(rows)[:1] for rows in likelihood.rows)
    if not length or problem.settings.devices or executables.seconds(False) > LONGEST_SECONDS:
        return None
    index = np.arange(padded_lengths(np.array(length))[0])
    with precision.scope(problem.settings.dtype):
        columns = arguments_of(problem, problem.start).data.values()
    labels = {e.label for column in columns for e in column.entries if e.shape[:1] == length}
    data = {
        column.name: column.structure.unflatten(
            [
                np.asarray(e.value).take(index, axis=0, mode="clip")
                if e.label in labels
                else e.value
                for e in column.entries
            ]
        )
        for column in columns
    }
    try:
        longer = update_problem(problem, problem.start, data, None, None)
    except (TypeError, ValueError, IndexError):  # the model closes over an array of that length
        return None
    padded = masked(longer, labels, index < length[0])
    if padded and padded.executables.padding_verified is None:
        verify(padded, problem)
    return padded if padded and padded.executables.padding_verified else None
