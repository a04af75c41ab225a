"""Only the right functions are replaced, and their results stay the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import special as reference
from scipy.stats import gumbel_r

import jaxmle as jm

X, Y = np.random.default_rng(0).uniform(0.5, 3, (2, 3, 3))


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "betaln"])
@pytest.mark.parametrize(
    ("x", "y", "axes", "paired"),
    [
        (X, Y[0], 0, Y[0][:, None]),
        (X[:2], Y[0, :2], 0, Y[0, :2, None]),
        (X, Y, (0, 1), Y.T),
        (X, Y[0], (0, None), Y[0]),
    ],
)
def test_under_the_models_own_vmap(name, x, y, axes, paired):
    def model(x, y, a):
        return jax.vmap(getattr(special, name), axes)(x, a * y)

    found = jm.log_likelihood(model, {"x": x, "y": y})({"a": 2.0})
    assert_allclose(found, getattr(reference, name)(x, 2 * paired).sum(), rtol=1e-12)


def test_a_search_in_a_table_is_not_taken_for_xlogy():
    x, knots = np.linspace(0, 1, 50), np.array([0, 0.3, 1])
    basis = np.transpose([np.interp(x, knots, unit) for unit in np.eye(3)])
    y = np.sin(5 * x)
    fit = jm.fit(
        lambda x, y, p: -((y - jnp.interp(x, knots, p)) ** 2), {"x": x, "y": y}, {"p": knots}
    )
    assert_allclose(fit.values["p"], np.linalg.lstsq(basis, y)[0], rtol=1e-9)


def test_xlogy_of_an_integer_can_be_checked():
    """JAX's Gumbel density holds one, and another number of rows calls for the check."""
    x = np.random.default_rng(0).gumbel(size=200)
    fit = jm.fit(stats.gumbel_r.logpdf, {"x": x}, {"loc": 0, "scale": 2}).refit({"x": x[:190]})
    assert_allclose(list(fit.values.values()), gumbel_r.fit(x[:190]), rtol=1e-7)


def test_only_a_sum_that_can_be_zero_is_guarded():
    x = np.array([0.0, 1, 2, 3])
    for offset, is_guarded in (1.0, False), (0.0, True):

        def model(x, y, k, offset=offset):
            return -((y - jnp.sqrt(offset + (k * x) ** 2)) ** 2)

        fit = jm.fit(model, {"x": x, "y": np.sqrt(offset + 4 * x**2)}, {"k": 1})
        assert_allclose(fit.values["k"], 2, rtol=1e-8)
        assert bool(fit._source.likelihood.program.replaced) == is_guarded
