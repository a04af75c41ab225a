"""`ascent.step` for one lane, compiled without a model, so that all models of a size share it.

A large fit returns to the host at every step, to spread its rows over threads. On NumPy, the step
then takes about as long as a cheap model does.
"""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.ir import compat
from jaxmle.solver import ascent
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions

Step = Callable[[ascent.State, QuadraticModel, SolverOptions], ascent.State]


@functools.lru_cache(maxsize=32)
def step_for(poles: tuple[bool, ...], dtype: np.dtype) -> Step:
    """The step for as many coordinates as `poles` has flags.

    A spare core compiles it while the caller compiles the model, and its first use waits for that.
    """
    pool = concurrent.futures.ThreadPoolExecutor(1, "jaxmle")
    future = pool.submit(_compiled, np.array(poles), dtype)
    pool.shutdown(wait=False)
    return lambda *arguments: future.result()(*arguments)


def _compiled(poles: np.ndarray, dtype: np.dtype) -> Step:
    x, table = np.zeros((len(poles), 1), dtype), tuple(np.zeros((ASCENT_OPTIONS, 1), dtype))
    example = ascent.init(x, Bounds(x, x), SolverOptions(*table))
    arguments_in, state_in = _unpacker((example, example.model, table)), _unpacker(example)

    # One array in and one out keeps the call cheap.
    def on_vectors(vector: jax.Array) -> jax.Array:
        state, trial, table = arguments_in(vector)
        options = SolverOptions(*table)
        return _packed(ascent.step(state, trial, options, poles if poles.any() else None), dtype)

    with precision.scope(dtype), lenient_promotion(), jax.default_device("cpu"):
        lowered = jax.jit(on_vectors).lower(_packed((example, example.model, table), dtype))
        program = lowered.compile(compat.QUICK_COMPILATION)

    def step(state: ascent.State, trial: QuadraticModel, options: SolverOptions) -> ascent.State:
        with precision.scope(dtype):
            vector = program(_packed((state, trial, options[:ASCENT_OPTIONS]), dtype))
        return state_in(np.asarray(vector))

    return step


def _packed(tree: object, dtype: np.dtype) -> Numeric:
    leaves = jax.tree.leaves(tree)
    return array_module(*leaves).concatenate(leaves, axis=None, dtype=dtype)


def _unpacker[Tree](example: Tree) -> Callable[[Numeric], Tree]:
    """The inverse of `_packed`, for trees like this one."""
    leaves, structure = jax.tree.flatten(example)
    spans = list(itertools.pairwise(itertools.accumulate((a.size for a in leaves), initial=0)))
    return lambda vector: jax.tree.unflatten(
        structure,
        [
            vector[a:b].reshape(x.shape).astype(x.dtype)
            for x, (a, b) in zip(leaves, spans, strict=True)
        ],
    )
