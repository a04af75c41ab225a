"""Give a costly function its gradient and its Hessian once, however they are asked for.

The solver may take derivatives along many pairs of directions. Each would otherwise repeat all the
work of the function.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxmle.ir.common import without_repeats

Function = Callable[..., Array]


def staged(function: Function, parameters: Collection[int]) -> Function:
    """A function of arrays with one number as its result, and the same derivatives as before.

    Args:
        function: What to differentiate.
        parameters: The positions of its few small arguments. By any other, JAX takes derivatives
            as it usually does.
    """

    function = _once(function)

    def first(moving: list[int], *arrays: Array) -> tuple[Array, Array]:
        @_once
        def expansion(*arrays: Array) -> Array:
            value, gradient = jax.value_and_grad(_of(function, moving, arrays))(
                _flat(arrays, moving)
            )
            return jnp.append(value, gradient)

        both = _with_rule(expansion, parameters, functools.partial(_jacobian, expansion))(*arrays)
        return both[0], both[1:]

    return _with_rule(function, parameters, first)


def _once[Tree](function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Traced once, and with nothing computed twice."""
    return jax.jit(without_repeats(function))


def _with_rule(
    function: Function, parameters: Collection[int], jacobian: Callable[..., tuple[Array, Array]]
) -> Function:
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        direction = _flat(tangents, moving)
        if not set(moving).issubset(parameters):
            return jax.jvp(_of(function, moving, primals), (_flat(primals, moving),), (direction,))
        value, slopes = jacobian(moving, *primals)
        return value, (slopes * direction).sum(axis=-1)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _jacobian(function: Function, moving: list[int], *arrays: Array) -> tuple[Array, Array]:
    @_once
    def both(*arrays: Array) -> tuple[Array, Array]:
        of, x = _of(function, moving, arrays), _flat(arrays, moving)
        units = jnp.eye(len(x), dtype=x.dtype)
        return jax.vmap(lambda v: jax.jvp(of, (x,), (v,)), out_axes=(None, -1))(units)

    return both(*arrays)


def _flat(arrays: Sequence[Array], moving: list[int]) -> Array:
    return ravel_pytree([arrays[i] for i in moving])[0]


def _of(function: Function, moving: list[int], arrays: Sequence[Array]) -> Function:
    """The function of the flat vector of the arguments that move."""
    unravel = ravel_pytree([arrays[i] for i in moving])[1]

    def of(x: Array) -> Array:
        moved = dict(zip(moving, unravel(x), strict=True))
        return function(*(moved.get(i, array) for i, array in enumerate(arrays)))

    return of
