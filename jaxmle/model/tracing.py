"""Trace a model into a program."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from jaxmle.ir import compat, derivatives, rowwise
from jaxmle.ir.constant_rows import stop_constant_derivatives
from jaxmle.ir.fingerprint import fingerprint
from jaxmle.ir.program import Builder, Program
from jaxmle.ir.rewrites import rewrite
from jaxmle.model.binding import CLUSTERS, Argument, Entry, Signature
from jaxmle.model.data import is_readable
from jaxmle.model.terms import Constraint, Observed, Term, named_terms
from jaxmle.model.trace_errors import explained
from jaxmle.model.weighting import weighted
from jaxmle.solver.arrays import Numeric, lenient_promotion

Returned = list[dict[str | None, dict[str, Any]]]  # the parts of each term, by its name


class Form(enum.IntEnum):
    """How an array of whole numbers or booleans reaches the model: as the first that works."""

    FLOAT = 0
    NATIVE = 1  # as indices or a mask
    STATIC = 2  # one number, as a Python value: a length or a loop count
    LATENT = 3  # as floats that are integrated out


class Slot(NamedTuple):
    """One input of a program that comes from an argument."""

    name: str
    label: str
    shape: tuple[int, ...]
    dtype: np.dtype
    form: Form
    labels: tuple[str, ...] = ()  # of its elements, if its start was a pandas Series


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """A model without its numbers.

    The inputs are parameters, then data, then closed-over arrays.
    """

    program: Program = dataclasses.field(compare=False)
    key: Hashable
    terms: tuple[Term, ...] = dataclasses.field(compare=False)
    slots: tuple[Slot, ...]
    parameters: tuple[tuple[str, PyTreeDef], ...]
    data: tuple[tuple[str, PyTreeDef], ...]
    code: Hashable = dataclasses.field(compare=False)  # of the user's function
    # For a marginal likelihood: the model that it integrates, and about how often it evaluates it.
    joint: TracedModel | None = dataclasses.field(default=None, compare=False)
    repeats: int = dataclasses.field(default=1, compare=False)

    @property
    def parameter_count(self) -> int:
        """The number of inputs that are parameters."""
        return sum(structure.num_leaves for _, structure in self.parameters)

    @functools.cached_property
    def outline(self) -> Hashable:
        """What stays the same when only the number of rows changes."""
        program = self.program
        ops = tuple((op.name, op.inputs) for op in program.ops)
        return self.code, ops, tuple(value.tobytes() for value in program.literals.values())

    @functools.cached_property
    def plain_columns(self) -> dict[str, int]:
        """The positions of the data arguments that are one array, taken as floats."""
        names = {name for name, _ in self.data}
        return {
            s.name: i for i, s in enumerate(self.slots) if s.label in names and s.form == Form.FLOAT
        }


def trace(
    model: Signature,
    parameters: Sequence[Argument],
    data: Sequence[Argument],
    fitted: Sequence[bool],
) -> tuple[TracedModel, list[Numeric]]:
    """The traced model and the arrays that it closed over. `fitted` is per parameter array."""
    arguments = [*parameters, *data]
    entries = [entry for argument in arguments for entry in argument.entries]
    call = _code(model), tuple(fitted), tuple((e.label, e.shape, e.value.dtype) for e in entries)
    # Finding the forms takes several traces. The last ones hold if they give the same program.
    if (earlier := _with_loose_forms.get(call)) is not None:
        forms = [slot.form for slot in earlier.slots]
        if all(not form or form <= _loosest(e) for form, e in zip(forms, entries, strict=True)):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                found = _built(model, parameters, data, forms, *_trace_as(model, arguments, forms))
                if found[0] is earlier:
                    return found
    traced, constants = _built(model, parameters, data, *_find_forms(model, arguments, fitted))
    if any(slot.form for slot in traced.slots):
        _with_loose_forms[call] = traced
    return traced, constants


def _code(model: Signature) -> Any:
    return getattr(inspect.unwrap(model.function), "__code__", type(model.function))


def _built(
    model: Signature,
    parameters: Sequence[Argument],
    data: Sequence[Argument],
    forms: Sequence[Form],
    closed: ClosedJaxpr,
    returned: Returned,
) -> tuple[TracedModel, list[Numeric]]:
    named = [(a.name, entry) for a in [*parameters, *data] for entry in a.entries]
    slots = tuple(
        Slot(name, entry.label, entry.shape, _dtype(entry, form), form, model.labels_for(entry))
        for (name, entry), form in zip(named, forms, strict=True)
    )
    count = sum(len(argument.entries) for argument in parameters)
    builder = Builder(functools.partial(rewrite, count))
    program = builder.program
    with lenient_promotion():
        terms = _inlined(builder, closed, returned)
        labelled = {slot.label: v for slot, v in zip(slots, program.inputs, strict=False)}
        terms = weighted(builder, terms, labelled)
    # Equal log-densities mean equal distributions, whatever functions their families hold.
    key = (
        fingerprint(program, lambda: _trace_derivatives(program, terms, count)),
        tuple(program.checks.items()),
        tuple(term._replace(family=term.family and term.family.node_data()[0]) for term in terms),
    )
    structures = [tuple((a.name, a.structure) for a in group) for group in (parameters, data)]
    identity = key, slots, *structures
    if (traced := _known.get(identity)) is None:
        with lenient_promotion():
            stop_constant_derivatives(builder, program.inputs[:count])
        traced = TracedModel(program, key, terms, slots, structures[0], structures[1], _code(model))
        _known[identity] = traced
    return traced, builder.constants


# A model that is still in use need not have its guards worked out again.
_known = weakref.WeakValueDictionary[Hashable, TracedModel]()
_with_loose_forms = weakref.WeakValueDictionary[Hashable, TracedModel]()


def paddable_terms(
    model: Signature, arguments: Sequence[Argument], slots: Sequence[Slot], ragged: Collection[str]
) -> list[str | None]:
    """The terms that grow if rows are appended to the `ragged` labels.

    There are none unless the other rows provably keep their log-densities. The proof traces the
    model with a symbol for the length, so it holds for every length.
    """
    (length,) = jax.export.symbolic_shape("number_of_rows")

    def unknown(entry: Entry) -> Entry:
        shape = (length, *entry.shape[1:])
        return Entry(entry.label, jax.ShapeDtypeStruct(shape, entry.value.dtype), False)

    arguments = [
        a._replace(entries=tuple(unknown(e) if e.label in ragged else e for e in a.entries))
        for a in arguments
    ]
    try:
        closed, returned = _trace_as(model, arguments, [slot.form for slot in slots])
    except Exception:  # whatever the model did with the length, it did use it
        return []
    builder = Builder()
    terms, program = _inlined(builder, closed, returned), builder.program
    growing = [term for term in terms if length in program.shape(term.rows)]
    needed = [v for term in terms for v in term.summed_variables()]
    safe = all(program.shape(term.rows)[0] == length for term in growing)
    safe = safe and rowwise.keeps_rows_apart(program, needed, length)
    return [term.name for term in growing] if safe else []


def uses_length(
    model: Signature,
    parameters: Sequence[Argument],
    data: Sequence[Argument],
    traced: TracedModel,
    length: int | None,
) -> bool:
    """Whether the model computes with the length of the columns that are so long, as in 1 / len(x).

    Then it has other constants for longer ones. A model that only takes this length does not.
    """

    def longer(entry: Entry) -> Entry:
        if entry.shape[:1] != (length,):
            return entry
        shape = (2 * entry.shape[0] + 1, *entry.shape[1:])
        return Entry(entry.label, jax.ShapeDtypeStruct(shape, entry.value.dtype), False)

    def constants(program: Program) -> set[bytes]:
        return {a.tobytes() for a in program.literals.values() if a.dtype.kind == "f"}

    arguments = [*parameters, *(a._replace(entries=tuple(map(longer, a.entries))) for a in data)]
    try:
        closed, returned = _trace_as(model, arguments, [slot.form for slot in traced.slots])
    except Exception:  # whatever the cause, these rows cannot be repeated for comparison
        return False
    builder = Builder(functools.partial(rewrite, traced.parameter_count))
    with lenient_promotion():
        _inlined(builder, closed, returned)
    return not constants(builder.program) <= constants(traced.program)


def follows_its_argument(function: Callable[[jax.Array], Any], example: jax.Array) -> bool:
    """Whether JAX can trace a function, and some result then depends on its argument.

    A simulator that fails this draws its numbers some other way, which tracing would freeze.
    """
    try:
        closed = jax.make_jaxpr(function)(example)
    except TypeError, ValueError, IndexError:
        return False
    builder = Builder()
    argument = builder.new_input(closed.jaxpr.invars[0].aval)
    results = builder.inline(closed, [argument])
    return not builder.program.downstream([argument]).isdisjoint(results)


def _inlined(builder: Builder, closed: ClosedJaxpr, returned: Returned) -> tuple[Term, ...]:
    """Copy a traced model into the builder's program, and find its terms there."""
    inputs = [builder.new_input(variable.aval) for variable in closed.jaxpr.invars]
    outputs = jax.tree.unflatten(jax.tree.structure(returned), builder.inline(closed, inputs))
    return tuple(
        term
        for part in outputs
        for name, parts in part.items()
        for term in _terms(builder.program, name, parts)
    )


def unflatten(structures: Sequence[tuple[str, PyTreeDef]], leaves: Sequence[Any]) -> dict[str, Any]:
    """Arguments by name, from their arrays in order."""
    arguments, used = {}, 0
    for name, structure in structures:
        arguments[name] = structure.unflatten(leaves[used : used + structure.num_leaves])
        used += structure.num_leaves
    return arguments


def _loosest(entry: Entry) -> Form:
    if entry.value.dtype.kind not in "biu":
        # Labels often arrive as floats, from a text file or from a column that once had gaps.
        whole = entry.value.dtype.kind == "f" and entry.shape and is_readable(entry.value)
        return Form.NATIVE if whole and _are_whole(np.ravel(entry.value)) else Form.FLOAT
    known = entry.value.ndim == 0 and not isinstance(entry.value, jax.core.Tracer)
    return Form.STATIC if known else Form.NATIVE


def _are_whole(values: np.ndarray) -> bool:
    """The first few usually show that they are not."""
    return all(np.array_equal(some, np.rint(some)) for some in (values[:64], values))


def _dtype(entry: Entry, form: Form) -> np.dtype:
    kind = entry.value.dtype.kind
    python_type = (
        complex if kind == "c" else float if form == Form.FLOAT else bool if kind == "b" else int
    )
    return jax.dtypes.canonicalize_dtype(python_type)


def _find_forms(
    model: Signature, arguments: Sequence[Argument], fitted: Sequence[bool]
) -> tuple[list[Form], ClosedJaxpr, Returned]:
    """Floats wherever the model allows: whole numbers overflow, and booleans add wrongly."""
    entries = [entry for argument in arguments for entry in argument.entries]
    # Labels of clusters must stay distinct, which large ones would not as float32.
    forms = strictest = [
        Form.NATIVE if e.label.startswith(CLUSTERS) and e.value.dtype.kind in "iu" else Form.FLOAT
        for e in entries
    ]
    try:
        return forms, *_trace_as(model, arguments, forms)
    except TypeError, ValueError, IndexError:
        pairs = itertools.zip_longest(entries, fitted)
        loosest = [Form.FLOAT if free else _loosest(entry) for entry, free in pairs]
        if forms == loosest:
            raise
    # On the way, whole numbers meet floats, which the caller's rules of promotion may forbid.
    is_strict = jax.numpy_dtype_promotion.value != "standard"
    failed = None if is_strict else strictest
    with jax.numpy_dtype_promotion("standard"):
        forms, found = list(loosest), _trace_as(model, arguments, loosest)
        for i, limit in enumerate(loosest):
            for form in map(Form, range(strictest[i], limit)):
                if (stricter := [*forms[:i], form, *forms[i + 1 :]]) == failed:
                    continue
                try:
                    found = _trace_as(model, arguments, stricter)
                except TypeError, ValueError, IndexError:
                    continue
                forms[i] = form
                break
    return forms, *(_trace_as(model, arguments, forms) if is_strict else found)


def _trace_as(
    model: Signature, arguments: Sequence[Argument], forms: Sequence[Form]
) -> tuple[ClosedJaxpr, Returned]:
    entries = [entry for argument in arguments for entry in argument.entries]

    # A new function each time, so that JAX cannot answer from its cache of traces.
    def evaluate(*arrays: jax.Array) -> Returned:
        leaves = [
            entry.value.item() if form == Form.STATIC else array
            for entry, form, array in zip(entries, forms, arrays, strict=True)
        ]
        try:
            returned = model(unflatten([(a.name, a.structure) for a in arguments], leaves))
            # One dict each, because JAX would sort a common one.
            with lenient_promotion():
                return [{name: _parts(term)} for name, term in named_terms(returned).items()]
        except (TypeError, ValueError, IndexError) as error:
            raise explained(error, entries) from None

    shapes = [
        jax.ShapeDtypeStruct(e.shape, _dtype(e, form))
        for e, form in zip(entries, forms, strict=True)
    ]
    return jax.make_jaxpr(evaluate, return_shape=True)(*shapes)


def _parts(term: Observed | Constraint | jax.Array) -> dict[str, Any]:
    if isinstance(term, Constraint):
        return _parts(term.term) | {"constraint": None}
    if not isinstance(term, Observed):
        return {"rows": term}
    rows, rest = term.distribution.log_prob_parts(term.value)
    return {
        "rows": jnp.asarray(rows, float),
        "rest": rest,
        "observed": term,
        "information": [
            [jnp.broadcast_to(part, rows.shape) for part in product]
            for product in term.distribution.information(term.value)
        ],
    }


def _terms(program: Program, name: str | None, parts: dict[str, Any]) -> list[Term]:
    rows, observed = parts["rows"], parts.get("observed")
    op = program.producers.get(rows)
    if observed is None and op and op.name == "reduce_sum" and program.shape(rows) == ():
        rows = op.inputs[0]
    term = Term(name, rows, program.size(rows), rows != parts["rows"], "constraint" in parts)
    if observed is None:
        return [term]
    parameters, family = jax.tree.flatten(observed.distribution)
    term = term._replace(
        value=observed.value,
        parameters=tuple(parameters),
        family=family,
        information=tuple(map(tuple, parts["information"])),
    )
    return [term] if parts["rest"] is None else [term, Term(name, parts["rest"], 0)]


@lenient_promotion()
def _trace_derivatives(
    program: Program, terms: Sequence[Term], parameter_count: int
) -> ClosedJaxpr:
    """The jaxpr of the second derivative along one line through all the parameters."""

    def curvature(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        def value(z: jax.Array) -> Numeric:
            moved = [
                array + z[0] if i < parameter_count and array.dtype.kind == "f" else array
                for i, array in enumerate(inputs)
            ]
            known = dict(zip(program.inputs, moved, strict=True))
            return sum(map(jnp.sum, program.run(known, [term.rows for term in terms])))

        return derivatives.expansion(lambda z: (value(z),) * 2, jnp.zeros(1), forward=False)

    return compat.expanded(curvature, *program.shapes(program.inputs))
