"""Intervals: plain, of functions, and calibrated by toys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Binomial, Extended, Normal, Poisson, Uniform
from jaxmle.inference import root_search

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
        (lambda fit: fit.interval("loc", cl=0.99, calibrate=100), "calibrate=500"),
        (lambda fit: fit.interval("loc", calibrate=100), "pass simulate="),
        (lambda fit: fit.interval(lambda loc: loc * X), "returns one number"),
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


def counting(n, b, s):
    return jm.observe(n, Poisson(s + b))


def count(n, b, model=counting):
    return jm.fit(model, {"n": n, "b": b}, {"s": 1}, bounds={"s": (0, None)})


@pytest.mark.parametrize(
    "transform",
    [lambda v: jnp.exp(40 * v), lambda v: jax.nn.sigmoid(-12 * (v - 3))],  # over 20 decades or more
)
def test_interval_of_a_function_is_the_mapped_interval(fit, transform):
    with jax.enable_x64():
        mapped = np.sort(transform(np.array(fit.interval("loc", 2))))
    assert_allclose(fit.interval(lambda loc: transform(loc), 2), mapped, rtol=1e-4)


def test_interval_of_a_function_ends_where_its_range_does(fit):
    low, high = fit.interval(lambda loc: (loc - 3) ** 2)
    assert 0 <= low < 1e-9
    assert_allclose(high, (fit.interval("loc")[1] - 3) ** 2, rtol=1e-5)
    at_bound = count(1, 3)  # where these have no slope, or no value
    high = at_bound.interval("s")[1]
    assert_allclose(at_bound.interval(lambda s: jnp.sqrt(s)), [0, high**0.5], rtol=1e-5)
    assert_allclose(at_bound.interval(lambda s: jnp.log(s)), [-np.inf, np.log(high)], rtol=1e-5)


def test_interval_of_a_function_in_a_batch():
    x = np.random.default_rng(0).normal(size=(4, 6))
    fits = jm.fit_batch(norm.logpdf, {"x": jm.each(x)}, {"loc": 0, "scale": 1})
    found = fits.interval(lambda loc: jnp.exp(10 * loc), 2)
    assert_allclose(found, np.exp(10 * np.array(fits.interval("loc", 2))), rtol=1e-4)


def test_interval_of_a_function_has_derivatives_at_a_crossing_and_at_a_bound():
    def ends(x):
        fit = jm.fit(norm.logpdf, {"x": x}, {"loc": 4}, bounds={"loc": (3, None)})
        return jnp.array(fit.interval(lambda loc: 1e4**loc, 2))

    with jax.enable_x64():
        value, slope = map(np.asarray, jax.jit(lambda x: jax.jvp(ends, (x,), (x / x,)))(X))
    expected = 1e4 ** np.array([3, X.mean() + 2 / 6**0.5])
    assert_allclose([value / expected, slope / expected], [[1, 1], [0, np.log(1e4)]], atol=1e-5)


@pytest.mark.parametrize(
    ("n", "b", "ends"),  # Feldman and Cousins (1998), table IV
    [(0, 0, (0, 2.44)), (1, 0, (0.11, 4.36)), (3, 3, (0, 4.42)), (10, 3, (2.63, 13.5))],
)
def test_calibrated_interval_is_feldman_and_cousins(n, b, ends):
    assert_allclose(count(n, b).interval("s", cl=0.9, calibrate=4000), ends, atol=0.02)


def test_calibrated_interval_of_a_function():
    found = count(1, 3).interval(lambda s: 2 * s + 1, cl=0.9, calibrate=5000)
    assert_allclose(found, [1, 2 * 1.88 + 1], atol=0.05)


def test_calibrated_interval_of_a_normal_mean_is_students(fit):
    def simulate(key, values):
        return {"x": values["loc"] + values["scale"] * jax.random.normal(key, X.shape)}

    found = np.subtract(fit.interval("loc", cl=0.9, calibrate=8000, simulate=simulate), X.mean())
    half = stats.t.ppf(0.95, 5) * stats.sem(X)
    assert_allclose(found, [-half, half], rtol=0.04)  # three Monte Carlo errors; plain is 15% short


@pytest.mark.parametrize(
    "model",
    [
        counting,
        lambda n, b, s: poisson.logpmf(n, s + b),
        lambda n, b, s: n * jnp.log(s + b) - s - b,
        lambda n, b, s: jm.observe(n, Binomial(1000, (s + b) / 1000)),
    ],
)
def test_too_few_counts_for_a_confidence_level(model):
    with pytest.warns(jm.FitWarning, match="interval of s rests on too few counts"):
        count(1, 0.5, model).interval("s", cl=0.9)
    count(1, 0.5, model).interval("s", sigma=2)
    count(12, 0.5, model).interval("s", cl=0.9)


def test_only_the_counts_that_a_parameter_rests_on_matter():
    def model(n, means):
        return jm.observe(n, Poisson(means))

    fit = jm.fit(model, {"n": [2, 500]}, {"means": [1, 400]})
    with pytest.warns(jm.FitWarning, match=r"of means\[0\] rests"):
        fit.intervals(cl=0.9)
    jm.fit(model, {"n": np.arange(60) % 2}, {"means": 1}).interval("means", cl=0.95)
    fits = jm.fit_batch(model, {"n": jm.each([2, 30, 40])}, {"means": 1})
    with pytest.warns(jm.FitWarning, match="in 1 of 3 fits"):
        fits.interval("means", cl=0.9)


def test_too_few_events_under_a_peak():
    def model(x, s, b):
        return jm.observe(x, Extended([s, b], [Normal(0, 0.001), Uniform(-1, 1)]))

    def interval(peak):
        x = np.r_[np.linspace(-0.001, 0.001, peak), np.linspace(0.1, 1, 50 - peak)]
        fit = jm.fit(model, {"x": x}, {"s": 1, "b": 40}, bounds={"s": (0, None)})
        return fit.interval("s", cl=0.9)

    interval(20)
    for peak in (0, 2):
        with pytest.warns(jm.FitWarning, match="too few counts"):
            interval(peak)


def test_a_profile_along_an_edge_takes_few_rounds(monkeypatch):
    """The highest uniform density about any centre just reaches the farthest value."""
    y, rounds = np.array([0.3, 1.1, 1.7, 2.2, 2.9]), []
    probe = root_search.RootBracket.probe
    monkeypatch.setattr(
        root_search.RootBracket, "probe", lambda *arguments: rounds.append(1) or probe(*arguments)
    )

    def uniform(y, centre, reach):
        return jnp.where(abs(y - centre) <= reach, -jnp.log(2 * reach), -jnp.inf)

    with pytest.warns(jm.FitWarning, match="edge"):
        ends = jm.fit(uniform, {"y": y}, {"centre": 1, "reach": 3}).interval("centre")
    assert_allclose(ends, 1.6 + 1.3 * np.expm1(0.5 / len(y)) * np.array([-1, 1]), rtol=1e-6)
    assert len(rounds) < 15
