"""Special functions whose derivatives stay finite wherever their values are."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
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


HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
SHIFT = 10  # from here up, the series below is right to rounding
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def stirling_rest(z: Array) -> Array:
    """What Stirling's formula lacks of log Γ(z), for z of at least SHIFT."""
    inverse = 1 / z
    return inverse * polynomial(inverse * inverse, _STIRLING)


def polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    """The constant comes first."""
    return functools.reduce(lambda tail, c: tail * x + c, coefficients[::-1])


def poisson_peak(count: Array, pivot: Array) -> Array:
    """The Poisson log-probability of a count at the mean `pivot`, which is max(count, 1)."""
    small = count < SHIFT
    low = jnp.where(small, count, 0)
    z = jnp.where(small, count + SHIFT, count)
    log_z, rising = jnp.log(z), math.prod(low + k for k in range(1, SHIFT + 1))
    shifted = jnp.log(rising) - z * log_z + z
    # The pivot is a constant to differentiation; this form keeps the derivative in the count.
    unshifted = jnp.where(small, shifted, z - z * log_z) + (count * jnp.log(pivot) - pivot)
    return jnp.where(small, unshifted, unshifted - lax.stop_gradient(unshifted)) - (
        0.5 * log_z + HALF_LOG_2PI + stirling_rest(z)
    )
