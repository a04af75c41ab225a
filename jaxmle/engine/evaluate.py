"""Compile and call any function of a problem's objective, for one fit or for each of many."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.blocks import Blocks, padded
from jaxmle.engine.kernels import Inputs, PerFit, input_axes
from jaxmle.engine.problem import Problem
from jaxmle.objective.objective import Objective
from jaxmle.objective.plan import Plan
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.records import QuadraticModel

MOST_LANES = 2048  # of a block, since a function may need much more memory than W does
MOST_AT_ONCE = 2**21  # elements; plain JAX needs some 200 bytes for the derivatives of each


def call[Tree](problem: Problem, function: Callable[..., Tree], *arrays: Numeric) -> Tree:
    """`function(objective, *arrays)` for a single fit, as NumPy arrays.

    It is compiled once for each function, so a function must not be made anew for each call.
    """
    return _call(problem, problem.executables.general, function, *arrays)


def call_each[Tree](
    problem: Problem,
    function: Callable[..., Tree],
    *arrays: Numeric,
    shared: tuple[Numeric, ...] = (),
) -> Tree:
    """`call` for each row of the arrays, followed by the `shared` ones.

    In a batch, row i uses the data of fit i.
    """
    executables, blocks, dtype = problem.executables, Blocks(problem), problem.settings.dtype
    width = min(executables.width(dtype, jets=False, derivatives=False), MOST_LANES)
    width *= len(problem.settings.devices or [None])
    program = executables.program(
        _for_lanes, executables.general, problem.per_fit, function, repeated=True
    )
    rows, fits = [np.asarray(array) for array in arrays], np.arange(len(arrays[0]))
    results: dict[int, Tree] = {}

    def work(some: slice) -> None:
        parts = [padded(array[some], width, array.dtype) for array in rows]
        found = program(blocks.inputs(fits[some], width), parts, shared)
        results[some.start] = jax.tree.map(lambda a: np.asarray(a)[: len(fits[some])], found)

    if not len(fits):
        with precision.scope(dtype):
            parts = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in rows]
            found = jax.eval_shape(program, problem.inputs_of(fits, cast=True), parts, shared)
        return jax.tree.map(lambda a: np.empty(a.shape, a.dtype), found)
    # The function may make any of the calls that the model as written makes.
    blocks.run(executables.as_written, work, len(fits), width)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(results.get, sorted(results)))


def as_written_along(problem: Problem, x: np.ndarray, direction: np.ndarray) -> QuadraticModel:
    """Plain JAX's expansion of the user's own function, for a single fit."""
    executables = problem.executables
    if problem.likelihood.largest <= MOST_AT_ONCE or problem.settings.devices:
        return _call(problem, executables.as_written, Objective.expand_along, x, direction)
    # The value still comes from all rows at once, which checks how they were cut into blocks.
    found = _call(problem, executables.written_blocks, Objective.expand_along, x, direction)
    return found._replace(value=_call(problem, executables.as_written, Objective.value, x))


def with_objective[Tree](
    plan: Plan, function: Callable[..., Tree], inputs: Inputs, *arrays: Numeric
) -> Tree:
    return function(Objective(plan, plan.prepare(inputs)), *arrays)


def _call[Tree](
    problem: Problem, plan: Plan, function: Callable[..., Tree], *arrays: Numeric
) -> Tree:
    program = problem.executables.program(with_objective, plan, function)
    with precision.scope(problem.settings.dtype):
        return jax.tree.map(np.asarray, program(Blocks(problem).shared, *arrays))


def _for_lanes[Tree](
    plan: Plan,
    per_fit: PerFit,
    function: Callable[..., Tree],
    inputs: Inputs,
    arrays: list[Numeric],
    shared: tuple[Numeric, ...],
) -> Tree:
    def one(inputs: Inputs, arrays: list[Numeric]) -> Tree:
        return with_objective(plan, function, inputs, *arrays, *shared)

    return jax.vmap(one, (input_axes(per_fit), 0))(inputs, arrays)
