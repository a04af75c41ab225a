"""Many solves of one likelihood: the engine under batches, profiles, contours and restarts.

Fits run in blocks of a fixed width, so that their number never causes a compilation, and the
blocks run on threads. A fit's result does not depend on the others in its block.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.effort import Effort, is_conclusive
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import STATUS, Solution, from_rows, row_length
from jaxmle.likelihood.columns import aligned_empty
from jaxmle.solver.ascent import RUNNING

BLOCK_ELEMENTS = 2**15  # rows times lanes: what a block's arrays should hold to stay in the cache
MOST_LANES = 512
MOST_VALUES = 4096  # lanes, when only W is evaluated
FEW = 8  # fits that the single-fit program, compiled already, can do one after another
STRAGGLERS = 32  # a block does not wait for its slowest one in so many; they are run again together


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
    dtype, programs, size = problem.settings.dtype, problem.programs, problem.layout.size
    rows = np.empty((len(start), row_length(size)), dtype)
    width = _lanes(problem)
    if problem.fits is None and len(start) <= FEW:
        width = 1

    def alone(program: Callable[..., Any], tactics: np.ndarray) -> Callable[[np.ndarray], int]:
        def run(index: np.ndarray) -> int:
            inputs = _converted(
                problem, problem.inputs_of(index[0] if fits is None else fits[index[0]])
            )
            rows[index] = program(
                inputs, np.array([a[index[0]] for a in (start, lower, upper)], dtype), tactics
            )
            return 1

        return run

    def together(tactics: np.ndarray) -> Callable[[np.ndarray], int]:
        def run(index: np.ndarray) -> int:
            place = _as_slice(index)
            # Spare lanes start at NaN, which ends them at once.
            controls = np.full((3, width, size), np.nan, dtype)
            for target, source in zip(controls, (start, lower, upper), strict=True):
                target[: len(index)] = source[place]
            inputs = _block(problem, place if fits is None else fits[place], width)
            block = np.asarray(programs.ascents(problem.per_fit, inputs, controls, tactics))[
                : len(index)
            ]
            rows[place] = block
            return int(np.count_nonzero(block[:, STATUS] != RUNNING))

        return run

    with _Workers(dtype, len(start), progress) as workers:
        pending = np.arange(len(start))
        while len(pending):
            tactics = effort.quick(dtype, width // STRAGGLERS if len(pending) > width else 0)
            workers.run(
                alone(programs.ascent, tactics) if width == 1 else together(tactics), pending, width
            )
            pending = pending[rows[pending, STATUS] == RUNNING]
        if effort.attempts:
            doubtful = np.flatnonzero(~is_conclusive(rows, effort))
            workers.add(len(doubtful))
            workers.run(alone(programs.thorough, effort.thorough(dtype)), doubtful, 1)
    return from_rows(rows, size)


def values_at(problem: Problem, points: np.ndarray, fits: np.ndarray | None = None) -> np.ndarray:
    """W at each row of `points`."""
    dtype = problem.settings.dtype
    width = _power_of_two(8 * BLOCK_ELEMENTS // problem.likelihood.largest, MOST_VALUES)
    values = np.empty(len(points), dtype)

    def run(index: np.ndarray) -> int:
        place = _as_slice(index)
        inputs = _block(problem, place if fits is None else fits[place], width)
        block = problem.programs.values(
            problem.per_fit, inputs, _padded(points[place], width, dtype)
        )
        values[place] = np.asarray(block)[: len(index)]
        return len(index)

    with _Workers(dtype, len(points), False) as workers:
        workers.run(run, np.arange(len(points)), width)
    return values


def _lanes(problem: Problem) -> int:
    likelihood, size = problem.likelihood, max(problem.layout.size, 1)
    per_lane = max(likelihood.largest * (1 if likelihood.fused else size), size * size)
    return _power_of_two(BLOCK_ELEMENTS // per_lane, MOST_LANES)


def _power_of_two(about: int, most: int) -> int:
    return min(1 << max(about.bit_length() - 1, 0), most)


def _as_slice(index: np.ndarray) -> Any:
    """A run of ascending indices as a slice, which copies nothing."""
    return slice(index[0], index[-1] + 1) if index[-1] - index[0] == len(index) - 1 else index


def _block(problem: Problem, fits: Any, width: int) -> tuple[Any, ...]:
    program = problem.likelihood.program
    return tuple(
        _padded(np.asarray(array)[fits], width, program.types[variable].dtype) if own else array
        for array, own, variable in zip(
            problem.inputs, problem.per_fit, program.inputs, strict=True
        )
    )


def _converted(problem: Problem, inputs: Sequence[Any]) -> tuple[Any, ...]:
    program = problem.likelihood.program
    return tuple(
        np.asarray(array, program.types[variable].dtype) if own else array
        for array, own, variable in zip(inputs, problem.per_fit, program.inputs, strict=True)
    )


def _padded(array: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
    block = aligned_empty((width, *array.shape[1:]), dtype)
    block[: len(array)] = array
    block[len(array) :] = array[0]
    return block


class _Workers:
    """Runs blocks on every core, behind a progress bar that appears if the work is long."""

    def __init__(self, dtype: np.dtype, total: int, progress: bool | None) -> None:
        self.dtype, self.bar = dtype, None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.pool = ThreadPoolExecutor(cores)
        if progress is not False:
            from tqdm import tqdm

            self.bar = tqdm(
                total=total,
                unit="fit",
                unit_scale=True,
                delay=0 if progress else 5,
                leave=bool(progress),
            )

    def __enter__(self) -> "_Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)
        if self.bar is not None:
            self.bar.close()

    def add(self, count: int) -> None:
        if self.bar is not None:
            self.bar.total += count

    def run(self, work: Callable[[np.ndarray], int], indices: np.ndarray, width: int) -> None:
        def scoped(offset: int) -> int:
            with precision.scope(self.dtype):
                return work(indices[offset : offset + width])

        offsets = range(0, len(indices), width)
        # The first block runs here, so that only one thread compiles.
        for mapper, part in ((map, offsets[:1]), (self.pool.map, offsets[1:])):
            for finished in mapper(scoped, part):
                if self.bar is not None:
                    self.bar.update(finished)
