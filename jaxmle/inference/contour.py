"""Regions of ΔW in two parameters."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.display import plots
from jaxmle.inference import grid, outline
from jaxmle.inference.profiler import Profiler
from jaxmle.warning import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVELS = (-0.5, -2.0)
SIZE = 41
COARSE_SIZE, MANY_ROWS = 21, 2000  # where each point is costly; the lines are interpolated
MOST_POINTS = 2048  # along each side


@dataclasses.dataclass(frozen=True, eq=False)
class Contour:
    """ΔW on a grid of two parameters, and its lines at some levels. `Fit.contour` makes it.

    Attributes:
        names: The parameters along the horizontal and the vertical axis.
        x: The grid's values of the first parameter.
        y: Those of the second.
        delta_w: ΔW at `[iy, ix]`. It is NaN where the other parameters could not be fitted.
        levels: The values of ΔW at which the lines are drawn.
        best: The two parameters at the maximum.
        profiled: It is false if the other parameters were held at their best values.
        notes: Sentences that say where the region is open, meets a bound, or is masked.
        better: A point above the fit's maximum if one was met, and otherwise None.

    Example:
        >>> def model(a, b):
        ...     return -0.5 * (a - 1) ** 2 - 0.5 * (b / 2) ** 2
        >>> contour = jm.fit(model, {}, {"a": 0, "b": 1}).contour("a", "b")
        >>> contour.names, contour.levels, contour.delta_w.shape
        (('a', 'b'), (-0.5, -2.0), (41, 41))
    """

    names: tuple[str, str]
    x: np.ndarray
    y: np.ndarray
    delta_w: np.ndarray
    levels: tuple[float, ...]
    best: tuple[float, float]
    profiled: bool
    notes: tuple[str, ...]
    better: dict[str, float] | None
    _mesh: outline.Mesh = dataclasses.field(repr=False)

    @functools.cached_property
    def lines(self) -> list[list[np.ndarray]]:
        """For each level, its lines as arrays of points (m, 2).

        Example:
            >>> def model(a, b):
            ...     return -0.5 * (a - 1) ** 2 - 0.5 * (b / 2) ** 2
            >>> contour = jm.fit(model, {}, {"a": 0, "b": 1}).contour("a", "b")
            >>> inner = contour.lines[0][0]  # it reaches one error from the maximum
            >>> print(inner.max(axis=0).round(1))
            [2. 2.]
        """
        return outline.lines(self._mesh, self.levels)

    @property
    def coverage(self) -> tuple[float, ...]:
        """The probability that each level's region holds both true values, for large samples.

        Example:
            >>> def model(a, b):
            ...     return -0.5 * (a - 1) ** 2 - 0.5 * (b / 2) ** 2
            >>> contour = jm.fit(model, {}, {"a": 0, "b": 1}).contour("a", "b")
            >>> print(np.round(contour.coverage, 3))
            [0.393 0.865]
        """
        return tuple((-np.expm1(self.levels)).tolist())

    def plot(self, ax: "Axes | None" = None, *, legend: bool = True) -> "Axes":
        """Draw the regions and the maximum.

        Args:
            ax: The axes to draw on. Without them, a new figure is made.
            legend: Whether to say what each level means.

        Returns:
            The axes that were drawn on.

        Example:
            >>> def model(a, b):
            ...     return -0.5 * (a - 1) ** 2 - 0.5 * (b / 2) ** 2
            >>> contour = jm.fit(model, {}, {"a": 0, "b": 1}).contour("a", "b")
            >>> contour.plot().get_xlabel()
            'a'
        """
        return plots.contour(ax, self._region(), legend)

    def _region(self) -> plots.Region:
        iy, ix = np.nonzero(np.isnan(self.delta_w))
        return plots.Region(
            self.names, self.levels, self.lines, self._mesh, self.best, self.profiled, self.notes,
            masked=np.column_stack([self.x[ix], self.y[iy]]),
            limits=(self.x[0], self.x[-1], self.y[0], self.y[-1]),
        )  # fmt: skip


def levels_for(
    levels: Sequence[float] | float, coverage: Sequence[float] | float | None
) -> tuple[float, ...]:
    """The values of ΔW that the user asked for, in either way."""
    if coverage is not None:
        if levels is not LEVELS:
            raise ValueError("Give `levels` or `coverage`, not both.")
        chances = np.ravel(coverage).astype(float)
        if not chances.size or not np.all((chances > 0) & (chances < 1)):
            raise ValueError(
                "`coverage` takes probabilities between 0 and 1, such as (0.68, 0.95); got "
                f"{coverage!r}."
            )
        return tuple(np.log1p(-chances).tolist())
    drops = np.ravel(levels).astype(float)
    if not drops.size or not np.all((drops < 0) & np.isfinite(drops)):
        raise ValueError(
            f"`levels` are values of ΔW, which are negative, such as (-0.5, -2.0); got {levels!r}."
        )
    return tuple(drops.tolist())


def find_contour(
    profiler: Profiler,
    names: Sequence[str],
    levels: tuple[float, ...],
    size: Any,
    limits: Any,
    profile: bool,
) -> Contour:
    """The result of `Fit.contour`."""
    if profiler.corrected:
        raise ValueError(
            "With `weights` or `clusters`, ΔW in two parameters has no fixed relation to a "
            "probability, so a contour would mislead. Use interval() and profile(), which are "
            "corrected, or "
            "`covariance`."
        )
    indices = [profiler.index(name) for name in names]
    if indices[0] == indices[1]:
        raise ValueError(f"A contour needs two different parameters; got {names[0]!r} twice.")
    is_coarse = size is None and profiler.problem.likelihood.largest >= MANY_ROWS
    usual = COARSE_SIZE if is_coarse else SIZE
    sizes = tuple(size) if np.shape(size) == (2,) else (usual if size is None else size,) * 2
    sizes = tuple(grid.check_size(count, MOST_POINTS) for count in sizes)
    held = ~np.isin(np.arange(len(profiler.names)), indices) & (not profile)
    drop = -min(levels)
    ranges = _ranges(profiler, indices, names, limits, drop, held)

    x, y = (np.linspace(r.low, r.high, count) for r, count in zip(ranges, sizes, strict=True))
    found = grid.evaluate(profiler, indices, np.stack(np.meshgrid(x, y), axis=-1), held, drop)
    mesh, flaws = outline.mesh(profiler, indices, x, y, found, held, levels, is_coarse)

    notes = [f"The region {note}." for r in ranges for note in r.notes] + flaws
    if notes:
        warn(f"Contour of {names[0]} and {names[1]} at ΔW = {-drop:.3g}: {' '.join(notes)}")
    return Contour(
        names=(profiler.names[indices[0]], profiler.names[indices[1]]),
        x=x,
        y=y,
        delta_w=found.delta_w,
        levels=levels,
        best=tuple(profiler.top.x[0, indices].tolist()),
        profiled=not held.any(),
        notes=tuple(notes),
        better=profiler.report_better_maximum(),
        _mesh=mesh,
    )


def _ranges(
    profiler: Profiler,
    indices: list[int],
    names: Sequence[str],
    limits: Any,
    drop: float,
    held: np.ndarray,
) -> list[grid.Range]:
    if isinstance(limits, Mapping):
        if stray := [name for name in limits if name not in names]:
            raise ValueError(f"`limits` has {stray[0]!r}, which is not an axis of this contour.")
        limits = [limits.get(name) for name in names]
    if limits is not None and len(limits) != 2:
        raise ValueError(f"`limits` must be ((x_low, x_high), (y_low, y_high)); got {limits!r}.")
    pairs = dict(zip(indices, (None, None) if limits is None else limits, strict=True))
    ranges = {
        index: grid.given_range(profiler, index, pair)
        for index, pair in pairs.items()
        if pair is not None
    }
    if missing := [index for index in indices if index not in ranges]:
        ranges.update(
            zip(
                missing,
                grid.find_ranges(profiler, missing, drop, held if held.any() else None),
                strict=True,
            )
        )
    return [ranges[index] for index in indices]
