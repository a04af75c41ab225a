"""A regression as points and a curve, for `Fit.plot`."""

from collections.abc import Callable

import numpy as np

from jaxmle.display.data_plots import Line, Points
from jaxmle.inference.prediction import FittedTerm, Prediction

CURVE_POINTS = 200


def regression(fitted: FittedTerm) -> Points:
    """The values against their one covariate, or else against their expectation or their row."""
    mean, error, scatter = map(np.ravel, fitted.predict())
    structure, inputs = fitted.problem.likelihood.structure, fitted.problem.inputs
    columns = structure.covariates(fitted.term)
    only = columns[0] if [column.shape for column in columns] == [mean.shape] else None
    if only and only.label:
        name, x = only.label, np.asarray(inputs[only.position])
    elif columns:  # with several covariates there is no one curve
        name, x = f"expected {fitted.label}", mean
    else:
        name, x = "row", np.arange(len(mean))

    order = np.argsort(x)
    line = Line(x[order], mean[order], error[order], scatter[order])
    if only and only.label and structure.is_curve_in(fitted.term, only, with_scatter=False):
        before, after = inputs[: only.position], inputs[only.position + 1 :]
        with_scatter = structure.is_curve_in(fitted.term, only, with_scatter=True)
        line = _on_fine_grid(
            x, lambda at: fitted.predict(inputs=(*before, at, *after)), with_scatter
        )

    value = np.broadcast_to(fitted.value.ravel(), mean.shape)
    # The bar of a count would be that of its model, which the band already shows.
    bars = None if fitted.discrete else scatter
    return Points(name, fitted.label, x, value, None, bars, (value - mean) / scatter, line)


def with_both_errors(fitted: FittedTerm) -> Points:
    """The points and the curve of a term from `observe_xy`."""
    distribution, (x, y) = fitted.distribution, fitted.value.reshape(-1, 2).T
    across, up = np.reshape(distribution.standardised(fitted.value), (-1, 2)).T
    line = _on_fine_grid(x, lambda at: fitted.predict(at.reshape(distribution.batch_shape)), False)
    x_error = np.ravel(distribution.x_error)
    y_error = np.ravel(distribution.y_error)
    return Points("x", "y", x, y, x_error, y_error, np.sign(up) * np.hypot(across, up), line)


def _on_fine_grid(
    x: np.ndarray, predict: Callable[[np.ndarray], Prediction], with_scatter: bool
) -> Line:
    """The traced model takes as many points as there are rows, so the grid goes in pieces."""
    pieces = -(-CURVE_POINTS // len(x))
    grid = np.linspace(x.min(), x.max(), pieces * len(x))
    mean, error, scatter = (
        np.ravel(parts) for parts in zip(*map(predict, np.split(grid, pieces)), strict=True)
    )
    step = max(len(grid) // CURVE_POINTS, 1)
    return Line(
        grid[::step], mean[::step], error[::step], scatter[::step] if with_scatter else None
    )
