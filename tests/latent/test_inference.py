"""Inference with latent variables, against the closed form of a balanced one-way layout."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Bernoulli, Gamma, NegativeBinomial, Normal, Poisson
from jaxmle.engine.build import build_problem
from jaxmle.engine.problem import Settings
from jaxmle.inference.simulation import toy_problems
from jaxmle.model.binding import Signature

GROUPS, SIZE = 12, 5
GROUP = np.arange(GROUPS).repeat(SIZE)
rng = np.random.default_rng(3)
DATA = {"y": 2 + rng.normal(0, 0.8, GROUPS)[GROUP] + rng.normal(size=GROUPS * SIZE), "g": GROUP}
START = {"mu": 0.0, "sd": 1.0, "sigma": 1.0, "u": np.zeros(GROUPS)}


def one_way(y, g, mu, sd, sigma, u):
    return {"y": jm.observe(y, Normal(mu + u[g], sigma)), "u": jm.observe(u, Normal(0, sd))}


def closed_form(y, mu, sd, sigma):
    rows, between = y.reshape(GROUPS, SIZE), sigma**2 + SIZE * sd**2
    means = rows.mean(axis=1)
    squares = SIZE * (rows.var(axis=1) / sigma**2 + (means - mu) ** 2 / between)
    logs = (SIZE - 1) * jnp.log(sigma**2) + jnp.log(between) + SIZE * np.log(2 * np.pi)
    return -(squares + logs) / 2


@pytest.fixture(scope="module")
def fit():
    return jm.fit(one_way, DATA, START, latent=["u"])


@pytest.fixture(scope="module")
def exact():
    return jm.fit(closed_form, DATA, {"mu": 0.0, "sd": 1.0, "sigma": 1.0})


def test_intervals_and_contours(fit, exact):
    assert fit.names == exact.names
    assert fit.loglik == pytest.approx(exact.loglik, abs=1e-9)
    assert fit.bic == pytest.approx(3 * np.log(GROUPS * SIZE) - 2 * exact.loglik)
    assert_allclose(fit.covariance, exact.covariance, rtol=1e-6, atol=1e-10)
    assert_allclose(fit.interval("sd", 2), exact.interval("sd", 2), rtol=1e-5)
    grid = {"size": 4, "limits": [(0.3, 1.2), (0.8, 1.3)]}
    ours, theirs = (f.contour("sd", "sigma", **grid).delta_w for f in (fit, exact))
    assert_allclose(ours, theirs, atol=1e-5)

    def share(sd, sigma):
        return sd**2 / (sd**2 + sigma**2)

    assert_allclose(fit.interval(share), exact.interval(share), rtol=1e-4)


def test_a_function_of_the_latent_variables(fit, exact):
    means = DATA["y"].reshape(GROUPS, SIZE).mean(axis=1)

    def shrunk(mu, sd, sigma):
        return mu + (means - mu) * SIZE * sd**2 / (SIZE * sd**2 + sigma**2)

    ours, modes = fit.propagate(lambda mu, u: mu + u), exact.propagate(shrunk)
    scatter = 1 / (SIZE / exact.values["sigma"] ** 2 + 1 / exact.values["sd"] ** 2)
    assert_allclose(ours.value, modes.value, rtol=1e-7)
    assert_allclose(ours.covariance, modes.covariance + scatter * np.eye(GROUPS), atol=1e-8)
    assert_allclose(fit.propagate(lambda u: u).error, fit.errors["u"], rtol=1e-8)


def test_a_variance_on_its_bound_is_tested_against_a_mixture(fit):
    plain = jm.fit(
        lambda y, mu, sigma: jm.observe(y, Normal(mu, sigma)), DATA, {"mu": 0, "sigma": 1}
    )
    statistic = 2 * (fit.loglik - plain.loglik)
    for null in (plain, fit.refit(fixed={"sd": 0})):
        ratio = jm.likelihood_ratio(null, fit)
        assert ratio.pvalue == pytest.approx(stats.chi2.sf(statistic, 1) / 2, rel=1e-5)
    assert_allclose(jm.compare(plain, fit).aic, [plain.aic, 6 - 2 * fit.loglik])


def test_toys_draw_new_latent_values(fit):
    study, values = fit.toys(300), fit.values
    assert study.failed == 0
    variance = (values["sd"] ** 2 + values["sigma"] ** 2 / SIZE) / GROUPS
    assert study.variance["mu"] == pytest.approx(variance, rel=0.25)
    assert study.fits.values["u"].shape == (300, GROUPS)


def test_toys_of_a_series_have_its_covariance():
    def series(y, phi, u):
        return {
            "y": jm.observe(y, Normal(u, 0.5)),
            "first": jm.observe(u[0], Normal(0, 1)),
            "rest": jm.observe(u[1:], Normal(phi * u[:-1], jnp.sqrt(1 - phi**2))),
        }

    settings = Settings(Signature(series), "hessian", None, np.dtype(float), latent=("u",), nodes=1)
    problem = build_problem(settings, {"y": np.ones(6)}, {"phi": 0.7, "u": np.zeros(6)}, None, None)
    (toys,) = toy_problems(problem, problem.start, 20_000, seed=0)
    expected = 0.7 ** abs(np.arange(6) - np.arange(6)[:, None]) + 0.25 * np.eye(6)
    assert_allclose(np.cov(toys.inputs[toys.per_fit.index(True)].T), expected, atol=0.05)


def test_saving(fit, tmp_path):
    fit.save(tmp_path / "latent.fit")
    for path in (tmp_path / "latent.fit", Path(__file__).parents[1] / "fixtures/version2.fit"):
        loaded = jm.load(path)
        assert_allclose(loaded.values["u"], fit.values["u"], rtol=1e-7)
        assert_allclose(loaded.errors["u"], fit.errors["u"], rtol=1e-7)
        assert "Laplace" in str(loaded)
    assert_allclose(loaded.attach(one_way, DATA).interval("mu"), fit.interval("mu"), rtol=1e-6)


def test_derivatives_through_the_fit():
    def ours(y):
        fit = jm.fit(one_way, DATA | {"y": y}, START, latent=["u"], nodes=1)
        return fit.values["sd"] + fit.errors["mu"] + fit.values["u"][0]

    def theirs(y):
        rows = y.reshape(GROUPS, SIZE)
        within, between = rows.var(axis=1, ddof=1).mean() / SIZE, rows.mean(axis=1).var()
        mode = (rows[0].mean() - y.mean()) * (1 - within / between)
        return jnp.sqrt(between - within) + jnp.sqrt(between / GROUPS) + mode

    with jax.enable_x64(True):
        assert_allclose(jax.grad(ours)(DATA["y"]), jax.grad(theirs)(DATA["y"]), atol=1e-8)


def test_gamma_frailties_give_a_negative_binomial():
    def frail(n, mean, shape, u):
        log_density = Gamma(shape, 1.0).log_prob(jnp.exp(u)) + u
        return {"n": jm.observe(n, Poisson(mean / shape * jnp.exp(u))), "u": log_density}

    n = np.random.default_rng(0).negative_binomial(2, 0.4, 80)
    fit = jm.fit(frail, {"n": n}, {"mean": 1, "shape": 1, "u": np.zeros(80)}, latent="u")
    model = lambda n, mean, shape: jm.observe(n, NegativeBinomial(mean, shape))  # noqa: E731
    exact = jm.fit(model, {"n": n}, {"mean": 1, "shape": 1})
    assert fit.loglik == pytest.approx(exact.loglik, abs=1e-3)
    assert abs(fit.values["shape"] - exact.values["shape"]) < 0.005 * exact.errors["shape"]


def test_a_poor_laplace_approximation_warns():
    def binary(y, g, h, a, sd, u, v):
        rows = Bernoulli(logits=a + u[g] + v[h]).log_prob(y)
        return {"y": rows, "u": jm.observe(u, Normal(0, sd)), "v": jm.observe(v, Normal(0, 0.3))}

    rng, g = np.random.default_rng(0), np.arange(300).repeat(2)
    data = {"y": rng.logistic(size=600) < rng.normal(0, 2, 300)[g], "g": g}
    start = {"a": 0, "sd": 1, "u": np.zeros(300), "v": np.zeros(5)}
    with pytest.warns(jm.FitWarning, match="estimated to bias sd"):
        jm.fit(binary, data | {"h": rng.integers(5, size=600)}, start, latent=["u", "v"])


def bare(y, g, mu, sd, sigma, u):
    data = -jnp.sum((y - mu - u[g]) ** 2) / (2 * sigma**2) - len(y) * jnp.log(sigma)
    return data - jnp.sum(u**2) / (2 * sd**2) - len(u) * jnp.log(sd)


@pytest.mark.parametrize("model", [one_way, bare])
def test_maximising_over_random_effects_warns(model):
    with pytest.raises(jm.FitWarning, match=r"latent=\['u'\]"):
        jm.fit(model, DATA, START)


@pytest.mark.filterwarnings("ignore:[A-Z_]+. ")
def test_maximising_over_scaled_effects_warns():
    def scaled(y, g, mu, sd, sigma, u):
        return {"y": Normal(mu + sd * u[g], sigma).log_prob(y), "u": -(u**2) / 2}

    with pytest.raises(jm.FitWarning, match=r"latent=\['u'\]"):
        jm.fit(scaled, DATA, START, max_steps=50)


def test_effects_with_a_known_spread_do_not_warn():
    assert jm.fit(one_way, DATA, START, fixed={"sd": 1}).ok


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"latent": ["uu"]}, "Did you mean 'u'"),
        ({"nodes": 0}, "whole number"),
        ({"latent": None, "nodes": 3}, "name them in `latent`"),
        ({"bounds": {"u": (0, 1)}}, "cannot have `bounds`"),
        ({"fixed": {"u[0]": 0}}, "cannot be in `fixed`"),
        ({"weights": np.ones(60)}, "not independent"),
        ({"covariance": "fisher"}, "observed information"),
        ({"data": DATA | {"g": GROUP + 1}}, "Indices count from 0 to 11"),
        ({"start": START | {"sigma": -1}}, "start"),
        ({"latent": ["u", "mu"], "nodes": 9}, "small independent blocks"),
    ],
)
def test_refusals(change, text):
    with pytest.raises(ValueError, match=text):
        jm.fit(one_way, **{"data": DATA, "start": START, "latent": ["u"]} | change)


def test_too_many_dense_variables_are_refused():
    def walk(y, sd, u):
        return {"y": jm.observe(y, Normal(sd * jnp.cumsum(u), 1)), "u": -(u**2) / 2}

    with pytest.raises(ValueError, match="limit for dense ones is 2,000"):
        jm.fit(walk, {"y": np.zeros(2500)}, {"sd": 1, "u": np.zeros(2500)}, latent=["u"])


def test_what_needs_rows_refuses(fit):
    calls = [fit.goodness_of_fit, fit.plot, fit.bias_corrected]
    calls += [
        lambda: fit.bootstrap(10),
        lambda: fit.upper_limit("mu"),
        lambda: fit.interval("u[0]"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="latent"):
            call()
