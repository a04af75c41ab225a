"""Decide what each term is: rows of a sample, a histogram of events, or a constraint.

The user declares it, or the traced program proves it. Otherwise the term is `UNKNOWN`, and the
calls that need to know refuse. Nothing here depends on which parameters are fixed.
"""

import enum
import functools
from collections.abc import Collection, Iterable

import numpy as np

from jaxmle.distributions.discrete import Multinomial
from jaxmle.distributions.histograms import Histogram
from jaxmle.model.row_sources import RowSources, ancestors, follow_rows, is_quadratic
from jaxmle.model.terms import Term
from jaxmle.model.tracing import TracedModel
from jaxmle.model.weighting import already_summed, describe


class Role(enum.Enum):
    """What a term is."""

    ROWS = enum.auto()  # a log-density for each row of a sample
    EVENTS = enum.auto()  # a histogram, whose independent units are the events that it counts
    CONSTRAINT = enum.auto()
    CONSTANT = enum.auto()  # no parameter reaches it, or it is what a sample adds beside its rows
    UNKNOWN = enum.auto()


class Roles:
    """The role of each term of a traced model.

    Args:
        traced: The model.
        data: The variables of the entries of `data`.
        closed_over: The variables of the arrays that the model closes over.
    """

    def __init__(
        self, traced: TracedModel, data: Collection[int], closed_over: Collection[int]
    ) -> None:
        self.program, self.terms = traced.program, traced.terms
        self.parameters = traced.program.inputs[: traced.parameter_count]
        self.data, self.closed_over = set(data), set(closed_over)
        self._reached = functools.cache(functools.partial(ancestors, self.program))
        self._sources = functools.cache(functools.partial(follow_rows, self.program))

    def sources(self, term: Term) -> RowSources:
        """What a term's rows are made of."""
        return self._sources(term.rows)

    def reads(self, term: Term, among: Iterable[int]) -> set[int]:
        """Those of some variables on which a term depends."""
        return self._reached(term.rows).intersection(among)

    def arrays(self, term: Term, among: Iterable[int]) -> set[int]:
        """`reads`, without single numbers."""
        return {v for v in self.reads(term, among) if self.program.size(v) > 1}

    def of(self, term: Term, labelled: bool) -> Role:
        """A term's role. `labelled` says that `clusters` has labels for its rows."""
        shape = self.program.shape(term.rows)
        if term.constraint:
            return Role.CONSTRAINT
        if not term.observations or not self.reads(term, self.parameters):
            return Role.CONSTANT
        if labelled or term.factor is not None:
            return Role.ROWS
        if _counts_events(term):
            return Role.EVENTS
        if self._is_proven_constraint(term):
            return Role.CONSTRAINT
        if not shape or self._has_only_own_parameters(term):
            return Role.UNKNOWN
        return Role.ROWS if self._reads_a_sample(term) else Role.UNKNOWN

    def refusal(self, term: Term, need: str) -> ValueError:
        """The error for a term whose role is `UNKNOWN`, with the line to add."""
        mark = "If it is outside knowledge of parameters, return jm.constraint(...) around it."
        is_single = not self.program.shape(term.rows)
        if term.family is None and not self.arrays(term, self.data | self.closed_over):
            return ValueError(
                f"{need} needs to know what {describe(term)} is, as it reads no sample. {mark} "
                "If it is minus an expected count, write the sample as jm.observe(x, "
                "Extended(yields, components))."
            )
        if term.summed or (term.family is None and is_single):
            return ValueError(f"{already_summed(term, need)} {mark}")
        if is_single:
            return ValueError(
                f"{need} needs independent rows, but {describe(term)} is a single observation. "
                f"{mark} If it is the data, use covariance='hessian' and toys()."
            )
        return ValueError(
            f"{need} needs to know whether {describe(term)} is a sample. {mark} If its rows are "
            f"independent observations, add {clusters_line(term, self.program.shape(term.rows))}."
        )

    def divides_by_its_length(self, term: Term) -> bool:
        """Whether a bare term may share one number out among its rows, as in -N / len(x)."""
        program, length = self.program, term.observations
        if term.family is not None or length < 2:
            return False
        for op in (program.producers.get(v) for v in self._reached(term.rows)):
            if op and op.name in ("div", "mul"):
                factor = length if op.name == "div" else 1 / length
                for share, other in (op.inputs, op.inputs[::-1]):
                    reached = self._reached(share)
                    if (
                        np.allclose(program.literals.get(other, 0), factor, atol=0)
                        and not reached.isdisjoint(self.parameters)
                        and all(program.size(v) == 1 for v in reached & self.data)
                    ):
                        return True
        return False

    def _is_proven_constraint(self, term: Term) -> bool:
        if self.arrays(term, self.data) or (term.observations > 1 and self.reads(term, self.data)):
            return False
        others = [t for t in self.terms if t.name != term.name and not t.constraint]
        # Data of one row is a short sample, unless it stands beside a longer one.
        is_one_row = self.program.shape(term.rows) and self.reads(term, self.data)
        if is_one_row and not any(self.arrays(t, self.data) for t in others):
            return False
        if term.family is None:
            bare = [t for t in others if t.family is None and self._reads_a_sample(t)]
            if bare and self._may_be_expected_count(term, bare):
                return False
        if not self.arrays(term, self.closed_over):
            # One measured number has no scatter to estimate. With no other term it is the sample.
            is_given = term.family is not None or self.reads(term, self.data | self.closed_over)
            if term.observations == 1:
                return bool(others) or not self.program.shape(term.rows)
            return not is_given or self._has_only_own_parameters(term)
        if term.observations == 1:
            return term.family is not None and any(self.arrays(t, self.data) for t in others)
        return self._has_only_own_parameters(term)

    def _may_be_expected_count(self, term: Term, samples: list[Term]) -> bool:
        """Whether a term could be the -N of Σ log(N f) - N, written out by hand."""
        program, own = self.program, self.reads(term, self.parameters)
        if not is_quadratic(program, self.parameters, term.rows):
            return True
        moved, ops = program.downstream(own), program.needed(t.rows for t in samples)
        return any(op.name == "log" and op.inputs[0] in moved for op in ops)

    def _reads_a_sample(self, term: Term) -> bool:
        """Arrays that the model closes over are a sample unless `data` holds a different one."""
        if term.constraint or not self.program.shape(term.rows):
            return False
        if self.reads(term, self.data):
            return True
        columns = {v for t in self.terms if not t.constraint for v in self.arrays(t, self.data)}
        lengths = {self.program.shape(v)[0] for v in columns}
        is_given = term.family is not None or bool(self.reads(term, self.closed_over))
        return is_given and (not lengths or self.program.shape(term.rows)[0] in lengths)

    def _has_only_own_parameters(self, term: Term) -> bool:
        """Whether no two rows have a parameter in common, so that none repeats a measurement."""
        sources, program = self.sources(term), self.program
        if term.observations == 1 or program.upstream(sources.whole).intersection(self.parameters):
            return False
        # A stack of single numbers, as from jnp.array([a, b]), is like an array of parameters.
        for source in sources.opaque:
            op = program.producers[source.variable]
            is_stack = op.name in ("concatenate", "stack") and all(
                program.size(v) == 1 and self._reached(v).isdisjoint(self.data) for v in op.inputs
            )
            if not is_stack and self._reached(source.variable).intersection(self.parameters):
                return False
        shapes = [
            program.shape(s.variable) for s in sources.inputs if s.variable in self.parameters
        ]
        return all(len(shape) >= len(program.shape(term.rows)) for shape in shapes)


def clusters_line(term: Term, shape: tuple[int, ...]) -> str:
    """The argument that makes each element of this shape an independent unit of a term."""
    count = " * ".join(map(str, shape))
    labels = f"np.arange({count})" + (f".reshape{shape}" if len(shape) > 1 else "")
    return f"clusters={labels}" if term.name is None else f"clusters={{{term.name!r}: {labels}}}"


def _counts_events(term: Term) -> bool:
    family = term.family and term.distribution(term.parameters)
    is_one_multinomial = isinstance(family, Multinomial) and term.observations == 1
    return is_one_multinomial or isinstance(family, Histogram)
