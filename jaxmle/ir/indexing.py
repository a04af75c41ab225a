"""Write look-ups and updates of arrays as slices, joins and choices, which keep rows apart."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir.program import Op, Program, Replacement
from jaxmle.ir.scans import MANY_ROWS
from jaxmle.ir.segments import LONG_RUN
from jaxmle.ir.unroll import LONGEST

_SCATTERS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": lax.add,
    "scatter-mul": lax.mul,
    "scatter-sub": lax.sub,
}


def simpler(program: Program, op: Op, moves: bool) -> Replacement | None:
    """What to trace in place of `op`, if anything. It `moves` if a parameter reaches it."""
    if moves and op.name == "gather" and (picked := _few_known_places(program, op)):
        return picked, op.inputs[:1]
    if op.name == "gather" and _picks_from_each_row(program, op):
        return functools.partial(_from_each_row, op), op.inputs
    if moves and op.name == "dynamic_slice" and (fixed := _known_slice(program, op)):
        return fixed, op.inputs[:1]
    if moves and _is_plain_update(program, op):
        placed = _at_one_place(program, op)
        return (placed, op.inputs[::2]) if placed else _one_number_placed(program, op)
    return _repeated_vector(program, op) if moves else None


def positions(table: Array) -> Array:
    """For each element, its place in the flattened table."""
    return jnp.arange(table.size, dtype=np.int32).reshape(table.shape)


def _is_plain_update(program: Program, op: Op) -> bool:
    is_applied = op.name == "scatter" and op.params["update_jaxpr"] is not None  # by `apply`
    return op.name in _SCATTERS and not is_applied and program.kind(op.outputs[0]) == "f"


def _repeated_vector(program: Program, op: Op) -> Replacement | None:
    """`repeat` or `tile` of a short vector is a look-up in it, by an index for each row."""
    if op.name not in ("reshape", "tile") or len(program.shape(op.outputs[0])) != 1:
        return None
    spread = program.producers.get(op.inputs[0])
    steps = [spread, op] if spread and spread.name == "broadcast_in_dim" else [op]
    vector = steps[0].inputs[0]
    if not 1 < program.size(vector) <= LONGEST < MANY_ROWS <= program.size(op.outputs[0]):
        return None

    def look_up(table: Array) -> Array:
        index = positions(table)
        for step in steps:
            (index,) = step(index)
        return table.ravel()[index]

    return look_up, (vector,)


def _picks_from_each_row(program: Program, op: Op) -> bool:
    """Whether it is `table[arange(len(table)), columns]`."""
    (table, places), numbers = op.inputs, op.params["dimension_numbers"]
    if op.params["slice_sizes"] != (1, 1) or program.shape(places) != (program.shape(table)[0], 2):
        return False
    joined = program.producers.get(places)
    if not joined or joined.name != "concatenate" or len(joined.inputs) != 2:
        return False
    is_plain = numbers.start_index_map == numbers.collapsed_slice_dims == (0, 1)
    rows = _known_value(program, joined.inputs[0]) if is_plain else None
    return rows is not None and np.array_equal(rows, np.arange(rows.size)[:, None])


def _from_each_row(op: Op, table: Array, places: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
    mode, fill = op.params["mode"], op.params["fill_value"]
    return lax.gather(table, places[:, 1:], numbers, (1, 1), mode=mode, fill_value=fill)


def _known_value(program: Program, variable: int) -> np.ndarray | None:
    """None if it depends on an input."""
    if not program.upstream([variable]).isdisjoint(program.inputs):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(program.run({}, [variable])[0])


def _known_slice(program: Program, op: Op) -> Callable[[Array], Array] | None:
    """As in a loop over the components of a parameter, once that is written out."""
    starts = [_known_value(program, v) for v in op.inputs[1:]]
    if any(start is None for start in starts):
        return None
    sizes = np.array(op.params["slice_sizes"], int)
    first = np.clip(np.array(starts, int), 0, np.array(program.shape(op.inputs[0]), int) - sizes)
    return lambda array: lax.slice(array, first.tolist(), (first + sizes).tolist())


def _few_known_places(program: Program, op: Op) -> Callable[[Array], Array] | None:
    """A gather at a few fixed places, as of a diagonal, is so many slices."""
    (table, places), numbers = (
        map(program.shape, op.inputs, strict=True),
        op.params["dimension_numbers"],
    )
    axes = numbers.start_index_map
    whole = tuple(1 if axis in axes else length for axis, length in enumerate(table))
    is_plain = axes == numbers.collapsed_slice_dims and op.params["slice_sizes"] == whole
    if not is_plain or numbers.operand_batching_dims or len(places) != 2 or places[0] > LONGEST:
        return None
    known = _known_value(program, op.inputs[1]) if places[0] else None
    if known is None or np.any((known < 0) | (known >= np.take(table, axes))):
        return None
    (new_axis,) = set(range(len(numbers.offset_dims) + 1)).difference(numbers.offset_dims)

    def at(array: Array, place: list[int]) -> Array:
        picked = dict(zip(axes, place, strict=True))
        return array[tuple(picked.get(axis, slice(None)) for axis in range(array.ndim))]

    return lambda array: jnp.stack([at(array, place) for place in known.tolist()], new_axis)


def _at_one_place(program: Program, op: Op) -> Callable[[Array, Array], Array] | None:
    """`array.at[i].set(update)` and the like, for a fixed i, choose between two whole arrays.

    A run of many rows is joined to the others instead, which `segments` can take apart again.
    """
    shape, places, update = map(program.shape, op.inputs, strict=True)
    numbers = op.params["dimension_numbers"]
    is_plain = len(places) == 1 and not numbers.operand_batching_dims
    if not is_plain or (place := _known_value(program, op.inputs[1])) is None:
        return None
    starts, window = np.zeros(len(shape), int), list(update)
    starts[list(numbers.scatter_dims_to_operand_dims)] = place
    for axis in numbers.inserted_window_dims:
        window.insert(axis, 1)
    ends = [(int(a), int(n - a - w), 0) for a, w, n in zip(starts, window, shape, strict=True)]
    if np.min(ends, initial=0) < 0:
        return None

    def placed(array: Array, update: Array) -> Array:
        spread = lax.pad(update.reshape(window), jnp.ones((), update.dtype), ends)
        is_inside = lax.pad(jnp.ones(window, bool), False, ends)
        return jnp.where(is_inside, _SCATTERS[op.name](array, spread), array)

    def joined(array: Array, update: Array) -> Array:
        first, rest = int(starts[0]), int(starts[0]) + window[0]
        middle = _SCATTERS[op.name](array[first:rest], update.reshape(window))
        return jnp.concatenate(
            [part for part in (array[:first], middle, array[rest:]) if len(part)]
        )

    is_long = bool(shape) and shape[0] >= LONG_RUN
    is_run = is_long and window[0] < shape[0] and tuple(window[1:]) == shape[1:]
    return joined if is_run else placed


def _one_number_placed(program: Program, op: Op) -> Replacement | None:
    """`array.at[places].set(number)` and the like, for many places, choose by a mask."""
    spread = program.producers.get(op.inputs[2])
    if not spread or spread.name != "broadcast_in_dim" or program.shape(spread.inputs[0]):
        return None
    if op.name == "scatter-mul" and not op.params["unique_indices"]:
        return None

    def placed(array: Array, places: Array, number: Array) -> Array:
        ones, numbers = jnp.ones(op.kinds[2].shape, array.dtype), op.params["dimension_numbers"]
        counts = lax.scatter_add(
            jnp.zeros(array.shape, array.dtype), places, ones, numbers, mode=op.params["mode"]
        )
        update = jnp.full_like(array, number) if op.name == "scatter" else counts * number
        return jnp.where(counts > 0, _SCATTERS[op.name](array, update), array)

    return placed, (*op.inputs[:2], spread.inputs[0])
