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
from jaxmle.likelihood.layout import Layout, array_module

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
    layout: Layout = dataclasses.field(metadata={"static": True})
    observations: int | None = dataclasses.field(metadata={"static": True})
    information: str = dataclasses.field(metadata={"static": True})  # which covariance this is

    @staticmethod
    def of(problem: Problem, solution: Solution) -> "Estimates":
        fixed, layout = problem.fixed, problem.layout
        if problem.fits is not None:
            fixed = tuple(
                None
                if value is None
                else array_module(value).broadcast_to(value, (problem.fits, *slot.shape))
                for value, slot in zip(fixed, layout.slots, strict=True)
            )
        return Estimates(
            solution, fixed, layout, problem.likelihood.observations, problem.settings.covariance
        )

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
        return self.layout.tree(self.solution.x, self.fixed)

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
        errors = self.solution.errors
        return (self.covariance() / errors[..., None] / errors[..., None, :]).clip(-1, 1)

    @_in_own_precision
    def criterion(self, price: float) -> Any:
        """An information criterion, given its price per parameter."""
        return float(price) * self.layout.size - 2 * self.solution.loglik
