"""A regression as points and a curve, for `Fit.plot`."""

from typing import Any

import numpy as np

from jaxmle.display.data_plots import Line, Points
from jaxmle.inference.prediction import FittedTerm
from jaxmle.ir import rowwise

CURVE_POINTS = 200


def regression(fitted: FittedTerm) -> Points:
    mean, error, scatter = map(np.ravel, fitted.predict())
    likelihood = fitted.problem.likelihood
    program = likelihood.program
    moving = likelihood.moving.intersection(_centre(fitted))
    columns = _columns(fitted, list(moving))
    column = columns[0] if len(columns) == 1 else -1
    plain = column in fitted.labels and program.shape(column) == mean.shape
    if plain:
        position = program.inputs.index(column)
        name, x = fitted.labels[column], np.asarray(fitted.problem.inputs[position])
    elif columns:  # with several covariates there is no one curve
        name, x = f"expected {fitted.label}", mean
    else:
        name, x = "row", np.arange(len(mean))

    order = np.argsort(x)
    line = Line(x[order], mean[order], error[order], scatter[order])
    if plain and _follows(fitted, _centre(fitted), column):
        before, after = fitted.problem.inputs[:position], fitted.problem.inputs[position + 1 :]
        with_scatter = _follows(fitted, list(fitted.term.parameters), column)
        line = _on_fine_grid(
            x, lambda at: fitted.predict(inputs=(*before, at, *after)), with_scatter
        )

    value = np.broadcast_to(fitted.value.ravel(), mean.shape)
    # The bar of a count would be that of its model, which the band already shows.
    bars = None if fitted.distribution.discrete else scatter
    return Points(name, fitted.label, x, value, None, bars, (value - mean) / scatter, line)


def with_both_errors(fitted: FittedTerm) -> Points:
    distribution, (x, y) = fitted.distribution, fitted.value.reshape(-1, 2).T
    across, up = np.reshape(distribution.standardised(fitted.value), (-1, 2)).T
    line = _on_fine_grid(x, lambda at: fitted.predict(at.reshape(distribution.batch_shape)), False)
    x_error = np.ravel(distribution.x_error)
    y_error = np.ravel(distribution.y_error)
    return Points("x", "y", x, y, x_error, y_error, np.sign(up) * np.hypot(across, up), line)


def _centre(fitted: FittedTerm) -> list[int]:
    """The variables that the centre of each row depends on."""
    term = fitted.term
    loc = getattr(term.distribution(term.parameters), "loc", None)
    return [loc] if isinstance(loc, int) else list(term.parameters)


def _columns(fitted: FittedTerm, variables: list[int]) -> list[int]:
    """The data with one element per row that some variables depend on."""
    likelihood, rows = fitted.problem.likelihood, fitted.value.shape[:1]
    return sorted(v for v in likelihood.given(variables) if likelihood.program.shape(v)[:1] == rows)


def _follows(fitted: FittedTerm, variables: list[int], column: int) -> bool:
    """Whether each row of the variables depends on that row of the column, and on no other data."""
    program = fitted.problem.likelihood.traced.program
    if program.types[column].dtype.kind != "f" or _columns(fitted, variables) != [column]:
        return False
    reached = program.downstream([column]).intersection(variables)
    return all(rowwise.is_rowwise_in(program, variable, [column]) for variable in reached)


def _on_fine_grid(x: np.ndarray, predict: Any, with_scatter: bool) -> Line:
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
