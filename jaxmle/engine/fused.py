"""Run ascents in the compiled loop that holds both the model and the solver."""

import functools
import os

import numpy as np

from jaxmle.engine import compile as policy
from jaxmle.engine import kernels, precision
from jaxmle.engine.blocks import CORES, Blocks, as_slice, padded
from jaxmle.engine.executor import shared_rows
from jaxmle.engine.kernels import BLOCKS_PER_CALL, Ascents, Haste
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import Progress
from jaxmle.ir.program import Values
from jaxmle.solver.arrays import Numeric, take
from jaxmle.solver.ascent import DEFERRED, RUNNING
from jaxmle.solver.records import SolverOptions
from jaxmle.solver.solution import STATUS, Solution, from_rows, row_length

FEW = 8  # lanes of one set of data, which run one after another and not as a block
GPU_WIDTHS = (2**8, 2**14)  # beside the widest; each takes a compilation of its own
MOST_POLLS = 1000
_give_way = getattr(os, "sched_yield", lambda: None)  # in case the fit waits for this core


def ascend_in_blocks(
    blocks: Blocks,
    fits: np.ndarray,
    ascents: Ascents,
    width: int,
    known: Values,
    progress: Progress,
    haste: Haste,
) -> np.ndarray:
    """The rows of the solutions, by the fastest plan. `known` is what has been prepared for it.

    The lanes that blocks leave unfinished in their `haste` are run again, together.
    """
    problem, dtype, size = blocks.problem, blocks.dtype, blocks.problem.layout.size
    executables, plan = problem.executables, problem.executables.fastest
    is_bundled = _suits_bundles(blocks, len(fits), width)
    kernel, per_call = (
        (kernels.ascend_blocks, BLOCKS_PER_CALL) if is_bundled else (kernels.ascend, 1)
    )
    program = executables.kernel(kernel, plan, problem.per_fit, per_call * width)
    is_brief = width == 1 and not known and not is_bundled
    is_brief &= executables.seconds(plan.jets) < policy.STEP_SECONDS / 100
    if is_brief and problem.fits is None and executables.verified:
        executables.small_loop = program
    # Nearly all later work reads one column of every fit.
    rows = np.empty((len(fits), row_length(size)), dtype, order="F")

    def run(lanes: np.ndarray, haste: Haste) -> None:
        haste = haste if len(lanes) > width_for(blocks, 1, width) else Haste.NONE

        def work(some: slice) -> None:
            place = as_slice(lanes[some])
            block = Ascents(*[part[place] for part in ascents]).rows(haste)
            if (count := len(block)) < per_call * width:
                block = padded(block, per_call * width, dtype)
                # A start of NaN ends a spare lane at once.
                block[count:, 0], block[count:, -1] = np.nan, Haste.SPARE
            found = program(blocks.inputs(fits[place], len(block)), known, blocks.spread(block))
            rows[place] = _fetched(found, is_brief)[:count]
            progress.block(count)

        share = width * min(-(-len(lanes) // (width * CORES)), per_call) or width
        blocks.run(work, len(lanes), share, threaded=not is_brief or len(lanes) > FEW)
        if not haste or width == 1:
            return
        # Those that are merely slow go apart from those that need many dampings.
        statuses = rows[as_slice(lanes), STATUS]
        for slow in (lanes[statuses == RUNNING], lanes[statuses == DEFERRED]):
            if (narrower := width_for(blocks, len(slow), width)) == width:
                run(slow, Haste.STRAGGLERS)
            elif len(slow):
                again = fits[slow], take(ascents, slow)
                rows[slow] = ascend_in_blocks(
                    blocks, *again, narrower, known, progress, Haste.DAMPINGS
                )

    run(np.arange(len(fits)), haste)
    return rows


def _suits_bundles(blocks: Blocks, count: int, width: int) -> bool:
    """Whether a call would cost about as much as its block, and so should get several."""
    problem, executables = blocks.problem, blocks.problem.executables
    if not blocks.on_cpu or blocks.devices:
        return False
    if width > 1:
        return kernels.takes_lanewise_steps(problem.layout.size, width)
    is_quick = executables.seconds(executables.fastest.jets) < policy.STEP_SECONDS
    return is_quick and not problem.likelihood.recurs and (problem.fits is not None or count > FEW)


def width_for(blocks: Blocks, count: int, widest: int) -> int:
    """The lanes of a block for so many fits, on all devices together. A CPU's has one width."""
    widths = (some * len(blocks.devices or [None]) for some in GPU_WIDTHS if some >= count)
    return widest if blocks.on_cpu else min([widest, *widths])


def ascend_small(problem: Problem, options: SolverOptions) -> Solution | None:
    """The first ascent of a small single fit whose loop has been fused and verified, or else None.

    It is what a `HostExecutor` would do, less the choices, which take longer than such a fit.
    """
    program, settings = problem.executables.small_loop, problem.settings
    if program is None or settings.devices or problem.likelihood.weighted:
        return None
    tail = _request_tail(options, settings.dtype)
    request = np.concatenate([problem.start, problem.lower, problem.upper, tail], dtype=tail.dtype)
    with precision.scope(settings.dtype):
        rows = _fetched(program(problem.inputs, {}, request[None]), is_brief=True)
    return from_rows(rows[0], len(problem.lower))


@functools.lru_cache(maxsize=16)
def _request_tail(options: SolverOptions, dtype: np.dtype) -> np.ndarray:
    none = np.zeros((1, 0), dtype)
    return Ascents(none, none, none, *shared_rows(options, dtype)).rows()[0]


def _fetched(result: Numeric, is_brief: bool) -> np.ndarray:
    # Sleeping until a small fit is done takes longer than the fit.
    for _ in range(MOST_POLLS if is_brief else 0):
        if result.is_ready():
            break
        _give_way()
    return np.asarray(result)
