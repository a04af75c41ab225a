"""What a term from `observe` holds and predicts at the fitted point."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions import Distribution, Normal
from jaxmle.distributions.discrete import Counts
from jaxmle.distributions.foreign import Undeclared
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.ir import derivatives
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution

Prediction = tuple[Numeric, Numeric, Numeric]  # a centre, its error, and the scatter


class FittedTerm:
    """A term's values, distribution and weights at the fitted point, as concrete arrays."""

    """Of a term of complex values, `part` selects "real" or "imag"."""

    def __init__(self, problem: Problem, solution: Solution, term: Term, part: str = "") -> None:
        likelihood = problem.likelihood
        self.problem, self.term, self.x = problem, term, np.asarray(solution.x)
        self.covariance = np.nan_to_num(np.asarray(solution.covariance))
        self.index = likelihood.terms.index(term)
        self.value, leaves, self.factor = evaluate.call(problem, _Leaves(self.index), self.x)
        self.distribution: Any = term.distribution(list(map(jnp.asarray, leaves)))
        self.value, self.distribution = _part_of(self.value, self.distribution, part)
        column = likelihood.structure.observed_column(term)
        self.part, self.label = part, f"{(column and column.label) or 'value'} {part}".strip()

    @property
    def discrete(self) -> bool:
        """Whether to draw the values as counts. For a picture, whole numbers are proof enough."""
        try:
            return self.distribution.discrete
        except Undeclared:
            return bool(np.all(self.value % 1 == 0))

    def predict(self, *at: np.ndarray, inputs: tuple[Numeric, ...] | None = None) -> Prediction:
        """Each row's centre, its error and the scatter, for the fit's own inputs or for others."""
        problem = self.problem if inputs is None else self.problem._replace(inputs=inputs)
        prediction = _Prediction(self.index, self.part)
        return evaluate.call(problem, prediction, self.x, self.covariance, *at)


def _part_of(value: Any, distribution: Any, part: str) -> tuple[Any, Any]:
    if not part:
        return value, distribution
    return getattr(value, part), Normal(getattr(distribution.loc, part), distribution.scale)


@dataclasses.dataclass(frozen=True)
class _Leaves:
    term: int

    def __call__(self, objective: Objective, x: Array) -> tuple[Numeric, list[Numeric], Numeric]:
        term = objective.likelihood.terms[self.term]
        value, distribution = objective.observed(x, term)
        factor = 1.0 if term.factor is None else objective.evaluate(x, [term.factor])[term.factor]
        return value, jax.tree.leaves(distribution), factor


@dataclasses.dataclass(frozen=True)
class _Prediction:
    """Each row's centre, the error of that, and the scatter about it. `at` replaces a curve's x."""

    term: int
    part: str

    def __call__(
        self, objective: Objective, x: Array, covariance: Array, at: Array | None = None
    ) -> tuple[Array, Array, Array]:
        term = objective.likelihood.terms[self.term]

        def centre(x: Array) -> tuple[Array, Array]:
            value, distribution = _part_of(*objective.observed(x, term), self.part)
            if isinstance(distribution, AroundCurve):
                return distribution.curve(at), distribution.y_error
            return _centre_and_scatter(distribution, value)

        slopes = derivatives.jacobian(lambda x: centre(x)[0], x)
        middle, scatter = centre(x)
        return middle, jnp.sqrt(jnp.sum(slopes @ covariance * slopes, axis=-1)), scatter


def _centre_and_scatter(distribution: Distribution, value: Array) -> tuple[Array, Array]:
    shape = distribution.full_shape(value)
    if isinstance(distribution, Counts):
        mean = distribution.expected(value)
        return mean, jnp.sqrt(distribution.variance * mean / distribution.mean)
    # Without a mean or a variance, as for a Cauchy, the location and the scale stand in.
    mean, scatter = distribution.mean, jnp.sqrt(distribution.variance)
    mean = jnp.where(jnp.isfinite(mean), mean, getattr(distribution, "loc", np.nan))
    scatter = jnp.where(jnp.isfinite(scatter), scatter, getattr(distribution, "scale", np.nan))
    return jnp.broadcast_to(mean, shape), jnp.broadcast_to(scatter, shape)
