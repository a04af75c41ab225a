"""Derivatives of a solution, from the implicit function theorem and not through the steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.engine.solution import Solution
from jaxmle.likelihood.surface import Surface


def connect(programs, inputs, solution: Solution, lower: Array, upper: Array) -> Solution:
    surface, observed = programs.surface(inputs), programs.covariance == "hessian"
    """The same numbers, now differentiable in the surface's inputs and in the bounds."""
    found = solution.x
    if not len(found):
        return solution._replace(loglik=surface.value(found))
    variances = jnp.diag(solution.covariance)
    smooth = ~solution.held & (variances > 0)
    unit = jnp.sqrt(jnp.where(smooth, variances, 1))
    both = smooth[:, None] & smooth

    def balance(x: Array) -> Array:
        """Zero at the solution: a score, the distance to a bound, or else the distance moved."""
        rest = jnp.where(
            solution.held, jnp.where(found - lower < upper - found, lower, upper), found
        )
        return jnp.where(smooth, surface.expand(x, True).score * unit, (rest - x) / unit)

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return unit * jnp.linalg.solve(jax.vmap(linear, out_axes=1)(jnp.diag(unit)), right)

    x = lax.custom_root(balance, found, lambda _, guess: guess, solve_linear)
    local = surface.expand(x, True)
    information = local.curvature if observed else surface.expand(x, False).curvature
    scale = jnp.outer(unit, unit)
    inverse = jnp.linalg.inv(jnp.where(both, information * scale, jnp.eye(len(x), dtype=x.dtype)))
    return solution._replace(
        x=x,
        loglik=_moving_like(solution.loglik, local.value),
        score=_moving_like(solution.score, local.score),
        hessian=_moving_like(solution.hessian, -local.curvature),
        covariance=_moving_like(solution.covariance, jnp.where(both, inverse * scale, 0)),
    )


@jax.custom_jvp
def _moving_like(value: Array, other: Array) -> Array:
    """The solver's own, more careful value, with the derivatives of a recomputed one."""
    return value


@_moving_like.defjvp
def _moving_like_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _moving_like(*primals), tangents[1]
