"""The scaled trust-region Newton method, on many problems at once.

It calls a point a maximum only on plain evidence: a small Newton decrement, and a definite,
well-conditioned curvature that held still over the last step. Every other ending is
provisional, and `maximise` looks into it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver import rounding
from jaxmle.solver.lanes import diagonal, dot, outer, times, total
from jaxmle.solver.records import Box, Local, Maximum, choose
from jaxmle.solver.status import Cause, Status
from jaxmle.solver.step import Step, propose

RUNNING, DEFERRED = -1, -2  # the statuses of a lane that was left unfinished
NEAR = 20.0  # the gain below which a Newton step is followed by the exact curvature
UNUSABLE = -2.0  # the agreement of a trial whose value or derivatives are not finite
PATIENCE = 5  # steps in a row that may gain nothing


class Tactics(NamedTuple):
    """How to climb. These are numbers at run time, so changing them compiles nothing."""

    max_steps: Array | float
    accuracy: Array | float  # the relative error allowed in a variance
    decrement: Array | float = 0.0  # a Newton decrement that will do with no further evidence
    radius: Array | float = 0.5  # of the first step, as a relative change
    power: Array | float = 0.25  # steps are measured relative to x (0) or in errors (1)
    exact_until: Array | float = 0.0  # use the exact curvature for this many first steps
    stragglers: Array | float = 0.0  # stop when no more than this many lanes still run
    spare: Array | float = 0.0  # defer up to this many lanes that hold up the others' step
    attempts: Array | float = 1.0  # how many `maximise` may make
    resumptions: Array | float = 0.0  # of one attempt, from a higher point that was found


class _State(NamedTuple):
    x: Array
    local: Local
    step: Step
    exact: Array  # whether `local` holds the exact curvature
    size: Array  # the recent magnitude of each coordinate
    radius: Array
    best_gain: Array
    idle_steps: Array
    steps: Array
    status: Array


def ascend(
    expand: Callable[[Array, Array], Local], start: Array, box: Box, tactics: Tactics
) -> Maximum:
    """Climb from `start`. `expand` is `Objective.expand` across lanes."""
    pinned = box.lower == box.upper

    def advance(state: _State) -> _State:
        first, running = state.steps < 0, state.status == RUNNING
        exact = (state.step.newton & (state.step.gain < NEAR)) | (
            state.steps + 1 < tactics.exact_until
        )
        trial = _excuse(expand(state.step.target, exact), pinned)
        ratio = _agreement(state, trial, start)
        accept = running & (first | (ratio > 1e-4))
        x, local, exact = choose(
            accept, (state.step.target, trial, exact), (state.x, state.local, state.exact)
        )
        size = jnp.where(accept, _size(x, local, state.size), state.size)
        radius = jnp.where(running & ~first, _next_radius(state, ratio), state.radius)
        unit = _unit(size, diagonal(local.curvature), tactics.power)
        finite = ~first | (ratio != UNUSABLE)
        proposal, left = propose(x, local, unit, radius, box, ~(running & finite), tactics.spare)
        step = choose(running, proposal, state.step)
        moved = state._replace(
            x=x, local=local, step=step, exact=exact, size=size, radius=radius,
            steps=state.steps + running,
        )  # fmt: skip
        judged = _judge(state, moved, accept & ~first, ratio, start, tactics)
        status = jnp.where(finite, judged.status, np.int32(Status.NOT_FINITE))
        status = jnp.where(left, np.int32(DEFERRED), status)
        return judged._replace(status=jnp.where(running, status, state.status))

    def unfinished(state: _State) -> Array:
        return jnp.sum(state.status == RUNNING) > tactics.stragglers

    return _conclude(lax.while_loop(unfinished, advance, _begin(start, tactics)), pinned)


def _begin(start: Array, tactics: Tactics) -> _State:
    """A state whose pending step leads to the start, so that one place evaluates."""
    size, lanes = start.shape
    scalar, vector = jnp.zeros(lanes, start.dtype), jnp.zeros_like(start)
    matrix, no = jnp.zeros((size, size, lanes), start.dtype), jnp.zeros(lanes, bool)
    count = jnp.zeros(lanes, np.int32)
    return _State(
        x=start,
        local=Local(scalar, vector, matrix),
        step=Step(start, scalar, scalar, scalar, no, matrix, jnp.zeros(start.shape, bool)),
        exact=no,
        size=vector,
        radius=scalar + tactics.radius,
        best_gain=scalar,
        idle_steps=count,
        steps=count - 1,
        status=count + RUNNING,
    )


def _excuse(local: Local, pinned: Array) -> Local:
    """A pinned coordinate needs no derivatives: zero those that are not finite."""
    value, score, curvature = local
    return Local(
        value,
        jnp.where(pinned & ~jnp.isfinite(score), 0, score),
        jnp.where(~outer(~pinned) & ~jnp.isfinite(curvature), 0, curvature),
    )


def _agreement(state: _State, trial: Local, start: Array) -> Array:
    """The gain of the pending step over the gain foretold."""
    step, rise = state.step, trial.value - state.local.value
    grain = rounding.grain(step.target, start, diagonal(trial.curvature))
    old_grain = rounding.grain(state.x, start, diagonal(state.local.curvature))
    grain = jnp.fmin(grain, old_grain)
    noise = rounding.noise(state.local.value, grain)
    # Near the top, a value that is a sum of large parts says less than its derivatives do.
    move = step.target - state.x
    slope, bend = dot(trial.score, move), dot(move, times(trial.curvature, move))
    quadratic = (
        step.newton
        & (step.gain < 0.1)
        & (rise > -0.1 - noise)
        & (jnp.abs(slope) <= step.slope / 2 + rounding.small_decrement(grain) ** 2)
        & (jnp.abs(bend - step.bend) <= step.bend / 2 + 16 * grain**2)
    )
    tiny = jnp.finfo(rise.dtype).tiny
    gained, foretold = rise + noise + tiny, step.gain + noise + tiny
    finite = jnp.isfinite(trial.value + total(trial.score + total(trial.curvature)))
    measured = finite & ~quadratic & (foretold > 0) & (foretold < np.inf) & (gained > -foretold)
    verdict = jnp.where(finite, jnp.where(quadratic, 1, -1), UNUSABLE)
    # Dividing last makes XLA keep the result, and not work it out again wherever it is used.
    return jnp.where(measured, gained, verdict) / jnp.where(measured, foretold, 1)


def _next_radius(state: _State, ratio: Array) -> Array:
    growth = jnp.where(jnp.abs(ratio - 1) < 0.05, 4, jnp.where(ratio > 0.75, 2, 0))
    grown = jnp.maximum(state.radius, growth * state.step.length)
    return jnp.where(ratio > 0.25, grown, 0.3 * state.step.length)


def _size(x: Array, local: Local, recent: Array) -> Array:
    """The magnitude of each coordinate. One that starts at zero borrows it from the curvature."""
    stiffness = jnp.abs(diagonal(local.curvature))
    errors_away = jnp.sqrt(1 + total(jnp.where(stiffness > 0, local.score**2 / stiffness, 0)))
    borrowed = jnp.where(stiffness > 0, 4 * errors_away * lax.rsqrt(stiffness), 1)
    size = jnp.maximum(jnp.abs(x), 0.9 * recent)
    return jnp.where(size > 0, size, borrowed)


def _unit(size: Array, stiffness: Array, power: Array | float) -> Array:
    """The length in which each coordinate's step is counted.

    Relative steps keep a parameter that has little effect from being thrown to where it has
    none. Leaning a little towards steps counted in errors restrains the most sensitive.
    """
    sensitivity = jnp.log(jnp.abs(stiffness) * size * size) / 2
    known = jnp.isfinite(sensitivity)
    mean = total(jnp.where(known, sensitivity, 0)) / jnp.maximum(
        total(known * jnp.ones_like(size)), 1
    )
    return size * jnp.exp(power * jnp.where(known, jnp.minimum(mean - sensitivity, 8), 0))


def _judge(
    before: _State, state: _State, arrived: Array, ratio: Array, start: Array, tactics: Tactics
) -> _State:
    """Decide, for each lane, whether to stop and why."""
    eps = jnp.finfo(start.dtype).eps
    step = state.step
    stiffness = jnp.where(step.held, 0, diagonal(state.local.curvature))
    grain = rounding.grain(state.x, start, stiffness)
    decrement = jnp.sqrt(jnp.abs(step.slope))
    previous = jnp.sqrt(jnp.abs(before.step.slope))
    variance, old_variance = diagonal(step.inverse), diagonal(before.step.inverse)

    # A small decrement is not enough: it also shrinks while a parameter runs away, or on a
    # curved ridge. There the variances change by a large factor at every step.
    drift = total(jnp.where(variance == old_variance, 0, jnp.abs(variance / old_variance - 1)))
    settled = (
        (drift * decrement <= tactics.accuracy * previous)
        | (decrement >= previous / 2)
        | (decrement <= 4 * grain)
    )
    small = decrement <= rounding.small_decrement(grain)
    steady = arrived & before.step.newton & small & (drift < 0.1) & settled
    stationary = state.exact & step.newton & (steady | (decrement < tactics.decrement))
    trusted = (
        (total(variance * stiffness) < len(start) * eps**-0.5)
        & (grain < rounding.COARSEST_GRAIN)
        & ~jnp.any(rounding.adrift(state.x, start, variance), axis=0)
    )

    best_gain = jnp.minimum(jnp.maximum(before.best_gain, step.gain), 1)
    negligible = step.gain <= eps**0.7 * best_gain + grain**2
    gathering_speed = (ratio > 0.75) & (state.radius > before.radius)
    idle_steps = jnp.where(negligible, before.idle_steps + ~gathering_speed, 0)
    escaped = jnp.any(rounding.escaped(state.x, start), axis=0)
    stuck = (idle_steps >= PATIENCE) | ~(state.radius > 0) | escaped

    status = jnp.where(stationary | stuck, np.int32(Status.STALLED), np.int32(RUNNING))
    status = jnp.where(state.steps >= tactics.max_steps, np.int32(Status.MAX_STEPS), status)
    status = jnp.where(stationary & trusted, np.int32(Status.CONVERGED), status)
    return state._replace(status=status, best_gain=best_gain, idle_steps=idle_steps)


def _conclude(state: _State, pinned: Array) -> Maximum:
    """Take the last Newton step where it is known to be safe: that squares the error for free."""
    step, local = state.step, state.local
    converged = state.status == Status.CONVERGED
    move = jnp.where(converged, step.target - state.x, 0)
    score = local.score - total(jnp.where(move[:, None] == 0, 0, local.curvature * move[:, None]))
    bounded = converged & jnp.any(step.held & ~pinned, axis=0)
    broken = jnp.isfinite(local.value) & (state.status == Status.NOT_FINITE)
    return Maximum(
        x=jnp.where(converged, step.target, state.x),
        value=local.value + jnp.where(converged, step.gain, 0),
        score=score,
        curvature=local.curvature,
        covariance=jnp.where(converged, step.inverse, np.nan),
        held=step.held,
        status=jnp.where(bounded, np.int32(Status.AT_BOUND), state.status),
        cause=jnp.where(broken, np.int32(Cause.DERIVATIVE), np.int32(Cause.PLAIN)),
        direction=jnp.where(converged | ~jnp.isfinite(step.target), 0, step.target - state.x),
        steps=state.steps,
    )
