"""Linear algebra on vectors (p, lanes) and symmetric matrices (p, p, lanes)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this size, sums are written out so that XLA fuses them with their neighbours.
LARGEST_UNROLLED = 8
# Above this size LAPACK, one lane at a time, beats elimination across lanes.
LARGEST_SWEPT = 32


def total(a: Array) -> Array:
    """The sum over the first axis."""
    if len(a) > LARGEST_UNROLLED:
        return a.sum(0)
    return functools.reduce(lax.add, (lax.index_in_dim(a, i, 0, False) for i in range(len(a))))


def dot(a: Array, b: Array) -> Array:
    return total(a * b)


def times(matrix: Array, vector: Array) -> Array:
    return total(matrix * vector[:, None])


def outer(vector: Array) -> Array:
    return vector[:, None] * vector[None]


def identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=bool)[..., None]


def diagonal(matrix: Array) -> Array:
    size = len(matrix)
    return lax.slice_in_dim(matrix.reshape(size * size, -1), 0, size * size, size + 1)


def invert(matrix: Array, held: Array) -> tuple[Array, Array]:
    """The inverse over the coordinates that are not held (zero elsewhere), and a deficit.

    The deficit is zero if that block is positive definite beyond rounding. Otherwise the
    inverse means nothing, and at least the deficit must be added to the diagonal.
    """
    free = outer(~held)
    matrix = jnp.where(free, matrix, identity(len(matrix)))
    inverse, deficit = (_sweep if len(matrix) <= LARGEST_SWEPT else _cholesky)(matrix)
    return jnp.where(free, inverse, 0), deficit


def inverse_of(matrix: Array, held: Array) -> tuple[Array, Array]:
    """`invert` for one matrix without lanes: the inverse, and whether it is definite."""
    inverse, deficit = invert(matrix[..., None], held[:, None])
    return inverse[..., 0], deficit[0] == 0


def _smallest_pivots(matrix: Array) -> Array:
    info = jnp.finfo(matrix.dtype)
    return 16 * info.eps * jnp.abs(diagonal(matrix)) + info.tiny**0.75


def _sweep(matrix: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination in its symmetric form, the sweep operator."""
    rows = np.arange(len(matrix), dtype=np.int32)[:, None]
    smallest = _smallest_pivots(matrix)

    def eliminate(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, deficit = state
        row = _pick(swept, k)
        pivot, least = _pick(row, k), _pick(smallest, k)
        row = jnp.where(rows == k, -1, row)
        # The swept part of the row is a direction whose curvature is the pivot.
        lack = (least - pivot) / total(jnp.where(rows <= k, row * row, 0))
        swept = jnp.where(outer(rows != k), swept, 0) - row[:, None] * (row * (1 / pivot))[None]
        return swept, jnp.where(deficit == 0, jnp.maximum(lack, 0), deficit)

    start = matrix, jnp.zeros(matrix.shape[2:], matrix.dtype)
    # Written out, the steps vectorise across lanes; as a loop, they compile sooner.
    if len(matrix) <= LARGEST_UNROLLED and matrix.shape[-1] > 1:
        swept, deficit = functools.reduce(
            lambda state, k: eliminate(k, state), range(len(matrix)), start
        )
    else:
        swept, deficit = lax.fori_loop(np.int32(0), np.int32(len(matrix)), eliminate, start)
    return -swept, deficit


def _pick(array: Array, k: Any) -> Array:
    if isinstance(k, int):
        return lax.index_in_dim(array, k, 0, False)
    return lax.dynamic_index_in_dim(array, k, 0, False, allow_negative_indices=False)


def _cholesky(matrix: Array) -> tuple[Array, Array]:
    def one(lane: tuple[Array, Array]) -> tuple[Array, Array]:
        block, smallest = lane
        factor = jnp.linalg.cholesky(block)
        root = jax.scipy.linalg.solve_triangular(
            factor, jnp.eye(len(block), dtype=block.dtype), lower=True
        )
        deficit = lax.cond(
            jnp.all(jnp.diag(factor) ** 2 > smallest),
            lambda: jnp.zeros((), block.dtype),
            lambda: jnp.maximum(-jnp.linalg.eigvalsh(block)[0], 0) + smallest.max(),
        )
        return root.T @ root, deficit

    inverse, deficit = lax.map(one, (jnp.moveaxis(matrix, -1, 0), _smallest_pivots(matrix).T))
    return jnp.moveaxis(inverse, 0, -1), deficit
