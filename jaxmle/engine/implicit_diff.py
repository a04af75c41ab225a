"""Derivatives of a solution, from the implicit function theorem and not through the steps."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.engine.kernels import Inputs
from jaxmle.ir import derivatives
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.objective.plan import Plan
from jaxmle.solver.arrays import pairs
from jaxmle.solver.maximise import Outcome
from jaxmle.solver.records import Bounds
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status


def implicit_diff(
    plan: Plan, covariance: str, inputs: Inputs, outcome: Outcome, bounds: Bounds
) -> Solution:
    """One fit's solution, differentiable in the inputs and the bounds, with that `covariance`.

    The maximum moves along the columns of the outcome's basis, and a parameter on a bound
    follows it.
    """
    solution, basis = outcome
    inputs, (lower, upper) = stop_gradient_unless(is_smooth(solution), (inputs, bounds))
    objective, found = Objective(plan, plan.prepare(inputs)), solution.x
    if not len(found):
        return solution._replace(loglik=with_tangent_of(solution.loglik, objective.value(found)))
    bound = jnp.where(found - lower < upper - found, lower, upper)
    centre = with_tangent_of(found, jnp.where(solution.held, bound, 0))
    unused = jnp.all(basis == 0, axis=0)

    def stationarity(z: Array) -> Array:
        score = derivatives.gradient(lambda z: objective.value(centre + basis @ z), z, plan.forward)
        return jnp.where(unused, -z, score)

    # The solver has the curvature already. Along a basis that it has turned, that is one.
    eye, errors = jnp.eye(len(found), dtype=found.dtype), jnp.diag(basis)
    is_diagonal = jnp.all(basis == jnp.diag(errors)) & jnp.all((errors == 0) == unused)
    scaled = jnp.where(pairs(~unused), solution.covariance / errors / errors[:, None], eye)
    inverse = jnp.where(is_diagonal & ~jnp.isnan(scaled).any(), scaled, eye)

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        return lax.custom_linear_solve(linear, right, lambda _, b: -inverse @ b, symmetric=True)

    # Under `vmap`, a root that is the same for all fits cannot have a derivative for each.
    zero = unused * jnp.zeros_like(found)
    x = centre + basis @ lax.custom_root(stationarity, zero, lambda _, z: z, solve_linear)
    model = objective.value_grad_hessian(x)
    matrix = information.covariance(objective, x, basis, covariance)
    known = ~jnp.isnan(solution.covariance)
    value = solution.covariance if covariance == "hessian" else jnp.where(known, matrix, jnp.nan)
    return solution._replace(
        x=x,
        loglik=with_tangent_of(solution.loglik, objective.value(x)),
        score=with_tangent_of(solution.score, model.score),
        hessian=with_tangent_of(solution.hessian, -model.curvature),
        covariance=with_tangent_of(value, jnp.where(known & pairs(~solution.held), matrix, 0)),
    )


def is_smooth(solution: Solution) -> Array:
    """Whether the theorem holds. At a kink it would give a part of each derivative as the whole."""
    return solution.ok | (solution.status == Status.NOT_IDENTIFIED.value)


def stop_gradient_unless[Tree](condition: Array, tree: Tree) -> Tree:
    """The same values. Where the condition fails no derivative passes, not even a NaN."""

    def cut(array: Array) -> Array:
        real = jnp.issubdtype(array.dtype, jnp.inexact)
        return jnp.where(condition, array, lax.stop_gradient(array)) if real else array

    return jax.tree.map(cut, tree)


@jax.custom_jvp
def with_tangent_of(value: Array, other: Array) -> Array:
    """The solver's own, more careful value, with the derivatives of a recomputed one."""
    return value


@with_tangent_of.defjvp
def _with_tangent_of_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[1]
