"""Build a problem again from the numbers of an earlier fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmle.engine.build import update_problem
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.ragged import Fits, Ragged, build_source, merged
from jaxmle.engine.record import Record
from jaxmle.model import binding
from jaxmle.model.binding import Model, Signature
from jaxmle.model.data import column_names
from jaxmle.model.parameters import is_part, own_name


def attach(
    record: Record, model: Model, data: Any, like: Mapping[str, Any] | None
) -> tuple[Record, Problem | Ragged]:
    """The record and its problem, after checking that the model and the data give its W."""
    if len(record.shape) > 1:
        raise ValueError(
            f"attach() takes one fit or one batch, but these have the shape {record.shape}; "
            "index them first."
        )
    if record.shared_names:
        raise ValueError(
            "attach() cannot be used on fits with `shared` parameters, whose errors depend on the "
            "whole batch. Call fit_batch again, with their values as the start."
        )
    if like is not None:
        structures = tuple(
            (name, binding.parameter(name, like[name], "like").structure if name in like else old)
            for name, old in record.layout.structures
        )
        record = dataclasses.replace(
            record, layout=dataclasses.replace(record.layout, structures=structures)
        )
    solution = jax.tree.map(np.asarray, record.solution)
    if "clusters" in record.unit_name and binding.CLUSTERS not in column_names(data):
        raise ValueError("This fit was made with `clusters`; pass them to attach() too.")
    settings = Settings(
        Signature(model), record.information, None, solution.x.dtype, bool(record.shape)
    )
    settings.model.labels = {s.label: s.labels for s in record.layout.slots if s.labels}
    settings = settings._replace(latent=record.latent, nodes=record.nodes)
    # A file may hold sandwich errors without their units. Its W and its intervals need none.
    if record.information == "sandwich" and record.units is None:
        settings = settings._replace(covariance="hessian")
    source = build_source(settings, data, *record.request())
    if isinstance(source, Problem):
        source = source.with_covariance(record.information)
    else:
        source = dataclasses.replace(
            source, settings=settings._replace(covariance=record.information)
        )

    def heights(fits: Fits, problem: Problem) -> np.ndarray:
        if problem.layout.names != record.layout.names:
            raise ValueError(
                f"This model has the parameters {problem.layout.names}, and the fit has "
                f"{record.layout.names}."
            )
        x = np.atleast_2d(solution.x[fits])
        executor = HostExecutor(problem)
        units = 1 if executor.units is None else executor.units
        return (executor.values(np.arange(len(x)), x) * units).reshape(solution.status[fits].shape)

    found, slack = merged(source, heights), np.finfo(solution.x.dtype).eps ** 0.5
    wrong = solution.ok & ~(
        np.abs(found - solution.loglik) <= 100 * slack + slack / 100 * np.abs(solution.loglik)
    )
    wrong |= np.isfinite(solution.loglik) & ~(
        np.abs(found - solution.loglik) <= 0.1 + slack * np.abs(solution.loglik)
    )
    if wrong.any():
        which = f" for fit {np.flatnonzero(wrong)[0]}" if record.shape else ""
        raise ValueError(
            f"This model and data give W = {found[wrong][0]:.10g}{which}, where the fit has "
            f"{solution.loglik[wrong][0]:.10g}: they, or the weights, are not those that were "
            "fitted."
        )
    return record, source


def at_truth(problem: Problem, x: np.ndarray, truth: Mapping[str, Any]) -> Problem:
    """The problem started at other values. Those that it holds fixed, it holds there."""
    layout, truth = problem.layout, binding.mapping(truth, "truth")
    truth = {own_name(str(name), layout.slots): value for name, value in truth.items()}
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
    return update_problem(problem, x, None, truth, fixed or None)
