"""What a model's terms are to a statistician: samples of independent units, and constraints.

Inference asks its questions about a model here, and never reads the traced program itself.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxmle.distributions.discrete import Multinomial
from jaxmle.ir import rowwise
from jaxmle.model.binding import FACTORS
from jaxmle.model.roles import Role, Roles
from jaxmle.model.row_links import RowLinks, row_links
from jaxmle.model.samples import Member
from jaxmle.model.terms import Term
from jaxmle.model.tracing import Form, TracedModel
from jaxmle.model.units import Units
from jaxmle.model.weighting import describe, position_of


class CannotReplace(ValueError):
    """New draws in place of the observed values would not be a simulation of the model."""


class Column(NamedTuple):
    """An array that a model reads: an entry of the data, or one that it closes over."""

    position: int  # among the inputs of a problem
    label: str | None  # None if it is closed over
    shape: tuple[int, ...]


class Structure:
    """The answers for one traced model. Each is worked out when it is first asked for.

    Args:
        traced: The model.
        moving: The variables that depend on a free parameter.
    """

    def __init__(self, traced: TracedModel, moving: Collection[int]) -> None:
        self._traced, self._program, self._moving = traced, traced.program, set(moving)
        self.terms = traced.terms

    @functools.cached_property
    def units(self) -> Units:
        """The samples and their independent units."""
        if joint := self._traced.joint:
            # The densities of latent variables hold no observations.
            terms = tuple(term for term in joint.terms if not self.is_prior(term))
            return Structure(dataclasses.replace(joint, terms=terms), ()).units
        return Units(self._traced, self._roles)

    def is_prior(self, term: Term) -> bool:
        """Whether a term of the joint model is a density of latent variables, and not of data."""
        assert self._traced.joint is not None
        program, slots = self._traced.joint.program, self._traced.slots
        reached = program.upstream([term.rows if term.value is None else term.value])
        read = [i for i, variable in enumerate(program.inputs) if variable in reached]
        has_data = any(
            i >= self._traced.parameter_count and program.shape(program.inputs[i]) for i in read
        )
        return not has_data and any(slots[i].form == Form.LATENT for i in read if i < len(slots))

    def refuse_latent(self, need: str, otherwise: str = "") -> None:
        """Refuse a marginal likelihood, for a question that needs the density of each row."""
        if self._traced.joint:
            raise CannotReplace(
                f"{need} cannot be used with `latent`: it needs a density for each row, and rows "
                f"that share a latent variable have only one together.{otherwise}"
            )

    @functools.cached_property
    def _roles(self) -> Roles:
        data = [variable for variable, column in self.columns.items() if column.label]
        return Roles(self._traced, data, self.columns.keys() - data)

    @functools.cached_property
    def observed_terms(self) -> list[Term]:
        """The terms that came from `observe`."""
        return [term for term in self.terms if term.value is not None]

    def shape_of_rows(self, term: Term) -> tuple[int, ...]:
        """The shape of a term's log-densities."""
        return self._program.shape(term.rows)

    def shape_of_values(self, term: Term) -> tuple[int, ...]:
        """The shape of what `observe` was given, or of the log-densities of a bare term."""
        return self._program.shape(term.rows if term.value is None else term.value)

    def size_of_values(self, term: Term) -> int:
        """The number of elements in `shape_of_values`."""
        return math.prod(self.shape_of_values(term))

    def depends_on_free(self, term: Term, *fields: str) -> bool:
        """Whether a free parameter reaches these fields of a term's distribution, or any field."""
        distribution = term.distribution(term.parameters)
        variables = [getattr(distribution, field) for field in fields] or term.parameters
        return not self._moving.isdisjoint(variables)

    def position_of_frequencies(self, term: Term) -> int | None:
        """Where a term's `frequencies` are among the inputs of a problem, if it has any."""
        return position_of(self._program, term.frequency)

    @functools.cached_property
    def columns(self) -> dict[int, Column]:
        """The data and the closed-over arrays, without weights and frequencies, by variable."""
        slots, found = self._traced.slots, {}
        for i, variable in list(enumerate(self._program.inputs))[self._traced.parameter_count :]:
            if i >= len(slots) or slots[i].name not in FACTORS:
                label = slots[i].label if i < len(slots) else None
                found[variable] = Column(i, label, self._program.shape(variable))
        return found

    def observed_column(self, term: Term) -> Column | None:
        """The column that a term observes as it stands, if there is one."""
        return None if term.value is None else self.columns.get(term.value)

    def covariates(self, term: Term) -> list[Column]:
        """The columns with an element for each row on which the fitted centre of a term depends."""
        variables = self._moving.intersection(self._centre(term))
        return [self.columns[v] for v in self._per_row(term, variables)]

    def read_by_centre(self, term: Term) -> list[Column]:
        """The columns, of any shape, on which the centre of a term depends."""
        return [self.columns[v] for v in sorted(self._read_by(self._centre(term)))]

    def is_curve_in(self, term: Term, column: Column, with_scatter: bool) -> bool:
        """Whether each row's centre, and its scatter, is one function of that row of a column."""
        program, source = self._program, self._program.inputs[column.position]
        variables = term.parameters if with_scatter else self._centre(term)
        if program.kind(source) != "f" or self._per_row(term, variables) != [source]:
            return False
        reached = program.downstream([source]).intersection(variables)
        return all(rowwise.is_rowwise_in(program, variable, [source]) for variable in reached)

    def is_constraint(self, term: Term) -> bool:
        """Whether a term is outside knowledge of some parameters, and not a sample."""
        return not self._traced.joint and self.units.role(term) is Role.CONSTRAINT

    def has_rows(self, term: Term) -> bool:
        """Whether a term has a log-density for each row of a sample."""
        return not self._traced.joint and self.units.role(term) is Role.ROWS

    def is_unknown(self, term: Term) -> bool:
        """Whether it is neither declared nor proven if a term is a sample or a constraint."""
        return bool(self._traced.joint) or self.units.role(term) is Role.UNKNOWN

    def row_links(self, member: Member) -> RowLinks:
        """What the traced program shows of a row's dependence on other rows of the data."""
        tables = {m.table for sample in self.units.samples for m in sample.members}
        return row_links(self._roles, member, tables)

    def divides_by_its_length(self, term: Term) -> bool:
        """Whether a bare term may share one number out among its rows, as in -N / len(x)."""
        return self._roles.divides_by_its_length(term)

    def ingredients(self, term: Term) -> list[int]:
        """For `Objective.evaluate`: a term's rows, and if it is one number, what that is made of.

        Those are the parameters of its distribution, or the arrays that the model summed.
        """
        program = self._program
        if term.observations != 1:
            return [term.rows]
        if term.family is not None:
            return [term.rows, *term.parameters]
        totals = (
            op.inputs
            for op in program.needed([term.rows])
            if op.name in ("reduce_sum", "dot_general") and not program.shape(op.outputs[0])
        )
        return [term.rows, *(v for inputs in totals for v in inputs)]

    def factor_positions(self, term: Term) -> list[int]:
        """Where a term's weights and frequencies are among the inputs of a problem."""
        reached = set() if term.factor is None else self._program.upstream([term.factor])
        return [i for i, variable in enumerate(self._program.inputs) if variable in reached]

    def require_replaceable(self, need: str) -> None:
        """Refuse unless new draws in place of the observed values would simulate the model.

        That is what toys and Asimov data assume.

        Args:
            need: What asks, as the subject of a sentence: "upper_limit()".

        Raises:
            CannotReplace: With the cause, and what to write instead.
        """
        self.refuse_latent(need)
        for term in self.terms:
            if term.family is None and term.observations:
                raise CannotReplace(
                    f"{need} needs to know the distribution, but {describe(term)} is a bare "
                    "log-density. Return jm.observe(y, distribution), with one of "
                    "jaxmle.distributions."
                )
        if self.units.is_clustered or any(term.factor is not None for term in self.terms):
            raise CannotReplace(
                f"{need} cannot use `weights`, `frequencies` or `clusters`: such rows are not "
                "independent draws from the model."
            )
        shaping = self._read_by(v for term in self.observed_terms for v in _shaping(term))
        for term in self.observed_terms:
            assert term.value is not None
            if term.value in self._moving:
                raise CannotReplace(
                    f"{need} replaces the observed values, but those of {describe(term)} depend "
                    "on a parameter. Observe what was measured: write jm.observe(0.0, "
                    "Normal(a, 1)) in place of jm.observe(a, Normal(0, 1))."
                )
            if self._read_by([term.value]) & shaping:
                raise CannotReplace(
                    f"{need} replaces the observed values, but those of {describe(term)} also "
                    "feed a distribution, as in an autoregression, so that would not simulate "
                    "the model."
                )

    def _read_by(self, variables: Iterable[int]) -> set[int]:
        """The columns that some variables depend on."""
        return self._program.upstream(variables).intersection(self.columns)

    def _per_row(self, term: Term, variables: Iterable[int]) -> list[int]:
        length = self.shape_of_values(term)[:1]
        return sorted(v for v in self._read_by(variables) if self._program.shape(v)[:1] == length)

    def _centre(self, term: Term) -> Sequence[int]:
        loc = getattr(term.distribution(term.parameters), "loc", None)
        return [loc] if isinstance(loc, int) else term.parameters


def _shaping(term: Term) -> Sequence[int]:
    """The variables of a term's distribution. A multinomial's total may come from its counts."""
    return term.parameters[isinstance(term.distribution(term.parameters), Multinomial) :]
