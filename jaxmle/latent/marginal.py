"""The marginal likelihood as a traced model, which the solver and inference take like any other.

It has the slots of the joint model. The latent ones are never free, and hold the start of the
search for their mode. What follows from the data comes as further inputs, so that other data of
the same shapes compile nothing.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxmle.ir.program import Builder, Values
from jaxmle.latent import quadrature, spreads
from jaxmle.latent.integral import Integrand, Mode
from jaxmle.latent.joint import Joint
from jaxmle.latent.pattern import Pattern, curvature, find_pattern
from jaxmle.latent.staging import staged
from jaxmle.model.likelihood import MOST_ELEMENTS
from jaxmle.model.terms import Term
from jaxmle.model.tracing import Form, TracedModel
from jaxmle.solver.arrays import Numeric, lenient_promotion
from jaxmle.solver.tolerances import generic_weights

CACHED_MODELS = 32
EVALUATIONS = 20  # of the joint density, as a guess at what the search for the mode costs


class Findings(NamedTuple):
    """The further inputs."""

    pattern: Pattern
    floors: list[Numeric]  # for each of `LatentModel.small`


class LatentModel:
    """A joint model, and which of its parameters are latent. It holds no data."""

    def __init__(self, traced: TracedModel, names: Collection[str]) -> None:
        self.traced, slots = traced, traced.slots[: traced.parameter_count]
        self.positions = [i for i, slot in enumerate(slots) if slot.name in names]
        self.joint = Joint(traced, self.positions, traced.terms)
        program = self.joint.program
        used = program.upstream(self.joint.rows)
        for i in (i for i in self.positions if program.inputs[i] not in used):
            raise ValueError(f"The model does not use {slots[i].label!r}, which is in `latent`.")
        outer = [i for i, s in enumerate(slots) if s.form == Form.FLOAT and s.name not in names]
        self.outer = [program.inputs[i] for i in outer]
        self.small = [i for i in outer if program.size(program.inputs[i]) <= MOST_ELEMENTS]
        self._expand = jax.jit(lenient_promotion()(self._expansion))
        self.find_mode = jax.jit(lenient_promotion()(self._find_mode), static_argnums=2)

    def examine(
        self, example: Sequence[np.ndarray], known: Sequence[bool]
    ) -> tuple[Findings, bool]:
        """The findings for some inputs, and whether their pattern is proven.

        Args:
            example: A value for every input.
            known: Which of them will have that value in every evaluation.
        """
        pattern, is_proven = self.pattern_of(self.joint, example, known)
        pattern = jax.device_put(pattern)  # once, and not in every call
        return Findings(pattern, self.floors(pattern, example)), is_proven

    def pattern_of(
        self, joint: Joint, example: Sequence[np.ndarray], known: Sequence[bool]
    ) -> tuple[Pattern, bool]:
        """That of the joint density, or of some of its terms."""
        variables, count = joint.program.inputs, self.traced.parameter_count
        values = dict(zip(variables, example, strict=True))
        constant = {
            v: values[v] for v, flag in list(zip(variables, known, strict=True))[count:] if flag
        }
        constant |= {v: values[v] for v in variables[:count] if v not in self.outer + joint.latent}
        for v in self.outer + joint.latent:
            shift = generic_weights(values[v].size, values[v].dtype).reshape(values[v].shape) / 16
            values[v] = np.where(values[v] == 0, shift, values[v] * (1 - shift))
        return find_pattern(joint, constant, values)

    def floors(self, pattern: Pattern, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`spreads.find_floors` for the small parameters."""
        variables = self.joint.program.inputs

        def expand(values: Values, u: np.ndarray) -> list[np.ndarray]:
            return [np.asarray(part) for part in self._expand(pattern, values, u)]

        values, small = (
            dict(zip(variables, inputs, strict=True)),
            [variables[i] for i in self.small],
        )
        return spreads.find_floors(self.joint, expand, values, small)

    def _expansion(self, pattern: Pattern, values: Values, u: Array) -> tuple[Array, Array]:
        return self.joint.value(values, u), curvature(self.joint, pattern, values, u)[: len(u)]

    def _find_mode(self, pattern: Pattern, values: Values, is_proven: bool) -> Mode:
        return Integrand(self.joint, pattern, values).find_mode(is_proven)


@functools.lru_cache(maxsize=CACHED_MODELS)
def latent_model(traced: TracedModel, names: tuple[str, ...]) -> LatentModel:
    """The one object for a model, which keeps its compiled programs."""
    return LatentModel(traced, names)


class Method(NamedTuple):
    """All that decides the program of a marginal likelihood."""

    model: LatentModel
    findings: PyTreeDef
    types: tuple[Hashable, ...]  # the shape and the type of each of their arrays
    is_proven: bool
    block: int | None  # the size of the largest, or None if it is too large for quadrature
    nodes: int

    @property
    def input_count(self) -> int:
        """The number of the joint model's inputs and of the findings' arrays."""
        return len(self.model.joint.program.inputs) + len(self.types)

    def split(self, inputs: Sequence[Numeric]) -> tuple[list[Numeric], Findings]:
        """The inputs of the joint model, and the rest."""
        count = len(self.model.joint.program.inputs)
        return list(inputs[:count]), jax.tree.unflatten(
            self.findings, inputs[count : self.input_count]
        )

    def integrand(self, inputs: Sequence[Numeric]) -> Integrand:
        """For the inputs of the marginal likelihood."""
        own, (pattern, floors) = self.split(inputs)
        for i, floor in zip(self.model.small, floors, strict=True):
            own[i] = spreads.floored(own[i], floor)
        return Integrand(self.model.joint, pattern, self.model.joint.prepare(own))

    def mode(self, integrand: Integrand) -> Mode:
        """Its peak."""
        values = jax.lax.stop_gradient(integrand.values)
        return self.model.find_mode(integrand.pattern, values, self.is_proven)

    def log_likelihood(self, *inputs: Array) -> Array:
        """The marginal W."""
        integrand = self.integrand(inputs)
        rule = None if self.nodes == 1 else quadrature.rule(self.nodes, self.block or 0)
        outer = [integrand.values[v] for v in self.model.outer]
        others = {v: a for v, a in integrand.values.items() if v not in self.model.outer}
        arrays, tree = jax.tree.flatten((outer, others, integrand.pattern, self.mode(integrand)))

        @lenient_promotion()
        def log_integral(*arrays: Array) -> Array:
            outer, others, pattern, mode = jax.tree.unflatten(tree, arrays)
            values = others | dict(zip(self.model.outer, outer, strict=True))
            return Integrand(self.model.joint, pattern, values).log_integral(mode, rule)

        return staged(log_integral, range(len(outer)))(*arrays)


@dataclasses.dataclass(frozen=True)
class MarginalModel(TracedModel):
    """A traced model whose one term is the integral of its `joint` one."""

    method: Method = dataclasses.field(kw_only=True)
    constants: tuple[Numeric, ...] = dataclasses.field(kw_only=True, compare=False)  # last inputs


def choose_method(
    model: LatentModel, findings: Findings, is_proven: bool, nodes: int | None
) -> Method:
    """With no `nodes`, it takes as many as are safe without trying them."""
    pattern, (arrays, tree) = findings.pattern, jax.tree.flatten(findings)
    largest = int(pattern.block_sizes.max())
    is_split = pattern.probes is None and not len(pattern.schedule.corner)
    block = largest if is_split and 2.0 ** min(largest, 99) <= quadrature.MOST_REQUESTED else None
    if nodes is None:
        nodes = quadrature.without_trials(block) if block else 1
    elif nodes > 1 and (block is None or nodes**block > quadrature.MOST_REQUESTED):
        raise ValueError(
            f"nodes={nodes} needs latent variables that fall into small independent blocks, with "
            f"at most {quadrature.MOST_REQUESTED:,} points in each, but {largest:,} of them are "
            "coupled. Leave `nodes` out, or give nodes=1 for Laplace's method."
        )
    types = tuple((array.shape, array.dtype) for array in arrays)
    return Method(model, tree, types, is_proven, block, nodes)


@functools.lru_cache(maxsize=CACHED_MODELS)
def marginal_model(method: Method) -> MarginalModel:
    """Trace the marginal likelihood."""
    joint, builder = method.model.traced, Builder()
    shapes = joint.program.shapes(joint.program.inputs)
    shapes += [jax.ShapeDtypeStruct(*kind) for kind in method.types]  # type: ignore[misc]
    with lenient_promotion():
        closed = jax.make_jaxpr(method.log_likelihood)(*shapes)
    inputs = [builder.new_input(variable.aval) for variable in closed.jaxpr.invars]
    (total,) = builder.inline(closed, inputs)
    slots = tuple(
        slot._replace(form=Form.LATENT) if i in method.model.positions else slot
        for i, slot in enumerate(joint.slots)
    )
    return MarginalModel(
        builder.program, method, (Term(None, total, 1),), slots, joint.parameters, joint.data,
        method, joint, EVALUATIONS + method.nodes ** (method.block or 0),
        method=method, constants=tuple(builder.constants),
    )  # fmt: skip
