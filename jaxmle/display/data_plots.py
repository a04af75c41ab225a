"""Figures of data, model and residuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmle.display.style import GUIDE, INK, Key, add_legend, label_axes

PARTS = ("#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e")
MOST_BARS = 300  # points; beyond that, they are drawn as dots


class Line(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    error: np.ndarray  # of the mean
    scatter: np.ndarray | None  # of a new value about it


class Points(NamedTuple):
    x_name: str
    y_name: str
    x: np.ndarray
    y: np.ndarray
    x_error: np.ndarray | None
    y_error: np.ndarray | None
    residuals: np.ndarray
    line: Line


class Histogram(NamedTuple):
    name: str
    edges: np.ndarray
    counts: np.ndarray
    scatter: np.ndarray
    mean: np.ndarray
    x: np.ndarray | None  # where the parts are given; None for one value per bin
    parts: list[np.ndarray]


class Survival(NamedTuple):
    name: str
    low: np.ndarray  # each true value is between these
    high: np.ndarray
    weights: np.ndarray
    x: np.ndarray
    model: np.ndarray


class Image(NamedTuple):
    data: np.ndarray
    model: np.ndarray
    residuals: np.ndarray
    edges: list[np.ndarray]  # none for pixels


class Panel(NamedTuple):
    title: str | None
    content: Points | Histogram | Survival | Image


def draw(axes: Any, panels: Sequence[Panel]) -> Any:
    """One panel on each of the axes, with its residuals inside the same space.

    Returns the figure.
    """
    import matplotlib.pyplot as plt

    if axes is None:
        images = any(isinstance(panel.content, Image) for panel in panels)
        columns = 1 if images else min(len(panels), 3 if len(panels) > 4 else 2)
        rows = -(-len(panels) // columns)
        size = (10, 3.3 * rows) if images else (5.4 * columns, 4.6 * rows)
        figure = plt.figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(panels))]
    if np.size(axes) == 1 < len(panels):
        axes = _divide(np.ravel(axes)[0], 1, len(panels))
    if np.size(axes) != len(panels):
        raise ValueError(
            f"`ax` must have one axes for each of the {len(panels)} terms; got {np.size(axes)}."
        )
    for ax, (title, content) in zip(np.ravel(axes), panels, strict=True):
        if isinstance(content, Image):
            _images(_divide(ax, 1, 3), content)
        else:
            below = _divide(ax, 2, 1, height_ratios=(3, 1), hspace=0.05)[1]
            below.sharex(ax)
            ax.tick_params(labelbottom=False)
            below.axhline(0, color=GUIDE, linewidth=0.8)
            drawer: Any = {Points: _points, Histogram: _histogram, Survival: _survival}[
                type(content)
            ]
            add_legend(ax, drawer(ax, below, content), "best")
        if title is not None:
            ax.set_title(title, loc="left", fontsize="medium", parse_math=False, usetex=False)
    return np.ravel(axes)[0].figure


def _divide(ax: Any, rows: int, columns: int, **options: Any) -> list[Any]:
    """`ax` takes the first cell of the space that it had."""
    if ax.get_subplotspec() is None:
        return [
            ax,
            *(
                ax.inset_axes((1.3 * i, 0, 1, 1) if columns > 1 else (0, -0.35, 1, 0.3))
                for i in range(1, rows * columns)
            ),
        ]
    first, *others = ax.get_subplotspec().subgridspec(rows, columns, **options)
    ax.set_subplotspec(first)
    return [ax, *map(ax.figure.add_subplot, others)]


def _dots(ax: Any, x: np.ndarray, y: np.ndarray, y_error: Any = None, x_error: Any = None) -> Any:
    if len(x) > MOST_BARS:
        return ax.plot(
            x, y, ".", color="black", markersize=1.5, alpha=0.4, rasterized=True, zorder=1
        )[0]
    return ax.errorbar(x, y, y_error, x_error, "o", color="black", markersize=3, linewidth=0.8)


def _points(ax: Any, below: Any, points: Points) -> Key:
    x, mean, error, scatter = points.line
    key = [
        (_dots(ax, points.x, points.y, points.y_error, points.x_error), "data"),
        (*ax.plot(x, mean, color=INK, linewidth=1.4), "model"),
        (
            ax.fill_between(x, mean - error, mean + error, color=INK, alpha=0.3, linewidth=0),
            "1σ confidence",
        ),
    ]
    if scatter is not None:
        reach = np.hypot(error, scatter)
        key.append(
            (
                ax.fill_between(x, mean - reach, mean + reach, color=INK, alpha=0.12, linewidth=0),
                "1σ prediction",
            )
        )
    _dots(below, points.x, points.residuals)
    label_axes(ax, "", points.y_name)
    label_axes(below, points.x_name, "residual / σ")
    return key


def _histogram(ax: Any, below: Any, histogram: Histogram) -> Key:
    name, edges, counts, scatter, mean, x, parts = histogram
    centres = (edges[1:] + edges[:-1]) / 2

    def curve(heights: np.ndarray, **style: Any) -> Any:
        return (
            ax.stairs(heights, edges, baseline=None, **style)
            if x is None
            else ax.plot(x, heights, **style)[0]
        )

    key = [
        (
            _dots(
                ax,
                centres,
                counts,
                np.sqrt(np.abs(counts))
                * np.nanmedian(scatter / np.sqrt(np.where(mean > 0, mean, np.nan))),
            ),
            "data",
        ),
        (curve(np.sum(parts, axis=0), color=INK, linewidth=1.4), "model"),
    ]
    for i, part in enumerate(parts if len(parts) > 1 else []):
        key.append(
            (
                curve(part, color=PARTS[i % len(PARTS)], linestyle="--", linewidth=1.1),
                f"component {i + 1}",
            )
        )
    _dots(below, centres, (counts - mean) / np.where(scatter > 0, scatter, np.nan))
    ax.set_ylim(min(0, counts.min()), 1.15 * max(counts.max() + np.sqrt(counts.max()), mean.max()))
    label_axes(ax, "", "count per bin")
    label_axes(below, name, "residual / σ")
    return key


def _survival(ax: Any, below: Any, survival: Survival) -> Key:
    name, low, high, weights, x, model = survival
    times, surviving = _turnbull(low, high, weights)
    steps = ax.step(
        [x[0], *times, x[-1]],
        [1, *surviving, *surviving[-1:]] if len(times) else [1, 1],
        "black",
        where="post",
        linewidth=1,
    )
    key = [
        (*steps, "data, allowing for censoring"),
        (*ax.plot(x, model, color=INK, linewidth=1.4), "model"),
    ]
    _dots(below, times, surviving - np.interp(times, x, model))
    label_axes(ax, "", "fraction above")
    label_axes(below, name, "difference")
    return key


def _turnbull(
    low: np.ndarray, high: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The self-consistent survival curve, which for right-censored data is Kaplan and Meier's."""
    times = np.unique(high)
    first = np.where(low == high, np.searchsorted(times, low), np.searchsorted(times, low, "right"))
    last = np.searchsorted(times, high) + 1
    masses = np.full(len(times), 1 / len(times))
    for _ in range(200):
        cumulative = np.append(0, masses.cumsum())
        shares = weights / weights.sum() / np.maximum(cumulative[last] - cumulative[first], 1e-300)
        masses *= np.cumsum(
            np.bincount(first, shares, len(times) + 1) - np.bincount(last, shares, len(times) + 1)
        )[:-1]
    return times[np.isfinite(times)], (1 - masses.cumsum())[np.isfinite(times)]


def _images(axes: Sequence[Any], image: Image) -> None:
    common = {
        "vmin": min(np.nanmin(image.data), np.nanmin(image.model)),
        "vmax": max(np.nanmax(image.data), np.nanmax(image.model)),
    }
    styles = [common, common, {"vmin": -4, "vmax": 4, "cmap": "RdBu_r"}]
    for ax, values, name, style in zip(
        axes, image[:3], ("data", "model", "residual / σ"), styles, strict=True
    ):
        drawn = (
            ax.pcolormesh(*image.edges, values.T, **style)
            if image.edges
            else ax.imshow(values, origin="lower", **style)
        )
        ax.set_title(name, fontsize="medium")
        ax.figure.colorbar(drawn, ax=ax, shrink=0.85)
