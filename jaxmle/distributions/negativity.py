"""Search a sum of densities, some with negative amounts, for a value where it is negative.

Data alone do not keep such a sum positive: W gains from a dip wherever no value happens to lie.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.distributions.base import Distribution
from jaxmle.distributions.density import unchecked
from jaxmle.distributions.foreign import Undeclared
from jaxmle.distributions.validity import nan_unless

SCAN, REFINE = 128, 64  # steps for each dimension: over all places, then ever closer to the worst
MOST_DIMENSIONS = 4  # that are given steps of their own
FINEST = 1e-4  # the last step of the refinement, over its first
# A negative component ends where it has fallen to this part of its height, 4.8 widths out for a
# normal. Otherwise its endless tail would rule out every background that has an end.
FAINT = 1e-5

Box = tuple[Array, Array]  # the least and the greatest value

# The log-height of each component, the worst place so far, and log(negative / positive) there.
Search = tuple[Array, Array, Array]


def nan_if_negative(
    amounts: Sequence[Array], components: Sequence[Distribution], box: Box | None = None
) -> Array:
    """Zero, or NaN if Σ amount × density is negative somewhere. A fit checks it at its end."""
    arguments = jnp.stack(list(amounts)), tuple(map(unchecked, components)), box
    worst = _worst_dip(*lax.stop_gradient(arguments))
    return nan_unless(worst <= jnp.finfo(worst.dtype).eps ** 0.5, "NEGATIVE")


@jax.jit
def _worst_dip(amounts: Array, components: Sequence[Distribution], box: Box | None) -> Array:
    """The greatest log(negative part / positive part) along the components' `landmarks`.

    It takes one place at a time, so that shapes which differ by row need little memory, and no
    step at all if no amount is negative.
    """
    event = components[0].event_shape
    batch = jnp.broadcast_shapes(*(part.batch_shape for part in components))
    size = math.prod(event)
    scan, refine = (steps * min(size, MOST_DIMENSIONS) for steps in (SCAN, REFINE))
    # Multiples of these irrational numbers, less their whole parts, fill the unit cube evenly.
    strides = (2 ** (np.arange(1, size + 1) / (size + 1))).reshape(event).astype(amounts.dtype)
    column = amounts.reshape(-1, 1, *[1] * len(batch))

    def log_densities(place: Array) -> Array:
        """Of each component, on each path."""
        paths = [path for part in components for path in part.landmarks(place)]
        if box is not None:
            paths = [jnp.clip(path, *box) for path in [*paths, box[0] + (box[1] - box[0]) * place]]
        values = jnp.stack([jnp.broadcast_to(path, place.shape) for path in paths])
        values = jnp.round(values) if any(map(_surely_discrete, components)) else values
        return jnp.stack([part.log_prob(values) for part in components])

    def step(i: Array, search: Search) -> Search:
        heights, worst_place, worst = search
        # The scan begins with the middle, which gives the heights, and with both ends.
        spread = jnp.where((i == 1) | (i == 2), i - 1, (0.5 + i * strides) % 1)
        radius = 4 * scan ** (-1 / size) * FINEST ** ((i - scan) / refine)
        place = jnp.where(i < scan, spread, jnp.clip(worst_place + radius * (spread - 0.5), 0, 1))
        logs = log_densities(place.astype(amounts.dtype))
        finite = jnp.where(jnp.isfinite(logs), logs, -np.inf)
        heights = jnp.where(i == 0, finite.max(axis=1, keepdims=True), heights)
        present = jnp.any((column < 0) & (logs > heights + math.log(FAINT)), axis=0)
        negative, positive = (
            functools.reduce(jnp.logaddexp, jnp.where(side > 0, jnp.log(side) + logs, -np.inf))
            for side in (-column, column)
        )
        dip = jnp.where(present & ~jnp.isnan(negative - positive), negative - positive, -np.inf)
        deeper = (dip.max(axis=0) > worst).reshape(batch + (1,) * len(event))
        worst_place = jnp.where(deeper, place, worst_place).astype(amounts.dtype)
        return heights, worst_place, jnp.maximum(worst, dip.max(axis=0))

    start = (
        jnp.zeros((len(components), 1, *batch)),
        jnp.full(batch + event, 0.5, amounts.dtype),
        jnp.full(batch, -np.inf, amounts.dtype),
    )
    return lax.fori_loop(0, jnp.where(jnp.any(amounts < 0), scan + refine, 0), step, start)[2]


def _surely_discrete(distribution: Distribution) -> bool:
    try:
        return distribution.discrete
    except Undeclared:
        return False
