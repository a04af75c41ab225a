"""Elementary functions that keep their digits, and their derivatives, over the whole float range.

Where a formula has two branches, each is given harmless arguments wherever the other is taken:
`where` would let a NaN in the derivative of the unused branch through.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxmle.distributions.promotion import standard_promotion

Elementwise = Callable[..., Array]
Tails = tuple[Array, Array]  # the logarithms of P(X ≤ x) and of P(X > x)

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# A formula that cancels at zero gives way to its Taylor series within this distance. At the
# switch the formula has lost about five digits of its second derivative, and the series none.
NEAR = 0.05
VERY_NEAR, SHORT = 1e-3, 5  # the same for a short series, where speed matters more
LOG1P_OVER = tuple((-1) ** k / (k + 1) for k in range(15))  # log(1 + x) / x
LOG1P_REST = tuple(-c for c in LOG1P_OVER[1:])  # (x - log(1 + x)) / x²
EXPM1_OVER = tuple(1 / math.factorial(k + 1) for k in range(10))  # (exp(x) - 1) / x


def _traced_once(function: Elementwise) -> Elementwise:
    return standard_promotion(jax.jit(function))


def with_partials(*partials: Elementwise | None) -> Callable[[Elementwise], Elementwise]:
    """Give an elementwise function its partial derivative in each argument.

    Each partial takes the same arguments as the function. None marks an argument that only
    helps to compute the value. The function's own branches are never differentiated, and it costs
    a fit one step of the chain rule, however long it is.
    """

    def decorate(function: Elementwise) -> Elementwise:
        wrapped = jax.custom_jvp(_traced_once(function))
        slopes = [partial and _traced_once(partial) for partial in partials]

        def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
            value = wrapped(*primals)
            terms = [
                tangent * slope(*primals)
                for tangent, slope in zip(tangents, slopes, strict=True)
                if slope and not isinstance(tangent, SymbolicZero)
            ]
            change = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(value)
            return value, jnp.broadcast_to(change, value.shape)

        wrapped.defjvp(standard_promotion(rule), symbolic_zeros=True)
        return wrapped

    return decorate


def one_step(function: Elementwise) -> Elementwise:
    """Have a long function of one argument differentiated once, and not for each parameter.

    Its derivatives are such functions too, which keeps those of high order short.
    """

    @functools.cache
    def slope() -> Elementwise:
        return one_step(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1])

    return with_partials(lambda x: slope()(x))(function)


@with_partials(None, lambda value, formula: jnp.ones_like(formula))
def _first(value: Array, formula: Array) -> Array:
    return value


def with_value(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it but for rounding."""
    return _first(*jnp.broadcast_arrays(lax.stop_gradient(value), formula))


def penalty(condition: ArrayLike, amount: float) -> Array:
    """`amount` where the condition holds, else zero. Adding it leaves derivatives finite."""
    return jnp.where(condition, amount, 0.0)


def zero_where(condition: Array, x: Array) -> Array:
    """Exactly zero where the condition holds, without losing the derivatives of `x` there."""
    return jnp.where(condition, x - lax.stop_gradient(x), x)


def fold(z: Array) -> Array:
    """|z|, with derivatives at zero that match `both_tails(..., z < 0)`."""
    return jnp.where(z < 0, -z, z)


def unit_of(size: Array) -> Array:
    """A finite constant that brings `size` to about 1."""
    tiny = float(jnp.finfo(size.dtype).tiny)
    return 1 / lax.clamp(tiny, jnp.abs(lax.stop_gradient(size)), 1 / tiny)


def divide(x: ArrayLike, y: Array) -> Array:
    """x / y. JAX's own derivatives of it hold 1 / y² and 1 / y³, which leave the range early."""
    unit = unit_of(y)
    return (x * unit) * (1 / (y * unit))


class Ratio(NamedTuple):
    """A number `top / bottom` from 0 to infinity, of which the larger part is 1.

    Formulas written in both parts are smooth where the number is 0, and overflow nowhere.
    """

    top: Array
    bottom: Array

    @staticmethod
    def of(top: ArrayLike, bottom: ArrayLike) -> Ratio:
        large = jnp.greater(top, bottom)
        lesser = divide(jnp.where(large, bottom, top), jnp.where(large, top, bottom))
        return Ratio(jnp.where(large, 1, lesser), jnp.where(large, lesser, 1))


def off_the_pole(x: Array, y: Array) -> Array:
    """`y`, or 1 where both are zero, so that x log y and x / y are zero there."""
    # XLA would lift each `x == 0` out of a fit's loop on its own, and then not see that the
    # divisions that follow are the same.
    return jnp.where((x == y) & (y == 0), 1, y)


# Dividing by y twice, and never by its square, keeps 0 / y² at 0 for tiny y.
@with_partials(
    lambda x, y: 1 / off_the_pole(x, y), lambda x, y: -quotient(x, y) * (1 / off_the_pole(x, y))
)
def quotient(x: Array, y: Array) -> Array:
    """x / y, with 0 / 0 = 0."""
    return x * (1 / off_the_pole(x, y))


@with_partials(lambda x, y: jnp.log(off_the_pole(x, y)), quotient)
def xlogy(x: Array, y: Array) -> Array:
    """x log y, with 0 log 0 = 0. JAX's own has NaN derivatives there, and for tiny y."""
    return x * jnp.log(off_the_pole(x, y))


@standard_promotion
def xlog1py(x: Array, y: Array) -> Array:
    """x log(1 + y), with 0 log 0 = 0."""
    return x * jnp.log1p(jnp.where((x == 0) & (y == -1), 0, y))


def times_log(x: Array, log: Array) -> Array:
    """x times a logarithm, with 0 log 0 = 0."""
    return x * jnp.where((x == 0) & (log == -np.inf), 0, log)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """By Horner's rule. The constant comes first."""
    if len(coefficients) == 1:
        return jnp.full_like(x, coefficients[0])
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


@functools.cache
def series(coefficients: tuple[float, ...]) -> Elementwise:
    """A polynomial whose derivatives are polynomials too, and no longer than itself."""
    slopes = tuple(k * c for k, c in enumerate(coefficients))[1:] or (0.0,)
    return with_partials(lambda x: series(slopes)(x))(lambda x: polynomial(x, coefficients))


def with_series(x: Array, formula: Elementwise, coefficients: tuple[float, ...]) -> Array:
    """A formula that cancels near zero, with its Taylor series in its place there."""
    near = jnp.abs(x) < NEAR
    close = series(coefficients)(jnp.where(near, x, 0))
    return jnp.where(near, close, formula(jnp.where(near, NEAR, x)))


def expm1_over(x: Array) -> Array:
    """(exp(x) - 1) / x."""
    return with_series(x, lambda x: jnp.expm1(x) / x, EXPM1_OVER)


def log_ratio(x: Array, y: Array, log_x: Array) -> Array:
    """log(x / y), given log x. It keeps its digits near x = y, and the quotient may overflow."""
    excess, difference = lax.stop_gradient((x - y) * (1 / y)), log_x - jnp.log(y)
    close = excess * polynomial(excess, LOG1P_OVER[:SHORT])
    return with_value(jnp.where(jnp.abs(excess) < VERY_NEAR, close, difference), difference)


def log1p_rest(x: Array) -> Array:
    """(x - log(1 + x)) / x² where |x| is within NEAR, and something finite elsewhere."""
    return series(LOG1P_REST)(jnp.where(jnp.abs(x) < NEAR, x, 0))


def log1p_over(x: Array) -> Array:
    """log(1 + x) / x, for |x| within NEAR. It is 1 for NaN, which comes of 0 times infinity."""
    return polynomial(jnp.where(jnp.isnan(x), 0, x), LOG1P_OVER)


def log1p_wide(x: Array, size: Array, power: int, log_factor: Array) -> Array:
    """log(1 + x), where x = exp(log_factor) |size|^power may have overflowed. For values alone."""
    far = x > 1e17
    log = jnp.log(jnp.where(far, jnp.abs(size), 1 + x))
    return jnp.where(far, power * log + log_factor, log)


def _deformed_slopes(x: Array, scale: Array, factor: Array, xi: Array) -> tuple[Array, Array]:
    """The derivatives of `deformed_log` in x and in log x. The second is z / (1 + xi z)."""
    width = jnp.maximum(scale / factor, jnp.finfo(x.dtype).tiny)
    unit = unit_of(jnp.maximum(jnp.abs(x), width))
    inverse = 1 / (width * unit + xi * (x * unit))
    return unit * inverse, x * unit * inverse


def _deformed_slope_in_xi(x: Array, scale: Array, factor: Array, xi: Array) -> Array:
    saturated = _deformed_slopes(x, scale, factor, xi)[1]
    near = jnp.abs(xi * saturated) < NEAR
    far = (saturated - deformed_log(x, scale, factor, xi)) * (1 / jnp.where(near, 1, xi))
    return jnp.where(near, -(jnp.where(near, saturated, 0) ** 2) * log1p_rest(-xi * saturated), far)


@with_partials(
    lambda *args: _deformed_slopes(*args)[0],
    lambda *args: -_deformed_slopes(*args)[1] * (1 / args[1]),
    lambda *args: _deformed_slopes(*args)[1] * (1 / args[2]),
    _deformed_slope_in_xi,
)
def deformed_log(x: Array, scale: Array, factor: Array, xi: Array) -> Array:
    """log(1 + xi z) / xi for z = factor x / scale, which may overflow. It is z at xi = 0.

    This is how a power law turns into an exponential, in every family that has such a limit.
    """
    z = x * jnp.minimum(factor, 1) * (1 / scale) * jnp.maximum(factor, 1)
    log_factor = jnp.log(jnp.abs(xi)) + jnp.log(factor) - jnp.log(scale)
    far = log1p_wide(xi * z, x, 1, log_factor) * (1 / xi)
    return jnp.where(jnp.abs(xi * z) >= NEAR, far, z * log1p_over(xi * z))


def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)), for x of at most 0."""
    near, zero = x > -0.7, x >= 0
    close = jnp.log(-jnp.expm1(jnp.where(near & ~zero, x, -1)))
    return jnp.where(
        zero, -jnp.inf, jnp.where(near, close, jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))
    )


def hazard_tails(hazard: Array, log_hazard: Array) -> Tails:
    """The tails where P(X > x) is exp(-hazard), even if the hazard underflows or overflows."""
    tiny = log_hazard < -40
    below = log1mexp(-jnp.where(tiny, 1, jnp.minimum(hazard, 1e4)))
    return jnp.where(tiny, log_hazard, below), -hazard


def log_hazard_tails(log_hazard: Array) -> Tails:
    """The same from the logarithm alone."""
    # Capped, the hazard leaves no infinity in the derivatives of the lower tail.
    below, _ = hazard_tails(jnp.exp(jnp.minimum(log_hazard, 10)), log_hazard)
    return below, -jnp.exp(log_hazard)


def both_tails(log_tail: Array, is_lower: Array | bool) -> Tails:
    """The logarithms of the lower and the upper tail, from that of one of them."""
    other = log1mexp(log_tail)
    return jnp.where(is_lower, log_tail, other), jnp.where(is_lower, other, log_tail)


def from_smaller(below: Array, above: Array) -> Tails:
    """Both tails from the smaller, which is the one that has all its digits."""
    lower = below < above
    return both_tails(jnp.where(lower, below, above), lower)


def between(low: Tails, high: Tails) -> Array:
    """The log-probability between two values, from whichever side loses fewer digits."""
    from_below = low[0] < low[1]
    more = jnp.where(from_below, high[0], low[1])
    less = jnp.where(from_below, low[0], high[1])
    return more + log1mexp(less - jnp.where(more == -np.inf, 0, more))


def log_weighted_sum(weights: Sequence[ArrayLike], logs: Sequence[Array]) -> Array:
    """log Σ weight exp(log), which can be differentiated at a weight of zero."""
    heights = [jnp.where(w == 0, -jnp.inf, log) for w, log in zip(weights, logs, strict=True)]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, heights))
    # A part of no weight may tower over the rest. Capping it keeps its derivatives finite.
    empty, most = top == -jnp.inf, 0.3 * math.log(jnp.finfo(top.dtype).max)
    parts = []
    for weight, log in zip(weights, logs, strict=True):
        pivot = lax.stop_gradient(jnp.maximum(jnp.where(empty, 0, top), log - most))
        parts.append(weight * jnp.exp(log - pivot))
    return jnp.log(functools.reduce(jnp.add, parts) + jnp.where(empty, 1.0, 0.0)) + top


@with_partials(lambda x: jnp.exp(log_sigmoid(-x)))
def log_sigmoid(x: Array) -> Array:
    """-log(1 + exp(-x))."""
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


def log_normal_tail(z: Array) -> Array:
    """The logarithm of a standard normal's probability to exceed z, for z of at least 0."""
    limit = 20 if z.dtype == jnp.float64 else 8  # beyond, the square of erfc would underflow
    far = jnp.where(z > limit, z, limit)
    mills = polynomial((1 / far) ** 2, [1, -1, 3, -15, 105, -945, 10395, -135135, 2027025])
    asymptote = jnp.log(mills) - jnp.log(far) - 0.5 * far * far - HALF_LOG_2PI
    near = jnp.log(0.5 * lax.erfc(jnp.where(z > limit, 0, z) * math.sqrt(0.5)))
    return jnp.where(z > limit, asymptote, near)


def log_angle_over(height: Array, distance: Array) -> Array:
    """log(atan2(height, distance) / height), for both of at least 0: a Cauchy's tail."""
    unit = unit_of(jnp.maximum(height, distance))
    height, distance = height * unit, distance * unit
    flat = height < 1e-3 * distance
    run, rise = jnp.where(flat, distance, 1), jnp.where(flat, 1, height)
    shallow = polynomial((height / run) ** 2, [1, -1 / 3, 1 / 5]) / run
    return jnp.log(jnp.where(flat, shallow, jnp.arctan2(rise, distance) / rise)) + jnp.log(unit)
