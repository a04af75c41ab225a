"""Solve under `jit`, `vmap` or `grad`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmle.engine import implicit
from jaxmle.engine.blocks import lanes
from jaxmle.engine.effort import Effort, is_hopeless
from jaxmle.engine.problem import Problem
from jaxmle.engine.programs import Inputs, PerFit, Programs, input_axes
from jaxmle.engine.solution import STATUS, Solution, from_rows
from jaxmle.solver.maximise import plain_basis
from jaxmle.solver.status import Status


def solve_traced(problem: Problem, effort: Effort) -> Solution:
    return for_each_fit(problem, _solve, effort.thorough(problem.settings.dtype))


def for_each_fit(problem: Problem, function: Callable[..., Any], tactics: Any, *own: Any) -> Any:
    """`function(programs, inputs, controls, tactics, *own)`, over the fits if it is a batch."""
    programs, ends = problem.programs, (problem.start, problem.lower, problem.upper)
    controls = jnp.stack(jnp.broadcast_arrays(*ends), axis=-2).astype(problem.settings.dtype)
    program = programs.nested(function)
    if problem.fits is not None:
        axes = input_axes(problem.per_fit), 0 if controls.ndim > 2 else None
        program = jax.vmap(program, (*axes, None, *[0] * len(own)), axis_size=problem.fits)
    return program(problem.inputs, controls, tactics, *own)


def _solve(programs: Programs, inputs: Inputs, controls: Array, tactics: Array) -> Solution:
    start, lower, upper = controls
    inside = jnp.stack([jnp.clip(start, lower, upper), lower, upper])
    row, basis = lax.stop_gradient(_solver(programs)(*lax.stop_gradient((inputs, inside, tactics))))
    return implicit.connect(programs, inputs, from_rows(row, len(start)), basis, lower, upper)


def _solver(programs: Programs) -> Any:
    """The solver for one fit. Under `vmap` it runs in lanes, and examines only the doubtful."""
    solver = custom_vmap(programs.maximise_one)

    @solver.def_vmap
    def in_lanes(count: int, batched: Any, inputs: Inputs, controls: Array, tactics: Array) -> Any:
        per_fit = tuple(bool(flag) for flag in batched[0])
        tactics = tactics[0] if batched[2] else tactics
        controls = jnp.broadcast_to(controls, (count, *controls.shape[-2:]))
        return _solve_lanes(programs, per_fit, inputs, controls, tactics), (True, True)

    return solver


def _solve_lanes(
    programs: Programs, per_fit: PerFit, inputs: Inputs, controls: Array, tactics: Array
) -> Any:
    count = len(controls)
    blocks = -(-count // lanes(programs.likelihood, controls.dtype, None, derivatives=True))

    def pick(index: Array) -> tuple[Inputs, Array]:
        take = functools.partial(jnp.take, indices=index, axis=0, mode="clip")
        return tuple(take(a) if own else a for a, own in zip(inputs, per_fit, strict=True)), take(
            controls
        )

    brisk = tactics.at[0].min(200)
    groups = jnp.arange(blocks * -(-count // blocks)).reshape(blocks, -1)
    rows = lax.map(lambda index: programs.ascend_many(per_fit, *pick(index), brisk), groups)
    rows = rows.reshape(groups.size, -1)[:count]

    doubtful = (rows[:, STATUS] > Status.AT_BOUND.value) & ~is_hopeless(rows)
    (queue,) = jnp.nonzero(doubtful, size=count)

    def examine(i: Array, results: Any) -> Any:
        again = programs.maximise_one(*pick(queue[i]), tactics)
        return jax.tree.map(lambda whole, one: whole.at[queue[i]].set(one), results, again)

    solution = from_rows(rows, controls.shape[-1])
    bases = jax.vmap(plain_basis)(solution.held, solution.covariance)
    return lax.fori_loop(0, doubtful.sum(), examine, (rows, bases))
