"""A joint log-density as a function of one flat vector of latent variables, and its summands."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir import analysis
from jaxmle.ir.program import Builder, Op, Program, Values
from jaxmle.model.terms import Term
from jaxmle.model.tracing import TracedModel
from jaxmle.solver.arrays import Numeric, array_module

_POOLING = {"reduce_sum", "dot_general", "scatter-add"}
_LINEAR = _POOLING | {
    "add", "broadcast_in_dim", "concatenate", "copy", "div", "mul", "neg", "reshape", "select_n",
    "squeeze", "stack", "sub",
}  # fmt: skip


class Joint:
    """W is linear in the elements of its `summands`, each of which usually reads few variables.

    Args:
        traced: The user's model.
        latent: The positions of its inputs that are latent.
        terms: Those of its terms to add up.
    """

    def __init__(self, traced: TracedModel, latent: Sequence[int], terms: Sequence[Term]) -> None:
        self.latent = [traced.program.inputs[i] for i in latent]
        self._moving = traced.program.downstream(self.latent)
        self.program = program = _with_sums_of_products(traced.program, self._moving)
        self._moving = program.downstream(self.latent)
        self.rows = [term.rows for term in terms]
        self.sizes = [program.size(v) for v in self.latent]
        self.summands, self._has_weights = self._find_summands()
        self._kept = analysis.worth_keeping(
            program, program.inputs[: traced.parameter_count], self.rows
        )

    def prepare(self, inputs: Sequence[Numeric]) -> Values:
        """The inputs by variable, with the costly results that no parameter changes."""
        values = dict(zip(self.program.inputs, inputs, strict=True))
        return values | dict(zip(self._kept, self.program.run(values, self._kept), strict=True))

    def pack(self, values: Values) -> Numeric:
        """The flat vector of the latent variables among some values."""
        arrays = [values[v] for v in self.latent]
        return array_module(*arrays).concatenate([array.ravel() for array in arrays])

    def unpack(self, u: Numeric) -> Values:
        """The arrays of a flat vector, by variable."""
        ends = np.cumsum([0, *self.sizes])
        return {
            v: u[ends[i] : ends[i + 1]].reshape(self.program.shape(v))
            for i, v in enumerate(self.latent)
        }

    def value(self, values: Values, u: Array) -> Array:
        """W."""
        return _total(self.program.run(values | self.unpack(u), self.rows))

    def failed_checks(self, values: Values, u: Array) -> Array | float:
        """NaN if a distribution's own condition does not hold, and otherwise zero."""
        checks = list(self.program.checks)
        return _total(self.program.run(values | self.unpack(u), checks)) if checks else 0.0

    def arrays(self, values: Values, u: Array) -> list[Array]:
        """The summands, flattened."""
        return [jnp.ravel(a) for a in self.program.run(values | self.unpack(u), self.summands)]

    def shares(self, values: Values, u: Array) -> list[Array]:
        """What each element of each summand adds to W."""
        arrays = self.arrays(values, u)
        if not self._has_weights:
            return arrays

        def total(arrays: list[Array]) -> Array:
            shaped = {
                v: a.reshape(self.program.shape(v))
                for v, a in zip(self.summands, arrays, strict=True)
            }
            return _total(self.program.run(values | shaped, self.rows))

        weights = jax.grad(total)([jnp.zeros_like(array) for array in arrays])
        # An element that the model masks may hold anything.
        return [
            weight * jnp.where((weight == 0) & ~jnp.isfinite(array), 0, array)
            for weight, array in zip(weights, arrays, strict=True)
        ]

    def _find_summands(self) -> tuple[list[int], bool]:
        """Undo the model's own sums, and whatever linear steps follow them."""
        pooled: dict[int, Op] = {}
        for op in filter(self._is_linear, self.program.ops):
            if op.name in _POOLING or not pooled.keys().isdisjoint(op.inputs):
                pooled[op.outputs[0]] = op
        rows = [v for v in self.rows if v in self._moving]
        reached = set(rows)
        for variable, op in reversed(pooled.items()):
            if variable in reached:
                reached.update(self._moving.intersection(op.inputs))
        summands = sorted(reached - pooled.keys())
        return summands, summands != sorted(rows)

    def _is_linear(self, op: Op) -> bool:
        moving = [v in self._moving for v in op.inputs]
        if op.name not in _LINEAR or not any(moving):
            return False
        if op.name in ("mul", "dot_general"):
            return not all(moving)
        if op.name in ("div", "scatter-add"):
            return not moving[1]
        return op.name != "select_n" or not moving[0]


def _total(arrays: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.sum, arrays))


def _with_sums_of_products(program: Program, moving: set[int]) -> Program:
    """The same program with each inner product, as in u @ u, written out to show its summands."""
    builder = Builder(extending=program)
    builder.program.ops.clear()
    for op in program.ops:
        if op.name == "dot_general" and moving.issuperset(op.inputs):
            contracted, batch = op.params["dimension_numbers"]
            orders = [(*batch[i], *contracted[i]) for i in (0, 1)]
            if contracted[0] and all(len(program.shape(v)) == len(orders[0]) for v in op.inputs):
                builder.apply(functools.partial(_inner, orders, len(batch[0])), op.inputs)
                op = builder.program.ops.pop()._replace(outputs=op.outputs)
        builder.append(op)
    return builder.program


def _inner(orders: list[tuple[int, ...]], kept: int, a: Array, b: Array) -> Array:
    products = lax.transpose(a, orders[0]) * lax.transpose(b, orders[1])
    return lax.reduce_sum(products, range(kept, a.ndim))
