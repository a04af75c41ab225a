"""How much of a result is rounding noise."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.solver.lanes import total

# A maximum is resolved while the grain, below, stays under this fraction of an error.
COARSEST_GRAIN = 0.1


def spacing(x: Array, origin: Array) -> Array:
    """The smallest change of `x` that counts: 30 digits below its origin, all is zero."""
    eps = jnp.finfo(x.dtype).eps
    return eps * jnp.maximum(jnp.abs(x), eps * jnp.abs(origin))


def grain(x: Array, origin: Array, stiffness: Array) -> Array:
    """The spacing of floating-point numbers at `x`, counted in errors.

    `stiffness` is the diagonal of the curvature. No Newton decrement can be expected to
    fall below the grain, and the function's value is uncertain by about as much.
    """
    return jnp.sqrt(total((jnp.sqrt(jnp.abs(stiffness)) * spacing(x, origin)) ** 2))


def noise(value: Array, grain: Array) -> Array:
    """A difference of two values that is smaller than this means nothing."""
    eps = jnp.finfo(value.dtype).eps
    return 16 * eps * jnp.abs(value) + 2 * jnp.minimum(grain, COARSEST_GRAIN)


def small_decrement(grain: Array) -> Array:
    """The Newton decrement, in errors, below which a point counts as stationary."""
    return jnp.maximum(jnp.finfo(grain.dtype).eps ** 0.25, 4 * grain)


def escaped(x: Array, origin: Array) -> Array:
    """Whether a coordinate has run so far that its square is about to overflow."""
    return jnp.abs(x) > jnp.finfo(x.dtype).max ** 0.4 * jnp.maximum(jnp.abs(origin), 1)


def adrift(x: Array, origin: Array, variance: Array) -> Array:
    """Whether a coordinate has grown by many decades, and its error by more.

    Out there the derivatives may be rounding noise that happens to look like a maximum.
    """
    return (jnp.abs(x) > 1e4 * size(origin, origin)) & ~(variance < x * x)


def size(x: Array, origin: Array) -> Array:
    """A positive magnitude for each coordinate, where there is no curvature to give one."""
    magnitude = jnp.maximum(jnp.abs(x), jnp.abs(origin))
    return jnp.where(magnitude > 0, magnitude, 1)


def generic(count: int) -> np.ndarray:
    """Numbers near one in no simple ratio, so that no symmetry cancels a sum weighted by them."""
    return 0.5 + (np.arange(1, count + 1) * (np.sqrt(5) - 1) / 2) % 1
