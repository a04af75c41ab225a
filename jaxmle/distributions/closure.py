"""Functions and plain objects as pytrees, so that the arrays inside them can be traced."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.extend import core
from numpy.typing import ArrayLike

from jaxmle.distributions.inputs import as_float, unwrapped

DEPTH = 3  # how deeply objects within objects are searched for arrays
CACHED_TRACES = 16


@jax.tree_util.register_pytree_node_class
class Closure:
    """Arrays, and a function that holds none and makes something of them."""

    def __init__(self, arrays: Sequence[Array], build: Callable[..., Any]) -> None:
        self.arrays, self.build = arrays, build

    def __call__(self, *arguments: object) -> Any:
        return self.build(list(self.arrays), *arguments)

    def tree_flatten(self) -> tuple[Sequence[Array], Callable[..., Any]]:
        return self.arrays, self.build

    @classmethod
    def tree_unflatten(cls, build: Callable[..., Any], arrays: Sequence[Array]) -> Closure:
        return cls(arrays, build)


def of_function(function: Callable[[Array], ArrayLike], shape: tuple[int, ...]) -> Closure:
    """A function of one array of this shape, with what it closes over made explicit."""
    closed = jax.make_jaxpr(lambda x: jax.numpy.broadcast_to(as_float(function(x)), shape))(
        jax.numpy.zeros(shape)
    )
    arrays = [jax.numpy.asarray(constant) for constant in closed.consts]
    return Closure(arrays, _Traced(closed.jaxpr, equations(closed.jaxpr, _as_they_are)))


@dataclasses.dataclass(frozen=True)
class _Traced:
    """Two traces are equal if their equations are. A rule or a callback equals only itself."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    key: Hashable = dataclasses.field(hash=False)

    def __call__(self, arrays: list[Array], x: Array) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, arrays, x)[0]


def _as_they_are(params: Mapping[str, object]) -> Hashable:
    return tuple(params.items())


def equations(jaxpr: core.Jaxpr, read: Callable[[Mapping[str, object]], Hashable]) -> Hashable:
    """A jaxpr with numbers for its variables, and what `read` makes of each one's parameters."""
    numbers: dict[core.Var, int] = {}

    def atom(variable: core.Var | core.Literal) -> Hashable:
        if isinstance(variable, core.Literal):
            return variable.aval, np.asarray(variable.val).tobytes()
        return numbers.setdefault(variable, len(numbers))

    return (
        tuple((atom(v), v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)),
        tuple(
            (e.primitive, tuple(map(atom, e.invars)), tuple(map(atom, e.outvars)), read(e.params))
            for e in jaxpr.eqns
        ),
        tuple(map(atom, jaxpr.outvars)),
    )


def traced_once[Method: Callable[..., Any]](method: Method) -> Method:
    """`jax.jit` for a method of a pytree, with a small cache: each new function adds an entry."""

    @functools.lru_cache(maxsize=CACHED_TRACES)
    def jitted(structure: jax.tree_util.PyTreeDef) -> Callable[..., Any]:
        return jax.jit(lambda leaves, *rest: method(structure.unflatten(leaves), *rest))

    @functools.wraps(method)
    def call(self: object, *arguments: object) -> Any:
        leaves, structure = jax.tree.flatten(self)
        return jitted(structure)(leaves, *arguments)

    return cast(Method, call)


def of_object(thing: object) -> Closure:
    """Calling the result gives an object like `thing`, with the closure's arrays in it."""
    arrays: list[Array] = []

    def opened(node: Any, depth: int) -> Callable[[list[Array]], object]:
        """A function that rebuilds `node` from the arrays."""
        if hasattr(node, "__array__") and not isinstance(node, type):
            node = unwrapped(node, f"A parameter of {type(thing).__name__}")
        if isinstance(node, jax.Array) or (
            isinstance(node, np.ndarray) and node.dtype.kind in "biufc"
        ):
            arrays.append(jax.numpy.asarray(node))
            position = len(arrays) - 1
            return lambda given: given[position]
        leaves, structure = jax.tree.flatten(node)
        if len(leaves) != 1 or leaves[0] is not node:
            parts = [opened(leaf, depth) for leaf in leaves]
            return lambda given: jax.tree.unflatten(structure, [part(given) for part in parts])
        plain = (
            hasattr(node, "__dict__")
            and not (callable(node) and depth < DEPTH)
            and not inspect.ismodule(node)
        )
        if not plain or not depth:
            return lambda _: node
        attributes, shell = opened(dict(vars(node)), depth - 1), copy.copy(node)
        vars(shell).clear()

        def rebuilt(given: list[Array]) -> object:
            instance = copy.copy(shell)
            vars(instance).update(attributes(given))
            return instance

        return rebuilt

    build = opened(thing, DEPTH)
    return Closure(arrays, build)
