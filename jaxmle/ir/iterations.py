"""A loop that refines every row on its own, such as Newton's method or the steps of an integrator.

It is elementwise as a whole. So it can run on a block of rows, with jets in its state.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxmle.ir import elementwise
from jaxmle.ir.operations import is_repeatable
from jaxmle.ir.program import Builder, Op, Program, Shape, can_be_opened
from jaxmle.ir.scans import split_arguments


def is_iteration(program: Program, op: Op) -> bool:
    """Whether it is such a loop, though a `while_loop` may stop for all its rows together."""
    return _state_shape(program, op) is not None


def row_shape(program: Program, op: Op) -> Shape | None:
    """If `op` is such a loop, the shape of its arrays. The rest of its state is numbers.

    A `while_loop` qualifies if each row stops on its own, as after a `vmap`.
    """
    shape = _state_shape(program, op)
    if shape and op.name == "while":
        return shape if _keeps_rows_apart(op.params["cond_jaxpr"], shape) else None
    return shape or None


def _state_shape(program: Program, op: Op) -> Shape | None:
    bodies = list(_bodies(op).values())
    if not bodies or op.has_effects or not all(map(can_be_opened, bodies)):
        return None
    results = [kind for body in bodies for kind in body.out_avals]
    shape, *others = {kind.shape for kind in results} - {()} or {()}
    if others or any(jnp.issubdtype(kind.dtype, jnp.complexfloating) for kind in results):
        return None
    if op.name == "scan":
        _, carries, sliced = split_arguments(program, op, bodies[0].in_avals)
        if len(carries) != len(op.outputs) or not shape or shape in [k.shape for k in sliced]:
            return None
    return shape if not shape or _keeps_rows_apart(bodies[0], shape) else None


def _bodies(op: Op) -> dict[str, core.ClosedJaxpr]:
    """By their names among the operation's parameters. The step comes first."""
    names = {"scan": ["jaxpr"], "while": ["body_jaxpr", "cond_jaxpr"]}.get(op.name, [])
    return {name: op.params[name] for name in names}


def _keeps_rows_apart(closed: core.ClosedJaxpr, shape: Shape) -> bool:
    body = Builder.of(closed)[0]

    def is_safe(step: Op) -> bool:
        own = {body.shape(v) for v in step.inputs + step.outputs}
        is_filling = step.name == "broadcast_in_dim" and not body.shape(step.inputs[0])
        return shape not in own or (own <= {shape, ()} and (is_filling or is_repeatable(step)))

    return all(map(is_safe, body.ops))


def split_while[Item](op: Op, items: Sequence[Item]) -> list[list[Item]]:
    """A `while_loop` takes the constants of its test, those of its step, and then its state."""
    first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    return [list(items[:first]), list(items[first:second]), list(items[second:])]


def argument_shapes(op: Op) -> list[Shape]:
    """As the loop's steps see them."""
    kinds = op.params["jaxpr"].in_avals if op.name == "scan" else op.kinds
    return [kind.shape for kind in kinds]


def on_rows(op: Op, shape: Shape, block: Shape) -> elementwise.Function:
    """The same loop, for arrays of the shape of a `block` where it has this `shape`."""
    # The vectorised functions lose a few digits, which could keep a `while_loop` from ending.
    vectorise = op.name == "scan"

    def resized(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
        body, outputs = Builder.of(closed)

        def step(*given: jax.Array) -> list[jax.Array]:
            values = body.literals | dict(zip(body.inputs, given, strict=True))
            for inner in body.ops:
                call: elementwise.Function = inner.__call__
                if any(body.shape(v) == shape for v in inner.outputs):
                    call = elementwise.on_shape(inner, body.shapes(inner.inputs), block, vectorise)
                results = call(*(values[v] for v in inner.inputs))
                values.update(zip(inner.outputs, results, strict=True))
            return [jnp.asarray(values[v]) for v in outputs]

        kinds = (k.update(shape=block) if k.shape == shape else k for k in closed.in_avals)
        return jax.make_jaxpr(step)(*kinds)

    bodies = {name: resized(closed) for name, closed in _bodies(op).items()}
    return op._replace(params={**op.params, **bodies}).__call__
