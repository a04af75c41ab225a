"""What every distribution has in common."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions import inversion
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.promotion import promote_members
from jaxmle.distributions.special import Tails, between, penalty

Shape = tuple[int, ...]
Ends = tuple[Array | float, Array | float, Array | float]


def fanned_out(place: Array, centre: Array | float, width: Array | float) -> Array:
    """From places in 0 to 1, values that crowd at `centre` and reach 1,500 widths from it."""
    return centre + width * jnp.sinh(16 * (place - 0.5))


class Distribution(abc.ABC):
    """A family of densities. An instance is a pytree whose leaves are its parameters.

    Invalid parameters give NaN, and impossible values a log-density of -inf.

    Example:
        >>> isinstance(jm.distributions.Normal(0, 1), jm.distributions.Distribution)
        True
    """

    parameters: ClassVar[tuple[str, ...]]  # the attributes that hold arrays or distributions
    # The range of the values that any member of the family can take, and its name in errors.
    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    outside_support: ClassVar[str] = "values outside the support"
    # What to add to the refusal of a value in that range whose log-density is -inf.
    impossible_advice: ClassVar[str] = ""
    has_fixed_size: ClassVar[bool] = True  # false if the number of values is random too

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)
        promote_members(cls)

    @abc.abstractmethod
    def log_prob(self, value: ArrayLike) -> Array:
        """Compute the log-density, constants included.

        Args:
            value: One value or an array of them, which is broadcast against the parameters.

        Returns:
            The log-density of each value, or for counts its log-probability.

        Example:
            >>> print(f"{jm.distributions.Normal(0, 1).log_prob(0):.3f}")
            -0.919
        """

    def cdf(self, value: ArrayLike) -> Array:
        """Compute P(X ≤ value).

        Args:
            value: One value or an array of them, which is broadcast against the parameters.

        Returns:
            The probability for each value.

        Raises:
            ValueError: If the distribution has no cdf, as one of vectors has not.

        Example:
            >>> print(f"{jm.distributions.Normal(0, 1).cdf(1):.3f}")
            0.841
        """
        return jnp.exp(self.log_cdf(value))

    def log_cdf(self, value: ArrayLike) -> Array:
        """Compute log P(X ≤ value), accurately far into both tails.

        Args:
            value: One value or an array of them, which is broadcast against the parameters.

        Returns:
            The log-probability for each value.

        Raises:
            ValueError: If the distribution has no cdf, as one of vectors has not.

        Example:
            >>> print(f"{jm.distributions.Normal(0, 1).log_cdf(-10):.3f}")
            -53.231
        """
        return self.real().log_tails(as_float(value))[0]

    def log_sf(self, value: ArrayLike) -> Array:
        """Compute log P(X > value), accurately far into both tails.

        Args:
            value: One value or an array of them, which is broadcast against the parameters.

        Returns:
            The log-probability for each value.

        Raises:
            ValueError: If the distribution has no cdf, as one of vectors has not.

        Example:
            >>> print(f"{jm.distributions.Exponential(2).log_sf(100):.3f}")
            -50.000
        """
        return self.real().log_tails(as_float(value))[1]

    def quantile(self, probability: ArrayLike) -> Array:
        """Invert the `cdf`.

        Args:
            probability: One number from 0 to 1, or an array of them.

        Returns:
            The least value whose `cdf` reaches each probability.

        Raises:
            ValueError: If the distribution has no cdf, as one of vectors has not.

        Example:
            >>> print(f"{jm.distributions.Normal(0, 1).quantile(0.975):.3f}")
            1.960
        """
        probability = as_float(probability)
        return self.real().invert(jnp.log(probability), jnp.log1p(-probability))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Draw random values.

        Args:
            key: A key from `jax.random.key`.
            shape: How many to draw for each element of the parameters.

        Returns:
            An array whose shape is `shape`, followed by that of the parameters.

        Example:
            >>> import jax
            >>> jm.distributions.Normal([0, 5], 1).sample(jax.random.key(0), 3).shape
            (3, 2)
        """
        leading = tuple(np.atleast_1d(shape).tolist())
        return self.draw(key, leading + self.batch_shape + self.event_shape)

    @property
    def mean(self) -> Array:
        """The expected value.

        Example:
            >>> print(f"{jm.distributions.Gamma(2, 3).mean:.3f}")
            6.000
        """
        return self.expectation(lambda x: x)

    @property
    def variance(self) -> Array:
        """The expected squared distance from the mean; of each coordinate, for vectors.

        Example:
            >>> print(f"{jm.distributions.Gamma(2, 3).variance:.3f}")
            18.000
        """
        mean = self.mean
        return self.expectation(lambda x: (x - mean) ** 2)

    # What follows is for the fitter, for combinators, and for families to override.

    def as_value(self, value: ArrayLike) -> Array:
        """Observed values as the array that the other methods take."""
        return as_float(value)

    def real(self) -> Self:
        """Itself, where only real values make sense. A complex distribution refuses."""
        return self

    @property
    def discrete(self) -> bool:
        """Whether its values are whole numbers, and `log_prob` is that of a probability."""
        return False

    @property
    def batch_shape(self) -> Shape:
        """The shape over which the parameters differ from value to value."""
        children = [getattr(self, name) for name in self.parameters]
        leaves = jax.tree.leaves(children, is_leaf=lambda node: isinstance(node, Distribution))
        return jnp.broadcast_shapes(
            *(leaf.batch_shape if isinstance(leaf, Distribution) else leaf.shape for leaf in leaves)
        )

    @property
    def event_shape(self) -> Shape:
        """The shape of one value."""
        return ()

    def log_prob_parts(self, value: Array) -> tuple[Array, Array | None]:
        """The log-density of a sample: that of each row, and a rest that belongs to no row."""
        return self.log_prob(value), None

    def log_tails(self, value: Array) -> Tails:
        """`log_cdf` and `log_sf` together."""
        raise ValueError(f"{type(self).__name__} has no cdf.")

    def marginal_tails(self, value: Array) -> Tails:
        """`log_tails` of each coordinate of a vector by itself."""
        return self.log_tails(value)

    def log_tails_before(self, value: Array) -> Tails:
        """The logarithms of P(X < value) and of P(X ≥ value)."""
        return self.log_tails(jnp.ceil(value) - 1 if self.discrete else value)

    def log_mass(self, low: Array, high: Array) -> Array:
        """log P(low < X ≤ high)."""
        return between(self.log_tails(low), self.log_tails(high))

    def bin_masses(self, edges: Sequence[Array]) -> Array:
        """The probability of each bin, given the edges along each dimension."""
        if len(edges) != 1:
            raise ValueError(
                f"{type(self).__name__} is one-dimensional, but there are edges for two. Use a "
                "MultivariateNormal, or a pair of distributions, one for each axis."
            )
        (ends,) = edges
        if self.discrete:  # as in numpy.histogram, a bin holds its left edge, and the last both
            ends = jnp.append(jnp.ceil(ends[:-1]) - 1, ends[-1])
        below, above = map(jnp.exp, self.log_tails(ends))
        # The smaller tail keeps its digits. Rounding must not make a mass negative.
        is_low = (below < above)[..., :-1]
        masses = jnp.where(is_low, jnp.diff(below), -jnp.diff(above))
        return jnp.where(masses < 0, 0, masses)

    def invert(self, log_below: Array, log_above: Array) -> Array:
        """The value that has these `log_tails`."""
        frozen = lax.stop_gradient(self)
        shape = jnp.broadcast_shapes(log_below.shape, self.batch_shape)
        found = inversion.bisect(frozen.log_tails, log_below, log_above, shape)
        if self.discrete:
            return jnp.round(found)
        return inversion.with_derivatives(found, self.log_tails, log_below, log_above)

    def landmarks(self, place: Array) -> list[Array]:
        """Paths through the values that matter, for a search of the density.

        Each gives one value for a `place` from 0 to 1, which has the shape of one value. It moves
        slowly where the density changes fast, and is in the bulk at 1/2.
        """
        return [fanned_out(place, 0.0, width) for width in (1e-3, 1.0, 1e3)]

    def draw(self, key: Array, shape: Shape) -> Array:
        """An array of this whole shape."""
        logit = jax.random.logistic(key, shape)
        return self.invert(jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit))

    def redraw(self, key: Array, value: Array) -> Array:
        """Another sample like the observed one."""
        return self.draw(key, self.full_shape(value))

    def full_shape(self, value: Array) -> Shape:
        """The shape of `value`, broadcast against the parameters."""
        return jnp.broadcast_shapes(value.shape, self.batch_shape + self.event_shape)

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        """Pairs (weight, a) for which the expected information is Σ weight ∇a ∇aᵀ, if it is."""
        return []

    def nodes(self) -> tuple[Array, Array]:
        """Values and weights along a new first axis, for expectations by quadrature."""
        return self.general_nodes()

    def general_nodes(self) -> tuple[Array, Array]:
        """`nodes` that suit any function, where a family's own may suit only its log-density."""
        frozen = lax.stop_gradient(self)
        rule = inversion.counting_nodes if self.discrete else inversion.quantile_nodes
        values, weights = rule(frozen.invert, frozen.log_prob, len(self.batch_shape))
        # The nodes stay where they are, and their weights follow the parameters.
        log_prob = self.log_prob(values)
        return values, weights * jnp.exp(log_prob - lax.stop_gradient(log_prob))

    def expectation(self, function: Callable[[Array], Array]) -> Array:
        """The mean of a function of the values."""
        values, weights = self.nodes()
        results = function(values)
        return jnp.sum(
            weights.reshape(weights.shape + (1,) * (results.ndim - weights.ndim)) * results, axis=0
        )

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        """The mean of `other.log_prob` over samples like `value`, up to a term without `other`."""
        shape = self.full_shape(value)
        return jnp.broadcast_to(
            self.expectation(other.log_prob), shape[: len(shape) - len(self.event_shape)]
        )

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [getattr(self, name) for name in self.parameters], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        # JAX passes placeholders as leaves, which `__init__` could not convert.
        instance = object.__new__(cls)
        vars(instance).update(zip(cls.parameters, children, strict=True))
        return instance

    def __repr__(self) -> str:
        arguments = ", ".join(
            f"{name.lstrip('_')}={getattr(self, name)}" for name in self.parameters
        )
        return f"{type(self).__name__}({arguments})"


promote_members(Distribution)


class Family(Distribution):
    """A family of one variable.

    Its formulas need only hold for valid parameters, in the support.
    """

    positive: ClassVar[tuple[str, ...]] = ()  # the parameters that must be

    def log_prob(self, value: ArrayLike) -> Array:
        return _log_prob(self, as_float(value))

    def log_tails(self, value: Array) -> Tails:
        return _log_tails(self, value)

    @property
    def valid(self) -> Array:
        """Whether the parameters are allowed."""
        return functools.reduce(operator.and_, [getattr(self, n) > 0 for n in self.positive])

    @property
    def ends(self) -> Ends:
        """The lowest value, one inside, and the highest."""
        low, high = self.support
        return low, 0.5 if low == 0 else 0.0, high

    def landmarks(self, place: Array) -> list[Array]:
        low, _, high = self.ends
        path = jnp.clip(fanned_out(place, *self._bulk()), low, high)
        return [jnp.round(path) if self.discrete else path]

    def _bulk(self) -> tuple[Array, Array]:
        """A centre and a width, both finite."""
        return self.mean, jnp.sqrt(self.variance)

    @abc.abstractmethod
    def _log_density(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _tails(self, x: Array) -> Tails: ...

    def _set(self, *values: ArrayLike) -> None:
        vars(self).update(zip(self.parameters, map(as_float, values), strict=True))


@jax.jit
def _log_prob(family: Family, x: Array) -> Array:
    (low, inside, high) = family.ends
    invalid = penalty(~family.valid, np.nan)
    if isinstance(low, float) and isinstance(high, float) and (low, high) == (-np.inf, np.inf):
        return family._log_density(x) + invalid
    outside = (x < low) | (x > high) | (x == np.inf)
    return family._log_density(jnp.where(outside, inside, x)) + (
        penalty(outside, -np.inf) + invalid
    )


@jax.jit
def _log_tails(family: Family, x: Array) -> Tails:
    (low, inside, high) = family.ends
    invalid = penalty(~family.valid, np.nan)
    x = jnp.floor(x) if family.discrete else x
    under, over = (x < low if family.discrete else x <= low), x >= high
    below, above = family._tails(jnp.where(under | over, inside, x))
    return (
        jnp.where(under, -np.inf, jnp.where(over, 0, below)) + invalid,
        jnp.where(under, 0, jnp.where(over, -np.inf, above)) + invalid,
    )
