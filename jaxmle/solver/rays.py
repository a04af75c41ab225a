"""Walk out from a point along a few lines, over many decades of distance, by values alone.

Derivatives describe one point. The walk tells a plateau from a peak, a kink from a
parabola, and a saddle of any order from a maximum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver import rounding
from jaxmle.solver.polish import Polished
from jaxmle.solver.records import Box, Objective

RUNGS = 28
MOST_COORDINATES = 24
MOST_AXES = 4


class Survey(NamedTuple):
    best: Array  # the highest point seen
    best_value: Array
    runaway: Array  # a direction in which the function never falls, or zeros
    rough: Array  # the coordinates along which it is no parabola, however close one looks
    cliff: Array  # the rough coordinates beside which it is not finite
    widths: Array  # how far each coordinate can go before it falls by a half


def survey(objective: Objective, point: Polished, origin: Array, box: Box) -> Survey:
    x, value = point.x, point.local.value
    size = rounding.size(x, origin)
    coordinates = _suspect_coordinates(point)
    count = len(coordinates)
    directions, errors = _directions(point, origin, coordinates)

    # Distances run from far below to far above both one error and the size of the point.
    extent = 1 / jnp.max(jnp.abs(directions) / size, axis=1)
    extent = jnp.where(jnp.isfinite(extent), extent, 1)
    nearest = jnp.finfo(x.dtype).eps ** 0.6 * jnp.minimum(extent, errors)
    farthest = 1e3 * jnp.maximum(extent, errors)
    rungs = np.linspace(0, 1, RUNGS, dtype=x.dtype)
    distances = nearest[:, None] * (farthest / nearest)[:, None] ** rungs
    signed = distances[:, None] * np.array([[1], [-1]], x.dtype)
    aims = x + signed[..., None] * directions[:, None, None]  # ray, side, rung, coordinate
    points = box.clip(aims)
    values = values_at(objective, points.reshape(-1, len(x))).reshape(signed.shape)
    inside = jnp.all(((aims > box.lower) & (aims < box.upper)) | (aims == x), axis=-1)
    drops, noise = value - values, rounding.noise(value, point.grain)

    best = jnp.argmax(jnp.where(jnp.isfinite(values), values, -np.inf))
    stiffness = jnp.diag(point.local.curvature)[coordinates]
    rough, cliff = _roughness(drops[:count], inside[:count], distances[:count], stiffness, noise)
    gentle = jnp.any(inside[:count] & (drops[:count] < 0.5), axis=1)
    widths = jnp.max(jnp.where(gentle, distances[:count], nearest[:count, None]), axis=1)
    # A coordinate that has grown by many decades fell behind it, even if the walk back steps over
    # all of that and out of the function's domain.
    grown = rounding.adrift(x, origin, point.unit**2)[coordinates]
    walled = jnp.pad(grown, (0, len(drops) - count))[:, None] & jnp.isnan(drops).any(axis=-1)
    nowhere = jnp.zeros(len(x), bool)
    return Survey(
        best=points.reshape(-1, len(x))[best],
        best_value=values.ravel()[best],
        runaway=_runaway(drops, inside, distances / extent[:, None], directions, noise, walled),
        rough=nowhere.at[coordinates].set(rough) & ~point.held,
        cliff=nowhere.at[coordinates].set(cliff) & ~point.held,
        widths=jnp.minimum(point.unit.at[coordinates].set(widths), size),
    )


def values_at(objective: Objective, points: Array) -> Array:
    """A few at a time, which bounds the memory. Their number must be a multiple of four."""
    groups = points.reshape(-1, 4, points.shape[-1])
    return lax.map(jax.vmap(objective.value), groups).ravel()


def _suspect_coordinates(point: Polished) -> Array:
    """All coordinates of a small problem; of a large one, those farthest from stationary."""
    _, score, curvature = point.local
    if len(score) <= MOST_COORDINATES:
        return jnp.arange(len(score))
    distance = jnp.nan_to_num(score**2 / jnp.maximum(jnp.diag(curvature), 0), nan=np.inf)
    return jnp.argsort(jnp.where(point.held, 1, -distance))[:MOST_COORDINATES]


def _directions(point: Polished, origin: Array, coordinates: Array) -> tuple[Array, Array]:
    """The lines to walk, as rows, and the distance along each that is one error.

    They are the coordinates, the least trustworthy principal axes, and the way from the
    origin as seen along the axes that are not firm: where a runaway came from.
    """
    unit, x = point.unit, point.x
    along = jnp.eye(len(x), dtype=x.dtype)[coordinates]
    errors = jnp.where(point.held, rounding.size(x, origin), unit)[coordinates]
    order = jnp.argsort(point.firm | (point.lengths == 0), stable=True)[:MOST_AXES]
    loose = jnp.where(point.firm, 0, point.axes)
    travelled = loose @ (loose.T @ jnp.where(point.held, 0, (x - origin) / unit))
    axes = jnp.concatenate([point.axes.T[order], travelled[None]])
    # Rounding leaves traces of the other coordinates in an axis, which a long walk magnifies.
    axes = jnp.where(
        jnp.abs(axes) > 1e3 * jnp.finfo(x.dtype).eps * jnp.abs(axes).max(1, keepdims=True), axes, 0
    )
    lengths = jnp.where(point.firm, point.lengths, 1)[order]
    return (
        jnp.concatenate([along, axes * unit]),
        jnp.concatenate([errors, lengths, jnp.ones(1, x.dtype)]),
    )


def _runaway(
    drops: Array, inside: Array, reach: Array, directions: Array, noise: Array, walled: Array
) -> Array:
    """A line that falls on one side, and on the other never does."""
    behind = jnp.max(jnp.where(inside & (drops > 0), drops, 0), axis=-1)
    behind = jnp.maximum(behind, walled)[:, ::-1]
    # Far out, a formula may overflow to NaN on its own.
    excused = jnp.isnan(drops) & (reach[:, None] > 2)
    level = drops <= 1e-4 * jnp.minimum(behind, 1)[..., None] + noise
    is_open = jnp.all(inside & (level | excused), axis=-1) & (behind > 1e3 * noise)
    # Later lines combine more coordinates, and so tell more of the story.
    last = is_open.size - 1 - jnp.argmax(is_open.ravel()[::-1])
    direction = directions[last // 2] * jnp.where(last % 2 == 0, 1, -1)
    return jnp.where(is_open.any(), direction, 0)


def _roughness(
    drops: Array, inside: Array, distances: Array, stiffness: Array, noise: Array
) -> tuple[Array, Array]:
    """Compare the first second difference that stands out of the noise with the curvature."""
    second = drops.sum(axis=1)
    telling = inside.all(axis=1) & ~(jnp.abs(second) <= jnp.maximum(1e-6, 30 * noise))
    rung = jnp.argmax(telling, axis=1)[:, None]
    second, distance = (jnp.take_along_axis(a, rung, axis=1)[:, 0] for a in (second, distances))
    cliff = telling.any(axis=1) & ~jnp.isfinite(second)
    bent = telling.any(axis=1) & (jnp.abs(second - stiffness * distance**2) > jnp.abs(second) / 2)
    return cliff | bent, cliff
