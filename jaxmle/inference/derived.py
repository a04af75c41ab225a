"""Functions of the parameters, with their errors to first order: the delta method."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmle.display.rounding import with_error
from jaxmle.engine import precision
from jaxmle.engine.record import Record
from jaxmle.ir import derivatives
from jaxmle.model.binding import Signature
from jaxmle.model.parameters import Layout
from jaxmle.model.tracing import explained
from jaxmle.solver.arrays import Numeric, array_module

Function = Callable[..., ArrayLike]  # of some parameters, which are passed by name
MOST_PRINTED = 12  # elements that are shown each with its error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derived:
    """A function of the parameters, with its error to first order.

    Attributes:
        value: The function at the estimates. In a batch it has a leading axis of fits.
        error: Shaped like `value`. It is NaN where that depends on a parameter without an error.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> fit.propagate(lambda a, b: a + b)
        3.07 ± 0.29
    """

    value: Numeric
    error: Numeric
    _slopes: Numeric  # (fits, elements, parameters), without the fits for a single one
    _spread: Numeric  # the slopes times the covariance

    @functools.cached_property
    def covariance(self) -> Numeric:
        """The covariance of the elements of `value`, whose shape it has twice over.

        Example:
            >>> def line(x, y, a, b):
            ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
            >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
            >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
            >>> ends = fit.propagate(lambda a, b: a + b * np.array([0, 2]))
            >>> print(ends.covariance.round(3))
            [[ 0.208 -0.042]
             [-0.042  0.208]]
        """
        own = self.value.shape[self._slopes.ndim - 2 :]
        return (self._spread @ self._slopes.mT).reshape(self.value.shape + own)[()]

    def __repr__(self) -> str:
        if isinstance(self.value, jax.core.Tracer) or self.value.size > MOST_PRINTED:
            return f"Derived(value={self.value}, error={self.error})"
        pairs = zip(np.ravel(self.value).tolist(), np.ravel(self.error).tolist(), strict=True)
        return ", ".join(with_error(*pair) for pair in pairs)


def bound_by_name(function: Function, layout: Layout) -> Callable[[Mapping[str, Numeric]], Array]:
    """The function, taking all parameters in one mapping and picking those that it names."""
    names = [name for name, _ in layout.structures]
    signature = Signature(function, "function")
    signature.require(names, "the fit's parameters")

    def call(parameters: Mapping[str, Numeric]) -> Array:
        try:
            chosen = {name: parameters[name] for name in signature.ordered(names)}
            return jnp.asarray(signature(chosen), float)
        except jax.errors.JAXTypeError as error:
            raise explained(error, []) from None

    return call


def precision_of(record: Record) -> np.dtype:
    """That of the fit, or under a transform that of the caller."""
    return precision.working_dtype() if precision.under_transform() else record.x.dtype


def linearise(record: Record, function: Function) -> tuple[Numeric, Numeric]:
    """The function at the estimates, and its slopes: (elements, parameters) for each fit."""
    layout = record.layout
    call = bound_by_name(function, layout)

    def of_fit(x: Array, fixed: tuple[Numeric, ...]) -> tuple[Array, Array]:
        def at(x: Array) -> Array:
            return call(layout.tree(x, fixed))

        value = at(x)
        return value, derivatives.jacobian(at, x).reshape(value.size, len(x))

    for _ in record.shape:
        of_fit = jax.vmap(of_fit)
    with precision.scope(precision_of(record)):
        value, slopes = of_fit(jnp.asarray(record.x), record.fixed)
    if precision.under_transform() or not isinstance(record.x, np.ndarray):
        return value, slopes
    return np.asarray(value)[()], np.asarray(slopes)


def propagate(record: Record, function: Function) -> Derived:
    """See `Fit.propagate`."""
    value, slopes = linearise(record, function)
    with precision.scope(precision_of(record)):
        xp, covariance = array_module(slopes), record.covariance()
        # A parameter without an error spoils only what depends on it.
        unknown = xp.isnan(xp.diagonal(covariance, axis1=-2, axis2=-1))[..., None, :]
        spoilt = xp.any(unknown & (slopes != 0), axis=-1, keepdims=True)
        spread = slopes @ xp.where(xp.isnan(covariance), 0, covariance)
        variance = xp.where(spoilt[..., 0], 1, xp.maximum((spread * slopes).sum(axis=-1), 0))
        error = xp.where(spoilt[..., 0], np.nan, xp.sqrt(variance)).reshape(value.shape)[()]
        return Derived(
            value, error, xp.where(spoilt, np.nan, slopes), xp.where(spoilt, np.nan, spread)
        )
