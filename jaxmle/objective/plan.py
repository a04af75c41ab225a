"""How W and its derivatives are to be computed: by plain JAX, or by a rewritten program."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp

from jaxmle.ir import analysis
from jaxmle.ir.operations import is_reorderable
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part, Summation
from jaxmle.model.checks import has_invalid_values
from jaxmle.model.likelihood import Likelihood, differentiated
from jaxmle.solver.arrays import Numeric

# "as written" is the user's own function. "plain" adds the limits that keep 0 log 0 from being
# NaN. "jets" also differentiates by jets where it can, and "blocks" also reshapes the sums to
# suit a CPU's cache and vector units.
Level = Literal["as written", "plain", "jets", "blocks"]

MOST_FORWARD = 8  # parameters, for forward mode where the model is not elementwise
JETS_BLOCK = 4096  # elements of a block of rows
GENERAL_BLOCK = 2**17  # the same, times the parameters, where derivatives have an axis of those
INVALID = -1  # the key, among prepared values, of NaN for impossible data and 0 otherwise


class Plan:
    def __init__(self, likelihood: Likelihood, level: Level) -> None:
        program, terms, size = likelihood.program, likelihood.terms, likelihood.layout.size
        self.likelihood, sources = likelihood, likelihood.sources
        self.forward = likelihood.suits_jets or size <= MOST_FORWARD
        self.jets = likelihood.suits_jets and level in ("jets", "blocks")
        self.reorderable = self.jets and all(
            map(is_reorderable, program.needed(differentiated(terms)))
        )
        self.program = program.as_written() if level == "as written" else program
        self.parts, stored = [Part(list(terms), {})], set[int]()
        if level == "blocks":
            elements = JETS_BLOCK if self.jets else max(GENERAL_BLOCK // max(size, 1), 64)
            summation = Summation(program, terms, sources, elements, 2 * size or 1, self.jets)
            self.program, self.parts, stored = summation.program, summation.parts, summation.stored
        self.has_blocks = any(part.block for part in self.parts)
        self.is_rewritten = self.jets or self.has_blocks or bool(self.program.replaced)

        summed = [term for part in self.parts for term in part.terms]
        self.active = analysis.active_variables(self.program, sources, differentiated(summed))
        varying = sources + [v for part in self.parts for v in part.cuts]
        wanted = [v for term in summed for v in term.summed_variables()]
        kept = {*analysis.worth_keeping(self.program, varying, wanted), *stored}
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
