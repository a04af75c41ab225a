"""Repeat a traced elementwise operation on arrays of another shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmle.likelihood.program import Op
from jaxmle.likelihood.vectorised import REPLACEMENTS

Function = Callable[..., list[Any]]


def on_shape(op: Op, kinds: Sequence[Any], shape: tuple[int, ...], vectorise: bool) -> Function:
    """`op`, traced for arguments of these `kinds`, for arguments that broadcast to `shape`."""
    if vectorise and op.name in REPLACEMENTS and all(kind.dtype == np.float64 for kind in kinds):
        return lambda *arguments: [REPLACEMENTS[op.name](*arguments)]
    if op.name == "broadcast_in_dim":
        return lambda x: [jnp.broadcast_to(x, shape)]
    if op.name != "custom_jvp_call":
        return op.__call__

    def repeat(function: Function, kinds: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        arguments = [jnp.broadcast_to(a, shape) if a.ndim else a for a in arguments]
        return _run(jax.make_jaxpr(function)(*kinds), arguments, shape, vectorise)

    @jax.custom_jvp
    def call(*arguments: Any) -> list[Any]:
        return _run(
            op.params["call_jaxpr"],
            [jnp.broadcast_to(a, shape) for a in arguments],
            shape,
            vectorise,
        )

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def pushed(*both: Any) -> list[Any]:
            def partial(*moved: Any) -> list[Any]:
                changed = dict(zip(moving, moved, strict=True))
                return op(*(changed.get(i, both[i]) for i in range(len(kinds))))

            return jax.jvp(partial, [both[i] for i in moving], list(both[len(kinds) :]))[1]

        both = [*primals, *(tangents[i] for i in moving)]
        return call(*primals), repeat(pushed, [*kinds, *(kinds[i] for i in moving)], both)

    return call


def _run(
    closed: Any, arguments: Sequence[Any], shape: tuple[int, ...], vectorise: bool
) -> list[Any]:
    values = dict(zip(closed.jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        kind = atom.aval
        return np.asarray(atom.val, kind.dtype) if isinstance(atom, core.Literal) else values[atom]

    for eqn in closed.jaxpr.eqns:
        op = Op(eqn.primitive, eqn.params, (), (), False)
        inputs = list(map(read, eqn.invars))
        if op.name == "jit":
            results = _run(op.params["jaxpr"], inputs, shape, vectorise)
        else:
            if op.name in ("select_n", "clamp", "add_any"):
                inputs = jnp.broadcast_arrays(*inputs)
            kinds = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
            results = on_shape(op, kinds, shape, vectorise)(*inputs)
        values.update(zip(eqn.outvars, results, strict=True))
    return [jnp.broadcast_to(read(atom), shape) for atom in closed.jaxpr.outvars]
