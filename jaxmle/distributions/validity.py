"""What must be right at the end of a fit, but is too costly or too strict on the way."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

# A tag is this prefix and the name of a `Cause`, which selects the message of a failed fit.
TAG = "jaxmle check: "


def nan_unless(holds: Array, cause: str) -> Array:
    """Zero if the condition holds everywhere, and otherwise NaN. Add it to a log-density.

    A fit that finds the tag in the traced model evaluates the condition once, at its end. Where
    it does not, as inside a `lax.scan`, the NaN applies at every step, which is only slower.
    """
    return checkpoint_name(jnp.where(jnp.all(holds), 0.0, jnp.nan), TAG + cause)


@jax.jit
def exact_or_shortcut(exact: Array, shortcut: Array) -> Array:
    """`exact`. A batch finds this call by its name, and takes its first steps with `shortcut`.

    A fit that then fails a check, and whose W differs from the exact one, is done again.
    """
    return exact
