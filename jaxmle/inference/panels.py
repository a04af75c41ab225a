"""The numbers behind `Fit.plot`: each term's data, model and residuals."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.display import data_plots
from jaxmle.display.data_plots import Histogram, Image, Line, Panel, Points
from jaxmle.distributions import Censored, Distribution
from jaxmle.distributions.combinators import Sum
from jaxmle.distributions.discrete import Counts
from jaxmle.distributions.histograms import Histogram as Bins
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import batch, precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import Solution
from jaxmle.likelihood import checks, derivatives, rowwise
from jaxmle.likelihood.surface import Surface
from jaxmle.likelihood.terms import Term

CURVE_POINTS = 200
MOST_PANELS = 12


def draw(problem: Problem, solution: Solution, axes: Any) -> Any:
    likelihood = problem.likelihood
    terms = [
        term
        for term in likelihood.terms
        if term.value is not None
        and term.observations + len(likelihood.program.shape(term.value)) > 1
    ]
    if not terms:
        checks.require_distributions(likelihood, "plot()")
        terms = [term for term in likelihood.terms if term.value is not None]
    if len(terms) > MOST_PANELS:
        raise ValueError(
            f"plot() draws up to {MOST_PANELS} terms, and this model has {len(terms)}."
        )
    with precision.scope(problem.settings.dtype):
        panels = [_Drawer(problem, solution, term).panel() for term in terms]
    return data_plots.draw(axes, panels)


@dataclasses.dataclass(frozen=True)
class _Leaves:
    term: int

    def __call__(self, surface: Surface, x: Array) -> Any:
        term = surface.likelihood.terms[self.term]
        value, distribution = surface.observed(x, term)
        factor = 1.0 if term.factor is None else surface.evaluate(x, [term.factor])[term.factor]
        return value, jax.tree.leaves(distribution), factor


@dataclasses.dataclass(frozen=True)
class _Prediction:
    """Each row's centre, the error of that, and the scatter about it. `at` replaces a curve's x."""

    term: int

    def __call__(
        self, surface: Surface, x: Array, covariance: Array, at: Array | None = None
    ) -> Any:
        term = surface.likelihood.terms[self.term]

        def centre(x: Array) -> tuple[Array, Array]:
            value, distribution = surface.observed(x, term)
            if isinstance(distribution, AroundCurve):
                return distribution.curve(at), distribution.y_error
            return _centre_and_scatter(distribution, value)

        slopes = derivatives.jacobian(lambda x: centre(x)[0], x)
        middle, scatter = centre(x)
        return middle, jnp.sqrt(jnp.sum(slopes @ covariance * slopes, axis=-1)), scatter


def _centre_and_scatter(distribution: Distribution, value: Array) -> tuple[Array, Array]:
    shape = distribution.full_shape(value)
    if isinstance(distribution, Counts):
        mean = distribution.expected(value)
        return mean, jnp.sqrt(distribution.variance * mean / distribution.mean)
    # Without a mean or a variance, as for a Cauchy, the location and the scale stand in.
    mean, scatter = distribution.mean, jnp.sqrt(distribution.variance)
    mean = jnp.where(jnp.isfinite(mean), mean, getattr(distribution, "loc", np.nan))
    scatter = jnp.where(jnp.isfinite(scatter), scatter, getattr(distribution, "scale", np.nan))
    return jnp.broadcast_to(mean, shape), jnp.broadcast_to(scatter, shape)


class _Drawer:
    def __init__(self, problem: Problem, solution: Solution, term: Term) -> None:
        self.problem, self.term, self.x = problem, term, np.asarray(solution.x)
        self.covariance, self.index = (
            np.nan_to_num(np.asarray(solution.covariance)),
            problem.likelihood.terms.index(term),
        )
        self.value, leaves, self.factor = batch.call(problem, _Leaves(self.index), self.x)
        self.distribution = term.distribution(list(map(jnp.asarray, leaves)))
        slots = problem.likelihood.traced.slots
        self.labels = {
            v: slot.label for v, slot in zip(problem.likelihood.program.inputs, slots, strict=False)
        }
        self.label = self.labels.get(term.value or -1, "value")

    def panel(self) -> Panel:
        distribution = self.distribution
        if isinstance(distribution, AroundCurve):
            content: Any = self._both_errors(distribution)
        elif isinstance(distribution, Bins) and self.value.ndim == 1:
            content = self._binned(distribution)
        elif (
            not distribution.batch_shape and self.value.ndim == 1 and not distribution.event_shape
        ) or self._is_censored_sample():
            content = self._sample()
        elif (
            not distribution.batch_shape
            and self.value.ndim == 2
            and distribution.event_shape == (2,)
        ):
            content = self._pairs()
        else:
            mean, _, scatter = self._predict(self.problem)
            content = (
                self._image(self.value, mean, scatter, getattr(distribution, "edges", ()))
                if mean.ndim == 2
                else self._regression()
            )
        return Panel(self.term.name, content)

    def _is_censored_sample(self) -> bool:
        return (
            isinstance(self.distribution, Censored)
            and not self.distribution.distribution.batch_shape
        )

    def _predict(self, problem: Problem, *at: Any) -> Any:
        return batch.call(problem, _Prediction(self.index), self.x, self.covariance, *at)

    def _regression(self) -> Points:
        (mean, error, scatter), position = (
            map(np.ravel, self._predict(self.problem)),
            self._abscissa(),
        )
        value = np.broadcast_to(self.value.ravel(), mean.shape)
        # With several covariates there is no one curve, and the rows go by what the model expects.
        several = len(self._columns(self._moving())) > 1 or (
            position is None and self._columns(self._moving())
        )
        position, name = (None, f"expected {self.label}") if several else (position, "row")
        x = mean if several else np.arange(len(mean))
        if position is not None:
            x, name = (
                np.asarray(self.problem.inputs[position]),
                self.problem.likelihood.traced.slots[position].label,
            )
        order = np.argsort(x)
        line = Line(x[order], mean[order], error[order], scatter[order])
        if position is not None and self._follows_column(position):
            inputs = list(self.problem.inputs)

            def at(points: np.ndarray) -> Any:
                inputs[position] = points
                return self._predict(self.problem._replace(inputs=tuple(inputs)))

            line = _on_fine_grid(x, at, self._follows_column(position, with_errors=True))
        # The bar of a count would be that of its model, which the band already shows.
        bars = None if self.distribution.discrete else scatter
        return Points(name, self.label, x, value, None, bars, (value - mean) / scatter, line)

    def _columns(self, variables: list[int]) -> list[int]:
        """The data with one element per row that some variables depend on."""
        likelihood = self.problem.likelihood
        return sorted(
            v
            for v in likelihood.given(variables)
            if likelihood.program.shape(v)[:1] == self.value.shape[:1]
        )

    def _moving(self) -> list[int]:
        likelihood = self.problem.likelihood
        moving = likelihood.program.downstream(likelihood.sources)
        known = getattr(self.term.distribution(self.term.parameters), "loc", None)
        return (
            [known] if isinstance(known, int) else [v for v in self.term.parameters if v in moving]
        )

    def _abscissa(self) -> int | None:
        program = self.problem.likelihood.program
        found = [
            v
            for v in self._columns(self._moving())
            if v in self.labels and program.shape(v) == self.value.shape
        ]
        return program.inputs.index(found[0]) if found and self.value.ndim == 1 else None

    def _follows_column(self, position: int, with_errors: bool = False) -> bool:
        """Whether each row's distribution depends on that row of this column, and on no
        other data.
        """
        program = self.problem.likelihood.traced.program
        column, variables = program.inputs[position], list(self.term.parameters)
        if not with_errors and hasattr(self.distribution, "loc"):
            variables = self._moving()
        rows = [v for v in variables if v in program.downstream([column])]
        real = program.types[column].dtype.kind == "f"
        return (
            real
            and self._columns(variables) == [column]
            and all(rowwise.allows_padding(program, v, [column]) for v in rows)
        )

    def _both_errors(self, distribution: AroundCurve) -> Points:
        (x, y), distances = (
            self.value.reshape(-1, 2).T,
            np.asarray(distribution.standardised(self.value)).reshape(-1, 2),
        )
        line = _on_fine_grid(
            x,
            lambda points: self._predict(self.problem, points.reshape(distribution.batch_shape)),
            False,
        )
        residuals = np.sign(distances[:, 1]) * np.hypot(*distances.T)
        return Points(
            "x",
            "y",
            x,
            y,
            np.ravel(distribution.x_error),
            np.ravel(distribution.y_error),
            residuals,
            line,
        )

    def _binned(self, distribution: Bins) -> Histogram:
        mean, _, scatter = self._predict(self.problem)
        edges = (
            np.asarray(distribution.edges[0])
            if distribution.edges
            else np.arange(len(mean) + 1) - 0.5
        )
        parts = np.array(distribution.parts)
        parts *= mean.sum() / parts.sum()
        return Histogram(
            "x" if distribution.edges else "bin",
            edges,
            self.value,
            scatter,
            mean,
            None,
            list(parts),
        )

    def _sample(self) -> Histogram | data_plots.Survival:
        distribution, value = self.distribution, self.value
        weights = np.broadcast_to(self.factor, value.shape)
        if isinstance(distribution, Censored):
            low, high = map(np.asarray, distribution.limits(value))
            grid = np.linspace(value.min(), value.max(), CURVE_POINTS)
            return data_plots.Survival(
                self.label, low, high, weights, grid, np.exp(distribution.log_sf(grid))
            )
        total = weights.sum() if distribution.has_fixed_size else float(distribution.total)  # type: ignore[attr-defined]
        edges = _edges(value, distribution.discrete)
        counts, squares = (
            np.histogram(value, edges, weights=w)[0]
            for w in (weights, weights**2 if self.problem.likelihood.weighted else weights)
        )
        fine = np.linspace(edges[:-1], edges[1:], 9)[:-1].T.ravel() + np.diff(edges)[0] / 16
        pairs: Any = (
            zip(distribution.shares, distribution.components, strict=True)
            if isinstance(distribution, Sum)
            else [(1, distribution)]
        )
        if distribution.discrete:
            fine = np.arange(edges[0] + 0.5, edges[-1])
        parts = [
            total
            * float(share)
            * np.diff(edges)[0]
            * np.exp(jax.jit(type(part).log_prob)(part, fine))
            for share, part in pairs
        ]
        mean = np.sum(parts, axis=0).reshape(len(counts), -1).mean(axis=1)
        scatter = np.sqrt(mean * squares.sum() / counts.sum())
        return Histogram(
            self.label,
            edges,
            counts,
            scatter,
            mean,
            None if distribution.discrete else fine,
            parts
            if not distribution.discrete
            else [p.reshape(len(counts), -1).mean(axis=1) for p in parts],
        )

    def _pairs(self) -> Image:
        distribution, weights = self.distribution, np.broadcast_to(self.factor, len(self.value))
        counts, *edges = np.histogram2d(
            self.value[:, 0],
            self.value[:, 1],
            bins=int(np.clip(len(self.value) ** 0.4, 6, 40)),
            weights=weights,
        )
        total = weights.sum() if distribution.has_fixed_size else float(distribution.total)  # type: ignore[attr-defined]
        mean = total * np.asarray(distribution.bin_masses(list(map(jnp.asarray, edges))))
        return self._image(counts, mean, np.sqrt(mean), edges)

    def _image(self, value: np.ndarray, mean: np.ndarray, scatter: np.ndarray, edges: Any) -> Image:
        with np.errstate(all="ignore"):
            return Image(
                np.broadcast_to(value, mean.shape),
                mean,
                (value - mean) / scatter,
                [np.asarray(e) for e in edges],
            )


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


def _edges(value: np.ndarray, discrete: bool) -> np.ndarray:
    """Equal bins. A heavy tail is left out, so that the bulk can be seen."""
    (low, high), quartiles = np.quantile(value, [0, 1]), np.quantile(value, [0.25, 0.75])
    if reach := 8 * np.ptp(quartiles):
        low, high = max(low, quartiles[0] - reach), min(high, quartiles[1] + reach)
    count = int(np.clip(2.5 * len(value) ** (1 / 3), 5, 100))
    if not discrete:
        return np.histogram_bin_edges([low, high], count)
    width = max((high - low) // count, 1)
    return np.arange(np.floor(low), high + width + 0.5, width) - 0.5
