"""Distributions of counts. Their log-probabilities take counts that are not whole as well."""

import math
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Distribution, Ends, Family, Shape
from jaxmle.distributions.gamma import log_binomial, log_negative_binomial, log_poisson
from jaxmle.distributions.incomplete import log_beta_tails, log_gamma_tails
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.promotion import standard_promotion
from jaxmle.distributions.special import (
    Ratio,
    Tails,
    log_sigmoid,
    penalty,
    times_log,
    with_value,
    xlog1py,
    xlogy,
)

# The states of the loop in `draw_poisson`: a count, its probability, the cdf below it, the draws.
Summing = tuple[Array, Array, Array, Array]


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
        """Twice what each count's log-probability would gain if its mean were the count."""
        mean = self.expected(value)
        return 2 * (mean - value - xlogy(value, mean / jnp.where(value > 0, value, 1)))

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        return other.log_prob(self.expected(value))


@jax.jit
def poisson_information(mean: Array) -> list[tuple[Array, Array]]:
    """`Distribution.information` for Poisson counts."""
    return [(jnp.where(mean > 0, 1 / jnp.where(mean > 0, mean, 1), 0), mean)]


def _or_all_zero(tails: Tails, empty: Array, x: Array, mean: Array, excess: Array | float) -> Tails:
    """The tails at x, or where the distribution is `empty`, those of a count that is surely 0.

    Those keep two derivatives in the mean. `excess` is the variance less the mean.
    """
    close = jnp.where(x == 0, excess / 2 - mean, jnp.where(x == 1, -(mean**2 + excess) / 2, 0))
    return jnp.where(empty, close, tails[0]), jnp.where(empty, -np.inf, tails[1])


class Poisson(Counts, Family):
    """Counts whose variance equals their `mean`, which may be 0.

    Args:
        mean: The expected count.

    Example:
        >>> print(f"{jm.distributions.Poisson(2).log_prob(0):.3f}")
        -2.000
    """

    parameters = ("_mean",)
    _mean: Array

    def __init__(self, mean: ArrayLike) -> None:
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

    def log_prob(self, value: ArrayLike) -> Array:
        return self._log_density(as_float(value))

    def _log_density(self, x: Array) -> Array:
        return log_poisson(x, self.mean)

    def _tails(self, x: Array) -> Tails:
        mean = jnp.where(self.mean > 0, self.mean, 1)
        above, below = log_gamma_tails(x + 1, mean, jnp.log(mean))
        return _or_all_zero((below, above), self.mean == 0, x, self.mean, 0.0)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draw_poisson(key, jnp.broadcast_to(self.mean, shape))

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        return poisson_information(self.mean)


@standard_promotion
def draw_poisson(key: Array, mean: Array) -> Array:
    """By inversion, which is many times faster than JAX's sampler, and is not held to float32."""
    chance = jax.random.uniform(key, mean.shape, minval=jnp.finfo(mean.dtype).tiny)
    most, least = (1000, 1e-13) if mean.dtype == np.float64 else (50, 1e-7)
    small = jnp.where((mean >= 0) & (mean < most), mean, 0)

    # The sums depend on the means alone, so toys that share those share this work.
    def add(state: Summing) -> Summing:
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


def draw_negative_binomial(key: Array, mean: Array, alpha: Array, shape: Shape) -> Array:
    """Poisson counts whose means scatter with the relative variance `alpha`."""
    (first, second), size = jax.random.split(key), 1 / jnp.maximum(alpha, 1e-30)
    return draw_poisson(second, mean * (jax.random.gamma(first, size, shape) / size))


class NegativeBinomial(Family):
    """Counts that scatter more than Poisson counts do. Give either `dispersion` or `alpha`.

    Args:
        mean: The expected count, which may be 0.
        dispersion: The variance is `mean + mean**2 / dispersion`, so `inf` is Poisson. It is R's
            `size` and SciPy's `n`.
        alpha: The variance is `mean + alpha * mean**2`, as in DESeq2 and statsmodels. 0 is
            Poisson, with finite derivatives, so prefer this form if the counts may be Poisson.

    Raises:
        TypeError: If both or neither of `dispersion` and `alpha` are given.

    Example:
        >>> print(f"{jm.distributions.NegativeBinomial(4, alpha=0.5).variance:.3f}")
        12.000
    """

    parameters = ("_mean", "_dispersion", "_alpha")
    support, outside_support = Counts.support, Counts.outside_support
    discrete = True

    def __init__(
        self,
        mean: ArrayLike,
        dispersion: ArrayLike | None = None,
        *,
        alpha: ArrayLike | None = None,
    ) -> None:
        self._mean = as_float(mean)
        self._dispersion, self._alpha = _one_of(self, dispersion=dispersion, alpha=alpha)

    @property
    def dispersion(self) -> Array:
        """1 / alpha."""
        return 1 / self.alpha if self._dispersion is None else self._dispersion

    @property
    def alpha(self) -> Array:
        """The variance in excess of the mean, over the square of the mean."""
        return 1 / self.dispersion if self._alpha is None else self._alpha

    def _alpha_ratio(self) -> Ratio:
        return Ratio.of(1.0, self.dispersion) if self._alpha is None else Ratio.of(self._alpha, 1.0)

    @property
    def valid(self) -> Array:
        return (self._mean >= 0) & (self.alpha >= 0) & (self.dispersion != 0)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self._mean, self.batch_shape)

    @property
    def variance(self) -> Array:
        return self._mean * (1 + self.alpha * self._mean)

    def _log_density(self, x: Array) -> Array:
        endless = self._mean == np.inf
        mean = jnp.where(endless, 1, self._mean)
        return log_negative_binomial(x, mean, self._alpha_ratio()) + penalty(endless, -np.inf)

    def _tails(self, x: Array) -> Tails:
        mean = jnp.where(self._mean > 0, self._mean, 1)
        above, below = log_beta_tails(x + 1, self._alpha_ratio(), mean, jnp.log(mean))
        empty, zero = self._mean == 0, jnp.where(self._mean == 0, self._mean, 0)
        return _or_all_zero((below, above), empty, x, zero, self.alpha * zero**2)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draw_negative_binomial(key, self._mean, self.alpha, shape)


def _one_of(family: Distribution, **pair: ArrayLike | None) -> list[Array | None]:
    """Two arguments of which exactly one must be given."""
    if sum(value is None for value in pair.values()) != 1:
        first, second = pair
        raise TypeError(
            f"{type(family).__name__} needs either `{first}` or `{second}`, and not both."
        )
    return [None if value is None else as_float(value) for value in pair.values()]


class Binomial(Family):
    """The successes in `n` trials, each with the probability `probs` or the log-odds `logits`.

    Args:
        n: The number of trials.
        probs: The probability of a success.
        logits: Its log-odds, in place of `probs`.

    Raises:
        TypeError: If both or neither of `probs` and `logits` are given.

    Example:
        >>> print(f"{jm.distributions.Binomial(10, probs=0.3).mean:.3f}")
        3.000
    """

    parameters = ("n", "_probs", "_logits")
    support, outside_support = Counts.support, Counts.outside_support
    discrete = True

    def __init__(
        self, n: ArrayLike, probs: ArrayLike | None = None, logits: ArrayLike | None = None
    ) -> None:
        self.n = as_float(n)
        self._probs, self._logits = _one_of(self, probs=probs, logits=logits)

    @property
    def probs(self) -> Array:
        """The probability of a success."""
        return cast(Array, self._probs) if self._logits is None else jax.nn.sigmoid(self._logits)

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
    def ends(self) -> Ends:
        return 0.0, 0.0, self.n

    @property
    def mean(self) -> Array:
        return self.n * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * self._misses

    def _weighted_logs(self, x: Array) -> tuple[Array, Array]:
        """x log p and (n - x) log(1 - p)."""
        if self._logits is None:
            return xlogy(x, self.probs), xlog1py(self.n - x, -self.probs)
        hit, miss = log_sigmoid(self._logits), log_sigmoid(-self._logits)
        return times_log(x, hit), times_log(self.n - x, miss)

    def _log_density(self, x: Array) -> Array:
        gap = (self.n - x) * self.probs - x * self._misses
        return log_binomial(x, self.n - x, gap, self._weighted_logs(x))

    def _tails(self, x: Array) -> Tails:
        if self._logits is None:
            can_hit, can_miss = self.probs > 0, self.probs < 1
            p = jnp.where(can_hit & can_miss, self.probs, 0.5)
            odds, log_odds = p / (1 - p), jnp.log(p) - jnp.log1p(-p)
        else:
            can_hit, can_miss = self._logits != -np.inf, self._logits != np.inf
            log_odds = jnp.where(can_hit & can_miss, self._logits, 0)
            # `log_beta_tails` goes by the logarithm long before this cap.
            odds = jnp.exp(jnp.minimum(log_odds, 0.9 * math.log(jnp.finfo(x.dtype).max)))
        misses = jnp.where(self.n > x, self.n - x, 1)
        tails = log_beta_tails(
            x + 1, Ratio.of(1.0, misses), misses * odds, jnp.log(misses) + log_odds
        )
        p, q = self.probs, self._misses
        above, below = _or_all_zero(tails, ~can_miss, misses - 1, self.n * q, -self.n * q**2)
        return _or_all_zero((below, above), ~can_hit, x, self.n * p, -self.n * p**2)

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
    """One trial: 1 with the probability `probs` or the log-odds `logits`, and 0 otherwise.

    Args:
        probs: The probability of a 1.
        logits: Its log-odds, in place of `probs`.

    Raises:
        TypeError: If both or neither of `probs` and `logits` are given.

    Example:
        >>> print(f"{jm.distributions.Bernoulli(logits=0).mean:.3f}")
        0.500
    """

    support = (0.0, 1.0)
    outside_support = "values other than 0 and 1"

    def __init__(self, probs: ArrayLike | None = None, logits: ArrayLike | None = None) -> None:
        super().__init__(1.0, probs, logits)

    def _log_density(self, x: Array) -> Array:
        return jnp.add(*self._weighted_logs(x))

    def draw(self, key: Array, shape: Shape) -> Array:
        return as_float(jax.random.bernoulli(key, self.probs, shape))


class Multinomial(Counts):
    """`n` trials over the last axis of `probs`, which add up to 1, or of `logits`.

    Args:
        n: The number of trials.
        probs: The probability of each outcome, along the last axis.
        logits: Their logarithms up to a constant, in place of `probs`.

    Raises:
        TypeError: If both or neither of `probs` and `logits` are given.

    Example:
        >>> print(f"{jm.distributions.Multinomial(10, [0.2, 0.8]).mean[0]:.3f}")
        2.000
    """

    parameters = ("n", "probs", "_log_shortfall")

    def __init__(
        self, n: ArrayLike, probs: ArrayLike | None = None, logits: ArrayLike | None = None
    ) -> None:
        given, _ = _one_of(self, probs=probs, logits=logits)
        self.n, self._log_shortfall = as_float(n), None
        if logits is None:
            self.probs = cast(Array, given)
            return
        # A probability too small to square is raised, and `log_prob` takes the difference off.
        logs = jax.nn.log_softmax(as_float(logits))
        floor = 0.4 * math.log(jnp.finfo(logs.dtype).tiny)
        raised = (logs < floor) & (logs > -np.inf)
        self.probs = jnp.exp(jnp.where(raised, floor, logs))
        self._log_shortfall = jnp.where(raised, logs - floor, 0)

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

    def log_prob(self, value: ArrayLike) -> Array:
        value, total = as_float(value), self.probs.sum(axis=-1)
        slack = jnp.finfo(value.dtype).eps ** 0.4
        invalid = ~(jnp.abs(total - 1) < slack) | jnp.any(self.probs < 0, axis=-1)
        wrong_total = jnp.abs(value.sum(axis=-1) - self.n) > slack * self.n
        rows = log_poisson(value, self.mean / total[..., None])
        if self._log_shortfall is not None:
            rows += value * self._log_shortfall
        given_total = rows.sum(axis=-1) - log_poisson(self.n, self.n)
        given_total = with_value(jnp.minimum(given_total, 0), given_total)  # against rounding
        return given_total + (penalty(invalid, np.nan) + penalty(wrong_total, -np.inf))

    @property
    def total_axes(self) -> tuple[int, ...]:
        return (-1,)

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.multinomial(
            key, jnp.broadcast_to(self.n, shape[:-1]), jnp.broadcast_to(self.probs, shape)
        )
