"""What the solver is given.

The solver works on many independent problems at once, called *lanes*. In the ascent they are
the last axis of every array, so that the arithmetic of small matrices vectorises across them.
Everywhere else they are the first.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxmle.solver.arrays import Numeric, array_module, take
from jaxmle.solver.solution import Solution


class QuadraticModel(NamedTuple):
    """A function to second order. `curvature` is minus the Hessian: positive at a maximum."""

    value: Numeric
    score: Numeric
    curvature: Numeric


def as_model(rows: Numeric, size: int) -> QuadraticModel:
    """From rows that each hold a value, a score and a flattened curvature."""
    curvature = rows[:, 1 + size :].reshape(len(rows), size, size)
    return QuadraticModel(rows[:, 0], rows[:, 1 : 1 + size], curvature)


class Bounds(NamedTuple):
    """Equal ends pin a coordinate."""

    lower: Numeric
    upper: Numeric

    def clip(self, x: Numeric) -> Numeric:
        xp = array_module(x)
        return xp.minimum(xp.maximum(x, self.lower), self.upper)

    def room(self, x: Numeric, direction: Numeric) -> Numeric:
        """The distance from `x` to the bound that each coordinate is heading for."""
        return array_module(x).where(direction > 0, self.upper - x, x - self.lower)


class SolverOptions(NamedTuple):
    """Those of the ascent are numbers at run time, and may differ for each lane."""

    max_steps: Numeric
    accuracy: Numeric  # the relative error allowed in a variance
    decrement: Numeric = 0.0  # a Newton decrement that ends the ascent with no further evidence
    exact_steps: Numeric = 0.0  # so many first steps use the Hessian, not the expected information
    radius: Numeric = 0.5  # of the first trust region, as a relative change of x
    scaling: Numeric = 0.25  # steps are measured relative to x (0), in errors (1), or in between
    # The rest are for `maximise`.
    attempts: int = 5  # with none, an inconclusive ascent is left unexamined
    rescue_starts: bool = False  # whether to look around a start at which W is not finite
    is_costly: bool = False  # whether W has so many rows that an examination should be brief


ASCENT_OPTIONS = SolverOptions._fields.index("attempts")


class Executor(Protocol):
    """Evaluates the objectives of many fits. Row i of each array belongs to fit `fits[i]`."""

    poles: np.ndarray | None  # flags the coordinates at whose zero the objective may have a pole

    def ascend(
        self, fits: np.ndarray, x0: np.ndarray, bounds: Bounds, options: SolverOptions
    ) -> Solution:
        """Run `ascent.step` until every lane has stopped."""

    def values_around(self, fits: np.ndarray, points: np.ndarray) -> np.ndarray:
        """W at some points for each fit, given as (fits, points, coordinates)."""

    def expand_along(self, fits: np.ndarray, x: np.ndarray, basis: np.ndarray) -> QuadraticModel:
        """The exact expansion of z -> W(x + basis @ z) at z = 0."""


class Lanes(NamedTuple):
    """Some problems, with the executor that evaluates them."""

    executor: Executor
    fits: np.ndarray
    x0: np.ndarray  # the user's start, which is the only clue to each coordinate's scale
    bounds: Bounds

    def take(self, index: np.ndarray) -> Lanes:
        return Lanes(self.executor, *take(self[1:], index))

    def on_side_of(self, x: np.ndarray) -> Lanes:
        """With bounds that keep a jump from `x` on its own side of every pole."""
        if self.executor.poles is None:
            return self
        lower, upper = self.bounds
        lower = np.where(self.executor.poles & (x > 0), np.maximum(lower, 0), lower)
        upper = np.where(self.executor.poles & (x < 0), np.minimum(upper, 0), upper)
        return self._replace(bounds=Bounds(lower, upper))

    def clip(self, points: np.ndarray) -> np.ndarray:
        """`points` may have more axes, between the lanes and the coordinates."""
        between = tuple(range(1, points.ndim - 1))
        return Bounds(*(np.expand_dims(end, between) for end in self.bounds)).clip(points)

    def values(self, points: np.ndarray) -> np.ndarray:
        """`points` may have more axes, between the lanes and the coordinates."""
        flat = points.reshape(len(self.fits), -1, points.shape[-1]).astype(
            self.x0.dtype, copy=False
        )
        return self.executor.values_around(self.fits, flat).reshape(points.shape[:-1])

    def expand_along(self, x: np.ndarray, basis: np.ndarray) -> QuadraticModel:
        """A column of zeros stands for a held coordinate, and gets derivatives of zero."""
        value, score, curvature = self.executor.expand_along(self.fits, x, basis)
        used = np.any(basis != 0, axis=1)
        both = used[:, :, None] & used[:, None]
        return QuadraticModel(value, np.where(used, score, 0), np.where(both, curvature, 0))
