"""Intervals by Neyman's construction, in the order of the likelihood ratio (Feldman and Cousins).

A value is in the interval if more than 1 - cl of the toys drawn at it have a drop of W at least
as large as the data's. The other parameters are set to their best values given the tested one.

Values are visited by the root of twice the data's drop, which counts in σ whatever the scale of
the parameter. All share their random numbers, so that the threshold varies smoothly.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxmle.distributions.special import HALF_LOG_2PI
from jaxmle.engine.problem import Problem
from jaxmle.inference import derived, function_interval, residuals, simulation, toy_drops
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.quantity import Quantity

FEWEST_BEYOND = 5  # toys beyond the threshold, without which it is not estimated at all
STRIDE = 0.25  # σ, of the search outwards
# The spacing of the last two values, in σ. A smooth threshold is interpolated between them; that
# of a few counts jumps.
SMOOTH_SPACING, LUMPY_SPACING = 1 / 8, 1 / 256
LUMP = 0.05  # one outcome's chance, as a share of 1 - cl, from which the jumps matter
# A few counts can leave gaps among the accepted values. None is beyond a p of this share of 1 - cl.
HOPELESS = 1 / 3
UNSEEN = 0.02  # a chance of outcomes that no toy had, as a share of 1 - cl, that is negligible
SHORT = 0.05  # σ; a profile that stays so far above the drop that was sought has come to its end
FARTHEST = 40.0  # σ; an interval that goes on so far is open


class Toys(NamedTuple):
    """The arguments of `Fit.interval` that describe its toys."""

    number: int
    seed: int
    simulate: simulation.Simulate | None


class _Test(NamedTuple):
    root: float  # of twice the data's drop
    value: float  # NaN if the profile could not be followed so far
    pvalue: float
    margin: float  # the threshold less `root`, in σ; not negative if the value is accepted
    is_lumpy: bool = False
    is_last: bool = False  # whether the profile ends here, at a bound or by levelling off


class Construction:
    """The ends of one quantity's interval.

    Args:
        problem: The model, which draws the toys.
        profiler: Of that, or for a function of its `tied_problem`.
        quantity: One parameter, or the function.
        function: The function, if it is one.
        drop: That of a plain interval of the same confidence.
        toys: How to draw them.
    """

    def __init__(
        self,
        problem: Problem,
        profiler: Profiler,
        quantity: Quantity,
        function: derived.Function | None,
        drop: float,
        toys: Toys,
    ) -> None:
        self.problem, self.profiler, self.quantity = problem, profiler, quantity
        self.function, self.toys = function, toys
        self.plain_root, self.alpha = math.sqrt(2 * drop), math.erfc(math.sqrt(drop))
        size = profiler.problem.layout.size
        self.pinned = quantity.held(size) | (np.arange(size) == quantity.indices[0])
        are_counts = all(map(residuals.is_discrete, problem.likelihood.terms))
        self.has_chances = toys.simulate is None and are_counts and toy_drops.is_density(problem)
        self.failed = 0.0  # the largest share of toys at one value
        simulation.check_request(toys.number, toys.seed)
        if (toys.number + 1) * self.alpha < FEWEST_BEYOND:
            raise ValueError(
                f"{toys.number:,} toys cannot calibrate a {100 * (1 - self.alpha):.6g}% interval. "
                f"It takes `calibrate={math.ceil(FEWEST_BEYOND / max(self.alpha, 1e-300))}` at the "
                "least, and twenty times that for ends that are good to about 2%."
            )

    def ends(self) -> np.ndarray:
        """The lowest and the highest value that is accepted."""
        ends = np.array([self._end(0), self._end(1)])
        toy_drops.report_failures(self.failed, "the interval")
        return ends

    def _end(self, side: int) -> float:
        tests = [_Test(0, math.nan, 1, self.plain_root), self._test(self.plain_root, side)]
        while not (last := tests[-1]).is_last and (
            last.margin >= 0 or (last.is_lumpy and last.pvalue > HOPELESS * self.alpha)
        ):
            tests.append(self._test(last.root + STRIDE + max(last.margin, 0), side))
        if last.margin >= 0:
            return last.value
        spacing = LUMPY_SPACING if any(test.is_lumpy for test in tests) else SMOOTH_SPACING

        # Halve the outermost stretch that may hold an accepted value, until it is short.
        while True:
            near, far = tests[-2:]
            gap = far.root - near.root
            # Between its jumps, a tail's chance grows no faster than this.
            highest = max(near.pvalue, far.pvalue) * math.exp((far.root + 1) * gap)
            if gap > spacing and (near.margin >= 0 or (near.is_lumpy and highest > self.alpha)):
                middle = near.root + gap / 2
                tests.insert(-1, self._test(middle, side)._replace(root=middle))
            elif near.margin < 0:
                tests.pop()
            else:
                break
        if math.isnan(far.value):
            return math.nan
        root = near.root + gap * near.margin / (near.margin - far.margin)
        return float(self.quantity.ends_and_points(self.profiler, root**2 / 2)[0][0, 0, side])

    def _test(self, root: float, side: int) -> _Test:
        """Test the value at which the data's profile has fallen so far, or else its last."""
        profiler, index = self.profiler, self.quantity.indices[0]
        ends, points = self.quantity.ends_and_points(profiler, max(root**2 / 2, 1e-12))
        value, point = float(ends[0, 0, side]), points[0, 0, side]
        point[index] = value if math.isfinite(value) else point[index]
        held = profiler.maximise(point[None], self.pinned, np.zeros(1, int), thorough=True)
        seen = max(float(profiler.top.loglik[0] - held.value[0]), 0)
        if math.isnan(value) or not math.isfinite(seen):
            return _Test(root, math.nan, 0, -1, is_last=True)
        if root > FARTHEST:
            return _Test(root, math.copysign(math.inf, side - 0.5), 1, 0, is_last=True)
        is_last = math.sqrt(2 * seen) < root - SHORT
        root = math.sqrt(2 * seen) if is_last else root
        if seen <= toy_drops.TIED:
            return _Test(root, value, 1, self.plain_root, is_last=is_last)

        drops, chances = self._drops_of_toys(held.x[0])
        if not len(drops):
            return _Test(root, math.nan, 0, -1, is_last=True)
        order = np.argsort(-drops)
        first_inside = np.searchsorted(np.cumsum(chances[order]), self.alpha, side="right")
        threshold = drops[order[first_inside]] + toy_drops.TIED
        pvalue = float(chances[drops + toy_drops.TIED >= seen].sum())
        counted = (drops > toy_drops.TIED) & (drops < np.inf)
        lumps = np.bincount(np.unique_inverse(drops[counted].round(9))[1], chances[counted], 1)
        is_lumpy = bool(lumps.max() > max(LUMP * self.alpha, 2.5 / self.toys.number))
        margin = math.sqrt(2 * threshold) - math.sqrt(2 * seen)
        return _Test(root, value, pvalue, margin, is_lumpy, is_last)

    def _drops_of_toys(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The drops and their chances. The last is infinite, and stands for what was not drawn."""
        truth, found = point[: self.problem.layout.size], []
        batches = simulation.toy_problems(self.problem, truth, *self.toys)
        for toys in toy_drops.fitted(batches, truth):
            held = toys.problem
            if self.function is not None:
                held = function_interval.tied_problem(held, truth, self.function)
                toys = toys._replace(loglik=toys.loglik - HALF_LOG_2PI)  # the tie's constant
            found.append([toys.drops(held, point, self.pinned), self._chances(toys, truth)])
        drops, chances = np.concatenate(found, axis=1)
        fitted, rest = ~np.isnan(drops), max(1 - chances.sum(), 0)
        self.failed = max(self.failed, float(chances[~fitted].sum()))
        if (total := chances[fitted].sum() + rest) * self.alpha <= rest:
            return np.zeros(0), np.zeros(0)
        return np.append(drops[fitted], np.inf), np.append(chances[fitted], rest) / total

    def _chances(self, toys: toy_drops.FittedToys, truth: np.ndarray) -> np.ndarray:
        """Where the toys hold nearly every possible set of counts, the model's exact chances."""
        number = self.toys.number
        if self.has_chances and len(toys.copies) < toys.copies.sum() == number:
            exact = np.exp(toys.loglik_at(truth))
            if abs(1 - exact.sum()) < UNSEEN * self.alpha:
                return exact
        return toys.copies / (number + 1)
