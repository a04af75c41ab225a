"""Distributions of real values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.distributions.base import Distribution, as_float


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    parameters = ("loc", "scale")

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = as_float(loc), as_float(scale)

    def log_prob(self, value: Any) -> Array:
        return _normal(as_float(value), self.loc, self.scale)

    def information(self) -> dict[tuple[int, int], Array]:
        precision = (1 / self.scale) ** 2
        return [(precision, self.loc), (2 * precision, self.scale)]


@jax.jit
def _normal(value: Array, loc: Array, scale: Array) -> Array:
    z = (value - loc) * (1 / scale)
    return -0.5 * z**2 - (jnp.log(scale) + 0.5 * math.log(2 * math.pi))
