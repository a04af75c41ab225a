"""Give a zero derivative to what is constant because the data hold a zero.

At a dose x of 0, `1 / (1 + (k / x) ** h)` is 0 for every k and h. On the way it is infinite, so
the chain rule gives 0 × ∞ = NaN. This pass works out, at run time and for each element, which
results cannot depend on the parameters, and stops their derivatives. It touches only operations
that could meet such a zero or infinity, which most models do not have.
"""

import enum
import functools
import operator
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.ir.operations import SUMS, is_elementwise
from jaxmle.ir.program import Builder, Op


class Constant(enum.Flag):
    """What an element of a variable might be, whatever the parameters are."""

    NEVER = 0
    ZERO = enum.auto()
    INFINITE = enum.auto()
    OTHER = enum.auto()


_FINITE = Constant.ZERO | Constant.OTHER
_STEEP_AT_ZERO = {"cbrt", "log", "pow", "rsqrt", "sqrt"}
_RESHAPING = {"broadcast_in_dim", "reshape", "squeeze"}
_CHOOSING = {"max", "min", "select_n"}
_KEEPING_ZERO = SUMS | {"abs", "complex", "convert_element_type", "imag", "real", "square"}
# These cannot turn an infinity into a finite number.
_KEEPING_INFINITY = SUMS | _RESHAPING | {"abs", "convert_element_type", "log", "mul", "square"}


def stop_constant_derivatives(builder: Builder, parameters: Collection[int]) -> None:
    """Rewrite the builder's program in place. Every variable keeps its number and its value."""
    program = builder.program
    moving, kinds = program.downstream(parameters), dict[int, Constant]()

    def kind(variable: int) -> Constant:
        if variable in program.literals:
            return Constant.OTHER if program.literals[variable].all() else Constant.ZERO
        if variable not in moving and program.size(variable) == 1:
            return Constant.OTHER
        return kinds.get(variable, Constant.NEVER if variable in moving else _FINITE)

    followed = [op for op in program.ops if op.name in _RESHAPING or is_elementwise(op)]
    for op in followed:
        is_real = program.kind(op.outputs[0]) in "fc"
        found = _result(op, list(map(kind, op.inputs)), program.literals) if is_real else _FINITE
        kinds[op.outputs[0]] = found

    # Going backwards, find the operations whose NaN could reach a finite result.
    guarded, absorbed = set[int](), set[int]()
    for op in reversed(followed):
        (result,), infinite = op.outputs, [v for v in op.inputs if Constant.INFINITE in kind(v)]
        if result not in moving or not kind(result) or program.kind(result) != "f":
            continue
        steep = op.name in _STEEP_AT_ZERO and op.inputs[0] in moving
        steep = steep and Constant.ZERO in kind(op.inputs[0])
        absorbs = _absorbs(op, infinite) or (steep and op.name != "log")
        if absorbs or result in absorbed:
            absorbed.update(infinite)
            if op.name not in _RESHAPING:
                guarded.add(result)
    if guarded:
        _insert_guards(builder, moving, guarded, {v for v in kinds if kinds[v]})


def _absorbs(op: Op, infinite: list[int]) -> bool:
    if op.name == "div":
        return op.inputs[1] in infinite
    return bool(infinite) and op.name not in _KEEPING_INFINITY and not _is_positive_power(op)


def _is_positive_power(op: Op) -> bool:
    return op.name == "integer_pow" and op.params["y"] > 0


def _result(op: Op, kinds: list[Constant], literals: Collection[int]) -> Constant:
    if op.name in _RESHAPING or op.name in _CHOOSING:
        return functools.reduce(operator.or_, kinds[op.name == "select_n" :])
    zero, infinite = (
        [flag in kind for kind in kinds] for flag in (Constant.ZERO, Constant.INFINITE)
    )
    result = Constant.NEVER
    if op.name in ("mul", "div", "pow"):
        # One constant factor, or a constant base, can settle the result by itself.
        if op.name == "div":
            zero[1], infinite[1] = infinite[1], zero[1]
        elif op.name == "pow":
            is_literal = op.inputs[1] in literals
            either = zero[0] or infinite[0]
            zero, infinite = [either], [infinite[0] or (either and is_literal)]
        result = Constant(any(zero) * Constant.ZERO.value + any(infinite) * Constant.INFINITE.value)
        return result | Constant.OTHER if all(kinds) else result
    if op.name in SUMS and any(infinite):
        result = Constant.INFINITE
    if not all(kinds):
        return result
    if not any(zero + infinite):
        return Constant.OTHER
    # So 1 + k x, or 1 + (k x)², is never taken for a zero.
    others = [kind for kind in kinds if kind != Constant.ZERO]
    if not others and (op.name in _KEEPING_ZERO or _is_positive_power(op)):
        return Constant.ZERO
    if len(others) == 1 and op.name in SUMS | {"complex"}:
        return others[0]
    inverts = op.name in ("log", "rsqrt") or (op.name == "integer_pow" and op.params["y"] < 0)
    reaches_infinity = any(infinite) or (inverts and zero[0])
    return _FINITE | Constant.INFINITE if reaches_infinity else _FINITE


def _insert_guards(
    builder: Builder, moving: set[int], guarded: set[int], possible: set[int]
) -> None:
    program = builder.program
    ops, program.ops = program.ops, []

    @functools.cache
    def mask(variable: int) -> int | bool:
        """A variable that says which elements are constant, or one answer for all."""
        if variable not in moving or program.kind(variable) not in "fc":
            return True
        if variable not in possible:
            return False
        op = program.producers[variable]
        masks = list(map(mask, op.inputs))
        if op.name in _RESHAPING:
            return masks[0] if isinstance(masks[0], bool) else builder.apply(op.__call__, masks)[0]
        known = tuple(m if isinstance(m, bool) else None for m in masks)
        varying = [m for m in masks if not isinstance(m, bool)]
        function = _mask_function(op.name, known, program.shape(variable))
        return builder.apply(function, [*op.inputs, *varying], cached=True)[0]

    for op in ops:
        if guarded.isdisjoint(op.outputs):
            program.ops.append(op)
            continue
        (result,), constant = op.outputs, mask(op.outputs[0])
        # Forward mode needs the guard after the operation, and reverse mode those before it.
        inputs = [
            builder.apply(_guard, [constant, v], cached=True)[0] if v in moving else v
            for v in op.inputs
        ]
        unguarded = builder.new_variable(program.types[result])
        builder.append(op._replace(inputs=tuple(inputs), outputs=(unguarded,)))
        builder.apply(_guard, [constant, unguarded], cached=True)
        builder.append(program.ops.pop()._replace(outputs=(result,)))
        program.replaced.setdefault(result, op)
        program.producers[result] = op


@functools.cache
def _mask_function(
    name: str, known: tuple[bool | None, ...], shape: tuple[int, ...]
) -> functools.partial[Array]:
    return functools.partial(_is_constant, name, known, shape)


def _is_constant(
    name: str, known: tuple[bool | None, ...], shape: tuple[int, ...], *arrays: Array
) -> Array:
    """The arrays are the operation's arguments, then those of their masks that are not known."""
    values, rest = arrays[: len(known)], iter(arrays[len(known) :])
    masks = [next(rest) if flag is None else flag for flag in known]
    constant = functools.reduce(jnp.logical_and, masks, jnp.ones(shape, bool))
    if name == "select_n":
        return lax.select_n(values[0], *(jnp.broadcast_to(m, shape) for m in masks[1:]))
    if name in ("max", "min"):
        larger, smaller = masks if name == "max" else masks[::-1]
        return constant | (larger & (values[0] > values[1])) | (smaller & (values[0] < values[1]))
    deciding = {"mul": 2, "div": 2, "add": 2, "sub": 2, "pow": 1}.get(name, 0)
    for value, flag in zip(values[:deciding], masks, strict=False):
        if flag is not False:
            constant |= flag & (
                jnp.isinf(value) if name in SUMS else jnp.isinf(value) | (value == 0)
            )
    return constant


def _guard(constant: Array, value: Array) -> Array:
    value = jnp.broadcast_to(value, constant.shape)
    return lax.select(constant, lax.stop_gradient(value), value)
