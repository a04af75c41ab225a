"""Look for other maxima from dispersed starts."""

import dataclasses
import functools
import numbers
from collections.abc import Callable

import numpy as np

from jaxmle.engine import driver, precision
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import Progress
from jaxmle.engine.ragged import Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.engine.solve import solve_from
from jaxmle.solver.arrays import put
from jaxmle.solver.records import Bounds
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

MOST_STARTS = 1_000_000
EXAMINED = 8  # of the ascents that end in doubt, the highest few get the solver's full care
SAME = 0.05  # maxima closer than this many errors are one
HIGHER = 1e-6  # the least gain in W for which a fit of a batch gives up its own maximum
ELEMENTS = 2**20  # of the Hessians of the starts that a batch works on at one time

Solve = Callable[[np.ndarray, np.ndarray, int], Solution]  # of fits, their starts, and attempts


def restarted(source: Problem | Ragged, record: Record, count: int, seed: int) -> Record:
    """See `Fit.restart`."""
    _check(count)
    if isinstance(source, Problem) and source.fits is None:
        found = _maxima(source, record.solution, count, seed)
        return dataclasses.replace(Record.of(source, found[0]), maxima=tuple(found))
    ends = record.solution.as_batch()
    best = merged(source, lambda fits, some: _best_of_each(some, ends.take(fits), count, seed))
    return dataclasses.replace(record, solution=best, bias=None)


def _maxima(problem: Problem, solution: Solution, count: int, seed: int) -> list[Solution]:
    """The distinct maxima, highest first. If there is none, the highest end of any kind."""
    options, bounds = driver.default_options(problem), Bounds(problem.lower, problem.upper)

    def solve(_: np.ndarray, starts: np.ndarray, attempts: int) -> Solution:
        return solve_from(problem, starts, bounds, options._replace(attempts=attempts))

    own = solution.as_batch()
    starts = _disperse(np.asarray(problem.start)[None], bounds, own, count, seed)
    ends = _ends(solve, own, starts, margin=-1)
    best, ends = _best(ends)[0], ends.take(0)
    order = np.argsort(-ends.loglik, kind="stable")
    maxima = _distinct(ends, order[ends.status[order] <= Status.NOT_SMOOTH])
    return [ends.take(i) for i in dict.fromkeys([best, *maxima])]


def _best_of_each(problem: Problem, solution: Solution, count: int, seed: int) -> Solution:
    """For each fit of a batch, the first of `_maxima`.

    All fits use the same random numbers, so that none depends on its place in the batch.
    """
    result, size = Solution(*map(np.array, solution)), problem.layout.size
    options, executor = driver.default_options(problem), HostExecutor(problem)
    x0, lower, upper = problem.start_and_bounds()
    # The starts of a fit whose bounds leave no room would all fail.
    wanted = np.flatnonzero((lower < upper).all(axis=1) & (size > 0))
    width = max(ELEMENTS // (count * max(size, 1) ** 2), 1)

    def solve(fits: np.ndarray, rows: np.ndarray, starts: np.ndarray, attempts: int) -> Solution:
        bounds, own = (
            Bounds(lower[fits[rows]], upper[fits[rows]]),
            options._replace(attempts=attempts),
        )
        return driver.solve_lanes(executor, fits[rows], starts, bounds, own).solution

    with Progress(len(wanted), problem.settings.progress) as progress:
        for fits in (wanted[i : i + width] for i in range(0, len(wanted), width)):
            own, bounds = result.take(fits), Bounds(lower[fits, None], upper[fits, None])
            starts = _disperse(x0[fits], bounds, own, count, seed)
            ends = _ends(functools.partial(solve, fits), own, starts, margin=HIGHER)
            best = ends.take((np.arange(len(fits)), _best(ends)))
            same = own.ok & best.ok & (best.loglik < own.loglik + HIGHER)
            moved = ~same & (best.x != own.x).any(axis=1) & np.isfinite(best.loglik)
            fits, best = fits[moved], best.take(moved)
            if len(fits) and problem.settings.covariance != "hessian":
                bounds = Bounds(lower[fits], upper[fits])
                again = solve_from(problem.take(fits), best.x, bounds, options)
                best = again._replace(steps=again.steps + best.steps)
            put(result, fits, best)
            progress.block(len(moved))
    for field in result:
        field.setflags(write=False)
    return result


def _check(count: int) -> None:
    if precision.under_transform():
        raise TypeError("restart() cannot be used under jit, vmap or grad.")
    if not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_STARTS:
        raise ValueError(
            f"`n` must be a whole number of starts from 1 to {MOST_STARTS:,}; got {count!r}."
        )


def _ends(solve: Solve, own: Solution, starts: np.ndarray, margin: float) -> Solution:
    """For each fit, a row of its own end and those of its starts. Unexamined ones have no height.

    An end that is in doubt is examined if it is above the fit's best by `margin`.
    """
    fits, count, size = starts.shape
    flat = solve(np.arange(fits).repeat(count), starts.reshape(fits * count, size), 0)
    found = Solution(*(np.array(a).reshape(fits, count, *a.shape[1:]) for a in flat))
    highest = np.fmax(own.loglik, np.where(found.ok, found.loglik, -np.inf).max(axis=1))
    doubtful = ~found.ok & np.isfinite(found.loglik)
    doubtful &= ~own.ok[:, None] | (found.loglik > highest[:, None] + margin)
    ranks = np.argsort(np.argsort(np.where(doubtful, -found.loglik, np.inf), kind="stable"))
    chosen = np.nonzero(doubtful & (ranks < max(EXAMINED, count // 4)))
    unexamined = ~found.ok
    found.loglik[unexamined], found.status[unexamined] = -np.inf, Status.STALLED
    if len(chosen[0]):
        put(found, chosen, solve(chosen[0], found.x[chosen], 1))
    pairs = zip(own, found, strict=True)
    return Solution(*(np.concatenate([first[:, None], rest], axis=1) for first, rest in pairs))


def _best(ends: Solution) -> np.ndarray:
    """The place of the highest maximum in each row; if there is none, of the highest end."""
    heights = np.where(np.isfinite(ends.loglik), ends.loglik, -np.inf)
    proper = np.where(ends.status <= Status.NOT_SMOOTH, heights, -np.inf)
    # A flat top that is higher than every true maximum is still the best fit. A pole is not.
    flat = np.where(ends.status == Status.NOT_IDENTIFIED, heights, -np.inf)
    return np.select(
        [flat.max(axis=1) > proper.max(axis=1) + 1e-3, proper.max(axis=1) > -np.inf],
        [flat.argmax(axis=1), proper.argmax(axis=1)],
        heights.argmax(axis=1),
    )


def _disperse(x0: np.ndarray, bounds: Bounds, own: Solution, count: int, seed: int) -> np.ndarray:
    """Around each fit and its own start, from a few errors to a few times their size away."""
    shape, (lower, upper), rng = (count, x0.shape[1]), bounds, np.random.default_rng(seed)
    x0 = x0[:, None]
    x = np.where(np.isfinite(own.x[:, None]), own.x[:, None], x0)
    centre = np.where(rng.random((count, 1)) < 0.5, x, x0)
    size = np.maximum(np.abs(centre), np.abs(x - x0))
    error = np.nan_to_num(own.errors[:, None], nan=0, posinf=0)
    size = np.where(size + error > 0, size + error, 1)
    # Each start has its own reach, on a logarithmic scale between the two.
    near = np.minimum(np.where(error > 0, 5 * error, np.inf), 0.2 * size)
    reach = near * (3 * size / near) ** np.sqrt(rng.random((count, 1)))
    shifted = centre + reach * rng.standard_normal(shape)
    scaled = centre * np.exp(np.minimum(reach / size, 1.5) * rng.standard_normal(shape))
    starts = np.where((rng.random(shape) < 0.5) & (centre != 0), scaled, shifted)

    with np.errstate(invalid="ignore"):
        strata = rng.permuted(np.tile(np.arange(count)[:, None], (1, shape[1])), axis=0)
        spread = lower + (upper - lower) * (strata + rng.random(shape)) / count
        mirrored = np.where(
            starts < lower, 2 * lower - starts, np.where(starts > upper, 2 * upper - starts, starts)
        )
    boxed = np.isfinite(lower) & np.isfinite(upper)
    uniform = boxed & ((rng.random((count, 1)) < 0.7) | (mirrored != starts))
    return np.clip(np.where(uniform, spread, mirrored), lower, upper).astype(own.x.dtype)


def _distinct(ends: Solution, order: np.ndarray) -> list[int]:
    kept = []
    while len(order):
        first = order[0]
        kept.append(first)
        errors = ends.take(first).errors
        # Where a parameter has no error, as on a flat top, an equal height has to do.
        apart = np.any(np.abs(ends.x[order] - ends.x[first]) > SAME * errors, axis=1)
        order = order[apart | (np.abs(ends.loglik[order] - ends.loglik[first]) > 1e-3)]
    return kept
