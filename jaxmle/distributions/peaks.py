"""Line shapes of spectroscopy and particle physics."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.base import Family, Shape, Tails
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.gamma import gauss_rule
from jaxmle.distributions.special import (
    HALF_LOG_2PI,
    both_tails,
    fold,
    log_normal_tail,
    log_sigmoid,
)

STEP = 0.5  # of the trapezoid rule for a Voigt profile, whose error is exp(-(π / STEP)²)
REACH = math.pi / STEP  # the rule's correction for the poles ends here


class CrystalBall(Family):
    """A normal peak whose tail, from `beta` widths below `loc`, falls as a power `m`."""

    parameters = ("beta", "m", "loc", "scale")
    beta: Array
    m: Array
    loc: Array
    scale: Array

    def __init__(self, beta: Any, m: Any, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set(beta, m, loc, scale)

    @property
    def valid(self) -> Array:
        return (self.beta > 0) & (self.m > 1) & (self.scale > 0)

    def _areas(self) -> tuple[Array, Array]:
        """The logarithms of the areas under the tail and under the whole, for a height of 1."""
        tail = jnp.log(self.m / (self.beta * (self.m - 1))) - self.beta**2 / 2
        core = math.sqrt(math.pi / 2) * (1 + lax.erf(self.beta / math.sqrt(2)))
        return tail, jnp.log(jnp.exp(tail) + core)

    def _split(self, x: Array) -> tuple[Array, Array, Array]:
        """z, whether it is in the tail, and the logarithm that the tail is a power of."""
        z = (x - self.loc) * (1 / self.scale)
        in_tail = z < -self.beta
        return z, in_tail, jnp.log1p(jnp.where(in_tail, -(z + self.beta) * (self.beta / self.m), 0))

    def _log_density(self, x: Array) -> Array:
        z, in_tail, depth = self._split(x)
        shape = jnp.where(in_tail, -(self.beta**2) / 2 - self.m * depth, -z * z / 2)
        return shape - (self._areas()[1] + jnp.log(self.scale))

    def _tails(self, x: Array) -> Tails:
        (z, in_tail, depth), (tail, whole) = self._split(x), self._areas()
        normal = both_tails(log_normal_tail(fold(z)), z < 0)[1] + HALF_LOG_2PI
        return both_tails(jnp.where(in_tail, tail - (self.m - 1) * depth, normal) - whole, in_tail)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        tail, whole = self._areas()
        depth = (tail - whole - log_below) / (self.m - 1)
        core = Normal().invert(*both_tails(jnp.minimum(log_above + whole - HALF_LOG_2PI, 0), False))
        z = jnp.where(depth > 0, -self.beta - self.m / self.beta * jnp.expm1(depth), core)
        return self.loc + self.scale * z

    def _moments(self) -> tuple[Array, Array]:
        """Of z."""
        (beta, m), (log_tail, whole) = (self.beta, self.m), self._areas()
        tail, edge = jnp.exp(log_tail - whole), jnp.exp(-(beta**2) / 2 - whole)
        reach = m / beta / (m - 2)  # the mean distance into the tail
        square = beta**2 + 2 * beta * reach + 2 * reach * m / beta / (m - 3)
        return edge - tail * (beta + reach), 1 - tail - beta * edge + tail * square

    @property
    def mean(self) -> Array:
        return jnp.where(self.m > 2, self.loc + self.scale * self._moments()[0], -np.inf)

    @property
    def variance(self) -> Array:
        first, second = self._moments()
        return jnp.broadcast_to(
            jnp.where(self.m > 3, self.scale**2 * (second - first**2), np.inf), self.batch_shape
        )


class Voigt(Family):
    """A normal of deviation `sigma`, convolved with a Cauchy of half width `gamma`, which may be 0.

    The convolution is a trapezoid sum whose nodes straddle x, plus an exact term for the poles
    (Matta and Reichel, 1971). All its terms are positive, so the wings keep their digits.
    """

    parameters = ("loc", "sigma", "gamma")
    loc: Array
    sigma: Array
    gamma: Array

    def __init__(self, loc: Any, sigma: Any, gamma: Any) -> None:
        self._set(loc, sigma, gamma)

    @property
    def valid(self) -> Array:
        return (self.sigma > 0) & (self.gamma >= 0)

    def _reduced(self, value: Array) -> tuple[Array, Array]:
        unit = 1 / (math.sqrt(2) * self.sigma)
        x, y = jnp.broadcast_arrays((value - self.loc) * unit, self.gamma * unit)
        return x, y

    def _log_density(self, value: Array) -> Array:
        x, y = self._reduced(value)
        weights, gaps = _trapezoid(x)
        wings = y / math.pi * jnp.sum(weights / (gaps**2 + y[..., None] ** 2), axis=-1)
        near = jnp.where(y < REACH, y, 0)
        poles = jnp.where(y < REACH, _pole(x, near) * jnp.cos(2 * x * near), 0)
        return jnp.log((wings + poles) / (math.sqrt(2) * self.sigma))

    def _tails(self, value: Array) -> Tails:
        signed, y = self._reduced(value)
        x = fold(signed)
        weights, gaps = _trapezoid(x)
        wings = jnp.sum(weights * jnp.arctan2(y[..., None], gaps), axis=-1) / math.pi
        nodes, shares = gauss_rule(64, x.dtype)
        span = jnp.where(y < REACH, REACH - y, 0)[..., None]
        s, far = REACH - span * (1 - nodes), x[..., None]
        poles = jnp.sum(span * shares * _pole(far, s) * jnp.sin(2 * far * s), axis=-1)
        return both_tails(jnp.log(wings + poles), signed < 0)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.where(self.gamma == 0, self.loc, np.nan), self.batch_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(jnp.where(self.gamma == 0, self.sigma**2, np.nan), self.batch_shape)

    def draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        return Normal(self.loc, self.sigma).draw(first, shape) + self.gamma * jax.random.cauchy(
            second, shape
        )


def _trapezoid(x: Array) -> tuple[Array, Array]:
    """The normal weights of the nodes, and their distances from x, along a new last axis."""
    offsets = STEP * (np.arange(-14, 14, dtype=x.dtype) + 0.5)
    # Far out the poles no longer matter, and nodes that moved with x would only add rounding.
    near, whole = jnp.abs(x) < 28, STEP * jnp.floor(lax.stop_gradient(x) / STEP)
    nodes = jnp.where(near, x - whole, 0)[..., None] + offsets
    gaps = jnp.where(near, whole, x)[..., None] - offsets
    return STEP / math.sqrt(math.pi) * jnp.exp(-(nodes**2)), gaps


def _pole(x: Array, y: Array) -> Array:
    return 2 / math.sqrt(math.pi) * jnp.exp(y * y - x * x + log_sigmoid(-2 * REACH * y))
