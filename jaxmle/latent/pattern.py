"""The sparse Hessian of a joint density in its latent variables: its pattern and its entries.

Variables that one summand reads together get different colours. Second derivatives along pairs of
colours then give each summand's own small Hessian, whose entries are added into place. That takes
two colours for crossed effects, however many levels they have. A summand that reads very many
variables is left to Hessian-vector products.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse import csgraph

from jaxmle.ir.common import without_repeats
from jaxmle.ir.program import Values
from jaxmle.latent import dependence
from jaxmle.latent.dependence import MOST_DENSE, Dependence, Reads
from jaxmle.latent.elimination import NOWHERE, Elimination, Schedule, without_diagonal
from jaxmle.latent.factorisation import add
from jaxmle.latent.joint import Joint
from jaxmle.solver.arrays import Numeric

MOST_READ = 40  # variables in one element of a summand, for it to have a Hessian of its own
MOST_ENTRIES = 100_000_000  # of those Hessians


class Pattern(NamedTuple):
    """Arrays that follow from the data. A block is a set of variables independent of the rest."""

    schedule: Schedule
    colours: Numeric  # (colours, variables): flags
    places: tuple[Numeric | None, ...]  # by summand: (pairs of colours, elements); None if wide
    probes: Numeric | None  # (probes, variables): flags, for the wide summands
    probed_places: Numeric | None  # shaped like the probes
    blocks: Numeric  # of each variable
    owners: tuple[Numeric, ...]  # by summand, the block of each element
    block_sizes: Numeric
    ranks: Numeric  # each variable's number within its block


def find_pattern(joint: Joint, known: Values, example: Values) -> tuple[Pattern, bool]:
    """The pattern, and whether it is proven.

    Args:
        joint: The density.
        known: The inputs that stay as they are.
        example: All inputs, in general position.
    """
    program, count, point = joint.program, sum(joint.sizes), joint.pack(example)
    proof, is_proven = Dependence(program, joint.latent, known), True
    # With other indices, another element would be read.
    can_probe = all(v in known or program.kind(v) == "f" for v in program.inputs)

    def probed(function: Callable[[Array], Array]) -> Reads | None:
        return dependence.probe(function, point, joint.sizes) if can_probe else None

    def summand(i: int, u: Array) -> Array:
        return joint.arrays(example, u)[i]

    found: list[Reads | None] = []
    for i, variable in enumerate(joint.summands):
        reads = proof.of(variable)
        if reads is None and program.size(variable) > 1:
            reads, is_proven = probed(functools.partial(summand, i)), False
        is_narrow = reads is not None and np.diff(reads.indptr).max() <= MOST_READ
        found.append(reads if is_narrow else None)

    graph = sparse.csr_array((count, count), dtype=bool)
    for reads in (reads for reads in found if reads is not None):
        if np.diff(reads.indptr).max() > 1:
            graph += reads.T @ reads
    colours, coupled = _colour(without_diagonal(graph)), None
    if any(wide := [reads is None for reads in found]):
        coupled = probed(jax.grad(functools.partial(_wide_total, joint, wide, example)))
        coupled, is_proven = _dense(count) if coupled is None else coupled + coupled.T, False
        graph += coupled
    elimination = Elimination(graph)
    # Without its rows, W cannot be split among blocks.
    blocks = np.zeros(count, np.int32)
    if coupled is None:
        blocks = csgraph.connected_components(graph, directed=False)[1]
    sizes, order = np.bincount(blocks).astype(np.int32), np.argsort(blocks, kind="stable")
    ranks = np.empty(count, np.int32)
    ranks[order] = np.arange(count) - (sizes.cumsum() - sizes)[blocks[order]]
    places, owners = zip(
        *(_of_summand(reads, colours, blocks, elimination) for reads in found), strict=True
    )
    probes, probed_places = (None, None) if coupled is None else _probes(coupled, elimination)
    flags = colours == np.arange(colours.max() + 1)[:, None]
    return Pattern(
        elimination.schedule, flags, places, probes, probed_places, blocks, owners, sizes, ranks
    ), is_proven


def curvature(joint: Joint, pattern: Pattern, values: Values, u: Array) -> Array:
    """Minus the Hessian in the latent variables, stored as the schedule says."""

    @without_repeats
    def bends(one: Array, other: Array) -> list[Array]:
        def slopes(u: Array) -> list[Array]:
            return jax.jvp(functools.partial(joint.shares, values), (u,), (one,))[1]

        return jax.jvp(without_repeats(slopes), (u,), (other,))[1]

    matrix, seeds = jnp.zeros(pattern.schedule.size, u.dtype), pattern.colours.astype(u.dtype)
    if len(seeds) == 1:
        found = bends(seeds[0], seeds[0])
    else:
        found = jax.vmap(bends)(*(seeds[side] for side in np.tril_indices(len(seeds))))
    for places, entries in zip(pattern.places, found, strict=True):
        if places is not None:
            matrix = add(matrix, places.ravel(), entries.ravel())
    if pattern.probes is not None and pattern.probed_places is not None:
        wide = [places is None for places in pattern.places]
        slope = jax.grad(functools.partial(_wide_total, joint, wide, values))
        products = jax.vmap(lambda v: jax.jvp(slope, (u,), (v,))[1])(pattern.probes.astype(u.dtype))
        matrix = add(matrix, pattern.probed_places.ravel(), products.ravel())
    return -matrix


def by_block(pattern: Pattern, owners: tuple[Array, ...], arrays: list[Array]) -> Array:
    """The sums of the elements of some arrays, each in the block that owns it."""
    if len(pattern.block_sizes) == 1:
        return functools.reduce(jnp.add, map(jnp.sum, arrays))[None]
    sums = jnp.zeros(len(pattern.block_sizes), arrays[0].dtype)
    for own, array in zip(owners, arrays, strict=True):
        sums = add(sums, own, array)
    return sums


def _wide_total(joint: Joint, wide: list[bool], values: Values, u: Array) -> Array:
    shares = zip(joint.shares(values, u), wide, strict=True)
    return functools.reduce(jnp.add, (share.sum() for share, flag in shares if flag))


def _dense(count: int) -> Reads:
    if count > MOST_DENSE:
        raise ValueError(
            f"No sparse structure was found among the {count:,} latent variables, and the limit "
            f"for dense ones is {MOST_DENSE:,}. Each log-density should read only a few of them, "
            "through indices that are not traced by jit or vmap. Write a series as u[1:] given "
            "u[:-1], and not as a cumulative sum or with a full covariance matrix."
        )
    return sparse.csr_array(np.ones((count, count), bool))


def _colour(graph: sparse.csr_array) -> np.ndarray:
    """Greedily, so that no two neighbours have one colour."""
    earlier = sparse.tril(graph, format="csr")
    starts, neighbours, colours = earlier.indptr.tolist(), earlier.indices, [0] * graph.shape[0]
    for i in np.flatnonzero(np.diff(earlier.indptr)).tolist():
        taken = {colours[j] for j in neighbours[starts[i] : starts[i + 1]].tolist()}
        while colours[i] in taken:
            colours[i] += 1
    return np.array(colours)


def _of_summand(
    reads: Reads | None, colours: np.ndarray, blocks: np.ndarray, elimination: Elimination
) -> tuple[np.ndarray | None, np.ndarray]:
    """Its `places` and its `owners`."""
    if reads is None:
        return None, np.zeros(0, np.int32)
    ones, others = np.tril_indices(colours.max() + 1)
    if len(ones) * reads.shape[0] > MOST_ENTRIES:
        raise ValueError(
            f"The latent variables are too entangled: {reads.shape[0]:,} log-densities would each "
            f"need {len(ones):,} second derivatives, and the limit is {MOST_ENTRIES:,} in all."
        )
    elements, variables = reads.nonzero()
    members = np.full((colours.max() + 1, reads.shape[0]), -1, np.int32)
    members[colours[variables], elements] = variables
    owners = np.full(reads.shape[0], NOWHERE, np.int32)
    owners[elements] = blocks[variables]
    return elimination.positions(members[ones], members[others]), owners


def _probes(coupled: Reads, elimination: Elimination) -> tuple[np.ndarray, np.ndarray]:
    """Every so many variables share a probe, so that no row of the Hessian holds two of them."""
    (rows, columns), count = coupled.nonzero(), coupled.shape[0]
    fewest = max(np.diff(coupled.indptr).max(), 1)
    periods = (
        period
        for period in range(fewest, max(dependence.PERIODS) + 1)
        if len(np.unique(rows.astype(np.int64) * period + columns % period)) == len(rows)
    )
    period, lower = next(periods, count), rows >= columns
    places = np.full((period, count), NOWHERE, np.int32)
    places[columns[lower] % period, rows[lower]] = elimination.positions(rows, columns)[lower]
    return np.arange(count) % period == np.arange(period)[:, None], places
