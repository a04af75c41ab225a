"""ΔW on a grid of one or two parameters, and the range that such a grid needs."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxmle.inference.profiler import PinnedFits, Profiler
from jaxmle.inference.root_search import interval_ends

MARGIN = 0.15  # beyond the outermost level, as a fraction of its distance from the maximum
MOST_ELEMENTS = 2**27  # of the matrices of a grid's inner fits: 1 GB
# On so many rows, a few fits that foretell the others save more time than they take.
PILOT_FITS, COSTLY_ROWS = 32, 1000
PILOT_DEGREE, PILOT_MISFIT = 3, 0.1  # of their polynomial, and how far it may miss one, in errors


class Grid(NamedTuple):
    delta_w: np.ndarray  # NaN where the inner fit failed
    impossible: np.ndarray  # where W is not finite for any value of the other parameters
    x: np.ndarray  # all parameters, at each point


class Range(NamedTuple):
    low: float
    high: float
    notes: tuple[str, ...] = ()  # why the region does not close within it


def check_size(size: Any, most: int) -> int:
    if not isinstance(size, numbers.Integral) or not 2 <= int(size) <= most:
        raise ValueError(
            f"`size` must be a whole number of grid points from 2 to {most:,}; got {size!r}."
        )
    return int(size)


def given_range(profiler: Profiler, index: int, pair: Any) -> Range:
    name = profiler.names[index]
    if np.shape(pair) != (2,) or None in pair or not -np.inf < pair[0] < pair[1] < np.inf:
        raise ValueError(
            f"`limits` for {name!r} must be two finite numbers (low, high); got {pair!r}."
        )
    low = max(pair[0], profiler.lower[0, index])
    high = min(pair[1], profiler.upper[0, index])
    if low >= high:
        raise ValueError(f"`limits` for {name!r}, {tuple(pair)}, lie outside its bounds.")
    return Range(float(low), float(high))


def find_ranges(
    profiler: Profiler, indices: list[int], drop: float, pinned: np.ndarray | None = None
) -> list[Range]:
    """Ranges that hold the region within `drop` of the maximum, as far as it is closed."""
    ends = interval_ends(profiler, indices, drop, pinned, last_step=MARGIN)[0]
    inner = (
        ends
        if np.isfinite(ends).all()
        else interval_ends(profiler, indices, min(drop / 4, 0.5), pinned)[0]
    )
    ranges = []
    for index, outer_ends, inner_ends in zip(indices, ends, inner, strict=True):
        name = profiler.names[index]
        best = profiler.top.x[0, index]
        scale = profiler.scales()[0, index]
        bounds = profiler.lower[0, index], profiler.upper[0, index]
        closed = np.isfinite(outer_ends)
        spans = np.nan_to_num(np.abs([outer_ends - best, inner_ends - best]), nan=0, posinf=0)
        open_span = 3 * max(spans.max(), np.sqrt(2 * drop) * scale)
        span = np.where(closed, (1 + MARGIN) * np.maximum(spans[0], spans[0].max() / 20), open_span)
        notes = [
            f"meets the {side} bound of {name}"
            if end == bound and np.isfinite(end)
            else f"is open towards {toward} {name}"
            if np.isinf(end)
            else f"could not be followed towards {toward} {name}"
            for end, bound, side, toward in zip(
                outer_ends, bounds, ("lower", "upper"), ("low", "high"), strict=True
            )
            if end == bound or not np.isfinite(end)
        ]
        ranges.append(
            Range(max(best - span[0], bounds[0]), min(best + span[1], bounds[1]), tuple(notes))
        )
    return ranges


def evaluate(
    profiler: Profiler, indices: list[int], coordinates: np.ndarray, pinned: np.ndarray, drop: float
) -> Grid:
    """ΔW where the parameters `indices` take `coordinates`, maximised over all not `pinned`.

    Fits that fail get the most care near the region within `drop` of the maximum.
    """
    top, shape = profiler.top, coordinates.shape[:-1]
    best, flat = top.x[0], coordinates.reshape(-1, len(indices))
    pinned = pinned | np.isin(np.arange(len(best)), indices)
    fits = np.zeros(len(flat), int)
    if len(flat) * len(best) ** (1 if pinned.all() else 2) > MOST_ELEMENTS:
        raise ValueError(
            f"A grid of {len(flat):,} points is too large for {len(best):,} parameters; give a "
            "smaller `size`."
        )
    points = np.repeat(best[:, None].astype(float), len(flat), axis=1).T
    if not pinned.all():
        points += np.where(pinned, 0, (flat - best[indices]) @ profiler.regression(indices))
    points[:, indices] = flat

    if pinned.all():
        values = profiler.values_at(points)
        impossible = ~np.isfinite(values)
    else:
        if len(flat) >= 8 * PILOT_FITS and profiler.problem.likelihood.largest >= COSTLY_ROWS:
            points = _improved_starts(profiler, points, flat, pinned)
        found = profiler.maximise(points, pinned, fits)
        impossible = _repair(profiler, found, pinned, shape, top.loglik[0] - 2 * drop - 1)
        values = np.where(found.good, found.value, np.where(impossible, -np.inf, np.nan))
        points = found.x
    return Grid(
        (values - top.loglik[0]).reshape(shape),
        impossible.reshape(shape),
        points.reshape(*shape, -1),
    )


def _improved_starts(
    profiler: Profiler, starts: np.ndarray, coordinates: np.ndarray, pinned: np.ndarray
) -> np.ndarray:
    """By a polynomial in the coordinates through a few fits, if it describes them well."""
    some = np.linspace(0, len(starts) - 1, PILOT_FITS).astype(int)
    pilots = profiler.maximise(starts[some], pinned, np.zeros_like(some))
    if not pilots.smooth.all():
        return starts
    scaled = (coordinates - coordinates.mean(axis=0)) / np.ptp(coordinates, axis=0)
    powers = [
        p for p in np.ndindex(*[PILOT_DEGREE + 1] * scaled.shape[1]) if sum(p) <= PILOT_DEGREE
    ]
    monomials = np.prod(scaled[:, None] ** np.array(powers), axis=2)
    shifts = monomials @ np.linalg.lstsq(monomials[some], pilots.x - starts[some])[0]
    improved = np.where(pinned, starts, starts + shifts)
    misses = abs(improved[some] - pilots.x)[:, ~pinned] / profiler.scales()[0, ~pinned]
    return improved if (misses < PILOT_MISFIT).all() else starts


def _repair(
    profiler: Profiler, found: PinnedFits, pinned: np.ndarray, shape: tuple[int, ...], floor: float
) -> np.ndarray:
    """Retry failed points from their neighbours, in waves. Returns those that proved impossible."""
    neighbours, count = _neighbours(shape), len(found.x)
    tried_from, tried_hard = np.full(count, -1), np.zeros(count, bool)
    while not found.good.all():
        heights = np.where(found.good, found.value, -np.inf)
        source = neighbours[heights[neighbours].argmax(axis=0), np.arange(count)]
        retry = ~found.good & found.good[source] & (source != tried_from) & ~tried_hard
        thorough = not retry.any()
        if thorough:
            retry = ~found.good & ~tried_hard & ((heights[source] > floor) | (found.value > floor))
            if not found.good.any() and not tried_hard.any():
                retry[
                    np.abs((found.x - profiler.top.x[0]) / profiler.scales()[0])
                    .sum(axis=1)
                    .argmin()
                ] = True
            tried_hard |= retry
        if not len(rows := np.flatnonzero(retry)):
            break
        tried_from[rows] = source[rows]
        own = (
            pinned
            | (thorough & (np.isfinite(found.value[rows]) | ~found.good[source[rows]]))[:, None]
        )
        starts = np.where(own, found.x[rows], found.x[source[rows]])
        found.put(
            rows,
            profiler.maximise(starts, pinned, np.zeros(len(rows), int), thorough),
        )
    return tried_hard & ~np.isfinite(found.value)


def _neighbours(shape: tuple[int, ...]) -> np.ndarray:
    """The flat indices of the points beside each point; at the rim, of the point itself."""
    index = np.arange(np.prod(shape)).reshape(shape)
    return np.array(
        [
            index.take(np.arange(length) + step, axis, mode="clip").ravel()
            for axis, length in enumerate(shape)
            for step in (-1, 1)
        ]
    )
