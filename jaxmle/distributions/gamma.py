"""Log-probabilities that are ratios of gamma functions, in a form that does not cancel.

Written out, a Poisson log-probability is a small difference of terms as large as k log k. Here it
is its height at the peak, from Stirling's series, less a deviance that is zero at the peak. The
binomial, the negative binomial, the gamma and the beta are made of the same parts.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.special import (
    HALF_LOG_2PI,
    LOG1P_OVER,
    LOG1P_REST,
    NEAR,
    SHORT,
    VERY_NEAR,
    Ratio,
    divide,
    fold,
    log1p_rest,
    off_the_pole,
    one_step,
    penalty,
    polynomial,
    quotient,
    series,
    with_partials,
    with_series,
    with_value,
    xlogy,
    zero_where,
)

SHIFT = 10  # from here up, Stirling's series is right to rounding; a smaller argument is raised
ALIKE = 1e6  # numbers within this factor are compared by their ratio, which cannot overflow
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_RISING = tuple(np.poly([k * (k + 1 - SHIFT) for k in range(SHIFT // 2)])[::-1].tolist())
_SINE = tuple((-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(12))
_STUDENT = (-1 / 4, 1 / 24, -1 / 20, 17 / 112, -31 / 36, 691 / 88, -5461 / 52)


@one_step
def stirling_series(inverse: Array) -> Array:
    return inverse * series(_STIRLING)(inverse * inverse)


def rising(a: Array) -> Array:
    """a (a + 1) ... (a + SHIFT - 1). Paired from both ends, its factors make a short polynomial."""
    return series(_RISING)(a * (a + (SHIFT - 1)))


def _reciprocal_sum(a: Array) -> Array:
    """1 / a + ... + 1 / (a + SHIFT - 1), which is the slope of the logarithm of `rising`."""
    value, slope = jax.jvp(rising, (a,), (jnp.ones_like(a),))
    return slope * (1 / value)


def _stirling_shift_slope(a: Array) -> Array:
    inverse, raised = 1 / a, a + SHIFT
    return jnp.log(raised * inverse) + SHIFT / 2 * inverse * (1 / raised) - _reciprocal_sum(a)


@with_partials(one_step(_stirling_shift_slope))
def _stirling_shift(a: Array) -> Array:
    """How much `_stirling_rest` falls from a to a + SHIFT."""
    raised = a + SHIFT
    return (a + 0.5) * jnp.log(raised * (1 / a)) - jnp.log(rising(a + 1) / raised**SHIFT) - SHIFT


def _stirling_rest(top: Array, bottom: Array) -> Array:
    """log Γ(a) - (a - 1/2) log a + a - log √(2π) for a = top / bottom, smooth at bottom = 0."""
    small = top < SHIFT * bottom
    shift = _stirling_shift(jnp.where(small, top, 1) / jnp.where(small, bottom, 1))
    raised = top + jnp.where(small, SHIFT * bottom, 0)
    return stirling_series(bottom / raised) + jnp.where(small, shift, 0)


@one_step
def log_student_peak(df: Array) -> Array:
    """log Γ((df + 1) / 2) - log Γ(df / 2) - log √(df / 2), which vanishes as -1 / (4 df)."""
    small = df < 2 * SHIFT
    low, inverse = jnp.where(small, df, 1), 1 / jnp.where(small, df + 2 * SHIFT, df)
    steps = math.prod((low + k) / (low + k + 1) for k in range(2, 2 * SHIFT, 2)) / (low + 1)
    shift = 0.5 * (jnp.log(low) + jnp.log(low + 2 * SHIFT)) + jnp.log(steps)
    return inverse * polynomial(inverse * inverse, _STUDENT) + jnp.where(small, shift, 0)


def sine_over_pi(x: Array) -> Array:
    """|sin(πx)| / π, for the reflection of a gamma function."""
    turn = fold(x - lax.stop_gradient(jnp.round(x)))
    return turn * series(_SINE)(turn * turn)


@one_step
def _log_gamma_rest(x: Array) -> Array:
    """`_stirling_rest` for an x of either sign, with |Γ(x)| and |x| under the logarithms."""
    rest = _stirling_rest(fold(x), jnp.ones_like(x))
    sine = 2 * math.pi * sine_over_pi(jnp.where(x < 0, x, 0.5))
    return jnp.where(x < 0, -rest - jnp.log(sine), rest)


def _log_share(a: Array, b: Array) -> Array:
    """log |a / (a + b)|, which keeps its digits if b is the smaller by far."""
    is_small = jnp.abs(b) < jnp.abs(a)
    near = -jnp.log1p(jnp.where(is_small, b, 0) * (1 / a))
    return jnp.where(is_small, near, jnp.log(jnp.abs(a)) - jnp.log(jnp.abs(a + b)))


def _log_beta_lead_slope(a: Array, b: Array) -> Array:
    return _log_share(a, b) - 0.5 * (1 / a - 1 / (a + b))


@with_partials(_log_beta_lead_slope, lambda a, b: _log_beta_lead_slope(b, a))
def _log_beta_lead(a: Array, b: Array) -> Array:
    """What the leading terms of Stirling's formula give for `log_beta`."""
    lead = (a - 0.5) * _log_share(a, b) + (b - 0.5) * _log_share(b, a)
    return jnp.where(a + b == np.inf, -np.inf, lead - 0.5 * jnp.log(jnp.abs(a + b))) + HALF_LOG_2PI


def log_beta(a: Array, b: Array) -> Array:
    """log |B(a, b)|. What depends on one argument alone stays apart, in case that is data."""
    return _log_beta_lead(a, b) + (_log_gamma_rest(a) + _log_gamma_rest(b) - _log_gamma_rest(a + b))


def log_gamma_bend(u: Array) -> Array:
    """(log Γ(1 - u) - γ u) / u², with Euler's γ: what is left of log Γ beyond its tangent at 1."""
    return with_series(u, lambda u: (lax.lgamma(1 - u) - np.euler_gamma * u) / u**2, _zeta_series())


@functools.cache
def _zeta_series() -> tuple[float, ...]:
    from scipy.special import zeta

    return tuple(float(zeta(k)) / k for k in range(2, 16))


def pivot_of(count: Array) -> Array:
    """What a mean is measured against: the count, or 1 in place of the pole of log(count)."""
    return jnp.where(count >= 1, count, 1)


@one_step
def poisson_peak(count: Array) -> Array:
    """count · log(pivot) - count - log(count!): from 1 up, the greatest log-probability."""
    small = count < SHIFT
    low, raised = jnp.where(small, count, 0), jnp.where(small, count + SHIFT, count)
    log_raised, log_rising = jnp.log(raised), jnp.log(rising(low + 1))
    shift = low * jnp.log(pivot_of(count)) - (low + SHIFT) * log_raised + log_rising + SHIFT
    rest = 0.5 * log_raised + HALF_LOG_2PI + stirling_series(1 / raised)
    return zero_where(count == 0, jnp.where(small, shift, 0) - rest)


def half_deviance(count: Array, gap: Array, weighted_log: Array) -> Array:
    """gap - weighted_log, for gap = mean - count and weighted_log = count · log(mean / pivot).

    It is for values alone, which it gets right even where the two nearly cancel.
    """
    count, gap, weighted_log = lax.stop_gradient((count, gap, weighted_log))
    excess = gap * (1 / pivot_of(count))
    near = (jnp.abs(excess) < NEAR) & (count >= 1)
    return jnp.where(near, gap * excess * polynomial(excess, LOG1P_REST), gap - weighted_log)


@with_partials(
    lambda count, mean, *_: (
        jnp.log(off_the_pole(count, mean)) - jnp.where(count >= 1, jnp.log(pivot_of(count)), -1)
    ),
    lambda count, mean, *_: quotient(count, mean) - 1,
    None,
    None,
    None,
)
def _below_peak(count: Array, mean: Array, inverse: Array, log_pivot: Array, gap: Array) -> Array:
    """Minus `half_deviance`, in the few operations that a Poisson fit can spare.

    `inverse` is 1 / count, or infinite for a count below 1. Where the two terms nearly cancel,
    taking both from one rounded ratio lets a short series do.
    """
    ratio, excess = mean * inverse, gap * inverse
    alike = (ratio > 1 / ALIKE) & (ratio < ALIKE)
    log = jnp.log(jnp.where(alike, ratio, jnp.where((count == 0) | (mean == np.inf), 1, mean)))
    far = count * (log - jnp.where(alike, ratio - 1, log_pivot)) - jnp.where(alike, 0, gap)
    close = -gap * excess * polynomial(excess, LOG1P_REST[:SHORT])
    return jnp.where(jnp.abs(excess) < VERY_NEAR, close, far)


@jax.jit
def log_poisson(count: Array, mean: Array, gap: Array | None = None) -> Array:
    """The Poisson log-probability. `gap` is mean - count, if the caller knows it better."""
    impossible = (count < 0) | (count == np.inf)
    count = jnp.where(impossible, 0, count)
    gap = lax.stop_gradient(mean - count if gap is None else gap)
    constant = poisson_peak(count) + penalty(impossible, -np.inf)
    inverse = 1 / jnp.where(count >= 1, count, 0)
    fall = _below_peak(count, mean, inverse, jnp.log(pivot_of(count)), gap)
    return fall + (constant + penalty(mean < 0, np.nan))


def log_binomial(
    hits: Array, misses: Array, gap: Array, weighted_logs: tuple[Array, Array]
) -> Array:
    """The binomial log-probability, for a chance p of a hit and q of a miss.

    Args:
        hits: Their number, which need not be whole.
        misses: Likewise.
        gap: The expected hits less the actual ones: misses · p - hits · q.
        weighted_logs: hits · log p and misses · log q.
    """
    trials = hits + misses

    def against_share(own: Array, other: Array, weighted_log: Array) -> Array:
        """own · log(chance / observed share), with the share as a ratio of pivots."""
        surplus = jnp.where(own >= 1, other, pivot_of(trials) - 1)
        return weighted_log + own * jnp.log1p(divide(surplus, pivot_of(own)))

    of_hits = against_share(hits, misses, weighted_logs[0])
    of_misses = against_share(misses, hits, weighted_logs[1])
    peak = poisson_peak(hits) + poisson_peak(misses) - poisson_peak(trials)
    fall = half_deviance(hits, gap, of_hits) + half_deviance(misses, -gap, of_misses)
    # Exactly zero where it should be, or rounding could give a probability above 1.
    peak_value = jnp.where((hits == 0) | (misses == 0), 0, lax.stop_gradient(peak))
    return with_value(peak_value - fall, of_hits + of_misses + peak)


def log_rescaled_poisson(count: Array, mean: Array, alpha: Ratio) -> Array:
    """The greatest Poisson log-probability if the mean may be rescaled, at a price.

    The price of a factor f is (f - 1 - log f) / alpha, as if f had been measured with variance
    alpha. The best factor is (1 + alpha count) / (1 + alpha mean). alpha may be 0.
    """
    top, bottom = alpha
    at_count, at_mean = bottom + top * count, bottom + top * mean
    shrunk = divide(bottom, at_mean)
    surplus = (count - mean) * shrunk  # of the count over the rescaled mean; also (f - 1) / alpha
    # The mean times f, in whichever form does not cancel.
    rescaled = jnp.where(
        jnp.abs(surplus) < count / 2, count - surplus, divide(mean, at_mean) * at_count
    )
    near = top * jnp.abs(count - mean) < NEAR * at_mean
    excess = divide(top * jnp.where(near, count - mean, 0), at_mean)  # f - 1
    log_factor = jnp.where(near, 0, jnp.log(at_count) - jnp.log(at_mean))
    price = jnp.where(
        near,
        surplus * excess * log1p_rest(excess),
        surplus - divide(bottom * log_factor, jnp.where(top == 0, 1, top)),
    )
    return log_poisson(count, rescaled, -surplus) - price


def log_negative_binomial(count: Array, mean: Array, alpha: Ratio) -> Array:
    """The log-probability at the variance mean + alpha mean². No part of it is positive."""
    (top, bottom), still = alpha, lax.stop_gradient(mean)
    at_count = bottom + top * count
    widening = 0.5 * (jnp.log(at_count) - jnp.log(bottom))
    rests = _stirling_rest(at_count, top) - _stirling_rest(bottom, top)
    value = log_rescaled_poisson(count, still, alpha) + zero_where(count == 0, rests - widening)
    # The derivatives in the mean come from a far shorter formula: the change from `still`.
    shift = mean - still
    relative = shift * divide(1.0, bottom + top * still)
    moved = still + shift * divide(bottom, bottom + top * mean)
    # The shift is zero, so these terms give the first seven derivatives exactly.
    fall = bottom * relative * series(LOG1P_OVER[:7])(top * relative)
    return with_value(value, value + (xlogy(count, moved) - xlogy(count, still) - fall))
