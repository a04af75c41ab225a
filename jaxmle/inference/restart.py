"""Look for other maxima from dispersed starts."""

import numbers

import numpy as np

from jaxmle.engine.driver import default_options
from jaxmle.engine.problem import Problem
from jaxmle.engine.solve import solve_from
from jaxmle.solver.records import Bounds
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

MOST_STARTS = 1_000_000
EXAMINED = 8  # of the ascents that end in doubt, the highest few get the solver's full care
SAME = 0.05  # maxima closer than this many errors are one


def find_maxima(problem: Problem, solution: Solution, count: int, seed: int) -> list[Solution]:
    """The distinct maxima, highest first. If there is none, the highest end of any kind."""
    if not isinstance(count, numbers.Integral) or not 1 <= count <= MOST_STARTS:
        raise ValueError(
            f"`n` must be a whole number of starts from 1 to {MOST_STARTS:,}; got {count!r}."
        )
    options, bounds = default_options(problem.settings), Bounds(problem.lower, problem.upper)

    def solve(starts: np.ndarray, attempts: int) -> Solution:
        return solve_from(problem, starts, bounds, options._replace(attempts=attempts))

    found = solve(_disperse(problem, solution, count, np.random.default_rng(seed)), 0)
    doubtful = np.flatnonzero(~found.ok & np.isfinite(found.loglik))
    if solution.ok:
        doubtful = doubtful[
            found.loglik[doubtful]
            > max(solution.loglik, found.loglik[found.ok].max(initial=-np.inf)) - 1
        ]
    examined = solve(
        found.x[doubtful[np.argsort(-found.loglik[doubtful])][: max(EXAMINED, count // 4)]], 1
    )
    ends = Solution(
        *map(np.concatenate, zip(solution.take(None), found.take(found.ok), examined, strict=True))
    )

    order = np.argsort(-np.where(np.isfinite(ends.loglik), ends.loglik, -np.inf), kind="stable")
    maxima = [ends.take(i) for i in _distinct(ends, order[ends.status[order] <= Status.NOT_SMOOTH])]
    # A flat top that is higher than every true maximum is still the best fit. A pole is not.
    flat = order[ends.status[order] == Status.NOT_IDENTIFIED]
    if len(flat) and (not maxima or ends.loglik[flat[0]] > maxima[0].loglik + 1e-3):
        maxima.insert(0, ends.take(flat[0]))
    return maxima or [ends.take(order[0])]


def _disperse(
    problem: Problem, solution: Solution, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Around the fit and its own start, from a few errors to a few times their size away."""
    shape = (count, problem.layout.size)
    lower, upper = problem.lower, problem.upper
    centre = np.where(rng.random((count, 1)) < 0.5, solution.x, problem.start)
    size = np.maximum(np.abs(centre), np.abs(solution.x - problem.start))
    error = np.nan_to_num(solution.errors, nan=0, posinf=0)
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
    return np.where(uniform, spread, mirrored)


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
