"""CLs upper limits on a signal strength, with the statistic q̃ (Cowan and others, 2011)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxmle.display import studies, summary
from jaxmle.engine import evaluate, precision
from jaxmle.engine.problem import Problem
from jaxmle.inference import asymptotic_cls, few_counts, interval, simulation, toy_limit
from jaxmle.inference.differentiable_limit import differentiable_limits
from jaxmle.inference.root_search import interval_ends
from jaxmle.inference.strength import BANDS, StrengthProfile
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status
from jaxmle.warning import warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FARTHEST = 1e6  # times the expected limit; data that exclude nothing up to there have no limit
PLOTTED = 60  # strengths on the asymptotic curves


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["observed", "error", "expected"],
    meta_fields=["name", "cl", "method"],
    drop_fields=["_curves"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Limit(summary.Printable):
    """An upper limit on a signal strength. It is a pytree, so it can be returned from `jit`.

    Attributes:
        name: The parameter.
        cl: The confidence level.
        observed: The limit that the data set.
        error: The Monte Carlo error of `observed`, which is 0 if the limit is asymptotic.
        expected: The limits to expect with no signal, at -2σ, -1σ, the median, +1σ and +2σ.
        method: "asymptotic", or the number of toys.

    Example:
        >>> def count(n, signal):
        ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
        >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
        >>> fit.upper_limit("signal").expected.round(1)
        array([ 4.4,  6. ,  8.4, 12. , 16.4])
    """

    name: str
    cl: float
    observed: Numeric
    error: Numeric
    expected: Numeric
    method: str
    # Strengths, and CLs at each: the observed, and then the five expected.
    _curves: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw CLs against the parameter, with its expected bands.

        Args:
            ax: The axes to draw on. By default a new figure is made.

        Returns:
            The axes.

        Raises:
            ValueError: If the limit comes from `jit`, `vmap` or `grad`.

        Example:
            >>> def count(n, signal):
            ...     return jm.observe(n, jm.distributions.Poisson(signal + 50))
            >>> fit = jm.fit(count, {"n": [58, 49, 61]}, {"signal": 1})
            >>> fit.upper_limit("signal").plot().get_ylabel()
            'CLs'
        """
        if self._curves is None:
            raise ValueError(
                "A limit from jit, vmap or grad has only its numbers. To plot it, call "
                "upper_limit() outside."
            )
        return studies.limit(ax, self.name, *self._curves(), 1 - self.cl, self.observed)

    def _summary(self) -> summary.Summary:
        if isinstance(self.observed, jax.core.Tracer):
            return summary.Summary(f"A traced limit on {self.name}", "", [], [])
        if np.ndim(self.observed):
            title = f"{self.observed.size:,} limits on {self.name} at {100 * self.cl:g}% CL"
            return summary.Summary(title, "", [], [])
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
    allowed = (problem.lower[index] <= 0) & (problem.upper[index] > 0)
    if not isinstance(allowed, jax.core.Tracer) and not allowed:
        raise ValueError(
            f"A limit is on a signal that may be absent, so the bounds of {name!r} must allow 0."
        )
    if precision.under_transform() and isinstance(solution.x, np.ndarray):
        with jax.core.eval_context():  # a fit that was made before a transform is a constant in it
            return upper_limit(problem, solution, name, cl, toys, seed)
    if precision.under_transform():
        if toys is not None:
            raise TypeError("upper_limit() cannot draw toys under jit, vmap or grad.")
        seen, bands = differentiable_limits(problem, solution, index, float(cl))
        return Limit(name, cl, seen, jax.numpy.zeros_like(seen), bands, "asymptotic")
    lower = np.where(np.arange(problem.layout.size) == index, 0, problem.lower)
    problem = problem.with_covariance("hessian")
    data = StrengthProfile(
        problem._replace(lower=lower, start=np.maximum(solution.x, lower)), index
    )
    arrays = evaluate.call(data.problem, asymptotic_cls.distributions, data.without_signal)
    average = asymptotic_cls.asimov_problem(data.problem, data.without_signal, arrays)
    asimov = StrengthProfile(average, index, no_signal=True)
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
    seen, usual = data.root(values), asimov.root(values)
    bands = asymptotic_cls.log_cls_at(-BANDS[:, None], usual)
    return np.exp(np.vstack([asymptotic_cls.log_cls(seen, usual), bands]))


def _expected_limits(asimov: StrengthProfile, cl: float) -> np.ndarray:
    roots = asymptotic_cls.expected_roots(cl)
    expected = interval_ends(asimov.profiler, [asimov.index] * len(BANDS), roots**2 / 2)[0, :, 1]
    if np.all(expected < asimov.highest):
        return expected
    top, names = asimov.profiler.top, asimov.profiler.names
    idle = [name for name, moves in zip(names, top.direction[0], strict=True) if moves]
    if top.status[0] == Status.NOT_IDENTIFIED and idle:
        raise ValueError(
            f"With no signal, the data do not determine {', '.join(idle)}, which can then hide a "
            f"signal of any size. For a limit on {asimov.name!r}, hold or bound them."
        )
    raise ValueError(
        f"The expected limits on {asimov.name!r} reach its upper bound, or do not exist; widen "
        "the bound."
    )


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
