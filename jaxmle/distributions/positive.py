"""Distributions of positive values, and of fractions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Family, Shape, fanned_out
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.gamma import (
    half_deviance,
    log_beta,
    log_binomial,
    log_gamma_bend,
    pivot_of,
    poisson_peak,
)
from jaxmle.distributions.incomplete import log_beta_tails, log_gamma_tails
from jaxmle.distributions.special import (
    Ratio,
    Tails,
    divide,
    hazard_tails,
    log_hazard_tails,
    log_ratio,
    penalty,
    with_value,
)


class Positive(Family):
    """A family of values from 0 up."""

    support = (0.0, np.inf)
    outside_support = "negative values"

    def landmarks(self, place: Array) -> list[Array]:
        # The second path is for a density that spans many decades.
        return [*super().landmarks(place), self._bulk()[0] * jnp.exp(32 * (place - 0.5))]


def _power_at_zero(x: Array, exponent: Array) -> tuple[Array, Array]:
    """log x, with 0 in place of -inf; and what that leaves out of exponent · log x."""
    infinite = jnp.where(exponent > 0, -np.inf, penalty(exponent < 0, np.inf))
    return jnp.log(jnp.where(x == 0, 1, x)), jnp.where(x == 0, infinite, 0)


class Exponential(Positive):
    """The exponential distribution with mean `scale`.

    Args:
        scale: The mean, which is positive. A rate is 1 / scale.

    Example:
        >>> print(f"{jm.distributions.Exponential(2).variance:.3f}")
        4.000
    """

    parameters = positive = ("scale",)
    scale: Array

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self._set(scale)

    def _log_density(self, x: Array) -> Array:
        return -divide(x, self.scale) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        return hazard_tails(divide(x, self.scale), jnp.log(x) - jnp.log(self.scale))

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return -self.scale * log_above

    @property
    def mean(self) -> Array:
        return self.scale

    @property
    def variance(self) -> Array:
        return self.scale**2


class LogNormal(Positive):
    """The distribution of a value whose logarithm is `Normal(mu, sigma)`.

    Args:
        mu: The mean of the logarithm.
        sigma: The standard deviation of the logarithm, which is positive.

    Example:
        >>> print(f"{jm.distributions.LogNormal(0, 1).mean:.3f}")
        1.649
    """

    parameters = ("mu", "sigma")
    positive = ("sigma",)
    mu: Array
    sigma: Array

    def __init__(self, mu: ArrayLike = 0.0, sigma: ArrayLike = 1.0) -> None:
        self._set(mu, sigma)

    def _log_density(self, x: Array) -> Array:
        log_x, rest = _power_at_zero(x, jnp.ones(()))
        return Normal(self.mu, self.sigma).log_prob(log_x) + (rest - log_x)

    def _tails(self, x: Array) -> Tails:
        return Normal(self.mu, self.sigma).log_tails(jnp.log(x))

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return jnp.exp(Normal(self.mu, self.sigma).invert(log_below, log_above))

    def landmarks(self, place: Array) -> list[Array]:
        return [jnp.exp(fanned_out(place, self.mu, self.sigma / 100))]

    @property
    def mean(self) -> Array:
        return jnp.exp(self.mu + self.sigma**2 / 2)

    @property
    def variance(self) -> Array:
        return jnp.expm1(self.sigma**2) * self.mean**2


class Shaped(Positive):
    """A family in which x / scale has a distribution that depends on `shape` alone."""

    parameters = positive = ("shape", "scale")
    shape: Array
    scale: Array

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self._set(shape, scale)


class Gamma(Shaped):
    """The gamma distribution, with mean `shape * scale`. A rate is 1 / scale.

    Args:
        shape: The shape, which is positive. At 1 the distribution is exponential.
        scale: The scale, which is positive.

    Example:
        >>> print(f"{jm.distributions.Gamma(2, 3).mean:.3f}")
        6.000
    """

    def _log_density(self, x: Array) -> Array:
        # It is shape / x times the Poisson probability of `shape` at the mean x / scale.
        shape, (log_x, rest) = self.shape, _power_at_zero(x, self.shape - 1)
        gap = divide(x, self.scale) - shape
        weighted_log = shape * (log_x - (jnp.log(self.scale) + jnp.log(pivot_of(shape))))
        fall = with_value(half_deviance(shape, gap, weighted_log), gap - weighted_log)
        return (poisson_peak(shape) + jnp.log(shape)) - fall + (rest - log_x)

    def _tails(self, x: Array) -> Tails:
        return log_gamma_tails(self.shape, divide(x, self.scale), jnp.log(x) - jnp.log(self.scale))

    @property
    def mean(self) -> Array:
        return self.shape * self.scale

    @property
    def variance(self) -> Array:
        return self.shape * self.scale**2

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.scale * jax.random.gamma(key, self.shape, shape)


class Weibull(Shaped):
    """The Weibull distribution, whose survival function is exp(-(x / scale)**shape).

    Args:
        shape: The shape, which is positive. Above 1 the hazard rises with time.
        scale: The value that 1 in e exceeds, which is positive.

    Example:
        >>> print(f"{jm.distributions.Weibull(2, 3).mean:.3f}")
        2.659
    """

    def _log_density(self, x: Array) -> Array:
        log_x, rest = _power_at_zero(x, self.shape - 1)
        power = self.shape * log_ratio(x, self.scale, log_x)
        return (
            jnp.log(self.shape) + power - jnp.exp(power + penalty(x == 0, -np.inf)) + (rest - log_x)
        )

    def _tails(self, x: Array) -> Tails:
        return log_hazard_tails(self.shape * log_ratio(x, self.scale, jnp.log(x)))

    def _bulk(self) -> tuple[Array, Array]:
        return self.scale, self.scale / self.shape

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.scale * (-log_above) ** (1 / self.shape)

    @property
    def mean(self) -> Array:
        return self.scale * jnp.exp(lax.lgamma(1 + 1 / self.shape))

    @property
    def variance(self) -> Array:
        u = -1 / self.shape
        return self.mean**2 * jnp.expm1(u * u * (4 * log_gamma_bend(2 * u) - 2 * log_gamma_bend(u)))


class Beta(Family):
    """The beta distribution on (0, 1), with mean a / (a + b).

    Args:
        a: The density goes as x**(a - 1) near 0. It is positive.
        b: The density goes as (1 - x)**(b - 1) near 1. It is positive.

    Example:
        >>> print(f"{jm.distributions.Beta(2, 6).mean:.3f}")
        0.250
    """

    parameters = positive = ("a", "b")
    support = (0.0, 1.0)
    outside_support = "values outside 0 to 1"
    a: Array
    b: Array

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self._set(a, b)

    def _log_density(self, x: Array) -> Array:
        # It is a b / ((a + b) x (1 - x)) times the binomial probability of a hits and b misses.
        a, b = self.a, self.b
        log_x, at_zero = _power_at_zero(x, a - 1)
        log_y, at_one = jnp.log1p(-jnp.where(x == 1, 0, x)), _power_at_zero(1 - x, b - 1)[1]
        binomial = log_binomial(a, b, b * x - a * (1 - x), (a * log_x, b * log_y))
        less, more = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
        factor = jnp.log(less) - jnp.log1p(divide(less, more))
        formula = a * log_x + b * log_y - log_beta(a, b)
        return with_value(binomial + factor, formula) + (at_zero + at_one - log_x - log_y)

    def _tails(self, x: Array) -> Tails:
        log_mean = jnp.log(self.b) + jnp.log(x) - jnp.log1p(-x)
        return log_beta_tails(self.a, Ratio.of(1.0, self.b), self.b * (x / (1 - x)), log_mean)

    @property
    def mean(self) -> Array:
        return self.a / (self.a + self.b)

    @property
    def variance(self) -> Array:
        return self.mean * (self.b / (self.a + self.b)) / (self.a + self.b + 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.beta(key, self.a, self.b, shape)
