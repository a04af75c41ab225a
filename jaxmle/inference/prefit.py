"""What a model's constraints say about its parameters without the data: the origin of a pull."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import evaluate
from jaxmle.engine.coupling import log_densities
from jaxmle.inference.profiler import Profiler
from jaxmle.objective.objective import Objective
from jaxmle.solver.records import QuadraticModel

MOST_STEPS = 60
CLOSE = 1e-10  # the gain in W that is left when the search ends


def prefit(profiler: Profiler, index: int) -> np.ndarray:
    """The values and the errors from the constraints alone; NaN where those do not settle one.

    An auxiliary measurement counts as a constraint if it is no sample of rows, and does not depend
    on the parameter of interest at `index`.
    """
    problem, x, scales = profiler.problem, profiler.top.x[0], profiler.scales()[0]
    structure, (lower, upper) = problem.likelihood.structure, (problem.lower, problem.upper)
    names = {term.name for term in structure.terms if structure.is_constraint(term)}
    if any(map(structure.is_unknown, structure.terms)):
        shift = scales * (np.arange(len(x)) == index)
        points = x, np.clip(x + shift, lower, upper), np.clip(x - shift, lower, upper)
        rows = zip(*(evaluate.call(problem, log_densities, p) for p in points), strict=True)
        names |= {
            term.name
            for term, (here, *moved) in zip(structure.terms, rows, strict=True)
            if structure.is_unknown(term) and all(np.array_equal(here, m) for m in moved)
        }
    if not names:
        return np.full((2, len(x)), np.nan)

    def expand(point: np.ndarray) -> QuadraticModel:
        return evaluate.call(problem, _Expansion(frozenset(names)), point, scales)

    # Newton's method by the pseudo-inverse, since most constraints leave some parameters open.
    model, stride = expand(x), 1.0
    for _ in range(MOST_STEPS):
        inverse = np.linalg.pinv(np.nan_to_num(model.curvature), rcond=1e-12, hermitian=True)
        step = inverse @ model.score
        if abs(step @ model.score) < CLOSE:
            break
        uphill = np.sign(step @ model.score) * stride * scales * step
        trial = np.clip(x + uphill, lower, upper).astype(x.dtype)
        if (found := expand(trial)).value >= model.value:
            x, model, stride = trial, found, 1.0
        else:
            stride /= 4
    variances = np.diag(inverse)
    settled = (np.abs(np.diag(inverse @ model.curvature) - 1) < 1e-4) & (variances > 0)
    settled &= step**2 < 1e-6 * variances
    return np.where(settled, [x + scales * step, scales * np.sqrt(np.abs(variances))], np.nan)


@dataclasses.dataclass(frozen=True)
class _Expansion:
    names: frozenset[str | None]

    def __call__(self, objective: Objective, x: Array, scales: Array) -> QuadraticModel:
        return objective.expand_along(x, jnp.diag(scales), True, lambda t: t.name in self.names)
