"""Figures of data, model and residuals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.display.contents import (
    RESIDUAL,
    Axis,
    Curves,
    Histogram,
    Image,
    Panel,
    Points,
    Pulls,
    Survival,
)
from jaxmle.display.style import GUIDE, INK, Key, add_legend, figure_of, label_axes

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

PARTS = ("#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#e6ab02", "#a6761d", "#666666")
MOST_BARS = 300  # points; beyond that, they are drawn as dots
MOST_NAMES = 30  # of pulls; beyond that, only the largest are named


def draw(given: "Axes | Sequence[Axes] | None", panels: Sequence[Panel]) -> "Figure":
    """One panel on each of the axes, with its residuals inside the same space."""
    axes = _new_axes(panels) if given is None else list(np.ravel(np.asarray(given, object)))
    if len(axes) == 1 < len(panels):
        axes = _divide(axes[0], 1, len(panels))
    if len(axes) != len(panels):
        raise ValueError(
            f"`ax` must be one axes, or one for each of the {len(panels)} panels; got {len(axes)}."
        )
    for ax, (title, content) in zip(axes, panels, strict=True):
        if isinstance(content, Image):
            _images(_divide(ax, 1, 3), content)
        elif isinstance(content, Pulls):
            _pulls(ax, content)
        else:
            _with_residuals(ax, content)
        if title is not None:
            ax.set_title(title, loc="left", fontsize="medium", parse_math=False, usetex=False)
    return figure_of(axes[0])


def _new_axes(panels: Sequence[Panel]) -> list["Axes"]:
    import matplotlib.pyplot as plt

    images = any(isinstance(panel.content, Image) for panel in panels)
    columns = 1 if images else min(len(panels), 3 if len(panels) > 4 else 2)
    rows = -(-len(panels) // columns)
    size = (10, 3.3 * rows) if images else (5.4 * columns, 4.6 * rows)
    figure = plt.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(rows, columns, i + 1) for i in range(len(panels))]


def _divide(ax: "Axes", rows: int, columns: int, **options: Any) -> list["Axes"]:
    """`ax` takes the first cell of the space that it had."""
    space = ax.get_subplotspec()
    if space is None:
        return [
            ax,
            *(
                ax.inset_axes((1.3 * i, 0, 1, 1) if columns > 1 else (0, -0.35, 1, 0.3))
                for i in range(1, rows * columns)
            ),
        ]
    cells = space.subgridspec(rows, columns, **options)
    ax.set_subplotspec(cells[0])
    return [ax, *(ax.figure.add_subplot(cells[i]) for i in range(1, rows * columns))]


def _with_residuals(ax: "Axes", content: Points | Curves | Histogram | Survival) -> None:
    below = _divide(ax, 2, 1, height_ratios=(3, 1), hspace=0.05)[1]
    below.sharex(ax)
    below.axhline(0, color=GUIDE, linewidth=0.8)
    match content:
        case Points():
            key = _points(ax, below, content)
        case Curves():
            key = _curves(ax, below, content)
        case Histogram():
            key = _histogram(ax, below, content)
        case Survival():
            key = _survival(ax, below, content)
    ax.tick_params(which="both", labelbottom=False)
    add_legend(ax, key, "best")


def _frame(ax: "Axes", below: "Axes", across: Axis, up: Axis, residual_name: str) -> None:
    from matplotlib import dates

    if across.log:
        ax.set_xscale("log")
    if across.dates:
        locator = dates.AutoDateLocator()
        below.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    if across.ticks:
        places = range(0, len(across.ticks), -(-len(across.ticks) // MOST_NAMES))
        names = [across.ticks[i] for i in places]
        turn = 90 if sum(map(len, names)) > 40 else 0
        below.set_xticks(places, names, rotation=turn, parse_math=False, usetex=False)
    if up.log:
        ax.set_yscale("log")
    label_axes(ax, "", up.name)
    label_axes(below, across.name, residual_name)


def _dots(
    ax: "Axes",
    x: np.ndarray,
    y: np.ndarray,
    y_error: np.ndarray | None = None,
    x_error: np.ndarray | None = None,
) -> "Artist | tuple[Artist, ...]":
    if len(x) > MOST_BARS:
        return ax.plot(
            x, y, ".", color="black", markersize=1.5, alpha=0.4, rasterized=True, zorder=1
        )[0]
    return ax.errorbar(x, y, y_error, x_error, "o", color="black", markersize=3, linewidth=0.8)


def _points(ax: "Axes", below: "Axes", points: Points) -> Key:
    x, mean, bands, joined = points.line
    key: Key = [
        (_dots(ax, points.x, points.y, points.y_error, points.x_error), "data"),
        (*ax.plot(x, mean, "-" if joined else "_", color=INK, linewidth=1.4, ms=9), "model"),
    ]
    for (name, low, high), alpha in zip(bands[::-1], (0.12, 0.3), strict=False):
        key.insert(2, (ax.fill_between(x, low, high, color=INK, alpha=alpha, linewidth=0), name))
    _dots(below, points.x, points.residuals)
    _frame(ax, below, points.across, points.up, points.residual_name)
    return key


def _curves(ax: "Axes", below: "Axes", curves: Curves) -> Key:
    """A few curves are each named. Many are coloured in order, and a few of those named."""
    from matplotlib import colormaps

    count, key = len(curves.members), []
    shades = colormaps["viridis"](np.linspace(0, 0.9, count)).tolist()
    colours: Sequence[ColorType] = PARTS if count <= len(PARTS) else list(map(tuple, shades))
    named = range(count) if count <= len(PARTS) else np.linspace(0, count - 1, 4).round()
    size = 5 if count <= len(PARTS) else 2.5
    for i, (name, points) in enumerate(curves.members.items()):
        for axes, y in ((ax, points.y), (below, points.residuals)):
            axes.plot(points.x, y, ".", color=colours[i], markersize=size, alpha=0.7)
        (line,) = ax.plot(points.line.x, points.line.mean, color=colours[i], linewidth=1)
        key += [(line, name)] if i in named else []
    every = curves.members.values()
    across, up = (
        axes[0] if len(set(axes)) == 1 else Axis(word, all(a.log for a in axes))
        for word, axes in (("x", [p.across for p in every]), ("value", [p.up for p in every]))
    )
    _frame(ax, below, across, up, next(iter(every)).residual_name)
    return key


def _histogram(ax: "Axes", below: "Axes", histogram: Histogram) -> Key:
    across, up, edges, counts, errors, residuals, x, model, parts, band = histogram
    centres = np.sqrt(edges[1:] * edges[:-1]) if across.log else (edges[1:] + edges[:-1]) / 2

    def curve(heights: np.ndarray, **style: Any) -> "Artist":
        if x is None:
            return ax.stairs(heights, edges, baseline=None, **style)
        return ax.plot(x, heights, **style)[0]

    key: Key = [
        (_dots(ax, centres, counts, errors), "data"),
        (curve(model, color=INK, linewidth=1.4), "model"),
    ]
    for i, (name, part) in enumerate(parts):
        key.append((curve(part, color=PARTS[i % len(PARTS)], linestyle="--", linewidth=1.1), name))
    if band is not None:
        shade = ax.stairs(band.high, edges, baseline=band.low, fill=True, color=INK, alpha=0.15)
        key.append((shade, band.name))
    _dots(below, centres, residuals)
    _frame(ax, below, across, up, RESIDUAL)
    if not across.ticks and np.array_equal(centres, np.arange(len(centres))):
        below.locator_params("x", integer=True)
    if not up.log:
        # A density may have a pole, which should not flatten the rest.
        tops = counts if errors is None else counts + errors
        peak = np.nanmax(model) if x is None else min(np.nanmax(model), 2 * tops.max())
        highest = max(tops.max(), peak, 0 if band is None else np.nanmax(band.high))
        ax.set_ylim(
            min(0, 1.1 * counts.min()) - 0.02 * highest * (counts == 0).any(), 1.15 * highest
        )
    return key


def _pulls(ax: "Axes", pulls: Pulls) -> None:
    names, values, errors = pulls
    rows, many = np.arange(len(names)), len(names) > MOST_NAMES
    for width, alpha in ((2, 0.08), (1, 0.12)):
        ax.axvspan(-width, width, color=INK, alpha=alpha, linewidth=0)
    ax.axvline(0, color=GUIDE, linewidth=0.8)
    size, weight = (2, 0.4) if many else (4, 1)
    ax.errorbar(values, rows, None, errors, "o", color="black", markersize=size, linewidth=weight)
    # Each stretch of rows has room for one name, which goes to its largest pull.
    named: list[int] = []
    for i in np.argsort(-np.abs(values)):
        if all(abs(i - other) >= len(names) / MOST_NAMES for other in named):
            named.append(int(i))
    named = sorted(named[: MOST_NAMES // 3] if many else named)
    labels = [names[i] for i in named]
    ax.set_yticks(named, labels, fontsize="small", parse_math=False, usetex=False)
    reach = 1.05 * np.nanmax(np.abs(values) + np.nan_to_num(errors), initial=2.4)
    ax.set(xlim=(-reach, reach), ylim=(len(names) - 0.5, -0.5))
    label_axes(ax, "pull: (fitted − constraint) / σ of the constraint", "")


def _survival(ax: "Axes", below: "Axes", survival: Survival) -> Key:
    name, low, high, weights, x, model = survival
    times, surviving = _turnbull(low, high, weights)
    steps = ax.step(
        [x[0], *times, x[-1]],
        [1, *surviving, *surviving[-1:]] if len(times) else [1, 1],
        "black",
        where="post",
        linewidth=1,
    )
    key: Key = [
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


def _images(axes: Sequence["Axes"], image: Image) -> None:
    common: dict[str, Any] = {
        "vmin": min(np.nanmin(image.data), np.nanmin(image.model)),
        "vmax": max(np.nanmax(image.data), np.nanmax(image.model)),
    }
    styles = [common, common, {"vmin": -4, "vmax": 4, "cmap": "RdBu_r"}]
    for ax, values, name, style in zip(
        axes, image[:3], ("data", "model", image.residual_name), styles, strict=True
    ):
        drawn = (
            ax.pcolormesh(*image.edges, values.T, **style)
            if image.edges
            else ax.imshow(values, origin="lower", **style)
        )
        ax.set_title(name, fontsize="medium")
        ax.figure.colorbar(drawn, ax=ax, shrink=0.85)
