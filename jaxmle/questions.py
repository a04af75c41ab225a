"""What a `Fit` can be asked. Each question is handed to a file of `inference`."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged, merged
from jaxmle.fields import Fields
from jaxmle.inference import derived, goodness, interval, limit, panels, traced_interval
from jaxmle.inference.contour import LEVELS, Contour, find_contour, levels_for
from jaxmle.inference.corner import draw_corner
from jaxmle.inference.profile import Profile, find_profile
from jaxmle.inference.simulation import Simulate
from jaxmle.inference.slices import Slicer, has_height
from jaxmle.inference.small_sample import bartlett_factors


class Questions(Fields):
    _source: Problem | Ragged | None

    def interval(
        self,
        name: str | Callable[..., Any],
        sigma: float | None = None,
        *,
        cl: float | None = None,
        calibrate: int | None = None,
        seed: int = 0,
        simulate: Simulate | None = None,
    ) -> tuple[Any, Any]:
        """The profile-likelihood interval `(lower, upper)`.

        An end is ±inf where W never falls that far, and the bound where that comes first.

        Args:
            name: A parameter, or a function of the parameters, which are bound by name.
            sigma: The number of standard deviations; 1 unless this or `cl` is given.
            cl: The confidence level, such as 0.95.
            calibrate: The number of toys from which to correct the threshold for a small sample.
            seed: Of those toys.
            simulate: How to draw them, as in `toys`.
        """
        return self._intervals([name], interval.drop_for(sigma, cl), calibrate, seed, simulate)[0]

    def intervals(
        self,
        *names: Any,
        sigma: float | None = None,
        cl: float | None = None,
        calibrate: int | None = None,
        seed: int = 0,
        simulate: Simulate | None = None,
    ) -> dict[str, tuple[Any, Any]]:
        """`interval` for the named parameters, or for all that are free, by scalar name."""
        chosen, drop = self._scalars(names), interval.drop_for(sigma, cl)
        return dict(
            zip(chosen, self._intervals(chosen, drop, calibrate, seed, simulate), strict=True)
        )

    def profile(
        self, name: str, size: int | None = None, limits: tuple[float, float] | None = None
    ) -> Profile:
        """ΔW at `size` values of one parameter, with the others maximised at each."""
        return find_profile(self._slicer("profile"), name, size, limits)

    def contour(
        self,
        x: str,
        y: str,
        levels: Sequence[float] | float = LEVELS,
        coverage: Sequence[float] | float | None = None,
        size: int | tuple[int, int] | None = None,
        limits: Any = None,
        profile: bool = True,
    ) -> Contour:
        """ΔW on a grid of two parameters, and its lines.

        Args:
            x: The parameter along the horizontal axis.
            y: The parameter along the vertical axis.
            levels: Values of ΔW. -0.5 and -2.0 project onto the 1σ and 2σ intervals.
            coverage: Joint probabilities to enclose, in place of `levels`.
            size: Grid points along each side.
            limits: `((x_low, x_high), (y_low, y_high))`. By default the outer line closes.
            profile: Whether to maximise the other parameters at each point, or to hold them.
        """
        slicer = self._slicer("contour")
        return find_contour(slicer, (x, y), levels_for(levels, coverage), size, limits, profile)

    def corner(
        self,
        *names: Any,
        levels: Sequence[float] | float = LEVELS,
        coverage: Sequence[float] | float | None = None,
        size: int | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw every profile and pairwise region, on a square array of axes. Returns the figure."""
        slicer = self._slicer("corner")
        return draw_corner(slicer, self._scalars(names), levels_for(levels, coverage), size, ax)

    def plot(self, ax: Any = None) -> Any:
        """Draw the data, the model and the residuals of each term from `observe`.

        `ax` is one axes to divide, or one for each term. Constraints are not drawn. Returns the
        figure.
        """
        return panels.draw(
            self._single("plot"), self._estimates.solution._replace(x=self._estimates.x), ax
        )

    def propagate(self, function: Callable[..., Any]) -> derived.Derived:
        """The value, error and covariance of a function of the parameters, bound by name."""
        return derived.propagate(self._estimates, function)

    def goodness_of_fit(self, toys: int | None = None, seed: int = 0) -> goodness.Goodness:
        """Test whether the model describes the data. It needs terms from `observe`.

        The test is χ² or the deviance where their distribution is known, and is otherwise
        calibrated by simulation. Giving the number of `toys` forces that.
        """
        source = self._at_maximum("goodness_of_fit")
        solution = self._estimates.solution

        def test(fits: Any, problem: Problem) -> Any:
            def alone(i: int) -> Problem:
                if isinstance(source, Ragged):
                    return source.take(fits[i]).single
                return problem if problem.fits is None else problem.take(i)

            return goodness.goodness_of_fit(problem, solution.take(fits), alone, toys, seed)

        found = merged(source, test)
        example = source if isinstance(source, Problem) else source.groups[0][1]
        return goodness.assembled(example, found, single=not self._estimates.shape)

    def upper_limit(
        self, name: str, cl: float = 0.95, *, toys: int | None = None, seed: int = 0
    ) -> limit.Limit:
        """The CLs upper limit on a signal strength that is 0 without a signal.

        It is asymptotic, unless a number of `toys` is given for each tested strength.
        """
        self._at_maximum("upper_limit")
        return limit.upper_limit(
            self._single("upper_limit"), self._estimates.solution, name, cl, toys, seed
        )

    def _attached(self, call: str) -> Problem | Ragged:
        source = self._source
        if source is None:
            raise ValueError(
                f"{call}() needs the model and the data, which a Fit leaves behind when it is "
                "saved, pickled or passed through jit, vmap or grad. Put them back with fit = "
                "fit.attach(model, data)."
            )
        return source.single if isinstance(source, Ragged) and source.only is not None else source

    def _single(self, call: str) -> Problem:
        problem = self._attached(call)
        if isinstance(problem, Ragged) or problem.fits is not None:
            raise ValueError(
                f"{call}() is for one fit; pick it from the batch, as in fits[0].{call}(...)."
            )
        if precision.under_transform():
            raise TypeError(f"{call}() cannot be used under jit, vmap or grad.")
        return problem

    def _at_maximum(self, call: str) -> Problem | Ragged:
        source = self._attached(call)
        if (
            not self._estimates.shape
            and not precision.under_transform()
            and not has_height(self._estimates.solution)
        ):
            raise ValueError(
                f"{call}() measures from a maximum, and this fit has not reached one. "
                f"{self.message}"
            )
        return source

    def _slicer(self, call: str) -> Slicer:
        self._at_maximum(call)
        return Slicer(self._single(call), self._estimates.solution)

    def _scalars(self, names: Sequence[Any]) -> list[str]:
        """Names given one by one or as a list, with arrays spelt out. None at all means all."""
        flat = [
            name
            for item in names
            if item is not None
            for name in ([item] if isinstance(item, str) else item)
        ]
        return [
            self.names[i] for name in flat for i in self._estimates.layout.positions(name)
        ] or list(self.names)

    def _intervals(
        self,
        names: Sequence[Any],
        drop: Any,
        calibrate: int | None,
        seed: int,
        simulate: Simulate | None,
    ) -> list[tuple[Any, Any]]:
        source = self._at_maximum("interval")
        if calibrate is not None:
            self._single("interval")

        def ends(fits: Any, problem: Problem) -> Any:
            estimates = self._estimates if fits is ... else self._estimates.take(fits)
            solution, chosen = estimates.solution, names
            if names and callable(names[0]):
                (problem, solution) = derived.as_parameter(problem, estimates, names[0])
                chosen = [derived.NAME]
            indices = list(map(problem.layout.position, chosen))
            if precision.under_transform():
                return traced_interval.intervals(problem, solution, indices, drop)
            factors = (
                1
                if calibrate is None
                else bartlett_factors(problem, solution, indices, calibrate, seed, simulate)
            )
            found = interval.intervals(Slicer(problem, solution), indices, drop * factors)
            return found if estimates.shape else found[0]

        found = merged(source, ends)
        return [(found[..., i, 0][()], found[..., i, 1][()]) for i in range(len(names))]
