"""Tests of fit: their values, their warnings, and the uniformity of p under a true model."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.demo import CCN_DATA
from jaxmle.distributions import Normal, Poisson

X = np.linspace(-1, 1, 60)


def counts(n, x, rate, slope):
    return jm.observe(n, Poisson(rate * jnp.exp(slope * x)))


def test_ccn():
    fit = jm.fit(counts, {"n": CCN_DATA["n"], "x": np.log(CCN_DATA["S"])}, {"rate": 10, "slope": 1})
    test = fit.goodness_of_fit()
    assert_allclose([test.statistic, test.dof, test.pvalue], [8.268265, 4, 0.082231], atol=1e-6)
    assert "p = 0.0822" in str(fit)
    assert "p = " not in str(fit.refit())


def test_poor_fit_warns_and_each_term_is_reported():
    def model(x, y, z, a):
        return {"good": jm.observe(y, Normal(a, 1)), "bad": jm.observe(z, Normal(a * x, 1))}

    y, z = np.random.default_rng(0).normal(size=(2, 60)) * [[1], [3]]
    with pytest.warns(jm.FitWarning, match="should not be trusted"):
        fit = jm.fit(model, {"x": X, "y": y, "z": z}, {"a": 1})
    test = fit.goodness_of_fit()
    assert fit.ok
    assert test.dof == 119
    assert_allclose(test.terms["good"].statistic, np.sum((y - fit.values["a"]) ** 2))
    assert_allclose(test.terms["good"].dof, 60 - 60 / (60 + X @ X))
    assert test.terms["bad"].pvalue < 1e-20 < 0.05 < test.terms["good"].pvalue


@pytest.mark.parametrize(
    ("bins", "rate"), [(6, 0.8), (6, 20), (60, 0.3), (60, 5), (10_000, 0.3), (10_000, 5)]
)
def test_p_is_uniform(bins, rate):
    x, repeats = np.linspace(-1, 1, bins), 200
    n = np.random.default_rng(bins).poisson(rate * np.exp(0.3 * x), (repeats, bins))
    n = n[n.sum(axis=1) > 2]
    fits = jm.fit_batch(counts, {"n": jm.each(n), "x": x}, {"rate": rate, "slope": 0})
    pvalues = fits[fits.ok].goodness_of_fit(toys=200 if bins < 100 and rate < 20 else None).pvalue
    assert stats.kstest(pvalues, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("rate", [0.3, 20])
def test_p_is_uniform_over_very_many_bins(rate):
    x, rng = np.linspace(-1, 1, 10**5), np.random.default_rng(0)
    n = rng.poisson(rate, (60, len(x)))
    fits = jm.fit_batch(counts, {"n": jm.each(n), "x": x}, {"rate": rate, "slope": 0})
    assert stats.kstest(fits.goodness_of_fit().pvalue, "uniform").pvalue > 1e-3


def test_false_alarms_are_rare(recwarn):
    rng = np.random.default_rng(0)
    for rate in np.tile([0.5, 5, 20], 1000):
        jm.fit(counts, {"n": rng.poisson(rate, 60), "x": X}, {"rate": rate, "slope": 0})
    assert len(recwarn) < 0.003 * 3000


def test_fitted_noise_level_is_calibrated_by_simulation_and_sees_a_wrong_curve():
    def model(x, y, a, b, sigma):
        return jm.observe(y, Normal(a + b * x, sigma))

    noise = np.random.default_rng(0).normal(size=(60, 60))
    fits = jm.fit_batch(model, {"x": X, "y": jm.each(3 * X + noise)}, {"a": 0, "b": 0, "sigma": 1})
    assert stats.kstest(fits.goodness_of_fit(toys=200).pvalue, "uniform").pvalue > 1e-3
    bent = fits[0].refit({"y": 3 * X + 4 * X**2 + noise[0]}).goodness_of_fit(toys=200)
    assert bent.pvalue < 0.02
    assert "simulation" in str(bent)


def test_ragged_batch_is_tested_like_its_fits():
    n = np.random.default_rng(0).poisson(0.7, 60)
    data = {"n": jm.each([n, n[:6] + 1]), "x": jm.each([X, np.linspace(-1, 1, 6)])}
    fits = jm.fit_batch(counts, data, {"rate": 1, "slope": 0})
    test = fits.goodness_of_fit(toys=200)
    assert test.dof.tolist() == [58, 4]
    assert test.pvalue[0] == fits[0].goodness_of_fit(toys=200).pvalue


def test_bare_log_density():
    x = np.random.default_rng(0).normal(size=200)
    fit = jm.fit(norm.logpdf, {"x": x}, {"loc": 0})
    assert "mismatch" not in str(fit)
    assert "mismatch" in str(fit.refit({"x": 3 * x}))
    with pytest.raises(ValueError, match=r"jm\.observe"):
        fit.goodness_of_fit()
