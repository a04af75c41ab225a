"""Write library calls in simpler operations, so that their short axes can be written out."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.ir import compat
from jaxmle.ir.program import Builder, Op, Program
from jaxmle.ir.unroll import LONGEST


def lowered(program: Program) -> Program:
    """The same variables, computed without `logsumexp` and without small triangular solves."""
    builder = Builder(extending=dataclasses.replace(program, ops=[], producers={}))
    for op in program.ops:
        body = compat.called_jaxpr(op.primitive, op.params)
        if body and not body.consts and compat.is_log_sum_exp(op.params):
            results = builder.inline(body, op.inputs)
        elif op.name == "triangular_solve" and _is_small_solve(program, op):
            results = builder.apply(functools.partial(_by_inverse, op), op.inputs)
        else:
            builder.append(op)
            continue
        for result, output in zip(results, op.outputs, strict=True):
            builder.alias(result, output)
    return builder.program


def _is_small_solve(program: Program, op: Op) -> bool:
    matrix, sides = op.inputs
    size = len(program.shape(matrix)) == 2 and program.shape(matrix)[0]
    return 0 < size <= LONGEST and program.size(sides) > LONGEST * size


def _by_inverse(op: Op, matrix: Array, sides: Array) -> Array:
    (inverse,) = op(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return lax.dot(inverse, sides) if op.params["left_side"] else lax.dot(sides, inverse)
