"""Derived quantities, likelihood ratios and comparisons."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.demo import CCN_DATA, ccn
from jaxmle.distributions import Normal

X = np.linspace(0, 10, 40)
Y = np.random.default_rng(3).normal(1 + 0.06 * X, 0.5)


def test_propagate(ccn_fit):
    (C, k), S = ccn_fit.values.values(), np.array([0.5, 2])
    derived = ccn_fit.propagate(lambda C, k: C * S**k)
    slopes = np.column_stack([S**k, C * S**k * np.log(S)])
    assert_allclose(derived.value, C * S**k)
    assert_allclose(derived.covariance, slopes @ ccn_fit.covariance @ slopes.T)
    assert_allclose(derived.error**2, np.diag(derived.covariance))
    assert str(ccn_fit.propagate(lambda k: k)) == "0.89 ± 0.20"


def test_interval_of_a_function_is_that_of_the_reparametrised_model(ccn_fit):
    direct = jm.fit(lambda n, S, N, k: ccn(n, S, N / 0.5**k, k), CCN_DATA, {"N": 100, "k": 1})
    assert_allclose(
        ccn_fit.interval(lambda C, k: C * 0.5**k, cl=0.95), direct.interval("N", cl=0.95), rtol=1e-5
    )


def line(x, y, a, b):
    return jm.observe(y, Normal(a + b * x, 0.5))


def level(y, a):
    return jm.observe(y, Normal(a, 0.5))


def test_likelihood_ratio_and_comparison():
    data = {"x": X, "y": Y}
    null, free = jm.fit(level, data, {"a": 0}), jm.fit(line, data, {"a": 0, "b": 0})
    z = free.values["b"] / free.errors["b"]
    test = jm.likelihood_ratio(null, free)
    assert_allclose(
        [test.statistic, test.dof, test.pvalue, test.significance],
        [z**2, 1, 2 * stats.norm.sf(z), z],
    )

    bounded = jm.fit(line, data, {"a": 0, "b": 1}, bounds={"b": (0, None)})
    for small in (null, bounded.refit(fixed={"b": 0})):
        assert_allclose(jm.likelihood_ratio(small, bounded).pvalue, stats.norm.sf(z))

    table = jm.compare(null, free)
    assert table.names == ("level", "line")
    assert_allclose(table.aicc - table.aic, [4 / 38, 12 / 37])
    assert_allclose(table.weights[1] / table.weights[0], np.exp(z**2 / 2 - 1))
    assert list(table.to_frame().index) == ["level", "line"]

    with pytest.raises(ValueError, match="same data"):
        jm.likelihood_ratio(null.refit({"y": Y + 1}), free)
    with pytest.raises(ValueError, match="null first"):
        jm.likelihood_ratio(free, null)
    with pytest.warns(jm.FitWarning):
        unfinished = jm.fit(line, data, {"a": 0, "b": 0}, max_steps=0)
    with pytest.raises(ValueError, match="not ok"):
        jm.likelihood_ratio(null, unfinished)


def test_look_elsewhere_effect():
    def bump(x, y, height, place):
        return jm.observe(y, Normal(height * jnp.exp(-0.5 * ((x - place) / 0.4) ** 2), 1))

    rng = np.random.default_rng(0)
    y = rng.normal(1.9 * np.exp(-0.5 * ((X - 6) / 0.4) ** 2))
    fit = jm.fit(
        bump,
        {"x": X, "y": y},
        {"height": 1, "place": 6},
        bounds={"height": (0, None), "place": (0, 10)},
    )
    test = jm.likelihood_ratio(fit.refit(fixed={"height": 0, "place": 5}), fit)
    shapes = np.exp(-0.5 * ((X - np.linspace(0, 10, 500)[:, None]) / 0.4) ** 2)
    best = (
        rng.normal(size=(20_000, 40)) @ (shapes / np.linalg.norm(shapes, axis=1)[:, None]).T
    ).max(axis=1)
    expected = np.mean(best**2 > test.statistic)
    assert expected > 3 * stats.chi2.sf(test.statistic, 1)
    assert abs(test.pvalue - expected) < 4 * np.sqrt(expected / 2000)
    assert "place" in str(test)
