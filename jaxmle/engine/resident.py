"""A batch whose arrays are on an accelerator, and whose results stay there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import batch, precision
from jaxmle.engine.blocks import width_for
from jaxmle.engine.effort import Effort
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import Solution, from_rows

MOST_STEPS = 25  # on the accelerator, where a whole block waits for its slowest fit


def solve_resident(problem: Problem, effort: Effort) -> Solution:
    """Blocks are queued without waiting. Only the fits that they leave in doubt visit the host."""
    assert problem.fits is not None
    dtype, count, width = problem.settings.dtype, problem.fits, width_for(problem)
    program, shape = problem.likelihood.program, (count, problem.layout.size)
    with precision.scope(dtype):
        inputs = jax.device_put(problem.inputs)
        ends = [jnp.asarray(a, dtype) for a in (problem.start, problem.lower, problem.upper)]
        controls = jnp.stack([jnp.broadcast_to(a, shape) for a in ends], axis=1)
        tactics = jax.device_put(
            effort._replace(max_steps=min(effort.max_steps, MOST_STEPS)).quick(dtype)
        )

        def block(first: int) -> jax.Array:
            lanes = jnp.arange(width) + first
            own = [
                jnp.take(array, lanes, 0, mode="clip").astype(program.types[v].dtype)
                if flag
                else array
                for array, flag, v in zip(inputs, problem.per_fit, program.inputs, strict=True)
            ]
            starts = jnp.take(controls, lanes, 0, mode="clip")
            return problem.programs.ascents(problem.per_fit, tuple(own), starts, tactics)

        rows = jnp.concatenate([block(first) for first in range(0, count, width)])[:count]
        solution = from_rows(rows, shape[1])
        doubtful = np.flatnonzero(~np.asarray(solution.ok))
        if not len(doubtful):
            return solution
        start, lower, upper = np.asarray(controls[doubtful]).swapaxes(0, 1)
        again = batch.solve_many(problem, start, lower, upper, effort, doubtful)

        def mended(whole: Any, part: Any) -> Any:
            return whole.at[doubtful].set(part)

        return jax.tree.map(mended, solution, again)
