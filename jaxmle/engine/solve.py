"""Solve a problem: one fit, a batch, or either under a JAX transform."""

import functools
import os

import jax
import numpy as np

from jaxmle.engine import batch, placement, precision
from jaxmle.engine.approach import approached
from jaxmle.engine.compiler import FEWEST_TUNED
from jaxmle.engine.effort import Effort, is_conclusive, is_hopeless
from jaxmle.engine.problem import Problem
from jaxmle.engine.resident import solve_resident
from jaxmle.engine.solution import STATUS, Solution, from_rows
from jaxmle.engine.traced import solve_traced
from jaxmle.likelihood import checks, derivatives
from jaxmle.likelihood.surface import Surface
from jaxmle.solver.status import Cause, Status

MOST_POLLS = 1000
WORST_OK = Status.AT_BOUND.value
_give_way = getattr(os, "sched_yield", lambda: None)  # in case the fit waits for this core


class _Explainer:
    """Adds the cure to an error that a model raised at run time."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and "callback" in str(error).lower():
            raise ValueError(
                "The model raised an error at a trial point. Have it return NaN there, and the fit "
                "will step back: in diffrax, pass throw=False, and make the result NaN unless the "
                "solver succeeded. The model's own error is shown above."
            ) from error


_explaining_failures = _Explainer()


def solve(problem: Problem, warm: bool = False) -> Solution:
    """`warm` says that the start is probably near the maximum."""
    effort, problem = Effort.of(problem, warm), approached(problem)
    if precision.under_transform():
        return solve_traced(problem, effort)
    if problem.fits is None:
        with _explaining_failures:
            return _solve_single(problem, effort)
    settings = problem.settings
    own = zip(problem.inputs, problem.per_fit, strict=True)
    placed = [array.devices() for array, flag in own if flag and isinstance(array, jax.Array)]
    if placed and settings.devices is None and not placement.is_cpu(None):
        return solve_resident(problem, effort)
    start, lower, upper = problem.controls_by_fit()
    with _explaining_failures:
        solution = batch.solve_many(
            problem, start, lower, upper, effort, progress=settings.progress
        )
    with precision.scope(settings.dtype):
        home = next(iter(placed[0])) if placed and len(placed[0]) == 1 else None
        return jax.device_put(solution, home) if placed else solution


def _solve_single(problem: Problem, effort: Effort) -> Solution:
    settings, programs, inputs = problem.settings, problem.programs, problem.inputs
    controls = np.array([problem.start, problem.lower, problem.upper], settings.dtype)
    with precision.scope(settings.dtype):
        if settings.devices:
            inputs = placement.shared(inputs, problem.per_fit, settings.devices, True)
        tactics = (Effort.quick if settings.devices else _placed_tactics)(effort, settings.dtype)
        result = programs.ascent(inputs, controls, tactics)
        # Sleeping until a small fit is done takes longer than the fit.
        for _ in range(MOST_POLLS if programs.likelihood.largest < FEWEST_TUNED else 0):
            if result.is_ready():
                break
            _give_way()
        row = np.asarray(result)
        if row[STATUS] > WORST_OK:
            if is_hopeless(row):
                raise checks.explain_start(problem.likelihood, problem.inputs, problem.start)
            if not is_conclusive(row, effort):
                row = np.asarray(
                    programs.thorough(inputs, controls, effort.thorough(settings.dtype))
                )
                return _with_culprits(problem, from_rows(row, controls.shape[1]))
    return from_rows(row, controls.shape[1])


@functools.lru_cache(maxsize=16)
def _placed_tactics(effort: Effort, dtype: np.dtype) -> jax.Array:
    """Moving an argument to the device is a tenth of the time of a small refit."""
    return jax.device_put(effort.quick(dtype))


def _with_culprits(problem: Problem, solution: Solution) -> Solution:
    """Forward mode spreads a NaN to every parameter; the reverse gradient tells whose it is."""
    if solution.cause != Cause.DERIVATIVE.value or problem.likelihood.fused:
        return solution
    broken = ~np.isfinite(batch.call(problem, _gradient, solution.x))
    return (
        solution._replace(direction=broken.astype(solution.x.dtype)) if broken.any() else solution
    )


def _gradient(surface: Surface, x: jax.Array) -> jax.Array:
    return derivatives.gradient(surface.value, x)
