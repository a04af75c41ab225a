"""Every profile and every pairwise region of a fit, in one figure."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxmle.display import plots
from jaxmle.inference.contour import find_contour
from jaxmle.inference.profile import find_profile
from jaxmle.inference.profiler import Profiler

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_PARAMETERS = 20


def draw_corner(
    profiler: Profiler,
    names: Sequence[str],
    levels: tuple[float, ...],
    size: int | None,
    axes: np.ndarray | None,
) -> "Figure":
    """The figure of `Fit.corner`."""
    if not 1 <= len(names) <= MOST_PARAMETERS:
        raise ValueError(
            f"A corner plot takes 1 to {MOST_PARAMETERS} free parameters, not {len(names)}; name "
            "those to show."
        )
    regions = {
        (row, column): find_contour(
            profiler, (names[column], names[row]), levels, size, None, True
        )._region()
        for column, row in itertools.combinations(range(len(names)), 2)
    }
    curves = [find_profile(profiler, name, size, None, -min(levels))._curve() for name in names]
    return plots.corner(axes, curves, regions)
