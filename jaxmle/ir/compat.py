"""All that jaxmle assumes about JAX beyond its documented interface.

Nothing here decides whether a result is right. If JAX changes a name or a text, a model takes a
slower path, or an error comes without jaxmle's advice.
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

Params = Mapping[str, Any]  # of a primitive

CUSTOM_JVP = "custom_jvp_call"
HIGH_LEVEL = "call_hi_primitive"  # such as `searchsorted`
# The parameters that hold derivative rules, as Python functions that each trace makes anew.
RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})

# What makes XLA's CPU compiler quick. Short sums need no tree of partial sums, each of which is a
# kernel to compile.
QUICK_COMPILATION: dict[str, object] = {
    "xla_backend_optimization_level": 0,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}

# XLA would join the kernels of a short loop into one, which it does not vectorise across lanes.
SEPARATE_KERNELS = ("small-while-loop-hoisting",)

# XLA would split large kernels among threads, when every core already has a block of its own.
ONE_THREAD = ("cpu-parallel-task-assigner",)

# XLA would hand short sums to a library that wakes its threads for each, which takes far longer.
OWN_SUMS = ("dot-library-rewriter",)

# Where the rules of mathematical functions live. Elsewhere in JAX, a rule may wrap a user's.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = re.compile(
    re.escape(os.path.dirname(jax.__file__)) + r".*[/\\](lax|nn|numpy|ops|scipy)[/\\]|"
    + re.escape(_OURS)
)  # fmt: skip


def without(passes: tuple[str, ...]) -> dict[str, object]:
    """The compiler's option that leaves out some of its passes."""
    return {"xla_disable_hlo_passes": ",".join(passes)}


def called_jaxpr(primitive: core.Primitive, params: Params) -> core.ClosedJaxpr | None:
    """The body of a nested `jit`, or of a function with a `custom_jvp`."""
    return params.get({"jit": "jaxpr", CUSTOM_JVP: "call_jaxpr"}.get(primitive.name, ""))


def library_rule(params: Params) -> str | None:
    """The name and place of a `custom_jvp` rule, if it is JAX's or ours, and so cannot change."""
    if (rule := _library_source(params.get("jvp_jaxpr_fun"))) or "call_jaxpr" not in params:
        return rule
    # `defjvps` hides where a rule is. No user can give another to a private function of JAX's.
    source = _library_source(params["call_jaxpr"].jaxpr) or ""
    return source if source.startswith("_") and "special.py" in source else None


def is_our_rule(params: Params) -> bool:
    return (library_rule(params) or "").partition(" at ")[2].startswith(_OURS)


def _library_source(function: object) -> str | None:
    source = getattr(getattr(function, "debug_info", None), "func_src_info", "")
    return source if _LIBRARY.match(source.partition(" at ")[2]) else None


def library_name(body: core.ClosedJaxpr) -> str:
    """The name of the function that was traced, if it is JAX's or ours."""
    return (_library_source(body.jaxpr) or "").partition(" at ")[0]


def transparent_body(primitive: core.Primitive, params: Params) -> core.ClosedJaxpr | None:
    """The body of a call that has the call's derivatives: `checkpoint`, `logsumexp`, `softmax`."""
    if primitive.name == "remat2":
        return core.ClosedJaxpr(params["jaxpr"], ())
    name = (library_rule(params) or "").partition(" at ")[0]
    return called_jaxpr(primitive, params) if "logsumexp" in name or "softmax" in name else None


def linear_operator(params: Params) -> core.ClosedJaxpr:
    """What a `custom_linear_solve` inverts: a function of its first arguments, and of a vector."""
    return params["jaxprs"].matvec


def default_branch(params: Params) -> core.ClosedJaxpr | None:
    """The body of a `platform_dependent` that makes an exception only for kernels on a TPU."""
    is_plain = params.get("branches_platforms") == (("mosaic",), None)
    return params["branches"][-1] if is_plain else None


def expanded(function: Callable[..., object], *kinds: object) -> core.ClosedJaxpr:
    """A jaxpr in which each of JAX's high-level primitives is written in ordinary ones."""
    return jax.jit(function).trace(*kinds).lojax.jaxpr


def holds_functions(params: Params) -> bool:
    """Whether a high-level primitive, such as `custom_root`, has functions among its parts."""
    return any(map(callable, getattr(params.get("_prim"), "params", {}).values()))


def search_side(params: Params) -> str | None:
    """The `side` of a `searchsorted` in one table; None for any other operation."""
    search: Any = params.get("_prim")
    if getattr(search, "name", None) != "searchsorted" or search.in_avals[0].ndim != 1:
        return None
    return search.side


def came_from_callback(error: BaseException) -> bool:
    """Whether a compiled program failed because Python code inside it raised."""
    return "callback" in str(error).lower()


def is_shape_mismatch(error: BaseException) -> bool:
    text = str(error).lower()
    return "shape" in text and ("broadcast" in text or "contracting" in text)
