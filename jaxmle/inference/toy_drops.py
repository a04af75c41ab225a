"""The likelihood ratios of toys, which calibrated intervals and limits compare with the data's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmle.distributions import Template
from jaxmle.distributions.paired import AroundCurve
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.inference import simulation
from jaxmle.inference.profiler import has_height
from jaxmle.objective.objective import Objective
from jaxmle.warning import warn

TIED = 1e-4  # drops of W that differ by less are the same, but for the solver's accuracy
MOST_FAILED = 0.01  # the share of toys that may be left out without a word
_MOST_COMPARED = 64  # values of a toy; larger toys are seldom equal


class FittedToys(NamedTuple):
    """Distinct toys, each with its maximum. That is NaN if the fit failed."""

    problem: Problem
    copies: np.ndarray  # how often each was drawn
    x: np.ndarray
    loglik: np.ndarray

    def loglik_at(self, point: np.ndarray) -> np.ndarray:
        """W of each toy at one point."""
        points = np.broadcast_to(point, self.x.shape)
        return np.asarray(evaluate.call_each(self.problem, Objective.value, points), float)

    def drops(self, held: Problem, start: np.ndarray, pinned: np.ndarray) -> np.ndarray:
        """How far W falls with some parameters held at their start, in a problem of these toys."""
        ends = simulation.maximised(held, start, pinned)
        return np.where(has_height(ends), np.maximum(self.loglik - ends.loglik, 0), np.nan)


def fitted(batches: Iterable[Problem], truth: np.ndarray) -> Iterator[FittedToys]:
    """Toys of a few counts repeat each other, and each distinct one is fitted only once."""
    for toys in batches:
        assert toys.fits is not None
        pairs = zip(toys.inputs, toys.per_fit, strict=True)
        arrays = [np.reshape(array, (toys.fits, -1)) for array, own in pairs if own]
        copies = np.ones(toys.fits, int)
        if 0 < sum(array.shape[1] for array in arrays) <= _MOST_COMPARED:
            rows = np.ascontiguousarray(np.hstack(arrays))
            keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
            _, first, copies = np.unique(keys, return_index=True, return_counts=True)
            toys = toys.take(first)
        ends = simulation.maximised(toys, truth)
        yield FittedToys(toys, copies, ends.x, np.where(has_height(ends), ends.loglik, np.nan))


def is_density(problem: Problem) -> bool:
    """Whether W is the log-density of the model's own toys, with nothing maximised out of it."""
    terms = problem.likelihood.structure.observed_terms
    return not any(isinstance(t.distribution(t.parameters), Template | AroundCurve) for t in terms)


def report_failures(share: float, result: str) -> None:
    if share > MOST_FAILED:
        warn(f"Up to {share:.0%} of the toys could not be fitted, which may bias {result}.")
