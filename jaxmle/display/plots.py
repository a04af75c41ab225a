"""Figures of profiles and regions."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxmle.display.style import (
    GUIDE,
    INK,
    SHADE,
    Key,
    add_legend,
    grid_of_axes,
    label_axes,
    one_axes,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

STYLES: tuple[Any, ...] = ("-", "--", "-.", ":")
PROFILE_LEVELS = (-0.5, -2.0)


class Curve(NamedTuple):
    """A profile, as plain numbers."""

    name: str
    values: np.ndarray
    delta_w: np.ndarray
    best: float


class Region(NamedTuple):
    """A contour, as plain numbers."""

    names: tuple[str, str]
    levels: tuple[float, ...]
    lines: list[list[np.ndarray]]
    mesh: tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y and ΔW, for shading
    best: tuple[float, float]
    profiled: bool
    notes: tuple[str, ...]
    masked: np.ndarray  # points (m, 2)
    limits: tuple[float, float, float, float]


def profile(ax: "Axes | None", curve: Curve, relative: bool) -> "Axes":
    """One profile, with its levels in the legend."""
    ax = one_axes(ax)
    add_legend(ax, _draw_curve(ax, curve, relative), loc="upper center", headroom=3)
    return ax


def contour(ax: "Axes | None", region: Region, legend: bool) -> "Axes":
    """One region, with the meaning of each level in the legend."""
    ax = one_axes(ax)
    key = _draw_region(ax, region)
    key += [_remark(note) for note in region.notes]
    if legend:
        add_legend(
            ax, key, loc="upper left", headroom=sum(label.count("\n") + 1 for _, label in key)
        )
    return ax


def corner(
    axes: np.ndarray | None, curves: Sequence[Curve], regions: Mapping[tuple[int, int], Region]
) -> "Figure":
    """Profiles on the diagonal and `regions[row, column]` below it. Returns the figure."""
    count = len(curves)
    grid = grid_of_axes(axes, (count, count), (max(2.0 * count, 6.4),) * 2)

    key: dict[str, Any] = {}
    for row, column in np.ndindex(count, count):
        ax: Axes = grid.item(row, column)
        if column > row:
            ax.set_axis_off()
            continue
        if column == row:
            entries = _draw_curve(ax, curves[row], relative=False)
            ax.yaxis.set(ticks_position="right", label_position="right")
            # Only the last of these labels has no panel to its right to push away.
            for part in (ax.yaxis, ax.yaxis.label):
                part.set_in_layout(row == count - 1)
        else:
            entries = _draw_region(ax, regions[row, column])
            entries += map(_remark, regions[row, column].notes)
            ax.set_ylim(*curves[row].values[[0, -1]])
            ax.yaxis.label.set_visible(column == 0)
            ax.tick_params(labelleft=column == 0)
        if column < row or count == 1:
            key |= {label: handle for handle, label in entries}
        ax.set_xlim(*curves[column].values[[0, -1]])
        ax.xaxis.label.set_visible(row == count - 1)
        ax.tick_params(labelbottom=row == count - 1, labelsize="small")
        ax.locator_params(nbins=4)
        ax.xaxis.labelpad = 14  # below any common power of ten
    entries = [
        (handle, textwrap.fill(label, 44 if count > 2 else 30)) for label, handle in key.items()
    ]
    add_legend(grid[0, -1], entries, loc="upper right").set_in_layout(False)
    return grid[0, 0].figure


def _draw_curve(ax: "Axes", curve: Curve, relative: bool) -> Key:
    scale: Callable[[Any], Any] = np.exp if relative else np.asarray
    ax.plot(curve.values, scale(curve.delta_w), color=INK, linewidth=1.6)
    key: Key = [
        (
            *ax.plot(curve.best, scale(0.0), "o", color="black", markersize=4, clip_on=False),
            "maximum",
        )
    ]
    for level, style in zip(PROFILE_LEVELS, STYLES, strict=False):
        sigma = math.sqrt(-2 * level)
        label = f"{_level(level)}: the {sigma:g}σ interval, {math.erf(sigma / math.sqrt(2)):.1%}"
        key.append((ax.axhline(scale(level), color=GUIDE, linestyle=style, linewidth=0.8), label))
    known = np.isfinite(curve.delta_w)
    lowest = curve.delta_w.min(where=known, initial=-2.5)
    highest = curve.delta_w.max(where=known, initial=0)
    ax.set_xlim(*curve.values[[0, -1]])
    ax.set_ylim(
        (0, 1.05 * math.exp(min(highest, 100))) if relative else (lowest, highest - 0.05 * lowest)
    )
    label_axes(ax, curve.name, "relative likelihood" if relative else "ΔW")
    return key


def _draw_region(ax: "Axes", region: Region) -> Key:
    from matplotlib.patches import Patch

    key: Key = []
    delta_w = region.mesh[2]
    for rank, i in enumerate(np.argsort(region.levels)[::-1]):
        level, style = region.levels[i], STYLES[rank % len(STYLES)]
        if np.any(delta_w > level):
            ax.contourf(*region.mesh, [level, np.nanmax(delta_w) + 1], colors=[INK], alpha=SHADE)
        for line in region.lines[i]:
            ax.plot(*line.T, color=INK, linestyle=style, linewidth=1.1)
        opacity = 1 - (1 - SHADE) ** (len(region.levels) - rank)
        patch = Patch(facecolor=(INK, opacity), edgecolor=INK, linestyle=style, linewidth=1.1)
        key.append((patch, _meaning(level, region.profiled)))
    key.append((*ax.plot(*region.best, "+", color="black", markersize=8, clip_on=False), "maximum"))
    if len(region.masked):
        key.append(
            (*ax.plot(*region.masked.T, "x", color="0.6", markersize=2.5), "masked: W is unknown")
        )
    ax.axis(region.limits)
    label_axes(ax, *region.names)
    return key


def _meaning(level: float, profiled: bool) -> str:
    if not profiled:
        return f"{_level(level)}, other parameters held"
    return (
        f"{_level(level)}: projects to ±{math.sqrt(-2 * level):.3g}σ, encloses "
        f"{-math.expm1(level):.1%}"
    )


def _level(level: float) -> str:
    return f"ΔW = \N{MINUS SIGN}{float(f'{-level:.3g}')}"


def _remark(text: str) -> tuple[Any, str]:
    from matplotlib.lines import Line2D

    return Line2D([], [], linestyle="none"), textwrap.fill(text, 60)
