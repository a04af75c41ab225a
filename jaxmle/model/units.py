"""Gather a model's terms into samples, and say what their independent units are.

Columns of one length are one table, so the terms that read its row i make one unit. `clusters`
joins rows, or parts them.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxmle.model.binding import CLUSTERS, COPIES
from jaxmle.model.roles import Role, Roles, clusters_line
from jaxmle.model.samples import Member, Sample, connected
from jaxmle.model.terms import Term
from jaxmle.model.tracing import TracedModel
from jaxmle.model.weighting import already_summed, describe, position_of, unknown_term
from jaxmle.solver.arrays import Numeric


class Units:
    """The samples of a traced model. Everything is worked out when it is first asked for."""

    def __init__(self, traced: TracedModel, roles: Roles) -> None:
        self._traced, self._program, self._roles = traced, traced.program, roles
        self._terms = [term for term in traced.terms if term.observations]
        self._known_roles: dict[str | None, Role] = {}
        self.is_clustered = any(slot.name == CLUSTERS for slot in traced.slots)

    def role(self, term: Term) -> Role:
        """What a term is."""
        if not term.observations:
            return Role.CONSTANT
        if term.name not in self._known_roles:
            labelled = any(m.term.name == term.name and m.labels is not None for m in self._members)
            self._known_roles[term.name] = self._roles.of(term, labelled)
        return self._known_roles[term.name]

    def having(self, role: Role) -> list[Term]:
        """The terms with a role."""
        return [term for term in self._terms if self.role(term) is role]

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """The terms that have rows, in groups that are independent of each other."""
        members = [m for m in self._members if self.role(m.term) is Role.ROWS]
        labelled = tuple(member for member in members if member.labels is not None)
        others = connected([m for m in members if m.labels is None], Member.overlaps)
        return [*([Sample(labelled)] if labelled else []), *map(_with_common_shape, others)]

    def require_known(self, need: str) -> None:
        """Refuse unless the independent units are declared or proven.

        Args:
            need: What asks, as the subject of a sentence: "The bootstrap".
        """
        for term in self._terms:
            role = self.role(term)
            if role is Role.UNKNOWN or (role is Role.ROWS and term.summed):
                raise self._roles.refusal(term, need)
        if not self.samples and not self.having(Role.EVENTS):
            raise ValueError(
                f"{need} needs a sample of rows, but every term of this model is a constraint or "
                "a single number. Use covariance='hessian' and toys()."
            )
        for sample in self.samples:
            term, shape = sample.members[0][:2]
            is_declared = sample.is_clustered or any(m.term.unit_rank for m in sample.members)
            if not is_declared and sum(length > 1 for length in shape) > 1:
                raise ValueError(
                    f"{need} needs to know what is independent in {describe(term)}, which has "
                    f"the shape {shape}. If each row is, as a subject of a panel is, add "
                    f"{clusters_line(term, shape[:1])}. If each element is, as a pixel is, add "
                    f"{clusters_line(term, shape)}."
                )

    @functools.cached_property
    def name(self) -> str:
        """What the summary calls the units."""
        if all(sample.is_clustered for sample in self.samples):
            kinds = ["clusters"] * len(self.samples)
        else:
            kinds = ["clusters"] * self.is_clustered + ["rows"]
        return " and ".join(kinds + ["bins of events"] * bool(self.having(Role.EVENTS)))

    def count(self, inputs: Sequence[Numeric], per_fit: Sequence[bool]) -> Numeric:
        """How many of what `name` says each fit has."""
        bins = sum(map(self._count_values, self.having(Role.EVENTS)))
        return bins + sum(sample.size(inputs, per_fit, by_unit=True) for sample in self.samples)

    def observations(self, inputs: Sequence[Numeric], per_fit: Sequence[bool]) -> Numeric:
        """The n of BIC for each fit; NaN if the model hides it in a sum of its own."""
        count, repeated = self._observations
        for sample in repeated:
            count = count + sample.size(inputs, per_fit, by_unit=False)
        return count

    @functools.cached_property
    def _observations(self) -> tuple[np.float64, list[Sample]]:
        """The part that follows from shapes, and the samples whose part needs `frequencies`."""
        roles, count, members = self._roles, 0.0, []
        columns = roles.data | roles.closed_over
        for member in self._members:
            if not member.shape and not roles.reads(member.term, columns):
                continue  # whatever it is, it holds no data
            term, role = member.term, self.role(member.term)
            if role is Role.ROWS and (term.observations > 1 or term.family is None):
                members.append(member._replace(labels=None))
            elif role is Role.CONSTRAINT:
                # A single measurement in `data` is treated like a constraint, but is data.
                count += not term.constraint and bool(roles.reads(term, roles.data))
            elif term.family is not None and role is not Role.CONSTANT:
                count += self._count_values(term)
            elif role is not Role.CONSTANT and roles.arrays(term, columns):
                count += term.observations if member.shape else math.nan

        def linked(one: Member, other: Member) -> bool:
            # Each `observe` is a draw of its own, unless a common column ties it to another.
            if one.term.family and other.term.family:
                common = roles.arrays(one.term, roles.arrays(other.term, columns))
                if not any(self._program.shape(v)[0] == one.table for v in common):
                    return False
            return one.overlaps(other)

        samples = list(map(_with_common_shape, connected(members, linked)))
        repeated = [s for s in samples if any(m.frequencies is not None for m in s.members)]
        count += sum(s.size((), (), by_unit=False) for s in samples if s not in repeated)
        return np.float64(count), repeated

    def _count_values(self, term: Term) -> int:
        """One vector, however correlated, is as many observations as it has elements."""
        is_one_vector = term.observations == 1 and term.value is not None
        return self._program.size(term.value or 0) if is_one_vector else term.observations

    @functools.cached_property
    def _members(self) -> list[Member]:
        members = list(map(self._member, self._terms))
        return self._with_labels(members) if self.is_clustered else members

    def _member(self, term: Term) -> Member:
        shape, slots = self._program.shape(term.rows), self._traced.slots
        copies = (i for i, slot in enumerate(slots) if slot.label == f"{COPIES}[{term.name!r}]")
        return Member(
            term,
            shape[: term.unit_rank or None],
            *self._table(term),
            frequencies=position_of(self._program, term.frequency),
            copies=next(copies, None),
        )

    def _table(self, term: Term) -> tuple[int | None, range]:
        """The length of the columns that a term reads row by row, and which rows it reads."""
        roles, shape = self._roles, self._program.shape
        if not shape(term.rows):
            return None, range(0)
        sources, every = roles.sources(term), range(shape(term.rows)[0])
        # An array of indices that the model closes over picks rows; it is no column.
        constants = {v for v in roles.closed_over if self._program.kind(v) != "i"}
        for columns in (roles.data, constants):
            places = [
                (shape(variable)[0], span)
                for variable, axis, span in sources.inputs
                if variable in columns and axis == 0
            ] + [
                (shape(column)[0], span)
                for variable, axis, span in sources.opaque
                for column in self._program.upstream([variable]) & columns
                if shape(column)[:1] == (shape(variable)[axis],)
            ]
            # Whole columns come first. A row that reads several, as a lag does, is the last one.
            if places:
                return max(places, key=lambda at: (at[0] == len(at[1]), at[0], at[1].start))
        return None, every

    def _with_labels(self, members: list[Member]) -> list[Member]:
        given = {s.label: i for i, s in enumerate(self._traced.slots) if s.name == CLUSTERS}
        names = [term.name for term in self._terms if not term.constraint]
        for label in given.keys() - {CLUSTERS, *(f"{CLUSTERS}[{name!r}]" for name in names)}:
            raise unknown_term("clusters", label.removeprefix(CLUSTERS).strip("[]'"), names)

        def own(member: Member) -> int | None:
            return given.get(f"{CLUSTERS}[{member.term.name!r}]")

        found, used = [], set()
        for member in members:
            position = own(member)
            if position is None and self._roles.of(member.term, False) is not Role.CONSTRAINT:
                # The labels of a term are also those of any other term of the same rows.
                twins = [own(m) for m in members if m.overlaps(member) and own(m) is not None]
                position = given.get(CLUSTERS, twins[0] if twins else None)
            labelled = None if position is None else self._labelled(member, position)
            if labelled is None and position is not None and position == own(member):
                raise self._wrong_shape(member.term, position)
            used |= {position} if labelled else set()
            found.append(labelled or member)
        if not used:
            first = next((term for term in self._terms if not term.constraint), self._terms[0])
            raise self._wrong_shape(first, next(iter(given.values())))
        return found

    def _labelled(self, member: Member, position: int) -> Member | None:
        labels, rows = self._traced.slots[position].shape, self._program.shape(member.term.rows)
        if labels == rows[: len(labels)]:
            return member._replace(shape=labels, labels=position)
        if labels == (member.table, *rows[1 : len(labels)]):
            shape = rows[: len(labels)]
            return member._replace(shape=shape, labels=position, labels_span=member.span)
        return None

    def _wrong_shape(self, term: Term, position: int) -> ValueError:
        if not self._program.shape(term.rows):
            return already_summed(term, "`clusters`")
        return ValueError(
            f"`clusters` has shape {self._traced.slots[position].shape}, but {describe(term)} has "
            f"log-densities of shape {self._program.shape(term.rows)}. Give a label for each row."
        )


def _with_common_shape(members: list[Member]) -> Sample:
    """Terms that differ beyond their first axis have only that in common."""
    if len({member.shape[1:] for member in members}) > 1:
        members = [member._replace(shape=member.shape[:1]) for member in members]
    return Sample(tuple(members))
