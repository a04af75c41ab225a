"""The first-order bias of the estimates from a small sample (Cox and Snell, 1968)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.ir import derivatives
from jaxmle.model import checks
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status


def first_order_bias(problem: Problem, solution: Solution) -> np.ndarray:
    """NaN unless the maximum is inside the bounds. The corrected values stay within them."""
    checks.require_distributions(problem.likelihood, "bias_corrected()")
    if problem.likelihood.weighted:
        raise ValueError(
            "With `weights` W is no log-likelihood, and the formula for its bias does not hold."
        )
    x, errors = np.asarray(solution.x), np.asarray(solution.errors)
    bias = (evaluate.call if problem.fits is None else evaluate.call_each)(
        problem, _cox_snell, x, errors
    )
    bias = np.where(
        (np.asarray(solution.status) == Status.CONVERGED.value)[..., None], bias, np.nan
    )
    return np.clip(bias, x - problem.upper, x - problem.lower)


def _cox_snell(objective: Objective, x: Array, errors: Array) -> Numeric:
    """Along axes that make the information the identity, the bias is Σ E[W_sj W_j + W_sjj / 2]."""
    factor = jnp.linalg.cholesky(information.expected(objective, x, jnp.diag(errors)))
    axes, origin = errors[:, None] * jnp.linalg.inv(factor).T, jnp.zeros_like(x)

    def along(axis: Array) -> Array:
        def slope(truth: Array, point: Array) -> Array:
            return jax.jvp(
                lambda p: information.expected_value(objective, truth, p), (point,), (axis,)
            )[1]

        def bend(z: Array) -> Array:
            return jax.jvp(slope, (x, x + axes @ z), (axis, axis / 2))[1]

        return derivatives.jacobian(bend, origin)

    return axes @ lax.map(along, axes.T).sum(axis=0)
