"""What an interval is of: some of the parameters, or one function of them."""

import dataclasses

import numpy as np

from jaxmle.inference import function_interval, root_search
from jaxmle.inference.profiler import Profiler


@dataclasses.dataclass(frozen=True)
class Quantity:
    """Positions in a problem's vector of parameters.

    A function is a parameter of the wider problem from `function_interval.tied_problem`.
    """

    indices: tuple[int, ...]
    is_function: bool = False

    def held(self, size: int) -> np.ndarray:
        """The parameters that stay pinned in every fit, besides the one whose end is sought."""
        return (np.arange(size) == size + function_interval.STIFFNESS) & self.is_function

    def ends_and_points(
        self, profiler: Profiler, drop: float | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ends, (fits, quantities, 2), and for each the point at which its search ended."""
        if self.is_function:
            return function_interval.ends_and_points(profiler, drop)
        ends, points = root_search.ends_and_points(profiler, self.indices, drop)
        moves = np.eye(points.shape[-1], dtype=bool)[list(self.indices), None]
        return ends, np.where(moves & np.isfinite(ends[..., None]), ends[..., None], points)
