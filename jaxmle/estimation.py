"""From a problem to the record of its fit, with the notes and warnings that go with it."""

import dataclasses

import jax

from jaxmle.display.messages import message
from jaxmle.engine import precision
from jaxmle.engine.latent_solve import solve_latent
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged, merged
from jaxmle.engine.record import Record
from jaxmle.engine.solve import solve, where_not_differentiable
from jaxmle.inference import goodness
from jaxmle.reporting import report
from jaxmle.solver.status import Cause, Status
from jaxmle.warning import warn

Source = Problem | Ragged


def solved(source: Source, warm: bool = False) -> tuple[Record, Source]:
    """The record, and the problem as it was solved. A single fit warns unless it is `ok`."""
    if isinstance(source, Problem) and source.settings.latent:
        source, solution, note, is_alarming = solve_latent(source, warm)
        record = _with_note(Record.of(source, solution), note, is_alarming)
    else:
        record = merged(source, lambda _, problem: Record.of(problem, solve(problem, warm)))
    if _has_failed(record):
        end = record.solution
        if isinstance(source, Problem) and not record.latent and end.cause == Cause.DERIVATIVE:
            record = _with_note(record, where_not_differentiable(source, end.x))
        warn_of_failure(record)
    return record, source


def tested(record: Record, source: Source) -> Record:
    """A single fit with the test of its goodness, wherever that is cheap."""
    if not isinstance(source, Problem) or record.latent or precision.under_transform():
        return record
    if record.is_traced or not record.solution.ok:
        return record
    return _with_note(record, *goodness.quick_look(source, record.solution))


def warn_of_failure(record: Record) -> None:
    if _has_failed(record):
        warn(f"{Status(int(record.solution.status))}: {message(report(record))}")


def _has_failed(record: Record) -> bool:
    """Only a single fit counts, and only outside a transform."""
    ok = record.solution.ok
    return not (ok.ndim or isinstance(ok, jax.core.Tracer) or ok or record.is_traced)


def _with_note(record: Record, note: str, is_alarming: bool = False) -> Record:
    if is_alarming:
        warn(note)
    return dataclasses.replace(record, notes=(note,))
