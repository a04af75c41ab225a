"""One fit, as the plain numbers that messages and summaries are made from."""

from typing import NamedTuple

import numpy as np


class Report(NamedTuple):
    """Arrays are over the free scalars. `status` and `cause` are the names of their codes."""

    names: tuple[str, ...]
    values: np.ndarray
    errors: np.ndarray
    correlation: np.ndarray
    at_bound: np.ndarray
    nearer_upper: np.ndarray  # whether the upper bound is the nearer one
    direction: np.ndarray  # non-zero for the parameters that a failure is about
    loglik: float
    steps: int
    status: str
    cause: str
    fixed: dict[str, np.ndarray]
    information: str  # the kind of covariance
    units: str  # the independent units, such as "40 clusters", if the errors rest on them
    bias_removed: bool
    notes: tuple[str, ...]
