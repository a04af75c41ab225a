"""Distributions of positive values, and of fractions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions.base import Family, Shape, Tails, penalty
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.gamma import log_beta, log_beta_tails, log_gamma, log_gamma_tails
from jaxmle.distributions.special import log1mexp, log1mexp_exp


class Positive(Family):
    support = (0.0, np.inf)
    outside_support = "negative values"


def _power_at_zero(x: Array, exponent: Array) -> tuple[Array, Array]:
    """log x, with 0 in place of -inf; and what that leaves out of exponent · log x."""
    infinite = jnp.where(exponent > 0, -np.inf, penalty(exponent < 0, np.inf))
    return jnp.log(jnp.where(x == 0, 1, x)), jnp.where(x == 0, infinite, 0)


class Exponential(Positive):
    """The exponential distribution with mean `scale`."""

    parameters = positive = ("scale",)
    scale: Array

    def __init__(self, scale: Any = 1.0) -> None:
        self._set(scale)

    def _log_density(self, x: Array) -> Array:
        return -x * (1 / self.scale) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        return log1mexp(above := -x * (1 / self.scale)), above

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return -self.scale * log_above

    @property
    def mean(self) -> Array:
        return self.scale

    @property
    def variance(self) -> Array:
        return self.scale**2


class LogNormal(Positive):
    """The distribution of a value whose logarithm is `Normal(mu, sigma)`."""

    parameters = ("mu", "sigma")
    positive = ("sigma",)
    mu: Array
    sigma: Array

    def __init__(self, mu: Any = 0.0, sigma: Any = 1.0) -> None:
        self._set(mu, sigma)

    def _log_density(self, x: Array) -> Array:
        log_x, rest = _power_at_zero(x, jnp.ones(()))
        return Normal(self.mu, self.sigma).log_prob(log_x) + (rest - log_x)

    def _tails(self, x: Array) -> Tails:
        return Normal(self.mu, self.sigma).log_tails(jnp.log(x))

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return jnp.exp(Normal(self.mu, self.sigma).invert(log_below, log_above))

    @property
    def mean(self) -> Array:
        return jnp.exp(self.mu + self.sigma**2 / 2)

    @property
    def variance(self) -> Array:
        return jnp.expm1(self.sigma**2) * self.mean**2


class Shaped(Positive):
    parameters = positive = ("shape", "scale")
    shape: Array
    scale: Array

    def __init__(self, shape: Any, scale: Any = 1.0) -> None:
        self._set(shape, scale)


class Gamma(Shaped):
    """The gamma distribution, with mean `shape * scale`."""

    def _log_density(self, x: Array) -> Array:
        log_x, rest = _power_at_zero(x, self.shape - 1)
        constant = self.shape * jnp.log(self.scale) + log_gamma(self.shape)
        return (self.shape - 1) * log_x - x * (1 / self.scale) - constant + rest

    def _tails(self, x: Array) -> Tails:
        return log_gamma_tails(self.shape, x / self.scale)

    @property
    def mean(self) -> Array:
        return self.shape * self.scale

    @property
    def variance(self) -> Array:
        return self.shape * self.scale**2

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.scale * jax.random.gamma(key, self.shape, shape)


class Weibull(Shaped):
    """The Weibull distribution, whose survival function is exp(-(x / scale)**shape)."""

    def _log_density(self, x: Array) -> Array:
        log_x, rest = _power_at_zero(x, self.shape - 1)
        power = self.shape * (log_x - jnp.log(self.scale))
        return (
            jnp.log(self.shape) + power - jnp.exp(power + penalty(x == 0, -np.inf)) + (rest - log_x)
        )

    def _tails(self, x: Array) -> Tails:
        power = self.shape * (jnp.log(x) - jnp.log(self.scale))
        return log1mexp_exp(power), -jnp.exp(power)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.scale * (-log_above) ** (1 / self.shape)

    @property
    def mean(self) -> Array:
        return self.scale * jnp.exp(log_gamma(1 + 1 / self.shape))

    @property
    def variance(self) -> Array:
        return self.mean**2 * jnp.expm1(
            log_gamma(1 + 2 / self.shape) - 2 * log_gamma(1 + 1 / self.shape)
        )


class Beta(Family):
    """The beta distribution on (0, 1), with mean a / (a + b)."""

    parameters = positive = ("a", "b")
    support = (0.0, 1.0)
    outside_support = "values outside 0 to 1"
    a: Array
    b: Array

    def __init__(self, a: Any, b: Any) -> None:
        self._set(a, b)

    def _log_density(self, x: Array) -> Array:
        (log_x, at_zero) = _power_at_zero(x, self.a - 1)
        at_one = _power_at_zero(1 - x, self.b - 1)[1]
        powers = (self.a - 1) * log_x + (self.b - 1) * jnp.log1p(-jnp.where(x == 1, 0, x))
        return powers - log_beta(self.a, self.b) + (at_zero + at_one)

    def _tails(self, x: Array) -> Tails:
        return log_beta_tails(self.a, self.b, jnp.log(x), jnp.log1p(-x))

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    @property
    def variance(self) -> Array:
        return self.a * self.b / ((self.a + self.b) ** 2 * (self.a + self.b + 1))

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.beta(key, self.a, self.b, shape)
