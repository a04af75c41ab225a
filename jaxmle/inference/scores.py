"""A check of bare log-densities: whether the scores scatter as the curvature implies."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.inference.goodness import MOST_CHEAP
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution


def score_mismatch(problem: Problem, solution: Solution) -> str:
    """For bare log-densities: a remark if the scores scatter unlike the curvature."""
    likelihood, size = problem.likelihood, problem.layout.size
    structure = likelihood.structure
    bare = any(term.family is None for term in filter(structure.has_rows, likelihood.terms))
    if not bare or problem.settings.covariance == "sandwich" or likelihood.weighted or not size:
        return ""
    if any(map(structure.is_unknown, likelihood.terms)) or likelihood.largest * size > MOST_CHEAP:
        return ""
    errors = np.asarray(solution.errors)
    basis = np.nan_to_num(np.asarray(solution.covariance) / errors)
    with np.errstate(all="ignore"):
        ratio, fourth = evaluate.call(problem, _score_moments, solution.x, basis)
        # The fourth moment says how many rows the ratio rests on, and so how far it may stray.
        clear = np.abs(np.log(ratio)) > np.maximum(0.7, 5 * np.sqrt(fourth) / ratio)
    clear &= (errors > 0) & ((ratio > 1) | (problem.observations() > 10 * size))
    if not clear.any():
        return ""
    worst = np.where(clear, np.abs(np.log(np.where(clear, ratio, 1))), 0).argmax()
    return (
        f"The scores of the rows scatter {np.sqrt(ratio[worst]):.2g} times as widely as the "
        f"curvature implies, for {problem.layout.names[worst]}. That is a mismatch between model "
        "and data, so the errors should not be trusted; covariance='sandwich' gives errors that "
        "allow for it."
    )


def _score_moments(
    objective: Objective, x: jax.Array, basis: jax.Array
) -> tuple[jax.Array, jax.Array]:
    second, fourth = information.sum_of_scores(
        objective, x, basis, lambda s: jnp.stack([(s**2).sum(0), (s**4).sum(0)])
    )
    return second + jnp.diag(information.of_constraints(objective, x, basis)), fourth
