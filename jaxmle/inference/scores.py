"""A check of bare log-densities: whether the scores scatter as the curvature implies.

Printing a fit runs it, so the compiled program only returns the rows, and the scores are their
central differences.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.inference import residuals
from jaxmle.inference.goodness import MOST_CHEAP
from jaxmle.model.roles import Role
from jaxmle.model.samples import Sample
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution

Rows = dict[str | None, np.ndarray]  # by the name of their term

STEP = 0.1  # errors. Each row is nearly linear over that, even in float32.
# A ratio of variances is remarked on if its logarithm exceeds both this, which puts an error off by
# 40%, and so many of its own standard errors.
NOTABLE, SIGMAS = 0.7, 5
ROWS_PER_PARAMETER = 10  # with fewer, the fit itself takes much of the scatter out of the scores


def score_mismatch(problem: Problem, solution: Solution) -> str:
    """A remark for the summary of one fit if its scores scatter unlike its curvature, or ""."""
    likelihood, structure = problem.likelihood, problem.likelihood.structure
    size = problem.layout.size
    if problem.settings.covariance == "sandwich" or likelihood.weighted:
        return ""
    if not any(term.family is None and structure.has_rows(term) for term in structure.terms):
        return ""
    if any(map(structure.is_unknown, structure.terms)) or likelihood.largest * size > MOST_CHEAP:
        return ""
    with np.errstate(all="ignore"):
        ratio, fourth = _moments(problem, solution)
        # The fourth moment says how many units the ratio rests on, and so how far it may stray.
        clear = np.abs(np.log(ratio)) > np.maximum(NOTABLE, SIGMAS * np.sqrt(fourth) / ratio)
    units = structure.units.count(problem.inputs, problem.per_fit)
    clear &= (ratio > 1) | (units > ROWS_PER_PARAMETER * size)
    if not clear.any():
        return ""
    worst = np.abs(np.log(np.where(clear, ratio, 1))).argmax()
    return (
        f"The scores of the rows scatter {np.sqrt(ratio[worst]):.2g} times as widely as the "
        f"curvature implies, for {problem.layout.names[worst]}. That is a mismatch between model "
        "and data, so the errors should not be trusted; covariance='sandwich' gives errors that "
        "allow for it."
    )


def _moments(problem: Problem, solution: Solution) -> np.ndarray:
    """The sums of the squares and of the fourth powers of the units' scores, for each parameter.

    Each is taken along the line on which the other parameters follow that one, in its errors, so
    the squares should add up to 1. A constraint or a histogram brings its curvature instead.
    """
    structure, x, errors = problem.likelihood.structure, solution.x, np.asarray(solution.errors)
    terms = [term for term in structure.terms if term.observations]
    others = [t.name for t in terms if structure.units.role(t) in (Role.CONSTRAINT, Role.EVENTS)]
    steps = STEP * np.nan_to_num(np.asarray(solution.covariance) / errors[:, None])

    def rows_at(x: np.ndarray) -> Rows:
        found = evaluate.call(problem, _rows, x.astype(problem.settings.dtype))
        return {t.name: np.asarray(rows, float) for t, rows in zip(terms, found, strict=True)}

    here, sums = rows_at(x), np.full((2, len(x)), np.nan)
    for i in np.flatnonzero(errors > 0):
        up, down = rows_at(x + steps[i]), rows_at(x - steps[i])
        slopes = {name: (up[name] - down[name]) / (2 * STEP) for name in here}
        sums[:, i] = sum(_of_sample(problem, sample, slopes) for sample in structure.units.samples)
        sums[0, i] -= sum(np.sum(up[t] + down[t] - 2 * here[t]) for t in others) / STEP**2
    return sums


def _of_sample(problem: Problem, sample: Sample, slopes: Rows) -> np.ndarray:
    numbers, size = sample.units(problem.inputs)
    scores, repeats = np.zeros(size), np.zeros(size)
    for member, own in zip(sample.members, numbers, strict=True):
        own, slope = np.ravel(own), slopes[member.term.name]
        scores += np.bincount(own, slope.reshape(own.size, -1).sum(axis=1), size)
        # Repeats of a row lie in one cluster, but are otherwise units of their own.
        if member.frequencies is not None and not sample.is_clustered:
            times = np.ravel(problem.inputs[member.frequencies])
            repeats[own] = (
                times.repeat(own.size // times.size) if times.size <= own.size else np.nan
            )
    repeats = np.where(repeats == 0, 1, repeats)
    squares = scores**2 / repeats
    return np.array([squares.sum(), np.sum(squares**2 / repeats)])


def _rows(objective: Objective, x: Array) -> list[Array]:
    """Each term's log-densities, times their frequencies."""
    found = []
    for term in (term for term in objective.likelihood.terms if term.observations):
        rows = jnp.asarray(objective.evaluate(x, [term.rows])[term.rows])
        times = residuals.frequencies(objective, x, term)
        found.append(rows if term.frequency is None else jnp.where(times > 0, times * rows, 0))
    return found
