"""Hand a fit's numbers to `display`, which knows nothing of JAX."""

import jax
import numpy as np

from jaxmle.display import summary
from jaxmle.display.report import Report
from jaxmle.engine.estimates import Estimates
from jaxmle.likelihood.layout import scalar_name
from jaxmle.solver.status import Cause, Status


def report(estimates: Estimates) -> Report:
    if _is_traced(estimates):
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
        values=solution.x,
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
        expected_information=estimates.information == "fisher",
    )


def summarise(estimates: Estimates) -> summary.Summary:
    names = estimates.layout.names
    if _is_traced(estimates):
        return summary.Summary(f"A traced fit of {', '.join(names)}", "", [], [])
    if not estimates.shape:
        return summary.of_fit(report(estimates))
    solution = jax.tree.map(np.asarray, estimates.solution)
    codes, counts = np.unique(solution.status, return_counts=True)
    tally = {
        Status(code).name: count
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True)
    }
    return summary.of_batch(names, tally, solution.x[solution.ok], solution.errors[solution.ok])


def _is_traced(estimates: Estimates) -> bool:
    status = estimates.solution.status
    return isinstance(status, jax.core.Tracer) or not isinstance(
        status, np.ndarray | np.generic | jax.Array
    )
