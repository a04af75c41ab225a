"""A regression as points and curves, for `Fit.plot`."""

import copy
from collections.abc import Callable, Iterable

import numpy as np

from jaxmle.display.contents import RESIDUAL, WHITENED, Axis, Band, Curves, Line, Points
from jaxmle.distributions import Binomial, MultivariateNormal
from jaxmle.distributions.foreign import Foreign
from jaxmle.inference import abscissa, bands, binning
from jaxmle.inference.abscissa import Abscissa
from jaxmle.inference.prediction import FittedTerm
from jaxmle.solver.solution import Solution

CURVE_POINTS = 200
MOST_CURVES = 100
FEWEST_POINTS = 5  # on a curve, unless a coordinate says that it runs that way
MOST_ELONGATED = 4  # an array whose sides differ by more is no picture


def residuals_of(
    fitted: FittedTerm, mean: np.ndarray, scatter: np.ndarray
) -> tuple[np.ndarray, str]:
    """Residuals that are uncorrelated with unit variance if the model is right, and their name."""
    distribution = fitted.distribution
    if isinstance(distribution, Foreign) and hasattr(distribution.original(), "covariance_matrix"):
        distribution = MultivariateNormal(mean, distribution.original().covariance_matrix)
    if isinstance(distribution, MultivariateNormal):
        return np.asarray(distribution.standardised(fitted.value)), WHITENED
    return binning.in_errors(fitted.value - mean, scatter), RESIDUAL


def is_curve(fitted: FittedTerm, x: Abscissa, with_scatter: bool = False) -> bool:
    """Whether the model can be evaluated between the rows."""
    structure, column = fitted.problem.likelihood.structure, x.column
    return (
        column is not None
        and structure.covariates(fitted.term) == [column]
        and column.shape == fitted.value.shape
        and structure.is_curve_in(fitted.term, column, with_scatter)
    )


def regression(
    fitted: FittedTerm, solution: Solution, x: Abscissa | None, bins: binning.Bins
) -> Points:
    """The values against `x`, or without it against their expectation."""
    predicted = fitted.predict()
    residuals, residual_name = residuals_of(fitted, predicted[0], predicted[2])
    mean, _, scatter = map(np.ravel, predicted)
    against = x or Abscissa(f"expected {fitted.label}", mean)
    places, across = against.values.ravel(), x.axis if x else Axis(against.name)
    order = np.argsort(places, kind="stable")
    value = np.broadcast_to(fitted.value, predicted[0].shape).ravel()

    if against.column and is_curve(fitted, against):
        inputs, position = fitted.problem.inputs, against.column.position

        def line_at(at: np.ndarray) -> Line:
            moved = fitted.problem._replace(
                inputs=(*inputs[:position], at, *inputs[position + 1 :])
            )
            return _line(FittedTerm(moved, solution, fitted.term, fitted.part), at, with_scatter)

        with_scatter = is_curve(fitted, against, with_scatter=True) and bins is None
        line = _on_fine_grid(places, across.log, line_at)
    elif np.ptp(places) and (x is None or _makes_a_line(fitted, places[order], mean[order])):
        line = _take(_line(fitted, places, with_scatter=bins is None), order)
    else:
        line = Line(places, mean, joined=False)

    # The bar of a count or a skewed value would be that of its model, which the band shows.
    symmetric = hasattr(fitted.distribution, "loc") or residual_name == WHITENED
    errors, residuals = scatter if symmetric else None, residuals.ravel()
    if bins is not None:
        if residual_name == WHITENED:
            raise ValueError("`bins` cannot merge values whose errors are correlated.")
        groups = binning.cuts(places[order], bins)
        weights = np.ones(len(order))
        if symmetric:  # precise points must not be swamped by poor ones
            weights = scatter[order] ** -2.0
        weights = weights / np.repeat(
            np.pad(binning.summed(weights, groups), 1, constant_values=1),
            np.diff([0, *groups, len(order)]),
        )
        places, value, mean = (
            binning.summed(weights * array[order], groups) for array in (places, value, mean)
        )
        errors = np.sqrt(binning.summed((weights * scatter[order]) ** 2, groups))
        residuals = binning.in_errors(value - mean, errors)
        line = line if line.joined else Line(places, mean)
    name = fitted.label if bins is None else f"mean {fitted.label}"
    up = binning.vertical(name, across, value, mean)
    return Points(across, up, places, value, None, errors, residuals, line, residual_name)


def with_both_errors(fitted: FittedTerm, name: str) -> Points:
    """The points and the curve of a term from `observe_xy`."""
    distribution, (x, y) = fitted.distribution, fitted.value.reshape(-1, 2).T
    sideways, up = np.reshape(distribution.standardised(fitted.value), (-1, 2)).T

    def line_at(at: np.ndarray) -> Line:
        mean, error, _ = map(np.ravel, fitted.predict(at.reshape(distribution.batch_shape)))
        return Line(at, mean, (bands.of_the_mean(distribution, mean, error),))

    across = Abscissa(name, x).axis
    x_error, y_error = np.ravel(distribution.x_error), np.ravel(distribution.y_error)
    residuals, line = np.sign(up) * np.hypot(sideways, up), _on_fine_grid(x, across.log, line_at)
    return Points(across, Axis("y"), x, y, x_error, y_error, residuals, line)


def several(fitted: FittedTerm, x: Abscissa, rows: dict[str, np.ndarray]) -> Curves:
    """A curve through each named set of positions among the flattened values."""
    mean, _, scatter = fitted.predict()
    residuals, residual_name = residuals_of(fitted, mean, scatter)
    arrays = [np.broadcast_to(a, mean.shape).ravel() for a in (x.values, fitted.value, mean)]
    across, members = x.axis, {}
    up = binning.vertical(fitted.label, across, arrays[1], mean)
    for name, own in rows.items():
        own = own[np.argsort(arrays[0][own], kind="stable")]
        places, value, centre = (array[own] for array in arrays)
        line, misses = Line(places, centre), residuals.ravel()[own]
        members[name] = Points(across, up, places, value, None, None, misses, line, residual_name)
    return Curves(members)


def by_group(fitted: FittedTerm, x: Abscissa | None) -> Curves | None:
    """A curve for each value of a column of labels, if only one column varies along a curve."""
    columns = [one for one in abscissa.read_by(fitted) if one.values.shape == fitted.value.shape]
    for column in sorted(columns, key=lambda one: one.values.dtype.kind == "f"):
        labels, first, codes = np.unique(column.values, return_index=True, return_inverse=True)
        varying = [one for one in columns if np.any(one.values != one.values[first][codes])]
        if not 1 < len(labels) <= min(MOST_CURVES, len(codes) / 3) or len(varying) != 1:
            continue
        places = len(np.unique(varying[0].values))
        # Labels are used as indices, or else their curves have places in common.
        are_labels = column.values.dtype.kind != "f" or len(labels) <= places <= len(codes) / 2
        if places > 2 and (x or (are_labels and varying[0].is_named)):
            if x and not _keeps_order(varying[0].values, x.values):
                continue
            rows = {
                f"{column.name} = {label:g}": np.flatnonzero(codes == i)
                for i, label in enumerate(labels.astype(float))
            }
            return several(fitted, x or varying[0], rows)
    return None


def _keeps_order(values: np.ndarray, places: np.ndarray) -> bool:
    """Whether values never fall, or never rise, as the places rise."""
    if values.shape != places.shape:
        return False
    steps = np.diff(values[np.argsort(places, kind="stable")])
    return bool(np.all(steps >= 0) or np.all(steps <= 0))


def of_array(fitted: FittedTerm, x: Abscissa | None) -> Curves | None:
    """The rows or the columns of a two-dimensional term as curves; None if it is a picture."""
    shape = fitted.predict()[0].shape
    along = _axis_of_curves(fitted, shape)
    if x is not None:
        sides = [axis for axis in (1, 0) if _placed(x, shape, axis) is not None]
        rising = [axis for axis in sides if abscissa.is_monotonic(_values(x, shape, axis), axis)]
        along = along if along in (rising or sides) else (rising or sides)[0]
    else:
        named = [one for one in abscissa.read_by(fitted) if one.is_named]
        found = [_coordinate(named, shape, axis) for axis in (0, 1)]
        if along is None:
            along = _axis_with_coordinate(found, shape, fitted.discrete)
        if along is None or shape[1 - along] > 10 * MOST_CURVES:
            return None
        x = found[along] or Abscissa("index", np.arange(shape[along]))
    positions = np.moveaxis(np.arange(np.prod(shape)).reshape(shape), along, 1)
    pattern = "{}[{}]" if along else "{}[:, {}]"
    rows = {pattern.format(fitted.label, i): own for i, own in enumerate(positions)}
    return several(fitted, x._replace(values=_values(x, shape, along)), rows)


def fits_array(x: Abscissa, shape: tuple[int, ...]) -> bool:
    """Whether `x` gives a place to each value of a two-dimensional term."""
    return any(_placed(x, shape, axis) is not None for axis in (0, 1))


def _placed(x: Abscissa, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """The place of each value, if `x` can run along this axis."""
    values = np.expand_dims(x.values, 1 - axis) if x.values.ndim == 1 else x.values
    if values.ndim != 2 or values.shape[axis] != shape[axis]:
        return None
    return (
        np.broadcast_to(values, shape) if values.shape[1 - axis] in (1, shape[1 - axis]) else None
    )


def _values(x: Abscissa, shape: tuple[int, ...], axis: int) -> np.ndarray:
    values = _placed(x, shape, axis)
    assert values is not None
    return values


def _coordinate(columns: Iterable[Abscissa], shape: tuple[int, ...], axis: int) -> Abscissa | None:
    """The first column that runs steadily along an axis. A single row need not be in order."""
    for x in columns:
        values = _placed(x, shape, axis)
        if values is not None and (x.values.ndim == 1 or abscissa.is_monotonic(values, axis)):
            return x
    return None


def _axis_with_coordinate(
    found: list[Abscissa | None], shape: tuple[int, ...], counts: bool
) -> int | None:
    """A picture has the same kind of coordinate along both axes, or none."""
    longer, known = int(shape[1] >= shape[0]), [i for i, x in enumerate(found) if x is not None]
    if len(known) == 1:
        return known[0]
    if max(shape) > MOST_ELONGATED * min(shape):
        return longer
    lines = [_values(x, shape, i).take(0, 1 - i) for i, x in enumerate(found) if x is not None]
    is_grid = all(np.allclose(np.diff(line), line[1] - line[0], 1e-3, 0) for line in lines)
    # Two rows with different steps and spans, such as doses and times, are no pixels.
    if is_grid and not counts and all(x and x.values.ndim == 1 for x in found):
        steps, spans = zip(*((abs(a[1] - a[0]), np.ptp(a)) for a in lines), strict=True)
        is_grid = any(bool(np.isclose(a, b, atol=0)) for a, b in (steps, spans))
    return None if is_grid else longer


def _axis_of_curves(fitted: FittedTerm, shape: tuple[int, ...]) -> int | None:
    """Where each row, or each column, has a parameter of its own, the axis that it runs along.

    Rows that all have one prediction are repeats of a curve.
    """
    mean = fitted.predict()[0]
    long = [axis for axis in (1, 0) if shape[axis] >= min(FEWEST_POINTS, max(shape))]
    varies = [axis for axis in (0, 1) if np.ptp(mean, axis=axis).any()]
    if len(varies) == 1 and varies[0] in long:
        return varies[0]
    for slot, free, span in fitted.problem.layout.spans():
        if len(free) > 1 and set(slot.shape) & set(shape):
            # With this covariance, the error of each value is its slope in one parameter.
            probe, unit = copy.copy(fitted), np.arange(len(fitted.x)) == span.stop - 1
            probe.covariance = np.diag(unit).astype(fitted.covariance.dtype)
            moved = probe.predict()[1] > 0
            for axis in long:
                if moved.any(axis=axis).sum() == 1 < moved.sum():
                    return axis
    return None


def _makes_a_line(fitted: FittedTerm, places: np.ndarray, mean: np.ndarray) -> bool:
    """Whether to join the rows' own centres, given in the order of their places."""
    if np.any((np.diff(places) == 0) & ~np.isclose(mean[1:], mean[:-1], atol=0)):
        return False
    others = len(fitted.problem.likelihood.structure.covariates(fitted.term)) > 1
    is_design = any(x.values.ndim > 1 for x in abscissa.read_by(fitted))
    # Other covariates make a line zigzag: it then turns at about every other row.
    turns = int(np.count_nonzero(np.diff(np.sign(np.diff(mean)))))
    return not (others or is_design) or turns <= len(mean) / 3


def _line(fitted: FittedTerm, places: np.ndarray, with_scatter: bool) -> Line:
    distribution, (mean, error, scatter) = fitted.distribution, fitted.predict()
    found = [bands.of_the_mean(distribution, mean, error)]
    # The band of a single trial would be all or nothing.
    if with_scatter and not (isinstance(distribution, Binomial) and np.all(distribution.n <= 1)):
        found.append(bands.of_new_values(distribution, mean, error, scatter))
    return Line(places, mean.ravel(), tuple(Band(n, a.ravel(), b.ravel()) for n, a, b in found))


def _take(line: Line, rows: np.ndarray) -> Line:
    kept = tuple(Band(name, low[rows], high[rows]) for name, low, high in line.bands)
    return Line(line.x[rows], line.mean[rows], kept)


def _on_fine_grid(x: np.ndarray, log: bool, line_at: Callable[[np.ndarray], Line]) -> Line:
    """The traced model takes as many points as there are rows, so the grid goes in pieces."""
    count = -(-CURVE_POINTS // len(x))
    grid = (np.geomspace if log else np.linspace)(x.min(), x.max(), count * len(x), dtype=x.dtype)
    pieces = [line_at(at) for at in np.split(grid, count)]
    joined = tuple(
        Band(same[0].name, np.hstack([b.low for b in same]), np.hstack([b.high for b in same]))
        for same in zip(*(piece.bands for piece in pieces), strict=True)
    )
    whole = Line(grid, np.hstack([piece.mean for piece in pieces]), joined)
    # A long series keeps enough points to show what it resolves.
    kept = np.linspace(0, len(grid) - 1, min(len(grid), 10 * CURVE_POINTS)).round().astype(int)
    return _take(whole, kept)
