"""The search of `nesting` as a JAX program, for every fit of a batch and under a transform."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.inference import nesting
from jaxmle.inference.profiler import scales_of
from jaxmle.model.parameters import Layout
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, array_module, select
from jaxmle.solver.solution import Solution

MOST_GUESSES = 512
MOST_STEPS = 50  # of Gauss and Newton's method, which only halves the distance to a width of zero
NEAR = 1e-3  # in errors: a search that ends so near to a bound was heading for it

# The point, what its rows lack, the part of a step to take, whether it still moves, the steps.
Descent = tuple[Array, Array, Array, Array, Array]


class Given(NamedTuple):
    """What is known of one pair of fits, or with a leading axis, of each."""

    scalars: Numeric  # of the null, free or fixed
    height: Numeric  # the null's W
    best: Numeric  # the rest are the alternative's
    scales: Numeric
    lower: Numeric
    upper: Numeric

    @staticmethod
    def of(null: Record, top: Solution, problem: Problem) -> Given:
        xp = array_module(top.x, problem.lower, problem.upper)
        ends = (xp.broadcast_to(end, top.x.shape) for end in (problem.lower, problem.upper))
        parts = nesting.scalars_of(null), null.solution.loglik, top.x, scales_of(top), *ends
        return Given(*(part.astype(top.x.dtype) for part in parts))


class Place(NamedTuple):
    """What decides how a ratio is judged."""

    found: Numeric
    on_bound: Numeric  # the number of parameters that can leave the null in one direction only
    flat: Numeric  # whether the null leaves a parameter without effect


@dataclasses.dataclass(frozen=True)
class ByValues:
    """Try the null's own values in the alternative, until one guess has the null's W."""

    guesses: tuple[nesting.Guess, ...]

    @staticmethod
    def between(null: Layout, alternative: Layout) -> ByValues:
        both = (nesting.guesses(null, null.names, alternative, far) for far in (False, True))
        return ByValues(tuple(itertools.islice(itertools.chain(*both), MOST_GUESSES)))

    def __call__(self, objective: Objective, *arrays: Array) -> Place:
        given = Given(*arrays)
        if not self.guesses:
            return Place(jnp.array(False), jnp.int32(0), jnp.array(False))
        sources, held = map(np.array, zip(*self.guesses, strict=True))
        points = nesting.pool(given.scalars, given.best, given.lower, given.upper)[sources]

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return state[0] + 1, _is_null(objective, given, points[state[0] + 1])

        last, found = lax.while_loop(
            lambda state: ~state[1] & (state[0] + 1 < len(points)),
            attempt,
            (jnp.int32(-1), jnp.array(False)),
        )
        candidates = np.flatnonzero(held.any(axis=0))
        return _place(objective, given, found, points[last], jnp.asarray(held)[last], candidates)


@dataclasses.dataclass(frozen=True)
class Targets:
    """The null's log-densities, and their derivatives in its parameters."""

    rows: nesting.Rows

    def __call__(self, objective: Objective, x: Array) -> tuple[Array, Array]:
        return self.rows(objective, x), nesting.Slopes(self.rows)(objective, x)


@dataclasses.dataclass(frozen=True)
class ByRows:
    """Match the null's log-densities by least squares, for any other parametrisation."""

    rows: nesting.Rows

    def __call__(self, objective: Objective, target: Array, theirs: Array, *arrays: Array) -> Place:
        given, rows = Given(*arrays), functools.partial(self.rows, objective)
        # So few rows could be matched by chance, which only a single fit's search can rule out.
        if rows(given.best).shape != target.shape or len(target) <= len(given.best):
            return ByValues(())(objective, *arrays)

        def slopes(point: Array) -> Array:
            found = nesting.Slopes(self.rows)(objective, point)
            return jnp.where(jnp.isfinite(found), found, 0) * given.scales

        def step(state: Descent) -> Descent:
            point, gap, stride, _, count = state
            ours = slopes(point)
            uphill = gap @ ours
            blocked = jnp.where(uphill > 0, point >= given.upper, point <= given.lower)
            move = stride * jnp.linalg.lstsq(jnp.where(blocked, 0, ours), gap)[0]
            trial = jnp.clip(point + given.scales * move, given.lower, given.upper)
            new = target - rows(trial)
            kept = select(new @ new < gap @ gap, (trial, new, one), (point, gap, stride / 4))
            return *kept, jnp.abs(move).max() > eps**0.5, count + 1

        eps, one = float(jnp.finfo(target.dtype).eps), jnp.ones((), target.dtype)
        start = given.best, target - rows(given.best), one, jnp.array(True), jnp.int32(0)
        point, gap, *_ = lax.while_loop(lambda s: s[3] & (s[4] < MOST_STEPS), step, start)
        follows, held = nesting.followed(slopes(point), theirs)
        found = nesting.rows_match(gap, target) & follows & _is_null(objective, given, point)
        for end in (jnp.zeros_like(point), given.lower, given.upper):
            point = jnp.where(held & (jnp.abs(point - end) < NEAR * given.scales), end, point)
        return _place(objective, given, found, point, held, np.arange(len(point)))


def _is_null(objective: Objective, given: Given, point: Array) -> Array:
    allowed = nesting.is_allowed(point, given.lower, given.upper)
    value = objective.value(jnp.where(allowed, point, given.best))
    return allowed & nesting.same_height(value, given.height, point.dtype)


def _place(
    objective: Objective, given: Given, found: Array, point: Array, held: Array, tried: np.ndarray
) -> Place:
    """`tried` are the positions of all the parameters that may be held."""
    box = given.lower, given.upper
    heights = lax.map(objective.value, nesting.probes(point, given.best, given.scales, box, tried))
    null = nesting.described(objective.likelihood, point, held, box, tried, heights)
    return Place(found, null.on_bound.sum(dtype=np.int32), null.flat.any())
