"""Where each free scalar of the parameters sits in the flat vector."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxmle.model.binding import suggestion
from jaxmle.model.tracing import Form, Slot, unflatten
from jaxmle.solver.arrays import Numeric, array_module


@dataclasses.dataclass(frozen=True)
class Layout:
    """Arrays here may have leading axes beyond their slot's shape, one element per fit."""

    structures: tuple[tuple[str, PyTreeDef], ...]
    slots: tuple[Slot, ...]
    free: tuple[Sequence[int], ...]  # per slot, the flat positions that are fitted

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.free))

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(scalar_name(slot, i) for slot, free, _ in self.spans() for i in free)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @functools.cached_property
    def scalars(self) -> dict[str, int]:
        """Where the free arguments that are one number are in the vector."""
        return {
            slot.name: span.start
            for slot, free, span in self.spans()
            if slot.label == slot.name and not slot.shape and len(free)
        }

    @functools.cached_property
    def wholly_free(self) -> tuple[bool, ...]:
        return tuple(len(free) == math.prod(slot.shape) for slot, free, _ in self.spans())

    def positions(self, name: str) -> list[int]:
        """Where a free scalar, or the free scalars of an array or a pytree, are in the vector."""
        if not isinstance(name, str):
            raise TypeError(f"A parameter is picked by its name; got {type(name).__name__}.")
        if name in self._places:
            return [self._places[name]]
        name = own_name(name, self.slots)
        if name in self._places:
            return [self._places[name]]
        if found := [i for i, known in enumerate(self.names) if is_part(known, name)]:
            return found
        listed = ", ".join(self.names[:12]) + (", ..." if self.size > 12 else "") or "none"
        latent = (slot.label for slot in self.slots if slot.form == Form.LATENT)
        if any(is_part(label, name) or is_part(name, label) for label in latent):
            raise ValueError(
                f"{name!r} is latent, so it has only a mode and an error. The free parameters are "
                f"{listed}."
            )
        if any(is_part(slot.label, name) or name in scalar_names(slot) for slot in self.slots):
            raise ValueError(f"{name!r} is fixed. The free parameters are {listed}.")
        hint = suggestion(name, self.names) or f" The free parameters are {listed}."
        raise ValueError(f"{name!r} is not a free parameter.{hint}")

    def position(self, name: str) -> int:
        first, *others = self.positions(name)
        if others:
            raise ValueError(
                f"{name!r} has several elements; name one, such as {self.names[first]!r}."
            )
        return first

    def by_name[Value](self, names: Sequence[str], values: Sequence[Value]) -> dict[str, Value]:
        """A dict of something for each of these scalars, in which `b[2]` finds a labelled one."""
        found = ByName.tree_unflatten((names, self.slots), values)
        return found if any(slot.labels for slot in self.slots) else dict(found)

    def spans(self) -> Iterator[tuple[Slot, Sequence[int], slice]]:
        """Each slot, its free positions, and their place in the vector."""
        offset = 0
        for slot, free in zip(self.slots, self.free, strict=True):
            yield slot, free, slice(offset, offset + len(free))
            offset += len(free)

    def pack(self, arrays: Sequence[Numeric], dtype: np.dtype) -> Numeric:
        """The vector of the free scalars."""
        xp = array_module(*arrays)
        parts = []
        for array, (slot, free, _) in zip(arrays, self.spans(), strict=True):
            if len(free):
                leading = array.shape[: array.ndim - len(slot.shape)]
                flat = xp.asarray(array, dtype).reshape(*leading, math.prod(slot.shape))
                parts.append(flat[..., _selector(free)])
        leading = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        parts = [xp.broadcast_to(part, (*leading, part.shape[-1])) for part in parts]
        # NumPy is slow along a short last axis, so a batch lies in memory a column at a time.
        return xp.concatenate([part.T for part in parts]).T if parts else np.zeros(0, dtype)

    def unpack(self, vector: Numeric, rest: Sequence[Numeric]) -> list[Numeric]:
        """One array per slot. Scalars that are not free come from `rest`."""
        leading, arrays = vector.shape[:-1], []
        for other, whole, (slot, free, span) in zip(
            rest, self.wholly_free, self.spans(), strict=True
        ):
            shape = (*leading, *slot.shape)
            if whole:
                arrays.append(vector[..., span].reshape(shape))
                continue
            xp = array_module(vector, other)
            array = xp.broadcast_to(other, shape)
            if len(free):
                source = np.full(math.prod(slot.shape), -1)
                source[list(free)] = range(span.start, span.stop)
                source = source.reshape(slot.shape)
                array = xp.where(source >= 0, vector[..., source], array)
            arrays.append(array)
        return arrays

    def tree(self, vector: Numeric, rest: Sequence[Numeric]) -> dict[str, Any]:
        """The parameters by name, shaped like `start`. Single numbers become scalars."""
        arrays = self.unpack(vector, rest)
        return unflatten(
            self.structures, [a[()] if isinstance(a, np.ndarray) else a for a in arrays]
        )


def _selector(free: Sequence[int]) -> slice | np.ndarray:
    return slice(None) if isinstance(free, range) else np.asarray(free)


def is_part(label: str, name: str) -> bool:
    """Whether `label` is `name` or an element of it, however either is spaced and quoted."""
    label, name = (text.replace(" ", "").replace('"', "'") for text in (label, name))
    return label == name or label.startswith((name + "[", name + "."))


def scalar_name(slot: Slot, position: int) -> str:
    """Such as `b[2]`, or with labels `b[age]`. A label that looks like a position is quoted."""
    if not slot.labels:
        return _by_position(slot, position)
    label = slot.labels[position]
    return f"{slot.label}[{repr(label) if re.fullmatch(r'[0-9, ]+', label) else label}]"


def scalar_names(slot: Slot) -> list[str]:
    """Those of all its elements, free or not."""
    return [scalar_name(slot, position) for position in range(math.prod(slot.shape))]


def own_name(name: str, slots: Sequence[Slot]) -> str:
    """The name that a labelled element goes by, given its position or its label in any spelling.

    Any other name stays as it is.
    """
    if not any(slot.labels for slot in slots) or any(is_part(s.label, name) for s in slots):
        return name
    places = [(slot, i, label) for slot in slots for i, label in enumerate(slot.labels)]
    spellings: list[Callable[[Slot, int, str], bool]] = [
        lambda slot, i, _: name == scalar_name(slot, i),
        lambda slot, i, _: is_part(_by_position(slot, i), name),
        lambda slot, _, label: name in (f"{slot.label}[{q}{label}{q}]" for q in ("", "'", '"')),
        lambda _, __, label: name == label,
    ]
    for matches in spellings:
        if len(found := [place for place in places if matches(*place)]) == 1:
            return scalar_name(*found[0][:2])
    return name


@jax.tree_util.register_pytree_node_class
class ByName[Value](dict[str, Value]):
    """A dict by scalar name that also answers to the other spellings of a labelled element."""

    slots: Sequence[Slot] = ()

    def __missing__(self, name: str) -> Value:
        if (own := own_name(name, self.slots)) not in self:
            raise KeyError(name)
        return self[own]

    def tree_flatten(self) -> tuple[list[Value], tuple[tuple[str, ...], Sequence[Slot]]]:
        return list(self.values()), (tuple(self), self.slots)

    @classmethod
    def tree_unflatten(
        cls, names: tuple[Sequence[str], Sequence[Slot]], values: Sequence[Value]
    ) -> ByName[Value]:
        found = cls(zip(names[0], values, strict=True))
        found.slots = names[1]
        return found


def _by_position(slot: Slot, position: int) -> str:
    if not slot.shape:
        return slot.label
    return f"{slot.label}[{', '.join(map(str, np.unravel_index(position, slot.shape)))}]"
