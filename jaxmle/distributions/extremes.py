"""Distributions of extreme values. Both are smooth through xi = 0, and heavy-tailed above it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.base import Family, Tails, penalty
from jaxmle.distributions.positive import Positive
from jaxmle.distributions.special import expm1_over, log1mexp, log1mexp_exp, log1p_over, with_series


def _reduced(z: Array, xi: Array) -> Array:
    """log(1 + xi z) / xi."""
    return z * log1p_over(xi * z)


def _expanded(t: Array, xi: Array) -> Array:
    """The inverse of `_reduced`."""
    return t * expm1_over(xi * t)


def _just_inside(scale: Array, xi: Array) -> Array:
    """The finite end of the support, less what rounding could put beyond it."""
    return -scale / xi * (1 - 4 * jnp.finfo(xi.dtype).eps)


class GEV(Family):
    """The generalised extreme-value distribution, of block maxima. SciPy's `c` is `-xi`."""

    parameters = ("loc", "scale", "xi")
    positive = ("scale",)
    loc: Array
    scale: Array
    xi: Array

    def __init__(self, loc: Any, scale: Any, xi: Any) -> None:
        self._set(loc, scale, xi)

    @property
    def ends(self) -> tuple[Any, Any, Any]:
        end = self.loc + _just_inside(self.scale, self.xi)
        return jnp.where(self.xi > 0, end, -np.inf), self.loc, jnp.where(self.xi < 0, end, np.inf)

    def _log_density(self, x: Array) -> Array:
        t = _reduced((x - self.loc) * (1 / self.scale), self.xi)
        return -(1 + self.xi) * t - jnp.exp(-t) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        t = _reduced((x - self.loc) * (1 / self.scale), self.xi)
        return -jnp.exp(-t), log1mexp_exp(-t)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.loc + self.scale * _expanded(-jnp.log(-log_below), self.xi)

    def _log_moment(self, order: int) -> Array:
        """(log Γ(1 - order xi) - order xi γ) / xi², with Euler's γ."""
        from scipy.special import zeta

        def formula(u: Array) -> Array:
            return (lax.lgamma(1 - u) - np.euler_gamma * u) / u**2

        return order**2 * with_series(
            order * self.xi, formula, [float(zeta(k)) / k for k in range(2, 16)]
        )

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
    """The generalised Pareto distribution, of excesses over a threshold."""

    parameters = ("scale", "xi")
    positive = ("scale",)
    scale: Array
    xi: Array

    def __init__(self, scale: Any, xi: Any) -> None:
        self._set(scale, xi)

    @property
    def ends(self) -> tuple[Any, Any, Any]:
        inside = self.scale / (2 + 2 * jnp.abs(self.xi))
        return 0.0, inside, jnp.where(self.xi < 0, _just_inside(self.scale, self.xi), np.inf)

    def _log_density(self, x: Array) -> Array:
        return -(1 + self.xi) * _reduced(x * (1 / self.scale), self.xi) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        return log1mexp(above := -_reduced(x * (1 / self.scale), self.xi)), above

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.scale * _expanded(-log_above, self.xi)

    @property
    def mean(self) -> Array:
        return jnp.where(self.xi < 1, self.scale / (1 - self.xi), np.inf)

    @property
    def variance(self) -> Array:
        return jnp.where(self.xi < 0.5, self.mean**2 / (1 - 2 * self.xi), np.inf)
