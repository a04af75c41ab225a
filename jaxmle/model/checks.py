"""Mistakes that show only in the data and the traced model together."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxmle.model.binding import CLUSTERS, FACTORS, WEIGHTS
from jaxmle.model.data import is_readable
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.terms import Term
from jaxmle.model.tracing import Slot
from jaxmle.model.weighting import check_factors, describe
from jaxmle.solver.arrays import Numeric

MOST_PARAMETERS = 5000  # a dense Hessian of 200 MB, of which the solver keeps about twenty


def check_size(count: int) -> None:
    if count > MOST_PARAMETERS:
        raise ValueError(
            f"`start` has {count:,} free parameters, and the limit for a dense Hessian is "
            f"{MOST_PARAMETERS:,}. Use fit_batch for independent fits, or jm.log_likelihood with "
            "an optimiser."
        )


def check_shapes(likelihood: Likelihood) -> None:
    """Refuse a column (n, 1) that met a vector (n,): it pairs every row with every other."""
    program, slots = likelihood.traced.program, likelihood.traced.slots
    given = {program.types[v].shape[-2:] for v in program.inputs}
    squares = [program.types[term.rows].shape for term in likelihood.terms] + [
        program.types[op.inputs[0]].shape
        for op in program.ops
        if op.name == "reduce_sum" and program.types[op.outputs[0]].shape == ()
    ]
    for shape in squares:
        if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 1 or shape in given:
            continue
        n = shape[0]
        columns = [repr(slot.label) for slot in slots if slot.shape == (n, 1)]
        if not columns and (n, 1) in given:
            columns = ["an array that the model closes over"]
        if any(
            op.name == "dot_general" and program.types[op.outputs[0]].shape == (n, 1)
            for op in program.ops
        ):
            columns.append("a matrix product in the model")
        vectors = [repr(slot.label) for slot in slots if slot.shape == (n,)]
        if columns and (n,) in given:
            raise ValueError(
                f"{columns[0][0].upper()}{columns[0][1:]} has shape ({n}, 1) and "
                f"{(vectors or ['another array'])[0]} has shape ({n},), so they broadcast to "
                f"({n}, {n}) and pair every row with every other. Flatten the column with "
                ".ravel()."
            )


def check_values(likelihood: Likelihood, inputs: Sequence[Numeric], chosen: Iterable[int]) -> None:
    """Refuse missing and impossible values in the `chosen` inputs, if they can be read here.

    Any others fail their own fit, by way of `has_invalid_values`.
    """
    slots, parameters = likelihood.traced.slots, len(likelihood.layout.slots)
    for i in chosen:
        if i >= len(slots) or not is_readable(inputs[i]) or not inputs[i].size:
            continue
        # An accelerator checks its own arrays, and sends back only the verdicts.
        on_cpu = not isinstance(inputs[i], jax.Array) or jax.default_backend() == "cpu"
        slot, values = slots[i], np.asarray(inputs[i]) if on_cpu else inputs[i]
        if slot.name in FACTORS:
            check_factors(slot.label, values)
        lowest = np.asarray(values.min())
        if lowest != lowest and (i < parameters or i in likelihood.must_be_complete):
            raise _missing(slot, np.asarray(values), "fixed" if i < parameters else "data")
        for family in likelihood.families_of_inputs.get(i, ()):
            low, high = family.support
            if (low > -np.inf and lowest < low) or (high < np.inf and values.max() > high):
                at = _first((values < low) | (values > high))
                raise ValueError(
                    f"`data` entry {slot.label!r} has {family.outside_support}, such as "
                    f"{values[at]:g} at {_position(at)}, which its distribution cannot produce. "
                    "Fit the raw values, with any background in the model."
                )
        length = likelihood.indexed_lengths.get(i)
        if length is not None and (outside := _out_of_range(values, length)).any():
            raise ValueError(
                f"`data` entry {slot.label!r} indexes an array of length {length}, but holds "
                f"{values[_first(outside)]}. Indices count from 0 to {length - 1}."
            )


def has_invalid_values(likelihood: Likelihood, inputs: Sequence[Numeric]) -> dict[int, Numeric]:
    """`check_values` inside a compiled program, for the mistakes that would leave W finite.

    The result has a flag for each input that can have such a mistake.
    """
    # A NaN that is only compared, as in `group == 2`, would pass for a number.
    flags = {i: (inputs[i] != inputs[i]).any() for i in likelihood.only_compared}
    for i, length in likelihood.indexed_lengths.items():
        flags[i] = _out_of_range(inputs[i], length).any()
    for i, slot in enumerate(likelihood.traced.slots):
        if slot.name == CLUSTERS:
            flags[i] = (inputs[i] != inputs[i]).any()
        elif slot.name in FACTORS:
            flags[i] = ~(inputs[i].sum() > 0 if slot.name == WEIGHTS else inputs[i].min() >= 0)
    return flags


def _out_of_range(indices: Numeric, length: int) -> Numeric:
    """JAX clamps such an index, so labels counted from 1 would fit in silence."""
    return (indices >= length) | (indices < -length)


def explain_start(
    likelihood: Likelihood, inputs: Sequence[Numeric], terms: Sequence[Numeric]
) -> ValueError:
    """The error for a start at which W is not finite, given each term's log-densities there."""
    data = _data(likelihood, inputs)
    for term, rows in zip(likelihood.terms, terms, strict=True):
        bad = ~np.isfinite(rows)
        if not bad.any():
            continue
        at, (where, row) = _first(bad), _first_row(data, term, bad)
        missing = [s.label for s, array in data if _has_nan(np.asarray(row.get(s.label, array)))]
        if missing:
            cure = f"`data` entry {missing[0]!r} has NaN or missing values: drop those rows."
        elif any(map(_has_nan, inputs[len(likelihood.traced.slots) :])):
            cure = "An array that the model closes over has NaN or masked values: drop those rows."
        elif rows[at] == -np.inf and (advice := _impossible_advice(term)):
            cure = advice
        elif rows[at] == -np.inf and any(value < 0 for value in row.values()) and not bad.all():
            cure = (
                "If the negative value is a count, it is impossible; otherwise choose a `start` "
                "that allows it."
            )
        else:
            cure = "Choose a `start` at which every observation is possible, or correct the data."
        others = f", like {bad.sum() - 1:,} more" if bad.sum() > 1 else ""
        return ValueError(f"W is not finite at the start: {where} gives {rows[at]}{others}. {cure}")
    return ValueError(
        "W is not finite at the start: the sum of the log-densities overflows. Choose a nearer "
        "`start`."
    )


def explain_derivative(
    likelihood: Likelihood, inputs: Sequence[Numeric], slopes: Sequence[Numeric]
) -> str:
    """A sentence that names the first observation at which each term's `slopes` are not finite."""
    for term, bad in zip(likelihood.terms, (~np.isfinite(s) for s in slopes), strict=True):
        if bad.any():
            others = f", and {bad.sum() - 1:,} more" if bad.sum() > 1 else ""
            return f"That is at {_first_row(_data(likelihood, inputs), term, bad)[0]}{others}."
    return ""


def _has_nan(array: Numeric) -> bool:
    return getattr(array.dtype, "kind", "") in ("f", "c") and bool(np.isnan(array).any())


def _data(likelihood: Likelihood, inputs: Sequence[Numeric]) -> list[tuple[Slot, Numeric]]:
    return list(zip(likelihood.traced.slots, inputs, strict=False))[len(likelihood.layout.slots) :]


def _first_row(
    data: list[tuple[Slot, Numeric]], term: Term, bad: np.ndarray
) -> tuple[str, dict[str, Numeric]]:
    """Words for the first of a term's `bad` observations, and its data by label."""
    at = _first(bad)
    row = {
        slot.label: np.asarray(array)[at[: len(slot.shape)]]
        for slot, array in data
        if slot.shape and slot.shape == bad.shape[: len(slot.shape)]
    }
    where = f"observation {_position(at, '')}" if bad.ndim else "the log-density"
    where += "" if term.name is None else f" of the term {term.name!r}"
    listed = ", ".join(f"{label} = {value:g}" for label, value in row.items())
    return f"{where} ({listed})" if row else where, row


def _impossible_advice(term: Term) -> str:
    return term.distribution(term.parameters).impossible_advice if term.family else ""


def _missing(slot: Slot, values: np.ndarray, source: str) -> ValueError:
    missing = np.isnan(values)
    return ValueError(
        f"`{source}` entry {slot.label!r} has NaN, missing or masked values "
        f"({missing.sum():,} of {values.size:,}, the first at {_position(_first(missing))}). "
        "Drop those rows, or fill them in."
    )


def _first(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def _position(at: tuple[int, ...], noun: str = "index ") -> str:
    return noun + str(at[0] if len(at) == 1 else at or 0)


def check_covariance(likelihood: Likelihood, covariance: str) -> None:
    """Refuse a model that cannot give this kind of covariance."""
    if covariance == "fisher":
        require_distributions(likelihood, "covariance='fisher'")
    if covariance == "sandwich":
        likelihood.structure.units.require_known("The sandwich covariance")
    elif likelihood.clustered:
        likelihood.structure.units.require_known("`clusters`")


def require_distributions(likelihood: Likelihood, need: str, otherwise: str = "") -> None:
    likelihood.structure.refuse_latent(need)
    for term in likelihood.terms:
        if term.family is None and term.observations:
            raise ValueError(
                f"{need} needs to know the distribution, but {describe(term)} is a bare "
                "log-density. Return jm.observe(y, distribution), with one of "
                f"jaxmle.distributions{otherwise}."
            )
