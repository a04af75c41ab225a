"""Batches whose fits have data of different lengths.

Where the rows are provably independent, they are padded to a few common lengths, and the
padding gets a frequency of zero. Otherwise there is one problem for each length.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.engine import precision
from jaxmle.engine.draft import draft_of
from jaxmle.engine.posing import pose
from jaxmle.engine.problem import Problem, Settings
from jaxmle.likelihood import rowwise
from jaxmle.likelihood.binding import FREQUENCIES
from jaxmle.likelihood.columns import Each, column_names, numeric, owned
from jaxmle.likelihood.tracing import ignores_length

SHORTEST = 64  # padded lengths are this times a power of four
WASTE = 2**22  # padded elements that cost less than a compilation


class Uneven(NamedTuple):
    """Arrays of different lengths, end to end."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def padded(self, fits: np.ndarray, length: int) -> Each:
        """The last row is repeated, since it is as possible as any."""
        last = np.maximum(self.lengths[fits, None] - 1, 0)
        index = self.starts[fits, None] + np.minimum(np.arange(length), last)
        return Each(self.values.take(index, axis=0, mode="clip"))


def pose_any(
    settings: Settings, data: Any, start: Any, fixed: Any, bounds: Any
) -> "Problem | Ragged":
    if not settings.batch:
        return pose(settings, data, start, fixed, bounds)
    columns = {
        name: _map_each(_joined, data[name]) for name in settings.model.ordered(column_names(data))
    }
    if not any(isinstance(leaf, Uneven) for leaf in _leaves(columns)):
        return pose(settings, data, start, fixed, bounds)
    return Ragged(settings, _copied(columns), _copied(start), _copied(fixed), copy.deepcopy(bounds))


@dataclasses.dataclass(frozen=True)
class Ragged:
    settings: Settings
    data: dict[str, Any]
    start: Any
    fixed: Any
    bounds: Any
    only: int | None = None  # the fit that this stands for, if it is a single one

    @functools.cached_property
    def groups(self) -> list[tuple[np.ndarray, Problem]]:
        """Problems, each with the positions of its fits in the batch."""
        uneven = [leaf.lengths for leaf in _leaves(self.data) if isinstance(leaf, Uneven)]
        each = [
            leaf
            for leaf in _leaves((self.data, self.start, self.fixed, self.bounds))
            if isinstance(leaf, Each)
        ]
        counts = {*map(len, uneven), *(len(leaf) for item in each for leaf in _arrays(item.values))}
        if len(counts) > 1:
            raise ValueError(
                f"Every jm.each must have the same number of fits, but they have {sorted(counts)}."
            )
        shapes, kinds = np.unique(np.column_stack(uneven), axis=0, return_inverse=True)
        if np.all(shapes == shapes[:, :1]) and (padded := self._padded_groups(uneven[0])):
            return padded
        return [(fits, self._pose(fits, None)) for fits in _members(kinds.ravel())]

    def take(self, index: Any) -> "Ragged":
        if np.ndim(index) == 0 and not isinstance(index, slice):
            return dataclasses.replace(self, only=int(index))

        def some(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                return Uneven(leaf.values, leaf.starts[index], leaf.lengths[index])
            return _pick(leaf, index)

        return Ragged(self.settings, *_map(some, (self.data, self.start, self.fixed, self.bounds)))

    @functools.cached_property
    def single(self) -> Problem:
        def one(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                return leaf.values[leaf.starts[self.only] :][: leaf.lengths[self.only]]
            return _pick(leaf, self.only).values if isinstance(leaf, Each) else leaf

        arguments = _map(one, (self.data, self.start, self.fixed, self.bounds))
        return pose(self.settings._replace(batch=False), *arguments)

    def _padded_groups(self, lengths: np.ndarray) -> list[tuple[np.ndarray, Problem]] | None:
        sizes = SHORTEST * 4 ** np.ceil(np.log2(np.maximum(lengths / SHORTEST, 1)) / 2).astype(int)
        for size in np.unique(sizes)[:-1]:
            longer = sizes[sizes > size].min()
            if np.count_nonzero(sizes == size) * longer < WASTE:
                sizes[sizes == size] = longer
        groups = []
        for fits in _members(sizes):
            length = int(sizes[fits[0]])
            try:
                terms = self._paddable_terms(self._pose(fits[:1], length))
            except (TypeError, ValueError):
                return None
            if not terms:
                return None
            groups.append(
                (fits, self._pose(fits, length, terms, np.arange(length) < lengths[fits, None]))
            )
        return groups

    def _paddable_terms(self, problem: Problem) -> list[str | None] | None:
        """The terms that read uneven data, if padding it changes none of their other rows."""
        traced = problem.likelihood.traced
        paths = jax.tree_util.tree_leaves_with_path(self.data, _is_leaf)
        labels = {
            path[0].key + jax.tree_util.keystr(path[1:])
            for path, leaf in paths
            if isinstance(leaf, Uneven)
        }
        program, slots = traced.program, traced.slots
        sources = {
            v for v, slot in zip(program.inputs, slots, strict=False) if slot.label in labels
        }
        terms = [term for term in traced.terms if term.rows in program.downstream(sources)]
        with precision.scope(self.settings.dtype):
            arguments = [a for group in draft_of(problem, problem.start).arguments() for a in group]
            safe = ignores_length(self.settings.model, arguments, slots, labels)
        safe = safe and all(
            program.shape(t.rows) and rowwise.allows_padding(program, t.rows, sources)
            for t in terms
        )
        return [term.name for term in terms] if safe else None

    def _pose(
        self, fits: np.ndarray, length: int | None, terms: Any = (), mask: Any = None
    ) -> Problem:
        def some(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                return leaf.padded(fits, leaf.lengths[fits[0]] if length is None else length)
            return _pick(leaf, fits)

        data, *rest = _map(some, (self.data, self.start, self.fixed, self.bounds))
        if terms:
            given = data.get(FREQUENCIES, {})
            given = given if isinstance(given, dict) else {terms[0]: given}
            data[FREQUENCIES] = given | {
                name: Each(mask * given[name].values if name in given else mask) for name in terms
            }
        return pose(self.settings, data, *rest)


def merged(source: Problem | Ragged, answer: Callable[[Any, Problem], Any]) -> Any:
    """`answer(fits, problem)` for each group, as one tree of arrays in the batch's order."""
    if isinstance(source, Problem):
        return answer(..., source)
    order = np.argsort(np.concatenate([fits for fits, _ in source.groups]))
    answers = [answer(*group) for group in source.groups]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *answers)


def _joined(each: Each) -> Any:
    rows = each.values
    if isinstance(rows, dict):
        return {key: _joined(Each(value)) for key, value in rows.items()}
    if (
        not isinstance(rows, list | tuple)
        and getattr(getattr(rows, "dtype", None), "kind", "O") != "O"
    ):
        return each
    if (
        not all(hasattr(row, "__len__") and np.ndim(row) for row in rows)
        or len({len(row) for row in rows}) < 2
    ):
        return each
    arrays = [np.asarray(numeric(row, f"Fit {i} of a jm.each")) for i, row in enumerate(rows)]
    filled = [array for array in arrays if len(array)]
    if len({array.shape[1:] for array in filled}) > 1:
        raise ValueError(
            "The arrays of a jm.each may differ in length, but not along their other axes."
        )
    lengths = np.array([len(array) for array in arrays])
    return Uneven(np.concatenate(filled), lengths.cumsum() - lengths, lengths)


def _members(kinds: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]


def _is_leaf(node: Any) -> bool:
    return isinstance(node, Uneven | list)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, _is_leaf)


def _arrays(values: Any) -> list[Any]:
    return jax.tree.leaves(values, lambda node: not isinstance(node, dict))


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=_is_leaf)


def _map_each(function: Callable[[Each], Any], tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: function(leaf) if isinstance(leaf, Each) else leaf,
        tree,
        is_leaf=lambda node: not isinstance(node, dict),
    )


def _pick(leaf: Any, index: Any) -> Any:
    return (
        Each(_map(lambda array: np.asarray(array)[index], leaf.values))
        if isinstance(leaf, Each)
        else leaf
    )


def _copied(tree: Mapping[str, Any] | None) -> Any:
    def own(leaf: Any) -> Any:
        if isinstance(leaf, Each):
            return Each(_map(own, leaf.values))
        if not hasattr(leaf, "__len__") or isinstance(leaf, Uneven):
            return leaf
        array = numeric(leaf, "An entry of a ragged batch")
        return owned(array, array.dtype)

    return tree and _map(own, dict(tree))
