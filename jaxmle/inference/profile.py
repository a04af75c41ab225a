"""The profile of W along one parameter."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxmle.display import plots
from jaxmle.inference import grid
from jaxmle.inference.profiler import Profiler
from jaxmle.warning import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SIZE = 101
MOST_POINTS = 1_000_000
DROP = 2.0  # the default range shows the 2σ level, and a margin


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """ΔW against one parameter, with the others maximised at each value.

    Attributes:
        name: The parameter.
        values: Its values along the curve.
        delta_w: ΔW at each, or NaN where the other parameters could not be fitted.
        best: Its fitted value.

    Example:
        >>> from jaxmle.demo import CCN_DATA, ccn
        >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
        >>> fit.profile("k", size=3, limits=(0.5, 1.5)).delta_w.round(1)
        array([-2.1, -0.2, -4.4])
    """

    name: str
    values: np.ndarray
    delta_w: np.ndarray
    best: float

    def plot(self, ax: "Axes | None" = None, *, relative: bool = False) -> "Axes":
        """Draw the curve.

        Args:
            ax: The axes to draw on. By default a new figure is made.
            relative: Whether to draw the likelihood over its maximum, in place of ΔW.

        Returns:
            The axes.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.profile("k", size=9).plot().get_xlabel()
            'k'
        """
        return plots.profile(ax, self._curve(), relative)

    def _curve(self) -> plots.Curve:
        return plots.Curve(self.name, self.values, self.delta_w, self.best)


def find_profile(
    profiler: Profiler,
    name: str,
    size: int | None,
    limits: tuple[float, float] | None,
    drop: float = DROP,
) -> Profile:
    index = profiler.index(name)
    size = grid.check_size(SIZE if size is None else size, MOST_POINTS)
    span = (
        grid.find_ranges(profiler, [index], drop)[0]
        if limits is None
        else grid.given_range(profiler, index, limits)
    )
    values = np.linspace(span.low, span.high, size)
    best = float(profiler.top.x[0, index])
    if limits is None and size > 2 and span.low < best < span.high:
        # One point sits on the maximum, which may be a kink or an edge.
        values[1 + np.abs(values[1:-1] - best).argmin()] = best
    found = grid.evaluate(
        profiler, [index], values[:, None], np.zeros(len(profiler.names), bool), drop
    )
    profiler.report_better_maximum()
    if failed := np.count_nonzero(np.isnan(found.delta_w) & ~found.impossible):
        warn(
            f"{failed} of {size} points of the profile of {name} are NaN: the other parameters "
            "could not be fitted there."
        )
    return Profile(
        profiler.names[index], values, found.delta_w / profiler.inflation[0, index], best
    )
