"""A traced model as one flat list of operations, which can be inspected, compared and replayed."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core

from jaxmle.distributions.validity import TAG
from jaxmle.ir import compat
from jaxmle.solver.arrays import Numeric

Shape = tuple[int, ...]
Values = dict[int, Numeric]  # arrays, by the number of their variable


def type_of(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


class Op(NamedTuple):
    primitive: core.Primitive
    params: compat.Params
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    has_effects: bool
    kinds: tuple[jax.core.ShapedArray, ...] = ()  # of the arguments, when it was traced

    @staticmethod
    def of(eqn: core.JaxprEqn, inputs: tuple[int, ...] = ()) -> Op:
        """With no numbers for its outputs yet."""
        kinds = tuple(map(type_of, eqn.invars))
        return Op(eqn.primitive, eqn.params, inputs, (), bool(eqn.effects), kinds)

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *arguments: Numeric) -> list[Numeric]:
        result = self.primitive.bind(*arguments, **self.primitive.get_bind_params(self.params))
        return list(result) if self.primitive.multiple_results else [result]

    def varying(
        self, positions: Sequence[int], arguments: Sequence[Numeric]
    ) -> Callable[..., list[Numeric]]:
        """The operation as a function of its arguments at these positions, with the others held."""
        held = dict(enumerate(arguments))
        return lambda *moved: self(*(held | dict(zip(positions, moved, strict=True))).values())


@dataclasses.dataclass(eq=False)
class Program:
    """Variables are numbered. Arrays that the model closed over are inputs, never part of it."""

    types: list[jax.core.ShapedArray] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    literals: Values = dataclasses.field(default_factory=dict)
    ops: list[Op] = dataclasses.field(default_factory=list)
    producers: dict[int, Op] = dataclasses.field(default_factory=dict)
    # Variables that are NaN if a condition of `validity.nan_unless` fails, with its cause.
    checks: dict[int, str] = dataclasses.field(default_factory=dict)
    # The operations that a rewrite has replaced, by the variable that stands for their result.
    replaced: dict[int, Op] = dataclasses.field(default_factory=dict)

    def as_written(self) -> Program:
        """The same program without the rewrites."""
        ops = [self.replaced.get(op.outputs[0], op) if op.outputs else op for op in self.ops]
        return dataclasses.replace(self, ops=ops, replaced={})

    def shape(self, variable: int) -> tuple[int, ...]:
        return self.types[variable].shape

    def size(self, variable: int) -> int:
        return math.prod(self.types[variable].shape)

    def kind(self, variable: int) -> str:
        """NumPy's letter for its type, such as "f" or "c". A random key counts as raw bytes."""
        return getattr(self.types[variable].dtype, "kind", "V")

    def shapes(self, variables: Iterable[int]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(self.shape(v), self.types[v].dtype) for v in variables]

    def upstream(self, results: Iterable[int]) -> set[int]:
        """The results, and every variable that one depends on."""
        results = set(results)
        return results.union(*(op.inputs for op in self.needed(results)))

    def needed(self, wanted: Iterable[int], known: Collection[int] = ()) -> list[Op]:
        """The operations that lead from the `known` variables to the `wanted` ones."""
        missing, ops = {v for v in wanted if v not in known}, []
        for op in reversed(self.ops):
            if op.has_effects or not missing.isdisjoint(op.outputs):
                ops.append(op)
                missing.update(v for v in op.inputs if v not in known)
        return ops[::-1]

    def run(self, known: Values, wanted: Sequence[int]) -> list[Numeric]:
        values = self.literals | known
        for op in self.needed(wanted, known):
            values.update(zip(op.outputs, op(*(values[v] for v in op.inputs)), strict=True))
        return [values[v] for v in wanted]

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """The sources, and every variable that depends on one."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached


# Given a program so far and its next operation, a function to trace instead, and its inputs.
Replacement = tuple[Callable[..., Numeric], tuple[int, ...]]
Rewrite = Callable[[Program, Op], Replacement | None]


class Builder:
    """Copies jaxprs into a program, opening nested `jit`s."""

    def __init__(self, rewrite: Rewrite | None = None, extending: Program | None = None) -> None:
        self.program, self.rewrite = Program(), rewrite
        if extending is not None:
            self.program = Program(*map(copy.copy, vars(extending).values()))
        # A finished program can take no more inputs, so our own tables become part of it.
        self.is_finished = extending is not None
        self.constants: list[Numeric] = []  # the values of the inputs that were closed over

    @staticmethod
    def of(closed: core.ClosedJaxpr) -> tuple[Program, list[int]]:
        """A jaxpr as a program of its own, and the variables of its results."""
        builder = Builder()
        return builder.program, builder.inline(
            closed, list(map(builder.new_input, closed.in_avals))
        )

    def new_variable(self, kind: Any) -> int:
        self.program.types.append(kind)
        return len(self.program.types) - 1

    def new_input(self, kind: Any) -> int:
        self.program.inputs.append(self.new_variable(kind))
        return self.program.inputs[-1]

    def append(self, op: Op) -> None:
        self.program.ops.append(op)
        self.program.producers.update(dict.fromkeys(op.outputs, op))

    def substitute(self, op: Op, results: Sequence[int]) -> None:
        """Let the outputs of `op` stand for new results. If there are none, append `op` itself."""
        if not results:
            return self.append(op)
        for result, output in zip(results, op.outputs, strict=True):
            self.append(Op(jax.lax.copy_p, {}, (result,), (output,), False))

    def apply(
        self, function: Callable[..., Any], inputs: Sequence[int], cached: bool = False
    ) -> list[int]:
        """Append a function of some variables. If it is `cached`, it is traced only once."""
        types = self.program.types
        shapes = tuple((types[v].shape, types[v].dtype) for v in inputs)
        trace = _traced if cached else _traced.__wrapped__
        return self.inline(trace(function, shapes, jax.enable_x64.value), inputs, rewrite=False)

    def inline(
        self, closed: core.ClosedJaxpr, inputs: Sequence[int], rewrite: bool = True
    ) -> list[int]:
        """Append a jaxpr, and return the variables of its results."""
        jaxpr = closed.jaxpr
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            if self.is_finished:
                numbers[variable] = self.new_variable(variable.aval)
                self.program.literals[numbers[variable]] = np.asarray(value)
            else:
                numbers[variable] = self.new_input(variable.aval)
                self.constants.append(value)

        def read(atom: core.Var | core.Literal) -> int:
            if not isinstance(atom, core.Literal):
                return numbers[atom]
            number = self.new_variable(atom.aval)
            self.program.literals[number] = np.asarray(atom.val, self.program.types[number].dtype)
            return number

        for eqn in jaxpr.eqns:
            op = Op.of(eqn, tuple(map(read, eqn.invars)))
            numbers.update(
                zip(eqn.outvars, self._add(op, [v.aval for v in eqn.outvars], rewrite), strict=True)
            )
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, op: Op, kinds: Sequence[Any], rewrite: bool) -> Sequence[int]:
        program, types = self.program, self.program.types
        body = compat.called_jaxpr(op.primitive, op.params) if op.name == "jit" else None
        if body and not (rewrite and self.rewrite and self.rewrite(program, op)):
            return self.inline(body, op.inputs, rewrite)
        if op.name == "name" and op.params["name"].startswith(TAG):
            program.checks[op.inputs[0]] = op.params["name"].removeprefix(TAG)
            zero = self.new_variable(kinds[0])
            program.literals[zero] = np.zeros((), kinds[0].dtype)
            return [zero]
        if op.name == "convert_element_type" and types[op.inputs[0]].dtype == kinds[0].dtype:
            return op.inputs
        op = op._replace(outputs=tuple(map(self.new_variable, kinds)))
        if rewrite and self.rewrite and (replacement := self.rewrite(program, op)):
            (result,) = self.apply(*replacement, cached=True)
            # JAX fails to differentiate its own `xlogy` of an integer, so that can judge nothing.
            if all(program.kind(v) in "fc" for v in op.inputs):
                program.replaced[result] = op._replace(outputs=(result,))
            return [result]
        self.append(op)
        return op.outputs


def rebuilt(program: Program, instead: Callable[[Builder, Op], Sequence[int]]) -> Program:
    """The same variables, with each operation replaced by what `instead` appends, if anything."""
    builder = Builder(extending=dataclasses.replace(program, ops=[], producers={}))
    for op in program.ops:
        builder.substitute(op, instead(builder, op))
    return builder.program


def can_be_opened(body: core.ClosedJaxpr) -> bool:
    """Whether it can join a finished program, which can take no more inputs and no more checks."""
    program, _ = Builder.of(body)
    return len(program.inputs) == len(body.in_avals) and not program.checks


@functools.lru_cache(maxsize=256)
def _traced(
    function: Callable[..., Numeric], shapes: tuple[tuple[Shape, np.dtype], ...], x64: bool
) -> core.ClosedJaxpr:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
