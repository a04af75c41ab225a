"""Hand a fit's numbers to `display`, which knows nothing of JAX."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.display import summary
from jaxmle.display.report import Report
from jaxmle.engine.estimates import Estimates
from jaxmle.likelihood.layout import scalar_name
from jaxmle.solver.status import Cause, Status


def report(estimates: Estimates) -> Report:
    if is_traced(estimates):
        raise TypeError(
            "A fit has no message under jit, vmap or grad. Return the Fit, and read it outside."
        )
    estimates = jax.tree.map(np.asarray, estimates)
    solution, layout = estimates.solution, estimates.layout
    fixed = {}
    for value, (slot, free, _) in zip(estimates.fixed, layout.spans(), strict=True):
        if value is not None and not len(free):
            fixed[slot.label] = value
        elif value is not None:
            fixed |= {
                scalar_name(slot, i): value.flat[i] for i in np.setdiff1d(range(value.size), free)
            }
    return Report(
        names=layout.names,
        values=estimates.x,
        errors=solution.errors,
        correlation=estimates.correlation(),
        at_bound=solution.held,
        score=solution.score,
        direction=solution.direction,
        loglik=float(solution.loglik),
        steps=int(solution.steps),
        status=Status(solution.status.item()).name,
        cause=Cause(solution.cause.item()).name,
        fixed={name: np.asarray(value) for name, value in fixed.items()},
        information=estimates.information,
        bias_removed=estimates.bias is not None,
    )


def summarise(estimates: Estimates, notes: Sequence[str]) -> summary.Summary:
    names = estimates.layout.names
    if is_traced(estimates):
        return summary.Summary(f"A traced fit of {', '.join(names)}", "", [], [])
    if not estimates.shape:
        return summary.of_fit(report(estimates), notes)
    solution = jax.tree.map(np.asarray, estimates.solution._replace(x=estimates.x))
    codes, counts = np.unique(solution.status, return_counts=True)
    tally = {
        Status(code).name: count
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
    }
    return summary.of_batch(names, tally, solution.x[solution.ok], solution.errors[solution.ok])


def is_traced(estimates: Estimates) -> bool:
    # Under `grad` alone the status is concrete, and only what has a derivative is traced.
    return any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(estimates)
    ) or not isinstance(estimates.solution.status, np.ndarray | np.generic | jax.Array)


def frame(estimates: Estimates) -> Any:
    """A row per scalar parameter, or for a batch a row per fit."""
    import pandas

    estimates = jax.tree.map(np.asarray, estimates)
    layout, solution, shape = estimates.layout, estimates.solution, estimates.shape
    names = [scalar_name(slot, i) for slot in layout.slots for i in range(math.prod(slot.shape))]

    def scalars(free: np.ndarray, fixed: Any) -> np.ndarray:
        arrays = layout.unpack(
            free, fixed if isinstance(fixed, tuple) else [np.array(fixed)] * len(layout.slots)
        )
        return np.concatenate([array.reshape(math.prod(shape), -1) for array in arrays], axis=1)

    values = scalars(estimates.x, estimates.fixed)
    errors = scalars(solution.errors, 0.0)
    if not shape:
        fixed = [name not in layout.names for name in names]
        held = scalars(solution.held, False)
        columns = {"value": values[0], "error": errors[0], "at_bound": held[0], "fixed": fixed}
        return pandas.DataFrame(columns, index=pandas.Index(names, name="name"))
    columns = {}
    for name, value, error in zip(names, values.T, errors.T, strict=True):
        columns |= {name: value, f"{name}_error": error}
    status = pandas.Categorical.from_codes(
        solution.status.ravel(), [status.name for status in Status]
    )
    outcome = {
        "loglik": solution.loglik.ravel(),
        "ok": solution.ok.ravel(),
        "status": status,
        "steps": solution.steps.ravel(),
    }
    # A parameter may have one of these names, and keeps it.
    return pandas.DataFrame(
        columns | {f"fit_{k}" if k in columns else k: v for k, v in outcome.items()}
    )
