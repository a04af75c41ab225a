"""Check a rewritten program against plain JAX's derivatives of the user's own function.

The two are compared along one direction in general position. A wrong element of the gradient or
the Hessian shows there, and the reference costs about three evaluations of W whatever the number
of parameters.
"""

import numpy as np

from jaxmle.solver import tolerances
from jaxmle.solver.arrays import Numeric, array_module, diagonals
from jaxmle.solver.linalg import dot, times, total
from jaxmle.solver.records import QuadraticModel


def direction_at(x: Numeric, curvature: Numeric) -> Numeric:
    """A column that moves each coordinate by about its error, or failing that by its size."""
    xp, curvatures = array_module(x, curvature), abs(diagonals(curvature))
    known = (curvatures > 0) & (curvatures < np.inf)
    scales = xp.where(known, xp.where(known, curvatures, 1) ** -0.5, tolerances.magnitude(x, x))
    return (scales * tolerances.generic_weights(len(x), x.dtype))[:, None]


def is_finite(reference: QuadraticModel) -> Numeric:
    """Only a finite reference can judge."""
    value, slope, bend = reference
    return array_module(value).isfinite(value + slope[0] + bend[0, 0])


def agrees(
    model: QuadraticModel, x: Numeric, direction: Numeric, reference: QuadraticModel
) -> Numeric:
    """Whether a `model` at `x` equals the `reference`, which is along the `direction`.

    The tolerance is the solver's own for a stationary point, so a smaller difference could not
    move a result by more than the solver's last step does.
    """
    xp, eps, v = array_module(*reference), tolerances.epsilon(x), direction[:, 0]
    squares = tolerances.squared_resolutions(x, x, diagonals(model.curvature))
    slack = tolerances.small_decrement(4 * xp.sqrt(total(squares)))
    found = model.value, dot(model.score, v), dot(v, times(model.curvature, v))
    expected = reference.value, reference.score[0], reference.curvature[0, 0]
    allowed = (
        slack + eps**0.5 * abs(model.value),
        slack * (len(x) + dot(abs(model.score), v)),
        slack * (1 + dot(v, times(abs(model.curvature), v))),
    )
    value, slope, bend = (
        abs(a - b) <= most for a, b, most in zip(found, expected, allowed, strict=True)
    )
    return value & slope & bend
