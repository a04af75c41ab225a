"""The labels that a pandas Series or DataFrame gives to the elements of a parameter."""

import itertools
from collections.abc import Mapping

import jax
import numpy as np

from jaxmle.model.data import Each

Labels = tuple[str, ...]  # one for each element of an array, in its flat order; or none


def labels_of(value: object) -> Labels:
    """There are none if they only count from 0, or if some are repeated."""
    per_fit = isinstance(value, Each)
    table = value.values if isinstance(value, Each) else value
    axes = getattr(table, "axes", ())[per_fit:] if hasattr(table, "iloc") else ()
    if all(list(axis) == list(range(len(axis))) for axis in axes):
        return ()
    labels = tuple(", ".join(map(_text, keys)) for keys in itertools.product(*axes))
    return labels if len(set(labels)) == len(labels) else ()


def labels_in(parameters: Mapping[str, object]) -> dict[str, Labels]:
    """The labels of each array that has any, by the name of that array."""
    found = {
        f"{name}{jax.tree_util.keystr(path)}": labels_of(leaf)
        for name, value in parameters.items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(value)
    }
    return {name: labels for name, labels in found.items() if labels}


def aligned(value: object, labels: Labels, what: str) -> object:
    """A labelled value in the order of a parameter's `labels`. Any other stays as it is."""
    own = labels_of(value) if labels else ()
    if not own or own == labels:
        return value
    if odd := sorted(set(own) ^ set(labels)):
        cause = "has" if odd[0] in own else "lacks"
        raise ValueError(
            f"{what} must have the labels of the parameter's start, but it {cause} {odd[0]!r}."
        )
    per_fit, places = isinstance(value, Each), {label: i for i, label in enumerate(own)}
    array = np.asarray(value.values if isinstance(value, Each) else value)
    flat = array.reshape(*array.shape[:per_fit], -1)[..., [places[label] for label in labels]]
    return Each(flat.reshape(array.shape)) if per_fit else flat.reshape(array.shape)


def check_columns(labels: Mapping[str, Labels], data: object) -> None:
    """The model sees plain arrays, so `X @ b` pairs them by position and not by label."""
    for name, table in data.items() if labels and isinstance(data, Mapping) else ():
        columns = tuple(map(_text, getattr(table, "columns", ())))
        for parameter, own in labels.items():
            if columns != own and sorted(columns) == sorted(own):
                raise ValueError(
                    f"The columns of {name!r} are the labels of {parameter!r} in another order, so "
                    f"the results would be mislabelled. Reorder them, as in {name}[start.index]."
                )


def _text(key: object) -> str:
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)
