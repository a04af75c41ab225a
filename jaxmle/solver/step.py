"""One trust-region step inside a box, for every lane."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver.lanes import dot, identity, invert, outer, times
from jaxmle.solver.records import Box, Local, choose

GENTLE_DAMPINGS, MOST_DAMPINGS = 6, 40
SLACK = 1.2  # a step may exceed the radius, and a damping fall short, by this factor


class Step(NamedTuple):
    target: Array
    slope: Array  # score @ step
    bend: Array  # step @ curvature @ step
    length: Array  # in the units of the radius
    newton: Array  # whether this is the whole Newton step of a definite curvature
    inverse: Array  # of the curvature, where `newton`
    held: Array

    @property
    def gain(self) -> Array:
        """The rise of the quadratic model."""
        return self.slope - self.bend / 2


class _Damping(NamedTuple):
    damping: Array
    held: Array
    inverse: Array
    step: Array
    found: Array
    tries: Array


def propose(
    x: Array, local: Local, unit: Array, radius: Array, box: Box, idle: Array, spare: Array | float
) -> tuple[Step, Array]:
    """The step of length up to `radius`, counted in `unit`s, that gains most in the model.

    No work is spent on `idle` lanes, nor on the last `spare` ones to need a higher damping.
    The second result flags those that were left so.
    """
    score, curvature = local.score * unit, local.curvature * unit[:, None] * unit[None]
    found = _damp(x, score, curvature, radius, box, idle, spare)
    step = jnp.where(found.found, found.step, 0)

    # A step that leaves the box is either bent along its walls or cut short at the first.
    room = box.room(x, step) / unit
    fractions = jnp.where(jnp.abs(step) > room, room / jnp.abs(step), 1)
    fraction = fractions.min(0)
    bent, cut = step * fractions, step * fraction
    (taken, slope, bend) = _measure(bent, score, curvature)
    cut_short = _measure(cut, score, curvature)
    prefer_cut = cut_short[1] - cut_short[2] / 2 > slope - bend / 2
    taken, slope, bend = choose(prefer_cut, cut_short, (taken, slope, bend))
    arrives = (fractions < 1) & (~prefer_cut | (fractions == fraction))
    target = jnp.where(arrives, jnp.where(step > 0, box.upper, box.lower), x + taken * unit)

    proposal = Step(
        target=box.clip(target),
        slope=slope,
        bend=bend,
        length=jnp.sqrt(dot(taken, taken)),
        newton=found.found & (found.damping == 0) & (fraction == 1),
        inverse=found.inverse * outer(unit),
        held=found.held,
    )
    return proposal, ~(found.found | idle) & (found.tries < MOST_DAMPINGS)


def _measure(step: Array, score: Array, curvature: Array) -> tuple[Array, Array, Array]:
    return step, dot(score, step), dot(step, times(curvature, step))


def _damp(
    x: Array,
    score: Array,
    curvature: Array,
    radius: Array,
    box: Box,
    idle: Array,
    spare: Array | float,
) -> _Damping:
    """Solve (curvature + damping) step = score for the least damping that will do.

    The damping only rises: by Newton's method on 1/length until the step fits the radius
    (Moré and Sorensen), and to twice any negative curvature that the step would follow.
    Running to the boundary along such a direction tends to merge or lose components.
    """
    eye = identity(len(x))
    least = jnp.finfo(x.dtype).eps * jnp.sqrt(dot(score, score)) / radius

    def blocked(direction: Array) -> Array:
        return ((x <= box.lower) & (direction < 0)) | ((x >= box.upper) & (direction > 0))

    def attempt(state: _Damping) -> _Damping:
        damping, held = state.damping, state.held
        inverse, deficit = invert(curvature + jnp.where(eye, damping, 0), held)
        step = times(inverse, score)
        squared = dot(step, step)
        stiffness = squared / dot(
            step, times(inverse, step)
        )  # of the damped matrix, along the step
        excess = jnp.sqrt(squared) / radius
        mirrored = 2 * (damping - stiffness)

        definite = deficit == 0
        stopped = definite & blocked(step)
        retry = jnp.any(stopped, axis=0)
        fits = (excess <= SLACK) & ~(mirrored > SLACK * damping)
        found = state.found | (definite & fits & ~retry)
        raised = jnp.where(
            definite,
            jnp.maximum(damping + (excess - 1) * stiffness, mirrored),
            jnp.where(state.tries < GENTLE_DAMPINGS, 2, 30) * (damping + deficit) + least,
        )
        raised = jnp.where(
            raised < np.inf, raised, jnp.sqrt(dot(score, score)) / radius + 2 * damping
        )
        damping = jnp.where(found | retry, damping, raised)
        return _Damping(damping, held | stopped, inverse, step, found, state.tries + 1)

    start = _Damping(
        damping=jnp.zeros_like(radius),
        held=blocked(score) | (box.lower == box.upper),
        inverse=curvature,
        step=score,
        found=jnp.zeros_like(idle),
        tries=jnp.zeros((), np.int32),
    )
    return lax.while_loop(
        lambda s: (
            (s.tries == 0) | ((s.tries < MOST_DAMPINGS) & (jnp.sum(~(s.found | idle)) > spare))
        ),
        attempt,
        start,
    )
