"""How hard to work on each fit."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxmle.engine.problem import Problem
from jaxmle.engine.solution import CAUSE, STATUS, STEPS
from jaxmle.solver.ascent import Tactics
from jaxmle.solver.maximise import ATTEMPTS, STEPS_PER_ASCENT
from jaxmle.solver.status import Cause, Status

MAX_STEPS = len(ATTEMPTS) * STEPS_PER_ASCENT
# The relative error allowed in a variance. The values themselves come out far more accurate.
SINGLE_ACCURACY = 1e-9
BATCH_ACCURACY = 1e-7
FLOAT32_ACCURACY = 1e-3


class Effort(NamedTuple):
    max_steps: int
    accuracy: float
    warm: bool = False  # use the exact curvature from the first step
    decrement: float = 0.0  # enough where only W is wanted, whose error is about its cube
    attempts: int = len(ATTEMPTS)  # with none, an inconclusive ascent is left as it is
    rescue_starts: bool = False  # look around a start at which W is not finite
    may_give_up: bool = False  # on a few stragglers of a large batch
    resumptions: int = 4

    @staticmethod
    def of(problem: Problem, warm: bool) -> "Effort":
        settings = problem.settings
        accuracy = BATCH_ACCURACY if settings.batch else SINGLE_ACCURACY
        return Effort(
            MAX_STEPS if settings.max_steps is None else settings.max_steps,
            FLOAT32_ACCURACY if settings.dtype == np.float32 else accuracy,
            warm,
            may_give_up=settings.batch and settings.max_steps is None,
        )

    def quick(self, dtype: np.dtype, stragglers: int = 0, spare: int = 0) -> np.ndarray:
        """The tactics of the first ascent."""
        return _tactics(self, dtype, STEPS_PER_ASCENT, stragglers, spare)

    def thorough(self, dtype: np.dtype) -> np.ndarray:
        return _tactics(self, dtype, self.max_steps, 0, 0)


def is_conclusive(rows: np.ndarray, effort: Effort) -> Any:
    """Whether the first ascent has said all that there is to say, or spent all the steps."""
    hopeless = is_hopeless(rows) & (not effort.rescue_starts)
    spent = rows[..., STEPS] >= effort.max_steps
    return (rows[..., STATUS] <= Status.AT_BOUND.value) | hopeless | spent


def is_hopeless(rows: Any) -> Any:
    """Whether W itself is not finite at the start."""
    return (rows[..., STATUS] == Status.NOT_FINITE.value) & (rows[..., CAUSE] == Cause.PLAIN.value)


@functools.lru_cache(maxsize=64)
def _tactics(
    effort: Effort, dtype: np.dtype, steps: int, stragglers: int, spare: int
) -> np.ndarray:
    tactics = Tactics(
        min(effort.max_steps, steps),
        effort.accuracy,
        effort.decrement,
        exact_until=effort.warm,
        stragglers=stragglers,
        spare=spare,
        attempts=effort.attempts,
        resumptions=effort.resumptions,
    )
    return np.array(tactics, dtype)
