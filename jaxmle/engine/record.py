"""All of a fit but its model and its data: what is printed, saved and passed through `jit`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.modes import find_modes, method_of, with_spreads_held
from jaxmle.engine.problem import Problem
from jaxmle.model.bounds import BoundsByLabel
from jaxmle.model.data import Each
from jaxmle.model.parameters import Layout, scalar_name
from jaxmle.model.tracing import Form, unflatten
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion
from jaxmle.solver.solution import Solution


def _in_own_precision[Method: Callable[..., Any]](method: Method) -> Method:
    """Float64 results on a device would otherwise be cut to float32 by the first operation."""

    @functools.wraps(method)
    def scoped(self: Record, *arguments: Any) -> Numeric:
        x = self.solution.x
        if isinstance(x, np.ndarray):
            return method(self, *arguments)
        traced = isinstance(x, jax.core.Tracer)
        with lenient_promotion(), contextlib.nullcontext() if traced else precision.scope(x.dtype):
            return method(self, *arguments)

    return scoped  # type: ignore[return-value]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "solution",
        "fixed",
        "bounds",
        "observations",
        "bias",
        "units",
        "latent_errors",
        "keys",
    ],
    meta_fields=[
        "layout",
        "information",
        "unit_name",
        "nodes",
        "shared_names",
        "maximised_out",
        "key_names",
    ],
    drop_fields=["notes", "factors", "maxima", "shared"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A pytree of the numbers. In a batch, each has a leading axis of fits."""

    solution: Solution
    fixed: tuple[Numeric | None, ...]  # for each parameter array; None if it is wholly free
    bounds: BoundsByLabel
    observations: Numeric  # NaN if the model hides their number
    layout: Layout
    information: str  # which covariance this is
    bias: Numeric | None = None  # what has been taken off the values
    units: Numeric | None = None  # how many are independent, if the sandwich or `clusters` says
    unit_name: str = ""  # what they are, such as "clusters"
    # These are saved, but stay behind when a batch is indexed or a fit passes through a transform.
    notes: tuple[str, ...] = ()  # for the summary
    factors: Mapping[str, Any] | None = None  # a loaded fit's weights, frequencies and clusters
    maxima: tuple[Solution, ...] = ()  # from a restart
    shared: Record | None = None  # of the parameters that the fits of a batch have in common
    # The modes of latent variables are in `fixed`. These are their errors, for each array.
    latent_errors: tuple[Numeric | None, ...] = ()
    nodes: int = 1  # of their quadrature
    shared_names: tuple[str, ...] = ()  # the parameters that were common to a batch
    maximised_out: int = 0  # in the record of those, how many others the fits have in all
    # The keys of a groupby, as a file holds them: an array for each level, and its name.
    keys: tuple[np.ndarray, ...] = ()
    key_names: tuple[str | None, ...] = ()

    @staticmethod
    def of(problem: Problem, solution: Solution) -> Record:
        """The record of a solved problem."""
        if problem.settings.latent:
            solution = with_spreads_held(problem, solution)
        fixed = problem.fixed
        bounds = problem.bounds
        layout = problem.layout
        count, units, unit_name = problem.observations(), None, ""
        if problem.settings.covariance == "sandwich" or problem.likelihood.clustered:
            found = problem.likelihood.structure.units
            units, unit_name = found.count(problem.inputs, problem.per_fit), found.name
            units = array_module(units).asarray(units, float)
        if problem.fits is not None:

            def each(value: Numeric, shape: tuple[int, ...]) -> Numeric:
                return (
                    None
                    if value is None
                    else array_module(value).broadcast_to(value, (problem.fits, *shape))
                )

            shapes = {slot.label: slot.shape for slot in layout.slots}
            with precision.scope(problem.settings.dtype):
                fixed = tuple(map(each, fixed, shapes.values(), strict=False))
                count, units = each(count, ()), each(units, ())
                bounds = {
                    label: [each(end, shapes[label]) for end in ends]
                    for label, ends in bounds.items()
                }
        kind = problem.settings.covariance
        record = Record(solution, fixed, bounds, count, layout, kind, None, units, unit_name)
        if not problem.settings.latent:
            return record
        modes, errors = find_modes(problem, solution)
        fixed = tuple(old if new is None else new for old, new in zip(fixed, modes, strict=True))
        nodes = method_of(problem).nodes
        return dataclasses.replace(record, fixed=fixed, latent_errors=errors, nodes=nodes)

    @property
    def parameter_count(self) -> int:
        """The p of AIC and BIC."""
        return self.layout.size + self.maximised_out

    @property
    def latent(self) -> tuple[str, ...]:
        """The parameters that were integrated out."""
        return tuple(dict.fromkeys(s.name for s in self.layout.slots if s.form == Form.LATENT))

    @property
    def fixed_errors(self) -> tuple[Numeric, ...]:
        """For each parameter array, the errors of what is not free: zero unless it is latent."""
        zero = np.zeros((), self.solution.x.dtype)
        return tuple(
            zero if e is None else e for e in self.latent_errors or [None] * len(self.fixed)
        )

    @property
    def x(self) -> Numeric:
        return self.solution.x if self.bias is None else self.solution.x - self.bias

    @property
    def is_traced(self) -> bool:
        # Under `grad` alone the status is concrete, and only what has a derivative is traced.
        has_tracer = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self))
        return has_tracer or not isinstance(
            self.solution.status, np.ndarray | np.generic | jax.Array
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """() for one fit."""
        return self.solution.status.shape

    @_in_own_precision
    def take(self, index: Numeric) -> Record:
        return jax.tree.map(
            lambda leaf: leaf[index] if isinstance(leaf, jax.Array) else np.asarray(leaf[index]),
            self,
        )

    @_in_own_precision
    def values(self) -> dict[str, Any]:
        return self.layout.tree(self.x, self.fixed)

    @_in_own_precision
    def errors(self) -> dict[str, Any]:
        return self.layout.tree(self.solution.errors, self.fixed_errors)

    @_in_own_precision
    def at_bound(self) -> dict[str, Any]:
        return self.layout.tree(self.solution.held, [np.False_] * len(self.fixed))

    @_in_own_precision
    def covariance(self, picked: np.ndarray | None = None) -> Numeric:
        held, covariance = self.solution.held, self.solution.covariance
        matrix = array_module(covariance).where(
            held[..., None] | held[..., None, :], np.nan, covariance
        )
        return matrix if picked is None else matrix[..., picked[:, None], picked]

    @_in_own_precision
    def correlation(self) -> Numeric:
        errors, covariance = self.solution.errors, self.covariance()
        xp = array_module(covariance)
        # No NaN may enter the arithmetic, or it would reach the derivatives of the other elements.
        unknown, errors = xp.isnan(covariance), xp.where(errors > 0, errors, 1)
        ratio = xp.where(unknown, 0, covariance) / errors[..., None] / errors[..., None, :]
        return xp.where(unknown, np.nan, ratio.clip(-1, 1))

    @_in_own_precision
    def aic(self) -> Numeric:
        return 2 * self.parameter_count - 2 * self.solution.loglik

    @_in_own_precision
    def bic(self) -> Numeric:
        count = array_module(self.observations).maximum(self.observations, 1)
        return array_module(count).log(count) * self.parameter_count - 2 * self.solution.loglik

    def request(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The `start`, `fixed` and `bounds` that build this fit again, from where it ended."""

        def given(value: Numeric) -> Numeric:
            value = np.asarray(value)
            return (
                value
                if not self.shape
                else value[0]
                if len(value) and np.all(value == value[:1])
                else Each(value)
            )

        layout, fixed = self.layout, {}
        arrays = layout.unpack(np.asarray(self.solution.x), jax.tree.map(np.asarray, self.fixed))
        start = [Each(array) if self.shape else array for array in arrays]
        for i, (value, (slot, free, _)) in enumerate(zip(self.fixed, layout.spans(), strict=True)):
            if slot.form == Form.LATENT:
                start[i] = given(value)
            elif value is not None and not len(free):
                start[i] = fixed[slot.label] = given(value)
            elif value is not None:
                flat = np.reshape(value, (*self.shape, math.prod(slot.shape)))
                fixed |= {
                    scalar_name(slot, k): given(flat[..., k])
                    for k in np.setdiff1d(range(flat.shape[-1]), free)
                }
        bounds = {label: tuple(map(given, ends)) for label, ends in self.bounds.items()}
        return unflatten(layout.structures, start), fixed, bounds
