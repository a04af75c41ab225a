"""Distributions with more zeros than their family allows."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Distribution, Shape
from jaxmle.distributions.combinators import Mixture
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.multivariate import DistributionLike
from jaxmle.distributions.special import Tails, from_smaller, log_weighted_sum, penalty


class Zero(Distribution):
    """A value that is surely zero."""

    parameters = ()

    @property
    def discrete(self) -> bool:
        return True

    def log_prob(self, value: ArrayLike) -> Array:
        return penalty(as_float(value) != 0, -np.inf)

    def log_tails(self, value: Array) -> Tails:
        return penalty(value < 0, -np.inf), penalty(value >= 0, -np.inf)

    def landmarks(self, place: Array) -> list[Array]:
        return [jnp.zeros_like(place)]

    def draw(self, key: Array, shape: Shape) -> Array:
        return jnp.zeros(shape)

    def general_nodes(self) -> tuple[Array, Array]:
        return jnp.zeros(1), jnp.ones(1)


class ZeroInflated(Mixture):
    """A zero with the probability `probs`, and otherwise a value from `distribution`.

    Args:
        distribution: The distribution of one variable that gives the other values. Counts may
            be zero too. If it is continuous, every zero is an added one, as in a hurdle model.
        probs: The probability of an added zero, from 0 to 1. It may differ by row.

    Raises:
        TypeError: If `distribution` is one of vectors, or an `Extended`.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.ZeroInflated(jd.Poisson(4), probs=0.25).mean:.2f}")
        3.00
    """

    def __init__(self, distribution: DistributionLike, probs: ArrayLike) -> None:
        probs = as_float(probs)
        self._combine([probs, 1 - probs], [Zero(), distribution], "weights")
        if self.distribution.event_shape:
            raise TypeError("ZeroInflated needs a distribution of one variable, not of vectors.")

    @property
    def distribution(self) -> Distribution:
        """The distribution of the values that are not added zeros."""
        return self.components[1]

    @property
    def probs(self) -> Array:
        """The probability of an added zero."""
        return self.amounts[0]

    def log_prob(self, value: ArrayLike) -> Array:
        value = as_float(value)
        if self.discrete:
            return super().log_prob(value)
        # A density gives no probability to zero itself, and may have a pole there.
        others = self.distribution.log_prob(jnp.where(value == 0, 0.5, value))
        logs = [self.components[0].log_prob(value), jnp.where(value == 0, -np.inf, others)]
        return log_weighted_sum(self.shares, logs)

    def log_tails_before(self, value: Array) -> Tails:
        sides = zip(*(part.log_tails_before(value) for part in self.components), strict=True)
        return from_smaller(*(log_weighted_sum(self.shares, logs) for logs in sides))

    def invert(self, log_below: Array, log_above: Array) -> Array:
        found = super().invert(log_below, log_above)
        if self.discrete:
            return found
        zero = jnp.zeros_like(log_below)
        is_zero = (self.log_tails_before(zero)[0] < log_below) & (
            log_below <= self.log_tails(zero)[0]
        )
        return jnp.where(is_zero, 0, found)

    def __repr__(self) -> str:
        return f"ZeroInflated(distribution={self.distribution}, probs={self.probs})"
