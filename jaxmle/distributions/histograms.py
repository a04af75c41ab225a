"""Distributions of the counts in a histogram."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions.base import Shape, as_float, penalty
from jaxmle.distributions.combinators import Extended, Sum, added, split
from jaxmle.distributions.discrete import Counts, draw_poisson, log_poisson, poisson_information
from jaxmle.distributions.multivariate import as_distribution
from jaxmle.distributions.special import xlogy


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

    def _checked(self, value: Any) -> Array:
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
    """

    parameters = ("parts", "edges", "total")

    def __init__(self, distribution: Any, edges: Any, total: Any = None) -> None:
        distribution = as_distribution(distribution)
        several = isinstance(edges, tuple | list) and jnp.ndim(as_float(edges[0])) > 0
        self.edges = tuple(
            map(as_float, edges if several or jnp.ndim(as_float(edges)) > 1 else [edges])
        )
        if any(axis.ndim != 1 or len(axis) < 2 for axis in self.edges):
            raise ValueError(
                "`edges` must be a row of two or more numbers, or a pair of such rows."
            )
        if isinstance(distribution, Extended) and total is not None:
            raise ValueError("An Extended has its total in its yields; leave out `total`.")
        disordered = added(penalty(~jnp.all(jnp.diff(axis) > 0), np.nan) for axis in self.edges)

        pairs: Any = [(1.0, distribution)]
        if isinstance(distribution, Sum):
            amounts = (
                distribution.amounts if isinstance(distribution, Extended) else distribution.shares
            )
            pairs = zip(amounts, distribution.components, strict=True)
        masses = [(amount, part.bin_masses(self.edges)) for amount, part in pairs]
        if isinstance(distribution, Extended):
            self.total: Array | None = distribution.total
            factors = [amount / mass.sum() for amount, mass in masses]
        else:
            self.total = None if total is None else as_float(total)
            whole = added(amount * mass.sum() for amount, mass in masses)
            factors = [
                amount / whole * (1 if total is None else self.total) for amount, _ in masses
            ]
        self.parts = tuple(
            (f + disordered) * mass for f, (_, mass) in zip(factors, masses, strict=True)
        )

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

    def log_prob(self, value: Any) -> Array:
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


class Template(Histogram):
    """Counts that are a sum of histogram shapes, each known only from a finite sample.

    Each bin has one nuisance factor for that uncertainty, maximised out in closed form: the
    Barlow-Beeston likelihood as approximated by Dembinski and Abdelmotteleb (2022). A bin in
    which every histogram is empty says nothing about the yields, and is left out.

    Args:
        yields: The expected count from each histogram.
        histograms: Their counts, or their sums of weights.
        variances: For weighted histograms, their sums of squared weights.
    """

    parameters = ("parts", "spread")

    def __init__(
        self, yields: Any, histograms: Sequence[Any], variances: Sequence[Any] | None = None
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
        spread = added(scale**2 * spread for scale, spread in zip(scales, spreads, strict=True))
        # The variance of the expected count, or -1 in a bin that is left out.
        self.spread = jnp.where(added(spreads) > 0, spread, -1)

    @property
    def variance(self) -> Array:
        return self.mean + jnp.maximum(self.spread, 0)

    def _effective_count(self) -> Array:
        known = (self.spread > 0) & (self.mean != 0)
        return jnp.where(known, self.mean, 1) ** 2 / jnp.where(known, self.spread, 1)

    def log_prob(self, value: Any) -> Array:
        value, count = self._checked(value), self._effective_count()
        seen = jnp.where(self.spread < 0, 0 * value, value)
        factor = (seen + count) / (self.mean + count)
        rows = log_poisson(seen, factor * self.mean) + xlogy(count, factor) - count * (factor - 1)
        return rows + penalty(self.mean < 0, np.nan)

    def deviance(self, value: Array) -> Array:
        return jnp.where(self.spread < 0, 0, 2 * (log_poisson(value, value) - self.log_prob(value)))

    def draw(self, key: Array, shape: Shape) -> Array:
        """With the uncertainty of the histograms."""
        (first, second), count = jax.random.split(key), self._effective_count()
        return draw_poisson(second, self.mean / count * jax.random.gamma(first, count, shape))
