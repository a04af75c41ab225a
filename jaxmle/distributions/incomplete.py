"""The incomplete gamma and beta functions, as logarithms, differentiable to any order.

JAX's own lack derivatives in their shapes. Here the smaller tail is the density times the integral
of a smooth, falling function, by a fixed Gauss rule that differentiates like any sum.

The beta function I_x(a, b) is written in alpha = 1 / b and mean = b x / (1 - x). It is then the
chance that a negative binomial count reaches a, and at alpha = 0 it is the gamma function.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.gamma import log_negative_binomial, log_poisson
from jaxmle.distributions.inversion import gauss_rule
from jaxmle.distributions.special import (
    EXPM1_OVER,
    LOG1P_OVER,
    LOG1P_REST,
    SHORT,
    VERY_NEAR,
    Ratio,
    Tails,
    both_tails,
    expm1_over,
    one_step,
    polynomial,
    with_partials,
)

NODES = 48
DEPTH = 38.0  # an integral ends where its integrand has fallen by this many e-folds
STEPS = 4  # of the recurrence that raises a shape, so that the integrand falls fast enough
SMALL, TERMS = 1e-4, 3  # below this x and this mean, so many terms of a power series take over


@jax.jit
def log_gamma_tails(a: Array, x: Array, log_x: Array) -> Tails:
    """The regularised lower and upper incomplete gamma functions. x may have left the range."""
    return _tails(a, None, x, log_x)


@jax.jit
def log_beta_tails(a: Array, alpha: Ratio, mean: Array, log_mean: Array) -> Tails:
    """I_x(a, b) and its complement, for a positive mean that may have left the range."""
    # Beyond x = 1/2, use I_x(a, b) = 1 - I_(1-x)(b, a).
    swap = log_mean + jnp.log(alpha.top) > jnp.log(alpha.bottom)
    b = alpha.bottom / jnp.where(swap, alpha.top, 1)
    # The swapped mean is a b / mean: from its logarithm only if the quotient is out of range.
    log_odds = jnp.where(swap, jnp.log(b) - log_mean, 0)
    log_other, most = jnp.log(a) + log_odds, 0.85 * math.log(jnp.finfo(mean.dtype).max)
    in_range = swap & (log_mean < most) & (log_odds > -most)
    other = jnp.where(in_range, a * (b / jnp.where(in_range, mean, 1)), jnp.exp(log_other))

    def chosen(swapped: Array, plain: Array) -> Array:
        return jnp.where(swap, swapped, plain)

    alpha = Ratio(*map(chosen, Ratio.of(1.0, a), alpha, strict=True))
    below, above = _tails(chosen(b, a), alpha, chosen(other, mean), chosen(log_other, log_mean))
    return chosen(above, below), chosen(below, above)


def _tails(a: Array, alpha: Ratio | None, mean: Array, log_mean: Array) -> Tails:
    """For x up to 1/2. Without an alpha, they are those of the gamma function."""
    top, bottom = alpha or (0.0, jnp.ones((), mean.dtype))
    floor = SMALL * lax.stop_gradient(bottom)
    small, endless = mean < floor, mean == np.inf

    def level(mean: Array, log_mean: Array) -> Array:
        """log I_x(a, b) for a small mean, but for a constant."""
        odds = top * mean / bottom
        x, b_x, total = odds / (1 + odds), mean / (1 + odds), jnp.zeros_like(odds)
        for n in range(TERMS, 0, -1):
            total = (x - b_x / n) * (a / (a + n) + total)
        return a * (log_mean - jnp.log1p(odds)) + jnp.log1p(total)

    # A small mean is reached from the floor, so that both tails keep their digits for tiny a.
    log_tail, lower = _smaller_tail(a, alpha, jnp.where(small | endless, floor, mean))
    at_mean = level(jnp.where(small, mean, floor), jnp.where(small, log_mean, jnp.log(floor)))
    slid = both_tails(log_tail, lower)[0] + (at_mean - level(floor, jnp.log(floor)))
    log_tail = jnp.where(endless, -np.inf, jnp.where(small, slid, log_tail))
    return both_tails(log_tail, (lower | small) & ~endless)


def _smaller_tail(a: Array, alpha: Ratio | None, mean: Array) -> tuple[Array, Array]:
    """The logarithm of the tail on the far side of the mode, and whether that is the lower one."""
    top, bottom = alpha or (0.0, jnp.ones((), mean.dtype))
    odds = top * mean / bottom
    y = 1 / (1 + odds)
    x, lower = odds * y, mean < a
    rate = mean * y + a * x  # (a + b) x

    # The integral is for a, or on the upper side b, raised by STEPS.
    gap = (mean - a) * y + STEPS * x - jnp.where(lower, STEPS, 0)
    integral = _integral(lower, gap, rate + STEPS * x, None if alpha is None else x)
    for k in reversed(range(STEPS)):
        constant = jnp.where(lower, 1, top)
        factor = jnp.where(lower, rate + k * x, y * (bottom + top * (a + k)))
        integral = (constant + factor * integral) / jnp.where(lower, a + k, bottom + k * top)
    peak = log_poisson(a, mean) if alpha is None else log_negative_binomial(a, mean, alpha)
    return peak + jnp.log(a) + jnp.log(integral), lower


def _bend_in_x(v: Array, x: Array) -> Array:
    grown = jnp.expm1(v)
    return -grown * grown * _log1p_bend(x * grown)


@one_step
def _log1p_bend(q: Array) -> Array:
    """Minus the derivative of log(1 + q) / q."""
    near = jnp.abs(q) < VERY_NEAR
    far = jnp.where(near, 1, q)
    close = polynomial(q, [-k * c for k, c in enumerate(LOG1P_OVER)][1 : SHORT + 1])
    return jnp.where(near, close, (jnp.log1p(far) / far - 1 / (1 + far)) / far)


@with_partials(None, _bend_in_x)
def _bend(v: Array, x: Array) -> Array:
    """log(1 + x (exp(v) - 1)) / x - v, for a constant v."""
    grown = jnp.expm1(v)
    q = x * grown
    close = _expm1_rest(v) - q * grown * polynomial(q, LOG1P_REST[:SHORT])
    return jnp.where(jnp.abs(q) < VERY_NEAR, close, jnp.log1p(q) * (1 / x) - v)


def _expm1_rest(v: Array) -> Array:
    """exp(v) - 1 - v."""
    close = v * v * polynomial(v, EXPM1_OVER[1:SHORT])
    return jnp.where(jnp.abs(v) < VERY_NEAR, close, jnp.expm1(v) - v)


def _exponent(v: Array, gap: Array, rate: Array, x: Array | None) -> Array:
    """The log-density of the log-odds, v from where the tail starts, less its value there.

    `rate` is (a + b) x, or the gamma function's x, and `gap` is rate - a.
    """
    return -gap * v - rate * (_expm1_rest(v) if x is None else _bend(v, x))


def _integral(lower: Array, gap: Array, rate: Array, x: Array | None) -> Array:
    """Of exp(_exponent), from 0 down or up."""
    end = _end(lower, *lax.stop_gradient((gap, rate, x)))
    nodes, weights = gauss_rule(NODES, end.dtype)
    columns = jax.tree.map(lambda array: array[..., None], (gap, rate, x))
    heights = jnp.exp(_exponent(end[..., None] * nodes, *columns))
    return jnp.abs(end) * jnp.sum(heights * weights, axis=-1)


def _end(lower: Array, gap: Array, rate: Array, x: Array | None) -> Array:
    """Where the exponent, which is concave, has fallen by DEPTH."""
    share, slope = 0.0 if x is None else x, jnp.abs(gap)
    spread = jnp.sqrt(2 * DEPTH * (1 - share)) * jnp.sqrt(rate)
    parabolic, reach = 2 * DEPTH / (slope + jnp.hypot(slope, spread)), 2 * DEPTH / rate
    # Upwards it may fall much faster than a parabola, and Newton's method would be slow.
    steep = jnp.log(2 + reach * expm1_over(reach * share))
    end = jnp.where(lower, -parabolic, jnp.minimum(parabolic, steep))
    for _ in range(2):
        grown = jnp.expm1(end)
        fall = gap + rate * (1 - share) * grown / (1 + share * grown)
        end += (_exponent(end, gap, rate, x) + DEPTH) / fall
    return end
