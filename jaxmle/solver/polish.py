"""Newton's method along the principal axes, for a curvature too ill-conditioned to invert.

A Hessian formed in the user's coordinates loses its small eigenvalues to rounding. Formed by
differentiating along axes that are each one error long, it is close to the identity and
exact. Every step refines those axes, so a condition number of 1e24 is within reach, and
what stays flat is truly flat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.solver import rounding
from jaxmle.solver.lanes import inverse_of
from jaxmle.solver.records import Box, Local, Maximum, Objective, choose

MOST_STEPS = 30


class Polished(NamedTuple):
    x: Array
    local: Local  # in the user's coordinates
    held: Array
    unit: Array  # each coordinate's error with the others held; zero where it is held itself
    axes: Array  # orthonormal columns, in those units, longest first
    lengths: Array  # of the axes: one error each
    firm: Array  # the axes whose curvature is positive and outlasts a small displacement
    basis: Array  # spans the firm axes, with a curvature of exactly one; other columns are zero
    covariance: Array  # over the firm axes
    stationary: Array  # along the firm axes
    grain: Array
    steps: Array


class _State(NamedTuple):
    x: Array
    value: Array
    axes: Array
    lengths: Array
    newton: Array  # the Newton step from `x`
    decrement: Array
    stride: Array  # the fraction of that step to try
    setbacks: Array
    done: Array
    steps: Array


def polish(objective: Objective, end: Maximum, origin: Array, box: Box, budget: Array) -> Polished:
    """Finish, as far as it can be finished, an ascent that ended at `end`."""
    stiffness = jnp.abs(jnp.diag(end.curvature))
    # Where derivatives fail on the bound itself, the ascent can only creep up to it.
    room = box.room(end.x, end.score)
    held = end.held | ((jnp.abs(end.score) * room < 1e-8) & (jnp.abs(end.score) > stiffness * room))
    known = (stiffness > 0) & (stiffness < np.inf)
    unit = jnp.where(held, 0, jnp.where(known, lax.rsqrt(stiffness), rounding.size(end.x, origin)))
    grain = rounding.grain(end.x, origin, jnp.where(known & ~held, stiffness, 0))

    state = _iterate(objective, end, box, unit, grain, jnp.minimum(budget, MOST_STEPS))
    basis = unit[:, None] * state.axes * state.lengths

    # Off a curved ridge, the flat direction shows a curvature in proportion to the distance
    # from the ridge. A true curvature does not notice so small a displacement.
    size = len(unit)
    nudge = jnp.clip(100 * jnp.fmax(state.decrement, grain), 1e4 * jnp.finfo(unit.dtype).eps, 0.03)
    nudged = box.clip(state.x + nudge * unit * rounding.generic(size).astype(unit.dtype))
    locals_ = lax.map(
        lambda at: _expand(objective, *at),
        (
            jnp.stack([state.x, nudged, state.x]),
            jnp.stack(
                [basis, basis, jnp.diag(jnp.where(box.lower < box.upper, 1, 0).astype(unit.dtype))]
            ),
        ),
    )
    here, nearby, plain = (Local(*(field[i] for field in locals_)) for i in range(3))
    # Along a basis, one overflow spreads to every coordinate. The ascent kept them apart.
    before = Local(plain.value, end.score, end.curvature)
    plain = jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(a), a, b), plain, before)
    firm = (jnp.abs(jnp.diag(here.curvature) - 1) < 0.3) & (
        jnp.abs(jnp.diag(nearby.curvature) - 1) < 0.3
    )
    inverse, definite = inverse_of(here.curvature, ~firm)
    score = jnp.where(firm, here.score, 0)
    decrement = jnp.sqrt(jnp.abs(score @ inverse @ score))
    released = held & (box.lower < box.upper) & (plain.score * end.score < 0)
    return Polished(
        x=state.x,
        local=plain,
        held=held,
        unit=unit,
        axes=state.axes,
        lengths=state.lengths,
        firm=firm,
        basis=jnp.where(firm & definite, basis @ jnp.linalg.cholesky(inverse + jnp.diag(~firm)), 0),
        covariance=jnp.where(definite, basis @ inverse @ basis.T, np.nan),
        stationary=definite & (decrement <= rounding.small_decrement(grain)) & ~released.any(),
        grain=rounding.grain(state.x, origin, jnp.where(held, 0, jnp.diag(plain.curvature))),
        steps=state.steps,
    )


def _expand(objective: Objective, x: Array, basis: Array) -> Local:
    """Columns of zeros stand for held coordinates, whose derivatives may be anything."""
    value, score, curvature = objective.expand_along(x, basis)
    used = jnp.any(basis != 0, axis=0)
    return Local(value, jnp.where(used, score, 0), jnp.where(used[:, None] & used, curvature, 0))


def _iterate(
    objective: Objective, end: Maximum, box: Box, unit: Array, grain: Array, budget: Array
) -> _State:
    eps = jnp.finfo(unit.dtype).eps

    def advance(state: _State) -> _State:
        first = state.steps < 0
        reach = jnp.min(
            jnp.where(state.newton == 0, 1, box.room(state.x, state.newton) / jnp.abs(state.newton))
        )
        x = box.clip(state.x + jnp.minimum(state.stride, reach) * state.newton)
        local = _expand(objective, x, unit[:, None] * state.axes * state.lengths)
        finite = jnp.isfinite(local.value + local.score.sum() + local.curvature.sum())
        safe = choose(
            finite, local, Local(local.value, jnp.zeros_like(x), jnp.eye(len(x), dtype=x.dtype))
        )
        axes, lengths, newton, decrement = _refine(state, safe, unit)

        rise = local.value - state.value
        closer = (state.decrement < 0.1) & (decrement < state.decrement / 2) & (rise > -1e-3)
        accept = finite & (first | closer | (rise >= -rounding.noise(state.value, grain)))
        settled = jnp.all(jnp.abs(lengths - state.lengths) <= 0.1 * lengths + 1e-3)
        # Once the decrement is small and no longer falls, what is left of it is noise.
        stagnant = settled & (decrement < 1e-2) & (decrement > 0.9 * state.decrement)
        setbacks = state.setbacks + (~accept | stagnant)
        arrived = accept & settled & (decrement <= jnp.maximum(eps**0.6, grain))
        moved = _State(
            x, local.value, axes, lengths, newton, decrement, jnp.minimum(2 * state.stride, 1),
            setbacks, arrived, state.steps,
        )  # fmt: skip
        state = choose(accept, moved, state._replace(stride=state.stride / 8))
        done = arrived | (setbacks >= 6) | (first & ~finite)
        return state._replace(setbacks=setbacks, done=done, steps=state.steps + 1)

    one, count = jnp.ones((), unit.dtype), jnp.zeros((), np.int32)
    axes = jnp.eye(len(unit), dtype=unit.dtype)
    start = _State(
        end.x, end.value, axes, one * (unit > 0), jnp.zeros_like(unit), one * np.inf, one,
        count, count > 0, count - 1,
    )  # fmt: skip
    return lax.while_loop(lambda s: ~s.done & (s.steps < jnp.maximum(budget, 0)), advance, start)


def _refine(state: _State, local: Local, unit: Array) -> tuple[Array, Array, Array, Array]:
    """Better axes and lengths, the Newton step and its decrement, from the old axes."""
    eps = jnp.finfo(unit.dtype).eps
    longest = eps**-0.75  # beyond this length, rounding alone would give an axis its curvature
    eigenvalues, vectors = jnp.linalg.eigh(local.curvature)
    noise = eps * jnp.maximum(jnp.abs(eigenvalues).max(), 1)
    stretch = lax.rsqrt(jnp.maximum(jnp.abs(eigenvalues), noise))
    basis = (state.axes * state.lengths) @ vectors * stretch
    norms = jnp.linalg.norm(basis, axis=0)
    usable = (jnp.abs(eigenvalues) > 100 * noise) & (norms < longest)
    score = jnp.where(usable, stretch * (vectors.T @ local.score), 0)

    free = unit > 0
    capped = jnp.where(free[:, None], basis, 0) * jnp.minimum(1, longest / norms)
    axes, lengths, _ = jnp.linalg.svd(capped)
    real = np.arange(len(unit), dtype=np.int32) < free.sum(dtype=np.int32)
    axes = jnp.where(free[:, None] & real, axes, 0)
    lengths = jnp.where(real, jnp.clip(lengths, 1e-3, longest), 0)
    return axes, lengths, unit * (basis @ score), jnp.linalg.norm(score)
