"""Solve a problem: choose its executor, run the driver, and give the covariance asked for."""

import dataclasses

import jax
import numpy as np

from jaxmle.engine import driver, evaluate, precision, reuse
from jaxmle.engine.coupling import log_densities
from jaxmle.engine.fused import ascend_small
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import SILENT, Progress
from jaxmle.engine.traced_executor import solve_traced
from jaxmle.engine.warm_start import warm_started
from jaxmle.ir import derivatives
from jaxmle.model import checks
from jaxmle.model.bounds import allows
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.records import Bounds, SolverOptions
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status

_FIRST = np.zeros(1, int)


def solve(problem: Problem, warm: bool = False) -> Solution:
    """`warm` says that the start is probably near the maximum."""
    options = driver.default_options(problem, warm)
    if precision.under_transform():
        return solve_traced(warm_started(problem), options)
    solution = (_solve_single if problem.fits is None else _solve_batch)(problem, options)
    for field in solution:
        if type(field) is np.ndarray:
            field.setflags(write=False)
    return solution


def solve_from(
    problem: Problem,
    x0: np.ndarray,
    bounds: Bounds,
    options: SolverOptions,
    progress: Progress = SILENT,
) -> Solution:
    """One solve for each row of `x0`. In a batch, row i uses the data of fit i."""
    kind, dtype, count = problem.settings.covariance, problem.settings.dtype, len(x0)
    fits = np.arange(count) if problem.fits is not None else _FIRST.repeat(count)
    x0, lower, upper = (_with_shape(np.asarray(a, dtype), x0.shape) for a in (x0, *bounds))
    executor = HostExecutor(problem, progress)
    end, basis = driver.solve_lanes(
        executor, fits, x0, Bounds(lower, upper), options, keep_basis=kind != "hessian"
    )
    if kind == "hessian" or not x0.size:
        return end
    if problem.fits is None and count == 1:
        matrices = evaluate.call(problem, _Covariance(kind), end.x[0], basis[0])[None]
    else:
        matrices = evaluate.call_each(problem, _Covariance(kind), end.x, basis)
    return end._replace(covariance=np.where(np.isnan(end.covariance), np.nan, matrices))


def _with_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    # A reshape is ten times quicker, which a hot loop of small fits notices.
    return array.reshape(shape) if shape[0] == 1 else np.broadcast_to(array, shape)


@dataclasses.dataclass(frozen=True)
class _Covariance:
    kind: str

    def __call__(self, objective: Objective, x: jax.Array, basis: jax.Array) -> jax.Array:
        return information.covariance(objective, x, basis, self.kind)


def _solve_single(problem: Problem, options: SolverOptions) -> Solution:
    if problem.executables.small_loop and _needs_only_an_ascent(problem):
        end = ascend_small(problem, driver.first_ascent(options))
        if end is not None and int(end.status) == Status.CONVERGED:
            even = problem.likelihood.symmetries.even
            if even is None or not (even & (end.x * problem.start < 0)).any():
                return end

    with Progress(None, problem.settings.progress) as progress:

        def solved(problem: Problem, options: SolverOptions) -> Solution:
            problem = warm_started(problem)
            x0, bounds = np.asarray(problem.start)[None], Bounds(problem.lower, problem.upper)
            return solve_from(problem, x0, bounds, options, progress).take((0, ...))

        if stand_in := reuse.stand_in(problem, options):
            end = solved(stand_in.problem, options._replace(attempts=0))
            if end.ok:
                return stand_in.restricted(end)
        end = solved(problem, options)
    return _explained(problem, end) if end.status == Status.NOT_FINITE.value else end


def _needs_only_an_ascent(problem: Problem) -> bool:
    """Whether the driver has nothing to add to a first ascent that converged."""
    likelihood, settings = problem.likelihood, problem.settings
    is_plain = settings.covariance == "hessian" and settings.optimizer is None
    return is_plain and not likelihood.program.checks and likelihood.symmetries.periods is None


def _explained(problem: Problem, end: Solution) -> Solution:
    """Raise if W is not finite at the start. If a derivative is not, find out which."""
    if end.cause != Cause.DERIVATIVE.value:
        terms = evaluate.call(problem, log_densities, problem.start)
        raise checks.explain_start(problem.likelihood, problem.inputs, terms)
    if problem.likelihood.suits_jets:
        return end
    # Forward mode spreads a NaN to every parameter; the reverse gradient tells whose it is.
    broken = ~np.isfinite(np.asarray(evaluate.call(problem, _gradient, end.x)))
    return end._replace(direction=broken.astype(end.x.dtype)) if broken.any() else end


def where_not_differentiable(problem: Problem, x: np.ndarray) -> str:
    """A sentence that names the observation whose derivatives are not finite."""
    return checks.explain_derivative(
        problem.likelihood, problem.inputs, evaluate.call(problem, _row_derivatives, x)
    )


def _row_derivatives(objective: Objective, x: jax.Array) -> list[jax.Array]:
    """For each row, the sum of its first two derivatives along a line."""

    def slopes(z: jax.Array) -> list[jax.Array]:
        return derivatives.jacobian(lambda z: log_densities(objective, x + z[0]), z)

    origin = jax.numpy.zeros(1, x.dtype)
    if not objective.likelihood.suits_jets:
        return [slope[..., 0] for slope in slopes(origin)]
    both = zip(*jax.jvp(slopes, (origin,), (origin + 1,)), strict=True)
    return [(slope + bend)[..., 0] for slope, bend in both]


def _gradient(objective: Objective, x: jax.Array) -> jax.Array:
    return derivatives.gradient(objective.value, x)


def _solve_batch(problem: Problem, options: SolverOptions) -> Solution:
    """If the data are JAX arrays, so are the results, on the same device."""
    allowed = np.asarray(allows(*map(np.asarray, (problem.start, problem.lower, problem.upper))))
    x0, lower, upper = warm_started(problem).start_and_bounds()
    if not allowed.all():
        x0 = np.where(allowed[..., None], x0, np.nan)
    with Progress(problem.fits, problem.settings.progress) as progress:
        end = solve_from(problem, x0, Bounds(lower, upper), options, progress)
    if not allowed.all():
        refused = np.broadcast_to(~allowed, len(x0))
        end = driver.with_failure(end, refused, Status.NOT_FINITE, Cause.BOUNDS.value)

    own = zip(problem.inputs, problem.per_fit, strict=True)
    placed = [array.devices() for array, flag in own if flag and isinstance(array, jax.Array)]
    if not placed:
        return end
    with precision.scope(problem.settings.dtype):
        return jax.device_put(end, next(iter(placed[0])) if len(placed[0]) == 1 else None)
