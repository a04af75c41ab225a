"""Match a model's arguments, by name, to data and parameters."""

import difflib
import inspect
import math
import numbers
from annotationlib import Format
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxmle.model.clusters import encode
from jaxmle.model.data import Each, column_names, numeric
from jaxmle.model.labels import Labels, aligned, labels_in
from jaxmle.model.lazy import Lazy, Reader, is_stored
from jaxmle.solver.arrays import Numeric

Model = Callable[..., Any]

# These travel as data, under names that no argument has.
WEIGHTS, FREQUENCIES, CLUSTERS = "(weights)", "(frequencies)", "(clusters)"
COPIES = "(copies)"  # how often a bootstrap drew each row's cluster
FACTORS = WEIGHTS, FREQUENCIES, CLUSTERS, COPIES


class Entry(NamedTuple):
    """One array of an argument."""

    label: str  # "x", or "net['w']" inside a pytree
    value: Numeric
    per_fit: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """As one fit sees it."""
        return tuple(self.value.shape[self.per_fit :])


class Skeleton(NamedTuple):
    """The structure of a pytree, with what JAX's own would lose.

    That is the order of its dicts, and leaves that are not numbers, such as a network's functions.
    """

    structure: PyTreeDef
    others: tuple[tuple[int, object], ...]  # those leaves, with their positions
    orders: tuple[tuple[Hashable, ...], ...]  # the keys of each dict

    @property
    def num_leaves(self) -> int:
        return self.structure.num_leaves - len(self.others)

    def unflatten(self, arrays: Iterable[Numeric]) -> Any:
        leaves, orders = list(arrays), iter(self.orders)
        for position, leaf in self.others:
            leaves.insert(position, leaf)
        return _with_keys(self.structure.unflatten(leaves), lambda _: next(orders))


def structure_of(
    tree: Any,
    others: Iterable[tuple[int, object]] = (),
    is_leaf: Callable[[Any], bool] | None = None,
) -> Skeleton | PyTreeDef:
    """JAX's own structure, wherever that loses nothing."""
    structure, others, orders = jax.tree.structure(tree, is_leaf), tuple(others), []

    def noted(node: dict[Any, Any]) -> tuple[Hashable, ...]:
        orders.append(tuple(node))
        return orders[-1]

    _with_keys(tree, noted, is_leaf)
    is_plain = not others and all(list(keys) == sorted(keys) for keys in orders)
    return structure if is_plain else Skeleton(structure, others, tuple(orders))


def _with_keys(
    tree: Any,
    keys_of: Callable[[dict[Any, Any]], Iterable[Hashable]],
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """The tree with each dict in the order that `keys_of` gives."""

    def rebuilt(node: Any) -> Any:
        if type(node) is not dict:
            return node
        return {key: _with_keys(node[key], keys_of, is_leaf) for key in keys_of(node)}

    return jax.tree.map(
        rebuilt, tree, is_leaf=lambda n: type(n) is dict or bool(is_leaf and is_leaf(n))
    )


def arrays_of(tree: Any) -> list[Any]:
    """The leaves of an argument, without those that its `Skeleton` holds."""
    return [leaf for leaf in jax.tree.leaves(tree) if not _is_inert(leaf)]


def _is_inert(leaf: Any) -> bool:
    return callable(leaf) or isinstance(leaf, bool)


class Argument(NamedTuple):
    name: str
    structure: PyTreeDef | Skeleton
    entries: tuple[Entry, ...]


class Signature:
    """The names that a function takes, and how to call it by them."""

    def __init__(self, function: Model, role: str = "model") -> None:
        if not callable(function):
            raise TypeError(f"The {role} must be a function; got {type(function).__name__}.")
        self.function, self.role = function, role
        self.given: list[str] = []  # the user's order of names, which `**kwargs` would show
        self.labels: dict[str, Labels] = {}  # of the elements of parameters, from the first start
        declared = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in declared)
        self.named = {
            p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }

    def ordered(self, names: Collection[Any]) -> list[str]:
        """Those of `names` that it takes: in its own order, then the rest sorted."""
        rest = [n for n in names if isinstance(n, str) and n not in self.named]
        rest = rest if self.takes_all else [name for name in FACTORS if name in rest]
        return [name for name in self.named if name in names] + sorted(rest)

    def note_labels(self, start: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        """Keep the labels of the first start that has any, for every later fit of this model."""
        self.labels = self.labels or labels_in(fixed) | labels_in(start)

    def labels_for(self, entry: Entry) -> Labels:
        """Those of an array, unless it has changed its size since."""
        labels = self.labels.get(entry.label, ())
        return labels if labels and len(labels) == math.prod(entry.shape) else ()

    def parameter(self, name: str, value: Any, source: str) -> Argument:
        """A new value for a parameter. If both have labels, those say which element is which."""

        def in_order(path: tuple[Hashable, ...], leaf: object) -> object:
            label = name + jax.tree_util.keystr(path)
            return aligned(leaf, self.labels.get(label, ()), f"`{source}` entry {label!r}")

        if self.labels and labels_in({name: value}):
            leaves = (in_order(*pair) for pair in jax.tree_util.tree_leaves_with_path(value))
            value = structure_of(value).unflatten(leaves)
        return parameter(name, value, source)

    def require(self, supplied: Collection[Any], sources: str) -> None:
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty and name not in supplied:
                spare = [n for n in supplied if n not in self.named]
                raise ValueError(
                    f"The {self.role}'s argument {name!r} is not in "
                    f"{sources}.{suggestion(name, spare, 'Is {} meant for it?')}"
                )

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        names = dict.fromkeys([*self.given, *arguments]) if self.takes_all else arguments
        keywords = {n: arguments[n] for n in names if n in arguments and n not in FACTORS}
        positional = [
            keywords.pop(name, p.default)
            for name, p in self.named.items()
            if p.kind is p.POSITIONAL_ONLY
        ]
        return self.function(*positional, **keywords)


def bind(
    model: Signature, data: Any, start: Mapping[str, Any], fixed: Mapping[str, Any]
) -> tuple[list[Argument], list[Argument]]:
    """The parameters and the data that the model reads, each in the order of its signature."""
    columns = column_names(data)
    for source, given in (("start", start), ("fixed", fixed)):
        for name in given:
            if name not in model.ordered([name]):
                unbound = [n for n in model.named if n not in columns]
                raise ValueError(
                    f"`{source}` has {name!r}, which is not an argument of the model."
                    + (suggestion(name, unbound) or f" Its arguments are {', '.join(model.named)}.")
                )
            refuse_twice(name, columns, source)
    model.require([*columns, *start, *fixed], "`data`, `start` or `fixed`")
    model.given = model.given or [*start, *fixed, *columns]
    model.note_labels(start, fixed)
    parameters = [
        model.parameter(name, fixed[name], "fixed")
        if name in fixed
        else parameter(name, start[name], "start")
        for name in model.ordered({**start, **fixed})
    ]
    return parameters, [column(name, data[name]) for name in model.ordered(columns)]


def refuse_twice(name: str, others: Collection[Any], source: str) -> None:
    if name in others:
        raise ValueError(
            f"{name!r} is in both `data` and `{source}`; remove or rename one of them."
        )


def parameter(name: str, value: Any, source: str) -> Argument:
    """A list of numbers is one array; tuples, dicts and other pytrees keep their structure."""
    argument = _flatten(name, value, source, _is_array_of_parameters)
    for entry in argument.entries:
        if entry.value.dtype.kind == "c":
            raise TypeError(
                f"`{source}` for {entry.label!r} is complex; fit its two parts as real parameters."
            )
    return argument


def column(name: str, value: Any) -> Argument:
    argument = _flatten(name, value, "data", lambda node: not isinstance(node, dict | Each))
    for entry in argument.entries:
        if 0 in entry.shape:
            raise ValueError(
                f"`data` entry {entry.label!r} is empty (shape {entry.value.shape}); there is "
                "nothing to fit."
            )
    return argument


def mapping(value: Any, source: str) -> dict[Any, Any]:
    """`start`, `fixed` or `bounds` as a dict."""
    if value is None:
        return {}
    if not hasattr(value, "keys"):
        raise TypeError(
            f"`{source}` must be a dict keyed by the model's argument names; got "
            f"{type(value).__name__}."
        )
    return dict(value)


def updated_columns(model: Signature, known: Collection[str], data: Any) -> list[str]:
    """The names in new `data` that the model reads. It already has the `known` ones.

    A likely misspelling is refused, because it would keep old data in silence.
    """
    given = [] if data is None else column_names(data)
    read = model.ordered(given)
    kept = [name for name in known if name not in read]
    for name in (name for name in given if name not in read):
        hint = suggestion(name, kept, cutoff=0.75)
        if hint or not read:
            raise ValueError(
                f"`data` has {name!r}, which the model does not read."
                + (hint or suggestion(name, kept))
            )
    return read


def with_factors(
    data: Any, weights: Any, frequencies: Any, clusters: Any, kept: Mapping[str, Any] | None = None
) -> Any:
    """The data, with these three arguments of a fit among its entries. They win over the `kept`."""
    codes = None if clusters is None else encode(clusters)
    factors = dict(kept or {}) | {
        name: dict(value) if isinstance(value, Mapping) else value
        for name, value in ((WEIGHTS, weights), (FREQUENCIES, frequencies), (CLUSTERS, codes))
        if value is not None
    }
    return {name: data[name] for name in column_names(data)} | factors if factors else data


def suggestion(
    name: Any, candidates: Iterable[Any], template: str = "Did you mean {}?", cutoff: float = 0.5
) -> str:
    """A sentence that offers the nearest candidate, if one is near."""
    by_lowercase = {str(candidate).lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=cutoff)
    return " " + template.format(repr(by_lowercase[close[0]])) if close else ""


def _is_array_of_parameters(node: Any) -> bool:
    if isinstance(node, list):
        return all(
            _is_array_of_parameters(item) if isinstance(item, list)
            else isinstance(item, numbers.Number) or getattr(item, "shape", None) == ()
            for item in node
        )  # fmt: skip
    return False


def _expanded(node: Any, is_leaf: Callable[[Any], bool], per_fit: bool = False) -> Any:
    """The tree with every `jm.each` moved down to the arrays inside it."""
    if isinstance(node, Each):
        return _expanded(node.values, is_leaf, True)
    if type(node) is dict:
        return {key: _expanded(child, is_leaf, per_fit) for key, child in node.items()}
    if is_leaf(node) or jax.tree_util.all_leaves([node]):
        return Each(node) if per_fit else node
    return jax.tree.map(
        lambda child: _expanded(child, is_leaf, per_fit), node, is_leaf=lambda n: n is not node
    )


def _flatten(name: str, value: Any, source: str, is_leaf: Callable[[Any], bool]) -> Argument:
    if value is None:
        raise TypeError(f"`{source}` entry {name!r} is None; it must hold numbers.")
    value = _expanded(value, is_leaf)
    leaves = jax.tree_util.tree_leaves_with_path(value, is_leaf)
    entries, others = [], []
    for position, (path, leaf) in enumerate(leaves):
        if path and source != "data" and _is_inert(leaf):
            others.append((position, leaf))
            continue
        label, per_fit = name + jax.tree_util.keystr(path), isinstance(leaf, Each)
        given, what = leaf.values if per_fit else leaf, f"`{source}` entry {label!r}"
        if per_fit and source == "data" and name not in FACTORS and is_stored(given):
            given = Lazy(Reader(given, what))
        array = given if per_fit and isinstance(given, Lazy) else numeric(given, what)
        if per_fit and np.ndim(array) == 0:
            raise ValueError(
                f"jm.each needs one value per fit, but `{source}` entry {label!r} is a single "
                "number."
            )
        entries.append(Entry(label, array, per_fit))
    return Argument(name, structure_of(value, others, is_leaf), tuple(entries))
