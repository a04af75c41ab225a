"""Any object with `log_prob`, such as one of NumPyro's distributions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.distributions import closure
from jaxmle.distributions.base import Distribution, Shape, Tails, as_float


class Foreign(Distribution):
    """Uses the object's `sample(key, shape)`, `cdf`, `mean` and `variance`, if it has them."""

    parameters = ("original",)

    def __init__(self, distribution: Any) -> None:
        self.original = closure.of_object(distribution)

    def _member(self, name: str) -> Any:
        thing = self.original()
        try:
            return getattr(thing, name)
        except (AttributeError, NotImplementedError):
            raise ValueError(f"{type(thing).__name__} has no `{name}`, which this needs.") from None

    def _moment(self, name: str) -> Array:
        member = self._member(name)
        return as_float(member() if callable(member) else member)

    @property
    def discrete(self) -> bool:
        return bool(getattr(self.original(), "is_discrete", False))

    @property
    def batch_shape(self) -> Shape:
        thing = self.original()
        if hasattr(thing, "batch_shape"):
            return tuple(thing.batch_shape)
        return jax.eval_shape(self.log_prob, jnp.zeros(self.event_shape)).shape

    @property
    def event_shape(self) -> Shape:
        return tuple(getattr(self.original(), "event_shape", ()))

    @property
    def mean(self) -> Array:
        return self._moment("mean")

    @property
    def variance(self) -> Array:
        return self._moment("variance")

    def log_prob(self, value: Any) -> Array:
        return self.original().log_prob(value)

    def log_tails(self, value: Array) -> Tails:
        try:
            below = self._member("cdf")(jnp.where(jnp.isinf(value), 0.5, value))
        except NotImplementedError:
            raise ValueError(
                f"{type(self.original()).__name__} has no `cdf`, which this needs."
            ) from None
        below = jnp.where(jnp.isinf(value), value > 0, below)
        lower = jnp.where(below > 0, below, 1)
        upper = jnp.where(below < 1, below, 0)
        return jnp.where(below <= 0, -jnp.inf, jnp.log(lower)), jnp.where(
            below >= 1, -jnp.inf, jnp.log1p(-upper)
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        own = self.batch_shape + self.event_shape
        leading = shape[: len(shape) - len(own)]
        trailing = shape[len(shape) - len(own) :]
        if trailing == own:
            return as_float(self._member("sample")(key, leading))
        # Along an axis that the parameters only broadcast over, each element needs its own draw.
        many = as_float(
            self._member("sample")(key, (*leading, math.prod(trailing) // math.prod(own)))
        )
        stretched = [length if size == 1 else 1 for length, size in zip(trailing, own, strict=True)]
        picks = jnp.arange(math.prod(stretched)).reshape(
            (1,) * (len(leading) + 1) + tuple(stretched)
        )
        return jnp.take_along_axis(many, picks, axis=len(leading)).reshape(shape)
