"""Linear algebra on vectors (p, lanes) and symmetric matrices (p, p, lanes)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver.arrays import Numeric, array_module

# Up to this size, sums are written out so that XLA fuses them with their neighbours.
LARGEST_UNROLLED = 8
# Above this size a library's factorisation beats elimination across lanes.
LARGEST_SWEPT = 32


def total(a: Numeric) -> Numeric:
    """The sum over the first axis."""
    if type(a) is np.ndarray:
        return np.add.reduce(a)
    if not 0 < len(a) <= LARGEST_UNROLLED:
        return a.sum(0)
    return functools.reduce(lax.add, (lax.index_in_dim(a, i, 0, False) for i in range(len(a))))


def dot(a: Numeric, b: Numeric) -> Numeric:
    return total(a * b)


def times(matrix: Numeric, vector: Numeric) -> Numeric:
    return total(matrix * vector[:, None])


def outer(vector: Numeric) -> Numeric:
    return vector[:, None] * vector[None]


@functools.lru_cache(maxsize=8)
def identity(size: int) -> np.ndarray:
    return np.eye(size, dtype=bool)[..., None]


def diagonal(matrix: Numeric) -> Numeric:
    size = len(matrix)
    flat = matrix.reshape(size * size, -1)
    if type(flat) is np.ndarray:
        return flat[:: size + 1]
    return lax.slice_in_dim(flat, 0, size * size, size + 1)


def invert(matrix: Numeric, held: Numeric) -> tuple[Numeric, Numeric]:
    """The inverse over the coordinates that are not held (zero elsewhere), and a deficit.

    The deficit is zero if that block is positive definite beyond rounding. Otherwise the
    inverse means nothing, and at least the deficit must be added to the diagonal.
    """
    xp, free = array_module(matrix, held), outer(~held)
    matrix = xp.where(free, matrix, identity(len(matrix)))
    info = np.finfo(matrix.dtype)
    least_pivots = 16 * info.eps * abs(diagonal(matrix)) + info.tiny**0.75
    if len(matrix) <= LARGEST_SWEPT:
        inverse, deficit = _sweep(matrix, least_pivots)
    elif xp is np:
        found = map(_by_cholesky, np.moveaxis(matrix, -1, 0), least_pivots.T, strict=True)
        inverses, deficit = map(np.array, zip(*found, strict=True))
        inverse = np.moveaxis(inverses, 0, -1)
    else:
        # XLA's batched factorisations can deadlock on a CPU.
        ways = {"cpu": _lane_by_lane, "default": _all_lanes}
        inverse, deficit = lax.platform_dependent(matrix, least_pivots, **ways)
    return xp.where(free, inverse, 0), deficit


def inverse_of(matrices: Numeric, held: Numeric) -> tuple[Numeric, Numeric]:
    """`invert` with the lanes first, if there are any: the inverses, and which are definite."""
    xp, size = array_module(matrices, held), held.shape[-1]
    last = xp.moveaxis(matrices.reshape(-1, size, size), 0, -1)
    inverse, deficit = invert(last, held.reshape(-1, size).T)
    definite = (deficit == 0).reshape(held.shape[:-1])
    return xp.moveaxis(inverse, -1, 0).reshape(matrices.shape), definite


def _sweep(matrix: Numeric, least_pivots: Numeric) -> tuple[Numeric, Numeric]:
    """Gauss-Jordan elimination in its symmetric form, the sweep operator."""
    xp, size = array_module(matrix), len(matrix)
    rows = np.arange(size, dtype=np.int32)[:, None]

    def eliminate(k: int | Array, state: tuple[Numeric, Numeric]) -> tuple[Numeric, Numeric]:
        swept, deficit = state
        row = _pick(swept, k)
        pivot = _pick(row, k)
        row = xp.where(rows == k, -1, row)
        # The swept part of the row is a direction whose curvature is the pivot.
        lack = (_pick(least_pivots, k) - pivot) / total(xp.where(rows <= k, row * row, 0))
        swept = xp.where(outer(rows != k), swept, 0) - row[:, None] * (row * (1 / pivot))[None]
        return swept, xp.where(deficit == 0, xp.maximum(lack, 0), deficit)

    state = matrix, xp.zeros(matrix.shape[2:], matrix.dtype)
    # Written out, the steps vectorise across lanes; as a loop, they compile sooner.
    if xp is np or (size <= LARGEST_UNROLLED and matrix.shape[-1] > 1):
        for k in range(size):
            state = eliminate(k, state)
    else:
        state = lax.fori_loop(np.int32(0), np.int32(size), eliminate, state)
    return -state[0], state[1]


def _pick(array: Numeric, k: int | Array) -> Numeric:
    if type(array) is np.ndarray:
        return array[k]
    if isinstance(k, int):
        return lax.index_in_dim(array, k, 0, False)
    return lax.dynamic_index_in_dim(array, k, 0, False, allow_negative_indices=False)


def _by_cholesky(matrix: np.ndarray, least_pivots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.linalg import get_lapack_funcs

    factorise, invert_factored = get_lapack_funcs(("potrf", "potri"), (matrix,))
    factor, failed = factorise(matrix, lower=True)
    if not failed and np.all(factor.diagonal() ** 2 > least_pivots):
        lower = invert_factored(factor, lower=True)[0]
        return lower + np.tril(lower, -1).T, np.zeros((), matrix.dtype)
    if not np.isfinite(matrix).all():
        return matrix, np.full((), np.nan, matrix.dtype)
    return matrix, _deficit(matrix, least_pivots)


def _lane_by_lane(matrix: Array, least_pivots: Array) -> tuple[Array, Array]:
    def one(lane: tuple[Array, Array]) -> tuple[Array, Array]:
        inverse, definite = _by_jax_cholesky(*lane)
        zero = jnp.zeros((), matrix.dtype)
        return inverse, lax.cond(definite, lambda: zero, lambda: _deficit(*lane))

    inverses, deficit = lax.map(one, (jnp.moveaxis(matrix, -1, 0), least_pivots.T))
    return jnp.moveaxis(inverses, 0, -1), deficit


def _all_lanes(matrix: Array, least_pivots: Array) -> tuple[Array, Array]:
    inverse, definite = jax.vmap(_by_jax_cholesky, -1, -1)(matrix, least_pivots)
    # A GPU finds eigenvalues one matrix at a time, so the deficits come from the sweep.
    deficit = lax.cond(
        definite.all(),
        lambda: jnp.zeros(definite.shape, matrix.dtype),
        lambda: jnp.where(
            definite, 0, jnp.maximum(_sweep(matrix, least_pivots)[1], least_pivots.max(0))
        ),
    )
    return inverse, deficit


def _by_jax_cholesky(matrix: Array, least_pivots: Array) -> tuple[Array, Array]:
    """The inverse, and whether the matrix is definite."""
    factor, eye = jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
    root = jax.scipy.linalg.solve_triangular(factor, eye, lower=True)
    return root.T @ root, jnp.all(jnp.diag(factor) ** 2 > least_pivots)


def _deficit(matrix: Numeric, least_pivots: Numeric) -> Numeric:
    xp = array_module(matrix)
    return xp.maximum(-xp.linalg.eigvalsh(matrix)[0], 0) + least_pivots.max()
