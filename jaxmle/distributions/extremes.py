"""Distributions of extreme values. Both are smooth through xi = 0, and heavy-tailed above it."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Ends, Family
from jaxmle.distributions.gamma import log_gamma_bend
from jaxmle.distributions.positive import Positive
from jaxmle.distributions.special import (
    Tails,
    deformed_log,
    expm1_over,
    hazard_tails,
    log_hazard_tails,
    penalty,
)


def _reduced(offset: Array, scale: Array, xi: Array) -> Array:
    """log(1 + xi z) / xi, for z = offset / scale."""
    return deformed_log(offset, scale, jnp.ones((), offset.dtype), xi)


def _expanded(t: Array, xi: Array) -> Array:
    """The z for which `_reduced` is t."""
    return t * expm1_over(xi * t)


def _just_inside(scale: Array, xi: Array) -> Array:
    """The finite end of the support, less what rounding could put beyond it."""
    return -scale / xi * (1 - 4 * jnp.finfo(xi.dtype).eps)


class GEV(Family):
    """The generalised extreme-value distribution, of block maxima. SciPy's `c` is `-xi`.

    Its cdf is exp(-(1 + xi z)**(-1 / xi)), for z = (x - loc) / scale. `xi=0` is Gumbel's.

    Args:
        loc: The location.
        scale: The width, which is positive.
        xi: The shape. Above 0 the tail is heavy, and below 0 the values have an upper end.

    Example:
        >>> print(f"{jm.distributions.GEV(0, 1, 0).quantile(0.99):.3f}")
        4.600
    """

    parameters = ("loc", "scale", "xi")
    positive = ("scale",)
    loc: Array
    scale: Array
    xi: Array

    def __init__(self, loc: ArrayLike, scale: ArrayLike, xi: ArrayLike) -> None:
        self._set(loc, scale, xi)

    @property
    def ends(self) -> Ends:
        end = self.loc + _just_inside(self.scale, self.xi)
        return jnp.where(self.xi > 0, end, -np.inf), self.loc, jnp.where(self.xi < 0, end, np.inf)

    def _log_density(self, x: Array) -> Array:
        t = _reduced(x - self.loc, self.scale, self.xi)
        # Where exp(-t) overflows, the term before it must not overflow the other way.
        return -(1 + self.xi) * jnp.where(t < -1e3, 0, t) - jnp.exp(-t) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        t = _reduced(x - self.loc, self.scale, self.xi)
        return log_hazard_tails(-t)[::-1]

    def _bulk(self) -> tuple[Array, Array]:
        return self.loc, self.scale

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.loc + self.scale * _expanded(-jnp.log(-log_below), self.xi)

    def _log_moment(self, order: int) -> Array:
        """(log Γ(1 - order xi) - order xi γ) / xi², with Euler's γ."""
        return order**2 * log_gamma_bend(order * self.xi)

    @property
    def mean(self) -> Array:
        mean = self.loc + self.scale * _expanded(
            np.euler_gamma + self.xi * self._log_moment(1), self.xi
        )
        return jnp.where(self.xi < 1, mean, np.inf)

    @property
    def variance(self) -> Array:
        xi, first = self.xi, self._log_moment(1)
        spread = _expanded(self._log_moment(2) - 2 * first, xi**2)
        variance = self.scale**2 * jnp.exp(2 * xi * (np.euler_gamma + xi * first)) * spread
        return jnp.where(xi < 0.5, variance, np.inf) + penalty(jnp.isnan(self.loc), np.nan)


class GeneralizedPareto(Positive):
    """The generalised Pareto distribution, of excesses over a threshold.

    Its survival function is (1 + xi x / scale)**(-1 / xi). `xi=0` is `Exponential(scale)`.

    Args:
        scale: The width, which is positive.
        xi: The shape. Above 0 the tail is heavy, and below 0 the values have an upper end.

    Example:
        >>> print(f"{jm.distributions.GeneralizedPareto(1, 0.5).mean:.3f}")
        2.000
    """

    parameters = ("scale", "xi")
    positive = ("scale",)
    scale: Array
    xi: Array

    def __init__(self, scale: ArrayLike, xi: ArrayLike) -> None:
        self._set(scale, xi)

    @property
    def ends(self) -> Ends:
        inside = self.scale / (2 + 2 * jnp.abs(self.xi))
        return 0.0, inside, jnp.where(self.xi < 0, _just_inside(self.scale, self.xi), np.inf)

    def _log_density(self, x: Array) -> Array:
        return -(1 + self.xi) * _reduced(x, self.scale, self.xi) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        hazard, log_z = _reduced(x, self.scale, self.xi), jnp.log(x) - jnp.log(self.scale)
        # The hazard underflows only where it equals z.
        lost = hazard < jnp.finfo(x.dtype).tiny
        return hazard_tails(hazard, jnp.where(lost, log_z, jnp.log(jnp.where(lost, 1, hazard))))

    def _bulk(self) -> tuple[Array, Array]:
        return self.scale / (1 + jnp.abs(self.xi)), self.scale

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.scale * _expanded(-log_above, self.xi)

    @property
    def mean(self) -> Array:
        return jnp.where(self.xi < 1, self.scale / (1 - self.xi), np.inf)

    @property
    def variance(self) -> Array:
        return jnp.where(self.xi < 0.5, self.mean**2 / (1 - 2 * self.xi), np.inf)
