"""Confidence intervals: from the profile likelihood, or calibrated by toys."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Fits, Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.inference import derived, few_counts, function_interval, neyman
from jaxmle.inference.differentiable_interval import differentiable_ends
from jaxmle.inference.profiler import Profiler
from jaxmle.inference.quantity import Quantity
from jaxmle.inference.simulation import Simulate
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.status import Cause
from jaxmle.warning import warn


class Request(NamedTuple):
    """The arguments of `Fit.interval`."""

    sigma: float | None
    cl: float | None
    calibrate: int | None
    seed: int
    simulate: Simulate | None


def intervals(
    source: Problem | Ragged,
    record: Record,
    asked: Sequence[str] | derived.Function,
    request: Request,
) -> list[tuple[Numeric, Numeric]]:
    """The ends for each of some parameters, or for one function of the parameters."""
    drop = drop_for(request.sigma, request.cl)
    function, names = (asked, [function_interval.NAME]) if callable(asked) else (None, asked)
    if request.calibrate is not None and (record.shape or precision.under_transform()):
        raise ValueError(
            "`calibrate` is for one fit, outside jit, vmap and grad; pick it from a batch, as in "
            "fits[0].interval(...)."
        )

    def search(fits: Fits, problem: Problem) -> tuple[Numeric, np.ndarray]:
        """The ends, and for each fit and name whether they rest on too few counts."""
        own = record if fits is ... else record.take(fits)
        if request.calibrate is not None:  # toys give the threshold of W as it stands
            problem = problem.with_covariance("hessian")
        searched, solution = problem, own.solution
        if function is not None:
            solution = function_interval.tied_solution(own, function)
            searched = function_interval.tied_problem(problem, own.solution.x, function)
        quantity = Quantity(tuple(map(searched.layout.position, names)), function is not None)
        few = np.zeros((math.prod(own.shape), len(names)), bool)
        if precision.under_transform():
            return differentiable_ends(searched, solution, quantity, drop), few

        profiler = Profiler(searched, solution)
        if request.calibrate is None:
            ends, points = quantity.ends_and_points(profiler, drop)
            if request.cl is not None:
                few = _rest_on_few_counts(problem, profiler.top.x, points)
        else:
            toys = neyman.Toys(request.calibrate, request.seed, request.simulate)
            each = (Quantity((index,), quantity.is_function) for index in quantity.indices)
            ends = np.array(
                [
                    [
                        neyman.Construction(problem, profiler, q, function, drop, toys).ends()
                        for q in each
                    ]
                ]
            )
        profiler.report_better_maximum()
        if not own.shape:
            _warn_of_ends(profiler, quantity, ends[0], is_calibrated=request.calibrate is not None)
        return ends if own.shape else ends[0], few

    ends, few = merged(source, search)
    if few.any():
        _warn_of_few_counts(few, names, is_batch=bool(record.shape))
    return [(ends[..., i, 0][()], ends[..., i, 1][()]) for i in range(len(names))]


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


def _rest_on_few_counts(problem: Problem, best: np.ndarray, points: np.ndarray) -> np.ndarray:
    count, names, size = *points.shape[:2], problem.layout.size
    tested = points[..., :size].reshape(count, 2 * names, size)
    return few_counts.are_too_few(problem, best[:, :size], tested).reshape(count, names, 2).any(2)


def _warn_of_few_counts(few: np.ndarray, names: Sequence[str], is_batch: bool) -> None:
    which = ", ".join(name for name, column in zip(names, few.T, strict=True) if column.any())
    where = f" in {few.any(axis=1).sum():,} of {len(few):,} fits" * is_batch
    warn(
        f"The interval of {which} rests on too few counts{where} (under {few_counts.FEWEST}) to "
        "have the coverage that `cl` asks for. For one that has, add calibrate=10_000"
        f"{', one fit at a time' * is_batch}."
    )


def _warn_of_ends(
    profiler: Profiler, quantity: Quantity, ends: np.ndarray, is_calibrated: bool
) -> None:
    for index, pair in zip(quantity.indices, ends, strict=True):
        name = profiler.names[index]
        if np.isnan(pair).any():
            warn(
                f"An end of the interval of {name} is NaN: the other parameters could not be "
                "fitted out there."
            )
        at_edge = profiler.top.cause[0] == Cause.EDGE and profiler.top.direction[0, index] != 0
        if at_edge and not is_calibrated:
            warn(
                f"The maximum of {name} is at an edge of W, so the coverage of its interval is not "
                "the usual one: the χ² threshold assumes a smooth maximum. Add calibrate=10_000 to "
                "take the threshold from toys."
            )
