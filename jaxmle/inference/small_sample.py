"""Corrections for small samples: the first-order bias, and Bartlett's factor."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.inference import simulation
from jaxmle.ir import derivatives
from jaxmle.model import checks
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status
from jaxmle.warning import warn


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


def bartlett_factors(
    problem: Problem, solution: Solution, indices: Sequence[int], count: int, seed: int,
    simulate: simulation.Simulate | None,
) -> np.ndarray:  # fmt: skip
    """For each parameter, the mean of -2 ΔW at the truth over toys. For large samples it is 1."""
    truth, drops = np.asarray(solution.x), []
    for toys in simulation.toy_problems(
        problem.with_covariance("hessian"), truth, count, seed, simulate
    ):
        free = simulation.maximised(toys, truth)
        held = [
            simulation.maximised(toys, truth, np.arange(len(truth)) == index) for index in indices
        ]
        drops.append(simulation.drops(free, held))
    found: np.ndarray = np.concatenate(drops, axis=1)
    if (failed := np.isnan(found).mean()) > 0.01:
        warn(
            f"{failed:.0%} of the toys for the calibration could not be fitted, which may bias it."
        )
    return 2 * np.nanmean(np.maximum(found, 0), axis=1)
