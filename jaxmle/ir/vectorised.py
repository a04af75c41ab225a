"""Functions that are written so that XLA can vectorise them.

Its own call the C library once per element, which keeps a whole loop from being vectorised.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxmle.distributions.gamma import SHIFT, rising, sine_over_pi, stirling_series
from jaxmle.distributions.special import HALF_LOG_2PI, one_step, polynomial, with_partials


@with_partials(lambda x: 1 / (1 + x))
def vector_log1p(excess: Array) -> Array:
    """Right to three units in the last place."""
    x = 1 + excess
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    # Close to 1, the distance from 1 is known better than x itself.
    excess = jnp.where(exponent == 0, excess, mantissa - 1)
    s = excess / (excess + 2)
    series = polynomial(s * s, [2 / k for k in range(1, 23, 2)])
    result = exponent.astype(np.int32).astype(np.float64) * math.log(2) + s * series
    return jnp.where(x > 0, jnp.where(x < np.inf, result, x), jnp.where(x == 0, -np.inf, np.nan))


@jax.custom_jvp
def vector_power(base: Array, exponent: Array) -> Array:
    """Right to about as many units in the last place as the logarithm of the result is large."""
    size = jnp.exp(jnp.where(exponent == 0, 0, exponent * jnp.log(jnp.abs(base))))
    remainder = exponent - 2 * jnp.floor(exponent / 2)
    sign = jnp.where(remainder == 0, 1, jnp.where(remainder == 1, -1, np.nan))
    return jnp.where(base < 0, sign * size, jnp.where(base == 1, 1, size))


@functools.partial(vector_power.defjvp, symbolic_zeros=True)
def _vector_power_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (base, exponent), power, parts = primals, vector_power(*primals), []
    if not isinstance(tangents[0], SymbolicZero):
        parts.append(
            tangents[0] * (exponent * vector_power(base, jnp.where(exponent == 0, 1, exponent) - 1))
        )
    if not isinstance(tangents[1], SymbolicZero):
        parts.append(tangents[1] * (power * jnp.log(jnp.where(base == 0, 1, base))))
    return power, functools.reduce(jnp.add, parts)


def _log_gamma(x: Array) -> Array:
    """By Stirling's series. A small argument is raised first, and a negative one reflected."""
    reflected = x < 0
    a = jnp.where(reflected, 1 - x, x)
    small = a < SHIFT
    low, raised = jnp.where(small, a, 1), jnp.where(small, a + SHIFT, a)
    factor = jnp.where(small, rising(low), 1) / jnp.where(reflected, sine_over_pi(x), 1)
    series = HALF_LOG_2PI + stirling_series(1 / raised)
    value = (raised - 0.5) * (jnp.log(raised) - 1) + (series - 0.5) - jnp.log(factor)
    return jnp.where(x == np.inf, x, jnp.where(reflected, -value, value))


vector_log_gamma = one_step(_log_gamma)


@one_step
def vector_digamma(x: Array) -> Array:
    return jnp.where(x == np.inf, x, jax.jvp(_log_gamma, (x,), (jnp.ones_like(x),))[1])


@with_partials(lambda x: (1 / vector_cbrt(x)) ** 2 / 3)
def vector_cbrt(x: Array) -> Array:
    """As right as `vector_power`."""
    return jnp.sign(x) * jnp.exp(jnp.log(jnp.abs(x)) * (1 / 3))


def _slope_of_angle(side: Array, y: Array, x: Array) -> Array:
    unit = 1 / lax.stop_gradient(jnp.maximum(jnp.abs(x), jnp.abs(y)))
    return side * unit * unit / (jnp.square(x * unit) + jnp.square(y * unit))


@with_partials(lambda y, x: _slope_of_angle(x, y, x), lambda y, x: _slope_of_angle(-y, y, x))
def vector_atan2(y: Array, x: Array) -> Array:
    """By the series of the arctangent, for an angle that is folded to within π/8 of zero."""
    low, high = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    turned = low > math.tan(math.pi / 8) * high
    t = jnp.where(turned, low - high, low) / jnp.where(
        turned, low + high, jnp.where(high == 0, 1, high)
    )
    angle = t * polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(20)])
    angle = jnp.where(turned, angle + math.pi / 4, angle)
    angle = jnp.where(jnp.abs(y) > jnp.abs(x), math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


@with_partials(lambda x: 1 / (1 + x * x))
def vector_atan(x: Array) -> Array:
    return vector_atan2(x, jnp.ones_like(x))


@with_partials(lambda x: 2 / math.sqrt(math.pi) * jnp.exp(-x * x))
def vector_erf(x: Array) -> Array:
    """From `erfc`, which XLA does vectorise, or near zero from its series."""
    series = [
        2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)
    ]
    return jnp.where(
        abs(x) < 0.5, x * polynomial(x * x, series), jnp.sign(x) * (1 - lax.erfc(abs(x)))
    )


def _half_turns(x: Array) -> tuple[Array, Array]:
    """x = nπ + rest: the rest and (-1)ⁿ. It is as right as if x had been rounded once more."""
    turns = lax.round(x * (1 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.clip(x - turns * math.pi, -2, 2), 1 - 2 * (turns - 2 * jnp.floor(turns / 2))


@with_partials(lambda x: vector_cos(x))
def vector_sin(x: Array) -> Array:
    rest, sign = _half_turns(x)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
    # Dividing last makes XLA keep the result, and not work it out again wherever it is used.
    return jnp.clip(rest * polynomial(rest * rest, series), -1, 1) / sign


@with_partials(lambda x: -vector_sin(x))
def vector_cos(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k) for k in range(12)]) / sign


@with_partials(lambda x: 1 + vector_tan(x) ** 2)
def vector_tan(x: Array) -> Array:
    return vector_sin(x) / vector_cos(x)


@with_partials(lambda x: 0.5 / vector_sqrt(x))
def vector_sqrt(x: Array) -> Array:
    """The `where` keeps XLA from making its scalar `rsqrt` of a division by the root."""
    return jnp.where(x < 0, np.nan, lax.sqrt(x))


def _other_side(x: Array) -> Array:
    """Of a right triangle whose hypotenuse is 1."""
    return vector_sqrt((1 - x) * (1 + x))


@with_partials(lambda x: 1 / vector_sqrt(1 - x * x))
def vector_asin(x: Array) -> Array:
    return vector_atan2(x, _other_side(x))


@with_partials(lambda x: -1 / vector_sqrt(1 - x * x))
def vector_acos(x: Array) -> Array:
    return vector_atan2(_other_side(x), x)


def _power(base: Array, exponent: Array) -> Array:
    if isinstance(exponent, np.ndarray) and not exponent.ndim and abs(exponent) <= 16:
        if exponent == np.round(exponent):
            return lax.integer_pow(base, int(exponent))
        if exponent == 0.5:
            return vector_sqrt(base)
    return vector_power(base, exponent)


REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "acos": vector_acos,
    "asin": vector_asin,
    "atan": vector_atan,
    "atan2": vector_atan2,
    "cbrt": vector_cbrt,
    "cos": vector_cos,
    "digamma": vector_digamma,
    "erf": vector_erf,
    "lgamma": vector_log_gamma,
    "log1p": vector_log1p,
    "pow": _power,
    "rsqrt": lambda x: 1 / vector_sqrt(x),
    "sin": vector_sin,
    "sqrt": vector_sqrt,
    "tan": vector_tan,
}
# In float32, XLA vectorises most of those itself.
FLOAT32_REPLACEMENTS = {name: REPLACEMENTS[name] for name in ("atan2", "cbrt", "digamma", "lgamma")}


def replacement(name: str, dtypes: set[np.dtype]) -> Callable[..., Array] | None:
    """For the operation of this name, on arguments of these types."""
    if dtypes == {np.dtype(np.float32)}:
        return FLOAT32_REPLACEMENTS.get(name)
    return REPLACEMENTS.get(name) if dtypes == {np.dtype(np.float64)} else None
