"""Write library calls in simpler operations, so that their short axes can be written out."""

import functools
import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.distributions.incomplete import log_gamma_tails
from jaxmle.distributions.special import penalty
from jaxmle.ir import compat, indexing, reshapes, rowwise, scans, small_matrices, special_functions
from jaxmle.ir.elementwise import on_shape
from jaxmle.ir.operations import has_repeatable_results
from jaxmle.ir.program import Builder, Op, Program, Replacement, can_be_opened, rebuilt
from jaxmle.ir.scans import MANY_ROWS
from jaxmle.ir.segments import LONG_RUN, MOST_SEGMENTS
from jaxmle.ir.unroll import LONGEST

FEW_SUMS = 4  # so few are each worth a loop of their own, even if they are shorter than that


def lowered(program: Program, sources: Collection[int], wanted: Collection[int]) -> Program:
    """The same variables, from operations that act on each row alone wherever that is possible."""
    moving = program.downstream(sources)
    # What only a check needs is never differentiated, and its loops keep it in the cache.
    apart = program.upstream(program.checks) - program.upstream(wanted)

    def instead(builder: Builder, op: Op) -> list[int]:
        if weighted := _weighted_sum(program, op, moving):
            return builder.apply(weighted, op.inputs)
        if op.name in ("igamma", "igammac") and op.inputs[0] in moving:
            ours = functools.partial(_incomplete_gamma, op.name)
            return _with_lowering(builder, lambda: builder.apply(ours, op.inputs), moves=True)
        moves = not moving.isdisjoint(op.inputs)
        is_long = moves and reshapes.is_plain(op) and program.size(op.inputs[0]) >= LONG_RUN
        if is_long and (lengths := reshapes.split_lengths(program, *op.inputs, *op.outputs)):
            reached = builder.program.downstream(sources)
            return [reshapes.with_rows_split(builder, op.inputs[0], lengths, reached)]
        return [] if apart.issuperset(op.outputs) else _lower(builder, op, moves)

    return rebuilt(program, instead)


def _lower(builder: Builder, op: Op, moves: bool) -> list[int]:
    opened = _with_lowering(builder, functools.partial(_opened, builder, op, moves), moves)
    return opened or _simpler(builder, op, moves)


def _with_lowering(builder: Builder, append: Callable[[], list[int]], moves: bool) -> list[int]:
    """Call a function that appends operations, and lower those too."""
    ops, first = builder.program.ops, len(builder.program.ops)
    results = append()
    opened, ops[first:] = ops[first:], []
    for inner in opened:
        builder.substitute(inner, _lower(builder, inner, moves))
    return results


def _opened(builder: Builder, op: Op, moves: bool) -> list[int]:
    """The results of the operations inside a call or a loop; none if it stays closed."""
    program, body = builder.program, compat.transparent_body(op.primitive, op.params)
    if op.name == "scan":
        return scans.without_loop(builder, op)
    if branch := compat.default_branch(op.params):
        return builder.inline(branch, op.inputs[1:]) if can_be_opened(branch) else []
    body = body or small_matrices.determinant_body(op)
    # Written out, a long search would be repeated by every look-up that follows it.
    if compat.search_side(op.params) and program.size(op.inputs[0]) > LONGEST:
        return []
    # Whole numbers have no derivative whose rule could be lost.
    if op.name == compat.HIGH_LEVEL and moves and all(program.kind(v) == "i" for v in op.outputs):
        body = compat.expanded(op.__call__, *program.shapes(op.inputs))
    return builder.inline(body, op.inputs) if body and can_be_opened(body) else []


def _simpler(builder: Builder, op: Op, moves: bool) -> list[int]:
    """The results of new operations that can stand for `op`; none if it stays as it is."""
    program = builder.program
    if moves and (call := special_functions.as_elementwise(op)):
        return builder.apply(*call)
    if moves and op.name == "rem" and program.kind(op.outputs[0]) == "f":
        return builder.apply(_remainder, op.inputs)
    if moves and op.name == "scan" and not scans.is_on_scalars(op):
        return _scan_on_scalars(builder, op)
    if plainer := indexing.simpler(program, op, moves):
        return builder.apply(*plainer)
    if moves and op.name == "reshape" and _joins_runs(program, op):
        return builder.apply(lambda runs: jnp.concatenate(jnp.unstack(runs)), op.inputs)
    if moves and (backwards := _reversed_sum(program, op)):
        return builder.apply(*backwards)
    if moves and (sums := _few_long_sums(program, op)):
        return builder.apply(sums, op.inputs)
    if arithmetic := small_matrices.written_out(program, op):
        return builder.apply(arithmetic, op.inputs)
    if op.name == compat.CUSTOM_JVP and len(op.outputs) > 1 and has_repeatable_results(op):
        return [builder.apply(_one_result(op, i), op.inputs)[0] for i in range(len(op.outputs))]
    # XLA's own are slow, and those of the data alone stay out of the loop that `unroll` vectorises.
    if op.name in ("lgamma", "log1p") and not moves and program.size(op.outputs[0]) >= MANY_ROWS:
        kinds, shape = program.shapes(op.inputs), program.shape(op.outputs[0])
        return builder.apply(on_shape(op, kinds, shape, vectorise=True), op.inputs)
    return []


def _scan_on_scalars(builder: Builder, op: Op) -> list[int]:
    if op.has_effects or op.params["length"] < LONG_RUN or not can_be_opened(op.params["jaxpr"]):
        return []
    body, outputs = Builder.of(op.params["jaxpr"])
    return scans.on_scalars(builder, op, lowered(body, body.inputs, outputs), outputs)


def _reversed_sum(program: Program, op: Op) -> Replacement | None:
    """`cumsum(x[::-1])[::-1]` as one operation, which leaves the rows in their order."""
    middle = program.producers.get(op.inputs[0]) if op.name == "rev" else None
    if not middle or not middle.name.startswith("cum") or middle.kinds[0].ndim != 1:
        return None
    first = program.producers.get(middle.inputs[0])
    turned = middle._replace(params={**middle.params, "reverse": not middle.params["reverse"]})
    is_undone = first and first.name == "rev" and first.params == op.params != {"dimensions": ()}
    return (turned.__call__, first.inputs) if first and is_undone else None


def _joins_runs(program: Program, op: Op) -> bool:
    """Whether it flattens a few long rows, which `segments` can then take apart again."""
    shape = program.shape(op.inputs[0])
    is_ravel = program.shape(op.outputs[0]) == (program.size(op.inputs[0]),)
    is_plain = is_ravel and len(shape) == 2 and op.params["dimensions"] is None
    return is_plain and shape[0] <= MOST_SEGMENTS and shape[1] >= LONG_RUN


def _few_long_sums(program: Program, op: Op) -> Callable[..., Array] | None:
    """A sum or a product that gives a small array, as one sum for each of its elements."""
    is_product = op.name == "dot_general" and len(op.params["dimension_numbers"][0][0]) == 1
    if not is_product and op.name != "reduce_sum":
        return None
    kind = program.types[op.outputs[0]]
    if not kind.shape or kind.dtype.kind != "f" or not 0 < kind.size <= LONGEST:
        return None
    # For each axis of the result, that axis of each argument, if it has it.
    axes = [rowwise.argument_axes(program, op, axis) or [] for axis in range(kind.ndim)]
    kept = math.prod(n for n, own in zip(kind.shape, axes, strict=True) if own[0] is not None)
    if program.size(op.inputs[0]) // kept < (MANY_ROWS if kind.size <= FEW_SUMS else LONG_RUN):
        return None

    def element(index: tuple[int, ...], *arguments: Array) -> Array:
        columns = rowwise.arguments_at(arguments, axes, index)
        return functools.reduce(jnp.multiply, columns).sum(dtype=kind.dtype)

    def whole(*arguments: Array) -> Array:
        elements = [element(index, *arguments) for index in np.ndindex(kind.shape)]
        return jnp.stack(elements).reshape(kind.shape)

    return whole


def _weighted_sum(program: Program, op: Op, moving: Collection[int]) -> Callable[..., Array] | None:
    """A matrix of many rows times a vector, as a sum that fuses with its neighbours."""
    if op.name != "dot_general" or program.size(op.outputs[0]) < LONG_RUN:
        return None
    (summed, paired), ranks = op.params["dimension_numbers"], [a.ndim for a in op.kinds]
    side = int(np.argmax(ranks))
    if sorted(ranks) != [1, 2] or paired[0] or not summed[0] or op.outputs[0] not in moving:
        return None
    (axis,), dtype = summed[side], program.types[op.outputs[0]].dtype

    def by_columns(*both: Array) -> Array:
        pairs = zip(jnp.unstack(both[side], axis=axis), jnp.unstack(both[1 - side]), strict=True)
        return functools.reduce(jnp.add, (column * factor for column, factor in pairs)).astype(
            dtype
        )

    def by_sum(*both: Array) -> Array:
        return (both[side] * jnp.expand_dims(both[1 - side], 1 - axis)).sum(axis, dtype)

    if op.inputs[side] in moving:
        return by_sum
    return by_columns if 0 < op.kinds[1 - side].size <= LONGEST else None


def _one_result(op: Op, position: int) -> Callable[..., Array]:
    def result(*arguments: Array) -> Array:
        return op(*arguments)[position]

    call = jax.custom_jvp(result)
    call.defjvp(lambda primals, tangents: jax.jvp(result, primals, tangents))
    return call


def _remainder(x: Array, y: Array) -> Array:
    """As right as if x had been rounded once more. XLA's exact one is not vectorised."""
    whole = jax.lax.stop_gradient(jnp.trunc(x / y))
    return x - whole * jnp.where(whole == 0, 0, y)


def _incomplete_gamma(name: str, shape: Array, x: Array) -> Array:
    """JAX's own has no second derivative in the shape."""
    shape, x = jnp.broadcast_arrays(shape, x)
    is_inside = (x > 0) & (x < np.inf)
    inside = jnp.where(is_inside, x, 1)
    tail = log_gamma_tails(shape, inside, jnp.log(inside))[name == "igammac"]
    limit = (x > 0) != (name == "igammac")
    return jnp.where(is_inside, jnp.exp(tail), limit) + penalty(~(x >= 0) | (shape <= 0), np.nan)
