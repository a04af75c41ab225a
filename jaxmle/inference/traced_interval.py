"""Profile-likelihood intervals under a transform, with exact derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import implicit, traced
from jaxmle.engine.effort import Effort
from jaxmle.engine.problem import Problem
from jaxmle.engine.programs import Inputs, Programs
from jaxmle.engine.solution import Solution, from_rows
from jaxmle.solver.maximise import plain_basis
from jaxmle.solver.records import choose

MOST_ROUNDS = 60
FARTHEST = 1e6  # errors; a walk that gets so far is open


def intervals(problem: Problem, solution: Solution, indices: Sequence[int], drop: Any) -> Array:
    """Shaped (parameters, 2), after the axis of fits if there is one."""
    if problem.likelihood.weighted and problem.settings.covariance == "sandwich":
        raise ValueError(
            "Under a transform, the interval of a weighted fit is not corrected; use `errors`."
        )
    walks = np.array([(index, side) for index in indices for side in (-1, 1)], np.int32)
    tactics = Effort.of(problem, warm=True).quick(problem.settings.dtype)
    ends = traced.for_each_fit(problem, _ends, (tactics, walks, drop), solution)
    return ends.reshape(*ends.shape[:-1], len(indices), 2)


def _ends(programs: Programs, inputs: Inputs, controls: Array, shared: Any, top: Solution) -> Array:
    tactics, walks, drop = shared
    return lax.map(
        lambda walk: _end(programs, inputs, controls, tactics, top, walk[0], walk[1], drop), walks
    )


class _Walk(NamedTuple):
    trial: Array  # like `near` and `far`, a distance from the maximum
    near: Array
    far: Array
    start: Array
    found: Solution
    done: Array
    rounds: Array


def _end(
    programs: Programs, inputs: Inputs, controls: Array, tactics: Array, top: Solution,
    index: Array, side: Array, drop: Array,
) -> Array:  # fmt: skip
    """Newton's method on the root of the drop, then the implicit function theorem."""
    _, lower, upper = controls
    moves = jnp.arange(len(lower)) == index
    bound = jnp.where(side > 0, upper[index], lower[index])

    def pinned(place: Array) -> tuple[Array, Array]:
        return jnp.where(moves, place, lower), jnp.where(moves, place, upper)

    fixed, best, limit, target = lax.stop_gradient((inputs, top, bound, jnp.sqrt(2 * drop)))
    origin, error = best.x[index], best.errors[index]
    room = jnp.abs(limit - origin)
    steepness = jnp.fmax(
        2 * jnp.abs(best.score[index]), jnp.sqrt(jnp.abs(best.hessian[index, index]))
    )
    scale = jnp.where(error > 0, error, 1 / steepness)
    close = 10 * jnp.finfo(origin.dtype).eps ** 0.5

    def advance(walk: _Walk) -> _Walk:
        low, high = lax.stop_gradient(pinned(origin + side * walk.trial))
        row = programs.ascend_one(
            fixed, jnp.stack([jnp.clip(walk.start, low, high), low, high]), tactics
        )
        found = from_rows(row, len(low))
        root = jnp.sqrt(2 * jnp.maximum(best.loglik - found.loglik, 0))
        inside = root < target
        near = jnp.where(inside, walk.trial, walk.near)
        far = jnp.where(inside, walk.far, walk.trial)
        newton = walk.trial - (target - root) * root / (side * found.score[index])
        usable = found.ok & (near <= newton) & (newton <= jnp.minimum(far, 10 * walk.trial))
        trial = jnp.where(
            usable, newton, jnp.where(far < np.inf, (near + far) / 2, 10 * walk.trial)
        )
        done = (found.ok & (jnp.abs(root - target) < close)) | (
            near >= jnp.minimum(room, FARTHEST * scale)
        )
        start = jnp.where(inside & found.ok, found.x, walk.start)
        return _Walk(jnp.minimum(trial, room), near, far, start, found, done, walk.rounds + 1)

    zero = jnp.zeros_like(origin)
    begin = _Walk(
        jnp.minimum(target * scale, room).astype(zero.dtype),
        zero,
        zero + np.inf,
        best.x,
        best,
        room == 0,
        jnp.int32(0),
    )
    walk = lax.stop_gradient(
        lax.while_loop(lambda w: best.ok & ~w.done & (w.rounds < MOST_ROUNDS), advance, begin)
    )
    unlimited = walk.near >= jnp.minimum(room, FARTHEST * scale)
    crossed = best.ok & walk.done & ~unlimited
    inputs, (lower, upper), height = implicit.cut_unless(
        crossed, (inputs, (lower, upper), top.loglik)
    )
    # Where there is no crossing, the maximum stands in, so that nothing below is NaN.
    found = choose(crossed, walk.found, best)

    def shortfall(place: Array) -> Array:
        basis = plain_basis(found.held, found.covariance)
        there = implicit.connect(programs, inputs, found, basis, *pinned(place))
        return jnp.where(crossed, height - there.loglik - drop, place)

    place = jnp.where(crossed, found.x[index], 0)
    end = lax.custom_root(
        shortfall, place, lambda _, guess: guess, lambda linear, y: y / linear(jnp.ones_like(y))
    )
    end = implicit.moving_like(origin + side * walk.trial, end)
    return jnp.where(crossed, end, jnp.where(best.ok & unlimited, bound, np.nan))
