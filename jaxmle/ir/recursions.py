"""Rows that depend on earlier rows, in blocks that hand a state on from one to the next.

That is a `scan` on a few numbers, or a cumulative sum. One that runs backwards gets its rows in
reverse, and so runs forwards.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir import rowwise, scans
from jaxmle.ir.program import Builder, Op, Program
from jaxmle.solver.arrays import Numeric


class Carry(NamedTuple):
    """The variables of one number in the state."""

    initial: int
    before: int  # a block
    after: int


# How each cumulative operation combines two numbers, and what it starts from in a type.
_CUMULATIVE: dict[str, tuple[Callable[[Array, Array], Array], Callable[[np.dtype], float]]] = {
    "cumsum": (jnp.add, lambda _: 0),
    "cumlogsumexp": (jnp.logaddexp, lambda dtype: float(np.finfo(dtype).min)),
}


def is_recursion(program: Program, op: Op) -> bool:
    if op.name in _CUMULATIVE:
        return len(program.shape(op.outputs[0])) == 1 and program.kind(op.outputs[0]) == "f"
    return scans.is_on_scalars(op)


def argument_axes(program: Program, op: Op, axis: int) -> rowwise.Axes | None:
    """`rowwise.argument_axes`, where a slice of the result may also need earlier slices."""
    if axis or not is_recursion(program, op):
        return rowwise.argument_axes(program, op, axis)
    if op.name in _CUMULATIVE:
        return [0]
    *whole, arrays = scans.split_arguments(program, op, op.inputs)
    return [None] * sum(map(len, whole)) + [0] * len(arrays)


def on_block(
    builder: Builder, op: Op, inputs: Sequence[int], rows: int
) -> tuple[list[int], list[Carry]]:
    """The results of a recursion on so many `rows`, and its state."""
    program = builder.program
    if op.name in _CUMULATIVE:
        (combine, identity), dtype = _CUMULATIVE[op.name], program.types[inputs[0]].dtype
        empty: Numeric = np.array(identity(dtype), dtype)

        def onward(start: Array, terms: Array) -> tuple[Array, Array]:
            # A scan is quicker than XLA's own. Combining the start last rounds it only once.
            last, each = lax.scan(lambda total, term: (combine(total, term),) * 2, empty, terms)
            return combine(start, last), combine(start, each)

        (first,) = builder.apply(lambda: jnp.asarray(empty), [])
        before = builder.new_variable(program.types[first])
        after, totals = builder.apply(onward, [before, *inputs])
        return [totals], [Carry(first, before, after)]
    constants, initial, arrays = scans.split_arguments(program, op, inputs)
    state = [builder.new_variable(program.types[v]) for v in initial]
    shorter = op._replace(params={**op.params, "length": rows, "reverse": False})
    results = builder.apply(shorter.__call__, [*constants, *state, *arrays])
    return results, [Carry(*three) for three in zip(initial, state, results, strict=False)]
