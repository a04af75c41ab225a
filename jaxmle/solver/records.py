"""What the solver is given and what it returns.

Arrays of the ascent carry one more axis than stated here, the *lanes*: independent
problems, on the last axis so that the arithmetic of small matrices vectorises.
"""

from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Tree = TypeVar("Tree")


class Local(NamedTuple):
    """The function to second order. `curvature` is positive at a maximum."""

    value: Array
    score: Array
    curvature: Array


class Objective(Protocol):
    """The function to maximise, of one flat vector."""

    def value(self, x: Array) -> Array: ...

    def expand(self, x: Array, exact: Array) -> Local:
        """Where `exact` is false, the curvature may be a tamer stand-in."""

    def expand_along(self, x: Array, basis: Array) -> Local:
        """The exact expansion of z -> value(x + basis @ z) at z = 0."""


class Box(NamedTuple):
    """Bounds. Equal ends pin a coordinate."""

    lower: Array
    upper: Array

    def clip(self, x: Array) -> Array:
        return jnp.minimum(jnp.maximum(x, self.lower), self.upper)

    def room(self, x: Array, direction: Array) -> Array:
        """The distance from `x` to the bound that each coordinate is heading for."""
        return jnp.where(direction > 0, self.upper - x, x - self.lower)


class Maximum(NamedTuple):
    """Where a maximisation ended, and how.

    `covariance` is zero along coordinates that are `held` by a bound, and NaN where it
    means nothing. `direction` is non-zero for the coordinates that a failure is about.
    """

    x: Array
    value: Array
    score: Array
    curvature: Array
    covariance: Array
    held: Array
    status: Array
    cause: Array
    direction: Array
    steps: Array


def choose(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over records."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
