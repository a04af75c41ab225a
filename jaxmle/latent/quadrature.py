"""Rules for adaptive Gauss-Hermite quadrature over small blocks (Liu and Pierce, 1994)."""

import functools

import numpy as np
from scipy import special

LADDER = (1, 3, 5, 7, 9, 11, 15, 21, 31, 45, 65, 101, 151)  # nodes along each axis of a block
LARGEST_BLOCK = 4  # for quadrature by default
MOST_POINTS = 3400  # of a rule that is chosen by default
MOST_NODES, MOST_REQUESTED = 200, 100_000  # along an axis, and in all, if the user chooses
# Under a transform the nodes cannot be counted from a result, so a block gets about so many points.
TRACED_POINTS = (101, 441, 729, 625)


def ladder(block: int) -> list[int]:
    """The numbers of nodes to try for blocks of this size."""
    return [nodes for nodes in LADDER if nodes**block <= MOST_POINTS]


def without_trials(block: int) -> int:
    """The number of nodes to use where none can be tried."""
    return round(TRACED_POINTS[block - 1] ** (1 / block)) if block <= LARGEST_BLOCK else 1


@functools.lru_cache(maxsize=32)
def rule(nodes: int, block: int) -> np.ndarray:
    """A row for each point: its log-weight under a standard normal, and then its coordinates."""
    points, weights = special.roots_hermitenorm(nodes)
    index = np.indices((nodes,) * block).reshape(block, -1).T
    return np.column_stack([np.log(weights / weights.sum())[index].sum(axis=1), points[index]])
