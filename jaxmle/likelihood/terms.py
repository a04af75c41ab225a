"""What a model returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmle.distributions.base import as_float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observed:
    """Log-densities that remember their values and their distribution."""

    value: Array
    distribution: Any

    def log_prob(self) -> Array:
        return self.distribution.log_prob(self.value)


def observe(value: Any, distribution: Any) -> Observed:
    """A term of the log-likelihood: `value` was drawn from `distribution`.

    It adds the same to W as `distribution.log_prob(value)`. Knowing the distribution, the
    fit can also use the expected information, for steadier steps and `covariance="fisher"`.
    """
    if not hasattr(distribution, "log_prob"):
        raise TypeError(
            "observe(value, distribution) needs a distribution, such as Normal(loc, scale), as "
            f"its second argument; got {type(distribution).__name__}."
        )
    return Observed(as_float(value), distribution)


def named_terms(returned: Any) -> dict[str | None, Observed | Array]:
    """A model's result as terms by name. A lone term has none."""
    terms = dict(returned) if isinstance(returned, Mapping) else {None: returned}
    if not terms:
        raise ValueError("The model returned an empty dict; it must return at least one term.")
    return {
        name if name is None else str(name): _checked(name, term) for name, term in terms.items()
    }


def _checked(name: object, term: Any) -> Observed | Array:
    if isinstance(term, Observed):
        return term
    where = "" if name is None else f" for the term {name!r}"
    if hasattr(term, "log_prob"):
        raise TypeError(
            f"The model returned a distribution{where}; return jm.observe(y, distribution)."
        )
    if not isinstance(term, int | float) and not hasattr(term, "dtype"):
        raise TypeError(
            f"The model returned {'None' if term is None else f'a {type(term).__name__}'}{where}; it "
            "must return an array of log-densities, jm.observe(...), or a dict of those."
        )
    if jnp.result_type(term).kind in "bc":
        raise TypeError(
            f"The model returned {jnp.result_type(term)} values{where}; log-densities are real."
        )
    return as_float(term)
