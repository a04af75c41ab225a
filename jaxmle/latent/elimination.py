"""Plan the LDLᵀ factorisation of a sparse symmetric matrix, from its pattern alone.

Variables that are not neighbours can be eliminated at once, so the work comes in a few wide levels:
one for each element of a group's vector, one for each depth of nesting, and about log n for a
series, where this is cyclic reduction. What has filled in by then is left as one dense corner.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxmle.solver.arrays import Numeric

MOST_IN_CORNER = 4000  # variables; each derivative of the corner then takes 128 MB
MOST_UPDATES = 30_000_000
MOST_LEVELS = 200
FEW_NEIGHBOURS = 8  # a variable with no more is never left for the corner
DENSE_ADVANTAGE = 5  # an update in the corner is about the square of this times cheaper
NOWHERE = np.iinfo(np.int32).max  # a position that a scatter drops


class Schedule(NamedTuple):
    """A matrix is stored as its diagonal, then one entry for each of `columns`, then the corner."""

    updates: Numeric  # (steps, 4, width): the positions t, a, b, d of m[t] -= m[a] m[b] / m[d]
    columns: Numeric  # (steps, 2, width): the row and the column of each entry of L
    corner: Numeric  # the variables that are left for it
    in_corner: Numeric  # a flag for each variable

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return len(self.in_corner) + self.columns.size // 2 + len(self.corner) ** 2


class Elimination:
    """The schedule for a pattern, and where it stores each entry.

    Args:
        graph: Symmetric, and true where two variables have a mixed derivative.
    """

    def __init__(self, graph: sparse.csr_array) -> None:
        count = self._count = graph.shape[0]
        levels, corner = _levels(graph)
        self._place = np.full(count, -1)
        self._place[corner] = range(len(corner))
        columns = _packed([np.stack(level) for level in levels], 2, (0, 0))
        rows, pivots = (columns[:, i].ravel().astype(np.int64) for i in (0, 1))
        keys = np.maximum(rows, pivots) * count + np.minimum(rows, pivots)
        self._order = np.argsort(keys)
        self._keys, self._width = keys[self._order], len(corner)
        updates = _packed([self._updates(*level) for level in levels], 4, (NOWHERE, 0, 0, 0))
        self.schedule = Schedule(updates, columns, corner.astype(np.int32), self._place >= 0)

    def positions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where some entries are stored. One with a negative index is `NOWHERE`."""
        high, low = np.maximum(rows, columns).astype(np.int64), np.minimum(rows, columns)
        found = np.where(low < 0, NOWHERE, low)
        mixed = (low >= 0) & (high != low)
        high, low = high[mixed], low[mixed]
        down, across = self._place[high], self._place[low]
        places = len(self._keys) + down * self._width + across
        apart = (down < 0) | (across < 0)
        keys = high[apart] * self._count + low[apart]
        places[apart] = self._order[np.searchsorted(self._keys, keys)]
        found[mixed] = self._count + places
        return found.astype(np.int32)

    def _updates(self, rows: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        """Each pair of entries in a pivot's column changes the entry where their rows meet."""
        index = np.arange(len(rows))
        partners = index - np.searchsorted(pivots, pivots) + 1
        a = index.repeat(partners)
        b = a - (np.arange(len(a)) - (partners.cumsum() - partners).repeat(partners))
        stored = self.positions(rows, pivots)
        return np.stack([self.positions(rows[a], rows[b]), stored[a], stored[b], pivots[a]])


def without_diagonal(graph: sparse.csr_array) -> sparse.csr_array:
    """The same pattern, with no variable as its own neighbour."""
    rows, columns = graph.nonzero()
    mixed = rows != columns
    flags = np.ones(np.count_nonzero(mixed), bool)
    return sparse.csr_array((flags, (rows[mixed], columns[mixed])), shape=graph.shape)


def _levels(graph: sparse.csr_array) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """The rows and the pivots of the entries of L by level, and the variables that are left."""
    left, updates = np.arange(graph.shape[0]), 0.0
    levels: list[tuple[np.ndarray, np.ndarray]] = []
    while len(left) and len(levels) < MOST_LEVELS:
        graph = without_diagonal(graph)
        degrees = np.diff(graph.indptr)
        cheap = (degrees <= FEW_NEIGHBOURS) | (DENSE_ADVANTAGE * degrees < len(left))
        if not cheap.any():
            break
        chosen = _independent(graph, cheap & (degrees <= 4 * np.median(degrees[cheap]) + 2))
        updates += np.sum(degrees[chosen].astype(float) ** 2) / 2
        if updates > MOST_UPDATES:
            break
        below = graph[chosen][:, ~chosen]
        pivots, rows = below.nonzero()
        levels.append((left[~chosen][rows], left[chosen][pivots]))
        graph, left = (graph[~chosen][:, ~chosen] + below.T @ below).tocsr(), left[~chosen]
    if len(left) > MOST_IN_CORNER:
        raise ValueError(
            f"The latent variables are too entangled: {len(left):,} of them remain coupled to each "
            f"other when the rest are eliminated, and the limit is {MOST_IN_CORNER:,}."
        )
    return levels, left


def _independent(graph: sparse.csr_array, allowed: np.ndarray) -> np.ndarray:
    """Allowed variables of which no two are neighbours, low degrees first (Luby, 1986)."""
    count = len(allowed)
    rank = np.diff(graph.indptr) + np.random.default_rng(0).permutation(count) / count
    rows, columns = graph.nonzero()
    chosen, allowed = np.zeros(count, bool), allowed.copy()
    while allowed.any():
        contested = allowed[rows] & allowed[columns]
        rows, columns = rows[contested], columns[contested]
        winners = allowed.copy()
        winners[rows[rank[columns] < rank[rows]]] = False
        chosen |= winners
        allowed &= ~winners
        allowed[rows[winners[columns]]] = False
    return chosen


def _packed(levels: list[np.ndarray], fields: int, filler: tuple[int, ...]) -> np.ndarray:
    """Levels cut into steps of one width, so that one loop runs them all."""
    levels = [level for level in levels if level.size]
    if not levels:
        return np.zeros((0, fields, 0), np.int32)
    width = -(-sum(level.shape[1] for level in levels) // len(levels))
    padded = [
        np.hstack([level, np.repeat(np.array(filler)[:, None], -level.shape[1] % width, axis=1)])
        for level in levels
    ]
    steps = np.hstack(padded).reshape(fields, -1, width).swapaxes(0, 1)
    return np.ascontiguousarray(steps, np.int32)
