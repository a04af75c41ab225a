"""The loop over blocks of rows: all of them, one thread's share, or a sample."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir.program import Values
from jaxmle.ir.row_blocks import Part
from jaxmle.model.terms import Term

OVERLAP = -2  # the key, among the values of a block, of how many rows the previous block also had
# The key, among prepared values, of (i, n, thinning, stage): sum only the i-th of n shares of the
# blocks, for one thread. With a thinning above 1, sum only that fraction of them, and scale it up.
# Several threads must meet after each of a plan's stages that has blocks. So each call sums and
# returns one stage, counted from the end, and finds rows for earlier ones under the key FINISHED.
SHARE, FINISHED = -3, -4


def rows_key(cut: int) -> int:
    """The key, among prepared values, of the array that a block's variable is cut from."""
    return FINISHED - 1 - cut


def over_blocks[Tree, State](
    prepared: Values,
    part: Part[Term],
    step: Callable[[Values, State], tuple[Tree, State]],
    state: State,
    stage: int = -1,
) -> Tree:
    """The sum of the first result of `step`. The second goes on to the next block."""
    share = prepared.get(SHARE)
    if not part.block:
        sums, _ = step({}, state)
        if share is None or stage < -1:  # every thread needs the whole of an inner sum
            return sums
        return jax.tree.map(lambda a: jnp.where(share[0], 0, a), sums)

    one = jax.jit(lambda number, state: step(_block(prepared, part, number), state))

    def add(number: Array, both: tuple[Tree, State]) -> tuple[Tree, State]:
        sums, state = one(number, both[1])
        return add_trees(both[0], sums), state

    zero = np.zeros((), jax.dtypes.canonicalize_dtype(int))
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, zero, state)[0]), state
    if share is None:
        return lax.fori_loop(zero, zero + part.blocks(), add, start)[0]
    thread, threads, thinning, turn = share.astype(zero.dtype)
    count = part.blocks(thinning)
    wanted = jnp.where((turn == stage) | (threads == 1), count, 0)
    ends = wanted * thread // threads, wanted * (thread + 1) // threads
    if part.carries:  # one thread takes all
        ends = 0 * wanted, jnp.where(thread, 0, wanted)
    sums, _ = lax.fori_loop(*ends, add, start)
    scale = jnp.where(thinning > 1, part.length / (count * part.block), 1)
    return jax.tree.map(lambda a: a * scale.astype(a.dtype), sums)


def _block(prepared: Values, part: Part[Term], number: Array) -> Values:
    """The last block reaches back, so that all have one size."""
    first = number * part.block
    start = jnp.minimum(first, part.length - part.block)
    place = part.length - part.block - start if part.backwards else start
    block: Values = {OVERLAP: first - start} if part.length % part.block else {}
    for variable, (whole, axis) in part.cuts.items():
        array = prepared[rows_key(variable) if SHARE in prepared else whole]
        rows = lax.dynamic_slice_in_dim(
            array, place, part.block, axis, allow_negative_indices=False
        )
        rows = jnp.flip(rows, axis) if part.backwards else rows
        # The state is ready for the first new row, so the repeated ones go to the end.
        is_rolled = part.carries and OVERLAP in block
        block[variable] = jnp.roll(rows, start - first, axis) if is_rolled else rows
    return block


def for_curvature(terms: Sequence[Term], exact: Array | bool) -> tuple[list[Term], list[int]]:
    """The terms, with no information if the curvature is surely exact, and what they sum."""
    terms = [term._replace(information=()) if exact is True else term for term in terms]
    return terms, [v for term in terms for v in term.summed_variables()]


def counted(part: Part[Term], term: Term, values: Values, arrays: list[Array]) -> list[Array]:
    """Arrays shaped like the rows, times the rows' factors. A factor of zero hides anything."""
    if term.factor is not None:
        factor = values[term.factor]
        arrays = [jnp.where(factor == 0, 0, factor * array) for array in arrays]
    if OVERLAP in values:
        shape = arrays[0].shape
        seen = values[OVERLAP].astype(np.int32) * (shape[0] // part.block)
        row = lax.broadcasted_iota(np.int32, shape, 0)
        fresh = row < shape[0] - seen if part.carries else row >= seen
        arrays = [jnp.where(fresh, array, 0) for array in arrays]
    return arrays


def add_trees[Tree](a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.add, a, b)
