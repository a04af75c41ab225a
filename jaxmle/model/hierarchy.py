"""Recognise random effects that are fitted as ordinary parameters."""

from jaxmle.ir.operations import SUMS
from jaxmle.ir.program import Program
from jaxmle.model.likelihood import Likelihood

# A spread, its logarithm or its matrix passes through one of these, and a mean through none.
_SCALING = {"cholesky", "div", "exp", "log", "lu"}


def maximised_effects(likelihood: Likelihood, scaled: bool) -> tuple[str, str] | None:
    """The labels of a free array that has a density of its own, and of its free spread.

    The spread is a parameter that only that density reads, and that normalises it. With `scaled`
    it is one that multiplies the array instead, which a sound model may also have.
    """
    program, slots = likelihood.program, likelihood.traced.slots
    labels = {
        v: s.label for v, s in zip(program.inputs, slots, strict=False) if v in likelihood.sources
    }
    arrays = [v for v in labels if program.size(v) > 2]
    if not arrays:
        return None
    count = likelihood.traced.parameter_count
    with_data = program.downstream(v for v in program.inputs[count:] if program.shape(v))
    # Indices only pick among the effects.
    floats = (v for v in program.inputs[count:] if program.kind(v) == "f")
    measured = program.downstream(v for v in floats if program.shape(v))
    parts = _parts(program, likelihood.rows)
    observed = program.upstream(part for part in parts if part in with_data)
    densities = [program.upstream([part]) for part in parts if part not in with_data]
    for effects in (v for v in arrays if v in observed):
        own = set().union(*(density for density in densities if effects in density))
        moved = program.downstream([effects])
        for spread in (v for v in labels if own and program.size(v) < program.size(effects)):
            reached = program.downstream([spread]) - moved - with_data
            if scaled:
                products = (op.inputs for op in program.ops if op.name in ("mul", "dot_general"))
                pairs = (pair for both in products for pair in (both, both[::-1]))
                found = any(a in reached and b in moved and b not in measured for a, b in pairs)
            else:
                steps = {op.name for op in program.ops if not reached.isdisjoint(op.outputs)}
                found = spread in own and spread not in observed and bool(steps & _SCALING)
            if found:
                return labels[effects], labels[spread]
    return None


def _parts(program: Program, rows: list[int]) -> set[int]:
    """The arrays whose sums the model adds up."""
    parts = set(rows)
    for op in reversed(program.ops):
        is_total = op.name in SUMS | {"reduce_sum"} and not program.shape(op.outputs[0])
        if is_total and op.outputs[0] in parts:
            parts = parts - {op.outputs[0]} | set(op.inputs)
    return parts
