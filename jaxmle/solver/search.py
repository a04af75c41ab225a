"""Find a maximum at a kink or an edge, where derivatives mislead, by values alone.

A cloud of points moves to its best members and takes their shape, so it follows a crease
that runs at any angle to the coordinates (rank-based covariance adaptation).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver.rays import values_at
from jaxmle.solver.records import Box, Objective

DRAWS = 1021  # a prime, so that successive clouds take different windows of the table


class _Cloud(NamedTuple):
    centre: Array
    shape: Array
    best: Array
    best_value: Array
    spread: Array  # of the values of the best members
    generation: Array


def search(objective: Objective, x: Array, widths: Array, box: Box) -> Array:
    """The best point found around `x`. Each coordinate is first varied by its width."""
    size, dtype = len(x), x.dtype
    pairs = min(8 * (size + 1), 256)
    table = jnp.asarray(np.random.default_rng(0).standard_normal((DRAWS + pairs, size)), dtype)
    kept = pairs * 3 // 4
    weights = np.log(kept + 0.5) - np.log(np.arange(1, kept + 1))
    weights = (weights / weights.sum()).astype(dtype)
    rate = float(min(0.7, 4 / (weights @ weights) / (size + 2) ** 2))
    eps, eye = jnp.finfo(dtype).eps, np.eye(size, dtype=dtype)

    def evolve(cloud: _Cloud) -> _Cloud:
        draws = lax.dynamic_slice_in_dim(table, cloud.generation * pairs % DRAWS, pairs)
        draws = jnp.concatenate([draws, -draws])
        aims = cloud.centre + draws @ cloud.shape.T
        points = box.clip(aims)
        values = values_at(objective, points)
        values = jnp.where(jnp.isfinite(values), values, -np.inf)
        # Points beyond a bound or an edge rank by their distance, which draws the cloud in.
        beyond = jnp.sum(jnp.where(aims == points, 0, ((aims - points) / widths) ** 2), axis=1)
        order = jnp.lexsort((jnp.sum(draws**2, axis=1), beyond, -values))[:kept]
        elite, top = draws[order], order[0]
        scatter = (1 - rate) * eye + rate * (elite.T * weights) @ elite
        better = values[top] > cloud.best_value
        return _Cloud(
            centre=cloud.centre + cloud.shape @ (weights @ elite),
            shape=cloud.shape @ jnp.linalg.cholesky(scatter),
            best=jnp.where(better, points[top], cloud.best),
            best_value=jnp.where(better, values[top], cloud.best_value),
            spread=values[top] - values[order[-1]],
            generation=cloud.generation + 1,
        )

    def unfinished(cloud: _Cloud) -> Array:
        level = cloud.spread <= 16 * eps * jnp.abs(cloud.best_value)
        point = jnp.all(jnp.abs(cloud.shape).max(axis=1) <= eps * jnp.abs(cloud.centre))
        return ~level & ~point & (cloud.generation < 200 + 100 * min(size, 20))

    widths = jnp.where(box.lower < box.upper, widths, 0)
    nan = jnp.full((), np.nan, dtype)
    start = _Cloud(
        x, jnp.diag(widths), x, jnp.full((), -np.inf, dtype), nan, jnp.zeros((), np.int32)
    )
    return lax.while_loop(unfinished, evolve, start).best
