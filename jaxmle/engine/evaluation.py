"""W as a pure function of its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxmle.engine import batch, precision
from jaxmle.engine.posing import pose
from jaxmle.engine.problem import Settings
from jaxmle.engine.programs import Programs
from jaxmle.likelihood import binding
from jaxmle.likelihood.binding import Signature
from jaxmle.likelihood.columns import column_names, owned
from jaxmle.likelihood.surface import Surface


def pure_log_likelihood(model: Signature, data: Any) -> Callable[[Mapping[str, Any]], Any]:
    columns = {}
    for name in model.ordered(column_names(data)):
        argument = binding.column(name, data[name])
        columns[name] = argument.structure.unflatten(
            [owned(e.value, e.value.dtype) for e in argument.entries]
        )

    def log_likelihood(parameters: Mapping[str, Any]) -> Any:
        settings = Settings(model, "hessian", None, precision.working_dtype(), solving=False)
        problem = pose(settings, columns, parameters, None, None)
        if precision.under_transform():
            return problem.programs.nested(Programs.call_one, Surface.value)(
                problem.inputs, problem.start
            )
        return batch.call(problem, Surface.value, problem.start)[()]

    return log_likelihood
