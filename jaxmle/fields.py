"""The numbers of a `Fit`, which need neither its model nor its data."""

import functools
from typing import Any

import jax
import numpy as np

from jaxmle.display.messages import message
from jaxmle.engine.estimates import Estimates
from jaxmle.reporting import frame, report
from jaxmle.solver.status import Status


class Fields:
    """In a batch each has a leading axis of fits."""

    _estimates: Estimates

    @property
    def values(self) -> dict[str, Any]:
        """The estimates, shaped like `start`, with the fixed parameters."""
        return self._estimates.values()

    @property
    def errors(self) -> dict[str, Any]:
        """Standard errors: 0 for a fixed parameter, NaN where an error would mean nothing."""
        return self._estimates.errors()

    @property
    def at_bound(self) -> dict[str, Any]:
        """Whether each parameter is held by one of its bounds."""
        return self._estimates.at_bound()

    @property
    def names(self) -> tuple[str, ...]:
        """The free scalars, in the order of the model's signature."""
        return self._estimates.layout.names

    @property
    def covariance(self) -> Any:
        """Of the free scalars, with NaN for those whose error is NaN."""
        return self._estimates.covariance()

    def covariance_of(self, *names: str) -> Any:
        """The covariance matrix of the named scalars or whole arrays, in that order."""
        picked = np.array(
            [i for name in names for i in self._estimates.layout.positions(name)], int
        )
        return self._estimates.covariance(picked)

    @property
    def correlation(self) -> Any:
        """The covariance, divided by the errors."""
        return self._estimates.correlation()

    @property
    def score(self) -> Any:
        """The gradient of W."""
        return self._estimates.solution.score

    @property
    def hessian(self) -> Any:
        """The second derivatives of W: negative definite at a maximum."""
        return self._estimates.solution.hessian

    @property
    def loglik(self) -> Any:
        """W at the maximum, constants included."""
        return _plain(self._estimates.solution.loglik)

    @property
    def aic(self) -> Any:
        """2 p - 2 W, for p free scalars."""
        return self._estimates.aic()

    @property
    def bic(self) -> Any:
        """p ln n - 2 W, for n observations. NaN if the model hides n in a sum of its own."""
        return self._estimates.bic()

    @property
    def steps(self) -> Any:
        """The number of steps that the solver tried."""
        return _plain(self._estimates.solution.steps, int)

    @property
    def status(self) -> Any:
        """A `Status`; in a batch or under a transform, an array of their values."""
        return _plain(self._estimates.solution.status, Status)

    @property
    def ok(self) -> Any:
        """Whether the point is a maximum, with errors that mean what they say."""
        return _plain(self._estimates.solution.ok, bool)

    @functools.cached_property
    def message(self) -> Any:
        """What happened, to which parameter, and what to try."""
        if self._estimates.shape:
            messages = [
                message(report(self._estimates.take(i))) for i in np.ndindex(self._estimates.shape)
            ]
            return np.array(messages, object).reshape(self._estimates.shape)
        return message(report(self._estimates))

    def to_frame(self) -> Any:
        """A pandas data frame: a row per scalar parameter, or for a batch a row per fit."""
        return frame(self._estimates)


def _plain(array: Any, convert: Any = None) -> Any:
    """A single concrete number as a scalar, and anything else as it is."""
    if array.ndim or isinstance(array, jax.core.Tracer):
        return array
    if convert is not None:
        return convert(array.item())
    return array[()] if isinstance(array, np.ndarray) else array
