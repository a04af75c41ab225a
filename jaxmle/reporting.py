"""Hand a fit's numbers to `display`, which knows nothing of JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxmle.display import summary
from jaxmle.display.messages import message
from jaxmle.display.report import Report
from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged
from jaxmle.engine.record import Record
from jaxmle.inference.scores import score_mismatch
from jaxmle.model.bounds import pack_bounds
from jaxmle.model.parameters import scalar_name, scalar_names
from jaxmle.objective.objective import is_differenced
from jaxmle.solver.status import Cause, Status

if TYPE_CHECKING:
    import pandas

DIFFERENCED = (
    "The model has no second derivative, so the curvature is from differences of its exact "
    "gradient."
)


def report(record: Record) -> Report:
    """One fit as plain numbers."""
    record = _concrete(record)
    solution, layout = record.solution, record.layout
    lower, upper = pack_bounds(record.bounds, layout, solution.x.dtype)
    fixed = {}
    for value, (slot, free, _) in zip(record.fixed, layout.spans(), strict=True):
        if slot.name in record.latent:
            continue
        if value is not None and not len(free):
            fixed[slot.label] = value
        elif value is not None:
            fixed |= {
                scalar_name(slot, i): value.flat[i] for i in np.setdiff1d(range(value.size), free)
            }
    return Report(
        names=layout.names,
        values=record.x,
        errors=solution.errors,
        correlation=record.correlation(),
        at_bound=solution.held,
        nearer_upper=upper - solution.x < solution.x - lower,
        direction=solution.direction,
        loglik=float(solution.loglik),
        steps=int(solution.steps),
        status=Status(solution.status.item()).name,
        cause=Cause(solution.cause.item()).name,
        fixed={name: np.asarray(value) for name, value in fixed.items()},
        information=record.information,
        units="" if record.units is None else f"{float(record.units):,.0f} {record.unit_name}",
        notes=record.notes,
        bias_removed=record.bias is not None,
    )


def messages(record: Record) -> np.ndarray:
    """Of each fit of a batch. Those that converged in as many steps share theirs."""
    record = _concrete(record)
    status, steps = record.solution.status.ravel(), record.solution.steps.ravel()
    kinds = np.where(status == Status.CONVERGED, -1 - steps, np.arange(len(steps)))
    _, firsts, places = np.unique(kinds, return_index=True, return_inverse=True)
    texts = [message(report(record.take(np.unravel_index(i, record.shape)))) for i in firsts]
    return np.array(texts, object)[places].reshape(record.shape)


def _concrete(record: Record) -> Record:
    if record.is_traced:
        raise TypeError(
            "A fit has no message under jit, vmap or grad. Return the Fit, and read it outside."
        )
    return dataclasses.replace(jax.tree.map(np.asarray, record), notes=record.notes)


def notes(record: Record, source: Problem | Ragged | None) -> tuple[str, ...]:
    """The remarks below a summary: those that the fit made, and those worked out for printing."""
    found = list(record.notes)
    is_plain = not record.shape and not precision.under_transform()
    if isinstance(source, Problem) and is_plain and record.solution.ok:
        found.append(score_mismatch(source, record.solution))
        # Jets are always exact.
        if not (source.executables.verified and source.executables.fastest.jets):
            with precision.scope(source.settings.dtype):
                found.append(DIFFERENCED * is_differenced(source.executables.plain))
    return tuple(filter(None, dict.fromkeys(found)))


def summarise(record: Record, notes: Sequence[str]) -> summary.Summary:
    """What printing a fit or a batch shows."""
    names = record.layout.names
    if record.is_traced:
        return summary.Summary(f"A traced fit of {', '.join(names)}", "", [], [])
    if not record.shape:
        return summary.of_fit(report(record), notes)
    solution = jax.tree.map(np.asarray, record.solution._replace(x=record.x))
    codes, counts = np.unique(solution.status, return_counts=True)
    tally = {
        Status(code).name: count
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
    }
    values, errors = solution.x[solution.ok], solution.errors[solution.ok]
    found = summary.of_batch(names, tally, values, errors, np.asarray(record.observations))
    if record.shared is None:
        return found
    common = summarise(record.shared, record.shared.notes)
    return found._replace(estimates=common.estimates, notes=common.notes)


def frame(record: Record, groups: "pandas.Index | None" = None) -> "pandas.DataFrame":
    """A row per scalar parameter, or for a batch a row per fit."""
    import pandas
    from scipy.special import ndtr

    record = jax.tree.map(np.asarray, record)
    layout, solution, shape = record.layout, record.solution, record.shape
    names = [name for slot in layout.slots for name in scalar_names(slot)]

    def scalars(free: np.ndarray, fixed: tuple[np.ndarray | None, ...] | float) -> np.ndarray:
        arrays = layout.unpack(
            free, fixed if isinstance(fixed, tuple) else [np.array(fixed)] * len(layout.slots)
        )
        return np.concatenate(
            [
                array.reshape(math.prod(shape), math.prod(slot.shape))
                for array, slot in zip(arrays, layout.slots, strict=True)
            ],
            axis=1,
        )

    values = scalars(record.x, record.fixed)
    errors = scalars(solution.errors, record.fixed_errors)
    # Wald's test of a value of zero, which a fixed parameter does not have.
    z = values / np.where(errors > 0, errors, np.nan)
    p = 2 * ndtr(-np.abs(z))
    if not shape:
        is_latent = tuple(np.array(slot.name in record.latent) for slot in layout.slots)
        fixed = ~scalars(np.ones(layout.size, bool), is_latent)[0]
        held = scalars(solution.held, False)
        columns = {"value": values[0], "error": errors[0], "at_bound": held[0], "fixed": fixed}
        columns |= {"z": z[0], "p": p[0]}
        return pandas.DataFrame(columns, index=pandas.Index(names, name="name"))
    columns = {}
    for name, value, error in zip(names, values.T, errors.T, strict=True):
        columns |= {name: value, f"{name}_error": error}
    status = pandas.Categorical.from_codes(
        solution.status.ravel(), [status.name for status in Status]
    )
    outcome = {
        "loglik": solution.loglik.ravel(),
        "ok": solution.ok.ravel(),
        "status": status,
        "steps": solution.steps.ravel(),
    }
    for i, name in enumerate(names):
        outcome |= {f"{name}_z": z[:, i], f"{name}_p": p[:, i]}
    if groups is None and record.keys:
        groups = pandas.MultiIndex.from_arrays(record.keys, names=record.key_names)
        groups = groups.get_level_values(0) if groups.nlevels == 1 else groups
    # A parameter may have one of these names, and keeps it.
    return pandas.DataFrame(
        columns | {f"fit_{k}" if k in columns else k: v for k, v in outcome.items()}, index=groups
    )
