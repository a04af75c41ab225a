import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm

X = np.array([2.1, 3.7, 1.2, 5.0, 4.4, 2.9])


@pytest.fixture(scope="module")
def fit():
    return jm.fit(norm.logpdf, {"x": X}, {"loc": 0, "scale": 1})


def half_width(x, sigma):
    return x.std(axis=-1) * np.sqrt(np.expm1(sigma**2 / x.shape[-1]))


@pytest.mark.parametrize("sigma", [0.01, 1, 3, 8])
def test_mean_with_the_width_maximised_out(fit, sigma):
    half = half_width(X, sigma)
    assert_allclose(np.subtract(fit.interval("loc", sigma), X.mean()), [-half, half], rtol=1e-6)


def test_confidence_level(fit):
    assert_allclose(fit.interval("scale", cl=0.9), fit.interval("scale", stats.norm.ppf(0.95)))


def test_bound_comes_first():
    fit = jm.fit(norm.logpdf, {"x": X}, {"loc": 4, "scale": 1}, bounds={"loc": (3, None)})
    assert fit.interval("loc") == (3, pytest.approx(X.mean() + half_width(X, 1)))


def test_array_parameter_is_spelt_out():
    fit = jm.fit(norm.logpdf, {"x": X[:2]}, {"loc": [0, 0]})
    assert fit.intervals("loc") == {
        "loc[0]": pytest.approx((1.1, 3.1)),
        "loc[1]": pytest.approx((2.7, 4.7)),
    }
    with pytest.raises(ValueError, match=r"name one, such as 'loc\[0\]'"):
        fit.interval("loc")


def test_intervals_of_a_batch():
    x = np.random.default_rng(0).normal(size=(30, 6))
    x[4] = np.nan
    fits = jm.fit_batch(norm.logpdf, {"x": jm.each(x)}, {"loc": 0, "scale": 1})
    half = half_width(x, 2)
    assert_allclose(fits.interval("loc", 2), [x.mean(1) - half, x.mean(1) + half], atol=1e-6)
    assert_allclose(fits[7].interval("scale"), np.array(fits.intervals()["scale"])[:, 7], rtol=1e-6)


def test_profile(fit):
    profile = fit.profile("loc")
    expected = -3 * np.log1p((profile.values - X.mean()) ** 2 / X.var())
    assert_allclose(profile.delta_w, expected, atol=1e-6)
    assert max(profile.delta_w[[0, -1]]) < -2


@pytest.mark.parametrize(
    ("ask", "match"),
    [
        (lambda fit: fit.interval("lock"), "Did you mean 'loc'"),
        (lambda fit: fit.interval("loc", cl=95), "`cl` is a probability"),
        (lambda fit: fit.interval("loc", -1), "`sigma` must be"),
        (lambda fit: fit.interval("loc", 1, cl=0.9), "not both"),
        (lambda fit: fit.refit(fixed={"loc": 3}).interval("loc"), "'loc' is fixed"),
        (lambda fit: fit.profile("loc", size=10**9), "`size` must be"),
    ],
)
def test_bad_questions(fit, ask, match):
    with pytest.raises(ValueError, match=match):
        ask(fit)


def test_no_interval_without_a_maximum():
    with pytest.warns(jm.FitWarning):
        fit = jm.fit(norm.logpdf, {"x": X}, {"loc": 100, "scale": 1}, max_steps=1)
    with pytest.raises(ValueError, match="has not reached one"):
        fit.interval("loc")
