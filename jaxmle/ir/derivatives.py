"""Value, score and Hessian of any function of a vector, in whichever mode it allows."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Function = Callable[[Array], Array]
Pair = Callable[[Array], tuple[Array, Array]]  # each result stands for the sum of its elements

# What is raised for a `while_loop` in reverse mode, or a `custom_vjp` in forward mode.
UNSUPPORTED = (TypeError, ValueError, RuntimeError)


def expansion(
    function: Pair, x: Array, forward: bool, width: int | None = None, basis: Array | None = None
) -> tuple[Array, Array, Array]:
    """The value and gradient of a function's first result, and the Hessian of its second.

    With a `basis`, they are those of z -> function(x + basis @ z) at z = 0.
    Forward mode costs a factor len(x) more than reverse mode, but it compiles sooner, and the
    unused branch of a `where` cannot spoil it. No more than `width` directions are worked on at
    once.
    """
    found = exact_expansion(function, x, forward, width, basis)
    if found is not None:
        return found
    function, x = _along(function, x, basis)
    slope = functools.partial(gradient, lambda x: function(x)[0])
    return function(x)[0], slope(x), _differenced(slope, x)


def exact_expansion(
    function: Pair, x: Array, forward: bool, width: int | None = None, basis: Array | None = None
) -> tuple[Array, Array, Array] | None:
    """None if the function has no second derivative in any mode."""
    modes: list[Callable[..., tuple[Array, Array, Array]]]
    modes = [_by_pairs, *(functools.partial(_by_columns, mode) for mode in (_push, _pull))]
    for mode in modes if forward else modes[1:] + modes[:1]:
        with contextlib.suppress(*UNSUPPORTED):
            return mode(function, x, basis, width)
    return None


def gradient(function: Function, x: Array, forward: bool = False) -> Array:
    preferred, other = (jax.jacfwd, jax.grad) if forward else (jax.grad, jax.jacfwd)
    with contextlib.suppress(*UNSUPPORTED):
        return preferred(function)(x)
    try:
        return other(function)(x)
    except UNSUPPORTED as error:
        raise ValueError(
            "The model passes a parameter to a function that JAX cannot differentiate: "
            f"{str(error).splitlines()[0].rstrip('.')}. If that is a cdf, take it from "
            "jaxmle.distributions, whose cdfs have every derivative. Otherwise put the parameter "
            "in `fixed`, or give the function a rule with jax.custom_jvp."
        ) from error


def jacobian[Tree](function: Callable[[Array], Tree], x: Array) -> Tree:
    """Of a function with many results. Two reverse passes stand in for a missing forward mode."""
    with contextlib.suppress(*UNSUPPORTED):
        return jax.jacfwd(function)(x)
    with contextlib.suppress(*UNSUPPORTED):
        results, pullback = jax.vjp(function, x)
        push = jax.vjp(pullback, results)[1]
        return jax.vmap(lambda v: push((v,))[0], out_axes=-1)(jnp.eye(len(x), dtype=x.dtype))
    return jax.jacrev(function)(x)


def times_jacobian(function: Function, x: Array, forward: bool) -> Function:
    """Rows times the function's Jacobian. In reverse mode that matrix need not be formed."""
    if not forward:
        with contextlib.suppress(*UNSUPPORTED):
            results, pullback = jax.vjp(function, x)
            jax.eval_shape(pullback, results)
            return jax.vmap(lambda row: pullback(row)[0])
    slopes = jacobian(function, x)
    return lambda rows: rows @ slopes


def _push(gradient: Function, x: Array) -> Function:
    return lambda direction: jax.jvp(gradient, (x,), (direction,))[1]


def _pull(gradient: Function, x: Array) -> Function:
    pullback = jax.vjp(gradient, x)[1]
    return lambda direction: pullback(direction)[0]


def _along(function: Pair, x: Array, basis: Array | None) -> tuple[Pair, Array]:
    """The function's two sums, as a function of z."""

    def sums(z: Array) -> tuple[Array, Array]:
        first, second = function(z if basis is None else x + basis @ z)
        return first.sum(), second.sum()

    return sums, x if basis is None else jnp.zeros(basis.shape[1], x.dtype)


def along_pair(function: Pair, x: Array, u: Array, v: Array) -> Array:
    """The value, the slope along u, and the second derivative along u and v."""
    (values, slopes), (_, bends) = jax.jvp(lambda x: jax.jvp(function, (x,), (u,)), (x,), (v,))
    stacked = [lax.reshape(a, (1, a.size)) for a in (values[0], slopes[0], bends[1])]
    return lax.reduce_sum(lax.concatenate(stacked, 0), [1])


@functools.lru_cache(maxsize=32)
def lower_triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its rows and columns, and where the value, the gradient and the Hessian are among the
    flattened results of `along_pair` for all of them.
    """
    (rows, columns), place = np.tril_indices(size), np.zeros((size, size), int)
    place[rows, columns] = place[columns, rows] = range(len(rows))
    return rows, columns, np.array([0, *(3 * place.diagonal() + 1), *(3 * place.ravel() + 2)])


def _by_pairs(
    function: Pair, x: Array, basis: Array | None, width: int | None
) -> tuple[Array, Array, Array]:
    """Forward over forward mode, once for each element of the Hessian's lower triangle."""
    size = len(x) if basis is None else basis.shape[1]
    *pairs, picked = lower_triangle(size)
    eye = np.eye(size, dtype=x.dtype)
    found = _mapped(
        functools.partial(along_pair, function, x),
        width,
        *(eye[i] if basis is None else _rows(basis.T, i) for i in pairs),
    )
    flat = _rows(found.ravel(), picked)
    return flat[0], flat[1 : 1 + size], flat[1 + size :].reshape(size, size)


def _rows(array: Array, index: np.ndarray) -> Array:
    """`array[index]`, as one operation."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    rows = index.astype(np.int32)[:, None]
    return lax.gather(array, rows, numbers, (1, *array.shape[1:]), mode="promise_in_bounds")


def _by_columns(
    mode: Callable[[Function, Array], Function],
    function: Pair,
    x: Array,
    basis: Array | None,
    width: int | None,
) -> tuple[Array, Array, Array]:
    """Either mode over reverse mode, once for each column of the Hessian."""
    function, x = _along(function, x, basis)
    column = mode(jax.grad(lambda x: function(x)[1]), x)
    hessian = _mapped(column, width, jnp.eye(len(x), dtype=x.dtype))
    return *jax.value_and_grad(lambda x: function(x)[0])(x), (hessian + hessian.T) / 2


def _mapped(
    function: Callable[..., Array], width: int | None, *arrays: Array | np.ndarray
) -> Array:
    """A `vmap`, in equal groups of at most `width`, so that the function is compiled once."""
    count = len(arrays[0])
    if width is None or width >= count:
        return jax.vmap(function)(*arrays)
    groups = -(-count // width)
    spare = -count % groups
    grouped = [jnp.pad(a, ((0, spare), (0, 0))).reshape(groups, -1, a.shape[1]) for a in arrays]
    return lax.map(lambda some: jax.vmap(function)(*some), grouped).reshape(count + spare, -1)[
        :count
    ]


def _differenced(gradient: Function, x: Array) -> Array:
    """Central differences of the exact gradient. The first round finds the steps for the second."""
    fraction = jnp.finfo(x.dtype).eps ** 0.2  # of an error

    def round_(steps: Array, _: None) -> tuple[Array, Array]:
        shifts = jnp.diag((x + steps) - x)
        ahead, behind = jnp.split(lax.map(gradient, jnp.concatenate([x + shifts, x - shifts])), 2)
        hessian = (ahead - behind) / (2 * jnp.diag(shifts)[:, None])
        wanted = lax.stop_gradient(fraction * lax.rsqrt(jnp.abs(jnp.diag(hessian))))
        # Far from the maximum, an error can be larger than the scale on which W changes.
        most = jnp.where(jnp.abs(x) > wanted, fraction * jnp.abs(x), wanted)
        better = jnp.maximum(jnp.minimum(wanted, most), fraction**4 * jnp.abs(x))
        return jnp.where(jnp.isfinite(wanted), better, jnp.maximum(steps, fraction**2)), hessian

    first = lax.stop_gradient(fraction**1.5 * jnp.where(x == 0, 1, jnp.abs(x)))
    hessian = lax.scan(round_, first, length=2)[1][-1]
    return (hessian + hessian.T) / 2
