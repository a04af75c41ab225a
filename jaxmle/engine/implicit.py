"""Derivatives of a solution, from the implicit function theorem and not through the steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.engine import finish
from jaxmle.engine.programs import Inputs, Programs
from jaxmle.engine.solution import Solution
from jaxmle.solver.lanes import inverse_of
from jaxmle.solver.status import Status


def connect(
    programs: Programs, inputs: Inputs, solution: Solution, basis: Array, lower: Array, upper: Array
) -> Solution:
    """The same numbers, now differentiable in the inputs and in the bounds.

    The maximum moves along the columns of `basis`, and a parameter on a bound follows it.
    """
    found, unused = solution.x, jnp.all(basis == 0, axis=0)
    inputs, lower, upper = cut_unless(
        solution.status <= Status.NOT_IDENTIFIED.value, (inputs, lower, upper)
    )
    surface = programs.surface(inputs)
    if not len(found):
        return solution._replace(loglik=moving_like(solution.loglik, surface.value(found)))
    bound = jnp.where(found - lower < upper - found, lower, upper)
    centre = moving_like(found, jnp.where(solution.held, bound, 0))

    def balance(z: Array) -> Array:
        if not programs.likelihood.fused:
            return jnp.where(unused, -z, surface.expand_along(centre + basis @ z, basis).score)
        score = surface.expand(centre + basis @ z, True).score
        return jnp.where(unused, -z, jnp.where(jnp.any(basis != 0, axis=1), score, 0) @ basis)

    # The solver has the curvature already. Along a basis that it has turned, that is one.
    eye, errors = jnp.eye(len(found), dtype=found.dtype), jnp.diag(basis)
    plain = jnp.all(basis == jnp.diag(errors)) & jnp.all((errors == 0) == unused)
    curvature = jnp.where(plain, -solution.hessian * jnp.outer(errors, errors), eye)
    inverse = inverse_of(curvature, unused)[0] + eye * unused

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return lax.custom_linear_solve(linear, right, lambda _, b: -inverse @ b, symmetric=True)

    # Under `vmap`, a root that is the same for all fits cannot have a derivative for each.
    zero = unused * jnp.zeros_like(found)
    x = centre + basis @ lax.custom_root(balance, zero, lambda _, z: z, solve_linear)
    local = surface.expand(x, True)
    covariance = finish.covariance(surface, x, basis, programs.covariance)
    meaningful = ~jnp.isnan(solution.covariance) & ~solution.held & ~solution.held[:, None]
    return solution._replace(
        x=x,
        loglik=moving_like(solution.loglik, surface.value(x)),
        score=moving_like(solution.score, local.score),
        hessian=moving_like(solution.hessian, -local.curvature),
        covariance=moving_like(solution.covariance, jnp.where(meaningful, covariance, 0)),
    )


def cut_unless(condition: Array, tree: Any) -> Any:
    """The same values. Where the condition fails no derivative passes, not even a NaN."""

    def cut(array: Any) -> Any:
        real = jnp.issubdtype(array.dtype, jnp.inexact)
        return jnp.where(condition, array, lax.stop_gradient(array)) if real else array

    return jax.tree.map(cut, tree)


@jax.custom_jvp
def moving_like(value: Array, other: Array) -> Array:
    """The solver's own, more careful value, with the derivatives of a recomputed one."""
    return value


@moving_like.defjvp
def _moving_like_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return moving_like(*primals), tangents[1]
