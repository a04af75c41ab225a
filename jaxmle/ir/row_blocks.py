"""Rewrite a program's terms into the shapes in which a CPU sums them fastest.

Many rows go in blocks that stay in the cache, and a small image becomes one row of pixels.
The rewritten operations are appended to a copy of the program, beside the originals.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import jax
from jax import lax

from jaxmle.ir import compat, rowwise
from jaxmle.ir.elementwise import on_shape
from jaxmle.ir.operations import CHEAP, is_repeatable
from jaxmle.ir.program import Builder, Op, Program

FEWEST_BLOCKS = 3
MOST_KEPT = 2**24  # elements; beyond that, what depends on data alone is recomputed, not stored
NARROW = 32  # a last axis shorter than this is flattened


class Summand(Protocol):
    """Variables of a program that are summed over their rows."""

    @property
    def rows(self) -> int: ...

    def summed_variables(self) -> list[int]: ...

    def renumbered(self, new: Callable[[int], int]) -> Self: ...


Term = TypeVar("Term", bound=Summand)


class Part(NamedTuple, Generic[Term]):
    """Terms that are summed together: at once, or if they have `cuts`, one block at a time."""

    terms: list[Term]
    cuts: dict[int, tuple[int, int]]  # for a variable of a block, the whole one and its axis
    length: int = 0  # in rows
    block: int = 0


class Summation(Generic[Term]):
    """`block_elements` is the size to aim for, in no fewer than `fewest_rows` rows."""

    def __init__(
        self,
        program: Program,
        terms: Sequence[Term],
        sources: Collection[int],
        block_elements: int,
        fewest_rows: int,
        flatten: bool,
    ) -> None:
        self.builder = Builder(extending=program)
        self.sources = sources
        self.program = self.builder.program
        self.stored: set[int] = set()  # to compute once, however cheap
        cut = [self._in_blocks(term, block_elements, fewest_rows) for term in terms]
        whole = [term for term, part in zip(terms, cut, strict=True) if part is None]
        self.parts = [part for part in [Part(whole, {}), *cut] if part and part.terms]
        if flatten:
            self.parts = [
                part._replace(terms=list(map(self._flattened, part.terms))) for part in self.parts
            ]

    def _in_blocks(self, term: Term, elements: int, fewest_rows: int) -> Part[Term] | None:
        program, moving = self.program, self.program.downstream(self.sources)
        length, *rest = program.shape(term.rows) or (1,)
        wanted_block = max(elements // max(math.prod(rest), 1), fewest_rows)
        if length < FEWEST_BLOCKS * wanted_block:
            return None

        def stop(op: Op) -> bool:
            costly = op.name not in CHEAP and moving.isdisjoint(op.outputs)
            has_own_rule = op.name == compat.CUSTOM_JVP and not is_repeatable(op)
            return has_own_rule or (costly and program.size(op.outputs[0]) <= MOST_KEPT)

        along = [v for v in term.summed_variables() if program.shape(v)[:1] == (length,)]
        steps, ends, whole = rowwise.trace_rows(program, along, stop)
        # What moves with the parameters and is not cut, every block has to compute again.
        repeated = moving & program.upstream(whole)
        if any(v in moving for v, _ in ends) or any(
            program.size(v) > 4 * max(wanted_block, elements) for v in repeated
        ):
            return None

        block = -(-length // (length // wanted_block))
        copies = {end: self._cut(*end, block) for end in sorted(ends)}
        cuts = {copy: end for end, copy in copies.items()}
        for op, axis, axes in steps:
            inputs = [
                v if a is None else copies[v, a] for v, a in zip(op.inputs, axes, strict=True)
            ]
            shape = _resized(program.shape(op.outputs[0]), axis, block)
            function = (
                on_shape(op, program.shapes(op.inputs), shape, vectorise=False)
                if is_repeatable(op)
                else rowwise.with_rows(op, axis, block).__call__
            )
            results = self.builder.apply(function, inputs)
            copies.update(zip([(v, axis) for v in op.outputs], results, strict=True))
        self.stored |= {v for v, _ in ends}
        return Part([term.renumbered(lambda v: copies.get((v, 0), v))], cuts, length, block)

    def _cut(self, variable: int, axis: int, block: int) -> int:
        shape = _resized(self.program.shape(variable), axis, block)
        return self.builder.new_variable(
            jax.ShapeDtypeStruct(shape, self.program.types[variable].dtype)
        )

    def _flattened(self, term: Term) -> Term:
        program, apply = self.program, self.builder.apply
        shape, moving = program.shape(term.rows), program.downstream(self.sources)
        if math.prod(shape) == 1:
            return term
        flat_shape = (math.prod(shape),) if shape[-1] < NARROW else shape

        @functools.cache
        def flat(variable: int, axes: tuple[int, ...]) -> int:
            """`axes` are those of the rows that the variable's own lie along."""
            op = program.producers.get(variable)
            if program.size(variable) == 1:
                return apply(lambda a: a.reshape(()), [variable])[0]
            if op and op.name == "broadcast_in_dim":
                return flat(op.inputs[0], tuple(axes[i] for i in op.params["broadcast_dimensions"]))
            full = program.shape(variable) == shape
            if op and is_repeatable(op) and (full or op.name in CHEAP or op.name == "div"):
                inputs = [flat(v, axes) for v in op.inputs]
                if op.name in ("select_n", "clamp"):
                    inputs = [spread(v) for v in inputs]
                return apply(on_shape(op, program.shapes(op.inputs), flat_shape, True), inputs)[0]
            (result,) = apply(
                lambda a: lax.broadcast_in_dim(a, shape, axes).reshape(flat_shape), [variable]
            )
            if not full and variable not in moving and math.prod(shape) <= 4096:
                self.stored |= {result} & program.downstream(program.inputs)
            return result

        def spread(variable: int) -> int:
            return apply(lambda a: jax.numpy.broadcast_to(a, flat_shape), [variable])[0]

        # Arguments first, so that a long chain of operations does not recurse deeply.
        every = tuple(range(len(shape)))
        for op in program.needed(term.summed_variables()):
            if program.shape(op.outputs[0]) == shape:
                flat(op.outputs[0], every)
        return term.renumbered(lambda v: spread(flat(v, every)))


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
