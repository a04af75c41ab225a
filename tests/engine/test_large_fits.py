"""Threads and a start from a sample change nothing but the time."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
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
