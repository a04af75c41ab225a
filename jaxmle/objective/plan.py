"""How W and its derivatives are to be computed: by plain JAX, or by a rewritten program."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxmle.ir import analysis, predictors, rewrites, scans
from jaxmle.ir.complex_parts import in_real_arithmetic
from jaxmle.ir.lowering import lowered
from jaxmle.ir.operations import FACTORISING, NOT_REORDERABLE, uses
from jaxmle.ir.predictors import RowInputs
from jaxmle.ir.program import Builder, Program, Values
from jaxmle.ir.row_blocks import Part, Summation
from jaxmle.ir.segments import LONG_RUN
from jaxmle.ir.sums import inner_sums, summands
from jaxmle.ir.unroll import LONGEST
from jaxmle.model.checks import has_invalid_values
from jaxmle.model.likelihood import Likelihood, differentiated
from jaxmle.model.terms import Term
from jaxmle.solver.arrays import Numeric

# "as written" is the user's own function. "plain" adds the limits that keep 0 log 0 from being
# NaN. "jets" also writes out short axes and differentiates by jets where those pay, and "blocks"
# also cuts the rows into blocks that suit a CPU's cache or a GPU's memory.
# "written blocks" is the user's own operations, on a block of rows at a time.
Level = Literal["as written", "written blocks", "plain", "jets", "blocks"]

MOST_FORWARD = 8  # parameters, for forward mode where the model is not elementwise
JETS_BLOCK = 4096  # elements of a block of rows
MATRIX_BLOCK = 1024  # rows, where each has many columns of a design matrix
GENERAL_BLOCK = 2**17  # the same, times the parameters, where derivatives have an axis of those
ACCELERATOR_BLOCKS = 2**23, 2**24  # the same two for a GPU
NO_BLOCKS = 2**62
COEFFICIENTS_PER_PARAMETER = 8  # at most, for the linear predictors of some rows
INVALID = -1  # the key, among prepared values, of NaN for impossible data and 0 otherwise


class Stage(NamedTuple):
    """One sum over rows, with its jets. W is the last; a normalisation might come before it."""

    variable: int | None  # that holds the sum, unless it is W
    parts: list[Part[Term]]
    summed: list[int]  # the variables of their columns
    outside_blocks: list[int]  # what all blocks share, to differentiate once outside their loop


class Plan:
    def __init__(self, likelihood: Likelihood, level: Level, on_cpu: bool = True) -> None:
        program, terms, size = likelihood.program, likelihood.terms, likelihood.layout.size
        self.likelihood, sources = likelihood, likelihood.sources
        self.forward = likelihood.suits_jets or size <= MOST_FORWARD
        self.program = rewrites.undone(program) if level == "as written" else program
        self.parts, stored = [Part(list(terms), {})], set[int]()
        self.jets, self.on_cpu, inner, last = False, on_cpu, {}, self.parts
        # `row_inputs` is empty unless rows are differentiated by their linear predictors.
        summation, self.row_inputs = _summation(likelihood, level, on_cpu)
        if summation:
            self.program, self.parts, stored = summation.program, summation.parts, summation.stored
            self.jets, inner, last = summation.for_jets, summation.inner, summation.jets_parts
        # Along a basis no derivative is zero, so jets of many parameters would compile too slowly.
        self.jets_along_basis = self.jets and size <= analysis.MOST_JETS_WHEN_MIXING
        whole = self.program
        if on_cpu and level not in ("as written", "written blocks"):
            self.program = scans.in_chunks(whole, self.jets)
        self.has_blocks = any(part.block for part in self.parts)
        is_opened = len(self.parts[0].terms) > len(terms)
        is_opened |= self.program is not whole
        self.is_rewritten = self.jets or self.has_blocks or is_opened or bool(self.program.replaced)

        self.stages = [_stage(self.program, *pair) for pair in [*inner.items(), (None, last)]]
        self.all_parts = [part for stage in self.stages for part in stage.parts]
        columns = [column for part in self.all_parts for column in part.columns]
        summed = [term for part in self.all_parts for term in part.terms] + columns
        _, self.active = _staged(self.program, sources, inner, self.all_parts)
        ops = self.program.needed(v for stage in self.stages for v in stage.summed)
        self.reorderable = self.jets and not any(uses(op, NOT_REORDERABLE) for op in ops)
        varying = sources + [v for part in self.all_parts + self.parts for v in part.given]
        wanted = [v for term in summed for v in term.summed_variables()]
        kept = {*analysis.worth_keeping(self.program, varying, wanted), *stored}
        used = self.program.needed([*wanted, *kept, *program.checks])
        self.factorises = likelihood.factorises and any(uses(op, FACTORISING) for op in used)
        # What is computed once for a fit, and not at every step.
        self.kept = sorted(kept - self.program.downstream(varying) - set(program.inputs))

    def prepare(self, inputs: Sequence[Numeric], known: Values | None = None) -> Values:
        """What stays the same throughout one fit. Some of it may be `known` already.

        The inputs of wholly free parameters are None.
        """
        # An input that is split over devices comes with padding.
        inputs = [
            array[: shape[0]] if array is not None and array.shape != shape else array
            for array, shape in zip(
                inputs, map(self.program.shape, self.program.inputs), strict=True
            )
        ]
        pairs = zip(self.program.inputs, inputs, strict=True)
        values = {v: array for v, array in pairs if array is not None} | (known or {})
        if self.kept:
            values |= zip(self.kept, self.program.run(values, self.kept), strict=True)
        if INVALID not in values and (flags := has_invalid_values(self.likelihood, inputs)):
            invalid = functools.reduce(jnp.logical_or, flags.values())
            values[INVALID] = jnp.where(invalid, math.nan, 0.0)
        return values

    def depends(self, per_fit: Sequence[bool]) -> set[int]:
        """The keys of `prepare` that may differ between fits, if these inputs do."""
        own = [v for v, flag in zip(self.program.inputs, per_fit, strict=True) if flag]
        return self.program.downstream(own) | ({INVALID} if own else set())


def _stage(program: Program, variable: int | None, parts: list[Part[Term]]) -> Stage:
    cuts = [v for part in parts for v in part.given]
    columns = [column for part in parts for column in part.columns]
    wanted = [v for column in columns for v in column.summed_variables()]
    wanted += _handed_on(parts)
    in_blocks = program.downstream(cuts)
    shortest = min(part.block or NO_BLOCKS for part in parts)
    # Later stages may need what an inner sum has, even if that has no blocks.
    ops = program.needed(wanted) if cuts or variable is not None else []
    outside = [v for op in ops for v in op.outputs if v not in in_blocks]
    return Stage(variable, parts, wanted, [v for v in outside if program.size(v) < shortest])


def _summation(
    likelihood: Likelihood, level: Level, on_cpu: bool
) -> tuple[Summation[Term] | None, list[RowInputs | None]]:
    """None if the sums stay as they were traced. Also the inputs of each part, for predictors."""
    if level in ("as written", "plain"):
        return None, []
    program, size = likelihood.program, likelihood.layout.size
    if level == "written blocks":
        return _in_blocks(likelihood, rewrites.undone(program), GENERAL_BLOCK, directions=1), []
    simpler = lowered(program, likelihood.sources, likelihood.rows)
    if level == "jets":
        return _for_jets(likelihood, simpler, NO_BLOCKS), []
    if on_cpu and (by_predictors := _for_predictors(likelihood, simpler)):
        return by_predictors
    for_jets, general = (JETS_BLOCK, GENERAL_BLOCK) if on_cpu else ACCELERATOR_BLOCKS
    if found := _for_jets(likelihood, simpler, for_jets):
        return found, []
    found = _in_blocks(likelihood, program, general, size)
    if any(part.block for part in found.parts) or likelihood.largest < LONG_RUN:
        return found, []
    # A library call on the rows keeps them from being cut, unless it is written out.
    other = _in_blocks(likelihood, simpler, general, size)
    return other if any(part.block for part in other.parts) else found, []


def _in_blocks(
    likelihood: Likelihood, program: Program, block: int, directions: int
) -> Summation[Term]:
    """The sums in blocks of rows, for JAX to differentiate along so many directions."""
    opened = _opened(program, likelihood.terms)
    elements = max(block // max(directions, 1), 64)
    return Summation(*opened, likelihood.sources, elements, directions, "transforms")


def _for_jets(likelihood: Likelihood, program: Program, block: int) -> Summation[Term] | None:
    """The sums as jets would take them, if jets suit them."""
    size, sources = likelihood.layout.size, likelihood.sources
    if size > analysis.MOST_JETS:
        return None
    program, terms = _opened(in_real_arithmetic(program), likelihood.terms)
    builder = Builder(extending=program)
    inner = inner_sums(builder, analysis.active_variables(program, sources, differentiated(terms)))
    summation = Summation(builder.program, terms, sources, block, size, "jets")
    for variable, rows in inner.items():
        summation.add_inner(variable, Term(None, rows, 0))
    parts = [part for some in [*summation.inner.values(), summation.jets_parts] for part in some]
    program, active = _staged(summation.program, sources, summation.inner, parts)
    rows = max(program.size(column.rows) for part in parts for column in part.columns)
    suits = likelihood.suits_jets or analysis.suits_jets(program, active, size, rows)
    return summation if suits else None


def _for_predictors(
    likelihood: Likelihood, program: Program
) -> tuple[Summation[Term], list[RowInputs | None]] | None:
    """The sums and the inputs of each part, if its rows have far fewer inputs than parameters."""
    size, sources = likelihood.layout.size, likelihood.sources
    if size <= LONGEST or likelihood.largest < predictors.FEWEST_ROWS or likelihood.recurs:
        return None
    program = in_real_arithmetic(program)
    active = analysis.active_variables(program, sources, differentiated(likelihood.terms))
    opened = _opened(predictors.in_columns(program, active), likelihood.terms)
    active = analysis.active_variables(opened[0], sources, differentiated(opened[1]))
    block = MATRIX_BLOCK if predictors.has_matrix(opened[0], active) else JETS_BLOCK
    summation = Summation(*opened, sources, block, size, "predictors")
    parts = summation.jets_parts
    program, active = _staged(summation.program, sources, (), parts)
    outside = {*sources, *_stage(program, None, parts).outside_blocks}
    # What has no blocks gets JAX's transforms, and so must be small.
    whole = program.upstream(term.rows for part in parts if not part.block for term in part.terms)
    most = min(max(part.length for part in parts), LONG_RUN)
    if not most or any(program.size(v) >= most for v in whole & active):
        return None

    found: list[RowInputs | None] = []
    for part in parts:
        rows = [v for column in part.columns for v in column.summed_variables()]
        inputs = predictors.row_inputs(program, rows, part.cuts, outside, active)
        if not part.block or not inputs.variables:
            found.append(None)
            continue
        # A long table that is made from few parameters would have a needlessly large Hessian.
        is_compact = sum(map(program.size, inputs.variables)) <= COEFFICIENTS_PER_PARAMETER * size
        if not is_compact or not inputs.suit_jets(program, rows, active):
            return None
        found.append(inputs)
    is_needed = size > analysis.MOST_JETS or any(inputs and inputs.predictors for inputs in found)
    suits = is_needed and analysis.is_twice_differentiable(program, active)
    return (summation, found) if suits else None


def _staged(
    program: Program, sources: list[int], inner: Collection[int], parts: Sequence[Part[Term]]
) -> tuple[Program, set[int]]:
    """Without the `inner` sums, which come from their own columns; and its `active_variables`."""
    ops = [op for op in program.ops if not any(v in inner for v in op.outputs)]
    program = dataclasses.replace(program, ops=ops)
    starts = [*sources, *inner, *(carry.before for part in parts for carry in part.carries)]
    ends = [*differentiated([c for part in parts for c in part.columns]), *_handed_on(parts)]
    return program, analysis.active_variables(program, starts, ends)


def _handed_on(parts: Sequence[Part[Term]]) -> list[int]:
    """The variables that blocks take their state from."""
    return [v for part in parts for carry in part.carries for v in (carry.initial, carry.after)]


def _opened(program: Program, terms: Sequence[Term]) -> tuple[Program, list[Term]]:
    """With each term that is one number replaced by the rows that were summed to make it."""
    builder, opened = Builder(extending=program), []
    for term in terms:
        is_number = term.summed_variables() == [term.rows] and not program.shape(term.rows)
        parts = summands(builder, term.rows) if is_number else [term.rows]
        opened += [term._replace(rows=rows) for rows in parts]
    return builder.program, opened
