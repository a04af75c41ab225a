"""Repeat a traced elementwise operation on arrays of another shape."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jaxmle.ir import compat
from jaxmle.ir.operations import ELEMENTWISE
from jaxmle.ir.program import Op, Shape, type_of
from jaxmle.ir.vectorised import replacement
from jaxmle.solver.arrays import Numeric

Function = Callable[..., list[Numeric]]


def on_shape(
    op: Op, kinds: Sequence[jax.ShapeDtypeStruct], shape: Shape, vectorise: bool
) -> Function:
    """`op`, traced for arguments of these `kinds`, for arguments that broadcast to `shape`."""
    if vectorise and (faster := replacement(op.name, {kind.dtype for kind in kinds})):
        return lambda *arguments: [faster(*arguments)]
    if op.name == "broadcast_in_dim":
        return lambda x: [jnp.broadcast_to(x, shape)]
    body = compat.called_jaxpr(op.primitive, op.params)
    if body is None:
        # Only operations of one or two arguments take scalars beside arrays.
        spread = len(kinds) > 2 or op.name not in ELEMENTWISE
        return (lambda *arguments: op(*jnp.broadcast_arrays(*arguments))) if spread else op.__call__

    # These are jitted so that each is traced once, however many derivatives pass through it.
    @jax.custom_jvp
    @jax.jit
    def call(*arguments: Numeric) -> list[Numeric]:
        return _run(body, [jnp.broadcast_to(a, shape) for a in arguments], shape, vectorise)

    @functools.partial(jax.jit, static_argnums=0)
    def push(moving: tuple[int, ...], *both: Numeric) -> list[Numeric]:
        """The arguments are the primals, and then the tangents of those that are `moving`."""

        def as_traced(*both: Numeric) -> list[Numeric]:
            partial = op.varying(moving, both[: len(kinds)])
            return jax.jvp(partial, [both[i] for i in moving], list(both[len(kinds) :]))[1]

        closed = jax.make_jaxpr(as_traced)(*kinds, *(kinds[i] for i in moving))
        spread = [jnp.broadcast_to(a, shape) if a.ndim else a for a in both]
        return _run(closed, spread, shape, vectorise)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def rule(
        primals: Sequence[Numeric], tangents: Sequence[Numeric]
    ) -> tuple[list[Numeric], list[Numeric]]:
        moving = tuple(i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        return call(*primals), push(moving, *primals, *(tangents[i] for i in moving))

    return call


def _run(
    closed: core.ClosedJaxpr, arguments: Sequence[Numeric], shape: Shape, vectorise: bool
) -> list[Numeric]:
    values = dict(zip(closed.jaxpr.invars, arguments, strict=True))

    def read(atom: core.Var | core.Literal) -> Numeric:
        kind = type_of(atom)
        return np.asarray(atom.val, kind.dtype) if isinstance(atom, core.Literal) else values[atom]

    for eqn in _needed(closed.jaxpr):
        op = Op.of(eqn)
        inputs = list(map(read, eqn.invars))
        if op.name == "jit" and (body := compat.called_jaxpr(op.primitive, op.params)):
            results = _run(body, inputs, shape, vectorise)
        else:
            kinds = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(type_of, eqn.invars)]
            results = on_shape(op, kinds, shape, vectorise)(*inputs)
        values.update(zip(eqn.outvars, results, strict=True))
    return [jnp.broadcast_to(read(atom), shape) for atom in closed.jaxpr.outvars]


def _needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """A derivative's trace holds the value too. Repeating that would double at each nested rule."""
    wanted, needed = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            needed.append(eqn)
    return needed[::-1]
