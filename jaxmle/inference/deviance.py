"""The distribution of a χ² or a deviance when the model is right, without simulation.

With large counts it is χ². With smaller ones it is described by its first three cumulants, given
the fitted parameters: the part of each cell's deviance that is linear in the score is taken out,
and the leverages correct what remains. A normal value is the limit of a large count.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxmle.inference.residuals import Cells, flat
from jaxmle.solver.arrays import Numeric, array_module

# How far the moments of the cells may be from those of χ², in standard deviations of the sum, for
# χ² to serve, and for three cumulants to serve whatever their values.
NEGLIGIBLE, MILD = 0.1, 0.25
# Beyond that, the sum must be made of many small parts. Its variance then exceeds that of a few
# bins with a second count, each of which adds 7.7, and its skewness is moderate.
LEAST_VARIANCE, MOST_SKEWNESS = 25.0, 0.8
# A sum with this variance is nearly normal. A fitted parameter or a fixed total moves its mean by
# about 1, or with very low counts by several times that.
NORMAL_VARIANCE, MOST_SHIFT = 1e4, 10
MOST_UNPOOLED = 2**15  # cells
# The table holds these logarithms of the mean, and counts far into the tail of the largest.
_LOWEST, _HIGHEST, _SPACING, _COUNTS = -24.0, 4.0, 0.04, 120
# With e a cell's deviance less its mean, and z its Pearson residual, the table has the mean, and
# then E[eᵃzᵇ] for these (a, b). `_LIMITS` are their values for a normal value, where e = z² - 1.
_POWERS = [(2, 0), (1, 1), (3, 0), (2, 1), (1, 2), (2, 2), (1, 3)]
_LIMITS = np.array([1.0, 2, 0, 8, 0, 2, 10, 0])


class Cumulants(NamedTuple):
    """Of a statistic, for each fit."""

    mean: np.ndarray
    variance: np.ndarray
    third: np.ndarray

    @property
    def skewness(self) -> np.ndarray:
        return self.third / self.variance**1.5

    def upper_tail(self, statistic: np.ndarray) -> np.ndarray:
        """The p-value, from the shifted and scaled χ² that has these cumulants."""
        dof = 8 / np.maximum(self.skewness, 1e-3) ** 2
        return chi2_tail(dof, dof + (statistic - self.mean) * np.sqrt(2 * dof / self.variance))


def chi2_tail(dof: np.ndarray, statistic: np.ndarray, upper: bool = True) -> np.ndarray:
    """The chance that χ² is above the statistic, or below it."""
    from scipy.special import chdtr, chdtrc

    return (chdtrc if upper else chdtr)(dof, np.maximum(statistic, 0))


def departure(cells: Cells) -> np.ndarray:
    """How far the mean and the variance of the cells are from those of χ², in all."""
    if cells.expected is None:
        return np.zeros(len(cells.misfit))
    cells = _pooled(cells)
    mean, variance = _moments_of(cells, 2)
    return cells.total(np.abs(mean - 1) + np.abs(variance - 2) / 4)


def before_fitting(terms: list[Cells]) -> Cumulants:
    """Of the sum over some terms at the true parameters, which a fit can only lower."""
    sums = (
        [own.total(row) for row in _moments_of(own, 4)[[0, 1, 3]]] for own in map(_pooled, terms)
    )
    return Cumulants(*np.sum(list(sums), axis=0))


@np.errstate(all="ignore")
def most_pull(terms: list[Cells], statistic: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """A bound on the distance of a sum from its mean given the fitted parameters, in its σ.

    It needs no derivatives. A fit can take no more from a cell's variance than the part that is
    linear in its residual, by Bessel's inequality.
    """
    mean, variance, cells = np.zeros((3, len(statistic)))
    for own in map(_pooled, terms):
        first, second, linear = _moments_of(own, 3)
        mean += own.total(first)
        variance += own.total(second - linear**2)
        cells += own.total(1.0)
    pull = (abs(statistic - mean) + MOST_SHIFT * (cells - dof)) / np.sqrt(variance)
    return np.where(variance > NORMAL_VARIANCE, pull, np.inf)


def have_few_trials(terms: list[Cells]) -> np.ndarray:
    """Whether fixed totals are so small that `are_enough` is false, whatever the leverages."""
    error, cells = np.zeros((2, len(terms[0].misfit)))
    for own in terms:
        cells += flat(own.times).sum(axis=1)
        if own.has_fixed_totals and own.expected is not None:
            totals = np.maximum(np.einsum("fgc->fg", own.expected), 1)
            error += np.sum(own.times[..., 0] / totals, axis=1)
    return error > np.sqrt(cells)


class Conditional:
    """The cumulants of the misfit of any choice of terms, given the fitted parameters.

    Args:
        terms: The cells of every term.
        bases: Their `residuals.fitted_directions`.
    """

    def __init__(self, terms: list[Cells], bases: list[np.ndarray]) -> None:
        self.terms, self.bases = terms, bases
        self.moments = [_moments_of(own) for own in terms]
        self.leverages = [
            np.einsum("fcp,fcp->fc", basis, basis).reshape(own.misfit.shape)
            for own, basis in zip(terms, bases, strict=True)
        ]

    def cumulants(self, chosen: list[int]) -> tuple[Cumulants, np.ndarray]:
        """The cumulants, and an estimate of the error of the mean."""
        # The covariance of the misfit with the score, which the fit has set to zero.
        linear = sum(
            np.einsum("fc,fcp->fp", flat(self.terms[i].times * self.moments[i][2]), self.bases[i])
            for i in chosen
        )
        sums, hats = zip(*(self._of_term(i, np.asarray(linear)) for i in chosen), strict=True)
        (mean, variance, third, error), hat = np.sum(sums, axis=0), np.sum(hats, axis=0)
        square = hat @ hat
        traces = [np.trace(matrix, axis1=1, axis2=2) for matrix in (hat, square, square @ hat)]
        variance += 2 * traces[1] - np.sum(np.square(linear), axis=1)
        return Cumulants(mean - traces[0], variance, third + 24 * traces[1] - 8 * traces[2]), error

    def _of_term(self, i: int, linear: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """A term's share of the cumulants, and of the matrix that plays the hat matrix's part."""
        cells, basis, leverage = self.terms[i], self.bases[i], self.leverages[i]
        mean, ee, ez, eee, eez, ezz, eezz, ezzz = self.moments[i]
        slope = np.einsum("fcp,fp->fc", basis, linear).reshape(mean.shape)
        skew: Numeric = 0.0  # E[z³]; E[z⁴] is 3 + skew²
        share: Numeric = 0.0  # of a fixed total, which acts like one more parameter
        lost: Numeric = 0.0
        error = leverage * np.abs(mean - 1) * np.minimum(leverage + 0.1, 1)
        if cells.expected is not None:
            skew = 1 / np.sqrt(np.maximum(cells.expected, np.exp(_LOWEST)))
        if cells.has_fixed_totals and cells.expected is not None:
            totals = np.maximum(cells.expected.sum(axis=2, keepdims=True), 1e-300)
            share = cells.expected / totals
            along = np.sqrt(share) * np.sum(np.sqrt(share) * ez, axis=2, keepdims=True)
            slope, lost, error = slope + along, along**2, error + share / totals

        # Moments of r = e - slope * z, which the score does not predict.
        rr = ee - 2 * slope * ez + slope**2
        rrr = eee - slope * (3 * eez - slope * (3 * ezz - slope * skew))
        rrzz = eezz - slope * (2 * ezzz - slope * (3 + skew**2))
        bend = (ezz - slope * skew) / 2  # E[r z²] / 2, which is 1 for a normal value
        shares = [
            mean - share * bend,
            ee - lost - (leverage + share) * (rrzz - rr) / 2 + 2 * share * bend**2,
            rrr * (1 - 3 * (leverage + share)) + share * bend**2 * (24 - 8 * bend),
            error,
        ]
        hat = (basis * flat(cells.times * bend)[..., None]).mT @ basis
        return [cells.total(array) for array in shares], hat


def are_enough(cumulants: Cumulants, error: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Whether three cumulants give a calibrated p. `distance` is `departure`, in σ of χ²."""
    smooth = (cumulants.variance >= LEAST_VARIANCE) & (np.abs(cumulants.skewness) <= MOST_SKEWNESS)
    accurate = error <= NEGLIGIBLE * np.sqrt(cumulants.variance)
    return accurate & (smooth | (distance <= MILD))


def moments(expected: Numeric, count: int) -> Numeric:
    """The first `count` rows of the table at these expected counts, in NumPy or in JAX."""
    xp, top = array_module(expected), float(np.exp(_HIGHEST))
    table = xp.asarray(_table()[:, :count], expected.dtype)
    place = (xp.log(xp.fmin(xp.fmax(expected, float(np.exp(_LOWEST))), top)) - _LOWEST) / _SPACING
    index = place.astype(np.int32)
    here = table[0].take(index, axis=1) + (place - index) * table[1].take(index, axis=1)
    # Above the table, each moment nears its limit as 1 / mean, or if it is odd as the root of that.
    nearness = top / xp.fmax(expected, top)
    root, limits = xp.sqrt(nearness), _LIMITS.tolist()
    return xp.stack(
        [
            limits[k] + (here[k] - limits[k]) * (nearness if limits[k] else root)
            for k in range(count)
        ]
    )


def _pooled(cells: Cells) -> Cells:
    """For sums of moments, very many counts of one fit can be grouped by their expectation."""
    if cells.expected is None or len(cells.expected) > 1 or cells.expected.size <= MOST_UNPOOLED:
        return cells
    expected = np.fmin(np.fmax(cells.expected.ravel(), np.exp(_LOWEST)), np.exp(-_LOWEST))
    groups, times = ((np.log(expected) - _LOWEST) / _SPACING).astype(int), cells.times.ravel()
    sizes = np.bincount(groups, times)[None]
    means = np.bincount(groups, times * expected) / np.where(sizes > 0, sizes, 1)
    return Cells(0 * means, means, 0 * means, sizes)


def _moments_of(cells: Cells, count: int = len(_LIMITS)) -> np.ndarray:
    if cells.expected is not None:
        return moments(cells.expected, count)
    limits = _LIMITS[:count].reshape(-1, *[1] * cells.misfit.ndim)
    return np.broadcast_to(limits, (count, *cells.misfit.shape))


@functools.cache
def _table() -> np.ndarray:
    """The moments of a Poisson count's deviance, and their steps to the next mean."""
    log_mean = np.arange(_LOWEST, _HIGHEST + 1.5 * _SPACING, _SPACING)[:, None]
    mean, count = np.exp(log_mean), np.arange(float(_COUNTS))
    log_count = np.log(np.maximum(count, 1))
    chance = np.exp(count * log_mean - mean - log_count.cumsum())
    deviance = 2 * (mean - count + count * (log_count - log_mean))
    first = (chance * deviance).sum(axis=1)
    e, z = deviance - first[:, None], (count - mean) / np.sqrt(mean)
    rows = [first, *(functools.reduce(np.multiply, [e] * a + [z] * b, chance).sum(axis=1)
                     for a, b in _POWERS)]  # fmt: skip
    return np.stack([np.array(rows)[:, :-1], np.diff(rows)])
