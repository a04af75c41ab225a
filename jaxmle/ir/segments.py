"""Move slices and concatenations of the rows from the model's results back to its data.

Two runs that a model joins become a term each, and `diff(f(x))` becomes `f(x[1:]) - f(x[:-1])`.
Each row then depends on the parameters and on its own data alone, so rows can go in blocks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxmle.ir import rowwise
from jaxmle.ir.program import Builder, Op, Program

LONG_RUN = 10_000  # rows; shorter ones are not cut into blocks
MOST_SEGMENTS = 8  # each is compiled on its own
MOST_OVERLAPS = 4  # times that shifted copies of the rows may repeat the model's operations


class _Rows(NamedTuple):
    """The rows of a segment in one variable."""

    variable: int
    axis: int
    start: int


# An operation, or None for a slice or a join; the rows of its result; and those of each argument.
type _Step = tuple[Op | None, _Rows, list[_Rows | int]]


class _Segment(NamedTuple):
    start: int
    length: int
    steps: list[_Step]
    ends: set[_Rows]  # where an operation was opaque


def split(
    builder: Builder, variables: Sequence[int], opaque: Callable[[Op], bool], rule: rowwise.Rule
) -> list[list[int]]:
    """For each segment of their first axis, the variables' rows. Empty if that changes nothing."""
    program, segments = builder.program, list[_Segment]()
    pending = [(0, program.shape(variables[0])[0])]
    while pending:
        start, stop = pending.pop()
        found = _traced(program, variables, start, stop - start, opaque, rule)
        if isinstance(found, int):
            pending += [(start + found, stop), (start, start + found)]
        else:
            segments.append(found)
        if len(segments) + len(pending) > MOST_SEGMENTS:
            return []
    if all(op for segment in segments for op, _, _ in segment.steps):
        return []
    if any(len(segment.steps) > MOST_OVERLAPS * len(program.ops) for segment in segments):
        return []
    return [_appended(builder, variables, segment) for segment in segments]


def _traced(
    program: Program,
    variables: Sequence[int],
    start: int,
    length: int,
    opaque: Callable[[Op], bool],
    rule: rowwise.Rule,
) -> _Segment | int:
    """Follow some rows back through the program. If a join cuts them, how many come before it."""
    wanted, steps = {_Rows(v, 0, start) for v in variables}, list[_Step]()
    for op in reversed(program.ops):
        for rows in sorted(rows for rows in wanted if rows.variable in op.outputs):
            if opaque(op):
                continue
            sources: list[_Rows | int]
            # A recursion can be followed only where the segment has all of its rows.
            is_whole = program.shape(rows.variable)[rows.axis] == length
            if axes := (rule if is_whole else rowwise.argument_axes)(program, op, rows.axis):
                pairs = zip(op.inputs, axes, strict=True)
                sources = [v if axis is None else _Rows(v, axis, rows.start) for v, axis in pairs]
                steps.append((op, rows, sources))
            elif source := _source(program, op, rows):
                room = program.shape(source.variable)[source.axis] - source.start
                if room < length:
                    return room
                sources = [source]
                steps.append((None, rows, sources))
            else:
                continue
            wanted.remove(rows)
            wanted.update(source for source in sources if isinstance(source, _Rows))
    return _Segment(start, length, steps[::-1], wanted)


def _source(program: Program, op: Op, rows: _Rows) -> _Rows | None:
    """Where the first of the rows comes from, if the operation only slices or joins their axis."""
    _, axis, start = rows
    if op.name == "slice" and not any(stride > 1 for stride in op.params["strides"] or ()):
        before, after = (np.delete(program.shape(v), axis) for v in (op.inputs[0], rows.variable))
        offset = int(op.params["start_indices"][axis])
        return _Rows(op.inputs[0], axis, start + offset) if (before == after).all() else None
    if op.name == "concatenate" and op.params["dimension"] == axis:
        for piece in op.inputs:
            if start < (length := program.shape(piece)[axis]):
                return _Rows(piece, axis, start)
            start -= length
    return None


def _appended(builder: Builder, variables: Sequence[int], segment: _Segment) -> list[int]:
    copies, length = dict[_Rows | int, int](), segment.length
    for rows in sorted(segment.ends):
        cut = functools.partial(
            lax.slice_in_dim,
            start_index=rows.start,
            limit_index=rows.start + length,
            axis=rows.axis,
        )
        (copies[rows],) = builder.apply(cut, [rows.variable])
    for op, rows, sources in segment.steps:
        inputs = [copies[source] if isinstance(source, _Rows) else source for source in sources]
        if op is None:
            (copies[rows],) = inputs
        else:
            results = builder.apply(rowwise.on_rows(builder.program, op, rows.axis, length), inputs)
            copies[rows] = results[op.outputs.index(rows.variable)]
    return [copies[_Rows(v, 0, segment.start)] for v in variables]
