"""Rewrite a program's terms into the shapes in which a CPU sums them fastest.

Many rows go in blocks that stay in the cache. For jets, short axes are also written out, and a
small image becomes one row of pixels.
The rewritten operations are appended to a copy of the program, beside the originals.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxmle.ir import predictors, recursions, reshapes, rowwise, segments
from jaxmle.ir.operations import CHEAP
from jaxmle.ir.program import Builder, Op, Program
from jaxmle.ir.unroll import LONGEST, Along, Unrolled
from jaxmle.solver.arrays import Numeric

FEWEST_BLOCKS = 3
MOST_KEPT = 2**24  # elements; beyond that, what depends on data alone is recomputed, not stored
NARROW = 32  # a last axis shorter than this is flattened
FEW_ROWS = 8  # are written out, so that XLA vectorises across lanes and not across them
MOST_PIECES = 2000  # elementwise operations that short axes may become; more compile too slowly
# On many rows, a longer axis is written out too, if that makes no more than so many derivatives.
LONGEST_IN_BLOCKS, MOST_DERIVATIVES = 32, 12_000

# How the rows are differentiated: by JAX's own transforms, by jets of the parameters, or by jets of
# linear predictors, whose long vectors of coefficients must stay whole.
Method = Literal["transforms", "jets", "predictors"]


class Summand(Protocol):
    """Variables of a program that are summed over their rows."""

    @property
    def rows(self) -> int: ...

    def summed_variables(self) -> list[int]: ...

    def renumbered(self, new: Callable[[int], int]) -> Self: ...


class Part[Term: Summand](NamedTuple):
    """Terms that are summed together: at once, or if they have `cuts`, one block at a time."""

    terms: list[Term]
    cuts: dict[int, tuple[int, int]]  # for a variable of a block, the whole one and its axis
    length: int = 0  # in rows
    block: int = 0
    columns: Sequence[Term] = ()  # the same sum as the terms, with short axes written out
    carries: Sequence[recursions.Carry] = ()  # what each block hands on to the next
    backwards: bool = False  # whether the blocks take the rows in reverse

    @property
    def given(self) -> list[int]:
        """The variables that the loop over the blocks supplies."""
        return [*self.cuts, *(carry.before for carry in self.carries)]

    def blocks(self, thinning: Numeric = 1) -> Numeric:
        """Their number, if only one row in `thinning` is summed."""
        return -(-self.length // self.block // thinning)


class Summation[Term: Summand]:
    """`block_elements` is the size to aim for, for derivatives along so many `directions`."""

    def __init__(
        self,
        program: Program,
        terms: Sequence[Term],
        sources: Collection[int],
        block_elements: int,
        directions: int,
        method: Method,
    ) -> None:
        self.builder = Builder(extending=program)
        self.sources = sources
        self.for_jets, self.for_predictors = method != "transforms", method == "predictors"
        self.program = self.builder.program
        self.stored: set[int] = set()  # to compute once, however cheap
        self.elements, self.directions = block_elements, directions
        each = [self._parts(term) for term in terms]
        self.parts = self._joined(each)
        # Only jets hand derivatives on from block to block, so they may have parts of their own.
        # Flat rows are theirs alone too, because a sandwich needs the rows of a table whole.
        special = self._flattened if self.for_predictors else self._carried
        own = [special(term) if self.for_jets else [] for term in terms]
        self.jets_parts = self.parts
        if any(own):
            self.jets_parts = self._joined([a or b for a, b in zip(own, each, strict=True)])
        self.inner: dict[int, list[Part[Term]]] = {}  # by the variable that they add up to

    def add_inner(self, variable: int, term: Term) -> None:
        """Have a variable summed like a term, before whatever needs it."""
        parts = self._parts(term)
        parts = parts if all(part.block for part in parts) else [Part([term], {})]
        self.inner[variable] = list(map(self._with_columns, parts))

    def _joined(self, groups: list[list[Part[Term]]]) -> list[Part[Term]]:
        """With the terms that have no blocks in one part."""
        cut = [part for group in groups for part in group]
        whole = Part([term for part in cut if not part.block for term in part.terms], {})
        parts = [whole] * bool(whole.terms) + [part for part in cut if part.block]
        return list(map(self._with_columns, parts)) if self.for_jets else parts

    def _carried(self, term: Term) -> list[Part[Term]]:
        """Its parts, if blocks can pass through a recursion in it; otherwise none."""
        moving, ops = self.program.downstream(self.sources), self.program.needed([term.rows])
        moved = (op for op in ops if not moving.isdisjoint(op.outputs))
        if not any(recursions.is_recursion(self.program, op) for op in moved):
            return []
        parts = self._parts(self._unsliced(term), recursions.argument_axes)
        return parts if any(part.carries for part in parts) else []

    def _flattened(self, term: Term) -> list[Part[Term]]:
        """The parts of a wide table, with a row for each of its cells."""
        if math.prod(self.program.shape(term.rows)[1:]) <= LONGEST:
            return []
        variables, moving = term.summed_variables(), self.program.downstream(self.sources)
        cells = predictors.as_cells(self.builder, variables, moving)
        return self._parts(_renumbered(term, dict(zip(variables, cells, strict=True))))

    def _unsliced(self, term: Term) -> Term:
        """The rows that a term leaves out become zeros, since a recursion cannot skip them."""
        op = self.program.producers.get(term.rows)
        if not op or op.name != "slice" or term.summed_variables() != [term.rows]:
            return term
        (rows,) = self.builder.apply(functools.partial(_zero_outside, op), op.inputs)
        return _renumbered(term, {term.rows: rows})

    def _with_columns(self, part: Part[Term]) -> Part[Term]:
        return part._replace(columns=[c for term in part.terms for c in self._columns(term, part)])

    def _parts(self, term: Term, rule: rowwise.Rule = rowwise.argument_axes) -> list[Part[Term]]:
        """In blocks if it can be, or else in segments if some of those can be."""
        part = self._in_blocks_unflattened(term, rule)
        if part.block or not self._wanted_block(term):
            return [part]
        along, moving = self._along_rows(term), self.program.downstream(self.sources)

        def opaque(op: Op) -> bool:
            return moving.isdisjoint(op.outputs) or rowwise.has_own_rule(op)

        found = segments.split(self.builder, along, opaque, rule)
        copies = [dict(zip(along, segment, strict=True)) for segment in found]
        parts = [self._in_blocks_unflattened(_renumbered(term, some), rule) for some in copies]
        return parts if any(part.block for part in parts) else [part]

    def _in_blocks_unflattened(self, term: Term, rule: rowwise.Rule) -> Part[Term]:
        """If the model flattens a table or an image into its rows, blocks can be cut from that."""
        part, program = self._in_blocks(term, rule), self.program
        if part.block or not self._wanted_block(term):
            return part
        along, moving = self._along_rows(term), program.downstream(self.sources)
        for end, axis in sorted(rowwise.trace_rows(program, along, rowwise.has_own_rule)[1]):
            op = program.producers.get(end)
            if axis or end not in moving or not op or not reshapes.is_plain(op):
                continue
            if lengths := reshapes.split_lengths(program, end, op.inputs[0]):
                copies = {
                    v: reshapes.with_rows_split(self.builder, v, lengths, moving) for v in along
                }
                found = self._in_blocks(_renumbered(term, copies), rule)
                return found if found.block else part
        return part

    def _wanted_block(self, term: Term) -> int:
        """In rows; zero if the term has too few for blocks."""
        program = self.program
        length, *rest = program.shape(term.rows) or (1,)
        moving = program.downstream(self.sources) & program.upstream([term.rows])
        on_rows = (program.size(v) for v in moving if length in program.shape(v))
        widest = max(on_rows, default=0) // max(length, 1)
        if self.for_jets:
            # Short axes are written out. Each sum over a longer one is a loop, which needs work.
            widest = widest // 4 if widest > LONGEST_IN_BLOCKS else 1
        block = max(self.elements // max(math.prod(rest), widest, 1), 2 * self.directions, 1)
        if length >= FEWEST_BLOCKS * block:
            return block
        # Cutting shows what the rows share, so predictors need it even for a single block.
        return length if self.for_predictors and length >= predictors.FEWEST_ROWS else 0

    def _along_rows(self, term: Term) -> list[int]:
        shape = self.program.shape
        return [v for v in term.summed_variables() if shape(v)[:1] == shape(term.rows)[:1]]

    def _in_blocks(self, term: Term, rule: rowwise.Rule) -> Part[Term]:
        program, moving = self.program, self.program.downstream(self.sources)
        if not (wanted_block := self._wanted_block(term)):
            return Part([term], {})

        def stop(op: Op) -> bool:
            # Fresh memory for a quotient costs more than dividing again at every step.
            costly = op.name not in CHEAP | {"div"} and moving.isdisjoint(op.outputs)
            return rowwise.has_own_rule(op) or (costly and program.size(op.outputs[0]) <= MOST_KEPT)

        length = program.shape(term.rows)[0]
        steps, ends, whole = rowwise.trace_rows(program, self._along_rows(term), stop, rule)
        # What moves with the parameters and is not cut, every block has to compute again. Jets
        # compute it once.
        repeated = moving & (whole if self.for_jets else program.upstream(whole))
        if any(v in moving for v, _ in ends) or any(
            program.size(v) > 4 * max(wanted_block, self.elements) for v in repeated
        ):
            return Part([term], {})

        ways = {op.params["reverse"] for op, *_ in steps if recursions.is_recursion(program, op)}
        if len(ways) > 1:
            return Part([term], {})

        block = -(-length // (length // wanted_block))
        copies = {end: self._cut(*end, block) for end in sorted(ends)}
        cuts, carries = {copy: end for end, copy in copies.items()}, list[recursions.Carry]()
        for op, axis, axes in steps:
            inputs = [
                v if a is None else copies[v, a] for v, a in zip(op.inputs, axes, strict=True)
            ]
            if recursions.is_recursion(program, op):
                results, state = recursions.on_block(self.builder, op, inputs, block)
                carries += state
            else:
                results = self.builder.apply(rowwise.on_rows(program, op, axis, block), inputs)
            copies.update(zip([(v, axis) for v in op.outputs], results, strict=True))
        self.stored |= {v for v, _ in ends}
        on_block = term.renumbered(lambda v: copies.get((v, 0), v))
        return Part([on_block], cuts, length, block, carries=carries, backwards=any(ways))

    def _cut(self, variable: int, axis: int, block: int) -> int:
        shape = rowwise.resized(self.program.shape(variable), axis, block)
        return self.builder.new_variable(
            jax.ShapeDtypeStruct(shape, self.program.types[variable].dtype)
        )

    def _columns(self, term: Term, part: Part[Term]) -> list[Term]:
        program, variables = self.program, term.summed_variables()
        shape = program.shape(term.rows)
        if math.prod(shape) == 1:
            return [term]
        short = [i for i, n in enumerate(shape) if n <= LONGEST and (i or not part.block)]
        is_few = math.prod(shape) <= FEW_ROWS and not part.block
        if not is_few and (max(shape) < NARROW or math.prod(shape[i] for i in short) > LONGEST):
            short = []
        affordable = MOST_DERIVATIVES // math.comb(self.directions + 2, 2)
        is_roomy = bool(part.block) and not self.for_predictors
        tries = [(short, LONGEST_IN_BLOCKS, min(affordable, MOST_PIECES))] * is_roomy
        for axes, longest, most in [*tries, (short, LONGEST, MOST_PIECES), ([], 1, math.inf)]:
            unrolled = self._unrolled(variables, shape, axes, longest)
            if unrolled.size <= most:
                break

        def spread(*leaves: jax.Array) -> list[jax.Array]:
            return [jax.numpy.broadcast_to(a, unrolled.shape) for a in unrolled(*leaves)]

        first = len(program.ops)
        results = self.builder.apply(spread, unrolled.leaves)
        # Spreading a coordinate over the pixels of a flat image takes a division for each.
        data = program.downstream(program.inputs) - program.downstream(self.sources)
        self.stored |= data & {
            op.outputs[0]
            for op in program.ops[first:]
            if op.name == "reshape"
            and program.size(op.outputs[0]) <= 4096
            and op.inputs[0] >= program.ops[first].outputs[0]
        }
        groups = np.reshape(results, (-1, len(variables))).tolist()
        return [term.renumbered(dict(zip(variables, g, strict=True)).__getitem__) for g in groups]

    def _unrolled(
        self, variables: list[int], shape: tuple[int, ...], short: list[int], longest: int
    ) -> Unrolled:
        """The variables, for each position on the `short` axes."""
        others = [axis for axis in range(len(shape)) if axis not in short]
        rows, wanted = tuple(shape[axis] for axis in others), []
        for position in np.ndindex(*(shape[axis] for axis in short)):
            places = dict(
                zip([*short, *others], [*position, *map(Along, range(len(rows)))], strict=True)
            )
            wanted += [(v, tuple(places[axis] for axis in range(len(shape)))) for v in variables]
        return Unrolled(self.program, wanted, rows, bool(rows) and rows[-1] < NARROW, longest)


def _zero_outside(piece: Op, array: jax.Array) -> jax.Array:
    def is_kept(axis: int) -> jax.Array:
        start, stop = piece.params["start_indices"][axis], piece.params["limit_indices"][axis]
        stride = (piece.params["strides"] or [1] * array.ndim)[axis]
        place = jax.lax.broadcasted_iota(np.int32, array.shape, axis) - start
        return (place >= 0) & (place < stop - start) & (place % stride == 0)

    kept = functools.reduce(jax.lax.bitwise_and, map(is_kept, range(array.ndim)))
    return jax.numpy.where(kept, array, 0)


def _renumbered[Term: Summand](term: Term, copies: dict[int, int]) -> Term:
    return term.renumbered(lambda v: copies.get(v, v))
