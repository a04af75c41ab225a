"""The information matrices other than the Hessian, along the columns of a basis."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.ir import derivatives
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective, counted
from jaxmle.solver.arrays import pairs
from jaxmle.solver.linalg import inverse_of


def expected_value(objective: Objective, truth: Array, x: Array) -> Array:
    """The mean of W(x) over data drawn at `truth`, up to a function of `truth` alone."""

    def of(term: Term) -> Array:
        value, source = objective.observed(truth, term)
        factor = None if term.factor is None else objective.evaluate(x, [term.factor])[term.factor]
        return expected_term(source, objective.observed(x, term)[1], value, factor)

    return functools.reduce(jnp.add, (of(t) for t in objective.likelihood.terms if t.observations))


def expected_term(
    source: Distribution, other: Distribution, value: Array, factor: Array | None
) -> Array:
    expected = source.expected_log_prob(other, value)
    if factor is None or not source.has_fixed_size:
        return expected.sum()
    return jnp.where(factor == 0, 0, factor * expected).sum()


def expected(objective: Objective, x: Array, basis: Array) -> Array:
    """Fisher's information."""
    origin = jnp.zeros_like(x)
    if all(term.information for term in objective.likelihood.terms):
        return objective.expand_along(x, basis, exact=False).curvature

    # The mixed derivative is the mean square of the score, which a kink does not spoil.
    def score(truth: Array) -> Array:
        return derivatives.jacobian(
            lambda z: expected_value(objective, x + basis @ truth, x + basis @ z), origin
        )

    matrix = derivatives.jacobian(score, origin)
    return (matrix + matrix.T) / 2


def spread(objective: Objective, x: Array, basis: Array) -> Array:
    """The variance of the score, from the rows. A constraint brings its own information."""
    from_rows = sum_of_scores(objective, x, basis, lambda scores: scores.T @ scores)
    return from_rows + of_constraints(objective, x, basis)


def sum_of_scores(
    objective: Objective, x: Array, basis: Array, function: Callable[[Array], Array]
) -> Array:
    """The sum of a function of the observations' scores, which it gets as the rows of a matrix."""
    likelihood, origin = objective.likelihood, jnp.zeros_like(x)

    def of_block(part: Part[Term], block: Values) -> Array:
        def units(z: Array) -> list[Array]:
            wanted = [v for t in part.terms for v in t._replace(information=()).summed_variables()]
            values = objective.evaluate(x + basis @ z, wanted, block)
            return [_units(part, term, values) for term in part.terms]

        return functools.reduce(jnp.add, map(function, derivatives.jacobian(units, origin)))

    if not any(map(likelihood.has_rows, likelihood.terms)):
        return function(origin[None])
    return objective.total(of_block, likelihood.has_rows)


def of_constraints(objective: Objective, x: Array, basis: Array) -> Array:
    return of_terms(objective, x, basis, objective.likelihood.is_constraint)


def of_terms(objective: Objective, x: Array, basis: Array, chosen: Callable[[Term], bool]) -> Array:
    """The observed information of some terms."""
    if not any(map(chosen, objective.likelihood.terms)):
        return jnp.zeros_like(basis)
    return objective.expand_along(x, basis, chosen=chosen).curvature


def _units(part: Part[Term], term: Term, values: Values) -> Array:
    """For each independent observation, a log-density whose squared score is its share."""
    (rows,) = counted(part, term, values, [jnp.asarray(values[term.rows])])
    if term.frequency is not None:
        frequency = values[term.frequency]
        rows *= lax.rsqrt(jnp.where(frequency > 0, frequency, 1))
    return rows.reshape(-1, term.group).sum(axis=1)


def covariance(objective: Objective, x: Array, basis: Array, kind: str) -> Array:
    """Over the directions that the columns of `basis` span; those that are zero span none."""
    if kind == "fisher":
        matrix = expected(objective, x, basis)
    else:
        matrix = objective.expand_along(x, basis).curvature
    unused = jnp.all(basis == 0, axis=0)
    inverse, definite = inverse_of(matrix, unused)
    if kind == "sandwich":
        inverse = inverse @ jnp.where(pairs(~unused), spread(objective, x, basis), 0) @ inverse
    return jnp.where(definite, basis @ inverse @ basis.T, jnp.nan)
