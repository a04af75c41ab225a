"""Run ascents in the compiled loop that holds both the model and the solver."""

import functools
import os

import numpy as np

from jaxmle.engine import compile as policy
from jaxmle.engine import kernels, precision
from jaxmle.engine.blocks import CORES, Blocks, as_slice
from jaxmle.engine.executor import shared_rows
from jaxmle.engine.kernels import Ascents, Haste
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import Progress
from jaxmle.ir.program import Values
from jaxmle.model.data import aligned_empty
from jaxmle.solver.arrays import Numeric, take
from jaxmle.solver.ascent import DEFERRED, RUNNING
from jaxmle.solver.records import SolverOptions
from jaxmle.solver.solution import STATUS, Solution, from_rows, row_length

FEW = 8  # lanes of one set of data, which run one after another and not as a block
GPU_WIDTHS = (2**8, 2**14)  # beside the widest; each takes a compilation of its own
# On a CPU, a call of a lanewise program costs as much as a block or two, because XLA allocates a
# buffer for each operation. So it gets about this many lanes, in a number of blocks within limits.
LANES_PER_CALL = 2**13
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
    is_bundled = _suits_bundles(blocks, width)
    kernel = kernels.ascend_blocks if is_bundled else kernels.ascend
    per_call = _blocks_per_call(width) if is_bundled else 1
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
            part, count = Ascents(*[field[place] for field in ascents]), len(lanes[some])
            block = _requests(part, haste, per_call * width, dtype)
            inputs = blocks.inputs(fits[place], len(block), idle=True)
            if is_bundled:
                found = program(inputs, known, block.T.reshape(-1, per_call, width))
                rows[place] = np.asarray(found).reshape(-1, len(block)).T[:count]
            else:
                found = program(inputs, known, blocks.spread(block))
                rows[place] = _fetched(found, is_brief)[:count]
            progress.block(count)

        # Every core gets the same number of calls, and every call about the same number of blocks.
        calls = CORES * -(-len(lanes) // (width * per_call * CORES))
        share = width * -(-len(lanes) // (width * calls)) if calls else width
        blocks.run(plan, work, len(lanes), share, threaded=not is_brief or len(lanes) > FEW)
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


def _requests(ascents: Ascents, haste: Haste, lanes: int, dtype: np.dtype) -> np.ndarray:
    """`Ascents.rows`, with spare lanes to make up so many. In memory they go column by column."""
    count, size = ascents.x0.shape
    block = aligned_empty((kernels.lengths(kernels.ascend, size)[0], lanes), dtype).T
    np.concatenate(ascents, axis=1, out=block[:count, :-1])
    block[:count, -1], block[count:] = haste, block[0]
    # A start of NaN ends a spare lane at once.
    block[count:, 0], block[count:, -1] = np.nan, Haste.SPARE
    return block


def _blocks_per_call(width: int) -> int:
    fewest, most = kernels.FEWEST_BLOCKS, kernels.MOST_BLOCKS
    return fewest if width == 1 else min(max(LANES_PER_CALL // width, fewest), most)


def _suits_bundles(blocks: Blocks, width: int) -> bool:
    """Whether a call would cost about as much as its block, and so should get several."""
    problem, executables = blocks.problem, blocks.problem.executables
    if not blocks.on_cpu or blocks.devices:
        return False
    if width > 1:
        return kernels.takes_lanewise_steps(problem.layout.size, width)
    jets = executables.fastest.jets
    is_quick = executables.seconds(jets) < policy.STEP_SECONDS and not problem.likelihood.recurs
    # Where a lane is a block anyway, one program serves any number of them.
    return is_quick and (problem.fits is not None or executables.width(blocks.dtype, jets) == 1)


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
