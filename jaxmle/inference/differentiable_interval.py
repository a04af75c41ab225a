"""Profile-likelihood intervals under a transform, with exact derivatives.

The usual search finds the ends. The implicit function theorem then gives their derivatives.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.engine import driver
from jaxmle.engine.compile import Executables
from jaxmle.engine.executor import Executor
from jaxmle.engine.implicit_diff import (
    implicit_diff,
    is_smooth,
    stop_gradient_unless,
    with_tangent_of,
)
from jaxmle.engine.kernels import Inputs, PerFit
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.traced_executor import each_fit, for_all_fits, on_host, outcome_of, outcome_rows
from jaxmle.inference.function_interval import follows_function
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.quantity import Quantity
from jaxmle.model.binding import Signature
from jaxmle.solver.arrays import diagonals, select
from jaxmle.solver.linalg import inverse_of
from jaxmle.solver.maximise import Outcome
from jaxmle.solver.records import Bounds
from jaxmle.solver.solution import Solution, from_rows, row_length, to_rows

_NO_MODEL = Signature(lambda: None)  # the search needs only the settings' numbers


def differentiable_ends(
    problem: Problem, solution: Solution, quantity: Quantity, drop: float
) -> Array:
    """Shaped (parameters, 2), after the axis of fits if there is one."""
    settings = problem.settings._replace(model=_NO_MODEL, optimizer=None)
    drops = jnp.full(solution.status.shape, drop, settings.dtype)
    return for_all_fits(problem, _ends, (settings, quantity), solution, drops)


def _ends(
    executables: Executables,
    per_fit: PerFit,
    settings: Settings,
    quantity: Quantity,
    inputs: Inputs,
    x0: Array,
    bounds: Bounds,
    top: Solution,
    drops: Array,
) -> Array:
    (count, size), indices = x0.shape, quantity.indices
    ends, held = 2 * len(indices), quantity.held(size)
    moves = np.eye(size, dtype=bool)[np.repeat(indices, 2)]
    length = 1 + row_length(size) + size**2
    if not count:
        return jnp.zeros((0, len(indices), 2), x0.dtype)

    def search(executor: Executor, rows: np.ndarray) -> np.ndarray:
        """For each end, its value and the outcome of a fit that is pinned there."""
        drop, lower, upper, solved = np.split(rows, [1, 1 + size, 1 + 2 * size], axis=1)
        problem = Problem(settings, executables, (), per_fit, {}, lower, lower, upper, len(rows))
        profiler = Profiler(problem, from_rows(solved, size), executor)
        found, points = quantity.ends_and_points(profiler, drop)
        found, pinned = found.reshape(-1, 1), np.tile(moves | held, (len(rows), 1))
        starts = points.reshape(-1, size)
        options = driver.default_options(problem, warm=True)._replace(attempts=1)
        outcome = profiler.solve(
            np.where(np.isfinite(found), starts, np.nan),
            pinned,
            np.arange(len(found)) // ends,
            options,
        )
        return np.hstack([found, outcome_rows(outcome)]).reshape(len(rows), -1)

    rows = jnp.column_stack([drops, *bounds, to_rows(top)])
    found = on_host(executables, per_fit, search, inputs, rows, ends * length, ends)
    corrected = executables.likelihood.is_pseudo and settings.covariance == "sandwich"

    def of_fit(inputs: Inputs, bounds: Bounds, top: Solution, drop: Array, found: Array) -> Array:
        one = functools.partial(_end, executables, inputs, bounds, top, held)
        drops = drop * (_variance_ratios(top) if corrected else jnp.ones(size, drop.dtype))
        return lax.map(lambda arrays: one(*arrays), (moves, drops[moves.argmax(1)], found))

    found = each_fit(of_fit, per_fit, inputs, bounds, top, drops, found.reshape(count, ends, -1))
    return found.reshape(count, -1, 2)


def _variance_ratios(top: Solution) -> Array:
    """The sandwich's variances over the Hessian's, which is how weights scale the drop."""
    known = top.errors > 0
    plain = diagonals(inverse_of(-top.hessian, ~known)[0])
    return jnp.where(known, diagonals(top.covariance), 1) / jnp.where(known, plain, 1)


def _end(
    executables: Executables,
    inputs: Inputs,
    bounds: Bounds,
    top: Solution,
    held: np.ndarray,
    moves: Array,
    drop: Array,
    row: Array,
) -> Array:
    """An end that is a crossing moves with the profile, and one that is a bound with that."""
    end, there = row[0], outcome_of(row[1:], len(moves))
    lower, upper = (jnp.where(moves, bound, 0).sum() for bound in bounds)
    on_bound = (end == lower) | (end == upper)
    crossed = is_smooth(top) & is_smooth(there.solution) & ~on_bound
    inputs, others, height, drop = stop_gradient_unless(crossed, (inputs, bounds, top.loglik, drop))
    # Where there is no crossing, the maximum stands in, so that nothing below is NaN.
    best = lax.stop_gradient(Outcome(top, top.basis))
    there = select(crossed, there, best)
    others = Bounds(*(jnp.where(held, there.solution.x, bound) for bound in others))
    pinned_at = jnp.where(moves & crossed, there.solution.x, 0).sum()

    def fit_at(place: Array) -> Solution:
        pinned = Bounds(*(jnp.where(moves, place, bound) for bound in others))
        return implicit_diff(executables.plain, "hessian", inputs, there, pinned)

    def shortfall(place: Array) -> Array:
        return jnp.where(crossed, height - fit_at(place).loglik - drop, place)

    def divide(linear: Callable[[Array], Array], right: Array) -> Array:
        return right / linear(jnp.ones_like(right))

    crossing = lax.custom_root(shortfall, pinned_at, lambda _, x: x, divide)
    if held.any():
        crossing = follows_function(crossing, end, fit_at(crossing))
    bound = jnp.where(end == lower, lower, jnp.where(end == upper, upper, 0))
    return with_tangent_of(end, jnp.where(crossed, crossing, bound))
