"""Mistakes that show only in the data and the traced model together."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmle.distributions import Poisson
from jaxmle.likelihood.analysis import counts_of
from jaxmle.likelihood.binding import FACTORS
from jaxmle.likelihood.columns import is_readable
from jaxmle.likelihood.likelihood import Likelihood
from jaxmle.likelihood.surface import Surface
from jaxmle.likelihood.tracing import Form, Slot
from jaxmle.likelihood.weighting import already_summed, check_factors, describe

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


def check_values(likelihood: Likelihood, inputs: Sequence[Any], shared: Sequence[bool]) -> None:
    """Refuse missing and impossible values in the `shared` inputs. The others fail one fit each."""
    slots, program = likelihood.traced.slots, likelihood.program

    def known(i: int) -> bool:
        return shared[i] and is_readable(inputs[i])

    for i, slot in enumerate(slots):
        if slot.name in FACTORS and known(i):
            check_factors(slot.label, np.asarray(inputs[i]))
    for i in [*range(len(likelihood.layout.slots)), *likelihood.must_be_complete]:
        if known(i):
            _refuse_missing(
                slots[i],
                np.asarray(inputs[i]),
                "fixed" if i < len(likelihood.layout.slots) else "data",
            )
    for term in likelihood.terms:
        variable = term.value if term.family else counts_of(program, term.rows)
        if variable in program.inputs[: len(slots)] and known(i := program.inputs.index(variable)):
            family = type(term.distribution(term.parameters)) if term.family else Poisson
            values, (low, high) = np.asarray(inputs[i]), family.support
            if (low > -np.inf and values.min() < low) or (high < np.inf and values.max() > high):
                at = _first((values < low) | (values > high))
                raise ValueError(
                    f"`data` entry {slots[i].label!r} has {family.outside_support}, such as "
                    f"{values[at]:g} at {_position(at)}, which its distribution cannot produce. "
                    "Fit the raw values, with any background in the model."
                )


def check_indices(likelihood: Likelihood, inputs: Sequence[Any]) -> None:
    """JAX clamps an index that is out of range, so labels counted from 1 would fit in silence."""
    program = likelihood.program
    for i, slot in enumerate(likelihood.traced.slots):
        if slot.form != Form.NATIVE or slot.dtype.kind != "i" or not is_readable(inputs[i]):
            continue
        for length in _indexed_lengths(likelihood, program.inputs[i]):
            values = np.asarray(inputs[i])
            if (outside := (values >= length) | (values < -length)).any():
                raise ValueError(
                    f"`data` entry {slot.label!r} indexes an array of length {length}, but holds "
                    f"{values[_first(outside)]}. Indices count from 0 to {length - 1}."
                )


def _indexed_lengths(likelihood: Likelihood, variable: int) -> list[int]:
    """The lengths of the axes that an input indexes directly."""
    program, lengths = likelihood.traced.program, []
    for op in program.ops:
        if op.name != "gather" or op.params["mode"].name != "PROMISE_IN_BOUNDS":
            continue
        axes, source = op.params["dimension_numbers"].start_index_map, op.inputs[1]
        # On its way an index is only reshaped, and has the length added where it is negative.
        while (step := program.producers.get(source)) and step.name in _PASSING_INDICES:
            source = step.inputs[step.name == "select_n"]
            if (
                step.name == "select_n"
                and program.producers.get(step.inputs[2], step).name != "add"
            ):
                source = -1
        if source == variable and len(axes) == 1:
            lengths.append(program.types[op.inputs[0]].shape[axes[0]])
    return lengths


_PASSING_INDICES = ("broadcast_in_dim", "convert_element_type", "reshape", "select_n")


def explain_start(likelihood: Likelihood, inputs: Sequence[Any], start: Any) -> ValueError:
    """The error for a start at which W is not finite: the first bad observation, and its term."""
    check_values(likelihood, inputs, [True] * len(inputs))

    @jax.jit
    def evaluate(inputs: Sequence[Any], x: Any) -> list[Any]:
        values = Surface(likelihood, likelihood.known(inputs)).evaluate(x, likelihood.rows)
        return [values[v] for v in likelihood.rows]

    terms = evaluate(inputs, start)
    data = list(zip(likelihood.traced.slots, inputs, strict=False))[len(likelihood.layout.slots) :]
    for term, rows in zip(likelihood.terms, map(np.asarray, terms), strict=True):
        bad = ~np.isfinite(rows)
        if not bad.any():
            continue
        at = _first(bad)
        row = {
            slot.label: np.asarray(array)[at[: len(slot.shape)]]
            for slot, array in data
            if slot.shape and slot.shape == rows.shape[: len(slot.shape)]
        }
        where = f"observation {_position(at, '')}" if rows.ndim else "the log-density"
        where += "" if term.name is None else f" of the term {term.name!r}"
        where += (
            f" ({', '.join(f'{label} = {value:g}' for label, value in row.items())})" if row else ""
        )
        missing = [slot.label for slot, array in data if np.isnan(row.get(slot.label, array)).any()]
        if missing:
            cure = f"`data` entry {missing[0]!r} has NaN or missing values: drop those rows."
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


def _refuse_missing(slot: Slot, values: np.ndarray, source: str) -> None:
    if values.size and np.isnan(values.min()):
        missing = np.isnan(values)
        raise ValueError(
            f"`{source}` entry {slot.label!r} has NaN, missing or masked values "
            f"({missing.sum():,} of {values.size:,}, the first at {_position(_first(missing))}). "
            "Drop those rows, or fill them in."
        )


def _first(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def _position(at: tuple[int, ...], noun: str = "index ") -> str:
    return noun + str(at[0] if len(at) == 1 else at or 0)


def check_covariance(likelihood: Likelihood, covariance: str) -> None:
    if covariance == "fisher":
        require_distributions(likelihood, "covariance='fisher'")
    if covariance == "sandwich":
        require_rows(likelihood, "The sandwich covariance")


def require_distributions(likelihood: Likelihood, need: str, otherwise: str = "") -> None:
    for term in likelihood.terms:
        if term.family is None and term.observations:
            raise ValueError(
                f"{need} needs to know the distribution, but {describe(term)} is a bare "
                "log-density. Return jm.observe(y, distribution), with one of "
                f"jaxmle.distributions{otherwise}."
            )


def require_rows(likelihood: Likelihood, need: str) -> None:
    for term in likelihood.terms:
        if likelihood.hides_rows(term) or (term.summed and not likelihood.is_constraint(term)):
            raise already_summed(term, need)
