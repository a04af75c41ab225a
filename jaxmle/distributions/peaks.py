"""Line shapes of spectroscopy and particle physics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Family, Shape
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.inversion import gauss_rule
from jaxmle.distributions.special import (
    HALF_LOG_2PI,
    Tails,
    both_tails,
    deformed_log,
    divide,
    expm1_over,
    fold,
    from_smaller,
    log_angle_over,
    log_normal_tail,
    log_sigmoid,
    log_weighted_sum,
    penalty,
    unit_of,
)

STEP = 0.5  # of the trapezoid rule for a Voigt profile, whose error is exp(-(π / STEP)²)
REACH = math.pi / STEP  # the rule's correction for the poles ends here
FAR = 1000.0  # beyond so many sigmas, three terms of a series in sigma² are right to rounding


class CrystalBall(Family):
    """A normal peak whose tail, from `beta` widths below `loc`, falls as a power `m`.

    `scale` is the standard deviation of the core, `beta` is positive and `m` exceeds 1, as in
    SciPy. With `m=inf` the tail is exponential, and `beta=inf` is `Normal(loc, scale)`.

    Args:
        beta: The tail begins so many widths below `loc`.
        m: The power of the tail.
        loc: The position of the peak.
        scale: The standard deviation of the core.

    Example:
        >>> print(f"{jm.distributions.CrystalBall(1, 4, loc=91, scale=2).mean:.3f}")
        89.753
    """

    parameters = ("beta", "m", "loc", "scale")
    beta: Array
    m: Array
    loc: Array
    scale: Array

    def __init__(
        self, beta: ArrayLike, m: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0
    ) -> None:
        self._set(beta, m, loc, scale)

    @property
    def valid(self) -> Array:
        return (self.beta > 0) & (self.m > 1) & (self.scale > 0)

    def _bulk(self) -> tuple[Array, Array]:
        return self.loc, self.scale

    def _joint(self) -> Array:
        """`beta`, kept finite for the sake of derivatives."""
        return jnp.minimum(self.beta, jnp.finfo(self.beta.dtype).max / 4)

    def _areas(self) -> tuple[Array, Array]:
        """The logarithms of the areas under the tail and under the core, for a height of 1."""
        beta = self._joint()
        tail = -jnp.log(1 - 1 / self.m) - jnp.log(beta) - beta**2 / 2
        return tail, jnp.log1p(lax.erf(beta / math.sqrt(2))) + 0.5 * math.log(math.pi / 2)

    def _log_area(self) -> Array:
        tail, core = self._areas()
        return core - log_sigmoid(core - tail)

    def _split(self, x: Array) -> tuple[Array, Array, Array]:
        """Whether x is in the tail; z in the core; the fall of the log-density along the tail."""
        beta, offset = self._joint(), x - self.loc
        in_tail = offset < -beta * self.scale
        depth = jnp.where(in_tail, -offset - beta * self.scale, 0)
        fall = deformed_log(depth, self.scale, beta, 1 / self.m)
        return in_tail, divide(jnp.where(in_tail, 0, offset), self.scale), fall

    def _log_shape(self, x: Array) -> Array:
        """The log-density less that at the top."""
        in_tail, z, fall = self._split(x)
        return jnp.where(in_tail, -(self._joint() ** 2) / 2 - fall, -z * z / 2)

    def _log_density(self, x: Array) -> Array:
        return self._log_shape(x) - (self._log_area() + jnp.log(self.scale))

    def _tails(self, x: Array) -> Tails:
        (in_tail, z, fall), (tail, core) = self._split(x), self._areas()
        tail_share, unit = log_sigmoid(tail - core), HALF_LOG_2PI - self._log_area()
        joint, here = log_normal_tail(self._joint()), both_tails(log_normal_tail(fold(z)), z < 0)
        # The tail's share exceeds what a normal curve has there, so this sum does not cancel.
        below = log_weighted_sum([1.0, -1.0, 1.0], [tail_share, joint + unit, here[0] + unit])
        in_core = from_smaller(below, here[1] + unit)
        outside = both_tails(tail_share - (1 - 1 / self.m) * fall, True)
        below, above = (jnp.where(in_tail, *pair) for pair in zip(outside, in_core, strict=True))
        return below, above

    def _log_area_below(self, x: Array) -> Array:
        """For a height of 1 and an x of at most `loc`. It compiles far sooner than `_tails`."""
        (in_tail, z, fall), tail = self._split(x), self._areas()[0]
        joint, here = (log_normal_tail(a) + HALF_LOG_2PI for a in (self._joint(), -z))
        core = log_weighted_sum([1.0, -1.0, 1.0], [tail, joint, here])
        return jnp.where(in_tail, tail - (1 - 1 / self.m) * fall, core)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        beta, whole = self._joint(), self._log_area()
        fall = (self._areas()[0] - whole - log_below) / (1 - 1 / self.m)
        in_tail = fall > 0
        fall = jnp.where(in_tail, fall, 0)
        # In the core, a normal curve has the same area above x.
        above = jnp.where(in_tail, -1, log_above + whole - HALF_LOG_2PI)
        core = Normal().invert(*both_tails(jnp.minimum(above, 0), False))
        z = jnp.where(in_tail, -beta - fall / beta * expm1_over(fall / self.m), core)
        return self.loc + self.scale * z

    def _moments(self) -> tuple[Array, Array]:
        """The means of z and of z²."""
        beta, m, whole = jnp.minimum(self.beta, 1e3), self.m, self._log_area()
        tail, edge = jnp.exp(self._areas()[0] - whole), jnp.exp(-(beta**2) / 2 - whole)
        reach = 1 / (beta * (1 - 2 / m))  # the mean distance into the tail
        square = beta**2 + 2 * beta * reach + 2 * reach / (beta * (1 - 3 / m))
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


class DoubleCrystalBall(Family):
    """A normal peak with a power-law tail on each side.

    Args:
        beta_left: The left tail begins so many widths below `loc`. It is positive, or `inf`.
        m_left: The power of the left tail. It exceeds 1, and `inf` makes the tail exponential.
        beta_right: The right tail begins so many widths above `loc`.
        m_right: The power of the right tail.
        loc: The position of the peak.
        scale: The standard deviation of the core.

    Example:
        >>> peak = jm.distributions.DoubleCrystalBall(1.5, 4, 1.5, 4, loc=91, scale=2)
        >>> print(f"{peak.mean:.1f}")
        91.0
    """

    parameters = ("beta_left", "m_left", "beta_right", "m_right", "loc", "scale")
    beta_left: Array
    m_left: Array
    beta_right: Array
    m_right: Array
    loc: Array
    scale: Array

    def __init__(
        self,
        beta_left: ArrayLike,
        m_left: ArrayLike,
        beta_right: ArrayLike,
        m_right: ArrayLike,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
    ) -> None:
        self._set(beta_left, m_left, beta_right, m_right, loc, scale)

    def _side(self, is_left: Array) -> CrystalBall:
        """The peak at zero whose lower half is this side, mirrored if it is the right one."""
        beta = jnp.where(is_left, self.beta_left, self.beta_right)
        return CrystalBall(beta, jnp.where(is_left, self.m_left, self.m_right), 0.0, self.scale)

    def _left(self) -> CrystalBall:
        return CrystalBall(self.beta_left, self.m_left, 0.0, self.scale)

    def _right(self) -> CrystalBall:
        return CrystalBall(self.beta_right, self.m_right, 0.0, self.scale)

    @property
    def valid(self) -> Array:
        return self._left().valid & self._right().valid

    def _bulk(self) -> tuple[Array, Array]:
        return self.loc, self.scale

    def _log_areas(self) -> tuple[Array, Array, Array]:
        """Of both one-sided peaks and of the whole, which lacks their two normal halves."""
        left, right = self._left()._log_area(), self._right()._log_area()
        normal = jnp.full_like(left, HALF_LOG_2PI)
        return left, right, log_weighted_sum([1.0, 1.0, -1.0], [left, right, normal])

    def _log_density(self, x: Array) -> Array:
        shape = self._side(x < self.loc)._log_shape(-fold(x - self.loc))
        return shape - (self._log_areas()[2] + jnp.log(self.scale))

    def _tails(self, x: Array) -> Tails:
        outer = self._side(x < self.loc)._log_area_below(-fold(x - self.loc))
        return both_tails(outer - self._log_areas()[2], x < self.loc)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        left, right, whole = self._log_areas()
        is_left = log_below < self._tails(self.loc)[0]
        outer = jnp.where(is_left, log_below - left, log_above - right) + whole
        offset = self._side(is_left).invert(*both_tails(outer, True))
        return self.loc + jnp.where(is_left, offset, -offset)

    def _moments(self) -> tuple[Array, Array]:
        """The means of z and of z²."""
        *areas, whole = self._log_areas()
        shares = [jnp.exp(area - whole) for area in areas]
        left, right = self._left()._moments(), self._right()._moments()
        square = shares[0] * left[1] + shares[1] * right[1] - jnp.exp(HALF_LOG_2PI - whole)
        return shares[0] * left[0] - shares[1] * right[0], square

    @property
    def mean(self) -> Array:
        endless = penalty(self.m_left <= 2, -np.inf) + penalty(self.m_right <= 2, np.inf)
        return jnp.where(endless == 0, self.loc + self.scale * self._moments()[0], endless)

    @property
    def variance(self) -> Array:
        (first, second), finite = self._moments(), (self.m_left > 3) & (self.m_right > 3)
        spread = jnp.where(finite, self.scale**2 * (second - first**2), np.inf)
        return jnp.broadcast_to(spread, self.batch_shape)


class Voigt(Family):
    """A normal of deviation `sigma`, convolved with a Cauchy of half width `gamma`.

    Either width may be 0. The convolution is a trapezoid sum whose nodes straddle x, plus an exact
    term for the poles (Matta and Reichel, 1971). All its terms are positive, so the wings keep
    their digits. Far from the core it is the Cauchy, with corrections in powers of `sigma`.

    Args:
        loc: The centre.
        sigma: The standard deviation of the normal part.
        gamma: The half width at half height of the Cauchy part.

    Example:
        >>> print(f"{jm.distributions.Voigt(0, 1, 0).variance:.3f}")
        1.000
    """

    parameters = ("loc", "sigma", "gamma")
    loc: Array
    sigma: Array
    gamma: Array

    def __init__(self, loc: ArrayLike, sigma: ArrayLike, gamma: ArrayLike) -> None:
        self._set(loc, sigma, gamma)

    @property
    def valid(self) -> Array:
        return (self.sigma >= 0) & (self.gamma >= 0) & (self.sigma + self.gamma > 0)

    def _bulk(self) -> tuple[Array, Array]:
        return self.loc, self.sigma + self.gamma

    def _near(self, offset: Array) -> tuple[Array, Array, Array, Array]:
        """Whether the trapezoid sum applies; a positive sigma; offset and gamma over √2 sigma."""
        near = jnp.maximum(jnp.abs(offset), self.gamma) < FAR * self.sigma
        sigma = jnp.where(self.sigma == 0, 1, self.sigma)
        x, y = (divide(jnp.where(near, a, 0), math.sqrt(2) * sigma) for a in (offset, self.gamma))
        return near, sigma, x, y

    def _far(self, offset: Array, near: Array) -> tuple[Array, Array, Array, Array]:
        """With r² = offset² + gamma²: log r², offset / r², gamma² / r² and sigma² / r²."""
        offset = jnp.where(near, self.sigma, offset)
        unit = unit_of(jnp.maximum(jnp.abs(offset), self.gamma))
        square = (offset * unit) ** 2 + (self.gamma * unit) ** 2
        lorentzian, normal = ((width * unit) ** 2 / square for width in (self.gamma, self.sigma))
        return (
            jnp.log(square) - 2 * jnp.log(unit),
            offset * unit / square * unit,
            lorentzian,
            normal,
        )

    def _log_density(self, value: Array) -> Array:
        # It is gamma times the wings, plus a core that is all there is at gamma = 0.
        offset = value - self.loc
        near, sigma, x, y = self._near(offset)
        weights, gaps = _trapezoid(x)
        wings = jnp.sum(weights / (gaps**2 + y[..., None] ** 2), axis=-1)
        log_square, _, g, s = self._far(offset, near)
        log_wings = jnp.where(
            near,
            jnp.log(wings / 2) - 2 * jnp.log(sigma),
            jnp.log1p(s * (3 - 4 * g + 3 * s * (5 - 20 * g + 16 * g * g))) - log_square,
        )
        cored = jnp.where(near, y < REACH, self.gamma == 0)
        y = jnp.where(cored, y, 0)
        normal = Normal(0.0, sigma).log_prob(jnp.where(cored, offset, 0))
        log_core = jnp.where(cored, normal + math.log(2) + _log_pole(y), -np.inf)
        return _log_sum(self.gamma, log_wings - math.log(math.pi), jnp.cos(2 * x * y), log_core)

    def _tails(self, value: Array) -> Tails:
        distance = fold(value - self.loc)
        near, sigma, x, y = self._near(distance)
        weights, gaps = _trapezoid(x)
        # In the normal's far tail and for a tiny gamma, the two tails just add.
        adding = ~near | ((x > 6) & (y < 1e-8))
        wings = jnp.sum(weights * jnp.arctan2(y[..., None], gaps), axis=-1) / math.pi
        nodes, shares = gauss_rule(64, x.dtype)
        span = jnp.where(y < REACH, REACH - y, 0)[..., None]
        s, column = REACH - span * (1 - nodes), x[..., None]
        poles = span * shares * jnp.exp(_log_pole(s) - column**2) * jnp.sin(2 * column * s)
        summed = jnp.where(adding, 1, wings + 2 / math.sqrt(math.pi) * poles.sum(axis=-1))

        slope = jnp.where(near & adding, jnp.sum(weights / gaps, axis=-1), 1)
        _, inverse, g, s = self._far(distance, near)
        angle = log_angle_over(self.gamma, jnp.where(near, self.sigma, distance))
        blur = s * (1 + 3 * s * (1 - 2 * g)) * inverse * jnp.exp(-angle)
        log_wings = jnp.where(
            near,
            jnp.log(slope / math.sqrt(2)) - jnp.log(sigma),
            angle + jnp.log1p(jnp.where(near, 0, blur)),
        )
        cored = adding & (near | (self.gamma == 0))
        normal = log_normal_tail(divide(jnp.where(cored, distance, 0), sigma))
        log_core = jnp.where(cored, normal, -np.inf)
        added = _log_sum(
            jnp.where(adding, self.gamma, 1), log_wings - math.log(math.pi), 1.0, log_core
        )
        return both_tails(jnp.where(adding, added, jnp.log(summed)), value < self.loc)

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


def _log_pole(y: Array) -> Array:
    """The part of the correction for the poles that depends on gamma alone."""
    return y * y + log_sigmoid(-2 * REACH * y)


def _log_sum(gamma: Array, log_wings: Array, factor: Array | float, log_core: Array) -> Array:
    """log(gamma exp(log_wings) + factor exp(log_core)), for a gamma of any size, or 0."""
    unit = jnp.where(gamma == 0, 1, unit_of(gamma))
    return log_weighted_sum([gamma * unit, factor], [log_wings - jnp.log(unit), log_core])
