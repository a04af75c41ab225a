"""Whether a row's log-density depends on the other rows, which decides how rows can be repeated.

The traced program usually proves that it does not. Where it cannot, as for a loop, the model is
evaluated on rearranged rows.
"""

import enum
import weakref

import jax
import numpy as np

from jaxmle.engine import evaluate, precision
from jaxmle.engine.arguments import arguments_of
from jaxmle.engine.problem import Problem
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.samples import Member
from jaxmle.model.tracing import uses_length
from jaxmle.model.weighting import describe
from jaxmle.objective.objective import Objective
from jaxmle.solver import tolerances

_repeatable = weakref.WeakSet[Likelihood]()  # those that `require_repeatable` has passed


class Coupling(enum.Enum):
    """How the rows of a term depend on each other."""

    NONE = enum.auto()  # a frequency of 2 equals a second copy of the row
    STATISTIC = enum.auto()  # through a statistic that ignores their order, such as a mean
    ORDER = enum.auto()  # through their order, as in a filter, or in a way that is not understood


def coupling(problem: Problem, member: Member) -> Coupling:
    """That of one term."""
    links = problem.likelihood.structure.row_links(member)
    if not links.statistic and not links.opaque:
        return Coupling.NONE
    if member.table is None or member.span != range(member.table) or links.lagged:
        return Coupling.ORDER if links.statistic or links.mixed else Coupling.NONE
    if precision.under_transform() or problem.fits == 0:  # there are no numbers to try
        return Coupling.ORDER if links.statistic or links.mixed else Coupling.NONE

    problem = problem.on_one_device()
    problem = problem if problem.fits is None else problem.take(0)
    # A start such as a slope of zero would hide what the slope multiplies.
    x = np.asarray(problem.start)
    x = x + 0.01 * tolerances.magnitude(x, x) * tolerances.generic_weights(len(x), x.dtype)
    x, which = np.clip(x, problem.lower, problem.upper), problem.likelihood.terms.index(member.term)
    rows, slack = evaluate.call(problem, log_densities, x)[which], np.finfo(x.dtype).eps ** 0.35
    finite = np.abs(rows[np.isfinite(np.asarray(rows))])

    def follows(index: np.ndarray) -> bool:
        moved = {*links.data, *links.closed_over}
        inputs = (np.asarray(a)[index] if i in moved else a for i, a in enumerate(problem.inputs))
        found = evaluate.call(problem._replace(inputs=tuple(inputs)), log_densities, x)[which]
        floor = slack * np.median(finite)
        return np.allclose(found, rows[index], rtol=slack, atol=floor, equal_nan=True)

    if not finite.size:
        return Coupling.ORDER if links.statistic or links.mixed else Coupling.NONE
    if not links.statistic and follows(np.arange(member.table) // 2):
        return Coupling.NONE
    shuffled = np.random.default_rng(0).permutation(member.table)
    return Coupling.STATISTIC if follows(shuffled) else Coupling.ORDER


def require_repeatable(problem: Problem) -> None:
    """Refuse `frequencies` unless they equal repeating the rows."""
    likelihood = problem.likelihood
    if likelihood in _repeatable:
        return
    members = [m for sample in likelihood.structure.units.samples for m in sample.members]
    tables = {member.table for member in members if member.frequencies is not None}
    for member in (member for member in members if member.table in tables):
        links = likelihood.structure.row_links(member)
        if links.lagged:  # such a row is a pair of neighbours, and not a row of the data
            continue
        if coupling(problem, member) is not Coupling.NONE:
            raise _not_repeatable(member, "reads other rows too, as x.mean() or a running sum does")
        if member.frequencies is not None and _uses_length(problem, member.table):
            raise _not_repeatable(member, "uses the number of rows, as len(x) does")
    if not precision.under_transform():
        _repeatable.add(likelihood)


def require_own_rows(problem: Problem, need: str) -> None:
    """Refuse rows that each bear a share of a total, whose scatter they would hide."""
    structure = problem.likelihood.structure
    for member in (member for sample in structure.units.samples for member in sample.members):
        if structure.divides_by_its_length(member.term) and _uses_length(problem, member.table):
            raise ValueError(
                f"{need} needs the log-density of each row by itself, but {describe(member.term)} "
                "shares a number out among its rows. If that is an expected count, write "
                "jm.observe(x, Extended(yields, components)). If it is a penalty, return it as a "
                "term of its own, in jm.constraint(...)."
            )


def log_densities(objective: Objective, x: jax.Array) -> list[jax.Array]:
    """Each term's, without weights or frequencies."""
    values = objective.evaluate(x, objective.likelihood.rows)
    return [values[v] for v in objective.likelihood.rows]


def _uses_length(problem: Problem, length: int | None) -> bool:
    with precision.scope(problem.settings.dtype):
        parameters, data = arguments_of(problem, problem.start).in_order()
        traced = problem.likelihood.traced
        return uses_length(problem.settings.model, parameters, data, traced, length)


def _not_repeatable(member: Member, cause: str) -> ValueError:
    return ValueError(
        f"`frequencies` would not equal repeating the rows, because each row of "
        f"{describe(member.term)} {cause}. Work that out before the fit and pass it in `data`, or "
        "repeat the rows with np.repeat."
    )
