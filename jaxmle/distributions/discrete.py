"""Distributions of counts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.distributions.base import Distribution, as_float
from jaxmle.distributions.special import poisson_peak, xlogy


class Poisson(Distribution):
    """The Poisson distribution. Counts need not be whole, and a mean of 0 is valid."""

    parameters = ("mean",)
    support = (0.0, math.inf)
    outside_support = "negative counts"

    def __init__(self, mean: Any) -> None:
        self.mean = as_float(mean)

    def log_prob(self, value: Any) -> Array:
        return _poisson(as_float(value), self.mean)

    def information(self) -> dict[tuple[int, int], Array]:
        return [(jnp.where(self.mean > 0, 1 / self.mean, 0), self.mean)]


@jax.jit
def _poisson(count: Array, mean: Array) -> Array:
    # The mean is taken relative to the count, or large counts would drown W in rounding.
    pivot = lax.stop_gradient(jnp.maximum(count, 1))
    ratio = mean * (1 / pivot)
    constant = poisson_peak(count, pivot)
    impossible = jnp.where((count < 0) | (mean < 0), -jnp.inf, 0)
    return (xlogy(count, ratio) - pivot * (ratio - 1)) + (constant + impossible)
