"""CLs upper limits on a signal strength, with the statistic q̃ (Cowan and others, 2011)."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.display import studies, summary
from jaxmle.distributions import Distribution, Extended
from jaxmle.engine import evaluate
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.inference import few_counts, interval, simulation, toy_limit
from jaxmle.inference.root_search import interval_ends
from jaxmle.inference.strength import BANDS, StrengthProfile
from jaxmle.model.terms import Observed
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.warning import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FARTHEST = 1e6  # times the expected limit; data that exclude nothing up to there have no limit
PLOTTED = 60  # strengths on the asymptotic curves


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Limit(summary.Printable):
    """An upper limit on a signal strength.

    Attributes:
        name: The parameter.
        cl: The confidence level.
        observed: The limit that the data set.
        error: The Monte Carlo error of `observed`, which is 0 if the limit is asymptotic.
        expected: The limits to expect with no signal, at -2σ, -1σ, the median, +1σ and +2σ.
        method: "asymptotic", or the number of toys.
    """

    name: str
    cl: float
    observed: float
    error: float
    expected: np.ndarray
    method: str
    # Strengths, and CLs at each: the observed, and then the five expected.
    _curves: Callable[[], tuple[np.ndarray, np.ndarray]]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw CLs against the parameter, with its expected bands, and return the axes."""
        return studies.limit(ax, self.name, *self._curves(), 1 - self.cl, self.observed)

    def _summary(self) -> summary.Summary:
        table = [
            ["", "-2σ", "-1σ", "median", "+1σ", "+2σ"],
            ["expected", *(f"{value:.4g}" for value in self.expected)],
        ]
        method = self.method + f", Monte Carlo error {self.error:.2g}" * (self.error != 0)
        title = f"{self.name} < {self.observed:.4g} at {100 * self.cl:g}% CL (CLs, {method})"
        return summary.Summary(title, "", [], table)


def upper_limit(
    problem: Problem, solution: Solution, name: str, cl: float, toys: int | None, seed: int
) -> Limit:
    """See `Fit.upper_limit`."""
    interval.drop_for(None, cl)
    problem.likelihood.structure.require_replaceable("upper_limit()")
    if toys is not None:
        simulation.check_request(toys, seed)
    index = problem.layout.position(name)
    if not problem.lower[index] <= 0 < problem.upper[index]:
        raise ValueError(
            f"A limit is on a signal that may be absent, so the bounds of {name!r} must allow 0."
        )
    lower = np.where(np.arange(problem.layout.size) == index, 0, problem.lower)
    problem = problem.with_covariance("hessian")
    data = StrengthProfile(
        problem._replace(lower=lower, start=np.maximum(solution.x, lower)), index
    )
    asimov = StrengthProfile(_asimov(data.problem, data.without_signal), index)
    expected = _expected_limits(asimov, cl)
    observed = _observed_limit(data, asimov, cl, expected)
    data.profiler.report_better_maximum()

    if toys is not None:
        found = toy_limit.by_toys(data, observed, expected, 1 - cl, toys, seed)
        curves = found.values, found.curves
        method = f"{toys:,} toys"
        return Limit(name, cl, found.observed, found.error, found.expected, method, lambda: curves)

    tested = data.conditional(np.array([observed]))
    if few_counts.are_too_few(data.problem, data.profiler.top.x, tested[None]).any():
        warn(
            f"The limit on {name} rests on too few counts (under {few_counts.FEWEST}) for the "
            "asymptotic formula. Add toys=10_000."
        )
    span = min(1.3 * max(observed, expected[-1]), problem.upper[index])
    values = np.linspace(0.01, 1, PLOTTED) * span
    return Limit(
        name,
        cl,
        observed,
        0.0,
        expected,
        "asymptotic",
        lambda: (values, _cls(data, asimov, values)),
    )


def _cls(data: StrengthProfile, asimov: StrengthProfile, values: np.ndarray) -> np.ndarray:
    """The asymptotic CLs at each strength: the observed, and then that of each band."""
    from scipy.special import log_ndtr

    seen, usual = data.root(values), asimov.root(values)
    beyond = (seen**2 - usual**2) / (2 * np.maximum(usual, 1e-300))
    bands = np.broadcast_to(-BANDS[:, None], (len(BANDS), len(values)))
    distances = np.vstack([np.where(seen <= usual, seen - usual, beyond), bands])
    return np.exp(log_ndtr(-distances - usual) - log_ndtr(-distances))


def _expected_limits(asimov: StrengthProfile, cl: float) -> np.ndarray:
    from scipy.special import ndtr, ndtri

    roots = BANDS - ndtri((1 - cl) * ndtr(BANDS))
    expected = interval_ends(asimov.profiler, [asimov.index] * len(BANDS), roots**2 / 2)[0, :, 1]
    if not np.all(expected < asimov.highest):
        raise ValueError(
            f"The expected limits on {asimov.name!r} reach its upper bound, or do not exist; widen "
            "the bound."
        )
    return expected


def _observed_limit(
    data: StrengthProfile, asimov: StrengthProfile, cl: float, expected: np.ndarray
) -> float:
    from scipy.optimize import brentq

    def excess(value: float) -> float:
        return np.log(_cls(data, asimov, np.array([value]))[0, 0] / (1 - cl) + 1e-300)

    median = expected[len(BANDS) // 2]
    high = min(data.best + median, data.highest)
    while excess(high) > 0:
        if high >= min(data.highest, FARTHEST * median):
            raise ValueError(
                f"No value of {data.name!r} up to {high:g} is excluded; widen its upper bound."
            )
        high = min(2 * high, data.highest)
    return brentq(excess, 1e-3 * expected[0], high, rtol=1e-7, xtol=1e-9 * high)


def _asimov(problem: Problem, point: np.ndarray) -> Problem:
    """The problem whose W is the mean of W over the data that `point` would give."""
    terms = problem.likelihood.structure.observed_terms
    arrays = evaluate.call(problem, _distributions, point)

    def expected(old: Terms, _: dict[str, Numeric]) -> Terms:
        return {
            term.name: _expected_log_prob(term.distribution(own), old[term.name])
            for term, own in zip(terms, arrays, strict=True)
        }

    return derive_problem(problem, point, expected)._replace(lower=problem.lower)


def _expected_log_prob(source: Distribution, term: Observed) -> jax.Array:
    other = term.distribution
    if isinstance(source, Extended) and isinstance(other, Extended) and not np.any(source.amounts):
        return -other.total  # there are no events, and so no shape to average over
    return jax.tree.map(jnp.asarray, source).expected_log_prob(other, term.value)


def _distributions(objective: Objective, x: jax.Array) -> list[list[jax.Array]]:
    terms = objective.likelihood.structure.observed_terms
    return [jax.tree.leaves(objective.observed(x, term)[1]) for term in terms]
