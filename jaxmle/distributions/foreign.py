"""Any object with `log_prob`, such as those of NumPyro, distrax and TensorFlow Probability."""

import contextlib
import inspect
import math
from annotationlib import Format
from collections.abc import Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions import closure
from jaxmle.distributions.base import Distribution, Shape, fanned_out
from jaxmle.distributions.inputs import as_float, unwrapped
from jaxmle.distributions.special import Tails


class HasLogProb(Protocol):
    """All that an object needs in order to stand for a distribution."""

    def log_prob(self, value: Any, /) -> Any: ...


class Undeclared(ValueError):
    """A foreign distribution does not offer or state something that is needed."""


class Foreign(Distribution):
    """A distribution from another library, or your own object with `log_prob`.

    `observe` and the combinators wrap such an object themselves. Wrap it yourself to say whether
    it is `discrete`. Its `sample`, `cdf`, `mean` and `variance` are used if it has them.

    Args:
        distribution: Its `sample` takes `(key, shape)`, or `seed=` and `sample_shape=`.
        discrete: True if its values are whole numbers, and False if it has a density. If this is
            left out and the object does not show which, whatever depends on it is refused.

    Example:
        >>> class Coin:
        ...     def log_prob(self, value):
        ...         return jnp.log(0.5) + 0 * value
        >>> jm.distributions.Foreign(Coin(), discrete=True).discrete
        True
    """

    parameters = ("original",)

    def __new__(
        cls, distribution: HasLogProb | None = None, discrete: bool | None = None
    ) -> Foreign:
        # The answer is kept in the class, where every cache of compiled code tells it apart.
        discrete = _stated_discrete(distribution) if discrete is None else discrete
        kind = cls if discrete is None else _Discrete if discrete else _Continuous
        return super().__new__(kind)

    def __init__(self, distribution: HasLogProb, discrete: bool | None = None) -> None:
        self.original = closure.of_object(distribution)

    @contextlib.contextmanager
    def _member(self, name: str) -> Iterator[Any]:
        """An attribute of the object. Some libraries say that it is missing only when called."""
        thing = self.original()
        missing = Undeclared(f"{type(thing).__name__} has no `{name}`, which this needs.")
        try:
            if not hasattr(thing, name):
                raise missing
            yield getattr(thing, name)
        except NotImplementedError:
            raise missing from None

    def _moment(self, name: str) -> Array:
        with self._member(name) as member:
            return as_float(member() if callable(member) else member)

    def _sample(self, key: Array, shape: Shape) -> Array:
        with self._member("sample") as sample:
            names = list(inspect.signature(sample, annotation_format=Format.STRING).parameters)
            if "seed" in names and "sample_shape" in names:
                return jnp.asarray(sample(seed=key, sample_shape=shape))
            return jnp.asarray(
                sample(shape, seed=key) if "seed" in names[1:] else sample(key, shape)
            )

    @property
    def discrete(self) -> bool:
        # Whole numbers prove it. Floats prove nothing: some libraries count in those.
        with contextlib.suppress(Undeclared):
            drawn = jax.eval_shape(lambda: self._sample(jax.random.key(0), ()))
            if not jnp.issubdtype(drawn.dtype, jnp.inexact):
                return True
        name = type(self.original()).__name__
        raise Undeclared(
            f"{name} does not say whether it is discrete, and this depends on it. Write "
            f"jaxmle.distributions.Foreign({name}(...), discrete=True) if its values are whole "
            "numbers, or discrete=False if it has a density."
        )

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

    def as_value(self, value: ArrayLike) -> Array:
        """Integers stay integers, which the object may use as indices."""
        return jnp.asarray(unwrapped(value, "An observed value"))

    def log_prob(self, value: ArrayLike) -> Array:
        return as_float(self.original().log_prob(self.as_value(value)))

    def log_tails(self, value: Array) -> Tails:
        finite = jnp.where(jnp.isinf(value), 0.5, value)
        with self._member("cdf") as cdf:
            # Some libraries interpolate the cdf of counts between the whole numbers.
            below = cdf(jnp.floor(finite) if isinstance(self, _Discrete) else finite)
        below = jnp.where(jnp.isinf(value), value > 0, below)
        lower = jnp.log(jnp.where(below <= 0, 1, below))
        upper = jnp.log1p(-jnp.where(below >= 1, 0, below))
        return jnp.where(below <= 0, -jnp.inf, lower), jnp.where(below >= 1, -jnp.inf, upper)

    def landmarks(self, place: Array) -> list[Array]:
        paths = super().landmarks(place)
        with contextlib.suppress(Undeclared):
            paths.append(fanned_out(place, self.mean, jnp.sqrt(self.variance)))
        return paths

    def draw(self, key: Array, shape: Shape) -> Array:
        own = self.batch_shape + self.event_shape
        leading = shape[: len(shape) - len(own)]
        trailing = shape[len(shape) - len(own) :]
        if trailing == own:
            return as_float(self._sample(key, leading))
        # Along an axis that the parameters only broadcast over, each element needs its own draw.
        many = as_float(self._sample(key, (*leading, math.prod(trailing) // math.prod(own))))
        stretched = [length if size == 1 else 1 for length, size in zip(trailing, own, strict=True)]
        picks = jnp.arange(math.prod(stretched)).reshape(
            (1,) * (len(leading) + 1) + tuple(stretched)
        )
        return jnp.take_along_axis(many, picks, axis=len(leading)).reshape(shape)


class _Discrete(Foreign):
    discrete = True


class _Continuous(Foreign):
    discrete = False


def _stated_discrete(thing: object) -> bool | None:
    """What the object itself declares, if anything."""
    with contextlib.suppress(NotImplementedError):
        for owner in (thing, getattr(thing, "support", None)):  # NumPyro
            if isinstance(stated := getattr(owner, "is_discrete", None), bool):
                return stated
    # In TensorFlow Probability, only a density has samples that move smoothly with its parameters.
    if "FULLY_REPARAMETERIZED" in repr(getattr(thing, "reparameterization_type", None)):
        return False
    return None
