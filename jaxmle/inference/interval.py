"""Profile-likelihood intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmle.inference.crossing import Walks, cross
from jaxmle.inference.slices import Slicer
from jaxmle.solver.status import Cause, Status
from jaxmle.warning import warn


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


def intervals(slicer: Slicer, indices: Sequence[int], drop: Any) -> np.ndarray:
    """The ends of each parameter's interval: (fits, parameters, 2). `drop` may differ for each."""
    ends = limits(slicer, indices, drop)
    slicer.report_better_maximum()
    if slicer.problem.fits is None:
        for index, pair in zip(indices, ends[0], strict=True):
            name = slicer.names[index]
            if np.isnan(pair).any():
                warn(
                    f"An end of the interval of {name} is NaN: the other parameters could not be "
                    "fitted out there."
                )
            if slicer.top.cause[0] == Cause.EDGE and slicer.top.direction[0, index] != 0:
                warn(
                    f"The maximum of {name} is at an edge of W, so the coverage of its interval "
                    "is not the usual one: the χ² threshold assumes a smooth maximum. Check it "
                    "by simulation."
                )
    return ends


def limits(
    slicer: Slicer, indices: Sequence[int], drop: Any, pinned: np.ndarray | None = None
) -> np.ndarray:
    """`intervals` without its warnings. Parameters that are `pinned` stay at their best values."""
    top = slicer.top
    shape = (len(top.x), len(indices), 2)
    fits, places, sides = (a.ravel() for a in np.indices(shape))
    index, sign = np.asarray(indices, int)[places], 2.0 * sides - 1
    ends = np.full(len(fits), np.nan)
    runs_away = (
        (top.status[fits] == Status.NO_MAXIMUM)
        & (top.direction[fits, index] * sign > 0)
        & (pinned is None)
    )
    ends[runs_away & slicer.usable[fits]] = (sign * np.inf)[runs_away & slicer.usable[fits]]

    rows = np.flatnonzero(slicer.usable[fits] & ~runs_away)
    fits, index = fits[rows], index[rows]
    with np.errstate(all="ignore"):
        tangent = top.covariance[fits, index] / top.covariance[fits, index, index][:, None]
    walks = Walks(
        fits=fits,
        x=top.x[fits],
        value=top.loglik[fits],
        pinned=np.broadcast_to(False if pinned is None else pinned, tangent.shape),
        moving=index,
        sign=sign[rows],
        drop=np.broadcast_to(drop, shape[:2])[fits, places[rows]] * slicer.inflation[fits, index],
        scale=slicer.scales()[fits, index],
        tangent=np.where(np.isfinite(tangent), tangent, 0),
    )
    ends[rows] = cross(slicer, walks)
    return ends.reshape(shape)
