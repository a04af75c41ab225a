"""Sum the jets of a part's rows into W, its score and its curvature."""

import collections
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir import analysis, jets, map_reduce
from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term
from jaxmle.objective.block_loop import counted, for_curvature, over_blocks
from jaxmle.objective.plan import Plan
from jaxmle.solver.records import QuadraticModel


def sum_jets(
    plan: Plan,
    prepared: Values,
    part: Part[Term],
    known: Values,
    seeds: dict[int, jets.Jet],
    exact: Array | bool,
    stage: int,
) -> QuadraticModel:
    """Over all the blocks of a part. `known` and `seeds` hold what they share."""
    initial, before, after = ([carry[i] for carry in part.carries] for i in range(3))
    every = jets.dense(jets.keys_reaching(plan.program, initial + after, known, seeds))

    def step(block: Values, state: list[jets.Dual]) -> tuple[QuadraticModel, list[jets.Dual]]:
        values, found = (
            {v: dual[i] for v, dual in zip(before, state, strict=True)} for i in (0, 1)
        )
        size = plan.likelihood.layout.size
        model, state = sum_block(plan, known | block | values, seeds | found, exact, part, size)
        return model, jets.filled(state, every)

    start = jets.filled([(known[v], seeds.get(v, jets.CONSTANT)) for v in initial], every)
    return over_blocks(prepared, part, step, start, stage)


def sum_block(
    plan: Plan,
    known: Values,
    seeds: dict[int, jets.Jet],
    exact: Array | bool,
    part: Part[Term],
    size: int,
) -> tuple[QuadraticModel, list[jets.Dual]]:
    """The sums over one block, for `seeds` with so many keys, and the state after it."""
    after = [carry.after for carry in part.carries]
    known, seeds = jets.propagate(plan.program, known, seeds, plan.active, after)
    terms, wanted = for_curvature(part.columns, exact)
    # The choice between the two curvatures is then made once, not for each pair of parameters.
    means = [v for term in terms for _, v in term.information]

    products: list[Array] = []

    def summands() -> map_reduce.Groups:
        values, found, middle = jets.propagate_via(
            means, plan.program, known, seeds, plan.active, wanted
        )
        # Terms of one shape are summed in one loop, so what they share is computed once.
        alike = collections.defaultdict(list)
        for term in terms:
            first, second = _outer_jet(term, values, found, exact)
            for key, (slopes, _) in middle.items():
                if plan.on_cpu and len(slopes) >= analysis.MANY_SLOPES and (key, key) in second:
                    bend = jnp.broadcast_to(second.pop((key, key)), values[term.rows].shape)
                    (weights,) = counted(part, term, values, [-bend])
                    products.append(_weighted_products(weights, slopes, size))
            rows = _rows(part, term, values, jets.Jet(first, second), middle, exact)
            alike[plan.program.shape(term.rows)].append(rows)
        return [collections.OrderedDict(jets.added(rows)) for rows in alike.values()]

    if plan.on_cpu:
        summed = sum_together if part.block else _sum_in_two
        sums = jets.added(
            dict(zip(rows, summed(list(rows.values())), strict=True)) for rows in summands()
        )
    else:
        sums = jets.added(map_reduce.sums_of(summands))
    zero = jnp.zeros_like(sums["value"])
    rows = [[sums.get((max(i, j), min(i, j)), zero) for j in range(size)] for i in range(size)]
    score = [sums.get(i, zero) for i in range(size)]
    curvature = functools.reduce(jnp.add, products, jnp.stack(list(map(jnp.stack, rows))))
    state = [(known[v], seeds.get(v, jets.CONSTANT)) for v in after]
    return QuadraticModel(sums["value"], jnp.stack(score), curvature), state


def row_derivatives(
    plan: Plan, part: Part[Term], known: Values, seeds: dict[int, jets.Jet], exact: Array | bool
) -> list[dict[Hashable, Array]]:
    """`_rows` for each column of a part, by the keys of the `seeds`."""
    terms, wanted = for_curvature(part.columns, exact)
    values, found = jets.propagate(plan.program, known, seeds, plan.active, wanted)
    return [_rows(part, t, values, _outer_jet(t, values, found, exact), {}, exact) for t in terms]


def _outer_jet(
    term: Term, values: Values, found: dict[int, jets.Jet], exact: Array | bool
) -> jets.Jet:
    """Of a term's rows. Where `exact` is false, it has minus the information for the Hessian."""
    first, second = found.get(term.rows, jets.CONSTANT)
    if not term.information:
        return jets.Jet(first, dict(second))
    expected = jets.added(
        jets.square(jets.scaled(-values[weight], slopes), slopes)
        for weight, variable in term.information
        for slopes in [found.get(variable, jets.CONSTANT).first]
    )
    chosen = {k: jnp.where(exact, second.get(k, 0), expected.get(k, 0)) for k in second | expected}
    return jets.Jet(first, chosen)


def _weighted_products(weights: Array, slopes: jets.First, size: int) -> Array:
    """Σ w s sᵀ over the rows, as one product of matrices. A weight of zero hides anything."""
    matrix = jnp.stack([jnp.where(weights == 0, 0, slopes.get(i, 0)).ravel() for i in range(size)])
    return (matrix * weights.ravel()) @ matrix.T


def _rows(
    part: Part[Term],
    term: Term,
    values: Values,
    outer: jets.Jet,
    middle: dict[int, jets.Jet],
    exact: Array | bool,
) -> dict[Hashable, Array]:
    """One term's value, score and curvature, for each row. `middle` is from `propagate_via`."""
    rows = jnp.asarray(values[term.rows])
    (first, second), bends = jets.composed(outer, middle)
    if term.information:
        bends = {key: jnp.where(exact, bend, 0) for key, bend in bends.items()}
    summands = {"value": rows} | first | jets.negated(jets.added([second, bends]))
    arrays = counted(
        part, term, values, [jnp.broadcast_to(a, rows.shape) for a in summands.values()]
    )
    return dict(zip(summands, arrays, strict=True))


def _sum_in_two(arrays: list[Array]) -> list[Array]:
    """The value gets a loop of its own. A CPU overlaps the passes of a loop only if it is short."""
    # One derivative goes with it, because XLA would not fuse a lone sum with its rows.
    return [total for some in (arrays[:2], arrays[2:]) if some for total in sum_together(some)]


@jax.custom_jvp
def sum_together(arrays: list[Array]) -> list[Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(
        arrays, zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), range(arrays[0].ndim)
    )


@sum_together.defjvp
def _sum_apart(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[Array], list[Array]]:
    # JAX cannot transpose a joint reduction.
    return sum_together(*primals), list(map(jnp.sum, *tangents, strict=True))
