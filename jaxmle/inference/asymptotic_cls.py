"""The Asimov data and the asymptotic formulas for CLs with q̃ (Cowan and others, 2011)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxmle.distributions import Distribution, Extended
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.inference.strength import BANDS
from jaxmle.model.terms import Observed
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, array_module


def log_cls(seen: Numeric, usual: Numeric) -> Numeric:
    """The logarithm of CLs, from √q̃ of the data and of the Asimov data."""
    xp = array_module(seen, usual)
    beyond = (seen**2 - usual**2) / (2 * xp.where(usual > 0, usual, 1))
    distance = xp.where(seen <= usual, seen - usual, beyond)
    return log_cls_at(distance, usual)


def log_cls_at(distance: Numeric, usual: Numeric) -> Numeric:
    """The same for data that lie `distance` σ below what is expected with no signal."""
    import scipy.special

    special = scipy.special if array_module(distance, usual) is np else jax.scipy.special
    return special.log_ndtr(-distance - usual) - special.log_ndtr(-distance)


def expected_roots(cl: float) -> np.ndarray:
    """√q̃ of the Asimov data at each expected limit."""
    from scipy.special import ndtr, ndtri

    return BANDS - ndtri((1 - cl) * ndtr(BANDS))


def distributions(objective: Objective, x: jax.Array) -> list[list[jax.Array]]:
    """The parameters of the distribution of each observed term."""
    terms = objective.likelihood.structure.observed_terms
    return [jax.tree.leaves(objective.observed(x, term)[1]) for term in terms]


def asimov_problem(
    problem: Problem, point: Numeric, arrays: Sequence[Sequence[Numeric]]
) -> Problem:
    """The problem whose W is the mean of W over data from the `distributions` at `point`."""
    terms = problem.likelihood.structure.observed_terms

    def expected(old: Terms, _: dict[str, Numeric]) -> Terms:
        return {
            term.name: _expected_log_prob(term.distribution(own), old[term.name])
            for term, own in zip(terms, arrays, strict=True)
        }

    return derive_problem(problem, point, expected)._replace(lower=problem.lower)


def _expected_log_prob(source: Distribution, term: Observed) -> jax.Array:
    other = term.distribution
    if not (isinstance(source, Extended) and isinstance(other, Extended)):
        return jax.tree.map(jnp.asarray, source).expected_log_prob(other, term.value)
    # With no events there is no shape to average over.
    if array_module(*source.amounts) is np:
        if not np.any(source.amounts):
            return -other.total
        return jax.tree.map(jnp.asarray, source).expected_log_prob(other, term.value)
    empty = source.total == 0
    some, safe = (
        Extended([jnp.where(empty, 1, amount) for amount in one.amounts], one.components)
        for one in (source, other)
    )
    return jnp.where(empty, -other.total, some.expected_log_prob(safe, term.value))
