"""Pose a problem again from the numbers of an earlier fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmle.engine import batch
from jaxmle.engine.estimates import Estimates
from jaxmle.engine.posing import repose
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.ragged import Ragged, merged, pose_any
from jaxmle.likelihood import binding
from jaxmle.likelihood.binding import FREQUENCIES, WEIGHTS, Model, Signature
from jaxmle.likelihood.columns import column_names
from jaxmle.likelihood.layout import is_part
from jaxmle.likelihood.surface import Surface


def with_factors(
    data: Any, weights: Any, frequencies: Any, kept: Mapping[str, Any] | None = None
) -> Any:
    """The data, with `weights` and `frequencies` among its entries."""
    given = {
        name: value
        for name, value in ((WEIGHTS, weights), (FREQUENCIES, frequencies))
        if value is not None
    }
    factors = dict(kept or {}) | {
        name: dict(v) if isinstance(v, Mapping) else v for name, v in given.items()
    }
    return {name: data[name] for name in column_names(data)} | factors if factors else data


def attach(
    estimates: Estimates, model: Model, data: Any, like: Mapping[str, Any] | None
) -> tuple[Estimates, Problem | Ragged]:
    if len(estimates.shape) > 1:
        raise ValueError(
            f"attach() takes one fit or one batch, but these have the shape {estimates.shape}; "
            "index them first."
        )
    if like is not None:
        structures = tuple(
            (name, binding.parameter(name, like[name], "like").structure if name in like else old)
            for name, old in estimates.layout.structures
        )
        estimates = dataclasses.replace(
            estimates, layout=dataclasses.replace(estimates.layout, structures=structures)
        )
    solution = jax.tree.map(np.asarray, estimates.solution)
    settings = Settings(
        Signature(model), estimates.information, None, solution.x.dtype, bool(estimates.shape)
    )
    source = pose_any(settings, data, *estimates.request())

    def heights(fits: Any, problem: Problem) -> Any:
        if problem.layout.names != estimates.layout.names:
            raise ValueError(
                f"This model has the parameters {problem.layout.names}, and the fit has "
                f"{estimates.layout.names}."
            )
        x = solution.x[fits]
        return (
            batch.call(problem, Surface.value, x)
            if problem.fits is None
            else batch.values_at(problem, x)
        )

    found, slack = merged(source, heights), np.finfo(solution.x.dtype).eps ** 0.5
    wrong = solution.ok & ~(
        np.abs(found - solution.loglik) <= 100 * slack + slack / 100 * np.abs(solution.loglik)
    )
    wrong |= np.isfinite(solution.loglik) & ~(
        np.abs(found - solution.loglik) <= 0.1 + slack * np.abs(solution.loglik)
    )
    if wrong.any():
        which = f" for fit {np.flatnonzero(wrong)[0]}" if estimates.shape else ""
        raise ValueError(
            f"This model and data give W = {found[wrong][0]:.10g}{which}, where the fit has "
            f"{solution.loglik[wrong][0]:.10g}: they, or the weights, are not those that were "
            "fitted."
        )
    return estimates, source


def repose_ragged(
    source: Ragged, estimates: Estimates, data: Any, start: Any, fixed: Any
) -> Problem | Ragged:
    old_start, old_fixed, bounds = estimates.request()
    changes = binding.mapping(fixed, "fixed")
    if fixed is not None:
        old_fixed = {
            k: v
            for k, v in old_fixed.items()
            if changes and not any(is_part(k, name) for name in changes)
        }
    columns = source.data | {
        name: data[name]
        for name in source.settings.model.ordered(column_names({} if data is None else data))
    }
    return pose_any(
        source.settings,
        columns,
        old_start | binding.mapping(start, "start"),
        old_fixed | changes,
        bounds,
    )


def at_truth(problem: Problem, x: np.ndarray, truth: Mapping[str, Any]) -> Problem:
    """The problem started at other values. Those that it holds fixed, it holds there."""
    layout, truth = problem.layout, binding.mapping(truth, "truth")
    known = [name for name, _ in layout.structures]
    for name in truth:
        if not any(is_part(str(name), whole) for whole in known):
            raise ValueError(
                f"`truth` has {name!r}, which is not a parameter.{binding.suggestion(name, known)}"
            )
    fixed = {
        name: value
        for name, value in truth.items()
        if not any(is_part(free, name) for free in layout.names)
    }
    return repose(problem, x, None, truth, fixed or None)
