"""How an estimator behaves, from fits to simulated or resampled data."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmle.display import studies, summary
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.engine.solve import solve
from jaxmle.model import checks
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.status import Status
from jaxmle.warning import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def solve_all(problems: Iterable[Problem]) -> tuple[Record, Problem | None]:
    """The fits of all batches as one. It keeps its data if that came in one piece."""
    parts: list[Record] = []
    kept = None
    for problem in problems:
        kept = None if parts else problem
        parts.append(Record.of(problem, solve(problem, warm=True)))
    if kept is not None:
        return parts[0], kept
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts), None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(summary.Printable):
    """Fits to many samples, and dicts shaped like `values` that compare them with the truth.

    The statistics leave out the fits that `failed` to find a highest point.

    Example:
        >>> def mean(y, mu):
        ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
        >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
        >>> print(f"{study.variance['mu']:.0f}")
        1
    """

    fits: Any  # a batch
    _record: Record
    _problem: Problem  # of the original data
    _truth: np.ndarray
    _simulated: bool  # false for a bootstrap

    def __post_init__(self) -> None:
        if self.failed > 0.01 * len(self._counted):
            warn(
                f"{self._headline()}. The statistics leave the failures out, and may be biased by "
                "that."
            )

    @property
    def truth(self) -> dict[str, Any]:
        """The values that the samples were drawn at; for a bootstrap, the fitted values.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(f"{study.truth['mu']:.1f}")
            3.0
        """
        return self._problem.layout.tree(self._truth, self._problem.fixed)

    @property
    def failed(self) -> int:
        """The number of fits that found no highest point.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> study.failed
            0
        """
        return int(np.count_nonzero(~self._counted))

    @property
    def bias(self) -> dict[str, Any]:
        """The mean estimate, less the truth.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(abs(study.bias['mu']) < 0.1)
            True
        """
        return self._tree(self._mean(self._deviations))

    @property
    def variance(self) -> dict[str, Any]:
        """The variance of the estimates.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(f"{study.variance['mu']:.0f}")
            1
        """
        count = np.count_nonzero(self._counted)
        squares = self._mean((self._deviations - self._mean(self._deviations)) ** 2)
        return self._tree(squares * (count / (count - 1) if count > 1 else np.nan))

    @property
    def mse(self) -> dict[str, Any]:
        """The mean squared distance from the truth.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(f"{study.mse['mu']:.0f}")
            1
        """
        return self._tree(self._mean(self._deviations**2))

    @property
    def pulls(self) -> dict[str, Any]:
        """(estimate - truth) / error for each sample; NaN where it has no error.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> study.pulls['mu'].shape
            (2000,)
        """
        return self._tree(self._pulls, np.nan)

    @property
    def coverage(self) -> dict[str, Any]:
        """How often the truth is within one error, among the fits that have one. 68.3% is right.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(f"{study.coverage['mu']:.1f}")
            0.7
        """
        return self._tree(self._coverage, np.nan)

    @property
    def bound(self) -> dict[str, Any]:
        """The Cramér-Rao bound: the least variance of an unbiased estimator.

        NaN for a bootstrap.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> print(f"{study.bound['mu']:.3f}")
            1.000
        """
        return self._tree(self._bound)

    def plot(self, ax: np.ndarray | None = None) -> "Figure":
        """Draw each parameter's estimates and pulls.

        Args:
            ax: An array of axes, with a row of two for each parameter.

        Returns:
            The figure.

        Raises:
            ValueError: If `ax` has another number of axes.

        Example:
            >>> def mean(y, mu):
            ...     return jm.observe(y, jm.distributions.Normal(mu, 2))
            >>> study = jm.fit(mean, {"y": [1, 2, 4, 5]}, {"mu": 0}).toys(2000)
            >>> study.plot().axes[1].get_xlabel()
            'pull of mu'
        """
        values = self._truth + self._deviations[self._counted]
        return studies.draw(
            ax, self._problem.layout.names, self._truth, values, self._pulls, self._bound
        )

    @functools.cached_property
    def _counted(self) -> np.ndarray:
        return self._record.solution.status <= Status.NOT_SMOOTH.value

    @functools.cached_property
    def _deviations(self) -> np.ndarray:
        return np.where(self._counted[:, None], self._record.solution.x - self._truth, np.nan)

    @property
    def _pulls(self) -> np.ndarray:
        return self._deviations / self._record.solution.errors

    @property
    def _coverage(self) -> np.ndarray:
        return self._mean(np.where(np.isnan(self._pulls), np.nan, np.abs(self._pulls) <= 1))

    @functools.cached_property
    def _bound(self) -> np.ndarray:
        scales, toys = np.sqrt(self._mean(self._deviations**2)), self.fits._source
        if not self._simulated or not np.all(scales > 0):
            return scales * np.nan
        try:
            matrix = evaluate.call(self._problem, _expected, self._truth, scales)
        except ValueError:
            # With no distribution to take expectations over, the toys themselves stand in.
            if toys is None:
                return scales * np.nan
            at = (np.broadcast_to(a, self._deviations.shape) for a in (self._truth, scales))
            matrix = evaluate.call_each(toys, _observed, *at).mean(axis=0)
        if not np.isfinite(np.asarray(matrix)).all() or np.linalg.eigvalsh(matrix)[0] <= 0:
            return scales * np.nan
        return np.diag(np.linalg.inv(matrix)) * scales**2

    def _mean(self, columns: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nansum(columns, axis=0) / np.count_nonzero(~np.isnan(columns), axis=0)

    def _tree(self, vector: np.ndarray, fixed: float = 0.0) -> dict[str, Any]:
        layout = self._problem.layout
        return layout.tree(vector, [np.array(fixed)] * len(layout.slots))

    def _headline(self) -> str:
        codes, counts = np.unique(self._record.solution.status, return_counts=True)
        tally = ", ".join(
            f"{count:,} {Status(code)}" for code, count in zip(codes.tolist(), counts, strict=True)
        )
        return (
            f"{len(self._counted):,} {'toys' if self._simulated else 'resamples'}, "
            f"{self.failed:,} failed ({tally})"
        )

    def _summary(self) -> summary.Summary:
        bias, pull = self._mean(self._deviations), self._mean(self._pulls)
        variance = self._mean((self._deviations - bias) ** 2)
        return summary.Summary(
            self._headline(),
            "",
            [],
            studies.table(
                self._problem.layout.names,
                self._truth,
                bias,
                variance,
                self._bound,
                pull,
                np.sqrt(self._mean((self._pulls - pull) ** 2)),
                self._coverage,
                len(self._counted) - self.failed,
            ),
        )


def _expected(objective: Objective, x: jax.Array, scales: jax.Array) -> jax.Array:
    checks.require_distributions(objective.likelihood, "The expected information")
    return information.expected(objective, x, jax.numpy.diag(scales))


def _observed(objective: Objective, x: jax.Array, scales: jax.Array) -> jax.Array:
    return objective.expand_along(x, jax.numpy.diag(scales)).curvature
