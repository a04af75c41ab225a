"""W as a pure function of its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxmle.engine import evaluate, precision
from jaxmle.engine.build import build_problem
from jaxmle.engine.compile import Executables
from jaxmle.engine.kernels import Inputs
from jaxmle.engine.problem import Settings
from jaxmle.model import binding
from jaxmle.model.binding import Signature
from jaxmle.model.data import column_names, owned
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric


def pure_log_likelihood(model: Signature, data: Any) -> Callable[[Mapping[str, Any]], Numeric]:
    columns = {}
    for name in model.ordered(column_names(data)):
        argument = binding.column(name, data[name])
        columns[name] = argument.structure.unflatten(
            [owned(e.value, e.value.dtype) for e in argument.entries]
        )

    def log_likelihood(parameters: Mapping[str, Any]) -> Numeric:
        settings = Settings(model, "hessian", None, precision.working_dtype(), solving=False)
        problem = build_problem(settings, columns, parameters, None, None)
        if precision.under_transform():
            return problem.executables.nested(_value)(problem.inputs, problem.start)
        return evaluate.call(problem, Objective.value, problem.start)[()]

    return log_likelihood


def _value(executables: Executables, inputs: Inputs, x: jax.Array) -> jax.Array:
    return evaluate.with_objective(executables.plain, Objective.value, inputs, x)
