"""The asymptotic CLs limit under a transform, with exact derivatives.

Newton's method finds the five expected limits and the observed one together, in the caller's
program. The implicit function theorem then gives their derivatives.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import driver, evaluate
from jaxmle.engine.compile import Executables
from jaxmle.engine.executor import Executor
from jaxmle.engine.implicit_diff import (
    implicit_diff,
    is_smooth,
    stop_gradient_unless,
    with_tangent_of,
)
from jaxmle.engine.kernels import Inputs
from jaxmle.engine.problem import Problem
from jaxmle.engine.traced_executor import on_host, outcome_of, outcome_rows
from jaxmle.inference import asymptotic_cls
from jaxmle.inference.profiler import has_height, scales_of
from jaxmle.inference.strength import BANDS, VANISHING
from jaxmle.solver.arrays import lenient_promotion, select, take
from jaxmle.solver.maximise import Outcome
from jaxmle.solver.records import Bounds, SolverOptions
from jaxmle.solver.solution import Solution, row_length

MOST_ROUNDS = 60
LIMITS = len(BANDS) + 1  # the expected ones, and then the observed
IS_EXPECTED = np.arange(LIMITS) < len(BANDS)
LEAP = 4.0  # the most that one round multiplies a strength by


class _Sample(NamedTuple):
    """The data or the Asimov data, as a function of the strength at `position`."""

    executables: Executables
    options: SolverOptions
    position: int
    inputs: Inputs
    bounds: Bounds

    def boxes(self, strengths: Array) -> Bounds:
        """The bounds of a fit at each strength. NaN leaves the strength free."""
        pinned = (np.arange(len(self.bounds.lower)) == self.position) & ~jnp.isnan(strengths)[
            :, None
        ]
        return Bounds(*(jnp.where(pinned, strengths[:, None], end) for end in self.bounds))

    def solve(self, strengths: Array, starts: Array) -> Outcome:
        """Those fits, without derivatives."""
        count, size, box = len(strengths), starts.shape[-1], self.boxes(strengths)
        options, length = self.options, row_length(size) + size**2

        def task(executor: Executor, rows: np.ndarray) -> np.ndarray:
            x0, *ends = np.split(rows.reshape(-1, 3 * size), 3, axis=1)
            fits = np.arange(len(x0)) // count
            found = driver.solve_lanes(executor, fits, x0, Bounds(*ends), options, True)
            return outcome_rows(found).reshape(len(rows), -1)

        rows = jnp.concatenate([box.clip(starts), *box], axis=1).reshape(1, -1)
        per_fit = (False,) * len(self.inputs)
        found = on_host(self.executables, per_fit, task, self.inputs, rows, count * length, count)
        return outcome_of(found.reshape(count, length), size)

    def differentiable(self, strengths: Array, outcomes: Outcome) -> Solution:
        """Their solutions, with derivatives in the inputs, the bounds and the strengths."""
        one = functools.partial(implicit_diff, self.executables.plain, "hessian", self.inputs)
        return jax.vmap(one)(outcomes, self.boxes(strengths))


class _Search(NamedTuple):
    """Each limit lies between `low` and `high`. The fits are those at `strengths`."""

    rounds: Array
    strengths: Array
    proposed: Array
    low: Array
    high: Array
    done: Array
    data: Outcome  # at the observed limit
    asimov: Outcome  # at every limit, and then free


def differentiable_limits(
    problem: Problem, solution: Solution, index: int, cl: float
) -> tuple[Array, Array]:
    """The observed limit and the expected ones. What a plain call would refuse is NaN."""
    options = driver.default_options(problem, warm=True)._replace(attempts=1)
    with lenient_promotion():
        lower, upper = (jnp.asarray(end, float) for end in (problem.lower, problem.upper))
        usable = solution.at_top & (lower[index] <= 0) & (upper[index] > 0)
        bounds = Bounds(lower.at[index].set(0), upper)
        fits = problem.executables.nested(_without_signal, options, index)
        top, background = fits(problem.inputs, bounds, jnp.asarray(solution.x, float))
        arrays = problem.executables.nested(_distributions)(problem.inputs, background)
        asimov = asymptotic_cls.asimov_problem(problem, lax.stop_gradient(background), arrays)
        search = asimov.executables.nested(_limits, problem.executables, options, index, cl)
        limits = search(asimov.inputs, problem.inputs, bounds, top, background, usable)
    return limits[-1], limits[:-1]


def _distributions(executables: Executables, inputs: Inputs, x: Array) -> list[list[Array]]:
    return evaluate.with_objective(executables.plain, asymptotic_cls.distributions, inputs, x)


def _without_signal(
    executables: Executables,
    options: SolverOptions,
    index: int,
    inputs: Inputs,
    bounds: Bounds,
    x: Array,
) -> tuple[Solution, Array]:
    """The best fit whose strength is not negative, and the best parameters with no signal."""
    data = _Sample(executables, options, index, inputs, bounds)
    x = lax.stop_gradient(x)
    strengths = jnp.array([np.nan, 0, VANISHING * jnp.abs(x[index])])
    outcomes = data.solve(strengths, x)
    found = data.differentiable(strengths, outcomes)
    good = has_height(found)
    point = jnp.where(good[1], found.x[1], jnp.where(good[2], found.x[2], np.nan))
    return found.take(0), point.at[index].set(0)


def _limits(
    asimov_executables: Executables,
    executables: Executables,
    options: SolverOptions,
    index: int,
    cl: float,
    asimov_inputs: Inputs,
    inputs: Inputs,
    bounds: Bounds,
    top: Solution,
    background: Array,
    usable: Array,
) -> Array:
    data = _Sample(executables, options, index, inputs, bounds)
    asimov = _Sample(asimov_executables, options, index, asimov_inputs, bounds)
    usable &= has_height(top) & jnp.isfinite(background).all()
    end = _search(_cut(data, False), _cut(asimov, False), cl, *lax.stop_gradient((top, background)))
    fits = end.data.solution, end.asimov.solution
    usable &= end.done.all() & has_height(fits[0]).all() & has_height(fits[1]).all()
    smooth = usable & is_smooth(top) & is_smooth(fits[0]).all() & is_smooth(fits[1]).all()
    data, asimov, top = _cut(data, smooth), _cut(asimov, smooth), stop_gradient_unless(smooth, top)

    def excess(strengths: Array) -> Array:
        seen = data.differentiable(strengths[-1:], end.data).loglik
        usual = asimov.differentiable(jnp.append(strengths, np.nan), end.asimov).loglik
        found = _excess(strengths, top, seen, usual, index, cl)
        return jnp.where(smooth, found, strengths)

    def divide(linear: Callable[[Array], Array], right: Array) -> Array:
        return right / linear(jnp.ones_like(right))

    limits = lax.custom_root(excess, end.strengths, lambda _, x: x, divide)
    return with_tangent_of(jnp.where(usable, end.proposed, np.nan), limits)


def _cut(sample: _Sample, passes: Array | bool) -> _Sample:
    inputs, bounds = stop_gradient_unless(jnp.asarray(passes), (sample.inputs, sample.bounds))
    return sample._replace(inputs=inputs, bounds=bounds)


def _excess(
    strengths: Array, top: Solution, seen: Array, usual: Array, index: int, cl: float
) -> Array:
    """How far each strength is beyond its limit, from W of the data and of the Asimov data."""
    roots = _root(usual[-1] - usual[:-1])
    observed = _root(jnp.where(strengths[-1] > top.x[index], top.loglik - seen[0], 0))
    # This root of the logarithm is nearly linear in the strength, as the others are.
    beyond = _root(-asymptotic_cls.log_cls(observed, roots[-1])) - np.sqrt(-2 * np.log(1 - cl))
    return jnp.append(roots[:-1] - asymptotic_cls.expected_roots(cl), beyond).astype(roots.dtype)


def _root(drop: Array) -> Array:
    return jnp.where(drop > 0, jnp.sqrt(2 * jnp.where(drop > 0, drop, 1)), 0)


def _search(data: _Sample, asimov: _Sample, cl: float, top: Solution, background: Array) -> _Search:
    index, highest = data.position, data.bounds.upper[data.position]
    close = 3 * float(jnp.finfo(top.x.dtype).eps) ** 0.5

    def advance(state: _Search) -> _Search:
        at = jnp.where(state.done, state.strengths, state.proposed)
        seen = data.solve(at[-1:], _starts(state.data, top.x))
        usual = asimov.solve(jnp.append(at, np.nan), _starts(state.asimov, background))
        ours, theirs = seen.solution, usual.solution

        def excess(step: Array) -> Array:
            moved = theirs.loglik + jnp.append(theirs.score[:-1, index] * step, 0)
            return _excess(at, top, ours.loglik + ours.score[:, index] * step, moved, index, cl)

        zero = jnp.zeros((), at.dtype)
        value, slope = jax.jvp(excess, (zero,), (zero + 1,))
        # A strength that is so large that W is not finite is excluded.
        finite = jnp.isfinite(theirs.loglik[:-1]) & (jnp.isfinite(ours.loglik) | IS_EXPECTED)
        below = finite & (value < 0)
        low, high = jnp.where(below, at, state.low), jnp.where(below, state.high, at)
        newton = jnp.where(finite & (slope > 0), at - value / slope, np.nan)
        settled = jnp.abs(newton - at) <= close * at
        done = settled | (high - low <= close * low)
        inside = settled | ((low < newton) & (newton < jnp.minimum(high, LEAP * at)))
        between = jnp.where(low > 0, jnp.minimum(jnp.sqrt(low * high), LEAP * low), high / LEAP)
        proposed = jnp.minimum(jnp.where(inside, newton, between), highest)
        # A limit beyond the bound, or one without its fits, ends the search at once.
        hopeless = (low >= highest).any() | ~jnp.isfinite(theirs.loglik[-1])
        rounds = jnp.where(hopeless, MOST_ROUNDS, state.rounds + 1)
        return _Search(rounds, at, proposed, low, high, done & ~hopeless, seen, usual)

    scale = scales_of(top)[index]
    guesses = jnp.append(asymptotic_cls.expected_roots(cl) * scale, top.x[index] + 2 * scale)
    guesses = jnp.minimum(guesses, highest).astype(top.x.dtype)
    size, nothing = len(top.x), jnp.zeros_like(guesses)
    blank = outcome_of(jnp.full((LIMITS + 1, row_length(size) + size**2), np.nan, float), size)
    ends = nothing, nothing + np.inf, nothing > 0
    start = _Search(jnp.int32(0), guesses, guesses, *ends, take(blank, slice(1)), blank)
    return lax.while_loop(lambda s: ~s.done.all() & (s.rounds < MOST_ROUNDS), advance, start)


def _starts(last: Outcome, otherwise: Array) -> Array:
    return select(jnp.isfinite(last.solution.loglik)[:, None], last.solution.x, otherwise)
