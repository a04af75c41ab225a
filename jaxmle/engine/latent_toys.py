"""Toys of a problem with latent variables."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array

from jaxmle.engine import evaluate, precision
from jaxmle.engine.build import update_problem
from jaxmle.engine.modes import inputs_at, inputs_of, method_of
from jaxmle.engine.problem import Problem
from jaxmle.latent import drawing
from jaxmle.latent.marginal import CACHED_MODELS, Method
from jaxmle.latent.pattern import Pattern
from jaxmle.model.data import Each
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import lenient_promotion

_recipe = functools.lru_cache(maxsize=CACHED_MODELS)(drawing.find_recipe)


def latent_toys(problem: Problem, truth: np.ndarray, keys: np.ndarray) -> Problem:
    """A toy with new latent values for each key. `truth` is one point, or one for each."""
    method = method_of(problem)
    recipe = _recipe(method.model, problem.likelihood.structure)
    first = problem if problem.fits is None else problem.take(0)
    inputs = method.split(inputs_at(first.layout, first.inputs, np.atleast_2d(truth)[0]))[0]
    with precision.scope(problem.settings.dtype), lenient_promotion():
        pattern = recipe.pattern(method.model, list(map(np.asarray, inputs)))
    points = np.broadcast_to(truth, (len(keys), problem.layout.size))
    draw = _Draw(method, recipe)
    columns, is_valid = evaluate.call_each(problem, draw, keys, points, shared=(pattern,))
    if not is_valid.all():
        raise ValueError(drawing.NO_DENSITY)
    data = problem.entries_with(dict(zip(recipe.columns, map(Each, columns), strict=True)))
    batch = problem._replace(settings=problem.settings._replace(batch=True))
    return update_problem(batch, truth, data, None, None)


@dataclasses.dataclass(frozen=True)
class _Draw:
    method: Method
    recipe: drawing.Recipe

    def __call__(
        self, objective: Objective, key: Array, truth: Array, pattern: Pattern | None
    ) -> tuple[list[Array], Array]:
        inputs = inputs_of(objective, truth)
        return self.recipe.draw(self.method, pattern, inputs, jax.random.wrap_key_data(key))
