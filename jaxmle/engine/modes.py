"""The modes of the latent variables of a solved problem, and their errors."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.engine import evaluate, precision
from jaxmle.engine.problem import Problem
from jaxmle.ir.program import Values
from jaxmle.latent import factorisation
from jaxmle.latent.integral import Mode
from jaxmle.latent.marginal import MarginalModel, Method
from jaxmle.model.parameters import Layout
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion, pairs
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

BySlot = tuple[Numeric | None, ...]  # an array for each parameter array, or None


def method_of(problem: Problem) -> Method:
    """How a problem with latent variables integrates over them."""
    traced = problem.likelihood.traced
    assert isinstance(traced, MarginalModel)
    return traced.method


def inputs_at(layout: Layout, inputs: Sequence[Numeric], x: Numeric) -> list[Numeric]:
    """A problem's inputs, with the free parameters at `x`."""
    count = len(layout.slots)
    return [*layout.unpack(x, inputs[:count]), *inputs[count:]]


def inputs_of(objective: Objective, x: Array) -> list[Numeric]:
    """`inputs_at`, inside a compiled function of an objective."""
    variables = objective.likelihood.program.inputs
    return list(map(objective.evaluate(x, variables).__getitem__, variables))


class compiled[Tree]:
    """A function of a method and of its inputs, compiled once for any number of nodes.

    It is compiled again for each value of its keyword `static`, if it has one.
    """

    def __init__(self, function: Callable[..., Tree]) -> None:
        names = [name for name in inspect.signature(function).parameters if name == "static"]
        self._jit = jax.jit(lenient_promotion()(function), static_argnums=0, static_argnames=names)

    def __call__(
        self, method: Method, inputs: Sequence[Numeric], *arrays: Any, **static: Any
    ) -> Tree:
        return self._jit(*self._shared(method, inputs), *arrays, **static)

    def prepare(
        self, method: Method, inputs: Sequence[Numeric], *arrays: Any, **static: Any
    ) -> None:
        """Compile it for such arguments, without running it."""
        self._jit.lower(*self._shared(method, inputs), *arrays, **static).compile()

    def _shared(self, method: Method, inputs: Sequence[Numeric]) -> tuple[Method, list[Numeric]]:
        return method._replace(nodes=1), list(inputs[: method.input_count])


@compiled
def peak(method: Method, inputs: Sequence[Numeric]) -> Mode:
    """The mode, without derivatives."""
    return method.mode(method.integrand(inputs))


def with_spreads_held(problem: Problem, solution: Solution) -> Solution:
    """A spread that ends at zero is on its bound, although W is level there and does not push."""
    method, layout = method_of(problem), problem.layout
    floors = dict(zip(method.model.small, method.split(problem.inputs)[1].floors, strict=True))
    arrays = [floors.get(i, np.zeros(slot.shape)) for i, slot in enumerate(layout.slots)]
    floor, xp = layout.pack(arrays, solution.x.dtype), array_module(*solution, problem.lower)
    with precision.scope(problem.settings.dtype):
        held = (solution.x < floor) & (floor > 0) & (problem.lower == 0) & solution.ok[..., None]
        status = xp.where(held.any(axis=-1), Status.AT_BOUND.value, solution.status)
        return solution._replace(
            x=xp.where(held, 0, solution.x),
            status=status.astype(np.int32),
            held=solution.held | held,
            covariance=xp.where(pairs(~held), solution.covariance, 0),
        )


def find_modes(problem: Problem, solution: Solution) -> tuple[BySlot, BySlot]:
    """The modes, and errors that include the uncertainty of the parameters."""
    method, layout = method_of(problem), problem.layout
    if problem.fits is not None:
        found = evaluate.call_each(problem, _OfFit(method), solution.x, solution.covariance)
    else:
        with precision.scope(problem.settings.dtype):
            inputs = inputs_at(layout, problem.inputs, solution.x)
            found = _with_errors(method, layout, inputs, solution.x, solution.covariance)
        found = found if precision.under_transform() else jax.tree.map(np.asarray, found)
    variables = method.model.joint.program.inputs[: len(layout.slots)]
    modes, errors = (tuple(map(part.get, variables)) for part in found)
    return modes, errors


@contextlib.contextmanager
def compiling_modes(problem: Problem, inputs: Sequence[Numeric], mode: Mode) -> Iterator[None]:
    """Meanwhile, let another core compile the program that `find_modes` will need."""
    method, x = method_of(problem), problem.start

    def compile_it() -> None:
        with precision.scope(problem.settings.dtype):
            _modes.prepare(method, inputs, mode, x, np.outer(x, x), static=problem.layout)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compilation = pool.submit(compile_it)
        yield
    compilation.result()


def uncertainty(
    problem: Problem, x: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For functions with these slopes in the latent variables: the slopes in the parameters that
    they get from the modes, and their own times the conditional covariance.
    """
    method, layout = method_of(problem), problem.layout
    with precision.scope(problem.settings.dtype):
        inputs = inputs_at(layout, problem.inputs, x)
        found = _projected(method, inputs, peak(method, inputs), x, slopes, static=layout)
    return np.asarray(found[0]), np.asarray(found[1])


@dataclasses.dataclass(frozen=True)
class _OfFit:
    method: Method

    def __call__(self, objective: Objective, x: Array, covariance: Array) -> list[Values]:
        layout = objective.likelihood.layout
        return _with_errors(self.method, layout, inputs_of(objective, x), x, covariance)


def _with_errors(
    method: Method, layout: Layout, inputs: Sequence[Numeric], x: Numeric, covariance: Numeric
) -> list[Values]:
    return _modes(method, inputs, peak(method, inputs), x, covariance, static=layout)


def _moving(
    method: Method, inputs: Sequence[Numeric], mode: Mode, x: Array, layout: Layout
) -> Array:
    """The derivatives of the modes by the parameters."""
    return jax.jacfwd(lambda x: method.integrand(inputs_at(layout, inputs, x)).following(mode))(x)


@compiled
def _modes(
    method: Method,
    inputs: Sequence[Numeric],
    mode: Mode,
    x: Array,
    covariance: Array,
    static: Layout,
) -> list[Values]:
    integrand, slopes = method.integrand(inputs), _moving(method, inputs, mode, x, static)
    variances = integrand.variances(mode) + (slopes @ covariance * slopes).sum(axis=1)
    found = integrand.following(mode), jnp.sqrt(variances)
    return [integrand.joint.unpack(array + mode.penalty) for array in found]


@compiled
def _projected(
    method: Method, inputs: Sequence[Numeric], mode: Mode, x: Array, slopes: Array, static: Layout
) -> tuple[Array, Array]:
    schedule = method.split(inputs)[1].pattern.schedule
    solve = functools.partial(factorisation.solve, schedule, mode.factor)
    return slopes @ _moving(method, inputs, mode, x, static), jax.vmap(solve)(slopes)
