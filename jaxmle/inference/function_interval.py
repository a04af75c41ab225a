"""The interval of a function f: the range that f takes where W is within a drop of its maximum.

The problem gets two more parameters, a level t and a stiffness k, and the term -(k (f - t))² / 2,
which ties f to t. With both pinned, whatever maximises the sum lies on the profile of f, so the
usual search along t finds the ends.

One stiffness suits f only while its scale stays about the same. Where it does not, as when a
probability nears 0, the search goes on in stages, each tied anew at the point of the last. An end
is always a value that f takes, so any monotone transform of f gives the mapped interval.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.distributions import Normal
from jaxmle.distributions.special import HALF_LOG_2PI
from jaxmle.engine import precision
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.inference import derived
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.root_search import Searches, find_crossings
from jaxmle.model.terms import observe
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion
from jaxmle.solver.solution import Solution

NAME, _STIFFNESS_NAME = "the function", "the stiffness"
LEVEL, STIFFNESS = -2, -1  # their places among the parameters: last, and by name
WIDTH = 3e-3  # 1 / k, in errors of f. A narrower tie would make the fits ill-conditioned.
# An end within `LAST_STEP` errors is reached along the tangent. Within `CLOSE` it needs no further
# stage, and the tie no longer shows in its derivatives.
LAST_STEP, CLOSE = 1e-3, 5e-5
# If the error of f has grown so many times in a stage, its fits were too ill-conditioned to trust.
# The next stage then sets out this many errors back.
TOO_STIFF, STEP_BACK = 100, 0.05
# A function may be singular on a bound, as a root or a logarithm is. So the search sets out this
# many errors inside of one, and stays this many roundings of an error away from it.
SET_OUT, KEEP_OFF = 1e-3, 8
# A stage that lowers W by less than this, and adds less than this share to the distance that f has
# come, has met the end of the range of f.
STALLED = 1e-7
LEVELLED = 1e-3  # a fall of W, while that distance grows e-fold, that leaves an interval open
MOST_STAGES = 40  # each changes the scale of f a hundredfold or more


def tied_problem(problem: Problem, x: Numeric, function: derived.Function) -> Problem:
    """The problem with a level and a stiffness as its last parameters, and the tie as a term."""
    call = derived.bound_by_name(function, problem.layout)

    def tied(terms: Terms, arguments: dict[str, Numeric]) -> Terms:
        gap = arguments[_STIFFNESS_NAME] * (call(arguments) - arguments[NAME])
        return terms | {NAME: observe(0, Normal(gap, 1))}

    added = {NAME: 0.0, _STIFFNESS_NAME: 1.0}
    wider = derive_problem(problem, x, tied, parameters=added, covariance="hessian")
    return wider.with_covariance(problem.settings.covariance)


def tied_solution(record: Record, function: derived.Function) -> Solution:
    """The maximum of `tied_problem`, which follows from that of the fit without any solving."""
    record = dataclasses.replace(record, bias=None)
    value, slopes = derived.linearise(record, function)
    if value.shape != record.shape:
        shape = value.shape[len(record.shape) :]
        raise ValueError(f"interval() needs a function that returns one number; got shape {shape}.")
    top = record.solution
    if not precision.under_transform():
        top, value, slopes = jax.tree.map(np.asarray, (top, value, slopes))
    with lenient_promotion(), np.errstate(all="ignore"):
        return _extended(top, value, slopes[..., 0, :])


def _extended(top: Solution, value: Numeric, slopes: Numeric) -> Solution:
    xp = array_module(top.x, value, slopes)
    zero = xp.zeros(value.shape, top.x.dtype)

    def longer(vector: Numeric, level: Numeric = zero, stiffness: Numeric = zero) -> Numeric:
        more = xp.stack([level, stiffness], axis=-1)
        return xp.concatenate([vector, more.astype(vector.dtype)], axis=-1)

    def wider(matrix: Numeric) -> Numeric:
        return xp.pad(matrix, [(0, 0)] * value.ndim + [(0, 2)] * 2)

    def outer(a: Numeric, b: Numeric) -> Numeric:
        return a[..., None] * b[..., None, :]

    slopes = xp.where(xp.isfinite(slopes), slopes, 0)
    spread = (xp.nan_to_num(top.covariance) * slopes[..., None, :]).sum(axis=-1)
    variance = (spread * slopes).sum(axis=-1)
    # The tie is narrow by the curvature of W, which weights may put far from the covariance.
    bend = -(xp.nan_to_num(top.hessian) * outer(spread, spread)).sum(axis=(-2, -1))
    known = (bend > 0) & (variance > 0)
    stiffness = xp.sqrt(xp.where(known, bend, 1)) / xp.where(known, WIDTH * variance, 1)
    gap, level = stiffness[..., None] * longer(slopes, zero - 1), longer(0 * slopes, zero + 1)
    column = longer(spread, (variance + stiffness**-2) / 2)
    return top._replace(
        loglik=top.loglik - HALF_LOG_2PI,
        x=longer(top.x, value, stiffness),
        score=longer(top.score),
        direction=longer(top.direction),
        held=longer(top.held, zero, zero + 1),
        hessian=wider(top.hessian) - outer(gap, gap),
        covariance=wider(top.covariance) + outer(column, level) + outer(level, column),
    )


def follows_function(level: Numeric, end: Numeric, pinned: Solution) -> Numeric:
    """The `end` as a mean of the level and of f at a fit pinned there, for its derivatives."""
    gap = pinned.score[LEVEL] / jax.lax.stop_gradient(pinned.x[STIFFNESS]) ** 2
    share = jnp.clip(jnp.nan_to_num((end - level) / gap), 0, 1)
    return level + jax.lax.stop_gradient(share) * gap


class _Local(NamedTuple):
    """The function and W to first order about some points, one row for each."""

    value: np.ndarray
    error: np.ndarray
    tangent: np.ndarray  # how the parameters follow the level
    height: np.ndarray  # W, without the tie
    slope: np.ndarray  # how fast W changes along the tangent


class _Stage(NamedTuple):
    """Where some searches have got to, one row for each."""

    ends: np.ndarray
    points: np.ndarray
    is_progress: np.ndarray
    goes_on: np.ndarray


@np.errstate(all="ignore")
def ends_and_points(profiler: Profiler, drop: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends, (fits, 1, 2), and for each the last point of the tied problem that was fitted."""
    (count, size), top, scales = profiler.top.x.shape, profiler.top, profiler.scales()
    bounds = profiler.problem.lower, profiler.problem.upper
    lower, upper = (np.broadcast_to(np.asarray(end), top.x.shape) for end in bounds)
    margin = KEEP_OFF * np.finfo(top.x.dtype).eps * (scales + np.abs(top.x))
    margin[:, LEVEL:] = 0
    profiler.lower, profiler.upper = lower + margin, upper - margin
    inside = np.minimum(SET_OUT * scales, (upper - lower) / 2)
    starts = np.where(top.held, np.clip(top.x, lower + inside, upper - inside), top.x)

    fits, signs = np.arange(count).repeat(2), np.tile([-1.0, 1.0], count)
    floors = (top.loglik - np.ravel(drop) * profiler.inflation[:, LEVEL])[fits]
    ends, points = np.full(2 * count, np.nan), starts[fits].astype(top.x.dtype)
    live = np.flatnonzero(profiler.usable[fits] & ~np.isnan(points[:, LEVEL]))
    origins = np.zeros(2 * count)
    for stage in range(MOST_STAGES):
        if not len(live):
            break
        start = _linearised(profiler, fits[live], points[live])
        if not stage:
            origins[live] = start.value
        own = (array[live] for array in (fits, signs, points, floors, origins))
        found = _stage(profiler, start, *own)
        # A later stage that fails, or falls back across a pole of f, leaves the earlier answer.
        kept = found.is_progress | (stage == 0)
        live = live[kept]
        ends[live], points[live] = found.ends[kept], found.points[kept]
        live = live[found.goes_on[kept]]

    on_bound = np.where(points <= (lower + 2 * margin)[fits], lower[fits], points)
    on_bound = np.where(points >= (upper - 2 * margin)[fits], upper[fits], on_bound)
    if len(rows := np.flatnonzero(np.any(on_bound != points, axis=1) & np.isfinite(ends))):
        sizes = _size_of_function(profiler, fits[rows], on_bound[rows])
        ends[rows] = np.where(np.isnan(sizes), ends[rows], np.copysign(sizes, ends[rows]) + 0.0)
    return ends.reshape(count, 1, 2), points.reshape(count, 1, 2, size)


def _stage(
    profiler: Profiler,
    start: _Local,
    fits: np.ndarray,
    signs: np.ndarray,
    points: np.ndarray,
    floors: np.ndarray,
    origins: np.ndarray,
) -> _Stage:
    """Tie the function at some points, and search from there until W has fallen to `floors`."""
    (count, size), root = points.shape, np.sqrt(profiler.strength[fits])
    # Where the function is flat, any scale will do to set out with.
    scale = np.where(start.error > 0, start.error, 1e-3 * np.abs(start.value) + 1e-6)
    x = _with_tie(points, start.value, 1 / (WIDTH * scale * root))
    pinned = np.broadcast_to(np.arange(size) >= size + LEVEL, x.shape)
    moving, drops = np.full(count, size + LEVEL), np.maximum(start.height - floors, 1e-12)
    searches = Searches(fits, x, start.height, pinned, moving, signs, drops, scale, start.tangent)
    levels, x = find_crossings(profiler, searches)
    crossed = np.isfinite(levels)
    x[crossed, LEVEL] = levels[crossed]
    there = profiler.maximise(x, pinned, fits)
    x = np.where(np.isfinite(there.value[:, None]), there.x, x).astype(points.dtype)
    end = _linearised(profiler, fits, x)

    # The tie has taken a part of the drop, which puts the true end halfway from f to t.
    step = (x[:, LEVEL] - end.value) / 2
    is_near = crossed & (np.abs(step) <= LAST_STEP * end.error)
    last = x + np.where(is_near, step, 0)[:, None] * end.tangent
    last = np.clip(last, profiler.lower[fits], profiler.upper[fits]).astype(x.dtype)
    ends = np.where(crossed, _linearised(profiler, fits, last).value, levels)

    distance, moved = np.abs(end.value - origins), signs * (end.value - start.value)
    is_moving = (start.height - end.height > STALLED) | (moved > STALLED * distance)
    has_not_begun = profiler.top.loglik[fits] - end.height < LEVELLED
    is_falling = (end.slope * distance > LEVELLED) | has_not_begun
    is_down = crossed & (end.height - floors < LEVELLED)
    is_done = is_down & (np.abs(step) <= CLOSE * end.error)
    is_stiff = is_down & (end.error > TOO_STIFF * scale)
    has_room = end.error > np.finfo(x.dtype).tiny ** (1 / 3)  # so that k² cannot overflow
    goes_on = np.where(crossed, ~is_done & is_moving, is_falling) & has_room & (end.height > floors)
    goes_on |= is_stiff
    x = x - np.where(is_stiff, STEP_BACK * signs * end.error, 0)[:, None] * end.tangent
    x = np.clip(x, profiler.lower[fits], profiler.upper[fits])
    return _Stage(ends, x, (moved >= 0) & ~np.isnan(levels), goes_on)


def _with_tie(points: np.ndarray, level: Numeric, stiffness: Numeric) -> np.ndarray:
    x = points.copy()
    x[:, LEVEL], x[:, STIFFNESS] = level, stiffness
    return x


def _linearised(profiler: Profiler, fits: np.ndarray, points: np.ndarray) -> _Local:
    """With t = 0 and k = 1, the derivatives of the tie in t are the function and its slopes."""
    tied, untied = (profiler.executor.expand(fits, _with_tie(points, 0, k)) for k in (1, 0))
    unit = tied.curvature[:, LEVEL, LEVEL]  # 1, unless weights have rescaled W
    value = tied.score[:, LEVEL] / unit
    slopes = np.nan_to_num(-tied.curvature[:, LEVEL, :LEVEL] / unit[:, None])

    # A parameter without an error still has a scale on which it can move.
    known = profiler.top.errors[fits, :LEVEL] > 0
    guesses = np.where(known, 0, profiler.scales()[fits, :LEVEL] ** 2)
    covariance = np.nan_to_num(profiler.top.covariance[fits, :LEVEL, :LEVEL])
    spread = np.einsum("fij,fj->fi", covariance, slopes) + guesses * slopes
    variance = np.sum(spread * slopes, axis=1, keepdims=True)
    tangent = np.pad(np.where(variance > 0, spread / variance, 0), [(0, 0), (0, 2)])
    factor = _units(profiler, fits) * profiler.strength[fits]
    slope = np.abs(np.sum(untied.score * tangent, axis=1)) * factor
    value = np.where(np.isfinite(value), value, points[:, LEVEL])
    return _Local(value, np.sqrt(variance[:, 0]), tangent, untied.value * factor, slope)


def _size_of_function(profiler: Profiler, fits: np.ndarray, points: np.ndarray) -> np.ndarray:
    """|f| without derivatives, which it may not have there: a very stiff tie to 0 swamps W."""
    stiffness = 2.0 ** (np.finfo(profiler.top.x.dtype).maxexp // 4)
    x = _with_tie(points, 0, stiffness).astype(profiler.top.x.dtype)
    tied = profiler.executor.values(fits, x)
    untied = np.nan_to_num(profiler.executor.values(fits, _with_tie(x, 0, 0)), neginf=-np.inf)
    return np.sqrt(2 * np.abs(untied - tied) * _units(profiler, fits)) / stiffness


def _units(profiler: Profiler, fits: np.ndarray) -> np.ndarray | float:
    return 1.0 if profiler.executor.units is None else profiler.executor.units[fits]
