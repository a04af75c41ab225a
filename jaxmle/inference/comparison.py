"""Compare fits of the same data by information criteria."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.display import summary
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.objective.objective import Objective

if TYPE_CHECKING:
    import pandas

Fitted = tuple[Problem, Record]
COUNT_SLACK = 1e-6  # for the rounding in a sum of frequencies


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(summary.Printable):
    """Arrays with one element per fit, in the order given. A lower criterion is better."""

    names: tuple[str, ...]
    parameters: np.ndarray  # the number of free ones
    loglik: np.ndarray
    aic: np.ndarray
    aicc: np.ndarray  # AIC with the correction for small samples
    bic: np.ndarray
    weights: np.ndarray  # Akaike's, from AIC; they add up to 1

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas data frame with a row per fit."""
        import pandas

        columns = dataclasses.asdict(self)
        return pandas.DataFrame(columns, index=list(columns.pop("names")))

    def _summary(self) -> summary.Summary:
        columns = zip(
            self.names,
            self.parameters,
            self.loglik,
            self.aic,
            self.aicc,
            self.bic,
            self.weights,
            strict=True,
        )
        rows = [
            [name, str(size), *(f"{v:.2f}" for v in scores), f"{weight:.3f}"]
            for name, size, *scores, weight in columns
        ]
        header = ["model", "parameters", "W", "AIC", "AICc", "BIC", "weight"]
        return summary.Summary(
            f"Best by AIC: {self.names[self.aic.argmin()]}", "", [], [header, *rows]
        )


def compare(records: Mapping[str, Record], attached: Sequence[Fitted]) -> Comparison:
    """The table for some fits, of which the `attached` ones still have their data."""
    require_same_data(attached, "compare()")
    size = np.array([record.layout.size for record in records.values()])
    loglik, counts = np.array(
        [(record.solution.loglik, record.observations) for record in records.values()], float
    ).T
    if len(attached) < len(records) and np.ptp(counts) > COUNT_SLACK:
        raise ValueError(
            f"compare() needs fits of the same data, but one has {counts.min():g} observations "
            f"and another {counts.max():g}. If the data are the same, attach() them first."
        )
    # The data are the same, so all get one n, even if a model splits a row into several values.
    count = np.fmin.reduce(counts)
    aic, bic = 2 * size - 2 * loglik, np.log(np.maximum(count, 1)) * size - 2 * loglik
    with np.errstate(all="ignore"):
        aicc = aic + np.where(count <= size + 1, np.inf, 2 * size * (size + 1) / (count - size - 1))
    odds = np.exp((aic.min() - aic) / 2)
    return Comparison(tuple(records), size, loglik, aic, aicc, bic, odds / odds.sum())


def require_same_data(fits: Sequence[Fitted], call: str) -> None:
    """The observed values must be equal; for bare log-densities, the columns that both read."""
    if any(problem.likelihood.weighted for problem, _ in fits):
        raise ValueError(f"{call} cannot use fits with `weights`: their W is no log-likelihood.")
    for other in fits[1:]:
        if difference := _difference(fits[0], other):
            raise ValueError(f"{call} needs fits of the same data, but {difference}.")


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
