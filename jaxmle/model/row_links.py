"""What a traced program shows of how a term's rows depend on other rows of the data."""

from collections.abc import Collection
from typing import NamedTuple

from jaxmle.ir.convolution import CONVOLUTION
from jaxmle.ir.program import Op, Program
from jaxmle.model.roles import Roles
from jaxmle.model.row_sources import follow_rows
from jaxmle.model.samples import Member

# Where the rows cannot be followed through one of these, it does mix them.
_MIXING = {
    "concatenate", CONVOLUTION, "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum",
    "pad", "rev", "scan", "sort",
}  # fmt: skip


class RowLinks(NamedTuple):
    """Positions are among the inputs of a problem."""

    statistic: bool  # every row reads something made of a whole column, such as its mean
    opaque: bool = False  # a column passes through an operation that may mix its rows
    mixed: bool = False  # one that surely does
    lagged: bool = False  # a row reads its neighbours, by slices
    conditional: bool = False  # only covariates are linked, and never the observed values
    data: tuple[int, ...] = ()  # the positions of the columns of its table that it reads
    closed_over: tuple[int, ...] = ()  # those of closed-over arrays with an element for each row


def row_links(roles: Roles, member: Member, tables: Collection[int | None]) -> RowLinks:
    """The links of one term, in a model whose samples have these numbers of rows."""
    program, term = roles.program, member.term
    sources = roles.sources(term)
    hidden = program.upstream(source.variable for source in sources.opaque)
    by_row = {source.variable for source in sources.inputs} | hidden
    columns = {v for v in roles.data if program.shape(v) and program.shape(v)[0] in tables}
    if member.table is None:  # its rows are cut or reshaped out of the columns
        totals = (op for op in program.needed([term.rows]) if _is_total(program, op))
        summarised = program.upstream(v for op in totals for v in op.inputs)
        return RowLinks(bool(summarised & (columns | roles.arrays(term, by_row & roles.data))))

    def positions(variables: set[int]) -> tuple[int, ...]:
        own = (v for v in sorted(variables) if program.shape(v)[:1] == (member.table,))
        return tuple(map(program.inputs.index, own))

    touched = program.downstream(columns)
    return RowLinks(
        statistic=not touched.isdisjoint(sources.whole),
        opaque=not columns.isdisjoint(hidden),
        mixed=any(
            program.producers[source.variable].name in _MIXING and source.variable in touched
            for source in sources.opaque
        ),
        lagged=len({source.span for source in sources.inputs if source.variable in columns}) > 1,
        conditional=_is_conditional(roles, member, touched),
        data=positions(roles.reads(term, roles.data)),
        closed_over=positions(by_row & roles.closed_over),
    )


def _is_conditional(roles: Roles, member: Member, touched: set[int]) -> bool:
    program, term = roles.program, member.term
    if term.value is None:
        return False
    values = follow_rows(program, term.value)
    responses = program.upstream([term.value]) & roles.data
    plain = not values.opaque and touched.isdisjoint(values.whole)
    return plain and responses.isdisjoint(program.upstream(term.parameters))


def _is_total(program: Program, op: Op) -> bool:
    reduces = op.name.startswith("reduce_") and program.size(op.outputs[0]) == 1
    return reduces or op.name == "sort"
