"""Turn the labels of `clusters`, numbers or text, into whole numbers that travel with the data."""

from collections.abc import Iterable, Mapping
from typing import TypeGuard

import jax
import numpy as np

from jaxmle.model.data import Each
from jaxmle.solver.arrays import Numeric


def encode(clusters: object) -> object:
    """`clusters` in the same form, with one code for each label, in all terms and fits alike."""
    leaves = jax.tree.leaves(clusters, lambda node: not isinstance(node, dict))
    arrays = (leaf.values if isinstance(leaf, Each) else leaf for leaf in leaves)
    is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    known: dict[object, int] = {}

    def codes(labels: object) -> Numeric:
        if isinstance(labels, jax.core.Tracer):
            return labels
        array = _checked(labels)
        if is_traced:  # codes could collide with labels that cannot be seen here
            return array
        if array.dtype.kind == "O":
            distinct, index = array.ravel().tolist(), np.arange(array.size)
        else:
            values, index = np.unique(array, return_inverse=True)
            distinct = values.tolist()
        table = np.array([known.setdefault(label, len(known)) for label in distinct], np.int32)
        return table[index].reshape(array.shape)

    def encoded(node: object, per_fit: bool) -> object:
        if isinstance(node, Each):
            return encoded(node.values, True)
        if isinstance(node, Mapping):
            return {str(name): encoded(value, per_fit) for name, value in node.items()}
        if not per_fit:
            found = codes(node)
            if len(known) == 1 and node is clusters:
                raise ValueError("`clusters` has one label only; errors need several clusters.")
            return found
        return Each(list(map(codes, node)) if _holds_arrays(node) else codes(node))

    return encoded(clusters, False)


def _holds_arrays(node: object) -> TypeGuard[Iterable[object]]:
    """Whether each fit has an array of its own, which may then differ in length."""
    kind = getattr(getattr(node, "dtype", None), "kind", "")
    return isinstance(node, list | tuple) or (kind == "O" and getattr(node, "ndim", 0) == 1)


def _checked(labels: object) -> np.ndarray:
    array = np.asarray(labels)
    if not array.ndim:
        raise TypeError(
            f"`clusters` needs a label for each row, such as data['subject']; got {labels!r}."
        )
    if isinstance(labels, list | tuple) or array.dtype.kind == "O":
        # Among text, NumPy would turn a NaN into the label "nan".
        missing = any(map(_is_missing, np.asarray(labels, object).flat))
    else:
        missing = (array != array).any() or np.ma.is_masked(labels)
    if missing:
        raise ValueError("`clusters` has missing labels. Drop those rows, or give each its own.")
    return array


def _is_missing(label: object) -> bool:
    is_nan = isinstance(label, float) and label != label
    return is_nan or label is None or type(label).__name__ in ("NAType", "NaTType")
