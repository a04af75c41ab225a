"""Value, score and Hessian of any function of a vector, in whichever mode it allows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Function = Callable[[Array], Array]

# What is raised for a `while_loop` in reverse mode, or a `custom_vjp` in forward mode.
UNSUPPORTED = (TypeError, ValueError, RuntimeError)


def expansion(
    function: Function, curved: Function, x: Array, forward: bool, width: int | None = None
) -> tuple[Array, Array, Array]:
    """The value and gradient of `function`, and the Hessian of `curved`.

    Forward mode costs a factor len(x) more than reverse mode, but the unused branch of a
    `where` cannot spoil it. No more than `width` columns are worked on at once.
    """
    found = exact_expansion(function, curved, x, forward, width)
    if found is not None:
        return found
    slope = functools.partial(gradient, function)
    return function(x), slope(x), _differenced(slope, x)


def exact_expansion(
    function: Function, curved: Function, x: Array, forward: bool, width: int | None = None
) -> tuple[Array, Array, Array] | None:
    """None if the function has no second derivative in any mode."""
    modes = [(jax.jacfwd, _push), (jax.grad, _push), (jax.grad, _pull)]
    for first, second in modes if forward else modes[1:] + modes[:1]:
        try:
            hessian = _hessian(first(curved), second, x, width)
            return function(x), first(function)(x), hessian
        except UNSUPPORTED:
            continue
    return None


def gradient(function: Function, x: Array) -> Array:
    try:
        return jax.grad(function)(x)
    except UNSUPPORTED:
        return jax.jacfwd(function)(x)


def jacobian(function: Callable[[Array], Any], x: Array) -> Any:
    """Of a function with many results. Two reverse passes stand in for a missing forward mode."""
    with contextlib.suppress(*UNSUPPORTED):
        return jax.jacfwd(function)(x)
    with contextlib.suppress(*UNSUPPORTED):
        results, pullback = jax.vjp(function, x)
        push = jax.vjp(pullback, results)[1]
        return jax.vmap(lambda v: push((v,))[0], out_axes=-1)(jnp.eye(len(x), dtype=x.dtype))
    return jax.jacrev(function)(x)


def _push(gradient: Function, x: Array) -> Function:
    return lambda direction: jax.jvp(gradient, (x,), (direction,))[1]


def _pull(gradient: Function, x: Array) -> Function:
    pullback = jax.vjp(gradient, x)[1]
    return lambda direction: pullback(direction)[0]


def _hessian(
    gradient: Function, mode: Callable[[Function, Array], Function], x: Array, width: int | None
) -> Array:
    column, size = mode(gradient, x), len(x)
    if width is None or width >= size:
        hessian = jax.vmap(column)(jnp.eye(size, dtype=x.dtype))
    else:
        groups = -(-size // width)
        width = -(-size // groups)
        directions = jnp.eye(groups * width, size, dtype=x.dtype).reshape(groups, width, size)
        hessian = lax.map(jax.vmap(column), directions).reshape(-1, size)[:size]
    return (hessian + hessian.T) / 2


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
