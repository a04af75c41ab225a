"""Say what kind of point a polished ascent has reached."""

from typing import NamedTuple

import numpy as np

from jaxmle.solver import tolerances
from jaxmle.solver.arrays import diagonals, pairs
from jaxmle.solver.linalg import inverse_of
from jaxmle.solver.polish import Polished
from jaxmle.solver.rays import Survey
from jaxmle.solver.records import Lanes
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status

NEAR_RIDGE = 0.01  # errors


class _Finding(NamedTuple):
    applies: np.ndarray
    status: Status
    cause: Cause = Cause.PLAIN
    direction: np.ndarray | float = 0.0  # non-zero for the coordinates to name
    covariance: np.ndarray | float = np.nan


def diagnose(lanes: Lanes, end: Solution, point: Polished, rays: Survey) -> Solution:
    """Each lane gets the first finding that applies to it."""
    (value, score, curvature), held = point.model, point.held
    broken = ~held & ~np.isfinite(score + diagonals(curvature))
    unresolved = point.resolution >= tolerances.COARSEST_RESOLUTION
    squares = tolerances.squared_resolutions(point.x, lanes.x0, diagonals(curvature))
    coarse = ~held & (np.sqrt(squares) > tolerances.COARSEST_RESOLUTION / held.shape[1])
    pole = _towards_pole(point, lanes.x0, unresolved, coarse)

    # Beside a sheer fall, the curvature is that of a plateau, and gives no error that means much.
    on_plateau = np.any(rays.sheer[:, :, None] & (abs(point.axes) > 0.1), axis=1)
    flat_axes = (~point.identified | on_plateau) & (point.lengths > 0)
    weights = tolerances.generic_weights(held.shape[1], score.dtype)
    # One flat direction that involves every coordinate that any of them does.
    flat = _denoised(point.unit * np.matvec(point.axes, flat_axes * weights), point)
    maximum = point.stationary & ~flat_axes.any(axis=1)
    # Newton's method closes in on a curved ridge only slowly, long after W has stopped rising.
    on_ridge = point.stationary | (flat_axes.any(axis=1) & (point.decrement < NEAR_RIDGE))
    bounded = np.any(held & (lanes.bounds.lower < lanes.bounds.upper), axis=1)
    inverse, definite = inverse_of(curvature, held | rays.rough)
    of_smooth = np.where(pairs(~rays.rough & definite[:, None]), inverse, np.nan)
    of_identified = np.where(pairs(flat == 0), point.covariance, np.nan)
    runaway, spent = _denoised(rays.runaway, point), end.status == Status.MAX_STEPS

    of_rest = _beside_runaway(point, rays, runaway)

    findings = [
        _Finding(~np.isfinite(value), Status.NOT_FINITE),
        _Finding(broken.any(axis=1), Status.NOT_FINITE, Cause.DERIVATIVE, broken),
        _Finding(pole.any(axis=1), Status.NO_MAXIMUM, Cause.POLE, pole),
        _Finding(unresolved, Status.STALLED, Cause.PRECISION, coarse),
        _Finding(rays.runaway.any(axis=1), Status.NO_MAXIMUM, Cause.PLAIN, runaway, of_rest),
        _Finding(maximum & bounded, Status.AT_BOUND, covariance=point.covariance),
        _Finding(maximum, Status.CONVERGED, covariance=point.covariance),
        _Finding(rays.edge.any(axis=1), Status.NOT_SMOOTH, Cause.EDGE, rays.rough, of_smooth),
        _Finding(rays.rough.any(axis=1), Status.NOT_SMOOTH, Cause.PLAIN, rays.rough, of_smooth),
        _Finding(on_ridge & ~spent, Status.NOT_IDENTIFIED, Cause.PLAIN, flat, of_identified),
        _Finding(spent, Status.MAX_STEPS, direction=end.direction),
        _Finding(np.ones_like(spent), Status.STALLED, direction=_steepest(point)),
    ]
    applies, statuses, causes, directions, covariances = zip(*findings, strict=True)
    return Solution(
        loglik=value,
        status=np.select(applies, statuses).astype(np.int32),
        cause=np.select(applies, causes).astype(np.int32),
        steps=end.steps + point.steps,
        x=point.x,
        score=score,
        direction=np.select([a[:, None] for a in applies], directions).astype(score.dtype),
        held=held,
        hessian=-curvature,
        covariance=np.select([a[:, None, None] for a in applies], covariances).astype(score.dtype),
    )


def _towards_pole(
    point: Polished, x0: np.ndarray, unresolved: np.ndarray, coarse: np.ndarray
) -> np.ndarray:
    """The sign of each coordinate's way to where the function is infinite; zeros if it is not."""
    x, (_, score, curvature), unresolved = point.x, point.model, unresolved[:, None]
    # Near a pole, a coordinate still climbs, ever more steeply, at the limit of precision.
    climbing = ~point.held & (diagonals(curvature) < 1e-6 * score**2) & (abs(score * x) > 0.01)
    at_limit = climbing & (unresolved | (abs(score) * tolerances.spacing(x, x0) > 1e3))
    overflowing = tolerances.near_overflow(x, x0) & (score * x > 0.01)
    # Or it has changed by half the digits that a number has, and still climbs, while it squeezes
    # the error of another coordinate down to nothing.
    decades = np.log(abs(x) / tolerances.magnitude(x0, x0)) / -np.log(tolerances.epsilon(x))
    squeezing = unresolved & ~coarse & (abs(decades) > 0.5) & (score * x * np.sign(decades) > 0.1)
    return np.where(
        np.any(at_limit | overflowing, axis=1, keepdims=True),
        np.sign(score) * (climbing | overflowing),
        np.sign(score) * (squeezing & ~point.held),
    )


def _beside_runaway(point: Polished, rays: Survey, runaway: np.ndarray) -> np.ndarray:
    """The covariance of the coordinates that have a proper maximum while others run away.

    Holding the runaway's leading coordinate stops it, and leaves all other directions free.
    """
    scaled = np.where(point.held, 0, abs(runaway) / point.unit)
    leading = np.arange(scaled.shape[1]) == scaled.argmax(axis=1, keepdims=True)
    stopped = leading | ~rays.parabolic | rays.sheer
    inverse, definite = inverse_of(point.model.curvature, point.held | stopped)
    resolved = diagonals(inverse) < tolerances.most_inflation(runaway) * point.unit**2
    stationary = np.all(stopped | (abs(point.model.score) * point.unit < 0.1), axis=1)
    proper = ~stopped & (runaway == 0) & resolved & (definite & stationary)[:, None]
    return np.where(pairs(proper | point.held), inverse, np.nan)


def _denoised(direction: np.ndarray, point: Polished) -> np.ndarray:
    """Without the components that are rounding noise."""
    scaled = abs(np.where(point.held, 0, direction / point.unit))
    least = tolerances.epsilon(scaled) ** (1 / 3) * scaled.max(axis=1, keepdims=True)
    return np.where(scaled > least, direction, 0)


def _steepest(point: Polished) -> np.ndarray:
    pull = point.model.score * point.unit
    return np.where(abs(pull) >= 0.3 * abs(pull).max(axis=1, keepdims=True), np.sign(pull), 0)
