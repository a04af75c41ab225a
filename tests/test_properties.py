"""Properties that hold for any data."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

seeds = st.integers(0, 2**32 - 1)
units = st.integers(-12, 12).map(lambda power: 10.0**power)
T = np.linspace(0, 5, 24)
START = {"height": 5.0, "rate": 1.0, "sigma": 1.0}


def decay(t, y, height, rate, sigma):
    return jm.observe(y, Normal(height * jnp.exp(-rate * t), sigma))


def decay_data(seed):
    rng = np.random.default_rng(seed)
    return {"t": T, "y": rng.normal(rng.uniform(3, 20) * np.exp(-rng.uniform(0.3, 2) * T), 0.2)}


def assert_same(fit, expected, scales=1):
    values, known = (np.array([f.values[name] for name in START]) for f in (fit, expected))
    errors, known_errors = (np.sqrt(np.diag(f.covariance)) for f in (fit, expected))
    assert fit.ok
    assert_allclose((values / scales - known) / known_errors, 0, atol=1e-6)
    assert_allclose(errors / scales, known_errors, rtol=1e-6)


@given(seeds, units, units)
def test_units_do_not_matter(seed, time, signal):
    data, scales = decay_data(seed), np.array([signal, 1 / time, signal])
    start = dict(zip(START, scales * list(START.values()), strict=True))
    plain = jm.fit(decay, data, START)
    scaled = jm.fit(decay, {"t": T * time, "y": data["y"] * signal}, start)
    assert_same(scaled, plain, scales)
    assert_allclose(np.multiply(scaled.interval("rate"), time), plain.interval("rate"), rtol=1e-6)


@given(seeds, st.permutations(range(len(T))))
def test_row_order_does_not_matter(seed, order):
    data = decay_data(seed)
    shuffled = {name: column[order] for name, column in data.items()}
    assert_same(jm.fit(decay, shuffled, START), jm.fit(decay, data, START))


@given(seeds)
def test_a_term_may_be_split_in_two(seed):
    def split(t, y, height, rate, sigma):
        late = norm.logpdf(y[9:], height * jnp.exp(-rate * t[9:]), sigma)
        return {"early": decay(t[:9], y[:9], height, rate, sigma), "late": late}

    parts, whole = (jm.fit(model, decay_data(seed), START) for model in (split, decay))
    assert_same(parts, whole)
    assert_allclose([parts.loglik, parts.bic], [whole.loglik, whole.bic], atol=1e-9)


@given(st.lists(seeds, min_size=1, max_size=12))
def test_batch_equals_single(batch):
    rows = [decay_data(seed)["y"] for seed in batch]
    for fit, y in zip(jm.fit_batch(decay, {"t": T, "y": jm.each(rows)}, START), rows, strict=True):
        assert_same(fit, jm.fit(decay, {"t": T, "y": y}, START))


@jax.jit
def jitted_fit(data):
    return jm.fit(decay, data, START)


@given(seeds)
def test_jit_with_x64_equals_the_plain_call(seed):
    with jax.enable_x64():
        fit = jax.tree.map(np.asarray, jitted_fit(decay_data(seed)))
    assert_same(fit, jm.fit(decay, decay_data(seed), START))


@given(seeds, st.floats(-1e4, 1e4), st.floats(1e-3, 1e3))
def test_normal_sample_has_its_closed_form(seed, centre, spread):
    x = np.random.default_rng(seed).normal(centre, spread, 15)
    fit = jm.fit(norm.logpdf, {"x": x}, {"loc": 0, "scale": 1})
    assert_allclose(fit.values["loc"], x.mean(), atol=1e-6 * spread, rtol=0)
    assert_allclose(
        [fit.values["scale"], *fit.errors.values()], x.std() / np.sqrt([1, 15, 30]), rtol=1e-6
    )


@given(st.lists(st.integers(0, 10**9), min_size=5, max_size=5).filter(any))
def test_poisson_mean_has_its_closed_form(counts):
    fit = jm.fit(lambda n, mean: jm.observe(n, Poisson(mean)), {"n": [3] * 5}, {"mean": 1})
    fit = fit.refit({"n": counts})  # arbitrary counts are a poor fit, which a refit does not test
    assert_allclose(
        [fit.values["mean"], fit.errors["mean"]], [np.mean(counts), np.sqrt(sum(counts)) / 5]
    )


@given(seeds)
def test_linear_model_has_its_closed_form(seed):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(40, 12)) * 10.0 ** rng.integers(-3, 4, 12)
    y = rng.normal(size=40)
    fit = jm.fit(
        lambda X, y, beta: norm.logpdf(y, X @ beta), {"X": design, "y": y}, {"beta": np.zeros(12)}
    )
    inverse = np.linalg.pinv(design)
    assert_allclose((fit.values["beta"] - inverse @ y) / fit.errors["beta"], 0, atol=1e-7)
    assert_allclose(fit.errors["beta"], np.linalg.norm(inverse, axis=1))
