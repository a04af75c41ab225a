"""A key that is equal for two programs only if they surely compute the same.

The text of a jaxpr is no such key: it hides nested constants, derivative rules and callbacks.
Here constants are compared by value, and whatever is not understood by identity.
"""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmle.likelihood.program import Program, library_rule

# These hold Python functions that are made anew by each trace.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def fingerprint(program: Program, derivatives: Callable[[], Any]) -> Hashable:
    """`derivatives` traces the derivatives, which is the only way to see into a user's own rule."""
    reader = _Reader()
    key = (
        tuple((program.types[v].shape, program.types[v].dtype) for v in program.inputs),
        tuple(program.inputs),
        tuple((v, value.dtype, value.tobytes()) for v, value in program.literals.items()),
        tuple(
            (op.primitive, op.inputs, op.outputs, reader.params(op.params)) for op in program.ops
        ),
    )
    return (key, reader.freeze(derivatives())) if reader.met_user_rule else key


class _Reader:
    def __init__(self) -> None:
        self.met_user_rule = False

    def params(self, params: Mapping[str, Any]) -> Hashable:
        if not params:
            return ()
        rule = None
        if not _RULES.isdisjoint(params):
            rule = library_rule(params)
            self.met_user_rule |= rule is None
        return rule, tuple(
            (name, self.freeze(value)) for name, value in params.items() if name not in _RULES
        )

    def freeze(self, value: Any) -> Hashable:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, core.ClosedJaxpr):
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
        return value

    def _array(self, value: Any) -> Hashable:
        if isinstance(value, jax.core.Tracer):
            return object()
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()

    def _jaxpr(self, jaxpr: Any) -> Hashable:
        numbers: dict[Any, int] = {}

        def atom(variable: Any) -> Hashable:
            if isinstance(variable, core.Literal):
                return variable.aval, np.asarray(variable.val).tobytes()
            return numbers.setdefault(variable, len(numbers))

        return (
            tuple((atom(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)),
            tuple(
                (
                    e.primitive,
                    tuple(map(atom, e.invars)),
                    tuple(map(atom, e.outvars)),
                    self.params(e.params),
                )
                for e in jaxpr.eqns
            ),
            tuple(map(atom, jaxpr.outvars)),
        )
