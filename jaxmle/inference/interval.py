"""Profile-likelihood intervals."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Fits, Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.inference import derived
from jaxmle.inference.differentiable_interval import differentiable_ends
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.root_search import interval_ends
from jaxmle.inference.simulation import Simulate
from jaxmle.inference.small_sample import bartlett_factors
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.status import Cause
from jaxmle.warning import warn


class Request(NamedTuple):
    """The arguments of `Fit.interval`."""

    drop: float
    calibrate: int | None
    seed: int
    simulate: Simulate | None


def intervals(
    source: Problem | Ragged,
    record: Record,
    names: Sequence[str | Callable[..., Any]],
    request: Request,
) -> list[tuple[Numeric, Numeric]]:
    """The ends for each of some parameters, or for one function of the parameters."""
    if request.calibrate is not None and (record.shape or precision.under_transform()):
        raise ValueError(
            "`calibrate` is for one fit, outside jit, vmap and grad; pick it from a batch, as in "
            "fits[0].interval(...)."
        )

    def ends(fits: Fits, problem: Problem) -> Numeric:
        own = record if fits is ... else record.take(fits)
        solution, chosen = own.solution, [name for name in names if not callable(name)]
        if len(chosen) < len(names):
            problem, solution = derived.as_parameter(problem, own, next(filter(callable, names)))
            chosen = [derived.NAME]
        indices, drop = list(map(problem.layout.position, chosen)), request.drop
        if precision.under_transform():
            return differentiable_ends(problem, solution, indices, drop)
        if request.calibrate is not None:
            drop = drop * bartlett_factors(
                problem, solution, indices, request.calibrate, request.seed, request.simulate
            )
        found = _with_warnings(Profiler(problem, solution), indices, drop)
        return found if own.shape else found[0]

    found = merged(source, ends)
    return [(found[..., i, 0][()], found[..., i, 1][()]) for i in range(len(names))]


def drop_for(sigma: float | None, cl: float | None) -> float:
    """How far W falls at the ends of an interval of so many σ, or of this confidence level."""
    if cl is not None:
        if sigma is not None:
            raise ValueError("Give `sigma` or `cl`, not both.")
        if not 0 < cl < 1:
            raise ValueError(f"`cl` is a probability between 0 and 1, such as 0.95; got {cl!r}.")
        sigma = -statistics.NormalDist().inv_cdf((1 - cl) / 2)
    if sigma is not None and not 0 < sigma < math.inf:
        raise ValueError(f"`sigma` must be a positive number; got {sigma!r}.")
    return 0.5 if sigma is None else sigma**2 / 2


def _with_warnings(profiler: Profiler, indices: Sequence[int], drop: Numeric) -> np.ndarray:
    ends = interval_ends(profiler, indices, drop)
    profiler.report_better_maximum()
    if profiler.problem.fits is None:
        for index, pair in zip(indices, ends[0], strict=True):
            name = profiler.names[index]
            if np.isnan(pair).any():
                warn(
                    f"An end of the interval of {name} is NaN: the other parameters could not be "
                    "fitted out there."
                )
            if profiler.top.cause[0] == Cause.EDGE and profiler.top.direction[0, index] != 0:
                warn(
                    f"The maximum of {name} is at an edge of W, so the coverage of its interval "
                    "is not the usual one: the χ² threshold assumes a smooth maximum. Check it "
                    "by simulation."
                )
    return ends
