"""What all figures share. Matplotlib is imported on first use."""

from typing import Any

import numpy as np

INK = "#1f4e79"
GUIDE = "0.35"
SHADE = 0.16

Key = list[tuple[Any, ...]]  # the entries of a legend: a handle and a label


def one_axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(5.4, 4.4), layout="constrained")[1]


def label_axes(ax: Any, x: str, y: str) -> None:
    # Names are the user's text, never TeX.
    ax.set_xlabel(x, parse_math=False, usetex=False)
    ax.set_ylabel(y, parse_math=False, usetex=False)


def add_legend(ax: Any, key: Key, loc: str, headroom: int = 0) -> Any:
    """`headroom` is the number of lines of text to make room for above the data."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + (high - low) * 0.075 * headroom)
    legend = ax.legend(*zip(*key, strict=True), loc=loc, frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    return legend


def grid_of_axes(axes: Any, shape: tuple[int, int], size: tuple[float, float]) -> np.ndarray:
    """The given axes in this shape, or those of a new figure."""
    if axes is None:
        import matplotlib.pyplot as plt

        return plt.subplots(*shape, figsize=size, layout="constrained", squeeze=False)[1]
    if np.size(axes) != shape[0] * shape[1]:
        raise ValueError(
            f"`ax` must be a {shape[0]} × {shape[1]} array of axes; got shape {np.shape(axes)}."
        )
    return np.reshape(axes, shape)
