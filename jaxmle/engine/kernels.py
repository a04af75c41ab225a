"""The functions that get compiled. Each maps rows of requests to rows of answers, one per lane.

One array in and one out keeps a call cheap, and lets every executor pass them on unread.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir.program import Values
from jaxmle.objective.objective import Objective
from jaxmle.objective.plan import Plan
from jaxmle.solver import ascent
from jaxmle.solver.arrays import Numeric, array_module
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions
from jaxmle.solver.solution import row_length, to_rows
from jaxmle.solver.status import Cause

Inputs = Sequence[Numeric]  # of the likelihood; None for a parameter that is wholly free
PerFit = tuple[bool, ...]  # which inputs have a leading axis of fits

GROUP = 32  # points in one request of `grouped_values`
# A block may stop when the share of its lanes that still run is below steps / STRAGGLER_STEPS,
# up to this share. Running those again, together, costs less than having the block wait.
STRAGGLER_STEPS, MOST_STRAGGLERS = 200, 1 / 3


class Data(NamedTuple):
    """The data of a block of lanes."""

    plan: Plan
    per_fit: PerFit
    inputs: Inputs
    known: Values  # what has been prepared already

    def across_lanes[Tree](self, width: int, axis: int) -> Callable[..., Tree]:
        """A `vmap` for functions of an objective and of arrays whose `axis` is the lanes."""
        plan, per_fit, inputs, known = self
        if width == 1:
            only = Objective(plan, plan.prepare(lane_inputs(inputs, per_fit, 0), known))
            return lambda function, *arrays: jax.tree.map(
                lambda a: lax.expand_dims(a, [axis]),
                function(only, *(lax.squeeze(a, [axis]) for a in arrays)),
            )
        varying = plan.depends(per_fit)

        def split(inputs: Inputs) -> list[Values]:
            prepared = plan.prepare(inputs, known).items()
            return [{k: v for k, v in prepared if (k in varying) == own} for own in (True, False)]

        mapped = jax.vmap(split, (input_axes(per_fit),), [0, None]) if any(per_fit) else split
        own, shared = mapped(tuple(inputs))

        def across(function: Callable[..., Tree], *arrays: Array) -> Tree:
            def lane(own: Values, arrays: Sequence[Array]) -> Tree:
                return function(Objective(plan, shared | own), *arrays)

            return jax.vmap(lane, (0, axis), axis)(own, arrays)

        return across


Kernel = Callable[[Data, Array], Array]


def input_axes(per_fit: PerFit) -> tuple[int | None, ...]:
    """For a `vmap` over the fits."""
    return tuple(0 if own else None for own in per_fit)


def lane_inputs(inputs: Inputs, per_fit: PerFit, index: Numeric) -> tuple[Numeric, ...]:
    """The inputs of one fit, or of some."""
    return tuple(a[index] if own else a for a, own in zip(inputs, per_fit, strict=True))


def _for_each_lane(function: Callable[[Objective, Array], Array]) -> Kernel:
    @functools.wraps(function)
    def kernel(data: Data, requests: Array) -> Array:
        return data.across_lanes(len(requests), 0)(function, requests)

    return kernel


@_for_each_lane
def values(objective: Objective, x: Array) -> Array:
    """x -> W."""
    return objective.value(x)[None]


@_for_each_lane
def grouped_values(objective: Objective, points: Array) -> Array:
    """GROUP points -> W at each."""
    return jax.vmap(objective.value)(points.reshape(GROUP, -1))


@_for_each_lane
def failed_check(objective: Objective, x: Array) -> Array:
    """x -> the `Cause` of a condition of `validity.nan_unless` that fails, or zero."""
    checks = objective.likelihood.program.checks
    found = objective.evaluate(x, list(checks))
    codes = [jnp.where(jnp.isnan(found[v]), Cause[name].value, 0) for v, name in checks.items()]
    return jnp.stack(codes).max(keepdims=True).astype(x.dtype)


@_for_each_lane
def expand(objective: Objective, request: Array) -> Array:
    """(x, exact) -> a quadratic model."""
    return _as_row(objective.value_grad_hessian(request[:-1], _exact(objective, request[-1])))


@_for_each_lane
def expand_along(objective: Objective, request: Array) -> Array:
    """(x, exact, basis) -> a quadratic model."""
    size = objective.likelihood.layout.size
    x, exact, basis = request[:size], request[size], request[size + 1 :].reshape(size, size)
    return _as_row(objective.expand_along(x, basis, _exact(objective, exact)))


@_for_each_lane
def along_pair(objective: Objective, request: Array) -> Array:
    """(x, u, v, exact) -> `Objective.along_pair`.

    A lane for each pair of columns gives what `expand_along` does. It leaves more to the host, and
    so compiles a third sooner, which is most of the wait for a first fit.
    """
    x, u, v, exact = lax.split(request, [objective.likelihood.layout.size] * 3 + [1])
    return objective.along_pair(x, u, v, _exact(objective, exact[0]))


def _exact(objective: Objective, flag: Array) -> Array | bool:
    return flag != 0 if objective.likelihood.fisher_scoring else True


def _as_row(model: QuadraticModel) -> Array:
    return jnp.concatenate([part.ravel() for part in model])


def as_model(rows: np.ndarray, size: int) -> QuadraticModel:
    """The answers of `expand` and `expand_along`."""
    curvature = rows[:, 1 + size :].reshape(len(rows), size, size)
    return QuadraticModel(rows[:, 0], rows[:, 1 : 1 + size], curvature)


class Ascents(NamedTuple):
    """The requests of `ascend`, before they are joined. Each field has a row for each lane."""

    x0: Numeric
    lower: Numeric
    upper: Numeric
    options: Numeric  # the first `ASCENT_OPTIONS` of `SolverOptions`
    unit: Numeric  # a column that W is divided by

    def rows(self, stragglers: float = 0, deferrable: int = 0) -> Numeric:
        """The two arguments let a block leave its slowest lanes unfinished.

        `stragglers` is the share of its lanes that are in use, or zero to have it finish them all.
        """
        xp = array_module(*self)
        policy = _policy(len(self.x0), stragglers, deferrable, self.x0.dtype)
        return xp.concatenate([*self, policy], axis=1)

    @staticmethod
    def of(rows: Numeric, size: int) -> Ascents:
        ends = np.cumsum([0, size, size, size, ASCENT_OPTIONS, 1]).tolist()
        return Ascents(*(rows[:, a:b] for a, b in itertools.pairwise(ends)))

    def limited(self, max_steps: Numeric) -> Ascents:
        xp = array_module(self.options, max_steps)
        is_shared = isinstance(self.options, np.ndarray) and not self.options.strides[0]
        table = self.options[:1] if is_shared else self.options
        limit = xp.minimum(table[:, :1], max_steps).astype(table.dtype)
        table = xp.concatenate([limit, table[:, 1:]], axis=1)
        return self._replace(options=xp.broadcast_to(table, self.options.shape))


@functools.lru_cache(maxsize=16)
def _policy(count: int, stragglers: float, deferrable: int, dtype: np.dtype) -> np.ndarray:
    return np.full((count, 2), (stragglers, deferrable), dtype)


def ascend(data: Data, requests: Array) -> Array:
    """`Ascents.rows` -> the rows of solutions: the model and the solver, fused in one loop."""
    width, across = len(requests), data.across_lanes(len(requests), -1)
    x0, lower, upper, table, unit = (
        part.T for part in Ascents.of(requests, data.plan.likelihood.layout.size)
    )
    options, (stragglers, deferrable) = SolverOptions(*table), requests[0, -2:]

    def evaluate(objective: Objective, x: Array, exact: Array) -> QuadraticModel:
        return objective.value_grad_hessian(x, _exact(objective, exact))

    def advance(state: ascent.State) -> ascent.State:
        exact = ascent.needs_hessian(state, options)
        trial: QuadraticModel = across(evaluate, state.step.target, exact)
        if data.plan.likelihood.weighted:
            trial = QuadraticModel(*(part / unit[0] for part in trial))
        return ascent.step(state, trial, options, data.plan.likelihood.symmetries.poles, deferrable)

    def unfinished(state: ascent.State) -> Array:
        share = jnp.clip(state.steps.max().astype(x0.dtype) / STRAGGLER_STEPS, 0, MOST_STRAGGLERS)
        allowed = stragglers * width * share if width > 1 else 0
        return jnp.sum(state.status == ascent.RUNNING) > allowed

    state = lax.while_loop(unfinished, advance, ascent.init(x0, Bounds(lower, upper), options))
    return to_rows(ascent.result(state), lanes_last=True)


def lengths(kernel: Kernel, size: int) -> tuple[int, int]:
    """Of a kernel's request and of its answer, for so many parameters."""
    model = 1 + size + size * size
    return {
        ascend: (3 * size + ASCENT_OPTIONS + 3, row_length(size)),
        grouped_values: (GROUP * size, GROUP),
        along_pair: (3 * size + 1, 3),
        expand: (size + 1, model),
        expand_along: (model, model),
    }.get(kernel, (size, 1))
