"""The trust-region subproblem with bounds, for every lane (Nocedal and Wright, section 4.3)."""

from typing import NamedTuple

import numpy as np

from jaxmle.solver.arrays import Numeric, array_module, select, while_loop
from jaxmle.solver.linalg import dot, identity, invert, outer, times
from jaxmle.solver.records import Bounds, QuadraticModel
from jaxmle.solver.tolerances import epsilon

# An indefinite matrix has its damping doubled this many times, and then raised far faster.
GENTLE_DAMPINGS, MOST_DAMPINGS = 6, 40
# A step may exceed the radius, and a damping fall short, by this factor: the radius is a guess.
SLACK = 1.2


class Step(NamedTuple):
    target: Numeric
    slope: Numeric  # score @ step
    bend: Numeric  # step @ curvature @ step
    length: Numeric  # in the units of the radius
    newton: Numeric  # whether this is the whole Newton step of a definite curvature
    inverse: Numeric  # of the curvature, where `newton`
    held: Numeric  # the active set: coordinates that press on a bound

    @property
    def gain(self) -> Numeric:
        """The rise that the quadratic model predicts."""
        return self.slope - self.bend / 2


class _Damping(NamedTuple):
    damping: Numeric
    held: Numeric
    inverse: Numeric
    step: Numeric
    found: Numeric
    tries: Numeric


def propose(
    x: Numeric,
    model: QuadraticModel,
    unit: Numeric,
    radius: Numeric,
    bounds: Bounds,
    idle: Numeric,
    deferrable: Numeric,
) -> tuple[Step, Numeric]:
    """The step of length up to `radius`, counted in `unit`s, that gains most in the model.

    All lanes wait for the one that needs the most dampings. So no work is spent on `idle` lanes,
    nor on the last `deferrable` ones to need a higher damping; the second result flags those.
    """
    xp = array_module(x)
    score, curvature = model.score * unit, model.curvature * unit[:, None] * unit[None]
    found = _damp(x, score, curvature, radius, bounds, idle, deferrable)
    step = xp.where(found.found, found.step, 0)

    def measured(step: Numeric) -> tuple[Numeric, Numeric, Numeric]:
        return step, dot(score, step), dot(step, times(curvature, step))

    # A step that leaves the bounds is either projected onto them or cut short at the first.
    room = bounds.room(x, step) / unit
    fractions = xp.where(abs(step) > room, room / abs(step), 1)
    fraction = fractions.min(0)
    projected, cut = measured(step * fractions), measured(step * fraction)
    keep_projected = ~(cut[1] - cut[2] / 2 > projected[1] - projected[2] / 2)
    taken, slope, bend = select(keep_projected, projected, cut)
    arrives = (fractions < 1) & (keep_projected | (fractions == fraction))
    target = xp.where(arrives, xp.where(step > 0, bounds.upper, bounds.lower), x + taken * unit)

    proposal = Step(
        target=bounds.clip(target),
        slope=slope,
        bend=bend,
        length=xp.sqrt(dot(taken, taken)),
        newton=found.found & (found.damping == 0) & (fraction == 1),
        inverse=found.inverse * outer(unit),
        held=found.held,
    )
    return proposal, ~(found.found | idle) & (found.tries < MOST_DAMPINGS)


def _damp(
    x: Numeric,
    score: Numeric,
    curvature: Numeric,
    radius: Numeric,
    bounds: Bounds,
    idle: Numeric,
    deferrable: Numeric,
) -> _Damping:
    """Solve (curvature + damping) step = score for the least damping that will do.

    The damping only rises: by Newton's method on 1/length until the step fits the radius
    (Moré and Sorensen, 1983), and to twice any negative curvature that the step would follow.
    Running to the boundary along such a direction tends to merge or lose components.
    """
    xp, eye = array_module(x), identity(len(x))
    steepest = xp.sqrt(dot(score, score)) / radius  # the damping at which the score alone fits
    at_lower, at_upper = x <= bounds.lower, x >= bounds.upper

    def blocked(direction: Numeric) -> Numeric:
        return (at_lower & (direction < 0)) | (at_upper & (direction > 0))

    def attempt(state: _Damping) -> _Damping:
        damping, held = state.damping, state.held
        inverse, deficit = invert(curvature + xp.where(eye, damping, 0), held)
        step = times(inverse, score)
        squared = dot(step, step)
        along_step = squared / dot(step, times(inverse, step))  # the damped matrix's curvature
        excess = xp.sqrt(squared) / radius
        mirrored = 2 * (damping - along_step)

        definite = deficit == 0
        stopped = definite & blocked(step)
        retry = stopped.any(axis=0)
        fits = (excess <= SLACK) & ~(mirrored > SLACK * damping)
        found = state.found | (definite & fits & ~retry)
        growth = xp.where(state.tries < GENTLE_DAMPINGS, 2, 30).astype(x.dtype)
        raised = xp.where(
            definite,
            xp.maximum(damping + (excess - 1) * along_step, mirrored),
            growth * (damping + deficit) + epsilon(x) * steepest,
        )
        raised = xp.where(raised < np.inf, raised, steepest + 2 * damping)
        damping = xp.where(found | retry, damping, raised)
        return _Damping(damping, held | stopped, inverse, step, found, state.tries + 1)

    def unfinished(state: _Damping) -> Numeric:
        waiting = (~(state.found | idle)).sum() > deferrable
        return (state.tries == 0) | ((state.tries < MOST_DAMPINGS) & waiting)

    start = _Damping(
        damping=xp.zeros_like(radius),
        held=blocked(score) | (bounds.lower == bounds.upper),
        inverse=curvature,
        step=score,
        found=xp.zeros_like(idle),
        tries=np.int32(0),
    )
    return while_loop(xp, unfinished, attempt, start)
