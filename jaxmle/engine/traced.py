"""Solve under `jit`, `vmap` or `grad`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmle.engine import implicit
from jaxmle.engine.blocks import CPU_BLOCK, GPU_BLOCK
from jaxmle.engine.effort import Effort
from jaxmle.engine.problem import Problem
from jaxmle.engine.programs import Inputs, PerFit, Programs
from jaxmle.engine.solution import CAUSE, STATUS, Solution, from_rows
from jaxmle.solver.status import Cause, Status


def solve_traced(problem: Problem, effort: Effort) -> Solution:
    dtype = problem.settings.dtype
    controls = jnp.stack(jnp.broadcast_arrays(problem.start, problem.lower, problem.upper), axis=-2)
    program = differentiable(problem.programs)
    if problem.fits is not None:
        axes = tuple(0 if own else None for own in problem.per_fit), 0 if controls.ndim > 2 else None, None
        program = jax.vmap(program, axes, axis_size=problem.fits)
    return program(problem.inputs, controls.astype(dtype), effort.thorough(dtype))


def differentiable(programs: Programs) -> Any:
    """(inputs, controls, tactics) -> a solution that has derivatives."""

    def solve(inputs: Inputs, controls: Array, tactics: Array) -> Solution:
        start, lower, upper = controls
        inside = jnp.stack([jnp.clip(start, lower, upper), lower, upper])
        row = _solver(programs)(*lax.stop_gradient((inputs, inside, tactics)))
        solution = from_rows(lax.stop_gradient(row), len(start))
        return implicit.connect(programs, inputs, solution, lower, upper)

    return programs.nestable.setdefault("differentiable", jax.jit(solve))


def _solver(programs: Programs) -> Any:
    """The solver for one fit. Under `vmap` it runs in lanes, and examines only the doubtful."""
    solver = custom_vmap(programs.maximise_one)

    @solver.def_vmap
    def in_lanes(count: int, batched: Any, inputs: Inputs, controls: Array, tactics: Array) -> Any:
        per_fit = tuple(bool(flag) for flag in batched[0])
        controls = jnp.broadcast_to(controls, (count, *controls.shape[-2:]))
        return _solve_lanes(programs, per_fit, inputs, controls, tactics), True

    return solver


def _solve_lanes(programs: Programs, per_fit: PerFit, inputs: Inputs, controls: Array, tactics: Array) -> Array:
    count = len(controls)
    elements, most = CPU_BLOCK if jax.default_backend() == "cpu" else GPU_BLOCK
    blocks = -(-count // max(min(elements // programs.likelihood.largest, most), 1))

    def pick(index: Array) -> tuple[Inputs, Array]:
        take = functools.partial(jnp.take, indices=index, axis=0, mode="clip")
        return tuple(take(a) if own else a for a, own in zip(inputs, per_fit, strict=True)), take(controls)

    brisk = tactics.at[0].min(200)
    lanes = jnp.arange(blocks * -(-count // blocks)).reshape(blocks, -1)
    rows = lax.map(lambda index: programs.ascend_many(per_fit, *pick(index), brisk), lanes)
    rows = rows.reshape(lanes.size, -1)[:count]

    status = rows[:, STATUS]
    hopeless = (status == Status.NOT_FINITE.value) & (rows[:, CAUSE] == Cause.PLAIN.value)
    doubtful = (status > Status.AT_BOUND.value) & ~hopeless
    (queue,) = jnp.nonzero(doubtful, size=count)

    def examine(i: Array, rows: Array) -> Array:
        return rows.at[queue[i]].set(programs.maximise_one(*pick(queue[i]), tactics))

    return lax.fori_loop(0, doubtful.sum(), examine, rows)
