"""Distributions of vectors, which lie along the last axis of a value."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions.base import Distribution, Shape
from jaxmle.distributions.continuous import Normal
from jaxmle.distributions.foreign import Foreign, HasLogProb
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.inversion import gauss_rule
from jaxmle.distributions.special import HALF_LOG_2PI, Tails
from jaxmle.distributions.validity import nan_unless

DistributionLike = HasLogProb | Sequence[HasLogProb]


def as_distribution(given: DistributionLike) -> Distribution:
    """What a combinator was given. A pair of distributions stands for independent coordinates."""
    if isinstance(given, Distribution):
        return given.real()
    if isinstance(given, Sequence) and given and not isinstance(given, str):
        return Product(given)
    if isinstance(given, Sequence) or not hasattr(given, "log_prob"):
        raise TypeError(
            f"Expected a distribution, such as Normal(loc, scale); got {type(given).__name__}."
        )
    return Foreign(given)


class MultivariateNormal(Distribution):
    """Correlated normal errors. A value is a vector, along the last axis.

    Args:
        loc: The mean vector, or one number for all coordinates.
        covariance: A symmetric, positive definite matrix. It may hold parameters.

    Raises:
        ValueError: If the shapes of `loc` and `covariance` do not go together.

    Example:
        >>> print(f"{jm.distributions.MultivariateNormal(0, [[4, 1], [1, 2]]).variance[0]:.3f}")
        4.000
    """

    parameters = ("loc", "factor")

    def __init__(self, loc: ArrayLike, covariance: ArrayLike) -> None:
        loc, covariance = as_float(loc), as_float(covariance)
        size = covariance.shape[-1:]
        if (
            covariance.ndim < 2
            or covariance.shape[-2:] != 2 * size
            or loc.shape[-1:] not in ((), (1,), size)
        ):
            raise ValueError(
                f"MultivariateNormal needs `loc` of shape (n,) and `covariance` of shape (n, n); "
                f"got {loc.shape} and {covariance.shape}."
            )
        spread = jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
        skew = jnp.abs(covariance - covariance.mT) > 1e-5 * spread[..., None] * spread[..., None, :]
        self.loc = jnp.broadcast_to(loc, loc.shape[:-1] + size)
        self.factor = jnp.linalg.cholesky(covariance) + nan_unless(~skew, "ASYMMETRIC")

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.loc.shape[:-1], self.factor.shape[:-2])

    @property
    def event_shape(self) -> Shape:
        return self.loc.shape[-1:]

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape + self.event_shape)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(jnp.sum(self.factor**2, axis=-1), self.mean.shape)

    def standardised(self, value: Array) -> Array:
        """Independent standard normal values."""
        solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)
        return jnp.vectorize(solve, signature="(n,n),(n)->(n)")(self.factor, value - self.loc)

    def log_prob(self, value: ArrayLike) -> Array:
        volume = jnp.log(jnp.diagonal(self.factor, axis1=-2, axis2=-1)) + HALF_LOG_2PI
        squares = self.standardised(as_float(value)) ** 2
        # The last term is NaN if the covariance was not symmetric.
        return (
            -0.5 * squares.sum(axis=-1) - volume.sum(axis=-1) + 0 * self.factor.sum(axis=(-2, -1))
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        return self._coloured(jax.random.normal(key, shape))

    def landmarks(self, place: Array) -> list[Array]:
        return [self._coloured(10 * (place - 0.5))]

    def _coloured(self, z: Array) -> Array:
        """The inverse of `standardised`."""
        return self.loc + jnp.einsum("...ij,...j->...i", self.factor, z)

    def nodes(self) -> tuple[Array, Array]:
        # Two points on each axis, which is exact for the logarithm of another normal density.
        (size,), factor = self.event_shape, self.factor
        steps = math.sqrt(size) * jnp.moveaxis(
            jnp.broadcast_to(factor, (*self.batch_shape, size, size)), -1, 0
        )
        return self.loc + jnp.concatenate([steps, -steps]), jnp.full(
            (2 * size, *self.batch_shape), 0.5 / size
        )

    def bin_masses(self, edges: Sequence[Array]) -> Array:
        """Across each bin of x, by quadrature of the exact probabilities of y given x."""
        if (len(edges),) != self.event_shape or len(edges) != 2:
            raise ValueError(
                "A binned MultivariateNormal needs two dimensions, and edges for both."
            )
        z = (edges[0] - self.loc[0]) / self.factor[0, 0]
        nearest = lax.stop_gradient(jnp.clip(0, z[:-1], z[1:]))
        low = jnp.maximum(z[:-1], nearest - 8)
        high = jnp.minimum(z[1:], nearest + 8)
        nodes, weights = gauss_rule(48, z.dtype)
        z = low[:, None] + (high - low)[:, None] * nodes
        given = Normal(self.loc[1] + self.factor[1, 0] * z[..., None], self.factor[1, 1])
        shares = (high - low)[:, None] * weights * jnp.exp(Normal().log_prob(z))
        return jnp.sum(shares[..., None] * given.bin_masses(edges[1:]), axis=1)


class Product(Distribution):
    """Independent coordinates. A value has one column for each factor, on its last axis.

    Args:
        distributions: A list of distributions of one variable each.

    Raises:
        TypeError: If `distributions` is not such a list, or holds an `Extended`.

    Example:
        >>> jd = jm.distributions
        >>> both = jd.Product([jd.Uniform(0, 2), jd.Uniform(0, 5)])
        >>> print(f"{jnp.exp(both.log_prob([1, 4])):.2f}")
        0.10
    """

    parameters = ("components",)

    def __init__(self, distributions: Sequence[HasLogProb]) -> None:
        if not isinstance(distributions, Sequence) or not distributions:
            raise TypeError("Product needs a list of distributions, one for each column.")
        self.components = tuple(map(as_distribution, distributions))
        if not all(part.has_fixed_size for part in self.components):
            raise TypeError("Product cannot hold an Extended; put the Product inside the Extended.")
        if any(part.event_shape for part in self.components):
            raise TypeError("Each factor of a Product must be a distribution of one variable.")

    def _columns(self, value: Array) -> list[tuple[Distribution, Array]]:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"A Product of {len(self.components)} distributions needs as many columns on the "
                f"last axis, but the values have shape {value.shape}. Join them with "
                "jnp.stack([x, y], axis=-1)."
            )
        return list(zip(self.components, jnp.unstack(value, axis=-1), strict=True))

    @property
    def event_shape(self) -> Shape:
        return (len(self.components),)

    @property
    def mean(self) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*(part.mean for part in self.components)), axis=-1)

    @property
    def variance(self) -> Array:
        return jnp.stack(
            jnp.broadcast_arrays(*(part.variance for part in self.components)), axis=-1
        )

    def log_prob(self, value: ArrayLike) -> Array:
        pairs = self._columns(as_float(value))
        return functools.reduce(jnp.add, (part.log_prob(column) for part, column in pairs))

    def draw(self, key: Array, shape: Shape) -> Array:
        pairs = zip(self.components, jax.random.split(key, shape[-1]), strict=True)
        return jnp.stack([part.draw(own, shape[:-1]) for part, own in pairs], axis=-1)

    def landmarks(self, place: Array) -> list[Array]:
        own = [part.landmarks(place[..., i]) for i, part in enumerate(self.components)]
        paths = ([mine[i % len(mine)] for mine in own] for i in range(max(map(len, own))))
        return [jnp.stack(jnp.broadcast_arrays(*path), axis=-1) for path in paths]

    def marginal_tails(self, value: Array) -> Tails:
        sides = zip(*(part.log_tails(column) for part, column in self._columns(value)), strict=True)
        below, above = (jnp.stack(jnp.broadcast_arrays(*side), axis=-1) for side in sides)
        return below, above

    def redraw(self, key: Array, value: Array) -> Array:
        columns = self._columns(jnp.broadcast_to(value, self.full_shape(value)))
        pairs = zip(columns, jax.random.split(key, len(columns)), strict=True)
        return jnp.stack([part.redraw(own, column) for (part, column), own in pairs], axis=-1)

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        columns = self._columns(jnp.broadcast_to(value, self.full_shape(value)))
        pairs = zip(columns, other.components, strict=True)
        means = (part.expected_log_prob(theirs, column) for (part, column), theirs in pairs)
        return functools.reduce(jnp.add, means)

    def general_nodes(self) -> tuple[Array, Array]:
        """Every pair of the factors' nodes. For more factors, those would be millions."""
        if len(self.components) > 2 or self.batch_shape:
            raise ValueError(
                "Expectations over a Product need at most two factors that are the same for "
                "every row; bin it."
            )
        values, weights = zip(*(part.general_nodes() for part in self.components), strict=True)
        grid = jnp.stack(jnp.meshgrid(*values, indexing="ij"), axis=-1)
        return grid.reshape(-1, len(values)), functools.reduce(jnp.outer, weights).ravel()

    def bin_masses(self, edges: Sequence[Array]) -> Array:
        if len(edges) != len(self.components):
            raise ValueError(
                f"There are {len(self.components)} distributions, but edges for {len(edges)} axes."
            )
        masses = [part.bin_masses([own]) for part, own in zip(self.components, edges, strict=True)]
        return functools.reduce(lambda a, b: a[..., None] * b, masses)
