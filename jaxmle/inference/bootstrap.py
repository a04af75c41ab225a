"""The bootstrap: draw the independent units again, with replacement.

Where a row's log-density reads that row alone, a resample is a random frequency for each row, so
that all resamples share the data. Where it reads a statistic, such as a mean, the columns
themselves are resampled. A histogram's events are drawn again, and a constraint is moved as a new
measurement would move it.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.distributions.discrete import Counts
from jaxmle.engine import evaluate, precision
from jaxmle.engine.build import update_problem
from jaxmle.engine.coupling import Coupling, coupling, require_own_rows
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.inference.prediction import FittedTerm
from jaxmle.inference.simulation import chunks
from jaxmle.model.binding import COPIES, FREQUENCIES, arrays_of
from jaxmle.model.data import Each
from jaxmle.model.roles import Role
from jaxmle.model.samples import Member, Sample, connected, same_rows
from jaxmle.model.terms import Observed, constraint
from jaxmle.model.weighting import describe
from jaxmle.objective import information
from jaxmle.solver.solution import Solution

TILT = "(tilt)"
Generator = np.random.Generator


def resampled_problems(
    problem: Problem, solution: Solution, count: int, seed: int
) -> Iterator[Problem]:
    """Batches of `count` resamples in all, each started at the fitted values."""
    problem.likelihood.structure.refuse_latent("bootstrap()", " Use toys().")
    groups, rng = chunks(problem, count, seed), np.random.default_rng(seed)
    units, best = problem.likelihood.structure.units, np.asarray(solution.x)
    units.require_known("The bootstrap")
    require_own_rows(problem, "The bootstrap")
    new_columns = _needs_new_columns(problem, units.samples)
    histograms = [FittedTerm(problem, solution, term) for term in units.having(Role.EVENTS)]
    root, layout = _root_of_constraints(problem, solution), problem.layout

    def changed(terms: Terms, arguments: dict[str, jax.Array]) -> Terms:
        for fitted in histograms:
            name = fitted.term.name
            terms[name] = Observed(arguments[f"(counts {name})"], terms[name].distribution)
        if root is not None:
            leaves = arrays_of([arguments[name] for name, _ in layout.structures])
            shift = layout.pack(leaves, best.dtype) - best
            terms[TILT] = constraint(jnp.vdot(arguments[TILT], shift))
        return terms

    for seeds in groups:
        parts = _with_new_columns(problem, best, len(seeds), rng) if new_columns else [problem]
        for part in parts:
            size = part.fits or len(seeds)
            data = {} if new_columns else _frequencies(problem, size, rng)
            for fitted in histograms:
                data[f"(counts {fitted.term.name})"] = Each(_events(fitted, size, rng))
            if root is not None:
                data[TILT] = Each(rng.standard_normal((size, len(root))) @ root)
            yield derive_problem(part, best, changed, data, batch=True) if data else part


def _needs_new_columns(problem: Problem, samples: Sequence[Sample]) -> bool:
    """Whether frequencies would leave a statistic of the data as it is."""
    structure = problem.likelihood.structure
    members = [member for sample in samples for member in sample.members]
    found = [coupling(problem, member) for member in members]
    for member, kind in zip(members, found, strict=True):
        # Covariates that are linked by their order, as in a convolution, are a fixed design.
        if kind is Coupling.ORDER and not structure.row_links(member).conditional:
            raise _cannot_resample(member, "depend on the order or the layout of the data")
    if Coupling.STATISTIC not in found:
        return False
    for member, kind in zip(members, found, strict=True):
        if structure.row_links(member).closed_over:
            raise _cannot_resample(
                member, "come partly from an array that the model closes over; move it into `data`"
            )
        is_whole = member.table is not None and member.span == range(member.table)
        if kind is Coupling.ORDER or not is_whole or member.frequencies is not None:
            raise _cannot_resample(member, "use a statistic, and are not whole rows of the data")
        if len(member.shape) > 1:
            raise _cannot_resample(member, "are single elements of a table; flatten the data")
    return True


def _cannot_resample(member: Member, cause: str) -> ValueError:
    return ValueError(
        f"The bootstrap cannot resample {describe(member.term)}, because its rows {cause}. "
        "Otherwise use toys(), or resample the data yourself and use fit_batch."
    )


def _frequencies(problem: Problem, count: int, rng: Generator) -> dict[str, object]:
    """How often each row is in each resample, as entries of the data."""
    frequencies: dict[str | None, Each] = {}
    copies: dict[str | None, Each] = {}
    for sample in _independent(problem):
        numbers, size = sample.units(problem.inputs)
        given = [_given_frequencies(problem, member) for member in sample.members]
        usual = np.zeros(size)
        for own, times in zip(numbers, given, strict=True):
            usual[own] = 1 if sample.is_clustered else times.reshape(*own.shape, -1).mean(axis=-1)
        drawn = _draw(usual, sample.has_fixed_size, count, rng)
        for member, own, times in zip(sample.members, numbers, given, strict=True):
            rows = drawn[:, own]
            if sample.is_clustered:
                copies[member.term.name] = Each(rows)
                rows = rows.reshape(rows.shape + (1,) * (times.ndim - own.ndim)) * times
            frequencies[member.term.name] = Each(rows)
    return {name: found for name, found in ((FREQUENCIES, frequencies), (COPIES, copies)) if found}


def _independent(problem: Problem) -> Iterator[Sample]:
    """The samples, split where their labels or frequencies show that they have no common unit."""
    for sample in problem.likelihood.structure.units.samples:
        if sample.is_clustered:
            numbers = sample.units(problem.inputs)[0]
            pairs = connected(
                list(zip(sample.members, numbers, strict=True)),
                lambda one, other: bool(np.isin(one[1], other[1]).any()),
            )
            groups = [[member for member, _ in group] for group in pairs]
        elif all(member.frequencies is None for member in sample.members):
            groups = [list(sample.members)]
        else:
            flags = same_rows(sample.frequencies(problem.inputs, problem.per_fit))[..., 0]
            groups = [[sample.members[j] for j in np.flatnonzero(row)] for row in flags]
        yield from (Sample(tuple(group)) for group in groups if group)


def _given_frequencies(problem: Problem, member: Member) -> np.ndarray:
    """With at least the axes of the member's shape."""
    ones = np.ones(member.shape)
    if member.frequencies is None:
        return ones
    given = np.asarray(problem.inputs[member.frequencies])
    return given if given.ndim >= ones.ndim else (ones.T * given.T).T


def _draw(usual: np.ndarray, fixed_size: bool, count: int, rng: Generator) -> np.ndarray:
    """How often each unit is drawn, in `count` resamples of units that occurred `usual` times."""
    if not fixed_size:
        return rng.poisson(usual, (count, len(usual)))
    if np.any(usual != 1):
        return rng.multinomial(max(round(usual.sum()), 1), usual / (usual.sum() or 1), count)
    # Picking is several times quicker than a multinomial draw.
    picks = rng.integers(len(usual), size=(count, len(usual)))
    picks += len(usual) * np.arange(count)[:, None]
    return np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)


def _with_new_columns(
    problem: Problem, best: np.ndarray, count: int, rng: Generator
) -> Iterator[Problem]:
    """Resamples of the data itself, in a batch for each number of rows that occurs."""
    structure = problem.likelihood.structure
    resamples: list[dict[int, np.ndarray]] = [{} for _ in range(count)]  # inputs, by position
    for sample in _independent(problem):
        numbers, size = sample.units(problem.inputs)
        usual = np.isin(np.arange(size), np.concatenate(numbers)).astype(float)
        drawn, taken = _draw(usual, sample.has_fixed_size, count, rng), set(resamples[0])
        for member, own in zip(sample.members, numbers, strict=True):
            positions = {
                *structure.row_links(member).data,
                *structure.factor_positions(member.term),
            }
            if positions & taken:
                raise _cannot_resample(member, "share a column with a sample of other clusters")
            for resample, times in zip(resamples, drawn[:, own], strict=True):
                index = np.repeat(np.arange(len(own)), times)
                resample |= {i: np.asarray(problem.inputs[i])[index] for i in positions}
                if member.labels is not None:  # each copy of a cluster is a cluster of its own
                    copy = np.arange(len(index)) - np.searchsorted(index, index)
                    resample[member.labels] = own[index] + size * copy

    by_shape: dict[tuple[int, ...], list[dict[int, np.ndarray]]] = {}
    for resample in resamples:
        by_shape.setdefault(tuple(map(len, resample.values())), []).append(resample)
    batch = problem._replace(settings=problem.settings._replace(batch=True))
    for lengths, alike in by_shape.items():
        if all(lengths):  # an Extended sample may come out empty, and then has no fit
            stacked = {i: Each(np.stack([one[i] for one in alike])) for i in alike[0]}
            yield update_problem(batch, best, problem.entries_with(stacked), None, None)


def _events(fitted: FittedTerm, count: int, rng: Generator) -> np.ndarray:
    """The counts of a histogram, after its events are resampled."""
    histogram: Counts = fitted.distribution
    counts = fitted.value
    if axes := histogram.total_axes:
        table = counts.reshape(-1, np.prod([counts.shape[axis] for axis in axes]))
        totals = table.sum(axis=1, keepdims=True)
        shares = table / np.where(totals > 0, totals, 1)
        drawn = rng.multinomial(totals[:, 0].round().astype(int), shares, (count, len(table)))
        return drawn.reshape(count, *counts.shape)
    with precision.scope(fitted.problem.settings.dtype):
        extra = np.asarray(information.extra_variance(histogram))
    uncertain = (extra > 0) & (counts > 0)
    shape = np.where(uncertain, counts, 1) ** 2 / np.where(uncertain, extra, 1)
    factors = np.where(uncertain, rng.gamma(shape, 1 / shape, (count, *counts.shape)), 1)
    return rng.poisson(counts * factors)


def _root_of_constraints(problem: Problem, solution: Solution) -> np.ndarray | None:
    """R with RᵀR the constraints' information: measuring them again would tilt W by so much."""
    if not problem.likelihood.structure.units.having(Role.CONSTRAINT):
        return None
    scales = np.where(np.asarray(solution.errors) > 0, solution.errors, 1)
    matrix = evaluate.call(problem, information.of_constraints, solution.x, np.diag(scales))
    values, vectors = np.linalg.eigh(matrix)
    return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T / scales
