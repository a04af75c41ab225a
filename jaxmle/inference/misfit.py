"""How far each term's values are from its distribution: the statistics that `goodness` judges."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions import Binomial, Multinomial, MultivariateNormal, Normal
from jaxmle.distributions.discrete import Counts
from jaxmle.distributions.paired import AroundCurve
from jaxmle.ir import derivatives
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.terms import Term
from jaxmle.objective import information
from jaxmle.objective.objective import Objective

CHI2, DEVIANCE, PEARSON, SHAPE = "χ²", "deviance", "Pearson's χ²", "Anderson-Darling"
_KNOWN_ERRORS = {
    Normal: ["scale"],
    MultivariateNormal: ["factor"],
    AroundCurve: ["x_error", "y_error"],
}
LOWEST, HIGHEST, STEP = -30.0, 5.0, 0.02  # the logarithms of the means in the table of moments


class Sums(NamedTuple):
    """A χ² or a deviance, and its moments if the model is right and no parameter is fitted."""

    statistic: Any
    count: Any  # of independent values
    mean: Any
    variance: Any
    departure: Any  # the sum, over the bins, of how far those are from the moments of a χ²
    absorbed: Any = 0.0  # the variance that goes into the fitted parameters
    leverage: Any = 0.0  # this term's share of those


def kind_of(likelihood: Likelihood, term: Term) -> str | None:
    """The statistic that suits a term without simulation, if there is one."""
    variables = term.distribution(term.parameters)
    if isinstance(variables, Counts | Binomial):
        return DEVIANCE
    names = _KNOWN_ERRORS.get(type(variables))
    moving = likelihood.moving
    return CHI2 if names and moving.isdisjoint(getattr(variables, name) for name in names) else None


@dataclasses.dataclass(frozen=True)
class Moments:
    """`Sums` for each term. `apart` adds each term's leverage."""

    apart: bool

    def __call__(self, objective: Objective, x: Array, covariance: Array) -> list[Sums]:
        terms = [term for term in objective.likelihood.terms if term.observations]
        found = [_sums(objective, x, term) for term in terms]
        if any(kind_of(objective.likelihood, term) == DEVIANCE for term in terms):

            def mean(x: Array) -> Any:
                return sum(_sums(objective, x, term).mean for term in terms)

            slope = derivatives.gradient(mean, x)
            slope = jnp.where(jnp.diag(covariance) > 0, slope, 0)
            found[0] = found[0]._replace(absorbed=found[0].absorbed + slope @ covariance @ slope)
        eye = jnp.eye(len(x), dtype=x.dtype)
        for i, term in enumerate(terms if self.apart else []):
            own = information.of_terms(objective, x, eye, functools.partial(_is_named, term.name))
            found[i] = found[i]._replace(
                leverage=jnp.where(covariance == 0, 0, own * covariance).sum()
            )
        return found


def _is_named(name: str | None, term: Term) -> bool:
    return term.name == name


def _sums(objective: Objective, x: Array, term: Term) -> Sums:
    (value, distribution) = objective.observed(x, term)
    times = _frequencies(objective, x, term)

    def total(array: Array) -> Array:
        return jnp.sum(array * times.reshape(times.shape + (1,) * (array.ndim - times.ndim)))

    if kind_of(objective.likelihood, term) == CHI2:
        squares = distribution.standardised(value) ** 2  # type: ignore[attr-defined]
        count = total(jnp.ones_like(squares)) / (2 if isinstance(distribution, AroundCurve) else 1)
        return Sums(total(squares), count, count, 2 * count, 0 * count)

    value, counts = _as_counts(value, distribution)
    expected = counts.expected(value)
    mean, variance, slope = _moments(expected)
    departure = total(jnp.where(expected > 0, jnp.abs(mean - 1) + jnp.abs(variance - 2) / 4, 0))
    sums = Sums(
        total(counts.deviance(value)), total(expected > 0), total(mean), total(variance), departure
    )
    if not counts.total_axes:
        return sums
    # A fixed total acts like a fitted parameter.
    totals, slopes = (a.sum(counts.total_axes, keepdims=True) for a in (expected, slope))
    lost = total(jnp.broadcast_to(totals > 0, value.shape)) * totals.size / value.size
    taken = total(expected * (slopes / jnp.where(totals > 0, totals, 1)) ** 2)
    return sums._replace(
        count=sums.count - lost,
        mean=sums.mean - lost,
        variance=sums.variance - 2 * lost,
        absorbed=taken,
    )


def _as_counts(value: Array, distribution: Any) -> tuple[Array, Counts]:
    if not isinstance(distribution, Binomial):
        return jnp.broadcast_to(value, distribution.full_shape(value)), distribution
    hits, n, chance = jnp.broadcast_arrays(value, distribution.n, distribution.probs)
    return jnp.stack([hits, n - hits], axis=-1), Multinomial(
        n, jnp.stack([chance, 1 - chance], axis=-1)
    )


def _frequencies(objective: Objective, x: Array, term: Term) -> Array:
    return (
        jnp.ones(())
        if term.frequency is None
        else objective.evaluate(x, [term.frequency])[term.frequency]
    )


@functools.cache
def _table() -> np.ndarray:
    """The mean and the variance of a Poisson bin's deviance, by the logarithm of its mean."""
    mean = np.exp(np.arange(LOWEST, HIGHEST + STEP, STEP))[:, None]
    count = np.arange(260.0)
    log_count = np.log(np.maximum(count, 1))
    chance = np.exp(count * np.log(mean) - mean - log_count.cumsum())
    deviance = 2 * (mean - count + count * (log_count - np.log(mean)))
    first = (chance * deviance).sum(axis=1)
    return np.stack([first, (chance * deviance**2).sum(axis=1) - first**2])


def _moments(expected: Array) -> tuple[Array, Array, Array]:
    """The mean and the variance of a bin's deviance, and the mean's slope in log(expected)."""
    table = jnp.asarray(_table(), expected.dtype)
    (low, high) = np.exp([LOWEST, HIGHEST - 2 * STEP]).tolist()
    place = (jnp.log(jnp.clip(expected, low, high)) - LOWEST) / STEP
    index = jax.lax.stop_gradient(place).astype(np.int32)
    here, rise = table[:, index], table[:, index + 1] - table[:, index]
    (mean, variance) = here + (place - index) * rise
    large = 1 / (6 * jnp.maximum(expected, high))
    beyond = expected > high
    return (
        jnp.where(beyond, 1 + large, mean),
        jnp.where(beyond, 2 + 4 * large, variance),
        jnp.where(beyond, -large, rise[0] / STEP),
    )


def name_of(likelihood: Likelihood, term: Term) -> str:
    """The statistic that `probes` reports for a term."""
    discrete = term.distribution(term.parameters).discrete
    return kind_of(likelihood, term) or (PEARSON if discrete else SHAPE)


def probes(objective: Objective, x: Array) -> list[tuple[Array, Array]]:
    """For each term, the statistic to report, and those to compare with toys."""
    return [_probes(objective, x, term) for term in objective.likelihood.terms if term.observations]


def _probes(objective: Objective, x: Array, term: Term) -> tuple[Array, Array]:
    (value, distribution) = objective.observed(x, term)
    kind = kind_of(objective.likelihood, term)
    times = _frequencies(objective, x, term)
    if kind is not None:
        sums = _sums(objective, x, term)
        # Low counts tie a deviance to the fitted means. Centred, it is nearly free of them.
        centred = sums.statistic - sums.mean
        if not isinstance(distribution, Binomial):
            return sums.statistic, centred[None]
        statistic, residuals = sums.statistic, value - distribution.mean
        first = centred
    elif isinstance(distribution, MultivariateNormal):
        statistic = _anderson_darling(
            *Normal().log_tails(distribution.standardised(value)), times[..., None]
        )
        return statistic, statistic[None]
    elif distribution.discrete:
        residuals = (value - distribution.mean) / jnp.sqrt(distribution.variance)
        first = statistic = jnp.sum(times * residuals**2)
    else:
        below, above = distribution.log_tails(value)
        first = statistic = _anderson_darling(below, above, times)
        residuals = jnp.exp(below) - 0.5
    if not distribution.batch_shape:
        return statistic, first[None]
    # A wrong curve leaves runs of residuals, when they are ordered by what the model expects.
    centre = (
        distribution.log_tails(value.mean())[1] if not distribution.discrete else distribution.mean
    )
    order = jnp.argsort(jnp.broadcast_to(centre, residuals.shape).ravel())
    runs = jnp.cumsum((times * residuals).ravel()[order])
    return statistic, jnp.stack([first, jnp.mean(runs**2)])


def _anderson_darling(below: Array, above: Array, times: Array) -> Array:
    """n ∫ (empirical cdf - u)² / (u (1 - u)) du, from the logarithms of each value's tails."""
    order = jnp.argsort((below - above).ravel())
    below, above, times = (
        jnp.maximum(a, -700).ravel()[order] for a in jnp.broadcast_arrays(below, above, times)
    )
    count = jnp.maximum(times.sum(), 1)
    middle = (jnp.cumsum(times) - times / 2) / count
    return -count - 2 * jnp.sum(times * (middle * below + (1 - middle) * above))
