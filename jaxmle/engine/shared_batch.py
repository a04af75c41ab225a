"""A batch with its shared parameters held, and the model of those parameters that it makes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import driver
from jaxmle.engine.derive import signature_with
from jaxmle.engine.kernels import input_axes
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import Progress
from jaxmle.engine.ragged import Fits, Ragged, merged
from jaxmle.engine.solve import solve_from
from jaxmle.latent import local
from jaxmle.model.binding import Signature, arrays_of
from jaxmle.model.parameters import Layout
from jaxmle.objective.objective import Objective
from jaxmle.solver.records import Bounds, QuadraticModel
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

ANCHORS = "(anchors)"  # the name of the outer problem's data
PILOT = 2048  # fits, which bring the shared parameters near before all the others are asked
BLOCK_ELEMENTS, WIDEST = 2**15, 512


class SharedBatch:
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

        def of_group(fits: Fits, group: Problem) -> Solution:
            options = driver.default_options(group, warm=x is not self.start)
            ends = group.start_and_bounds()[1:]
            lower, upper = (np.where(self.is_shared, x[fits], end) for end in ends)
            allowed = np.all((lower <= x[fits]) & (x[fits] <= upper), axis=1, keepdims=True)
            with Progress(group.fits, group.settings.progress) as progress:
                x0 = np.where(allowed, x[fits], np.nan)
                return solve_from(group, x0, Bounds(lower, upper), options, progress)

        return merged(self.source, of_group)

    def pinned_at(self, shared: np.ndarray, x: np.ndarray, chosen: np.ndarray) -> Solution:
        """`pinned` at these shared values, for the chosen fits alone."""
        x = np.array(x)
        x[:, self.is_shared], x[~chosen] = shared, np.nan
        return self.pinned(x)

    def anchors(self, ends: Solution, usable: np.ndarray, is_pilot: bool) -> dict[str, Any]:
        """The data of the outer problem. A pilot takes evenly spaced fits."""
        found, stride = {}, np.count_nonzero(usable) // PILOT if is_pilot else 1
        counts = usable & (usable.cumsum() % stride == 0)
        searched = counts & (ends.status != Status.NO_MAXIMUM.value)
        with np.errstate(all="ignore"):
            curvature = -ends.hessian[:, self.is_shared] @ slopes_by_shared(ends, self.is_shared)
        # As one array, which is not empty even if every shared parameter is fixed.
        parts = ends.loglik, ends.score[:, self.is_shared], curvature.reshape(len(curvature), -1)
        model = np.column_stack(parts).T
        model = np.where(counts & np.isfinite(model), model, 0)
        for i, (fits, group) in enumerate(self.groups):
            width = min(max(BLOCK_ELEMENTS // group.likelihood.largest, 1), WIDEST, len(fits))
            order = np.full(len(fits) + -len(fits) % width, -1)
            order[: np.count_nonzero(searched[fits])] = np.flatnonzero(searched[fits])
            anchors = local.Anchors(ends.x[fits], order.reshape(-1, width), model[:, fits])
            found[f"{i}"] = anchors._asdict()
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


def slopes_by_shared(ends: Solution, is_shared: np.ndarray) -> np.ndarray:
    """The derivatives of all of each fit's parameters by the shared ones."""
    own = np.where(is_shared[:, None] | is_shared, 0, np.nan_to_num(ends.covariance))
    follows = own @ ends.hessian[..., is_shared]
    follows[:, is_shared] = np.eye(np.count_nonzero(is_shared))
    return follows
