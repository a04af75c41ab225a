"""The float64 logarithm and power, written so that XLA can vectorise them.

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

from jaxmle.distributions.special import polynomial
from jaxmle.ir import compat
from jaxmle.ir.program import Op


def _log(x: Array, excess: Array) -> Array:
    """log x, given x - 1 as well. Right to three units in the last place."""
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
def vector_log(x: Array) -> Array:
    return _log(x, x - 1)


@jax.custom_jvp
def vector_log1p(x: Array) -> Array:
    return _log(1 + x, x)


@vector_log1p.defjvp
def _vector_log1p_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return vector_log1p(*primals), tangents[0] / (1 + primals[0])


@vector_log.defjvp
def _vector_log_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return vector_log(*primals), tangents[0] / primals[0]


def is_vector_log(op: Op) -> bool:
    return (compat.library_rule(op.params) or "").startswith(_vector_log_rule.__name__ + " ")


@jax.custom_jvp
def vector_power(base: Array, exponent: Array) -> Array:
    """Right to about as many units in the last place as the logarithm of the result is large."""
    size = jnp.exp(jnp.where(exponent == 0, 0, exponent * vector_log(jnp.abs(base))))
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
        parts.append(tangents[1] * (power * vector_log(jnp.where(base == 0, 1, base))))
    return power, functools.reduce(jnp.add, parts)


REPLACEMENTS: dict[str, Callable[..., Array]] = {"log1p": vector_log1p}
if not compat.HAS_VECTOR_LOG:
    REPLACEMENTS |= {"log": vector_log, "pow": vector_power}
