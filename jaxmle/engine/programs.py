"""The compiled programs of one likelihood, and the bounded cache that holds them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import compiler, implicit
from jaxmle.engine.solution import Solution, from_rows, to_row
from jaxmle.likelihood import checks
from jaxmle.likelihood.likelihood import Likelihood, Surface
from jaxmle.likelihood.tracing import Traced
from jaxmle.solver.ascent import Tactics, ascend
from jaxmle.solver.lanes import inverse_of
from jaxmle.solver.maximise import ascend_alone, maximise
from jaxmle.solver.records import Box, Maximum
from jaxmle.solver.status import Status

CACHED_MODELS = 32

Inputs = Sequence[Any]


class Programs:
    """Each is compiled on first use.

    `inputs` are the likelihood's, `per_fit` says which have a leading axis of fits, and
    `controls` stacks the start, the lower and the upper bounds.
    """

    def __init__(self, likelihood: Likelihood, covariance: str) -> None:
        self.likelihood, self.covariance = likelihood, covariance
        alone, blocks = compiler.for_one_fit(likelihood), compiler.for_blocks(likelihood)
        self.ascent = jax.jit(self._ascent, compiler_options=alone)
        self.ascents = jax.jit(self._ascents, static_argnums=0, compiler_options=blocks)
        self.values = jax.jit(self._values, static_argnums=0, compiler_options=blocks)
        self.value = jax.jit(lambda inputs, x: self._surface(inputs).value(x))
        self.thorough = jax.jit(self._thorough, compiler_options=compiler.for_hard_fits(likelihood))
        self.differentiable = jax.jit(self._differentiable)

    def _surface(self, inputs: Inputs) -> Surface:
        return Surface(self.likelihood, self.likelihood.prepare(inputs))

    def _across_lanes(self, per_fit: tuple[bool, ...], inputs: Inputs) -> Callable[..., Any]:
        """A `vmap` for functions of a surface and of arrays whose last axis is the lanes."""
        likelihood = self.likelihood
        varying = likelihood.depends([i for i, flag in enumerate(per_fit) if flag])

        def split(inputs: Inputs) -> list[dict[int, Any]]:
            prepared = likelihood.prepare(inputs)
            return [
                {k: v for k, v in prepared.items() if (k in varying) == own}
                for own in (True, False)
            ]

        axes = tuple(0 if flag else None for flag in per_fit)
        own, shared = jax.vmap(split, (axes,), [0, None])(inputs) if any(per_fit) else split(inputs)

        def across(function: Callable[..., Any], *arrays: Any) -> Any:
            def lane(own: dict[int, Any], arrays: Any) -> Any:
                return function(Surface(likelihood, shared | own), *arrays)

            return jax.vmap(lane, (0, -1), -1)(own, arrays)

        return across

    def _ascent(self, inputs: Inputs, controls: Array, tactics: Array) -> Array:
        surface, (start, *ends) = self._surface(inputs), controls
        if not len(start):
            return to_row(_evaluated(surface, start))
        end = ascend_alone(surface, start, Box(*ends), Tactics(*tactics))
        return to_row(self._finish(surface, end, controls))

    def _ascents(
        self, per_fit: tuple[bool, ...], inputs: Inputs, controls: Array, tactics: Array
    ) -> Array:
        across = self._across_lanes(per_fit, inputs)
        controls = controls.swapaxes(1, 2)
        start, *ends = controls
        if not len(start):
            return to_row(across(_evaluated, start))
        end = ascend(
            functools.partial(across, Surface.expand), start, Box(*ends), Tactics(*tactics)
        )
        return to_row(across(self._finish, end, controls))

    def _values(self, per_fit: tuple[bool, ...], inputs: Inputs, points: Array) -> Array:
        return self._across_lanes(per_fit, inputs)(Surface.value, points.T)

    def _thorough(self, inputs: Inputs, controls: Array, tactics: Array) -> Array:
        surface, (start, *ends) = self._surface(inputs), controls
        if not len(start):
            return to_row(_evaluated(surface, start))
        end, basis = maximise(surface, start, Box(*ends), Tactics(*tactics))
        return to_row(self._finish(surface, end, controls, basis))

    def _differentiable(self, inputs: Inputs, controls: Array, tactics: Array) -> Solution:
        start, lower, upper = controls
        inside = jnp.stack([jnp.clip(start, lower, upper), lower, upper])
        row = self._thorough(*jax.lax.stop_gradient((inputs, inside, tactics)))
        solution = from_rows(jax.lax.stop_gradient(row), len(start))
        return implicit.connect(
            self._surface(inputs), solution, lower, upper, self.covariance == "hessian"
        )

    def _finish(
        self, surface: Surface, end: Maximum, controls: Array, basis: Array | None = None
    ) -> Maximum:
        if self.covariance == "fisher":
            end = _with_expected_covariance(surface, end, basis)
        return _mirrored(end, self.likelihood.even, controls) if self.likelihood.even.any() else end


@functools.lru_cache(maxsize=CACHED_MODELS)
def programs_for(traced: Traced, free: tuple[Sequence[int], ...], covariance: str) -> Programs:
    likelihood = Likelihood(traced, free)
    checks.check_shapes(likelihood)
    checks.check_covariance(likelihood, covariance)
    return Programs(likelihood, covariance)


def _evaluated(surface: Surface, x: Array) -> Maximum:
    """The outcome when every parameter is fixed."""
    value, matrix, zero = surface.value(x), jnp.outer(x, x), jnp.zeros((), np.int32)
    status = jnp.where(jnp.isfinite(value), Status.CONVERGED.value, Status.NOT_FINITE.value)
    return Maximum(x, value, x, matrix, matrix, x > 0, status, zero, x, zero)


def _with_expected_covariance(surface: Surface, end: Maximum, basis: Array | None) -> Maximum:
    if basis is None:
        basis = jnp.diag(jnp.where(end.held, 0, 1).astype(end.x.dtype))
    information = surface.expand_along(end.x, basis, exact=False).curvature
    inverse, definite = inverse_of(information, jnp.all(basis == 0, axis=0))
    meaningful = definite & ~jnp.isnan(end.covariance)
    return end._replace(covariance=jnp.where(meaningful, basis @ inverse @ basis.T, np.nan))


def _mirrored(end: Maximum, even: np.ndarray, controls: Array) -> Maximum:
    """Give a parameter whose sign W ignores, such as a width, the sign that it started with."""
    start, lower, upper = controls
    crossed = (
        even
        & (jnp.sign(end.x) == -jnp.sign(start))
        & (lower < -end.x)
        & (-end.x < upper)
        & ~end.held
    )
    sign = jnp.where(crossed, -1, 1).astype(end.x.dtype)
    signs = jnp.outer(sign, sign)
    return end._replace(
        x=sign * end.x, score=sign * end.score, direction=sign * end.direction,
        curvature=signs * end.curvature, covariance=signs * end.covariance,
    )  # fmt: skip
