"""Keep the masks of arrays that a model closes over, which some of JAX's functions drop."""

import functools
import inspect
import types
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxmle.solver.arrays import Numeric

DEEPEST = 6  # steps from the model to an array, through functions, objects and containers
LONGEST = 100  # items of a container that are looked at
_EMPTY = types.CellType()


def with_masks(model: object, constants: Sequence[Numeric]) -> list[Numeric]:
    """The model's traced constants, with NaN wherever one shows what a mask hides.

    A model that applies the mask itself is unaffected. Any other is refused for its NaNs.
    """
    constants = list(constants)
    for masked in _masked_arrays(model, DEEPEST, set()) if constants else ():
        hidden, values = masked.mask.ravel(), masked.data.ravel()
        for i, constant in enumerate(constants):
            if isinstance(constant, jax.core.Tracer) or getattr(constant.dtype, "kind", "") not in (
                "f",
                "c",
            ):
                continue
            if constant.shape[-masked.ndim :] == masked.shape:
                rows = np.array(constant).reshape(-1, masked.size)
                same = rows == values.astype(rows.dtype)
                # NumPy's arithmetic leaves the hidden elements as they were. Zeros and ones are
                # too common to be recognised by.
                telling = hidden if not np.isin(values[hidden], (0, 1)).all() else slice(None)
                rows[same[:, telling].all(axis=1, keepdims=True) & hidden] = np.nan
                constants[i] = rows.reshape(constant.shape)
    return constants


def _masked_arrays(node: object, depth: int, seen: set[int]) -> Iterator[np.ma.MaskedArray]:
    if isinstance(node, np.ndarray):
        if type(node) is not np.ndarray and np.ma.is_masked(node) and node.ndim:
            yield np.ma.asarray(node)
    elif depth and id(node) not in seen:
        seen.add(id(node))
        for child in _reachable(node):
            yield from _masked_arrays(child, depth - 1, seen)


def _names(code: types.CodeType) -> list[str]:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for c in inner for name in _names(c))]


def _reachable(node: object) -> list[object]:
    if isinstance(node, list | tuple | dict):
        items = node.values() if isinstance(node, dict) else node
        return list(items) if len(node) <= LONGEST else []
    if isinstance(node, functools.partial):
        return [node.func, node.args, node.keywords]
    if inspect.ismethod(node):
        return [node.__func__, node.__self__]
    if callable(node) and hasattr(node, "__wrapped__"):
        return [node.__wrapped__]
    is_library = (getattr(node, "__module__", None) or "").partition(".")[0] in ("jax", "jaxmle")
    if is_library or inspect.ismodule(node) or inspect.isclass(node):
        return []
    if inspect.isfunction(node):
        cells = [cell for cell in node.__closure__ or () if cell != _EMPTY]
        named = [node.__globals__.get(name) for name in _names(node.__code__)]
        return [*(cell.cell_contents for cell in cells), *named, node.__defaults__]
    return [getattr(node, "__dict__", None), *([type(node).__call__] if callable(node) else [])]
