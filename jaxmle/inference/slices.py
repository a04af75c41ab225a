"""Maximise W with some parameters pinned: what intervals, profiles and contours are made of."""

from typing import NamedTuple

import numpy as np

from jaxmle.engine import batch, precision
from jaxmle.engine.effort import Effort
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import Solution
from jaxmle.solver.status import Cause, Status
from jaxmle.warning import warn

HIGHER = 1e-3  # a rise above the fit's maximum that is worth reporting
NEAR_ENOUGH = 0.03  # a Newton decrement; the last step leaves W wrong by a fraction of its cube


class Slice(NamedTuple):
    """One row per pinned fit. `value` is a lower bound on the maximum unless `good`."""

    x: np.ndarray
    value: np.ndarray
    good: np.ndarray
    smooth: np.ndarray  # whether `score` and the matrices can be relied on
    score: np.ndarray
    hessian: np.ndarray
    covariance: np.ndarray

    def put(self, index: np.ndarray, other: "Slice") -> None:
        """Take the rows of `other` that are better."""
        ours = self.value[index]
        better = (
            (other.good & ~(other.value < ours - HIGHER))
            | (other.value > ours)
            | ~np.isfinite(ours)
        )
        for mine, theirs in zip(self, other, strict=True):
            mine[index[better]] = theirs[better]


class Slicer:
    """A solved problem, seen as a batch even if it is one fit."""

    def __init__(self, problem: Problem, solution: Solution) -> None:
        if precision.under_transform():
            raise TypeError(
                "Intervals, profiles and contours cannot be computed under jit, vmap or grad."
            )
        self.problem, self.names = problem, problem.layout.names
        self.top = Solution(*map(np.asarray, solution))
        if problem.fits is None:
            self.top = self.top.take(None)
        self.lower, self.upper = (
            np.broadcast_to(end, self.top.x.shape) for end in (problem.lower, problem.upper)
        )
        self.usable = has_height(self.top)
        self._highest: tuple[float, int, np.ndarray] | None = None

    def index(self, name: str) -> int:
        positions = self.problem.layout.positions(name)
        if len(positions) > 1:
            raise ValueError(
                f"{name!r} has several elements; name one, such as {self.names[positions[0]]!r}."
            )
        return positions[0]

    def scales(self) -> np.ndarray:
        """For each parameter, a first guess at the distance over which W falls by a half."""
        top = self.top
        with np.errstate(all="ignore"):
            by_slope = np.where(top.held, 0.5 / np.abs(top.score), np.nan)
        scales = np.ones_like(top.x)
        for guess in (0.01 * np.abs(top.x), by_slope, top.errors):
            scales = np.where(np.isfinite(guess) & (guess > 0), guess, scales)
        return scales

    def regression(self, indices: list[int]) -> np.ndarray:
        """How all parameters of a single fit follow these, to first order: (len(indices), p)."""
        covariance = np.nan_to_num(self.top.covariance[0])
        scales = self.scales()[0]
        correlation = covariance / np.outer(scales, scales)
        slopes = np.linalg.lstsq(
            correlation[np.ix_(indices, indices)], correlation[indices], rcond=1e-10
        )[0]
        return slopes * scales / scales[indices, None]

    def maximise(
        self,
        starts: np.ndarray,
        pinned: np.ndarray,
        fits: np.ndarray,
        thorough: bool = False,
        rescue: bool = False,
    ) -> Slice:
        """One fit per row of `starts`, whose `pinned` parameters stay as they are."""
        lower, upper = self.lower[fits], self.upper[fits]
        starts = np.clip(starts, lower, upper)
        effort = Effort(
            1000 if thorough else 200, 1e-2, True, NEAR_ENOUGH, int(thorough), rescue_starts=rescue
        )
        found = batch.solve_many(
            self.problem,
            starts,
            np.where(pinned, starts, lower),
            np.where(pinned, starts, upper),
            effort,
            fits,
        )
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
        return Slice(*map(np.array, fields))

    def notice(self, points: np.ndarray, values: np.ndarray, fits: np.ndarray) -> None:
        """Remember the point that most exceeds its fit's maximum."""
        top = self.top.loglik[fits] if len(self.top.x) > 1 else self.top.loglik
        rises = values - (top + 64 * np.spacing(np.abs(top)))
        allowed = HIGHER if values.dtype == np.float64 else 50 * HIGHER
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
            f"There is a better maximum than {'this fit' if self.problem.fits is None else f'fit {fit}'}: W is "
            f"{rise:.3g} higher at {where}. Fit again from there, or call restart()."
        )
        return better


def has_height(solution: Solution) -> np.ndarray:
    """Whether W is at its highest, even if the parameters are not well determined there."""
    return (solution.status <= Status.NO_MAXIMUM) & (solution.cause != Cause.POLE)
