"""Find the sums over rows inside a model: `sum(log(f)) - n * log(norm)`, or `f / sum(f)`."""

from collections.abc import Callable, Collection

import jax.numpy as jnp

from jaxmle.ir.operations import is_square
from jaxmle.ir.program import Builder, Op, Program
from jaxmle.solver.arrays import Numeric

FEWEST_ROWS = 32  # a shorter sum is not worth a loop of its own
MOST_SUMS = 16  # with more, their loops would take too long to compile

_ADDING = {"add", "sub", "neg", "copy"}
_SCALING = {"mul": (0, 1), "div": (0,)}  # the arguments in which each is linear, one at a time
_FUNCTIONS: dict[str, Callable[..., Numeric]] = {
    "neg": jnp.negative,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


def summands(builder: Builder, total: int) -> list[int]:
    """Variables whose elements all add up to a scalar variable."""
    program = builder.program
    long_sums = [op.outputs[0] for op in program.needed([total]) if _is_long_sum(program, op)]
    if not 0 < len(long_sums) <= MOST_SUMS:
        return [total]
    holding, found = program.downstream(long_sums), dict[int, list[int]]()

    def parts(variable: int) -> list[int]:
        return found.get(variable, [variable])

    def changed(name: str, part: int, *factors: int) -> int:
        return builder.apply(_FUNCTIONS[name], [part, *factors])[0]

    for op in program.needed([total]):
        if not op.outputs or op.outputs[0] not in holding or program.shape(op.outputs[0]):
            continue
        moved = [i for i, v in enumerate(op.inputs) if v in holding]
        if op.outputs[0] in long_sums:
            split = [_rows_of(builder, op)]
        elif (squares := _squared_norm(program, op)) in long_sums:
            split = parts(squares)
        elif op.name in _ADDING:
            *first, last = map(parts, op.inputs)
            last = [changed("neg", v) for v in last] if op.name in ("sub", "neg") else last
            split = [v for some in [*first, last] for v in some]
        elif len(moved) == 1 and moved[0] in _SCALING.get(op.name, ()):
            factor = op.inputs[1 - moved[0]]
            split = [changed(op.name, v, factor) for v in parts(op.inputs[moved[0]])]
        else:
            continue
        if len(split) <= 2 * MOST_SUMS:
            found[op.outputs[0]] = split
    return parts(total)


def inner_sums(builder: Builder, active: Collection[int]) -> dict[int, int]:
    """The long sums among the variables that carry derivatives, each with its rows."""
    program = builder.program
    real = {v for v in active if program.kind(v) == "f"}
    ops = [op for op in program.ops if _is_long_sum(program, op) and op.outputs[0] in real]
    return {op.outputs[0]: _rows_of(builder, op) for op in ops if len(ops) <= MOST_SUMS}


def _rows_of(builder: Builder, op: Op) -> int:
    return builder.apply(jnp.multiply, op.inputs)[0] if op.name == "dot_general" else op.inputs[0]


def _is_long_sum(program: Program, op: Op) -> bool:
    """The product of two vectors is one too."""
    if op.name not in ("reduce_sum", "dot_general") or program.shape(op.outputs[0]):
        return False
    is_plain = op.name == "reduce_sum" or all(len(program.shape(v)) == 1 for v in op.inputs)
    return is_plain and program.size(op.inputs[0]) >= FEWEST_ROWS


def _squared_norm(program: Program, op: Op) -> int:
    """For `norm(x) ** 2`, the sum of squares under the root; otherwise -1."""
    steps = [op]
    while (
        len(steps) < 4 and steps[-1].inputs and (step := program.producers.get(steps[-1].inputs[0]))
    ):
        steps.append(step)
    is_norm = [step.name for step in steps[1:-1]] == ["sqrt", "reduce_sum"]
    return steps[2].outputs[0] if is_norm and is_square(op) and is_square(steps[3]) else -1
