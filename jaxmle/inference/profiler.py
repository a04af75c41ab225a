"""Maximise W with some parameters pinned: what intervals, profiles and contours are made of."""

from typing import NamedTuple

import numpy as np

from jaxmle.engine import driver, precision
from jaxmle.engine.executor import Executor
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.engine.problem import Problem
from jaxmle.solver.arrays import Numeric, array_module, diagonals
from jaxmle.solver.maximise import Outcome
from jaxmle.solver.records import Bounds, SolverOptions
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause
from jaxmle.warning import warn

HIGHER = 1e-3  # a rise above the fit's maximum that is worth reporting
# Only W is wanted of a pinned fit. At this Newton decrement, the last step leaves it wrong by a
# fraction of 0.01³.
QUICK = SolverOptions(max_steps=200, accuracy=1e-2, decrement=0.01, exact_steps=1, attempts=0)
THOROUGH = QUICK._replace(max_steps=1000, attempts=1, rescue_starts=True)


class PinnedFits(NamedTuple):
    """One row per pinned fit. `value` is a lower bound on the maximum unless `good`."""

    x: np.ndarray
    value: np.ndarray
    good: np.ndarray
    smooth: np.ndarray  # whether `score` and the matrices can be relied on
    score: np.ndarray
    hessian: np.ndarray
    covariance: np.ndarray

    def put(self, index: np.ndarray, other: PinnedFits) -> None:
        """Take the rows of `other` that are better."""
        ours = self.value[index]
        better = (
            (other.good & ~(other.value < ours - HIGHER))
            | (other.value > ours)
            | ~np.isfinite(ours)
        )
        for mine, theirs in zip(self, other, strict=True):
            mine[index[better]] = theirs[better]


class Profiler:
    """A solved problem, seen as a batch even if it is one fit."""

    def __init__(
        self, problem: Problem, solution: Solution, executor: Executor | None = None
    ) -> None:
        if precision.under_transform():
            raise TypeError("Profiles and contours cannot be computed under jit, vmap or grad.")
        self.problem, self.executor = problem, executor or HostExecutor(problem)
        self.names = problem.layout.names
        self.top = solution.as_batch()
        # A weighted W is no log-likelihood. It is scaled to be one on average, and what remains
        # for each parameter, its `inflation`, multiplies the drop that is looked for.
        self.corrected = problem.likelihood.is_pseudo and problem.settings.covariance == "sandwich"
        self.strength = np.ones(len(self.top.x))
        self.inflation = np.ones_like(self.top.x)
        if self.corrected:
            self._correct_for_weights()
        self.lower, self.upper = (
            np.broadcast_to(np.asarray(end), self.top.x.shape)
            for end in (problem.lower, problem.upper)
        )
        self.usable = self.top.at_top & np.isfinite(self.strength)
        self._highest: tuple[float, int, np.ndarray] | None = None

    def _correct_for_weights(self) -> None:
        top = self.top
        known = top.errors > 0
        errors = np.where(known, top.errors, 1)
        both = known[:, None] & known[..., None]
        scales = errors[:, None] * errors[..., None]
        plain = np.linalg.inv(np.where(both, -top.hessian * scales, np.eye(known.shape[1])))
        ratios = np.where(known, 1 / np.diagonal(plain, axis1=1, axis2=2), 0)
        with np.errstate(invalid="ignore"):
            self.strength = known.sum(axis=1) / ratios.sum(axis=1)
        self.inflation = np.where(known, ratios * self.strength[:, None], 1)
        top = top._replace(covariance=np.where(both, plain * scales, top.covariance))
        self.top = self._strengthened(top, np.arange(len(top.x)))

    def _strengthened(self, found: Solution, fits: np.ndarray) -> Solution:
        if not self.corrected:
            return found
        factor = self.strength[fits]
        return found._replace(
            loglik=found.loglik * factor,
            score=found.score * factor[:, None],
            hessian=found.hessian * factor[:, None, None],
            covariance=found.covariance / factor[:, None, None],
        )

    def index(self, name: str) -> int:
        return self.problem.layout.position(name)

    def values_at(self, points: np.ndarray) -> np.ndarray:
        """W of a single fit at each row."""
        fits, units = np.zeros(len(points), int), self.executor.units
        values = self.executor.values(fits, points)
        if units is not None:
            values = values * (units[0] * self.strength[0])
        self.notice(points, values, fits)
        return values

    def scales(self) -> np.ndarray:
        """For each parameter, a first guess at the distance over which W falls by a half."""
        return scales_of(self.top)

    def regression(self, indices: list[int]) -> np.ndarray:
        """How all parameters of a single fit follow these, to first order: (len(indices), p)."""
        covariance = np.nan_to_num(self.top.covariance[0])
        scales = self.scales()[0]
        correlation = covariance / np.outer(scales, scales)
        slopes = np.linalg.lstsq(
            correlation[np.ix_(indices, indices)], correlation[indices], rcond=1e-10
        )[0]
        return slopes * scales / scales[indices, None]

    def solve(
        self, starts: np.ndarray, pinned: np.ndarray, fits: np.ndarray, options: SolverOptions
    ) -> Outcome:
        """One fit per row of `starts`, whose `pinned` parameters stay as they are."""
        lower, upper = self.lower[fits], self.upper[fits]
        starts = np.clip(starts, lower, upper).astype(self.executor.dtype)
        bounds = Bounds(np.where(pinned, starts, lower), np.where(pinned, starts, upper))
        keep_basis = options.decrement == 0
        return driver.solve_lanes(self.executor, fits, starts, bounds, options, keep_basis)

    def maximise(
        self, starts: np.ndarray, pinned: np.ndarray, fits: np.ndarray, thorough: bool = False
    ) -> PinnedFits:
        """`solve`, as accurately as a profile needs. A `thorough` fit is examined if in doubt."""
        found = self.solve(starts, pinned, fits, THOROUGH if thorough else QUICK).solution
        found = self._strengthened(found, fits)
        self.notice(found.x, found.loglik, fits)
        fields = (
            found.x,
            found.loglik,
            has_height(found),
            found.ok,
            found.score,
            found.hessian,
            found.covariance,
        )
        return PinnedFits(*map(np.array, fields))

    def notice(self, points: np.ndarray, values: np.ndarray, fits: np.ndarray) -> None:
        """Remember the point that most exceeds its fit's maximum."""
        top = self.top.loglik[fits] if len(self.top.x) > 1 else self.top.loglik
        rises = values - (top + 64 * np.spacing(np.abs(top)))
        allowed = HIGHER if self.problem.settings.dtype == np.float64 else 50 * HIGHER
        higher = (rises > (self._highest[0] if self._highest else allowed)) & (rises < np.inf)
        if higher.any():
            at = int(np.where(higher, rises, 0).argmax())
            self._highest = float(rises[at]), int(fits[at]), points[at].copy()

    def report_better_maximum(self) -> dict[str, float] | None:
        """Warn of the highest point seen, if it is above the fit's, and return it."""
        if self._highest is None:
            return None
        (rise, fit, point), self._highest = self._highest, None
        better = dict(zip(self.names, point.tolist(), strict=True))
        where = ", ".join(f"{name} = {value:.6g}" for name, value in better.items())
        warn(
            "There is a better maximum than "
            f"{'this fit' if self.problem.fits is None else f'fit {fit}'}: W is {rise:.3g} higher "
            f"at {where}. Fit again from there, or call restart()."
        )
        return better


def scales_of(top: Solution) -> Numeric:
    """For each parameter, a first guess at the distance over which W falls by a half."""
    xp = array_module(top.x)
    with np.errstate(all="ignore"):
        steepness = xp.fmax(2 * abs(top.score), xp.sqrt(abs(diagonals(top.hessian))))
        by_slope = xp.where(top.held, 1 / steepness, np.nan)
    scales = xp.ones_like(top.x)
    for guess in (0.01 * abs(top.x), by_slope, top.errors):
        scales = xp.where(xp.isfinite(guess) & (guess > 0), guess, scales)
    return scales


def has_height(solution: Solution) -> Numeric:
    """Whether a fit inside a profile or of a toy reached the top of W.

    A negative density there does not count against it. A profile may run into one, and leaving
    out the toys that do would bias the rest.
    """
    return solution.at_top | (solution.cause == Cause.NEGATIVE.value)
