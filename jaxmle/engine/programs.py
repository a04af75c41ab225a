"""The compiled programs of one likelihood, and the bounded cache that holds them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from jaxmle.engine import compiler, placement
from jaxmle.engine.finish import Normalised, evaluated, finish
from jaxmle.engine.placement import SPLIT, WHOLE, Devices
from jaxmle.engine.solution import to_row
from jaxmle.likelihood import checks
from jaxmle.likelihood.likelihood import Likelihood
from jaxmle.likelihood.surface import Surface
from jaxmle.likelihood.tracing import Traced
from jaxmle.solver.ascent import Tactics, ascend
from jaxmle.solver.maximise import ascend_alone, maximise
from jaxmle.solver.records import Box, Maximum

CACHED_MODELS = 32

Inputs = Sequence[Any]
PerFit = tuple[bool, ...]


def input_axes(per_fit: PerFit) -> tuple[int | None, ...]:
    """For a `vmap` over the fits."""
    return tuple(0 if own else None for own in per_fit)


class Programs:
    """Each is compiled on first use.

    `inputs` are the likelihood's, `per_fit` says which have a leading axis of fits, and
    `controls` stacks the start, the lower and the upper bounds.
    """

    def __init__(self, likelihood: Likelihood, covariance: str, devices: Devices) -> None:
        self.likelihood, self.covariance, self.devices = likelihood, covariance, devices
        everywhere = devices and NamedSharding(placement.mesh(devices), WHOLE)
        jit = functools.partial(jax.jit, out_shardings=everywhere) if devices else jax.jit
        blocks = compiler.for_blocks(likelihood)
        rare = compiler.for_hard_fits(likelihood)
        self.ascent = jit(self.ascend_one, compiler_options=compiler.for_one_fit(likelihood))
        self.ascents = jit(self._spread_ascents, static_argnums=0, compiler_options=blocks)
        self.values = jit(self._values, static_argnums=0, compiler_options=blocks)
        self.thorough = jit(lambda *given: self.maximise_one(*given)[0], compiler_options=rare)
        # These two take a function of a surface and of arrays.
        self.call = jit(self.call_one, static_argnums=0, compiler_options=rare)
        self.calls = jit(self._calls, static_argnums=(0, 1), compiler_options=compiler.WIDE)
        self._nested: dict[Any, Any] = {}

    def nested(self, function: Callable[..., Any], *static: Any) -> Any:
        """`function(self, *static, ...)`, without the options that a transform forbids."""
        key = function, static
        if key not in self._nested:
            self._nested[key] = jax.jit(functools.partial(function, self, *static))
        return self._nested[key]

    def surface(self, inputs: Inputs) -> Surface:
        if self.devices:
            # An input that is split over devices comes with padding.
            shapes = map(self.likelihood.program.shape, self.likelihood.program.inputs)
            pairs = zip(inputs, shapes, strict=True)
            inputs = [a[: shape[0]] if a is not None and shape else a for a, shape in pairs]
        return Surface(self.likelihood, self.likelihood.prepare(inputs))

    def call_one(self, function: Callable[..., Any], inputs: Inputs, *arrays: Any) -> Any:
        return function(self.surface(inputs), *arrays)

    def ascend_one(self, inputs: Inputs, controls: Array, tactics: Array) -> Array:
        surface, (start, *ends) = self.surface(inputs), controls
        if not len(start):
            return to_row(evaluated(surface, start))
        end = ascend_alone(Normalised.of(surface), start, Box(*ends), Tactics(*tactics))
        return to_row(self._finish(surface, end, controls))

    def maximise_one(self, inputs: Inputs, controls: Array, tactics: Array) -> tuple[Array, Array]:
        """Also returns the basis along which the curvature is well conditioned."""
        surface, (start, *ends) = self.surface(inputs), controls
        if not len(start):
            return to_row(evaluated(surface, start)), jnp.diag(start)
        objective = Normalised.of(surface)
        end, basis = maximise(objective, start, Box(*ends), Tactics(*tactics))
        basis /= jnp.sqrt(objective.unit) if isinstance(objective, Normalised) else 1
        finished = self._finish(surface, end, controls, basis)
        return to_row(finished), basis * jnp.where(finished.x == end.x, 1, -1)[:, None]

    def ascend_many(
        self, per_fit: PerFit, inputs: Inputs, controls: Array, tactics: Array
    ) -> Array:
        """Here the lanes are the first axis of `controls`."""
        across = self._across_lanes(per_fit, inputs)
        controls = jnp.moveaxis(controls, 0, -1)
        start, *ends = controls
        if not len(start):
            return to_row(across(evaluated, start))
        expand = functools.partial(across, lambda surface, *at: Normalised.of(surface).expand(*at))
        end = ascend(expand, start, Box(*ends), Tactics(*tactics))
        return to_row(across(self._finish, end, controls))

    def _spread_ascents(
        self, per_fit: PerFit, inputs: Inputs, controls: Array, tactics: Array
    ) -> Array:
        program = functools.partial(self.ascend_many, per_fit)
        if self.devices:
            specs = tuple(SPLIT if own else WHOLE for own in per_fit), SPLIT, WHOLE
            mesh = placement.mesh(self.devices)
            program = jax.shard_map(
                program, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False
            )
        return program(inputs, controls, tactics)

    def _values(self, per_fit: PerFit, inputs: Inputs, points: Array) -> Array:
        return self._across_lanes(per_fit, inputs)(Surface.value, points.T)

    def _calls(
        self,
        function: Callable[..., Any],
        per_fit: PerFit,
        inputs: Inputs,
        arrays: Any,
        shared: Any,
    ) -> Any:
        axes = input_axes(per_fit)
        one = functools.partial(self.call_one, function)
        return jax.vmap(one, (axes, *[0] * len(arrays), *[None] * len(shared)))(
            inputs, *arrays, *shared
        )

    def _finish(
        self, surface: Surface, end: Maximum, controls: Array, basis: Array | None = None
    ) -> Maximum:
        return finish(surface, end, controls, self.covariance, basis)

    def _across_lanes(self, per_fit: PerFit, inputs: Inputs) -> Callable[..., Any]:
        """A `vmap` for functions of a surface and of arrays whose last axis is the lanes."""
        likelihood = self.likelihood
        varying = likelihood.depends([i for i, flag in enumerate(per_fit) if flag])

        def split(inputs: Inputs) -> list[dict[int, Any]]:
            prepared = self.surface(inputs).prepared
            return [
                {k: v for k, v in prepared.items() if (k in varying) == own}
                for own in (True, False)
            ]

        axes = input_axes(per_fit)
        own, shared = jax.vmap(split, (axes,), [0, None])(inputs) if any(per_fit) else split(inputs)

        def across(function: Callable[..., Any], *arrays: Any) -> Any:
            def lane(own: dict[int, Any], arrays: Any) -> Any:
                return function(Surface(likelihood, shared | own), *arrays)

            return jax.vmap(lane, (0, -1), -1)(own, arrays)

        return across


def programs_for(
    traced: Traced, free: tuple[Sequence[int], ...], covariance: str, devices: Devices, batch: bool
) -> Programs:
    # Blocks of rows would cut across the devices that share the rows of one fit.
    for_one_cpu = placement.is_cpu(devices) and (batch or devices is None)
    return _cached(traced, free, covariance, devices, for_one_cpu)


@functools.lru_cache(maxsize=CACHED_MODELS)
def _cached(
    traced: Traced,
    free: tuple[Sequence[int], ...],
    covariance: str,
    devices: Devices,
    for_one_cpu: bool,
) -> Programs:
    likelihood = Likelihood(traced, free, for_one_cpu)
    checks.check_shapes(likelihood)
    checks.check_covariance(likelihood, covariance)
    return Programs(likelihood, covariance, devices)
