"""The sandwich covariance, weights and frequencies."""

import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Normal

RNG = np.random.default_rng(0)
X = RNG.normal(size=80)
DATA = {"x": X, "y": 1 + X + RNG.normal(size=80) * (0.5 + np.abs(X))}
WEIGHTS, START = RNG.uniform(-0.2, 2, 80), {"a": 0, "b": 0}


def line(x, y, a, b):
    return jm.observe(y, Normal(a + b * x, 1.4))


def test_sandwich_is_hc0():
    fit = jm.fit(line, DATA, START, covariance="sandwich")
    assert_allclose(fit.covariance, sm.OLS(DATA["y"], sm.add_constant(X)).fit().cov_HC0)
    assert "sandwich" in str(fit)


@pytest.mark.parametrize("covariance", ["hessian", "sandwich"])
def test_frequencies_equal_repeated_rows(covariance):
    times = np.random.default_rng(1).integers(0, 3, 80)
    fit = jm.fit(line, DATA, START, frequencies=times, covariance=covariance)
    long = jm.fit(
        line, {name: np.repeat(v, times) for name, v in DATA.items()}, START, covariance=covariance
    )
    assert_allclose(
        [*fit.covariance.flat, fit.loglik, fit.bic], [*long.covariance.flat, long.loglik, long.bic]
    )
    assert_allclose(fit.goodness_of_fit().pvalue, long.goodness_of_fit().pvalue)


@pytest.mark.parametrize("unit", [1, 1e-12, 1e9])
def test_weights_give_corrected_errors_in_any_unit(unit):
    fit = jm.fit(line, DATA, START, weights=unit * WEIGHTS)
    design = sm.add_constant(X)
    bread = np.linalg.inv(design.T * WEIGHTS @ design)
    best = bread @ (design.T * WEIGHTS) @ DATA["y"]
    scores = design * (WEIGHTS * (DATA["y"] - design @ best))[:, None]
    assert_allclose(list(fit.values.values()), best)
    assert_allclose(fit.covariance, bread @ scores.T @ scores @ bread)
    assert_allclose(fit.interval("b"), best[1] + fit.errors["b"] * np.array([-1, 1]), rtol=1e-6)
    profile = fit.profile("a")
    assert_allclose(
        profile.delta_w, -0.5 * ((profile.values - best[0]) / fit.errors["a"]) ** 2, atol=1e-6
    )
    for refused in (lambda: fit.contour("a", "b"), fit.goodness_of_fit, lambda: jm.compare(fit)):
        with pytest.raises(ValueError, match="weights"):
            refused()


def two_terms(x, y, a, b):
    return {"x": norm.logpdf(x, a), "y": norm.logpdf(y, b)}


def test_weights_by_term_and_by_fit():
    weights = np.stack([WEIGHTS, WEIGHTS**2])
    fits = jm.fit_batch(two_terms, DATA, START, weights={"y": jm.each(weights)})
    assert_allclose(fits.values["b"], weights @ DATA["y"] / weights.sum(axis=1))
    assert_allclose(fits.errors["a"], X.std() / np.sqrt(80), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "match"),
    [
        (two_terms, {"weights": WEIGHTS}, "which term"),
        (two_terms, {"weights": {"z": WEIGHTS}}, "not a term"),
        (line, {"weights": WEIGHTS[1:]}, "one for each row"),
        (line, {"weights": WEIGHTS * np.nan}, "`weights` has NaN"),
        (line, {"frequencies": WEIGHTS}, "cannot be negative"),
        (lambda y, a, b: norm.logpdf(y, a + b).sum(), {"weights": WEIGHTS}, "already summed"),
        (
            lambda y, a, b: -0.5 * ((y - a - b) ** 2).sum(),
            {"covariance": "sandwich"},
            "already summed",
        ),
    ],
)
def test_refusals(model, options, match):
    with pytest.raises(ValueError, match=match):
        jm.fit(model, DATA, START, **options)
