"""What all figures share. Matplotlib is imported on first use."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend

INK = "#1f4e79"
GUIDE = "0.35"
SHADE = 0.16

Key = list[tuple[Any, ...]]  # the entries of a legend: a handle and a label


def one_axes(ax: "Axes | None") -> "Axes":
    """The given axes, or those of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(5.4, 4.4), layout="constrained")[1]


def figure_of(ax: "Axes") -> "Figure":
    """The whole figure, even if the axes are in a subfigure."""
    return cast("Figure", ax.figure.figure)


def label_axes(ax: "Axes", x: str, y: str) -> None:
    """Name both axes. Names are the user's text, never TeX."""
    ax.set_xlabel(x, parse_math=False, usetex=False)
    ax.set_ylabel(y, parse_math=False, usetex=False)


def add_legend(ax: "Axes", key: Key, loc: Any, headroom: int = 0) -> "Legend":
    """`headroom` is the number of lines of text to make room for above the data."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + (high - low) * 0.075 * headroom)
    # Older Matplotlib drops a label that starts with an underscore, so the text is set afterwards.
    handles, labels = zip(*key, strict=True)
    legend = ax.legend(handles, ["."] * len(key), loc=loc, frameon=False, fontsize="small")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return legend


def grid_of_axes(
    axes: np.ndarray | None, shape: tuple[int, int], size: tuple[float, float]
) -> np.ndarray:
    """The given axes in this shape, or those of a new figure."""
    if axes is None:
        import matplotlib.pyplot as plt

        return plt.subplots(*shape, figsize=size, layout="constrained", squeeze=False)[1]
    if np.size(axes) != shape[0] * shape[1]:
        raise ValueError(
            f"`ax` must be a {shape[0]} × {shape[1]} array of axes; got shape {np.shape(axes)}."
        )
    return np.reshape(axes, shape)
