"""A first stage by an optax optimiser. Newton steps then finish and verify."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import batch, precision
from jaxmle.engine.finish import Normalised
from jaxmle.engine.problem import Problem
from jaxmle.engine.programs import input_axes
from jaxmle.likelihood import derivatives
from jaxmle.likelihood.binding import Skeleton
from jaxmle.likelihood.surface import Surface

MANY_PARAMETERS = 300  # from here on, a dense Hessian at every step would dominate
MOST_STEPS, PATIENCE = 2000, 30
GAIN = 1e-5  # in W, which must be made every PATIENCE steps


def approached(problem: Problem) -> Problem:
    """The problem with a better start, if it calls for a first stage."""
    optimizer, steps = problem.settings.optimizer, problem.settings.max_steps
    if not problem.layout.size or (optimizer is None and problem.layout.size < MANY_PARAMETERS):
        return problem
    stage = _Stage(optimizer or _default(), MOST_STEPS if steps is None else steps)
    ends: Any = problem.start, problem.lower, problem.upper
    if precision.under_transform():
        ends = lax.stop_gradient(jnp.broadcast_arrays(*ends))
        run = functools.partial(problem.programs.call_one, stage)
        inputs = lax.stop_gradient(problem.inputs)
        if problem.fits is not None:
            axes = input_axes(problem.per_fit), *[0 if ends[0].ndim > 1 else None] * 3
            run = jax.vmap(run, axes, axis_size=problem.fits)
        return problem._replace(start=run(inputs, *ends))
    if problem.fits is None:
        return problem._replace(start=batch.call(problem, stage, *ends))
    return problem._replace(start=batch.call_each(problem, stage, *problem.controls_by_fit()))


@functools.cache
def _default() -> Any:
    import optax

    return optax.lbfgs(memory_size=20)


class _State(NamedTuple):
    x: Array
    memory: Any
    best: Array
    lowest: Array
    idle: Array
    steps: Array


@dataclasses.dataclass(frozen=True)
class _Stage:
    optimizer: Any
    most_steps: int

    def __call__(self, surface: Surface, start: Array, lower: Array, upper: Array) -> Array:
        """The best point seen.

        The optimiser gets the parameters by name, as the user wrote them.
        """
        import optax

        optimizer = optax.with_extra_args_support(self.optimizer)
        layout = surface.likelihood.layout
        zeros = [jnp.zeros((), start.dtype)] * len(layout.slots)
        objective = Normalised.of(surface)

        def tree(x: Array) -> dict[str, Any]:
            arrays = iter(layout.unpack(x, zeros))
            # An optimiser cannot take a pytree that also holds functions; it gets the arrays.
            return {
                name: (list if isinstance(structure, Skeleton) else structure.unflatten)(
                    itertools.islice(arrays, structure.num_leaves)
                )
                for name, structure in layout.structures
            }

        def vector(parameters: dict[str, Any]) -> Array:
            leaves = jax.tree.leaves([parameters[name] for name, _ in layout.structures])
            return jnp.clip(layout.pack(leaves, start.dtype), lower, upper)

        def loss(x: Array) -> Array:
            return -objective.value(x)

        def advance(state: _State) -> _State:
            value, gradient = loss(state.x), derivatives.gradient(loss, state.x)
            blocked = ((state.x <= lower) & (gradient > 0)) | ((state.x >= upper) & (gradient < 0))
            parameters, slope = tree(state.x), tree(jnp.where(blocked, 0, gradient))
            updates, memory = optimizer.update(
                slope,
                state.memory,
                parameters,
                value=value,
                grad=slope,
                value_fn=lambda p: loss(vector(p)),
            )
            better = value < state.lowest
            idle = jnp.where(value < state.lowest - GAIN, 0, state.idle + 1)
            return _State(
                vector(optax.apply_updates(parameters, updates)),
                memory,
                jnp.where(better, state.x, state.best),
                jnp.where(better, value, state.lowest),
                jnp.where(jnp.isfinite(value), idle, PATIENCE),
                state.steps + 1,
            )

        zero = jnp.zeros((), int)
        begin = _State(
            start, optimizer.init(tree(start)), start, jnp.full((), np.inf, start.dtype), zero, zero
        )
        return lax.while_loop(
            lambda s: (s.idle < PATIENCE) & (s.steps < self.most_steps), advance, begin
        ).best
