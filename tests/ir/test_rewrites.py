"""A replaced function pairs the axes of its arguments as the original did."""

import jax
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose
from scipy import special as reference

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
