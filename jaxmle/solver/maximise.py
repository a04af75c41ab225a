"""The whole solver for one problem: ascend, and if that is not conclusive, examine and retry."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver import rounding
from jaxmle.solver.ascent import Tactics, ascend
from jaxmle.solver.diagnosis import diagnose
from jaxmle.solver.polish import Polished, polish
from jaxmle.solver.rays import Survey, survey
from jaxmle.solver.records import Box, Local, Maximum, Objective, Tree, choose
from jaxmle.solver.search import search
from jaxmle.solver.status import Cause, Status

# Each attempt's first radius, power, and whether it keeps to the exact curvature. They fail on
# different problems. The second sets out from beside the first one's end, to break a symmetry.
ATTEMPTS = np.array([(0.5, 0.25, 0), (0.5, 0.25, 0), (0.25, 0.25, 1), (0.1, 0, 0), (1, 0.75, 1)])
STEPS_PER_ASCENT = 1000


class Outcome(NamedTuple):
    maximum: Maximum
    basis: Array  # columns along which the curvature is well conditioned; the others are zero


class _Campaign(NamedTuple):
    best: Outcome
    start: Array  # of the next ascent
    widths: Array  # where not all zero, search by values before that ascent
    attempt: Array
    resumptions: Array
    steps: Array
    done: Array


def plain_basis(held: Array, covariance: Array) -> Array:
    """The `basis` of an outcome that the ascent reached by itself: one error along each axis."""
    errors = jnp.sqrt(jnp.diag(covariance))
    return jnp.diag(jnp.where(held | ~(errors > 0), 0, errors))


def ascend_alone(objective: Objective, start: Array, box: Box, tactics: Tactics) -> Maximum:
    """The ascent, for one problem."""

    def expand(x: Array, exact: Array) -> Local:
        return jax.tree.map(lambda a: a[..., None], objective.expand(x[:, 0], exact[0]))

    lane = ascend(expand, start[:, None], jax.tree.map(lambda a: a[:, None], box), tactics)
    return jax.tree.map(lambda a: a[..., 0], lane)


def maximise(objective: Objective, origin: Array, box: Box, tactics: Tactics) -> Outcome:
    """The best end of up to `tactics.attempts` attempts, which share `tactics.max_steps`."""
    table = jnp.asarray(ATTEMPTS, origin.dtype)

    def round_(state: _Campaign) -> _Campaign:
        searched = state.widths.any()
        start = _when(searched, lambda x: search(objective, x, state.widths, box), state.start)
        left = tactics.max_steps - state.steps
        radius, power, exact = table[state.attempt]
        plan = tactics._replace(
            max_steps=jnp.minimum(left, STEPS_PER_ASCENT), radius=radius, power=power,
            exact_until=jnp.where(exact > 0, np.inf, tactics.exact_until),
        )  # fmt: skip
        end = ascend_alone(objective, start, box, plan)
        adrift = rounding.adrift(end.x, origin, jnp.diag(end.covariance)).any()
        conclusive = ((end.status <= Status.AT_BOUND) & ~adrift) | (end.steps >= left)
        outcome = Outcome(end, plain_basis(end.held, end.covariance))
        finding = _Finding(outcome, end.x, end.x, jnp.zeros_like(origin), jnp.zeros((), bool))
        finding = _when(
            ~conclusive, lambda _: _examine(objective, end, origin, box, left - end.steps), finding
        )
        return _plan(state, finding, origin, tactics)

    shapes = jax.eval_shape(lambda: _blank_outcome(origin))
    count = jnp.zeros((), np.int32)
    begin = _Campaign(
        jax.tree.map(jnp.zeros_like, shapes),
        origin,
        jnp.zeros_like(origin),
        count,
        count,
        count,
        count > 0,
    )
    final = lax.while_loop(lambda state: ~state.done, round_, begin)
    return final.best._replace(maximum=final.best.maximum._replace(steps=final.steps))


class _Finding(NamedTuple):
    outcome: Outcome
    higher: Array  # where to resume
    beside: Array  # a point off the axes that are not firm
    widths: Array  # for a search by values, or zeros
    resume: Array


def _examine(
    objective: Objective, end: Maximum, origin: Array, box: Box, budget: Array
) -> _Finding:
    point = polish(objective, end, origin, box, budget)
    rays = survey(objective, point, origin, box)
    maximum = _settle(objective, diagnose(point, rays, end, origin, box), box)
    status, value = maximum.status, maximum.value

    higher = rays.best_value > jnp.where(
        jnp.isfinite(value), value + 1e-6 + 4 * rounding.noise(value, point.grain), -np.inf
    )
    stuck = (status == Status.NOT_SMOOTH) | (
        (status == Status.STALLED) & (maximum.cause == Cause.PLAIN)
    )
    return _Finding(
        outcome=Outcome(maximum, point.basis),
        higher=jnp.where(higher, rays.best, point.x),
        beside=_beside(point, rays, box),
        widths=jnp.where(stuck, rays.widths, 0),
        resume=higher & (maximum.cause != Cause.POLE) & (status != Status.MAX_STEPS),
    )


def _settle(objective: Objective, maximum: Maximum, box: Box) -> Maximum:
    """Put coordinates that crept up to a bound on it, if the function allows."""
    nearer = jnp.where(maximum.x - box.lower < box.upper - maximum.x, box.lower, box.upper)
    x = jnp.where(maximum.held, nearer, maximum.x)
    value = objective.value(x)
    allowed = jnp.abs(value - maximum.value) < 1e-6
    return choose(allowed, maximum._replace(x=x, value=value), maximum)


def _beside(point: Polished, rays: Survey, box: Box) -> Array:
    loose = jnp.where(point.firm, 0, rounding.generic(len(point.x)).astype(point.x.dtype))
    shift = rays.widths * (point.axes @ loose)
    blocked = jnp.abs(shift) > box.room(point.x, shift)
    return box.clip(point.x + jnp.where(blocked, -shift, shift))


def _plan(state: _Campaign, finding: _Finding, origin: Array, tactics: Tactics) -> _Campaign:
    """Keep the better outcome, and decide whether to resume, to try afresh, or to stop."""
    new, old = finding.outcome.maximum, state.best.maximum
    first = (state.attempt == 0) & (state.resumptions == 0)
    steps = state.steps + new.steps
    margin = 1e-6 + 64 * jnp.finfo(origin.dtype).eps * jnp.abs(old.value)
    gained = first | (new.value > old.value + margin) | ~jnp.isfinite(old.value)

    # A search by values is repeated until it gains nothing: its cloud can shrink too soon.
    searched = state.widths.any()
    search_next = finding.widths.any() & (~searched | gained)
    unsettled = finding.resume | search_next
    resume = unsettled & (state.resumptions < tactics.resumptions)
    # A point that has a higher one in sight is no maximum of any kind.
    overtaken = finding.resume & ~resume & (new.status <= Status.NOT_IDENTIFIED)
    stalled = new._replace(status=jnp.int32(Status.STALLED), covariance=new.covariance * np.nan)
    outcome = finding.outcome._replace(
        maximum=choose(overtaken | (finding.resume & (new.status <= Status.AT_BOUND)), stalled, new)
    )

    # Of two equal heights, a maximum is the better account; so is the later of one attempt.
    level = new.value >= old.value - margin
    preferred = (outcome.maximum.status <= Status.AT_BOUND) | (
        searched & (new.status == Status.NOT_SMOOTH)
    )
    # Following a runaway ends in overflow, which says less than the runaway did.
    lost = (old.status == Status.NO_MAXIMUM) & (new.status > Status.NO_MAXIMUM)
    best = choose((gained & ~lost) | (level & preferred), outcome, state.best)

    found = best.maximum
    final = (
        (found.status <= Status.AT_BOUND)
        | ~jnp.isfinite(found.value)
        | (found.cause == Cause.POLE)
        | ((found.status == Status.NOT_SMOOTH) & (found.cause == Cause.PLAIN))
    )
    attempt = state.attempt + ~resume
    done = (~resume & (final | (attempt >= tactics.attempts))) | (steps >= tactics.max_steps)
    return _Campaign(
        best=best,
        start=jnp.where(resume, finding.higher, jnp.where(attempt == 1, finding.beside, origin)),
        widths=jnp.where(resume & search_next, finding.widths, 0),
        attempt=attempt,
        resumptions=jnp.where(resume, state.resumptions + 1, 0),
        steps=steps,
        done=done,
    )


def _blank_outcome(x: Array) -> Outcome:
    matrix, count = jnp.outer(x, x), jnp.zeros((), np.int32)
    return Outcome(Maximum(x, x[0], x, matrix, matrix, x > 0, count, count, x, count), matrix)


def _when(needed: Array, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Like `lax.cond`, but under `vmap` it still costs nothing unless some lane needs it."""
    _, value = lax.while_loop(
        lambda state: state[0],
        lambda state: (jnp.zeros((), bool), update(state[1])),
        (needed, value),
    )
    return value
