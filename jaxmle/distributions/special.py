"""Special functions whose derivatives stay finite wherever their values are."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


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


def xlog1py(x: Array, y: Array) -> Array:
    """x log(1 + y), with 0 log 0 = 0."""
    return x * jnp.log1p(jnp.where((x == 0) & (y == -1), 0, y))


def one_step(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Have a long elementwise formula differentiated once, and not once for each parameter."""
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, slope = jax.jvp(function, primals, (jnp.ones_like(*primals),))
        return value, slope * tangents[0]

    return wrapped


def polynomial(x: Array, coefficients: Sequence[float]) -> Any:
    """The constant comes first."""
    return functools.reduce(lambda tail, c: tail * x + c, coefficients[::-1])  # type: ignore[arg-type,return-value]


def with_series(
    x: Array, formula: Callable[[Array], Array], coefficients: Sequence[float]
) -> Array:
    """A formula that cancels near zero, with its Taylor series in its place there."""
    near = jnp.abs(x) < 0.05
    series = polynomial(jnp.where(near, x, 0), coefficients)
    return jnp.where(near, series, formula(jnp.where(near, 0.05, x)))


@one_step
def log1p_over(x: Array) -> Array:
    """log(1 + x) / x."""
    return with_series(x, lambda x: jnp.log1p(x) / x, [(-1) ** k / (k + 1) for k in range(15)])


def expm1_over(x: Array) -> Array:
    """(exp(x) - 1) / x."""
    return with_series(
        x, lambda x: jnp.expm1(x) / x, [1 / math.factorial(k + 1) for k in range(10)]
    )


@one_step
def half_deviance(d: Array) -> Array:
    """(1 + d) log(1 + d) - d."""
    series = [0, 0, *((-1) ** k / (k * (k - 1)) for k in range(2, 16))]
    return with_series(d, lambda d: xlog1py(1 + d, d) - d, series)


def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)), for x of at most 0."""
    near, zero = x > -0.7, x >= 0
    close = jnp.log(-jnp.expm1(jnp.where(near & ~zero, x, -1)))
    return jnp.where(
        zero, -jnp.inf, jnp.where(near, close, jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))
    )


def log1mexp_exp(t: Array) -> Array:
    """log(1 - exp(-exp(t))), even where exp(t) underflows or overflows."""
    return jnp.where(t < -40, t, log1mexp(-jnp.exp(jnp.clip(t, -41, 80))))


def both_tails(log_tail: Array, is_lower: Array | bool) -> tuple[Array, Array]:
    """The logarithms of the lower and the upper tail, from that of one of them."""
    other = log1mexp(log_tail)
    return jnp.where(is_lower, log_tail, other), jnp.where(is_lower, other, log_tail)


def fold(z: Array) -> Array:
    """|z|, with derivatives at zero that match `both_tails(..., z < 0)`."""
    return jnp.where(z < 0, -z, z)


def log_weighted_sum(weights: Sequence[Array], logs: Sequence[Array]) -> Array:
    """log Σ weight exp(log), which can be differentiated at a weight of zero."""
    heights = [jnp.where(w == 0, -jnp.inf, log) for w, log in zip(weights, logs, strict=True)]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, heights))
    empty, most = top == -jnp.inf, 0.3 * math.log(jnp.finfo(top.dtype).max)
    parts = []
    for weight, log in zip(weights, logs, strict=True):
        pivot = lax.stop_gradient(jnp.maximum(jnp.where(empty, 0, top), log - most))
        parts.append(weight * jnp.exp(log - pivot))
    return jnp.log(functools.reduce(jnp.add, parts) + jnp.where(empty, 1.0, 0.0)) + top


@jax.custom_jvp
def log_sigmoid(x: Array) -> Array:
    return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@log_sigmoid.defjvp
def _log_sigmoid_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log_sigmoid(*primals), tangents[0] * jnp.exp(log_sigmoid(-primals[0]))


def log_normal_tail(z: Array) -> Array:
    """The logarithm of a standard normal's probability to exceed z, for z of at least 0."""
    limit = 20 if z.dtype == jnp.float64 else 8
    far = jnp.where(z > limit, z, limit)
    series = polynomial(1 / (far * far), [1, -1, 3, -15, 105, -945, 10395, -135135, 2027025])
    asymptote = jnp.log(series / far) - 0.5 * far * far - HALF_LOG_2PI
    near = jnp.log(0.5 * lax.erfc(jnp.where(z > limit, 0, z) * math.sqrt(0.5)))
    return jnp.where(z > limit, asymptote, near)
