"""Test a fit by the rank of its misfit among those of fitted toys: the parametric bootstrap."""

import zlib

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from jaxmle.distributions import Binomial, Distribution, MultivariateNormal, Normal
from jaxmle.engine.problem import Problem
from jaxmle.inference import deviance, residuals, simulation
from jaxmle.inference.profiler import has_height
from jaxmle.model.structure import Structure
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

PEARSON, SHAPE = "Pearson's χ²", "Anderson-Darling"
# A fit goes on to the next number of toys while fewer than `ENOUGH` of them fit worse than its
# data, which gives a small p to a fifth of itself and spends little on a large one.
STAGES, ENOUGH = (199, 599, 1999), 20
MOST_ELEMENTS = 2**22  # of toys, or of their statistics, in memory at one time
DECIMALS = 5  # statistics that agree to so many are tied; the rest is the solver's rounding


def name_of(structure: Structure, term: Term) -> str:
    """The name of the statistic that is reported for a term."""
    discrete = term.distribution(term.parameters).discrete
    return residuals.kind_of(structure, term) or (PEARSON if discrete else SHAPE)


def by_simulation(
    problem: Problem, top: Solution, count: int | None, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each fit: the statistics and p-values of the whole and of each term, and the method.

    Without a `count` of toys, their number follows `STAGES`.
    """
    structure, stages = problem.likelihood.structure, STAGES if count is None else (count,)
    simulation.check_request(stages[0], seed)
    problem = problem.with_covariance("hessian")
    seen = residuals.at_each(problem, _probes, top.x)
    # Each fit's toys come from a seed of its own, or all p-values of a batch would share the luck
    # of one set of toys. It is taken from the data, so it is the same in any batch.
    values = np.hstack(residuals.at_each(problem, _values, top.x)).astype(np.float32)
    seeds = np.array([zlib.crc32(row.tobytes(), seed) for row in values], np.uint32)

    pvalues, used = np.empty((len(seeds), len(seen) + 1)), np.empty(len(seeds), int)
    together = max(MOST_ELEMENTS // (stages[-1] * len(seen)), 1)
    for examined in (False, True):
        alike = np.flatnonzero((top.status == Status.NOT_SMOOTH) == examined)
        for fits in (alike[i : i + together] for i in range(0, len(alike), together)):
            columns = [own[fits, None, 1:] for own in seen]
            for stage in stages:
                numbers = np.arange(columns[0].shape[1] - 1, stage)
                more = _of_toys(problem, top, fits, seeds, numbers, examined)
                columns = [np.hstack(pair) for pair in zip(columns, more, strict=True)]
                pvalues[fits] = _pvalues(structure, columns)
                used[fits] = np.isfinite(columns[0][:, 1:, 0]).sum(axis=1)
                going_on = np.any(pvalues[fits] * (used[fits, None] + 1) < ENOUGH, axis=1)
                fits, columns = fits[going_on], [own[going_on] for own in columns]
                if not len(fits):
                    break

    statistics = np.column_stack([own[:, 0] for own in seen])
    names = " and ".join(dict.fromkeys(name_of(structure, t) for t in structure.observed_terms))
    names += " and runs of residuals" * any(own.shape[1] > 2 for own in seen)
    methods = np.array([f"{names} against simulation of {n} toys" for n in used.tolist()], object)
    return np.column_stack([statistics.sum(axis=1), statistics]), pvalues, methods


def _of_toys(
    problem: Problem,
    top: Solution,
    fits: np.ndarray,
    seeds: np.ndarray,
    numbers: np.ndarray,
    examined: bool,
) -> list[np.ndarray]:
    """For each term, what is compared: (fits, toys, columns).

    It is NaN for a toy that reached no maximum, since such data would not have been tested.
    Where that is the rule, as when a parameter runs away, each toy counts wherever it stopped.
    """
    structure = problem.likelihood.structure
    owners, numbers = fits.repeat(len(numbers)), np.tile(numbers, len(fits))
    together = max(MOST_ELEMENTS // sum(map(structure.size_of_values, structure.terms)), 1)
    parts = []
    for first in range(0, len(owners), together):
        own, number = owners[first : first + together], numbers[first : first + together]
        source = problem if problem.fits is None else problem.take(own)
        keys = np.column_stack([seeds[own], number]).astype(np.uint32)
        toys = simulation.toys_at(source, top.x[own], keys)
        ends = simulation.maximised(toys, top.x[own], attempts=int(examined))
        outcomes = np.column_stack([has_height(ends), np.isfinite(ends.loglik)])
        parts.append([outcomes, *residuals.at_each(toys, _probes, ends.x)])
    outcomes, *probes = (
        np.concatenate(pieces).reshape(len(fits), -1, pieces[0].shape[1])
        for pieces in zip(*parts, strict=True)
    )
    reached, finite = np.split(outcomes, 2, axis=2)
    kept = np.where(reached.mean(axis=1, keepdims=True) > 0.5, reached, finite)
    return [np.where(kept, probe[..., 1:], np.nan) for probe in probes]


def _pvalues(structure: Structure, columns: list[np.ndarray]) -> np.ndarray:
    """Of the whole and of each term. The data come first along the axis of toys."""
    if len(columns) == 1:
        return _combined(columns[0])[:, None].repeat(2, axis=1)
    # Sums of squares add up, which is stronger than combining their ranks.
    are_sums = [bool(residuals.kind_of(structure, term)) for term in structure.observed_terms]
    pairs = list(zip(columns, are_sums, strict=True))
    sums = [own[..., :1] for own, is_sum in pairs if is_sum]
    others = [own[..., is_sum:] for own, is_sum in pairs]
    whole = np.dstack([np.sum(sums, axis=0), *others] if sums else others)
    return np.column_stack([_combined(own) for own in (whole, *columns)])


def _combined(columns: np.ndarray) -> np.ndarray:
    """The p-value of the data, with the ranks in several columns combined by Fisher's method."""
    valid = ~np.isnan(columns).any(axis=2)
    score = columns[..., 0]
    if columns.shape[2] > 1:
        score = -np.log([_chances(own, valid) for own in np.moveaxis(columns, 2, 0)]).sum(axis=0)
    return np.where(valid[:, 0] & valid[:, 1:].any(axis=1), _chances(score, valid)[:, 0], np.nan)


def _chances(statistics: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The share of each row's valid elements that are at least as large. Other ties count half."""
    from scipy.stats import rankdata

    descending = np.where(valid, -np.round(statistics, DECIMALS), np.inf)
    return rankdata(descending, axis=1) / np.maximum(valid.sum(axis=1, keepdims=True), 1)


def _values(objective: Objective, x: Array) -> list[Array]:
    terms = objective.likelihood.structure.observed_terms
    return [objective.observed(x, term)[0].ravel() for term in terms]


def _probes(objective: Objective, x: Array) -> list[Array]:
    """For each term, the statistic to report, and then those to compare with toys."""
    terms = objective.likelihood.structure.observed_terms
    return [jnp.stack(_probes_of(objective, x, term)) for term in terms]


def _probes_of(objective: Objective, x: Array, term: Term) -> list[Array]:
    value, distribution = objective.observed(x, term)
    kind = residuals.kind_of(objective.likelihood.structure, term)
    times = residuals.frequencies(objective, x, term)

    def total(array: Array) -> Array:
        return jnp.sum(residuals.along_rows(times, array) * array)

    if kind == residuals.CHI2:
        return [total(residuals.whitened(value, distribution) ** 2)] * 2
    if isinstance(distribution, MultivariateNormal):
        tails = Normal().log_tails(distribution.standardised(value))
        return [_anderson_darling(*tails, times[..., None])] * 2
    if distribution.event_shape and not kind:
        below, above = (jnp.moveaxis(a, -1, 0) for a in distribution.marginal_tails(value))
        columns = [_anderson_darling(b, a, times) for b, a in zip(below, above, strict=True)]
        return [jnp.stack(columns).sum()] * 2
    if kind == residuals.DEVIANCE:
        cells, counts = residuals.as_counts(value, distribution)
        reported = total(counts.deviance(cells))
        if not isinstance(distribution, Binomial):
            # Low counts tie a deviance to the fitted means. Centred, it is nearly free of them.
            return [reported, reported - total(deviance.moments(counts.expected(cells), 1)[0])]
    if distribution.discrete:
        centre, variance = distribution.mean, distribution.variance
        if isinstance(distribution, Binomial):
            # A surprise in one trial would swamp the rest, so each variance is raised by 1.
            weight = 1 / (variance + 1)
        else:
            weight = 1 / jnp.where(variance > 0, variance, 1)
        pulls = (value - centre) * jnp.sqrt(weight)
        compared = total(pulls**2 - weight * variance) if kind else total(pulls**2)
        reported = reported if kind else compared
    else:
        below, above = distribution.log_tails(value)
        centre, pulls = distribution.log_tails(value.mean())[1], jnp.exp(below) - 0.5
        reported = compared = _anderson_darling(below, above, times)
    return [reported, compared, *_runs(distribution, centre, times * pulls)]


def _runs(distribution: Distribution, centre: Array, pulls: Array) -> list[Array]:
    """A wrong curve leaves runs of residuals, when they are ordered by what the model expects."""
    if not distribution.batch_shape:
        return []
    order = jnp.argsort(jnp.broadcast_to(centre, pulls.shape).ravel())
    return [jnp.mean(jnp.cumsum(pulls.ravel()[order]) ** 2)]


def _anderson_darling(below: Array, above: Array, times: Array) -> Array:
    """n ∫ (empirical cdf - u)² / (u (1 - u)) du, from the logarithms of each value's tails."""
    logits, counts = (a.ravel() for a in jnp.broadcast_arrays(below - above, times))
    # XLA sorts one array twice as fast as two, and would work the tails out again to gather them.
    if times.size == 1:
        logits, times = lax.sort(logits, is_stable=False), counts
    else:
        logits, times = lax.sort((logits, counts), is_stable=False)
    below, above = (jnp.maximum(nn.log_sigmoid(side), -700) for side in (logits, -logits))
    count = jnp.maximum(times.sum(), 1)
    middle = (jnp.cumsum(times) - times / 2) / count
    return -count - 2 * jnp.sum(times * (middle * below + (1 - middle) * above))
