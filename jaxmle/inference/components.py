"""Names for the components of a mixture, from the user's own parameters."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmle.distributions import Distribution, Truncated
from jaxmle.distributions.combinators import Sum
from jaxmle.distributions.histograms import Histogram
from jaxmle.engine import evaluate
from jaxmle.inference.prediction import FittedTerm
from jaxmle.ir import derivatives
from jaxmle.objective.objective import Objective

MOST_NAMED = 3  # parameters in one name


def unwrapped(distribution: Distribution) -> Distribution:
    """A distribution without its truncation."""
    while isinstance(distribution, Truncated):
        distribution = distribution.distribution
    return distribution


def component_names(fitted: FittedTerm) -> list[str]:
    """Each is named by what raises its amount alone, such as its yield, or else by its shape."""
    whole, parameters = unwrapped(fitted.distribution), np.array(fitted.problem.layout.names)
    amounts, slopes, bends = evaluate.call(fitted.problem, _Slopes(fitted.index), fitted.x)
    # A dependence counts if it is above rounding, when each parameter moves by its own size.
    step = np.abs(fitted.x) + np.sqrt(np.abs(np.diag(fitted.covariance)))
    noise = np.finfo(step.dtype).eps ** 0.6
    raises, shapes = slopes * step > noise * np.abs(amounts).sum(), bends * step > noise
    alone = raises & (raises.sum(axis=0) == 1)
    # An amount may follow a shape's parameter a little, as the part inside a range does.
    alone &= ~shapes.any(axis=0)

    names = []
    for i, amount in enumerate(amounts):
        rest = np.isclose(slopes[i], -1) & np.isclose(amount, 1 - fitted.x)
        own = parameters[shapes[i]][:MOST_NAMED].tolist() + ["…"] * int(
            shapes[i].sum() > MOST_NAMED
        )
        if alone[i].any():
            names.append(", ".join(parameters[alone[i]][:MOST_NAMED]))
        elif rest.any():
            names.append(f"1 − {parameters[rest][0]}")
        elif isinstance(whole, Sum):
            family = type(unwrapped(whole.components[i])).__name__.lstrip("_")
            names.append(f"{family}({', '.join(own)})" if own else family)
        elif alone.any(axis=1).sum() == len(amounts) - 1:
            names.append("the rest")
        else:
            names.append(", ".join(own) or f"component {i + 1}")
    return [f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]


@dataclasses.dataclass(frozen=True)
class _Slopes:
    """Each component's amount, its gradient, and how strongly each parameter changes its shape."""

    term: int

    def __call__(self, objective: Objective, x: Array) -> tuple[Array, Array, Array]:
        def described(x: Array) -> tuple[Array, list[Array]]:
            whole = unwrapped(objective.observed(x, objective.likelihood.terms[self.term])[1])
            if isinstance(whole, Histogram):
                totals = [part.sum() for part in whole.parts]
                shapes = [p.ravel() / t for p, t in zip(whole.parts, totals, strict=True)]
                return jnp.stack(totals), shapes
            assert isinstance(whole, Sum)
            shapes = [ravel_pytree(part)[0].astype(x.dtype) for part in whole.components]
            return jnp.stack([amount.mean() for amount in whole.amounts]), shapes

        (amounts, shapes), (slopes, bends) = described(x), derivatives.jacobian(described, x)
        sizes = [
            jnp.max(jnp.nan_to_num(jnp.abs(bend)), axis=0, initial=0)
            / jnp.max(jnp.where(jnp.isfinite(shape), jnp.abs(shape), 0), initial=1e-30)
            for shape, bend in zip(shapes, bends, strict=True)
        ]
        return amounts, slopes, jnp.stack(sizes)
