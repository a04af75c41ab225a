"""Likelihood ratios and limits under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64():
        yield


def test_ratios_and_their_derivatives_have_the_closed_form():
    def shifted(x, mean):
        return jm.observe(x, Normal(mean, 1))

    def test(x):
        fit = jm.fit(shifted, {"x": x}, {"mean": 1}, bounds={"mean": (0, None)})
        found = jm.likelihood_ratio(fit.refit(fixed={"mean": 0}), fit)
        return found.significance, found

    x = np.random.default_rng(0).normal(size=(3, 9)) + np.array([[1], [-2], [np.nan]])
    slopes, found = jax.jit(jax.vmap(jax.grad(test, has_aux=True)))(x)
    z = np.maximum(3 * x.mean(axis=1), 0)
    assert_allclose([found.statistic, found.pvalue], [z**2, stats.norm.sf(z)], atol=1e-9)
    assert_allclose(slopes, np.outer([1 / 3, 0, 0], np.ones(9)), atol=1e-9)
    assert "3 likelihood ratios" in str(found)


def counting(n, control, signal, strength, background):
    return {
        "signal region": jm.observe(n, Poisson(signal * strength + background)),
        "control region": jm.observe(control, Poisson(4 * background)),
    }


def limit(numbers):
    data = dict(zip(("n", "control", "signal"), numbers, strict=True))
    return jm.fit(counting, data, {"strength": 1, "background": 40}).upper_limit("strength")


def test_limits_and_their_derivatives_equal_those_of_plain_calls():
    def both(numbers):
        found = limit(numbers)
        return jnp.stack([found.observed, found.expected[2]]), found

    cases = np.array([[53.0, 200, 10], [38, 200, 10], [90, 200, 1e-3], [np.nan, 200, 10]])
    slopes, found = jax.jit(jax.vmap(jax.jacrev(both, has_aux=True)))(cases)
    for i, case in enumerate(cases[:3]):
        plain = limit(case)
        assert_allclose(found.observed[i], plain.observed, rtol=1e-5)
        assert_allclose(found.expected[i], plain.expected, rtol=1e-5)
        # A limit on the strength is in inverse proportion to the signal.
        assert_allclose(slopes[i, :, 2] * case[2], [-plain.observed, -plain.expected[2]], 1e-5)
        step = np.array([0.1, 0.2, 0])
        up, down = limit(case + step), limit(case - step)
        changes = up.observed - down.observed, up.expected[2] - down.expected[2]
        assert_allclose(2 * slopes[i] @ step, changes, rtol=2e-3)
    assert np.isnan(found.observed[3])
    assert not slopes[3].any()
    with pytest.raises(ValueError, match="only its numbers"):
        found.plot()


def test_toys_are_refused():
    def by_toys(n):
        fit = jm.fit(lambda n, s: jm.observe(n, Poisson(s + 5)), {"n": n}, {"s": 1})
        return fit.upper_limit("s", toys=100)

    with pytest.raises(TypeError, match="cannot draw toys"):
        jax.eval_shape(by_toys, 6.0)
