"""Distributions of the counts in a histogram."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Shape
from jaxmle.distributions.combinators import Extended, Sum, added, split
from jaxmle.distributions.discrete import (
    Counts,
    draw_negative_binomial,
    draw_poisson,
    poisson_information,
)
from jaxmle.distributions.gamma import log_poisson, log_rescaled_poisson
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.multivariate import DistributionLike, as_distribution
from jaxmle.distributions.negativity import nan_if_negative
from jaxmle.distributions.special import Ratio, penalty


class Histogram(Counts):
    """`parts` are the expected counts of each component, or their shares if the total is fixed."""

    parts: tuple[Array, ...]
    edges: tuple[Array, ...] = ()

    @property
    def mean(self) -> Array:
        return added(self.parts)

    @property
    def batch_shape(self) -> Shape:
        return self.parts[0].shape

    def _checked(self, value: ArrayLike) -> Array:
        value, bins = as_float(value), self.batch_shape
        if value.shape[-len(bins) :] != bins:
            raise ValueError(
                f"{type(self).__name__} has bins of shape {bins}, but the counts have shape "
                f"{value.shape}. There must be one more edge than there are counts along each "
                "axis."
            )
        return value


class Binned(Histogram):
    """The counts of a histogram, from the exact integral of a distribution over each bin.

    Args:
        distribution: It is normalised over the range of the edges, and so is each component
            of an `Extended`. For two dimensions: a `MultivariateNormal`, a pair of
            distributions, one for each axis, or a `Mixture` or `Extended` of those.
        edges: As from `numpy.histogram`, or a pair as from `numpy.histogram2d`.
        total: The expected total count. With it, or with an `Extended`, the counts are
            Poisson. Without, they are multinomial, given their sum.

    Raises:
        ValueError: If `edges` are not one or two rows of numbers, or an `Extended` is given a
            `total`.

    Example:
        >>> jd = jm.distributions
        >>> print(f"{jd.Binned(jd.Uniform(0, 4), [0, 1, 4], total=100).mean[0]:.3f}")
        25.000
    """

    parameters = ("parts", "edges", "total")

    def __init__(
        self, distribution: DistributionLike, edges: ArrayLike, total: ArrayLike | None = None
    ) -> None:
        whole, self.edges = as_distribution(distribution), _axes(edges)
        self.total = None if total is None else as_float(total)
        components = whole.components if isinstance(whole, Sum) else (whole,)
        masses = [part.bin_masses(self.edges) for part in components]
        invalid = added(penalty(~jnp.all(jnp.diff(axis) > 0), np.nan) for axis in self.edges)

        # Each component is its masses times a factor.
        if isinstance(whole, Extended):
            if total is not None:
                raise ValueError("An Extended has its total in its yields; leave out `total`.")
            self.total = whole.total
            factors = [a / mass.sum() for a, mass in zip(whole.amounts, masses, strict=True)]
            low, high = (jnp.stack([a[i] for a in self.edges]).squeeze() for i in (0, -1))
            invalid += nan_if_negative(factors, components, (low, high))
        else:
            shares = whole.shares if isinstance(whole, Sum) else [jnp.ones(())]
            inside = added(share * mass.sum() for share, mass in zip(shares, masses, strict=True))
            unit = (1 if self.total is None else self.total) / inside
            factors = [share * unit for share in shares]
        self.parts = tuple((f + invalid) * mass for f, mass in zip(factors, masses, strict=True))

    def _totals(self, value: Array) -> Array:
        return value.sum(axis=tuple(range(-len(self.edges), 0)), keepdims=True)

    def expected(self, value: Array) -> Array:
        return super().expected(value) * (self._totals(value) if self.total is None else 1)

    @property
    def total_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.edges), 0)) if self.total is None else ()

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean if self.total is None else 1)

    def log_prob(self, value: ArrayLike) -> Array:
        value = self._checked(value)
        rows, totals = log_poisson(value, self.expected(value)), self._totals(value)
        return (
            rows if self.total is not None else rows - log_poisson(totals, totals) / self.mean.size
        )

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        return poisson_information(self.expected(value))

    def draw(self, key: Array, shape: Shape) -> Array:
        if self.total is None:
            raise ValueError("A Binned without a `total` does not know how many values to draw.")
        return draw_poisson(key, jnp.broadcast_to(self.mean, shape))

    def redraw(self, key: Array, value: Array) -> Array:
        if self.total is not None:
            return self.draw(key, value.shape)
        totals = jnp.round(self._totals(value)).ravel()
        shares = jnp.broadcast_to(self.mean.ravel(), (len(totals), self.mean.size))
        return jax.random.multinomial(key, totals, shares).reshape(value.shape)


def _axes(edges: ArrayLike) -> tuple[Array, ...]:
    """The edges along each dimension. Those of two dimensions may differ in length."""
    if isinstance(edges, tuple | list) and edges and as_float(edges[0]).ndim:
        axes = tuple(map(as_float, edges))
    else:
        array = as_float(edges)
        axes = tuple(array) if array.ndim > 1 else (array,)
    if any(axis.ndim != 1 or len(axis) < 2 for axis in axes):
        raise ValueError("`edges` must be a row of two or more numbers, or a pair of such rows.")
    return axes


class Template(Histogram):
    """Counts that are a sum of histogram shapes, each known only from a finite sample.

    Each bin has one nuisance factor for that uncertainty, maximised out in closed form: the
    Barlow-Beeston likelihood as approximated by Dembinski and Abdelmotteleb (2022). A bin in
    which every histogram is empty expects no events, so a count there is impossible.

    Args:
        yields: The expected count from each histogram.
        histograms: Their counts, or their sums of weights.
        variances: For weighted histograms, their sums of squared weights. Zeros stand for a
            shape that is known exactly.

    Raises:
        ValueError: If there is not one yield for each histogram, or their shapes differ.

    Example:
        >>> print(f"{jm.distributions.Template([10, 20], [[1, 1], [3, 1]]).mean[0]:.3f}")
        20.000
    """

    parameters = ("parts", "spread")
    impossible_advice = (
        "A Template expects no events in a bin where all its histograms are empty: merge such "
        "bins with their neighbours, cut them from the counts and the histograms, or add a "
        "histogram that covers them."
    )

    def __init__(
        self,
        yields: ArrayLike,
        histograms: Sequence[ArrayLike],
        variances: Sequence[ArrayLike] | None = None,
    ) -> None:
        amounts = split(yields)
        shapes = [as_float(histogram) for histogram in histograms]
        spreads = shapes if variances is None else [as_float(variance) for variance in variances]
        if (
            not len(amounts) == len(shapes) == len(spreads)
            or len({a.shape for a in shapes + spreads}) > 1
        ):
            raise ValueError(
                f"Template needs one yield for each histogram, and histograms of one shape; got "
                f"{len(amounts)} yields and shapes {[a.shape for a in shapes]}."
            )
        scales = [amount / shape.sum() for amount, shape in zip(amounts, shapes, strict=True)]
        self.parts = tuple(scale * shape for scale, shape in zip(scales, shapes, strict=True))
        # The variance of each expected count.
        self.spread = added(scale**2 * own for scale, own in zip(scales, spreads, strict=True))

    @property
    def variance(self) -> Array:
        return self.mean + self.spread

    def _alpha(self) -> Ratio:
        """The relative variance of each expected count."""
        square = self.mean**2
        return Ratio.of(jnp.where(square == 0, 0, self.spread), jnp.where(square == 0, 1, square))

    def log_prob(self, value: ArrayLike) -> Array:
        rows = log_rescaled_poisson(self._checked(value), self.mean, self._alpha())
        return rows + penalty((self.mean < 0) | ~(self.spread >= 0), np.nan)

    def deviance(self, value: Array) -> Array:
        return 2 * (log_poisson(value, value) - self.log_prob(value))

    def draw(self, key: Array, shape: Shape) -> Array:
        """With the uncertainty of the histograms."""
        return draw_negative_binomial(key, self.mean, jnp.divide(*self._alpha()), shape)
