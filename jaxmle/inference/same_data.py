"""Check that fits, or batches, are of the same data."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged, Uneven, one_of
from jaxmle.engine.record import Record
from jaxmle.model.data import Each
from jaxmle.model.likelihood import Likelihood
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric

Fitted = tuple[Problem, Record]
Sourced = tuple[Problem | Ragged, Record]  # one fit or a batch
COUNT_SLACK = 1e-6  # for the rounding in a sum of frequencies
SUSPECTS = 3  # of the fits whose columns differ, so many are looked at in full
ELEMENTS = 2**18  # of a column that are read at one time


def require_same_shape(records: Sequence[Record], call: str) -> None:
    """Refuse a batch beside a single fit, or beside a batch of another size."""
    if len(shapes := dict.fromkeys(record.shape for record in records)) > 1:
        kinds = (f"a batch of {shape[0]:,}" if shape else "a single fit" for shape in shapes)
        raise ValueError(
            f"{call} needs single fits, or batches of one size, but got {' and '.join(kinds)}."
        )


def require_same_batches(batches: Sequence[Sourced], usable: np.ndarray, call: str) -> None:
    """Checksums of the columns show which fits may differ, and `require_same_data` decides."""
    if not usable.any() or not batches:
        return
    first, differing = int(usable.argmax()), np.zeros_like(usable)
    ours, counts = _checksums(batches[0][0]), np.asarray(batches[0][1].observations)
    for source, record in batches[1:]:
        differing |= np.abs(np.asarray(record.observations) - counts) > COUNT_SLACK
        for label, theirs in _checksums(source).items():
            for name, own in ours.items():
                same = np.isclose(own, theirs, rtol=1e-9, atol=0)
                differing |= ~same & (name == label or same[usable].mean() >= 0.5)
    for i in dict.fromkeys([first, *np.flatnonzero(differing & usable)[:SUSPECTS].tolist()]):
        fits = [(one_of(source, i), record.take(i)) for source, record in batches]
        require_same_data(fits, call, f" in fit {i}")


def _checksums(source: Problem | Ragged) -> dict[str, np.ndarray]:
    """For each column that differs per fit, a number for each fit that ignores the rows' order."""
    if isinstance(source, Problem):
        columns = source.likelihood.structure.columns.values()
        own = (c for c in columns if c.label and source.per_fit[c.position])
        return {str(c.label): _sums(source.inputs[c.position]) for c in own}
    found = {}
    for name, entry in source.data.items():
        if isinstance(entry, Each) and not isinstance(entry.values, dict):
            found[name] = _sums(entry.values)
        elif isinstance(entry, Uneven):
            rows, pairs = _sums(entry.values), zip(entry.starts, entry.lengths, strict=True)
            found[name] = np.array([rows[start : start + length].sum() for start, length in pairs])
    return found


def _sums(array: Numeric) -> np.ndarray:
    step = max(ELEMENTS * len(array) // array.size, 1)
    blocks = (np.asarray(array[i : i + step]) for i in range(0, len(array), step))
    roots = (np.cbrt(np.real(block).astype(float)).reshape(len(block), -1) for block in blocks)
    return np.concatenate([np.nansum(block, axis=1) for block in roots])


def require_unweighted(likelihoods: Sequence[Likelihood], call: str) -> None:
    """Refuse fits whose heights cannot be compared."""
    if any(likelihood.weighted for likelihood in likelihoods):
        raise ValueError(f"{call} cannot use fits with `weights`: their W is no log-likelihood.")


def require_same_data(fits: Sequence[Fitted], call: str, where: str = "") -> None:
    """The observed values must be equal; for bare log-densities, the columns that both read."""
    require_unweighted([problem.likelihood for problem, _ in fits], call)
    for other in fits[1:]:
        if difference := _difference(fits[0], other):
            if fits[0][1].maximised_out or other[1].maximised_out:
                raise ValueError(
                    f"{call} cannot tell whether the `shared` fits of two batches have the same "
                    "data. Make the null with fits.shared.refit(fixed=...), or compare their `aic`."
                )
            raise ValueError(f"{call} needs fits of the same data, but {difference}{where}.")


def _difference(*pair: Fitted) -> str:
    """How the data of two fits differ, if they do."""
    problems = [problem for problem, _ in pair]
    counts = [float(record.observations) for _, record in pair]
    unequal = f"one has {counts[0]:g} observations and another {counts[1]:g}"
    unequal *= abs(counts[0] - counts[1]) > COUNT_SLACK
    terms = [[t for t in problem.likelihood.terms if t.observations] for problem in problems]
    first, second = map(_frequencies, problems)
    if first != second:
        return unequal or "their `frequencies` differ"
    if all(term.family for own in terms for term in own):
        one, other = (np.sort(evaluate.call(p, _values, r.solution.x)) for p, r in pair)
        same = one.shape == other.shape and np.allclose(one, other, 1e-12, 0, equal_nan=True)
        return "" if same else unequal or "their observed values differ"

    elements = {sum(term.observations for term in own) for own in terms}
    if unequal and len(elements) > 1:
        return unequal
    ours, theirs = map(_columns, problems)
    if ours and theirs and not any(_equal(a, b) for a in ours.values() for b in theirs.values()):
        return "they have no column in common"
    differing = (
        label
        for label, column in ours.items()
        if label in theirs and column.shape == theirs[label].shape
        if not _equal(column, theirs[label])
    )
    return next((f"their {label!r} differs" for label in differing), "")


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)


def _columns(problem: Problem) -> dict[str, np.ndarray]:
    columns = problem.likelihood.structure.columns.values()
    return {c.label: np.asarray(problem.inputs[c.position]) for c in columns if c.label}


def _frequencies(problem: Problem) -> set[bytes]:
    """The distinct arrays of frequencies, whichever terms they are for."""
    positions = map(problem.likelihood.structure.position_of_frequencies, problem.likelihood.terms)
    arrays = (np.asarray(problem.inputs[i], float) for i in positions if i is not None)
    return {array.tobytes() for array in arrays if np.any(array != 1)}


def _values(objective: Objective, x: jax.Array) -> jax.Array:
    terms = objective.likelihood.structure.observed_terms
    return jnp.concatenate([jnp.ravel(objective.observed(x, term)[0]) for term in terms])
