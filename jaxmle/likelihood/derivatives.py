"""Value, score and Hessian of any function of a vector, in whichever mode it allows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Function = Callable[[Array], Array]


def expansion(
    function: Function, curved: Function, x: Array, forward: bool, width: int | None = None
) -> tuple[Array, Array, Array]:
    """The value and gradient of `function`, and the Hessian of `curved`.

    Forward mode costs a factor len(x) more than reverse mode, but the unused branch of a
    `where` cannot spoil it. No more than `width` columns are worked on at once.
    """
    modes = [(jax.jacfwd, _push), (jax.grad, _push), (jax.grad, _pull)]
    if not forward:
        modes = modes[1:] + modes[:1]
    # A `while_loop` has no reverse mode, and a `custom_vjp` no forward mode.
    for first, second in modes[:-1]:
        try:
            return function(x), first(function)(x), _hessian(first(curved), second, x, width)
        except (TypeError, ValueError, NotImplementedError):
            continue
    first, second = modes[-1]
    return function(x), first(function)(x), _hessian(first(curved), second, x, width)


def jacobian(function: Callable[[Array], Any], x: Array) -> Any:
    """Of a function with many results. Two reverse passes stand in for a missing forward mode."""
    try:
        return jax.jacfwd(function)(x)
    except (TypeError, ValueError, NotImplementedError):
        results, pullback = jax.vjp(function, x)
        push = jax.vjp(pullback, results)[1]
        return jax.vmap(lambda v: push((v,))[0], out_axes=-1)(jnp.eye(len(x), dtype=x.dtype))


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
