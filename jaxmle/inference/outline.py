"""Smooth lines from a coarse grid of ΔW.

A region that is thin, tilted or very skew falls between the points of a rectangular grid.
Its lines come from a second grid, which follows the ridge of W and is as wide as the region.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.inference import grid
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.root_search import Searches, find_crossings

FEWEST_ACROSS = 7  # grid points across the innermost region, for its line to be smooth
# Rows and columns of the grid that follows the ridge, and the same where each point is costly.
FITTED_SIZE, COARSE_FITTED_SIZE = (25, 41), (15, 33)
FINE_SIZE = 150  # points along each side after interpolation


class Mesh(NamedTuple):
    """Coordinates and ΔW, each [row, column]."""

    x: np.ndarray
    y: np.ndarray
    delta_w: np.ndarray


def mesh(
    profiler: Profiler,
    indices: list[int],
    x: np.ndarray,
    y: np.ndarray,
    found: grid.Grid,
    held: np.ndarray,
    levels: tuple[float, ...],
    is_coarse: bool,
) -> tuple[Mesh, int]:
    """A fine mesh to trace lines on, and the number of failed fits that leave gaps in them."""
    drop, size = -min(levels), COARSE_FITTED_SIZE if is_coarse else FITTED_SIZE
    coordinates = np.stack(np.meshgrid(x, y, copy=False), axis=-1)
    if (
        not _resolves(found.delta_w > max(levels))
        and (fitted := _follow_ridge(profiler, indices, x, y, held, drop, size)) is not None
    ):
        coordinates = fitted
        found = grid.evaluate(profiler, indices, fitted, held, drop)
    # Along an edge of the support the line follows the last possible points.
    delta_w = np.where(found.impossible, -1e3 * drop, found.delta_w)
    fine = Mesh(
        _refine(coordinates[..., 0]),
        _refine(coordinates[..., 1]),
        _refine(delta_w, leeway=0.3 * drop),
    )
    return fine, _count_gaps(delta_w, drop)


def lines(mesh: Mesh, levels: tuple[float, ...]) -> list[list[np.ndarray]]:
    import contourpy

    tracer = contourpy.contour_generator(*mesh, line_type="Separate")
    return [[np.asarray(line) for line in tracer.lines(level)] for level in levels]


def _resolves(inside: np.ndarray) -> bool:
    return all(inside.sum(axis).max() >= FEWEST_ACROSS for axis in (0, 1))


def _count_gaps(delta_w: np.ndarray, drop: float) -> int:
    failed = np.isnan(delta_w)
    if not failed.any():
        return 0
    inside = np.pad(delta_w > -drop, 1)
    beside = inside[:-2, 1:-1] | inside[2:, 1:-1] | inside[1:-1, :-2] | inside[1:-1, 2:]
    return int(np.count_nonzero(failed & beside if inside.any() else failed))


def _follow_ridge(
    profiler: Profiler,
    indices: list[int],
    x: np.ndarray,
    y: np.ndarray,
    held: np.ndarray,
    drop: float,
    size: tuple[int, int],
) -> np.ndarray | None:
    """Coordinates (rows, columns, 2) whose every column spans the region at its own x."""
    (ix, iy), (rows, count), top = indices, size, profiler.top
    columns = _spaced(x[0], top.x[0, ix], x[-1], count)
    ridge = grid.evaluate(profiler, [ix], columns[:, None], held, drop)
    known = np.flatnonzero(np.isfinite(ridge.delta_w))
    if len(known) < count // 2:
        return None

    twice, tangent = np.tile(known, 2), profiler.regression(indices)[1]
    covariance = top.covariance[0]
    with np.errstate(all="ignore"):
        width = np.sqrt(covariance[iy, iy] - covariance[ix, iy] ** 2 / covariance[ix, ix])
    searches = Searches(
        fits=np.zeros_like(twice),
        x=ridge.x[twice],
        value=top.loglik[0] + ridge.delta_w[twice],
        pinned=np.tile(held | (np.arange(len(held)) == ix), (len(twice), 1)),
        moving=np.full(len(twice), iy),
        sign=np.repeat([-1.0, 1.0], len(known)),
        drop=np.full(len(twice), (1 + grid.MARGIN) ** 2 * drop),
        scale=np.full(len(twice), width if width > 0 else profiler.scales()[0, iy]),
        tangent=np.tile(tangent, (len(twice), 1)),
    )
    low, high = find_crossings(profiler, searches)[0].reshape(2, -1)
    ends = np.fmax(low, y[0]), ridge.x[known, iy], np.fmin(high, y[-1])
    low, centre, high = (
        np.interp(columns, columns[known], np.clip(end, y[0], y[-1])) for end in ends
    )
    return np.stack(np.broadcast_arrays(columns, _spaced(low, centre, high, rows)), axis=-1)


def _spaced(low: np.ndarray, centre: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """Points along a new first axis, in smoothly growing steps, half on each side."""
    floor = 0.02 * (high - low) + np.finfo(float).tiny
    skew = np.log((np.maximum(high - centre, 0) + floor) / (np.maximum(centre - low, 0) + floor))
    steps = np.exp(np.multiply.outer(np.linspace(-1, 1, count - 1), skew))
    reached = np.concatenate([np.zeros_like(steps[:1]), steps.cumsum(axis=0)])
    return np.clip(low + (high - low) * reached / reached[-1], low, high)


def _refine(values: np.ndarray, leeway: float | None = None) -> np.ndarray:
    """Cubic interpolation along both axes; linear where the two differ by more than `leeway`."""
    for _ in range(2):
        count = len(values)
        if 4 <= count < FINE_SIZE // 2:
            factor = -(-FINE_SIZE // count)
            where = np.arange((count - 1) * factor + 1) / factor
            cubic = _interpolate(values, where, 4)
            linear = _interpolate(values, where, 2)
            span = np.abs(values).max() if leeway is None else leeway
            values = np.where(np.abs(cubic - linear) <= span, cubic, linear)
        values = values.T
    return values


def _interpolate(values: np.ndarray, where: np.ndarray, points: int) -> np.ndarray:
    """Lagrange's polynomial through the nearest rows."""
    first = np.clip(where.astype(int) - (points // 2 - 1), 0, len(values) - points)
    offset, base = where - first, values[first]
    result = base.copy()
    for j in range(1, points):
        weight = np.prod([(offset - k) / (j - k) for k in range(points) if k != j], axis=0)
        result += weight[:, None] * (values[first + j] - base)
    return result
