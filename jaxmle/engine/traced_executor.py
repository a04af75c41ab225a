"""The executor under `jit`, `vmap` or `grad`.

The first ascent is fused into the caller's program. Whatever more is needed, the driver does on
the host as always, with the caller's program evaluating the model for it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxmle.engine import driver, kernels
from jaxmle.engine.blocks import padded
from jaxmle.engine.compile import Executables
from jaxmle.engine.evaluate import with_objective
from jaxmle.engine.executor import Executor
from jaxmle.engine.fused import FEW
from jaxmle.engine.host_executor import NARROW, QUICK_STEPS
from jaxmle.engine.implicit_diff import implicit_diff
from jaxmle.engine.kernels import Ascents, Data, Inputs, Kernel, PerFit, input_axes, lane_inputs
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import SILENT
from jaxmle.engine.reverse_communication import Ask, Opening, Service, run_on_host
from jaxmle.model.bounds import allows
from jaxmle.model.lazy import Lazy
from jaxmle.objective import verification
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, lenient_promotion, take
from jaxmle.solver.maximise import Outcome, is_doubtful
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions
from jaxmle.solver.solution import STATUS, STEPS, Solution, from_rows, row_length, to_rows
from jaxmle.solver.status import Cause, Status

UNVERIFIED = -1  # the steps of every lane of a block whose rewritten program was wrong

# Host code: (an executor for a block of fits, a row for each of them) -> a row for each.
HostTask = Callable[[Executor, np.ndarray], np.ndarray]


def solve_traced(problem: Problem, options: SolverOptions) -> Solution:
    return for_all_fits(problem, _solve, (options, problem.settings.covariance))


def for_all_fits[Tree](
    problem: Problem, function: Callable[..., Tree], static: tuple[Hashable, ...], *own: Numeric
) -> Tree:
    """`function(executables, per_fit, *static, inputs, x0, bounds, *own)`, traced only once.

    Its arrays have a leading axis of fits, even if there is only one.
    """
    shape, dtype = (
        (1 if problem.fits is None else problem.fits, problem.layout.size),
        problem.settings.dtype,
    )
    x0, *ends = (
        jnp.broadcast_to(jnp.asarray(a, dtype), shape)
        for a in (problem.start, problem.lower, problem.upper)
    )
    program = problem.executables.nested(function, problem.per_fit, *static)
    if problem.fits is not None:
        return program(in_memory(problem.inputs), x0, Bounds(*ends), *own)
    return take(program(problem.inputs, x0, Bounds(*ends), *take(own, None)), 0)


def in_memory(inputs: Inputs) -> Inputs:
    """A traced program takes its data whole."""
    return tuple(np.asarray(array) if isinstance(array, Lazy) else array for array in inputs)


def each_fit[Tree](
    function: Callable[..., Tree], per_fit: PerFit, inputs: Inputs, *own: Numeric
) -> Tree:
    """`function(inputs, *own)` over the leading axis of fits."""
    if len(jax.tree.leaves(own)[0]) == 1:
        return take(function(lane_inputs(inputs, per_fit, 0), *take(own, 0)), None)
    return jax.vmap(function, (input_axes(per_fit), *[0] * len(own)))(tuple(inputs), *own)


def on_host(
    executables: Executables,
    per_fit: PerFit,
    task: HostTask,
    inputs: Inputs,
    rows: Array,
    result_length: int,
    lanes_per_fit: int,
) -> Array:
    """Run host code on blocks of fits. No derivative passes."""

    def in_blocks(per_fit: PerFit, inputs: Inputs, rows: Array) -> Array:
        blocks, width = _block_shape(executables, len(rows), lanes_per_fit, rows.dtype)

        def one(index: Array) -> Array:
            block = _Block(executables, per_fit, lane_inputs(inputs, per_fit, index), width)
            return block.run(task, rows[index], result_length, width * lanes_per_fit)

        index = np.minimum(np.arange(blocks * width, dtype=np.int32), len(rows) - 1)
        return lax.map(one, index.reshape(blocks, width)).reshape(len(index), -1)[: len(rows)]

    if not len(rows):
        return jnp.zeros((0, result_length), rows.dtype)
    return _in_lanes(in_blocks, per_fit)(*lax.stop_gradient((inputs, rows)))


def _solve(
    executables: Executables,
    per_fit: PerFit,
    options: SolverOptions,
    covariance: str,
    inputs: Inputs,
    x0: Array,
    bounds: Bounds,
) -> Solution:
    likelihood, size, allowed = executables.likelihood, x0.shape[1], allows(x0, *bounds)
    fixed, start, box = lax.stop_gradient((inputs, jnp.where(allowed[:, None], x0, np.nan), bounds))
    data, units, failed = Data(executables.plain, per_fit, fixed, {}), None, None
    if x0.size:
        solver = _in_lanes(functools.partial(_maximise, executables, options), per_fit)
        outcome = outcome_of(solver(fixed, jnp.concatenate([start, *box], axis=1)), size)
        # Only a fit that went to the host has a basis of its own.
        end, basis = outcome
        outcome = Outcome(end, jnp.where(jnp.isnan(basis), end.basis, basis))
        if likelihood.weighted:
            units = jnp.broadcast_to(likelihood.weight_unit(fixed, per_fit), len(x0))
    else:
        end = driver.evaluated(kernels.values(data, start)[:, 0], start)
        outcome = Outcome(end, end.basis)
    if likelihood.program.checks:
        failed = kernels.failed_check(data, outcome.solution.x)[:, 0].astype(np.int32)
    end, basis = driver.finish(likelihood, outcome, start, box, units, failed)
    end = driver.with_failure(end, ~allowed, Status.NOT_FINITE, Cause.BOUNDS.value)
    differentiable = functools.partial(implicit_diff, executables.plain, covariance)
    return each_fit(differentiable, per_fit, inputs, Outcome(end, basis), bounds)


def outcome_rows(outcome: Outcome) -> Numeric:
    rows, xp = to_rows(outcome.solution), jnp if isinstance(outcome.basis, Array) else np
    return xp.concatenate([rows, outcome.basis.reshape(len(rows), -1)], axis=1)


def outcome_of(rows: Numeric, size: int) -> Outcome:
    basis = rows[..., row_length(size) :].reshape(*rows.shape[:-1], size, size)
    return Outcome(from_rows(rows[..., : row_length(size)], size), basis)


def _maximise(
    executables: Executables, options: SolverOptions, per_fit: PerFit, inputs: Inputs, rows: Array
) -> Array:
    """From rows of (start, lower, upper) to those of outcomes.

    With several blocks, each first gets a quick ascent, and the fits that need more are gathered
    into further blocks. One loop does both, so that the ascent is compiled once.
    """
    count, size = len(rows), executables.likelihood.layout.size
    (blocks, width), length = (
        _block_shape(executables, count, 1, rows.dtype),
        row_length(size) + size**2,
    )
    table = np.tile(np.array(driver.first_ascent(options)[:ASCENT_OPTIONS], rows.dtype), (width, 1))

    def task(executor: Executor, rows: np.ndarray) -> np.ndarray:
        x0, *ends = np.split(rows, 3, axis=1)
        fits = np.arange(len(rows))
        return outcome_rows(driver.maximise_lanes(executor, fits, x0, Bounds(*ends), options, True))

    def needs_more(end: Solution, rows: Array) -> Array:
        periods, bounds = (
            executables.likelihood.symmetries.periods,
            Bounds(*jnp.split(rows, 3, 1)[1:]),
        )
        seam = False if periods is None else driver.on_seam(end, bounds, periods).any(axis=1)
        return is_doubtful(end, options) | seam

    def solved(inputs: Inputs, rows: Array, quick: Array | bool) -> Array:
        def shortcut(answer: Array) -> tuple[Array, Array]:
            needless = quick | ~needs_more(from_rows(answer, size), rows).any()
            return needless, jnp.pad(answer, ((0, 0), (0, size**2)), constant_values=np.nan)

        block = _Block(executables, per_fit, inputs, width)
        x0, lower, upper = jnp.split(rows, 3, axis=1)
        ascents = Ascents(x0, lower, upper, table, block.units[:, None])
        request = ascents.limited(jnp.where(quick, QUICK_STEPS, np.inf)).rows()
        opening = Opening(
            jnp.column_stack([jnp.arange(width, dtype=rows.dtype), request]), shortcut
        )
        return block.run(task, rows, length, width, opening)

    if blocks == 1:
        return solved(inputs, rows, False)

    def next_block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, results, pending = state
        quick = number < blocks
        index = lax.cond(
            quick,
            lambda: number * width + jnp.arange(width, dtype=np.int32),
            lambda: lax.sort(jnp.where(pending, jnp.arange(count, dtype=np.int32), count))[:width],
        )
        # A start of NaN ends a spare lane at once.
        some = rows.at[index].get(mode="fill", fill_value=np.nan)
        found = solved(lane_inputs(inputs, per_fit, jnp.minimum(index, count - 1)), some, quick)
        again = quick & needs_more(outcome_of(found, size).solution, some)
        results = results.at[index].set(found, mode="drop")
        return number + 1, results, pending.at[index].set(again, mode="drop")

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return lax.cond(state[0] < blocks, lambda: jnp.array(True), state[2].any)

    start = jnp.int32(0), jnp.zeros((count, length), rows.dtype), jnp.zeros(count, bool)
    return lax.while_loop(unfinished, next_block, start)[1]


def _block_shape(
    executables: Executables, count: int, lanes_per_fit: int, dtype: np.dtype
) -> tuple[int, int]:
    """The number of blocks, and the fits in each."""
    most = executables.width(dtype, executables.likelihood.suits_jets) // lanes_per_fit or 1
    blocks = -(-count // most)
    return blocks, -(-count // blocks)


def _in_lanes(
    function: Callable[[PerFit, Inputs, Array], Array], per_fit: PerFit
) -> Callable[[Inputs, Array], Array]:
    """A function of a row for each fit. Under `vmap`, it just gets more fits."""
    mapped = custom_vmap(lambda inputs, rows: function(per_fit, inputs, rows))

    @mapped.def_vmap
    @lenient_promotion()
    def _[Tree](
        size: int, batched: Sequence[Tree], inputs: Inputs, rows: Array
    ) -> tuple[Array, bool]:
        count = rows.shape[-2]

        def merged(array: Array, outer: bool, inner: bool) -> Array:
            array = array if outer else array[None]
            array = array if inner else array[:, None]
            shape = array.shape[2:]
            return jnp.broadcast_to(array, (size, count, *shape)).reshape(size * count, *shape)

        flags = list(zip(map(bool, batched[0]), per_fit, strict=True))  # type: ignore[call-overload]
        inputs = tuple(merged(a, *f) if any(f) else a for a, f in zip(inputs, flags, strict=True))
        wider = _in_lanes(function, tuple(map(any, flags)))
        found = wider(inputs, merged(rows, bool(batched[1]), True))
        return found.reshape(size, count, -1), True

    return mapped


class _Block(NamedTuple):
    """The inputs of `width` fits, as services to host code."""

    executables: Executables
    per_fit: PerFit
    inputs: Inputs
    width: int

    @property
    def units(self) -> Array:
        likelihood = self.executables.likelihood
        unit = likelihood.weight_unit(self.inputs, self.per_fit) if likelihood.weighted else 1.0
        return jnp.broadcast_to(jnp.asarray(unit, float), self.width)

    def run(
        self, task: HostTask, rows: Array, length: int, lanes: int, opening: Opening | None = None
    ) -> Array:
        likelihood, executables = self.executables.likelihood, self.executables
        most_values = executables.width(rows.dtype, jets=False, derivatives=False)
        widths = {
            kernels.ascend: lanes,
            kernels.expand_along: min(lanes, FEW, executables.width(rows.dtype, jets=False)),
            kernels.values: min(4 * NARROW, most_values),
        } | ({kernels.failed_check: min(lanes, most_values)} if likelihood.program.checks else {})

        def hosted(ask: Ask, rows: np.ndarray) -> np.ndarray:
            units = rows[:, 0] if likelihood.weighted else None
            executor = _RemoteExecutor(likelihood, rows.dtype, units, SILENT)
            executor.ask, executor.widths = ask, widths
            return task(executor, rows[:, 1:])

        services = [self._service(kernel, width) for kernel, width in widths.items()]
        argument = jnp.column_stack([self.units, rows])
        return run_on_host(hosted, argument, (len(rows), length), services, opening)

    def _service(self, kernel: Kernel, width: int) -> Service:
        """A request's first column says which fit it is for."""
        executables, per_fit = self.executables, self.per_fit

        def serve(requests: Array) -> Array:
            inputs = lane_inputs(self.inputs, per_fit, requests[:, 0].astype(np.int32))
            plan = executables.fastest if kernel is kernels.ascend else executables.plain
            data = Data(plan, per_fit, inputs, {})
            answers = kernel(data, requests[:, 1:])
            if kernel is kernels.ascend and plan.is_rewritten:
                return _unless_wrong(executables, data, requests[:, 1:], answers)
            return answers

        request, answer = kernels.lengths(kernel, executables.likelihood.layout.size)
        return Service(serve, (width, 1 + request), (width, answer))


def _unless_wrong(executables: Executables, data: Data, requests: Array, rows: Array) -> Array:
    """The rows, marked as UNVERIFIED if plain JAX disagrees about the first that converged."""
    size = executables.likelihood.layout.size
    lane = jnp.argmin(rows[:, STATUS])
    end, ascents = from_rows(rows[lane], size), take(Ascents.of(requests, size), lane)
    model = QuadraticModel(end.loglik, end.score, -end.hessian)
    direction = verification.direction_at(end.x, model.curvature)
    inputs = lane_inputs(data.inputs, data.per_fit, lane)
    found = with_objective(executables.as_written, Objective.expand_along, inputs, end.x, direction)
    reference = QuadraticModel(*(part / ascents.unit[0] for part in found))
    # An ascent that was told to stop early reports the curvature of an earlier point.
    comparable = end.ok & (SolverOptions(*ascents.options).decrement == 0)
    comparable &= verification.is_finite(reference)
    wrong = comparable & ~verification.agrees(model, end.x, direction, reference)
    marks = np.full(rows.shape[1], np.nan, rows.dtype)
    marks[[STATUS, STEPS]] = Status.STALLED, UNVERIFIED
    return jnp.where(wrong & ~np.isnan(marks), marks, rows)


class _RemoteExecutor(Executor):
    """The host's side of a `_Block`."""

    ask: Ask
    widths: dict[Kernel, int]

    def run(self, kernel: Kernel, fits: np.ndarray, requests: np.ndarray) -> np.ndarray:
        width, service = self.widths[kernel], list(self.widths).index(kernel)
        rows, answers = np.column_stack([fits, requests]), []
        for some in np.split(rows, range(width, len(rows), width)):
            block = padded(some, width, self.dtype)
            if kernel is kernels.ascend:
                block[len(some) :, 1] = np.nan
            answers.append(self.ask(service, block)[: len(some)])
        return np.concatenate(answers)

    def run_ascents(self, fits: np.ndarray, ascents: Ascents) -> np.ndarray:
        rows = self.run(kernels.ascend, fits, ascents.rows())
        if len(again := np.flatnonzero(rows[:, STEPS] == UNVERIFIED)):
            rows[again] = self.ascend_on_host(
                fits[again], take(ascents, again), kernels.expand_along
            )
        return rows
