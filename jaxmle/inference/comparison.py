"""Compare fits of the same data by information criteria."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.display import summary
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.inference.simulation import observed_terms
from jaxmle.model.binding import FREQUENCIES
from jaxmle.objective.objective import Objective

Fitted = tuple[Problem, Record]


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

    def to_frame(self) -> Any:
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


def compare(fits: Mapping[str, Record]) -> Comparison:
    size, loglik, aic, bic, count = np.array(
        [
            (e.layout.size, e.solution.loglik, e.aic(), e.bic(), e.observations)
            for e in fits.values()
        ],
        float,
    ).T
    with np.errstate(all="ignore"):
        aicc = aic + np.where(count <= size + 1, np.inf, 2 * size * (size + 1) / (count - size - 1))
    odds = np.exp((aic.min() - aic) / 2)
    return Comparison(tuple(fits), size.astype(int), loglik, aic, aicc, bic, odds / odds.sum())


def require_same_data(fits: Sequence[Fitted], call: str) -> None:
    """The observed values must be equal; for bare log-densities, the columns that both read."""
    if any(problem.likelihood.weighted for problem, _ in fits):
        raise ValueError(f"{call} cannot use fits with `weights`: their W is no log-likelihood.")
    for other in fits[1:]:
        if difference := _difference(fits[0], other):
            raise ValueError(f"{call} needs fits of the same data, but {difference}.")


def _difference(*pair: Fitted) -> str:
    counts = [float(estimates.observations) for _, estimates in pair]
    if abs(counts[0] - counts[1]) > 1e-6:
        return f"one has {counts[0]:g} observations and another {counts[1]:g}"
    first, second = (_columns(problem) for problem, _ in pair)
    shared = [
        label for label in first if label in second and first[label].shape == second[label].shape
    ]
    if all(
        term.family or not term.observations
        for problem, _ in pair
        for term in problem.likelihood.terms
    ):
        values = [
            np.sort(evaluate.call(problem, _values, estimates.solution.x))
            for problem, estimates in pair
        ]
        if values[0].shape != values[1].shape or not np.allclose(
            values[0], values[1], rtol=1e-12, atol=0, equal_nan=True
        ):
            return "their observed values differ"
        shared = [label for label in shared if label.startswith(FREQUENCIES)]
    elif (
        first and second and not any(_equal(a, b) for a in first.values() for b in second.values())
    ):
        return "they have no column in common"
    return next(
        (f"their {label!r} differs" for label in shared if not _equal(first[label], second[label])),
        "",
    )


def _equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)


def _columns(problem: Problem) -> dict[str, np.ndarray]:
    pairs = list(zip(problem.likelihood.traced.slots, problem.inputs, strict=False))[
        len(problem.layout.slots) :
    ]
    return {slot.label: np.asarray(array) for slot, array in pairs}


def _values(objective: Objective, x: Any) -> Any:
    return jnp.concatenate(
        [jnp.ravel(objective.observed(x, term)[0]) for term in observed_terms(objective.likelihood)]
    )
