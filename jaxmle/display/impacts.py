"""The ranking plot: impacts as bars, with the pulls over them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmle.display.rounding import with_error
from jaxmle.display.style import GUIDE, label_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UP, DOWN = "#6baed6", "#fdae6b"


class Rows(NamedTuple):
    """One element for each parameter, from the top down."""

    names: tuple[str, ...]
    up: np.ndarray
    down: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    pulls: np.ndarray
    pull_errors: np.ndarray


def draw(ax: "Axes | None", name: str, rows: Rows) -> "Axes":
    """The impacts are read along the bottom, and the pulls along the top."""
    count, y, pulled = len(rows.names), np.arange(len(rows.names)), np.isfinite(rows.pulls)
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(6.4, 1.7 + 0.26 * count), layout="constrained")[1]
    # Half heights keep both bars in view when they point the same way.
    bars = [
        ax.barh(y + side, np.nan_to_num(shifts), 0.4, color=colour, linewidth=0)
        for shifts, side, colour in ((rows.up, -0.2, UP), (rows.down, 0.2, DOWN))
    ]
    key: list[tuple[object, str]] = [(bars[0], "held at +1 error"), (bars[1], "held at -1 error")]
    reach = 1.1 * (np.abs(np.nan_to_num([rows.up, rows.down])).max() or 1)
    # The last row is left empty for the legend.
    ax.set(xlim=(-reach, reach), ylim=(count + 0.9, -0.7))
    ax.set_yticks(y, rows.names, parse_math=False, usetex=False)
    ax.tick_params(axis="y", length=0)
    ax.vlines(0, -0.7, count - 0.4, color=GUIDE, linewidth=0.8)
    label_axes(ax, f"shift of {name}", "")
    # A parameter without a constraint has no pull, so its estimate is written out.
    for i in np.flatnonzero(~pulled).tolist():
        text = with_error(rows.values[i], rows.errors[i])
        ax.text(1.015, i, text, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
    if pulled.any():
        twin, widths = ax.twiny(), np.nan_to_num(rows.pull_errors[pulled])
        points = twin.errorbar(
            rows.pulls[pulled], y[pulled], xerr=widths, fmt="o", color="black", ms=3.5, lw=1
        )
        twin.vlines([-1, 1], -0.7, count - 0.4, color=GUIDE, linewidth=0.8, linestyles="dashed")
        reach = max(2.2, 1.1 * (np.abs(rows.pulls[pulled]) + widths).max())
        twin.set_xlim(-reach, reach)
        label_axes(twin, "pull: (fitted - nominal) / error of the constraint", "")
        key.append((points, "pull"))
    handles, labels = zip(*key, strict=True)
    ax.legend(handles, labels, loc="lower center", ncols=3, frameon=False, fontsize="small")
    return ax
