"""Rows that depend on earlier rows, in blocks that hand a state on from one to the next.

That is a forward `scan` on a few numbers, or a cumulative sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.ir import rowwise, scans
from jaxmle.ir.program import Builder, Op, Program


class Carry(NamedTuple):
    """The variables of one number in the state."""

    initial: int
    before: int  # a block
    after: int


def is_recursion(program: Program, op: Op) -> bool:
    is_sum = op.name == "cumsum" and len(program.shape(op.outputs[0])) == 1
    is_sum = is_sum and program.kind(op.outputs[0]) == "f"
    return (is_sum or scans.is_on_scalars(op)) and not op.params["reverse"]


def argument_axes(program: Program, op: Op, axis: int) -> rowwise.Axes | None:
    """`rowwise.argument_axes`, where a slice of the result may also need earlier slices."""
    if axis or not is_recursion(program, op):
        return rowwise.argument_axes(program, op, axis)
    if op.name == "cumsum":
        return [0]
    *whole, arrays = scans.split_arguments(program, op, op.inputs)
    return [None] * sum(map(len, whole)) + [0] * len(arrays)


def on_block(
    builder: Builder, op: Op, inputs: Sequence[int], rows: int
) -> tuple[list[int], list[Carry]]:
    """The results of a recursion on so many `rows`, and its state."""
    program = builder.program
    if op.name == "cumsum":
        (zero,) = builder.apply(lambda: jnp.zeros((), program.types[inputs[0]].dtype), [])
        before = builder.new_variable(program.types[zero])
        after, sums = builder.apply(_cumsum_from, [before, *inputs])
        return [sums], [Carry(zero, before, after)]
    constants, initial, arrays = scans.split_arguments(program, op, inputs)
    state = [builder.new_variable(program.types[v]) for v in initial]
    shorter = op._replace(params={**op.params, "length": rows})
    results = builder.apply(shorter.__call__, [*constants, *state, *arrays])
    return results, [Carry(*three) for three in zip(initial, state, results, strict=False)]


def _cumsum_from(start: Array, terms: Array) -> tuple[Array, Array]:
    # A scan is quicker than XLA's `cumsum`. Adding the start last rounds it only once.
    last, sums = lax.scan(lambda total, term: (total + term,) * 2, jnp.zeros_like(start), terms)
    return start + last, start + sums
