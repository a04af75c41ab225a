"""A batch tries FFTs and fixed quadrature first, and still gives what single fits do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from jax.scipy import signal
from jax.scipy import stats as jstats
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Density, Poisson
from jaxmle.distributions.validity import nan_unless

T = np.arange(200.0)
RESPONSE = stats.norm.pdf(T, 40, 3)


def only_shortcuts_ran(fits):
    executables = fits._source.executables
    assert executables.with_shortcuts.has_run
    return not executables.has_run


def assert_like_single_fits(fits, start):
    assert fits.ok.all()
    for i in range(2):
        single = fits[i].refit(start=start)
        assert_allclose(fits.loglik[i], single.loglik, rtol=1e-10)
        for name, error in single.errors.items():
            assert abs(fits.values[name][i] - single.values[name]) < 1e-5 * error
            assert_allclose(fits.errors[name][i], error, rtol=1e-5)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("shapes", [((301,), (100,)), ((97,), (128,)), ((12, 9), (4, 7))])
def test_the_fft_equals_scipys_direct_sums(shapes, name, mode):
    x, kernel = (np.random.default_rng(0).random(shape) for shape in shapes)
    weights = np.sin(np.arange(1e3))

    def weighted(result):
        return result.ravel() * weights[: result.size]

    def model(x, kernel, a):
        return weighted(getattr(signal, name)(a * x, kernel, mode, "direct")) - a * a

    fits = jm.fit_batch(model, {"x": jm.each(x[None][:0]), "kernel": kernel}, {"a": 1})
    likelihood = fits._source.executables.with_shortcuts.likelihood
    program = likelihood.program
    assert any(op.name == "fft" for op in program.ops)
    with jax.enable_x64():
        known = dict(zip(program.inputs, [1.0, x, kernel, *fits._source.inputs[3:]], strict=True))
        (found,) = jax.jit(lambda: program.run(known, likelihood.rows))()
    expected = weighted(getattr(scipy.signal, name)(x, kernel, mode, "direct")) - 1
    assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("background", [2.0, 0.0])
def test_a_decay_through_a_long_response(background):
    """With no background, the mean before the pulse is far below an FFT's rounding."""

    def mean(xp, height, lifetime):
        return background + xp.convolve(height * xp.exp(-T / lifetime), RESPONSE)[:200]

    def model(n, height, lifetime):
        return jm.observe(n, Poisson(mean(jnp, height, lifetime)))

    n = np.random.default_rng(0).poisson(mean(np, 100, 30), (5, 200))
    n[:, 12] += 1
    start = {"height": 80, "lifetime": 20}
    fits = jm.fit_batch(model, {"n": jm.each(n)}, start)
    assert only_shortcuts_ran(fits) == (background > 0)
    means = [mean(np, *p) for p in zip(*fits.values.values(), strict=True)]
    assert_allclose(fits.loglik, stats.poisson.logpmf(n, means).sum(axis=1), rtol=1e-10)
    assert_like_single_fits(fits, start)


@pytest.mark.parametrize("scale", [5.0, 0.2])
def test_a_density_with_a_wide_and_a_narrow_peak(scale):
    def model(x, loc, width):
        return jm.observe(x, Density(lambda t: -0.5 * ((t - loc) / (scale * width)) ** 2, 0, 100))

    x = np.random.default_rng(0).normal(47, scale, (5, 50))
    fits = jm.fit_batch(model, {"x": jm.each(x)}, {"loc": 47.1, "width": 1.2})
    assert fits.ok.all()
    assert only_shortcuts_ran(fits) == (scale > 1)
    assert_allclose(fits.values["loc"], x.mean(axis=1), rtol=1e-8)
    assert_allclose(scale * fits.values["width"], x.std(axis=1), rtol=1e-6)
    assert_allclose(fits.errors["loc"], x.std(axis=1) / np.sqrt(50), rtol=1e-5)


@pytest.mark.parametrize("width", [2e-5, 1e-6, 1e-8])
def test_a_spike_that_both_rules_miss_fails_only_the_fits_that_have_it(width):
    def model(x, area, slope):
        def shape(t):
            return jnp.log(jnp.exp(-slope * t) + area * jstats.norm.pdf(t, 0.50371, width))

        return jm.observe(x, Density(shape, 0, 1))

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (2, 100))
    x[1, :30] = rng.normal(0.50371, width, 30)
    fits = jm.fit_batch(model, {"x": jm.each(x)}, {"slope": 0.1}, fixed={"area": jm.each([0, 0.4])})
    assert fits.ok.tolist() == [True, False]
    assert "integral" in fits[1].message


def test_a_density_is_traced_again_if_a_constant_or_a_rule_differs():
    def mean_of_exponential(rate, slope):
        linear = jax.custom_jvp(lambda t: t)
        linear.defjvp(lambda t, dt: (t[0], slope * dt[0]))
        return lambda a: Density(lambda t: -rate * linear(a * t), 0, None).mean

    with jax.enable_x64():
        assert_allclose([Density(lambda t, r=r: -r * t, 0, None).mean for r in (2, 4)], [0.5, 0.25])
        for slope in 1, 3:
            assert_allclose(jax.grad(mean_of_exponential(2, slope))(1.0), -slope / 2, rtol=1e-7)


def test_another_check_does_not_vouch_for_an_fft():
    def model(x, a):
        logs = jnp.log(a * abs(jnp.convolve(x, np.ones(100), "same")))
        return logs - a + nan_unless(a > 0, "INTEGRAL")

    x = np.exp(-T / 4.5)  # its tail is below an FFT's rounding
    fits = jm.fit_batch(model, {"x": jm.each(x[None])}, {"a": 1.2})
    exact = np.log(np.convolve(x, np.ones(100), "same")).sum() - len(x)
    assert not only_shortcuts_ran(fits)
    assert_allclose(fits.loglik, exact, rtol=1e-10)
