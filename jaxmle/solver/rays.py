"""Walk out from a point along a few lines, over many decades of distance, by values alone.

Derivatives describe one point. The walk tells a plateau from a peak, a kink from a
parabola, and a saddle of any order from a maximum.

Arrays here have the axes (lane, ray, side, distance, coordinate), or the first few of them.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.solver import tolerances
from jaxmle.solver.arrays import diagonals
from jaxmle.solver.polish import Polished
from jaxmle.solver.records import Bounds, Lanes

DISTANCES, BRIEF_DISTANCES = 28, 16  # along each side of a ray: about two, or one, to a decade
MOST_COORDINATES, MOST_AXES = 24, 4  # that get a ray of their own
SIDES = np.array([1, -1], np.int8)


class Survey(NamedTuple):
    best: np.ndarray  # the highest point seen
    best_value: np.ndarray
    runaway: np.ndarray  # a direction in which the function never falls, or zeros
    rough: np.ndarray  # the coordinates along which it is no parabola, however close one looks
    edge: np.ndarray  # the rough coordinates beside which it is not finite
    widths: np.ndarray  # how far each coordinate can go before it falls by a half
    sheer: np.ndarray  # the coordinates along which it falls far sooner than its curvature implies
    parabolic: np.ndarray  # the coordinates whose curvature gives about that width
    idle: np.ndarray  # the coordinates that have no effect on it, as far out as their own size


def survey(lanes: Lanes, point: Polished, is_brief: bool) -> Survey:
    x, value = point.x, point.model.value
    # A coordinate that started at zero may have moved only by rounding, which gives no scale.
    least = np.where(lanes.x0 == 0, np.minimum(point.unit, 1), lanes.x0)
    size, coordinates = tolerances.magnitude(x, least), _suspect_coordinates(point)
    rows, count = np.arange(len(x))[:, None], coordinates.shape[1]
    directions, errors = _directions(point, lanes.x0, coordinates)

    # Distances run from far below to far above both one error and the size of the point.
    extent = 1 / np.max(abs(directions) / size[:, None], axis=2)
    extent = np.where(np.isfinite(extent), extent, 1)[..., None]
    nearest = tolerances.epsilon(x) ** 0.6 * np.minimum(extent, errors[..., None])
    farthest = 1e3 * np.maximum(extent, errors[..., None])
    steps = np.linspace(0, 1, BRIEF_DISTANCES if is_brief else DISTANCES, dtype=x.dtype)
    distances = nearest * (farthest / nearest) ** steps
    points, inside, rounding, reachable = _walk(lanes, point, directions, distances)
    values = lanes.values(points)
    drops = value[:, None, None, None] - values
    noise = tolerances.noise(value, point.resolution)[:, None, None]

    on_axes = drops[:, :count], inside[:, :count], distances[:, :count]
    rough, edge = _roughness(*on_axes, diagonals(point.model.curvature)[rows, coordinates], noise)
    gentle = np.any(inside & (drops < 0.5), axis=2)
    widths = point.unit.copy()
    widths[rows, coordinates] = np.where(gentle, distances, nearest).max(axis=2)[:, :count]
    # The way back along a coordinate that has grown by many decades can step over all of the fall,
    # so it is also walked on a logarithmic scale.
    fell = np.zeros(drops.shape[:3], bool)
    fell[:, :count] = _falls_towards_start(lanes, point, coordinates, noise)
    ratio = widths / point.unit
    level = (abs(drops) < tolerances.SAME_HEIGHT) | (distances > extent)[:, :, None]
    sheer = (
        inside
        & (drops > 0.5)
        & (drops < np.inf)
        & (distances < 1e-3 * errors[..., None])[:, :, None]
    )

    def by_coordinate(flags: np.ndarray) -> np.ndarray:
        spread = np.zeros(x.shape, bool)
        spread[rows, coordinates] = flags
        return spread & ~point.held

    heights = values - rounding
    heights = np.where(np.isfinite(heights) & reachable, heights, -np.inf).reshape(len(x), -1)
    return Survey(
        best=points.reshape(*heights.shape, -1)[rows[:, 0], heights.argmax(axis=1)],
        best_value=heights.max(axis=1),
        runaway=_runaway(drops, inside, distances / extent, directions, noise, fell),
        rough=by_coordinate(rough),
        edge=by_coordinate(edge),
        widths=np.minimum(widths, size),
        sheer=by_coordinate(sheer[:, :count].any(axis=(2, 3))),
        idle=by_coordinate(level[:, :count].all(axis=(2, 3))),
        parabolic=(ratio > 0.1) & (ratio < 10),
    )


def _walk(
    lanes: Lanes, point: Polished, directions: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The points, clipped to the bounds. Also, for each, whether it is inside them, by how much W
    there may be too high, and whether it is on this side of every pole.
    """
    # NumPy is slow along a short last axis, so the coordinates come first here.
    centre, lower, upper, *own_side, spacing = (
        a.T[..., None, None, None]
        for a in (
            point.x,
            *lanes.bounds,
            *lanes.on_side_of(point.x).bounds,
            np.where(point.held, 0, tolerances.epsilon(point.x) / point.unit),
        )
    )
    signed = distances[:, :, None] * SIDES[:, None]
    aims = np.multiply(np.moveaxis(directions, -1, 0)[..., None, None], signed, order="C")
    aims += centre
    inside = np.all(((aims > lower) & (aims < upper)) | (aims == centre), axis=0)
    points = Bounds(lower, upper).clip(aims)
    reachable = np.all((points >= own_side[0]) & (points <= own_side[1]), axis=0)
    # Far out, W is uncertain by the spacing of the numbers there.
    rounding = 8 * np.sum(abs(points - centre) * spacing, axis=0)
    return np.ascontiguousarray(np.moveaxis(points, 0, -1)), inside, rounding, reachable


def _falls_towards_start(
    lanes: Lanes, point: Polished, coordinates: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """For each coordinate and side, whether that leads back to the start and the function falls."""
    x, start = point.x, tolerances.magnitude(lanes.x0, lanes.x0)
    fell = np.zeros((*coordinates.shape, 2), bool)
    growth = np.take_along_axis(abs(x) / start, coordinates, 1)
    lane, ray = np.nonzero(growth > 100)
    if len(lane):
        moves = coordinates[lane, ray, None, None] == np.arange(x.shape[1])
        shrinkage = growth[lane, ray, None, None] ** np.array([[1], [0.5]])
        some = lanes.take(lane)
        values = some.values(some.clip(x[lane, None] / np.where(moves, shrinkage, 1)))
        drop = np.fmax(*(point.model.value[lane] - values.T))
        side = x[lane, coordinates[lane, ray]] > 0
        fell[lane, ray, side.astype(int)] = drop > 1e3 * noise[lane, 0, 0]
    return fell


def shrink(lanes: Lanes, x: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move the `chosen` coordinates towards zero, over as many decades as their squares can take.

    Returns the highest point, and whether the function was still rising at the end.
    """
    least = np.finfo(x.dtype).tiny ** 0.4 / np.where(chosen & (x != 0), abs(x), 1).min(axis=1)
    factors = np.minimum(least, 0.1)[:, None] ** np.linspace(0, 1, 2 * DISTANCES, dtype=x.dtype)
    points = lanes.clip(x[:, None] * np.where(chosen[:, None], factors[..., None], 1))
    values = np.nan_to_num(lanes.values(points), nan=-np.inf, neginf=-np.inf)
    highest = values.argmax(axis=1)
    return points[np.arange(len(x)), highest], highest == values.shape[1] - 1


def _suspect_coordinates(point: Polished) -> np.ndarray:
    """All coordinates of a small problem; of a large one, those farthest from stationary."""
    _, score, curvature = point.model
    if score.shape[1] <= MOST_COORDINATES:
        return np.indices(score.shape)[1]
    distance = np.nan_to_num(score**2 / np.maximum(diagonals(curvature), 0), nan=np.inf)
    return np.argsort(np.where(point.held, 1, -distance), stable=True)[:, :MOST_COORDINATES]


def _directions(
    point: Polished, x0: np.ndarray, coordinates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rays, and the distance along each that is one error.

    They are the coordinates, then the least trustworthy principal axes, and last the way from
    the start along the axes on which it is shorter than an error, which is how a runaway came.
    """
    unit, x, rows = point.unit, point.x, np.arange(len(point.x))[:, None]
    along = (coordinates[..., None] == np.arange(x.shape[1])).astype(x.dtype)
    errors = np.where(point.held, tolerances.magnitude(x, x0), unit)[rows, coordinates]
    order = np.argsort(point.identified | (point.lengths == 0), stable=True)[:, :MOST_AXES]
    way = np.vecmat(np.where(point.held, 0, (x - x0) / unit), point.axes)
    travelled = np.matvec(
        point.axes, np.where(point.identified & (point.lengths < abs(way)), 0, way)
    )
    axes = np.concatenate([point.axes.mT[rows, order], travelled[:, None]], axis=1)
    # Rounding leaves traces of the other coordinates in an axis, which a long walk magnifies.
    traces = 1e3 * tolerances.epsilon(x) * abs(axes).max(axis=2, keepdims=True)
    axes = np.where(abs(axes) > traces, axes, 0)
    lengths = np.where(point.identified, point.lengths, 1)[rows, order]
    return (
        np.concatenate([along, axes * unit[:, None]], axis=1),
        np.concatenate([errors, lengths, np.ones_like(x[:, :1])], axis=1),
    )


def _runaway(
    drops: np.ndarray,
    inside: np.ndarray,
    reach: np.ndarray,
    directions: np.ndarray,
    noise: np.ndarray,
    fell: np.ndarray,
) -> np.ndarray:
    """A direction in which the function never falls, though it does on the opposite side."""
    behind = np.max(np.where(inside & (drops > 0), drops, 0), axis=3)
    behind = np.maximum(behind, fell)[:, :, ::-1]
    # Far out, a formula may overflow to NaN on its own.
    overflowed = np.isnan(drops) & (reach[:, :, None] > 2)
    level = drops <= (1e-4 * np.minimum(behind, 1) + noise)[..., None]
    is_open = np.all(inside & (level | overflowed), axis=3) & (behind > 1e3 * noise)
    # The last open ray is taken: it involves the most coordinates, so the message names them all.
    is_open = is_open.reshape(len(drops), -1)
    ray, side = np.divmod(is_open.shape[1] - 1 - is_open[:, ::-1].argmax(axis=1), 2)
    direction = directions[np.arange(len(drops)), ray] * SIDES[side, None]
    return np.where(is_open.any(axis=1, keepdims=True), direction, 0)


def _roughness(
    drops: np.ndarray,
    inside: np.ndarray,
    distances: np.ndarray,
    curvatures: np.ndarray,
    noise: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compare the nearest second difference that stands out of the noise with the curvature."""
    second = drops.sum(axis=2)
    clear = inside.all(axis=2) & ~(abs(second) <= np.maximum(tolerances.SAME_HEIGHT, 30 * noise))
    nearest = clear.argmax(axis=2, keepdims=True)
    second, distance = (np.take_along_axis(a, nearest, 2)[..., 0] for a in (second, distances))
    edge = clear.any(axis=2) & ~np.isfinite(second)
    kink = clear.any(axis=2) & (abs(second - curvatures * distance**2) > abs(second) / 2)
    return edge | kink, edge
