"""Keep the distributions working for users who switch on JAX's strict promotion rules.

Distributions broadcast their parameters against their values by design, as NumPy does.
"""

import functools
import inspect
from collections.abc import Callable

import jax


def standard_promotion[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Run `function` under JAX's default rules for ranks and dtypes, whatever the caller's are."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def promote_members(cls: type) -> None:
    """Apply `standard_promotion` to a class's constructor, public methods and properties."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if inspect.isfunction(member):
            setattr(cls, name, standard_promotion(member))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(standard_promotion(member.fget)))
