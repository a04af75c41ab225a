"""How far each of the other parameters can move the one of interest."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxmle.display import impacts as plots
from jaxmle.display import summary
from jaxmle.engine import evaluate
from jaxmle.inference.prefit import prefit
from jaxmle.inference.profiler import Profiler
from jaxmle.ir import derivatives
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import pairs
from jaxmle.solver.solution import Solution
from jaxmle.warning import warn

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

MOST_CHORDS = 30
CLOSE = 1e-10  # the square of the last step, in errors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Impacts(summary.Printable):
    """The shifts of one parameter as each of the others is held one error away from its value.

    Attributes:
        name: The parameter of interest.
        names: The other free scalars, with the largest impact first. The arrays follow them.
        up: The shift with each held one error above its value, and the rest fitted again. It is
            NaN for a parameter that has no error, or if that fit failed.
        down: The shift with each held one error below its value.
        values: The fitted value of each.
        errors: The error of each.

    Example:
        >>> from jaxmle.demo import CCN_DATA, ccn
        >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
        >>> fit.impacts("C").names
        ('k',)
    """

    name: str
    names: tuple[str, ...]
    up: np.ndarray
    down: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    _prefit: Callable[[], np.ndarray]  # the values and the errors that the constraints give

    @property
    def pulls(self) -> np.ndarray:
        """Each value less that of the constraints alone, in their errors; NaN if there is none.

        Example:
            >>> def model(y, mu, shift):
            ...     return {"y": -0.5 * (y - mu - shift) ** 2, "shift": -0.5 * (shift / 2) ** 2}
            >>> impacts = jm.fit(model, {"y": 3.0}, {"mu": 0, "shift": 1}).impacts("mu")
            >>> abs(impacts.pulls).round(3)
            array([0.])
        """
        centres, widths = self._prefit()
        return (self.values - centres) / widths

    @property
    def pull_errors(self) -> np.ndarray:
        """Each error over that of the constraints alone. Below 1, the data constrain it too.

        Example:
            >>> def model(y, mu, shift):
            ...     return {"y": -0.5 * (y - mu - shift) ** 2, "shift": -0.5 * (shift / 2) ** 2}
            >>> impacts = jm.fit(model, {"y": 3.0}, {"mu": 0, "shift": 1}).impacts("mu")
            >>> impacts.pull_errors.round(3)
            array([1.])
        """
        return self.errors / self._prefit()[1]

    def to_frame(self) -> "pandas.DataFrame":
        """Tabulate the impacts.

        Returns:
            A pandas data frame with a row for each of `names`, and the columns `up`, `down`,
            `value`, `error`, `pull` and `pull_error`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.impacts("C").to_frame().shape
            (1, 6)
        """
        import pandas

        columns = {"up": self.up, "down": self.down, "value": self.values, "error": self.errors}
        columns |= {"pull": self.pulls, "pull_error": self.pull_errors}
        return pandas.DataFrame(columns, index=pandas.Index(self.names, name="name"))

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> "Axes":
        """Draw the impacts as bars, with the pulls over them as points.

        Args:
            ax: The axes to draw on. By default a new figure is made.
            top: The number of parameters to show.

        Returns:
            The axes of the impacts. Those of the pulls are their twin.

        Raises:
            ValueError: If `top` is not a positive whole number.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.impacts("C").plot().get_xlabel()
            'shift of C'
        """
        if not isinstance(top, int | np.integer) or top < 1:
            raise ValueError(f"`top` must be a positive whole number; got {top!r}.")
        columns = self.up, self.down, self.values, self.errors, self.pulls, self.pull_errors
        rows = plots.Rows(self.names[:top], *(column[:top] for column in columns))
        return plots.draw(ax, self.name, rows)

    def _summary(self) -> summary.Summary:
        rows = [
            [name, f"{up:+.3g}", f"{down:+.3g}"]
            for name, up, down in zip(self.names, self.up, self.down, strict=True)
        ]
        if (rest := len(rows) - summary.FEW_ROWS) > 1:
            rows[summary.FEW_ROWS :] = [[f"... {rest:,} more", "", ""]]
        header = ["held at", "+1 error", "-1 error"]
        return summary.Summary(f"Impacts on {self.name}", "", [], [header, *rows])


def find_impacts(profiler: Profiler, solution: Solution, name: str) -> Impacts:
    """See `Fit.impacts`. All the fits are one batch, which compiles nothing for a parameter."""
    index, x, errors = profiler.index(name), np.asarray(solution.x), np.asarray(solution.errors)
    others = np.delete(np.arange(len(x)), index)
    if not len(others):
        raise ValueError(f"{name!r} is the only free parameter, so nothing has an impact on it.")
    shifts, moved = np.full((2, len(x)), np.nan), others[errors[others] > 0]
    if len(moved):
        shifts[:, moved] = _conditional(profiler, moved, errors[moved])[..., index] - x[index]
    profiler.report_better_maximum()
    if failed := [profiler.names[i] for i in moved if np.isnan(shifts[:, i]).any()]:
        warn(
            f"An impact of {summary.listed(failed)} is NaN: the other parameters could not be "
            "fitted one error away."
        )
    sizes = np.nan_to_num(np.fmax(*np.abs(shifts[:, others])), nan=-1)
    order = others[np.argsort(-sizes, kind="stable")]
    nominal = functools.cache(lambda: prefit(profiler, index)[:, order])
    names = tuple(profiler.names[i] for i in order)
    up, down = shifts[:, order]
    return Impacts(profiler.names[index], names, up, down, x[order], errors[order], nominal)


def _conditional(profiler: Profiler, moved: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The best points with each parameter held up, then down. One that meets a bound stops."""
    x, held = profiler.top.x[0], np.tile(moved, 2)
    wanted = x[held] + np.concatenate([errors, -errors])
    pinned = np.eye(len(x), dtype=bool)[held]
    starts = np.clip(np.where(pinned, wanted[:, None], x), profiler.lower, profiler.upper)
    points = _by_chords(profiler, starts, held)
    if len(rest := np.flatnonzero(np.isnan(points).any(axis=1))):
        found = profiler.maximise(starts[rest], pinned[rest], 0 * rest, thorough=True)
        points[rest] = np.where(found.good[:, None], found.x, np.nan)
    return points.reshape(2, len(moved), -1)


def _by_chords(profiler: Profiler, starts: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Newton's method with the fit's own Hessian, which is nearly right one error away.

    A step costs one gradient, where the solver's costs one for each parameter. The rows that do
    not converge, or that change which bounds are active, are NaN.
    """
    top, found = profiler.top.take(0), np.full_like(starts, np.nan)
    if not top.ok:
        return found
    free, scales = ~top.held, profiler.scales()[0]
    units, curvature = np.outer(scales, scales), -top.hessian / profiler.strength[0]
    inverse = np.linalg.inv(np.where(pairs(free), curvature * units, np.eye(len(free))))
    inverse = np.where(pairs(free), inverse * units, 0)
    # How all the parameters follow the held one of each row.
    follow, live = inverse[held] / inverse[held, held][:, None], np.arange(len(held))
    x, last = top.x + follow * (starts - top.x)[live, held, None], np.full(len(held), np.inf)
    for _ in range(MOST_CHORDS):
        x[live, held[live]] = starts[live, held[live]]
        inside = ((profiler.lower <= x[live]) & (x[live] <= profiler.upper)).all(axis=1)
        if not len(live := live[inside]):
            break
        score = evaluate.call_each(profiler.problem, _score, x[live])
        step = score @ inverse
        step -= follow[live] * step[np.arange(len(live)), held[live], None]
        x[live] += step
        gain = np.abs(np.sum(step * score, axis=1)) * profiler.strength[0]
        stays = (free | (score * top.score > 0)).all(axis=1)
        done = live[(gain < CLOSE) & stays]
        found[done] = x[done]
        closing, last[live] = (gain >= CLOSE) & (gain < last[live]), gain
        live = live[closing]
    return found


def _score(objective: Objective, x: Array) -> Array:
    return derivatives.gradient(objective.value, x)
