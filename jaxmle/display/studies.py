"""Tables and figures of estimator studies and of limits."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxmle.display.rounding import with_error
from jaxmle.display.style import GUIDE, INK, add_legend, grid_of_axes, label_axes, one_axes

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_DRAWN = 12  # parameters


def table(
    names: Sequence[str],
    truth: np.ndarray,
    bias: np.ndarray,
    variance: np.ndarray,
    bound: np.ndarray,
    pull: np.ndarray,
    pull_width: np.ndarray,
    coverage: np.ndarray,
    count: int,
) -> list[list[str]]:
    """The cells of a study's summary: a header, and a row for each parameter."""
    columns = {
        "truth": [f"{value:.5g}" for value in truth],
        "bias": [
            with_error(b, math.sqrt(v / max(count, 1))) for b, v in zip(bias, variance, strict=True)
        ],
        "variance": [f"{value:.4g}" for value in variance],
        "Cramér-Rao": [f"{value:.4g}" for value in bound],
        "MSE": [f"{value:.4g}" for value in variance + bias**2],
        "pull mean": [f"{value:.2f}" for value in pull],
        "pull width": [f"{value:.2f}" for value in pull_width],
        "coverage": [f"{value:.1%}" for value in coverage],
    }
    if np.isnan(bound).all():
        del columns["Cramér-Rao"]
    return [["", *columns], *map(list, zip(names, *columns.values(), strict=True))]


def draw(
    axes: np.ndarray | None,
    names: Sequence[str],
    truth: np.ndarray,
    values: np.ndarray,
    pulls: np.ndarray,
    bound: np.ndarray,
) -> "Figure":
    """Each parameter's estimates and pulls, beside the normal densities that they should have."""
    names = names[:MOST_DRAWN]
    grid = grid_of_axes(axes, (len(names), 2), (8, 0.6 + 2.1 * len(names)))
    for i, (name, (left, right)) in enumerate(zip(names, grid, strict=True)):
        key = [(left.axvline(truth[i], color="black", linewidth=1), "truth")]
        key += _histogram(left, values[:, i], truth[i], math.sqrt(bound[i]), "Cramér-Rao")
        standard = _histogram(right, pulls[:, i], 0, 1, "standard normal")
        label_axes(left, name, "fits")
        label_axes(right, f"pull of {name}", "")
        for ax, entries in [(left, key), (right, standard)] if i == 0 else []:
            if entries:
                add_legend(ax, entries, "upper right", headroom=4)
    return grid[0, 0].figure


def _histogram(
    ax: "Axes", values: np.ndarray, centre: float, width: float, label: str
) -> list[tuple["Artist", str]]:
    values = values[np.isfinite(values)]
    if not len(values):
        return []
    limits = np.quantile(values, [0.001, 0.999])
    counts, edges = np.histogram(
        values, int(np.clip(2 * len(values) ** (1 / 3), 8, 60)), tuple(limits)
    )
    ax.stairs(counts, edges, fill=True, color=INK, alpha=0.35)
    if not width > 0:
        return []
    x = np.linspace(edges[0], edges[-1], 200)
    peak = len(values) * (edges[1] - edges[0]) / (width * math.sqrt(2 * math.pi))
    return [(ax.plot(x, peak * np.exp(-0.5 * ((x - centre) / width) ** 2), color=INK)[0], label)]


def limit(
    given: "Axes | None",
    name: str,
    values: np.ndarray,
    curves: np.ndarray,
    level: float,
    observed: float,
) -> "Axes":
    """`curves` are the observed CLs, then the five expected."""
    ax, (seen, *bands) = one_axes(given), curves
    outer = ax.fill_between(values, bands[0], bands[4], color="#f5d033", linewidth=0)
    inner = ax.fill_between(values, bands[1], bands[3], color="#4daf4a", linewidth=0)
    key = [
        (*ax.plot(values, seen, color="black"), "observed"),
        (*ax.plot(values, bands[2], "--", color="black", linewidth=1), "expected with no signal"),
        (inner, "±1σ"),
        (outer, "±2σ"),
        (*ax.plot(observed, level, "o", color="black", markersize=4), f"limit: {observed:.3g}"),
    ]
    ax.axhline(level, color=GUIDE, linewidth=0.8)
    ax.set(xlim=(0, values[-1]), ylim=(0, 1.02))
    label_axes(ax, name, "CLs")
    add_legend(ax, key, "upper right")
    return ax
