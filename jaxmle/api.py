"""The entry points."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxmle.engine import precision
from jaxmle.engine.evaluation import pure_log_likelihood
from jaxmle.engine.posing import pose
from jaxmle.engine.problem import Settings
from jaxmle.likelihood.binding import Model, Signature
from jaxmle.result import Fit, solved


def fit(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    covariance: str | None = None,
    max_steps: int | None = None,
) -> Fit:
    """Maximise the log-likelihood W of a model.

    Args:
        model: A pure function that returns log-densities, `jm.observe(...)`, or a dict of
            those. Its arguments are bound by name to `data`, `start` and `fixed`.
        data: A mapping or a data frame. Only the entries that the model names are read.
        start: A first guess for each parameter: a number, an array or a pytree.
        bounds: `(lower, upper)` by name, with None for no bound.
        fixed: Parameters to hold, by name. These win over `start`.
        covariance: "hessian" (observed information, the default) or "fisher" (expected).
        max_steps: The most steps to take, over all attempts.

    Returns:
        The fit. If it is not `ok`, a `FitWarning` says why.
    """
    settings = _settings(model, covariance, max_steps, None)
    return solved(pose(settings, data, start, fixed, bounds))


def fit_batch(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    covariance: str | None = None,
    max_steps: int | None = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit one model many times. Entries marked with `jm.each` differ per fit.

    The model is written for one fit, and the other arguments are those of `fit`.

    Args:
        dtype: "float64" (the default) or "float32".
        progress: Whether to show a progress bar. By default one appears on long work.

    Returns:
        One `Fit` whose fields have a leading axis. Each fit has its own `status`, and none warns.
    """
    settings = _settings(model, covariance, max_steps, dtype)._replace(
        batch=True, progress=progress
    )
    return solved(pose(settings, data, start, fixed, bounds))


def log_likelihood(model: Model, data: Any) -> Callable[[Mapping[str, Any]], jax.Array]:
    """W as a pure function of a dict of parameters, for a sampler or a loss.

    Under `jit`, `vmap` or `grad` it follows the caller's precision; called plainly, it
    returns float64.
    """
    return pure_log_likelihood(Signature(model), data)


def _settings(model: Model, covariance: str | None, max_steps: int | None, dtype: Any) -> Settings:
    if max_steps is not None and (not isinstance(max_steps, numbers.Integral) or max_steps < 0):
        raise ValueError(f"`max_steps` must be a whole number, zero or more; got {max_steps!r}.")
    if covariance not in (None, "hessian", "fisher"):
        raise ValueError(f"`covariance` must be 'hessian' or 'fisher'; got {covariance!r}.")
    return Settings(
        Signature(model), covariance or "hessian", max_steps, precision.working_dtype(dtype)
    )
