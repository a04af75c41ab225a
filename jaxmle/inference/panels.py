"""Choose what `Fit.plot` shows of each term."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxmle.display import data_plots
from jaxmle.display.contents import Content, Curves, Image, Panel, Points, Survival
from jaxmle.distributions import Binomial, Censored
from jaxmle.distributions.histograms import Histogram as Binned
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.inference import abscissa, binning, constraint_pulls, curves
from jaxmle.inference.abscissa import Abscissa
from jaxmle.inference.prediction import FittedTerm
from jaxmle.model import checks
from jaxmle.model.terms import Term
from jaxmle.solver.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 12
FEW_BINS = 40  # so few counts are easy to read in their own order, whatever that is


def draw(
    problem: Problem,
    solution: Solution,
    axes: "Axes | Sequence[Axes] | None",
    x: str | ArrayLike | None = None,
    bins: int | Sequence[float] | np.ndarray | None = None,
) -> "Figure":
    """A panel for each sample from `observe`, and one with the pulls of all constraints."""
    merging = binning.read_bins(bins)
    given = None if x is None else abscissa.requested(problem, x, problem.settings.sources)
    with precision.scope(problem.settings.dtype):
        samples, constraints = _sorted_terms(problem, solution)
        views = [view for term in samples for view in _views(problem, solution, term)]
        if given is not None and not any(_suits(given, view) for view in views):
            raise ValueError(
                f"`x` must have a place for each value of some term, but {given.name!r} has shape "
                f"{given.values.shape}, and the terms {[view.value.shape for view in views]}. "
                "Censored values and points with errors in x keep their own axis."
            )
        if bins is not None and not any(map(_takes_bins, views)):
            raise ValueError(
                "`bins` is for a sample, or for one row of counts or of values. It cannot merge "
                "arrays, censored values or points with errors in x."
            )
        panels = []
        for view in views:
            own = given if given is not None and _suits(given, view) else None
            content = _content(view, solution, own, merging, bool(constraints))
            panels.append(Panel(view.term.name, content))
        panels = _overlaid(panels) if len(panels) > MOST_PANELS else panels
        # Axes that the user gave for the samples alone leave no room for the pulls.
        has_room = axes is None or np.size(np.asarray(axes, object)) > len(panels)
        if has_room and (found := constraint_pulls.of_terms(problem, solution, constraints)):
            panels.append(Panel("constraints" if panels else None, found))
    if not panels:
        raise ValueError("plot() has nothing to draw: no free parameter reaches any constraint.")
    return data_plots.draw(axes, panels)


def _sorted_terms(problem: Problem, solution: Solution) -> tuple[list[Term], list[Term]]:
    """The terms to draw as data, and those to draw as pulls."""
    likelihood, structure = problem.likelihood, problem.likelihood.structure
    terms = [term for term in likelihood.terms if term.observations]
    observed = [term for term in terms if term.value is not None and not term.constraint]
    arrays = [term for term in observed if structure.size_of_values(term) > 1]
    singles = [term for term in observed if term not in arrays]

    def is_auxiliary(term: Term) -> bool:
        return len(terms) > 1 and constraint_pulls.measures_parameters(problem, solution, term)

    samples = [
        term
        for term in arrays
        if not (
            structure.is_constraint(term) or (structure.is_unknown(term) and is_auxiliary(term))
        )
    ]
    # A counting experiment has only single numbers, and those are then its data.
    samples = samples or [term for term in singles if not is_auxiliary(term)] or arrays or singles
    if not samples:
        checks.require_distributions(likelihood, "plot()")
    others = [term for term in terms if term not in samples]
    return samples, [t for t in others if t.value is not None or structure.is_constraint(t)]


def _views(problem: Problem, solution: Solution, term: Term) -> list[FittedTerm]:
    whole = FittedTerm(problem, solution, term)
    if np.iscomplexobj(whole.value):
        return [FittedTerm(problem, solution, term, part) for part in ("real", "imag")]
    return [whole]


def _are_counts(fitted: FittedTerm) -> bool:
    """Whether it makes sense to add the values of neighbouring rows."""
    return fitted.discrete and not isinstance(fitted.distribution, Binomial)


def _takes_bins(fitted: FittedTerm) -> bool:
    distribution = fitted.distribution
    is_pairs = distribution.event_shape == (2,) and not distribution.batch_shape
    is_row = sum(length > 1 for length in fitted.value.shape) <= 1
    return (is_row or is_pairs) and not isinstance(distribution, Censored | AroundCurve)


def _suits(x: Abscissa, fitted: FittedTerm) -> bool:
    shape = fitted.value.shape
    if isinstance(fitted.distribution, AroundCurve):
        return np.array_equal(x.values, fitted.value[..., 0])
    if isinstance(fitted.distribution, Censored):
        return np.array_equal(x.values, fitted.value)
    if len(shape) == 2:
        return curves.fits_array(x, shape)
    are_edges = len(shape) == 1 and _are_counts(fitted) and x.values.shape == (shape[0] + 1,)
    return x.values.shape == shape or (are_edges and abscissa.is_monotonic(x.values))


def _content(
    fitted: FittedTerm, solution: Solution, x: Abscissa | None, bins: binning.Bins, pulled: bool
) -> Content:
    distribution, rank = fitted.distribution, fitted.value.ndim
    if x is not None and x.name == fitted.label:
        x = None  # values against themselves would show nothing
    if isinstance(distribution, AroundCurve):
        return curves.with_both_errors(fitted, x.name if x else "x")
    if isinstance(distribution, Binned) and rank == 1:
        return binning.of_counts(fitted, x, bins)
    if isinstance(distribution, Censored) and rank == 1:
        return _survival(fitted)
    if x is None and not distribution.batch_shape and fitted.value.size > 1:
        if (rank, distribution.event_shape) == (1, ()):
            return binning.of_sample(fitted, bins)
        if (rank, distribution.event_shape) == (2, (2,)):
            return binning.of_pairs(fitted, bins)
    mean, _, scatter = fitted.predict()
    if mean.ndim == 2 and min(mean.shape) > 1:
        edges = distribution.edges if isinstance(distribution, Binned) else ()
        if (len(edges) < 2 or x is not None) and (found := curves.of_array(fitted, x)):
            return found
        residuals, name = curves.residuals_of(fitted, mean, scatter)
        value = np.broadcast_to(fitted.value, mean.shape)
        return Image(value, mean, residuals, list(map(np.asarray, edges)), name)
    return _of_rows(fitted, solution, x, bins, pulled)


def _of_rows(
    fitted: FittedTerm, solution: Solution, x: Abscissa | None, bins: binning.Bins, pulled: bool
) -> Content:
    """A histogram if the values are counts in bins, and otherwise a regression."""
    mean, counts = fitted.predict()[0], _are_counts(fitted)
    may_be_curves = mean.ndim == 1 and bins is None and not (counts and pulled)
    if may_be_curves and (grouped := curves.by_group(fitted, x)):
        return grouped
    mean, columns = mean.ravel(), fitted.problem.likelihood.structure.covariates(fitted.term)
    is_ordered = abscissa.is_smooth(mean) or (counts and (pulled or len(mean) <= FEW_BINS))
    if x is None:
        x = _covariate(fitted, mean, len(columns) == 1, counts, pulled)
    if counts and x is None and is_ordered:
        return binning.of_counts(fitted, None, bins)
    if counts and x is not None and len(np.unique(x.values)) == x.values.size:
        is_bare_curve = curves.is_curve(fitted, x) and not pulled and bins is None
        is_spectrum = abscissa.is_monotonic(x.values.ravel()) or bins is not None
        if is_spectrum and not is_bare_curve:
            return binning.of_counts(fitted, x._replace(values=x.values.ravel()), bins)
    is_long = len(mean) > FEW_BINS or not any(column.label for column in columns)
    if x is None and (not columns or (is_long and abscissa.is_smooth(mean))):
        x = Abscissa("row", np.arange(len(mean)))
    return curves.regression(fitted, solution, x, bins)


def _covariate(
    fitted: FittedTerm, mean: np.ndarray, alone: bool, counts: bool, pulled: bool
) -> Abscissa | None:
    """The entry of `data` to draw the values against, if one stands out."""
    named = [x for x in abscissa.read_by(fitted) if x.is_named]
    columns = [x for x in named if x.values.size == len(mean) == max(x.values.shape)]
    if alone and len(columns) == 1:
        places = columns[0].values.ravel()
        # A template of counts is a height and no place: it rises and falls along the rows.
        is_template = not np.all(np.diff(places) >= 0) and (pulled or _is_peak(places))
        return None if counts and is_template else columns[0]
    if counts:
        columns += [x for x in named if x.values.shape == (len(mean) + 1,)]
    is_ordered = abscissa.is_smooth(mean) or (counts and pulled)
    return next((x for x in columns if is_ordered and _is_an_axis(x)), None)


def _is_peak(places: np.ndarray) -> bool:
    return abscissa.is_smooth(places) and not np.all(np.diff(places) <= 0)


def _is_an_axis(x: Abscissa) -> bool:
    """Falling columns are left out, since a template of a background may fall as evenly."""
    places = x.values.ravel()
    return places.dtype.kind == "f" and places[0] < places[-1] and abscissa.is_regular(places)


def _overlaid(panels: list[Panel]) -> list[Panel]:
    """Many curves, each a term of its own, in one panel for each quantity that they measure."""
    groups: dict[str, dict[str, Points]] = {}
    for title, content in panels:
        if not isinstance(content, Points):
            raise ValueError(
                f"plot() draws up to {MOST_PANELS} terms unless all are curves, and this model "
                f"has {len(panels)}."
            )
        part = content.up.name.rpartition(" ")[2]
        groups.setdefault(part if part in ("real", "imag") else "", {})[str(title)] = content
    return [Panel(part or None, Curves(members)) for part, members in groups.items()]


def _survival(fitted: FittedTerm) -> Survival:
    """With covariates, the model's curve is the average of the rows' own."""
    distribution, value, weights = fitted.distribution, fitted.value, binning.row_weights(fitted)
    low, high = map(np.asarray, distribution.limits(value))
    grid = np.linspace(value.min(), value.max(), curves.CURVE_POINTS)

    def average(x: jax.Array) -> jax.Array:
        return jnp.mean(weights * jnp.exp(distribution.log_sf(x))) / weights.mean()

    return Survival(fitted.label, low, high, weights, grid, np.asarray(jax.lax.map(average, grid)))
