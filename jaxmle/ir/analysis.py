"""Facts that can be read off a program without running it."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

import jax
from jax.extend import core

from jaxmle.ir import compat, iterations, scans
from jaxmle.ir.convolution import CONVOLUTION
from jaxmle.ir.derivatives import UNSUPPORTED
from jaxmle.ir.operations import CHEAP, ELEMENTWISE, LINEAR, MIXING, SUMS, is_elementwise, uses
from jaxmle.ir.program import Op, Program
from jaxmle.solver.arrays import Numeric

# The most parameters for which a separate array per derivative beats matrix algebra.
MOST_JETS = 24
MOST_SPARSE_JETS = 100  # where few pairs of them meet, as in a sum of many peaks
# With so many slopes, a product of matrices is faster than a sum for each pair of them.
MANY_SLOPES = 13
MOST_JETS_WHEN_MIXING = 6
MOST_JETS_WITH_OTHERS = 12  # where some operation is neither elementwise nor linear
# With so many rows, jets that mix them repay their compilation. The upper limit is there
# because every derivative is then held for all rows at once.
WORTH_MIXING = range(100_000, 1_000_001)

MOST_IN_A_SCAN = 2000  # derivatives in one step; half as many take ten seconds to compile

DEEPEST_FORMULA = 32  # nonlinear operations, each of which needs the one before

LOOP_GUESS = 200  # iterations of a loop whose length is known only at run time

_KEEPING_ALL = {
    "broadcast_in_dim",
    "concatenate",
    "dot_general",
    "reduce_sum",
    "reshape",
    "squeeze",
    "stack",
    "transpose",
}
_SPREADING = (
    _KEEPING_ALL
    | SUMS
    | {"abs", "div", "exp", "integer_pow", "lgamma", "log", "mul", "sqrt", "square"}
)


def active_variables(program: Program, sources: Iterable[int], outputs: Iterable[int]) -> set[int]:
    """The variables through which derivatives flow from the sources to the outputs."""

    def carries(variable: int) -> bool:
        return program.kind(variable) in ("f", "c")

    ops = [op for op in program.ops if op.name != "stop_gradient"]
    moving, useful = set(sources), set(outputs)
    for op in ops:
        if not moving.isdisjoint(op.inputs):
            moving.update(filter(carries, op.outputs))
    for op in reversed(ops):
        if not useful.isdisjoint(op.outputs):
            useful.update(filter(carries, op.inputs))
    return moving & useful


def is_elementwise_or_linear(program: Program, active: Collection[int], size: int) -> bool:
    """Whether forward mode surely works, and jets suit the program as it stands."""
    ops = [op for op in program.ops if any(v in active for v in op.outputs)]
    if any(program.kind(v) == "c" for v in active):
        return False
    if not all(op.name in LINEAR or is_elementwise(op) for op in ops):
        return False
    if not all(_has_second_derivative(program, op, active) for op in ops):
        return False
    return size <= (MOST_JETS_WHEN_MIXING if any(op.name in MIXING for op in ops) else MOST_JETS)


def suits_jets(program: Program, active: Collection[int], size: int, rows: int) -> bool:
    """Whether jets pay. They do if nearly all the work on the `rows` is elementwise."""
    ops = [op for op in program.ops if any(v in active for v in op.outputs)]
    others = [op for op in ops if op.name not in LINEAR and not is_elementwise(op)]
    mixing = [op for op in ops if op.name in MIXING]
    longest = MOST_IN_A_SCAN // math.comb(size + 2, 2)

    def is_quick(op: Op) -> bool:
        suits = scans.is_on_scalars(op) or iterations.is_iteration(program, op)
        return suits and all(len(body.eqns) <= longest for body in core.jaxprs_in_params(op.params))

    slow = [op for op in others if not is_quick(op)]
    if any(uses(op, ["while"]) for op in slow) or work(program, slow) > work(program, ops) / 2:
        return False
    most = MOST_JETS_WITH_OTHERS if others else MOST_JETS
    mixing += [op for op in others if not iterations.row_shape(program, op)]
    if any(program.size(v) >= rows for op in mixing for v in op.inputs + op.outputs):
        most = MOST_JETS_WITH_OTHERS if rows in WORTH_MIXING else MOST_JETS_WHEN_MIXING
    return size <= most and is_twice_differentiable(program, active)


def suits_sparse_jets(program: Program, active: Collection[int], sources: Collection[int]) -> bool:
    """Whether jets by some scalar `sources` need no more sums than `MOST_JETS` parameters can.

    The first variable with `MANY_SLOPES` counts as one parameter, as in `jets.propagate_via`.
    """
    ops = [op for op in program.ops if any(v in active for v in op.outputs)]
    if len(sources) > MOST_SPARSE_JETS or not all(map(_is_on_each_row, ops)):
        return False
    keys, pairs, widths = {v: {v} for v in sources}, set[tuple[int, int]](), dict[int, int]()
    for op in ops:
        for v in op.inputs if op.name not in LINEAR else ():
            if len(keys.get(v, ())) >= MANY_SLOPES and keys[v].isdisjoint(widths):
                widths[v], keys[v] = len(keys[v]), {v}
        keys[op.outputs[0]] = own = set[int]().union(*(keys.get(v, ()) for v in op.inputs))
        if op.name not in LINEAR:
            pairs.update(itertools.combinations(sorted(own), 2))
    sums = sum(widths.get(a, 1) * widths.get(b, 1) for a, b in pairs)
    return sums <= math.comb(MOST_JETS, 2) and all(program.size(v) == 1 for v in sources)


def _is_on_each_row(op: Op) -> bool:
    return is_elementwise(op) or op.name in LINEAR - MIXING


def is_twice_differentiable(program: Program, active: Collection[int]) -> bool:
    """In forward mode."""
    ops = (op for op in program.ops if any(v in active for v in op.outputs))
    return all(_has_second_derivative(program, op, active) for op in ops)


def _has_second_derivative(program: Program, op: Op, active: Collection[int]) -> bool:
    if op.name in ("igamma", "igammac"):
        return op.inputs[0] not in active  # JAX has only the first derivative by the shape
    if op.name in LINEAR or op.name in ELEMENTWISE or compat.library_rule(op.params):
        return True

    def moved(arguments: Sequence[jax.Array], step: jax.Array) -> list[Numeric]:
        pairs = zip(op.inputs, arguments, strict=True)
        results = op(*(a + step.astype(a.dtype) if v in active else a for v, a in pairs))
        return [result for result, v in zip(results, op.outputs, strict=True) if v in active]

    with contextlib.suppress(*UNSUPPORTED):  # a user's rule may call anything
        second = jax.jacfwd(jax.jacfwd(moved, 1), 1)
        jax.eval_shape(second, [program.types[v] for v in op.inputs], 0.0)
        return True
    return False


def worth_keeping(program: Program, sources: Iterable[int], outputs: Iterable[int]) -> list[int]:
    """The costly results that do not depend on the sources, to compute once per fit."""
    moving, keep = program.downstream(sources), set()
    reached = set(outputs)
    for op in reversed(program.ops):
        if reached.isdisjoint(op.outputs):
            continue
        if op.name in CHEAP or op.name == "iota" or not moving.isdisjoint(op.outputs):
            reached.update(op.inputs)
        else:
            keep.update(reached.intersection(op.outputs))
    return sorted(keep)


def worth_storing(program: Program, ops: Iterable[Op], active: Collection[int]) -> set[int]:
    """The arrays at which to cut a very long formula, such as a loop in Python makes.

    XLA would fuse all of it into one loop, which is then too long to vectorise.
    """
    depths, found = dict[int, int](), set[int]()
    for op in ops:
        depth = max((depths.get(v, 0) for v in op.inputs), default=0) + (op.name not in LINEAR)
        for v in (v for v in op.outputs if v in active):
            if depth >= DEEPEST_FORMULA and program.size(v) > 1:
                found.add(v)
            else:
                depths[v] = depth
    return found


def work(program: Program, ops: Iterable[Op]) -> float:
    """A rough count of the arithmetic in some operations, in elements."""

    def of(name: str, params: compat.Params, sizes: list[int]) -> float:
        inner = sum(
            of(e.primitive.name, e.params, [_size(v) for v in (*e.invars, *e.outvars)])
            for jaxpr in core.jaxprs_in_params(params)
            for e in jaxpr.eqns
        )
        if inner:
            return inner * (LOOP_GUESS if name == "while" else params.get("length", 1))
        if name in ("dot_general", CONVOLUTION):
            return math.sqrt(math.prod(sizes)) / 8  # a library does these many at a time
        return max(sizes, default=0)

    return sum(
        of(op.name, op.params, [program.size(v) for v in (*op.inputs, *op.outputs)]) for op in ops
    )


def _size(atom: core.Var | core.Literal) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def indexed_lengths(program: Program, variable: int) -> list[int]:
    """The lengths of the axes that an input indexes directly."""
    lengths = []
    for op in program.ops:
        if op.name != "gather" or op.params["mode"].name != "PROMISE_IN_BOUNDS":
            continue
        axes, source = op.params["dimension_numbers"].start_index_map, op.inputs[1]
        # On its way an index is only reshaped, and has the length added where it is negative.
        while (step := program.producers.get(source)) and step.name in _PASSING_INDICES:
            source = step.inputs[step.name == "select_n"]
            if (
                step.name == "select_n"
                and program.producers.get(step.inputs[2], step).name != "add"
            ):
                source = -1
        if source == variable and len(axes) == 1:
            lengths.append(program.types[op.inputs[0]].shape[axes[0]])
    return lengths


_PASSING_INDICES = ("broadcast_in_dim", "convert_element_type", "reshape", "select_n")


def may_skip_missing(program: Program, source: int) -> bool:
    """Whether the model might be leaving out the NaNs of an input on purpose."""
    reached = program.downstream([source])
    for op in program.ops:
        touched = [v in reached for v in op.inputs]
        if not any(touched):
            continue
        tests = op.name == "is_finite" or (op.name in ("ne", "eq") and len(set(op.inputs)) == 1)
        masks = op.name == "select_n" and not touched[0]
        keeps_all = is_elementwise(op) or op.name in _KEEPING_ALL
        if tests or masks or not keeps_all:
            return True
    return False


def spreads_nan(program: Program, source: int, outputs: Collection[int]) -> bool:
    """Whether a NaN in the source is sure to make one of the outputs NaN."""
    reached = {source}
    for op in program.ops:
        if op.name in _SPREADING and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return not reached.isdisjoint(outputs)


def counts_of(program: Program, rows: int) -> int | None:
    """The variable whose negative values make `rows` -inf, as in `jax.scipy.stats.poisson`."""

    def source(variable: int) -> int:
        op = program.producers.get(variable)
        unshifted = op and op.name == "sub" and program.literals.get(op.inputs[1]) == 0
        same = unshifted or (op and op.name == "broadcast_in_dim")
        return source(op.inputs[0]) if op and same else variable

    choice = program.producers.get(rows)
    if not choice or choice.name != "select_n" or len(choice.inputs) != 3:
        return None
    if program.literals.get(source(choice.inputs[2])) != -math.inf:
        return None
    tests = [choice.inputs[0]]
    while tests:
        op = program.producers.get(source(tests.pop()))
        if op and op.name == "or":
            tests += op.inputs
        elif op and op.name == "lt" and program.literals.get(source(op.inputs[1])) == 0:
            has_factorial = any(step.name == "lgamma" for step in program.needed([rows]))
            return source(op.inputs[0]) if has_factorial else None
    return None
