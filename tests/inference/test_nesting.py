"""The likelihood-ratio test finds its null whatever the names, and `compare` keeps every fit."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm

RNG = np.random.default_rng(0)
X = np.linspace(0, 1, 30)
DATA = {"x": X, "y": RNG.normal(2 + X)}


def line(x, y, a, b):
    return norm.logpdf(y, a + b * x)


def between(x, y, first, last):
    return norm.logpdf(y, first + (last - first) * x)


@pytest.fixture(scope="module")
def rising():
    return jm.fit(line, DATA, {"a": 0, "b": 1}, bounds={"b": (0, None)})


@pytest.mark.parametrize(
    "null",
    [
        lambda y, c: norm.logpdf(y, c),
        lambda y, c: norm.logpdf(y, c).sum(),
        lambda y, c: norm.logpdf(y, jnp.exp(c)),
        lambda y, c: {"rows": -0.5 * (y - 3 * c) ** 2, "rest": 0 * y - 0.5 * np.log(2 * np.pi)},
    ],
)
def test_a_null_on_a_bound_is_found_under_any_name(null, rising):
    test = jm.likelihood_ratio(jm.fit(null, DATA, {"c": 0}), rising)
    assert_allclose(test.pvalue, stats.norm.sf(rising.values["b"] / rising.errors["b"]), rtol=1e-5)


def test_a_null_that_ties_parameters(rising):
    null = jm.fit(lambda y, first: norm.logpdf(y, first), DATA, {"first": 0})
    test = jm.likelihood_ratio(null, jm.fit(between, DATA, {"first": 0, "last": 0}))
    assert_allclose(test.pvalue, 2 * stats.norm.sf(rising.values["b"] / rising.errors["b"]))


def test_a_null_is_found_inside_a_sum(rising):
    null = jm.fit(lambda y, c: -0.5 * jnp.sum((y - c) ** 2), DATA, {"c": 0})
    ends = jm.fit(
        lambda x, y, u, v: -0.5 * jnp.sum((y - u - (v - u) * x) ** 2), DATA, {"u": 0, "v": 0}
    )
    z = rising.values["b"] / rising.errors["b"]
    assert_allclose(jm.likelihood_ratio(null, ends).pvalue, 2 * stats.norm.sf(z))


def test_a_saturated_alternative_cannot_absorb_a_constant():
    data = {"y": [1.0, 3.0]}
    null = jm.fit(lambda y, c: norm.logpdf(y, c), data, {"c": 0})
    whole = jm.fit(lambda y, m: norm.logpdf(y, m), data, {"m": [0, 0]})
    assert_allclose(jm.likelihood_ratio(null, whole).pvalue, stats.chi2.sf(2, 1))
    bare = jm.fit(lambda y, m: -0.5 * (y - m) ** 2, data, {"m": [0, 0]})
    with pytest.raises(ValueError, match="not found"):
        jm.likelihood_ratio(null, bare)


def test_a_null_at_infinity_is_on_a_bound():
    def counts(x, n, level, scale):
        return n * (level + x / scale) - jnp.exp(level + x / scale)

    data = {"x": X, "n": RNG.poisson(5 * np.exp(X / 2))}
    null = jm.fit(lambda n, level: n * level - jnp.exp(level), data, {"level": 1})
    wide = jm.fit(counts, data, {"level": 1, "scale": 2}, bounds={"scale": (0.1, None)})
    test = jm.likelihood_ratio(null, wide)
    assert_allclose(test.pvalue, stats.chi2.sf(test.statistic, 1) / 2)


@pytest.mark.parametrize(
    "null",
    [
        lambda y, a: norm.logpdf(y, a) - 0.1,
        lambda x, y, a: norm.logpdf(y, a + 0.1 * x**2),
        lambda x, y, a: norm.logpdf(y, a - x),
    ],
    ids=["another constant", "not nested", "beyond the bound"],
)
def test_a_null_outside_the_alternative_is_refused(null, rising):
    with pytest.raises(ValueError, match="not found in the alternative"):
        jm.likelihood_ratio(jm.fit(null, DATA, {"a": 0}), rising)


def test_compare_keeps_a_fit_named_like_another(rising):
    level = rising.refit(fixed={"b": 0})
    table = jm.compare(rising, rising, **{"line (2)": level})
    assert len(set(table.names)) == 3
    assert table.parameters.tolist() == [2, 2, 1]
    assert_allclose(table.bic, [rising.bic, rising.bic, level.bic])
