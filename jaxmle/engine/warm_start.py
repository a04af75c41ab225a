"""A first stage by an optax optimiser. Newton steps then finish and verify."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import evaluate, precision
from jaxmle.engine.blocks import Blocks
from jaxmle.engine.compile import Executables
from jaxmle.engine.kernels import Inputs, PerFit
from jaxmle.engine.problem import Problem
from jaxmle.engine.traced_executor import each_fit, for_all_fits
from jaxmle.ir import derivatives
from jaxmle.model.bounds import allows
from jaxmle.model.parameters import Layout
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.records import Bounds

MANY_PARAMETERS = 300  # from here on, a dense Hessian at every step would dominate
MANY_COEFFICIENTS = 2000  # the same where linear predictors make it cheap, but for its inverse
MOST_STEPS, PATIENCE = 2000, 30
GAIN = 1e-5  # in W, which must be made every PATIENCE steps


def needs_warm_start(problem: Problem) -> bool:
    size = problem.layout.size
    if problem.settings.optimizer is not None:
        return size > 0
    if MANY_PARAMETERS <= size < MANY_COEFFICIENTS:
        return not problem.executables.rewritten.row_inputs
    return size >= MANY_COEFFICIENTS


def warm_started(problem: Problem) -> Problem:
    """The problem with a better start, if it calls for a first stage."""
    if not needs_warm_start(problem):
        return problem
    optimizer, steps = problem.settings.optimizer, problem.settings.max_steps
    stage = _Stage(optimizer or _default(), MOST_STEPS if steps is None else steps)
    if precision.under_transform():
        return problem._replace(start=for_all_fits(problem, _traced, (stage,)))
    units = problem.weight_units() if problem.likelihood.weighted else np.ones(problem.fits or 1)
    units = units.astype(problem.settings.dtype)
    if problem.fits is not None:
        arrays = *problem.start_and_bounds(), units[: problem.fits]
        return problem._replace(start=evaluate.call_each(problem, stage, *arrays))

    # The loop is on the host, where Ctrl-C can stop it.
    executables, ends = problem.executables, (problem.lower, problem.upper, units[0])
    step = executables.program(
        evaluate.with_objective, executables.general, stage.step, repeated=True
    )
    state, inputs = evaluate.call(problem, stage.init, problem.start), Blocks(problem).shared
    with precision.scope(problem.settings.dtype):
        while stage.unfinished(jax.device_get(state.idle), jax.device_get(state.steps)):
            state = step(inputs, state, *ends)
    return problem._replace(start=np.asarray(state.best))


def _traced(
    executables: Executables,
    per_fit: PerFit,
    stage: _Stage,
    inputs: Inputs,
    x0: Array,
    bounds: Bounds,
) -> Array:
    inputs, x0, bounds = lax.stop_gradient((inputs, x0, bounds))
    likelihood = executables.likelihood
    unit = likelihood.weight_unit(inputs, per_fit) if likelihood.weighted else 1.0
    run = functools.partial(evaluate.with_objective, executables.plain, stage)
    return each_fit(run, per_fit, inputs, x0, *bounds, jnp.broadcast_to(unit, len(x0)))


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

    def __call__(
        self, objective: Objective, start: Array, lower: Array, upper: Array, unit: Array
    ) -> Array:
        """The best point seen. A start outside the bounds stays there, and fails its fit."""
        best = lax.while_loop(
            lambda state: self.unfinished(state.idle, state.steps),
            lambda state: self.step(objective, state, lower, upper, unit),
            self.init(objective, start),
        ).best
        return jnp.where(allows(start, lower, upper), best, start)

    def init(self, objective: Objective, start: Array) -> _State:
        memory = self.optimizer.init(_by_name(objective.likelihood.layout, start))
        zero = jnp.zeros((), np.int32)
        return _State(start, memory, start, jnp.full((), np.inf, start.dtype), zero, zero)

    def unfinished(self, idle: Numeric, steps: Numeric) -> Numeric:
        return (idle < PATIENCE) & (steps < self.most_steps)

    def step(
        self, objective: Objective, state: _State, lower: Array, upper: Array, unit: Array
    ) -> _State:
        import optax

        layout, x = objective.likelihood.layout, state.x

        def vector(parameters: dict[str, Any]) -> Array:
            leaves = jax.tree.leaves([parameters[name] for name, _ in layout.structures])
            return jnp.clip(layout.pack(leaves, x.dtype), lower, upper)

        def loss(x: Array) -> Array:
            return -objective.value(x) / unit

        value, gradient = loss(x), derivatives.gradient(loss, x)
        blocked = ((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0))
        parameters, slope = _by_name(layout, x), _by_name(layout, jnp.where(blocked, 0, gradient))
        updates, memory = optax.with_extra_args_support(self.optimizer).update(
            slope, state.memory, parameters, value=value, grad=slope,
            value_fn=lambda parameters: loss(vector(parameters)),
        )  # fmt: skip
        better = value < state.lowest
        idle = jnp.where(value < state.lowest - GAIN, 0, state.idle + 1)
        return _State(
            vector(optax.apply_updates(parameters, updates)),
            memory,
            jnp.where(better, x, state.best),
            jnp.where(better, value, state.lowest),
            jnp.where(jnp.isfinite(value), idle, PATIENCE),
            state.steps + 1,
        )


def _by_name(layout: Layout, x: Array) -> dict[str, Any]:
    """The parameters as the user wrote them, which is how the optimiser gets them."""
    arrays = iter(layout.unpack(x, [jnp.zeros((), x.dtype)] * len(layout.slots)))
    # An optimiser cannot take a pytree that also holds functions; it gets the arrays.
    return {
        name: (list if getattr(structure, "others", ()) else structure.unflatten)(
            itertools.islice(arrays, structure.num_leaves)
        )
        for name, structure in layout.structures
    }
