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

from jaxmle.distributions import inversion
from jaxmle.distributions.special import log1mexp

Shape = tuple[int, ...]
Tails = tuple[Array, Array]  # the logarithms of P(X ≤ x) and of P(X > x)


def as_float(value: Any) -> Array:
    """An array in the working precision, whatever its type was."""
    if not isinstance(value, jax.Array | list | tuple):
        value = np.asarray(value, float)
    return jnp.asarray(value, float)


def penalty(condition: Any, amount: float) -> Array:
    """`amount` where the condition holds, else zero. Adding it leaves derivatives finite."""
    return jnp.where(condition, amount, 0.0)


class Distribution(abc.ABC):
    """A family of densities. An instance is a pytree whose leaves are its parameters.

    Invalid parameters give NaN, and impossible values a log-density of -inf.
    """

    parameters: ClassVar[tuple[str, ...]]
    # The range of the values that any member of the family can take, and its name in errors.
    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    outside_support: ClassVar[str] = "values outside the support"
    has_fixed_size: ClassVar[bool] = True  # false if the number of values is random too

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    @abc.abstractmethod
    def log_prob(self, value: Any) -> Array:
        """The log-density of each value, constants included."""

    def cdf(self, value: Any) -> Array:
        """P(X ≤ value)."""
        return jnp.exp(self.log_cdf(value))

    def log_cdf(self, value: Any) -> Array:
        """log P(X ≤ value), accurate far into both tails."""
        return self.log_tails(as_float(value))[0]

    def log_sf(self, value: Any) -> Array:
        """log P(X > value), accurate far into both tails."""
        return self.log_tails(as_float(value))[1]

    def quantile(self, probability: Any) -> Array:
        """The least value whose `cdf` reaches the probability."""
        probability = as_float(probability)
        return self.invert(jnp.log(probability), jnp.log1p(-probability))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Random values: `shape` of them for each element of the parameters."""
        leading = (shape,) if isinstance(shape, int) else tuple(shape)
        return self.draw(key, leading + self.batch_shape + self.event_shape)

    @property
    def mean(self) -> Array:
        return self.expectation(lambda x: x)

    @property
    def variance(self) -> Array:
        mean = self.mean
        return self.expectation(lambda x: (x - mean) ** 2)

    # What follows is for the fitter, for combinators, and for families to override.

    @property
    def discrete(self) -> bool:
        return False

    @property
    def batch_shape(self) -> Shape:
        children = [getattr(self, name) for name in self.parameters]
        leaves = jax.tree.leaves(children, is_leaf=lambda node: isinstance(node, Distribution))
        return jnp.broadcast_shapes(
            *(leaf.batch_shape if isinstance(leaf, Distribution) else leaf.shape for leaf in leaves)
        )

    @property
    def event_shape(self) -> Shape:
        return ()

    def log_prob_parts(self, value: Array) -> tuple[Array, Array | None]:
        """The log-density of a sample: that of each row, and a rest that belongs to no row."""
        return self.log_prob(value), None

    def log_tails(self, value: Array) -> Tails:
        raise ValueError(f"{type(self).__name__} has no cdf.")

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
        below, above = self.log_tails(ends)
        return jnp.exp(
            between((below[..., :-1], above[..., :-1]), (below[..., 1:], above[..., 1:]))
        )

    def invert(self, log_below: Array, log_above: Array) -> Array:
        """The value that has these `log_tails`."""
        frozen = lax.stop_gradient(self)
        shape = jnp.broadcast_shapes(log_below.shape, self.batch_shape)
        found = inversion.bisect(frozen.log_tails, log_below, log_above, shape)
        return jnp.round(found) if self.discrete else found

    def draw(self, key: Array, shape: Shape) -> Array:
        """An array of this whole shape."""
        logit = jax.random.logistic(key, shape)
        return self.invert(jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit))

    def redraw(self, key: Array, value: Array) -> Array:
        """Another sample like the observed one."""
        return self.draw(key, self.full_shape(value))

    def full_shape(self, value: Array) -> Shape:
        return jnp.broadcast_shapes(value.shape, self.batch_shape + self.event_shape)

    def information(self, value: Array) -> list[tuple[Array, Array]]:
        """Pairs (weight, a) for which the expected information is Σ weight ∇a ∇aᵀ, if it is."""
        return []

    def nodes(self) -> tuple[Array, Array]:
        """Values and weights along a new first axis, for expectations by quadrature."""
        frozen = lax.stop_gradient(self)
        rule = inversion.counting_nodes if self.discrete else inversion.quantile_nodes
        values, weights = rule(frozen.invert, frozen.log_prob, len(self.batch_shape))
        # The nodes stay where they are, and their weights follow the parameters.
        log_prob = self.log_prob(values)
        return values, weights * jnp.exp(log_prob - lax.stop_gradient(log_prob))

    def expectation(self, function: Callable[[Array], Array]) -> Array:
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


def between(low: Tails, high: Tails) -> Array:
    """The log-probability between two values, from whichever side loses fewer digits."""
    from_below = low[0] < low[1]
    more = jnp.where(from_below, high[0], low[1])
    less = jnp.where(from_below, low[0], high[1])
    return more + log1mexp(less - jnp.where(more == -np.inf, 0, more))


class Family(Distribution):
    """A family of one variable.

    Its formulas need only hold for valid parameters, in the support.
    """

    positive: ClassVar[tuple[str, ...]] = ()  # the parameters that must be

    def log_prob(self, value: Any) -> Array:
        return _log_prob(self, as_float(value))

    def log_tails(self, value: Array) -> Tails:
        return _log_tails(self, value)

    @property
    def valid(self) -> Any:
        return functools.reduce(operator.and_, [getattr(self, n) > 0 for n in self.positive], True)

    @property
    def ends(self) -> tuple[Any, Any, Any]:
        """The lowest value, one inside, and the highest."""
        low, high = self.support
        return low, 0.5 if low == 0 else 0.0, high

    @abc.abstractmethod
    def _log_density(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _tails(self, x: Array) -> Tails: ...

    def _set(self, *values: Any) -> None:
        vars(self).update(zip(self.parameters, map(as_float, values), strict=True))


@jax.jit
def _log_prob(family: Family, x: Array) -> Array:
    (low, inside, high) = family.ends
    invalid = penalty(~jnp.asarray(family.valid), np.nan)
    if family.support == (-np.inf, np.inf) and low is family.support[0]:
        return family._log_density(x) + invalid
    outside = (x < low) | (x > high) | (x == np.inf)
    return family._log_density(jnp.where(outside, inside, x)) + (
        penalty(outside, -np.inf) + invalid
    )


@jax.jit
def _log_tails(family: Family, x: Array) -> Tails:
    (low, inside, high) = family.ends
    invalid = penalty(~jnp.asarray(family.valid), np.nan)
    x = jnp.floor(x) if family.discrete else x
    under, over = (x < low if family.discrete else x <= low), x >= high
    below, above = family._tails(jnp.where(under | over, inside, x))
    return (
        jnp.where(under, -np.inf, jnp.where(over, 0, below)) + invalid,
        jnp.where(under, 0, jnp.where(over, -np.inf, above)) + invalid,
    )
