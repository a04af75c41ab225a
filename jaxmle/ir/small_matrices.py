"""Factorise and solve with small matrices by arithmetic on their elements.

LAPACK takes one matrix at a time, for each row or each fit, and again for every derivative. Written
out, the same algorithms act on all the rows together, and join the loop over them.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxmle.ir import compat
from jaxmle.ir.operations import uses
from jaxmle.ir.program import Op, Program
from jaxmle.ir.unroll import LONGEST

LARGEST = 4  # rows of a matrix that is factorised; a larger one would take too long to compile
MANY_SIDES = 100  # for each row of a larger matrix, to make its inverse worth having

Matrix = list[list[Array]]  # each element has the leading axes of a stack of matrices


def written_out(program: Program, op: Op) -> Callable[..., object] | None:
    """What to trace in place of `op`, on the same arguments, if it is one of these calls."""
    if not op.inputs or len(program.shape(op.inputs[0])) < 2:
        return None
    if op.name == "custom_linear_solve":
        return _linear_solve(program, op)
    if program.kind(op.inputs[0]) != "f":
        return None
    height, size = program.shape(op.inputs[0])[-2:]
    if op.name == "triangular_solve":
        has_many_sides = program.size(op.inputs[1]) > LONGEST * size
        is_shared = len(program.shape(op.inputs[0])) == 2
        if is_shared and size > LARGEST and program.size(op.inputs[1]) >= MANY_SIDES * size**2:
            return functools.partial(_times_inverse, op)
        is_small = 0 < size <= (LONGEST if has_many_sides else LARGEST)
        return functools.partial(_triangular_solve, op.params) if is_small else None
    return (
        {"cholesky": _cholesky, "lu": _lu}.get(op.name) if 0 < height == size <= LARGEST else None
    )


def determinant_body(op: Op) -> core.ClosedJaxpr | None:
    """The body of a small `det` or `slogdet`, whose derivatives are then its own."""
    name = compat.library_rule(op.params) or ""
    is_real = op.kinds and jnp.issubdtype(op.kinds[0].dtype, np.floating)
    if not name.startswith(("_det_", "_slogdet_") if is_real else "_det_"):
        return None
    body = compat.called_jaxpr(op.primitive, op.params)
    size = (op.kinds[0].size // body.out_avals[0].size) ** 0.5 if body and op.kinds[0].size else 0
    return body if 0 < size <= LARGEST else None


def _elements(matrices: Array) -> Matrix:
    return [list(jnp.unstack(row, axis=-1)) for row in jnp.unstack(matrices, axis=-2)]


def _joined(matrix: Matrix) -> Array:
    return jnp.stack([jnp.stack(row, -1) for row in matrix], -2)


def _cholesky(matrices: Array) -> Array:
    a = _elements(matrices)
    for j, own in enumerate(a):
        for row in a[j:]:
            rest = functools.reduce(jnp.subtract, (row[k] * own[k] for k in range(j)), row[j])
            row[j] = jnp.sqrt(rest) if row is own else rest / own[j]
        own[j + 1 :] = [jnp.zeros_like(own[j])] * (len(a) - j - 1)
    # As with LAPACK, the whole factor of a matrix that is not positive definite is NaN.
    failure = jnp.where(a[-1][-1] > 0, 0, np.nan).astype(matrices.dtype)
    return _joined([[element + failure for element in row] for row in a])


def _eliminated(a: Matrix) -> tuple[Matrix, list[Array]]:
    """Gaussian elimination with partial pivoting: L and U in one, and the row swapped at each step.

    Columns beyond the square only have their rows swapped.
    """
    size, pivots = len(a), []
    for k in range(size):
        pivot = jnp.argmax(jnp.stack([abs(row[k]) for row in a[k:]]), axis=0).astype(np.int32) + k
        for i in range(k + 1, size):
            pairs = list(zip(a[k], a[i], strict=True))
            a[k] = [jnp.where(pivot == i, other, own) for own, other in pairs]
            a[i] = [jnp.where(pivot == i, own, other) for own, other in pairs]
        for row in a[k + 1 :]:
            row[k] = row[k] / jnp.where(a[k][k] == 0, 1, a[k][k])
            row[k + 1 : size] = [row[j] - row[k] * a[k][j] for j in range(k + 1, size)]
        pivots.append(pivot)
    return a, pivots


def _factors(matrices: Array) -> tuple[Matrix, list[Array], list[Array]]:
    """L and U in one, the pivots, and for each row the one of the matrix that it came from."""
    numbers = (jnp.full(matrices.shape[:-2], i, np.int32) for i in range(matrices.shape[-1]))
    a, pivots = _eliminated(
        [[*row, i] for row, i in zip(_elements(matrices), numbers, strict=True)]
    )
    return [row[:-1] for row in a], pivots, [row[-1] for row in a]


def _lu(matrices: Array) -> list[Array]:
    factors, pivots, permutation = _factors(matrices)
    return [_joined(factors), jnp.stack(pivots, -1), jnp.stack(permutation, -1)]


def _substituted(a: Matrix, sides: list[Array], lower: bool, unit_diagonal: bool) -> list[Array]:
    """The solution of a triangular system."""
    solution: dict[int, Array] = {}
    for i in range(len(a))[:: 1 if lower else -1]:
        rest = functools.reduce(jnp.subtract, (a[i][j] * x for j, x in solution.items()), sides[i])
        solution[i] = rest if unit_diagonal else rest * (1 / a[i][i])
    return [solution[i] for i in range(len(a))]


def _triangular_solve(params: compat.Params, matrices: Array, sides: Array) -> Array:
    # A matrix on the right of the solutions acts as its transpose would on the left.
    is_turned, axis = params["transpose_a"] == params["left_side"], -1 - params["left_side"]
    a = _elements(matrices.mT if is_turned else matrices)
    a = [[element[..., None] if element.ndim else element for element in row] for row in a]
    columns, lower = list(jnp.unstack(sides, axis=axis)), params["lower"] != is_turned
    return jnp.stack(_substituted(a, columns, lower, params["unit_diagonal"]), axis)


def _times_inverse(op: Op, matrix: Array, sides: Array) -> Array:
    """One triangular matrix for very many sides. A product has far cheaper derivatives."""
    (inverse,) = op(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return inverse @ sides if op.params["left_side"] else sides @ inverse


def _inverse(matrices: Array) -> Array:
    factors, _, permutation = _factors(matrices)

    def column(j: int) -> list[Array]:
        sides = [(source == j).astype(matrices.dtype) for source in permutation]
        return _substituted(factors, _substituted(factors, sides, True, True), False, False)

    return _joined(list(map(column, range(len(factors))))).mT


def _linear_solve(program: Program, op: Op) -> Callable[..., object] | None:
    """`solve` and `inv` hold a product with their matrix, so the same with its inverse solves."""
    product, matrices = compat.linear_operator(op.params), op.inputs[0]
    steps = [eqn for eqn in product.eqns if eqn.primitive.name != "transpose"]
    if len(product.in_avals) != 2 or [eqn.primitive.name for eqn in steps] != ["dot_general"]:
        return None
    (summed, _), (paired, _) = steps[0].params["dimension_numbers"]
    axes = [axis for axis in range(len(program.shape(matrices))) if axis not in paired]
    if steps[0].invars[0] is not product.jaxpr.invars[0] or len(summed) != 1 or len(axes) != 2:
        return None
    # Only a solver by LU, which is given the permutation, takes any matrix.
    is_lu = uses(op, ["triangular_solve"]) and "i" in map(program.kind, op.inputs)
    if not is_lu or program.shape(matrices)[axes[0]] > LARGEST:
        return None

    def solve(matrices: Array, *rest: Array) -> list[Array]:
        inverses = _inverse(jnp.moveaxis(matrices, axes, (-2, -1)))
        return core.jaxpr_as_fun(product)(jnp.moveaxis(inverses, (-2, -1), axes), rest[-1])

    return solve
