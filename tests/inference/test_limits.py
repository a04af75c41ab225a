"""Upper limits, against pyhf and against exact Poisson sums."""

import jax.numpy as jnp
import numpy as np
import pyhf
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

SIGNAL = np.array([12.0, 11.0])
BACKGROUND = np.array([50.0, 52.0])
SPREAD = np.array([3.0, 7.0])


def counting(n, aside, mu, gamma):
    return {
        "counts": jm.observe(n, Poisson(mu * SIGNAL + gamma * BACKGROUND)),
        "control": jm.observe(aside, Poisson(gamma * (BACKGROUND / SPREAD) ** 2)),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("n", [(51, 48), (42, 45), (66, 64)])
def test_upper_limit_agrees_with_pyhf(n):
    peer = pyhf.simplemodels.uncorrelated_background(
        SIGNAL.tolist(), BACKGROUND.tolist(), SPREAD.tolist()
    )
    observed, expected = pyhf.infer.intervals.upper_limits.upper_limit(
        [*n, *peer.config.auxdata], peer
    )
    fit = jm.fit(counting, {"n": n, "aside": peer.config.auxdata}, {"mu": 1, "gamma": [1, 1]})
    limit = fit.upper_limit("mu")
    assert_allclose([limit.observed, *limit.expected], [observed, *expected], rtol=2e-3)
    assert limit.error == 0
    assert limit.plot().get_ylabel() == "CLs"


def count(n, b):
    def model(n, b, s):
        return jm.observe(n, Poisson(s + b))

    return jm.fit(model, {"n": n, "b": b}, {"s": 1}, bounds={"s": (0, None)})


def exact_limit(n, b):
    return optimize.brentq(
        lambda s: stats.poisson.cdf(n, s + b) / stats.poisson.cdf(n, b) - 0.05, 0, 100
    )


@pytest.mark.parametrize(("n", "b"), [(0, 0), (0, 3), (1, 0), (2, 4.5), (30, 1)])
def test_limit_from_toys_is_the_exact_one(n, b):
    limit = count(n, b).upper_limit("s", toys=4000)
    assert abs(limit.observed - exact_limit(n, b)) < max(4 * limit.error, 1e-3)
    assert limit.error < 0.01 * limit.observed
    quantiles = stats.poisson.ppf(stats.norm.cdf([-1, 0, 1]), b) if b else np.zeros(3)
    assert_allclose(limit.expected[1:4], [exact_limit(k, b) for k in quantiles], rtol=0.03)


def test_error_of_a_limit_is_its_scatter_between_seeds():
    fit = jm.fit(lambda y, s: jm.observe(y, Normal(s, 1)), {"y": 0.5}, {"s": 1})
    limits = [fit.upper_limit("s", toys=200, seed=seed) for seed in range(10)]
    exact = fit.upper_limit("s").observed
    squares = sum(((limit.observed - exact) / limit.error) ** 2 for limit in limits)
    assert 0.005 < stats.chi2.cdf(squares, 10) < 0.995
    assert "Monte Carlo error" in str(limits[0])


def test_toys_that_are_impossible_at_another_strength_are_fitted_too():
    def model(n, control, s, b):
        return {"n": jm.observe(n, Poisson(s + b)), "b": jm.observe(control, Poisson(2 * b))}

    bounds = {"s": (0, None), "b": (0, None)}
    fit = jm.fit(model, {"n": 1, "control": 0}, {"s": 1, "b": 1}, bounds=bounds)
    assert exact_limit(1, 1) < fit.upper_limit("s", toys=1000).observed < exact_limit(2, 0)


def test_asymptotic_limit_on_too_few_counts_warns():
    with pytest.warns(jm.FitWarning, match="too few counts"):
        count(0, 0.5).upper_limit("s")


def test_constraint_that_observes_the_measurement():
    def model(n, mu, a):
        counts = jm.observe(n, Poisson(10 * mu + 50 * 1.2**a))
        return {"n": counts, "a": jm.constraint(jm.observe(0.0, Normal(a, 1)))}

    limit = jm.fit(model, {"n": 70}, {"mu": 1, "a": 0}).upper_limit("mu")
    assert_allclose([limit.observed, limit.expected[2]], [4.029, 2.57], rtol=0.003)  # from pyhf


def as_a_prior(n, control, mu, a):
    return {"n": jm.observe(n, Poisson(10 * mu + 50 * 1.2**a)), "a": jm.observe(a, Normal(0, 1))}


def profiled_by_hand(n, control, mu, a):
    return jm.observe(n, Poisson(10 * mu + (n + control) / 2 + a))


@pytest.mark.parametrize("model", [as_a_prior, profiled_by_hand])
def test_model_that_toys_would_not_simulate_has_no_limit(model):
    fixed = {"a": 0} if model is profiled_by_hand else None
    fit = jm.fit(model, {"n": 70, "control": 50}, {"mu": 1, "a": 0}, fixed=fixed)
    with pytest.raises(ValueError, match=r"upper_limit\(\) replaces the observed values"):
        fit.upper_limit("mu")


def test_a_free_width_that_can_hide_the_signal_is_named():
    x = np.linspace(-3.1, 2.9, 30)

    def bump(n, x, signal, width):
        return jm.observe(n, Poisson(20 + signal * jnp.exp(-((x / width) ** 2))))

    data = {"n": np.round(20 + 15 * np.exp(-(x**2)) + 6 * np.cos(9 * x)), "x": x + 0.1}
    fit = jm.fit(bump, data, {"signal": 10, "width": 1})
    with pytest.raises(ValueError, match="do not determine width, which can then hide a signal"):
        fit.upper_limit("signal")
    assert fit.refit(fixed={"width": 1}).upper_limit("signal").observed > fit.values["signal"]
