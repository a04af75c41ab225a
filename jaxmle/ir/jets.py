"""Carry first and second derivatives forward through a program, one scalar parameter at a time.

Each derivative is an array of its own, and those that are zero do not exist. So nothing has
an axis of parameters, only the lower triangle is computed, and XLA can fuse the model, all
its derivatives and their sums over the rows into one loop. JAX supplies the partial
derivatives of each operation; this file applies the chain rule to them.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxmle.ir import analysis, iterations, scans
from jaxmle.ir.operations import LINEAR, REARRANGING, SUMS, is_elementwise
from jaxmle.ir.program import Builder, Op, Program, Values
from jaxmle.solver.arrays import Numeric

First = dict[int, Numeric]
Second = dict[tuple[int, int], Numeric]  # the larger index comes first


class Jet(NamedTuple):
    first: First
    second: Second


CONSTANT = Jet({}, {})
Dual = tuple[Numeric, Jet]  # a value and its derivatives


def propagate(
    program: Program,
    known: Values,
    seeds: dict[int, Jet],
    active: Collection[int],
    wanted: Sequence[int],
) -> tuple[Values, dict[int, Jet]]:
    """The values that `wanted` needs, and the jets of the `active` variables among them."""
    values, jets = program.literals | known, dict(seeds)
    ops = program.needed(wanted, known)
    stored = analysis.worth_storing(program, ops, active)
    for op in ops:
        _apply(program, op, values, jets, active)
        _store(stored.intersection(op.outputs), values, jets)
    return values, jets


def _apply(
    program: Program, op: Op, values: Values, jets: dict[int, Jet], active: Collection[int]
) -> None:
    """Enter the values and the jets of one operation's results."""
    # XLA would otherwise work out a long formula, such as `erfc`, again for every repeat.
    if _spreads_array(program, op) and op.inputs[0] in active:
        _store(op.inputs[:1], values, jets)
    arguments = [values[v] for v in op.inputs]
    results = op(*arguments)
    values.update(zip(op.outputs, results, strict=True))
    if not any(v in active for v in op.outputs):
        return
    incoming = [jets.get(v, CONSTANT) for v in op.inputs]
    is_real = all(program.kind(v) != "c" for v in op.inputs + op.outputs)
    if is_real and op.name in LINEAR - SUMS:
        jets.update(zip(op.outputs, _linear(op, arguments, incoming), strict=True))
    elif is_real and is_elementwise(op):
        jets[op.outputs[0]] = _elementwise(op, arguments, results[0], incoming)
    elif scans.suits_jets(op) or iterations.is_iteration(program, op):
        duals = list(zip(arguments, incoming, strict=True))
        found = _scanned(program, op, duals) if op.name == "scan" else _iterated(op, duals)
        for v, (value, jet) in zip(op.outputs, found, strict=True):
            values[v], jets[v] = value, jet
    else:
        jets.update(_by_transforms(op, arguments, incoming, active))


def _spreads_array(program: Program, op: Op) -> bool:
    """Whether it repeats an array along a new axis, such as a profile across an image."""
    is_broadcast = op.name == "broadcast_in_dim"
    return is_broadcast and 1 < program.size(op.inputs[0]) < program.size(op.outputs[0])


def _store(variables: Iterable[int], values: Values, jets: dict[int, Jet]) -> None:
    """Have XLA write some arrays and their jets to memory, and not fuse them with what follows."""

    def stored(array: Numeric) -> Numeric:
        return array if isinstance(array, np.ndarray) else lax.optimization_barrier(array)

    for v in variables:
        values[v], jets[v] = jax.tree.map(stored, (values[v], jets.get(v, CONSTANT)))


def propagate_via(
    middle: Sequence[int],
    program: Program,
    known: Values,
    seeds: dict[int, Jet],
    active: Collection[int],
    wanted: Sequence[int],
) -> tuple[Values, dict[int, Jet], dict[int, Jet]]:
    """`propagate`, where some variables count as one parameter for what follows them.

    They are the `middle` ones, and any with many derivatives that meets a nonlinear operation. The
    last result has their own jets, by their keys as parameters, for `composed`.
    """
    values, jets = propagate(program, known, seeds, active, middle)
    ops, own = program.needed(wanted, values), dict[int, Jet]()

    def keeps_rows_apart(variable: int, ops: list[Op]) -> bool:
        later = [op for op in ops if any(v in active for v in op.outputs)]
        reached = dataclasses.replace(program, ops=later).downstream([variable])
        return all(
            is_elementwise(op) and program.shape(op.outputs[0]) == program.shape(variable)
            for op in later
            if not reached.isdisjoint(op.inputs)
        )

    def count_as_one(variables: Iterable[int], fewest: int, position: int) -> None:
        for v in variables:
            keys, key = jets.get(v, CONSTANT).first.keys(), analysis.MOST_SPARSE_JETS + v
            if len(keys) >= fewest and keys.isdisjoint(own) and keeps_rows_apart(v, ops[position:]):
                own[key], jets[v] = jets[v], Jet({key: lax.full_like(values[v], 1)}, {})

    stored = analysis.worth_storing(program, ops, active)
    count_as_one(middle, 2, 0)
    for position, op in enumerate(ops):
        if op.name not in LINEAR:
            count_as_one(op.inputs, analysis.MANY_SLOPES, position)
        _apply(program, op, values, jets, active)
        _store(stored.intersection(op.outputs), values, jets)
    return values, jets, own


def keys_reaching(
    program: Program, wanted: Sequence[int], known: Values, jets: dict[int, Jet]
) -> list[int]:
    """The parameters on which the `wanted` variables depend, by way of the `known` ones."""
    read = set(wanted).union(*(op.inputs for op in program.needed(wanted, known)))
    return sorted({key for v in read for key in jets.get(v, CONSTANT).first})


def composed(outer: Jet, middle: dict[int, Jet]) -> tuple[Jet, Second]:
    """The chain rule, where some keys of `outer` stand for variables with the `middle` jets.

    The part of the second derivatives that comes from those variables' own is returned apart.
    """

    def slopes(factor: Numeric, key: int) -> First:
        return scaled(factor, middle[key].first) if key in middle else {key: factor}

    def products(factor: Numeric, i: int, j: int) -> Second:
        if i not in middle:  # nor is j, which is no larger
            return {(i, j): factor}
        return (square if i == j else cross)(slopes(factor, j), middle[i].first)

    first = added(slopes(factor, key) for key, factor in outer.first.items())
    second = added(products(factor, *pair) for pair, factor in outer.second.items())
    own = added(scaled(outer.first[k], middle[k].second) for k in middle if k in outer.first)
    return Jet(first, second), own


def scaled[Key: Hashable](factor: Numeric, parts: dict[Key, Numeric]) -> dict[Key, Numeric]:
    return {key: lax.mul(factor, part) for key, part in parts.items()}


def added[Key: Hashable](groups: Iterable[dict[Key, Numeric]]) -> dict[Key, Numeric]:
    sums: dict[Key, Numeric] = {}
    for group in groups:
        for key, part in group.items():
            sums[key] = lax.add(sums[key], part) if key in sums else part
    return sums


def square(a: First, b: First) -> Second:
    """a bᵀ, where that is symmetric because a is a multiple of b."""
    return {(i, j): lax.mul(a[i], b[j]) for i in a for j in b if i >= j}


def cross(a: First, b: First) -> Second:
    """a bᵀ + b aᵀ."""
    products = ((i, j, lax.mul(a[i], b[j])) for i in a for j in b)
    return added({(max(i, j), min(i, j)): lax.add(p, p) if i == j else p} for i, j, p in products)


def _elementwise(op: Op, arguments: list[Numeric], result: Numeric, incoming: list[Jet]) -> Jet:
    if op.name in SUMS:
        last = incoming[-1] if op.name == "add" else Jet(*(negated(part) for part in incoming[-1]))
        return Jet(*(added(parts) for parts in zip(*incoming[:-1], last, strict=True)))
    if op.name == "mul":
        (a, b), (da, db) = arguments, incoming
        first = added([scaled(b, da.first), scaled(a, db.first)])
        return Jet(
            first, added([scaled(b, da.second), scaled(a, db.second), cross(da.first, db.first)])
        )
    # A quotient and a logarithm divide once, and never by a square, which would overflow first.
    if op.name == "div":
        (_, b), (da, db) = arguments, incoming
        inverse, minus = 1 / b, lax.neg(result)
        first = scaled(inverse, added([da.first, scaled(minus, db.first)]))
        bend = cross(first, negated(db.first))
        return Jet(first, scaled(inverse, added([da.second, scaled(minus, db.second), bend])))
    if op.name == "log":
        inverse, (da,) = 1 / arguments[0], incoming
        first = scaled(inverse, da.first)
        return Jet(first, added([scaled(inverse, da.second), square(negated(first), first)]))
    if op.name == "exp":
        (da,) = incoming
        first = scaled(result, da.first)
        return Jet(first, added([scaled(result, da.second), square(first, da.first)]))
    return _chain(lambda *args: op(*args)[0], arguments, incoming)


def negated[Key: Hashable](parts: dict[Key, Numeric]) -> dict[Key, Numeric]:
    return {key: lax.neg(part) for key, part in parts.items()}


def _chain(function: Callable[..., Numeric], arguments: list[Numeric], incoming: list[Jet]) -> Jet:
    moving = [position for position, jet in enumerate(incoming) if jet.first]
    firsts, seconds = [], []
    for a in moving:
        for b in (b for b in moving if b <= a):
            slope, bend = _partial(
                lambda *args, a=a: _partial(function, a, *args)[1], b, *arguments
            )
            weighted = scaled(bend, incoming[a].first)
            seconds.append((square if a == b else cross)(weighted, incoming[b].first))
        firsts.append(scaled(slope, incoming[a].first))
        seconds.append(scaled(slope, incoming[a].second))
    return Jet(added(firsts), added(seconds))


def _partial(
    function: Callable[..., Numeric], position: int, *arguments: Numeric
) -> tuple[Numeric, Numeric]:
    """The value of an elementwise function, and its derivative in one argument."""

    def along(argument: Numeric) -> Numeric:
        return function(*arguments[:position], argument, *arguments[position + 1 :])

    return jax.jvp(along, (arguments[position],), (lax.full_like(arguments[position], 1),))


def _linear(op: Op, arguments: list[Numeric], incoming: list[Jet]) -> list[Jet]:
    """An operation that is linear in its real arguments acts on each derivative as on the value."""
    # What a gather gives for an index out of range is a constant, whose derivative is zero.
    linear = op._replace(params={**op.params, "fill_value": 0}) if op.name == "gather" else op

    def apply(parts: Sequence[Numeric]) -> list[Numeric]:
        if op.name in REARRANGING and isinstance(parts[0], np.ndarray):
            # Picking from a parameter array: most derivatives turn out to be zero.
            array = np.broadcast_to(parts[0], np.shape(arguments[0]))
            return [part if part.any() else None for part in REARRANGING[op.name](array, op.params)]
        return linear(*map(_stand_in, arguments, parts, strict=True))

    jets = [Jet({}, {}) for _ in op.outputs]
    for order, groups in enumerate(zip(*incoming, strict=True)):
        for key in dict.fromkeys(key for group in groups for key in group):
            for jet, part in zip(jets, apply([group.get(key) for group in groups]), strict=True):
                if part is not None:
                    jet[order][key] = part
    return jets


def _through(closed: core.ClosedJaxpr, arguments: list[Dual]) -> list[Dual]:
    """The results of one step of a loop."""
    body, outputs = Builder.of(closed)
    known, seeds = (
        dict(zip(body.inputs, side, strict=True)) for side in zip(*arguments, strict=True)
    )
    active = analysis.active_variables(body, body.inputs, outputs)
    values, jets = propagate(body, known, seeds, active, outputs)
    return [(values[v], jets.get(v, CONSTANT)) for v in outputs]


def _all_reaching(arguments: list[Dual]) -> Jet:
    return dense(sorted({key for _, jet in arguments for key in jet.first}))


def _scanned(program: Program, op: Op, arguments: list[Dual]) -> list[Dual]:
    """A scan whose state holds its derivatives too, by all the parameters that reach the scan."""
    constants, state, rows = scans.split_arguments(program, op, arguments)
    every = _all_reaching(arguments)

    def step(state: list[Dual], row: list[Dual]) -> tuple[list[Dual], list[Dual]]:
        results = _through(op.params["jaxpr"], constants + state + row)
        return filled(results[: len(state)], every), filled(results[len(state) :])

    length, reverse = op.params["length"], op.params["reverse"]
    state, rows = lax.scan(step, filled(state, every), filled(rows), length, reverse)
    return state + rows


def _iterated(op: Op, arguments: list[Dual]) -> list[Dual]:
    """The same for a `while_loop`. A row that has stopped keeps its state."""
    for_test, constants, start = iterations.split_while(op, arguments)
    every, test = _all_reaching(arguments), core.jaxpr_as_fun(op.params["cond_jaxpr"])

    def tested(state: list[Dual]) -> tuple[Numeric, list[Dual]]:
        return test(*(value for value, _ in for_test + state))[0], state

    def step(both: tuple[Numeric, list[Dual]]) -> tuple[Numeric, list[Dual]]:
        running, old = both
        new = filled(_through(op.params["body_jaxpr"], constants + old), every)
        return tested(jax.tree.map(functools.partial(jnp.where, running), new, old))

    return lax.while_loop(lambda both: both[0].any(), step, tested(filled(start, every)))[1]


def dense(keys: Sequence[int]) -> Jet:
    """With a place for every derivative by these parameters, for `filled`."""
    return Jet(dict.fromkeys(keys), {(i, j): None for i in keys for j in keys if i >= j})


def filled(duals: list[Dual], like: Jet | None = None) -> list[Dual]:
    """Each derivative in the shape of its value, with zeros for any others that `like` has."""

    def spread(value: Numeric, parts: dict[Any, Numeric], keys: Iterable[Hashable]) -> Any:
        is_real = jnp.issubdtype(value.dtype, np.floating)
        return {k: jnp.full(value.shape, parts.get(k, 0), value.dtype) for k in keys if is_real}

    return [
        (value, Jet(spread(value, jet.first, keys.first), spread(value, jet.second, keys.second)))
        for value, jet in duals
        for keys in [like or jet]
    ]


def _by_transforms(
    op: Op, arguments: list[Numeric], incoming: list[Jet], active: Collection[int]
) -> dict[int, Jet]:
    """Any operation, by JAX's forward mode, with an axis for the pairs of parameters."""
    moving = [position for position, jet in enumerate(incoming) if jet.first]
    outputs = [v for v in op.outputs if v in active]
    keys = sorted({key for jet in incoming for key in jet.first})
    pairs = [(i, j) for i in keys for j in keys if i >= j]
    if not pairs:
        return {}

    def function(*moved: Numeric) -> list[Numeric]:
        results = op.varying(moving, arguments)(*moved)
        return [r for r, v in zip(results, op.outputs, strict=True) if v in active]

    def along(*directions: list[Numeric]) -> tuple[list[Numeric], list[Numeric]]:
        u, v, bends = directions
        at = [jnp.asarray(arguments[position]) for position in moving]
        found = jax.jvp(lambda x, u: jax.jvp(function, x, u)[1], (at, u), (v, bends))
        return found[0], found[1]

    def stacked(order: int, wanted: Sequence[Hashable]) -> list[Numeric]:
        def parts(array: Numeric, group: dict[Any, Numeric]) -> list[Numeric]:
            return [jnp.full(array.shape, group.get(key, 0), array.dtype) for key in wanted]

        return [jnp.stack(parts(arguments[i], incoming[i][order])) for i in moving]

    rows, columns = zip(*pairs, strict=True)
    slopes, bends = jax.vmap(along)(stacked(0, rows), stacked(0, columns), stacked(1, pairs))
    return {
        v: Jet({i: slope[pairs.index((i, i))] for i in keys}, dict(zip(pairs, bend, strict=True)))
        for v, slope, bend in zip(outputs, slopes, bends, strict=True)
    }


def _stand_in(argument: Numeric, part: Numeric) -> Numeric:
    if part is not None:
        return jnp.broadcast_to(part, np.shape(argument))
    return lax.full_like(argument, 0) if jnp.issubdtype(argument.dtype, np.floating) else argument
