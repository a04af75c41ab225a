"""Very large problems, and the memory that they take. This reads Linux's /proc."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmle as jm
from benchmarks import events, spots
from benchmarks.timing import Row
from jaxmle.distributions import Poisson


def private_memory() -> int:
    """In bytes. The pages of a mapped file are not counted, as the system can drop them."""
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def measured(workload: str, call: Callable[[], Any]) -> Row:
    before, readings, done = private_memory(), [private_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(private_memory())

    with contextlib.ExitStack() as stack:
        threading.Thread(target=watch).start()
        stack.callback(done.set)
        began, fit = time.perf_counter(), call()
        seconds = time.perf_counter() - began
    if not np.mean(fit.ok) > 0.999:
        raise AssertionError(f"{workload} failed: {fit}")
    extra = (
        max(readings) - before - sum(leaf.nbytes for leaf in jax.tree.leaves(fit._record.solution))
    )
    return Row(workload, seconds, remark=f"{max(extra, 0) / 1e6:.0f} MB beyond data and results")


def tiled(path: Path, block: np.ndarray, times: int) -> np.ndarray:
    mapped = np.lib.format.open_memmap(
        path, "w+", block.dtype, (times * len(block), *block.shape[1:])
    )
    mapped.reshape(times, *block.shape)[:] = block
    return mapped


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    row = rng.integers(1000, size=10**5)
    column = rng.integers(1000, size=10**5)
    x = rng.normal(size=10**5)
    n = rng.poisson(np.exp(rng.normal(1, 0.3, 1000)[row] + rng.normal(0, 0.2, 1000)[column] * x))

    def table(n: Any, row: Any, column: Any, x: Any, a: Any, b: Any) -> Any:
        return jm.observe(n, Poisson(jnp.exp(a[row] + b[column] * x)))

    data = {"n": n, "row": row, "column": column, "x": x}
    start = {"a": np.zeros(1000), "b": np.zeros(1000)}
    yield measured("2,000 parameters, 10⁵ rows, compiling", lambda: jm.fit(table, data, start))

    with tempfile.TemporaryDirectory() as folder:
        grid, images, starts = spots.simulate(100_000)
        spots.fit(grid, images, starts)
        for times in (10, 100):
            mapped = tiled(Path(folder, "spots.npy"), images.astype(np.uint16), times)
            first = np.tile(starts, (times, 1))
            yield measured(
                f"{times * 10**5:,} spots from a mapped file",
                lambda m=mapped, s=first: spots.fit(grid, m, s),
            )
        del mapped, first
    for times in (10, 100):
        many = np.tile(events.simulate(10**6), times)
        yield measured(
            f"{len(many):,} events, compiling",
            lambda x=many: jm.fit(events.peak, {"x": x}, events.START),
        )

    def loop(count: int = 1000) -> jm.Fit:
        for _ in range(count):
            fit = jm.fit(events.peak, {"x": many[:1000]}, events.START)
        return fit

    loop(200)
    yield measured("1,000 calls of `fit`", loop)
