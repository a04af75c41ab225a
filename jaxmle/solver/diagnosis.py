"""Say what kind of point a polished ascent has reached."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.solver import rounding
from jaxmle.solver.lanes import inverse_of
from jaxmle.solver.polish import Polished
from jaxmle.solver.rays import Survey
from jaxmle.solver.records import Box, Maximum
from jaxmle.solver.status import Cause, Status


def diagnose(point: Polished, rays: Survey, end: Maximum, origin: Array, box: Box) -> Maximum:
    """The first finding that applies gives the status, its cause, and the coordinates to name."""
    x, (value, score, curvature), held = point.x, point.local, point.held
    stiffness, spacing = jnp.diag(curvature), rounding.spacing(x, origin)

    broken = ~held & ~jnp.isfinite(score + stiffness)
    coarse = ~held & (jnp.sqrt(jnp.abs(stiffness)) * spacing > rounding.COARSEST_GRAIN / len(x))
    # Near a pole, a coordinate still climbs, ever more steeply, at the limit of precision.
    climbing = ~held & (stiffness < 1e-6 * score**2) & (jnp.abs(score * x) > 0.01)
    unresolved = point.grain >= rounding.COARSEST_GRAIN
    pole = climbing.any() & (unresolved | jnp.any(climbing & (jnp.abs(score) * spacing > 1e3)))
    escaped = rounding.escaped(x, origin) & (score * x > 0.01)
    pole, climbing = pole | escaped.any(), climbing | escaped
    # Or it has shrunk by more digits than a number has.
    collapsed = coarse & (jnp.abs(x) < jnp.finfo(x.dtype).eps * jnp.abs(origin))
    towards_pole = jnp.where(pole, jnp.sign(score) * climbing, -jnp.sign(origin) * collapsed)
    pole |= unresolved & collapsed.any()

    loose = ~point.firm & (point.lengths > 0)
    flat = _flat_direction(point, loose)
    solid = point.stationary & ~loose.any()
    bounded = jnp.any(held & (box.lower < box.upper))
    smooth_covariance, definite = inverse_of(curvature, held | rays.rough)
    smooth_covariance = jnp.where(definite, smooth_covariance, np.nan)
    unknown, nothing = jnp.full_like(curvature, np.nan), jnp.zeros_like(x)

    findings = [
        (~jnp.isfinite(value), Status.NOT_FINITE, Cause.PLAIN, nothing, unknown),
        (broken.any(), Status.NOT_FINITE, Cause.DERIVATIVE, broken, unknown),
        (pole, Status.NO_MAXIMUM, Cause.POLE, towards_pole, unknown),
        (unresolved, Status.STALLED, Cause.PRECISION, coarse, unknown),
        (
            jnp.any(rays.runaway != 0),
            Status.NO_MAXIMUM,
            Cause.PLAIN,
            _tidy(rays.runaway, point),
            unknown,
        ),
        (solid & bounded, Status.AT_BOUND, Cause.PLAIN, nothing, point.covariance),
        (solid, Status.CONVERGED, Cause.PLAIN, nothing, point.covariance),
        (
            rays.cliff.any(),
            Status.NOT_SMOOTH,
            Cause.EDGE,
            rays.rough,
            _blank(smooth_covariance, rays.rough),
        ),
        (
            rays.rough.any(),
            Status.NOT_SMOOTH,
            Cause.PLAIN,
            rays.rough,
            _blank(smooth_covariance, rays.rough),
        ),
        (
            point.stationary & (end.status != Status.MAX_STEPS),
            Status.NOT_IDENTIFIED,
            Cause.PLAIN,
            flat,
            _blank(point.covariance, flat != 0),
        ),
        (end.status == Status.MAX_STEPS, Status.MAX_STEPS, Cause.PLAIN, end.direction, unknown),
        (jnp.ones((), bool), Status.STALLED, Cause.PLAIN, _steepest(point), unknown),
    ]
    applies, statuses, causes, directions, covariances = zip(*findings, strict=True)
    first = jnp.argmax(jnp.stack(applies))
    return Maximum(
        x=x,
        value=value,
        score=score,
        curvature=curvature,
        covariance=jnp.stack(covariances)[first],
        held=held,
        status=jnp.array(statuses, np.int32)[first],
        cause=jnp.array(causes, np.int32)[first],
        direction=jnp.stack([d.astype(x.dtype) for d in directions])[first],
        steps=end.steps + point.steps,
    )


def _flat_direction(point: Polished, loose: Array) -> Array:
    """One flat direction that involves every coordinate that any of them does."""
    mix = jnp.where(loose, rounding.generic(len(loose)).astype(point.x.dtype), 0)
    return _tidy(point.unit * (point.axes @ mix), point)


def _tidy(direction: Array, point: Polished) -> Array:
    """Drop the components that are rounding noise."""
    scaled = jnp.abs(jnp.where(point.held, 0, direction / point.unit))
    return jnp.where(scaled > jnp.finfo(scaled.dtype).eps ** (1 / 3) * scaled.max(), direction, 0)


def _steepest(point: Polished) -> Array:
    pull = point.local.score * point.unit
    return jnp.where(jnp.abs(pull) >= 0.3 * jnp.abs(pull).max(), jnp.sign(pull), 0)


def _blank(covariance: Array, meaningless: Array) -> Array:
    return jnp.where(meaningless[:, None] | meaningless, np.nan, covariance)
