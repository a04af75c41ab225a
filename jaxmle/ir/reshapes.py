"""Move a reshape of the rows from the model's results back to its data.

`f(x).reshape(-1, 5)`, as for panels and choice sets, becomes `f(x.reshape(-1, 5))`. Each row of
that depends on its own data alone, so rows can go in blocks.
"""

from collections.abc import Collection

import jax
from jax import Array

from jaxmle.ir import rowwise
from jaxmle.ir.program import Builder, Op, Program, Shape


def split_lengths(program: Program, long: int, short: int) -> Shape | None:
    """The two first axes of one variable, if they are the first axis of the other cut in pieces."""
    whole, pieces = program.shape(long), program.shape(short)
    is_split = len(pieces) > 1 and whole == (pieces[0] * pieces[1], *pieces[2:])
    return pieces[:2] if is_split and min(pieces[:2]) > 1 else None


def is_plain(op: Op) -> bool:
    return op.name == "reshape" and op.params["dimensions"] is None


def with_rows_split(
    builder: Builder, variable: int, lengths: Shape, moving: Collection[int]
) -> int:
    """The variable with its first axis reshaped to two `lengths`, from data reshaped likewise."""
    program = builder.program

    def stop(op: Op) -> bool:
        return op.outputs[0] not in moving or rowwise.has_own_rule(op)

    steps, cut, shared = rowwise.trace_rows(program, [variable], stop)
    ends, whole = sorted(cut), sorted(shared)

    def on_column(columns: list[Array], others: list[Array]) -> Array:
        values = dict(zip([*ends, *((v, None) for v in whole)], columns + others, strict=True))
        for op, axis, axes in steps:
            arguments = (values[pair] for pair in zip(op.inputs, axes, strict=True))
            results = rowwise.on_rows(program, op, axis, lengths[0])(*arguments)
            values.update(zip([(v, axis) for v in op.outputs], results, strict=True))
        return values[variable, 0]

    def split(end: int, axis: int) -> int:
        shape, source = program.shape(end), program.producers.get(end)
        shape = (*shape[:axis], *lengths, *shape[axis + 1 :])
        if source and is_plain(source) and program.shape(source.inputs[0]) == shape:
            return source.inputs[0]
        return builder.apply(lambda array: array.reshape(shape), [end])[0]

    def on_all(*arrays: Array) -> Array:
        mapped = jax.vmap(
            on_column, ([axis + 1 for _, axis in ends], None), 1, axis_size=lengths[1]
        )
        return mapped(list(arrays[: len(ends)]), list(arrays[len(ends) :]))

    if not steps:
        return split(variable, 0)
    return builder.apply(on_all, [split(*end) for end in ends] + whole)[0]
