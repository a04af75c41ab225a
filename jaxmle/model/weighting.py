"""Attach `weights` and `frequencies`, which travel with the data, to the rows of their terms."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmle.ir.program import Builder, Program
from jaxmle.model.binding import FREQUENCIES, WEIGHTS, suggestion
from jaxmle.model.terms import Term


def weighted(
    builder: Builder, terms: Sequence[Term], inputs: Mapping[str, int]
) -> tuple[Term, ...]:
    """`inputs` are the variables of the arguments, by label."""
    program = builder.program
    weights, frequencies = (
        _assign(program, terms, inputs, kind) for kind in (WEIGHTS, FREQUENCIES)
    )

    def attach(term: Term) -> Term:
        shape = program.shape(term.rows)
        given = [found[term.name] for found in (weights, frequencies) if term.name in found]
        if not given or not term.observations:
            return term

        def spread(*arrays: jax.Array) -> list[jax.Array]:
            full = [lax.broadcast_in_dim(a, shape, tuple(range(a.ndim))) for a in arrays]
            return [functools.reduce(jnp.multiply, full), full[-1]]

        factor, frequency = builder.apply(spread, given)
        return term._replace(
            factor=factor,
            frequency=frequency if term.name in frequencies else None,
            unit_rank=max(len(program.shape(v)) for v in given),
        )

    return tuple(map(attach, terms))


def _assign(
    program: Program, terms: Sequence[Term], inputs: Mapping[str, int], kind: str
) -> dict[str | None, int]:
    """The variable of one kind for each term that has one."""
    given = {label: v for label, v in inputs.items() if label.startswith(kind)}
    named = {term.name: term for term in terms if term.observations}
    word = kind.strip("()")

    def suits(term: Term, variable: int) -> bool:
        shape = program.shape(variable)
        return bool(shape) and program.shape(term.rows)[: len(shape)] == shape

    assigned: dict[str | None, int] = {}
    for label, variable in given.items():
        if label != kind:
            found = [t for name, t in named.items() if label == f"{kind}[{name!r}]"]
        else:
            samples = [term for term in named.values() if not term.constraint]
            found = [t for t in samples if len(samples) == 1 or suits(t, variable)]
        if len(found) != 1:
            raise unknown_term(word, label.removeprefix(kind).strip("[]'"), list(named))
        (term,), shape = found, program.shape(variable)
        if (term.summed and kind == WEIGHTS) or program.shape(term.rows) == ():
            raise already_summed(term, f"`{word}`")
        if not suits(term, variable):
            raise ValueError(
                f"`{word}` has shape {shape}, but {describe(term)} has log-densities of shape "
                f"{program.shape(term.rows)}. Give one for each row."
            )
        assigned[term.name] = variable
    return assigned


def unknown_term(word: str, key: str, names: Sequence[str | None]) -> ValueError:
    """The error for an argument whose `key` is no term's name, or that needs one and has none."""
    if None in names or not names:
        return ValueError(f"The model returns one term, so `{word}` must be an array, not a dict.")
    problem = f"has {key!r}, which is not a term" if key else "must say which term it is for"
    return ValueError(
        f"`{word}` {problem}.{key and suggestion(key, names)} Give a dict such as "
        f"{word}={{{names[0]!r}: ...}}; the terms are {', '.join(map(str, names))}."
    )


def already_summed(term: Term, need: str) -> ValueError:
    """The error for a term that has no rows to act on."""
    if term.family is not None:
        return ValueError(f"{need} acts on rows, but {describe(term)} is a single observation.")
    return ValueError(
        f"{need} acts on rows, but {describe(term)} is already summed. "
        "Return one log-density for each observation, without the sum."
    )


def position_of(program: Program, factor: int | None) -> int | None:
    """The position of the input that a term's `frequency` was spread from."""
    reached = set() if factor is None else program.upstream([factor])
    return next((i for i, v in enumerate(program.inputs) if v in reached), None)


def describe(term: Term) -> str:
    """How a message refers to a term."""
    return "the model's result" if term.name is None else f"the term {term.name!r}"


def check_factors(label: str, values: np.ndarray) -> None:
    """Refuse impossible weights or frequencies."""
    if label.startswith((WEIGHTS, FREQUENCIES)):
        word = label.split(")")[0][1:]
        if not np.isfinite(values).all():
            raise ValueError(f"`{word}` has NaN, missing or infinite values; give finite numbers.")
        if label.startswith(FREQUENCIES) and values.min() < 0:
            raise ValueError("`frequencies` count rows and cannot be negative; `weights` can.")
        if not values.sum() > 0:
            raise ValueError(f"`{word}` must add up to more than zero; got {values.sum():g}.")
