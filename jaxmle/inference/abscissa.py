"""What `Fit.plot` draws along the horizontal axis, and on which scale.

These rules choose a view, and no number depends on them. `x=` overrides them.
"""

import datetime
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxmle.display.contents import Axis
from jaxmle.engine.problem import Problem
from jaxmle.inference.prediction import FittedTerm
from jaxmle.model.binding import FACTORS, suggestion
from jaxmle.model.data import Each, column_names, numeric
from jaxmle.model.structure import Column

LOG_SPAN = 20  # the least ratio of its ends at which an axis may be logarithmic


class Abscissa(NamedTuple):
    """A place for each value."""

    name: str
    values: np.ndarray
    column: Column | None = None  # if the model reads it
    dates: bool = False  # as in `Axis`
    ticks: tuple[str, ...] = ()

    @property
    def is_named(self) -> bool:
        """Whether it is an entry of `data` that the model reads.

        An array that the model closes over is no axis: it may be -t, or t in any units.
        """
        return self.column is not None and self.column.label is not None

    @property
    def axis(self) -> Axis:
        """Logarithmic if that spreads the places much more evenly."""
        places = np.unique(self.values)
        if self.dates or self.ticks:
            return Axis(self.name, False, self.dates, self.ticks)
        if len(places) < 4 or not 0 < LOG_SPAN * places[0] <= places[-1]:
            return Axis(self.name)
        return Axis(self.name, bool(_unevenness(np.log(places)) < _unevenness(places) / 2))


def _unevenness(places: np.ndarray) -> float:
    even = np.linspace(places[0], places[-1], len(places))
    return np.abs(places - even).mean() / abs(places[-1] - places[0])


def is_regular(places: np.ndarray) -> bool:
    """Whether places are evenly spaced in order, on a linear or a logarithmic scale."""
    if len(places) < 3 or not is_monotonic(places):
        return False
    scales = [places, np.log(places)] if places.min() > 0 else [places]
    return min(map(_unevenness, scales)) < 1e-3


def is_monotonic(places: np.ndarray, axis: int = 0) -> bool:
    """Whether places only rise, or only fall, along an axis."""
    steps = np.diff(places, axis=axis)
    return bool(steps.size and (np.all(steps > 0) or np.all(steps < 0)))


def is_smooth(heights: np.ndarray) -> bool:
    """Whether neighbours are much more alike than values in a random order would be."""
    return bool(np.sum(np.diff(heights) ** 2) <= np.sum((heights - heights.mean()) ** 2))


def of_column(problem: Problem, column: Column) -> Abscissa:
    """A column that the model reads."""
    return Abscissa(column.label or "label", np.asarray(problem.inputs[column.position]), column)


def read_by(fitted: FittedTerm) -> list[Abscissa]:
    """The real arrays on which the centre of a term depends, those of `data` first."""
    columns = fitted.problem.likelihood.structure.read_by_centre(fitted.term)
    found = [of_column(fitted.problem, c) for c in sorted(columns, key=lambda c: not c.label)]
    return [one for one in found if one.values.size > 1 and one.values.dtype.kind != "c"]


def requested(problem: Problem, x: str | ArrayLike, sources: Sequence[object]) -> Abscissa:
    """What the user gave as `x`. Entries that the model does not read are in the `sources`."""
    if not isinstance(x, str):
        return _unread("x", x)
    columns = {c.label: c for c in problem.likelihood.structure.columns.values() if c.label}
    if x in columns:
        return _checked(of_column(problem, columns[x]))
    names = list(columns)
    for data in sources:
        names += [name for name in column_names(data) if name not in (*names, *FACTORS)]
        if x in names:
            entry = data[x]  # type: ignore[index]
            if isinstance(entry, Each):
                raise ValueError(
                    f"{x!r} differs per fit and the model does not read it, so a fit of the batch "
                    "does not keep it. Give this fit's own values as `x`."
                )
            return _unread(x, entry)
    raise ValueError(
        f"`x` must name an entry of `data`, and {x!r} is none."
        + (suggestion(x, names) or f" Its entries are {', '.join(map(str, names))}.")
    )


def _unread(name: str, entry: object) -> Abscissa:
    """An entry that no model reads may also hold dates or text."""
    from matplotlib.dates import date2num

    array = np.asarray(entry)
    first = array.flat[0] if array.size else None
    if isinstance(first, np.datetime64 | datetime.date):
        return _checked(Abscissa(name, date2num(array), dates=True))
    if isinstance(first, str):
        texts = array.astype(str)
        codes = {text: i for i, text in enumerate(dict.fromkeys(texts.ravel().tolist()))}
        return Abscissa(name, np.vectorize(codes.get, [float])(texts), ticks=tuple(codes))
    return _checked(Abscissa(name, numeric(entry, f"`x` ({name!r})")))


def _checked(x: Abscissa) -> Abscissa:
    values = np.asarray(x.values)
    if values.dtype.kind == "c" or not np.isfinite(values).all():
        raise ValueError(f"`x` must hold finite real numbers, and {x.name!r} does not.")
    return x._replace(values=values.astype(float))
