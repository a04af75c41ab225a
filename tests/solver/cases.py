"""Models that the tests of the solver share."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmle as jm
from jaxmle.distributions import Normal

MIXTURE_BOUNDS = {"w": (0, 1), "s1": (0, None), "s2": (0, None)}


def rng(seed=0):
    return np.random.default_rng(seed)


def failing(status, *arguments, **options):
    with pytest.warns(jm.FitWarning, match=status.name):
        fit = jm.fit(*arguments, **options)
    assert fit.status is status
    assert fit.ok is False
    return fit


def line(t, y, a, b):
    return jm.observe(y, Normal(a + b * t, 0.5))


def bare_line(t, y, a, b):
    return stats.norm.logpdf(y, a + b * t, 0.5)


def mixture(x, w, mu1, mu2, s1, s2):
    return jnp.logaddexp(
        jnp.log(w) + stats.norm.logpdf(x, mu1, s1), jnp.log1p(-w) + stats.norm.logpdf(x, mu2, s2)
    )
