"""`Fit`: the result of a fit or a batch. It holds the numbers, and hands each question on."""

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from jaxmle import storage
from jaxmle.display import summary
from jaxmle.display.messages import message
from jaxmle.engine import attach, precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged, merged, update_source
from jaxmle.engine.record import Record
from jaxmle.estimation import solved, warn_of_failure
from jaxmle.inference import derived, goodness, interval, limit, panels
from jaxmle.inference.bootstrap import resampled_problems
from jaxmle.inference.contour import LEVELS, Contour, find_contour, levels_for
from jaxmle.inference.corner import draw_corner
from jaxmle.inference.impacts import Impacts, find_impacts
from jaxmle.inference.profile import Profile, find_profile
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.restart import restarted
from jaxmle.inference.simulation import Simulate, toy_problems
from jaxmle.inference.small_sample import first_order_bias
from jaxmle.inference.study import Study, solve_all
from jaxmle.model.binding import Model, with_factors
from jaxmle.model.data import Each
from jaxmle.model.groups import as_arrays, common_keys, keys_for
from jaxmle.model.lazy import Unreadable
from jaxmle.reporting import frame, messages, notes, report, summarise
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.status import Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame, Index

    type Data = Mapping[str, object] | DataFrame | np.ndarray

PerRow = ArrayLike | Each | Mapping[str, ArrayLike | Each]  # an element for each row, or by term
Names = str | Sequence[str] | None  # of parameters, one by one or as a list


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(summary.Printable):
    """Estimates with their errors. It is immutable, and a pytree whose leaves are the numbers.

    In a batch every field has a leading axis of fits, and an index, a slice or a mask picks some of
    them. `names` lists the free scalars, in the order of `covariance`, `correlation`, `score` and
    `hessian`.

    Example:
        >>> from jaxmle.demo import CCN_DATA, ccn
        >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
        >>> fit
        CONVERGED: W = ...
        C = 197 ± 22...
    """

    _record: Record
    _source: Problem | Ragged | None = None
    _groups: "Index | None" = None  # the keys of a batch that came from a groupby
    _shared_source: Problem | None = None

    @property
    def values(self) -> dict[str, Any]:
        """The estimates, shaped like `start`, with the fixed parameters.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(round(fit.values["C"]))
            197
        """
        return self._record.values()

    @property
    def errors(self) -> dict[str, Any]:
        """The standard errors: 0 for a fixed parameter, and NaN where one would mean nothing.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(round(fit.errors["C"]))
            22
        """
        return self._record.errors()

    @property
    def at_bound(self) -> dict[str, Any]:
        """Whether each parameter is held by one of its bounds.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.at_bound["k"])
            False
        """
        return self._record.at_bound()

    @property
    def names(self) -> tuple[str, ...]:
        """The free scalars, in the order of the model's signature.

        An element of an array is `b[2]`, or `b[age]` if its start was a pandas Series. Wherever a
        name is asked for, either will do.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.names
            ('C', 'k')
        """
        return self._record.layout.names

    @property
    def covariance(self) -> Numeric:
        """The covariance matrix of the free scalars, with NaN for those whose error is NaN.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(round(fit.covariance[0, 0] ** 0.5))
            22
        """
        return self._record.covariance()

    def covariance_of(self, *names: str) -> Numeric:
        """Pick a part of the covariance matrix by name.

        Args:
            *names: Scalars or whole arrays.

        Returns:
            Their covariance matrix, in that order.

        Raises:
            ValueError: If a name is not that of a free parameter.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.covariance_of("k").round(3)
            array([[0.038]])
        """
        picked = np.array([i for name in names for i in self._record.layout.positions(name)], int)
        return self._record.covariance(picked)

    @property
    def correlation(self) -> Numeric:
        """The covariance matrix, divided by the errors.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.correlation.round(2)
            array([[1.  , 0.28],
                   [0.28, 1.  ]])
        """
        return self._record.correlation()

    @property
    def score(self) -> Numeric:
        """The gradient of W, which vanishes at a maximum inside the bounds.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> np.allclose(fit.score, 0, atol=1e-5)
            True
        """
        return self._record.solution.score

    @property
    def hessian(self) -> Numeric:
        """The second derivatives of W, which are negative definite at a maximum.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> np.allclose(np.linalg.inv(-fit.hessian), fit.covariance)
            True
        """
        return self._record.solution.hessian

    @property
    def loglik(self) -> Numeric:
        """W at the maximum, constants included.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.loglik.round(2))
            -17.06
        """
        return _plain(self._record.solution.loglik)

    @property
    def aic(self) -> Numeric:
        """Akaike's information criterion, 2 p - 2 W for p free scalars.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.aic.round(2))
            38.12
        """
        return self._record.aic()

    @property
    def bic(self) -> Numeric:
        """The Bayesian information criterion, p ln n - 2 W for n observations.

        It is NaN if the model hides n in a sum of its own.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.bic.round(2))
            37.71
        """
        return self._record.bic()

    @property
    def steps(self) -> Numeric:
        """The number of steps that the solver tried.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.steps < 20
            True
        """
        return _plain(self._record.solution.steps, int)

    @property
    def status(self) -> Numeric:
        """How the fit ended: a `Status`, or in a batch or under a transform their values.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.status)
            CONVERGED
        """
        return _plain(self._record.solution.status, Status)

    @property
    def ok(self) -> Numeric:
        """Whether the point is a maximum, with errors that mean what they say.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.ok
            True
        """
        return _plain(self._record.solution.ok, bool)

    @functools.cached_property
    def message(self) -> str | np.ndarray:
        """What happened, to which parameter, and what to try.

        Raises:
            TypeError: If it is read under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.message
            'Converged to a maximum in ... steps.'
        """
        if self._record.shape:
            return messages(self._record)
        return message(report(self._record))

    def to_frame(self) -> "DataFrame":
        """Tabulate the estimates.

        `z` is a value over its error, and `p` is the two-sided normal probability of so large a `z`
        if the true value is 0. That is Wald's test.

        Returns:
            A pandas data frame. For one fit it has a row for each scalar, with `value`, `error`,
            `at_bound`, `fixed`, `z` and `p`. For a batch it has a row for each fit, under the keys
            of a groupby if there was one, with columns such as `k`, `k_error`, `k_z` and `k_p`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.to_frame().loc["C", "z"].round(1))
            9.1
        """
        return frame(self._record, self._groups)

    @property
    def maxima(self) -> list["Fit"]:
        """The distinct maxima that `restart` found, highest first.

        Raises:
            AttributeError: If this is not the result of `restart` on a single fit.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> len(fit.restart(5).maxima)
            1
        """
        if not self._record.maxima:
            raise AttributeError("`maxima` belongs to the result of restart(n) on a single fit.")
        return [
            Fit(dataclasses.replace(self._record, solution=s, bias=None, maxima=()), self._source)
            for s in self._record.maxima
        ]

    @property
    def shared(self) -> "Fit":
        """The fit of a batch's `shared` parameters, with all the others maximised out.

        Example:
            >>> def model(y, mean, sigma):
            ...     return jm.observe(y, jm.distributions.Normal(mean, sigma))
            >>> y = jm.each([[1, 2, 1, 2], [5, 6, 5, 6]])
            >>> fits = jm.fit_batch(model, {"y": y}, {"mean": 0, "sigma": 1}, shared=["sigma"])
            >>> fits.shared.names
            ('sigma',)
        """
        if self._record.shared is None:
            raise AttributeError("`shared` belongs to the whole result of fit_batch(shared=...).")
        return Fit(self._record.shared, self._shared_source)

    def refit(
        self,
        data: "Data | None" = None,
        start: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> "Fit":
        """Fit the same traced model to new numbers, starting from `values`.

        Entries that are not given stay as they are.

        Args:
            data: New entries of the data.
            start: New starts for some parameters.
            fixed: Parameters to hold. `{"k": None}` frees one, and `{}` frees all.

        Returns:
            The new fit, or batch.

        Raises:
            ValueError: If the fit has left its model behind, or the arguments do not suit that.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.refit(fixed={"k": 1}).names
            ('C',)
        """
        source = update_source(self._attached("refit"), self._record, data, start, fixed)
        record, source = solved(source, warm=start is None)
        if not record.shape:
            return Fit(record, source)
        groups = self._groups if (keys := common_keys(data)) is None else keys
        return Fit(record, source, keys_for(record.shape, groups))

    def restart(self, n: int, seed: int = 0) -> "Fit":
        """Look for a higher maximum from dispersed starts, for one fit or for each of a batch.

        Args:
            n: The number of starts for each fit. They cover the bounds evenly where a parameter has
                both.
            seed: The same seed gives the same starts.

        Returns:
            The best of this fit and the new ones. For a single fit, its `maxima` lists the rest.

        Raises:
            ValueError: If `n` is not a positive whole number.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(round(fit.restart(5).values["C"]))
            197
        """
        source = self._attached("restart")
        record = restarted(source, self._record, n, seed)
        warn_of_failure(record)
        return Fit(record, source, self._groups)

    def bias_corrected(self) -> "Fit":
        """Take the first-order bias (Cox and Snell) off the estimates.

        Returns:
            This fit with other `values`. Its errors, W and intervals stay those of the maximum.

        Raises:
            ValueError: If a term is not from `observe`, the rows have weights, or a single fit has
                no smooth maximum inside its bounds.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
            >>> print(fit.bias_corrected().values["signal"].round(2))  # a mean has no bias
            6.0
        """
        source = self._attached("bias_corrected")
        solution = self._record.solution
        if not self._record.shape and self.status is not Status.CONVERGED:
            raise ValueError(
                f"The formula for the bias needs a smooth maximum inside the bounds. {self.message}"
            )
        bias = merged(source, lambda fits, problem: first_order_bias(problem, solution.take(fits)))
        return dataclasses.replace(self, _record=dataclasses.replace(self._record, bias=bias))

    def toys(
        self,
        n: int,
        seed: int = 0,
        truth: Mapping[str, Any] | None = None,
        simulate: Simulate | None = None,
    ) -> Study:
        """Simulate and fit `n` sets of data, for the estimator's bias, variance and coverage.

        Args:
            n: The number of toys.
            seed: The same seed gives the same toys.
            truth: Values to simulate at, in place of the fitted ones.
            simulate: A function `(key, values) -> data`, for a model that cannot simulate
                itself. Entries that it leaves out stay as they are.

        Returns:
            The fits of the toys, with their statistics.

        Raises:
            ValueError: If this is a batch, or the model cannot simulate itself and there is no
                `simulate`.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
            >>> len(fit.toys(20).fits)
            20
        """
        problem, point = self._single("toys"), np.asarray(self._record.x)
        if truth is not None:
            problem = attach.at_truth(problem, point, truth)
            point = np.asarray(problem.start)
        record, toys = solve_all(toy_problems(problem, point, n, seed, simulate))
        return Study(Fit(record, toys), record, problem, point, _simulated=True)

    def bootstrap(self, n: int, seed: int = 0) -> Study:
        """Fit `n` resamples of the rows, clusters or events. The model need not be right.

        Args:
            n: The number of resamples.
            seed: The same seed gives the same resamples.

        Returns:
            The fits of the resamples, with their statistics.

        Raises:
            ValueError: If this is a batch, or the independent units of the model are not known.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> len(fit.bootstrap(20).fits)
            20
        """
        problem, solution = self._single("bootstrap"), self._record.solution
        record, resamples = solve_all(resampled_problems(problem, solution, n, seed))
        return Study(
            Fit(record, resamples), record, problem, np.asarray(solution.x), _simulated=False
        )

    def interval(
        self,
        name: str | derived.Function,
        sigma: float | None = None,
        *,
        cl: float | None = None,
        calibrate: int | None = None,
        seed: int = 0,
        simulate: Simulate | None = None,
    ) -> tuple[Numeric, Numeric]:
        """The profile-likelihood interval `(lower, upper)`.

        An end is ±inf where W never falls that far, and the bound where that comes first. With
        `cl` and no `calibrate`, it warns if it rests on too few counts to have that coverage.

        Args:
            name: A parameter, or a function of the parameters, which are bound by name.
            sigma: The number of standard deviations; 1 unless this or `cl` is given.
            cl: The confidence level, such as 0.95.
            calibrate: The number of toys that give the threshold at each tested value. That is
                Neyman's construction, for small samples, few counts and bounds.
            seed: The same seed gives the same toys.
            simulate: How to draw them, as in `toys`.

        Returns:
            The lower and the upper end. In a batch each is an array, with NaN for a failed fit.

        Raises:
            ValueError: If the fit has no maximum, or `calibrate` is given for a batch or for a
                model that cannot be simulated.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> np.round(fit.interval("k"), 2)
            array([0.69, 1.08])
        """
        request = interval.Request(sigma, cl, calibrate, seed, simulate)
        asked = name if callable(name) else [name]
        return interval.intervals(self._at_maximum("interval"), self._record, asked, request)[0]

    def intervals(
        self,
        *names: Names,
        sigma: float | None = None,
        cl: float | None = None,
        calibrate: int | None = None,
        seed: int = 0,
        simulate: Simulate | None = None,
    ) -> dict[str, tuple[Numeric, Numeric]]:
        """Find the `interval` of several parameters at once.

        Args:
            *names: Scalars or whole arrays. By default all that are free are taken.
            sigma: The number of standard deviations; 1 unless this or `cl` is given.
            cl: The confidence level, such as 0.95.
            calibrate: The number of toys that give the threshold at each tested value.
            seed: The same seed gives the same toys.
            simulate: How to draw them, as in `toys`.

        Returns:
            The lower and the upper end, by the name of each scalar.

        Raises:
            ValueError: If a name is not that of a free parameter, or as in `interval`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> np.round(fit.intervals(sigma=2)["k"], 2)
            array([0.51, 1.29])
        """
        source, chosen = self._at_maximum("intervals"), self._scalars(names)
        request = interval.Request(sigma, cl, calibrate, seed, simulate)
        ends = interval.intervals(source, self._record, chosen, request)
        return self._record.layout.by_name(chosen, ends)

    def profile(
        self, name: str, size: int | None = None, limits: tuple[float, float] | None = None
    ) -> Profile:
        """Compute ΔW along one parameter, with the others maximised at each value.

        Args:
            name: The parameter.
            size: The number of values, 101 by default.
            limits: The least and the greatest value. By default they reach beyond 2σ.

        Returns:
            The curve, which can be plotted.

        Raises:
            ValueError: If this is a batch, the fit has no maximum, or `limits` lie outside the
                bounds.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.profile("k", size=5).delta_w.shape
            (5,)
        """
        return find_profile(self._profiler("profile"), name, size, limits)

    def contour(
        self,
        x: str,
        y: str,
        levels: Sequence[float] | float = LEVELS,
        coverage: Sequence[float] | float | None = None,
        size: int | tuple[int, int] | None = None,
        limits: Sequence[tuple[float, float]] | None = None,
        profile: bool = True,
    ) -> Contour:
        """Compute ΔW on a grid of two parameters, and its lines.

        Args:
            x: The parameter along the horizontal axis.
            y: The parameter along the vertical axis.
            levels: Values of ΔW. -0.5 and -2.0 project onto the 1σ and 2σ intervals.
            coverage: Joint probabilities to enclose, in place of `levels`.
            size: Grid points along each side.
            limits: `((x_low, x_high), (y_low, y_high))`. By default the outer line closes.
            profile: Whether to maximise the other parameters at each point, or to hold them.

        Returns:
            The grid and the lines, which can be plotted.

        Raises:
            ValueError: If this is a batch, the fit has no maximum, or it has `weights` or
                `clusters`.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.contour("C", "k", size=9).delta_w.shape
            (9, 9)
        """
        profiler = self._profiler("contour")
        return find_contour(profiler, (x, y), levels_for(levels, coverage), size, limits, profile)

    def corner(
        self,
        *names: Names,
        levels: Sequence[float] | float = LEVELS,
        coverage: Sequence[float] | float | None = None,
        size: int | None = None,
        ax: np.ndarray | None = None,
    ) -> "Figure":
        """Draw every profile and pairwise region, on a square array of axes.

        Args:
            *names: The parameters to show. By default all that are free are shown.
            levels: Values of ΔW to draw.
            coverage: Joint probabilities to enclose, in place of `levels`.
            size: The number of grid points along each side.
            ax: A square array of axes to draw on. By default a new figure is made.

        Returns:
            The figure.

        Raises:
            ValueError: If this is a batch, the fit has no maximum, or there are too many parameters
                to show.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> figure = fit.corner("C", "k", size=9)
        """
        profiler = self._profiler("corner")
        return draw_corner(profiler, self._scalars(names), levels_for(levels, coverage), size, ax)

    def plot(
        self,
        ax: "Axes | Sequence[Axes] | None" = None,
        *,
        x: str | np.ndarray | None = None,
        bins: int | Sequence[float] | np.ndarray | None = None,
    ) -> "Figure":
        """Draw the data, the model and the residuals of each term from `observe`.

        Args:
            ax: One axes to divide, or one for each panel. The constraints share a last panel of
                pulls, which is left out if there are no axes for it.
            x: The name of any entry of `data`, or an array, to draw along the horizontal axis.
                For counts it may hold the edges of the bins.
            bins: A number of bins, or their edges. Events are counted in them, counts are added,
                and other values are averaged. The fit does not change.

        Returns:
            The figure.

        Raises:
            ValueError: If this is a batch, no term is from `observe`, or `x` or `bins` suits none.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61], "day": [1, 2, 3]}, {"signal": 1})
            >>> fit.plot(x="day").axes[1].get_xlabel()
            'day'
        """
        solution = self._record.solution._replace(x=self._record.x)
        return panels.draw(self._single("plot"), solution, ax, x=x, bins=bins)

    def propagate(self, function: derived.Function) -> derived.Derived:
        """The value, error and covariance of a function of the parameters, to first order.

        Args:
            function: It takes any of the parameters by name, and returns a number or an array.

        Returns:
            The value of the function, with its error and covariance.

        Raises:
            ValueError: If an argument of the function is not a parameter.
            TypeError: If JAX cannot trace the function.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> print(fit.propagate(lambda C, k: C * 0.5**k).error.round(1))
            15.8
        """
        is_single = not self._record.shape
        problem = self._source if is_single and isinstance(self._source, Problem) else None
        return derived.propagate(self._record, function, problem)

    def goodness_of_fit(self, toys: int | None = None, seed: int = 0) -> goodness.Goodness:
        """Test whether the model describes the data, for one fit or for each of a batch.

        The test is χ² or the deviance where their distribution is known, and is otherwise
        calibrated by simulation.

        Args:
            toys: The number of toys. Giving it forces their use.
            seed: The same seed gives the same toys.

        Returns:
            The statistic and its p-value.

        Raises:
            ValueError: If a term is not from `observe`, the rows have weights, or the test needs
                toys that the model cannot draw.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
            >>> print(f"{fit.goodness_of_fit().pvalue:.1f}")
            0.5
        """
        source = self._at_maximum("goodness_of_fit")
        return goodness.goodness_of_fit(source, self._record.solution, toys, seed)

    def upper_limit(
        self, name: str, cl: float = 0.95, *, toys: int | None = None, seed: int = 0
    ) -> limit.Limit:
        """Find the CLs upper limit on a signal strength, and those to expect with no signal.

        The asymptotic limit works under `jit`, `vmap` and `grad`. There it is NaN where the numbers
        allow none.

        Args:
            name: The parameter, which is 0 without a signal.
            cl: The confidence level.
            toys: The number of toys to draw at each of five strengths. Without it the limit is
                asymptotic, and warns if it rests on too few counts for that.
            seed: The same seed gives the same toys.

        Returns:
            The observed and the expected limits.

        Raises:
            ValueError: If new values in place of the observed ones would not simulate the model, or
                the parameter's bounds exclude 0 or the limit.
            TypeError: If `toys` is given under a transform.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
            >>> print(f"{fit.upper_limit('signal').observed:.1f}")
            13.6
        """
        self._at_maximum("upper_limit")
        problem = self._one("upper_limit")
        return limit.upper_limit(problem, self._record.solution, name, cl, toys, seed)

    def impacts(self, name: str) -> Impacts:
        """Rank the other parameters by how far each can move this one.

        Each is held one error above its value and one below, and the rest are fitted again.

        Args:
            name: The parameter of interest.

        Returns:
            The shifts, largest first, which can be plotted with the pulls.

        Raises:
            ValueError: If this is a batch, the fit has no maximum, or it has no other free
                parameter.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.impacts("C").up.round(1)
            array([5.1])
        """
        return find_impacts(self._profiler("impacts"), self._record.solution, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, without its model and data, to one file. `jm.load` reads it back.

        Args:
            path: The file. One that exists is replaced only when the new one is complete.

        Raises:
            FileNotFoundError: If the folder does not exist.
            TypeError: If it is called under `jit`, `vmap` or `grad`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.save("ccn.fit")
            >>> jm.load("ccn.fit").names
            ('C', 'k')
        """
        storage.save(self._whole_record(), path)

    def attach(
        self,
        model: Model,
        data: "Data",
        *,
        weights: PerRow | None = None,
        frequencies: PerRow | None = None,
        clusters: PerRow | None = None,
        like: Mapping[str, Any] | None = None,
    ) -> "Fit":
        """Give a fit its model and data again, after checking that they give its W.

        Args:
            model: The model, as in `jm.fit`.
            data: The data, as in `jm.fit`, or with `jm.each` for a batch.
            weights: They are needed only after a transform; a saved fit keeps its own.
            frequencies: The same holds for these.
            clusters: The same holds for these.
            like: The `start` of a loaded fit whose parameters were objects, such as a network.

        Returns:
            A fit with the same numbers, of which anything can be asked.

        Raises:
            ValueError: If the model has other parameters, or it and the data give another W.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> fit.save("ccn.fit")
            >>> jm.load("ccn.fit").attach(ccn, CCN_DATA).refit().ok
            True
        """
        record = self._whole_record()
        data = with_factors(data, weights, frequencies, clusters, record.factors)
        return Fit(*attach.attach(record, model, data, like))

    def __len__(self) -> int:
        if not self._record.shape:
            raise TypeError("A single fit has no length; only the result of fit_batch does.")
        return self._record.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | slice | ArrayLike) -> "Fit":
        """One fit of a batch, or with a slice, a mask or indices, a smaller batch."""
        if not self._record.shape or isinstance(index, str):
            raise TypeError(
                "Only a batch can be indexed, by position. For a parameter, use fit.values[name]."
            )
        index = index if isinstance(index, slice) else np.asarray(index)[()]
        np.broadcast_to(0, len(self))[index]  # raises IndexError, where JAX would clamp
        record = self._record.take(index)
        groups = self._groups[index] if self._groups is not None and record.shape else None
        if self._source is not None and not precision.under_transform():
            # If the file of the data has been closed, the numbers are still there.
            with precision.scope(self._source.settings.dtype), contextlib.suppress(Unreadable):
                return Fit(record, self._source.take(index), groups)
        return Fit(record, None, groups)

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> tuple[Callable[..., "Fit"], tuple[object, ...]]:
        buffer = io.BytesIO()
        storage.write(self._whole_record(), buffer)
        structures = self._record.layout.structures
        return _unpickled, (buffer.getvalue(), structures)

    def __copy__(self) -> "Fit":
        return self

    def __deepcopy__(self, _: object) -> "Fit":
        return self

    def tree_flatten(self) -> tuple[tuple[Record], None]:
        return (self._record,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Record]) -> "Fit":
        return cls(children[0])

    def _attached(self, call: str) -> Problem | Ragged:
        source = self._source
        if self._record.shared_names:
            raise ValueError(
                f"{call}() would treat fits with `shared` parameters as independent. For those "
                f"parameters use fits.shared.{call}(); for the others, use `errors` or propagate()."
            )
        if source is None:
            raise ValueError(
                f"{call}() needs the model and the data, which a Fit leaves behind when it is "
                "saved, pickled or passed through jit, vmap or grad. Put them back with fit = "
                "fit.attach(model, data)."
            )
        return source.single if isinstance(source, Ragged) and source.only is not None else source

    def _one(self, call: str) -> Problem:
        problem = self._attached(call)
        if isinstance(problem, Ragged) or problem.fits is not None:
            raise ValueError(
                f"{call}() is for one fit; pick it from the batch, as in fits[0].{call}(...)."
            )
        return problem

    def _single(self, call: str) -> Problem:
        problem = self._one(call)
        if precision.under_transform():
            raise TypeError(f"{call}() cannot be used under jit, vmap or grad.")
        return problem

    def _at_maximum(self, call: str) -> Problem | Ragged:
        source = self._attached(call)
        if (
            not self._record.shape
            and not precision.under_transform()
            and not self._record.solution.at_top
        ):
            raise ValueError(
                f"{call}() measures from a maximum, and this fit has not reached one. "
                f"{self.message}"
            )
        return source

    def _profiler(self, call: str) -> Profiler:
        self._at_maximum(call)
        return Profiler(self._single(call), self._record.solution)

    def _scalars(self, names: Sequence[Names]) -> list[str]:
        """Names given one by one or as a list, with arrays spelt out. None at all means all."""
        flat = [
            name
            for item in names
            if item is not None
            for name in ([item] if isinstance(item, str) else item)
        ]
        return [
            self.names[i] for name in flat for i in self._record.layout.positions(name)
        ] or list(self.names)

    def _summary(self) -> summary.Summary:
        return summarise(self._record, () if self._record.is_traced else self._notes)

    @functools.cached_property
    def _notes(self) -> tuple[str, ...]:
        """What the summary adds below the numbers. Most of it is worked out only when asked for."""
        return notes(self._record, self._source)

    def _whole_record(self) -> Record:
        if self._record.is_traced:
            raise TypeError(
                "A fit cannot be saved or attached under jit, vmap or grad. Return it first."
            )
        source = self._source
        factors = source.factors() if isinstance(source, Problem) else self._record.factors
        keys = {} if self._groups is None else as_arrays(self._groups)
        return dataclasses.replace(self._record, notes=self._notes, factors=factors, **keys)


def _unpickled(saved: bytes, structures: tuple[tuple[str, PyTreeDef], ...]) -> Fit:
    record = storage.read(io.BytesIO(saved), "The pickle")
    layout = dataclasses.replace(record.layout, structures=structures)
    return Fit(dataclasses.replace(record, layout=layout))


def _plain(array: Numeric, convert: Callable[[int], object] | None = None) -> Numeric:
    """A single concrete number as a scalar, and anything else as it is."""
    if array.ndim or isinstance(array, jax.core.Tracer):
        return array
    if convert is not None:
        return convert(array.item())
    return array[()] if isinstance(array, np.ndarray) else array
