"""Solve a batch whose fits have some parameters in common.

The shared parameters are a small problem of their own, in whose model each fit climbs to its own
maximum from a nearby anchor. The anchors come from the ordinary solver, with the shared parameters
pinned. It also has the last word on each fit, and the two take turns until they agree.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import driver, precision
from jaxmle.engine.build import build_problem, update_problem
from jaxmle.engine.derive import signature_with
from jaxmle.engine.kernels import input_axes
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.progress import Progress
from jaxmle.engine.ragged import Fits, Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.engine.solve import solve, solve_from
from jaxmle.latent import local
from jaxmle.model.binding import Signature, arrays_of
from jaxmle.model.data import Each
from jaxmle.model.parameters import Layout, is_part
from jaxmle.objective.objective import Objective
from jaxmle.solver import tolerances
from jaxmle.solver.arrays import pairs, put, take
from jaxmle.solver.maximise import RUNAWAY_GAIN
from jaxmle.solver.records import Bounds, QuadraticModel
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status
from jaxmle.warning import warn

ANCHORS = "(anchors)"  # the name of the outer problem's data
PILOT = 2048  # fits, which bring the shared parameters near before all the others are asked
BLOCK_ELEMENTS, WIDEST = 2**15, 512
MOST_ROUNDS, QUICK_ROUNDS, QUICK_STEPS = 8, 3, 25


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
    batch = _Batch(source, names)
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
            put(ends, lost, take(batch.afresh(lost, outer.x), lost))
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
    options = driver.default_options(problem.settings, warm=bool(turn))
    options = options._replace(max_steps=min(options.max_steps, QUICK_STEPS), attempts=0)
    bounds = Bounds(problem.lower, problem.upper)
    return solve_from(problem, problem.start[None], bounds, options).take((0, ...))


def _failed(outer: Solution, status: Status, cause: Cause) -> Solution:
    named = outer._replace(direction=np.ones_like(outer.x)).as_batch()
    return driver.with_failure(named, np.ones(1, bool), status, cause).take((0, ...))


class _Batch:
    """The problems of a batch, in which all parameters are free."""

    def __init__(self, source: Problem | Ragged, names: tuple[str, ...]) -> None:
        self.source, self.names = source, names
        self.groups = (
            [(np.arange(source.fits or 0), source)]
            if isinstance(source, Problem)
            else source.groups
        )
        self.layout = layout = self.groups[0][1].layout
        self.is_shared = np.repeat(
            [s.name in names for s in layout.slots], list(map(len, layout.free))
        )
        self.start = merged(source, lambda _, group: group.start_and_bounds()[0])

    def pinned(self, x: np.ndarray) -> Solution:
        """Each fit's maximum from `x`, with the shared parameters held there."""
        options = driver.default_options(self.source.settings, warm=x is not self.start)

        def of_group(fits: Fits, group: Problem) -> Solution:
            ends = group.start_and_bounds()[1:]
            lower, upper = (np.where(self.is_shared, x[fits], end) for end in ends)
            allowed = np.all((lower <= x[fits]) & (x[fits] <= upper), axis=1, keepdims=True)
            with Progress(group.fits, group.settings.progress) as progress:
                x0 = np.where(allowed, x[fits], np.nan)
                return solve_from(group, x0, Bounds(lower, upper), options, progress)

        return merged(self.source, of_group)

    def afresh(self, chosen: np.ndarray, shared: np.ndarray) -> Solution:
        """`pinned` at these shared values, from the user's start, for the chosen fits alone."""
        x = np.array(self.start)
        x[:, self.is_shared], x[~chosen] = shared, np.nan
        return self.pinned(x)

    def anchors(self, ends: Solution, usable: np.ndarray, is_pilot: bool) -> dict[str, Any]:
        """The data of the outer problem. A pilot takes evenly spaced fits."""
        found, stride = {}, np.count_nonzero(usable) // PILOT if is_pilot else 1
        counts = usable & (usable.cumsum() % stride == 0)
        searched = counts & (ends.status != Status.NO_MAXIMUM.value)
        with np.errstate(all="ignore"):
            curvature = -ends.hessian[:, self.is_shared] @ _follows(ends, self.is_shared)
        model = QuadraticModel(ends.loglik, ends.score[:, self.is_shared].T, curvature.T)
        for i, (fits, group) in enumerate(self.groups):
            width = min(max(BLOCK_ELEMENTS // group.likelihood.largest, 1), WIDEST, len(fits))
            order = np.full(len(fits) + -len(fits) % width, -1)
            order[: np.count_nonzero(searched[fits])] = np.flatnonzero(searched[fits])
            parts = (np.where(counts & np.isfinite(part), part, 0)[..., fits] for part in model)
            found[f"{i}"] = local.Anchors(ends.x[fits], order.reshape(-1, width), *parts)._asdict()
        return found

    def model(self) -> Signature:
        """The model of the outer problem."""
        layout = self.layout
        picked = [i for i, slot in enumerate(layout.slots) if slot.name in self.names]
        structures = tuple(pair for pair in layout.structures if pair[0] in self.names)
        slots = tuple(layout.slots[i] for i in picked)
        own = Layout(structures, slots, tuple(layout.free[i] for i in picked))

        def shared(**arguments: Any) -> Array:
            leaves = arrays_of([arguments[name] for name, _ in structures])
            values, total = jnp.asarray(own.pack(leaves, self.start.dtype)), jnp.zeros(())
            for i, (_, group) in enumerate(self.groups):
                anchors = local.Anchors(**arguments[ANCHORS][f"{i}"])
                bounds = Bounds(group.lower, group.upper)
                total += local.profile(
                    _expander(group), anchors, bounds, self.is_shared, values
                ).sum()
            return total

        return signature_with(shared, [*(name for name, _ in structures), ANCHORS])


def _expander(group: Problem) -> local.Expander:
    executables = group.executables
    plan = executables.fastest if executables.verified else executables.plain
    whole = [a if a is None else np.asarray(a) for a in group.inputs]

    def expander(fits: Array) -> Callable[[Array], QuadraticModel]:
        inputs = tuple(
            jnp.asarray(a)[fits].astype(dtype) if own else a
            for a, own, dtype in zip(whole, group.per_fit, group.input_dtypes, strict=True)
        )
        axes = (input_axes(group.per_fit),)
        prepared = jax.vmap(plan.prepare, axes, axis_size=len(fits))(inputs)
        expand = jax.vmap(lambda own, x: Objective(plan, own).value_grad_hessian(x), (0, -1), -1)
        return lambda x: expand(prepared, x)

    return expander


def _is_usable(ends: Solution) -> np.ndarray:
    """On an edge, where a blank ends, a fit's score does not say how its maximum would move."""
    is_level = np.isin(ends.status, (Status.NOT_IDENTIFIED, Status.NO_MAXIMUM))
    return ends.ok | (is_level & (ends.cause == Cause.PLAIN.value))


def _follows(ends: Solution, is_shared: np.ndarray) -> np.ndarray:
    """The derivatives of all of each fit's parameters by the shared ones."""
    own = np.where(is_shared[:, None] | is_shared, 0, np.nan_to_num(ends.covariance))
    follows = own @ ends.hessian[..., is_shared]
    follows[:, is_shared] = np.eye(np.count_nonzero(is_shared))
    return follows


def _pull_of_the_rest(batch: _Batch, ends: Solution, outer: Solution, usable: np.ndarray) -> float:
    """How many errors the fits that were left out would move the shared parameters, at most."""
    rest = ~usable & np.isfinite(ends.loglik) & (ends.cause != Cause.POLE.value)
    if not outer.ok or not rest.any():
        return 0.0
    # Their scores ignore the edges, so they are fitted again, one error away along each axis.
    variances, axes = np.linalg.eigh(outer.covariance)
    slopes = [
        np.nansum((batch.afresh(rest, outer.x + step).loglik - ends.loglik)[rest])
        for step in (axes * np.sqrt(abs(variances))).T
    ]
    return float(np.linalg.norm(slopes))


def _with_shared(
    ends: Solution, outer: Solution, is_shared: np.ndarray, usable: np.ndarray
) -> Solution:
    """Each fit's part of the joint solution: its own parameters follow the shared ones."""
    where = np.flatnonzero(is_shared)
    own = np.where(is_shared[:, None] | is_shared, 0, ends.covariance)
    with np.errstate(invalid="ignore"):
        follows = _follows(ends, is_shared)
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
