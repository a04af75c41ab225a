"""Carry out a `Schedule`: the factor of a sparse matrix, its determinant, and solves with it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy import linalg

from jaxmle.latent.elimination import Schedule


class Factor(NamedTuple):
    """L D Lᵀ. If the matrix is not definite, this is the factor of a similar one that is."""

    pivots: Array  # D, with 1 in the corner. A negative one stands for its absolute value.
    multipliers: Array  # the entries of L, in the order of `Schedule.columns`
    root: Array  # Cholesky's factor of the corner
    definite: Array


def take(array: Array, index: Array) -> Array:
    """`array[index]`, for indices that are known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add(array: Array, index: Array, values: Array) -> Array:
    """`array` with `values` added at `index`, but for those that are beyond its end."""
    return array.at[index].add(values, mode="drop", wrap_negative_indices=False)


def factorise(schedule: Schedule, matrix: Array) -> Factor:
    """The factor of a matrix. It has no derivatives through the corner."""
    pivots, multipliers, corner = eliminate(schedule, matrix)
    definite, root = jnp.all(pivots > 0), corner
    if corner.size:
        root = _cholesky(corner)
        failed = ~jnp.all(jnp.diag(root) > 0)
        root = jnp.where(failed, jnp.diag(jnp.sqrt(jnp.abs(jnp.diag(corner)))), root)
        definite &= ~failed
    return Factor(pivots, multipliers, root, definite)


def eliminate(schedule: Schedule, matrix: Array) -> tuple[Array, Array, Array]:
    """The pivots, the multipliers, and the Schur complement that is left in the corner."""

    def step(matrix: Array, positions: Array) -> tuple[Array, None]:
        a, b, pivot = take(matrix, positions[1:])
        return add(matrix, positions[0], -a * b / jnp.abs(pivot)), None

    if schedule.updates.size:
        matrix = lax.scan(step, matrix, schedule.updates)[0]
    count, width, columns = len(schedule.in_corner), len(schedule.corner), schedule.columns[:, 1]
    pivots, entries, corner = lax.split(matrix, [count, columns.size, width * width])
    multipliers, corner = entries.reshape(columns.shape), corner.reshape(width, width)
    if columns.size:
        multipliers /= jnp.abs(take(pivots, columns))
    if width:
        corner = corner + corner.T + jnp.diag(take(pivots, schedule.corner))
        pivots = jnp.where(schedule.in_corner, 1, pivots)
    return pivots, multipliers, corner


def log_determinant(pivots: Array, corner: Array, root: Array) -> Array:
    """Of a matrix that was eliminated. `root` is the corner's factor, which is known already."""
    total = jnp.log(pivots).sum()
    return total + _corner_log_determinant(corner, root) if corner.size else total


def solve(schedule: Schedule, factor: Factor, vector: Array) -> Array:
    """The inverse of the matrix, times a vector."""
    vector = _substitute(schedule, factor.multipliers, vector, back=False) / jnp.abs(factor.pivots)
    if factor.root.size:
        solved = _cho_solve(factor.root, take(vector, schedule.corner))
        vector = vector.at[schedule.corner].set(solved)
    return _substitute(schedule, factor.multipliers, vector, back=True)


def correlate(schedule: Schedule, factor: Factor, noise: Array) -> Array:
    """Turn standard normal values into ones whose covariance is the inverse of the matrix."""
    vector = noise * lax.rsqrt(factor.pivots)
    if factor.root.size:
        solved = _cho_solve(factor.root, factor.root @ take(vector, schedule.corner))
        vector = vector.at[schedule.corner].set(solved)
    return _substitute(schedule, factor.multipliers, vector, back=True)


def _substitute(schedule: Schedule, multipliers: Array, vector: Array, back: bool) -> Array:
    """Solve with L, or with its transpose."""

    def step(vector: Array, entries: tuple[Array, Array]) -> tuple[Array, None]:
        (rows, columns), values = entries
        target, source = (columns, rows) if back else (rows, columns)
        return add(vector, target, -values * take(vector, source)), None

    if not multipliers.size:
        return vector
    return lax.scan(step, vector, (schedule.columns, multipliers), reverse=back)[0]


# LAPACK gets one matrix at a time, because a batch of them can deadlock XLA's threads.
@sequential_vmap
def _cholesky(matrix: Array) -> Array:
    return jnp.linalg.cholesky(matrix)


@sequential_vmap
def _cho_solve(root: Array, right: Array) -> Array:
    return linalg.cho_solve((root, True), right)


@jax.custom_jvp
def _corner_log_determinant(matrix: Array, root: Array) -> Array:
    return 2 * jnp.log(jnp.diag(root)).sum()


@_corner_log_determinant.defjvp
def _trace_rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _corner_log_determinant(*primals), jnp.sum(_inverse(*primals) * tangents[0])


@jax.custom_jvp
def _inverse(matrix: Array, root: Array) -> Array:
    return _cho_solve(root, jnp.eye(len(root), dtype=root.dtype))


@_inverse.defjvp
def _inverse_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
