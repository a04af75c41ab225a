"""The likelihood-ratio test for each fit of a batch, and under a transform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import evaluate, precision
from jaxmle.engine.compile import Executables
from jaxmle.engine.kernels import Inputs, PerFit
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Fits, Ragged, merged, one_of
from jaxmle.engine.record import Record
from jaxmle.engine.traced_executor import each_fit, in_memory
from jaxmle.inference import nesting, ratio
from jaxmle.inference.embedding import ByRows, ByValues, Given, Place, Targets
from jaxmle.inference.ratio import Ratio
from jaxmle.inference.same_data import Sourced, require_same_batches, require_same_shape
from jaxmle.inference.simulation import Simulate
from jaxmle.solver.arrays import Numeric, lenient_promotion, put, select, take

MOST_REFUSALS = 3  # if so many fits are refused before any is tested, the fault is the models'
MOST_ELEMENTS = 2**22  # of the derivatives of the null's rows that are held at one time


def likelihood_ratio(
    null: Sourced, alternative: Sourced, toys: int | None, seed: int, simulate: Simulate | None
) -> Ratio:
    """The test of `jm.likelihood_ratio`, for any fits."""
    records = null[1], alternative[1]
    require_same_shape(records, "likelihood_ratio()")
    is_plain = all(isinstance(record.solution.x, np.ndarray) for record in records)
    if precision.under_transform() and not is_plain:
        if toys is not None:
            raise TypeError("likelihood_ratio() cannot draw toys under jit, vmap or grad.")
        with lenient_promotion():
            return _traced(null, alternative)

    def single(*pair: Sourced) -> Ratio:
        small, large = ((source, record) for source, record in pair if isinstance(source, Problem))
        return ratio.likelihood_ratio(small, large, toys, seed, simulate)

    # Fits that were made before a transform are constants in it.
    with jax.core.eval_context():
        if records[0].shape:
            return _for_batch(null, alternative, single, by_toys=toys is not None)
        return single(null, alternative)


def _for_batch(
    null: Sourced, alternative: Sourced, single: Callable[..., Ratio], by_toys: bool
) -> Ratio:
    """A fit that the batch's search does not settle, or that needs toys, is tested by itself."""
    small, large = (jax.tree.map(np.asarray, record) for _, record in (null, alternative))
    sources = null[0], alternative[0]
    usable = large.solution.ok & (small.solution.ok | ratio.is_only_idle(small.solution))
    require_same_batches([null, alternative], usable, "likelihood_ratio()")
    dof = ratio.degrees_of_freedom(sources, np.count_nonzero(small.solution.direction, axis=-1))
    statistic = np.where(usable, ratio.gain(small.solution, large.solution), np.nan)
    wanted = np.isfinite(statistic) & small.solution.ok & (not by_toys)

    place = Place(np.zeros_like(wanted), np.zeros(len(wanted), int), np.zeros_like(wanted))
    if wanted.any():
        place = _places(*sources, small, large, wanted)
    plain = wanted & place.found & ~place.flat & (place.on_bound < 2)
    tested = ratio.asymptotic(statistic, large.layout.size - small.layout.size, place.on_bound > 0)
    columns = np.where(plain, [statistic, *tested], np.nan)
    sides = np.unique(place.on_bound[plain] > 0)
    methods = [ratio.reference(large.layout.size - small.layout.size, side) for side in sides]

    # If every alternative is below its null, the test of one says so.
    alone = np.isfinite(statistic) & ~plain if np.isfinite(statistic).any() else usable
    refusals = []
    for i in np.flatnonzero(alone).tolist():
        pair = zip(sources, (small, large), strict=True)
        try:
            one = single(*((one_of(source, i), record.take(i)) for source, record in pair))
        except ValueError as error:
            refusals.append(error)
            if not methods and len(refusals) >= min(MOST_REFUSALS, alone.sum()):
                raise refusals[0] from None
            continue
        columns[:, i] = one.statistic, one.pvalue, one.significance
        methods.append(one.method)
    dofs = np.unique(dof[usable]) if usable.any() else [large.layout.size - small.layout.size]
    method = ", or ".join(dict.fromkeys(methods)) or "nothing"
    statistic, pvalue, sigma = columns
    return Ratio(statistic, int(dofs[0]) if len(dofs) == 1 else dof, pvalue, sigma, method)


def _places(
    null: Problem | Ragged,
    alternative: Problem | Ragged,
    small: Record,
    large: Record,
    wanted: np.ndarray,
) -> Place:
    by_values = ByValues.between(small.layout, large.layout)

    def search(fits: Fits, problem: Problem) -> Place:
        given = Given.of(small.take(fits), large.solution.take(fits), problem)
        place = evaluate.call_each(problem, by_values, *given)
        left = np.flatnonzero(wanted[fits] & ~place.found)
        if not len(left):
            return place
        positions = np.arange(len(wanted))[fits]
        rows = nesting.Rows(_have_several_terms(null, alternative))
        size = problem.likelihood.largest * problem.layout.size
        groups = [(positions, null)] if isinstance(null, Problem) else null.groups
        for theirs, other in groups:
            common = left[np.isin(positions[left], theirs)]
            step = max(MOST_ELEMENTS // size, 1)
            for some in (common[i : i + step] for i in range(0, len(common), step)):
                own = other.take(np.searchsorted(theirs, positions[some]))
                targets = evaluate.call_each(own, Targets(rows), small.solution.x[positions[some]])
                arrays = *targets, *take(given, some)
                put(place, some, evaluate.call_each(problem.take(some), ByRows(rows), *arrays))
        return place

    return merged(alternative, search)


def _have_several_terms(*sources: Problem | Ragged) -> bool:
    return any(len(ratio.likelihood_of(source).terms) > 1 for source in sources)


def _traced(null: Sourced, alternative: Sourced) -> Ratio:
    """Nothing can be raised for the numbers, so what a plain call refuses is NaN."""
    (inner, small), (source, large) = null, alternative
    dof = int(ratio.degrees_of_freedom((inner, source), 0))
    by_values = ByValues.between(small.layout, large.layout)
    # A null that only fixes parameters is found by its values.
    is_other = ratio.likelihood_of(inner).traced != ratio.likelihood_of(source).traced

    def search(fits: Fits, problem: Problem) -> Place:
        own = small if fits is ... else small.take(fits)
        given = Given.of(own, take(large.solution, fits), problem)
        place = _call(problem, by_values, *given)
        if is_other and isinstance(inner, Problem) and fits is ...:
            rows = nesting.Rows(_have_several_terms(inner, source))
            targets = _call(inner, Targets(rows), own.solution.x)
            place = select(place.found, place, _call(problem, ByRows(rows), *targets, *given))
        return place

    place = merged(source, search)
    statistic = ratio.gain(small.solution, large.solution)
    known = small.solution.ok & large.solution.ok & place.found & ~jnp.isnan(statistic)
    statistic = jnp.where(known, statistic, 0)
    plain = known & ~place.flat & (place.on_bound < 2)
    pvalue, sigma = (
        jnp.where(plain, part, np.nan)
        for part in ratio.asymptotic(statistic, dof, place.on_bound > 0)
    )
    method = f"χ²({dof}), or if the null is on a bound, its equal mixture with χ²({dof - 1})"
    return Ratio(jnp.where(known, statistic, np.nan), dof, pvalue, sigma, method)


def _call[Tree](problem: Problem, function: Callable[..., Tree], *arrays: Numeric) -> Tree:
    """`evaluate.call` or `call_each` in the caller's program. No derivative passes."""
    per_fit = None if problem.fits is None else problem.per_fit
    program = problem.executables.nested(_for_each, function, per_fit)
    return program(*lax.stop_gradient((in_memory(problem.inputs), *map(jnp.asarray, arrays))))


def _for_each[Tree](
    executables: Executables,
    function: Callable[..., Tree],
    per_fit: PerFit | None,
    inputs: Inputs,
    *arrays: Array,
) -> Tree:
    one = functools.partial(evaluate.with_objective, executables.plain, function)
    return one(inputs, *arrays) if per_fit is None else each_fit(one, per_fit, inputs, *arrays)
