"""What the panels of `Fit.plot` show, as plain numbers."""

from typing import NamedTuple

import numpy as np

RESIDUAL, WHITENED = "residual / σ", "whitened\nresidual"


class Axis(NamedTuple):
    """The name and the scale of one axis."""

    name: str
    log: bool = False
    dates: bool = False  # whether places are days since Matplotlib's epoch
    ticks: tuple[str, ...] = ()  # the names of the places 0, 1, 2 and so on, if they are categories


class Band(NamedTuple):
    """A range of heights at each place."""

    name: str
    low: np.ndarray
    high: np.ndarray


class Line(NamedTuple):
    """A model's centre, with its bands from the narrowest to the widest."""

    x: np.ndarray
    mean: np.ndarray
    bands: tuple[Band, ...] = ()
    joined: bool = True  # false if the model is no curve in x, so that a line would zigzag


class Points(NamedTuple):
    """Values about one curve."""

    across: Axis
    up: Axis
    x: np.ndarray
    y: np.ndarray
    x_error: np.ndarray | None
    y_error: np.ndarray | None
    residuals: np.ndarray
    line: Line
    residual_name: str = RESIDUAL


class Curves(NamedTuple):
    """Several curves on the same axes, by name."""

    members: dict[str, Points]


class Histogram(NamedTuple):
    """Counts in bins. Every height is already scaled as `up` says."""

    across: Axis
    up: Axis
    edges: np.ndarray
    counts: np.ndarray
    errors: np.ndarray | None
    residuals: np.ndarray
    x: np.ndarray | None  # where the model and its parts are given; None for one value per bin
    model: np.ndarray
    parts: tuple[tuple[str, np.ndarray], ...] = ()
    band: Band | None = None


class Survival(NamedTuple):
    """Censored values, and the model's survival function."""

    name: str
    low: np.ndarray  # each true value is between these
    high: np.ndarray
    weights: np.ndarray
    x: np.ndarray
    model: np.ndarray


class Image(NamedTuple):
    """Values on a grid."""

    data: np.ndarray
    model: np.ndarray
    residuals: np.ndarray
    edges: list[np.ndarray]  # none for pixels
    residual_name: str = RESIDUAL


class Pulls(NamedTuple):
    """How far the fit is from each constraint, and its error, in that constraint's widths."""

    names: list[str]
    values: np.ndarray
    errors: np.ndarray


Content = Points | Curves | Histogram | Survival | Image | Pulls


class Panel(NamedTuple):
    """One cell of the figure."""

    title: str | None
    content: Content
