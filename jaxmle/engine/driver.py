"""The one policy for solving fits: ascend, examine what is in doubt, and finish.

Every path takes these steps: a single fit, a batch, the pinned fits of a profile, and a fit under
a transform. They differ only in their executor.
"""

import functools

import numpy as np

from jaxmle.engine.compile import HEAVY_ELEMENTS
from jaxmle.engine.executor import Executor
from jaxmle.engine.problem import Problem
from jaxmle.model.likelihood import Likelihood
from jaxmle.solver import tolerances
from jaxmle.solver.arrays import Numeric, array_module, pairs, put, take
from jaxmle.solver.maximise import Outcome, is_doubtful, maximise, steps_per_ascent
from jaxmle.solver.records import Bounds, Lanes, SolverOptions
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status

# The default budgets of steps for one fit. A batch's is lower, because a few hopeless fits would
# otherwise take most of its time.
SINGLE_STEPS, BATCH_STEPS = 5000, 400
EXAMINED_ELEMENTS = 2**15  # of the Hessians of the fits that are examined together


def default_options(problem: Problem, warm: bool = False) -> SolverOptions:
    """`warm` says that the start is probably near the maximum."""
    settings = problem.settings
    steps = BATCH_STEPS if settings.batch else SINGLE_STEPS
    stops_sooner = settings.batch or settings.latent
    accuracy = tolerances.BATCH_ACCURACY if stops_sooner else tolerances.SINGLE_ACCURACY
    return SolverOptions(
        max_steps=steps if settings.max_steps is None else settings.max_steps,
        accuracy=tolerances.FLOAT32_ACCURACY if settings.dtype.itemsize == 4 else accuracy,
        exact_steps=float(warm),
    )


def solve_lanes(
    executor: Executor,
    fits: np.ndarray,
    x0: np.ndarray,
    bounds: Bounds,
    options: SolverOptions,
    keep_basis: bool = False,
) -> Outcome:
    """One solve for each row of `x0`, on its own fit's data. Errors are from the Hessian."""
    solution, basis = maximise_lanes(executor, fits, x0, bounds, options, keep_basis)
    has_checks = executor.likelihood.program.checks
    failed = executor.failed_checks(fits, solution.x) if has_checks else None
    units = None if executor.units is None else executor.units[fits]
    return finish(executor.likelihood, Outcome(solution, basis), x0, bounds, units, failed)


def maximise_lanes(
    executor: Executor,
    fits: np.ndarray,
    x0: np.ndarray,
    bounds: Bounds,
    options: SolverOptions,
    keep_basis: bool,
) -> Outcome:
    """Ascend and examine. A fit whose angle may be on the wrong side of its circle starts again."""
    outcome = _examined(executor, fits, x0, bounds, options, keep_basis)
    end, periods = outcome.solution, executor.likelihood.symmetries.periods
    if periods is None:
        return outcome

    def try_again(turned: np.ndarray, x: np.ndarray, turns: float) -> None:
        if not len(rows := np.flatnonzero(turned.any(axis=1))):
            return
        x, (lower, upper) = x[rows], take(bounds, rows)
        shift = np.where(turned[rows], np.where(x - lower > upper - x, -turns, turns) * periods, 0)
        start = np.clip(x + shift, lower, upper).astype(x.dtype)
        other = _examined(executor, fits[rows], start, Bounds(lower, upper), options, keep_basis)
        other.solution.steps[:] += end.steps[rows]
        higher = other.solution.loglik > end.loglik[rows] + tolerances.SAME_HEIGHT
        put(outcome, rows[higher], take(other, higher))

    # An angle that starts opposite to the truth drives its amplitude to zero, and is lost.
    is_lost = (end.status == Status.NOT_IDENTIFIED.value)[:, None] & (end.direction != 0)
    try_again(is_lost & np.isfinite(periods), x0, 0.5)
    try_again(on_seam(end, bounds, periods), end.x, 1)
    return outcome


def on_seam(end: Solution, bounds: Bounds, periods: np.ndarray) -> Numeric:
    """The angles that a bound holds, though the circle goes on at the other bound."""
    return end.held & (bounds.lower < bounds.upper) & np.isfinite(periods)


def _examined(
    executor: Executor,
    fits: np.ndarray,
    x0: np.ndarray,
    bounds: Bounds,
    options: SolverOptions,
    keep_basis: bool,
) -> Outcome:
    if not x0.size:
        end = evaluated(executor.values(fits, x0), x0)
        return Outcome(end, end.basis)
    end = executor.ascend(fits, x0, bounds, first_ascent(options))
    outcome = Outcome(end, end.basis if keep_basis else None)
    if end.ok.all():
        return outcome
    doubtful = np.flatnonzero(is_doubtful(end, options))
    lanes = Lanes(executor.for_examination(), fits, x0, bounds)
    options = options._replace(is_costly=executor.likelihood.largest >= HEAVY_ELEMENTS)
    count = max(EXAMINED_ELEMENTS // x0.shape[1] ** 2, 1)
    for some in (doubtful[i : i + count] for i in range(0, len(doubtful), count)):
        solution, basis = maximise(lanes.take(some), end.take(some), options)
        put(outcome, some, Outcome(solution, basis if keep_basis else None))
    return outcome


@functools.lru_cache(maxsize=64)
def first_ascent(options: SolverOptions) -> SolverOptions:
    return options._replace(max_steps=steps_per_ascent(options.max_steps))


def evaluated(values: Numeric, x: Numeric) -> Solution:
    """The solutions where there is nothing to vary: no free parameter, or no fit."""
    xp = array_module(values, x)
    status = xp.where(xp.isfinite(values), Status.CONVERGED.value, Status.NOT_FINITE.value)
    zeros, matrix = xp.zeros(len(x), np.int32), x[:, None] * x[..., None]
    return Solution(values, status.astype(np.int32), zeros, zeros, x, x, x, x > 0, matrix, matrix)


def finish(
    likelihood: Likelihood,
    outcome: Outcome,
    x0: Numeric,
    bounds: Bounds,
    units: Numeric | None,
    failed: Numeric | None,
) -> Outcome:
    """Back to the units of W, with the model's own checks applied and its symmetries undone.

    `failed` is the `Cause` of each fit's failed check, or zero.
    """
    (end, basis), xp = outcome, array_module(outcome.solution.x)
    if units is not None:
        scale = units[:, None, None]
        basis = None if basis is None else basis / xp.sqrt(scale)
        end = end._replace(
            loglik=end.loglik * units, score=end.score * units[:, None],
            hessian=end.hessian * scale, covariance=end.covariance / scale,
        )  # fmt: skip
    if failed is not None:
        # NEGATIVE is reported only at the top of W, so that a profile can use its height.
        applies = xp.where(failed == Cause.NEGATIVE.value, end.at_top, xp.isfinite(end.loglik))
        end = with_failure(end, (failed > 0) & applies, Status.STALLED, failed)
    even, _, periods = likelihood.symmetries
    if periods is not None:
        end = end._replace(x=_unwound(end, x0, bounds, periods))
    if even is None:
        return Outcome(end, basis)

    # A parameter whose sign W ignores, such as a width, gets the sign that it started with.
    flipped = even & (((end.x < 0) & (x0 > 0)) | ((end.x > 0) & (x0 < 0)))
    if xp is np and not flipped.any():
        return Outcome(end, basis)
    flipped &= (bounds.lower < -end.x) & (-end.x < bounds.upper) & ~end.held
    if xp is not np:
        return _mirrored(Outcome(end, basis), flipped)
    rows = np.flatnonzero(flipped.any(axis=1))
    put(Outcome(end, basis), rows, _mirrored(take(Outcome(end, basis), rows), flipped[rows]))
    return Outcome(end, basis)


def with_failure(end: Solution, failed: Numeric, status: Status, cause: Numeric) -> Solution:
    xp = array_module(end.x, failed)
    return end._replace(
        status=xp.where(failed, status.value, end.status),
        cause=xp.where(failed, cause, end.cause),
        covariance=xp.where(pairs(failed[:, None]), np.nan, end.covariance),
    )


def _unwound(end: Solution, x0: Numeric, bounds: Bounds, periods: np.ndarray) -> Numeric:
    """Each angle on the turn that is nearest to its start, if the bounds allow."""
    xp, lengths = (
        array_module(end.x),
        np.where(np.isfinite(periods), periods, 0).astype(end.x.dtype),
    )
    x = end.x - xp.round((end.x - x0) / periods.astype(end.x.dtype)) * lengths
    return xp.where((bounds.lower < x) & (x < bounds.upper) & ~end.held, x, end.x)


def _mirrored(outcome: Outcome, flipped: Numeric) -> Outcome:
    end, basis = outcome
    sign = 1 - 2 * flipped.astype(end.x.dtype)
    signs = sign[:, None] * sign[..., None]
    end = end._replace(
        x=sign * end.x, score=sign * end.score, direction=sign * end.direction,
        hessian=signs * end.hessian, covariance=signs * end.covariance,
    )  # fmt: skip
    return Outcome(end, None if basis is None else sign[..., None] * basis)
