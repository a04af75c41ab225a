"""How many counts a likelihood ratio rests on, which says whether its χ² threshold holds.

Between two points, the ratio is a weighted sum of counts. Its variance squared, over its fourth
cumulant, is the expected count if there is one bin, and otherwise counts only the bins that
matter. Terms that are not counts add to the variance alone.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions import Binomial
from jaxmle.distributions.discrete import Counts
from jaxmle.engine.problem import Problem
from jaxmle.inference import residuals
from jaxmle.inference.residuals import flat
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective

FEWEST = 5  # below this mean, the coverage of an interval for one count is often 5 points too low
UNSEEN = 1e-3  # if the events make up less of a drop, it comes from where there are none
MOST_ELEMENTS = 2**20  # in memory at one time


class _Kind(enum.Enum):
    COUNTS = enum.auto()
    EVENTS = enum.auto()  # an unbinned sample of random size
    OTHER = enum.auto()


def are_too_few(problem: Problem, best: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """For each fit and each of its `tested` points, (fits, points, parameters)."""
    likelihood, structure = problem.likelihood, problem.likelihood.structure
    few = np.zeros(tested.shape[:2], bool)
    if likelihood.weighted or all(t.family and _kind(t) is _Kind.OTHER for t in structure.terms):
        return few
    together = max(MOST_ELEMENTS // sum(map(structure.size_of_values, structure.terms)), 1)
    for first in range(0, len(best), together):
        fits = slice(first, first + together)
        some = problem if problem.fits is None else problem.take(fits)
        with np.errstate(all="ignore"):
            here = _means(some, best[fits])
            for i in range(tested.shape[1]):
                few[fits, i] = _effective_counts(here, _means(some, tested[fits, i])) < FEWEST
    return few


class _Means(NamedTuple):
    """One term at one point, with a row for each fit."""

    kind: _Kind
    loglik: np.ndarray
    values: np.ndarray  # expected counts, or else log-densities; none for an `Extended`'s total
    times: np.ndarray


def _effective_counts(here: list[_Means], there: list[_Means]) -> np.ndarray:
    variance, fourth, drop = np.zeros((3, len(here[0].values)))
    has_counts = False
    for a, b in zip(here, there, strict=True):
        drop += a.loglik - b.loglik
        if _Kind.OTHER in (a.kind, b.kind):
            variance += 2 * np.abs(a.loglik - b.loglik) * bool(a.values.size)
            continue
        has_counts = True
        # An event is a bin that has one count, and whose mean changes as its density does.
        first, second = (
            (1, np.exp(b.values - a.values)) if a.kind is _Kind.EVENTS else (a.values, b.values)
        )
        shares = np.where(a.times > 0, 4 * (np.sqrt(second) - np.sqrt(first)) ** 2, 0)
        variance += np.sum(a.times * shares, axis=1)
        fourth += np.sum(
            np.where(shares > 0, a.times * shares**2 * 2 / (first + second), 0), axis=1
        )
    counts = np.where(variance < UNSEEN * drop, 0, variance**2 / fourth)
    return np.where(has_counts & (drop > UNSEEN), counts, np.inf)


def _means(problem: Problem, x: np.ndarray) -> list[_Means]:
    found = []
    for i, (rows, values, times) in enumerate(_read(problem, x)):
        term = problem.likelihood.terms[i]
        kind = _kind(term)
        if term.family is None and term.observations:
            means = _poisson_means(problem, x, i)
            kind, values = (kind, values) if means is None else (_Kind.COUNTS, means)
        found.append(_Means(kind, rows[:, 0], values, times))
    return found


def _poisson_means(problem: Problem, x: np.ndarray, i: int) -> np.ndarray | None:
    """The means of a bare term, if it proves to be Poisson in one of the model's arrays.

    It then is -mean where that array is 0, and log(mean) - mean where it is 1.
    """
    structure = problem.likelihood.structure
    for column in structure.columns.values():
        given = np.asarray(problem.inputs[column.position])
        fits_rows = column.shape == structure.shape_of_rows(structure.terms[i])
        if not fits_rows or given.dtype.kind == "c" or np.any((given < 0) | (given % 1 > 0)):
            continue
        before, after = problem.inputs[: column.position], problem.inputs[column.position + 1 :]
        at_0, at_1 = (
            _read(problem._replace(inputs=(*before, np.full_like(given, n), *after)), x)[i][1]
            for n in (0, 1)
        )
        agrees = np.isclose(np.exp(at_1 - at_0), -at_0, rtol=1e-3, atol=0)
        if agrees.any() and np.all(agrees | np.isnan(at_0)):  # a failed fit of a batch is NaN
            return -at_0
    return None


def _read(problem: Problem, x: np.ndarray) -> list[list[np.ndarray]]:
    arrays = [flat(array) for array in residuals.at_each(problem, _arrays, x)]
    return [arrays[i : i + 3] for i in range(0, len(arrays), 3)]


def _kind(term: Term) -> _Kind:
    if term.family is None:
        return _Kind.OTHER
    if not term.distribution(term.parameters).has_fixed_size:
        return _Kind.EVENTS
    return _Kind.COUNTS if residuals.is_discrete(term) else _Kind.OTHER


def _arrays(objective: Objective, x: Array) -> list[Array]:
    """For each term: its part of W, its expected counts or else its rows, and their frequencies."""
    found = []
    for term in objective.likelihood.terms:
        values = rows = jnp.asarray(objective.evaluate(x, [term.rows])[term.rows])
        times = residuals.frequencies(objective, x, term)
        if _kind(term) is _Kind.COUNTS:
            value, distribution = objective.observed(x, term)
            if isinstance(distribution, Counts | Binomial):
                value, counts = residuals.as_counts(value, distribution)
                values = counts.expected(value)
            else:
                try:
                    values = jnp.broadcast_to(distribution.mean, distribution.full_shape(value))
                except ValueError:  # a foreign distribution need not have a mean
                    values = jnp.full_like(rows, np.nan)
        elif not term.observations:
            values = jnp.zeros(0)
        total = jnp.sum(jnp.where(times > 0, times * rows, 0))
        found += [total, values, residuals.along_rows(times, values)]
    return found
