"""Awkward problems that have a right answer get it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle as jm
from jaxmle import Status
from jaxmle.distributions import Normal, Poisson
from tests.solver.cases import MIXTURE_BOUNDS, bare_line, line, mixture, rng


def counts(n, mean):
    return jm.observe(n, Poisson(mean))


def bare_counts(n, mean):
    return stats.poisson.logpmf(n, mean)


def written_counts(n, mean):
    return n * jnp.log(mean) - mean


@pytest.mark.parametrize("model", [line, bare_line])
@pytest.mark.parametrize("start", [{"a": 0, "b": 0}, {"a": 1, "b": 1}])
@pytest.mark.parametrize("slope", [0.25, 0.0])
def test_line_against_unix_time(model, start, slope):
    seconds = np.arange(101.0)
    y = rng().normal(3 + slope * seconds, 0.5)
    fit = jm.fit(model, {"t": 1.7e9 + seconds, "y": y}, start)
    error = 0.5 / np.sqrt(np.sum((seconds - 50) ** 2))
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.values["b"], np.polyfit(seconds, y, 1)[0], atol=1e-5 * error)
    assert_allclose([fit.errors["a"], fit.errors["b"]], [(1.7e9 + 50) * error, error], rtol=1e-6)
    assert_allclose(np.subtract(fit.interval("b"), fit.values["b"]), [-error, error], rtol=1e-3)


def test_poisson_rate_against_unix_time():
    def model(t, n, a, b):
        return jm.observe(n, Poisson(jnp.exp(a + b * t)))

    seconds = np.arange(100.0)
    n = rng().poisson(np.exp(3 - 0.02 * seconds))
    centred = jm.fit(model, {"t": seconds, "n": n}, {"a": 0, "b": 0})
    fit = jm.fit(model, {"t": 1.7e9 + seconds, "n": n}, {"a": 0, "b": 0})
    assert_allclose(
        [fit.values["b"], fit.errors["b"]], [centred.values["b"], centred.errors["b"]], rtol=1e-5
    )


def test_narrow_peak_far_from_zero():
    def model(t, y, height, centre, width):
        return jm.observe(y, Normal(height * jnp.exp(-0.5 * ((t - centre) / width) ** 2), 0.1))

    seconds = np.linspace(-20, 20, 80)
    y = rng().normal(5 * np.exp(-0.5 * ((seconds - 1) / 3) ** 2), 0.1)
    near = jm.fit(model, {"t": seconds, "y": y}, {"height": 1, "centre": -2, "width": 5})
    far = jm.fit(
        model, {"t": seconds + 1.7e9, "y": y}, {"height": 1, "centre": 1.7e9 - 2, "width": 5}
    )
    assert_allclose(far.values["centre"] - 1.7e9, near.values["centre"], atol=1e-5)
    assert_allclose(far.covariance, near.covariance, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("start", [0.0, 1e-12, 1e9])
def test_best_value_exactly_zero(start):
    fit = jm.fit(stats.norm.logpdf, {"x": [-1.0, 1.0, -2.0, 2.0]}, {"loc": start})
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [0, 0.5], atol=1e-12)


@pytest.mark.parametrize("scale", [1.0, 1e-6, 1e-9])
def test_least_squares_with_tiny_residuals_is_still_solved(scale):
    def model(x, y, height, rate):
        return -0.5 * (y - height * jnp.exp(-rate * x)) ** 2

    x = np.linspace(0, 5, 30)
    y = 3 * np.exp(-0.7 * x) + rng().normal(0, 0.05, 30)
    best = optimize.least_squares(
        lambda p: p[0] * np.exp(-p[1] * x) - y, [1, 1], xtol=1e-15, ftol=1e-15, gtol=1e-15
    ).x
    fit = jm.fit(model, {"x": x, "y": scale * y}, {"height": scale, "rate": 2})
    assert_allclose([fit.values["height"] / scale, fit.values["rate"]], best, rtol=1e-7)


TWO_GROUPS = np.concatenate([rng(1).normal(-2, 1, 200), rng(2).normal(3, 0.7, 100)])


@pytest.mark.parametrize(
    "start",
    [
        {"w": 0.5, "mu1": 0, "mu2": 0, "s1": 1, "s2": 1},
        {
            "w": 0.5,
            "mu1": TWO_GROUPS.mean(),
            "mu2": TWO_GROUPS.mean(),
            "s1": TWO_GROUPS.std(),
            "s2": TWO_GROUPS.std(),
        },
        {"w": 0, "mu1": -1, "mu2": 1, "s1": 1, "s2": 1},
        {"w": 1, "mu1": -1, "mu2": 1, "s1": 1, "s2": 1},
    ],
    ids=["equal components", "on the saddle", "lower bound", "upper bound"],
)
def test_start_on_a_saddle_or_a_bound(start):
    fit = jm.fit(mixture, {"x": TWO_GROUPS}, start, bounds=MIXTURE_BOUNDS)
    assert fit.status is Status.CONVERGED
    means = sorted([fit.values["mu1"], fit.values["mu2"]])
    assert_allclose(means, [TWO_GROUPS[:200].mean(), TWO_GROUPS[200:].mean()], atol=0.02)


def test_start_on_a_saddle_whose_curvature_is_zero():
    def model(x, mu1, mu2, s):
        return mixture(x, 0.5, mu1, mu2, s, s)

    x = np.concatenate([half := rng().normal(2, 1, 150), -half])
    fit = jm.fit(model, {"x": x}, {"mu1": 0, "mu2": 0, "s": x.std()})
    assert fit.status is Status.CONVERGED
    assert_allclose(abs(fit.values["mu1"]), half.mean(), atol=0.03)


def test_start_where_every_derivative_is_zero():
    def model(y, a):
        return stats.norm.logpdf(y, a**3)

    assert_allclose(jm.fit(model, {"y": [7.0, 9.0]}, {"a": 0}).values["a"], 2)


def test_start_where_the_gradient_is_infinite():
    def model(y, variance):
        return stats.norm.logpdf(y, jnp.sqrt(variance))

    assert_allclose(
        jm.fit(model, {"y": [2.0, 4.0]}, {"variance": 0}, bounds={"variance": (0, None)}).values[
            "variance"
        ],
        9,
    )


@pytest.mark.parametrize("model", [counts, bare_counts, written_counts])
def test_poisson_mean_of_zero_with_a_count_of_zero(model):
    def scaled(n, x, rate):
        return model(n, rate * x)

    fit = jm.fit(scaled, {"n": [0, 3, 5, 0], "x": [0, 1, 2, 1e-200]}, {"rate": 1})
    assert_allclose([fit.values["rate"], fit.errors["rate"]], [8 / 3, np.sqrt(8) / 3])


@pytest.mark.parametrize("model", [counts, bare_counts, written_counts])
def test_all_counts_zero(model):
    fit = jm.fit(model, {"n": np.zeros(5)}, {"mean": 1}, bounds={"mean": (0, None)})
    assert (fit.status, fit.values["mean"], fit.loglik) == (Status.AT_BOUND, 0, 0)
    assert_allclose(fit.score, [-5])
    assert_allclose(fit.interval("mean"), (0, 0.1), atol=1e-7)


def test_maximum_on_a_bound():
    t = np.arange(10.0)
    y = rng().normal(2 - 0.1 * t, 0.5)
    fit = jm.fit(line, {"t": t, "y": y}, {"a": 0, "b": 1}, bounds={"b": (0, None)})
    assert fit.ok
    assert fit.status is Status.AT_BOUND
    assert fit.at_bound == {"a": False, "b": True}
    assert fit.values["b"] == 0
    assert np.isnan(fit.errors["b"])
    assert_allclose([fit.values["a"], fit.errors["a"]], [y.mean(), 0.5 / np.sqrt(10)])
    assert "b is on its lower bound" in fit.message
    assert "conditional on b" in str(fit)
    slope, error = np.polyfit(t, y, 1)[0], 0.5 / np.sqrt(82.5)
    assert_allclose(fit.interval("b"), (0, slope + np.hypot(slope, error)), atol=1e-7)


@pytest.mark.parametrize("gap", [1e-3, 1e-7])
def test_maximum_merely_close_to_a_bound(gap):
    fit = jm.fit(
        stats.norm.logpdf, {"x": [gap - 1, gap + 1]}, {"loc": 1}, bounds={"loc": (0, None)}
    )
    assert fit.status is Status.CONVERGED
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [gap, np.sqrt(0.5)], rtol=1e-7)


def test_maximum_on_a_bound_where_the_derivatives_are_nan():
    def model(x, w, mu):
        return mixture(x, w, 6.0, mu, 1.0, 1.0)

    x = rng().normal(size=50)
    fit = jm.fit(model, {"x": x}, {"w": 0.5, "mu": 1}, bounds={"w": (0, 1)})
    assert (fit.status, fit.values["w"]) == (Status.AT_BOUND, 0)
    assert_allclose([fit.values["mu"], fit.errors["mu"]], [x.mean(), 50**-0.5], rtol=1e-6)


def test_every_parameter_fixed():
    fit = jm.fit(stats.norm.logpdf, {"x": [1.0, 3.0]}, {"loc": 0}, fixed={"loc": 2})
    assert fit.ok
    assert (fit.values, fit.errors, fit.names) == ({"loc": 2}, {"loc": 0}, ())
    assert_allclose(fit.loglik, -1 - np.log(2 * np.pi))
    assert "loc" in str(fit)
