"""Six counts and two parameters, where overheads are all that there is to time."""

import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxmle as jm
from benchmarks import peers
from benchmarks.timing import Row, agree, flat, warm
from jaxmle.demo import CCN_DATA, VOLUME, ccn

S, COUNTS = (np.array(CCN_DATA[name], float) for name in "Sn")
START = {"C": 100.0, "k": 1.0}
PEER = "iminuit on Numba"


def numba_cost() -> Any:
    import numba

    @numba.njit
    def cost(p: np.ndarray, n: np.ndarray) -> float:
        total = 0.0
        for i in range(len(n)):
            mean = p[0] * S[i] ** p[1] * VOLUME
            total += mean - n[i] * np.log(mean)
        return total

    return cost


def first_fit(who: str) -> None:
    """Print the time of a process's first fit, after its imports."""
    import iminuit  # noqa: F401
    import numba  # noqa: F401

    began = time.perf_counter()
    if who == "ours":
        jm.fit(ccn, CCN_DATA, START)
    else:
        cost = numba_cost()
        peers.minuit(lambda p: cost(p, COUNTS), list(START.values()))
    print(time.perf_counter() - began)


def in_new_process(who: str) -> float:
    command = [sys.executable, "-c", f"from benchmarks.small import first_fit; first_fit({who!r})"]
    return float(np.median([float(subprocess.check_output(command)) for _ in range(3)]))


def run() -> Iterator[Row]:
    fit, cost = jm.fit(ccn, CCN_DATA, START), numba_cost()
    best, errors = flat(fit.values), flat(fit.errors)
    samples = np.random.default_rng(0).poisson(best[0] * S ** best[1] * VOLUME, (500, 6)) * 1.0

    def their_fit(n: np.ndarray) -> Any:
        return peers.minuit(lambda p: cost(p, n), best)

    stream, at_best = itertools.cycle(samples), dict(zip(START, best.tolist(), strict=True))
    ours, _ = warm(lambda: fit.refit({"n": next(stream)}, start=at_best), loops=500)
    stream = itertools.cycle(samples)
    theirs, _ = warm(lambda: their_fit(next(stream)), loops=500)
    agree(flat(fit.refit({"n": samples[0]}).values), their_fit(samples[0]).values, errors, 0.05)
    yield Row("CCN `refit`, given `data` and `start`", ours, PEER, theirs)
    yield Row("CCN `fit`, repeated", warm(lambda: jm.fit(ccn, CCN_DATA, START), loops=50)[0])
    yield Row("CCN first `fit`, compiling", in_new_process("ours"), PEER, in_new_process("theirs"))

    limits, minuit = [(150, 250), (0.4, 1.4)], their_fit(COUNTS)
    ours, contour = warm(lambda: fit.contour("C", "k", size=200, limits=limits), loops=10)
    theirs, (_, _, grid) = warm(lambda: minuit.contour("x0", "x1", size=200, bound=limits))
    agree(contour.delta_w, minuit.fval - grid.T, 1, 1e-3)
    yield Row("CCN 200×200 grid", ours, "`Minuit.contour` on Numba", theirs)
    ours, _ = warm(lambda: fit.contour("C", "k", size=200), loops=10)
    yield Row("The same, finding its own range", ours, "`Minuit.contour` on Numba", theirs)
