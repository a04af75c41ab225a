"""Special functions whose derivatives stay finite wherever their values are."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def xlogy(x: Array, y: Array) -> Array:
    """x log y, with 0 log 0 = 0. JAX's own has NaN derivatives there, and for tiny y."""
    return x * jnp.log(_off_the_pole(x, y))


@functools.partial(xlogy.defjvp, symbolic_zeros=True)
def _xlogy_rule(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    x, y = primals
    return xlogy(x, y), _combine(
        tangents, lambda: jnp.log(_off_the_pole(x, y)), lambda: _ratio(x, y)
    )


@jax.custom_jvp
def _ratio(x: Array, y: Array) -> Array:
    return x * (1 / _off_the_pole(x, y))


@functools.partial(_ratio.defjvp, symbolic_zeros=True)
def _ratio_rule(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    # Dividing by y twice, and never by its square, keeps 0 / y**2 at 0 for tiny y.
    ratio, inverse = _ratio(*primals), 1 / _off_the_pole(*primals)
    return ratio, _combine(tangents, lambda: inverse, lambda: -ratio * inverse)


def _off_the_pole(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & (y == 0), 1, y)


def _combine(tangents: tuple[Any, ...], *partials: Callable[[], Array]) -> Array:
    """The chain rule, leaving out the arguments that are held constant."""
    pairs = zip(tangents, partials, strict=True)
    return functools.reduce(
        jnp.add, (t * partial() for t, partial in pairs if not isinstance(t, SymbolicZero))
    )
