"""Turn values as users hold them into numeric arrays."""

import dataclasses
import datetime
import math
import numbers
import weakref
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxmle.distributions.inputs import unwrapped
from jaxmle.model.lazy import Lazy
from jaxmle.solver.arrays import Numeric

if TYPE_CHECKING:
    from pandas import Index

# XLA reads host memory in place when it is aligned so; smaller arrays it just copies.
ALIGNMENT = 64
SMALLEST_ALIGNED = 4096


@dataclasses.dataclass(frozen=True)
class Each:
    """A value that differs per fit, along its first axis."""

    values: Any
    keys: "Index | None" = None  # of the groups, if the values came from a groupby


def column_names(data: Any) -> list[Any]:
    """The names in a mapping, a data frame or a structured array."""
    if isinstance(data, Mapping):
        return list(data)
    for names in (
        getattr(getattr(data, "dtype", None), "names", None),
        getattr(data, "column_names", None),
        getattr(data, "columns", None),
    ):
        if names is not None:
            return list(names)
    raise TypeError(
        "`data` must be a mapping or a data frame whose names are the model's arguments, "
        f"such as {{'x': x}}; got {type(data).__name__}."
    )


def numeric(value: Any, what: str) -> Numeric:
    """`value` as an array of numbers, with NaN for whatever is missing.

    Nothing is copied needlessly.
    """
    if isinstance(value, jax.Array) or (
        type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf"
    ):
        return value
    # The unit of a date is a resolution, and dates have their own error below.
    if getattr(getattr(value, "dtype", None), "kind", "") not in ("m", "M"):
        value = unwrapped(value, what)
    if isinstance(value, list | tuple) and any(
        issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(value)))
    ):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"{what} has rows of different lengths; it must be a rectangular array."
        ) from None
    if array.dtype.kind == "O":
        array = _from_objects(array, what)
    if array.dtype.kind not in "biufc":
        raise _not_numbers(array.flat[0] if array.size else array.dtype.type(), what)
    return array


def owned(array: Numeric, dtype: np.dtype) -> Numeric:
    """A copy that later edits by the user cannot reach. Stored and device arrays need none."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    if isinstance(array, np.memmap | Lazy) and array.dtype == dtype:
        return array
    if array.size < SMALLEST_ALIGNED:
        copy = np.array(array, dtype, order="C")
    else:
        array = np.asarray(array)
        key = array.ctypes.data, array.shape, array.strides, dtype
        if (earlier := _copies.get(key)) is not None and _has_same_bits(earlier, array):
            return earlier
        copy = aligned_empty(array.shape, dtype)
        np.copyto(copy, array, casting="unsafe")
        _copies[key] = copy
    copy.flags.writeable = False
    return copy


# Fits of the same large array share one copy for as long as any of them lives.
_copies = weakref.WeakValueDictionary[Hashable, np.ndarray]()


def _has_same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and a.itemsize <= 8 and np.array_equal(a.view(bits), b.view(bits))


def concrete_on_host(array: Numeric) -> Numeric:
    """A NumPy array, unless it is a tracer."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def is_readable(array: Numeric) -> bool:
    """Whether its values are known, and all on this process's devices."""
    is_known = array is not None and not isinstance(array, jax.core.Tracer)
    return is_known and getattr(array, "is_fully_addressable", True)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def _from_objects(array: np.ndarray, what: str) -> np.ndarray:
    """Nullable columns, and lists with None, arrive as Python objects."""
    items = array.ravel().tolist()
    if items and all(isinstance(item, np.ndarray | list) for item in items):
        rows = numeric([numeric(item, what) for item in items], what)
        return rows.reshape(array.shape + rows.shape[1:])
    for i, item in enumerate(items):
        if item is None or type(item).__name__ in ("NAType", "MaskedConstant"):
            items[i] = np.nan
        elif not isinstance(item, numbers.Number | np.bool_):
            raise _not_numbers(item, what)
    converted = np.array(items)
    return (converted.astype(float) if converted.dtype.kind == "O" else converted).reshape(
        array.shape
    )


def _not_numbers(example: Any, what: str) -> TypeError:
    if isinstance(example, str | bytes):
        return TypeError(
            f"{what} holds text, such as {str(example)!r}. Convert it to numbers: "
            "with astype(float), or to integer codes if it names categories."
        )
    if isinstance(
        example, np.datetime64 | np.timedelta64 | datetime.date | datetime.time | datetime.timedelta
    ):
        return TypeError(
            f"{what} holds dates or times. Convert them to numbers in a unit of your choice, "
            "such as (t - t.min()) / np.timedelta64(1, 's')."
        )
    return TypeError(f"{what} must hold numbers; got {type(example).__name__}.")
