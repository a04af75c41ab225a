"""Build a problem from what a user passed, or update one with new numbers.

Both end in `assemble`, which is the one place that traces, checks and makes a `Problem`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.engine import latent_inputs, placement, precision
from jaxmle.engine.arguments import Arguments, arguments_of
from jaxmle.engine.compile import Trace, executables_for
from jaxmle.engine.problem import Problem, Settings
from jaxmle.model import binding, checks
from jaxmle.model.binding import Entry
from jaxmle.model.bounds import (
    BoundsByLabel,
    check_start,
    pack_bounds,
    read_bounds,
)
from jaxmle.model.closures import with_masks
from jaxmle.model.data import Each, column_names, numeric, owned
from jaxmle.model.tracing import Form, Slot, trace
from jaxmle.solver.arrays import Numeric, array_module


def build_problem(settings: Settings, data: Any, start: Any, fixed: Any, bounds: Any) -> Problem:
    start, fixed = binding.mapping(start, "start"), binding.mapping(fixed, "fixed")
    fixed = {name: value for name, value in fixed.items() if value is not None}
    whole = {
        name: value for name, value in fixed.items() if name in start or not _names_a_part(name)
    }
    with precision.scope(settings.dtype):
        parameters, columns = binding.bind(settings.model, data, start, whole)
        settings = _with_unread(settings._replace(sources=()), data)
        arguments = Arguments(
            settings, {a.name: a for a in parameters}, {a.name: a for a in columns}
        )
        arguments.held = {
            e.label: np.ones(e.shape, bool)
            for name in whole
            for e in arguments.parameters[name].entries
        }
        for name in fixed.keys() - whole.keys():
            arguments.fix(name, fixed[name])
        return assemble(
            arguments, read_bounds(binding.mapping(bounds, "bounds"), arguments.slots()), None
        )


def update_problem(problem: Problem, x: Numeric, data: Any, start: Any, fixed: Any) -> Problem:
    """The same model on new numbers, from `x`. It is traced again only if their shapes differ."""
    if precision.under_transform():
        problem = problem._replace(
            settings=problem.settings._replace(dtype=precision.working_dtype())
        )
    elif fixed is None and (updated := _with_like_numbers(problem, x, data, start)):
        return updated
    with precision.scope(problem.settings.dtype):
        arguments = arguments_of(problem, x)
        changes = binding.mapping(fixed, "fixed")
        if fixed is not None and not changes:
            arguments.held.clear()
        before = {e.label: e for e in arguments.entries()}
        for name, value in binding.mapping(start, "start").items():
            arguments.assign(name, value, "start")
        for name in (name for name, value in changes.items() if value is None):
            arguments.fix(name, None)
        _restore_held(arguments, before)
        for name, value in changes.items():
            arguments.fix(name, value)
        for name in binding.updated_columns(problem.settings.model, arguments.data, data):
            binding.refuse_twice(name, arguments.parameters, "start")
            arguments.data[name] = binding.column(name, _as_before(problem, name, data[name]))
        arguments.settings = _with_unread(arguments.settings, data)
        traced = problem.likelihood.traced
        return assemble(arguments, problem.bounds, Trace(traced.joint or traced, problem.inputs))


def _with_unread(settings: Settings, data: Any) -> Settings:
    """Keep the first data and the latest, without reading them, if they have other entries."""
    names = [] if data is None or precision.under_transform() else column_names(data)
    unread = set(names).difference(settings.model.ordered(names))
    if not unread:
        return settings
    kept = {name: data[name] for name in names if name in unread} if type(data) is dict else data
    return settings._replace(sources=(kept, *settings.sources[-1:]))


def assemble(arguments: Arguments, bounds: BoundsByLabel, earlier: Trace | None) -> Problem:
    settings, entries = arguments.settings, arguments.entries()
    count = _count_fits(arguments, bounds)
    free = tuple(map(arguments.free, arguments.slots()))
    if settings.solving:
        checks.check_size(sum(map(len, free)))
    if settings.latent:
        latent_inputs.check_arguments(arguments, bounds)
    same_trace = earlier is not None and _still_fits(arguments, free, earlier)
    if earlier and same_trace:
        traced = earlier.model
        constants = list(earlier.inputs[len(traced.slots) : len(traced.program.inputs)])
    else:
        parameters, data = arguments.in_order()
        slots = zip(arguments.slots(), free, strict=True)
        fitted = [bool(some) or slot.name in settings.latent for slot, some in slots]
        traced, closed_over = trace(settings.model, parameters, data, fitted)
        closed_over = with_masks(settings.model.function, closed_over)
        constants = [
            c if isinstance(c, jax.Array) else owned(np.asarray(c), c.dtype) for c in closed_over
        ]
    if settings.latent:
        traced, constants, bounds = latent_inputs.integrate(arguments, traced, constants, bounds)
    arrays = [entry.value for entry in entries] + constants
    keep_on_cpu = False
    if not precision.under_transform():
        placement.check_precision(arrays, settings.devices, settings.dtype)
        keep_on_cpu = placement.belongs_on_cpu(arrays, settings.dtype)
    executables = executables_for(traced, free, settings.devices, settings.batch, keep_on_cpu)
    likelihood = executables.likelihood
    checks.check_covariance(likelihood, settings.covariance)
    layout = likelihood.layout

    ours = {id(array) for array in earlier.inputs} if earlier and same_trace else set()
    wholly_free = [*layout.wholly_free, *[False] * (len(entries) - len(free))]
    inputs = [
        None if skip else entry.value if id(entry.value) in ours else _input(entry, slot)
        for entry, slot, skip in zip(entries, traced.slots, wholly_free, strict=True)
    ]
    per_fit = [entry.per_fit and not skip for entry, skip in zip(entries, wholly_free, strict=True)]
    per_fit += [False] * len(constants)
    start = layout.pack([entry.value for entry in entries[: len(free)]], settings.dtype)
    lower, upper = pack_bounds(bounds, layout, settings.dtype)
    if settings.solving:
        check_start(layout, start, lower, upper)
    checks.check_values(likelihood, inputs, (i for i, own in enumerate(per_fit) if not own))
    return Problem(
        settings,
        executables,
        (*inputs, *constants),
        tuple(per_fit),
        bounds,
        start,
        lower,
        upper,
        count,
    )


def _input(entry: Entry, slot: Slot) -> Numeric:
    """A batch keeps its compact types, and is converted one block at a time."""
    keep = entry.per_fit and not precision.under_transform()
    return owned(entry.value, entry.value.dtype if keep else slot.dtype)


def _count_fits(arguments: Arguments, bounds: BoundsByLabel) -> int | None:
    counts = {entry.label: len(entry.value) for entry in arguments.entries() if entry.per_fit}
    for slot in arguments.slots():
        counts |= {
            f"bounds of {slot.label}": len(end)
            for end in bounds.get(slot.label, ())
            if end.ndim > len(slot.shape)
        }
    if counts and not arguments.settings.batch:
        raise TypeError(
            f"{next(iter(counts))!r} is marked with jm.each, which belongs in jm.fit_batch."
        )
    if arguments.settings.batch and not counts:
        raise ValueError(
            "fit_batch needs something that differs per fit: mark it with jm.each(array)."
        )
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{label!r} has {count}" for label, count in counts.items())
        raise ValueError(
            f"Every jm.each must have the same number of fits along its first axis, but {listed}."
        )
    return next(iter(counts.values()), None)


def _names_a_part(name: Any) -> bool:
    return any(mark in str(name) for mark in "[.")


def _with_like_numbers(problem: Problem, x: Numeric, data: Any, start: Any) -> Problem | None:
    """`update_problem` for hot loops: a single fit, with columns and starts shaped like the old.

    It gives None for anything else, and for whatever would need an error.
    """
    data, start = {} if data is None else data, {} if start is None else start
    if problem.settings.latent:  # other numbers may have another pattern
        return None
    if problem.settings.batch or type(data) is not dict or type(start) is not dict:
        return None
    likelihood, inputs = problem.likelihood, list(problem.inputs)
    columns, scalars = likelihood.traced.plain_columns, likelihood.layout.scalars
    for name, value in data.items():
        if name not in columns or not isinstance(value, np.ndarray | list):
            return None
        array, old = numeric(value, f"`data` entry {name!r}"), inputs[columns[name]]
        if array.shape != old.shape or array.dtype.kind == "c" or isinstance(array, jax.Array):
            return None
        inputs[columns[name]] = owned(array, old.dtype)
    x = np.array(x) if start else x
    for name, value in start.items():
        i = scalars.get(name)
        if i is None or not isinstance(value, int | float) or not math.isfinite(value):
            return None
        if not problem.lower[i] <= value <= problem.upper[i]:
            return None
        x[i] = value
    checks.check_values(likelihood, inputs, map(columns.__getitem__, data))
    return problem._replace(inputs=tuple(inputs), start=x)


def _restore_held(arguments: Arguments, before: Mapping[str, Entry]) -> None:
    """What is fixed wins over a new start."""

    def restored(new: Entry) -> Entry:
        old, held = before.get(new.label, new), arguments.held.get(new.label)
        if old is new or held is None:
            return new
        if old.shape != new.shape:
            raise ValueError(
                f"`start` entry {new.label!r} has shape {new.shape}, but the parameter has shape "
                f"{old.shape}."
            )
        if held.all() or not held.any():
            return old if held.all() else new
        value = array_module(old.value, new.value).where(held, old.value, new.value)
        return Entry(new.label, value, old.per_fit or new.per_fit)

    for name, argument in arguments.parameters.items():
        arguments.parameters[name] = argument._replace(
            entries=tuple(map(restored, argument.entries))
        )


def _as_before(problem: Problem, name: str, value: Any) -> Any:
    """New data with one row per fit, for an entry that had that, needs no `jm.each` again."""
    position = problem.likelihood.traced.plain_columns.get(name)
    if position is None or not problem.per_fit[position] or isinstance(value, Each):
        return value
    return Each(value) if np.ndim(value) == problem.inputs[position].ndim else value


def _still_fits(arguments: Arguments, free: Sequence[Sequence[int]], earlier: Trace) -> bool:
    """Whether the earlier trace is a trace of these arguments too."""
    traced = earlier.model
    structures = [tuple((a.name, a.structure) for a in group) for group in arguments.in_order()]
    if structures != [traced.parameters, traced.data]:
        return False
    for i, (entry, slot) in enumerate(zip(arguments.entries(), traced.slots, strict=True)):
        kind = entry.value.dtype.kind
        if entry.shape != slot.shape or (kind == "c") != (slot.dtype.kind == "c"):
            return False
        if slot.dtype.kind == "f" and slot.dtype != arguments.settings.dtype:
            return False
        if slot.form != Form.FLOAT and (
            kind.replace("u", "i") != slot.dtype.kind or (i < len(free) and len(free[i]))
        ):
            return False
        if slot.form == Form.STATIC and entry.value is not earlier.inputs[i]:
            return False
    return True
