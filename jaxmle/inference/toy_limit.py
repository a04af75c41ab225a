"""CLs from toys that all strengths share.

Toys are drawn at a few strengths and pooled. To stand for any strength, each is weighted by its
likelihood there, over the sum of its likelihoods at those few: multiple importance sampling with
the balance heuristic. CLs then varies smoothly, and rare toys are well represented.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.inference import simulation, toy_drops
from jaxmle.inference.strength import BANDS, StrengthProfile
from jaxmle.inference.toy_drops import FittedToys
from jaxmle.warning import warn

GRID = 10  # strengths at which the expected limits are looked for
STRIDE = 1.2  # the factor between the strengths that first bracket the observed limit
MOST_STRIDES, REFINEMENTS = 12, 2
MOST_ELEMENTS = 2**28  # of the pool, which is kept in memory


class ToyLimit(NamedTuple):
    observed: float
    error: float
    expected: np.ndarray
    values: np.ndarray  # the strengths that were tested
    curves: np.ndarray  # CLs at each: the observed, and then that of each band


class _Point(NamedTuple):
    cls: np.ndarray  # the observed, and then that of each band
    error: float  # of the logarithm of the observed


class _Pool:
    """As many toys from each of some points, the first of which has no signal."""

    def __init__(self, data: StrengthProfile, points: np.ndarray, count: int, seed: int) -> None:
        self.data, self.count, self.failed = data, count, 0.0
        self.seeds = np.random.SeedSequence(seed).generate_state(len(points) + 1).tolist()
        self.is_shared = toy_drops.is_density(data.problem)
        points = points if self.is_shared else points[:1]
        self.samples = list(map(self._drawn, points, self.seeds, strict=False))
        if self.is_shared:
            logs = [self._log_likelihoods(point) for point in points]
            self.log_total = np.logaddexp.reduce(logs)
            self.without_signal = np.exp(logs[0] - self.log_total)

    def test(self, value: float) -> _Point:
        """CLs at one strength."""
        from scipy.special import ndtr

        data, samples = self.data, self.samples
        (point,), (root,) = data.conditional(np.array([value])), data.root(np.array([value]))
        samples = samples if self.is_shared else [*samples, self._drawn(point, self.seeds[-1])]
        batches = [toys for sample in samples for toys in sample]
        origins = np.concatenate(
            [np.full(len(toys.x), i) for i, sample in enumerate(samples) for toys in sample]
        )
        if self.is_shared:
            weights = np.array(
                [np.exp(self._log_likelihoods(point) - self.log_total), self.without_signal]
            )
        else:
            weights = np.array([origins == 1, origins == 0], float)
        copies = np.concatenate([toys.copies for toys in batches])
        drops = np.concatenate([self._drops(toys, point) for toys in batches])
        fitted = ~np.isnan(drops) & np.isfinite(weights).all(axis=0)
        self.failed = max(self.failed, 1 - copies[fitted].sum() / copies.sum())
        drops, weights, copies, origins = (
            a[..., fitted] for a in (drops, weights, copies, origins)
        )

        order = np.argsort(drops)
        below = np.cumsum((copies * weights[1])[order])
        quantiles = drops[order][np.searchsorted(below, ndtr(-BANDS) * below[-1])]
        in_tail = drops >= np.append(root**2 / 2, quantiles)[:, None] - toy_drops.TIED
        tails = (copies * weights) @ in_tail.T  # with the signal, and without
        # The delta method, for independent samples of fixed sizes.
        influence = in_tail[0] * (weights[0] / tails[0, 0] - weights[1] / tails[1, 0])
        sums = np.bincount(origins, copies * influence)
        variance = copies @ influence**2 - sums @ sums / self.count
        return _Point(tails[0] / tails[1], float(np.sqrt(np.maximum(variance, 0))))

    def _drops(self, toys: FittedToys, point: np.ndarray) -> np.ndarray:
        """Half of q̃. A toy from elsewhere may be impossible at `point`, so it starts halfway."""
        index, pinned = self.data.index, self.data.pinned
        starts = np.where(pinned, point, (point + toys.x) / 2)
        return toys.drops(toys.problem, starts, pinned) * (toys.x[:, index] < point[index])

    def _drawn(self, point: np.ndarray, seed: int) -> list[FittedToys]:
        problem = self.data.problem
        batches = simulation.toy_problems(problem, point, self.count, seed)
        return list(toy_drops.fitted((t._replace(lower=problem.lower) for t in batches), point))

    def _log_likelihoods(self, point: np.ndarray) -> np.ndarray:
        logs = np.concatenate([toys.loglik_at(point) for own in self.samples for toys in own])
        return np.where(np.isnan(logs), -np.inf, logs)


@np.errstate(all="ignore")
def by_toys(
    data: StrengthProfile, rough: float, bands: np.ndarray, level: float, count: int, seed: int
) -> ToyLimit:
    """Where CLs is `level`. `rough` and `bands` are the asymptotic limits, to set out from."""
    # Toys like the data matter most: those from between the fitted strength and the limit.
    strengths = np.minimum([(data.best + rough) / 2, 1.1 * rough, *bands[2::2]], data.highest)
    points = np.vstack([data.without_signal, data.conditional(strengths)])
    structure = data.problem.likelihood.structure
    size = len(points) * sum(map(structure.size_of_values, structure.observed_terms))
    if count * size > MOST_ELEMENTS:
        raise ValueError(
            f"{count:,} toys of this size do not fit in memory; the limit is "
            f"toys={MOST_ELEMENTS // size}."
        )
    pool, tested = _Pool(data, points, count, seed), dict[float, _Point]()

    def test(value: float) -> _Point:
        if (value := min(float(value), data.highest)) not in tested:
            tested[value] = pool.test(value)
        return tested[value]

    def table() -> tuple[np.ndarray, np.ndarray]:
        values = sorted(tested)
        return np.array(values), np.array([tested[value].cls for value in values]).T

    for value in np.geomspace(0.8 * bands[0], 1.2 * bands[-1], GRID):
        test(value)
    for _ in range(MOST_STRIDES):
        if not np.any(test(max(tested)).cls[1:] >= level):
            break
        test(STRIDE * max(tested))

    # Bracket the observed limit in strides. Those give the slope, free of the toys' graininess.
    near, is_allowed = rough, test(rough).cls[0] >= level
    factor = (1 + (STRIDE - 1) * (1 - data.best / rough)) ** (1 if is_allowed else -1)
    for _ in range(MOST_STRIDES):
        if (test(near * factor).cls[0] >= level) != is_allowed:
            break
        near *= factor
    ratio = test(near * factor).cls[0] / test(near).cls[0]
    slope = np.abs(np.log(np.clip(ratio, 1e-2, 1e2)) / (near * (factor - 1)))
    observed, error = np.nan, np.nan
    for _ in range(REFINEMENTS + 1):
        if np.isfinite(observed):
            error = test(observed).error / slope
        values, curves = table()
        observed = _crossing(values, curves[0], level)

    expected = np.maximum.accumulate([_crossing(values, curve, level) for curve in curves[1:]])
    if np.isnan([observed, error, *expected]).any():
        warn(f"{count:,} toys do not resolve every limit on {data.name}; give more.")
    toy_drops.report_failures(pool.failed, "the limit")
    return ToyLimit(observed, float(error), expected, values, curves)


def _crossing(values: np.ndarray, curve: np.ndarray, level: float) -> float:
    """Where the curve last falls through the level, by interpolating its logarithm."""
    above = np.flatnonzero(curve >= level)
    if not len(above) or above[-1] == len(curve) - 1:
        return np.nan
    pair = [above[-1] + 1, above[-1]]
    logs = np.log(np.maximum(curve[pair], level / 100))
    return float(np.interp(np.log(level), logs, values[pair]))
