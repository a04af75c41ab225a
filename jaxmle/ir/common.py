"""Compute each repeated operation of a function only once.

A derivative rule works out its function's value again, so a program doubles and more with each
order. XLA would merge the copies, but only after they had all been differentiated and lowered.
"""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax

from jaxmle.ir import compat
from jaxmle.ir.fingerprint import Reader
from jaxmle.ir.program import Builder, Op
from jaxmle.solver.arrays import Numeric


def without_repeats[Tree](function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The same function with the same derivatives, as one flat list of distinct operations."""

    @functools.wraps(function)
    def merged(*arguments: Tree) -> Tree:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        builder = _Merging()
        inputs = [builder.new_input(variable.aval) for variable in closed.jaxpr.invars]
        outputs = builder.inline(closed, inputs)
        given = [*jax.tree.leaves(arguments), *builder.constants]
        known = dict(zip(builder.program.inputs, given, strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), builder.program.run(known, outputs))

    return merged


class _Merging(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Hashable, Sequence[int]] = {}

    def _add(self, op: Op, kinds: Sequence[Numeric], rewrite: bool) -> Sequence[int]:
        if op.has_effects:
            return super()._add(op, kinds, rewrite)
        literals = self.program.literals
        inputs = (
            (literals[v].dtype, literals[v].shape, literals[v].tobytes()) if v in literals else v
            for v in op.inputs
        )
        is_ours = op.name == compat.CUSTOM_JVP and compat.library_rule(op.params)
        params = Reader().params(op.params) if is_ours else tuple(op.params.items())
        key = op.primitive, params, *inputs
        try:
            found = self._seen.get(key)
        except TypeError:  # a parameter that cannot be hashed
            return super()._add(op, kinds, rewrite)
        if found is None:
            found = self._seen[key] = super()._add(op, kinds, rewrite)
        return found
