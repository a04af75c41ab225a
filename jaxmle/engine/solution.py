"""The numbers that a fit produces."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.solver.records import Maximum
from jaxmle.solver.status import Status

# A solution travels from the device as one row of numbers, which starts with these.
LOGLIK, STATUS, CAUSE, STEPS, VECTORS = range(5)
HELD = -np.inf  # in a row, the direction of a parameter that a bound holds


class Solution(NamedTuple):
    """Over the free scalars. In a batch, each field has a leading axis of fits.

    `covariance` is zero along parameters that are `held` by a bound, and NaN where it means
    nothing. `direction` is non-zero for the parameters that a failure is about.
    """

    loglik: Any
    status: Any
    cause: Any
    steps: Any
    x: Any
    score: Any
    direction: Any
    held: Any
    hessian: Any
    covariance: Any

    @property
    def ok(self) -> Any:
        return self.status <= Status.AT_BOUND.value

    @property
    def errors(self) -> Any:
        xp = jnp if isinstance(self.x, Array) else np
        variances = xp.diagonal(self.covariance, axis1=-2, axis2=-1)
        return xp.where(self.held, np.nan, xp.sqrt(xp.where(self.held, 1, variances)))

    def as_batch(self) -> "Solution":
        """On the host, with a leading axis of fits even if there is only one."""
        solution = Solution(*map(np.asarray, self))
        return solution if solution.status.ndim else solution.take(None)

    def take(self, index: Any) -> "Solution":
        return Solution(*(field[index] for field in self))


def row_length(size: int) -> int:
    return VECTORS + 3 * size + 2 * size * size


def to_row(maximum: Maximum) -> Array:
    """One row per lane; the lanes, if any, become the first axis."""
    direction = jnp.where(maximum.held, HELD, maximum.direction)
    scalars = maximum.value, maximum.status, maximum.cause, maximum.steps
    fields = *scalars, maximum.x, maximum.score, direction, -maximum.curvature, maximum.covariance
    lanes = maximum.value.shape
    return jnp.concatenate([f.astype(maximum.x.dtype).reshape(-1, *lanes) for f in fields]).T


def from_rows(rows: Any, size: int) -> Solution:
    """The fields are views of the rows, which this takes over."""
    x, score, along, matrices = _parts(size)
    direction = rows[..., along]
    held = direction == HELD
    if not isinstance(rows, np.ndarray):
        direction = jnp.where(held, 0, direction)
    elif rows.flags.writeable:
        direction[held] = 0
        rows.flags.writeable = direction.flags.writeable = False
    else:
        direction = np.where(held, 0, direction)
    both = rows[..., matrices].reshape(*rows.shape[:-1], 2, size, size)
    codes = rows[..., STATUS:VECTORS].astype(np.int32)
    return Solution(
        rows[..., LOGLIK], codes[..., 0], codes[..., 1], codes[..., 2], rows[..., x],
        rows[..., score], direction, held, both[..., 0, :, :], both[..., 1, :, :],
    )  # fmt: skip


@functools.cache
def _parts(size: int) -> list[slice]:
    starts = [VECTORS + i * size for i in range(4)]
    return list(map(slice, starts, [*starts[1:], None]))
