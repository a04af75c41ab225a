"""The numbers behind `Fit.plot`: each term's data, model and residuals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.display import data_plots
from jaxmle.display.data_plots import Histogram, Image, Panel, Points, Survival
from jaxmle.distributions import Censored
from jaxmle.distributions.combinators import Sum
from jaxmle.distributions.histograms import Histogram as Bins
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.inference import curves
from jaxmle.inference.prediction import FittedTerm
from jaxmle.model import checks
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 12
FINER = 8  # points of a density in each bin


def draw(problem: Problem, solution: Solution, axes: "Axes | Sequence[Axes] | None") -> "Figure":
    """A panel for each term from `observe` that is a sample."""
    likelihood = problem.likelihood
    terms = [
        term
        for term in likelihood.terms
        if term.value is not None
        and not term.constraint
        and term.observations + len(likelihood.structure.shape_of_values(term)) > 1
    ]
    if not terms:
        checks.require_distributions(likelihood, "plot()")
        terms = [term for term in likelihood.terms if term.value is not None]
    if len(terms) > MOST_PANELS:
        raise ValueError(
            f"plot() draws up to {MOST_PANELS} terms, and this model has {len(terms)}."
        )
    with precision.scope(problem.settings.dtype):
        panels = []
        for term in terms:
            views = [FittedTerm(problem, solution, term)]
            if np.iscomplexobj(views[0].value):
                views = [FittedTerm(problem, solution, term, part) for part in ("real", "imag")]
            panels += [Panel(term.name, _content(view)) for view in views]
    return data_plots.draw(axes, panels)


def _content(fitted: FittedTerm) -> Points | Histogram | Survival | Image:
    distribution, rank = fitted.distribution, fitted.value.ndim
    if isinstance(distribution, AroundCurve):
        return curves.with_both_errors(fitted)
    if isinstance(distribution, Bins) and rank == 1:
        return _binned(fitted)
    if isinstance(distribution, Censored) and rank == 1:
        return _survival(fitted)
    if not distribution.batch_shape and (rank, distribution.event_shape) == (1, ()):
        return _sample(fitted)
    if not distribution.batch_shape and (rank, distribution.event_shape) == (2, (2,)):
        return _pairs(fitted)
    mean, _, scatter = fitted.predict()
    if mean.ndim == 2:
        return _image(
            fitted.value,
            mean,
            scatter,
            distribution.edges if isinstance(distribution, Bins) else (),
        )
    return curves.regression(fitted)


def _binned(fitted: FittedTerm) -> Histogram:
    (mean, _, scatter) = fitted.predict()
    parts = np.array(fitted.distribution.parts)
    name, edges = "bin", np.arange(len(mean) + 1) - 0.5
    if fitted.distribution.edges:
        name, edges = "x", np.asarray(fitted.distribution.edges[0])
    return Histogram(
        name, edges, fitted.value, scatter, mean, None, list(parts * mean.sum() / parts.sum())
    )


def _survival(fitted: FittedTerm) -> Survival:
    """With covariates, the model's curve is the average of the rows' own."""
    distribution, value, weights = fitted.distribution, fitted.value, _weights(fitted)
    low, high = map(np.asarray, distribution.limits(value))
    grid = np.linspace(value.min(), value.max(), curves.CURVE_POINTS)

    def average(x: jax.Array) -> jax.Array:
        return jnp.mean(weights * jnp.exp(distribution.log_sf(x))) / weights.mean()

    return Survival(fitted.label, low, high, weights, grid, np.asarray(jax.lax.map(average, grid)))


def _sample(fitted: FittedTerm) -> Histogram:
    distribution, weights = fitted.distribution, _weights(fitted)
    edges = _edges(fitted.value, fitted.discrete)
    counts = np.histogram(fitted.value, edges, weights=weights)[0]
    width = edges[1] - edges[0]
    step = 1 if fitted.discrete else width / FINER
    fine = edges[0] + step * (np.arange(round((edges[-1] - edges[0]) / step)) + 0.5)

    pairs: Any = [(1, distribution)]
    if isinstance(distribution, Sum):
        pairs = zip(distribution.shares, distribution.components, strict=True)
    densities = [
        float(share) * np.exp(jax.jit(type(part).log_prob)(part, fine)) for share, part in pairs
    ]
    parts = _total(fitted) * width * np.array(densities)
    by_bin = parts.reshape(len(parts), len(counts), -1).mean(axis=2)
    mean = by_bin.sum(axis=0)
    unit = weights @ weights / weights.sum() if fitted.problem.likelihood.weighted else 1
    x, parts = (None, by_bin) if fitted.discrete else (fine, parts)
    return Histogram(fitted.label, edges, counts, np.sqrt(mean * unit), mean, x, list(parts))


def _pairs(fitted: FittedTerm) -> Image:
    (x, y), bins = fitted.value.T, int(np.clip(len(fitted.value) ** 0.4, 6, 40))
    counts, *edges = np.histogram2d(x, y, bins, weights=_weights(fitted))
    mean = _total(fitted) * np.asarray(
        fitted.distribution.bin_masses(list(map(jnp.asarray, edges)))
    )
    return _image(counts, mean, np.sqrt(mean), edges)


def _image(
    value: np.ndarray, mean: np.ndarray, scatter: np.ndarray, edges: Sequence[Numeric]
) -> Image:
    with np.errstate(all="ignore"):
        residuals = (value - mean) / scatter
    return Image(np.broadcast_to(value, mean.shape), mean, residuals, list(map(np.asarray, edges)))


def _weights(fitted: FittedTerm) -> np.ndarray:
    return np.broadcast_to(fitted.factor, len(fitted.value))


def _total(fitted: FittedTerm) -> float:
    """The number of values that the model expects."""
    distribution = fitted.distribution
    return float(_weights(fitted).sum() if distribution.has_fixed_size else distribution.total)


def _edges(value: np.ndarray, discrete: bool) -> np.ndarray:
    """Equal bins. A heavy tail is left out, so that the bulk can be seen."""
    (low, high) = np.quantile(value, [0, 1])
    quartiles = np.quantile(value, [0.25, 0.75])
    if reach := 8 * np.ptp(quartiles):
        low, high = max(low, quartiles[0] - reach), min(high, quartiles[1] + reach)
    count = int(np.clip(2.5 * len(value) ** (1 / 3), 5, 100))
    if not discrete:
        return np.histogram_bin_edges([low, high], count)
    width = max((high - low) // count, 1)
    return np.arange(np.floor(low), high + width + 0.5, width) - 0.5
