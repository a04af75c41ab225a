"""Two ways to compute a model's convolutions, both many times faster than XLA's own.

The direct way is exact, and replaces every convolution when a model is traced. An FFT is quicker
still for a long kernel, but it leaves rounding noise where the result should be tiny. So it is
only a shortcut; see `shortcuts.py`.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array, lax

from jaxmle.ir.program import Op

CONVOLUTION = "conv_general_dilated"
LONGEST_SUMMED, LARGEST_SUMMED = 16, 25  # elements of a kernel with one axis, and with more
TOEPLITZ_BLOCK = 32  # results of a convolution that one row of a matrix product gives
SHORTEST_FOR_FFT = 96  # elements of a kernel with one axis


def directly(op: Op, signal: Array, kernel: Array) -> Array:
    """Under `vmap`, XLA's convolution lets a NaN in one fit reach its neighbours. This does not."""
    is_line = _is_plain(op) and kernel.ndim == 3
    if _is_plain(op) and kernel.size <= (LONGEST_SUMMED if is_line else LARGEST_SUMMED):
        return _by_shifts(op.params["padding"], signal, kernel)
    good_signal, good_kernel = (jnp.isfinite(array) for array in (signal, kernel))
    finite = jnp.where(good_signal, signal, 0), jnp.where(good_kernel, kernel, 0)
    if is_line:
        result = _by_toeplitz(op.params["padding"][0], *finite)
        tainted = _window_counts(op.params["padding"][0], ~good_signal, kernel.size)
    else:
        (result,) = op(*finite)
        (tainted,) = op((~good_signal).astype(signal.dtype), jnp.ones_like(kernel))
    return result + jnp.where((tainted != 0) | ~good_kernel.all(), jnp.nan, 0)


def _is_plain(op: Op) -> bool:
    """Whether it slides one kernel over every place, as `convolve` and `correlate` do."""
    params, kernel = op.params, op.kinds[1]
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]}
    in_order = params["dimension_numbers"] == (tuple(range(kernel.ndim)),) * 3
    return steps == {1} and in_order and kernel.shape[:2] == (1, 1)


def suits_fft(op: Op) -> bool:
    if op.name != CONVOLUTION or not _is_plain(op) or op.kinds[1].dtype.kind != "f":
        return False
    kernel = op.kinds[1]
    return kernel.size > LARGEST_SUMMED if kernel.ndim > 3 else kernel.size >= SHORTEST_FOR_FFT


def by_fft(op: Op, signal: Array, kernel: Array) -> Array:
    axes, sizes = range(2, signal.ndim), kernel.shape[2:]
    full = [length + size - 1 for length, size in zip(signal.shape[2:], sizes, strict=True)]
    lengths = [scipy.fft.next_fast_len(length, real=True) for length in full]
    # XLA's convolution is a correlation: it does not reverse the kernel.
    spectra = [jnp.fft.rfftn(array, lengths, axes) for array in (signal, lax.rev(kernel, axes))]
    result = jnp.fft.irfftn(spectra[0] * spectra[1], lengths, axes)
    # The full result has size - 1 places of padding on each side. Negative padding cuts.
    paddings = zip(op.params["padding"], sizes, full, lengths, strict=True)
    cuts = [(a + 1 - size, b + 1 - size + used - n, 0) for (a, b), size, used, n in paddings]
    return lax.pad(result, jnp.zeros((), result.dtype), [(0, 0, 0), (0, 0, 0), *cuts])


def _by_shifts(paddings: Sequence[tuple[int, int]], signal: Array, kernel: Array) -> Array:
    ends = [(0, 0, 0), (0, 0, 0), *((*padding, 0) for padding in paddings)]
    padded = lax.pad(signal, jnp.zeros((), signal.dtype), ends)
    counts = np.subtract(padded.shape, kernel.shape) + 1
    shifted = (lax.slice(padded, at, counts + at) * kernel[at] for at in np.ndindex(kernel.shape))
    return functools.reduce(jnp.add, shifted)


def _by_toeplitz(padding: tuple[int, int], signal: Array, kernel: Array) -> Array:
    """Each block of results is a window of the signal times one Toeplitz matrix."""
    size, zero = kernel.size, jnp.zeros((), signal.dtype)
    count = signal.shape[-1] + sum(padding) - size + 1
    block = max(TOEPLITZ_BLOCK, size // 8)
    blocks, reach = -(-count // block), -(-(size - 1) // block) + 1
    after = (blocks + reach - 1) * block - padding[0] - signal.shape[-1]
    rows = lax.pad(signal[:, 0], zero, [(0, 0, 0), (padding[0], after, 0)])
    rows = rows.reshape(len(signal), -1, block)
    windows = jnp.concatenate([rows[:, i : i + blocks] for i in range(reach)], axis=2)
    # Rows that are read one element short each start one place later.
    length = (reach + 1) * block
    repeated = jnp.tile(jnp.pad(kernel.ravel(), (0, length + 1 - size)), block)
    toeplitz = repeated[: block * length].reshape(block, length)[:, : reach * block]
    return (windows @ toeplitz.T).reshape(len(signal), 1, -1)[..., :count]


def _window_counts(padding: tuple[int, int], flags: Array, size: int) -> Array:
    """How many of the `flags` the kernel covers at each place."""
    before, after = padding
    padded = lax.pad(flags, False, [(0, 0, 0), (0, 0, 0), (before, after, 0)])
    totals = jnp.cumulative_sum(padded, axis=2, dtype=jnp.int32, include_initial=True)
    return totals[..., size:] - totals[..., :-size]
