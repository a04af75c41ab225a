"""Feed a compiled program with blocks of fits, on every core.

A block has a fixed number of lanes, its width, so a new number of fits compiles nothing.
"""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import placement, precision
from jaxmle.engine.problem import Problem
from jaxmle.ir import compat
from jaxmle.model.data import aligned_empty
from jaxmle.model.lazy import Lazy
from jaxmle.objective.plan import Plan
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.linalg import LARGEST_SWEPT

CORES = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


class Blocks:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.dtype = problem, problem.settings.dtype
        self.devices, self.shared = problem.settings.devices, problem.inputs
        self.on_cpu = problem.executables.on_cpu
        if self.devices or not self.on_cpu:
            with precision.scope(self.dtype):
                self.shared = placement.shared(
                    problem.inputs, problem.per_fit, self.devices, problem.fits is None
                )

    def inputs(self, fits: np.ndarray, width: int, idle: bool = False) -> tuple[Numeric, ...]:
        """The inputs of some fits, padded to `width` lanes.

        If the spare lanes are `idle`, the fits that follow can fill them, and nothing is copied.
        """
        if self.problem.fits is None:
            return self.shared
        index = as_slice(fits)
        is_whole = isinstance(index, slice) and index.start + width <= self.problem.fits
        is_whole &= idle or len(fits) == width

        def take(array: Numeric, dtype: np.dtype) -> Numeric:
            if isinstance(array, jax.Array) and not self.on_cpu and not self.devices:
                return jnp.take(array, padded(fits, width, fits.dtype), axis=0).astype(dtype)
            if is_whole and type(array) is np.ndarray and array.dtype == dtype:
                return self.spread(array[fits[0] : fits[0] + width])
            rows = np.asarray(array[index]) if isinstance(array, Lazy) else np.asarray(array)[index]
            return self.spread(padded(rows, width, dtype))

        triples = zip(self.shared, self.problem.per_fit, self.problem.input_dtypes, strict=True)
        return tuple(take(array, dtype) if own else array for array, own, dtype in triples)

    def spread(self, block: np.ndarray) -> Numeric:
        """The lanes of a batch go to the devices. A single fit's rows are there instead."""
        return block if self.problem.fits is None else placement.spread(block, self.devices, True)

    def run(
        self,
        plan: Plan,
        work: Callable[[slice], None],
        count: int,
        width: int,
        threaded: bool = True,
        inverts: bool = True,
    ) -> None:
        """Call `work` on each block of `count` lanes. Ctrl-C ends it after the running blocks.

        `inverts` says whether its program may invert a Hessian.
        """
        queue = collections.deque(range(0, count, width))
        helpers = min(self._threads(plan, inverts), len(queue)) - 1 if threaded and queue else 0

        def drain() -> None:
            try:
                with precision.scope(self.dtype):
                    while (first := _pop(queue)) is not None:
                        work(slice(first, first + width))
            except Exception as error:
                if compat.came_from_callback(error):
                    raise ValueError(_RAISED) from error
                raise
            finally:
                queue.clear()

        if not helpers:
            return drain()
        futures = [_pool().submit(_within, jax.default_device.value, drain) for _ in range(helpers)]
        try:
            drain()
        finally:
            concurrent.futures.wait([future for future in futures if not future.cancel()])
        for future in (future for future in futures if not future.cancelled()):
            future.result()

    def _threads(self, plan: Plan, inverts: bool) -> int:
        # Processes must meet in the same order. XLA's factorisations wait for its own threads,
        # and deadlock if those all run one.
        is_large = inverts and plan.likelihood.layout.size > LARGEST_SWEPT
        if self.devices or plan.factorises or is_large:
            return 1
        return CORES if self.on_cpu else 2  # one transfers while the other computes


_RAISED = (
    "The model raised an error at a trial point. Have it return NaN there, and the fit will step "
    "back: in diffrax, pass throw=False, and make the result NaN unless the solver succeeded. The "
    "model's own error is shown above."
)


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(CORES, "jaxmle")


def _within(device: object, function: Callable[[], None]) -> None:
    with jax.default_device(device):
        function()


def _pop(queue: collections.deque[int]) -> int | None:
    try:
        return queue.popleft()
    except IndexError:  # another thread took the last
        return None


def padded(array: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
    """Spare lanes repeat the first, so that they meet nothing that it does not."""
    block = aligned_empty((width, *array.shape[1:]), dtype)
    block[: len(array)] = array
    block[len(array) :] = block[0]
    return block


def as_slice(index: np.ndarray) -> slice | np.ndarray:
    """A run of consecutive indices as a slice, which copies nothing."""
    is_run = len(index) and index[-1] - index[0] == len(index) - 1
    is_run = is_run and (len(index) < 3 or (index[1:] > index[:-1]).all())
    return slice(int(index[0]), int(index[-1]) + 1) if is_run else index
