"""The functions that get compiled. Each maps rows of requests to rows of answers, one per lane.

One array in and one out keeps a call cheap, and lets every executor pass them on unread.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir import lanewise
from jaxmle.ir.program import Values
from jaxmle.objective.objective import Objective
from jaxmle.objective.plan import Plan
from jaxmle.solver import ascent
from jaxmle.solver.arrays import Numeric, array_module, unchanged
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions
from jaxmle.solver.solution import row_length, to_rows
from jaxmle.solver.status import Cause

Inputs = Sequence[Numeric]  # of the likelihood; None for a parameter that is wholly free
PerFit = tuple[bool, ...]  # which inputs have a leading axis of fits

GROUP = 16  # points in one request of `grouped_values`
# A block may stop when the share of its lanes that still run is below steps / STRAGGLER_STEPS,
# within these limits. Running those again, together, costs less than having the block wait.
STRAGGLER_STEPS, STRAGGLER_SHARES = 200, (1 / 10, 1 / 3)
DEFERRABLE = 32  # one lane in so many may be left for later if it holds up a step
# LLVM does not vectorise a loop over more than 250 arrays, and soon after that XLA takes minutes
# to compile it. A lanewise step with more parameters would have that many.
MOST_LANEWISE_PARAMETERS = 8
FEWEST_BLOCKS, MOST_BLOCKS = 8, 32  # in a call of `ascend_blocks`
FEWEST_LANEWISE_LANES = 48  # of a block, to repay the many small operations of such a step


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
    return _as_row(objective.value_grad_hessian(x, _exact(objective, exact), basis))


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


class Haste(enum.IntEnum):
    """Which lanes a block may leave unfinished, so that the others need not wait for them."""

    SPARE = -1  # marks a lane that is not in use
    NONE = 0
    STRAGGLERS = 1  # the last ones to converge
    DAMPINGS = 2  # those, and the last ones to need a higher damping in a step


class Ascents(NamedTuple):
    """The requests of `ascend`, before they are joined. Each field has a row for each lane."""

    x0: Numeric
    lower: Numeric
    upper: Numeric
    options: Numeric  # the first `ASCENT_OPTIONS` of `SolverOptions`
    unit: Numeric  # a column that W is divided by

    def rows(self) -> Numeric:
        """The last column is each lane's `Haste`."""
        column = np.full((len(self.x0), 1), Haste.NONE.value, self.x0.dtype)
        return array_module(*self).concatenate([*self, column], axis=1)

    @staticmethod
    def of(rows: Numeric, size: int) -> Ascents:
        ends = np.cumsum([0, size, size, size, ASCENT_OPTIONS, 1]).tolist()
        return Ascents(*(rows[:, a:b] for a, b in itertools.pairwise(ends)))

    def started(self) -> tuple[ascent.State, SolverOptions]:
        """The first state of each ascent and its options, with the lanes last."""
        x0, lower, upper, table, _ = (part.T.copy() for part in self)
        options = SolverOptions(*table)
        return ascent.init(x0, Bounds(lower, upper), options), options

    def limited(self, max_steps: Numeric) -> Ascents:
        xp = array_module(self.options, max_steps)
        is_shared = isinstance(self.options, np.ndarray) and not self.options.strides[0]
        table = self.options[:1] if is_shared else self.options
        limit = xp.minimum(table[:, :1], max_steps).astype(table.dtype)
        table = xp.concatenate([limit, table[:, 1:]], axis=1)
        return self._replace(options=xp.broadcast_to(table, self.options.shape))


def takes_lanewise_steps(size: int, width: int) -> bool:
    """Whether a block of so many lanes has each part of its steps compiled as one loop."""
    return size <= MOST_LANEWISE_PARAMETERS and width >= FEWEST_LANEWISE_LANES


def ascend(data: Data, requests: Array) -> Array:
    """`Ascents.rows` -> the rows of solutions: the model and the solver, fused in one loop."""
    width, likelihood = len(requests), data.plan.likelihood
    across, layout = data.across_lanes(width, -1), likelihood.layout
    ascents, haste, dtype = Ascents.of(requests, layout.size), requests[:, -1], requests.dtype
    state, options = ascents.started()
    hurried = jnp.sum(haste >= Haste.STRAGGLERS.value, dtype=dtype) if width > 1 else 0
    deferrable = jnp.sum(haste >= Haste.DAMPINGS.value) // DEFERRABLE if width > 1 else 0
    is_lanewise = takes_lanewise_steps(layout.size, width)
    compiler = lanewise.as_kernel if is_lanewise else unchanged

    def evaluate(objective: Objective, x: Array, exact: Array, unit: Array) -> QuadraticModel:
        model = objective.value_grad_hessian(x, _exact(objective, exact))
        model = lanewise.split(model, lane_axes=0) if is_lanewise else model
        return jax.tree.map(lambda part: part / unit, model) if likelihood.weighted else model

    def advance(state: ascent.State) -> ascent.State:
        x, exact = lanewise.joined(state.step.target), ascent.needs_hessian(state, options)
        trial: QuadraticModel = across(evaluate, x, exact, ascents.unit[:, 0])
        return ascent.step(state, trial, options, likelihood.symmetries.poles, deferrable, compiler)

    def unfinished(state: ascent.State) -> Array:
        share = jnp.clip(state.steps.max().astype(dtype) / STRAGGLER_STEPS, *STRAGGLER_SHARES)
        running = jnp.sum(state.status == ascent.RUNNING, dtype=dtype)
        return running > (hurried * share if width > 1 else 0)

    state = lax.while_loop(unfinished, advance, lanewise.split(state) if is_lanewise else state)
    return to_rows(ascent.result(lanewise.joined(state)), lanes_last=True)


def ascend_blocks(data: Data, requests: Array) -> Array:
    """`ascend` for several blocks in turn. Those that are all spare are skipped.

    The requests and the answers have the axes (column, block, lane), so nothing is transposed.
    """
    (_, blocks, width), size = requests.shape, data.plan.likelihood.layout.size

    def run(block: Array, answers: Array) -> Array:
        def cut(array: Array) -> Array:
            flat = lax.dynamic_index_in_dim(array.reshape(blocks, -1), block, 0, False)
            return flat.reshape(width, *array.shape[1:])

        inputs = [cut(a) if own else a for a, own in zip(data.inputs, data.per_fit, strict=True)]
        some = lax.dynamic_index_in_dim(requests, block, 1, False)
        found = ascend(data._replace(inputs=inputs), some.T)
        return lax.dynamic_update_index_in_dim(answers, found.T, block, 1)

    used = jnp.sum(requests[-1, :, 0] != Haste.SPARE.value, dtype=np.int32)
    answers = jnp.zeros((row_length(size), blocks, width), requests.dtype)
    return lax.fori_loop(np.int32(0), used, run, answers)


def lengths(kernel: Kernel, size: int) -> tuple[int, int]:
    """Of a kernel's request and of its answer, for so many parameters."""
    model = 1 + size + size * size
    return {
        ascend: (3 * size + ASCENT_OPTIONS + 2, row_length(size)),
        grouped_values: (GROUP * size, GROUP),
        along_pair: (3 * size + 1, 3),
        expand: (size + 1, model),
        expand_along: (model, model),
    }.get(kernel, (size, 1))
