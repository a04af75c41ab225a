"""The entry points."""

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxmle import storage
from jaxmle.engine import placement, precision
from jaxmle.engine.log_likelihood import pure_log_likelihood
from jaxmle.engine.problem import Settings
from jaxmle.engine.ragged import build_source
from jaxmle.inference import comparison, ratio
from jaxmle.inference.simulation import Simulate
from jaxmle.model.binding import Model, Signature, with_factors
from jaxmle.result import Fit, solved, tested
from jaxmle.solver.status import Status


def fit(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    weights: Any = None,
    frequencies: Any = None,
    covariance: str | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    devices: Any = None,
) -> Fit:
    """Maximise the log-likelihood W of a model.

    Args:
        model: A pure function that returns log-densities, `jm.observe(...)`, or a dict of
            those. Its arguments are bound by name to `data`, `start` and `fixed`.
        data: A mapping or a data frame. Only the entries that the model names are read.
        start: A first guess for each parameter: a number, an array or a pytree.
        bounds: `(lower, upper)` by name, with None for no bound.
        fixed: Parameters to hold, by name. These win over `start`.
        weights: An event or sampling weight for each row, or a dict of those by term.
        frequencies: How often each row occurred, or a dict of those by term.
        covariance: "hessian" (observed information, the default), "fisher" (expected
            information) or "sandwich" (robust to a wrong model; the default with `weights`).
        optimizer: An optax transformation to run first. Newton steps finish and verify.
        max_steps: The most steps to take, over all attempts.
        devices: Devices to spread the rows over, such as `jax.devices()`.

    Returns:
        The fit. If it is not `ok`, or clearly poor, a `FitWarning` says why.
    """
    settings = _settings(model, weights, covariance, optimizer, max_steps, devices, None)
    return tested(
        solved(
            build_source(settings, with_factors(data, weights, frequencies), start, fixed, bounds)
        )
    )


def fit_batch(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    weights: Any = None,
    frequencies: Any = None,
    covariance: str | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    devices: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit one model many times. Entries marked with `jm.each` differ per fit.

    The model is written for one fit, and the other arguments are those of `fit`.

    Args:
        devices: Devices to spread the fits over.
        dtype: "float64" (the default) or "float32".
        progress: Whether to show a progress bar. By default one appears on long work.

    Returns:
        One `Fit` whose fields have a leading axis. Each fit has its own `status`, and none warns.
    """
    settings = _settings(model, weights, covariance, optimizer, max_steps, devices, dtype)
    settings = settings._replace(batch=True, progress=progress)
    return solved(
        build_source(settings, with_factors(data, weights, frequencies), start, fixed, bounds)
    )


def log_likelihood(model: Model, data: Any) -> Callable[[Mapping[str, Any]], jax.Array]:
    """W as a pure function of a dict of parameters, for a sampler or a loss.

    Under `jit`, `vmap` or `grad` it follows the caller's precision; called plainly, it
    returns float64.
    """
    return pure_log_likelihood(Signature(model), data)


def likelihood_ratio(
    null: Fit,
    alternative: Fit,
    *,
    toys: int | None = None,
    seed: int = 0,
    simulate: Simulate | None = None,
) -> ratio.Ratio:
    """Test a model against a larger one that contains it, fitted to the same data.

    The test is against χ², or a mixture of two if the null puts a parameter on its bound.
    Where the null leaves a parameter without effect, such as the position of an absent peak,
    it is against toys.

    Args:
        null: The smaller model's fit.
        alternative: The larger model's.
        toys: Their number. Giving it forces the use of toys.
        seed: Of the toys.
        simulate: How to draw them, as in `Fit.toys`.
    """
    for role, one in (("null", null), ("alternative", alternative)):
        # With a signal held at zero, its position has no effect; the test allows for that.
        _require_ok(one, f"The {role}", idle_allowed=one is null and _only_idle(null, alternative))
    small, large = ((one._single("likelihood_ratio"), one._record) for one in (null, alternative))
    return ratio.likelihood_ratio(small, large, toys, seed, simulate)


def compare(*fits: Fit, **named: Fit) -> comparison.Comparison:
    """W, AIC, AICc, BIC and Akaike weights of fits to the same data. Keywords name the rows."""
    labelled: dict[str, Fit] = {}
    for i, one in enumerate(fits):
        _require_ok(one, f"Fit {i + 1}")
        name = getattr(one._source.settings.model.function, "__name__", "<") if one._source else "<"
        labelled[
            f"fit {i + 1}"
            if name[0] == "<"
            else f"{name} ({i + 1})"
            if name in labelled | named
            else name
        ] = one
    for name, one in named.items():
        _require_ok(labelled.setdefault(name, one), f"The fit {name!r}")
    if not labelled:
        raise ValueError("compare() needs at least one fit.")
    attached = [(one._single("compare"), one._record) for one in labelled.values() if one._source]
    comparison.require_same_data(attached, "compare()")
    return comparison.compare({name: one._record for name, one in labelled.items()})


def load(path: str | os.PathLike[str]) -> Fit:
    """Read what `Fit.save` wrote. It prints and tabulates; after `attach` it does everything."""
    return Fit(storage.load(path))


def _only_idle(null: Fit, alternative: Fit) -> bool:
    if not isinstance(null, Fit) or null.status is not Status.NOT_IDENTIFIED:
        return False
    flat = np.asarray(null._record.solution.direction) != 0
    return not null.hessian[flat].any() and set(np.array(null.names)[flat]) <= set(
        alternative.names
    )


def _require_ok(one: Any, role: str, idle_allowed: bool = False) -> None:
    if not isinstance(one, Fit) or one._record.shape:
        raise TypeError(
            f"{role} must be the result of a single fit; got "
            f"{'a batch' if isinstance(one, Fit) else type(one).__name__}."
        )
    if not one.ok and not idle_allowed:
        raise ValueError(
            f"{role} is not ok, so its W is not that of a proper maximum. {one.message}"
        )


def _settings(
    model: Model,
    weights: Any,
    covariance: str | None,
    optimizer: Any,
    max_steps: int | None,
    devices: Any,
    dtype: Any,
) -> Settings:
    if max_steps is not None and (not isinstance(max_steps, numbers.Integral) or max_steps < 0):
        raise ValueError(f"`max_steps` must be a whole number, zero or more; got {max_steps!r}.")
    if covariance not in (None, "hessian", "fisher", "sandwich"):
        raise ValueError(
            f"`covariance` must be 'hessian', 'fisher' or 'sandwich'; got {covariance!r}."
        )
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "`optimizer` must be an optax transformation, such as optax.adam(0.1); got "
            f"{optimizer!r}."
        )
    return Settings(
        Signature(model),
        covariance or ("hessian" if weights is None else "sandwich"),
        max_steps,
        precision.working_dtype(dtype),
        # Under a transform, the caller's own sharding decides where things run.
        devices=None if precision.under_transform() else placement.read_devices(devices),
        optimizer=optimizer,
    )
