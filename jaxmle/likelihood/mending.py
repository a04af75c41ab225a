"""Replace operations of a traced model that would make a NaN where none belongs.

`0 * log(0)`, written out or as JAX's `xlogy`, makes W or its derivatives NaN at a Poisson mean
of zero, and wherever a probability rounds to 0 or 1; it becomes its limit, zero. Under `vmap`,
XLA's convolution lets a NaN in one fit reach its neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmle.distributions.special import xlog1py, xlogy
from jaxmle.likelihood.program import Op, Program, library_rule

LONGEST_SUMMED = 16  # elements of a kernel


def mend(
    parameter_count: int, program: Program, op: Op
) -> tuple[Callable[..., Any], tuple[int, ...]] | None:
    """What to trace in place of `op`, if anything. The parameters are the first inputs."""
    rule = library_rule(op.params) or ""
    if rule.startswith("_xlogy_jvp"):
        return _scipy_xlogy, op.inputs
    if rule.startswith("_xlog1py_jvp"):
        return _scipy_xlog1py, op.inputs
    if op.name == "conv_general_dilated":
        return functools.partial(_convolution, op), op.inputs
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


def _convolution(op: Op, signal: Array, kernel: Array) -> Array:
    params, size = op.params, kernel.shape[-1]
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    plain = steps == (1, 1, 1) and params["dimension_numbers"] == ((0, 1, 2),) * 3
    if plain and kernel.size == size <= LONGEST_SUMMED:
        # A short one is also much faster as a sum of shifted copies.
        ((before, after),), zero = params["padding"], jnp.zeros((), signal.dtype)
        padded = lax.pad(signal, zero, [(0, 0, 0), (0, 0, 0), (before, after, 0)])
        count = padded.shape[-1] - size + 1
        return functools.reduce(
            jnp.add, (padded[..., i : i + count] * kernel[0, 0, i] for i in range(size))
        )
    finite = [jnp.isfinite(array) for array in (signal, kernel)]
    (result,) = op(jnp.where(finite[0], signal, 0), jnp.where(finite[1], kernel, 0))
    (spoilt,) = op((~finite[0]).astype(signal.dtype), jnp.ones_like(kernel))
    return result + jnp.where((spoilt != 0) | ~finite[1].all(), jnp.nan, 0)


def _are_counts(program: Program, variable: int) -> bool:
    """Whether it could be: a real array, and not one number that scales a whole sum."""
    kind = program.types[variable]
    return kind.shape != () and kind.dtype.kind == "f"


# SciPy's functions are zero at x = 0 even outside the domain of the logarithm.
def _scipy_xlogy(x: Array, y: Array) -> Array:
    return xlogy(x, jnp.where((x == 0) & ((y < 0) | (y == jnp.inf)), 1, y))


def _scipy_xlog1py(x: Array, y: Array) -> Array:
    return x * jnp.log1p(jnp.where((x == 0) & ((y <= -1) | (y == jnp.inf)), 0, y))
