"""Tests of fit: their values, their warnings, and the uniformity of p under a true model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.demo import CCN_DATA
from jaxmle.distributions import Bernoulli, Binomial, Multinomial, Normal, Poisson
from jaxmle.inference import deviance, goodness, residuals, toy_test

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


def assert_uniform(pvalues, alpha=0.05):
    """Over the whole range, and in the tail, where it matters."""
    assert stats.kstest(pvalues, "uniform").pvalue > 1e-3
    assert stats.binomtest(int(np.sum(pvalues < alpha)), len(pvalues), alpha).pvalue > 1e-3


def batch_of_counts(bins, rate, repeats):
    x = np.linspace(-1, 1, bins)
    n = np.random.default_rng(bins).poisson(rate * np.exp(0.3 * x), (repeats, bins))
    fits = jm.fit_batch(counts, {"n": jm.each(n), "x": x}, {"rate": rate, "slope": 0})
    return fits[fits.ok]


@pytest.mark.parametrize(
    ("bins", "rate", "repeats", "method"),
    [
        (60, 200, 3000, "against χ²"),
        (60, 5, 3000, "moments"),
        (60, 0.9, 3000, "moments"),
        (60, 0.2, 200, "simulation"),
        (10**5, 0.3, 20, "moments"),
        (10**5, 20, 20, "moments"),
    ],
)
def test_p_is_uniform(bins, rate, repeats, method):
    test = batch_of_counts(bins, rate, repeats).goodness_of_fit()
    assert method in test.method[0]
    assert_uniform(test.pvalue)


def test_p_of_a_fit_is_the_same_in_any_batch():
    fits = batch_of_counts(60, 0.2, 12)
    pvalues = fits.goodness_of_fit().pvalue
    assert fits[5:2:-1].goodness_of_fit().pvalue.tolist() == pvalues[5:2:-1].tolist()
    assert fits[4].goodness_of_fit().pvalue == pvalues[4]
    assert fits[4].goodness_of_fit(seed=1).pvalue != pvalues[4]


def test_p_of_each_term_is_uniform_though_a_constraint_is_mostly_fitted():
    def model(n, x, known, rate, slope):
        return {"n": counts(n, x, rate, slope), "known": jm.observe(known, Normal(slope, 0.03))}

    rng = np.random.default_rng(0)
    n, known = rng.poisson(3, (2000, 60)), rng.normal(0, 0.03, 2000)
    data = {"n": jm.each(n), "x": X, "known": jm.each(known)}
    test = jm.fit_batch(model, data, {"rate": 3, "slope": 0}).goodness_of_fit()
    assert test.terms["known"].dof.max() < 0.1
    for part in (test, *test.terms.values()):
        assert_uniform(part.pvalue)


def test_p_is_uniform_with_a_fixed_total():
    def model(n, slope):
        return jm.observe(n, Multinomial(90, logits=slope * X))

    n = np.random.default_rng(0).multinomial(90, np.full(60, 1 / 60), 2000)
    test = jm.fit_batch(model, {"n": jm.each(n)}, {"slope": 0}).goodness_of_fit()
    assert set(test.dof) == {58}
    assert_uniform(test.pvalue)


def test_p_is_uniform_for_single_trials():
    def model(y, x, a, b):
        return jm.observe(y, Bernoulli(logits=a + b * x))

    y = np.random.default_rng(0).random((100, 60)) < 1 / (1 + np.exp(-X))
    fits = jm.fit_batch(model, {"y": jm.each(y), "x": X}, {"a": 0, "b": 0})
    assert_uniform(fits.goodness_of_fit(toys=99).pvalue)


def test_false_alarms_are_rare(recwarn):
    rng = np.random.default_rng(0)
    for rate in np.tile([0.15, 0.5, 5, 20], 100):
        jm.fit(counts, {"n": rng.poisson(rate, 60), "x": X}, {"rate": rate, "slope": 0})
    assert len(recwarn) <= 3  # 0.44 are expected at most


def test_gross_misfit_of_low_counts_warns():
    n = np.where(np.arange(60) == 30, 14, 0)
    with pytest.warns(jm.FitWarning, match="simulation of 19.. toys.* should not be trusted"):
        jm.fit(counts, {"n": n, "x": X}, {"rate": 0.2, "slope": 0})


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_errors_that_are_far_too_large_warn_unless_there_is_no_noise(unit):
    def model(x, y, a, b):
        return jm.observe(y, Normal(a + b * x))

    y, start = unit * (1 + 2 * X), {"a": 0, "b": unit}
    with pytest.warns(jm.FitWarning, match="far too small"):
        jm.fit(model, {"x": X, "y": np.random.default_rng(0).normal(y, 0.3 * unit)}, start)
    assert "too small" not in str(jm.fit(model, {"x": X, "y": 1 + 2 * X}, start))


def test_counts_that_scatter_far_too_little_warn():
    with pytest.warns(jm.FitWarning, match="far too small"):
        jm.fit(counts, {"n": 4 + np.arange(60) % 2, "x": X}, {"rate": 4, "slope": 0})


def test_fitted_noise_level_is_calibrated_by_simulation_and_sees_a_wrong_curve():
    def model(x, y, a, b, sigma):
        return jm.observe(y, Normal(a + b * x, sigma))

    noise = np.random.default_rng(0).normal(size=(60, 60))
    fits = jm.fit_batch(model, {"x": X, "y": jm.each(3 * X + noise)}, {"a": 0, "b": 0, "sigma": 1})
    assert_uniform(fits.goodness_of_fit(toys=99).pvalue)
    bent = fits[:1].refit({"y": [3 * X + 4 * X**2 + noise[0]]}).goodness_of_fit(toys=99)
    assert bent.pvalue[0] <= 0.02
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


def test_scores_of_repeated_rows_are_those_of_the_rows_repeated():
    x, n = 3 * np.random.default_rng(0).normal(size=100), np.arange(100) % 4
    short = jm.fit(norm.logpdf, {"x": x}, {"loc": 0}, frequencies=n)
    assert f"scatter {np.repeat(x, n).std():.2g} times" in str(short)


def many_counts(rate, rng, spread=0.0):
    """Their means scatter about the model with a relative `spread`."""
    x = np.linspace(-1, 1, 60_000)
    n = rng.poisson(rate * np.exp(x + spread * rng.normal(size=len(x))))
    return jm.fit(counts, {"n": n, "x": x}, {"rate": rate, "slope": 0})


@pytest.mark.parametrize("rate", [0.4, 3, 100])
def test_the_bound_that_spares_a_large_fit_its_derivatives_holds(rate):
    fit = many_counts(rate, np.random.default_rng(1))
    test, top = fit.goodness_of_fit(), fit._record.solution.as_batch()
    assert "p > 0.001" in str(fit)
    cells = residuals.cells_at(fit._source, top.x)
    (bound,) = deviance.most_pull(cells, np.array([test.statistic]), np.array([test.dof]))
    pull = abs(stats.norm.isf(test.pvalue))
    assert pull < bound < 1.6 * pull + 0.3


def test_a_large_fit_of_counts_that_scatter_a_little_too_much_warns():
    with pytest.warns(jm.FitWarning, match="own moments.* should not be trusted"):
        fit = many_counts(3, np.random.default_rng(1), spread=0.1)
    assert f"p = {fit.goodness_of_fit().pvalue:.3g}" in str(fit)


@pytest.mark.parametrize("trials", [1, 20])
def test_many_rows_of_few_trials_get_no_derivatives_that_could_not_give_p(trials, monkeypatch):
    x = np.linspace(-1, 1, 30_000)
    y = np.random.default_rng(0).binomial(trials, stats.norm.cdf(x))

    def probit(y, x, a, b):
        return jm.observe(y, Binomial(trials, norm.cdf(a + b * x)))

    def fitted():
        return str(jm.fit(probit, {"y": y, "x": x}, {"a": 0.1, "b": 0.5}))

    with monkeypatch.context() as patch:
        patch.setattr(goodness, "MOST_INSTANT", np.inf)
        with_derivatives = fitted()
    monkeypatch.delattr(residuals, "fitted_directions")
    assert fitted() == with_derivatives


@pytest.mark.parametrize("repeated", [False, True])
def test_anderson_darling_is_scipys(repeated):
    y = np.random.default_rng(0).normal(size=40)
    times = 1 + repeated * (np.arange(40) % 3)
    rows = np.repeat(y, times)
    z = (y - rows.mean()) / rows.std(ddof=1)
    with jax.enable_x64():
        tails = jnp.array([stats.norm.logcdf(z), stats.norm.logsf(z)])
        found = toy_test._anderson_darling(*tails, jnp.array(1.0 * times if repeated else 1.0))
    assert_allclose(found, stats.anderson(rows, method="interpolate").statistic, rtol=1e-10)
