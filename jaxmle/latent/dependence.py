"""Which latent variables each element of a program's arrays reads.

It is proven from the operations and the data's indices where they are understood, and otherwise
measured from derivatives at a point in general position.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxmle.ir.operations import is_elementwise
from jaxmle.ir.program import Op, Program, Values

type Reads = sparse.csr_array  # a row for each element, and a column for each latent variable

MOST_READS = 50_000_000  # in one array
MOST_DENSE = 2000  # latent variables that may be examined one at a time
MOST_PROBED = 200_000_000  # elements of derivatives
PERIODS = (61, 59, 53)  # variables that are this far apart share a probe

# These move the elements of their leading arguments, as their other arguments direct.
_MOVING_ONE = {
    "broadcast_in_dim", "dynamic_slice", "gather", "reshape", "rev", "slice", "split", "squeeze",
    "tile", "transpose", "unstack",
}  # fmt: skip
_MOVING_ALL = {"concatenate", "pad", "stack"}
_REDUCING = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}


class Dependence:
    """The proof, for one set of data.

    Args:
        program: The joint density.
        latent: The inputs that hold latent variables, in the order of their flat vector.
        known: The inputs whose values are the same in every evaluation.
    """

    def __init__(self, program: Program, latent: Sequence[int], known: Values) -> None:
        self._program, self._known = program, dict(known)
        self._moving = program.downstream(latent)
        self._unknown = program.downstream(v for v in program.inputs if v not in known)
        ends = np.cumsum([0, *map(program.size, latent)])
        self._count = int(ends[-1])
        each = sparse.eye_array(self._count, dtype=bool, format="csr")
        self._reads: dict[int, Reads | None] = {
            v: each[ends[i] : ends[i + 1]] for i, v in enumerate(latent)
        }

    def of(self, variable: int) -> Reads | None:
        """None if it passes through an operation that is not understood, or reads too much."""
        for op in self._program.needed([variable], self._reads):
            if self._moving.isdisjoint(op.inputs):
                continue
            lost = any(self._reads[v] is None for v in op.inputs if v in self._moving)
            found = None if lost else self._through(op)
            self._reads.update(zip(op.outputs, found or [None] * len(op.outputs), strict=True))
        return self._reads[variable]

    def _through(self, op: Op) -> Sequence[Reads | None] | None:
        if op.name in _MOVING_ONE or op.name in _MOVING_ALL:
            return self._moved(op, len(op.inputs) if op.name in _MOVING_ALL else 1)
        if op.name in _REDUCING:
            (source,), axes = op.inputs, op.params["axes"]
            targets = np.expand_dims(self._numbers(op.outputs[0]), axes)
            targets = np.broadcast_to(targets, self._program.shape(source))
            return [self._linked(op.outputs[0], targets, source, self._numbers(source))]
        if op.name == "dot_general":
            sides = [self._product(op, i) for i in (0, 1) if op.inputs[i] in self._moving]
            return None if any(side is None for side in sides) else [_union(sides)]
        if not is_elementwise(op):
            return None
        shape, parts = self._program.shape(op.outputs[0]), []
        for v in (v for v in op.inputs if v in self._moving):
            reads = self._stored(v)
            if self._program.shape(v) != shape:
                reads = _picked(reads, np.broadcast_to(self._numbers(v), shape))
            parts.append(reads)
        return None if any(part is None for part in parts) else [_union(parts)]

    def _moved(self, op: Op, count: int) -> list[Reads | None] | None:
        """Apply the operation to the numbers of the elements. Zero stands for a constant."""
        indices = [self._value(v) for v in op.inputs[count:]]
        if any(index is None for index in indices):
            return None
        parts, numbers, used = [sparse.csr_array((1, self._count), dtype=bool)], [], 1
        for v in op.inputs[:count]:
            own = np.zeros(self._program.shape(v))
            if v in self._moving:
                parts.append(self._stored(v))
                own, used = own + self._numbers(v) + used, used + own.size
            numbers.append(own)
        table = sparse.vstack(parts, format="csr")
        with jax.enable_x64(True):
            moved = [np.nan_to_num(np.asarray(array)) for array in op(*numbers, *indices)]
        return [_picked(table, array.astype(int)) for array in moved]

    def _product(self, op: Op, side: int) -> Reads | None:
        """What a matrix product reads through one factor. A zero in the other reads nothing."""
        contracted, batch = op.params["dimension_numbers"]

        def arranged(array: np.ndarray, i: int) -> np.ndarray:
            free = [a for a in range(array.ndim) if a not in (*batch[i], *contracted[i])]
            groups = batch[i], free, contracted[i]
            shape = [math.prod(array.shape[a] for a in axes) for axes in groups]
            return array.transpose([a for axes in groups for a in axes]).reshape(shape)

        source, other = op.inputs[side], op.inputs[1 - side]
        value, own = self._value(other), arranged(self._numbers(source), side)
        used = np.ones(self._program.shape(other), bool) if value is None else value != 0
        used = arranged(used, 1 - side)
        if np.count_nonzero(used) * own.shape[1] > MOST_READS:
            return None
        lanes, free, inner = np.nonzero(used)
        targets = self._numbers(op.outputs[0])
        if side:
            targets = targets.reshape(len(own), -1, own.shape[1])[lanes, free]
        else:
            targets = targets.reshape(len(own), own.shape[1], -1)[lanes, :, free]
        return self._linked(op.outputs[0], targets, source, own[lanes, :, inner])

    def _linked(
        self, result: int, targets: np.ndarray, source: int, elements: np.ndarray
    ) -> Reads | None:
        reads, shape = self._stored(source), tuple(map(self._program.size, (result, source)))
        if np.diff(reads.indptr)[elements].sum() > MOST_READS:
            return None
        flags = np.ones(targets.size, bool)
        return sparse.csr_array((flags, (targets.ravel(), elements.ravel())), shape=shape) @ reads

    def _stored(self, variable: int) -> Reads:
        reads = self._reads[variable]
        assert reads is not None
        return reads

    def _numbers(self, variable: int) -> np.ndarray:
        return np.arange(self._program.size(variable)).reshape(self._program.shape(variable))

    def _value(self, variable: int) -> np.ndarray | None:
        if variable in self._unknown:
            return None
        (self._known[variable],) = self._program.run(self._known, [variable])
        return np.asarray(self._known[variable])


def _picked(reads: Reads, elements: np.ndarray) -> Reads | None:
    too_many = np.diff(reads.indptr)[elements].sum() > MOST_READS
    return None if too_many else reads[elements.ravel()]


def _union(parts: Sequence[Reads]) -> Reads:
    return functools.reduce(operator.add, {id(part): part for part in parts}.values())


def probe(function: Callable[[Array], Array], point: np.ndarray, sizes: list[int]) -> Reads | None:
    """Where the Jacobian of a function is not zero, or None if that cannot be told.

    Many variables share each probe. If an element reads only one of them, the ratio of its slopes
    along two directions tells which. `sizes` are those of the arrays that `point` is made of.
    """
    count, elements = len(point), jax.eval_shape(function, point).size
    period = next((p for p in PERIODS if all(size % p for size in sizes)), PERIODS[0])
    period = count if count <= MOST_DENSE else period
    if period * elements > MOST_PROBED:
        return None
    turns, offsets = np.divmod(np.arange(count), period)
    weights = np.random.default_rng(0).uniform(1, 2, count)
    directions = np.stack([weights, weights * turns][: 1 + (period < count)]).astype(point.dtype)

    def slopes(offset: Array) -> Array:
        def along(direction: Array) -> Array:
            return jax.jvp(function, (point,), (jnp.where(offsets == offset, direction, 0),))[1]

        return jax.vmap(along)(jnp.asarray(directions)).reshape(len(directions), elements)

    found = np.asarray(jax.jit(lambda: lax.map(slopes, jnp.arange(period)))())
    columns, rows = np.nonzero(found[:, 0])
    if period < count:
        with np.errstate(all="ignore"):
            turn = found[columns, 1, rows] / found[columns, 0, rows]
            columns = columns + period * np.round(turn)
            if not np.all((abs(turn - np.round(turn)) < 1e-3) & (columns >= 0) & (columns < count)):
                return None
    flags = np.ones(len(rows), bool)
    return sparse.csr_array((flags, (rows, columns.astype(int))), shape=(elements, count))
