"""A scaled trust-region Newton method with bounds (Nocedal and Wright, algorithm 4.1).

There is no loop here. The caller makes a state with `init`, and repeats: evaluate the objective
at `state.step.target`, and pass that to `step`. On NumPy arrays this runs on the host with nothing
to compile. On JAX's, the caller can fuse it with the model in a `lax.while_loop`.

A point is called a maximum only on plain evidence: a small Newton decrement, and a definite,
well-conditioned curvature that held still over the last step. Every other ending is provisional,
and `maximise` examines it.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.solver import tolerances, trust_region
from jaxmle.solver.arrays import Compiler, Numeric, array_module, select, unchanged
from jaxmle.solver.linalg import diagonal, dot, outer, times, total
from jaxmle.solver.records import Bounds, QuadraticModel, SolverOptions
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status
from jaxmle.solver.tolerances import SAME_HEIGHT
from jaxmle.solver.trust_region import Damping, Step, Subproblem

RUNNING, DEFERRED = -1, -2  # the statuses of a lane that has not finished
NOT_FINITE_RATIO = -2.0  # the reduction ratio of a trial whose value or derivatives are not finite
ACCEPTED_RATIO = 1e-4  # any real gain is worth keeping
NEAR_GAIN = 20.0  # after a Newton step that predicts less, the Hessian is safe and converges faster
MOST_SHRINKAGE = 30  # of a coordinate in one step, on its way to a possible pole
MOST_IDLE_STEPS = 5  # in a row that gain nothing: by then the radius has shrunk 400-fold

# An ascent that has gained only a `SLOW_GAIN` in about MEMORY steps is creeping along an edge or
# towards a limit. The examination deals with that in far fewer steps.
MEMORY = 16


class State(NamedTuple):
    x0: Numeric
    bounds: Bounds
    x: Numeric
    model: QuadraticModel  # at x
    exact: Numeric  # whether that has the Hessian, and not the expected information
    step: Step  # to try next
    size: Numeric  # the recent magnitude of each coordinate
    radius: Numeric
    best_gain: Numeric
    idle_steps: Numeric
    recent_gain: Numeric  # the actual gains, each fading over about MEMORY steps
    steps: Numeric
    status: Numeric


class _Verdict(NamedTuple):
    """On a trial."""

    ratio: Numeric  # of the actual gain to the predicted one
    accepted: Numeric  # false for the start, which is no step
    idle: Numeric  # whether the lane has finished, or its start is not finite


def init(x0: Numeric, bounds: Bounds, options: SolverOptions) -> State:
    """A state whose next step leads to the start, so that the caller evaluates in one place."""
    xp, (size, lanes) = array_module(x0), x0.shape
    scalar, vector = xp.zeros(lanes, x0.dtype), xp.zeros_like(x0)
    matrix, no = xp.zeros((size, size, lanes), x0.dtype), xp.zeros(lanes, bool)
    count = xp.zeros(lanes, np.int32)
    return State(
        x0=x0,
        bounds=bounds,
        x=x0,
        model=QuadraticModel(scalar, vector, matrix),
        exact=no,
        step=Step(x0, scalar, scalar, scalar, no, matrix, xp.zeros(x0.shape, bool)),
        size=vector,
        radius=scalar + options.radius,
        best_gain=scalar,
        idle_steps=count,
        recent_gain=scalar,
        steps=count - 1,
        status=count + RUNNING,
    )


def needs_hessian(state: State, options: SolverOptions) -> Numeric:
    """The lanes whose next evaluation may not use the expected information for the curvature."""
    near = state.step.newton & (state.step.gain < NEAR_GAIN)
    return near | (state.steps + 1 < options.exact_steps)


def step(
    state: State,
    trial: QuadraticModel,
    options: SolverOptions,
    poles: np.ndarray | None = None,
    deferrable: Numeric = 0,
    compiler: Compiler = unchanged,
) -> State:
    """Accept or reject the `trial` at `state.step.target`, propose the next, and test for the end.

    `poles` flags the coordinates at whose zero the function may have one.
    Up to `deferrable` lanes that would hold up the others get the status DEFERRED.
    """
    moved, verdict = compiler(_judge)(state, trial, options)
    flags = None if poles is None else poles[:, None]
    problem, start = compiler(_subproblem)(moved, options, flags)
    found = trust_region.damp(problem, start, verdict.idle, deferrable, compiler)
    moved = compiler(_propose)(moved, problem, found)
    return compiler(_test_convergence)(state, moved, verdict, found, options)


def _judge(state: State, trial: QuadraticModel, options: SolverOptions) -> tuple[State, _Verdict]:
    xp, pinned = array_module(state.x), state.bounds.lower == state.bounds.upper
    first, running = state.steps < 0, state.status == RUNNING
    trial = _mask_fixed(trial, pinned)
    ratio = _reduction_ratio(state, trial, pinned)
    accept = running & (first | (ratio > ACCEPTED_RATIO))
    x, model, exact = select(
        accept,
        (state.step.target, trial, needs_hessian(state, options)),
        (state.x, state.model, state.exact),
    )
    curvatures = _free_curvatures(model, pinned)
    size = xp.where(accept, _size(x, model.score, curvatures, state.size), state.size)
    radius = xp.where(running & ~first, _next_radius(state, ratio), state.radius)
    moved = state._replace(
        x=x, model=model, exact=exact, size=size, radius=radius, steps=state.steps + running
    )
    return moved, _Verdict(ratio, accept & ~first, ~running | (first & (ratio == NOT_FINITE_RATIO)))


def _subproblem(
    state: State, options: SolverOptions, poles: Numeric | None
) -> tuple[Subproblem, Damping]:
    x, model, size, bounds = state.x, state.model, state.size, state.bounds
    curvatures = _free_curvatures(model, bounds.lower == bounds.upper)
    bounds = bounds if poles is None else _short_of_poles(x, model, size, bounds, poles)
    unit = _unit(size, curvatures, options.scaling)
    return trust_region.subproblem(x, model, unit, state.radius, bounds)


def _propose(state: State, problem: Subproblem, found: Damping) -> State:
    proposal = trust_region.step_within_bounds(problem, found)
    return state._replace(step=select(state.status == RUNNING, proposal, state.step))


def result(state: State) -> Solution:
    """With the lanes last. A converged lane takes its last Newton step, which squares its error."""
    xp, last, model = array_module(state.x), state.step, state.model
    converged = state.status == Status.CONVERGED.value
    move = xp.where(converged, last.target - state.x, 0)[:, None]
    bounded = converged & (last.held & (state.bounds.lower < state.bounds.upper)).any(axis=0)
    broken = xp.isfinite(model.value + total(state.x)) & (state.status == Status.NOT_FINITE.value)
    return Solution(
        loglik=model.value + xp.where(converged, last.gain, 0),
        status=xp.where(bounded, Status.AT_BOUND.value, state.status),
        cause=xp.where(broken, Cause.DERIVATIVE.value, Cause.PLAIN.value),
        steps=state.steps,
        x=xp.where(converged, last.target, state.x),
        score=model.score - total(xp.where(move == 0, 0, model.curvature * move)),
        direction=xp.where(converged | ~xp.isfinite(last.target), 0, last.target - state.x),
        held=last.held,
        hessian=-model.curvature,
        covariance=xp.where(converged, last.inverse, np.nan),
    )


def _mask_fixed(model: QuadraticModel, pinned: Numeric) -> QuadraticModel:
    """A pinned coordinate needs no derivatives: zero those that are not finite."""
    xp, (value, score, curvature) = array_module(pinned), model
    return QuadraticModel(
        value,
        xp.where(pinned & ~xp.isfinite(score), 0, score),
        xp.where(~outer(~pinned) & ~xp.isfinite(curvature), 0, curvature),
    )


def _short_of_poles(
    x: Numeric, model: QuadraticModel, size: Numeric, bounds: Bounds, poles: Numeric
) -> Bounds:
    """Bounds for one step, which let a coordinate approach zero but not leap over it.

    Near a pole, W changes by at least about 1 whenever the coordinate is halved. So it may cross
    once it has shrunk a good deal and that is no longer so, as the λ of Box and Cox must.
    """
    xp = array_module(x)
    change = abs(x * model.score) + abs(x * x * diagonal(model.curvature))
    guarded = poles & ~((change < 0.25) & (abs(x) < size / 20))
    nearest = x / MOST_SHRINKAGE
    return Bounds(
        xp.where(guarded & (x > 0), xp.maximum(bounds.lower, nearest), bounds.lower),
        xp.where(guarded & (x < 0), xp.minimum(bounds.upper, nearest), bounds.upper),
    )


def _free_curvatures(model: QuadraticModel, held: Numeric) -> Numeric:
    return array_module(model.curvature, held).where(held, 0, diagonal(model.curvature))


def _resolution(x: Numeric, x0: Numeric, model: QuadraticModel, held: Numeric) -> Numeric:
    squares = tolerances.squared_resolutions(x, x0, _free_curvatures(model, held))
    return array_module(x).sqrt(total(squares))


def _reduction_ratio(state: State, trial: QuadraticModel, pinned: Numeric) -> Numeric:
    """The actual gain of the pending step over the predicted one, allowing for rounding."""
    xp, pending, rise = array_module(state.x), state.step, trial.value - state.model.value
    resolution = xp.fmin(
        _resolution(pending.target, state.x0, trial, pinned),
        _resolution(state.x, state.x0, state.model, pinned),
    )
    noise = tolerances.noise(state.model.value, resolution)
    # Near the top, rounding can hide the gain in a W that is a sum of large parts. The step is
    # then judged by whether the derivatives at its end are as the model predicted.
    move = pending.target - state.x
    slope, bend = dot(trial.score, move), dot(move, times(trial.curvature, move))
    slack = xp.maximum(tolerances.small_decrement(resolution) ** 2, SAME_HEIGHT * state.best_gain)
    as_predicted = (
        pending.newton
        & (pending.gain < 0.1)
        & (rise > -0.1 - noise)
        & (abs(slope) <= pending.slope / 2 + slack)
        & (abs(bend - pending.bend) <= pending.bend / 2 + 16 * resolution**2)
    )
    tiny = np.finfo(rise.dtype).tiny
    actual, predicted = rise + noise + tiny, pending.gain + noise + tiny
    finite = xp.isfinite(trial.value + total(pending.target + trial.score + total(trial.curvature)))
    measured = finite & ~as_predicted & (predicted > 0) & (predicted < np.inf)
    measured &= actual > -predicted
    verdict = xp.where(finite, xp.where(as_predicted, 1.0, -1.0), NOT_FINITE_RATIO)
    # Dividing last makes XLA keep the result, and not work it out again wherever it is used.
    return xp.where(measured, actual, verdict.astype(rise.dtype)) / xp.where(measured, predicted, 1)


def _next_radius(state: State, ratio: Numeric) -> Numeric:
    xp, length = array_module(ratio), state.step.length
    grown = xp.where(abs(ratio - 1) < 0.05, 4 * length, xp.where(ratio > 0.75, 2 * length, 0))
    return xp.where(ratio > 0.25, xp.maximum(state.radius, grown), 0.3 * length)


def _size(x: Numeric, score: Numeric, curvatures: Numeric, recent: Numeric) -> Numeric:
    """The magnitude of each coordinate. One that starts at zero borrows it from the curvature."""
    xp, curvatures = array_module(x), abs(curvatures)
    squared_distance = 1 + total(xp.where(curvatures > 0, score**2 / curvatures, 0))
    # XLA would turn a division by a root into an `rsqrt`, which it does not vectorise.
    borrowed = xp.where(curvatures > 0, 4 * xp.sqrt(squared_distance / curvatures), 1)
    size = xp.maximum(abs(x), 0.9 * recent)
    return xp.where(size > 0, size, borrowed)


def _unit(size: Numeric, curvatures: Numeric, scaling: Numeric) -> Numeric:
    """The length in which each coordinate's step is counted.

    Relative steps keep a parameter that has little effect from being thrown to where it has
    none. Leaning a little towards steps counted in errors restrains the most sensitive.
    """
    xp = array_module(size)
    sensitivity = xp.log(abs(curvatures) * size * size) / 2
    known = xp.isfinite(sensitivity)
    mean = total(xp.where(known, sensitivity, 0)) / xp.maximum(total(known.astype(size.dtype)), 1)
    return size * xp.exp(scaling * xp.where(known, xp.minimum(mean - sensitivity, 8), 0))


def _test_convergence(
    before: State, state: State, verdict: _Verdict, found: Damping, options: SolverOptions
) -> State:
    """Decide, for each lane, whether to stop and why."""
    xp, eps, pending = array_module(state.x), tolerances.epsilon(state.x), state.step
    ratio, accepted, idle = verdict
    resolution = _resolution(state.x, state.x0, state.model, pending.held)
    decrement, previous = xp.sqrt(abs(pending.slope)), xp.sqrt(abs(before.step.slope))
    variance, old_variance = diagonal(pending.inverse), diagonal(before.step.inverse)

    # A small decrement is not enough: it also shrinks while a parameter runs away, or on a
    # curved ridge. There the variances change by a large factor at every step.
    drift = total(xp.where(variance == old_variance, 0, abs(variance / old_variance - 1)))
    accurate = (
        (drift * decrement <= options.accuracy * previous)
        | (decrement >= previous / 2)
        | (decrement <= 4 * resolution)
    )
    small = decrement <= tolerances.small_decrement(resolution)
    # Interpolating in a table gives W many kinks that are too slight to matter. At one of them the
    # decrement stops falling although the curvature holds still, which no smooth function does.
    slight = (decrement**2 <= SAME_HEIGHT * before.best_gain) & (decrement >= previous / 2)
    settled = (small & (drift < 0.1) & accurate) | (slight & (drift < 1e-3))
    steady = accepted & before.step.newton & settled
    stationary = state.exact & pending.newton & (steady | (decrement < options.decrement))
    # The sum of the variance inflation factors says how many digits the inverse has lost.
    inflation = total(xp.where(pending.held, 0, variance * diagonal(state.model.curvature)))
    # A bound that hardly pushes back may only be where a ridge leaves the allowed range.
    on_bound = pending.held & (state.bounds.lower < state.bounds.upper)
    weakly_held = on_bound & tolerances.is_level(state.model.score, diagonal(state.model.curvature))
    # The gains on the way give the scale of W. A curvature far below that scale is a plateau's.
    best_gain = xp.minimum(xp.maximum(before.best_gain, pending.gain), 1)
    on_plateau = (state.x0 != 0) & tolerances.is_vague(state.size, variance * best_gain)
    collapsed = ~pending.held & tolerances.collapsed(
        state.x, state.x0, diagonal(state.model.curvature)
    )
    trusted = (
        (inflation < len(variance) * tolerances.most_inflation(variance))
        & (resolution < tolerances.COARSEST_RESOLUTION)
        & ~(
            tolerances.diverged(state.x, state.x0, variance) | weakly_held | on_plateau | collapsed
        ).any(axis=0)
    )

    negligible = pending.gain <= eps**0.7 * best_gain + resolution**2
    accelerating = (ratio > 0.75) & (state.radius > before.radius)
    # Where the curvature is singular to rounding, it is rounding that limits each step.
    singular = ~pending.newton & (inflation > tolerances.singular_inflation(variance))
    idle_steps = xp.where(negligible | singular, before.idle_steps + (singular | ~accelerating), 0)
    gain = xp.where(accepted, state.model.value - before.model.value, 0)
    # The cap lets it forget the large gains of the first steps within MEMORY steps.
    recent_gain = xp.minimum(
        (1 - 1 / MEMORY) * before.recent_gain + gain, np.e * tolerances.SLOW_GAIN * best_gain
    )
    creeping = (
        (state.steps > 2 * MEMORY)
        & (recent_gain < tolerances.SLOW_GAIN * best_gain)
        & (~pending.newton | tolerances.is_vague(state.x, variance * best_gain).any(axis=0))
    )
    # Where derivatives fail on a bound, creeping is the only way to reach it.
    to_bound = abs(state.model.score) * state.bounds.room(state.x, state.model.score)
    creeping &= ~((to_bound > tolerances.AT_BOUND_GAIN) & (to_bound < tolerances.SLOW_GAIN)).any(
        axis=0
    )
    running_away = tolerances.is_running_away(state.x, state.x0, variance * best_gain).any(axis=0)
    creeping |= running_away & accepted & (pending.gain < tolerances.SLOW_GAIN * best_gain) & ~small
    overflowing = tolerances.near_overflow(state.x, state.x0).any(axis=0)
    stuck = (idle_steps >= MOST_IDLE_STEPS) | ~(state.radius > 0) | overflowing | creeping

    status = xp.where(stationary | stuck, np.int32(Status.STALLED), np.int32(RUNNING))
    status = xp.where(state.steps >= options.max_steps, Status.MAX_STEPS.value, status)
    status = xp.where(stationary & trusted, Status.CONVERGED.value, status)
    status = xp.where(found.unfinished, DEFERRED, status)
    status = xp.where(idle, Status.NOT_FINITE.value, status)
    status = xp.where(before.status == RUNNING, status, before.status)
    return state._replace(
        status=status, best_gain=best_gain, idle_steps=idle_steps, recent_gain=recent_gain
    )
