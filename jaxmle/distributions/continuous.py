"""Symmetric distributions on the whole line, and the uniform."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxmle.distributions.base import Family, Shape, Tails, as_float, penalty
from jaxmle.distributions.gamma import log_beta_tails, stirling_rest
from jaxmle.distributions.special import (
    HALF_LOG_2PI,
    both_tails,
    fold,
    log_normal_tail,
    log_sigmoid,
)


class Symmetric(Family):
    """A family with a centre `loc` and a width `scale`, written for z = (x - loc) / scale."""

    parameters: ClassVar[tuple[str, ...]] = ("loc", "scale")
    positive: ClassVar[tuple[str, ...]] = ("scale",)
    loc: Array
    scale: Array

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set(loc, scale)

    @abc.abstractmethod
    def _log_shape(self, z: Array) -> Array: ...

    @abc.abstractmethod
    def _log_tail(self, z: Array) -> Array:
        """For z of at least 0."""

    def _distance(self, log_tail: Array) -> Array | None:
        """The inverse of `_log_tail`, if it has a closed form."""
        return None

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape)

    def standardised(self, x: Array) -> Array:
        return (x - self.loc) * (1 / self.scale)

    def _log_density(self, x: Array) -> Array:
        return self._log_shape(self.standardised(x)) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        z = self.standardised(x)
        return both_tails(self._log_tail(fold(z)), z < 0)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        z = self._distance(jnp.minimum(log_below, log_above))
        if z is None:
            return super().invert(log_below, log_above)
        return self.loc + self.scale * jnp.where(log_below < log_above, -z, z)

    def _squared_scale(self, factor: Any) -> Array:
        return jnp.broadcast_to(factor * self.scale**2, self.batch_shape)


class Normal(Symmetric):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def log_prob(self, value: Any) -> Array:
        return _normal(self.loc, self.scale, as_float(value))

    def _log_shape(self, z: Array) -> Array:
        return -0.5 * z**2 - HALF_LOG_2PI

    def _log_tail(self, z: Array) -> Array:
        return log_normal_tail(z)

    def _distance(self, log_tail: Array) -> Array:
        # Beyond the range of `ndtri`, Newton's method refines the asymptote.
        far = jnp.minimum(log_tail, -60)
        z = jnp.sqrt(-2 * far)
        for _ in range(4):
            z += (log_normal_tail(z) - far) / (z + 1 / z)
        return jnp.where((log_tail < -60) & (log_tail > -np.inf), z, -ndtri(jnp.exp(log_tail)))

    @property
    def variance(self) -> Array:
        return self._squared_scale(1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * jax.random.normal(key, shape)

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        precision = (1 / self.scale) ** 2
        return [(precision, self.loc), (2 * precision, self.scale)]

    def nodes(self) -> tuple[Array, Array]:
        # Gauss-Hermite, which is exact for the logarithm of another normal density.
        z, weights = (
            a.reshape(-1, *[1] * len(self.batch_shape))
            for a in np.polynomial.hermite_e.hermegauss(5)
        )
        return self.loc + self.scale * z, jnp.asarray(weights / weights.sum())


@jax.jit
def _normal(loc: Array, scale: Array, value: Array) -> Array:
    # The logarithm is NaN for a negative scale, so the commonest family needs no other check.
    return -0.5 * ((value - loc) * (1 / scale)) ** 2 - (jnp.log(scale) + HALF_LOG_2PI)


class Laplace(Symmetric):
    """The Laplace distribution, whose density falls as exp(-|x - loc| / scale)."""

    def _log_shape(self, z: Array) -> Array:
        return -fold(z) - math.log(2)

    def _log_tail(self, z: Array) -> Array:
        return -z - math.log(2)

    def _distance(self, log_tail: Array) -> Array:
        return -log_tail - math.log(2)

    @property
    def variance(self) -> Array:
        return self._squared_scale(2)


class Cauchy(Symmetric):
    """The Cauchy, Lorentz or Breit-Wigner distribution.

    `scale` is the half width at half height.
    """

    def _log_shape(self, z: Array) -> Array:
        return -jnp.log(math.pi * (1 + z * z))

    def _log_tail(self, z: Array) -> Array:
        return jnp.log(lax.atan2(jnp.ones_like(z), z) / math.pi)

    def _distance(self, log_tail: Array) -> Array:
        return 1 / jnp.tan(math.pi * jnp.exp(log_tail))

    @property
    def mean(self) -> Array:
        return self._squared_scale(np.nan)

    @property
    def variance(self) -> Array:
        return self._squared_scale(np.nan)


class Logistic(Symmetric):
    """The logistic distribution."""

    def _log_shape(self, z: Array) -> Array:
        return 2 * log_sigmoid(z) - z

    def _log_tail(self, z: Array) -> Array:
        return log_sigmoid(-z)

    def _distance(self, log_tail: Array) -> Array:
        return jnp.log1p(-jnp.exp(log_tail)) - log_tail

    @property
    def variance(self) -> Array:
        return self._squared_scale(math.pi**2 / 3)


class StudentT(Symmetric):
    """Student's t with `df` degrees of freedom: heavy tails, for data with outliers."""

    parameters = ("df", "loc", "scale")
    positive = ("df", "scale")
    df: Array

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set(df, loc, scale)

    def _log_peak(self) -> Array:
        half = self.df / 2
        rests = stirling_rest(half + 0.5) - stirling_rest(half)
        return half * jnp.log1p(1 / self.df) - 0.5 + rests - HALF_LOG_2PI

    def _log_shape(self, z: Array) -> Array:
        return self._log_peak() - (self.df + 1) / 2 * jnp.log1p(z * z * (1 / self.df))

    def _log_tail(self, z: Array) -> Array:
        df = self.df
        # The incomplete beta function is of z², and so has no derivative in z at the centre.
        central = z * z * (df + 1) < 1e-4 * df
        near, ratio = jnp.where(central, z, 0), jnp.where(central, 1, z) ** 2 / df
        u = near * near / df
        series = near * (1 - (df + 1) * u * (1 / 6 - (df + 3) * u * (1 / 40 - (df + 5) * u / 336)))
        beta = log_beta_tails(
            df / 2, jnp.full_like(df, 0.5), -jnp.log1p(ratio), -jnp.log1p(1 / ratio)
        )
        return jnp.where(
            central, jnp.log(0.5 - jnp.exp(self._log_peak()) * series), beta[0] - math.log(2)
        )

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, super().mean, np.nan)

    @property
    def variance(self) -> Array:
        heavy = jnp.where(self.df > 1, np.inf, np.nan)
        return self._squared_scale(jnp.where(self.df > 2, self.df / (self.df - 2), heavy))

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self.scale * jax.random.t(key, self.df, shape)


class Uniform(Family):
    """The uniform distribution from `low` to `high`."""

    parameters = ("low", "high")
    low: Array
    high: Array

    def __init__(self, low: Any = 0.0, high: Any = 1.0) -> None:
        self._set(low, high)

    @property
    def valid(self) -> Array:
        return self.low < self.high

    @property
    def ends(self) -> tuple[Any, Any, Any]:
        return self.low, self.mean, self.high

    def _log_density(self, x: Array) -> Array:
        return penalty(jnp.isnan(x), np.nan) - jnp.log(self.high - self.low)

    def _tails(self, x: Array) -> Tails:
        lower = x < self.mean
        return both_tails(
            jnp.log(jnp.where(lower, x - self.low, self.high - x) / (self.high - self.low)), lower
        )

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.low + (self.high - self.low) * jnp.exp(log_below)

    @property
    def mean(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Array:
        return (self.high - self.low) ** 2 / 12
