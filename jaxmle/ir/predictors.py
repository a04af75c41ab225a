"""Find the linear predictors of a model: `design @ coefficients` and `coefficients[labels]`.

However many coefficients there are, a row feels them through one number. So a row needs
derivatives only by its predictors, and by the few other numbers that all rows share.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.ir import analysis, indexing, rowwise
from jaxmle.ir.program import Builder, Op, Program, rebuilt
from jaxmle.ir.unroll import LONGEST, Along, Unrolled

FEWEST_ROWS = 64


class Predictor(NamedTuple):
    """Its variables."""

    coefficients: int
    design: int  # a matrix, or a column of labels
    is_look_up: bool
    is_transposed: bool = False  # whether the matrix has the rows on its second axis


class RowInputs(NamedTuple):
    """All that brings derivatives into some rows."""

    shared: list[int]  # the variables that they read as they are
    predictors: dict[Predictor, list[int]]  # each with the variables that hold its rows

    @property
    def variables(self) -> list[int]:
        """Those that do not depend on the rows, each once."""
        return list(dict.fromkeys(self.shared + [p.coefficients for p in self.predictors]))

    def count(self, program: Program) -> int:
        """Of the numbers by which a row is differentiated."""
        return sum(map(program.size, self.shared)) + len(self.predictors)

    def suit_jets(self, program: Program, rows: Sequence[int], active: Collection[int]) -> bool:
        """Whether jets can take derivatives from here to the `rows`."""
        starts = [*self.shared, *(v for some in self.predictors.values() for v in some)]
        own = dataclasses.replace(program, ops=program.needed(rows, starts))
        if analysis.suits_jets(own, active, self.count(program), program.size(rows[0])):
            return True
        return not self.predictors and analysis.suits_sparse_jets(own, active, self.shared)


def row_inputs(
    program: Program,
    rows: Sequence[int],
    cuts: Collection[int],
    outside: Collection[int],
    active: Collection[int],
) -> RowInputs:
    """Of a block, which has `cuts` of the data. What is `outside` it, all blocks share."""
    read, predictors = list(rows), dict[Predictor, list[int]]()
    on_rows = program.downstream(cuts)
    for op in program.needed(rows, outside):
        found = _predictor(program, op, active)
        if found and found.coefficients in outside and found.design in on_rows:
            predictors.setdefault(found, []).extend(op.outputs)
        elif any(v in active for v in op.outputs):
            read += op.inputs
    return RowInputs([v for v in dict.fromkeys(read) if v in outside and v in active], predictors)


def has_matrix(program: Program, active: Collection[int]) -> bool:
    """Whether some predictor is a product."""
    found = (_predictor(program, op, active) for op in program.ops)
    return any(predictor and not predictor.is_look_up for predictor in found)


def _predictor(program: Program, op: Op, active: Collection[int]) -> Predictor | None:
    """Only in the forms that `in_columns` leaves."""
    if op.name not in ("dot_general", "gather") or op.outputs[0] not in active:
        return None
    (rows,), moving = op.outputs, [v for v in op.inputs if v in active]
    if len(moving) != 1 or any(len(program.shape(v)) != 1 for v in (rows, *moving)):
        return None
    side = op.inputs.index(moving[0])
    design = op.inputs[1 - side]
    if len(program.shape(design)) != 2 or program.size(moving[0]) <= LONGEST:
        return None
    if op.name == "gather":
        is_plain = op.params["mode"].name == "CLIP" and program.shape(design)[1] == 1
        return Predictor(moving[0], design, True) if is_plain else None
    summed, _ = op.params["dimension_numbers"]
    axes = tuple(summed[1 - side])
    return Predictor(moving[0], design, False, axes == (0,)) if len(axes) == 1 else None


def in_columns(program: Program, active: Collection[int]) -> Program:
    """The same variables, with one plain look-up or product for each column of a predictor."""

    def instead(builder: Builder, op: Op) -> list[int]:
        if op.name not in ("dot_general", "gather", "reduce_sum") or op.outputs[0] not in active:
            return []
        length, *rest = program.shape(op.outputs[0]) or (1,)
        if length < FEWEST_ROWS or math.prod(rest) > LONGEST:
            return []
        if op.name == "reduce_sum":
            factors = _factors_of_sum(program, op, active)
            return builder.apply(jnp.matmul, factors) if factors else []
        if op.name == "gather":
            is_short = program.size(op.inputs[0]) <= LONGEST
            is_table = not is_short and program.size(op.inputs[0]) < length // 2
            return builder.apply(functools.partial(_look_up, op), op.inputs) if is_table else []
        summed = op.params["dimension_numbers"][0][0]
        is_long = len(summed) == 1 and program.shape(op.inputs[0])[summed[0]] > LONGEST
        return builder.apply(_by_column(program, op), op.inputs) if is_long and rest else []

    return rebuilt(program, instead)


def as_cells(builder: Builder, variables: Sequence[int], moving: Collection[int]) -> list[int]:
    """Tables of one shape, flattened. A coefficient for each row or column becomes a look-up."""
    program, shape = builder.program, builder.program.shape(variables[0])
    everywhere = tuple(map(Along, range(len(shape))))
    wanted = [(v, everywhere) for v in variables]
    unrolled = Unrolled(program, wanted, shape, flat=True, longest=LONGEST, repeats=True)

    def cells(*leaves: Array) -> list[Array]:
        arrays = dict(zip(unrolled.leaves, leaves, strict=True))
        looked_up = {
            (v, index): _entries(arrays[v], unrolled.pick(indexing.positions(arrays[v]), index))
            for v, index in unrolled.picked
            if v in moving and any(isinstance(place, Along) for place in index)
        }
        found = unrolled.from_elements(looked_up, program.literals | arrays)
        return [jnp.broadcast_to(array, unrolled.shape) for array in found]

    return builder.apply(cells, unrolled.leaves)


def _entries(table: Array, positions: Array) -> Array:
    return jnp.take(table.ravel(), positions, mode="clip")


def _factors_of_sum(program: Program, op: Op, active: Collection[int]) -> list[int]:
    """The matrix and the vector, if `op` is the sum in `(matrix * vector).sum(axis=1)`."""
    product = program.producers.get(op.inputs[0])
    if not product or product.name != "mul" or tuple(op.params["axes"]) != (1,):
        return []
    row, matrix = sorted(product.inputs, key=lambda v: v not in active)
    spread, shape = program.producers.get(row), program.shape(op.inputs[0])
    if not spread or spread.name != "broadcast_in_dim" or matrix in active:
        return []
    is_plain = len(shape) == 2 and program.shape(matrix) == shape and shape[1] > LONGEST
    is_vector = tuple(spread.params["broadcast_dimensions"]) == (1,)
    is_vector &= program.shape(spread.inputs[0]) == shape[1:]
    return [matrix, spread.inputs[0]] if is_plain and is_vector else []


def _look_up(op: Op, table: Array, places: Array) -> Array:
    """The same gather from a table of positions says which entry each result is."""
    entries = table
    if op.params["mode"].name == "FILL_OR_DROP":
        entries = jnp.append(entries, jnp.asarray(op.params["fill_value"], table.dtype))
        op = op._replace(params={**op.params, "fill_value": table.size})
    (labels,) = op(indexing.positions(table), places)
    columns = [labels[:, *index] for index in np.ndindex(labels.shape[1:])]
    return _stacked([_entries(entries, column) for column in columns], labels.shape)


def _by_column(program: Program, op: Op) -> Callable[[Array, Array], Array]:
    """A product that has short axes after its rows."""
    shape = program.shape(op.outputs[0])
    (summed, _), dtype = op.params["dimension_numbers"], program.types[op.outputs[0]].dtype
    # For each axis of the result, that axis of each argument, if it has it.
    along, *short = (rowwise.argument_axes(program, op, axis) or [] for axis in range(len(shape)))

    letters = [{along[i]: "r", summed[i][0]: "k"} for i in (0, 1)]
    names = ["".join(own.get(axis, "") for axis in range(len(shape) + 1)) for own in letters]

    def column(index: tuple[int, ...], *arguments: Array) -> Array:
        factors = rowwise.arguments_at(arguments, short, index)
        return jnp.einsum(",".join(names) + "->r", *factors, preferred_element_type=dtype)

    return lambda *both: _stacked([column(index, *both) for index in np.ndindex(shape[1:])], shape)


def _stacked(columns: list[Array], shape: tuple[int, ...]) -> Array:
    return jnp.stack(columns, axis=1).reshape(shape) if len(shape) > 1 else columns[0]
