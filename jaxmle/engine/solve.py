"""Solve a problem: one fit, a batch, or either under a JAX transform."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import batch, precision
from jaxmle.engine.effort import Effort, is_conclusive
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import CAUSE, STATUS, Solution, from_rows
from jaxmle.likelihood import checks
from jaxmle.solver.status import Cause, Status


def solve(problem: Problem, warm: bool = False) -> Solution:
    """`warm` says that the start is probably near the maximum."""
    effort = Effort.of(problem, warm)
    if precision.under_transform():
        return _solve_traced(problem, effort)
    if problem.fits is None:
        return _solve_single(problem, effort)
    shape = (problem.fits, problem.layout.size)
    start, lower, upper = (
        np.broadcast_to(a, shape) for a in (problem.start, problem.lower, problem.upper)
    )
    solution = batch.solve_many(
        problem, start, lower, upper, effort, progress=problem.settings.progress
    )
    if any(
        own and isinstance(array, jax.Array)
        for array, own in zip(problem.inputs, problem.per_fit, strict=True)
    ):
        with precision.scope(problem.settings.dtype):
            return jax.device_put(solution)
    return solution


def _solve_single(problem: Problem, effort: Effort) -> Solution:
    dtype = problem.settings.dtype
    controls = np.array([problem.start, problem.lower, problem.upper], dtype)
    with precision.scope(dtype):
        row = np.asarray(problem.programs.ascent(problem.inputs, controls, effort.quick(dtype)))
        if row[STATUS] == Status.NOT_FINITE and row[CAUSE] == Cause.PLAIN:
            raise checks.explain_start(problem.likelihood, problem.inputs, problem.start)
        if not is_conclusive(row, effort):
            row = np.asarray(
                problem.programs.thorough(problem.inputs, controls, effort.thorough(dtype))
            )
    return from_rows(row, problem.layout.size)


def _solve_traced(problem: Problem, effort: Effort) -> Solution:
    dtype = problem.settings.dtype
    controls = jnp.stack(jnp.broadcast_arrays(problem.start, problem.lower, problem.upper), axis=-2)
    program = problem.programs.differentiable
    if problem.fits is not None:
        axes = (
            tuple(0 if own else None for own in problem.per_fit),
            0 if controls.ndim > 2 else None,
            None,
        )
        program = jax.vmap(program, axes, axis_size=problem.fits)
    return program(problem.inputs, controls.astype(dtype), effort.thorough(dtype))
