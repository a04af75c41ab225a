"""Arrays in HDF5, zarr, dask and the like, of which a batch reads only the fits at hand."""

import math
import numbers
import threading
from typing import Protocol

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxmle.distributions.inputs import unwrapped

# In bytes: the least worth a read, the largest chunk that is read whole, and what each cache keeps.
PAGE, LARGEST_PAGE, KEPT = 2**16, 2**27, 2**22


class Stored(Protocol):
    """All that is asked of such an array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> object: ...


class Unreadable(ValueError):
    """The array behind a batch could not be read."""


def is_stored(value: object) -> bool:
    """Whether it is an array of numbers that can be sliced, and is not known to be in memory."""
    if isinstance(value, jax.Array | Lazy) or hasattr(value, "iloc"):
        return False
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", ())
    is_array = isinstance(dtype, np.dtype) and dtype.kind in "biufc" and len(shape) > 0
    # A dask array has a length of NaN after it is filtered.
    is_array = is_array and all(isinstance(n, numbers.Integral) and n for n in shape)
    return is_array and hasattr(value, "__getitem__") and not hasattr(value, "__array_interface__")


class Lazy:
    """Some rows of a stored array. Indexing picks among them, and `numpy.asarray` reads them."""

    def __init__(self, reader: Reader, rows: np.ndarray | None = None) -> None:
        self.reader, self.rows, self.dtype = reader, rows, reader.dtype
        length, *rest = reader.shape
        self.shape = (length if rows is None else len(rows), *rest)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray) -> Lazy | np.ndarray:
        if self.rows is not None:
            rows = self.rows[index]
        elif isinstance(index, slice):
            rows = np.arange(*index.indices(len(self)))
        else:
            rows = np.asarray(index)
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows % len(self)
        return Lazy(self.reader, rows) if rows.ndim else self.reader.read(rows[None])[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        rows = np.arange(len(self)) if self.rows is None else self.rows
        return np.asarray(self.reader.read(rows), dtype)


class Reader:
    """Reads by slices alone, which every library has, and in whole chunks where it can.

    It keeps the last few pages, since a chunk often holds several blocks. It also keeps the last
    scattered rows, since the examination of doubtful fits asks for those again and again.
    """

    def __init__(self, source: Stored, what: str) -> None:
        self.source, self.what, self.lock = unwrapped(source, what), what, threading.Lock()
        self.shape, self.dtype = tuple(source.shape), source.dtype  # a closed file tells neither
        row = math.prod(source.shape[1:]) * source.dtype.itemsize
        chunk = int(np.max((getattr(source, "chunks", None) or [1])[0]))
        chunk = chunk if chunk * row <= LARGEST_PAGE else max(KEPT // row, 1)
        self.page = chunk * max(PAGE // (chunk * row), 1)
        self.most_pages, self.most_rows = max(KEPT // (self.page * row), 2), KEPT // max(row, 256)
        self.pages: dict[int, np.ndarray] = {}
        self.scattered: dict[int, np.ndarray] = {}

    def read(self, rows: np.ndarray) -> np.ndarray:
        """These rows, which may be in any order and be repeated."""
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        wanted, order = np.unique(rows, return_inverse=True)
        with self.lock:
            if wanted[-1] - wanted[0] < 2 * len(wanted) or len(wanted) > self.most_rows:
                return self._from_pages(wanted)[order]
            kept = self.scattered
            found = {row: kept.pop(row) for row in wanted.tolist() if row in kept}
            if new := [row for row in wanted.tolist() if row not in found]:
                found |= zip(new, map(np.array, self._from_pages(np.array(new))), strict=True)
            kept |= found
            _trim(kept, self.most_rows)
            return np.stack([found[row] for row in rows.tolist()])

    def _from_pages(self, rows: np.ndarray) -> np.ndarray:
        groups = np.split(rows, np.flatnonzero(np.diff(rows // self.page)) + 1)
        return np.concatenate([self._page(int(g[0]) // self.page)[g % self.page] for g in groups])

    def _page(self, number: int) -> np.ndarray:
        page = self.pages.pop(number, None)
        if page is None:
            rows = slice(number * self.page, min((number + 1) * self.page, self.shape[0]))
            try:
                page = np.asarray(unwrapped(self.source[rows], self.what))
            except (OSError, RuntimeError, ValueError) as error:
                raise Unreadable(
                    f"{self.what} could not be read ({error}). A batch reads it as it goes, so "
                    "keep its file open, or open it again and call attach()."
                ) from error
        self.pages[number] = page
        _trim(self.pages, self.most_pages)
        return page


def _trim(cache: dict[int, np.ndarray], most: int) -> None:
    for oldest in list(cache)[: max(len(cache) - most, 0)]:
        del cache[oldest]
