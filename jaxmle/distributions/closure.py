"""Functions and plain objects as pytrees, so that the arrays inside them can be traced."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions.inputs import as_float, unwrapped

DEPTH = 3  # how deeply objects within objects are searched for arrays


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
    jaxpr = closed.jaxpr
    return Closure(arrays, lambda arrays, x: jax.core.eval_jaxpr(jaxpr, arrays, x)[0])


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
