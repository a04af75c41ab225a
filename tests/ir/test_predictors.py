"""Rows that feel many parameters through few numbers equal plain JAX, in every spelling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson
from jaxmle.engine import compile as policy
from tests.ir.test_many_models import by_jets, checked_jets

ROWS = 13_020
RNG = np.random.default_rng(0)
X, Y, DESIGN = RNG.uniform(0.1, 3, ROWS), RNG.normal(size=ROWS), RNG.normal(size=(ROWS, 14))
GROUP, OTHER = RNG.integers(0, 14, (2, ROWS))


def peaks(x, y, p):
    height, centre, width = p.reshape(3, -1, 1)
    return norm.logpdf(y, jnp.sum(height * jnp.exp(-(((x - centre) / width) ** 2)), axis=0))


def columns(x, y, p):
    scores = jax.nn.log_softmax(DESIGN @ p.reshape(14, 2))
    return scores[:, 0] * x + scores[:, 1] * y


def constrained(x, y, p):
    return jnp.sum(jnp.cos(y - jnp.exp(p)[GROUP])) + jnp.sum(norm.logpdf(jnp.diff(p))) * p[0]


# Each has its number of parameters, and of predictors.
MODELS = {
    "groups": (lambda x, y, p: norm.logpdf(y, p[GROUP] * jnp.exp(-x * p[14]), p[15]), 16, 1),
    "contests": (lambda x, y, p: jax.nn.log_sigmoid(y * (p[GROUP] - p[OTHER])), 14, 2),
    "pairs of labels": (lambda x, y, p: jnp.sin(y * p.reshape(7, 2)[GROUP // 2, OTHER % 2]), 14, 1),
    "clipped": (lambda x, y, p: jnp.sin(y * p.at[2 * GROUP - 9].get(mode="clip")), 14, 1),
    "filled": (lambda x, y, p: jnp.sin(y * jnp.take(p, GROUP + 3, fill_value=2.0)), 14, 1),
    "rows of a table": (lambda x, y, p: jnp.sin(y * p.reshape(14, 2)[GROUP].prod(1)), 28, 2),
    "written twice": (lambda x, y, p: y * (DESIGN @ p) - jnp.logaddexp(0, DESIGN @ p), 14, 1),
    "summed product": (lambda x, y, p: jnp.sin(y + (DESIGN * p[1:]).sum(1) * p[0]), 15, 1),
    "both kinds": (lambda x, y, p: norm.logpdf(y, p[14:] @ DESIGN.T, p[:14][GROUP]), 28, 2),
    "knots": (lambda x, y, p: jnp.sin(y * jnp.interp(x, jnp.linspace(0, 3, 20), p)), 20, 2),
    "columns": (columns, 28, 2),
    "constrained": (constrained, 14, 1),
    "curves": (lambda x, y, p: jnp.sin(y.reshape(14, -1) - p[1:, None] * x[:930] ** p[0]), 15, 1),
    "columns of a table": (lambda x, y, p: jnp.sin(y.reshape(-1, 14) * p * p.sum()), 14, 1),
    "with a constant": (lambda x, y, p: jnp.sin(y * p[GROUP]).sum() - jnp.log(x).sum(), 14, 1),
    "nine peaks": (peaks, 27, 0),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_derivatives(name):
    density, size, count = MODELS[name]
    p, direction = np.random.default_rng(1).uniform(0.5, 1.5, (2, size))
    plan = checked_jets(density, {"x": X, "y": Y}, p, direction, rtol=1e-9, atol=1e-8)
    assert sum(len(inputs.predictors) for inputs in plan.row_inputs if inputs) == count


def test_many_parameters_that_all_meet_get_no_jets():
    def density(x, y, p):
        return peaks(x, y, p[:15]) * peaks(y, x, p[15:30]) * peaks(x, x, p[30:])

    with pytest.raises(AssertionError, match=r"\.jets"):
        checked_jets(density, {"x": X, "y": Y}, np.ones(45), np.ones(45))


def test_a_product_that_is_not_on_the_rows_is_no_predictor(heavy):
    """Each of 1,500 groups has its own covariates."""
    covariates, group = DESIGN[:1500], np.arange(ROWS) % 1500
    fit = jm.fit(
        lambda y, b: norm.logpdf(y, (covariates @ b)[group]), {"y": Y}, {"b": np.zeros(14)}
    )
    assert_allclose(fit.values["b"], np.linalg.lstsq(covariates[group], Y)[0], atol=1e-10)


def test_coefficients_from_a_loop_that_has_no_reverse_mode():
    def density(x, y, p):
        rounds = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.cos(s[1])), (0, p))
        return jnp.sin(y * rounds[1][GROUP] + rounds[1][14:][OTHER])

    p, data = np.linspace(0.1, 1, 28), {"x": X, "y": Y}
    plan, expand = by_jets(density, data, p)
    with jax.enable_x64():
        expected = jax.jit(jax.jacfwd(jax.jacfwd(lambda p: density(X, Y, p).sum())))(p)
        assert_allclose(-jax.jit(expand)(p).curvature, expected, rtol=1e-9, atol=1e-9)
    assert plan.row_inputs


@pytest.fixture
def heavy(monkeypatch):
    monkeypatch.setattr(policy, "HEAVY_SECONDS", -1)


def uses_predictors(fit):
    executables = fit._source.executables
    return executables.verified and any(executables.fastest.row_inputs)


def test_rates_of_many_groups_are_their_means(heavy):
    """So many parameters would otherwise begin with L-BFGS. One rate is fixed."""
    group = np.arange(ROWS) % 310
    n, repeats = np.random.default_rng(2).poisson(9, ROWS), 1 + np.arange(ROWS) % 3

    def model(n, group, rate):
        return jm.observe(n, Poisson(rate[group]))

    data, start = {"n": n, "group": group}, {"rate": np.full(310, 5.0)}
    fit = jm.fit(model, data, start, fixed={"rate[0]": 4}, frequencies=repeats)
    counts, rows = np.bincount(group, n * repeats)[1:], np.bincount(group, repeats)[1:]
    assert uses_predictors(fit)
    assert_allclose(fit.values["rate"][1:], counts / rows)
    assert_allclose(fit.errors["rate"][1:], np.sqrt(counts) / rows, rtol=1e-6)


def test_a_regression_whose_unused_rows_are_nan():
    used, design = np.arange(ROWS) % 5 > 0, DESIGN.copy()
    design[~used] = np.nan

    def model(design, y, b):
        return jnp.where(jnp.isnan(design[:, 0]), 0, norm.logpdf(y, design @ b))

    fit = jm.fit(model, {"design": design, "y": Y}, {"b": np.zeros(14)})
    assert any(fit._source.executables.fastest.row_inputs)
    assert_allclose(fit.values["b"], np.linalg.lstsq(DESIGN[used], Y[used])[0], atol=1e-10)
    assert_allclose(fit.covariance, np.linalg.inv(DESIGN[used].T @ DESIGN[used]), atol=1e-12)


def test_the_units_of_a_sandwich_stay_rows_of_the_table(heavy):
    table = DESIGN + Y[:, None]
    weights = np.random.default_rng(3).uniform(0.5, 2, ROWS)
    fit = jm.fit(
        lambda table, mean: jm.observe(table, Normal(mean, 1)),
        {"table": table},
        {"mean": np.zeros(14)},
        weights=weights,
    )
    scores = weights[:, None] * (table - np.average(table, axis=0, weights=weights))
    assert uses_predictors(fit)
    assert_allclose(fit.covariance, scores.T @ scores / weights.sum() ** 2, rtol=1e-8)


@pytest.mark.parametrize("rows", [100, ROWS])
def test_a_batch_of_regressions(heavy, rows):
    y = np.random.default_rng(4).normal(size=(3, rows))
    fits = jm.fit_batch(
        lambda design, y, b: norm.logpdf(y, design @ b),
        {"design": DESIGN[:rows], "y": jm.each(y)},
        {"b": np.zeros(14)},
    )
    assert uses_predictors(fits)
    assert_allclose(fits.values["b"], np.linalg.lstsq(DESIGN[:rows], y.T)[0].T, atol=1e-10)


def test_the_gradient_of_a_group_mean_through_a_fit(heavy):
    def mean(y):
        fit = jm.fit(lambda y, a: norm.logpdf(y, a[GROUP]), {"y": y}, {"a": jnp.zeros(14)})
        return fit.values["a"][3]

    with jax.enable_x64():
        assert_allclose(jax.grad(mean)(Y), (GROUP == 3) / np.sum(GROUP == 3), atol=1e-12)
