"""Start the fit of very many rows from that of a sample of them."""

import functools
from collections.abc import Callable

import numpy as np

from jaxmle.engine.kernels import Ascents
from jaxmle.ir.program import Values
from jaxmle.model.data import aligned_empty
from jaxmle.objective.block_loop import rows_key
from jaxmle.objective.plan import Plan
from jaxmle.solver.records import ASCENT_OPTIONS, SolverOptions
from jaxmle.solver.solution import STEPS, from_rows
from jaxmle.solver.tolerances import SAMPLED_ACCURACY

SAMPLED_ROWS = 12_000  # the fewest in a sample
# Fewer rows are worth sampling if each has many elements, up to this thinning.
SAMPLED_WIDE_ROWS, WIDE_THINNING = 1000, 20
FEWEST_THINNING, MOST_THINNING = 5, 64
SAMPLE_STEPS, FINAL_STEPS = 100, 12
SAME_ERRORS = 2.0  # the factor within which the sample must foretell every error


def thinning_of(plan: Plan) -> int:
    """One row in so many is sampled; 1 unless the data are large, and on a CPU."""
    likelihood, rows = plan.likelihood, max(part.length for part in plan.all_parts)
    fewest = 200 * likelihood.layout.size
    thinning = rows // max(SAMPLED_ROWS, fewest)
    if likelihood.largest >= WIDE_THINNING * SAMPLED_ROWS:
        thinning = max(thinning, min(rows // max(SAMPLED_WIDE_ROWS, fewest), WIDE_THINNING))
    return min(thinning, MOST_THINNING) if plan.on_cpu and thinning >= FEWEST_THINNING else 1


def rows_for_blocks(plan: Plan, prepared: Values, thinning: int) -> Values:
    """The arrays that blocks are cut from. A sample fills only their first blocks.

    So one compiled program serves both. It has a random row from each run of rows, which is fair
    to sorted and to periodic data. A recursion needs every earlier row, so it keeps its first ones.
    """
    found: Values = {}
    for part in (part for part in plan.all_parts if part.block):
        if thinning == 1 or part.carries:
            found |= {rows_key(cut): prepared[whole] for cut, (whole, _) in part.cuts.items()}
            continue
        count = part.blocks(thinning) * part.block
        chosen = _sampled_rows(part.length, count)
        for cut, (whole, axis) in part.cuts.items():
            array = np.asarray(prepared[whole])
            found[rows_key(cut)] = sample = aligned_empty(array.shape, array.dtype)
            sample.swapaxes(0, axis)[:count] = array.swapaxes(0, axis)[chosen]
    return found


@functools.lru_cache(maxsize=4)
def _sampled_rows(length: int, count: int) -> np.ndarray:
    places = np.arange(count) + np.random.default_rng(0).random(count)
    return (places * (length / count)).astype(int)


def by_way_of_sample(
    ascend: Callable[[Ascents, int], np.ndarray], ascents: Ascents, thinning: int
) -> np.ndarray:
    """`ascend(ascents, 1)` for one lane, where the second argument thins the rows.

    A sample can miss a faint feature and lead elsewhere. So its maximum counts only if all the
    rows have one like it; if not, the fit starts again from the user's start.
    """
    options, size = SolverOptions(*ascents.options[0].tolist()), ascents.x0.shape[1]

    def changed(**changes: float) -> Ascents:
        table = [options._replace(**changes)[:ASCENT_OPTIONS]]  # type: ignore[arg-type]
        return ascents._replace(options=np.array(table, ascents.x0.dtype))

    if options.max_steps >= SAMPLE_STEPS + FINAL_STEPS and not options.exact_steps:
        # The sample's own errors are the root of the thinning, in units of the final ones.
        first = ascend(changed(max_steps=SAMPLE_STEPS, decrement=thinning**0.5 / 2), thinning)
        rough = from_rows(first[0], size)
        if rough.ok:
            accuracy = max(options.accuracy, SAMPLED_ACCURACY)
            onward = changed(
                max_steps=FINAL_STEPS, accuracy=accuracy, exact_steps=FINAL_STEPS, radius=1e3
            )
            rows = ascend(onward._replace(x0=rough.x[None]), 1)
            end = from_rows(rows[0], size)
            variances, foretold = end.covariance.diagonal(), rough.covariance.diagonal()
            most = SAME_ERRORS**2
            if end.ok and ((variances <= most * foretold) & (foretold <= most * variances)).all():
                rows[:, STEPS] += rough.steps
                return rows
    return ascend(ascents, 1)
