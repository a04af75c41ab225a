"""A `while_loop` carries jets in its state, and is cut into blocks only if its rows stop apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle as jm
from jaxmle.engine import compile as policy
from tests.ir.test_many_models import by_jets

X = np.linspace(0.1, 3, 13_001)


def halved(x, p):
    """Rows take different numbers of steps, and each step changes the result."""
    step = lambda s: (jnp.sin(s[0] * p[1]) * s[0] / 2, s[1] + 1)  # noqa: E731
    end, count = lax.while_loop(lambda s: jnp.max(abs(s[0])) > 0.2, step, (x * p[0], 0))
    return jnp.exp(end * p[2]) * count


def counted(x, p):
    step = lambda s: (s[0] + p[1], jnp.cos(s[1] * s[0]))  # noqa: E731
    return lax.while_loop(lambda s: s[0] < 3, step, (p[0], x * p[2]))[1]


# Each has whether its rows may go in blocks.
MODELS = {
    "each row": (lambda x, p: jax.vmap(halved, (0, None))(x, p), True),
    "all rows": (halved, False),
    "one number": (lambda x, p: jnp.cos(x * halved(2.0, p)), True),
    "a shared counter": (counted, True),
}


@pytest.mark.parametrize("name", MODELS)
def test_derivatives_are_those_of_forward_mode(name):
    (density, has_blocks), p = MODELS[name], np.array([1.3, 0.7, 0.8])
    plan, expand = by_jets(density, {"x": X}, p)
    assert plan.has_blocks == has_blocks
    with jax.enable_x64():
        value, score, curvature = jax.jit(expand)(p)
        slope = jax.jacfwd(total := lambda p: density(X, p).sum())
        expected = jax.jit(lambda p: (total(p), slope(p), jax.jacfwd(slope)(p)))(p)
    for found, known in zip((value, score, -curvature), expected, strict=True):
        assert_allclose(found, known, rtol=1e-10)


def anomaly(mean, e):
    def miss(angle):
        return angle - e * jnp.sin(angle) - mean

    def newton(angle):
        return angle - miss(angle) / (1 - e * jnp.cos(angle))

    return lax.while_loop(lambda angle: abs(miss(angle)) > 1e-13, newton, mean)


def orbit(x, y, e):
    return -((y - jnp.vectorize(anomaly)(x, e)) ** 2) / 2


@pytest.mark.parametrize("path", ["single", "batch", "grad"])
def test_keplers_equation(path, monkeypatch):
    monkeypatch.setattr(policy, "HEAVY_SECONDS", 0)
    x, truth = X[::100], 0.4
    y = optimize.newton(lambda angle: angle - truth * np.sin(angle) - x, x, tol=1e-14)
    slopes = np.sin(y) / (1 - truth * np.cos(y))
    if path == "grad":
        with jax.enable_x64():
            found = jax.grad(lambda y: jm.fit(orbit, {"x": x, "y": y}, {"e": 0.3}).values["e"])(y)
        return assert_allclose(found, slopes / (slopes @ slopes), rtol=1e-6)
    if path == "batch":
        fit = jm.fit_batch(orbit, {"x": x, "y": jm.each([y] * 3)}, {"e": 0.3})
    else:
        fit = jm.fit(orbit, {"x": x, "y": y}, {"e": 0.3})
    assert fit._source.executables.verified
    assert fit._source.executables.fastest.jets
    assert_allclose(fit.values["e"], truth, rtol=1e-8)
    assert_allclose(fit.errors["e"], (slopes @ slopes) ** -0.5, rtol=1e-6)
