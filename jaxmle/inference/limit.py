"""CLs upper limits on a signal strength, with the statistic q̃ (Cowan and others, 2011)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.display import studies, summary
from jaxmle.engine import evaluate
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.engine.solve import solve
from jaxmle.inference import interval, simulation
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.root_search import interval_ends
from jaxmle.model import checks
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution
from jaxmle.warning import warn

BANDS = np.arange(-2.0, 3.0)  # of the expected limit, in σ
TOY_POINTS = 12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Limit(summary.Printable):
    """An upper limit, and those to expect with no signal, from -2σ to +2σ."""

    name: str
    cl: float
    observed: float
    expected: np.ndarray
    method: str
    _curves: Callable[
        [], tuple[np.ndarray, np.ndarray]
    ]  # values, and CLs at each: observed, then expected

    def plot(self, ax: Any = None) -> Any:
        """Draw CLs against the parameter, with its expected bands. Returns the axes."""
        return studies.limit(ax, self.name, *self._curves(), 1 - self.cl, self.observed)

    def _summary(self) -> summary.Summary:
        table = [
            ["", "-2σ", "-1σ", "median", "+1σ", "+2σ"],
            ["expected", *(f"{v:.4g}" for v in self.expected)],
        ]
        return summary.Summary(
            f"{self.name} < {self.observed:.4g} at {100 * self.cl:g}% CL (CLs, {self.method})",
            "",
            [],
            table,
        )


def upper_limit(
    problem: Problem, solution: Solution, name: str, cl: float, toys: int | None, seed: int
) -> Limit:
    from scipy import optimize, special

    interval.drop_for(None, cl)
    checks.require_distributions(problem.likelihood, "upper_limit()")
    if problem.likelihood.weighted or problem.likelihood.repeated:
        raise ValueError(
            "upper_limit() cannot use `weights` or `frequencies`: it needs the data to expect "
            "without a signal."
        )
    index = problem.layout.position(name)
    problem = problem.with_covariance("hessian")
    if not problem.lower[index] <= 0 < problem.upper[index]:
        raise ValueError(
            f"A limit is on a signal that may be absent, so the bounds of {name!r} must allow 0."
        )
    pinned = np.arange(problem.layout.size) == index
    lower = np.where(pinned, 0, problem.lower)
    problem = problem._replace(lower=lower, start=np.maximum(solution.x, lower))
    data = _Profile(problem, index)
    absent = data.conditional(np.zeros(1))[0]
    asimov = _Profile(_asimov(problem, absent), index)

    def cls(values: np.ndarray) -> np.ndarray:
        seen, usual = data.root(values), asimov.root(values)
        distance = np.where(
            seen <= usual, seen - usual, (seen**2 - usual**2) / (2 * np.maximum(usual, 1e-300))
        )
        distances = np.vstack(
            [distance, np.broadcast_to(-BANDS[:, None], (len(BANDS), len(values)))]
        )
        return np.exp(special.log_ndtr(-distances - usual) - special.log_ndtr(-distances))

    roots = BANDS - special.ndtri((1 - cl) * special.ndtr(BANDS))
    expected = interval_ends(asimov.profiler, [index] * len(BANDS), roots**2 / 2)[0, :, 1]
    if not np.all(expected < problem.upper[index]):
        raise ValueError(
            f"The expected limits on {name!r} reach its upper bound, or do not exist; widen the "
            "bound."
        )
    high = min(data.best + expected[2], problem.upper[index])
    while cls(np.array([high]))[0, 0] > 1 - cl:
        if high >= min(problem.upper[index], 1e6 * expected[2]):
            raise ValueError(
                f"No value of {name!r} up to {high:g} is excluded; widen its upper bound."
            )
        high = min(2 * high, problem.upper[index])
    observed = optimize.brentq(
        lambda v: np.log(cls(np.array([v]))[0, 0] / (1 - cl) + 1e-300),
        1e-3 * expected[0],
        high,
        rtol=1e-7,
        xtol=1e-9 * high,
    )
    data.profiler.report_better_maximum()
    span = min(1.3 * max(observed, expected[-1]), problem.upper[index])
    if toys is None:
        values = np.linspace(0.01, 1, 60) * span
        return Limit(name, cl, observed, expected, "asymptotic", lambda: (values, cls(values)))

    values = np.geomspace(
        0.6 * min(observed, expected[0]), min(1.2 * span, problem.upper[index]), TOY_POINTS
    )
    curves = _by_toys(data, absent, values, toys, seed)
    observed, *bands = (_crossing(values, curve, 1 - cl) for curve in curves)
    if np.isnan([observed, *bands]).any():
        warn(f"{toys:,} toys do not resolve every limit on {name}; give more.")
    return Limit(
        name, cl, observed, np.maximum.accumulate(bands), f"{toys:,} toys", lambda: (values, curves)
    )


class _Profile:
    """One set of data, as a function of the signal strength."""

    def __init__(self, problem: Problem, index: int) -> None:
        self.problem = problem
        self.index = index
        self.profiler = Profiler(problem, solve(problem, warm=True))
        self.pinned = np.arange(problem.layout.size) == index
        self.best = float(self.profiler.top.x[0, index])

    def _held_at(self, values: np.ndarray) -> Any:
        starts = np.where(self.pinned, values[:, None], self.profiler.top.x)
        found = self.profiler.maximise(
            starts, self.pinned, np.zeros(len(values), int), thorough=True
        )
        if not found.good.all():
            name, value = self.profiler.names[self.index], values[~found.good][0]
            raise ValueError(
                f"The other parameters cannot be fitted with {name!r} held at {value:g}, which a "
                "limit needs."
            )
        return found

    def conditional(self, values: np.ndarray) -> np.ndarray:
        return self._held_at(values).x

    def root(self, values: np.ndarray) -> np.ndarray:
        """√q̃, which is zero for a strength below the fitted one."""
        drops = self.profiler.top.loglik[0] - self._held_at(values).value
        return np.where(values > self.best, np.sqrt(2 * np.maximum(drops, 0)), 0)


def _asimov(problem: Problem, point: np.ndarray) -> Problem:
    """The problem whose W is the mean of W over the data that `point` would give."""
    terms = simulation.observed_terms(problem.likelihood)
    arrays = evaluate.call(problem, _distributions, point)

    def expected(old: Terms, _: dict[str, Any]) -> Terms:
        sources = (
            term.distribution(list(map(jax.numpy.asarray, own)))
            for term, own in zip(terms, arrays, strict=True)
        )
        return {
            term.name: source.expected_log_prob(old[term.name].distribution, old[term.name].value)
            for term, source in zip(terms, sources, strict=True)
        }

    return derive_problem(problem, point, expected)._replace(lower=problem.lower)


def _distributions(objective: Objective, x: jax.Array) -> list[Any]:
    return [
        jax.tree.leaves(objective.observed(x, term)[1])
        for term in simulation.observed_terms(objective.likelihood)
    ]


def _by_toys(
    data: _Profile, absent: np.ndarray, values: np.ndarray, count: int, seed: int
) -> np.ndarray:
    from scipy.special import ndtr

    def statistics(truth: np.ndarray, tested: np.ndarray) -> np.ndarray:
        found = []
        for toys in simulation.toy_problems(data.problem, truth, count, seed):
            toys = toys._replace(lower=data.problem.lower)
            free = simulation.maximised(toys, truth)
            held = [simulation.maximised(toys, point, data.pinned) for point in tested]
            drops = simulation.drops(free, held)
            found.append(
                2 * np.maximum(drops, 0) * (free.x[:, data.index] < tested[:, data.index, None])
            )
        return np.concatenate(found, axis=1)

    points, curves = data.conditional(values), []
    for point, seen, without in zip(
        points, data.root(values) ** 2, statistics(absent, points), strict=True
    ):
        with_signal, without = (
            q[~np.isnan(q)] for q in (statistics(point, point[None])[0], without)
        )
        levels = (
            np.append(seen, np.quantile(without, ndtr(-BANDS), method="nearest"))[:, None] - 1e-4
        )
        with np.errstate(all="ignore"):
            curves.append(
                np.mean(with_signal >= levels, axis=1) / np.mean(without >= levels, axis=1)
            )
    return np.transpose(curves)


def _crossing(values: np.ndarray, curve: np.ndarray, level: float) -> float:
    """Where the curve last falls through the level, by interpolating its logarithm."""
    above = np.flatnonzero(curve >= level)
    if not len(above) or above[-1] == len(curve) - 1:
        return np.nan
    pair = [above[-1] + 1, above[-1]]
    return float(
        np.interp(np.log(level), np.log(np.maximum(curve[pair], level / 10)), values[pair])
    )
