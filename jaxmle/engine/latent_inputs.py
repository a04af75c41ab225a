"""The step of building a problem that turns a joint model into its marginal likelihood."""

import numbers
from collections.abc import Sequence

import jax
import numpy as np

from jaxmle.engine.arguments import Arguments
from jaxmle.latent import quadrature
from jaxmle.latent.marginal import MarginalModel, choose_method, latent_model, marginal_model
from jaxmle.model import checks
from jaxmle.model.binding import FACTORS, suggestion
from jaxmle.model.bounds import UNBOUNDED, BoundsByLabel
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.tracing import TracedModel
from jaxmle.solver.arrays import Numeric, array_module, lenient_promotion


def read_names(given: object, argument: str, start: Sequence[str]) -> tuple[str, ...]:
    """`latent` or `shared`, as distinct names of entries of `start`."""
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"`{argument}` must be a list of names; got {type(given).__name__}.")
    for name in (name for name in names if name not in start):
        raise ValueError(
            f"`{argument}` has {name!r}, which is not an entry of `start`."
            + (suggestion(name, start) or f" Those are {', '.join(start)}.")
        )
    return tuple(name for name in start if name in names)


def check_nodes(nodes: object, latent: Sequence[str]) -> None:
    """Refuse a number of nodes that is not one."""
    if nodes is None:
        return
    if not latent:
        raise ValueError("`nodes` is for integrating over latent variables; name them in `latent`.")
    is_whole = isinstance(nodes, numbers.Integral) and not isinstance(nodes, bool)
    if not is_whole or nodes not in range(1, quadrature.MOST_NODES + 1):
        raise ValueError(
            f"`nodes` must be a whole number from 1 to {quadrature.MOST_NODES}; got {nodes!r}."
        )


def check_arguments(arguments: Arguments, bounds: BoundsByLabel) -> None:
    """Refuse what has no meaning for latent variables."""
    if any(name in FACTORS for name in arguments.data):
        raise ValueError(
            "`latent` cannot be used with `weights`, `frequencies` or `clusters`, because rows "
            "that share a latent variable are not independent."
        )
    if arguments.settings.covariance != "hessian":
        raise ValueError(
            f"`latent` cannot be used with covariance={arguments.settings.covariance!r}; its "
            "errors are from the observed information of the marginal likelihood."
        )
    for slot in (slot for slot in arguments.slots() if slot.name in arguments.settings.latent):
        if np.any(arguments.held.get(slot.label, False)):
            raise ValueError(f"{slot.label!r} is latent, so it cannot be in `fixed`.")
        if slot.label in bounds:
            raise ValueError(
                f"{slot.label!r} is latent, so it cannot have `bounds`. Make its logarithm or its "
                "logit the latent variable."
            )
        if 0 in slot.shape:
            raise ValueError(f"The latent {slot.label!r} is empty (shape {slot.shape}).")


def integrate(
    arguments: Arguments, joint: TracedModel, constants: Sequence[Numeric], bounds: BoundsByLabel
) -> tuple[MarginalModel, list[Numeric], BoundsByLabel]:
    """The marginal likelihood, the inputs after its slots, and bounds that include spreads."""
    settings, entries = arguments.settings, arguments.entries()
    given = [(entry.value, entry.per_fit) for entry in entries] + [(c, False) for c in constants]
    known = [not per_fit and not isinstance(value, jax.core.Tracer) for value, per_fit in given]
    shapes = joint.program.shapes(joint.program.inputs)
    example = [_example(*pair, shape) for pair, shape in zip(given, shapes, strict=True)]

    whole = Likelihood(joint, tuple(range(np.size(a)) for a in example[: joint.parameter_count]))
    checks.check_shapes(whole)
    checks.check_values(
        whole, example, (i for i in range(whole.traced.parameter_count, len(known)) if known[i])
    )
    model = latent_model(joint, settings.latent)
    with jax.core.eval_context(), lenient_promotion():
        findings, is_proven = model.examine(example, known)
    marginal = marginal_model(choose_method(model, findings, is_proven, settings.nodes))

    bounds = dict(bounds)
    for i, floor in zip(model.small, findings.floors, strict=True):
        if floor.any():
            label = joint.slots[i].label
            lower, upper = bounds.get(label) or [np.full(floor.shape, end) for end in UNBOUNDED]
            bounds[label] = [array_module(lower).where((floor > 0) & (lower < 0), 0, lower), upper]
    return marginal, [*constants, *jax.tree.leaves(findings), *marginal.constants], bounds


def _example(value: Numeric, per_fit: bool, shape: jax.ShapeDtypeStruct) -> np.ndarray:
    """The input of the first fit, or a stand-in if a transform hides it."""
    if isinstance(value, jax.core.Tracer):
        value = jax.lax.stop_gradient(value)
    if isinstance(value, jax.core.Tracer):
        return np.full(shape.shape, shape.dtype.kind == "f", shape.dtype)
    return np.asarray(value[0] if per_fit else value, shape.dtype)
