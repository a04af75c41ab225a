"""Prove that an operation treats rows independently, and repeat it on fewer of them."""

import math
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.ir import compat, iterations
from jaxmle.ir.compat import Params
from jaxmle.ir.elementwise import Function, on_shape
from jaxmle.ir.operations import is_elementwise, is_repeatable
from jaxmle.ir.program import Op, Program, Shape

Axes = list[int | None]  # of the rows in each argument; None where every row needs all of it
Shapes = Sequence[tuple[int, ...]]
Rule = Callable[[Program, Op, int], Axes | None]


def argument_axes(program: Program, op: Op, axis: int) -> Axes | None:
    """If slice i of the result along `axis` needs only slice i of each argument, their axes."""
    if rows := iterations.row_shape(program, op):
        return [axis if shape == rows else None for shape in iterations.argument_shapes(op)]
    shapes = [program.shape(v) for v in op.inputs]
    result = program.shape(op.outputs[0])
    if is_elementwise(op):
        axes: Axes | None = [axis if shape else None for shape in shapes]
    elif compat.search_side(op.params):
        return [None, axis]
    elif op.name in _RULES:
        axes = _RULES[op.name](op.params, shapes, result, axis)
    else:
        return None
    return axes and [
        None if a is None or shape[a] != result[axis] else a
        for a, shape in zip(axes, shapes, strict=True)
    ]


def on_rows(program: Program, op: Op, axis: int, count: int) -> Function:
    """The operation for arguments that leave its result with `count` rows along `axis`."""
    if is_repeatable(op):
        shape = resized(program.shape(op.outputs[0]), axis, count)
        return on_shape(op, program.shapes(op.inputs), shape, vectorise=False)
    if rows := iterations.row_shape(program, op):
        return iterations.on_rows(op, rows, resized(rows, axis, count))
    if side := compat.search_side(op.params):
        dtype = program.types[op.outputs[0]].dtype
        return lambda table, values: [jnp.searchsorted(table, values, side).astype(dtype)]
    params = dict(op.params)
    for name in {"shape", "new_sizes", "limit_indices"}.intersection(params):
        params[name] = resized(params[name], axis, count)
    return op._replace(params=params).__call__


def arguments_at(arguments: Sequence[Array], axes: Sequence[Axes], index: Shape) -> list[Array]:
    """What an `index` on some axes of a result needs, given the `argument_axes` of each."""
    found = []
    for i, array in enumerate(arguments):
        places = {own[i]: place for own, place in zip(axes, index, strict=True)}
        found.append(array[tuple(places.get(axis, slice(None)) for axis in range(array.ndim))])
    return found


def has_own_rule(op: Op) -> bool:
    """Whether its derivatives may hold only for the shape that it was traced with."""
    return op.name == compat.CUSTOM_JVP and not is_repeatable(op)


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _others(rank: int, left_out: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in left_out]


def _broadcast(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes:
    sources = params["broadcast_dimensions"]
    return [sources.index(axis) if axis in sources else None]


def _dropping(name: str) -> Callable[..., Axes]:
    def rule(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes:
        dropped = params[name] if isinstance(params[name], tuple) else (params[name],)
        return [_others(len(shapes[0]), dropped)[axis]]

    return rule


def _reshape(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
    for i, length in enumerate(shapes[0] if params["dimensions"] is None else ()):
        if length == result[axis] and math.prod(shapes[0][:i]) == math.prod(result[:axis]):
            return [i]
    return None


def _same_length(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
    """A slice or a concatenation, along other axes."""
    return [axis] * len(shapes) if all(shape[axis] == result[axis] for shape in shapes) else None


def _across(name: str) -> Callable[..., Axes | None]:
    """An operation that keeps its shape, and mixes only along the axes in one of its parameters."""

    def rule(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
        return None if axis in np.ravel(params[name]) else [axis] * len(shapes)

    return rule


def _pad(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
    return None if any(params["padding_config"][axis]) else [axis, None]


def _stack(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
    return None if axis == params["axis"] else [axis - (axis > params["axis"])] * len(shapes)


def _product(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes:
    summed, paired = params["dimension_numbers"]
    left, right = (_others(len(shapes[i]), [*summed[i], *paired[i]]) for i in (0, 1))
    sources: list[Axes] = [[a, b] for a, b in zip(*paired, strict=True)]
    return [*sources, *([a, None] for a in left), *([None, b] for b in right)][axis]


def _gather(params: Params, shapes: Shapes, result: tuple[int, ...], axis: int) -> Axes | None:
    numbers = params["dimension_numbers"]
    if axis in numbers.offset_dims:
        return None
    own = _others(len(result), numbers.offset_dims).index(axis)
    paired = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return [dict(paired).get(own), own]


_RULES: dict[str, Callable[[Params, Shapes, tuple[int, ...], int], Axes | None]] = {
    "argmax": _dropping("axes"),
    "argmin": _dropping("axes"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _same_length,
    "dot_general": _product,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _across("dimensions"),
    "slice": _same_length,
    "sort": _across("dimension"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": lambda params, shapes, result, axis: [params["permutation"][axis]],
    "unstack": _dropping("axis"),
} | {f"reduce_{kind}": _dropping("axes") for kind in ("and", "max", "min", "or", "prod", "sum")}
_RULES |= {f"cum{kind}": _across("axis") for kind in ("logsumexp", "max", "min", "prod", "sum")}


def trace_rows(
    program: Program,
    results: Sequence[int],
    stop: Callable[[Op], bool],
    rule: Rule = argument_axes,
) -> tuple[list[tuple[Op, int, Axes]], set[tuple[int, int]], set[int]]:
    """Follow the rows, the first axis of the results, back through the program.

    Returns the operations that act row by row, in order, with the axes of their results and
    arguments; the variables where that ends, with their axes; and those that are needed whole.
    """
    wanted, whole, steps = {(v, 0) for v in results}, set(), []
    for op in reversed(program.ops):
        for axis in sorted({axis for v, axis in wanted if v in op.outputs}):
            axes = None if stop(op) else rule(program, op, axis)
            if axes is not None:
                steps.append((op, axis, axes))
                wanted -= {(v, axis) for v in op.outputs}
                pairs = list(zip(op.inputs, axes, strict=True))
                wanted |= {(v, a) for v, a in pairs if a is not None}
                whole |= {v for v, a in pairs if a is None}
    return steps[::-1], wanted, whole


def keeps_rows_apart(program: Program, results: Collection[int], length: object) -> bool:
    """Whether rows could be appended without changing what the others contribute to the results.

    The program was traced with the symbolic dimension `length` for the number of rows. No
    operation may mix along an axis of that length, or use the length in any other way.
    """

    def axis_of(variable: int) -> int | None:
        shape = program.shape(variable)
        symbolic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if len(symbolic) > 1 or any(shape[axis] != length for axis in symbolic):
            return -1
        return symbolic[0] if symbolic else None

    def is_safe(op: Op) -> bool:
        inputs, outputs = ([axis_of(v) for v in side] for side in (op.inputs, op.outputs))
        if all(axis is None for axis in inputs + outputs):
            return str(length) not in str(op.params)
        axis = outputs[0] if len(set(outputs)) == 1 else None
        if axis is None or axis < 0:
            return False
        return op.name == "iota" or argument_axes(program, op, axis) == inputs

    return all(map(is_safe, program.needed(results)))


def is_rowwise_in(program: Program, rows: int, sources: Collection[int]) -> bool:
    """Whether row i of `rows` needs row i of the `sources` alone, and nothing else that long."""
    reached = program.downstream(sources)
    _, ends, whole = trace_rows(program, [rows], lambda op: False)
    counters = {op.outputs[0] for op in program.ops if op.name == "iota"}
    return reached.isdisjoint(whole) and all(
        (v in sources and axis == 0) or v in counters for v, axis in ends
    )
