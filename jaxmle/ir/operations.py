"""What is known about JAX's primitives. Any that is not listed takes the general path."""

from collections.abc import Callable, Collection

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxprs_in_params

from jaxmle.ir import compat
from jaxmle.ir.program import Op, type_of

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


def _slice(array: np.ndarray, params: compat.Params) -> list[np.ndarray]:
    strides = params["strides"] or [1] * array.ndim
    return [array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]


# These only pick or move elements. The values do the same to a NumPy array.
REARRANGING: dict[str, Callable[[np.ndarray, compat.Params], list[np.ndarray]]] = {
    "slice": _slice,
    "squeeze": lambda array, params: [array.squeeze(params["dimensions"])],
    "reshape": lambda array, params: [
        array.transpose(params["dimensions"]).reshape(params["new_sizes"])
    ],
    "unstack": lambda array, params: [
        np.asarray(part) for part in np.moveaxis(array, params["axis"], 0)
    ],
}

# These are linear in their real arguments, apart from a gather's fill value, but XLA gives each
# use a loop of its own.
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
    return _has_trusted_rule(op) and is_elementwise(op)


def is_reorderable(op: Op) -> bool:
    return _has_trusted_rule(op) and _primitives(op) <= REORDERABLE


def uses(op: Op, names: Collection[str]) -> bool:
    """Whether it, or anything inside it, is one of these primitives."""

    def holds(primitive: Primitive, params: compat.Params) -> bool:
        inner = (eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
        return primitive.name in names or any(holds(e.primitive, e.params) for e in inner)

    return holds(op.primitive, op.params)


def _has_trusted_rule(op: Op) -> bool:
    return op.name != compat.CUSTOM_JVP or compat.library_rule(op.params) is not None


def _primitives(op: Op) -> set[str]:
    """Its own name, or for a function with a custom rule, the names of all that is inside."""
    body = compat.called_jaxpr(op.primitive, op.params)
    return _inside(body) if body else {op.name}


def _inside(closed: ClosedJaxpr) -> set[str]:
    names = {"constant array"} if closed.consts else set()
    for eqn in closed.jaxpr.eqns:
        if body := compat.called_jaxpr(eqn.primitive, eqn.params):
            names |= _inside(body)
        elif eqn.primitive.name != "broadcast_in_dim" or type_of(eqn.invars[0]).shape:
            names.add(eqn.primitive.name)
    return names
