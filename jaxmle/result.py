"""`Fit`: the result of a fit or a batch, and the questions that it answers."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.display import summary
from jaxmle.display.messages import message
from jaxmle.engine.estimates import Estimates
from jaxmle.engine.posing import repose
from jaxmle.engine.problem import Problem
from jaxmle.engine.solve import solve
from jaxmle.inference import interval
from jaxmle.inference.contour import LEVELS, Contour, find_contour, levels_for
from jaxmle.inference.corner import draw_corner
from jaxmle.inference.profile import Profile, find_profile
from jaxmle.inference.restart import find_maxima
from jaxmle.inference.slices import Slicer
from jaxmle.reporting import report, summarise
from jaxmle.solver.status import Status
from jaxmle.warning import warn


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates with their errors. Immutable, and a pytree whose leaves are the numbers alone.

    In a batch every field has a leading axis of fits. `names` lists the free scalars, in the
    order of `covariance`, `correlation`, `score` and `hessian`.
    """

    _estimates: Estimates
    _problem: Problem | None = None
    _maxima: tuple["Fit", ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        """The estimates, shaped like `start`, with the fixed parameters."""
        return self._estimates.values()

    @property
    def errors(self) -> dict[str, Any]:
        """Standard errors: 0 for a fixed parameter, NaN where an error would mean nothing."""
        return self._estimates.errors()

    @property
    def at_bound(self) -> dict[str, Any]:
        """Whether each parameter is held by one of its bounds."""
        return self._estimates.at_bound()

    @property
    def names(self) -> tuple[str, ...]:
        """The free scalars, in the order of the model's signature."""
        return self._estimates.layout.names

    @property
    def covariance(self) -> Any:
        """Of the free scalars, with NaN for those whose error is NaN."""
        return self._estimates.covariance()

    def covariance_of(self, *names: str) -> Any:
        """The covariance matrix of the named scalars or whole arrays, in that order."""
        picked = np.array(
            [i for name in names for i in self._estimates.layout.positions(name)], int
        )
        return self._estimates.covariance(picked)

    @property
    def correlation(self) -> Any:
        """The covariance, divided by the errors."""
        return self._estimates.correlation()

    @property
    def score(self) -> Any:
        """The gradient of W."""
        return self._estimates.solution.score

    @property
    def hessian(self) -> Any:
        """The second derivatives of W: negative definite at a maximum."""
        return self._estimates.solution.hessian

    @property
    def loglik(self) -> Any:
        """W at the maximum, constants included."""
        return _plain(self._estimates.solution.loglik)

    @property
    def aic(self) -> Any:
        """2 p - 2 W, for p free scalars."""
        return self._estimates.criterion(2.0)

    @property
    def bic(self) -> Any:
        """p ln n - 2 W, for n observations. NaN if the model hides n in a sum of its own."""
        count = self._estimates.observations
        return self._estimates.criterion(np.log(count) if count else np.nan)

    @property
    def steps(self) -> Any:
        """The number of steps that the solver tried."""
        return _plain(self._estimates.solution.steps, int)

    @property
    def status(self) -> Any:
        """A `Status`; in a batch or under a transform, an array of their values."""
        return _plain(self._estimates.solution.status, Status)

    @property
    def ok(self) -> Any:
        """Whether the point is a maximum, with errors that mean what they say."""
        return _plain(self._estimates.solution.ok, bool)

    @functools.cached_property
    def message(self) -> Any:
        """What happened, to which parameter, and what to try."""
        if self._estimates.shape:
            return np.array([fit.message for fit in self], object)
        return message(report(self._estimates))

    @property
    def maxima(self) -> list["Fit"]:
        """The distinct maxima that `restart` found, highest first."""
        if not self._maxima:
            raise AttributeError("`maxima` belongs to the result of restart(n).")
        return list(self._maxima)

    def refit(
        self,
        data: Any = None,
        start: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> "Fit":
        """Fit the same traced model to new numbers, starting from `values`.

        Entries that are not given stay as they are. `fixed={"k": None}` frees one parameter,
        and `fixed={}` frees all.
        """
        problem = repose(self._attached("refit"), self._estimates.solution.x, data, start, fixed)
        return solved(problem, warm=start is None)

    def restart(self, n: int, seed: int = 0) -> "Fit":
        """The best of this fit and `n` more from dispersed starts. See `maxima` for the rest."""
        problem = self._single("restart")
        found = find_maxima(problem, self._estimates.solution, n, seed)
        fits = tuple(Fit(Estimates.of(problem, solution), problem) for solution in found)
        return _warned(dataclasses.replace(fits[0], _maxima=fits))

    def interval(
        self, name: str, sigma: float | None = None, *, cl: float | None = None
    ) -> tuple[Any, Any]:
        """The profile-likelihood interval `(lower, upper)`: 1σ, unless `sigma` or `cl` is given.

        An end is ±inf where W never falls that far, and the bound where that comes first.
        """
        return self._intervals([name], sigma, cl)[0]

    def intervals(
        self, *names: Any, sigma: float | None = None, cl: float | None = None
    ) -> dict[str, tuple[Any, Any]]:
        """`interval` for the named parameters, or for all that are free, by scalar name."""
        chosen = self._scalars(names)
        return dict(zip(chosen, self._intervals(chosen, sigma, cl), strict=True))

    def profile(
        self, name: str, size: int | None = None, limits: tuple[float, float] | None = None
    ) -> Profile:
        """ΔW at `size` values of one parameter, with the others maximised at each."""
        return find_profile(self._slicer(self._single("profile")), name, size, limits)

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
        slicer = self._slicer(self._single("contour"))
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
        slicer = self._slicer(self._single("corner"))
        return draw_corner(slicer, self._scalars(names), levels_for(levels, coverage), size, ax)

    def __len__(self) -> int:
        if not self._estimates.shape:
            raise TypeError("A single fit has no length; only the result of fit_batch does.")
        return self._estimates.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Fit":
        """One fit of a batch, or with a slice, a mask or indices, a smaller batch."""
        if not self._estimates.shape or isinstance(index, str):
            raise TypeError(
                "Only a batch can be indexed, by position. For a parameter, use fit.values[name]."
            )
        index = index if isinstance(index, slice) else np.asarray(index)[()]
        np.broadcast_to(0, len(self))[index]  # raises IndexError, where JAX would clamp
        return Fit(self._estimates.take(index), self._problem and self._problem.take(index))

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return summary.text(summarise(self._estimates))

    def _repr_html_(self) -> str:
        return summary.html(summarise(self._estimates))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fit, (self._estimates,)

    def __copy__(self) -> "Fit":
        return self

    def __deepcopy__(self, _: Any) -> "Fit":
        return self

    def tree_flatten(self) -> tuple[tuple[Estimates], None]:
        return (self._estimates,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Estimates]) -> "Fit":
        return cls(children[0])

    def _attached(self, call: str) -> Problem:
        if self._problem is None:
            raise ValueError(
                f"{call}() needs the model and the data, which a Fit leaves behind when it is pickled or "
                "passes through jit, vmap or grad. Call jm.fit with start=fit.values first."
            )
        return self._problem

    def _single(self, call: str) -> Problem:
        problem = self._attached(call)
        if problem.fits is not None:
            raise ValueError(
                f"{call}() is for one fit; pick it from the batch, as in fits[0].{call}(...)."
            )
        return problem

    def _slicer(self, problem: Problem) -> Slicer:
        slicer = Slicer(problem, self._estimates.solution)
        if problem.fits is None and not slicer.usable[0]:
            raise ValueError(
                f"ΔW is measured from a maximum, and this fit has not reached one. {self.message}"
            )
        return slicer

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
        self, names: Sequence[str], sigma: float | None, cl: float | None
    ) -> list[tuple[Any, Any]]:
        slicer = self._slicer(self._attached("interval"))
        ends = interval.intervals(
            slicer, list(map(slicer.index, names)), interval.drop_for(sigma, cl)
        )
        return [
            tuple(pair) for pair in (ends.transpose(1, 2, 0) if self._estimates.shape else ends[0])
        ]


def solved(problem: Problem, warm: bool = False) -> Fit:
    fit = Fit(Estimates.of(problem, solve(problem, warm)), problem)
    return fit if problem.fits is not None else _warned(fit)


def _warned(fit: Fit) -> Fit:
    if fit.ok is False:
        warn(f"{fit.status}: {fit.message}")
    return fit


def _plain(array: Any, convert: Any = None) -> Any:
    """A single concrete number as a scalar, and anything else as it is."""
    if array.ndim or isinstance(array, jax.core.Tracer):
        return array
    if convert is not None:
        return convert(array.item())
    return array[()] if isinstance(array, np.ndarray) else array
