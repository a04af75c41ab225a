"""Distributions made of others. They nest."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Distribution, Shape
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.multivariate import DistributionLike, Product, as_distribution
from jaxmle.distributions.negativity import nan_if_negative
from jaxmle.distributions.special import Tails, between, from_smaller, log_weighted_sum, penalty


def split(amounts: ArrayLike) -> tuple[Array, ...]:
    """One array for each component, from a list or from the last axis of an array."""
    if isinstance(amounts, tuple | list):
        return tuple(map(as_float, amounts))
    return tuple(jnp.unstack(jnp.atleast_1d(as_float(amounts)), axis=-1))


def added(arrays: Iterable[Array]) -> Array:
    """Their sum, without the needless first term of Python's `sum`."""
    return functools.reduce(jnp.add, arrays)


def _inner(given: DistributionLike, outer: str) -> Distribution:
    distribution = as_distribution(given)
    if not distribution.has_fixed_size:
        raise TypeError(f"{outer} cannot hold an Extended; put the {outer} inside the Extended.")
    return distribution


class Sum(Distribution):
    """Components, each with a share of the probability."""

    parameters = ("amounts", "components")
    amounts: tuple[Array, ...]
    components: tuple[Distribution, ...]

    def _combine(
        self, amounts: Sequence[Array], components: Sequence[DistributionLike], word: str
    ) -> None:
        name = type(self).__name__
        if not isinstance(components, tuple | list) or len(amounts) != len(components):
            raise ValueError(
                f"{name} needs a list of components and one of its {word} for each; got "
                f"{len(amounts)} {word}."
            )
        self.amounts = tuple(amounts)
        self.components = tuple(_inner(c, name) for c in components)

    @property
    def total(self) -> Array:
        """The sum of the weights or yields."""
        return added(self.amounts)

    @property
    def shares(self) -> list[Array]:
        """Each component's part of the total."""
        inverse = 1 / self.total + penalty(~self.valid, np.nan)
        return [amount * inverse for amount in self.amounts]

    @property
    def valid(self) -> Array:
        """Whether the weights or yields are allowed."""
        return self.total > 0

    @property
    def discrete(self) -> bool:
        return all(component.discrete for component in self.components)

    @property
    def event_shape(self) -> Shape:
        return self.components[0].event_shape

    def _averaged(self, of: Callable[[Distribution], Array]) -> Array:
        shares = (
            share.reshape(share.shape + (1,) * len(self.event_shape)) for share in self.shares
        )
        return added(share * of(part) for share, part in zip(shares, self.components, strict=True))

    @property
    def mean(self) -> Array:
        return self._averaged(lambda part: part.mean)

    @property
    def variance(self) -> Array:
        mean = self.mean
        return self._averaged(lambda part: part.variance + (part.mean - mean) ** 2)

    def log_tails(self, value: Array) -> Tails:
        belows, aboves = zip(*(part.log_tails(value) for part in self.components), strict=True)
        below, above = (log_weighted_sum(self.shares, logs) for logs in (belows, aboves))
        return from_smaller(below, above)

    def marginal_tails(self, value: Array) -> Tails:
        shares = [jnp.expand_dims(s, range(-len(self.event_shape), 0)) for s in self.shares]
        sides = zip(*(part.marginal_tails(value) for part in self.components), strict=True)
        return from_smaller(*(log_weighted_sum(shares, logs) for logs in sides))

    def landmarks(self, place: Array) -> list[Array]:
        return [path for part in self.components for path in part.landmarks(place)]

    def bin_masses(self, edges: Sequence[Array]) -> Array:
        pairs = zip(self.shares, self.components, strict=True)
        return added(share * part.bin_masses(edges) for share, part in pairs)

    def draw(self, key: Array, shape: Shape) -> Array:
        first, *keys = jax.random.split(key, len(self.components) + 1)
        rank = len(self.event_shape)
        left = jax.random.uniform(first, shape[: len(shape) - rank])
        drawn = jnp.zeros(shape)
        for share, part, own in zip(self.shares, self.components, keys, strict=True):
            drawn = jnp.where(
                (left >= 0).reshape(left.shape + (1,) * rank), part.draw(own, shape), drawn
            )
            left -= share
        return drawn

    def general_nodes(self) -> tuple[Array, Array]:
        """Those of all components."""
        values, weights, batch = [], [], self.batch_shape
        for share, part in zip(self.shares, self.components, strict=True):
            if part.event_shape and not isinstance(part, Product | Sum):
                raise ValueError("Expectations are not available for a mixture of vectors; bin it.")
            own_values, own_weights = part.general_nodes()
            new_axes, shape = range(1, len(batch) + 2 - own_weights.ndim), (len(own_values), *batch)
            own_values = jnp.expand_dims(own_values, new_axes)
            values.append(jnp.broadcast_to(own_values, shape + part.event_shape))
            weights.append(share * jnp.broadcast_to(jnp.expand_dims(own_weights, new_axes), shape))
        return jnp.concatenate(values), jnp.concatenate(weights)


class Mixture(Sum):
    """Each value comes from one of the `components`, with chances in proportion to `weights`.

    Args:
        weights: None may be negative. With one too few, the last component takes what the others
            leave of 1.
        components: A list of distributions.

    Raises:
        ValueError: If the number of weights does not suit the components.
        TypeError: If a component is an `Extended`.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.Mixture([0.25], [jd.Normal(0, 1), jd.Normal(4, 1)]).mean:.3f}")
        3.000
    """

    def __init__(self, weights: ArrayLike, components: Sequence[DistributionLike]) -> None:
        amounts = split(weights)
        if isinstance(components, tuple | list) and len(amounts) == len(components) - 1:
            amounts += (1 - added(amounts),)
        self._combine(amounts, components, "weights")

    @property
    def valid(self) -> Array:
        return functools.reduce(jnp.logical_and, [a >= 0 for a in self.amounts], self.total > 0)

    def log_prob(self, value: ArrayLike) -> Array:
        return log_weighted_sum(
            self.shares, [part.log_prob(as_float(value)) for part in self.components]
        )


class Extended(Sum):
    """A sample whose size is Poisson too: on average `yields[i]` values from `components[i]`.

    W is Σ log(Σ yield × density) - Σ yield. A yield may be negative, but a fit is not `ok` if that
    makes the density negative anywhere, whether or not a value lies there.

    Args:
        yields: One number for each component.
        components: A list of distributions.

    Raises:
        ValueError: If there is not one single number for each component.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.Extended([10, 90], [jd.Normal(5, 1), jd.Uniform(0, 10)]).total:.3f}")
        100.000
    """

    has_fixed_size = False

    def __init__(self, yields: ArrayLike, components: Sequence[DistributionLike]) -> None:
        self._combine(split(yields), components, "yields")
        if any(amount.shape for amount in self.amounts):
            raise ValueError("Each of the `yields` of an Extended must be a single number.")

    def _log_intensity(self, value: Array) -> Array:
        return log_weighted_sum(self.amounts, [part.log_prob(value) for part in self.components])

    def log_prob_parts(self, value: Array) -> tuple[Array, Array]:
        invalid = penalty(self.total < 0, np.nan) + nan_if_negative(self.amounts, self.components)
        return self._log_intensity(value), invalid - self.total

    def log_prob(self, value: ArrayLike) -> Array:
        """Each value bears an equal part of the Poisson term, so that the sum is W."""
        rows, rest = self.log_prob_parts(as_float(value))
        return rows + rest / rows.size

    def draw(self, key: Array, shape: Shape) -> Array:
        plain = functools.partial(Sum.draw, self, shape=shape)
        if self.event_shape:
            return plain(key)
        negative = functools.reduce(jnp.logical_or, [amount < 0 for amount in self.amounts])
        return lax.cond(
            negative, functools.partial(Distribution.draw, self, shape=shape), plain, key
        )

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        if self.batch_shape:
            raise ValueError("An Extended whose shapes differ by row has no expected information.")
        return self.total * self.expectation(other._log_intensity) - other.total


class Truncated(Distribution):
    """A distribution of which only values from `low` to `high` are seen, both included.

    Args:
        distribution: The distribution of all values. In an `Extended`, each yield then counts those
            that are seen.
        low: The least value that is seen, or None for no limit. It may differ by row. For a
            `Product` it has an element for each factor.
        high: The greatest value that is seen.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.Truncated(jd.Uniform(0, 10), low=6).cdf(7):.3f}")
        0.250
    """

    parameters = ("distribution", "low", "high")

    def __new__(
        cls,
        distribution: DistributionLike = (),
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> Any:
        if isinstance(distribution, Extended):
            parts = [Truncated(part, low, high) for part in distribution.components]
            return Extended(distribution.amounts, parts)
        if isinstance(distribution, Product):
            count = len(distribution.components)
            lows, highs = ([None] * count if end is None else split(end) for end in (low, high))
            if not len(lows) == len(highs) == count:
                raise ValueError("The limits of a Product need one element for each factor.")
            return Product(list(map(Truncated, distribution.components, lows, highs, strict=True)))
        return super().__new__(cls)

    def __init__(
        self,
        distribution: DistributionLike,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.distribution = as_distribution(distribution)
        self.low = as_float(-np.inf if low is None else low)
        self.high = as_float(np.inf if high is None else high)

    @property
    def discrete(self) -> bool:
        return self.distribution.discrete

    def _cut(self) -> tuple[Tails, Tails, Array]:
        """The tails of the whole distribution at both limits, and the log-probability between."""
        ends = self.distribution.log_tails_before(self.low), self.distribution.log_tails(self.high)
        inside = between(*ends)
        return *ends, inside + penalty(~(inside > -np.inf), np.nan)

    def log_prob(self, value: ArrayLike) -> Array:
        value = as_float(value)
        outside = penalty((value < self.low) | (value > self.high), -np.inf)
        return self.distribution.log_prob(value) - self._cut()[2] + outside

    def log_tails(self, value: Array) -> Tails:
        (low, high, inside), here = self._cut(), self.distribution.log_tails(value)
        below = jnp.where(value < self.low, -np.inf, between(low, here)) - inside
        above = jnp.where(value > self.high, -np.inf, between(here, high)) - inside
        return from_smaller(below, above)

    def landmarks(self, place: Array) -> list[Array]:
        paths = [jnp.clip(path, self.low, self.high) for path in self.distribution.landmarks(place)]
        across = self.low + (self.high - self.low) * place
        return [*paths, jnp.where(jnp.isfinite(across), across, paths[0])]

    def invert(self, log_below: Array, log_above: Array) -> Array:
        low, high, inside = self._cut()
        below = jnp.logaddexp(low[0], log_below + inside)
        above = jnp.logaddexp(high[1], log_above + inside)
        found = self.distribution.invert(*from_smaller(below, above))
        return jnp.clip(found, jnp.ceil(self.low) if self.discrete else self.low, self.high)


class Censored(Distribution):
    """Some rows give only a limit.

    Args:
        distribution: Of the true values.
        left: True for the rows whose true value is at most the recorded one.
        right: True for the rows whose true value is above the recorded one.
        upper: For a row whose true value is above the recorded one and at most this, the
            other end. For any other row, NaN or the recorded value itself.

    Raises:
        TypeError: If `distribution` is an `Extended`.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.Censored(jd.Exponential(2), right=True).log_prob(6):.3f}")
        -3.000
    """

    parameters = ("distribution", "left", "right", "upper")

    def __init__(
        self,
        distribution: DistributionLike,
        left: ArrayLike | None = None,
        right: ArrayLike | None = None,
        upper: ArrayLike | None = None,
    ) -> None:
        self.distribution = _inner(distribution, "Censored")
        self.left, self.right, self.upper = (
            None if a is None else as_float(a) for a in (left, right, upper)
        )

    @property
    def discrete(self) -> bool:
        return self.distribution.discrete

    @property
    def mean(self) -> Array:
        return self.distribution.mean

    @property
    def variance(self) -> Array:
        return self.distribution.variance

    def limits(self, value: Array) -> tuple[Array, Array]:
        """The ends of the range that each true value lies in. They are equal where it is known."""
        high = value if self.upper is None else jnp.where(jnp.isnan(self.upper), value, self.upper)
        left, right = (False if mask is None else mask != 0 for mask in (self.left, self.right))
        low = jnp.where(left, -np.inf, value)
        return low, jnp.where(right, np.inf, jnp.where(left, value, high))

    def log_prob(self, value: ArrayLike) -> Array:
        value, inner = as_float(value), self.distribution
        low, high = self.limits(value)
        if self.upper is None:
            below, above = inner.log_tails(value)
            hidden = above if self.left is None else below
            if self.left is not None and self.right is not None:
                hidden = jnp.where(low < value, below, above)
        else:
            hidden = inner.log_mass(low, high)
        senseless = (high < low) | ((low == -np.inf) & (high == np.inf) & jnp.isfinite(value))
        for mask in (mask for mask in (self.left, self.right) if mask is not None):
            senseless |= (mask != 0) & (mask != 1)
        return jnp.where(low == high, inner.log_prob(value), hidden) + penalty(senseless, np.nan)

    def log_tails(self, value: Array) -> Tails:
        return self.distribution.log_tails(value)

    def landmarks(self, place: Array) -> list[Array]:
        return self.distribution.landmarks(place)

    def draw(self, key: Array, shape: Shape) -> Array:
        """The true values, uncensored."""
        return self.distribution.draw(key, shape)

    def redraw(self, key: Array, value: Array) -> Array:
        raise ValueError(
            "Censored rows cannot be simulated without knowing how they came to be censored."
        )

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        raise ValueError(
            "Censored rows have no expected information without knowing how they came to be "
            "censored."
        )
