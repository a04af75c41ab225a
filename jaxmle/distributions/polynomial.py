"""A polynomial density, the usual smooth background under a peak."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Ends, Family
from jaxmle.distributions.combinators import added, split
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.special import Tails, from_smaller
from jaxmle.distributions.validity import nan_unless

GRID = 128  # points for each coefficient, at which the polynomial must not be negative


class Bernstein(Family):
    """A polynomial in Bernstein's basis, normalised from `low` to `high`.

    With t = (x - low) / (high - low), the density is in proportion to
    Σ coefficients[k] C(n, k) t^k (1 - t)^(n - k). Their common factor has no effect, so fix one.

    Args:
        coefficients: The n + 1 of a polynomial of degree n, as a list or along a last axis. Some
            may be negative, but a fit is not `ok` if that makes the density negative anywhere.
        low: The least value.
        high: The greatest value.

    Raises:
        ValueError: If there are no coefficients.

    Example:
        >>> print(f"{jm.distributions.Bernstein([0, 1], 0, 3).mean:.2f}")
        2.00
    """

    parameters = ("coefficients", "low", "high")

    def __init__(self, coefficients: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        self.coefficients, self.low, self.high = split(coefficients), as_float(low), as_float(high)
        if not self.coefficients:
            raise ValueError("Bernstein needs at least one coefficient.")

    @property
    def valid(self) -> Array:
        return (self.high > self.low) & (added(self.coefficients) > 0)

    @property
    def ends(self) -> Ends:
        return self.low, (self.low + self.high) / 2, self.high

    def _shares(self) -> list[Array]:
        """Every basis polynomial has the same area, so these are their probabilities."""
        inverse = 1 / added(self.coefficients)
        return [coefficient * inverse for coefficient in self.coefficients]

    def _at(self, x: Array, coefficients: Sequence[Array]) -> Array:
        # Each distance is taken from its own end, where it keeps its digits.
        inverse = 1 / (self.high - self.low)
        return _polynomial(coefficients, (x - self.low) * inverse, (self.high - x) * inverse)

    def _nan_if_negative(self) -> Array:
        """The data alone do not keep the polynomial positive where there are none."""
        shares = [lax.stop_gradient(share)[..., None] for share in self._shares()]
        t = jnp.linspace(0, 1, GRID * len(shares))
        dips = _polynomial(shares, t, 1 - t) < -(jnp.finfo(t.dtype).eps ** 0.5)
        return nan_unless(~dips, "NEGATIVE")

    def _log_density(self, x: Array) -> Array:
        log_unit = math.log(len(self.coefficients)) - jnp.log(self.high - self.low)
        return _log(self._at(x, self._shares())) + (log_unit + self._nan_if_negative())

    def _tails(self, x: Array) -> Tails:
        # The integral has one degree more, and the running sums as its coefficients.
        shares = self._shares()
        zero = jnp.zeros_like(shares[0])
        rising = list(itertools.accumulate(shares, initial=zero))
        falling = list(itertools.accumulate(shares[::-1], initial=zero))[::-1]
        below, above = from_smaller(_log(self._at(x, rising)), _log(self._at(x, falling)))
        invalid = self._nan_if_negative()
        return below + invalid, above + invalid

    def _moment(self, order: int) -> Array:
        """The mean of a power of t. Basis polynomial k is the density Beta(k + 1, n - k + 1)."""
        size = len(self.coefficients)
        parts = (share * math.perm(k + order, order) for k, share in enumerate(self._shares()))
        return added(parts) / math.perm(size + order, order)

    @property
    def mean(self) -> Array:
        return self.low + (self.high - self.low) * self._moment(1)

    @property
    def variance(self) -> Array:
        return (self.high - self.low) ** 2 * (self._moment(2) - self._moment(1) ** 2)

    def landmarks(self, place: Array) -> list[Array]:
        return [self.low + (self.high - self.low) * place]


def _polynomial(coefficients: Sequence[Array], t: Array, rest: Array) -> Array:
    """Whole powers keep the derivatives finite at both ends. `rest` is 1 - t."""
    n = len(coefficients) - 1
    basis = (float(math.comb(n, k)) * t**k * rest ** (n - k) for k in range(n + 1))
    return added(c * term for c, term in zip(coefficients, basis, strict=True))


def _log(x: Array) -> Array:
    """With finite derivatives at zero, where another component of a mixture may take over."""
    return jnp.where(x == 0, -np.inf, jnp.log(jnp.where(x == 0, 1, x)))
