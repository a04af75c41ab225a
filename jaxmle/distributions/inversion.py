"""Quantiles of any distribution that has a cdf, and quadrature rules built on them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from jaxmle.distributions.promotion import standard_promotion
from jaxmle.distributions.special import Tails

QUANTILE_NODES, COUNTING_NODES = 161, 400
RARE = -32.0  # the log-probability of the tails that a sum over counts leaves out

Invert = Callable[[Array, Array], Array]
LogProb = Callable[[Array], Array]
LogTails = Callable[[Array], Tails]


@functools.cache
def gauss_rule(count: int, dtype: DTypeLike = float) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)


def bisect(
    log_tails: LogTails, log_below: Array, log_above: Array, shape: tuple[int, ...]
) -> Array:
    """The least value that reaches these tails, without derivatives.

    Halving the list of all floating-point numbers needs no bracket and no scale.
    """
    real = log_below.dtype
    whole = np.dtype(f"i{real.itemsize}")
    largest = np.array(np.inf, real).view(whole)
    log_below, log_above = lax.stop_gradient((log_below, log_above))

    def number(rank: Array) -> Array:
        return jnp.where(rank < 0, -1, 1) * lax.bitcast_convert_type(jnp.abs(rank), real)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        below, above = log_tails(number(middle))
        reached = jnp.where(log_below < log_above, below >= log_below, above <= log_above)
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    start = jnp.full(shape, -largest, whole), jnp.full(shape, largest, whole)
    found = number(lax.fori_loop(0, 8 * real.itemsize, halve, start)[1])
    return jnp.where(jnp.isnan(log_tails(found)[0] + log_below + log_above), np.nan, found)


def with_derivatives(root: Array, log_tails: LogTails, log_below: Array, log_above: Array) -> Array:
    """The result of `bisect` for a continuous distribution, with its implicit derivatives."""

    @standard_promotion
    def miss(x: Array) -> Array:
        below, above = log_tails(x)
        return jnp.where(log_below < log_above, below - log_below, above - log_above)

    return lax.custom_root(
        miss, root, lambda _, root: root, lambda linear, y: y / linear(jnp.ones_like(y))
    )


def quantile_nodes(invert: Invert, log_prob: LogProb, rank: int) -> tuple[Array, Array]:
    """The tanh-sinh rule over the probability, which copes with any tail."""
    t = jnp.linspace(-3.3, 3.3, QUANTILE_NODES).reshape(-1, *[1] * rank)
    log_below, log_above = (jax.nn.log_sigmoid(side * np.pi * jnp.sinh(t)) for side in (1, -1))
    values = invert(log_below, log_above)
    return _usable(values, jnp.cosh(t) * jnp.exp(log_below + log_above), log_prob)


def counting_nodes(invert: Invert, log_prob: LogProb, rank: int) -> tuple[Array, Array]:
    """Every likely count; if those are too many, the first ones and ever fewer of the rest."""
    tails = jnp.array([RARE, -np.exp(RARE)]).reshape(2, *[1] * rank)
    low, high = invert(tails, tails[::-1])
    steps = jnp.arange(-1.0, COUNTING_NODES + 1).reshape(-1, *[1] * rank)
    surplus = jnp.maximum(high - low - COUNTING_NODES, 0)
    values = low + steps + jnp.round(surplus * (steps / COUNTING_NODES) ** 3)
    weights = (values[2:] - values[:-2]) * jnp.exp(log_prob(values[1:-1]))
    return _usable(values[1:-1], weights, log_prob)


def _usable(values: Array, weights: Array, log_prob: LogProb) -> tuple[Array, Array]:
    """A node that has rounded to where the density is not finite is moved, and weighs nothing."""
    usable = jnp.isfinite(log_prob(values))
    weights = jnp.where(usable, weights, 0)
    heaviest = jnp.take_along_axis(values, weights.argmax(axis=0, keepdims=True), axis=0)
    return jnp.where(usable, values, heaviest), weights / weights.sum(axis=0)
