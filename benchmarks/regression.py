"""Models with many parameters."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxmle as jm
from benchmarks.timing import Row, agree, warm
from jaxmle.distributions import Bernoulli


def logistic(design: Any, y: Any, beta: Any) -> Any:
    eta = design @ beta
    return y * eta - jnp.logaddexp(0, eta)


def observed(design: Any, y: Any, beta: Any) -> Any:
    return jm.observe(y, Bernoulli(logits=design @ beta))


def run() -> Iterator[Row]:
    from statsmodels.api import Logit

    rng = np.random.default_rng(0)
    design = rng.normal(size=(200_000, 50))
    y = 1.0 * (rng.logistic(size=len(design)) < design @ rng.normal(0, 0.3, 50))

    def their_fit() -> Any:
        fit = Logit(y, design, check_rank=False).fit(method="newton", disp=False)
        return fit.params, fit.bse

    theirs, (values, errors) = warm(their_fit)
    data, start = {"design": design, "y": y}, {"beta": np.zeros(50)}
    for name, model in ("Logistic regression, 2·10⁵ × 50", logistic), ("As `Bernoulli`", observed):
        ours, fit = warm(lambda model=model: jm.fit(model, data, start))
        agree([fit.values["beta"], fit.errors["beta"]], [values, errors], errors, 1e-4)
        yield Row(name, ours, "statsmodels `Logit`", theirs)
