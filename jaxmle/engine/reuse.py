"""Solve a single fit with programs that were compiled for a related one.

Fixing a parameter or changing the number of rows makes a new program. In its place, the parameter
can be pinned by its bounds, and the rows can be padded.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxmle.engine import padding
from jaxmle.engine.compile import Executables
from jaxmle.engine.problem import Problem
from jaxmle.engine.warm_start import needs_warm_start
from jaxmle.solver.records import SolverOptions
from jaxmle.solver.solution import Solution

MOST_BORROWINGS = 50  # a fit that is repeated more often gets programs of its own


class StandIn(NamedTuple):
    problem: Problem
    kept: np.ndarray  # where the real problem's free scalars are among this one's

    def restricted(self, end: Solution) -> Solution:
        vectors = {
            name: getattr(end, name)[self.kept] for name in ("x", "score", "direction", "held")
        }
        both = np.ix_(self.kept, self.kept)
        return end._replace(**vectors, hessian=end.hessian[both], covariance=end.covariance[both])


def stand_in(problem: Problem, options: SolverOptions) -> StandIn | None:
    """A problem with the same solution that needs no compilation, if this one would."""
    own = problem.executables
    if own.has_run or own.borrowings >= MOST_BORROWINGS:
        return None
    if not problem.layout.size or needs_warm_start(problem):
        return None
    if own.may_pad:
        own.may_pad = False  # a length that comes again is worth its own programs
        padded = padding.padded_single(problem)
        return padded and StandIn(padded, np.arange(problem.layout.size))
    wider = next((v for v in list(own.variants.values()) if _can_pin(v, own, options)), None)
    if wider is None:
        return None
    own.borrowings += 1
    own.variants.fetch(wider.likelihood.layout.free, lambda: wider)  # which keeps it in the cache
    return _pinned(problem, wider)


def _can_pin(wider: Executables, own: Executables, options: SolverOptions) -> bool:
    theirs, ours = wider.likelihood, own.likelihood
    # From a distant start, another kind of curvature could lead to another maximum.
    same_steps = theirs.fisher_scoring == ours.fisher_scoring or options.exact_steps > 0
    pairs = zip(ours.layout.free, theirs.layout.free, strict=True)
    return wider.has_run and same_steps and all(set(few) <= set(many) for few, many in pairs)


def _pinned(problem: Problem, wider: Executables) -> StandIn:
    layout, dtype = wider.likelihood.layout, problem.settings.dtype
    start = layout.pack(problem.layout.unpack(np.asarray(problem.start), problem.fixed), dtype)
    kept = np.concatenate(
        [
            span.start + np.searchsorted(theirs, ours)
            for ours, (_, theirs, span) in zip(problem.layout.free, layout.spans(), strict=True)
        ]
    )
    start = np.array(start)
    lower, upper = start.copy(), start.copy()
    lower[kept], upper[kept] = problem.lower, problem.upper
    inputs = list(problem.inputs)
    for i, (slot, free, _) in enumerate(layout.spans()):
        if len(free) == math.prod(slot.shape):
            inputs[i] = None
    widened = problem._replace(
        executables=wider, inputs=tuple(inputs), start=start, lower=lower, upper=upper
    )
    return StandIn(widened, kept)
