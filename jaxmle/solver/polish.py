"""Newton's method along the principal axes, for a curvature too ill-conditioned to invert.

A Hessian formed in the user's coordinates loses its small eigenvalues to rounding. Formed by
differentiating along axes that are each one error long, it is close to the identity and
exact. Every step refines those axes, so a condition number of 1e24 is within reach, and
what stays flat is truly flat.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.solver import tolerances
from jaxmle.solver.arrays import diagonals, pairs, put, take
from jaxmle.solver.linalg import inverse_of
from jaxmle.solver.records import Lanes, QuadraticModel
from jaxmle.solver.solution import Solution

MOST_STEPS, MOST_SETBACKS = 30, 6
# On a small budget. A maximum takes fewer steps than the first, and shows by the second.
BRIEF_STEPS, TRIAL_STEPS = 8, 3
# An axis whose curvature was lost to rounding is refined so often before a runaway is believed.
# Until then, a maximum far along it looks like one.
REFINING_STEPS = 2
# Along an axis that is one error long the curvature is 1. It may be off by this much.
CURVATURE_SLACK = 0.3


class Polished(NamedTuple):
    x: np.ndarray
    model: QuadraticModel  # in the user's coordinates
    held: np.ndarray
    unit: np.ndarray  # each coordinate's error with the others held; zero where it is held itself
    axes: np.ndarray  # orthonormal columns, in those units, longest first
    lengths: np.ndarray  # of the axes: one error each
    identified: np.ndarray  # the axes whose curvature is positive, and stays so a little way off
    basis: np.ndarray  # spans those axes, with a curvature of exactly one; other columns are zero
    covariance: np.ndarray  # over those axes
    stationary: np.ndarray  # along those axes
    decrement: np.ndarray  # along those axes; infinite if they have no maximum
    resolution: np.ndarray
    steps: np.ndarray


class _State(NamedTuple):
    x: np.ndarray
    value: np.ndarray
    axes: np.ndarray
    lengths: np.ndarray
    newton: np.ndarray  # the Newton step from `x`
    decrement: np.ndarray


def polish(lanes: Lanes, end: Solution, budget: np.ndarray, is_brief: bool) -> Polished:
    """Finish, as far as they can be finished, the ascents that ended at `end`."""
    curvatures, free = abs(diagonals(end.hessian)), lanes.bounds.lower < lanes.bounds.upper
    # Where derivatives fail on the bound itself, the ascent can only creep up to it.
    room, pull = lanes.bounds.room(end.x, end.score), abs(end.score)
    held = end.held | ((pull * room < tolerances.AT_BOUND_GAIN) & (pull > curvatures * room))
    held &= ~(free & end.held & tolerances.is_level(end.score, curvatures))
    known = (curvatures > 0) & (curvatures < np.inf)
    unit = np.where(known, curvatures**-0.5, tolerances.magnitude(end.x, lanes.x0))
    unit = np.where(held, 0, unit)
    resolution = _resolution(end.x, lanes.x0, np.where(known & ~held, curvatures, 0))

    state, steps = _iterate(lanes, end, unit, resolution, budget, is_brief)
    basis = _basis(unit, state)
    eye, eps = np.eye(unit.shape[1], dtype=unit.dtype), tolerances.epsilon(unit)

    # Off a curved ridge, the flat direction shows a curvature in proportion to the distance
    # from the ridge, and on it one that is rounding noise. A true curvature does not notice so
    # small a displacement.
    distance = np.clip(100 * np.fmax(state.decrement, resolution), 1e4 * eps, 0.03)
    shift = distance[:, None] * unit * tolerances.generic_weights(len(eye), unit.dtype)
    # Nor does it notice the length of the basis, which changes how each product is rounded.
    sides, stretches = np.array([(0, 1, -1, 0.3, 0), (1, 1.37, 0.81, 1.73, 1)], unit.dtype)
    points = lanes.clip(state.x[:, None] + sides[:, None] * shift[:, None])
    bases = stretches[:, None, None] * basis[:, None]
    bases[:, -1] = eye * free[:, None]
    found = lanes.take(np.arange(len(unit)).repeat(len(sides))).expand_along(
        points.reshape(-1, len(eye)), bases.reshape(-1, *eye.shape)
    )
    here, *around, (value, score, curvature) = (
        take(found, slice(i, None, len(sides))) for i in range(len(sides))
    )
    identified = abs(diagonals(here.curvature) - 1) < CURVATURE_SLACK
    for nearby, stretch in zip(around, stretches[1:], strict=False):
        change = nearby.curvature / stretch**2 - here.curvature
        identified &= abs(diagonals(change)) < CURVATURE_SLACK / 10

    # Along a basis, one overflow spreads to every coordinate. The ascent may have kept them apart.
    model = QuadraticModel(
        value,
        np.where(np.isfinite(score), score, end.score),
        np.where(np.isfinite(curvature), curvature, -end.hessian),
    )
    inverse, definite = inverse_of(here.curvature, ~identified)
    along = np.where(identified, here.score, 0)
    decrement = np.sqrt(abs(np.vecdot(along, np.matvec(inverse, along))))
    released = np.any(held & free & (model.score * end.score < 0), axis=1)
    usable = pairs(identified & definite[:, None])
    eigenvalues, vectors = np.linalg.eigh(np.where(usable, inverse, eye))
    root = vectors * np.sqrt(abs(eigenvalues))[:, None] @ vectors.mT
    return Polished(
        x=state.x,
        model=model,
        held=held,
        unit=unit,
        axes=state.axes,
        lengths=state.lengths,
        identified=identified,
        basis=basis @ np.where(usable, root, 0),
        covariance=np.where(definite[:, None, None], basis @ inverse @ basis.mT, np.nan),
        stationary=definite & (decrement <= tolerances.small_decrement(resolution)) & ~released,
        decrement=np.where(definite & ~released, decrement, np.inf),
        resolution=_resolution(state.x, lanes.x0, np.where(held, 0, diagonals(model.curvature))),
        steps=steps,
    )


def _resolution(x: np.ndarray, x0: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    return np.sqrt(tolerances.squared_resolutions(x, x0, curvatures).sum(axis=1))


def _basis(unit: np.ndarray, state: _State) -> np.ndarray:
    return unit[:, :, None] * state.axes * state.lengths[:, None]


def _iterate(
    lanes: Lanes,
    end: Solution,
    unit: np.ndarray,
    resolution: np.ndarray,
    budget: np.ndarray,
    is_brief: bool,
) -> tuple[_State, np.ndarray]:
    """Damped Newton steps, each with better axes. Also returns their number."""
    (count, size), dtype = unit.shape, unit.dtype
    axes = np.tile(np.eye(size, dtype=dtype), (count, 1, 1))
    state = _State(
        end.x.copy(), end.loglik.copy(), axes, (unit > 0).astype(dtype), np.zeros_like(unit),
        np.full(count, np.inf, dtype),
    )  # fmt: skip
    steps, setbacks = np.zeros(count, np.int32), np.zeros(count, int)
    fraction, live = np.ones(count, dtype), np.arange(count)
    budget = np.minimum(budget, BRIEF_STEPS if is_brief else MOST_STEPS)
    floor = np.maximum(tolerances.epsilon(unit) ** 0.6, resolution)

    # Step 0 only evaluates the end of the ascent.
    for number in range(MOST_STEPS + 1):
        some, old = lanes.take(live), take(state, live)
        reach = np.where(old.newton == 0, 1, some.bounds.room(old.x, old.newton) / abs(old.newton))
        x = some.clip(old.x + np.minimum(fraction[live], reach.min(axis=1))[:, None] * old.newton)
        new, finite = _refined(old, x, some.expand_along(x, _basis(unit[live], old)), unit[live])

        rise = new.value - old.value
        closer = (old.decrement < 0.1) & (new.decrement < old.decrement / 2) & (rise > -1e-3)
        no_lower = rise >= -tolerances.noise(old.value, resolution[live])
        accept = finite & ((number == 0) | closer | no_lower)
        settled = np.all(abs(new.lengths - old.lengths) <= 0.1 * new.lengths + 1e-3, axis=1)
        # Once the decrement is small and no longer falls, what is left of it is noise.
        stagnant = settled & (new.decrement < 1e-2) & (new.decrement > 0.9 * old.decrement)
        put(state, live[accept], take(new, accept))
        fraction[live] = np.where(accept, np.minimum(2 * fraction[live], 1), fraction[live] / 8)
        # A step over an edge counts double on a small budget: no smooth maximum is in its way.
        setbacks[live] += (~accept | stagnant) * (1 + (is_brief & ~finite))
        steps[live] = number

        variance = np.sum(_basis(unit[live], new) ** 2, axis=2)
        running_away = tolerances.is_running_away(x, some.x0, variance).any(axis=1)
        if number == 0:
            unresolved = new.lengths.max(axis=1) ** 2 > tolerances.singular_inflation(unit)
            first_decrement = new.decrement
        running_away &= new.decrement**2 < tolerances.SLOW_GAIN
        running_away &= ~unresolved[live] | (number >= REFINING_STEPS)
        arrived = accept & ((settled & (new.decrement <= floor[live])) | running_away)
        # Newton's method closes in on a maximum quickly, but only creeps along a ridge.
        if is_brief and number >= TRIAL_STEPS:
            creeping = (new.decrement > first_decrement[live] / 4) & ~unresolved[live]
            arrived |= creeping & (state.value[live] - end.loglik[live] < tolerances.SLOW_GAIN)
        failed = (setbacks[live] >= MOST_SETBACKS) | ((number == 0) & ~finite)
        live = live[~arrived & ~failed & (number < budget[live])]
        if not len(live):
            break
    return state, steps


def _refined(
    old: _State, x: np.ndarray, model: QuadraticModel, unit: np.ndarray
) -> tuple[_State, np.ndarray]:
    """The state at `x`, from the `model` there along the old axes, and whether that is finite."""
    eps, size = tolerances.epsilon(unit), unit.shape[1]
    finite = np.isfinite(model.value + model.score.sum(1) + model.curvature.sum((1, 2)))
    curvature = np.where(finite[:, None, None], model.curvature, np.eye(size, dtype=unit.dtype))
    longest = eps**-0.75  # beyond this length, rounding alone would give an axis its curvature
    eigenvalues, vectors = np.linalg.eigh(curvature)
    noise = eps * np.maximum(abs(eigenvalues).max(axis=1, keepdims=True), 1)
    stretch = np.maximum(abs(eigenvalues), noise) ** -0.5
    basis = old.axes * old.lengths[:, None] @ vectors * stretch[:, None]
    norms = np.linalg.norm(basis, axis=1)
    usable = finite[:, None] & (abs(eigenvalues) > 100 * noise) & (norms < longest)
    score = stretch * np.vecmat(model.score, vectors)
    # A long move that would gain nothing is along a ridge, and would only lead off it again.
    moves = abs(unit[:, :, None] * basis * score[:, None]) / tolerances.magnitude(x, x)[:, :, None]
    pointless = (norms > 1e3) & (abs(score) < eps**0.25) & (moves.max(axis=1) > 0.1)
    score = np.where(usable & ~pointless, score, 0)

    free = (unit > 0)[:, :, None]
    capped = np.where(free, basis, 0) * np.minimum(1, longest / norms)[:, None]
    axes, lengths, _ = np.linalg.svd(capped)
    real = np.arange(size) < free.sum(axis=1)
    state = _State(
        x=x,
        value=model.value,
        axes=np.where(free & real[:, None], axes, 0),
        lengths=np.where(real, np.clip(lengths, 1e-3, longest), 0),
        newton=unit * np.matvec(basis, score),
        decrement=np.linalg.norm(score, axis=1),
    )
    return state, finite
