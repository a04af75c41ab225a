"""Warm fits of many kinds of model, beside iminuit with the better of two kinds of gradient."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmle as jm
from benchmarks import peers
from benchmarks.harder_models import harder_models
from benchmarks.models import Model, collection
from benchmarks.timing import Row, agree, warm

ROWS = 300_000


def minuits(model: Model) -> list[Callable[[], Any]]:
    """Functions that fit, with numerical gradients and with exact ones."""
    data = jax.tree.map(jnp.asarray, model.data)

    def cost(p: Any, data: Any) -> Any:
        return -model.density(**data, p=p).sum()

    # JAX has no reverse mode for a `while_loop`.
    has_loop = "while[" in str(jax.make_jaxpr(cost)(np.array(model.start, float), data))
    gradient = jax.jit((jax.jacfwd if has_loop else jax.grad)(cost))
    value = jax.jit(cost)
    jax.block_until_ready([f(np.array(model.start, float), data) for f in (value, gradient)])
    return [
        lambda slope=slope: peers.minuit(lambda p: float(value(p, data)), model.start, slope)
        for slope in (None, lambda p: np.asarray(gradient(p, data)))
    ]


def timed(minuit: Callable[[], Any]) -> tuple[float, Any]:
    """The median of three runs, or one run if that takes over half a second."""
    times: list[float] = []
    while not times or (len(times) < 3 and times[0] < 0.5):
        began, result = time.perf_counter(), minuit()
        times.append(time.perf_counter() - began)
    return float(np.median(times)), result


def measure(name: str, model: Model) -> Row:
    start = {"p": np.array(model.start, float)}
    ours, fit = warm(lambda: jm.fit(model.density, model.data, start))
    with jax.enable_x64():
        runs = list(map(timed, minuits(model)))
    # A run of iminuit that fails is no rival, however soon it ends.
    solved = [(seconds, m) for seconds, m in runs if m.valid and m.fval < 0.01 - fit.loglik]
    if not solved:
        return Row(name, ours, remark=f"{fit.status.name}; iminuit does not reach the maximum")
    theirs, minuit = min(solved, key=lambda run: run[0])
    agree(-fit.loglik, minuit.fval, 1, 0.01)
    return Row(name, ours, "iminuit", theirs, "" if fit.ok else fit.status.name)


def run() -> Iterator[Row]:
    ratios = []
    for name, model in (collection(ROWS) | harder_models(ROWS)).items():
        yield (row := measure(name, model))
        ratios.append(row.theirs / row.ours)
    summary = f"median {np.nanmedian(ratios):.3g}×, worst {np.nanmin(ratios):.3g}×"
    yield Row(f"{len(ratios)} models", np.nan, remark=summary)
