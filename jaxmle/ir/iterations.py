"""A loop that refines every row on its own, such as Newton's method or the steps of an integrator.

It is elementwise as a whole. So it can run on a block of rows, with jets in its state.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.ir.elementwise import Function, on_shape
from jaxmle.ir.operations import is_repeatable
from jaxmle.ir.program import Builder, Op, Program, Shape, can_be_opened
from jaxmle.ir.scans import split_arguments


def row_shape(program: Program, op: Op) -> Shape | None:
    """If `op` is such a `scan`, the shape of its arrays. The rest of its state is numbers."""
    if op.name != "scan" or op.has_effects or not can_be_opened(op.params["jaxpr"]):
        return None
    body, outputs = Builder.of(op.params["jaxpr"])
    _, carries, sliced = split_arguments(program, op, body.inputs)
    shapes = {body.shape(v) for v in outputs} - {()}
    if len(shapes) != 1 or len(carries) != len(outputs):
        return None
    (shape,) = shapes

    def keeps_rows_apart(step: Op) -> bool:
        own = {body.shape(v) for v in step.inputs + step.outputs}
        is_filling = step.name == "broadcast_in_dim" and not body.shape(step.inputs[0])
        return shape not in own or (own <= {shape, ()} and (is_filling or is_repeatable(step)))

    is_plain = shape not in map(body.shape, sliced) and all(map(keeps_rows_apart, body.ops))
    return shape if is_plain else None


def on_rows(program: Program, op: Op, block: Shape) -> Function:
    """The same loop, for arrays of the shape of a `block`."""
    (body, outputs), shape = Builder.of(op.params["jaxpr"]), row_shape(program, op)

    def loop(*arguments: Array) -> list[Array]:
        constants, state, rows = split_arguments(program, op, arguments)

        def step(state: list[Array], row: list[Array]) -> tuple[list[Array], None]:
            given = *constants, *state, *row
            values = body.literals | dict(zip(body.inputs, given, strict=True))
            for inner in body.ops:
                is_on_rows = any(body.shape(v) == shape for v in inner.outputs)
                call = (
                    on_shape(inner, body.shapes(inner.inputs), block, True) if is_on_rows else inner
                )
                values.update(
                    zip(inner.outputs, call(*(values[v] for v in inner.inputs)), strict=True)
                )
            return [jnp.asarray(values[v]) for v in outputs], None

        return lax.scan(step, state, rows, op.params["length"], op.params["reverse"])[0]

    return loop
