"""What is known about JAX's primitives. For one that is not listed, JAX's own rules answer."""

import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxprs_in_params

from jaxmle.ir import compat
from jaxmle.ir.program import Op
from jaxmle.solver.arrays import Numeric

SUMS = {"add", "sub", "neg"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "not", "xor"}

# Each element of the result depends on the same element of each argument alone. Listing these
# saves the time that `_batches_to_itself` takes.
ELEMENTWISE = SUMS | COMPARISONS | {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e",
    "cbrt", "ceil", "clamp", "convert_element_type", "copy", "cos", "cosh", "digamma", "div", "erf",
    "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "igamma", "igammac", "integer_pow",
    "lgamma", "log", "log1p", "logistic", "max", "min", "mul", "polygamma", "pow", "rem", "round",
    "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "tan", "tanh",
}  # fmt: skip


def _slice(array: np.ndarray, params: compat.Params) -> list[np.ndarray]:
    strides = params["strides"] or [1] * array.ndim
    return [
        array[
            tuple(
                map(slice, params["start_indices"], params["limit_indices"], strides, strict=True)
            )
        ]
    ]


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
    "concatenate", "cumsum", "dynamic_slice", "gather", "pad", "reduce_sum", "rev", "scatter-add",
    "stack", "transpose",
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


# These lose accuracy when XLA may reorder arithmetic: an arctangent, its sign. The tests try
# every elementwise function of `jax.lax`.
NOT_REORDERABLE = {"atan"}

# These call a library for a factorisation or a transform.
FACTORISING = {"fft", "ffi_call"} | {
    value.name for value in vars(lax.linalg).values() if isinstance(value, Primitive)
}

LONGEST_RULE = 3000  # operations in two derivatives; a longer rule takes too long to trace again


def is_elementwise(op: Op) -> bool:
    return len(op.outputs) == 1 and _acts_by_element(op)


def is_repeatable(op: Op) -> bool:
    """Whether it is elementwise, derivatives included, in a way that suits any shape."""
    return len(op.outputs) == 1 and has_repeatable_results(op)


def has_repeatable_results(op: Op) -> bool:
    """`is_repeatable`, for any number of results."""
    if op.name != compat.CUSTOM_JVP or compat.is_our_rule(op.params):
        return _acts_by_element(op)
    rule = op.primitive, tuple(op.params.items()), op.kinds
    return _acts_by_element(op) and _rule_acts_by_element(*rule)


def is_square(op: Op) -> bool:
    if op.name == "mul":
        return len(set(op.inputs)) == 1
    return op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2)


def uses(op: Op, names: Collection[str]) -> bool:
    """Whether it, or anything inside it, is one of these primitives."""

    def holds(primitive: Primitive, params: compat.Params) -> bool:
        inner = (eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
        return primitive.name in names or any(holds(e.primitive, e.params) for e in inner)

    return holds(op.primitive, op.params)


@functools.lru_cache(maxsize=64)
def _rule_acts_by_element(
    primitive: Primitive,
    params: tuple[tuple[str, object], ...],
    kinds: tuple[jax.core.ShapedArray, ...],
) -> bool:
    """A rule may do anything, so its first two derivatives are traced to see."""
    try:
        closed = rule_derivatives(Op(primitive, dict(params), (), (), False, kinds))
    except Exception:  # a user's rule may raise anything
        return False
    return _count(closed.jaxpr) <= LONGEST_RULE and _all_act_by_element(closed)


def rule_derivatives(op: Op) -> ClosedJaxpr:
    """The first two derivatives of one operation, in forward mode."""
    floats = [i for i, kind in enumerate(op.kinds) if jnp.issubdtype(kind.dtype, np.inexact)]

    def derivatives(*arguments: Numeric) -> object:
        call, at = op.varying(floats, arguments), tuple(arguments[i] for i in floats)
        return jax.jvp(lambda *moved: jax.jvp(call, moved, at), at, at)

    with jax.enable_x64(jax.enable_x64.value or any(k.dtype == np.float64 for k in op.kinds)):
        return jax.make_jaxpr(derivatives)(*op.kinds)


def inner_operations(op: Op) -> int:
    return sum(map(_count, jaxprs_in_params(op.params)))


def _count(jaxpr: Jaxpr) -> int:
    return sum(1 + sum(map(_count, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)


def _all_act_by_element(body: ClosedJaxpr) -> bool:
    return not body.consts and all(
        _acts_by_element(op) or (op.name == "broadcast_in_dim" and not op.kinds[0].ndim)
        for op in map(Op.of, body.jaxpr.eqns)
    )


def _acts_by_element(op: Op) -> bool:
    if op.name in ELEMENTWISE:
        return True
    if body := compat.called_jaxpr(op.primitive, op.params):
        return _all_act_by_element(body)
    if op.name in LINEAR or op.has_effects or not op.kinds or any(jaxprs_in_params(op.params)):
        return False
    try:
        dtypes = tuple(kind.dtype for kind in op.kinds)
        return _batches_to_itself(op.primitive, tuple(op.params.items()), dtypes)
    except TypeError:  # its parameters cannot be hashed
        return False


@functools.lru_cache(maxsize=256)
def _batches_to_itself(
    primitive: Primitive, params: tuple[tuple[str, object], ...], dtypes: tuple[np.dtype, ...]
) -> bool:
    """Whether `vmap` turns the operation on scalars into the very same one on vectors."""
    op = Op(primitive, dict(params), (), (), False)
    try:
        with jax.enable_x64():
            closed = jax.make_jaxpr(jax.vmap(op.__call__))(
                *(jax.ShapeDtypeStruct([2], t) for t in dtypes)
            )
    except Exception:  # a rule for shapes may raise anything for scalars
        return False
    found = [(eqn.primitive, eqn.params) for eqn in closed.jaxpr.eqns]
    return found == [(primitive, op.params)] and [a.shape for a in closed.out_avals] == [(2,)]
