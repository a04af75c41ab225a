"""Smooth lines from a coarse grid of ΔW.

A region that is thin, tilted or very skew falls between the points of a rectangular grid.
Its lines come from a second grid, which follows the ridge of W and is as wide as the region.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.inference import grid
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.root_search import Searches, find_crossings

FEWEST_ACROSS = 7  # grid points across the innermost region, for its line to be smooth
# Rows and columns of the grid that follows the ridge, and the same where each point is costly.
FITTED_SIZE, COARSE_FITTED_SIZE = (25, 41), (15, 33)
FINE_SIZE = 150  # points along each side after interpolation
# Between its columns, that grid may miss ΔW by this share of the outermost level.
TOLERANCE, CHECKED_POINTS = 0.01, 64
# If it misses by more, a gap is halved while the ridge bends there by this share of the width.
MOST_BEND, MOST_HALVINGS, MOST_COLUMNS = 0.01, 16, 1000
NOTABLE_MISS = 0.05  # a larger share that is left after that gets a warning


class Mesh(NamedTuple):
    """Coordinates and ΔW, each [row, column]."""

    x: np.ndarray
    y: np.ndarray
    delta_w: np.ndarray


class _Ridge:
    """Where the region lies at each value of the first parameter."""

    def __init__(
        self, profiler: Profiler, indices: list[int], y: np.ndarray, held: np.ndarray, drop: float
    ) -> None:
        self.profiler, self.indices, self.held, self.drop = profiler, indices, held, drop
        self.limits = y[0], y[-1]

    def sections(self, columns: np.ndarray) -> np.ndarray:
        """Four rows: the columns, and the region's bottom, ridge and top. Unknown ones are NaN."""
        profiler, (ix, iy), top = self.profiler, self.indices, self.profiler.top
        ridge = grid.evaluate(profiler, [ix], columns[:, None], self.held, self.drop)
        found = np.vstack([columns, np.full((3, len(columns)), np.nan)])
        if not len(known := np.flatnonzero(np.isfinite(ridge.delta_w))):
            return found

        twice, tangent = np.tile(known, 2), profiler.regression(self.indices)[1]
        covariance = top.covariance[0]
        with np.errstate(all="ignore"):
            width = np.sqrt(covariance[iy, iy] - covariance[ix, iy] ** 2 / covariance[ix, ix])
        searches = Searches(
            fits=np.zeros_like(twice),
            x=ridge.x[twice],
            value=top.loglik[0] + ridge.delta_w[twice],
            pinned=np.tile(self.held | (np.arange(len(self.held)) == ix), (len(twice), 1)),
            moving=np.full(len(twice), iy),
            sign=np.repeat([-1.0, 1.0], len(known)),
            drop=np.full(len(twice), (1 + grid.MARGIN) ** 2 * self.drop),
            scale=np.full(len(twice), width if width > 0 else profiler.scales()[0, iy]),
            tangent=np.tile(tangent, (len(twice), 1)),
        )
        low, high = find_crossings(profiler, searches)[0].reshape(2, -1)
        ends = np.fmax(low, self.limits[0]), ridge.x[known, iy], np.fmin(high, self.limits[1])
        found[1:, known] = np.clip(ends, *self.limits)
        return found

    def subdivided(self, sections: np.ndarray) -> np.ndarray:
        """With more of them, until straight lines can join them."""
        gaps = np.arange(sections.shape[1] - 1)
        for _ in range(MOST_HALVINGS):
            straight = (sections[:, gaps] + sections[:, gaps + 1]) / 2
            found = self.sections(straight[0])
            is_bent = abs(found - straight).max(axis=0) > MOST_BEND * (found[3] - found[1])
            is_bent &= straight[3] > straight[1]
            sections = np.insert(sections, gaps + 1, found, axis=1)
            halves = (gaps + np.arange(len(gaps)))[is_bent]
            gaps = np.add.outer(halves, [0, 1]).ravel()
            if not 0 < len(gaps) <= MOST_COLUMNS - sections.shape[1]:
                break
        return sections

    def mesh(self, sections: np.ndarray, rows: int) -> tuple[np.ndarray, grid.Grid]:
        """Coordinates (rows, columns, 2) whose every column spans the region, and ΔW there."""
        columns, known = sections[0], sections[:, np.isfinite(sections[2])]
        low, centre, high = (np.interp(columns, known[0], end) for end in known[1:])
        points = np.stack(np.broadcast_arrays(columns, _spaced(low, centre, high, rows)), axis=-1)
        return points, grid.evaluate(self.profiler, self.indices, points, self.held, self.drop)

    def miss(self, fine: Mesh) -> float:
        """The largest error in ΔW between some columns, at the outermost line."""
        x, y, delta_w = ((a[:, 1:] + a[:, :-1]) / 2 for a in fine)
        distance = np.nan_to_num(abs(delta_w + self.drop), nan=np.inf)
        columns = np.flatnonzero(distance.min(axis=0) < self.drop / 10)
        if not len(columns := columns[:: -(-len(columns) // CHECKED_POINTS) or 1]):
            return 0.0
        at = distance.argmin(axis=0)[columns], columns
        points = np.column_stack([x[at], y[at]])
        found = grid.evaluate(self.profiler, self.indices, points, self.held, self.drop).delta_w
        return abs(found - delta_w[at]).max(initial=0, where=np.isfinite(found))


def mesh(
    profiler: Profiler,
    indices: list[int],
    x: np.ndarray,
    y: np.ndarray,
    found: grid.Grid,
    held: np.ndarray,
    levels: tuple[float, ...],
    is_coarse: bool,
) -> tuple[Mesh, list[str]]:
    """A fine mesh to trace lines on, and sentences that say where those fall short."""
    drop, (rows, count) = -min(levels), COARSE_FITTED_SIZE if is_coarse else FITTED_SIZE
    rectangle = np.stack(np.meshgrid(x, y, copy=False), axis=-1)
    if _resolves(found.delta_w > max(levels)):
        return _interpolated(rectangle, found, drop)
    ridge = _Ridge(profiler, indices, y, held, drop)
    sections = ridge.sections(_spaced(x[0], profiler.top.x[0, indices[0]], x[-1], count))
    if np.isfinite(sections[2]).sum() < count // 2:
        return _interpolated(rectangle, found, drop)

    fine, notes = _interpolated(*ridge.mesh(sections, rows), drop)
    if ridge.miss(fine) <= TOLERANCE * drop:
        return fine, notes
    # Columns that are unevenly spaced do not suit a cubic.
    fine, notes = _interpolated(*ridge.mesh(ridge.subdivided(sections), rows), drop, axes=[0])
    if (miss := ridge.miss(fine)) > NOTABLE_MISS * drop:
        notes.append(f"The region is so thin and bent that its line is off by {miss:.2g} in ΔW.")
    return fine, notes


def _interpolated(
    points: np.ndarray, found: grid.Grid, drop: float, axes: Sequence[int] = (0, 1)
) -> tuple[Mesh, list[str]]:
    # Along an edge of the support the line follows the last possible points.
    delta_w = np.where(found.impossible, -1e3 * drop, found.delta_w)
    x, y = (_refine(points[..., i], axes) for i in (0, 1))
    gaps = _count_gaps(delta_w, drop)
    note = (
        f"{gaps} grid points in or beside the region are masked: the other parameters could "
        "not be fitted there."
    )
    return Mesh(x, y, _refine(delta_w, axes, leeway=0.3 * drop)), [note] * bool(gaps)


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


def _spaced(low: np.ndarray, centre: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """Points along a new first axis, in smoothly growing steps, half on each side."""
    floor = 0.02 * (high - low) + np.finfo(float).tiny
    skew = np.log((np.maximum(high - centre, 0) + floor) / (np.maximum(centre - low, 0) + floor))
    steps = np.exp(np.multiply.outer(np.linspace(-1, 1, count - 1), skew))
    reached = np.concatenate([np.zeros_like(steps[:1]), steps.cumsum(axis=0)])
    return np.clip(low + (high - low) * reached / reached[-1], low, high)


def _refine(values: np.ndarray, axes: Sequence[int], leeway: float | None = None) -> np.ndarray:
    """Cubic interpolation along some axes; linear where the two differ by more than `leeway`."""
    for axis in range(2):
        count = len(values)
        if axis in axes and 4 <= count < FINE_SIZE // 2:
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
