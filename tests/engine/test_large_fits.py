"""Threads and a start from a sample change nothing but the time."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import curve_fit

import jaxmle as jm
from benchmarks.harder_models import harder_models
from jaxmle.distributions import Poisson
from jaxmle.engine import compile as policy

ROWS = 100_003
NOISE = np.random.default_rng(0).normal(size=ROWS)


@pytest.mark.parametrize("hot", [False, True])
def test_sorted_rows_with_a_constraint(hot, monkeypatch):
    monkeypatch.setattr(policy, "HOT_SECONDS", -1 if hot else np.inf)
    x = np.linspace(0, 1, ROWS)
    y, table = 1 + 2 * x + NOISE, np.column_stack([np.ones(ROWS), x])

    def line(x, y, a, b):
        return {"y": norm.logpdf(y, a + b * x), "b": norm.logpdf(b, 1.5, 0.01)}

    fit = jm.fit(line, {"x": x, "y": y}, {"a": 5, "b": -3})
    covariance = np.linalg.inv(table.T @ table + np.diag([0, 1e4]))
    a, b = covariance @ (table.T @ y + [0, 1.5e4])
    assert_allclose([fit.values["a"], fit.values["b"]], [a, b], rtol=1e-9)
    assert_allclose(fit.covariance, covariance, rtol=1e-9)
    assert_allclose(fit.interval("b"), b + np.sqrt(covariance[1, 1]) * np.array([-1, 1]), rtol=1e-6)


def test_compiled_steps_respect_poles_and_bounds():
    """The scale has a pole at zero, and the mean ends on its bound."""
    y = np.tile(NOISE, 2)
    fit = jm.fit(
        lambda y, mean, scale: norm.logpdf(y, mean, scale),
        {"y": y},
        {"mean": 9, "scale": 50},
        bounds={"mean": (0.5, None)},
    )
    scale = np.sqrt(np.mean((y - 0.5) ** 2))
    assert fit.status is jm.Status.AT_BOUND
    assert_allclose([fit.values["mean"], fit.values["scale"]], [0.5, scale], rtol=1e-9)
    assert_allclose(fit.errors["scale"], scale / np.sqrt(2 * len(y)), rtol=1e-6)


@pytest.mark.parametrize("hot", [False, True])
def test_a_sum_inside_a_sum_inside_a_logarithm(hot, monkeypatch):
    """Box and Cox's likelihood, with the mean and the variance maximised out."""
    monkeypatch.setattr(policy, "HOT_SECONDS", -1 if hot else np.inf)
    y = (3 + 0.4 * np.tile(NOISE, 2)) ** 2

    def box_cox(y, power):
        return (power - 1) * jnp.log(y).sum() - len(y) / 2 * jnp.log(jnp.var(y**power / power))

    fit = jm.fit(box_cox, {"y": y}, {"power": 1})
    assert fit._source.executables.verified
    assert len(fit._source.executables.fastest.stages) == 3
    shifts = fit.values["power"] + fit.errors["power"] * np.array([-1, 0, 1])
    heights = np.array([stats.boxcox_llf(power, y) for power in shifts])
    assert_allclose(heights - fit.loglik, [-0.5, 0, -0.5], atol=1e-3)


def test_a_shape_normalised_by_its_sum():
    """The total is that of the counts, and the rate comes from their mean position."""
    x = np.linspace(0, 1, 2 * ROWS)
    n = np.random.default_rng(1).poisson(5 * np.exp(-2 * x))

    def model(n, x, total, rate):
        shape = jnp.exp(-rate * x)
        return jm.observe(n, Poisson(total * shape / shape.sum()))

    fit = jm.fit(model, {"n": n, "x": x}, {"total": 3e5, "rate": 1})
    assert fit._source.executables.verified
    weights = np.exp(-fit.values["rate"] * x)
    assert_allclose(fit.values["total"], n.sum(), rtol=1e-9)
    assert_allclose(np.average(x, weights=weights), np.average(x, weights=n), rtol=1e-9)
    variances = n.sum(), 1 / (n.sum() * np.cov(x, aweights=weights, ddof=0))
    assert_allclose(fit.covariance.diagonal(), variances, rtol=4e-6)


def test_a_parameter_that_only_one_row_knows():
    rare = np.arange(ROWS) == 77
    fit = jm.fit(
        lambda y, rare, a, b: norm.logpdf(y, jnp.where(rare, b, a)),
        {"y": NOISE, "rare": rare},
        {"a": 1, "b": 1},
    )
    assert fit.ok
    assert_allclose([fit.values["a"], fit.values["b"]], [NOISE[~rare].mean(), NOISE[77]])
    assert_allclose([fit.errors["a"], fit.errors["b"]], [(ROWS - 1) ** -0.5, 1])


def test_a_maximum_on_a_slight_kink_is_a_plain_one():
    """Each row adds its own kinks, and with these data the maximum is on one."""
    density, data, start = harder_models(300_000)["a shifted template by `interp`"]
    fit = jm.fit(density, data, {"p": np.array(start, float)}, max_steps=20)
    assert fit.status is jm.Status.CONVERGED
    grid = np.linspace(-5, 15, 500)
    values, covariance = curve_fit(
        lambda x, height, shift: height * np.interp(x - shift, grid, stats.norm.pdf(grid, 5)),
        *data.values(),
        start,
        absolute_sigma=True,
    )
    errors = np.sqrt(covariance.diagonal())
    assert_allclose((fit.values["p"] - values) / errors, 0, atol=0.01)
    assert_allclose(fit.errors["p"], errors, rtol=0.01)


def test_a_recursion_from_a_sample_of_its_first_rows():
    """A moving average, whose least squares come from SciPy's filter."""
    y = scipy.signal.lfilter([1, 0.4], [1], np.random.default_rng(0).normal(size=250_007))

    def model(y, theta):
        return -0.5 * lax.scan(lambda last, y: (y - theta * last,) * 2, 0.0, y)[1] ** 2

    fit = jm.fit(model, {"y": y}, {"theta": 0.1})
    assert fit._source.executables.fastest.all_parts[0].carries
    denominator = [1, float(fit.values["theta"])]
    residuals = scipy.signal.lfilter([1], denominator, y)
    slopes = scipy.signal.lfilter([0, -1], denominator, residuals)
    bends = scipy.signal.lfilter([0, -2], denominator, slopes)
    error = (slopes @ slopes + residuals @ bends) ** -0.5
    assert abs(residuals @ slopes * error) < 1e-6
    assert_allclose([fit.loglik, fit.errors["theta"]], [-residuals @ residuals / 2, error], 1e-6)


def test_a_brief_examination_of_many_rows_finds_a_ridge_and_a_kink():
    y = 2 + np.random.default_rng(0).normal(size=200_001)
    with pytest.warns(jm.FitWarning, match="NOT_IDENTIFIED"):
        ridge = jm.fit(lambda y, a, b: -((y - a * b) ** 2) / 2, {"y": y}, {"a": 1, "b": 3})
    with pytest.warns(jm.FitWarning, match="NOT_SMOOTH"):
        kink = jm.fit(lambda y, a: -abs(y - a), {"y": y}, {"a": 1})
    assert_allclose(ridge.values["a"] * ridge.values["b"], y.mean(), atol=1e-6)
    assert_allclose(kink.values["a"], np.median(y), atol=1e-6)


def test_intervals_and_profiles_of_a_large_fit_compile_nothing(compilations):
    y = np.tile(NOISE, 3)

    def model(y, mean, log_scale):
        return norm.logpdf(y, mean, jnp.exp(log_scale))

    fit = jm.fit(model, {"y": y}, {"mean": 1, "log_scale": 1})
    with compilations() as seen:
        ends, profile = fit.intervals()["mean"], fit.profile("mean", size=21)
    assert not seen
    reach = y.std() * np.sqrt(np.expm1(1 / len(y)))
    assert_allclose(ends, y.mean() + np.array([-reach, reach]), rtol=1e-6)
    expected = -len(y) / 2 * np.log1p((profile.values - y.mean()) ** 2 / y.var())
    assert_allclose(profile.delta_w, expected, atol=1e-5)
    scales = np.exp(fit.interval("log_scale"))
    assert_allclose(fit.interval(lambda log_scale: jnp.exp(log_scale)), scales, rtol=1e-8)


def test_one_fused_loop_serves_any_number_of_long_fits(compilations, monkeypatch):
    monkeypatch.setattr(policy, "HOT_SECONDS", -1)
    y = NOISE[:20_000]
    fit = jm.fit(lambda y, m, s: norm.logpdf(y, m, 2 * s), {"y": y}, {"m": 1, "s": 1})
    with compilations() as seen:
        profile = fit.profile("m", size=21)
    assert not seen
    expected = -len(y) / 2 * np.log1p((profile.values - y.mean()) ** 2 / y.var())
    assert_allclose(profile.delta_w, expected, atol=1e-5)
