"""Resample rows, by giving each a random frequency."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmle.engine import evaluate
from jaxmle.engine.derive import Terms, derive_problem
from jaxmle.engine.problem import Problem
from jaxmle.inference.simulation import chunks
from jaxmle.model import checks
from jaxmle.model.binding import FREQUENCIES, arrays_of
from jaxmle.model.data import Each
from jaxmle.model.terms import Term
from jaxmle.objective import information
from jaxmle.solver.solution import Solution


def resampled_problems(
    problem: Problem, solution: Solution, count: int, seed: int
) -> Iterator[Problem]:
    """Terms that read one table are resampled together. A constraint is moved at random instead."""
    likelihood = problem.likelihood
    layout = problem.layout
    best = np.asarray(solution.x)
    groups, rng = chunks(problem, count, seed), np.random.default_rng(seed)
    checks.require_rows(likelihood, "The bootstrap")
    terms = list(filter(likelihood.has_rows, likelihood.terms))
    if not terms:
        raise ValueError("The bootstrap needs more rows than parameters; use toys() instead.")
    root = _root_of_constraints(problem, solution)

    def tilted(terms: Terms, arguments: dict[str, Any]) -> Terms:
        if root is None:
            return terms
        leaves = arrays_of([arguments[name] for name, _ in layout.structures])
        return terms | {
            "(tilt)": jnp.vdot(arguments["(tilt)"], layout.pack(leaves, best.dtype) - best)
        }

    for seeds in groups:
        frequencies: dict[str | None, Each] = {}
        for term in terms:
            twin = next(
                (t for t in terms if t.name in frequencies and _same_table(problem, t, term)), None
            )
            frequencies[term.name] = (
                frequencies[twin.name] if twin else Each(_draw(problem, term, len(seeds), rng))
            )
        data: dict[str, Any] = {FREQUENCIES: frequencies}
        if root is not None:
            data["(tilt)"] = Each(rng.standard_normal((len(seeds), len(root))) @ root)
        yield derive_problem(problem, best, tilted, data, batch=True)


def _units(problem: Problem, term: Term) -> tuple[int, ...]:
    """The shape of a term's independent observations."""
    shape = problem.likelihood.program.shape(term.rows)
    return next(
        shape[:rank] for rank in range(1, len(shape) + 1) if np.prod(shape[rank:]) == term.group
    )


def _same_table(problem: Problem, one: Term, other: Term) -> bool:
    likelihood, shape = problem.likelihood, _units(problem, one)
    shared = likelihood.given([one.rows]) & likelihood.given([other.rows])
    plain = one.frequency is None and other.frequency is None
    return (
        plain
        and shape == _units(problem, other)
        and any(likelihood.program.shape(v)[: len(shape)] == shape for v in shared)
    )


def _draw(problem: Problem, term: Term, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = _units(problem, term)
    given = problem.likelihood.input_of(term.frequency)
    usual = np.ones(shape)
    if given is not None:
        usual = usual * np.expand_dims(
            problem.inputs[given], tuple(range(problem.inputs[given].ndim, len(shape)))
        )
    if term.family is not None and not term.distribution(term.parameters).has_fixed_size:
        return rng.poisson(usual, (count, *shape))
    if given is not None:
        return rng.multinomial(round(usual.sum()), usual.ravel() / usual.sum(), count).reshape(
            count, *shape
        )
    picks = (
        rng.integers(usual.size, size=(count, usual.size)) + usual.size * np.arange(count)[:, None]
    )
    return np.bincount(picks.ravel(), minlength=picks.size).reshape(count, *shape)


def _root_of_constraints(problem: Problem, solution: Solution) -> np.ndarray | None:
    """R with RᵀR the constraints' information: measuring them again would tilt W by so much."""
    if not any(map(problem.likelihood.is_constraint, problem.likelihood.terms)):
        return None
    scales = np.where(np.asarray(solution.errors) > 0, solution.errors, 1)
    matrix = evaluate.call(problem, information.of_constraints, solution.x, np.diag(scales))
    values, vectors = np.linalg.eigh(matrix)
    return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T / scales
