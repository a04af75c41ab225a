"""The information matrices other than the Hessian, along the columns of a basis."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.distributions import Distribution
from jaxmle.ir import derivatives
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.roles import Role
from jaxmle.model.samples import Sample, same_rows
from jaxmle.model.terms import Term
from jaxmle.objective.block_loop import counted
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, pairs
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
    """The variance of the score, from the independent units. A constraint brings its own."""
    units = objective.likelihood.structure.units
    units.require_known("The sandwich covariance")
    from_rows = sum_of_scores(objective, x, basis, lambda scores: scores.T @ scores)
    if not units.having(Role.EVENTS):
        # The score of a lone unit is zero at the maximum, and says nothing of its scatter.
        inputs = _inputs(objective)
        from_rows += jnp.where(units.count(inputs, [False] * len(inputs)) > 1, 0, jnp.nan)
    from_events = [_of_events(objective, x, basis, term) for term in units.having(Role.EVENTS)]
    return functools.reduce(jnp.add, from_events, from_rows + of_constraints(objective, x, basis))


def sum_of_scores(
    objective: Objective, x: Array, basis: Array, function: Callable[[Array], Array]
) -> Array:
    """The sum of a function of the units' scores, which it gets as the rows of a matrix.

    A row of zeros must add nothing to it.
    """
    samples, origin = objective.likelihood.structure.units.samples, jnp.zeros_like(x)
    # Where a unit is some adjacent elements of one term, large data can go a block at a time.
    joined = [
        sample
        for sample in samples
        if sample.is_clustered or len(sample.members) > 1 or not sample.members[0].shape
    ]
    sizes = {
        member.term.name: member.term.observations // math.prod(member.shape)
        for sample in samples
        for member in sample.members
        if sample not in joined
    }

    def of_block(part: Part[Term], block: Values) -> Array:
        def by_unit(z: Array) -> list[Array]:
            values = objective.evaluate(x + basis @ z, _variables(part.terms), block)
            return [
                _shares(part, term, values, term.frequency).reshape(-1, sizes[term.name]).sum(1)
                for term in part.terms
            ]

        return functools.reduce(jnp.add, map(function, derivatives.jacobian(by_unit, origin)))

    sums = [function(_joint_scores(objective, x, basis, sample)) for sample in joined]
    if sizes:
        sums.append(objective.total(of_block, lambda t: bool(t.observations) and t.name in sizes))
    return functools.reduce(jnp.add, sums or [function(origin[None])])


def of_constraints(objective: Objective, x: Array, basis: Array) -> Array:
    """The observed information of the constraints."""
    return of_terms(objective, x, basis, objective.likelihood.structure.is_constraint)


def of_terms(objective: Objective, x: Array, basis: Array, chosen: Callable[[Term], bool]) -> Array:
    """The observed information of some terms."""
    if not any(map(chosen, objective.likelihood.terms)):
        return jnp.zeros_like(basis)
    return objective.expand_along(x, basis, chosen=chosen).curvature


def _joint_scores(objective: Objective, x: Array, basis: Array, sample: Sample) -> Array:
    """A row for each unit of a sample, with the scores of all its terms added up."""
    inputs, terms = _inputs(objective), [member.term for member in sample.members]
    numbers, size = sample.units(inputs)

    def by_unit(z: Array) -> Array:
        values, sums = objective.evaluate(x + basis @ z, _variables(terms)), []
        for member, own in zip(sample.members, numbers, strict=True):
            # Repeats of a row lie in one cluster, but are otherwise units of their own.
            repeats = None if sample.is_clustered else member.term.frequency
            rows = _shares(Part(terms, {}), member.term, values, repeats)
            rows = rows.reshape(own.size, -1).sum(axis=1)
            if member.copies is not None:
                rows *= lax.rsqrt(jnp.maximum(jnp.ravel(inputs[member.copies]), 1))
            sums.append(jax.ops.segment_sum(rows, own.ravel(), size))
        if sample.is_clustered or all(term.frequency is None for term in terms):
            return functools.reduce(jnp.add, sums)
        groups = same_rows(sample.frequencies(inputs, [False] * len(inputs)))
        return jnp.where(groups, jnp.stack(sums), 0).sum(axis=1).ravel()

    scores: Array = derivatives.jacobian(by_unit, jnp.zeros_like(x))
    return scores


def _of_events(objective: Objective, x: Array, basis: Array, term: Term) -> Array:
    """The sum of the squared scores of the events that a histogram counts."""
    counts, distribution = objective.observed(x, term)

    def mean(z: Array) -> Array:
        return jnp.broadcast_to(objective.observed(x + basis @ z, term)[1].mean, counts.shape)

    extra = extra_variance(distribution)
    variance = distribution.mean + extra
    slopes = derivatives.jacobian(mean, jnp.zeros_like(x))
    slopes *= jnp.where(variance > 0, jnp.sqrt(counts + extra) / variance, 0)[..., None]
    slopes = slopes.reshape(counts.size, len(x))
    return slopes.T @ slopes


def extra_variance(histogram: Distribution) -> Array:
    """What the uncertain shapes of a `Template` add to the Poisson variance of each bin."""
    return jnp.maximum(histogram.variance - histogram.mean, 0)


def _inputs(objective: Objective) -> list[Numeric]:
    return [objective.prepared.get(v) for v in objective.likelihood.program.inputs]


def _variables(terms: Sequence[Term]) -> list[int]:
    return [v for term in terms for v in term._replace(information=()).summed_variables()]


def _shares(part: Part[Term], term: Term, values: Values, repeats: int | None) -> Array:
    """Log-densities whose squared scores add up to those of all the repeats of each row."""
    (rows,) = counted(part, term, values, [jnp.asarray(values[term.rows])])
    if repeats is not None:
        rows *= lax.rsqrt(jnp.where(values[repeats] > 0, values[repeats], 1))
    return rows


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
