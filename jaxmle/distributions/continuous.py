"""Symmetric distributions on the whole line, and the uniform."""

import abc
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Ends, Family, Shape
from jaxmle.distributions.gamma import log_student_peak
from jaxmle.distributions.incomplete import log_beta_tails
from jaxmle.distributions.inputs import as_float, as_number
from jaxmle.distributions.special import (
    HALF_LOG_2PI,
    NEAR,
    Ratio,
    Tails,
    both_tails,
    divide,
    fold,
    log1p_over,
    log1p_rest,
    log1p_wide,
    log_angle_over,
    log_normal_tail,
    log_sigmoid,
    penalty,
    unit_of,
    with_partials,
)


class Symmetric(Family):
    """A family with a centre `loc` and a width `scale`."""

    parameters: ClassVar[tuple[str, ...]] = ("loc", "scale")
    positive: ClassVar[tuple[str, ...]] = ("scale",)
    loc: Array
    scale: Array

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(loc, scale)

    @abc.abstractmethod
    def _log_shape(self, offset: Array) -> Array:
        """The logarithm of `scale` times the density, at x = loc + offset."""

    @abc.abstractmethod
    def _log_tail(self, distance: Array) -> Array:
        """log P(X > loc + distance), for a distance of at least 0."""

    def _distance(self, log_tail: Array) -> Array | None:
        """The inverse of `_log_tail` in units of `scale`, if it has a closed form."""
        return None

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape)

    def _bulk(self) -> tuple[Array, Array]:
        return self.loc, self.scale

    def _log_density(self, x: Array) -> Array:
        return self._log_shape(x - self.loc) - jnp.log(self.scale)

    def _tails(self, x: Array) -> Tails:
        return both_tails(self._log_tail(fold(x - self.loc)), x < self.loc)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        z = self._distance(jnp.minimum(log_below, log_above))
        if z is None:
            return super().invert(log_below, log_above)
        return self.loc + self.scale * jnp.where(log_below < log_above, -z, z)

    def _squared_scale(self, factor: Array | float) -> Array:
        return jnp.broadcast_to(factor * self.scale**2, self.batch_shape)


class Normal(Symmetric):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    The values or `loc` may be complex. The real and the imaginary part are then independent, and
    `scale` is the standard deviation of each.

    Args:
        loc: The mean.
        scale: The standard deviation, which is positive.

    Example:
        >>> print(f"{jm.distributions.Normal(3, 2).variance:.3f}")
        4.000
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc, self.scale = as_number(loc), as_float(scale)

    def as_value(self, value: ArrayLike) -> Array:
        value = as_number(value)
        return value.astype(complex) if jnp.iscomplexobj(self.loc) else value

    def real(self) -> Self:
        as_float(self.loc)
        return self

    def _is_complex(self, value: Array) -> bool:
        return jnp.iscomplexobj(value) or jnp.iscomplexobj(self.loc)

    def _by_part(self) -> Normal:
        """The real distribution of the two parts of a complex value, along a new last axis."""
        return Normal(_parts(self.loc), self.scale[..., None])

    def log_prob(self, value: ArrayLike) -> Array:
        value = as_number(value)
        if self._is_complex(value):
            real = _normal(self.loc.real, self.scale, value.real)
            return real + _normal(self.loc.imag, self.scale, value.imag)
        return _normal(self.loc, self.scale, value)

    def standardised(self, value: Array) -> Array:
        """Independent standard normal values. Complex ones give two each, on a new last axis."""
        if self._is_complex(value):
            return self._by_part().standardised(_parts(value))
        return (value - self.loc) / self.scale

    def log_tails(self, value: Array) -> Tails:
        """For complex values, those of each part, laid out as in `standardised`."""
        if self._is_complex(value):
            return self._by_part().log_tails(_parts(value))
        return super().log_tails(value)

    def _log_shape(self, offset: Array) -> Array:
        return -0.5 * divide(offset, self.scale) ** 2 - HALF_LOG_2PI

    def _log_tail(self, distance: Array) -> Array:
        return log_normal_tail(divide(distance, self.scale))

    def _distance(self, log_tail: Array) -> Array:
        # Beyond the range of `ndtri`, Newton's method refines the asymptote.
        far = jnp.minimum(log_tail, -60)
        z = jnp.sqrt(-2 * far)
        for _ in range(4):
            z += (log_normal_tail(z) - far) / (z + 1 / z)
        return jnp.where((log_tail < -60) & (log_tail > -np.inf), z, -ndtri(jnp.exp(log_tail)))

    @property
    def variance(self) -> Array:
        return self._squared_scale(2 if jnp.iscomplexobj(self.loc) else 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        if jnp.iscomplexobj(self.loc):
            return lax.complex(*jnp.unstack(self._by_part().draw(key, (*shape, 2)), axis=-1))
        return self.loc + self.scale * jax.random.normal(key, shape)

    def redraw(self, key: Array, value: Array) -> Array:
        loc = self.loc.astype(complex) if self._is_complex(value) else self.loc
        return Normal(loc, self.scale).draw(key, self.full_shape(value))

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        precision = (1 / self.scale) ** 2
        centres = [self.loc.real, self.loc.imag] if jnp.iscomplexobj(self.loc) else [self.loc]
        parts = 2 if self._is_complex(value) else 1
        return [*((precision, centre) for centre in centres), (2 * parts * precision, self.scale)]

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        if self._is_complex(value):
            return self._by_part().expected_log_prob(other._by_part(), _parts(value)).sum(axis=-1)
        return super().expected_log_prob(other, value)

    def nodes(self) -> tuple[Array, Array]:
        # Gauss-Hermite, which is exact for the logarithm of another normal density.
        z, weights = (
            a.reshape(-1, *[1] * len(self.batch_shape))
            for a in np.polynomial.hermite_e.hermegauss(5)
        )
        return self.loc + self.scale * z, jnp.asarray(weights / weights.sum())


def _parts(value: Array) -> Array:
    return jnp.stack([value.real, value.imag], axis=-1)


@jax.jit
def _normal(loc: Array, scale: Array, value: Array) -> Array:
    # The logarithm is NaN for a negative scale, so the commonest family needs no other check.
    constant = jnp.log(scale) + HALF_LOG_2PI
    if scale.ndim:
        # `divide` would read a second array at each step, for errors that are mostly constants.
        return -0.5 * ((value - loc) * (1 / scale)) ** 2 - constant
    # This is `divide`, arranged so that each row costs no more than it does above.
    unit = unit_of(scale)
    return (-0.5 / (scale * unit) ** 2) * ((value - loc) * unit) ** 2 - constant


class Laplace(Symmetric):
    """The Laplace distribution, whose density falls as exp(-|x - loc| / scale).

    Args:
        loc: The centre.
        scale: The width, which is positive.

    Example:
        >>> print(f"{jm.distributions.Laplace(3, 2).variance:.3f}")
        8.000
    """

    def _log_shape(self, offset: Array) -> Array:
        return self._log_tail(fold(offset))

    def _log_tail(self, distance: Array) -> Array:
        return -divide(distance, self.scale) - math.log(2)

    def _distance(self, log_tail: Array) -> Array:
        return -log_tail - math.log(2)

    @property
    def variance(self) -> Array:
        return self._squared_scale(2)


class Cauchy(Symmetric):
    """The Cauchy, Lorentz or Breit-Wigner distribution.

    `scale` is the half width at half height.

    Args:
        loc: The centre.
        scale: The width, which is positive.

    Example:
        >>> print(f"{jm.distributions.Cauchy(3, 2).quantile(0.75):.3f}")
        5.000
    """

    def _log_shape(self, offset: Array) -> Array:
        return -_student_fall(offset, self.scale, jnp.ones((), offset.dtype)) - math.log(math.pi)

    def _log_tail(self, distance: Array) -> Array:
        return log_angle_over(self.scale, distance) + jnp.log(self.scale) - math.log(math.pi)

    def _distance(self, log_tail: Array) -> Array:
        return 1 / jnp.tan(math.pi * jnp.exp(log_tail))

    @property
    def mean(self) -> Array:
        return self._squared_scale(np.nan)

    @property
    def variance(self) -> Array:
        return self._squared_scale(np.nan)


class Logistic(Symmetric):
    """The logistic distribution, whose cdf is 1 / (1 + exp(-(x - loc) / scale)).

    Args:
        loc: The centre.
        scale: The width, which is positive.

    Example:
        >>> print(f"{jm.distributions.Logistic(3, 2).quantile(0.75):.3f}")
        5.197
    """

    def _log_shape(self, offset: Array) -> Array:
        z = divide(fold(offset), self.scale)
        return 2 * log_sigmoid(z) - z

    def _log_tail(self, distance: Array) -> Array:
        return log_sigmoid(-divide(distance, self.scale))

    def _distance(self, log_tail: Array) -> Array:
        return jnp.log1p(-jnp.exp(log_tail)) - log_tail

    @property
    def variance(self) -> Array:
        return self._squared_scale(math.pi**2 / 3)


class StudentT(Symmetric):
    """Student's t with `df` degrees of freedom: heavy tails, for data with outliers.

    (x - loc) / scale has the standard t distribution. `df=inf` is `Normal(loc, scale)`.

    Args:
        df: The degrees of freedom, which are positive.
        loc: The centre.
        scale: The width, which is positive.

    Example:
        >>> print(f"{jm.distributions.StudentT(4, 0, 1).variance:.3f}")
        2.000
    """

    parameters = ("df", "loc", "scale")
    positive = ("df", "scale")
    df: Array

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(df, loc, scale)

    def _log_peak(self) -> Array:
        return log_student_peak(self.df) - HALF_LOG_2PI

    def _log_shape(self, offset: Array) -> Array:
        return self._log_peak() - _student_fall(offset, self.scale, self.df)

    def _log_tail(self, distance: Array) -> Array:
        # The incomplete beta function is of z², and so has no derivative in z at the centre.
        central = distance / self.scale < 0.01 * jnp.sqrt(jnp.minimum(self.df, 1))
        z = jnp.where(central, distance, 0) / self.scale
        a, b, c = (z * z + k * z * (z * (1 / self.df)) for k in (1, 3, 5))
        area = jnp.exp(self._log_peak()) * z * (1 - a * (1 / 6 - b * (1 / 40 - c / 336)))

        distance = jnp.where(central, self.scale, distance)
        _, outside = log_beta_tails(
            jnp.full_like(self.df, 0.5),
            Ratio.of(2.0, self.df),
            0.5 * (distance / self.scale) ** 2,
            2 * (jnp.log(distance) - jnp.log(self.scale)) - math.log(2),
        )
        return jnp.where(central, jnp.log(0.5 - area), outside - math.log(2))

    @property
    def mean(self) -> Array:
        return jnp.where(self.df > 1, super().mean, np.nan)

    @property
    def variance(self) -> Array:
        heavy = jnp.where(self.df > 1, np.inf, np.nan)
        return self._squared_scale(jnp.where(self.df > 2, 1 + 2 / (self.df - 2), heavy))

    def draw(self, key: Array, shape: Shape) -> Array:
        df = jnp.minimum(self.df, 1e30)  # as good as infinite, which the sampler cannot take
        return self.loc + self.scale * jax.random.t(key, df, shape)


def _student_slopes(offset: Array, scale: Array, df: Array) -> tuple[Array, Array]:
    """The derivatives of `_student_fall` in offset and in log(offset)."""
    unit = unit_of(jnp.maximum(jnp.abs(offset), scale))
    offset, scale = offset * unit, scale * unit
    pull = offset * ((1 + 1 / df) / (scale**2 + offset**2 * (1 / df)))
    return pull * unit, pull * offset


def _student_slope_in_df(offset: Array, scale: Array, df: Array) -> Array:
    share = _student_slopes(offset, scale, df)[1] * (1 / (df + 1))  # z² / (df + z²)
    log = _student_fall(offset, scale, df) * (2 / (df + 1))
    bend = jnp.where(share < NEAR, share**2 * log1p_rest(-share), log - share)
    return 0.5 * (bend - share * (1 / df))


@with_partials(
    lambda offset, scale, df: _student_slopes(offset, scale, df)[0],
    lambda offset, scale, df: -_student_slopes(offset, scale, df)[1] * (1 / scale),
    _student_slope_in_df,
)
def _student_fall(offset: Array, scale: Array, df: Array) -> Array:
    """(df + 1) / 2 · log(1 + z² / df), whose derivatives keep their digits as df runs away."""
    z = offset * (1 / scale)
    ratio = z * (z * (1 / df))
    far = (df + 1) * log1p_wide(ratio, offset, 2, -2 * jnp.log(scale) - jnp.log(df))
    close = (z * z + jnp.where(df == np.inf, 0, ratio)) * log1p_over(ratio)
    return 0.5 * jnp.where(ratio >= NEAR, far, close)


class Uniform(Family):
    """The uniform distribution from `low` to `high`.

    Args:
        low: The least value.
        high: The greatest value, which exceeds `low`.

    Example:
        >>> print(f"{jm.distributions.Uniform(2, 6).mean:.3f}")
        4.000
    """

    parameters = ("low", "high")
    low: Array
    high: Array

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        self._set(low, high)

    @property
    def valid(self) -> Array:
        return self.low < self.high

    @property
    def ends(self) -> Ends:
        return self.low, self.mean, self.high

    def _log_density(self, x: Array) -> Array:
        return penalty(jnp.isnan(x), np.nan) - jnp.log(self.high - self.low)

    def _tails(self, x: Array) -> Tails:
        lower = x < self.mean
        part = jnp.where(lower, x - self.low, self.high - x)
        return both_tails(jnp.log(part) - jnp.log(self.high - self.low), lower)

    def landmarks(self, place: Array) -> list[Array]:
        return [self.low + (self.high - self.low) * place]

    def invert(self, log_below: Array, log_above: Array) -> Array:
        return self.low + (self.high - self.low) * jnp.exp(log_below)

    @property
    def mean(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Array:
        return (self.high - self.low) ** 2 / 12
