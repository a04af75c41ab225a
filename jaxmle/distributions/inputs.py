"""Turn what users pass to a distribution into arrays, without losing any part of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

_BARE_TYPES = {bool, int, float, complex}


def unwrapped(value: Any, what: str) -> Any:
    """`value` in a form that `numpy.asarray` converts without loss, at any depth of lists.

    Masked elements become NaN. Whatever needs no change is returned as it is.

    Args:
        value: A number, an array of any library, or nested lists of those.
        what: How an error should name it, such as "`data` entry 'y'".

    Raises:
        TypeError: If it carries a unit, as quantities of astropy, pint and unyt do.
    """
    is_plain = type(value) is np.ndarray and value.dtype != object
    if is_plain or isinstance(value, jax.Array) or type(value) in _BARE_TYPES:
        return value
    if (unit := _unit_of(value)) is not None:
        raise TypeError(
            f"{what} carries a unit ({str(unit) or 'dimensionless'}), which would be dropped. "
            "Convert every quantity to plain numbers in units that go together, with "
            ".to_value(unit) in astropy and unyt, or .m_as(unit) in pint."
        )
    if isinstance(value, list | tuple):
        bare = _BARE_TYPES.issuperset(map(type, value))
        return value if bare else [unwrapped(item, what) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    mask = getattr(value, "mask", False)
    if np.any(mask):
        value = np.where(mask, np.nan, np.asarray(value))
    if value.dtype == object:
        items = (unwrapped(item, what) for item in np.asarray(value).flat)
        return np.fromiter(items, object, value.size).reshape(value.shape)
    return value if mask is False else np.asarray(value)


def _unit_of(value: Any) -> object:
    # pandas answers for its labels as attributes, and keeps a pint column's unit in the dtype.
    labels = value.keys() if hasattr(value, "iloc") else ()
    units = [getattr(value, name, None) for name in ("unit", "units") if name not in labels]
    units.append(getattr(getattr(value, "dtype", None), "units", None))
    return next((unit for unit in units if unit is not None), None)


def as_number(value: ArrayLike) -> Array:
    """An array in the working precision: complex if `value` is, and otherwise real."""
    if (
        isinstance(value, jax.Array)
        and value.dtype == jnp.result_type(float)
        and not value.weak_type
    ):
        return value  # converting it would take a tenth of the time of a trace
    given = unwrapped(value, "A value or a parameter of a distribution")
    try:
        array = given if isinstance(given, jax.Array) else np.asarray(given)
    except jax.errors.TracerArrayConversionError:  # a list that holds a traced number
        array = jnp.stack([as_number(item) for item in given])
    if array.dtype == object:  # from None, or a nullable column, which knows its own NaN
        array = np.asarray(given, complex if any(map(np.iscomplexobj, np.ravel(array))) else float)
    return jnp.asarray(array, complex if jnp.iscomplexobj(array) else float)


def as_float(value: ArrayLike) -> Array:
    """A real array in the working precision. Masked elements are NaN.

    Raises:
        TypeError: If `value` is complex or carries a unit.
    """
    array = as_number(value)
    if jnp.iscomplexobj(array):
        raise TypeError(
            "Got complex numbers where real ones are needed. Only a plain Normal takes complex "
            "values and a complex `loc`; otherwise model .real and .imag, or abs(), yourself."
        )
    return array
