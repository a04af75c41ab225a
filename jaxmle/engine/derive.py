"""New problems made from one that is already built: with changed terms, or on simulated data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.arguments import arguments_of, as_data
from jaxmle.engine.build import assemble, update_problem
from jaxmle.engine.compile import Trace
from jaxmle.engine.driver import evaluated
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import build_source
from jaxmle.engine.record import Record
from jaxmle.ir.fingerprint import Reader
from jaxmle.model import binding
from jaxmle.model.binding import FACTORS, Model, Signature
from jaxmle.model.terms import Observed, constraint
from jaxmle.solver.arrays import Numeric, lenient_promotion

MOST_REMEMBERED = 2**16  # numbers that a model closes over, if its derived traces are to be kept

Terms = dict[str | None, Any]
Change = Callable[[Terms, dict[str, Any]], Terms]  # of the terms, and of all arguments by name


def derive_problem(
    problem: Problem,
    x: Numeric,
    change: Change,
    data: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    kind: str | None = None,
    **settings: Any,
) -> Problem:
    """The changed model, started at `x`. The user's own function is not called again.

    New parameters come last in the vector. Changes of one `kind` must be the same function, which
    is then traced only once.
    """
    data, parameters = data or {}, parameters or {}
    traced = problem.likelihood.traced
    names = [name for name, _ in (*traced.parameters, *traced.data) if name not in FACTORS]
    constraints = {t.name for t in traced.terms if problem.likelihood.structure.is_constraint(t)}

    def model(**arguments: Any) -> Terms:
        with lenient_promotion():
            terms = change(_replay(problem, arguments), arguments)
        # What proved a term to be a constraint may not survive the change.
        return {name: constraint(t) if name in constraints else t for name, t in terms.items()}

    signature = signature_with(model, names)
    signature.labels = problem.settings.model.labels
    with precision.scope(problem.settings.dtype):
        changed = arguments_of(problem, x)
        changed.settings = problem.settings._replace(model=signature, optimizer=None, **settings)
        # What is replayed is already integrated, so the starts of latent variables are just held.
        for slot in (slot for slot in traced.slots if slot.name in problem.settings.latent):
            changed.held[slot.label] = np.ones(slot.shape, bool)
        changed.settings = changed.settings._replace(latent=())
        changed.data |= {name: binding.column(name, value) for name, value in data.items()}
        changed.parameters |= {
            name: binding.parameter(name, value, "start") for name, value in parameters.items()
        }
        constants = problem.inputs[len(traced.slots) :]
        if kind is None or sum(array.size for array in constants) > MOST_REMEMBERED:
            return assemble(changed, problem.bounds, None)
        last = problem.executables.derived.fetch((kind, Reader().freeze(constants)), list)
        derived = assemble(changed, problem.bounds, next(iter(last), None))
        last[:] = [_without_data(derived)]
        return derived


def _without_data(problem: Problem) -> Trace:
    """A single number stays, because the trace may depend on it."""
    traced, inputs = problem.likelihood.traced, problem.inputs
    given = (None if np.ndim(array) else array for array in inputs[: len(traced.slots)])
    return Trace(traced, (*given, *inputs[len(traced.slots) :]))


def signature_with(model: Model, names: Sequence[str]) -> Signature:
    """The signature of a function of `**arguments`, which takes these first and in this order."""
    signature, kind = Signature(model), inspect.Parameter.KEYWORD_ONLY
    signature.named = dict.fromkeys(names, inspect.Parameter("argument", kind))
    return signature


def batches_with(problem: Problem, x: np.ndarray, data: Mapping[str, Any]) -> list[Problem]:
    """A single fit's model on many sets of data, marked with `Each`, and started at `x`.

    Sets of different lengths may come in several batches, and in another order.
    """
    settings = problem.settings._replace(batch=True)
    if not any(isinstance(each.values, list) for each in jax.tree.leaves(dict(data))):
        return [update_problem(problem._replace(settings=settings), x, data, None, None)]
    at_x = evaluated(np.zeros(1, x.dtype), x[None]).take((0, ...))
    data = as_data(arguments_of(problem, x)) | dict(data)
    source = build_source(settings, data, *Record.of(problem, at_x).request())
    return [source] if isinstance(source, Problem) else [group for _, group in source.groups]


def _replay(problem: Problem, arguments: Mapping[str, Any]) -> Terms:
    """The terms of a traced model, computed from new arguments."""
    traced = problem.likelihood.traced
    # Tracing will make the rewrites again, and so know of the shortcuts among them.
    program = traced.program.as_written()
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
