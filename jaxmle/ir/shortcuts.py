"""A cheaper program that usually gives the same W, for the first ascent in a batch.

Long convolutions go by FFT, and a `Density` is integrated by a fixed rule. Either can be wrong, so
whoever uses this program must compare each fit's W with the original's.
"""

import dataclasses
import functools

import jax.numpy as jnp

from jaxmle.ir import convolution
from jaxmle.ir.program import Builder, Op, Program, Replacement


def is_offered(op: Op) -> bool:
    """Whether it is a call of `validity.exact_or_shortcut`. A `vmap` may have mapped only one."""
    is_call = op.name == "jit" and op.params["name"] == "exact_or_shortcut"
    return is_call and [kind.shape for kind in op.kinds] == [op.kinds[0].shape] * 2


def with_shortcuts(program: Program) -> Program | None:
    """The same variables, or None if there is no shortcut."""
    found = {v: shortcut for v, op in program.replaced.items() if (shortcut := _shortcut(op))}
    if not found:
        return None
    others = {v: op for v, op in program.replaced.items() if v not in found}
    builder = Builder(extending=dataclasses.replace(program, ops=[], producers={}, replaced=others))
    for op in program.ops:
        if op.outputs and op.outputs[0] in found:
            builder.alias(builder.apply(*found[op.outputs[0]])[0], op.outputs[0])
        else:
            builder.append(op)
    return builder.program


def _shortcut(op: Op) -> Replacement | None:
    if convolution.suits_fft(op):
        return functools.partial(convolution.by_fft, op), op.inputs
    return (jnp.copy, op.inputs[1:]) if is_offered(op) else None
