"""A new problem made from the terms of a traced one, without calling the user's model again."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxmle.engine import precision
from jaxmle.engine.arguments import arguments_of
from jaxmle.engine.build import assemble
from jaxmle.engine.problem import Problem
from jaxmle.model import binding
from jaxmle.model.binding import FACTORS, Signature
from jaxmle.model.terms import Observed, constraint
from jaxmle.solver.arrays import Numeric, lenient_promotion

Terms = dict[str | None, Any]
Change = Callable[[Terms, dict[str, Any]], Terms]  # of the terms, and of all arguments by name


def derive_problem(
    problem: Problem,
    x: Numeric,
    change: Change,
    data: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Problem:
    """The changed model, started at `x`. New parameters come last in the vector."""
    data, parameters = data or {}, parameters or {}
    traced = problem.likelihood.traced
    names = [name for name, _ in (*traced.parameters, *traced.data) if name not in FACTORS]
    constraints = {t.name for t in traced.terms if problem.likelihood.structure.is_constraint(t)}

    def model(**arguments: Any) -> Terms:
        with lenient_promotion():
            terms = change(_replay(problem, arguments), arguments)
        # What proved a term to be a constraint may not survive the change.
        return {name: constraint(t) if name in constraints else t for name, t in terms.items()}

    signature = Signature(model)
    kind = inspect.Parameter.KEYWORD_ONLY
    signature.named = dict.fromkeys(names, inspect.Parameter("argument", kind))
    with precision.scope(problem.settings.dtype):
        changed = arguments_of(problem, x)
        changed.settings = problem.settings._replace(model=signature, optimizer=None, **settings)
        changed.data |= {name: binding.column(name, value) for name, value in data.items()}
        changed.parameters |= {
            name: binding.parameter(name, value, "start") for name, value in parameters.items()
        }
        return assemble(changed, problem.bounds, None)


def _replay(problem: Problem, arguments: Mapping[str, Any]) -> Terms:
    traced = problem.likelihood.traced
    program = traced.program
    terms = [term for term in traced.terms if term.observations]
    known = dict(
        zip(program.inputs[len(traced.slots) :], problem.inputs[len(traced.slots) :], strict=True)
    )
    for name, _ in (*traced.parameters, *traced.data):
        variables = [
            v for v, slot in zip(program.inputs, traced.slots, strict=False) if slot.name == name
        ]
        for variable, leaf in zip(variables, binding.arrays_of(arguments.get(name)), strict=False):
            known[variable] = jnp.asarray(leaf).astype(program.types[variable].dtype)

    wanted = [[t.rows] if t.value is None else [t.value, *t.parameters] for t in terms]
    flat = [v for variables in wanted for v in variables]
    values = dict(zip(flat, program.run(known, flat), strict=True))
    return {
        term.name: jnp.asarray(values[first])
        if term.value is None
        else Observed(
            jnp.asarray(values[first]), term.distribution([jnp.asarray(values[v]) for v in rest])
        )
        for term, (first, *rest) in zip(terms, wanted, strict=True)
    }
