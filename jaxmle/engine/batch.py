"""Many solves of one likelihood: the engine under batches, profiles, contours and restarts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmle.engine import placement, precision
from jaxmle.engine.blocks import Blocks, as_slice, padded, width_for
from jaxmle.engine.effort import Effort, is_conclusive
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import CAUSE, STATUS, STEPS, Solution, from_rows, row_length
from jaxmle.solver.ascent import DEFERRED, RUNNING
from jaxmle.solver.status import Cause, Status

FEW = 8  # fits that the single-fit program, compiled already, can do one after another
STRAGGLERS = 32  # at first, a block leaves its slowest one in so many for later
# In a large batch, a minority of fits that need PATIENCE times the usual steps, or an examination,
# gets more only if that helps most of a small sample. Hopeless fits would otherwise take all the
# time.
LARGE, PATIENCE, SAMPLE = 2000, 4, 4


def solve_many(
    problem: Problem,
    start: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    effort: Effort,
    fits: np.ndarray | None = None,
    progress: bool | None = False,
) -> Solution:
    """One solve per row of `start`, `lower` and `upper`.

    In a batch, `fits` says whose data each row uses; by default, row i is fit i.
    """
    with Blocks(problem, len(start), progress) as blocks:
        solver = _Solver(blocks, (start, lower, upper), fits)
        pending = np.arange(len(start), dtype=np.int32 if len(start) < 2**31 else int)
        if effort.may_give_up and len(start) >= LARGE:
            pending = solver.triage(pending, effort)
        solver.ascend(pending, effort)
        if effort.attempts:
            solver.examine(solver.doubtful(pending, effort), effort)
    return from_rows(solver.rows, problem.layout.size)


class _Solver:
    def __init__(
        self, blocks: Blocks, controls: tuple[np.ndarray, ...], fits: np.ndarray | None
    ) -> None:
        self.blocks, self.controls, self.fits = blocks, controls, fits
        self.problem, count = blocks.problem, len(controls[0])
        self.dtype, self.programs = self.problem.settings.dtype, self.problem.programs
        self.rows = np.empty((count, row_length(self.problem.layout.size)), self.dtype)
        self.width = width_for(self.problem) * len(blocks.devices or [None])
        if self.problem.fits is None and (count <= FEW or blocks.devices):
            self.width = 1

    def doubtful(self, indices: np.ndarray, effort: Effort) -> np.ndarray:
        place = as_slice(indices) if len(indices) else indices
        failed = indices[self.rows[place, STATUS] > Status.AT_BOUND.value]
        return failed[~is_conclusive(self.rows[failed], effort)]

    def triage(self, pending: np.ndarray, effort: Effort) -> np.ndarray:
        """Solve what is easy, and return the fits that are worth full effort."""
        first = pending[:: len(pending) // max(min(self.width, len(pending)), 32)][
            : max(self.width, 32)
        ]
        self._pass(first, effort, self.width // 4, False)
        brisk = max(PATIENCE * int(np.median(self.rows[first, STEPS])), 20)
        self.ascend(pending, effort._replace(max_steps=brisk))
        left = self.doubtful(pending, effort)
        if len(left) <= SAMPLE or len(left) > len(pending) / 2:
            return left
        sample = left[np.linspace(0, len(left) - 1, SAMPLE).astype(int)]
        before = self.rows[sample]
        self.examine(sample, effort._replace(attempts=1, resumptions=0, max_steps=10 * brisk))
        helped = self.rows[sample, STATUS] <= Status.AT_BOUND.value
        self.rows[sample] = before
        if helped.mean() > 0.5:
            return left
        self.rows[left, CAUSE] = np.where(
            self.rows[left, STATUS] >= Status.STALLED.value,
            Cause.UNEXAMINED.value,
            self.rows[left, CAUSE],
        )
        return left[:0]

    def ascend(self, pending: np.ndarray, effort: Effort) -> None:
        """Blocks do not wait for their slowest fits; those are run again, together."""
        groups, defer = [pending], True
        while groups := [group for group in groups if len(group)]:
            group = groups.pop()
            self._pass(group, effort, self.width // STRAGGLERS * (len(group) > self.width), defer)
            # Those that are merely slow go apart from those that struggle.
            statuses, defer = self.rows[as_slice(group), STATUS], False
            groups += [group[statuses == RUNNING], group[statuses == DEFERRED]]

    def _pass(self, indices: np.ndarray, effort: Effort, left: int, defer: bool) -> None:
        tactics = effort.quick(self.dtype, left, left * defer)
        work = (
            self._alone(self.programs.ascent, tactics)
            if self.width == 1
            else self._together(tactics)
        )
        self.blocks.run(work, indices, self.width, again=not defer)

    def examine(self, indices: np.ndarray, effort: Effort) -> None:
        work = self._alone(self.programs.thorough, effort.thorough(self.dtype))
        self.blocks.run(work, indices, 1, again=True)

    def _alone(
        self, program: Callable[..., Any], tactics: np.ndarray
    ) -> Callable[[np.ndarray], None]:
        def run(index: np.ndarray) -> None:
            (row,) = index
            controls = np.array([array[row] for array in self.controls], self.dtype)
            inputs = self.blocks.one(row if self.fits is None else self.fits[row])
            self.rows[row] = program(inputs, controls, tactics)

        return run

    def _together(self, tactics: np.ndarray) -> Callable[[np.ndarray], None]:
        def run(index: np.ndarray) -> None:
            place = as_slice(index)
            # Spare lanes start at NaN, which ends them at once.
            controls = np.full((self.width, 3, self.problem.layout.size), np.nan, self.dtype)
            for i, source in enumerate(self.controls):
                controls[: len(index), i] = source[place]
            inputs = self.blocks.many(place if self.fits is None else self.fits[place], self.width)
            split = placement.spread(controls, self.blocks.devices, True)
            block = self.programs.ascents(self.problem.per_fit, inputs, split, tactics)
            self.rows[place] = np.asarray(block)[: len(index)]

        return run


def values_at(problem: Problem, points: np.ndarray, fits: np.ndarray | None = None) -> np.ndarray:
    """W at each row of `points`."""
    dtype, width = problem.settings.dtype, width_for(problem, derivatives=False)
    values = np.empty(len(points), dtype)

    def run(index: np.ndarray) -> None:
        place = as_slice(index)
        inputs = blocks.many(place if fits is None else fits[place], width)
        block = problem.programs.values(
            problem.per_fit, inputs, padded(points[place], width, dtype)
        )
        values[place] = np.asarray(block)[: len(index)]

    with Blocks(problem, len(points)) as blocks:
        blocks.run(run, np.arange(len(points)), width)
    return values


def call(problem: Problem, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(surface, *arrays)` for a single fit, as NumPy arrays. It is compiled once."""
    settings = problem.settings
    with precision.scope(settings.dtype):
        inputs = placement.shared(problem.inputs, problem.per_fit, settings.devices, True)
        return jax.tree.map(np.asarray, problem.programs.call(function, inputs, *arrays))


def call_each(
    problem: Problem, function: Callable[..., Any], *arrays: Any, shared: tuple[Any, ...] = ()
) -> Any:
    """`call` for each row of the arrays, followed by the `shared` ones.

    In a batch, row i uses the data of fit i.
    """
    width = min(width_for(problem, derivatives=False), 2048) * len(
        problem.settings.devices or [None]
    )
    results: dict[int, Any] = {}

    def run(index: np.ndarray) -> None:
        place = as_slice(index)
        parts = [padded(array[place], width, array.dtype) for array in map(np.asarray, arrays)]
        found = problem.programs.calls(
            function, problem.per_fit, blocks.many(place, width), parts, shared
        )
        results[index[0]] = jax.tree.map(lambda a: np.asarray(a)[: len(index)], found)

    with Blocks(problem, len(arrays[0])) as blocks:
        blocks.run(run, np.arange(len(arrays[0])), width)
    return jax.tree.map(
        lambda *parts: np.concatenate(parts), *(results[i] for i in sorted(results))
    )
