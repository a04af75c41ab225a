"""Where a maximisation ended, and how."""

from typing import NamedTuple

import numpy as np

from jaxmle.solver.arrays import Numeric, array_module, diagonals
from jaxmle.solver.status import Cause, Status

# A solution leaves a compiled program as one row of numbers, which starts with these.
LOGLIK, STATUS, CAUSE, STEPS, VECTORS = range(5)
HELD = -np.inf  # in a row, the direction of a parameter that a bound holds
WORST_OK = Status.AT_BOUND.value


class Solution(NamedTuple):
    """Over the free scalars. For several fits, each field has a leading axis of those.

    `covariance` is zero along parameters that are `held` by a bound, and NaN where it means
    nothing. `direction` is non-zero for the parameters that a failure is about.
    """

    loglik: Numeric
    status: Numeric
    cause: Numeric
    steps: Numeric
    x: Numeric
    score: Numeric
    direction: Numeric
    held: Numeric
    hessian: Numeric
    covariance: Numeric

    @property
    def ok(self) -> Numeric:
        return self.status <= WORST_OK

    @property
    def at_top(self) -> Numeric:
        """Whether W is at its highest, even if the parameters are not well determined there."""
        return (self.status <= Status.NO_MAXIMUM.value) & (self.cause != Cause.POLE.value)

    @property
    def errors(self) -> Numeric:
        xp = array_module(self.x, self.covariance)
        one = xp.ones((), self.x.dtype)
        return xp.where(
            self.held, np.nan, xp.sqrt(xp.where(self.held, one, diagonals(self.covariance)))
        )

    @property
    def basis(self) -> Numeric:
        """Columns that are one error long, along each parameter that has an error."""
        xp, errors = array_module(self.x), self.errors
        lengths = xp.where(errors > 0, errors, 0)
        return lengths[..., None] * xp.eye(errors.shape[-1], dtype=errors.dtype)

    def as_batch(self) -> Solution:
        """On the host, with a leading axis of fits even if there is only one."""
        solution = Solution(*map(np.asarray, self))
        return solution if solution.status.ndim else solution.take(None)

    def take(self, index: Numeric) -> Solution:
        return Solution(*[field[index] for field in self])


def row_length(size: int) -> int:
    return VECTORS + 3 * size + 2 * size * size


def to_rows(solution: Solution, lanes_last: bool = False) -> Numeric:
    """One row for each lane."""
    xp, dtype, count = array_module(solution.x), solution.x.dtype, len(solution.loglik)
    direction = xp.where(solution.held, HELD, solution.direction)
    fields = *solution[:6], direction, solution.hessian, solution.covariance
    if lanes_last:
        return xp.concatenate([f.astype(dtype).reshape(-1, count) for f in fields]).T
    return xp.concatenate([f.astype(dtype).reshape(count, -1) for f in fields], axis=1)


def from_rows(rows: Numeric, size: int) -> Solution:
    """The large fields are views of the rows."""
    score, along, matrices = VECTORS + size, VECTORS + 2 * size, VECTORS + 3 * size
    direction = rows[..., along:matrices]
    held, both = direction == HELD, rows[..., matrices:].reshape(*rows.shape[:-1], 2, size, size)
    direction = array_module(rows).where(held, 0, direction)
    codes = rows[..., STATUS:VECTORS].astype(np.int32)
    return Solution(
        rows[..., LOGLIK], codes[..., 0], codes[..., 1], codes[..., 2], rows[..., VECTORS:score],
        rows[..., score:along], direction, held, both[..., 0, :, :], both[..., 1, :, :],
    )  # fmt: skip
