"""The gamma function and the incomplete gamma and beta functions, differentiable to any order.

JAX's incomplete functions lack derivatives in their shapes. Here the smaller tail is an
integral of a smooth, falling function, by a fixed Gauss rule that differentiates like any sum.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.special import HALF_LOG_2PI, both_tails, one_step, polynomial

SHIFT = 10  # from here up, Stirling's series is right to rounding
NODES = 48
DEPTH = 38.0  # an integral ends where its integrand has fallen by this many e-folds
STEPS = 4  # of the recurrence that raises a shape, so that the integrand falls fast enough

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _series(z: Array) -> Array:
    inverse = 1 / z
    return inverse * polynomial(inverse * inverse, _STIRLING)


@one_step
def stirling_rest(a: Array) -> Array:
    """log Γ(a) - (a - 1/2) log a + a - log √(2π). Differences of log Γ cancel less in this form."""
    small = a < SHIFT
    low, z = jnp.where(small, a, 1), jnp.where(small, a + SHIFT, a)
    rising = math.prod(low + k for k in range(1, SHIFT))
    shift = (low + SHIFT - 0.5) * jnp.log(low + SHIFT) - (low + 0.5) * jnp.log(low)
    return _series(z) + jnp.where(small, shift - jnp.log(rising) - SHIFT, 0)


def log_gamma(a: Array) -> Array:
    return (a - 0.5) * jnp.log(a) - a + HALF_LOG_2PI + stirling_rest(a)


def log_beta(a: Array, b: Array) -> Array:
    rests = stirling_rest(a) + stirling_rest(b) - stirling_rest(a + b)
    powers = a * jnp.log1p(b / a) + b * jnp.log1p(a / b)
    return 0.5 * jnp.log(1 / a + 1 / b) + HALF_LOG_2PI + rests - powers


def poisson_peak(count: Array, pivot: Array) -> Array:
    """The Poisson log-probability of a count at the mean `pivot`, which is max(count, 1)."""
    small = count < SHIFT
    low, z = jnp.where(small, count, 0), jnp.where(small, count + SHIFT, count)
    log_z, rising = jnp.log(z), math.prod(low + k for k in range(1, SHIFT + 1))
    main = z - z * log_z + (count * jnp.log(pivot) - pivot)
    # Where a value is known exactly, only the derivative in the count is taken from the formula.
    main = jnp.where(small, main + jnp.log(rising), main - lax.stop_gradient(main))
    peak = main - (0.5 * log_z + HALF_LOG_2PI + _series(z))
    return jnp.where(count == 0, peak - lax.stop_gradient(peak) - 1, peak)


@functools.cache
def gauss_rule(count: int, dtype: Any = float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def _integral(exponent: Callable[..., Array], end: Array, *arguments: Array) -> Array:
    """Of exp(exponent(u, *arguments)) from 0 to `end`."""
    nodes, weights = gauss_rule(NODES, end.dtype)
    heights = jnp.exp(exponent(end[..., None] * nodes, *(a[..., None] for a in arguments)))
    return end * jnp.sum(heights * weights, axis=-1)


def _end(
    exponent: Callable[..., Array], slope: Array, bend: Array, most: Array, *arguments: Array
) -> Array:
    """Where a concave exponent, with this slope and curvature at zero, has fallen by DEPTH."""
    slope, bend, most, arguments = lax.stop_gradient((slope, bend, most, arguments))
    end = jnp.minimum(2 * DEPTH / (slope + jnp.hypot(slope, jnp.sqrt(2 * DEPTH * bend))), most)
    for _ in range(2):
        value, rate = jax.jvp(lambda u: exponent(u, *arguments), (end,), (jnp.ones_like(end),))
        end -= (value + DEPTH) / rate
    return end


def _lowered(integral: Array, a: Array, ratio: Callable[[int], Array]) -> Array:
    """From the integral for a + STEPS, that for a."""
    for k in reversed(range(STEPS)):
        integral = (1 + ratio(k) * integral) / (a + k)
    return integral


@jax.jit
def log_gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    """The logarithms of the regularised lower and upper incomplete gamma functions, for x > 0."""
    front = 0.5 * jnp.log(a) - HALF_LOG_2PI - stirling_rest(a)
    a, x = jnp.broadcast_arrays(a, x)
    lower = x < a
    sign, raised = jnp.where(lower, -1.0, 1.0), jnp.where(lower, a + STEPS, a)

    def exponent(u: Array, sign: Array, a: Array, x: Array) -> Array:
        return a * sign * u - x * jnp.expm1(sign * u)

    most = jnp.where(lower, np.inf, jnp.log(2 + 2 * DEPTH / x))
    end = _end(exponent, jnp.abs(raised - x), x, most, sign, raised, x)
    integral = _integral(exponent, end, sign, raised, x)
    integral = jnp.where(lower, _lowered(integral, a, lambda _: jnp.where(lower, x, 0)), integral)
    return both_tails(front + a * jnp.log(x / a) - (x - a) + jnp.log(integral), lower)


@jax.jit
def log_beta_tails(a: Array, b: Array, log_x: Array, log_y: Array) -> tuple[Array, Array]:
    """The logarithms of I_x(a, b) and of its complement, for 0 < x < 1 and y = 1 - x."""
    front = a * log_x + b * log_y - log_beta(a, b)
    lower = log_x - log_y < jnp.log(a / b)
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, raised = jnp.exp(jnp.where(lower, log_x, log_y)), a + STEPS

    def exponent(u: Array, a: Array, b: Array, x: Array) -> Array:
        return -a * u - (a + b) * jnp.log1p(x * jnp.expm1(-u))

    slope, bend = jnp.abs(raised - (raised + b) * x), (raised + b) * x * (1 - x)
    end = _end(exponent, slope, bend, jnp.full_like(x, 60), raised, b, x)
    integral = _lowered(_integral(exponent, end, raised, b, x), a, lambda k: x * (a + b + k))
    return both_tails(front + jnp.log(integral), lower)
