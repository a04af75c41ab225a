"""The bands about a fitted curve. They hold only values that the distribution can take."""

import contextlib

import jax
import numpy as np
from scipy import special, stats

from jaxmle.display.contents import Band
from jaxmle.distributions import (
    Binomial,
    Distribution,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
)
from jaxmle.distributions.discrete import Counts

TAILS = special.ndtr([-1.0, 1.0])
CENTRAL = "central 68% of values"
MOST_QUANTILES = 5000  # rows; a quantile without a closed form takes a search for each


def of_the_mean(distribution: Distribution, mean: np.ndarray, error: np.ndarray) -> Band:
    """One error of the fitted centre."""
    low, high = _support(distribution)
    return Band("1σ confidence", np.maximum(mean - error, low), np.minimum(mean + error, high))


def of_new_values(
    distribution: Distribution, mean: np.ndarray, error: np.ndarray, scatter: np.ndarray
) -> Band:
    """Where new values would fall. For normal values that allows for the error of the fit too."""
    if isinstance(distribution, Normal | MultivariateNormal):
        reach = np.hypot(error, scatter)
        return Band("1σ prediction", mean - reach, mean + reach)
    if isinstance(distribution, Counts | NegativeBinomial | Binomial):
        return of_counts(mean, scatter**2)
    # Not every distribution has a cdf.
    with contextlib.suppress(ValueError):
        if mean.size <= MOST_QUANTILES and not distribution.event_shape:
            ends = _quantile(distribution, TAILS.reshape(2, *[1] * mean.ndim))
            return Band(CENTRAL, *np.broadcast_to(ends, (2, *mean.shape)))
    low, high = _support(distribution)
    return Band("1σ of values", np.maximum(mean - scatter, low), np.minimum(mean + scatter, high))


def of_counts(mean: np.ndarray, variance: np.ndarray) -> Band:
    """From whichever of the binomial, the Poisson and the negative binomial has these moments."""
    tails = TAILS.reshape(2, *[1] * mean.ndim)
    with np.errstate(all="ignore"):
        ratio = variance / mean
        ends = stats.poisson.ppf(tails, np.maximum(mean, 1e-300))
        if (narrow := ratio < 1 - 1e-6).any():
            trials = np.round(mean / (1 - ratio))
            ends = np.where(narrow, stats.binom.ppf(tails, trials, 1 - ratio), ends)
        if (wide := ratio > 1 + 1e-6).any():
            ends = np.where(wide, stats.nbinom.ppf(tails, mean / (ratio - 1), 1 / ratio), ends)
    return Band(CENTRAL, *ends)


@jax.jit
def _quantile(distribution: Distribution, probability: np.ndarray) -> jax.Array:
    return distribution.quantile(probability)


def _support(distribution: Distribution) -> tuple[np.ndarray, np.ndarray]:
    low, high = distribution.support
    if isinstance(distribution, Binomial):
        return np.asarray(low), np.asarray(distribution.n)
    with contextlib.suppress(ValueError):
        low = 0.0 if distribution.discrete else low
    # A uniform or a truncated distribution has ends of its own.
    return (
        np.asarray(getattr(distribution, "low", low)),
        np.asarray(getattr(distribution, "high", high)),
    )
