"""Distributions of counts. Their log-probabilities take counts that are not whole as well."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxmle.distributions.base import Distribution, Family, Shape, Tails, as_float, penalty
from jaxmle.distributions.gamma import log_beta_tails, log_gamma_tails, poisson_peak, stirling_rest
from jaxmle.distributions.special import half_deviance, log_sigmoid, xlog1py, xlogy


class Counts(Distribution):
    """Counts that are Poisson, or Poisson given their total. A deviance tests their fit."""

    support = (0.0, math.inf)
    outside_support = "negative counts"

    @property
    def discrete(self) -> bool:
        return True

    def expected(self, value: Array) -> Array:
        """The mean of each count of a sample like `value`."""
        return jnp.broadcast_to(self.mean, self.full_shape(value))

    @property
    def total_axes(self) -> tuple[int, ...]:
        """Those along which the sum of the counts is fixed."""
        return ()

    def deviance(self, value: Array) -> Array:
        mean = self.expected(value)
        return 2 * (mean - value - xlogy(value, mean / jnp.where(value > 0, value, 1)))

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        return other.log_prob(self.expected(value))


def poisson_information(mean: Array) -> list[tuple[Array, Array]]:
    return [(jnp.where(mean > 0, 1 / jnp.where(mean > 0, mean, 1), 0), mean)]


@jax.jit
def log_poisson(count: Array, mean: Array) -> Array:
    # The mean is taken relative to the count, or large counts would drown W in rounding.
    pivot = lax.stop_gradient(jnp.maximum(count, 1))
    ratio, safe = mean * (1 / pivot), jnp.where(count < 0, 0, count)
    constant = poisson_peak(safe, pivot) + penalty(count < 0, -np.inf)
    return (xlogy(safe, ratio) - pivot * (ratio - 1)) + (constant + penalty(mean < 0, np.nan))


def _log_factorial(count: Array) -> Array:
    return -1 - log_poisson(count, jnp.ones_like(count))


def _certain_unless(possible: Array, tails: Tails) -> Tails:
    """The tails, or where only zero can occur, those of a certainty."""
    return jnp.where(possible, tails[0], 0), jnp.where(possible, tails[1], -np.inf)


class Poisson(Counts, Family):
    """The Poisson distribution. A mean of 0 is valid."""

    parameters = ("_mean",)
    _mean: Array

    def __init__(self, mean: Any) -> None:
        self._set(mean)

    @property
    def valid(self) -> Array:
        return self.mean >= 0

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    def variance(self) -> Array:
        return self._mean

    def log_prob(self, value: Any) -> Array:
        return self._log_density(as_float(value))

    def _log_density(self, x: Array) -> Array:
        return log_poisson(x, self.mean)

    def _tails(self, x: Array) -> Tails:
        above, below = log_gamma_tails(x + 1, jnp.where(self.mean > 0, self.mean, 1))
        return _certain_unless(self.mean > 0, (below, above))

    def draw(self, key: Array, shape: Shape) -> Array:
        return draw_poisson(key, jnp.broadcast_to(self.mean, shape))

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        return poisson_information(self.mean)


def draw_poisson(key: Array, mean: Array) -> Array:
    """By inversion, which is many times faster than JAX's sampler, and is not held to float32."""
    chance = jax.random.uniform(key, mean.shape, minval=jnp.finfo(mean.dtype).tiny)
    most, least = (1000, 1e-13) if mean.dtype == np.float64 else (50, 1e-7)
    small = jnp.where((mean >= 0) & (mean < most), mean, 0)

    # The sums depend on the means alone, so toys that share those share this work.
    def add(state: Any) -> Any:
        count, term, total, drawn = state
        for _ in range(8):
            total, count = total + term, count + 1
            drawn += chance > jnp.where((term > least) | (count < small), total, 1)
            term *= small / count
        return count, term, total, drawn

    first = jnp.maximum(jnp.floor(small - 7 * jnp.sqrt(small)), 0)
    start = first, jnp.exp(log_poisson(first, small)), 0 * first, first + 0 * chance
    counted = lax.while_loop(lambda s: jnp.any((s[1] > least) | (s[0] < small)), add, start)[3]
    # The asymptotic quantile (Giles, 2016) is off by about 0.1 / mean of a count.
    z, root = ndtri(chance), jnp.sqrt(mean)
    large = jnp.floor(mean + root * z + (2 + z * z) / 6 - z * (2 + z * z) / (72 * root))
    return jnp.where(mean == small, counted, large)


class NegativeBinomial(Family):
    """Overdispersed counts, whose variance is `mean + mean**2 / dispersion`."""

    parameters = ("_mean", "dispersion")
    support, outside_support = Counts.support, Counts.outside_support
    discrete = True
    _mean: Array
    dispersion: Array

    def __init__(self, mean: Any, dispersion: Any) -> None:
        self._set(mean, dispersion)

    @property
    def valid(self) -> Array:
        return (self._mean >= 0) & (self.dispersion > 0)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self._mean, self.batch_shape)

    @property
    def variance(self) -> Array:
        return self._mean + self._mean**2 / self.dispersion

    def _log_density(self, x: Array) -> Array:
        # A Poisson and a correction, which keeps its digits as it vanishes.
        mean, r = self._mean, self.dispersion
        spread = (r + mean) * half_deviance((x - mean) * (1 / (r + mean)))
        rests = stirling_rest(x + r) - stirling_rest(r)
        return log_poisson(x, mean) + (spread - 0.5 * jnp.log1p(x * (1 / r)) + rests)

    def _tails(self, x: Array) -> Tails:
        odds = jnp.where(self._mean > 0, self._mean, 1) / self.dispersion
        tails = log_beta_tails(self.dispersion, x + 1, -jnp.log1p(odds), -jnp.log1p(1 / odds))
        return _certain_unless(self._mean > 0, tails)

    def draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        return draw_poisson(
            second, self._mean / self.dispersion * jax.random.gamma(first, self.dispersion, shape)
        )


def _one_of(family: str, probs: Any, logits: Any) -> tuple[Array | None, Array | None]:
    if (probs is None) == (logits is None):
        raise TypeError(f"{family} needs either `probs` or `logits`, and not both.")
    return (None, as_float(logits)) if probs is None else (as_float(probs), None)


class Binomial(Family):
    """The successes in `n` trials, each with the probability `probs` or the log-odds `logits`."""

    parameters = ("n", "_probs", "_logits")
    support, outside_support = Counts.support, Counts.outside_support
    discrete = True

    def __init__(self, n: Any, probs: Any = None, logits: Any = None) -> None:
        self.n = as_float(n)
        self._probs, self._logits = _one_of(type(self).__name__, probs, logits)

    @property
    def probs(self) -> Array:
        return as_float(self._probs) if self._logits is None else jax.nn.sigmoid(self._logits)

    @property
    def _misses(self) -> Array:
        return 1 - self.probs if self._logits is None else jax.nn.sigmoid(-self._logits)

    @property
    def valid(self) -> Array:
        return (
            self.n >= 0
            if self._probs is None
            else (self.n >= 0) & (self._probs >= 0) & (self._probs <= 1)
        )

    @property
    def ends(self) -> tuple[Any, Any, Any]:
        return 0.0, 0.0, self.n

    @property
    def mean(self) -> Array:
        return self.n * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * self._misses

    def _log_ways(self, x: Array) -> Any:
        return _log_factorial(self.n) - _log_factorial(x) - _log_factorial(self.n - x)

    def _log_density(self, x: Array) -> Array:
        if self._logits is None:
            return xlogy(x, self.probs) + xlog1py(self.n - x, -self.probs) + self._log_ways(x)
        hits, misses = log_sigmoid(self._logits), log_sigmoid(-self._logits)
        return x * hits + (self.n - x) * misses + self._log_ways(x)

    def _tails(self, x: Array) -> Tails:
        failures = jnp.where(self.n > x, self.n - x, 1)
        if self._logits is not None:
            return log_beta_tails(
                failures, x + 1, log_sigmoid(-self._logits), log_sigmoid(self._logits)
            )
        p = jnp.where((self.probs > 0) & (self.probs < 1), self.probs, 0.5)
        above, below = _certain_unless(
            self.probs < 1, log_beta_tails(x + 1, failures, jnp.log(p), jnp.log1p(-p))
        )
        return _certain_unless(self.probs > 0, (below, above))

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.binomial(key, self.n, self.probs, shape)

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        spread = self.probs * self._misses
        if self._logits is not None:
            return [(self.n * spread, self._logits)]
        return [(self.n * poisson_information(spread)[0][0], self.probs)]

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        return other.log_prob(jnp.broadcast_to(self.mean, self.full_shape(value)))


class Bernoulli(Binomial):
    """One trial: 1 with the probability `probs` or the log-odds `logits`, and 0 otherwise."""

    support = (0.0, 1.0)
    outside_support = "values other than 0 and 1"

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        super().__init__(1.0, probs, logits)

    def _log_ways(self, x: Array) -> Any:
        return 0.0

    def draw(self, key: Array, shape: Shape) -> Array:
        return as_float(jax.random.bernoulli(key, self.probs, shape))


class Multinomial(Counts):
    """`n` trials over the last axis of `probs`, which add up to 1, or of `logits`."""

    parameters = ("n", "probs")

    def __init__(self, n: Any, probs: Any = None, logits: Any = None) -> None:
        probs, logits = _one_of("Multinomial", probs, logits)
        self.n = as_float(n)
        self.probs = jax.nn.softmax(logits) if probs is None else probs

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.n.shape, self.probs.shape[:-1])

    @property
    def event_shape(self) -> Shape:
        return self.probs.shape[-1:]

    @property
    def mean(self) -> Array:
        return self.n[..., None] * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.probs)

    def log_prob(self, value: Any) -> Array:
        value, total = as_float(value), self.probs.sum(axis=-1)
        slack = jnp.finfo(value.dtype).eps ** 0.4
        invalid = ~(jnp.abs(total - 1) < slack) | jnp.any(self.probs < 0, axis=-1)
        wrong_total = jnp.abs(value.sum(axis=-1) - self.n) > slack * self.n
        given_total = log_poisson(value, self.mean / total[..., None]).sum(axis=-1) - log_poisson(
            self.n, self.n
        )
        return given_total + (penalty(invalid, np.nan) + penalty(wrong_total, -np.inf))

    @property
    def total_axes(self) -> tuple[int, ...]:
        return (-1,)

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.multinomial(
            key, jnp.broadcast_to(self.n, shape[:-1]), jnp.broadcast_to(self.probs, shape)
        )
