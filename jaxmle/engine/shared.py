"""Solve a batch whose fits have some parameters in common.

The shared parameters are a small problem of their own, in whose model each fit climbs to its own
maximum from a nearby anchor. The anchors come from the ordinary solver, with the shared parameters
pinned. It also has the last word on each fit, and the two take turns until they agree.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.engine import driver, precision
from jaxmle.engine.build import build_problem, update_problem
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.ragged import Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.engine.shared_batch import ANCHORS, PILOT, SharedBatch, slopes_by_shared
from jaxmle.engine.solve import solve, solve_from
from jaxmle.model.data import Each
from jaxmle.model.parameters import is_part
from jaxmle.solver import tolerances
from jaxmle.solver.arrays import diagonals, pairs, put, take
from jaxmle.solver.maximise import RUNAWAY_GAIN
from jaxmle.solver.records import Bounds
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status
from jaxmle.warning import warn

MOST_ROUNDS, QUICK_ROUNDS, QUICK_STEPS = 8, 3, 25
SUSPECT_INFLATION = 1e4  # of a shared variance, by the fits' own parameters


def check_settings(settings: Settings, given: Sequence[Mapping[str, Any]]) -> None:
    """Refuse what `shared` cannot do. `given` is the start, the fixed values and their bounds."""
    if precision.under_transform():
        raise TypeError("`shared` cannot be used under jit, vmap or grad.")
    if settings.covariance != "hessian" or settings.dtype != np.float64:
        raise ValueError(
            "`shared` needs the default covariance and dtype, so it cannot be used with `weights`, "
            "`clusters` or float32."
        )
    for name, value in (item for part in given for item in part.items()):
        if any(isinstance(leaf, Each) for leaf in jax.tree.leaves(value)):
            raise ValueError(
                f"{name!r} is shared by all fits, so it cannot be marked with jm.each."
            )


def parts_of(names: tuple[str, ...], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries of `start`, `fixed` or `bounds` that are about the named parameters."""
    return {k: v for k, v in dict(given or {}).items() if any(is_part(str(k), n) for n in names)}


def solve_shared(
    source: Problem | Ragged,
    names: tuple[str, ...],
    start: Mapping[str, Any],
    fixed: Mapping[str, Any],
    bounds: Mapping[str, Any],
) -> tuple[Record, Problem]:
    """The record of the batch, and the problem of its `shared` record.

    `start`, `fixed` and `bounds` are those of the shared parameters, whose `names` these are.
    """
    batch = SharedBatch(source, names)
    ends = batch.pinned(batch.start)
    usable, steps, problem = _is_usable(ends), 0, None
    for turn in range(MOST_ROUNDS):
        is_pilot = not turn and int(np.count_nonzero(usable)) > 2 * PILOT
        if not usable.any():
            raise ValueError(
                f"None of the {len(usable):,} fits has a smooth maximum with the shared parameters "
                "held, so nothing determines those. Fit one of them with jm.fit to see why."
            )
        x = np.where(usable[:, None], ends.x, batch.start)
        data = {ANCHORS: batch.anchors(ends._replace(x=x), usable, is_pilot)}
        if problem is None:
            settings = Settings(batch.model(), "hessian", source.settings.max_steps, x.dtype)
            settings = settings._replace(progress=source.settings.progress)
            problem = build_problem(settings, data, start, fixed, bounds)
        else:
            problem = update_problem(problem, x[usable][0, batch.is_shared], data, None, None)
        outer = _solve_outer(problem, turn)
        steps += outer.steps
        if is_pilot and not outer.ok:
            continue
        x[:, batch.is_shared] = outer.x
        ends, before = batch.pinned(x), usable
        # An anchor may be impossible at the new shared values, where the user's start is not.
        if (lost := before & ~np.isfinite(ends.loglik)).any():
            put(ends, lost, take(batch.pinned_at(outer.x, batch.start, lost), lost))
        # In the end a fit that was left out stays out, so that the turns cannot cycle.
        usable = _is_usable(ends) & (before | (turn < 2))
        gap = abs(ends.loglik[usable].sum() - outer.loglik)
        slack = tolerances.SAME_HEIGHT + 1e-11 * abs(ends.loglik[usable]).sum()
        slack += RUNAWAY_GAIN * np.count_nonzero(usable & ~ends.ok)
        is_judged = outer.ok or turn >= QUICK_ROUNDS
        if is_judged and not is_pilot and np.array_equal(usable, before) and gap < slack:
            break
    else:
        outer = _failed(outer, Status.STALLED, Cause.PLAIN)
    assert problem is not None
    if (pull := _pull_of_the_rest(batch, ends, outer, usable)) > tolerances.NOTABLE_SHIFT:
        warn(
            f"{np.count_nonzero(~usable):,} fits have no smooth maximum and were left out, which "
            f"may bias the shared parameters by {pull:.2g} errors. Read their `message`; "
            "`bounds` often mend them."
        )
        outer = _failed(outer, Status.NOT_SMOOTH, Cause.EDGE)
    if (flat := _flat_direction(batch, ends, outer, usable)).any():
        outer = _failed(outer, Status.NOT_IDENTIFIED, Cause.PLAIN)._replace(direction=flat)
    whole = _with_shared(ends, outer, batch.is_shared, usable)
    record = merged(source, lambda fits, group: Record.of(group, whole.take(fits)))
    common = dataclasses.replace(
        Record.of(problem, outer._replace(steps=np.asarray(steps))),
        observations=np.sum(record.observations[usable]),
        maximised_out=int(np.count_nonzero(usable) * np.count_nonzero(~batch.is_shared)),
        notes=(_count(usable),),
    )
    return dataclasses.replace(record, shared=common, shared_names=names), problem


def _solve_outer(problem: Problem, turn: int) -> Solution:
    """Far from the anchors W may be rough, and moving those does more than examining it."""
    if turn >= QUICK_ROUNDS:
        return solve(problem, warm=True)
    options = driver.default_options(problem, warm=bool(turn))
    options = options._replace(max_steps=min(options.max_steps, QUICK_STEPS), attempts=0)
    bounds = Bounds(problem.lower, problem.upper)
    return solve_from(problem, problem.start[None], bounds, options).take((0, ...))


def _failed(outer: Solution, status: Status, cause: Cause) -> Solution:
    named = outer._replace(direction=np.ones_like(outer.x)).as_batch()
    return driver.with_failure(named, np.ones(1, bool), status, cause).take((0, ...))


def _is_usable(ends: Solution) -> np.ndarray:
    """On an edge, where a blank ends, a fit's score does not say how its maximum would move."""
    is_level = np.isin(ends.status, (Status.NOT_IDENTIFIED, Status.NO_MAXIMUM))
    return ends.ok | (is_level & (ends.cause == Cause.PLAIN.value))


def _pull_of_the_rest(
    batch: SharedBatch, ends: Solution, outer: Solution, usable: np.ndarray
) -> float:
    """How many errors the fits that were left out would move the shared parameters, at most."""
    rest = ~usable & np.isfinite(ends.loglik) & (ends.cause != Cause.POLE.value)
    if not outer.ok or not rest.any():
        return 0.0
    # Their scores ignore the edges, so they are fitted again, one error away along each axis.
    variances, axes = np.linalg.eigh(outer.covariance)
    slopes = [
        np.nansum((batch.pinned_at(outer.x + step, batch.start, rest).loglik - ends.loglik)[rest])
        for step in (axes * np.sqrt(abs(variances))).T
    ]
    return float(np.linalg.norm(slopes))


def _flat_direction(
    batch: SharedBatch, ends: Solution, outer: Solution, usable: np.ndarray
) -> np.ndarray:
    """A direction along which W does not fall as the covariance says, or zeros.

    If the fits' own parameters can undo a shared one, the curvature that is left is only noise.
    """
    if not outer.ok:
        return np.zeros_like(outer.x)
    # The curvature with all else held sets the units, in which a variance is its own inflation.
    units = np.sqrt(abs(diagonals(ends.hessian)[usable][:, batch.is_shared].sum(axis=0)))
    inflations, axes = np.linalg.eigh(outer.covariance * np.outer(units, units))
    for inflation, axis in zip(inflations, axes.T, strict=True):
        if inflation < SUSPECT_INFLATION:
            continue
        # One error, or less if that would move each fit by more than a few of its own.
        length = min(inflation, 9 * np.count_nonzero(usable)) ** 0.5
        step = length * axis / np.where(units > 0, units, np.inf)
        sides = (batch.pinned_at(outer.x + move, ends.x, usable) for move in (step, -step))
        drop = sum(np.sum((ends.loglik - side.loglik)[usable]) for side in sides)
        if drop < 0.1 * length**2 / inflation:
            return np.where(abs(axis) > 0.01, step, 0)
    return np.zeros_like(outer.x)


def _with_shared(
    ends: Solution, outer: Solution, is_shared: np.ndarray, usable: np.ndarray
) -> Solution:
    """Each fit's part of the joint solution: its own parameters follow the shared ones."""
    where = np.flatnonzero(is_shared)
    own = np.where(is_shared[:, None] | is_shared, 0, ends.covariance)
    with np.errstate(invalid="ignore"):
        follows = slopes_by_shared(ends, is_shared)
        covariance = own + follows @ outer.covariance @ follows.mT
    held, direction = np.array(ends.held), np.array(ends.direction)
    held[:, where], direction[:, where] = outer.held, outer.direction
    # No fit is at the joint maximum unless the shared parameters are.
    worse = ends.status < np.where(usable | (not outer.ok), outer.status, 0)
    return ends._replace(
        status=np.where(worse, outer.status, ends.status),
        cause=np.where(worse, outer.cause, ends.cause),
        held=held,
        direction=direction,
        covariance=np.where(pairs(usable[:, None] | is_shared), covariance, np.nan),
    )


def _count(usable: np.ndarray) -> str:
    used = int(np.count_nonzero(usable))
    left_out = (
        f" {len(usable) - used:,} more had no usable data or no smooth maximum, and were left out."
    )
    counted = f"Shared by {used:,} fits, whose own parameters are maximised out."
    return counted + left_out if used < len(usable) else counted
