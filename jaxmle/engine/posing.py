"""Pose a problem from what a user passed, or from an earlier problem and new numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.draft import Draft, draft_of
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.programs import programs_for
from jaxmle.likelihood import binding, checks
from jaxmle.likelihood.binding import Entry
from jaxmle.likelihood.bounds import (
    Limits,
    check_box,
    pack_bounds,
    read_bounds,
)
from jaxmle.likelihood.columns import Each, Numeric, column_names, numeric, owned
from jaxmle.likelihood.layout import array_module
from jaxmle.likelihood.tracing import Form, Slot, Traced, trace


def pose(settings: Settings, data: Any, start: Any, fixed: Any, bounds: Any) -> Problem:
    start, fixed = binding.mapping(start, "start"), binding.mapping(fixed, "fixed")
    fixed = {name: value for name, value in fixed.items() if value is not None}
    whole = {
        name: value for name, value in fixed.items() if name in start or not _names_a_part(name)
    }
    with precision.scope(settings.dtype):
        parameters, columns = binding.bind(settings.model, data, start, whole)
        draft = Draft(settings, {a.name: a for a in parameters}, {a.name: a for a in columns})
        draft.held = {
            e.label: np.ones(e.shape, bool)
            for name in whole
            for e in draft.parameters[name].entries
        }
        for name in fixed.keys() - whole.keys():
            draft.fix(name, fixed[name])
        return finish_draft(
            draft, read_bounds(binding.mapping(bounds, "bounds"), draft.slots()), None
        )


def repose(problem: Problem, x: Numeric, data: Any, start: Any, fixed: Any) -> Problem:
    """The same model on new numbers, from `x`. It is traced again only if their shapes differ."""
    if precision.under_transform():
        problem = problem._replace(
            settings=problem.settings._replace(dtype=precision.working_dtype())
        )
    elif (
        start is None
        and fixed is None
        and not problem.settings.batch
        and (inputs := _swapped(problem, data))
    ):
        return problem._replace(inputs=inputs, start=x)
    with precision.scope(problem.settings.dtype):
        draft = draft_of(problem, x)
        changes = binding.mapping(fixed, "fixed")
        if fixed is not None and not changes:
            draft.held.clear()
        before = {e.label: e for e in draft.entries()}
        for name, value in binding.mapping(start, "start").items():
            draft.assign(name, value, "start")
        for name in (name for name, value in changes.items() if value is None):
            draft.fix(name, None)
        _restore_held(draft, before)
        for name, value in changes.items():
            draft.fix(name, value)
        for name in _column_updates(problem, data):
            binding.refuse_twice(name, draft.parameters, "start")
            draft.data[name] = binding.column(name, _as_before(problem, name, data[name]))
        return finish_draft(draft, problem.limits, problem)


def finish_draft(draft: Draft, limits: Limits, earlier: Problem | None) -> Problem:
    settings, entries = draft.settings, draft.entries()
    count = _count_fits(draft, limits)
    free = tuple(map(draft.free, draft.slots()))
    if settings.solving:
        checks.check_size(sum(map(len, free)))
    same_trace = earlier is not None and _still_fits(draft, free, earlier)
    if earlier and same_trace:
        traced = earlier.likelihood.traced
        constants = list(earlier.inputs[len(traced.slots) :])
    else:
        parameters, data = draft.arguments()
        traced, closed_over = trace(settings.model, parameters, data, [bool(f) for f in free])
        constants = [
            c if isinstance(c, jax.Array) else owned(np.asarray(c), c.dtype) for c in closed_over
        ]
    programs = programs_for(traced, free, settings.covariance, settings.devices, settings.batch)
    likelihood = programs.likelihood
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
    lower, upper = pack_bounds(limits, layout, settings.dtype)
    if settings.solving:
        check_box(layout, start, lower, upper)
    checks.check_values(likelihood, inputs, [not own for own in per_fit])
    checks.check_indices(likelihood, inputs)
    return Problem(
        settings,
        programs,
        (*inputs, *constants),
        tuple(per_fit),
        limits,
        start,
        lower,
        upper,
        count,
    )


def _input(entry: Entry, slot: Slot) -> Numeric:
    """A batch keeps its compact types, and is converted one block at a time."""
    keep = entry.per_fit and not precision.under_transform()
    return owned(entry.value, entry.value.dtype if keep else slot.dtype)


def _count_fits(draft: Draft, limits: Limits) -> int | None:
    counts = {entry.label: len(entry.value) for entry in draft.entries() if entry.per_fit}
    for slot in draft.slots():
        counts |= {
            f"bounds of {slot.label}": len(end)
            for end in limits.get(slot.label, ())
            if end.ndim > len(slot.shape)
        }
    if counts and not draft.settings.batch:
        raise TypeError(
            f"{next(iter(counts))!r} is marked with jm.each, which belongs in jm.fit_batch."
        )
    if draft.settings.batch and not counts:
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


def _swapped(problem: Problem, data: Any) -> tuple[Any, ...] | None:
    """The hot path: the inputs with new columns of a single fit, if they are like the old."""
    if data is None:
        return problem.inputs
    columns = problem.likelihood.traced.plain_columns
    if type(data) is not dict or not data.keys() <= columns.keys():
        return None
    inputs = list(problem.inputs)
    for name, value in data.items():
        if not isinstance(value, np.ndarray | list) or name in binding.FACTORS:
            return None
        array, old = numeric(value, f"`data` entry {name!r}"), inputs[columns[name]]
        if array.shape != old.shape or array.dtype.kind == "c" or isinstance(array, jax.Array):
            return None
        inputs[columns[name]] = owned(array, old.dtype)
    return tuple(inputs)


def _restore_held(draft: Draft, before: Mapping[str, Entry]) -> None:
    """What is fixed wins over a new start."""

    def restored(new: Entry) -> Entry:
        old, held = before.get(new.label, new), draft.held.get(new.label)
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

    for name, argument in draft.parameters.items():
        draft.parameters[name] = argument._replace(entries=tuple(map(restored, argument.entries)))


def _column_updates(problem: Problem, data: Any) -> list[str]:
    """The names in `data` that the model reads.

    A likely misspelling would keep old data in silence.
    """
    given = [] if data is None else column_names(data)
    read = problem.settings.model.ordered(given)
    kept = [name for name, _ in problem.likelihood.traced.data if name not in read]
    for name in (name for name in given if name not in read):
        hint = binding.suggestion(name, kept, cutoff=0.75)
        if hint or not read:
            raise ValueError(
                f"`data` has {name!r}, which the model does not "
                f"read.{hint or binding.suggestion(name, kept)}"
            )
    return read


def _as_before(problem: Problem, name: str, value: Any) -> Any:
    """New data with one row per fit, for an entry that had that, needs no `jm.each` again."""
    position = problem.likelihood.traced.plain_columns.get(name)
    if position is None or not problem.per_fit[position] or isinstance(value, Each):
        return value
    return Each(value) if np.ndim(value) == problem.inputs[position].ndim else value


def _still_fits(draft: Draft, free: Sequence[Sequence[int]], earlier: Problem) -> bool:
    """Whether the earlier trace is a trace of this draft too."""
    traced: Traced = earlier.likelihood.traced
    structures = [tuple((a.name, a.structure) for a in group) for group in draft.arguments()]
    if structures != [traced.parameters, traced.data]:
        return False
    for i, (entry, slot) in enumerate(zip(draft.entries(), traced.slots, strict=True)):
        kind = entry.value.dtype.kind
        if entry.shape != slot.shape or (kind == "c") != (slot.dtype.kind == "c"):
            return False
        if slot.dtype.kind == "f" and slot.dtype != draft.settings.dtype:
            return False
        if slot.form != Form.FLOAT and (
            kind.replace("u", "i") != slot.dtype.kind or (i < len(free) and len(free[i]))
        ):
            return False
        if slot.form == Form.STATIC and entry.value is not earlier.inputs[i]:
            return False
    return True
