"""A key that is equal for two programs only if they surely compute the same.

The text of a jaxpr is no such key: it hides nested constants, derivative rules and callbacks.
Here constants are compared by value, and whatever is not understood by identity.
"""

import contextlib
import hashlib
import inspect
import weakref
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax.extend import core

from jaxmle.distributions.closure import equations
from jaxmle.ir import compat
from jaxmle.ir.operations import rule_derivatives
from jaxmle.ir.program import Program
from jaxmle.solver.arrays import Numeric


def fingerprint(program: Program, derivatives: Callable[[], core.ClosedJaxpr]) -> Hashable:
    """`derivatives` traces W and its derivatives: the only way to see into a user's own rule."""
    reader, ops, with_rules = Reader(skips_functions=True), [], []
    for op in program.ops:
        reader.met_user_rule = False
        ops.append((op.primitive, op.inputs, op.outputs, reader.params(op.params)))
        with_rules += [op] * reader.met_user_rule
    key = (
        tuple((program.types[v].shape, program.types[v].dtype) for v in program.inputs),
        tuple(program.inputs),
        tuple((v, value.dtype, value.tobytes()) for v, value in program.literals.items()),
        tuple(ops),
    )
    # Tracing each rule alone takes a tenth of the time. That will not do for a rule that is told
    # which tangents are zero, nor for one that has no derivative in some argument.
    if all(op.name == compat.CUSTOM_JVP and not op.params["symbolic_zeros"] for op in with_rules):
        with contextlib.suppress(Exception):
            return key, Reader().freeze(list(map(rule_derivatives, with_rules)))
    return key, Reader().freeze(derivatives())


# JAX reuses the jaxprs of nested calls, so those that cannot change are read only once.
_unchanging = weakref.WeakKeyDictionary[core.Jaxpr, Hashable]()


class Reader:
    """Turns the parameters of operations into keys.

    If it `skips_functions` of a high-level primitive, it counts them as a user's rule. The caller
    must then read a trace that shows what they do.
    """

    def __init__(self, skips_functions: bool = False) -> None:
        self.skips_functions = skips_functions
        self.met_user_rule = self.met_constants = False

    def params(self, params: compat.Params) -> Hashable:
        if not params:
            return ()
        if self.skips_functions and compat.holds_functions(params):
            self.met_user_rule = True
            return ()
        rule = None
        if not compat.RULES.isdisjoint(params):
            rule = compat.library_rule(params)
            self.met_user_rule |= rule is None
        return rule, tuple(
            (name, self.freeze(value)) for name, value in params.items() if name not in compat.RULES
        )

    def freeze(self, value: object) -> Hashable:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, core.ClosedJaxpr):
            self.met_constants |= bool(value.consts)
            return self._jaxpr(value.jaxpr), tuple(map(self._array, value.consts))
        if isinstance(value, core.Jaxpr):
            return self._jaxpr(value)
        if isinstance(value, tuple | list):
            return type(value), tuple(map(self.freeze, value))
        if isinstance(value, np.ndarray | jax.Array | float):
            return self._array(value)
        try:
            hash(value)
        except TypeError:
            return object()
        # An object that holds a function may be a derivative rule in a form that is new to us.
        self.met_user_rule |= any(map(inspect.isfunction, getattr(value, "__dict__", {}).values()))
        return value

    def _array(self, value: Numeric) -> Hashable:
        if isinstance(value, jax.core.Tracer):
            return object()
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()

    def _jaxpr(self, jaxpr: core.Jaxpr) -> Hashable:
        if (key := _unchanging.get(jaxpr)) is None:
            key = equations(jaxpr, self.params)
            if not (self.met_user_rule or self.met_constants):
                _unchanging[jaxpr] = key
        return key
