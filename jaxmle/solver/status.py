"""How a maximisation ended."""

import enum


class Status(enum.IntEnum):
    """The outcome of a fit. Only `CONVERGED` and `AT_BOUND` are `ok`.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> fit.status is jm.Status.CONVERGED
        True
    """

    CONVERGED = 0
    AT_BOUND = 1
    NOT_SMOOTH = 2
    NOT_IDENTIFIED = 3
    NO_MAXIMUM = 4
    NOT_FINITE = 5
    STALLED = 6
    MAX_STEPS = 7

    def __str__(self) -> str:
        return self.name


class Cause(enum.IntEnum):
    """Which of its forms a status took; it selects the message."""

    PLAIN = 0
    EDGE = 1  # NOT_SMOOTH: W ends in a cliff, not in a kink
    POLE = 2  # NO_MAXIMUM: W grows without limit, and does not level off
    DERIVATIVE = 3  # NOT_FINITE: W is finite, but a derivative is not
    PRECISION = 4  # STALLED: an error is below the spacing of floating-point numbers
    UNEXAMINED = 5  # only in saved files: a fit that a large batch left without a diagnosis
    INTEGRAL = 6  # STALLED: a numerical integral in the model failed its own check
    BOUNDS = 7  # NOT_FINITE: the start is outside the bounds, or they leave no room
    NEGATIVE = 8  # STALLED: a density is negative somewhere in its range
    ASYMMETRIC = 9  # STALLED: a covariance matrix is not symmetric
