"""Write short axes out, so that only elementwise operations on whole rows are left.

`(height * exp(-z**2)).sum(axis=1)` over three peaks becomes the sum of three terms, and `X @ b`
that of a few columns. XLA fuses those into one loop, which it does not do across a short axis.

An *element* of a variable has a fixed position on some axes, and runs along the rows on the
others. Each rule says which elements of its arguments an operation needs for one of its result.
An operation without a rule is left as it is, and its result is indexed.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmle.ir.elementwise import on_shape
from jaxmle.ir.operations import CHEAP, inner_operations, is_repeatable
from jaxmle.ir.program import Op, Program, Shape, Values
from jaxmle.solver.arrays import Numeric

LONGEST = 12  # of an axis that is written out


class Along(NamedTuple):
    """In an index, stands for the positions on one axis of the rows, plus an offset."""

    axis: int
    offset: int = 0
    joined: tuple[int, ...] = ()  # further axes of the rows, which a reshape has flattened with it

    @property
    def axes(self) -> tuple[int, ...]:
        return self.axis, *self.joined

    def length(self, rows: Shape) -> int:
        return math.prod(rows[axis] for axis in self.axes)


Index = tuple[int | Along, ...]
Element = tuple[int, Index]  # of the variable with this number
Recipe = tuple[Callable[..., Numeric], list[Element]]


class Unrolled:
    """A function from the `leaves`, which are variables of the program, to the `wanted` elements.

    Each result is a scalar or has the shape of the `rows`, on one axis if they are to be `flat`.
    Unless it `repeats`, a costly function of one coordinate of an image is a leaf, which saves
    working it out for every pixel.
    """

    def __init__(
        self,
        program: Program,
        wanted: Sequence[Element],
        rows: Shape,
        flat: bool,
        longest: int,
        repeats: bool = False,
    ) -> None:
        self.program, self.rows, self.longest, self.repeats = program, rows, longest, repeats
        self.shape = (math.prod(rows),) if flat else rows
        self.wanted = [self._element(*element) for element in wanted]
        self.recipes: dict[Element, Recipe] = {}
        self.size = 0  # of the formula, in operations that are compiled
        missing = collections.defaultdict[int, dict[Index, None]](dict)
        for variable, index in self.wanted:
            missing[variable][index] = None
        for op in reversed(program.ops):
            for output in (v for v in op.outputs if v in missing):
                for index in list(missing[output]):
                    if recipe := self._recipe(op, output, index):
                        sources = [self._element(*source) for source in recipe[1]]
                        self.recipes[output, index] = recipe[0], sources
                        self.size += 1 + inner_operations(op) // 2  # a rule spares derivatives
                        del missing[output][index]
                        for variable, place in sources:
                            missing[variable][place] = None
        self.picked = [(v, index) for v, indices in missing.items() for index in indices]
        self.leaves = sorted({v for v, _ in self.picked} - program.literals.keys())

    def __call__(self, *leaves: Numeric) -> list[Numeric]:
        given = dict(zip(self.leaves, leaves, strict=True))
        return self.from_elements({}, self.program.literals | given)

    def from_elements(self, known: dict[Element, Numeric], arrays: Values) -> list[Numeric]:
        """The `picked` elements that are not `known` are cut from the `arrays`."""
        rest = [element for element in self.picked if element not in known]
        found = known | {(v, index): self.pick(arrays[v], index) for v, index in rest}
        for element, (function, sources) in reversed(self.recipes.items()):
            found[element] = function(*(found[source] for source in sources))
        return [found[element] for element in self.wanted]

    def _element(self, variable: int, index: Index) -> Element:
        """An axis of length one is broadcast, so every position on it is the first."""
        pairs = zip(index, self.program.shape(variable), strict=False)
        return variable, tuple(0 if length == 1 else place for place, length in pairs)

    def pick(self, array: Numeric, index: Index) -> Numeric:
        """An element of an array."""
        axes = _row_axes(index)
        if not axes and isinstance(array, np.ndarray):
            return array[(*index, ...)]
        starts = [place.offset if isinstance(place, Along) else place for place in index]
        sizes = [place.length(self.rows) if isinstance(place, Along) else 1 for place in index]
        if tuple(sizes) != array.shape:
            array = lax.slice(array, starts, np.add(starts, sizes).tolist())
        array = lax.reshape(array, [self.rows[axis] for axis in axes])
        if not axes:
            return array
        array = lax.transpose(array, np.argsort(axes).tolist())
        return lax.reshape(lax.broadcast_in_dim(array, self.rows, sorted(axes)), self.shape)

    def _recipe(self, op: Op, output: int, index: Index) -> Recipe | None:
        if op.name in _RULES:
            shapes = [self.program.shape(v) for v in op.inputs]
            result = self.program.shape(output)
            request = _Request(op, shapes, result, output, index, self.longest, self.rows)
            return _RULES[op.name](request)
        if not is_repeatable(op):
            return None
        is_partial = 0 < len(_row_axes(index)) < sum(length > 1 for length in self.rows)
        if is_partial and not self.repeats and op.name not in CHEAP and op.name != "div":
            return None

        def apply(*arguments: Numeric) -> Numeric:
            if op.name == "select_n" and isinstance(arguments[0], np.ndarray):
                return arguments[1 + int(arguments[0])]
            shape = self.shape if any(map(np.ndim, arguments)) else ()
            return on_shape(op, self.program.shapes(op.inputs), shape, True)(*arguments)[0]

        return apply, [(v, index) for v in op.inputs]


class _Request(NamedTuple):
    """For the element `at` an index of the `output` of an operation."""

    op: Op
    shapes: list[Shape]  # of its arguments
    result: Shape
    output: int
    at: Index
    longest: int
    rows: Shape

    def moved(self, index: Sequence[int | Along], argument: int = 0) -> Recipe:
        """The element is one of an argument's."""
        return (lambda element: element), [(self.op.inputs[argument], tuple(index))]

    def positions(self, axes: Sequence[int]) -> list[tuple[int, ...]]:
        """All those on some axes of the first argument; none if they are too many."""
        lengths = [self.shapes[0][axis] for axis in axes]
        return list(np.ndindex(*lengths)) if math.prod(lengths) <= self.longest else []


def _row_axes(index: Sequence[int | Along]) -> list[int]:
    return [axis for place in index if isinstance(place, Along) for axis in place.axes]


def _merged(rank: int, given: dict[int, int | Along], rest: Iterator[int | Along]) -> Index:
    """An index with the `given` places on their axes, and the `rest` in order on the others."""
    return tuple(given[axis] if axis in given else next(rest) for axis in range(rank))


def _inserted(index: Index, axes: Sequence[int], places: Sequence[int]) -> Index:
    return _merged(len(index) + len(axes), dict(zip(axes, places, strict=True)), iter(index))


def _replaced(index: Index, axis: int, place: int | Along) -> Index:
    return (*index[:axis], place, *index[axis + 1 :])


def _shifted(place: int | Along, by: int) -> int | Along:
    return place._replace(offset=place.offset + by) if isinstance(place, Along) else place + by


def _broadcast(r: _Request) -> Recipe:
    return r.moved([r.at[axis] for axis in r.op.params["broadcast_dimensions"]])


def _transpose(r: _Request) -> Recipe:
    return r.moved([r.at[axis] for axis in np.argsort(r.op.params["permutation"])])


def _reshape(r: _Request) -> Recipe | None:
    """Each axis of the rows must come through whole, though it may join or leave its neighbours."""
    if r.op.params.get("dimensions") is not None and r.op.name == "reshape":
        return None
    # Every axis of the rows with its length, by the number of elements on the axes before it.
    source, pieces, position = r.shapes[0], dict[int, tuple[Along, int]](), 0
    for axis, (place, length) in enumerate(zip(r.at, r.result, strict=True)):
        before = math.prod(r.result[:axis])
        if isinstance(place, int):
            position = position * length + place
        elif length != place.length(r.rows):
            pieces[before] = place, length
        else:
            for own in (own for own in place.axes if r.rows[own] > 1):
                pieces[before], before = (Along(own), r.rows[own]), before * r.rows[own]

    kept = dict[int, int | Along]()
    for axis, wanted in enumerate(source):
        before, length, run = math.prod(source[:axis]), 1, list[Along]()
        while length < wanted and before * length in pieces:
            place, own = pieces.pop(before * length)
            run, length = [*run, place], length * own
        if not run:
            continue
        joined = run[0]._replace(joined=tuple(_row_axes(run)[1:]))
        if length != wanted or (len(run) > 1 and length != joined.length(r.rows)):
            return None
        kept[axis] = joined
    if pieces:
        return None
    rest = np.unravel_index(position, [n for i, n in enumerate(source) if i not in kept])
    return r.moved(_merged(len(source), kept, map(int, rest)))


def _slice(r: _Request) -> Recipe | None:
    strides = r.op.params["strides"] or [1] * len(r.at)
    index = []
    for place, start, stride in zip(r.at, r.op.params["start_indices"], strides, strict=True):
        if isinstance(place, Along) and stride != 1:
            return None
        index.append(_shifted(place * stride if isinstance(place, int) else place, start))
    return r.moved(index)


def _split(r: _Request) -> Recipe:
    axis, before = r.op.params["axis"], r.op.params["sizes"][: r.op.outputs.index(r.output)]
    return r.moved(_replaced(r.at, axis, _shifted(r.at[axis], int(sum(before)))))


def _unstack(r: _Request) -> Recipe:
    return r.moved(_inserted(r.at, [r.op.params["axis"]], [r.op.outputs.index(r.output)]))


def _stack(r: _Request) -> Recipe | None:
    axis = r.op.params["axis"]
    place = r.at[axis]
    return r.moved(r.at[:axis] + r.at[axis + 1 :], place) if isinstance(place, int) else None


def _concatenate(r: _Request) -> Recipe | None:
    axis = r.op.params["dimension"]
    if not isinstance(place := r.at[axis], int):
        return None
    starts = np.cumsum([0, *(shape[axis] for shape in r.shapes)])
    argument = int(np.searchsorted(starts, place, side="right")) - 1
    return r.moved(_replaced(r.at, axis, place - int(starts[argument])), argument)


def _pad(r: _Request) -> Recipe | None:
    index = []
    for place, length, ends in zip(r.at, r.shapes[0], r.op.params["padding_config"], strict=True):
        if ends[2] or (any(ends) and not isinstance(place, int)):
            return None
        if isinstance(place, int) and not 0 <= place - ends[0] < length:
            return r.moved((), 1)
        index.append(_shifted(place, -ends[0]))
    return r.moved(index)


def _reverse(r: _Request) -> Recipe | None:
    index = r.at
    for axis in r.op.params["dimensions"]:
        if not isinstance(place := index[axis], int):
            return None
        index = _replaced(index, axis, r.result[axis] - 1 - place)
    return r.moved(index)


def _iota(r: _Request) -> Recipe | None:
    place = r.at[r.op.params["dimension"]]
    is_number = isinstance(place, int)
    return ((lambda: np.asarray(place, r.op.params["dtype"])), []) if is_number else None


def _folded(combine: Callable[[Numeric, Numeric], Numeric], *elements: Numeric) -> Numeric:
    return functools.reduce(combine, elements)


def _reduce(combine: Callable[[Numeric, Numeric], Numeric], r: _Request) -> Recipe | None:
    axes = r.op.params["axes"]
    sources = [(r.op.inputs[0], _inserted(r.at, axes, place)) for place in r.positions(axes)]
    return (functools.partial(_folded, combine), sources) if sources else None


def _place_of_extreme(better: Callable[[Numeric, Numeric], Numeric], r: _Request) -> Recipe | None:
    """The first among equals, and a NaN before any number."""

    def place(best: Numeric, *others: Numeric) -> Numeric:
        found = jnp.zeros((), r.op.params["index_dtype"])
        for i, other in enumerate(others, 1):
            wins = better(other, best) | (jnp.isnan(other) & ~jnp.isnan(best))
            best, found = jnp.where(wins, other, best), jnp.where(wins, i, found)
        return found

    return (place, recipe[1]) if (recipe := _reduce(better, r)) else None


def _accumulate(combine: Callable[[Numeric, Numeric], Numeric], r: _Request) -> Recipe | None:
    axis = r.op.params["axis"]
    if not isinstance(place := r.at[axis], int) or not r.positions([axis]):
        return None
    places = range(place, r.result[axis]) if r.op.params["reverse"] else range(place + 1)
    sources = [(r.op.inputs[0], _replaced(r.at, axis, i)) for i in places]
    return functools.partial(_folded, combine), sources


def _product(r: _Request) -> Recipe | None:
    summed, paired = r.op.params["dimension_numbers"]
    sources: list[Element] = []
    for position in r.positions(summed[0]):
        free = iter(r.at[len(paired[0]) :])
        for side, shape in enumerate(r.shapes):
            given = dict(zip([*summed[side], *paired[side]], [*position, *r.at], strict=False))
            sources.append((r.op.inputs[side], _merged(len(shape), given, free)))

    def add_products(*factors: Numeric) -> Numeric:
        total = _folded(lax.add, *map(jnp.multiply, factors[::2], factors[1::2], strict=True))
        return total.astype(r.op.params["preferred_element_type"] or total.dtype)

    return (add_products, sources) if sources else None


def _gather(r: _Request) -> Recipe | None:
    """A look-up in a short table is a choice among its entries."""
    params, (table, labels) = r.op.params, r.shapes
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if len(numbers.start_index_map) != 1 or numbers.collapsed_slice_dims != numbers.start_index_map:
        return None
    (axis,), batching = numbers.start_index_map, numbers.operand_batching_dims
    if any(size != table[i] for i, size in enumerate(sizes) if i != axis and i not in batching):
        return None
    outer = [place for i, place in enumerate(r.at) if i not in numbers.offset_dims]
    given = {
        a: outer[b] for a, b in zip(batching, numbers.start_indices_batching_dims, strict=True)
    }
    inner = [r.at[i] for i in numbers.offset_dims]
    entries = [
        (r.op.inputs[0], _merged(len(table), given | {axis: position}, iter(inner)))
        for (position,) in r.positions([axis])
    ]

    def choose(label: Numeric, *options: Numeric) -> Numeric:
        chosen = options[0]
        for position, option in enumerate(options[1:], 1):
            chosen = jnp.where(label >= position, option, chosen)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where((label < 0) | (label >= len(options)), params["fill_value"], chosen)
        return chosen

    is_plain = entries and len(outer) == len(labels) - 1
    return (choose, [(r.op.inputs[1], (*outer, 0)), *entries]) if is_plain else None


_COMBINERS = {
    "sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min, "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}  # fmt: skip
_RULES: dict[str, Callable[[_Request], Recipe | None]] = {
    "argmax": functools.partial(_place_of_extreme, jnp.greater),
    "argmin": functools.partial(_place_of_extreme, jnp.less),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _product,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "reshard": lambda r: r.moved(r.at),
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
_RULES |= {f"reduce_{kind}": functools.partial(_reduce, op) for kind, op in _COMBINERS.items()}
_RULES |= {
    f"cum{kind}": functools.partial(_accumulate, _COMBINERS[kind])
    for kind in ("sum", "prod", "max", "min")
}
