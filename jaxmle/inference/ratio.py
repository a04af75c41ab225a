"""The likelihood-ratio test of a null model inside a larger one."""

import dataclasses
import itertools
import math

import numpy as np

from jaxmle.display import summary
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.inference import simulation
from jaxmle.inference.comparison import Fitted, require_same_data
from jaxmle.inference.nesting import Null, find_null
from jaxmle.inference.profiler import has_height
from jaxmle.warning import warn

TOYS = 1999
SCAN = 40  # starts for a parameter that the null does not identify, and 150 for several


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ratio(summary.Printable):
    """A small `pvalue` rejects the null."""

    statistic: float  # twice the gain in W
    dof: int
    pvalue: float
    significance: float  # in σ; for one tested parameter, the root of the statistic
    method: str

    def _summary(self) -> summary.Summary:
        return summary.Summary(
            f"Likelihood ratio: 2ΔW = {self.statistic:.4g} on {self.dof} degrees of freedom, "
            f"p = {self.pvalue:.3g}, {self.significance:.2f}σ",
            f"Judged against {self.method}.",
            [],
            [],
        )


def likelihood_ratio(
    null: Fitted,
    alternative: Fitted,
    toys: int | None,
    seed: int,
    simulate: simulation.Simulate | None,
) -> Ratio:
    """The test of `jm.likelihood_ratio`, for two fits that are at their maxima."""
    from scipy import stats

    require_same_data([null, alternative], "likelihood_ratio()")
    (_, small), (problem, large) = null, alternative
    if any(one.likelihood.clustered for one, _ in (null, alternative)):
        raise ValueError(
            "likelihood_ratio() cannot use fits with `clusters`: their rows are not independent, "
            "so the gain in W is no χ². Use interval(), which is corrected."
        )
    dof = large.layout.size - small.layout.size + int(np.count_nonzero(small.solution.direction))
    statistic = 2 * float(large.solution.loglik - small.solution.loglik)
    if dof < 1:
        raise ValueError(
            "The alternative must have more free parameters than the null. Give the null first, "
            "or use compare()."
        )
    if statistic < -1e-5 - 1e-12 * abs(float(large.solution.loglik)):
        raise ValueError(
            f"The null fits better than the alternative, by {-statistic / 2:.3g} in W. Either it "
            "is no special case of the alternative, or that is at a lower maximum: try restart()."
        )
    statistic, place = max(statistic, 0.0), find_null(null, alternative)
    on_bound = np.count_nonzero(place.on_bound)

    if toys is not None or place.flat.any() or on_bound > 1:
        if np.count_nonzero(place.held) != dof:
            raise ValueError(
                "This test needs toys, and they need a null that holds parameters of the "
                "alternative, where this one ties them together. Make their difference a "
                "parameter, and the null with alternative.refit(fixed=...)."
            )
        pvalue, method = _by_toys(problem, large, place, statistic, toys or TOYS, seed, simulate)
        one_sided = on_bound or place.flat.any()
        return Ratio(
            statistic,
            dof,
            pvalue,
            max(float(stats.norm.isf(pvalue / (1 if one_sided else 2))), 0),
            method,
        )

    log_half = float(stats.chi2.logsf(statistic, dof)) - math.log(2)
    if on_bound:
        fewer = stats.chi2.logsf(statistic, dof - 1) - math.log(2) if dof > 1 else -np.inf
        log_half = float(np.logaddexp(log_half, fewer))
    # Far out the tail underflows, and the root of the statistic is all that matters.
    sigma = (
        math.sqrt(statistic)
        if dof == 1 or log_half < -700
        else max(float(stats.norm.isf(math.exp(log_half))), 0)
    )
    method = (
        f"an equal mixture of χ²({dof - 1}) and χ²({dof}), as the null is on a bound"
        if on_bound
        else f"χ²({dof})"
    )
    return Ratio(statistic, dof, math.exp(log_half) * (1 if on_bound else 2), sigma, method)


def _by_toys(
    problem: Problem,
    large: Record,
    place: Null,
    statistic: float,
    count: int,
    seed: int,
    simulate: simulation.Simulate | None,
) -> tuple[float, str]:
    """The share of toys, drawn under the null, whose ratio is as large; and how that was found."""
    point, held, flat = place.point, place.held, place.flat
    names = ", ".join(np.array(large.layout.names)[flat])
    starts, exceeding, used = _scan(problem, large, point, flat, names), 0, 0
    stream = simulation.toy_problems(
        problem.with_covariance("hessian"), point, count, seed, simulate
    )
    try:
        first = next(stream)
    except ValueError as error:
        reason = (
            f", since {names} has no effect under the null (the look-elsewhere effect)"
            if names
            else ""
        )
        raise ValueError(f"This test needs toys{reason}. {error}") from None
    for toys in itertools.chain([first], stream):
        under_null = simulation.maximised(toys, point, held)
        best, highest = under_null.x, under_null.loglik
        for start in starts:
            found = simulation.maximised(
                toys, np.where(held, start, under_null.x), flat, attempts=0
            )
            higher = found.loglik > highest
            best = np.where(higher[:, None], found.x, best)
            highest = np.where(higher, found.loglik, highest)
        highest = np.fmax(highest, simulation.maximised(toys, best, attempts=0).loglik)
        good = has_height(under_null)
        reached = good & (2 * (highest - under_null.loglik) >= statistic - 1e-6)
        exceeding, used = exceeding + int(reached.sum()), used + int(good.sum())
    if not exceeding:
        warn(
            f"None of {used:,} toys reached the data's ratio, so the p-value is only an upper "
            "limit; give more `toys`."
        )
    elsewhere = f", searching over {names}, which the null does not identify" if flat.any() else ""
    return (exceeding + 1) / (used + 1), f"{used:,} toys{elsewhere}"


def _scan(
    problem: Problem, large: Record, point: np.ndarray, flat: np.ndarray, names: str
) -> np.ndarray:
    """Starts that cover the bounds of the parameters that the null does not identify."""
    from scipy.stats import qmc

    if not flat.any():
        return point[None]
    # The search is over what has bounds, such as a position. A width without them is only released.
    boxed = flat & np.isfinite(problem.lower) & np.isfinite(problem.upper)
    if not boxed.any():
        raise ValueError(
            f"{names} has no effect under the null, so the p-value depends on how widely it was "
            "searched (the look-elsewhere effect). Give the alternative `bounds` on both sides "
            "of it."
        )
    low = problem.lower[boxed]
    high = problem.upper[boxed]
    size = np.count_nonzero(boxed)
    places = (
        (np.arange(SCAN)[:, None] + 0.5) / SCAN
        if size == 1
        else qmc.Halton(size, seed=0).random(150)
    )
    starts = np.tile(np.where(flat, large.solution.x, point), (len(places), 1))
    starts[:, boxed] = low + (high - low) * places
    return starts
