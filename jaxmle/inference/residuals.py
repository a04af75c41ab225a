"""The residuals of terms whose misfit is a sum: χ² for known normal errors, deviance for counts.

Every plain fit reads these, so the compiled program only hands back an array for each term. All
sums and derivatives are taken in NumPy, which has nothing to compile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions import Binomial, Distribution, Multinomial, MultivariateNormal, Normal
from jaxmle.distributions.discrete import Counts
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.model.structure import Structure
from jaxmle.model.terms import Term
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution

CHI2, DEVIANCE = "χ²", "deviance"
# The fields that no free parameter may reach, if a family's errors are to count as known.
_ERROR_FIELDS = {
    Normal: ["scale"],
    MultivariateNormal: ["factor"],
    AroundCurve: ["x_error", "y_error"],
}
# The step of a finite difference, in errors, by the size of a float: far above rounding, and far
# below the scale on which a model bends.
_STEP = {8: 1e-3, 4: 3e-2}


class Cells(NamedTuple):
    """The independent values of one term: (fits, cells), or (fits, groups, cells) for counts
    whose total in each group is fixed."""

    misfit: np.ndarray  # a squared residual, or a count's deviance
    expected: np.ndarray | None  # the expected count; None for a normal value
    whitened: np.ndarray  # the residual in errors; for a count it is not used
    times: np.ndarray  # how often the cell occurs: 0 if it is padding or can hold no count

    @property
    def has_fixed_totals(self) -> bool:
        return self.misfit.ndim == 3

    def total(self, array: np.ndarray | float) -> np.ndarray:
        """The sum of an array over the cells of each fit."""
        return flat(np.where(self.times > 0, self.times * array, 0)).sum(axis=1)

    def dof(self) -> np.ndarray:
        """The degrees of freedom before any fit. Each fixed total takes one."""
        lost = self.times.max(axis=2).sum(axis=1) if self.has_fixed_totals else 0
        return flat(self.times).sum(axis=1) - lost

    def stabilised(self) -> np.ndarray:
        """The prediction, up to a constant, on a scale on which each value has unit variance."""
        return -self.whitened if self.expected is None else 2 * np.sqrt(np.abs(self.expected))


def flat(array: np.ndarray) -> np.ndarray:
    """One row for each fit."""
    return array.reshape(len(array), -1)


def kind_of(structure: Structure, term: Term) -> str | None:
    """The name of the sum that measures a term's misfit, if there is one."""
    if term.family is None:
        return None
    family = type(term.distribution(term.parameters))
    if issubclass(family, Counts | Binomial):
        return DEVIANCE
    fields = _ERROR_FIELDS.get(family)
    return CHI2 if fields and not structure.depends_on_free(term, *fields) else None


def is_discrete(term: Term) -> bool:
    """Whether a term's values are known to be whole numbers. A foreign family need not say."""
    try:
        return term.family is not None and term.distribution(term.parameters).discrete
    except ValueError:
        return False


def are_sums(structure: Structure) -> bool:
    """Whether the misfit of every term is a χ² or a deviance."""
    return all(kind_of(structure, term) for term in structure.terms)


def cells_at(problem: Problem, x: np.ndarray) -> list[Cells]:
    """The cells of each term, with each fit's parameters at its row of `x`."""
    structure, found = problem.likelihood.structure, []
    for term, stacked in zip(structure.terms, at_each(problem, _stacked, x), strict=True):
        first, *rest = np.moveaxis(np.asarray(stacked, float), 1, 0)
        times = np.broadcast_to(1.0, first.shape) if term.frequency is None else rest[-1]
        if kind_of(structure, term) == CHI2:
            found.append(Cells(first**2, None, first, times))
        else:
            found.append(Cells(first, rest[0], first, times * (rest[0] > 0)))
    return found


def at_each(
    problem: Problem, function: Callable[..., list[Numeric]], x: np.ndarray
) -> list[np.ndarray]:
    """The arrays that a function of the parameters returns, with a leading axis of fits."""
    x = x.astype(problem.settings.dtype, copy=False)
    if problem.fits is not None:
        return evaluate.call_each(problem, function, x)
    return [array[None] for array in evaluate.call(problem, function, x[0])]


def small_steps(top: Solution) -> np.ndarray:
    """Uncorrelated steps, each a small part of an error long: (steps, fits, parameters).

    They leave alone what a bound holds.
    """
    errors = top.errors
    known = errors > 0
    lengths = np.where(known, errors, 1)
    correlation = top.covariance / lengths[:, None] / lengths[..., None]
    both = known[:, None] & known[..., None]
    sizes, axes = np.linalg.eigh(np.where(both, correlation, np.eye(known.shape[1])))
    lengths = np.where(known, errors, np.where(top.held, 0, 0.01 * np.abs(top.x)))
    steps = lengths[..., None] * axes * np.sqrt(np.abs(sizes))[:, None]
    return _STEP[top.x.dtype.itemsize] * np.moveaxis(steps, 2, 0)


def fitted_directions(problem: Problem, top: Solution, cells: list[Cells]) -> list[np.ndarray]:
    """An orthonormal basis of the ways in which the parameters can move the predictions.

    Each term gets its own rows: (fits, cells, parameters). The sum of squares along a row is that
    cell's leverage. Directions that move nothing are zero.
    """
    here = np.hstack([flat(own.stabilised()) for own in cells])
    times = np.hstack([flat(own.times) for own in cells])
    design = np.empty((len(here), top.x.shape[1], here.shape[1]))
    for i, step in enumerate(small_steps(top)):
        there = np.hstack([flat(own.stabilised()) for own in cells_at(problem, top.x + step)])
        design[:, i] = np.where((times > 0) & np.isfinite(there), there - here, 0)
    sizes, axes = np.linalg.eigh((design * times[:, None]) @ design.mT)
    # A direction is lost in the error of the differences if it is this much shorter than the rest.
    useful = sizes > _STEP[top.x.dtype.itemsize] ** 2 * sizes[:, -1:]
    basis = design.mT @ (axes * (useful / np.sqrt(np.where(useful, sizes, 1)))[:, None])
    return np.split(basis, np.cumsum([flat(own.times).shape[1] for own in cells])[:-1], axis=1)


def frequencies(objective: Objective, x: Array, term: Term) -> Array:
    """How often each of a term's rows occurs."""
    if term.frequency is None:
        return jnp.ones(())
    return objective.evaluate(x, [term.frequency])[term.frequency]


def along_rows(times: Array, array: Array) -> Array:
    """One number for each row, repeated for each element of that row in the array."""
    return jnp.broadcast_to(jnp.expand_dims(times, range(times.ndim, array.ndim)), array.shape)


def as_counts(value: Array, distribution: Distribution) -> tuple[Array, Counts]:
    """A binomial row becomes two counts with a fixed total: its successes and its failures."""
    if isinstance(distribution, Counts):
        return jnp.broadcast_to(value, distribution.full_shape(value)), distribution
    assert isinstance(distribution, Binomial)
    hits, n, chance = jnp.broadcast_arrays(value, distribution.n, distribution.probs)
    chances = jnp.stack([chance, 1 - chance], axis=-1)
    return jnp.stack([hits, n - hits], axis=-1), Multinomial(n, chances)


def whitened(value: Array, distribution: Distribution) -> Array:
    """Residuals that are independent and standard normal if the model is right."""
    assert isinstance(distribution, Normal | MultivariateNormal | AroundCurve)
    found = distribution.standardised(value)
    if isinstance(distribution, AroundCurve):  # fitting each true x leaves one distance a point
        return jnp.copysign(jnp.hypot(found[..., 0], found[..., 1]), found[..., 1])
    return found


def _stacked(objective: Objective, x: Array) -> list[Array]:
    """For each term: its residuals, or its deviances and expected counts; then any frequencies."""
    structure, found = objective.likelihood.structure, []
    for term in structure.terms:
        (value, distribution), shape = objective.observed(x, term), [-1]
        if kind_of(structure, term) == CHI2:
            arrays = [whitened(value, distribution)]
        else:
            value, counts = as_counts(value, distribution)
            arrays = [counts.deviance(value), counts.expected(value)]
            if counts.total_axes:
                shape.append(int(np.prod([value.shape[axis] for axis in counts.total_axes])))
        if term.frequency is not None:
            arrays.append(along_rows(frequencies(objective, x, term), arrays[0]))
        found.append(jnp.stack(arrays).reshape(len(arrays), *shape))
    return found
