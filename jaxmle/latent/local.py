"""W of a batch as a function of its shared parameters, with each fit's own maximised out."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.latent import newton
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.linalg import diagonal, dot, identity, invert, outer, times
from jaxmle.solver.records import Bounds, QuadraticModel

# From the numbers of some fits to the function that expands their W. Lanes are the last axis.
Expander = Callable[[Array], Callable[[Array], QuadraticModel]]


MOST_STEPS = 25  # a fit that needs more has met an edge, or is running away


class Anchors(NamedTuple):
    """Where the search for each fit's own parameters starts, and which fits take part."""

    x: Numeric  # (fits, parameters)
    order: Numeric  # (blocks, width): the numbers of the fits to search, and then -1
    # Each fit's greatest W around `x`: a column of its value, score and curvature, or zeros if it
    # does not count. It stands in wherever no search is made, or one fails.
    model: Numeric


def profile(
    expander: Expander, anchors: Anchors, bounds: Bounds, is_shared: np.ndarray, shared: Array
) -> Array:
    """Each fit's greatest W at these shared values. Its first two derivatives in them are exact."""
    still, where = lax.stop_gradient(shared), np.flatnonzero(is_shared)
    (count, _), order = anchors.x.shape, anchors.order.astype(int)

    def block(i: Array, found: QuadraticModel) -> QuadraticModel:
        fits = jnp.where(order[i] < 0, order[i, 0], order[i])
        lower, upper = (jnp.broadcast_to(end, anchors.x.shape)[fits].T for end in bounds)
        lower, upper = lower.at[where].set(still[:, None]), upper.at[where].set(still[:, None])
        ends, expand = Bounds(lower, upper), expander(fits)
        _, trial, settled = newton.maximise(
            lambda x: _trial(expand(x), x, ends, where),
            ends.clip(anchors.x[fits].T),
            lambda per_fit: per_fit,
            ends.clip,
            to_rounding=False,
            most_steps=MOST_STEPS,
        )
        chosen = jnp.where(settled, fits, count)
        pairs = zip(found, trial.extra, strict=True)
        return QuadraticModel(*(old.at[..., chosen].set(new, mode="drop") for old, new in pairs))

    away = still[:, None] - anchors.x.T[where]
    value, score, curvature = jnp.split(anchors.model, [1, 1 + len(where)])
    curvature = curvature.reshape(len(where), len(where), count)
    fall = times(curvature, away)
    foretold = QuadraticModel(value[0] + dot(away, score - fall / 2), score - fall, curvature)
    found = lax.fori_loop(0, jnp.sum(order[:, 0] >= 0), block, foretold)
    shift = (shared - still)[:, None]
    return found.value + dot(shift, found.score - times(found.curvature, shift) / 2)


def _trial(model: QuadraticModel, x: Array, bounds: Bounds, where: np.ndarray) -> newton.Trial:
    """A Newton step in each fit's own parameters, and what it leaves of the model."""
    value, score, curvature = model
    held = ((x <= bounds.lower) & ~(score > 0)) | ((x >= bounds.upper) & ~(score < 0))
    sizes = abs(diagonal(curvature))
    scales = outer(lax.rsqrt(jnp.where(sizes > 0, sizes, 1)))
    inverse, deficit = invert(curvature * scales, held)

    def damped(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, deficit, damping = state
        damping = jnp.where(deficit > 0, 2 * (damping + deficit) + 1e-8, damping)
        return *invert(curvature * scales + damping * identity(len(x)), held), damping

    state = inverse, deficit, jnp.zeros_like(deficit)
    inverse = lax.while_loop(lambda state: jnp.any(state[1] > 0), damped, state)[0] * scales
    step = times(inverse, score)
    decrements = dot(score, step)
    # The Schur complement: the fit's own parameters follow the shared ones.
    follows = [times(inverse, curvature[i]) for i in where]
    rest = QuadraticModel(
        value + decrements / 2,
        (score - times(curvature, step))[where],
        jnp.array(
            [
                (curvature[i] - times(curvature, f))[where]
                for i, f in zip(where, follows, strict=True)
            ]
        ).reshape(len(where), len(where), len(value)),
    )
    return newton.Trial(value, step, decrements, rest)
