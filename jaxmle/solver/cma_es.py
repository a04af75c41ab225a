"""Find a maximum at a kink or an edge, where derivatives mislead, by values alone.

This is an evolution strategy with the rank-μ update of CMA-ES (Hansen, 2016). A population of
points moves to its best members and takes their shape, so it follows a crease that runs at any
angle to the coordinates.
"""

import functools

import numpy as np

from jaxmle.solver import tolerances
from jaxmle.solver.records import Lanes

PATIENCE = 30  # generations between tests of progress
# In a brief search, a population whose W differs by less lies within 0.0002 errors of its best.
BRIEF_SPREAD = 1e-8
DRAWS = 1021  # a prime, so that successive generations take different windows of the table


def search(lanes: Lanes, x: np.ndarray, widths: np.ndarray, is_brief: bool) -> np.ndarray:
    """The best point found around each row of `x`. Each coordinate is first varied by its width."""
    size, eps = x.shape[1], tolerances.epsilon(x)
    half = min(8 * (size + 1), 256)  # of a population, whose other half mirrors it
    parents = half * 3 // 4
    weights = np.log(parents + 0.5) - np.log(np.arange(1, parents + 1))
    weights /= weights.sum()
    rate = min(0.7, 4 / (weights @ weights) / (size + 2) ** 2)
    table, eye = _normal_draws(DRAWS + half, size), np.eye(size)

    widths = np.where(lanes.bounds.lower < lanes.bounds.upper, widths, 0)[:, None]
    best, best_value = x.copy(), np.full(len(x), -np.inf)
    live, mean, root = np.arange(len(x)), x.astype(float), widths * eye
    scales, earlier = np.where(widths > 0, widths, 1).mT, np.full((len(x), 2), np.nan)
    for generation in range((40 if is_brief else 100) * (min(size, 20) + 2)):
        draws = table[generation * half % DRAWS :][:half]
        draws = np.concatenate([draws, -draws])
        aims = mean[:, None] + draws @ root.mT
        points = lanes.clip(aims)
        values = lanes.values(points)
        values = np.where(np.isfinite(values), values, -np.inf)
        # Points beyond a bound or an edge rank by their distance, which draws the population in.
        beyond = np.where(aims == points, 0, ((aims - points) / widths) ** 2).sum(axis=2)
        lengths = np.broadcast_to(np.vecdot(draws, draws), values.shape)
        order = np.lexsort((lengths, beyond, -values))[:, :parents]

        rows, elite = np.arange(len(live)), draws[order]
        top, last = values[rows, order[:, 0]], values[rows, order[:, -1]]
        better = top > best_value[live]
        best[live[better]] = points[rows, order[:, 0]][better]
        best_value[live[better]] = top[better]
        mean = mean + np.matvec(root, weights @ elite)
        root = root @ np.linalg.cholesky((1 - rate) * eye + rate * elite.mT * weights @ elite)

        # Where W is close to zero, its first spread stands in for its size.
        if not generation:
            sizes = np.where(np.isfinite(top - last), np.minimum(top - last, 1), 1)
        level = top - last <= 16 * eps * np.maximum(abs(best_value[live]), sizes[live])
        level |= is_brief & (top - last <= BRIEF_SPREAD * sizes[live])
        going = ~level & ~np.all(abs(root).max(axis=2) <= eps * abs(mean), axis=1)
        # A population that neither contracts nor gains is following a runaway, not a crease.
        if generation % PATIENCE == 0:
            progress = np.column_stack(
                [best_value[live], np.linalg.norm(root / scales[live], axis=(1, 2))]
            )
            gain, spread = progress[:, 0] - earlier[live, 0], progress[:, 1] / earlier[live, 1]
            going &= ~((gain < tolerances.SLOW_GAIN * sizes[live]) & (spread > 0.5))
            earlier[live] = progress
        if not going.any():
            break
        if not going.all():
            lanes = lanes.take(going)
            live, mean, root, widths = live[going], mean[going], root[going], widths[going]
    return best


@functools.lru_cache(maxsize=4)
def _normal_draws(count: int, size: int) -> np.ndarray:
    """Every lane gets the same draws, so that its result does not depend on its neighbours."""
    return np.random.default_rng(0).standard_normal((count, size))
