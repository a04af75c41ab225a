"""Sums in blocks and over flat images equal those of the program as it was traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle import distributions as jd

ROWS = 13_001
RNG = np.random.default_rng(0)
X, TABLE = RNG.uniform(0.1, 3, ROWS), RNG.normal(size=(ROWS, 3))
IMAGE, PIXELS = RNG.poisson(5, (701, 21)), np.arange(21.0)


def spot(image, p):
    down, across = np.arange(len(image))[:, None], PIXELS[: image.shape[1]]
    shape = jnp.exp(-((down / (9 * p[1])) ** 2)) * erf(across / p[2])
    return poisson.logpmf(image, p[0] + shape)


def events(x, p):
    parts = [jd.Normal(p[0], p[1]), jd.Truncated(jd.Exponential(p[2]), 0, 3)]
    return jd.Mixture([0.3], parts).log_prob(x)


MODELS = {
    "table": (lambda table, p: norm.logpdf(table, p, p[0]), {"table": TABLE}),
    "product": (lambda t, x, p: norm.logpdf(x, jnp.tanh(t @ p) + t[:, 1]), {"t": TABLE, "x": X}),
    "normalised": (lambda x, p: jnp.log(x ** p[0] / jnp.mean(x ** p[1])) * p[2], {"x": X}),
    "shifted": (lambda x, p: norm.logpdf(x[1:], p[0] * x[:-1] + p[1], p[2]), {"x": X}),
    "mixture": (events, {"x": X}),
    "long image": (spot, {"image": IMAGE}),
    "small image": (spot, {"image": IMAGE[:5, :7]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_value_score_and_hessian(name):
    (model, data), at = MODELS[name], np.array([1.2, 0.7, 2.1])
    weights = np.random.default_rng(1).integers(0, 3, len(jax.eval_shape(model, **data, p=at)))
    # Rows that are normalised by their sum cannot be repeated by `frequencies`.
    factors = {"weights" if name == "normalised" else "frequencies": weights}
    with pytest.warns(jm.FitWarning, match="MAX_STEPS"):
        fit = jm.fit(model, data, {"p": at}, covariance="hessian", max_steps=0, **factors)

    def plain(p):
        return jnp.sum(weights * model(**data, p=p).T)

    with jax.enable_x64():
        expected = jax.jit(lambda p: (plain(p), jax.grad(plain)(p), jax.hessian(plain)(p)))(at)
    for found, known in zip((fit.loglik, fit.score, fit.hessian), expected, strict=True):
        assert_allclose(found, known, rtol=1e-9, atol=1e-8)


def test_sandwich_over_joined_runs():
    y = np.random.default_rng(2).standard_t(5, 200_001)
    runs, weights = np.split(np.arange(len(y)), [1, 150_000]), 1.0 + np.arange(len(y)) % 3

    def model(y, a, b):
        means = [jnp.full(len(run), mean) for run, mean in zip(runs, (a, b, a), strict=True)]
        return jm.observe(y, jd.Normal(jnp.concatenate(means), 1))

    fit = jm.fit(model, {"y": y}, {"a": 1, "b": 1}, weights=weights)
    for name, rows in {"a": np.concatenate(runs[::2]), "b": runs[1]}.items():
        mean = np.average(y[rows], weights=weights[rows])
        error = np.linalg.norm(weights[rows] * (y[rows] - mean)) / weights[rows].sum()
        assert_allclose([fit.values[name], fit.errors[name]], [mean, error])


def test_sandwich_over_blocks_of_a_table():
    weights = RNG.uniform(0.5, 2, ROWS)
    fit = jm.fit(
        lambda table, a: norm.logpdf(table, a), {"table": TABLE}, {"a": 1}, weights=weights
    )
    scores = weights * (TABLE - np.average(TABLE.mean(axis=1), weights=weights)).sum(axis=1)
    assert_allclose(fit.errors["a"], np.linalg.norm(scores) / (3 * weights.sum()))
