"""What is known about JAX's primitives. Any that is not listed takes the general path."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxmle.likelihood.program import Op, library_rule

SUMS = {"add", "sub", "neg"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not", "xor"}

# Each element of the result depends on the same element of each argument alone.
ELEMENTWISE = SUMS | COMPARISONS | {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e",
    "cbrt", "ceil", "clamp", "convert_element_type", "copy", "cos", "cosh", "digamma", "div", "erf",
    "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "igamma", "igammac", "integer_pow",
    "lgamma", "log", "log1p", "logistic", "max", "min", "mul", "polygamma", "pow", "rem", "round",
    "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "tan", "tanh",
}  # fmt: skip


def _slice(array: np.ndarray, params: Mapping[str, Any]) -> list[np.ndarray]:
    strides = params["strides"] or [1] * array.ndim
    return [array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]


# These only pick or move elements. The values do the same to a NumPy array.
REARRANGING: dict[str, Callable[[np.ndarray, Mapping[str, Any]], list[np.ndarray]]] = {
    "slice": _slice,
    "squeeze": lambda array, params: [array.squeeze(params["dimensions"])],
    "reshape": lambda array, params: [
        array.transpose(params["dimensions"]).reshape(params["new_sizes"])
    ],
    "unstack": lambda array, params: [
        np.asarray(part) for part in np.moveaxis(array, params["axis"], 0)
    ],
}

# These are linear in their real arguments, but XLA gives each use a loop of its own.
MIXING = {
    "concatenate", "cumsum", "dynamic_slice", "gather", "pad", "reduce_sum", "rev", "stack",
    "transpose",
}  # fmt: skip

LINEAR = (
    SUMS
    | MIXING
    | set(REARRANGING)
    | {"broadcast_in_dim", "convert_element_type", "copy", "select_n"}
)

# Repeating these at every step costs less than keeping their results in memory.
CHEAP = (
    (LINEAR - MIXING)
    | COMPARISONS
    | {"abs", "integer_pow", "max", "min", "mul", "square", "stop_gradient"}
)


# These are as accurate when XLA may reorder arithmetic; the tests check each. Others are not:
# an arctangent loses its sign.
REORDERABLE = LINEAR | COMPARISONS | {
    "abs", "ceil", "clamp", "cos", "cosh", "digamma", "div", "erf", "erfc", "exp", "expm1", "floor",
    "integer_pow", "iota", "lgamma", "log", "log1p", "logistic", "max", "min", "mul", "pow",
    "reduce_max", "reduce_or", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square",
    "stop_gradient", "tanh",
}  # fmt: skip

# These call a library for a factorisation or a transform.
FACTORISING = {"fft", "ffi_call"} | {
    value.name for value in vars(lax.linalg).values() if isinstance(value, Primitive)
}


def is_elementwise(op: Op) -> bool:
    return len(op.outputs) == 1 and _primitives(op) <= ELEMENTWISE


def is_repeatable(op: Op) -> bool:
    """Whether it is elementwise, derivatives included, in a way that suits any shape."""
    return _is_trusted(op) and len(op.outputs) == 1 and _primitives(op) <= ELEMENTWISE


def uses(op: Op, names: Collection[str]) -> bool:
    """Whether it, or anything inside it, is one of these primitives."""

    def holds(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(holds, value))
        equations = getattr(getattr(value, "jaxpr", value), "eqns", ())
        return any(e.primitive.name in names or holds(list(e.params.values())) for e in equations)

    return op.name in names or holds(list(op.params.values()))


def _is_trusted(op: Op) -> bool:
    return op.name != "custom_jvp_call" or library_rule(op.params) is not None


def is_reorderable(op: Op) -> bool:
    return _is_trusted(op) and _primitives(op) <= REORDERABLE


def _primitives(op: Op) -> set[str]:
    """Its own name, or for a function with a custom rule, the names of all that is inside."""
    return _inside(op.params["call_jaxpr"]) if op.name == "custom_jvp_call" else {op.name}


def _inside(closed: Any) -> set[str]:
    names = {"constant array"} if closed.consts else set()
    for eqn in closed.jaxpr.eqns:
        name = eqn.primitive.name
        if name in ("jit", "custom_jvp_call"):
            names |= _inside(eqn.params["jaxpr" if name == "jit" else "call_jaxpr"])
        elif name != "broadcast_in_dim" or eqn.invars[0].aval.ndim:
            names.add(name)
    return names
