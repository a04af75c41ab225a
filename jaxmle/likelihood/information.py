"""The information matrices other than the Hessian, along the columns of a basis."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.likelihood import derivatives
from jaxmle.likelihood.program import Values
from jaxmle.likelihood.summation import Part
from jaxmle.likelihood.surface import Surface, counted
from jaxmle.likelihood.terms import Term


def expected_value(surface: Surface, truth: Array, x: Array) -> Array:
    """The mean of W(x) over data drawn at `truth`, up to a function of `truth` alone."""

    def of(term: Term) -> Array:
        value, source = surface.observed(truth, term)
        factor = None if term.factor is None else surface.evaluate(x, [term.factor])[term.factor]
        return expected_term(source, surface.observed(x, term)[1], value, factor)

    return functools.reduce(jnp.add, (of(t) for t in surface.likelihood.terms if t.observations))


def expected_term(
    source: Distribution, other: Distribution, value: Array, factor: Array | None
) -> Array:
    expected = source.expected_log_prob(other, value)
    if factor is None or not source.has_fixed_size:
        return expected.sum()
    return jnp.where(factor == 0, 0, factor * expected).sum()


def expected(surface: Surface, x: Array, basis: Array) -> Array:
    """Fisher's information."""
    origin = jnp.zeros_like(x)
    if all(term.information for term in surface.likelihood.terms):
        return surface.expand_general(lambda z: x + basis @ z, origin, False).curvature

    # The mixed derivative is the mean square of the score, which a kink does not spoil.
    def score(truth: Array) -> Array:
        return derivatives.jacobian(
            lambda z: expected_value(surface, x + basis @ truth, x + basis @ z), origin
        )

    matrix = derivatives.jacobian(score, origin)
    return (matrix + matrix.T) / 2


def spread(surface: Surface, x: Array, basis: Array) -> Array:
    """The variance of the score, from the rows. A constraint brings its own information."""
    from_rows = sum_of_scores(surface, x, basis, lambda scores: scores.T @ scores)
    return from_rows + of_constraints(surface, x, basis)


def sum_of_scores(
    surface: Surface, x: Array, basis: Array, function: Callable[[Array], Array]
) -> Array:
    """The sum of a function of the observations' scores, which it gets as the rows of a matrix."""
    likelihood, origin = surface.likelihood, jnp.zeros_like(x)

    def of_block(part: Part, block: Values) -> Array:
        def units(z: Array) -> list[Array]:
            wanted = [v for t in part.terms for v in t._replace(information=()).summed_variables()]
            values = surface.evaluate(x + basis @ z, wanted, block)
            return [_units(part, term, values) for term in part.terms]

        return functools.reduce(jnp.add, map(function, derivatives.jacobian(units, origin)))

    if not any(map(likelihood.has_rows, likelihood.terms)):
        return function(origin[None])
    return surface.total(of_block, likelihood.has_rows)


def of_constraints(surface: Surface, x: Array, basis: Array) -> Array:
    return of_terms(surface, x, basis, surface.likelihood.is_constraint)


def of_terms(surface: Surface, x: Array, basis: Array, chosen: Callable[[Term], bool]) -> Array:
    """The observed information of some terms."""
    if not any(map(chosen, surface.likelihood.terms)):
        return jnp.zeros_like(basis)
    return surface.expand_general(
        lambda z: x + basis @ z, jnp.zeros_like(x), True, chosen
    ).curvature


def _units(part: Part, term: Term, values: Values) -> Array:
    """For each independent observation, a log-density whose squared score is its share."""
    (rows,) = counted(part, term, values, [jnp.asarray(values[term.rows])])
    if term.frequency is not None:
        frequency = values[term.frequency]
        rows *= lax.rsqrt(jnp.where(frequency > 0, frequency, 1))
    return rows.reshape(-1, term.group).sum(axis=1)


def weight_unit(surface: Surface) -> Array:
    """Σw²/Σ|w|: W divided by this is a log-likelihood of about the right strength."""

    def sums(part: Part, block: Values) -> Array:
        def of(term: Term) -> Array:
            assert term.factor is not None
            wanted = [v for v in (term.factor, term.frequency) if v is not None]
            found = surface.likelihood.program.run(surface.prepared | block, wanted)
            weights = jnp.abs(found[0]) / (jnp.where(found[1] > 0, found[1], 1) if found[1:] else 1)
            return jnp.stack([jnp.sum(jnp.abs(found[0]) * weights), jnp.abs(found[0]).sum()])

        return functools.reduce(jnp.add, map(of, part.terms))

    squares, total = surface.total(sums, lambda term: term.factor is not None)
    return jax.lax.stop_gradient(squares / total)
