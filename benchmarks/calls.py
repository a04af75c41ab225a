"""Every public call on the CCN fit, the first time and after."""

import os
import tempfile
import time
from collections.abc import Iterator

import jaxmle as jm
from benchmarks.inference import ccn
from benchmarks.small import START
from benchmarks.timing import Row, warm
from jaxmle.demo import CCN_DATA


def run() -> Iterator[Row]:
    fit = jm.fit(ccn, CCN_DATA, START)
    with tempfile.TemporaryDirectory() as folder:
        path, w = os.path.join(folder, "ccn.fit"), jm.log_likelihood(ccn, CCN_DATA)
        calls = {
            "fit": lambda: jm.fit(ccn, CCN_DATA, START),
            "str": lambda: str(fit.refit()),
            "intervals": fit.intervals,
            "interval of a function": lambda: fit.interval(lambda C, k: C * 0.5**k),
            "profile": lambda: fit.profile("k"),
            "contour": lambda: fit.contour("C", "k").lines,
            "restart(100)": lambda: fit.restart(100),
            "goodness_of_fit": fit.goodness_of_fit,
            "propagate": lambda: fit.propagate(lambda C, k: C * 0.5**k),
            "bias_corrected": fit.bias_corrected,
            "likelihood_ratio": lambda: jm.likelihood_ratio(fit.refit(fixed={"k": 1}), fit),
            "compare": lambda: jm.compare(fit, fit.refit(fixed={"k": 1})),
            "upper_limit": lambda: fit.upper_limit("k"),
            "log_likelihood": lambda: w(fit.values),
            "save, load and attach": lambda: (fit.save(path), jm.load(path).attach(ccn, CCN_DATA)),
            "to_frame": fit.to_frame,
            "toys(1000)": lambda: fit.toys(1000),
        }
        for name, call in calls.items():
            began, _ = time.perf_counter(), call()
            first = time.perf_counter() - began
            yield Row(
                f"CCN: {name}", warm(call)[0], remark=f"first call {first:.2f} s" * (name != "fit")
            )
