"""Rewrite a `scan`: a short one is written out, a map vectorised, and a long one nested."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxmle.ir.operations import LINEAR, has_repeatable_results, is_elementwise, uses
from jaxmle.ir.program import Builder, Op, Program, can_be_opened, rebuilt, type_of
from jaxmle.ir.unroll import LONGEST, Element, Unrolled

MOST_REPEATED = 50  # operations in the body of a scan that is written out
MOST_ON_SCALARS = 120  # operations in the body of a scan whose derivatives are written out
MANY_ROWS = 32  # fewer are not worth a longer program
# XLA's CPU compiler makes one kernel of a loop only if its steps use small arrays. Otherwise it
# schedules each operation of each step, which is 3 to 14 times slower. So an inner loop gets a
# chunk of the arrays. It may be longer for jets, whose arrays have no axis of derivatives.
CHUNK, JETS_CHUNK = 256, 4096


def split_arguments[Item](program: Program, op: Op, items: Sequence[Item]) -> list[list[Item]]:
    """A scan's arguments are constants, carries and arrays that it runs along, in that order."""
    body = op.params["jaxpr"]

    def unchanged(variables: tuple[int, ...], kinds: list[jax.core.ShapedArray]) -> int:
        return sum(program.shape(v) == k.shape for v, k in zip(variables, kinds, strict=True))

    whole, carried = unchanged(op.inputs, body.in_avals), unchanged(op.outputs, body.out_avals)
    return [
        list(items[a:b]) for a, b in [(0, whole - carried), (whole - carried, whole), (whole, None)]
    ]


def without_loop(builder: Builder, op: Op) -> list[int]:
    """The results of operations on whole rows that can stand for a scan; none if there are none."""
    program, body = builder.program, op.params["jaxpr"]
    if op.has_effects or not can_be_opened(body):
        return []
    if _is_short(op):
        return _written_out(builder, op)
    constants, carries, arrays = split_arguments(program, op, op.inputs)
    # A map may be there to save memory, or to take one branch only.
    row = max((program.size(v) for v in arrays), default=0) // max(op.params["length"], 1)
    is_small = all(
        type_of(v).size <= (max(row, LONGEST) if has_repeatable_results(Op.of(eqn)) else LONGEST)
        for eqn in body.jaxpr.eqns
        for v in eqn.outvars
    )
    if carries or not arrays or not is_small or _branches(body):
        return []
    axes = [None] * len(constants) + [0] * len(arrays)
    return builder.apply(jax.vmap(core.jaxpr_as_fun(body), axes), op.inputs)


def is_on_scalars(op: Op) -> bool:
    """Whether it is a scan of simple arithmetic on a few numbers, as most recursions are."""
    if op.name != "scan" or op.has_effects or not can_be_opened(op.params["jaxpr"]):
        return False
    body = Builder.of(op.params["jaxpr"])[0]
    is_simple = all(step.name in LINEAR or is_elementwise(step) for step in body.ops)
    on_scalars = all(body.size(v) == 1 and body.kind(v) != "c" for s in body.ops for v in s.outputs)
    return is_simple and on_scalars and len(body.ops) <= MOST_ON_SCALARS


def is_long_recursion(program: Program, op: Op) -> bool:
    """A scan without a state is only a map."""
    is_long = op.name == "scan" and op.params["length"] >= 4 * CHUNK
    return is_long and bool(split_arguments(program, op, op.inputs)[1])


def suits_jets(op: Op) -> bool:
    """Whether it `is_on_scalars`, or is such a scan `in_chunks`."""
    steps = Builder.of(op.params["jaxpr"])[0].ops if op.name == "scan" else []
    return is_on_scalars(op) or (len(steps) == 1 and is_on_scalars(steps[0]))


def on_scalars(builder: Builder, op: Op, body: Program, outputs: list[int]) -> list[int]:
    """The results of a scan whose small arrays are written out; none if they cannot be.

    `body` is the scan's own, with these `outputs`.
    """
    program = builder.program

    def elements(variables: Sequence[int]) -> list[Element]:
        return [(v, index) for v in variables for index in np.ndindex(body.shape(v))]

    if not all(0 < body.size(v) <= LONGEST for v in body.inputs + outputs):
        return []
    unrolled = Unrolled(body, elements(outputs), (), False, LONGEST)
    if not set(unrolled.leaves) <= set(body.inputs):
        return []
    constants, carries, rows = split_arguments(program, op, body.inputs)

    def scan(*arguments: Array) -> list[Array]:
        given = dict(zip(body.inputs, arguments, strict=True))
        held, start, columns = (
            [given[v][..., *index] for v, index in elements(some)]
            for some in (constants, carries, rows)
        )

        def step(state: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            known = dict(zip(elements(body.inputs), held + state + row, strict=True))
            found = list(map(jnp.asarray, unrolled.from_elements(known, body.literals)))
            return found[: len(state)], found[len(state) :]

        ends, each = lax.scan(step, start, columns, op.params["length"], op.params["reverse"])
        parts = iter(ends + each)
        return [
            jnp.stack([next(parts) for _ in range(body.size(v))], -1).reshape(program.shape(result))
            for v, result in zip(outputs, op.outputs, strict=True)
        ]

    closed = jax.make_jaxpr(scan)(*program.shapes(op.inputs))
    if not any(is_on_scalars(Op.of(eqn)) for eqn in closed.eqns):
        return []
    return builder.inline(closed, op.inputs)


def _branches(body: core.ClosedJaxpr) -> bool:
    return any(uses(Op.of(eqn), ["cond", "scan", "while"]) for eqn in body.jaxpr.eqns)


def _is_short(op: Op) -> bool:
    body, length = op.params["jaxpr"], op.params["length"]
    return 0 < length <= LONGEST and len(body.jaxpr.eqns) <= MOST_REPEATED


def _written_out(builder: Builder, op: Op) -> list[int]:
    body, length = op.params["jaxpr"], op.params["length"]
    constants, carries, arrays = split_arguments(builder.program, op, op.inputs)
    rows, outputs = [builder.apply(jnp.unstack, [v]) for v in arrays], {}
    for i in range(length)[:: -1 if op.params["reverse"] else 1]:
        results = builder.inline(body, [*constants, *carries, *(row[i] for row in rows)])
        carries, outputs[i] = results[: len(carries)], results[len(carries) :]
    columns = zip(*(outputs[i] for i in range(length)), strict=True)
    return carries + [builder.apply(lambda *some: jnp.stack(some), column)[0] for column in columns]


def in_chunks(program: Program, for_jets: bool) -> Program:
    """The same variables, from the same arithmetic, with each long scan as a scan of scans."""

    def chunk(op: Op) -> int:
        return JETS_CHUNK if for_jets and is_on_scalars(op) else CHUNK

    def is_long(op: Op) -> bool:
        return op.name == "scan" and op.params["length"] >= 4 * chunk(op) and not op.has_effects

    def nested(builder: Builder, op: Op) -> list[int]:
        function = functools.partial(_nested, program, op, chunk(op))
        return builder.apply(function, op.inputs) if is_long(op) else []

    return rebuilt(program, nested) if any(map(is_long, program.ops)) else program


def _nested(program: Program, op: Op, most: int, *arguments: Array) -> list[Array]:
    constants, carries, arrays = split_arguments(program, op, arguments)
    length, reverse = op.params["length"], op.params["reverse"]
    # Steps that are left over need a loop of their own, which takes as long again to compile.
    chunk = next((size for size in range(most, most // 4, -1) if length % size == 0), most)
    count, spare = divmod(length, chunk)

    def run(
        steps: int, carries: list[Array], arrays: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        results = op._replace(params={**op.params, "length": steps})(*constants, *carries, *arrays)
        return results[: len(carries)], results[len(carries) :]

    even, rest = slice(length - spare), slice(length - spare, None)
    if reverse:
        even, rest = slice(spare, None), slice(spare)
    chunks = [a[even].reshape(count, chunk, *a.shape[1:]) for a in arrays]
    carries, outputs = lax.scan(functools.partial(run, chunk), carries, chunks, count, reverse)
    outputs = [a.reshape(count * chunk, *a.shape[2:]) for a in outputs]
    if spare:
        carries, last = run(spare, carries, [a[rest] for a in arrays])
        pairs = zip(*([last, outputs] if reverse else [outputs, last]), strict=True)
        outputs = list(map(jnp.concatenate, pairs))
    return carries + outputs
