"""What a program shows about how each parameter enters: its sign, its period, a pole at zero."""

import math
from collections.abc import Callable, Collection

import numpy as np

from jaxmle.ir.convolution import CONVOLUTION
from jaxmle.ir.operations import ELEMENTWISE, LINEAR, REARRANGING, SUMS
from jaxmle.ir.program import Op, Program

_MOVING = (LINEAR - SUMS - {"reduce_sum", "cumsum", "select_n"}) | {"stop_gradient"}
# A zero argument gives these a zero result.
_KEEPING_ZERO = _MOVING | {
    "abs", "expm1", "integer_pow", "log1p", "mul", "neg", "select_n", "sin", "sinh", "square",
    "tanh",
}  # fmt: skip
# The positions of the arguments at whose zero these are infinite, or have no continuation.
_SINGULAR = {"div": 1, "lgamma": 0, "digamma": 0, "log": 0, "pow": 0, "rsqrt": 0, "sqrt": 0}
_REGULAR = ELEMENTWISE | LINEAR | {"dot_general", CONVOLUTION, "complex"}
_PERIODS = {"sin": 2 * math.pi, "cos": 2 * math.pi, "tan": math.pi}


def element(program: Program, source: int, position: int) -> tuple[set[int], list[Op]]:
    """The variables that are one element of an input or hold it, and the operations that follow.

    Slices of the input are followed exactly, so that `p[0]` and `p[1]` are told apart.
    """
    marks = {source: np.arange(program.size(source)).reshape(program.shape(source)) == position}
    rest = []
    for op in program.ops:
        if op.name in REARRANGING and op.inputs[0] in marks:
            parts = REARRANGING[op.name](marks[op.inputs[0]], op.params)
            marks.update(zip(op.outputs, parts, strict=True))
        else:
            rest.append(op)
    return {v for v, mark in marks.items() if mark.any()}, rest


def is_even(program: Program, holders: set[int], ops: list[Op], outputs: Collection[int]) -> bool:
    """Whether the outputs provably ignore the sign of an `element`, as they do a width's."""
    odd = {v for v in holders if program.size(v) == 1}
    mixed = holders - odd
    for op in ops:
        signs = [v in odd for v in op.inputs]
        if not mixed.isdisjoint(op.inputs):
            mixed.update(op.outputs)
        elif any(signs):
            result = _is_odd(program, op, signs)
            if result is not False:
                (odd if result else mixed).update(op.outputs)
    return odd.isdisjoint(outputs) and mixed.isdisjoint(outputs)


def _is_odd(program: Program, op: Op, signs: list[bool]) -> bool | None:
    """Whether the result is odd or even, given some odd argument; None if it is neither."""
    if op.name in ("mul", "div"):
        return sum(signs) == 1
    if op.name in ("abs", "square", "cos", "cosh"):
        return False
    if op.name == "integer_pow":
        return op.params["y"] % 2 == 1
    if op.name == "pow" and program.literals.get(op.inputs[1], 1) % 2 == 0:
        return False
    return True if op.name in LINEAR and all(signs) else None


def may_have_pole(holders: set[int], ops: list[Op]) -> bool:
    """Whether an `element`'s being zero might make some operation infinite."""
    zeros = set(holders)
    for op in ops:
        if zeros.isdisjoint(op.inputs):
            continue
        inverted = op.name == "integer_pow" and op.params["y"] < 0
        if op.name in _SINGULAR:
            if op.inputs[_SINGULAR[op.name]] in zeros:
                return True
        elif inverted or op.name not in _REGULAR:
            return True
        if op.name in _KEEPING_ZERO or op.name == "div":
            zeros.update(op.outputs)
    return False


def period(program: Program, holders: set[int], ops: list[Op], outputs: Collection[int]) -> float:
    """A shift of an `element` that provably leaves the outputs as they are, or else infinity."""
    # Each variable that the element reaches is the element times a known factor, plus the rest.
    # The factor is NaN if it is not so, and the variable is dropped once it is periodic.
    factors: dict[int, complex] = {v: 1 if program.size(v) == 1 else math.nan for v in holders}
    periods = []
    for op in ops:
        if factors.keys().isdisjoint(op.inputs):
            continue
        factor = _factor(op, [factors.get(v, 0) for v in op.inputs], lambda v: _number(program, v))
        inner = factors.get(op.inputs[0], math.nan)
        if op.name in _PERIODS and inner.imag == 0 and abs(inner) > 0:
            periods.append(_PERIODS[op.name] / abs(inner))
        elif op.name == "exp" and inner.real == 0 and abs(inner) > 0:
            periods.append(2 * math.pi / abs(inner))
        else:
            factors.update(dict.fromkeys(op.outputs, factor))
    if not periods or not factors.keys().isdisjoint(outputs):
        return math.inf
    multiples = max(periods) / np.array(periods)
    return max(periods) if np.allclose(multiples, multiples.round(), rtol=1e-6) else math.inf


def _factor(op: Op, factors: list[complex], number: Callable[[int], complex]) -> complex:
    if op.name in ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"):
        return factors[0]
    if op.name in SUMS:
        return sum(factors[:-1]) + (factors[-1] if op.name == "add" else -factors[-1])
    if op.name == "complex":
        return factors[0] + 1j * factors[1]
    if op.name == "mul":
        first = bool(factors[0])
        return factors[not first] * number(op.inputs[first])
    if op.name == "div":
        return factors[0] / (number(op.inputs[1]) or math.nan)
    return math.nan


def _number(program: Program, variable: int) -> complex:
    """The value of a variable that is one number written in the model, or else NaN."""
    op = program.producers.get(variable)
    if op and op.name in ("broadcast_in_dim", "convert_element_type"):
        return _number(program, op.inputs[0])
    if op and op.name in ("real", "imag"):
        return complex(getattr(_number(program, op.inputs[0]), op.name))
    return complex(program.literals.get(variable, complex(math.nan, math.nan)))
