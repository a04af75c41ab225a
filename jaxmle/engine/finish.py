"""Between a surface and the solver: the scale of W going in, and the covariance coming out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.likelihood import information
from jaxmle.likelihood.surface import Surface
from jaxmle.solver.lanes import inverse_of
from jaxmle.solver.maximise import plain_basis
from jaxmle.solver.records import Local, Maximum, Objective, choose
from jaxmle.solver.status import Cause, Status


class Normalised(NamedTuple):
    """A weighted W in units in which the solver's tolerances mean what they should."""

    surface: Surface
    unit: Array

    @staticmethod
    def of(surface: Surface) -> Objective:
        weighted = surface.likelihood.weighted
        return Normalised(surface, information.weight_unit(surface)) if weighted else surface

    def value(self, x: Array) -> Array:
        return self.surface.value(x) / self.unit

    def expand(self, x: Array, exact: Array) -> Local:
        return jax.tree.map(lambda a: a / self.unit, self.surface.expand(x, exact))

    def expand_along(self, x: Array, basis: Array) -> Local:
        return jax.tree.map(lambda a: a / self.unit, self.surface.expand_along(x, basis))


def finish(
    surface: Surface, end: Maximum, controls: Array, kind: str, basis: Array | None
) -> Maximum:
    """The solver's result in the units of W, with the `kind` of covariance that was asked for."""
    likelihood = surface.likelihood
    if likelihood.weighted:
        unit = information.weight_unit(surface)
        end = end._replace(
            value=end.value * unit, score=end.score * unit, curvature=end.curvature * unit,
            covariance=end.covariance / unit,
        )  # fmt: skip
    if kind != "hessian":
        if basis is None:
            basis = plain_basis(end.held, end.covariance)
        matrix = covariance(surface, end.x, basis, kind)
        end = end._replace(covariance=jnp.where(jnp.isnan(end.covariance), np.nan, matrix))
    if likelihood.program.errors:
        end = _unless_inaccurate(surface, end)
    return _mirrored(end, likelihood.even, controls) if likelihood.even.any() else end


def covariance(surface: Surface, x: Array, basis: Array, kind: str) -> Array:
    """Over the directions that the columns of `basis` span; those that are zero span none."""
    if kind == "fisher":
        matrix = information.expected(surface, x, basis)
    else:
        matrix = surface.expand_along(x, basis).curvature
    unused = jnp.all(basis == 0, axis=0)
    inverse, definite = inverse_of(matrix, unused)
    if kind == "sandwich":
        spread = information.spread(surface, x, basis)
        inverse = inverse @ jnp.where(unused[:, None] | unused, 0, spread) @ inverse
    return jnp.where(definite, basis @ inverse @ basis.T, np.nan)


def evaluated(surface: Surface, x: Array) -> Maximum:
    """The outcome when every parameter is fixed."""
    value, matrix, zero = surface.value(x), jnp.outer(x, x), jnp.zeros((), np.int32)
    status = jnp.where(jnp.isfinite(value), Status.CONVERGED.value, Status.NOT_FINITE.value)
    return Maximum(x, value, x, matrix, matrix, x > 0, status, zero, x, zero)


def _unless_inaccurate(surface: Surface, end: Maximum) -> Maximum:
    errors = surface.likelihood.program.errors
    values = surface.evaluate(end.x, errors)
    wrong = jnp.isfinite(end.value) & jnp.isnan(sum(values[v] for v in errors))
    failed = end._replace(
        status=jnp.int32(Status.STALLED),
        cause=jnp.int32(Cause.INTEGRAL),
        covariance=end.covariance * np.nan,
    )
    return choose(wrong, failed, end)


def _mirrored(end: Maximum, even: np.ndarray, controls: Array) -> Maximum:
    """Give a parameter whose sign W ignores, such as a width, the sign that it started with."""
    start, lower, upper = controls
    allowed = even & (lower < -end.x) & (-end.x < upper) & ~end.held
    sign = jnp.where(allowed & (jnp.sign(end.x) == -jnp.sign(start)), -1, 1).astype(end.x.dtype)
    signs = jnp.outer(sign, sign)
    return end._replace(
        x=sign * end.x, score=sign * end.score, direction=sign * end.direction,
        curvature=signs * end.curvature, covariance=signs * end.covariance,
    )  # fmt: skip
