"""Toys, the bootstrap and the corrections for small samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Exponential, Normal, Poisson

X, TOYS = np.array([0.3, 1.9, 1.1, 3.2, 0.6]), 4000


def normal(x, mean, variance):
    return jm.observe(x, Normal(mean, jnp.sqrt(variance)))


@pytest.fixture(scope="module")
def fit():
    return jm.fit(normal, {"x": X}, {"mean": 0, "variance": 1})


def test_bias_of_a_normal_variance(fit):
    toys = fit.toys(TOYS, truth={"variance": 2})
    assert toys.failed == 0
    assert_allclose(toys.bias["variance"], -2 / 5, atol=4 * np.sqrt(1.28 / TOYS))
    assert_allclose(toys.variance["mean"], 2 / 5, rtol=4 * np.sqrt(2 / TOYS))
    assert_allclose(
        toys.mse["variance"], toys.variance["variance"] + toys.bias["variance"] ** 2, rtol=1e-3
    )
    assert_allclose(list(toys.bound.values()), [2 / 5, 8 / 5])
    assert_allclose(
        toys.coverage["mean"], 1 - 2 * stats.t.sf(np.sqrt(4 / 5), 4), atol=4 * 0.5 / np.sqrt(TOYS)
    )
    few = fit.toys(10, truth={"variance": 2})
    assert_allclose(few.pulls["mean"], toys.pulls["mean"][:10], rtol=1e-12)
    assert "Cramér-Rao" in str(toys)
    assert len(toys.plot().axes) == 4


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.normal(key, (5,)),
        lambda key: np.random.default_rng(jax.random.key_data(key).tolist()).normal(size=5),
    ],
    ids=["jax", "numpy"],
)
def test_bare_density_needs_simulate(draw):
    fit = jm.fit(norm.logpdf, {"x": X}, {"loc": 0})
    with pytest.raises(ValueError, match="simulate="):
        fit.toys(10)
    toys = fit.toys(400, simulate=lambda key, values: {"x": values["loc"] + draw(key)})
    assert_allclose(toys.variance["loc"], 1 / 5, rtol=4 * np.sqrt(2 / 400))
    assert_allclose(toys.bound["loc"], 1 / 5)


def test_simulated_samples_may_differ_in_size():
    def simulate(key, values):
        rng = np.random.default_rng(jax.random.key_data(key).tolist())
        return {"x": rng.normal(values["loc"], size=rng.choice([2, 8]))}

    toys = jm.fit(norm.logpdf, {"x": X}, {"loc": 0}).toys(400, simulate=simulate)
    assert_allclose(np.unique(np.round(toys.fits.errors["loc"] ** -2)), [2, 8])
    assert_allclose(np.var(toys.pulls["loc"]), 1, atol=4 * np.sqrt(2 / 400))


def test_autoregression_needs_simulate():
    fit = jm.fit(lambda x, a: jm.observe(x[1:], Normal(a * x[:-1], 2)), {"x": X}, {"a": 0})
    with pytest.raises(ValueError, match="autoregression"):
        fit.toys(10)


def test_failed_toys_are_counted():
    fit = jm.fit(lambda n, a: jm.observe(n, Poisson(jnp.exp(a))), {"n": [1, 1]}, {"a": 0})
    with pytest.warns(jm.FitWarning, match="NO_MAXIMUM"):
        toys = fit.toys(200)
    assert_allclose(toys.failed / 200, np.exp(-2), atol=0.08)


def test_constraints_keep_their_information():
    def model(y, mu, b):
        return {"rows": jm.observe(y, Normal(mu + b, 1)), "constraint": jm.observe(0, Normal(b, 1))}

    y = np.random.default_rng(0).normal(size=50)
    fit = jm.fit(model, {"y": y}, {"mu": 0, "b": 0}, covariance="sandwich")
    assert_allclose(fit.errors["mu"], np.sqrt(1 + y.var() / 50))
    for study in (fit.toys(2000), fit.bootstrap(2000)):
        assert_allclose(study.variance["mu"], 1.02, rtol=4 * np.sqrt(2 / 2000))


def test_bootstrap_of_a_bare_mean():
    x = np.random.default_rng(0).exponential(3, 40)
    study = jm.fit(norm.logpdf, {"x": x}, {"loc": 0}).bootstrap(TOYS)
    assert_allclose(study.variance["loc"], x.var() / 40, rtol=5 * np.sqrt(2 / TOYS))
    assert "resamples" in str(study)


def test_bias_correction(fit):
    assert_allclose(list(fit.bias_corrected().values.values()), [X.mean(), X.var() * 6 / 5])
    rate = jm.fit(lambda x, rate: jm.observe(x, Exponential(1 / rate)), {"x": X}, {"rate": 1})
    assert_allclose(rate.bias_corrected().values["rate"], 4 / 5 / X.mean(), rtol=1e-9)
    count = jm.fit(lambda n, a: jm.observe(n, Poisson(jnp.exp(a))), {"n": [3, 5]}, {"a": 0})
    assert_allclose(count.bias_corrected().values["a"], np.log(4) + 1 / 16)


def test_calibrated_interval_of_five_values_covers(fit):
    def coverage(ends):
        return 1 - 2 * stats.t.sf(np.diff(ends)[0] / 2 / stats.sem(X), 4)

    assert_allclose(coverage(fit.interval("mean", cl=0.95)), 0.902, atol=0.002)
    assert_allclose(coverage(fit.interval("mean", cl=0.95, calibrate=TOYS)), 0.95, atol=0.01)


def test_toys_follow_the_arrays_that_each_fit_closed_over():
    """The two fits share their programs, and the second finds the first one's toys traced."""

    def variance_of_toys(sigma):
        def model(x, mean):
            return jm.observe(x, jm.distributions.Normal(mean, sigma))

        return jm.fit(model, {"x": np.linspace(-1, 1, 4)}, {"mean": 0}).toys(200).variance["mean"]

    narrow, wide, again = (variance_of_toys(np.full(4, sigma)) for sigma in (1.0, 3.0, 1.0))
    assert_allclose(narrow, 1 / 4, rtol=4 * np.sqrt(2 / 200))
    assert_allclose([wide, again], [9 * narrow, narrow], rtol=1e-9)


def test_toys_follow_a_new_fixed_value():
    def model(x, mean, sigma):
        return jm.observe(x, jm.distributions.Normal(mean, sigma))

    fit = jm.fit(model, {"x": np.linspace(-1, 1, 4)}, {"mean": 0}, fixed={"sigma": 1})
    narrow, wide = (f.toys(50).variance["mean"] for f in (fit, fit.refit(fixed={"sigma": 3})))
    assert_allclose(wide, 9 * narrow, rtol=1e-9)
