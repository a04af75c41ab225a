"""Read `bounds`, and the single elements that `fixed` may name."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.distributions.inputs import unwrapped
from jaxmle.model.binding import suggestion
from jaxmle.model.data import Each, numeric
from jaxmle.model.labels import aligned
from jaxmle.model.parameters import Layout, is_part, own_name, scalar_names
from jaxmle.model.tracing import Slot
from jaxmle.solver.arrays import Numeric, array_module

UNBOUNDED = (-np.inf, np.inf)

# By label, for the arrays that have any: both ends, each with a leading axis if it differs per fit.
BoundsByLabel = dict[str, list[Numeric]]


def locate(name: str, slots: Sequence[Slot], source: str) -> list[tuple[int, int | None]]:
    """The slots that a name means, each with the flat position if it means one element."""
    found: list[tuple[int, int | None]] = []
    name = own_name(name, slots)
    for i, slot in enumerate(slots):
        if is_part(slot.label, name):
            found.append((i, None))
        elif slot.shape and is_part(name, slot.label):
            same = operator.eq if slot.labels else is_part
            found += [(i, k) for k, own in enumerate(scalar_names(slot)) if same(own, name)]
    if not found:
        labels = [
            n for slot in slots for n in (scalar_names(slot) if slot.labels else [slot.label])
        ]
        hint = suggestion(name, labels) or f" The parameters are {', '.join(labels)}."
        raise ValueError(f"`{source}` has {name!r}, which is not a parameter.{hint}")
    return found


def with_element(array: Numeric, slot: Slot, position: int, value: Numeric) -> Numeric:
    """`array` with one element replaced. Either may have a leading axis of fits."""
    chosen = (np.arange(math.prod(slot.shape)) == position).reshape(slot.shape)
    value = value.reshape(value.shape + (1,) * len(slot.shape))
    return array_module(array, value).where(chosen, value, array)


def read_bounds(bounds: Mapping[str, Any], slots: Sequence[Slot]) -> BoundsByLabel:
    by_label: BoundsByLabel = {}
    # Shorter names first, so that the bounds of one element override those of its array.
    for name, pair in sorted(_pairs(bounds), key=lambda item: len(item[0])):
        places = locate(name, slots, "bounds")
        for side, end in enumerate(pair):
            for (i, position), one in zip(places, _spread(end, len(places), name), strict=True):
                slot = slots[i]
                ends = by_label.setdefault(slot.label, _unbounded(slot))
                one = aligned(one, slot.labels, f"`bounds` entry {name!r}")
                array = _end(one, slot.shape if position is None else (), UNBOUNDED[side], name)
                ends[side] = (
                    array if position is None else with_element(ends[side], slot, position, array)
                )
    return by_label


def pack_bounds(by_label: BoundsByLabel, layout: Layout, dtype: np.dtype) -> list[Numeric]:
    """The lower and the upper bounds of the free scalars."""
    ends = [by_label.get(slot.label) or _unbounded(slot) for slot in layout.slots]
    return [layout.pack([pair[side] for pair in ends], dtype) for side in (0, 1)]


def _unbounded(slot: Slot) -> list[Numeric]:
    return [np.broadcast_to(end, slot.shape) for end in UNBOUNDED]


def allows(start: Numeric, lower: Numeric, upper: Numeric) -> Numeric:
    """For each fit, whether the bounds leave room and hold the start."""
    return ~((lower >= upper) | (start < lower) | (start > upper)).any(axis=-1)


def check_start(layout: Layout, start: Numeric, lower: Numeric, upper: Numeric) -> None:
    """Refuse what is wrong for every fit. Anything else fails only the fits that have it."""
    complaints = [
        (
            lower > upper,
            "The bounds of {name} are reversed: ({lower:g}, {upper:g}). Give (lower, upper).",
        ),
        (
            lower == upper,
            "Both bounds of {name} are {lower:g}. To hold a parameter, put it in `fixed`.",
        ),
        (
            (start < lower) | (start > upper),
            "The start of {name}, {start:g}, is outside its bounds ({lower:g}, {upper:g}). Start "
            "inside them.",
        ),
        (~(abs(start) < np.inf), "The start of {name} is {start:g}; give a finite number."),
    ]
    for wrong, text in complaints:
        if wrong.ndim == 1 and not isinstance(wrong, jax.core.Tracer) and wrong.any():
            at = int(wrong.argmax())
            ends = {"start": start, "lower": lower, "upper": upper}
            numbers = {key: array[at] for key, array in ends.items() if "{" + key in text}
            raise ValueError(text.format(name=repr(layout.names[at]), **numbers))


def _pairs(bounds: Mapping[Any, Any], prefix: str | None = None) -> list[tuple[str, Any]]:
    """(name, (lower, upper)) for each entry. A dict in place of a pair reaches into a pytree."""
    pairs = []
    for key, value in bounds.items():
        name = str(key) if prefix is None else f"{prefix}[{key!r}]"
        if isinstance(value, Mapping):
            pairs += _pairs(value, name)
        elif isinstance(value, Each):
            both = numeric(value.values, f"`bounds` entry {name!r}")
            if both.ndim < 2 or both.shape[1] != 2:
                raise ValueError(
                    f"`bounds` entry {name!r} needs a (lower, upper) row per fit; got shape "
                    f"{both.shape}."
                )
            pairs.append((name, (Each(both[:, 0]), Each(both[:, 1]))))
        elif value is not None:
            if not isinstance(value, tuple | list):
                value = unwrapped(value, f"`bounds` entry {name!r}")
            if not isinstance(value, tuple | list | np.ndarray | jax.Array) or len(value) != 2:
                raise ValueError(
                    f"`bounds` entry {name!r} must be a pair (lower, upper), with None for no "
                    f"bound; got {value!r}."
                )
            if isinstance(value, list) and all(isinstance(item, tuple) for item in value):
                raise ValueError(
                    f"`bounds` entry {name!r} must be one pair (lower, upper), whose ends may be "
                    f"arrays. To bound one element, name it: {{'{name}[0]': (lower, upper)}}."
                )
            pairs.append((name, value))
    return pairs


def _spread(end: Any, count: int, name: str) -> list[Any]:
    """One end for each array of a pytree: the same for all, or from a pytree of its own."""
    if count == 1 and not isinstance(end, dict):
        return [end]
    leaves = jax.tree.leaves(end, is_leaf=lambda node: node is None or isinstance(node, list))
    if len(leaves) not in (1, count):
        raise ValueError(
            f"`bounds` entry {name!r} has {len(leaves)} arrays in one end, but the parameter has "
            f"{count}."
        )
    return leaves * (count // len(leaves))


def _end(end: Any, shape: tuple[int, ...], default: float, name: str) -> Numeric:
    """An end with the parameter's shape, after an axis of fits if it differs per fit."""
    per_fit = isinstance(end, Each)
    given = end.values if per_fit else end
    if given is None or isinstance(given, list | tuple):
        given = jax.tree.map(
            lambda v: default if v is None else v, given, is_leaf=lambda v: v is None
        )
    array = numeric(given, f"`bounds` entry {name!r}")
    if not isinstance(array, jax.core.Tracer) and np.isnan(array).any():
        raise ValueError(f"`bounds` entry {name!r} has a NaN; use None for no bound.")
    leading, own = array.shape[:per_fit], array.shape[per_fit:]
    try:
        array = array.astype(float).reshape(leading + (1,) * (len(shape) - len(own)) + own)
        return array_module(array).broadcast_to(array, leading + shape)
    except ValueError:
        raise ValueError(
            f"`bounds` entry {name!r} has shape {own}, but the parameter has shape {shape}."
        ) from None
