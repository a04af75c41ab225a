"""Batches of simulated and resampled data, posed as problems."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxmle.distributions.discrete import draw_poisson
from jaxmle.engine import evaluate, precision
from jaxmle.engine.derive import Terms, batches_with, derive_problem
from jaxmle.engine.latent_toys import latent_toys
from jaxmle.engine.problem import Problem
from jaxmle.engine.solve import solve_from
from jaxmle.inference.profiler import has_height
from jaxmle.model.binding import FREQUENCIES
from jaxmle.model.data import Each, column_names
from jaxmle.model.structure import CannotReplace
from jaxmle.model.terms import Observed, Term
from jaxmle.model.tracing import follows_its_argument
from jaxmle.objective.objective import Objective
from jaxmle.solver.records import Bounds, SolverOptions
from jaxmle.solver.solution import Solution

MOST_TOYS = 10_000_000
MOST_ELEMENTS = 2**24  # of simulated data at one time
SIMULATE = "simulate=, a function (key, values) -> data"

Simulate = Callable[[Array, dict[str, Any]], Any]


class CannotSimulate(ValueError):
    """The model cannot draw its own data. The message adds the way out."""

    def __str__(self) -> str:
        return f"{self.args[0]} Otherwise pass {SIMULATE}."


def check_request(count: int, seed: int) -> None:
    """Refuse a number of samples, or a seed, that is not one."""
    if (
        isinstance(count, bool)
        or not isinstance(count, numbers.Integral)
        or not 1 <= int(count) <= MOST_TOYS
    ):
        raise ValueError(
            f"The number of samples must be a whole number from 1 to {MOST_TOYS:,}; got {count!r}."
        )
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(f"`seed` must be a whole number from 0 to 2**32 - 1; got {seed!r}.")


def chunks(problem: Problem, count: int, seed: int) -> list[np.ndarray]:
    """Rows (seed, number) for each of `count` samples, in groups that fit in memory."""
    check_request(count, seed)
    seeds = np.column_stack([np.full(int(count), seed), np.arange(int(count))]).astype(np.uint32)
    likelihood = problem.likelihood.joint or problem.likelihood
    size = sum(map(likelihood.structure.size_of_values, likelihood.terms))
    return np.array_split(seeds, min(math.ceil(int(count) * size / MOST_ELEMENTS), int(count)))


def toy_problems(
    problem: Problem, truth: np.ndarray, count: int, seed: int, simulate: Simulate | None = None
) -> Iterator[Problem]:
    """Batches of data drawn at `truth`, each started there."""
    groups = chunks(problem, count, seed)
    if simulate is not None:
        for seeds in groups:
            data = _simulated(problem, simulate, truth, seeds)
            yield from batches_with(problem, truth, data)
        return
    yield from (toys_at(problem, truth, seeds) for seeds in groups)


def toys_at(problem: Problem, truth: np.ndarray, seeds: np.ndarray) -> Problem:
    """A toy for each row (seed, number). `truth` is one point, or has a row for each toy.

    In a batch, toy i takes the place of the data of fit i.
    """
    if problem.settings.latent:
        try:
            return latent_toys(
                problem, truth, np.asarray(jax.random.key_data(jax.vmap(_key)(seeds)))
            )
        except ValueError as error:
            raise CannotSimulate(str(error)) from None
    try:
        problem.likelihood.structure.require_replaceable("Simulation")
    except CannotReplace as error:
        raise CannotSimulate(str(error)) from None
    draw = _Draw(
        tuple(
            _capacity(problem, truth, term) for term in problem.likelihood.structure.observed_terms
        )
    )
    own, shared = ((), (truth,)) if truth.ndim == 1 else ((truth,), ())
    try:
        drawn = evaluate.call_each(problem, draw, seeds, *own, shared=shared)
    except ValueError as error:
        raise CannotSimulate(str(error)) from None
    return _with_values(problem, truth, drawn)


def maximised(
    toys: Problem, start: np.ndarray, pinned: np.ndarray | bool = False, attempts: int = 1
) -> Solution:
    """Each toy's maximum from `start`, with the `pinned` parameters held there."""
    assert toys.fits is not None
    start = np.broadcast_to(start, (toys.fits, toys.layout.size))
    lower, upper = (np.where(pinned, start, end) for end in (toys.lower, toys.upper))
    options = SolverOptions(1000 if attempts else 100, 1e-3, exact_steps=1, attempts=attempts)
    return solve_from(toys, start, Bounds(lower, upper), options)


def drops(free: Solution, held: Sequence[Solution]) -> np.ndarray:
    """How far each of the `held` fits is below the `free` one; NaN where either failed."""
    known = [has_height(free) & has_height(one) for one in held]
    return np.where(known, [free.loglik - one.loglik for one in held], np.nan)


def _capacity(problem: Problem, truth: np.ndarray, term: Term) -> int | None:
    """Room for a sample of random size, which it exceeds less than once in 10¹²."""
    if term.distribution(term.parameters).has_fixed_size:
        return None
    call = evaluate.call if truth.ndim == 1 else evaluate.call_each
    total = float(np.max(call(problem, _Total(problem.likelihood.terms.index(term)), truth)))
    # Rounding up keeps similar fits from compiling again.
    return math.ceil(2 ** (math.ceil(4 * math.log2(total + 7.5 * math.sqrt(total) + 15)) / 4))


@dataclasses.dataclass(frozen=True)
class _Total:
    term: int

    def __call__(self, objective: Objective, x: Array) -> Any:
        return objective.observed(x, objective.likelihood.terms[self.term])[1].total  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class _Draw:
    capacities: tuple[int | None, ...]

    def __call__(
        self, objective: Objective, seed: Array, truth: Array
    ) -> list[tuple[Array, Array | None]]:
        """For each term its values and, if their number is random, which of them count."""
        drawn: list[tuple[Array, Array | None]] = []
        keys = jax.random.split(_key(seed), (len(self.capacities), 2))
        for term, capacity, (first, second) in zip(
            objective.likelihood.structure.observed_terms, self.capacities, keys, strict=True
        ):
            value, distribution = objective.observed(truth, term)
            if capacity is None:
                drawn.append((distribution.redraw(first, value), None))
            elif distribution.batch_shape:
                raise ValueError("An Extended whose shapes differ by row cannot be simulated.")
            else:
                size = draw_poisson(second, distribution.total)  # type: ignore[attr-defined]
                values = distribution.draw(first, (capacity, *distribution.event_shape))
                drawn.append((values, size > np.arange(capacity)))
        return drawn


def _key(seed: Array | np.ndarray) -> Array:
    return jax.random.fold_in(jax.random.key(seed[0]), seed[1])


def _with_values(problem: Problem, truth: np.ndarray, drawn: list[tuple[Any, Any]]) -> Problem:
    terms = problem.likelihood.structure.observed_terms
    data: dict[str, Any] = {f"(toy {i})": Each(values) for i, (values, _) in enumerate(drawn)}
    if masks := {
        t.name: Each(mask) for t, (_, mask) in zip(terms, drawn, strict=True) if mask is not None
    }:
        data[FREQUENCIES] = masks

    def replaced(old: Terms, arguments: dict[str, Any]) -> Terms:
        return {
            term.name: Observed(
                arguments[f"(toy {i})"].astype(old[term.name].value.dtype),
                old[term.name].distribution,
            )
            for i, term in enumerate(terms)
        }

    return derive_problem(problem, truth, replaced, data, kind="toys", batch=True)


def _simulated(
    problem: Problem, simulate: Simulate, truth: np.ndarray, seeds: np.ndarray
) -> dict[str, Any]:
    """The user's function: under `vmap` if it is written in JAX, or else one toy at a time."""
    values = problem.layout.tree(truth, problem.fixed)

    def one(key: Array) -> dict[str, Any]:
        data = simulate(key, values)
        return {name: data[name] for name in problem.settings.model.ordered(column_names(data))}

    with precision.scope(problem.settings.dtype):
        keys = jax.vmap(_key)(seeds)
        if follows_its_argument(one, keys[0]):
            stacked = jax.device_get(jax.jit(jax.vmap(one))(keys))
        else:
            stacked = jax.tree.map(
                _stack, *map(one, keys), is_leaf=lambda node: not isinstance(node, Mapping)
            )
    if not stacked:
        raise ValueError("`simulate` must return data under the names that the model reads.")
    return jax.tree.map(Each, stacked, is_leaf=lambda node: not isinstance(node, Mapping))


def _stack(*arrays: ArrayLike) -> np.ndarray | list[np.ndarray]:
    """One array, or for samples of different sizes a list."""
    found = list(map(np.asarray, arrays))
    return found if len({array.shape for array in found}) > 1 else np.stack(found)
