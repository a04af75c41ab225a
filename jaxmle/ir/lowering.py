"""Write library calls in simpler operations, so that their short axes can be written out."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmle.ir import compat
from jaxmle.ir.elementwise import on_shape
from jaxmle.ir.program import Builder, Op, Program
from jaxmle.ir.unroll import LONGEST
from jaxmle.ir.vectorised import REPLACEMENTS

MOST_REPEATED = 50  # operations in the body of a scan that is written out


def lowered(program: Program, sources: Collection[int]) -> Program:
    """The same variables, computed without `logsumexp`, short scans and small triangular solves.

    Functions of the data alone are vectorised here, since they stay outside the loop over rows.
    """
    moving = program.downstream(sources)
    builder = Builder(extending=dataclasses.replace(program, ops=[], producers={}))
    for op in program.ops:
        body = compat.called_jaxpr(op.primitive, op.params)
        if body and not body.consts and compat.is_log_sum_exp(op.params):
            results = builder.inline(body, op.inputs)
        elif op.name == "scan" and _is_short_scan(op):
            results = _written_out(builder, op)
        elif op.name == "triangular_solve" and _is_small_solve(program, op):
            results = builder.apply(functools.partial(_by_inverse, op), op.inputs)
        elif op.name in REPLACEMENTS and moving.isdisjoint(op.outputs):
            kinds, shape = program.shapes(op.inputs), program.shape(op.outputs[0])
            results = builder.apply(on_shape(op, kinds, shape, vectorise=True), op.inputs)
        else:
            builder.append(op)
            continue
        for result, output in zip(results, op.outputs, strict=True):
            builder.alias(result, output)
    return builder.program


def _is_short_scan(op: Op) -> bool:
    body, length = op.params["jaxpr"], op.params["length"]
    is_short = 0 < length <= LONGEST and len(body.jaxpr.eqns) <= MOST_REPEATED
    return is_short and not body.consts and not op.has_effects


def _written_out(builder: Builder, op: Op) -> list[int]:
    """A scan's arguments are constants, carries and arrays that it runs along, in that order."""
    program, body, length = builder.program, op.params["jaxpr"], op.params["length"]

    def unchanged(variables: tuple[int, ...], kinds: list[jax.core.ShapedArray]) -> int:
        return sum(program.shape(v) == k.shape for v, k in zip(variables, kinds, strict=True))

    whole, carried = unchanged(op.inputs, body.in_avals), unchanged(op.outputs, body.out_avals)
    constants, carries = op.inputs[: whole - carried], list(op.inputs[whole - carried : whole])
    rows, outputs = [builder.apply(jnp.unstack, [v]) for v in op.inputs[whole:]], {}
    for i in range(length)[:: -1 if op.params["reverse"] else 1]:
        results = builder.inline(body, [*constants, *carries, *(row[i] for row in rows)])
        carries, outputs[i] = results[:carried], results[carried:]
    columns = zip(*(outputs[i] for i in range(length)), strict=True)
    return carries + [builder.apply(lambda *some: jnp.stack(some), column)[0] for column in columns]


def _is_small_solve(program: Program, op: Op) -> bool:
    matrix, sides = op.inputs
    size = len(program.shape(matrix)) == 2 and program.shape(matrix)[0]
    return 0 < size <= LONGEST and program.size(sides) > LONGEST * size


def _by_inverse(op: Op, matrix: Array, sides: Array) -> Array:
    (inverse,) = op(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return lax.dot(inverse, sides) if op.params["left_side"] else lax.dot(sides, inverse)
