"""Functions of the parameters: their errors, and their profile-likelihood intervals."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.display.rounding import with_error
from jaxmle.distributions import Normal
from jaxmle.engine import precision
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.engine.solve import solve
from jaxmle.inference.profiler import Profiler
from jaxmle.ir import derivatives
from jaxmle.model.binding import Signature
from jaxmle.model.data import Each
from jaxmle.model.terms import observe
from jaxmle.model.tracing import explained
from jaxmle.solver.arrays import Numeric, array_module
from jaxmle.solver.solution import Solution

NAME = "the function"
TIE = 3e-3  # errors; an interval's ends are off by half its square


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derived:
    """A function of the parameters, with its error to first order."""

    value: Any
    error: Any
    _slopes: Any  # (fits, elements, parameters), without the fits for a single one
    _spread: Any  # the slopes times the covariance

    @functools.cached_property
    def covariance(self) -> Any:
        """Shaped like the value, twice over."""
        own = self.value.shape[self._slopes.ndim - 2 :]
        return (self._spread @ self._slopes.mT).reshape(self.value.shape + own)[()]

    def __repr__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or self.value.size > 12:
            return f"Derived(value={self.value}, error={self.error})"
        pairs = zip(np.ravel(self.value).tolist(), np.ravel(self.error).tolist(), strict=True)
        return ", ".join(with_error(*pair) for pair in pairs)


def bound_by_name(
    function: Callable[..., Any], names: list[str]
) -> Callable[[dict[str, Any]], Any]:
    signature = Signature(function, "function")
    signature.require(names, "the fit's parameters")

    def call(parameters: dict[str, Any]) -> Any:
        try:
            return jnp.asarray(
                signature({name: parameters[name] for name in signature.ordered(names)}), float
            )
        except jax.errors.JAXTypeError as error:
            raise explained(error, []) from None

    return call


def propagate(estimates: Record, function: Callable[..., Any]) -> Derived:
    layout = estimates.layout
    call = bound_by_name(function, [name for name, _ in layout.structures])

    def linearised(x: Any, fixed: Any) -> Any:
        def at(x: Any) -> Any:
            return call(layout.tree(x, fixed))

        value = at(x)
        return value, derivatives.jacobian(at, x).reshape(value.size, len(x))

    for _ in estimates.shape:
        linearised = jax.vmap(linearised)
    traced = precision.under_transform()
    with precision.scope(precision.working_dtype() if traced else estimates.x.dtype):
        value, slopes = linearised(jnp.asarray(estimates.x), estimates.fixed)
        if not traced and isinstance(estimates.x, np.ndarray):
            value, slopes = np.asarray(value)[()], np.asarray(slopes)
        xp, covariance = array_module(slopes), estimates.covariance()
        # A parameter without an error spoils only what depends on it.
        unknown = xp.isnan(xp.diagonal(covariance, axis1=-2, axis2=-1))[..., None, :]
        spoilt = xp.any(unknown & (slopes != 0), axis=-1, keepdims=True)
        spread = slopes @ xp.where(xp.isnan(covariance), 0, covariance)
        variance = xp.where(spoilt[..., 0], 1, xp.maximum((spread * slopes).sum(axis=-1), 0))
        error = xp.where(spoilt[..., 0], np.nan, xp.sqrt(variance)).reshape(value.shape)[()]
        return Derived(
            value, error, xp.where(spoilt, np.nan, slopes), xp.where(spoilt, np.nan, spread)
        )


def as_parameter(
    problem: Problem, estimates: Record, function: Callable[..., Any]
) -> tuple[Problem, Solution]:
    """The fit again, with one more parameter that a narrow normal term ties to the function.

    Whatever maximises W plus that term lies on the function's profile.
    """
    call = bound_by_name(function, [name for name, _ in estimates.layout.structures])
    derived = propagate(dataclasses.replace(estimates, bias=None), function)
    if derived.value.shape != estimates.shape:
        raise ValueError(
            f"interval() needs a function that returns one number; got shape {derived.value.shape}."
        )
    value, width = derived.value, derived.error
    strength: Numeric = 1.0
    if precision.under_transform():
        value, width = jax.lax.stop_gradient((value, width))
    else:
        profiler = Profiler(problem, estimates.solution)
        value, strength = np.asarray(value), profiler.strength.reshape(value.shape)
        rough = _rough_error(estimates, profiler, function).reshape(value.shape)
        width = np.where(np.asarray(width) > 0, width, rough)
    xp = array_module(width)
    width = TIE * xp.sqrt(strength) * xp.where(width > 0, width, 1e-3 * xp.abs(value) + 1e-6)

    def tied(terms: Terms, arguments: dict[str, Any]) -> Terms:
        gap = call(arguments) - arguments[NAME]
        return terms | {NAME: observe(0, Normal(gap, arguments["(width)"]))}

    mark: Callable[[Any], Any] = Each if estimates.shape else lambda array: array
    wider = derive_problem(
        problem, estimates.solution.x, tied, {"(width)": mark(width)}, {NAME: mark(value)}
    )
    return wider, solve(wider, warm=True)


def _rough_error(estimates: Record, profiler: Profiler, function: Callable[..., Any]) -> np.ndarray:
    """A rough error of the function, where some parameter has none."""
    if not np.isnan(profiler.top.errors).any():
        return np.zeros(len(profiler.top.x))
    scales = profiler.scales().reshape(estimates.x.shape)
    guessed = estimates.solution._replace(
        covariance=scales[..., None] ** 2 * np.eye(scales.shape[-1]),
        held=np.zeros(scales.shape, bool),
    )
    return np.asarray(propagate(dataclasses.replace(estimates, solution=guessed), function).error)
