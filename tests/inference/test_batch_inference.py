"""Restarts, tests and comparisons for each fit of a batch."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmle as jm
from jaxmle.distributions import Poisson

GROUP = np.arange(12) % 2
COUNTS = np.random.default_rng(0).poisson(8 + 2 * GROUP, (30, 12)).astype(float)
COUNTS[4, 0] = np.nan
DATA = {"n": jm.each(COUNTS), "g": GROUP}


def common(n, rate):
    return jm.observe(n, Poisson(rate))


def excess(n, g, base, extra):
    return jm.observe(n, Poisson(base + extra * g))


def two_logs(n, g, first, second):
    return jm.observe(n, Poisson(jnp.exp(jnp.where(g == 0, first, second))))


def exact_statistic(n, g=GROUP):
    parts = n[..., g == 0], n[..., g == 1], n
    first, second, both = (special.xlogy(p.sum(-1), p.mean(-1)) for p in parts)
    return 2 * (first + second - both)


@pytest.fixture(scope="module")
def null():
    return jm.fit_batch(common, DATA, {"rate": 5})


@pytest.fixture(scope="module")
def alternative():
    return jm.fit_batch(excess, DATA, {"base": 5, "extra": 1})


def test_ratios_however_the_null_is_written(null, alternative):
    logs = jm.fit_batch(two_logs, DATA, {"first": 1, "second": 1})
    pairs = (null, alternative), (alternative.refit(fixed={"extra": 0}), alternative), (null, logs)
    for pair in pairs:
        found = jm.likelihood_ratio(*pair)
        assert found.dof == 1
        assert_allclose(found.statistic, exact_statistic(COUNTS), atol=1e-6)
        assert_allclose(found.pvalue, stats.chi2.sf(exact_statistic(COUNTS), 1), atol=1e-4)
        assert "1 could not be tested" in str(found)


def test_each_fit_has_its_own_bound(null):
    lower = np.where(np.arange(30) < 15, 0, -5)
    bounds = {"extra": (jm.each(lower), None)}
    bounded = jm.fit_batch(excess, DATA, {"base": 5, "extra": 1}, bounds=bounds)
    found = jm.likelihood_ratio(null, bounded)
    expected = stats.chi2.sf(found.statistic, 1) / np.where(lower == 0, 2, 1)
    assert_allclose(found.pvalue, expected)
    assert jm.likelihood_ratio(null[2], bounded[2]).pvalue == pytest.approx(found.pvalue[2])


def test_ragged_ratios():
    rows = [COUNTS[i, : 12 - 2 * (i % 2)] for i in range(4)]
    data = {"n": jm.each(rows), "g": jm.each([GROUP[: len(row)] for row in rows])}
    small = jm.fit_batch(common, data, {"rate": 5})
    large = jm.fit_batch(two_logs, data, {"first": 1, "second": 1})
    expected = [exact_statistic(row, GROUP[: len(row)]) for row in rows]
    assert_allclose(jm.likelihood_ratio(small, large).statistic, expected, atol=1e-6)
    assert_allclose(jm.compare(small, large).bic, np.transpose([small.bic, large.bic]))
    assert_allclose(small.restart(2).values["rate"], list(map(np.mean, rows)), rtol=1e-6)


def test_what_is_refused_for_a_batch(null, alternative):
    changed = COUNTS.copy()
    changed[17, 3] += 1
    for call in (jm.likelihood_ratio, jm.compare):
        with pytest.raises(ValueError, match=r"same data.* in fit 17"):
            call(null.refit({"n": changed}), alternative)
        with pytest.raises(ValueError, match="batches of one size"):
            call(null[:5], alternative)
    with pytest.raises(ValueError, match="more free parameters"):
        jm.likelihood_ratio(alternative, null)
    bounded = jm.fit_batch(excess, DATA, {"base": 5, "extra": 1}, bounds={"extra": (0.01, None)})
    with pytest.raises(ValueError, match="not found in the alternative"):
        jm.likelihood_ratio(null, bounded)


def test_a_comparison_of_batches_is_that_of_each_fit(null, alternative):
    table = jm.compare(null, alternative)
    one = jm.compare(null[7], alternative[7])
    assert_allclose(table.to_frame().loc[7], one.to_frame())
    gains = exact_statistic(COUNTS)
    assert_allclose(table.weights[:, 1], special.expit(gains / 2 - 1), atol=1e-6)
    expected = np.where(np.isnan(gains), "", np.where(gains > 2, "excess", "common"))
    assert_allclose(table.best == expected, True)
    assert "1 are left out" in str(table)


def test_empty_batches(null, alternative):
    assert jm.likelihood_ratio(null[:0], alternative[:0]).pvalue.shape == (0,)
    assert jm.compare(null[:0], alternative[:0]).aic.shape == (0, 2)
    assert len(null[:0].restart(3)) == 0


@pytest.mark.parametrize("covariance", ["hessian", "sandwich"])
def test_restart_finds_the_highest_maximum_of_each_fit(covariance):
    x = np.random.default_rng(0).normal([-20, -20, 30, 30, 30], 0.1, (6, 5))
    x[::2] = 10 - x[::2]
    x[3, 0] = np.nan
    options = {"fixed": {"scale": 0.5}, "bounds": {"loc": (-40, 40)}, "covariance": covariance}
    fits = jm.fit_batch(cauchy.logpdf, {"x": jm.each(x)}, {"loc": -19}, **options)
    best, good = fits.restart(12), np.arange(6) != 3
    grid = np.linspace(-40, 40, 80_001)
    peaks = grid[np.log1p((2 * (x[good, :, None] - grid)) ** 2).sum(axis=1).argmin(axis=1)]
    assert best.ok.tolist() == good.tolist()
    assert_allclose(best.values["loc"][good], peaks, atol=1e-3)
    assert_allclose(best.errors["loc"], best.refit().errors["loc"], rtol=1e-3)
    assert (best.values["loc"][::2] == fits.values["loc"][::2]).all()
    assert_allclose(fits[[5, 1]].restart(12).loglik, best.loglik[[5, 1]], rtol=1e-12)


def test_each_fit_has_its_own_message():
    starts = jm.each(np.geomspace(0.01, 100, len(COUNTS)))
    fits = jm.fit_batch(common, DATA, {"rate": starts}, bounds={"rate": (0, 100)})
    assert len(set(fits.message)) > 3
    assert fits.message.tolist() == [fit.message for fit in fits]


def test_intervals_of_a_function_in_a_large_batch():
    n = np.random.default_rng(1).poisson(8, (30_000, 12))
    fits = jm.fit_batch(common, {"n": jm.each(n)}, {"rate": 5})
    assert_allclose(fits.interval(lambda rate: jnp.log(rate)), np.log(fits.interval("rate")), 1e-6)
