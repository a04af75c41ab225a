"""What all executors share: the solver's requests as rows, and the ascent in steps on the host."""

import abc
import functools

import jax
import numpy as np

from jaxmle.engine import kernels
from jaxmle.engine.kernels import Ascents, Kernel
from jaxmle.engine.progress import Progress
from jaxmle.model.likelihood import Likelihood
from jaxmle.solver import ascent
from jaxmle.solver.arrays import take
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions, as_model
from jaxmle.solver.solution import Solution, from_rows, row_length, to_rows

HOST_ELEMENTS = 2**16  # of the Hessians of the lanes that take a step together: a CPU's cache


class Executor(abc.ABC):
    """The solver's view of a problem. Row i of each argument belongs to fit `fits[i]`.

    W is divided by each fit's `units`, if it is weighted, so that the solver's tolerances hold.
    """

    def __init__(
        self, likelihood: Likelihood, dtype: np.dtype, units: np.ndarray | None, progress: Progress
    ) -> None:
        self.likelihood, self.dtype, self.size = likelihood, dtype, likelihood.layout.size
        self.units, self.progress, self.poles = units, progress, likelihood.symmetries.poles

    @abc.abstractmethod
    def run(self, kernel: Kernel, fits: np.ndarray, requests: np.ndarray) -> np.ndarray:
        """A kernel's answers."""

    @abc.abstractmethod
    def run_ascents(self, fits: np.ndarray, ascents: Ascents) -> np.ndarray:
        """The rows of their solutions."""

    def for_examination(self) -> Executor:
        """The executor for the fits that their first ascent left in doubt."""
        return self

    def ascend(
        self, fits: np.ndarray, x0: np.ndarray, bounds: Bounds, options: SolverOptions
    ) -> Solution:
        if isinstance(options.max_steps, np.ndarray):
            columns = np.broadcast_arrays(*options[:ASCENT_OPTIONS])
            table, unit = np.stack(columns, axis=1).astype(self.dtype), np.ones((1, 1), self.dtype)
        else:
            table, unit = shared_rows(options, self.dtype)
            table = _repeated(table, len(x0))
        unit = _repeated(unit, len(x0)) if self.units is None else self.units[fits, None]
        return from_rows(self.run_ascents(fits, Ascents(x0, *bounds, table, unit)), self.size)

    def values(self, fits: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._normalised(kernels.values, fits, x)[:, 0]

    def values_around(self, fits: np.ndarray, points: np.ndarray) -> np.ndarray:
        flat = points.reshape(-1, self.size)
        return self.values(fits.repeat(points.shape[1]), flat).reshape(points.shape[:2])

    def expand(self, fits: np.ndarray, x: np.ndarray) -> QuadraticModel:
        """The exact expansion at each row of `x`."""
        eye = np.eye(self.size, dtype=self.dtype)[None]
        return self.expand_along(fits, x, _repeated(eye, len(x)))

    def expand_along(self, fits: np.ndarray, x: np.ndarray, basis: np.ndarray) -> QuadraticModel:
        return self._expand(fits, x, np.ones(len(x), bool), basis)

    def failed_checks(self, fits: np.ndarray, x: np.ndarray) -> np.ndarray:
        """For each row of `x`, the `Cause` of a failed check of the model's, or zero."""
        return self.run(kernels.failed_check, fits, x)[:, 0].astype(np.int32)

    def ascend_on_host(self, fits: np.ndarray, ascents: Ascents, kernel: Kernel) -> np.ndarray:
        """NumPy takes the steps. `kernel` only evaluates the model."""
        rows = np.empty((len(fits), row_length(self.size)), self.dtype)
        width = max(HOST_ELEMENTS // self.size**2, 1)
        for first in range(0, len(fits), width):
            some = slice(first, first + width)
            with np.errstate(all="ignore"):
                state, options = take(ascents, some).started()
                self._take_steps(fits[some], state, options, kernel, rows[some])
        return rows

    def _take_steps(
        self,
        fits: np.ndarray,
        state: ascent.State,
        options: SolverOptions,
        kernel: Kernel,
        rows: np.ndarray,
    ) -> None:
        live = np.arange(len(fits))
        eye = np.eye(self.size, dtype=self.dtype)[None] if kernel is kernels.expand_along else None
        while len(live):
            basis = None if eye is None else _repeated(eye, len(live))
            exact = ascent.needs_hessian(state, options)
            value, score, curvature = self._expand(fits[live], state.step.target.T, exact, basis)
            trial = QuadraticModel(value, score.T.copy(), curvature.transpose(1, 2, 0).copy())
            state = ascent.step(state, trial, options, self.poles)
            running = state.status == ascent.RUNNING
            self.progress.step(int(np.count_nonzero(~running)), state.model.value[0])
            if running.all():
                continue
            rows[live[~running]] = to_rows(ascent.result(state), lanes_last=True)[~running]
            if len(live := live[running]):
                state, options = _some_lanes(state, options, running)

    def _expand(
        self, fits: np.ndarray, x: np.ndarray, exact: np.ndarray, basis: np.ndarray | None
    ) -> QuadraticModel:
        parts = [x, exact[:, None]] + ([] if basis is None else [basis.reshape(len(x), -1)])
        kernel = kernels.expand if basis is None else kernels.expand_along
        answers = self._normalised(kernel, fits, np.concatenate(parts, axis=1, dtype=self.dtype))
        return as_model(answers, self.size)

    def _normalised(self, kernel: Kernel, fits: np.ndarray, requests: np.ndarray) -> np.ndarray:
        answers = self.run(kernel, fits, requests)
        return answers if self.units is None else answers / self.units[fits, None]


def _some_lanes(
    state: ascent.State, options: SolverOptions, chosen: np.ndarray
) -> tuple[ascent.State, SolverOptions]:
    state, table = jax.tree.map(lambda a: a[..., chosen], (state, options[:ASCENT_OPTIONS]))
    return state, SolverOptions(*table)


@functools.lru_cache(maxsize=64)
def shared_rows(options: SolverOptions, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The `options` and the `unit` of unweighted `Ascents`, for one lane."""
    return np.array([options[:ASCENT_OPTIONS]], dtype), np.ones((1, 1), dtype)


def _repeated(row: np.ndarray, count: int) -> np.ndarray:
    return row if count == 1 else np.broadcast_to(row, (count, *row.shape[1:]))
