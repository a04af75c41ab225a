"""The pulls of a fit's constraints: how far it moved from each, in that constraint's own σ."""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.display.contents import Pulls
from jaxmle.distributions import Cauchy, LogNormal, Poisson, StudentT
from jaxmle.distributions.foreign import Undeclared
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.ir import derivatives
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution


def of_terms(problem: Problem, solution: Solution, terms: Sequence[Term]) -> Pulls | None:
    """One pull for each element of the terms, or None if no free parameter moves any.

    An element that reads one parameter has its name, and is positive where that is above the
    constraint. Any other has the term's name, and is positive where the model is above the value.
    """
    names, values, errors = [], [], []
    covariance = np.nan_to_num(np.asarray(solution.covariance))
    for term in terms:
        pulls, slopes = _of(problem, solution, term)
        for i, (pull, slope) in enumerate(zip(pulls, slopes, strict=True)):
            read = np.flatnonzero(slope)
            if len(read) == 1:
                names.append(problem.layout.names[read[0]])
                values.append(pull * np.sign(slope[read[0]]))
            elif len(read):
                names.append((term.name or "value") + (f"[{i}]" if len(pulls) > 1 else ""))
                values.append(pull)
            if len(read):
                known = np.isfinite(np.asarray(solution.errors)[read]).all()
                errors.append(np.sqrt(abs(slope @ covariance @ slope)) if known else np.nan)
    return Pulls(names, np.array(values), np.array(errors)) if names else None


def measures_parameters(problem: Problem, solution: Solution, term: Term) -> bool:
    """Whether each element of a term measures one parameter, which no other element does."""
    reads = _of(problem, solution, term)[1] != 0
    return bool(reads.any() and reads.sum(axis=0).max() == 1 == reads.sum(axis=1).max())


def _of(problem: Problem, solution: Solution, term: Term) -> tuple[np.ndarray, np.ndarray]:
    """A term's pulls, and their derivatives by the parameters."""
    index, x = problem.likelihood.terms.index(term), np.asarray(solution.x)
    if term.value is not None:
        with contextlib.suppress(Undeclared):  # a foreign distribution need not have a mean
            pulls, slopes = evaluate.call(problem, _Distances(index), x)
            return np.asarray(pulls), np.asarray(slopes)
    # A log-density is taken as the normal one that has its slope and its curvature here.
    gradient, hessian = evaluate.call(problem, _Expansion(index), x)
    read = np.flatnonzero(np.diag(hessian) < 0)
    scale = np.sqrt(-np.diag(hessian)[read])
    precision = -hessian[np.ix_(read, read)] / np.outer(scale, scale)
    if not len(read) or not np.linalg.eigvalsh(precision)[0] > 1e-6:  # it has no centre
        return np.zeros(0), np.zeros((0, len(x)))
    spread = np.linalg.inv(precision) / np.outer(scale, scale)
    widths = np.sqrt(np.diag(spread))
    return -spread @ gradient[read] / widths, np.eye(len(x))[read] / widths[:, None]


@dataclasses.dataclass(frozen=True)
class _Distances:
    term: int

    def __call__(self, objective: Objective, x: Array) -> tuple[Array, Array]:
        def distances(x: Array) -> tuple[Array, Array]:
            value, distribution = objective.observed(x, objective.likelihood.terms[self.term])
            if isinstance(distribution, LogNormal):
                offset, width = distribution.mu - jnp.log(value), distribution.sigma
            elif isinstance(distribution, Poisson):
                offset, width = distribution.mean - value, jnp.sqrt(jnp.maximum(value, 1))
            elif isinstance(distribution, Cauchy | StudentT):  # these may have no variance
                offset, width = distribution.loc - value, distribution.scale
            else:
                offset, width = distribution.mean - value, jnp.sqrt(distribution.variance)
            offset, width = jnp.broadcast_arrays(offset.real, width)
            return offset.ravel(), width.ravel()

        offset, width = distances(x)
        return offset / width, derivatives.jacobian(lambda x: distances(x)[0], x) / width[:, None]


@dataclasses.dataclass(frozen=True)
class _Expansion:
    term: int

    def __call__(self, objective: Objective, x: Array) -> tuple[Array, Array]:
        rows = objective.likelihood.terms[self.term].rows

        def gradient(x: Array) -> Array:
            return jax.grad(lambda x: objective.evaluate(x, [rows])[rows].sum())(x)

        return gradient(x), derivatives.jacobian(gradient, x)
