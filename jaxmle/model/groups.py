"""`each`: what differs from fit to fit, as an array or as the groups of a pandas groupby."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmle.model.data import Each, numeric

if TYPE_CHECKING:
    from pandas import Index, Series
    from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy


def each(array: object) -> Any:
    """Mark an entry of `data`, `start`, `fixed`, `bounds` or `weights` that differs per fit.

    It is for `fit_batch`. Entries that are not marked are shared by all the fits.

    Args:
        array: An array whose first axis counts the fits, a list of arrays, or a pandas groupby.
            In `data` and `weights` the fits may differ in length. A memory map, or an array of
            h5py, zarr or dask, is read a block at a time.

    Returns:
        The marked entry. For a grouped data frame it is a dict with an entry for each column,
        which can be passed as `data`.

    Example:
        >>> x = jm.each([[1.0, 3.0], [4.0, 5.0, 6.0]])
        >>> jm.fit_batch(lambda x, mean: -0.5 * (x - mean) ** 2, {"x": x}, {"mean": 0}).values
        {'mean': array([2., 5.])}
    """
    if hasattr(type(array), "ngroup"):
        return _each_group(array)
    return array if isinstance(array, Each) else Each(array)


def _each_group(grouped: "SeriesGroupBy | DataFrameGroupBy") -> Each | dict[str, Each]:
    """A list of arrays for a grouped column, or one such list for each column of a frame."""
    sizes = grouped.size()
    if sizes.ndim == 2:  # with as_index=False, the keys are columns
        sizes = sizes.set_index(list(sizes.columns[:-1])).iloc[:, 0]
    sizes = sizes[sizes > 0]
    # Rows whose key is missing are in no group. They sort last, and are cut off.
    order = np.argsort(grouped.ngroup().to_numpy(float), kind="stable")[: sizes.sum()]
    ends = sizes.to_numpy(int).cumsum()

    def split(column: "Series") -> Each:
        values = column.to_numpy()
        with contextlib.suppress(TypeError):  # text is an error only if the model reads it
            values = numeric(column, "A grouped column")
        values = values[order]
        parts = [values[end - size : end] for end, size in zip(ends, sizes, strict=True)]
        return Each(parts, sizes.index)

    table = grouped.obj
    return split(table) if table.ndim == 1 else {name: split(c) for name, c in table.items()}


def common_keys(*arguments: object) -> "Index | None":
    """The keys of the groups, if any entry of these arguments came from a groupby."""
    keys = [found for argument in arguments for found in _keys_in(argument)]
    if any(not keys[0].equals(other) for other in keys[1:]):
        raise ValueError(
            "Every groupby in jm.each must have the same groups in the same order; take all the "
            "columns from one groupby."
        )
    return keys[0] if keys else None


def keys_for(shape: tuple[int, ...], keys: "Index | None") -> "Index | None":
    """The keys of a groupby label a batch only if there is one for each fit."""
    return keys if keys is not None and keys.shape == shape else None


def as_arrays(keys: "Index") -> dict[str, Any]:
    """The `keys` and `key_names` of a record. A file holds no objects, so those become text."""
    levels = (np.asarray(keys.get_level_values(i)) for i in range(keys.nlevels))
    return {
        "keys": tuple(level.astype(str) if level.dtype == object else level for level in levels),
        "key_names": tuple(name if name is None else str(name) for name in keys.names),
    }


def _keys_in(node: object) -> list["Index"]:
    if isinstance(node, dict):
        return [found for child in node.values() for found in _keys_in(child)]
    return [node.keys] if isinstance(node, Each) and node.keys is not None else []
