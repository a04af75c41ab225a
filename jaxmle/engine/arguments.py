"""The arguments of a model while a problem is being put together."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.engine.problem import Problem, Settings
from jaxmle.model import binding
from jaxmle.model.binding import Argument, Entry
from jaxmle.model.bounds import (
    locate,
    with_element,
)
from jaxmle.model.data import Each
from jaxmle.model.tracing import Form, Slot
from jaxmle.solver.arrays import Numeric


@dataclasses.dataclass
class Arguments:
    """`held` has the fixed flat positions of each array, by label."""

    settings: Settings
    parameters: dict[str, Argument]
    data: dict[str, Argument]
    held: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def in_order(self) -> list[list[Argument]]:
        return [
            [group[name] for name in self.settings.model.ordered(group)]
            for group in (self.parameters, self.data)
        ]

    def entries(self) -> list[Entry]:
        return [
            entry for group in self.in_order() for argument in group for entry in argument.entries
        ]

    def slots(self) -> list[Slot]:
        return [
            Slot(
                a.name,
                e.label,
                e.shape,
                e.value.dtype,
                Form.FLOAT,
                self.settings.model.labels_for(e),
            )
            for a in self.in_order()[0]
            for e in a.entries
        ]

    def free(self, slot: Slot) -> Sequence[int]:
        if slot.name in self.settings.latent:
            return ()
        held = self.held.get(slot.label)
        if held is None or not held.any():
            return range(math.prod(slot.shape))
        return tuple(np.flatnonzero(~held).tolist())

    def fix(self, name: str, value: Any) -> None:
        """Hold a parameter, or a part of one, at a value. None sets it free."""
        if value is not None:
            self.assign(name, value, "fixed")
        slots = self.slots()
        for i, position in locate(name, slots, "fixed"):
            held = self.held.get(slots[i].label)
            if held is None or position is None:
                held = self.held[slots[i].label] = np.zeros(slots[i].shape, bool)
            held.flat[slice(None) if position is None else position] = value is not None

    def assign(self, name: str, value: Any, source: str) -> None:
        if name in self.settings.model.ordered([name]) and str(name).isidentifier():
            binding.refuse_twice(name, self.data, source)
            self.parameters[name] = self.settings.model.parameter(name, value, source)
            return
        slots = self.slots()
        places = locate(name, slots, source)
        given = self.settings.model.parameter(name, value, source).entries
        if len(places) != len(given):
            raise ValueError(
                f"`{source}` entry {name!r} has {len(given)} arrays, but the parameter has "
                f"{len(places)}."
            )
        for (i, position), new in zip(places, given, strict=True):
            slot, argument = slots[i], self.parameters[slots[i].name]
            if new.shape != (slot.shape if position is None else ()):
                raise ValueError(f"`{source}` entry {name!r} has the wrong shape, {new.shape}.")
            entries = [
                _updated(old, slot, position, new) if old.label == slot.label else old
                for old in argument.entries
            ]
            self.parameters[slot.name] = argument._replace(entries=tuple(entries))


def as_data(arguments: Arguments) -> dict[str, Any]:
    """The data as a user would pass it."""
    return {
        name: column.structure.unflatten(
            [Each(e.value) if e.per_fit else e.value for e in column.entries]
        )
        for name, column in arguments.data.items()
    }


def _updated(old: Entry, slot: Slot, position: int | None, new: Entry) -> Entry:
    if position is None:
        return new._replace(label=old.label)
    return Entry(
        old.label, with_element(old.value, slot, position, new.value), old.per_fit or new.per_fit
    )


def arguments_of(problem: Problem, x: Numeric) -> Arguments:
    traced, layout = problem.likelihood.traced, problem.layout
    values = [
        old if not len(free) else new
        for old, new, free in zip(
            problem.fixed, layout.unpack(x, problem.fixed), layout.free, strict=True
        )
    ]
    values += problem.inputs[len(values) : len(traced.slots)]
    entries = [
        Entry(s.label, v, v.ndim > len(s.shape)) for s, v in zip(traced.slots, values, strict=True)
    ]
    parameters, data = [
        {
            name: Argument(
                name,
                structure,
                tuple(e for e, s in zip(entries, traced.slots, strict=True) if s.name == name),
            )
            for name, structure in group
        }
        for group in (traced.parameters, traced.data)
    ]
    arguments = Arguments(problem.settings, parameters, data)
    for slot, free, _ in layout.spans():
        arguments.held[slot.label] = np.full(slot.shape, slot.form != Form.LATENT)
        arguments.held[slot.label].flat[list(free)] = False
    return arguments
