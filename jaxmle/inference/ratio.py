"""The likelihood-ratio test of a null model inside a larger one."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.scipy.special
import numpy as np

from jaxmle.display import summary
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged
from jaxmle.engine.record import Record
from jaxmle.inference import simulation
from jaxmle.inference.nesting import Null, find_null
from jaxmle.inference.profiler import has_height
from jaxmle.inference.same_data import Fitted, require_same_data, require_unweighted
from jaxmle.model.likelihood import Likelihood
from jaxmle.solver.arrays import Numeric, array_module
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status
from jaxmle.warning import warn

TOYS = 1999
SCAN = 40  # starts for a parameter that the null does not identify, and 150 for several


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["statistic", "dof", "pvalue", "significance"],
    meta_fields=["method"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ratio(summary.Printable):
    """A likelihood-ratio test. It is a pytree, so it can be returned from `jit`.

    For batches the numbers are arrays, with NaN for a pair of fits that cannot be tested.

    Attributes:
        statistic: Twice the gain in W.
        dof: The degrees of freedom. For batches it is one number, unless it differs by fit.
        pvalue: The chance of so large a statistic under the null. A small one rejects the null.
        significance: The same in σ. For one tested parameter it is the root of the statistic.
        method: What the statistic was judged against.

    Example:
        >>> from jaxmle.demo import CCN_DATA, ccn
        >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
        >>> jm.likelihood_ratio(fit.refit(fixed={"k": 1}), fit).method
        'χ²(1)'
    """

    statistic: Numeric
    dof: Numeric
    pvalue: Numeric
    significance: Numeric
    method: str

    def _summary(self) -> summary.Summary:
        if isinstance(self.statistic, jax.core.Tracer):
            return summary.Summary("A traced likelihood ratio", "", [], [])
        if np.ndim(self.statistic):
            p = np.asarray(self.pvalue)
            counts = ", ".join(f"{(p < level).sum():,} with p < {level}" for level in (0.05, 0.001))
            missing = f" {np.isnan(p).sum():,} could not be tested." * bool(np.isnan(p).any())
            remark = f"Judged against {self.method}.{missing}"
            return summary.Summary(f"{p.size:,} likelihood ratios: {counts}", remark, [], [])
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
    idle = np.count_nonzero(small.solution.direction)
    dof = int(degrees_of_freedom((null[0], problem), idle))
    if np.isnan(statistic := float(gain(small.solution, large.solution))):
        raise ValueError(
            "The null fits better than the alternative, by "
            f"{small.solution.loglik - large.solution.loglik:.3g} in W. Either it is no special "
            "case of the alternative, or that is at a lower maximum: try restart()."
        )
    place = find_null(null, alternative)
    on_bound = int(np.count_nonzero(place.on_bound))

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

    chance, sigma = asymptotic(np.float64(statistic), dof, on_bound > 0)
    return Ratio(statistic, dof, float(chance), float(sigma), reference(dof, on_bound > 0))


def likelihood_of(source: Problem | Ragged) -> Likelihood:
    """That of a problem, or of one group of a ragged batch."""
    return (source if isinstance(source, Problem) else source.groups[0][1]).likelihood


def is_only_idle(null: Solution) -> Numeric:
    """Whether all that a fit fails to identify is parameters with no effect on W."""
    curved = ((null.direction != 0)[..., None] & (null.hessian != 0)).any(axis=(-2, -1))
    return (null.status == Status.NOT_IDENTIFIED.value) & ~curved


def degrees_of_freedom(sources: Sequence[Problem | Ragged], idle: Numeric) -> Numeric:
    """For a null with so many `idle` parameters. It refuses models that allow no test."""
    small, large = likelihoods = [likelihood_of(source) for source in sources]
    require_unweighted(likelihoods, "likelihood_ratio()")
    if small.clustered or large.clustered:
        raise ValueError(
            "likelihood_ratio() cannot use fits with `clusters`: their rows are not independent, "
            "so the gain in W is no χ². Use interval(), which is corrected."
        )
    if large.layout.size - small.layout.size + np.max(idle, initial=0) < 1:
        raise ValueError(
            "The alternative must have more free parameters than the null. Give the null first, "
            "or use compare()."
        )
    return large.layout.size - small.layout.size + idle


def gain(null: Solution, alternative: Solution) -> Numeric:
    """Twice the gain in W, or NaN if it is a loss beyond rounding."""
    xp = array_module(null.loglik, alternative.loglik)
    rounding = max(1e-12, *(16 * float(np.finfo(s.x.dtype).eps) for s in (null, alternative)))
    with np.errstate(invalid="ignore"):
        statistic = 2 * (alternative.loglik - null.loglik)
    is_gain = statistic >= -1e-5 - rounding * abs(alternative.loglik)
    return xp.where(is_gain, xp.where(statistic > 0, statistic, 0), np.nan)


def asymptotic(statistic: Numeric, dof: int, on_bound: Numeric) -> tuple[Numeric, Numeric]:
    """The p-value and the significance, by Wilks's theorem or, on a bound, by Chernoff's."""
    import scipy.special

    xp = array_module(statistic, on_bound)
    special = scipy.special if xp is np else jax.scipy.special
    # At zero the tails and the root have infinite slopes, which no derivative may meet.
    positive = statistic > 0
    safe = xp.where(positive, statistic, 1)
    safe = safe.astype(float) if xp is np else safe

    def half_tail(dof: int) -> Numeric:
        return xp.where(positive, special.gammaincc(dof / 2, safe / 2), 1) / 2 if dof > 0 else 0

    half = half_tail(dof) + xp.where(on_bound, half_tail(dof - 1), 0)
    # Far out the tail underflows, and the root of the statistic is all that matters.
    by_root = (dof == 1) | (half < 1e4 * np.finfo(safe.dtype).tiny)
    by_tail = -special.ndtri(xp.where(by_root | (half >= 0.5), 0.5, half))
    sigma = xp.where(by_root, xp.where(positive, xp.sqrt(safe), 0), by_tail + 0.0)
    return xp.where(on_bound, half, 2 * half), sigma


def reference(dof: int, on_bound: bool) -> str:
    """The distribution that `asymptotic` takes."""
    mixture = f"an equal mixture of χ²({dof - 1}) and χ²({dof}), as the null is on a bound"
    return mixture if on_bound else f"χ²({dof})"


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
