"""Samples: terms that have independent units in common, and the unit of each of their rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.model.data import concrete_on_host
from jaxmle.model.terms import Term
from jaxmle.solver.arrays import Numeric, array_module


class Member(NamedTuple):
    """A term's place in a sample. Positions are among the inputs of a problem."""

    term: Term
    shape: tuple[int, ...]  # the leading axes of its log-densities, which tell its rows apart
    table: int | None  # the length of the columns that it reads row by row, if there are any
    span: range  # which of their rows
    frequencies: int | None = None  # the position of its `frequencies`
    labels: int | None = None  # the position of its `clusters`
    labels_span: range | None = None  # which of those are its own, if not all
    copies: int | None = None  # the position of how often a bootstrap drew each row's cluster

    def overlaps(self, other: Member) -> bool:
        """Whether two terms read some row in common."""
        if self.table is None or self.table != other.table:
            return False
        if self.span == other.span:
            return True
        plain = self.frequencies is None and other.frequencies is None
        return plain and bool(np.intersect1d(_indices(self.span), _indices(other.span)).size)


class Sample(NamedTuple):
    """Terms whose rows are drawn together: those of the same rows, or all that have `clusters`."""

    members: tuple[Member, ...]

    @property
    def is_clustered(self) -> bool:
        """Whether its units are the user's clusters."""
        return self.members[0].labels is not None

    @property
    def has_fixed_size(self) -> bool:
        """False if the number of units is random too."""
        terms = (member.term for member in self.members if member.term.family)
        return all(term.distribution(term.parameters).has_fixed_size for term in terms)

    def units(self, inputs: Sequence[Numeric]) -> tuple[list[Numeric], int]:
        """For each member, the number of each row's unit; and a bound on those numbers.

        The inputs are those of one fit, and may be traced.
        """
        if not self.is_clustered:
            width = math.prod(self.members[0].shape[1:])
            numbers = [
                (_indices(m.span)[:, None] * width + np.arange(width)).reshape(m.shape)
                for m in self.members
            ]
            return numbers, max(m.span[-1] + 1 for m in self.members) * width
        labels = [_labels(member, inputs, ()) for member in self.members]
        xp = array_module(*labels)
        ordered = xp.sort(xp.concatenate([own.ravel() for own in labels]))
        return [xp.searchsorted(ordered, own) for own in labels], len(ordered)

    def size(self, inputs: Sequence[Numeric], per_fit: Sequence[bool], by_unit: bool) -> Numeric:
        """The number of units in each fit, or if not `by_unit` of the values in them."""
        if self.is_clustered:
            return self._count_clusters(inputs, per_fit)
        sizes = [math.prod(m.shape) if by_unit else m.term.observations for m in self.members]
        if len({member.span for member in self.members}) > 1:
            per_row = np.zeros(self.members[0].table or 0)
            for member, size in zip(self.members, sizes, strict=True):
                rows = _indices(member.span)
                per_row[rows] = np.maximum(per_row[rows], size / len(rows))
            return per_row.sum()
        if all(member.frequencies is None for member in self.members):
            return max(sizes)
        given = self.frequencies(inputs, per_fit)
        xp, total = array_module(*given), sizes[0] * given[0].mean(axis=1)
        if len(given) > 1:
            each = np.array(sizes)[None, :, None]
            largest = xp.where(same_rows(given), each, 0).max(axis=1)
            total = (largest.astype(total.dtype) * xp.stack(given).mean(axis=2)).sum(axis=0)
        own = any(m.frequencies is not None and per_fit[m.frequencies] for m in self.members)
        return total if own else total[0]

    def frequencies(self, inputs: Sequence[Numeric], per_fit: Sequence[bool]) -> list[Numeric]:
        """Each member's frequency of each row, as arrays of one shape: (fits or 1, rows)."""
        given = []
        for i in (member.frequencies for member in self.members):
            array = np.ones(1) if i is None else concrete_on_host(inputs[i])
            array = array if i is not None and per_fit[i] else array[None]
            given.append(array.astype(float).mean(axis=tuple(range(2, array.ndim))))
        return given if len(given) == 1 else list(array_module(*given).broadcast_arrays(*given))

    def _count_clusters(self, inputs: Sequence[Numeric], per_fit: Sequence[bool]) -> Numeric:
        own = [m.labels is not None and per_fit[m.labels] for m in self.members]
        labels = [
            _labels(member, inputs, (slice(None),) * flag)[() if flag else None]
            for member, flag in zip(self.members, own, strict=True)
        ]
        xp, fits = array_module(*labels), np.broadcast_shapes(*(a.shape[:1] for a in labels))
        flat = [a.reshape(len(a), math.prod(a.shape[1:])) for a in labels]
        rows = xp.concatenate([xp.broadcast_to(a, (*fits, a.shape[1])) for a in flat], axis=1)
        count = 1 + xp.count_nonzero(xp.diff(xp.sort(rows, axis=1), axis=1), axis=1)
        return count if any(own) else count[0]


def same_rows(frequencies: Sequence[Numeric]) -> Numeric:
    """Terms whose frequencies differ are different samples, whatever columns they read.

    Element [i, j, fit] says that term i is the first whose frequencies are those of term j.
    """
    xp = array_module(*frequencies)
    equal = xp.stack([xp.stack([(a == b).all(axis=1) for b in frequencies]) for a in frequencies])
    return equal.argmax(axis=0)[None] == np.arange(len(frequencies))[:, None, None]


def connected[Item](
    items: Sequence[Item], linked: Callable[[Item, Item], bool]
) -> list[list[Item]]:
    """The groups that some pairwise links make, each in the order given."""
    group = list(range(len(items)))
    for i, j in itertools.combinations(range(len(items)), 2):
        if group[i] != group[j] and linked(items[i], items[j]):
            group = [group[i] if g == group[j] else g for g in group]
    return [
        [item for item, own in zip(items, group, strict=True) if own == g]
        for g in dict.fromkeys(group)
    ]


def _indices(span: range) -> np.ndarray:
    return np.arange(span.start, span.stop, span.step)


def _labels(member: Member, inputs: Sequence[Numeric], leading: tuple[slice, ...]) -> Numeric:
    assert member.labels is not None
    labels, span = concrete_on_host(inputs[member.labels]), member.labels_span
    return labels if span is None else labels[(*leading, slice(span.start, span.stop, span.step))]
