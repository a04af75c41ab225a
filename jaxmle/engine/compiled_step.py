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

from jaxmle.engine import kernels, precision
from jaxmle.engine.kernels import Ascents
from jaxmle.engine.progress import Progress
from jaxmle.ir import compat
from jaxmle.solver import ascent
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion
from jaxmle.solver.records import ASCENT_OPTIONS, Bounds, QuadraticModel, SolverOptions, as_model
from jaxmle.solver.solution import to_rows

# Between steps the state stays packed in one vector, which keeps a call cheap. What the host needs
# comes first: the status, W, and the request for `kernels.expand`.
STATUS, VALUE, REQUEST = range(3)


class CompiledStep:
    """For as many coordinates as `poles` has flags.

    A spare core compiles it while the caller compiles the model, and its first use waits for that.
    """

    def __init__(self, poles: np.ndarray, dtype: np.dtype) -> None:
        self.poles, self.size, self.dtype = poles if poles.any() else None, len(poles), dtype
        x, table = np.zeros((self.size, 1), dtype), np.zeros((ASCENT_OPTIONS, 1), dtype)
        options = SolverOptions(*table)
        state = ascent.init(x, Bounds(x, x), options)
        self._unpacked = _unpacker(_with_request(state, options))
        answer = np.zeros((1, kernels.lengths(kernels.expand, self.size)[1]), dtype)
        pool = concurrent.futures.ThreadPoolExecutor(1, "jaxmle")
        self._program = pool.submit(self._compile, (answer, table, _with_request(state, options)))
        pool.shutdown(wait=False)

    def ascend(
        self, ascents: Ascents, expand: Callable[[np.ndarray], np.ndarray], progress: Progress
    ) -> np.ndarray:
        """The row of the solution. `expand` answers a request for `kernels.expand`."""
        vector = _packed(_with_request(*ascents.started()), self.dtype)
        with precision.scope(self.dtype), np.errstate(all="ignore"):
            while vector[STATUS] == ascent.RUNNING:
                answer = expand(vector[None, REQUEST : REQUEST + self.size + 1])
                joined = np.concatenate(
                    [answer, ascents.options, vector], axis=None, dtype=self.dtype
                )
                vector = np.asarray(self._program.result()(joined))
                progress.step(int(vector[STATUS] != ascent.RUNNING), vector[VALUE])
            return to_rows(ascent.result(self._unpacked(vector)[-1]), lanes_last=True)

    def _compile(self, example: tuple[Numeric, ...]) -> Callable[[np.ndarray], jax.Array]:
        unpacked = _unpacker(example)

        def step(vector: jax.Array) -> jax.Array:
            answer, table, (*_, state) = unpacked(vector)
            value, score, curvature = as_model(answer, self.size)
            trial = QuadraticModel(value, score.T, curvature.transpose(1, 2, 0))
            options = SolverOptions(*table)
            state = ascent.step(state, trial, options, self.poles)
            return _packed(_with_request(state, options), self.dtype)

        with precision.scope(self.dtype), lenient_promotion(), jax.default_device("cpu"):
            lowered = jax.jit(step).lower(_packed(example, self.dtype))
            return lowered.compile(compat.QUICK_COMPILATION)


@functools.lru_cache(maxsize=32)
def step_for(poles: tuple[bool, ...], dtype: np.dtype) -> CompiledStep:
    return CompiledStep(np.array(poles), dtype)


def _with_request(state: ascent.State, options: SolverOptions) -> tuple[Numeric, ...]:
    exact = ascent.needs_hessian(state, options)
    return state.status, state.model.value, state.step.target, exact, state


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
