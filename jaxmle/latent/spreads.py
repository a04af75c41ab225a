"""Find the parameters that are spreads of latent variables, so that they can reach zero.

At a spread of zero the joint density is singular, or ignores the latent variables, although its
integral has a plain limit. So a spread gets zero as its bound, and just above zero it is evaluated
at a floor, which is too small to change W and large enough to keep its derivatives from rounding.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.ir.program import Values
from jaxmle.latent.joint import Joint
from jaxmle.solver.tolerances import generic_weights

# From values and latent variables to W and the diagonal of its curvature in them.
Expansion = Callable[[Values, np.ndarray], Sequence[np.ndarray]]

# The floor is ε to this power, times the spread at which the data weigh as much as it does.
# The key is the power of the parameter in a variance.
FLOOR_EXPONENTS = {1: 0.375, 2: 0.25}
REACH = 100  # floors, beyond which a spread is taken as it is


def floored(value: Array, floor: Array) -> Array:
    """The value plus its floor, which fades out smoothly and so leaves the curvature as it is."""
    near = (value >= 0) & (value < REACH * floor)
    share = jnp.where(near, value, 0) / jnp.where(near, REACH * floor, 1)
    return value + jnp.where(near, floor * (1 - share**2) ** 3, 0)


def find_floors(
    joint: Joint, expand: Expansion, values: Values, parameters: Sequence[int]
) -> list[np.ndarray]:
    """For each of these inputs, the floor of each element that is a spread, and otherwise zero."""
    u = joint.pack(values)
    here = expand(values, u)
    if not np.isfinite(here[0]):
        values = values | {v: np.where(values[v] == 0, 0.5, values[v]) for v in parameters}
        here = expand(values, u)

    def floor(variable: int, position: int) -> float:
        def at(value: float, u: np.ndarray = u) -> Sequence[np.ndarray]:
            array = np.array(values[variable])
            array.flat[position] = value
            return expand(values | {variable: array}, u)

        value = values[variable].flat[position]
        with np.errstate(all="ignore"):
            return _floor(at, value or 0.5, here if value else at(0.5), u) if value >= 0 else 0.0

    return [
        np.array([floor(v, i) for i in range(values[v].size)], u.dtype).reshape(values[v].shape)
        for v in parameters
    ]


def _floor(
    at: Callable[..., Sequence[np.ndarray]], value: float, here: Sequence[np.ndarray], u: np.ndarray
) -> float:
    """A spread adds a power of itself to the curvature, and its sign means nothing."""
    eps, whole = np.finfo(u.dtype).eps, here[1]
    half = at(value / 2)[1]
    moved = abs(half - whole) > eps**0.75 * abs(whole)
    if not moved.any():
        return 0.0
    first, second = (half - whole)[moved], (at(value / 4)[1] - half)[moved]
    ratio = np.median(second / first)
    power = next((k for k in (-2, -1, 1, 2) if abs(ratio * 2.0**k - 1) < eps**0.2), None)
    if power is None:
        return 0.0
    if np.isfinite(at(-value)[0]):
        # In sd * z, a change of both signs changes nothing.
        flipped = moved & (power > 0)
        generic = u + generic_weights(len(u), u.dtype) / np.sqrt(np.where(whole > 0, whole, 1))
        one, other = at(value, generic)[0], at(-value, np.where(flipped, -generic, generic))[0]
        if not abs(one - other) <= 100 * eps * abs(one):
            return 0.0
    own = first / (2.0**-power - 1)
    balance = ((whole[moved] - own) / own) ** (1 / power)
    balance = balance[(whole[moved] - own > eps**0.75 * own) & np.isfinite(balance)]
    scale = value * (np.median(balance) if len(balance) else 1)
    return float(scale * eps ** FLOOR_EXPONENTS[abs(power)])
