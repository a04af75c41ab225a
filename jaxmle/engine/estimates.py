"""A solution in the user's terms: by name, and shaped like the start."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import Solution
from jaxmle.likelihood.bounds import Limits
from jaxmle.likelihood.columns import Each
from jaxmle.likelihood.layout import Layout, array_module, scalar_name
from jaxmle.likelihood.tracing import unflatten

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_own_precision(method: Method) -> Method:
    """Float64 results on a device would otherwise be cut to float32 by the first operation."""

    @functools.wraps(method)
    def scoped(self: "Estimates", *arguments: Any) -> Any:
        x = self.solution.x
        if isinstance(x, np.ndarray | jax.core.Tracer):
            return method(self, *arguments)
        with precision.scope(x.dtype):
            return method(self, *arguments)

    return scoped  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Estimates:
    solution: Solution
    fixed: tuple[Any, ...]  # per parameter array; None if it is wholly free
    limits: Limits
    observations: Any  # NaN if the model hides their number
    layout: Layout = dataclasses.field(metadata={"static": True})
    information: str = dataclasses.field(metadata={"static": True})  # which covariance this is
    bias: Any = None  # what has been taken off the values

    @staticmethod
    def of(problem: Problem, solution: Solution) -> "Estimates":
        fixed = problem.fixed
        limits = problem.limits
        layout = problem.layout
        count = problem.observations()
        if problem.fits is not None:

            def each(value: Any, shape: tuple[int, ...]) -> Any:
                return (
                    None
                    if value is None
                    else array_module(value).broadcast_to(value, (problem.fits, *shape))
                )

            shapes = {slot.label: slot.shape for slot in layout.slots}
            with precision.scope(problem.settings.dtype):
                fixed = tuple(map(each, fixed, shapes.values()))
                count = each(count, ())
                limits = {
                    label: [each(end, shapes[label]) for end in ends]
                    for label, ends in limits.items()
                }
        return Estimates(solution, fixed, limits, count, layout, problem.settings.covariance)

    @property
    def x(self) -> Any:
        return self.solution.x if self.bias is None else self.solution.x - self.bias

    @property
    def shape(self) -> tuple[int, ...]:
        """() for one fit."""
        return self.solution.status.shape

    @_in_own_precision
    def take(self, index: Any) -> "Estimates":
        return jax.tree.map(
            lambda leaf: leaf[index] if isinstance(leaf, jax.Array) else np.asarray(leaf[index]),
            self,
        )

    @_in_own_precision
    def values(self) -> dict[str, Any]:
        return self.layout.tree(self.x, self.fixed)

    @_in_own_precision
    def errors(self) -> dict[str, Any]:
        return self.layout.tree(
            self.solution.errors, [np.zeros((), self.solution.x.dtype)] * len(self.fixed)
        )

    @_in_own_precision
    def at_bound(self) -> dict[str, Any]:
        return self.layout.tree(self.solution.held, [np.False_] * len(self.fixed))

    @_in_own_precision
    def covariance(self, picked: np.ndarray | None = None) -> Any:
        held, covariance = self.solution.held, self.solution.covariance
        matrix = array_module(covariance).where(
            held[..., None] | held[..., None, :], np.nan, covariance
        )
        return matrix if picked is None else matrix[..., picked[:, None], picked]

    @_in_own_precision
    def correlation(self) -> Any:
        errors, covariance = self.solution.errors, self.covariance()
        xp = array_module(covariance)
        # No NaN may enter the arithmetic, or it would reach the derivatives of the other elements.
        unknown, errors = xp.isnan(covariance), xp.where(errors > 0, errors, 1)
        ratio = xp.where(unknown, 0, covariance) / errors[..., None] / errors[..., None, :]
        return xp.where(unknown, np.nan, ratio.clip(-1, 1))

    @_in_own_precision
    def aic(self) -> Any:
        return 2 * self.layout.size - 2 * self.solution.loglik

    @_in_own_precision
    def bic(self) -> Any:
        count = array_module(self.observations).maximum(self.observations, 1)
        return array_module(count).log(count) * self.layout.size - 2 * self.solution.loglik

    def request(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The `start`, `fixed` and `bounds` that pose this fit again, from where it ended."""

        def given(value: Any) -> Any:
            value = np.asarray(value)
            return (
                value if not self.shape else value[0] if np.all(value == value[:1]) else Each(value)
            )

        layout, fixed = self.layout, {}
        arrays = layout.unpack(np.asarray(self.solution.x), jax.tree.map(np.asarray, self.fixed))
        start = [Each(array) if self.shape else array for array in arrays]
        for i, (value, (slot, free, _)) in enumerate(zip(self.fixed, layout.spans(), strict=True)):
            if value is not None and not len(free):
                start[i] = fixed[slot.label] = given(value)
            elif value is not None:
                flat = np.reshape(value, (*self.shape, -1))
                fixed |= {
                    scalar_name(slot, k): given(flat[..., k])
                    for k in np.setdiff1d(range(flat.shape[-1]), free)
                }
        bounds = {label: tuple(map(given, ends)) for label, ends in self.limits.items()}
        return unflatten(layout.structures, start), fixed, bounds
