"""Each family against `scipy.stats.<family>.fit`, which gives no errors."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats

import jaxmle as jm
from benchmarks.timing import Row, warm
from jaxmle import distributions as jd

AT_ZERO = {"floc": 0}
# Ours, its start, SciPy's, its true arguments, those that it holds, and whether it iterates.
FAMILIES: list[tuple[Any, ...]] = [
    (jd.StudentT, [5, 0.8, 1.5], stats.t, (4, 1, 2), {}, True),
    (jd.Cauchy, [0.8, 1.5], stats.cauchy, (1, 2), {}, True),
    (jd.Logistic, [0.8, 1.5], stats.logistic, (1, 2), {}, True),
    (jd.Weibull, [1.3, 2.5], stats.weibull_min, (1.7, 0, 3), AT_ZERO, True),
    (jd.GEV, [0.8, 2.5, 0.1], stats.genextreme, (-0.2, 1, 2), {}, True),
    (jd.GeneralizedPareto, [1.5, 0.1], stats.genpareto, (0.2, 0, 2), AT_ZERO, True),
    (jd.CrystalBall, [1.5, 3, 0.8, 1.5], stats.crystalball, (1.2, 4.5, 1, 2), {}, True),
    (jd.Gamma, [2, 2.5], stats.gamma, (2.5, 0, 3), AT_ZERO, False),
    (jd.Beta, [1.5, 3], stats.beta, (2, 3.5), {"floc": 0, "fscale": 1}, False),
    (jd.Normal, [0.8, 1.5], stats.norm, (1, 2), {}, False),
    (jd.LogNormal, [0.8, 0.7], stats.lognorm, (0.5, 0, np.e), AT_ZERO, False),
    (jd.Exponential, [1.5], stats.expon, (0, 2), AT_ZERO, False),
]


def race(
    count: int, family: Any, start: list[float], peer: Any, truth: Any, held: Any, iterates: bool
) -> Row:
    x = peer.rvs(*truth, size=count, random_state=0)
    ours, fit = warm(
        lambda: jm.fit(lambda x, p: jm.observe(x, family(*p)), {"x": x}, {"p": start}), 3
    )
    with warnings.catch_warnings(action="ignore"):
        began, found = time.perf_counter(), peer.fit(x, **held)
        theirs = (
            time.perf_counter() - began if count > 1000 else warm(lambda: peer.fit(x, **held), 3)[0]
        )
    if not fit.ok or fit.loglik < peer.logpdf(x, *found).sum() - 1e-4:
        raise AssertionError(f"SciPy found a higher W for {family.__name__}.")
    remark = "" if iterates else "SciPy solves from sums"
    return Row(f"`{family.__name__}`, {count:,} values", ours, "`scipy.stats`", theirs, remark)


def run() -> Iterator[Row]:
    return (race(count, *family) for family in FAMILIES for count in (1000, 10**6))
