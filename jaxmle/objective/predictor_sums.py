"""W, its score and its curvature for rows that feel many parameters through linear predictors.

Jets differentiate each row by its few inputs. Sums by label and products with the design matrix
turn those into derivatives by the coefficients, and JAX's own transforms go on to the parameters.
"""

import collections
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir import derivatives, jets
from jaxmle.ir.analysis import MOST_JETS
from jaxmle.ir.predictors import Predictor, RowInputs
from jaxmle.ir.program import Program, Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term
from jaxmle.objective.block_loop import over_blocks
from jaxmle.objective.jet_sums import row_derivatives, sum_block, sum_together
from jaxmle.objective.plan import Plan
from jaxmle.solver.records import QuadraticModel

# A row's inputs are numbered: first the elements of what is shared, then the predictors. The sums
# have the keys of `row_derivatives`, with an axis of coefficients for each predictor in the key.
Sums = dict[Hashable, Array]


def sum_predictors(
    plan: Plan,
    part: Part[Term],
    inputs: RowInputs,
    evaluate: Callable[[Array], Values],
    x: Array,
    exact: Array | bool,
) -> QuadraticModel:
    """Over all the blocks of a part. `evaluate` gives all that they share, at some parameters."""
    known = evaluate(x)
    seeds, numbers = dict[int, jets.Jet](), itertools.count()
    for v in inputs.shared:
        units = np.eye(known[v].size, dtype=known[v].dtype)
        seeds[v] = jets.Jet({next(numbers): unit.reshape(known[v].shape) for unit in units}, {})

    def step(block: Values, _: None) -> tuple[Any, None]:
        if not inputs.predictors:
            count = inputs.count(plan.program)
            return sum_block(plan, known | block, seeds, exact, part, count)[0], None
        # JAX would sort the keys of a plain dict, which it cannot do with these.
        sums = _of_block(plan, part, inputs, known | block, seeds, exact)
        return collections.OrderedDict(sums), None

    def joined(x: Array) -> Array:
        values = evaluate(x)
        return jnp.concatenate([values[v].ravel() for v in inputs.variables])

    totals = over_blocks(known, part, step, None)
    if inputs.predictors:
        totals = _assembled(plan.program, inputs, totals)
    value, score, curvature = totals
    forward = len(x) <= MOST_JETS
    chained = derivatives.times_jacobian(joined, x, forward)
    _, slopes, bends = derivatives.expansion(lambda x: (score @ joined(x),) * 2, x, forward)
    return QuadraticModel(value, slopes, chained(chained(curvature).T) - bends)


def _of_block(
    plan: Plan,
    part: Part[Term],
    inputs: RowInputs,
    known: Values,
    seeds: dict[int, jets.Jet],
    exact: Array | bool,
) -> Sums:
    program, seeds, designs = plan.program, dict(seeds), dict[int, _Design]()
    first = inputs.count(program) - len(inputs.predictors)
    for key, (predictor, variables) in enumerate(inputs.predictors.items(), first):
        design, own = program.run(known, [predictor.design, variables[0]])
        designs[key] = _Design(predictor, design, program.size(predictor.coefficients))
        known = known | dict.fromkeys(variables, own)
        seeds |= dict.fromkeys(variables, jets.Jet({key: jnp.ones_like(own)}, {}))

    rows = jets.added(
        {key: array.reshape(part.block, -1).sum(1) for key, array in found.items()}
        for found in row_derivatives(plan, part, known, seeds, exact)
    )
    # XLA would join a row's formula with the copies that feed a product, and not vectorise it.
    stored = [key for own in designs for key in (own, *((own, j) for j in range(own + 1)))]
    rows |= {key: lax.optimization_barrier(rows[key]) for key in stored if key in rows}
    sums = Sums()
    for own, design in designs.items():
        for other in designs.keys() & {j for j in range(own + 1) if (own, j) in rows}:
            sums[own, other] = design.products(rows.pop((own, other)), designs[other])
        if keys := [key for key in (own, *((own, j) for j in range(own))) if key in rows]:
            sums |= zip(keys, design.sums([rows.pop(key) for key in keys]), strict=True)
    return sums | dict(zip(rows, sum_together(list(rows.values())), strict=True))


class _Design:
    """The derivatives of a block of a predictor's rows by its coefficients."""

    def __init__(self, predictor: Predictor, array: Array, size: int) -> None:
        self.size, self.is_look_up = size, predictor.is_look_up
        if self.is_look_up:
            self.array = jnp.clip(array[:, 0], 0, size - 1)
        else:
            # A row that the model leaves out may be NaN. In any other, W is NaN already.
            array = jnp.where(jnp.isfinite(array), array, 0)
            self.array = array.T if predictor.is_transposed else array

    def sums(self, weights: list[Array]) -> list[Array]:
        """Σ w s over the rows, where s has the derivatives, for each array of weights."""
        return list(self._transposed_times(jnp.stack(weights, axis=1)).T)

    def products(self, weights: Array, other: _Design) -> Array:
        """Σ w s tᵀ, where t has the other's derivatives. If that is diagonal, only its diagonal."""
        if not other.is_look_up:
            return self._transposed_times(weights[:, None] * other.array)
        if not self.is_look_up:
            return other.products(weights, self).T
        if other is self:
            return self._transposed_times(weights)
        zeros = jnp.zeros((self.size, other.size), weights.dtype)
        return zeros.at[self.array, other.array].add(weights)

    def _transposed_times(self, columns: Array) -> Array:
        if self.is_look_up:
            return jax.ops.segment_sum(columns, self.array, self.size)
        return jnp.tensordot(self.array, columns, (0, 0))


def _assembled(program: Program, inputs: RowInputs, sums: Sums) -> QuadraticModel:
    """By the elements of `inputs.variables`, one after another."""
    *starts, size = itertools.accumulate(map(program.size, inputs.variables), initial=0)
    first = dict(zip(inputs.variables, starts, strict=True))
    shared = sum(map(program.size, inputs.shared))
    places = [slice(i, i + 1) for i in range(shared)] + [
        slice(first[v], first[v] + program.size(v)) for v, *_ in inputs.predictors
    ]
    value = sums["value"]
    score, half = jnp.zeros(size, value.dtype), jnp.zeros((size, size), value.dtype)
    for i, place in enumerate(places):
        if i in sums:
            score = score.at[place].add(sums[i])
        for j in (j for j in range(i + 1) if (i, j) in sums):
            piece = sums[i, j] if i > j else sums[i, j] / 2
            if piece.ndim == 1:
                piece = jnp.diag(piece) if i == j else piece[:, None]
            half = half.at[place, places[j]].add(piece)
    return QuadraticModel(value, score, half + half.T)
