"""Draw new latent values from their own densities, and then new data given those."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmle.ir.program import Values
from jaxmle.latent import factorisation
from jaxmle.latent.integral import Integrand
from jaxmle.latent.joint import Joint
from jaxmle.latent.marginal import LatentModel, Method
from jaxmle.latent.pattern import Pattern
from jaxmle.model.structure import Structure
from jaxmle.model.terms import Term
from jaxmle.model.weighting import describe
from jaxmle.solver.arrays import Numeric

NO_DENSITY = (
    "Simulation draws new latent values, so they need a proper density of their own: a normal one, "
    "or jm.observe(u, distribution) for each whole array. A flat one, as in REML, cannot be drawn."
)


class Recipe(NamedTuple):
    """How to simulate a joint model."""

    in_turn: tuple[int, ...]  # the positions of the terms to draw from, one after another
    normal: Joint | None  # the density of the latent variables, if they are not among those
    columns: tuple[int, ...]  # the positions of the inputs that are observed

    def pattern(self, model: LatentModel, inputs: Sequence[np.ndarray]) -> Pattern | None:
        """That of the normal density."""
        if self.normal is None:
            return None
        return model.pattern_of(self.normal, inputs, [True] * len(inputs))[0]

    def draw(
        self, method: Method, pattern: Pattern | None, inputs: Sequence[Numeric], key: Array
    ) -> tuple[list[Array], Array]:
        """The new columns, and whether the latent values did come from their density."""
        traced, values = method.model.traced, method.integrand(inputs).values
        program, keys = traced.program, jax.random.split(key, len(self.in_turn) + 1)
        values, is_valid = {v: values[v] for v in program.inputs}, jnp.array(True)
        if self.normal is not None and pattern is not None:
            drawn, is_valid = _draw_normal(Integrand(self.normal, pattern, values), keys[-1])
            values |= drawn
        for term, own in zip((traced.terms[i] for i in self.in_turn), keys, strict=False):
            assert term.value is not None
            distribution = term.distribution(
                list(map(jnp.asarray, program.run(values, term.parameters)))
            )
            old = jnp.asarray(values[term.value])
            values[term.value] = distribution.redraw(own, old).astype(old.dtype).reshape(old.shape)
        return [values[program.inputs[i]] for i in self.columns], is_valid


def find_recipe(model: LatentModel, structure: Structure) -> Recipe:
    """Raise a ValueError if the model does not say how its data arise."""
    traced, latent = model.traced, set(model.joint.latent)
    program, data = (
        traced.program,
        traced.program.inputs[traced.parameter_count : len(traced.slots)],
    )
    priors = [term for term in traced.terms if structure.is_prior(term)]
    observed = [term for term in traced.terms if not structure.is_prior(term)]
    for term in observed:
        if term.value not in data or not term.distribution(term.parameters).has_fixed_size:
            raise ValueError(
                f"Simulation with `latent` needs {describe(term)} to be jm.observe(y, "
                "distribution), with an entry of `data` as it stands and a sample of fixed size."
            )
    columns = [term.value for term in observed if term.value is not None]
    shaping = program.upstream(v for t in traced.terms for v in t.parameters)
    if len(set(columns)) < len(columns) or shaping.intersection(columns):
        raise ValueError(
            "Simulation replaces the observed values, but they also feed a distribution, as in an "
            "autoregression, so that would not simulate the model."
        )
    if not latent <= program.upstream(term.rows for term in priors):
        raise ValueError(NO_DENSITY)
    ancestors = _in_order(model, priors)
    normal = None if ancestors else Joint(traced, model.positions, priors)
    in_turn = tuple(map(traced.terms.index, ancestors + observed))
    return Recipe(in_turn, normal, tuple(map(program.inputs.index, columns)))


def _in_order(model: LatentModel, priors: list[Term]) -> list[Term]:
    """Terms that each draw one whole array given the earlier ones; none if that cannot be."""
    program, pending, ordered = model.traced.program, set(model.joint.latent), []
    while pending:
        ready = (
            term
            for term in priors
            if term.value in pending and pending.isdisjoint(program.upstream(term.parameters))
        )
        if (term := next(ready, None)) is None:
            return []
        ordered.append(term)
        pending -= {term.value}
    return ordered if len(ordered) == len(priors) else []


def _draw_normal(prior: Integrand, key: Array) -> tuple[Values, Array]:
    mode = prior.find_mode(is_proven=False)
    noise = jax.random.normal(key, mode.u.shape, mode.u.dtype)
    u = mode.u + factorisation.correlate(prior.pattern.schedule, mode.factor, noise)
    eps, drop = jnp.finfo(u.dtype).eps, prior.value(mode.u) - prior.value(u)
    is_normal = abs(2 * drop / (noise @ noise) - 1) < eps**0.3
    # Along a flat direction, rounding leaves a pivot that is nearly zero.
    pivots = mode.factor.pivots.at[prior.pattern.schedule.corner].set(
        jnp.diag(mode.factor.root) ** 2
    )
    is_proper = jnp.all(pivots > eps**0.7 * prior.curvature(mode.u)[: len(u)])
    return prior.joint.unpack(u), is_normal & is_proper & (mode.penalty == 0)
