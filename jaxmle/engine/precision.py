"""Float64 for plain calls, with no lasting change to JAX; the caller's own under a transform."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmle.solver.arrays import full_products

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def under_transform() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is tracing the caller."""
    return bool(get_opaque_trace_state() != _EAGER)


def working_dtype(requested: Any = None) -> np.dtype:
    try:
        dtype = np.dtype(np.float64 if requested is None else requested)
    except TypeError:
        dtype = None
    if dtype not in (np.float32, np.float64) or dtype is None:
        raise ValueError(f"`dtype` must be 'float32' or 'float64'; got {requested!r}.")
    return jax.dtypes.canonicalize_dtype(float) if under_transform() else dtype


def scope(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    """Compute in `dtype` on this thread."""
    return jax.enable_x64(True) if dtype == np.float64 else _single_precision()


@contextlib.contextmanager
def _single_precision() -> Iterator[None]:
    with jax.enable_x64(False), full_products():
        yield
