"""Keep the masks of arrays that a model closes over, which some of JAX's functions drop."""

import functools
import inspect
import itertools
import types
from collections.abc import Sequence

import numpy as np

from jaxmle.solver.arrays import Numeric, array_module

DEEPEST = 6  # steps from the model to an array, through functions, objects and containers
LONGEST = 100  # items of a container that are looked at
_HANDLING = {"compressed", "filled", "getmask", "getmaskarray", "mask"}
_EMPTY = types.CellType()


def with_masks(model: object, constants: Sequence[Numeric]) -> list[Numeric]:
    """The model's traced constants, with NaN wherever a masked array of their shape is masked.

    The fit is then refused for its NaNs. A model whose code deals with masks is left alone.
    """
    constants, seen = list(constants), dict[int, object]()
    if constants:
        _explore(model, DEEPEST, seen)
    arrays = (node for node in seen.values() if isinstance(node, np.ndarray))
    masks = [a.mask for a in arrays if np.ndim(getattr(a, "mask", False)) and a.mask.any()]  # type: ignore[attr-defined]
    functions = (node for node in seen.values() if inspect.isfunction(node))
    if not masks or any(_HANDLING.intersection(_names(f.__code__)) for f in functions):
        return constants
    for mask, (i, constant) in itertools.product(masks, enumerate(constants)):
        is_number = getattr(constant.dtype, "kind", "") in ("f", "c")
        if is_number and constant.shape[-mask.ndim :] == mask.shape:
            constants[i] = array_module(constant).where(mask, np.nan, constants[i])
    return constants


def _explore(node: object, depth: int, seen: dict[int, object]) -> None:
    if id(node) not in seen:
        seen[id(node)] = node
        for child in _reachable(node) if depth and not isinstance(node, np.ndarray) else ():
            _explore(child, depth - 1, seen)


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
