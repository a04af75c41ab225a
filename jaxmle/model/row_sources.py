"""Follow the rows of a term back to the arrays that they are read from."""

import collections
from typing import NamedTuple

from jaxmle.ir import rowwise
from jaxmle.ir.operations import LINEAR
from jaxmle.ir.program import Op, Program


class Aligned(NamedTuple):
    """Row i of a term reads element `span[i]` along this axis of a variable."""

    variable: int
    axis: int
    span: range


class RowSources(NamedTuple):
    """All that a term's log-densities are made of."""

    inputs: set[Aligned]  # of the program, read row by row
    opaque: set[Aligned]  # results of operations that may mix rows, such as a loop
    whole: set[int]  # variables of which every row needs all, such as a mean


def ancestors(program: Program, variable: int) -> set[int]:
    """`Program.upstream` for one variable. It is quick for one small term among hundreds."""
    found, pending = {variable}, [variable]
    while pending:
        if op := program.producers.get(pending.pop()):
            pending += set(op.inputs) - found
            found.update(op.inputs)
    return found


def follow_rows(program: Program, rows: int) -> RowSources:
    """The sources of a variable whose rows lie along its first axis."""
    found, shape = RowSources(set(), set(), set()), program.shape(rows)
    if not shape:
        found.whole.add(rows)
        return found
    wanted = collections.defaultdict[int, set[tuple[int, range]]](set)
    wanted[rows].add((0, range(shape[0])))
    for op in reversed(program.ops):
        for output in op.outputs:
            for axis, span in wanted.pop(output, ()):
                if op.name == "slice":
                    wanted[op.inputs[0]].add((axis, _before_slice(op, axis, span)))
                elif (axes := rowwise.argument_axes(program, op, axis)) is None:
                    found.opaque.add(Aligned(output, axis, span))
                else:
                    for variable, along in zip(op.inputs, axes, strict=True):
                        if along is None:
                            found.whole.add(variable)
                        else:
                            wanted[variable].add((along, span))
    found.inputs.update(Aligned(v, *place) for v, places in wanted.items() for place in places)
    return found


def _before_slice(op: Op, axis: int, span: range) -> range:
    step = (op.params["strides"] or {axis: 1})[axis]
    kept = range(op.params["start_indices"][axis], op.params["limit_indices"][axis], step)
    return kept[span.start : span.stop : span.step]


def is_quadratic(program: Program, sources: list[int], result: int) -> bool:
    """Whether a result is provably a polynomial of the second degree in the sources."""
    degrees = collections.defaultdict[int, float](float, dict.fromkeys(sources, 1.0))
    for op in program.needed([result]):
        given = [degrees[v] for v in op.inputs]
        if not any(given):
            continue
        if op.name in ("mul", "dot_general"):
            degree = sum(given)
        elif op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2):
            degree = 2 * given[0]
        elif op.name in LINEAR or (op.name == "div" and not given[1]):
            degree = max(given)
        else:
            degree = float("inf")
        degrees.update(dict.fromkeys(op.outputs, degree))
    return degrees[result] == 2
