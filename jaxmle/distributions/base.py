"""What every distribution has in common."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_float(value: Any) -> Array:
    """An array in the working precision, whatever its type was."""
    if not isinstance(value, jax.Array | list | tuple):
        value = np.asarray(value, float)
    return jnp.asarray(value, float)


class Distribution(abc.ABC):
    """A family of densities. An instance is a pytree whose leaves are its parameters."""

    parameters: ClassVar[tuple[str, ...]]
    # The range of the values that any member of the family can take, and its name in errors.
    support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    outside_support: ClassVar[str] = "values outside the support"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    @abc.abstractmethod
    def log_prob(self, value: Any) -> Array:
        """The log-density of each value, constants included. Never finite for invalid parameters."""

    def log_prob_parts(self, value):
        return self.log_prob(value), None

    def information(self):
        return []

    def tree_flatten(self) -> tuple[list[Array], None]:
        return [getattr(self, name) for name in self.parameters], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> Self:
        # JAX passes placeholders as leaves, which `__init__` could not convert.
        instance = object.__new__(cls)
        vars(instance).update(zip(cls.parameters, leaves, strict=True))
        return instance

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)}" for name in self.parameters)
        return f"{type(self).__name__}({arguments})"
