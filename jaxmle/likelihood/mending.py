"""Replace `0 * log(0)` in a traced model by its limit, zero.

Written out, or as JAX's `xlogy`, it makes W or its derivatives NaN at a Poisson mean of zero,
and wherever a probability rounds to 0 or 1. No finite value is changed.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmle.distributions.special import xlog1py, xlogy
from jaxmle.likelihood.program import Op, Program, library_rule


def mend(
    parameter_count: int, program: Program, op: Op
) -> tuple[Callable[..., Any], tuple[int, ...]] | None:
    """What to trace in place of `op`, if anything. The parameters are the first inputs."""
    rule = library_rule(op.params) or ""
    if rule.startswith("_xlogy_jvp"):
        return _scipy_xlogy, op.inputs
    if rule.startswith("_xlog1py_jvp"):
        return _scipy_xlog1py, op.inputs
    if op.name != "mul":
        return None
    for factor, other in (op.inputs, op.inputs[::-1]):
        logarithm = program.producers.get(other)
        if (
            logarithm
            and logarithm.name in ("log", "log1p")
            and _are_counts(program, factor)
            and other in program.downstream(program.inputs[:parameter_count])
        ):
            return (xlogy if logarithm.name == "log" else xlog1py), (factor, *logarithm.inputs)
    return None


def _are_counts(program: Program, variable: int) -> bool:
    """Whether it could be: a real array, and not one number that scales a whole sum."""
    kind = program.types[variable]
    return kind.shape != () and kind.dtype.kind == "f"


# SciPy's functions are zero at x = 0 even outside the domain of the logarithm.
def _scipy_xlogy(x: Array, y: Array) -> Array:
    return xlogy(x, jnp.where((x == 0) & ((y < 0) | (y == jnp.inf)), 1, y))


def _scipy_xlog1py(x: Array, y: Array) -> Array:
    return x * jnp.log1p(jnp.where((x == 0) & ((y <= -1) | (y == jnp.inf)), 0, y))
