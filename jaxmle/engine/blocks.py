"""Run a compiled program over many fits, in blocks of a fixed width, on every core.

The fixed width is why a new number of fits never causes a compilation.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxmle.engine import placement, precision
from jaxmle.engine.problem import Problem
from jaxmle.likelihood.columns import aligned_empty
from jaxmle.likelihood.likelihood import Likelihood
from jaxmle.solver.lanes import LARGEST_SWEPT

# The elements of a block's arrays, and its most lanes: a CPU's cache, or enough to fill a GPU.
CPU_BLOCK, GPU_BLOCK = (2**14, 1024), (2**24, 2**18)
PATIENT = 5.0  # seconds before a progress bar appears unasked


def width_for(problem: Problem, derivatives: bool = True) -> int:
    settings = problem.settings
    return lanes(problem.likelihood, settings.dtype, settings.devices, derivatives)


def lanes(
    likelihood: Likelihood, dtype: np.dtype, devices: placement.Devices, derivatives: bool
) -> int:
    on_cpu = placement.is_cpu(devices)
    # On a CPU, XLA's convolution across many lanes does their square of work, and can crash.
    if on_cpu and likelihood.convolves:
        return 1
    elements, most = CPU_BLOCK if on_cpu else GPU_BLOCK
    size, per_lane = max(likelihood.layout.size, 1), likelihood.largest
    elements *= 8 // dtype.itemsize
    if derivatives:
        per_lane = max(per_lane * (1 if likelihood.fused else size), size * size)
    else:
        elements, most = 16 * elements, 8 * most
    return min(1 << max((elements // per_lane).bit_length() - 1, 0), most)


class Blocks(contextlib.AbstractContextManager["Blocks"]):
    """Feeds blocks of a problem's inputs to a pool of threads, behind a progress bar."""

    def __init__(self, problem: Problem, total: int, progress: bool | None = False) -> None:
        self.problem, self.devices, self.bar = problem, problem.settings.devices, None
        self.dtypes = [
            problem.likelihood.program.types[v].dtype for v in problem.likelihood.program.inputs
        ]
        with precision.scope(problem.settings.dtype):
            self.inputs = placement.shared(
                problem.inputs, problem.per_fit, self.devices, problem.fits is None
            )
        # Processes must meet in the same order. On a GPU, one thread transfers while one computes.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = (cores or 1) if placement.is_cpu(None) else 2
        # XLA's factorisations wait for its own threads, and deadlock if those all run one.
        factorises = problem.likelihood.factorises or problem.layout.size > LARGEST_SWEPT
        if self.devices or factorises:
            self.threads = 1
        self.pool = ThreadPoolExecutor(self.threads)
        if progress is not False:
            from tqdm import tqdm

            delay = 0 if progress else PATIENT
            self.bar = tqdm(
                total=total, unit="fit", unit_scale=True, delay=delay, leave=bool(progress)
            )

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown(cancel_futures=True)
        if self.bar is not None:
            self.bar.close()

    def one(self, fit: int) -> tuple[Any, ...]:
        """The inputs of one fit."""
        return self._inputs(lambda array, dtype: np.asarray(array[fit], dtype))

    def many(self, fits: Any, width: int) -> tuple[Any, ...]:
        """The inputs of some fits, padded to `width` lanes."""
        return self._inputs(
            lambda array, dtype: placement.spread(
                padded(array[fits], width, dtype), self.devices, True
            )
        )

    def run(
        self,
        work: Callable[[np.ndarray], Any],
        indices: np.ndarray,
        width: int,
        again: bool = False,
    ) -> None:
        """Call `work` on each block of `indices`. `again` adds them to the bar's total."""
        default = jax.default_device.value

        def scoped(offset: int) -> int:
            block = indices[offset : offset + width]
            with precision.scope(self.problem.settings.dtype), jax.default_device(default):
                work(block)
            return len(block)

        if self.bar is not None and again:
            self.bar.total += len(indices)
        for finished in self._map(scoped, range(0, len(indices), width)):
            if self.bar is not None:
                self.bar.update(finished)

    def _map(self, function: Callable[[int], int], offsets: range) -> Iterator[int]:
        # JAX compiles once, however many threads wait for the result.
        if self.threads == 1 or len(offsets) == 1:
            yield from map(function, offsets)
            return
        queue: collections.deque[Future[int]] = collections.deque()
        for offset in offsets:
            queue.append(self.pool.submit(function, offset))
            if len(queue) > 8 * self.threads:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)

    def _inputs(self, take: Callable[[Any, np.dtype], Any]) -> tuple[Any, ...]:
        def readable(array: Any) -> Any:
            return np.asarray(array) if placement.is_cpu(self.devices) else array

        triples = zip(self.inputs, self.problem.per_fit, self.dtypes, strict=True)
        return tuple(
            take(readable(array), dtype) if own else array for array, own, dtype in triples
        )


def padded(array: Any, width: int, dtype: np.dtype) -> np.ndarray:
    block = aligned_empty((width, *array.shape[1:]), dtype)
    block[: len(array)] = array
    block[len(array) :] = block[0]
    return block


def as_slice(index: np.ndarray) -> Any:
    """A run of ascending indices as a slice, which copies nothing."""
    return (
        slice(int(index[0]), int(index[-1]) + 1)
        if index[-1] - index[0] == len(index) - 1
        else index
    )
