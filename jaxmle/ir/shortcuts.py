"""A cheaper program that usually gives the same W, for the first ascent in a batch.

Long convolutions go by FFT, and a `Density` is integrated by a fixed rule. Either can be wrong, so
whoever uses this program must compare each fit's W with the original's, unless the only shortcuts
are integrals and their checks pass.
"""

import dataclasses
import functools

import jax.numpy as jnp

from jaxmle.ir import convolution
from jaxmle.ir.program import Builder, Op, Program, Replacement, rebuilt


def is_offered(op: Op) -> bool:
    """Whether it is a call of `validity.exact_or_shortcut`. A `vmap` may have mapped only one."""
    is_call = op.name == "jit" and op.params["name"] == "exact_or_shortcut"
    return is_call and [kind.shape for kind in op.kinds] == [op.kinds[0].shape] * 2


def with_shortcuts(program: Program) -> Program | None:
    """The same variables, or None if there is no shortcut."""
    found = {v: shortcut for v, op in program.replaced.items() if (shortcut := _shortcut(op))}
    if not found:
        return None

    def cheaper(builder: Builder, op: Op) -> list[int]:
        return builder.apply(*found[op.outputs[0]]) if found.keys() & op.outputs else []

    others = {v: op for v, op in program.replaced.items() if v not in found}
    return rebuilt(dataclasses.replace(program, replaced=others), cheaper)


def are_checked(program: Program) -> bool:
    """Whether the program's own checks vouch for its shortcuts. None does for an FFT."""
    return bool(program.checks) and not any(map(convolution.suits_fft, program.replaced.values()))


def _shortcut(op: Op) -> Replacement | None:
    if convolution.suits_fft(op):
        return functools.partial(convolution.by_fft, op), op.inputs
    return (jnp.copy, op.inputs[1:]) if is_offered(op) else None
