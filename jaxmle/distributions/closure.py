"""Functions and plain objects as pytrees, so that the arrays inside them can be traced."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array


@jax.tree_util.register_pytree_node_class
class Closure:
    """Arrays, and a function that holds none and makes something of them."""

    def __init__(self, arrays: Sequence[Any], build: Callable[..., Any]) -> None:
        self.arrays, self.build = arrays, build

    def __call__(self, *arguments: Any) -> Any:
        return self.build(list(self.arrays), *arguments)

    def tree_flatten(self) -> tuple[Sequence[Any], Callable[..., Any]]:
        return self.arrays, self.build

    @classmethod
    def tree_unflatten(cls, build: Callable[..., Any], arrays: Sequence[Any]) -> "Closure":
        return cls(arrays, build)


def of_function(function: Callable[[Array], Any], shape: tuple[int, ...]) -> Closure:
    """A function of one array of this shape, with what it closes over made explicit."""
    closed = jax.make_jaxpr(lambda x: jax.numpy.asarray(function(x), float))(jax.numpy.zeros(shape))
    arrays = [jax.numpy.asarray(constant) for constant in closed.consts]
    jaxpr = closed.jaxpr
    return Closure(arrays, lambda arrays, x: jax.core.eval_jaxpr(jaxpr, arrays, x)[0])


def of_object(thing: Any) -> Closure:
    """Calling the result gives an object like `thing`, with the closure's arrays in it."""
    arrays: list[Array] = []

    def opened(node: Any, depth: int) -> Callable[[list[Any]], Any]:
        if isinstance(node, jax.Array) or (
            isinstance(node, np.ndarray) and node.dtype.kind in "biuf"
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
            and not (callable(node) and depth < 3)
            and not inspect.ismodule(node)
        )
        if not plain or not depth:
            return lambda _: node
        attributes, shell = opened(dict(vars(node)), depth - 1), copy.copy(node)
        vars(shell).clear()

        def rebuilt(given: list[Any]) -> Any:
            instance = copy.copy(shell)
            vars(instance).update(attributes(given))
            return instance

        return rebuilt

    build = opened(thing, 3)
    return Closure(arrays, build)
