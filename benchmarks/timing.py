"""Time jaxmle beside a peer, and check that they agree."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Row(NamedTuple):
    workload: str
    ours: float  # seconds
    peer: str = ""
    theirs: float = np.nan
    remark: str = ""

    def __str__(self) -> str:
        ratio = self.theirs / self.ours
        versus = f"{_duration(self.theirs)} | {ratio:.3g}×" if self.peer else " | "
        return (
            f"| {self.workload} | {_duration(self.ours)} | {self.peer} | {versus} | {self.remark} |"
        )


WARM_UP = 1.5  # seconds, in which a small model becomes hot and is fused
HEADER = "| Workload | jaxmle | Peer | Peer's time | Ratio | Remark |\n" + "|---" * 6 + "|"


def warm(call: Callable[[], Any], repeats: int = 5, loops: int = 1) -> tuple[float, Any]:
    """The median time of a call that has run for a while before, and its result."""
    result, times = jax.block_until_ready(call()), []
    began = time.perf_counter()
    while time.perf_counter() - began < WARM_UP and repeats > 1:
        jax.block_until_ready(call())
    for _ in range(repeats):
        began = time.perf_counter()
        for _ in range(loops):
            result = call()
        jax.block_until_ready(result)
        times.append((time.perf_counter() - began) / loops)
    return float(np.median(times)), result


def agree(ours: Any, theirs: Any, errors: Any, within: float, share: float = 1.0) -> None:
    """Stop unless that share of the answers differ by less than `within` errors."""
    gaps = np.abs((np.asarray(ours) - np.asarray(theirs)) / np.asarray(errors))
    if not np.mean(gaps < within) >= share:
        raise AssertionError(f"The answers differ by up to {np.nanmax(gaps):.3g} errors.")


def flat(tree: dict[str, Any]) -> np.ndarray:
    """Scalar parameters by name, as the last axis of one array."""
    return np.stack([np.asarray(value) for value in tree.values()], axis=-1)


def _duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"
