"""Batches whose fits have data of different lengths: several problems, one for each shape.

Where `padding` allows, many lengths share a shape. Otherwise each has its own.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmle.engine import padding, precision
from jaxmle.engine.arguments import arguments_of, as_data
from jaxmle.engine.build import build_problem, update_problem
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.record import Record
from jaxmle.model import binding
from jaxmle.model.data import Each, column_names, concrete_on_host, numeric, owned
from jaxmle.model.labels import aligned, check_columns, labels_in
from jaxmle.model.parameters import is_part, own_name
from jaxmle.solver.arrays import Numeric, array_module
from jaxmle.solver.status import Status

Fits = np.ndarray | EllipsisType  # the positions of a problem's fits in the batch, or all
WASTE = 2**22  # padded elements that cost less than a compilation


class Uneven(NamedTuple):
    """Arrays of different lengths, end to end."""

    values: Numeric
    starts: np.ndarray
    lengths: np.ndarray

    def padded(self, fits: np.ndarray, length: int) -> Each:
        """The last row is repeated, since it is as possible as any."""
        last = np.maximum(self.lengths[fits, None] - 1, 0)
        index = self.starts[fits, None] + np.minimum(np.arange(length), last)
        return Each(self.values.take(index, axis=0, mode="clip"))


def build_source(
    settings: Settings, data: Any, start: Any, fixed: Any, bounds: Any
) -> Problem | Ragged:
    check_columns(labels_in(binding.mapping(start, "start")), data)
    if not settings.batch:
        return build_problem(settings, data, start, fixed, bounds)
    columns = {
        name: _map_each(_joined, data[name]) for name in settings.model.ordered(column_names(data))
    }
    if not _has_uneven(columns):
        return build_problem(settings, data, start, fixed, bounds)
    # The copies are bare arrays, so their labels are read first.
    start, fixed = binding.mapping(start, "start"), binding.mapping(fixed, "fixed")
    settings.model.note_labels(start, fixed)
    start, fixed = (
        {n: aligned(v, settings.model.labels.get(n, ()), f"Entry {n!r}") for n, v in given.items()}
        for given in (start, fixed)
    )
    return Ragged(settings, _copied(columns), _copied(start), _copied(fixed), copy.deepcopy(bounds))


def update_source(
    source: Problem | Ragged, record: Record, data: Any, start: Any, fixed: Any
) -> Problem | Ragged:
    """`update_problem`, where the old data or the new may be ragged."""
    check_columns(source.settings.model.labels, data)
    if isinstance(source, Problem):
        # Where a runaway stopped, W may be so flat that rounding alone makes a maximum.
        x, ran_away = record.solution.x, record.solution.status == Status.NO_MAXIMUM.value
        if not isinstance(ran_away, jax.core.Tracer) and np.count_nonzero(ran_away):
            x = array_module(x, source.start).where(ran_away[..., None], source.start, x)
    if isinstance(source, Problem) and (source.fits is None or data is None):
        return update_problem(source, x, data, start, fixed)
    old = source.data if isinstance(source, Ragged) else as_data(arguments_of(source, source.start))
    new = {name: data[name] for name in binding.updated_columns(source.settings.model, old, data)}
    # New data with an array for each fit, in an entry that had that, needs no `jm.each` again.
    for name, value in new.items():
        was_each = isinstance(old.get(name), Uneven | Each)
        if was_each and isinstance(value, list | tuple | np.ndarray):
            uneven = isinstance(_joined(Each(value)), Uneven)
            rank = np.ndim(old[name].values) + isinstance(old[name], Uneven)
            new[name] = Each(value) if uneven or np.ndim(value) == rank else value
    if isinstance(source, Problem) and not _has_uneven(_map_each(_joined, new)):
        return update_problem(source, x, data, start, fixed)

    old_start, old_fixed, bounds = record.request()
    slots = record.layout.slots
    changes = {own_name(n, slots): v for n, v in binding.mapping(fixed, "fixed").items()}
    if fixed is not None:
        freed = (k for k in list(old_fixed) if not changes or any(is_part(k, n) for n in changes))
        for name in freed:
            del old_fixed[name]
    start = old_start | binding.mapping(start, "start")
    return build_source(source.settings, old | new, start, old_fixed | changes, bounds)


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
        # Padding is checked when it is first used, which needs numbers and not tracers.
        may_pad = np.all(shapes == shapes[:, :1]) and not precision.under_transform()
        if may_pad and (padded := self._padded_groups(uneven[0])):
            return padded
        return [(fits, self._build(fits, None)) for fits in _members(kinds.ravel())]

    def take(self, index: Numeric) -> Ragged | Problem:
        if np.ndim(index) == 0 and not isinstance(index, slice):
            return dataclasses.replace(self, only=int(index))

        def some(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                return Uneven(leaf.values, leaf.starts[index], leaf.lengths[index])
            return _pick(leaf, index)

        taken = Ragged(self.settings, *_map(some, (self.data, self.start, self.fixed, self.bounds)))
        lengths = next(leaf.lengths for leaf in _leaves(taken.data) if isinstance(leaf, Uneven))
        return taken if len(lengths) else self.groups[0][1].take(slice(0))

    @functools.cached_property
    def single(self) -> Problem:
        assert self.only is not None
        return self.one(self.only)

    def one(self, fit: int) -> Problem:
        """One fit by itself, without padding."""

        def one(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                return leaf.values[leaf.starts[fit] :][: leaf.lengths[fit]]
            return _pick(leaf, fit).values if isinstance(leaf, Each) else leaf

        arguments = _map(one, (self.data, self.start, self.fixed, self.bounds))
        return build_problem(self.settings._replace(batch=False), *arguments)

    def _padded_groups(self, lengths: np.ndarray) -> list[tuple[np.ndarray, Problem]] | None:
        sizes = padding.padded_lengths(lengths)
        for size in np.unique(sizes)[:-1]:
            longer = sizes[sizes > size].min()
            if np.count_nonzero(sizes == size) * longer < WASTE:
                sizes[sizes == size] = longer
        paths = jax.tree_util.tree_leaves_with_path(self.data, _is_leaf)
        labels = {
            path[0].key + jax.tree_util.keystr(path[1:])
            for path, leaf in paths
            if isinstance(leaf, Uneven)
        }
        groups = []
        for fits in _members(sizes):
            try:
                longer = self._build(fits, sizes[fits[0]])
            except TypeError, ValueError:  # if this is no fault of the padding, it comes again
                return None
            mask = np.arange(sizes[fits[0]]) < lengths[fits, None]
            problem = padding.masked(longer, labels, mask)
            if problem is None or not self._is_verified(problem, fits, lengths[fits]):
                return None
            groups.append((fits, problem))
        return groups

    def _is_verified(self, padded: Problem, fits: np.ndarray, lengths: np.ndarray) -> bool:
        """The fits with the most padding are the best test. One with bad data is no test."""
        for i in np.argsort(np.where(lengths > 0, lengths, np.inf))[
            : min(3, np.count_nonzero(lengths))
        ]:
            if padded.executables.padding_verified is None:
                padding.verify(padded.take(int(i)), self._build(fits[i : i + 1], None).take(0))
        return padded.executables.padding_verified is not False

    def _build(self, fits: np.ndarray, length: int | None) -> Problem:
        def some(leaf: Any) -> Any:
            if isinstance(leaf, Uneven):
                # A fit with no rows at all gets one of NaN, which fails it.
                own = leaf.lengths[fits[0]] if length is None else length
                return leaf.padded(fits, own) if own else Each(leaf.padded(fits, 1).values * np.nan)
            return _pick(leaf, fits)

        return build_problem(
            self.settings, *_map(some, (self.data, self.start, self.fixed, self.bounds))
        )


def one_of(source: Problem | Ragged, fit: int) -> Problem:
    """One fit of a batch by itself."""
    with precision.scope(source.settings.dtype):
        return source.take(fit) if isinstance(source, Problem) else source.one(fit)


def merged[Tree](source: Problem | Ragged, answer: Callable[[Fits, Problem], Tree]) -> Tree:
    """`answer(fits, problem)` for each group, as one tree of arrays in the batch's order."""
    if isinstance(source, Problem):
        return answer(..., source)
    order = np.argsort(np.concatenate([fits for fits, _ in source.groups]))
    answers = [answer(*group) for group in source.groups]
    with precision.scope(source.settings.dtype):
        return jax.tree.map(lambda *parts: array_module(*parts).concatenate(parts)[order], *answers)


def _has_uneven(columns: Mapping[str, Any]) -> bool:
    return any(isinstance(leaf, Uneven) for leaf in _leaves(columns))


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
    arrays = [concrete_on_host(numeric(row, f"Fit {i} of a jm.each")) for i, row in enumerate(rows)]
    filled = [array for array in arrays if len(array)]
    if len({array.shape[1:] for array in filled}) > 1:
        raise ValueError(
            "The arrays of a jm.each may differ in length, but not along their other axes."
        )
    lengths = np.array([len(array) for array in arrays])
    return Uneven(array_module(*filled).concatenate(filled), lengths.cumsum() - lengths, lengths)


def _members(kinds: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]


def _is_leaf(node: Any) -> bool:
    return isinstance(node, Uneven | list)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, _is_leaf)


def _arrays(values: Any) -> list[Any]:
    return jax.tree.leaves(values, lambda node: not isinstance(node, dict))


def _map(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = _is_leaf
) -> Any:
    """`jax.tree.map`, but dicts keep their order."""
    leaves = map(function, jax.tree.leaves(tree, is_leaf))
    return binding.structure_of(tree, is_leaf=is_leaf).unflatten(leaves)


def _map_each(function: Callable[[Each], Any], tree: Any) -> Any:
    return _map(
        lambda leaf: function(leaf) if isinstance(leaf, Each) else leaf,
        tree,
        lambda node: not isinstance(node, dict),
    )


def _pick(leaf: Any, index: Any) -> Any:
    return (
        Each(_map(lambda array: concrete_on_host(array)[index], leaf.values))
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
