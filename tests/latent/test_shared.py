"""`shared=` against the joint fit of all curves."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

T = np.linspace(0, 10, 40)
START = {"a": 50.0, "b": 5.0, "tau": 1.0}


def decay(n, t, a, b, tau):
    return jm.observe(n, Poisson(a * jnp.exp(-t / tau) + b))


def all_decays(n, t, a, b, tau):
    return decay(n, t, a[:, None], b[:, None], tau)


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    background = np.array([0, 0, 0, 2, 3, 4, 5, 6.0])[:, None]
    return rng.poisson(rng.uniform(30, 90, (8, 1)) * np.exp(-T / 2) + background)


@pytest.fixture(scope="module")
def fits(counts):
    data = {"n": jm.each(np.vstack([counts, np.full(len(T), np.nan)])), "t": T}
    return jm.fit_batch(decay, data, START, bounds={"b": (1, None)}, shared=["tau"])


def test_it_equals_the_joint_fit(counts, fits):
    start = {"a": np.full(8, 50.0), "b": np.full(8, 5.0), "tau": 1.0}
    joint = jm.fit(all_decays, {"n": counts, "t": T}, start, bounds={"b": (1, None)})
    assert joint.at_bound["b"].any()
    assert fits.shared.loglik == pytest.approx(joint.loglik, abs=1e-7)
    assert fits.shared.bic == pytest.approx(joint.bic, abs=1e-6)
    assert fits.shared.values["tau"] == pytest.approx(joint.values["tau"], rel=1e-7)
    assert fits.shared.errors["tau"] == pytest.approx(joint.errors["tau"], rel=1e-6)
    for name in START:
        assert_allclose(fits.values[name][:8], joint.values[name], rtol=1e-6)
        assert_allclose(fits.errors[name][:8], joint.errors[name], rtol=1e-5)
    assert_allclose(fits[4].covariance, joint.covariance_of("a[4]", "b[4]", "tau"), rtol=1e-5)
    assert_allclose(fits.shared.interval("tau", 2), joint.interval("tau", 2), rtol=1e-5)


def test_a_fit_without_data_is_left_out_and_counted(fits):
    assert list(fits.ok) == [True] * 8 + [False]
    assert "Shared by 8 fits" in str(fits)
    assert "1 more had no usable data" in str(fits.shared)


def test_a_blank_curve_changes_nothing(counts):
    def with_last(curve):
        data = {"n": jm.each(np.vstack([counts[3:], curve])), "t": T}
        return jm.fit_batch(decay, data, START, shared=["tau"])

    blank, missing = with_last(np.zeros(len(T))), with_last(np.full(len(T), np.nan))
    assert blank.ok.tolist() == [True] * 5 + [False]
    assert_allclose(blank.shared.values["tau"], missing.shared.values["tau"], rtol=1e-9)
    assert_allclose(blank.errors["a"][:5], missing.errors["a"][:5], rtol=1e-7)


def test_many_curves_on_an_edge_leave_no_answer():
    n = np.random.default_rng(0).poisson(20 * np.exp(-T / 1.5), (30, len(T)))
    with pytest.warns(jm.FitWarning) as caught:
        fits = jm.fit_batch(decay, {"n": jm.each(n), "t": T}, START, shared=["tau"])
    assert "`bounds` often mend them" in str(caught[0].message)
    assert not fits.shared.ok
    assert not fits.ok.any()


def test_a_shared_factor_of_each_amplitude_is_not_identified(counts):
    def scaled(n, t, a, k, tau):
        return decay(n, t, k * a, 3.0, tau)

    data, start = {"n": jm.each(counts), "t": T}, {"a": 50, "k": 1, "tau": 1}
    with pytest.warns(jm.FitWarning, match="NOT_IDENTIFIED: k is"):
        fits = jm.fit_batch(scaled, data, start, shared=["k", "tau"])
    assert not fits.ok.any()


def test_a_strongly_correlated_slope_is_identified():
    x, y = 1000 + np.arange(5.0), np.random.default_rng(0).normal(size=(6, 5))
    data = {"x": x, "y": jm.each(y)}
    fits = jm.fit_batch(
        lambda x, y, a, b: -0.5 * (y - a - b * x) ** 2, data, {"a": 0, "b": 0}, shared=["b"]
    )
    assert_allclose(fits.shared.errors["b"], (y.size * x.var()) ** -0.5, rtol=1e-7)
    test = jm.likelihood_ratio(fits.shared.refit(fixed={"b": 0}), fits.shared)
    assert_allclose(test.statistic, np.sum(y @ (x - x.mean())) ** 2 / (y.size * x.var()), 1e-6)


def test_the_shared_fits_of_two_batches_are_not_compared(counts, fits):
    other = jm.fit_batch(decay, {"n": jm.each(counts[3:]), "t": T}, START, shared=["tau"])
    with pytest.raises(ValueError, match="`shared` fits of two batches"):
        jm.compare(fits.shared, other.shared)


def test_a_shared_parameter_may_be_fixed():
    x = np.random.default_rng(0).normal(3, 2, (5, 9))
    fits = jm.fit_batch(
        sample, {"x": jm.each(x)}, {"mean": 0, "sd": 1}, shared=["sd"], fixed={"sd": 2}
    )
    assert fits.ok.all()
    assert_allclose(fits.values["mean"], x.mean(axis=1), rtol=1e-7)
    assert_allclose(fits.errors["mean"], 2 / 3, rtol=1e-7)
    assert_allclose(fits.shared.loglik, fits.loglik.sum(), rtol=1e-12)


ON_DEVICES = """
import jax, numpy as np, jaxmle as jm
from jax.scipy.stats import norm
jax.config.update("jax_num_cpu_devices", 2)
x = np.random.default_rng(0).normal(3, 2, (7, 9))
start = {"loc": 0, "scale": 1}
fits = jm.fit_batch(norm.logpdf, {"x": jm.each(x)}, start, shared=["scale"], devices=2)
np.testing.assert_allclose(fits.shared.values["scale"], x.var(axis=1).mean() ** 0.5, rtol=1e-8)
np.testing.assert_allclose(fits.values["loc"], x.mean(axis=1), rtol=1e-6)
"""


def test_a_batch_on_two_devices_gives_the_pooled_variance():
    subprocess.run([sys.executable, "-c", ON_DEVICES], check=True)


def test_it_is_saved_whole(fits):
    copy = pickle.loads(pickle.dumps(fits))
    assert str(copy) == str(fits)
    assert copy.shared.errors == fits.shared.errors


def test_the_fits_are_not_treated_as_independent(fits):
    for call in (fits.refit, lambda: fits[0].interval("a")):
        with pytest.raises(ValueError, match="as independent"):
            call()
    with pytest.raises(ValueError, match="whole batch"):
        fits.attach(decay, {})


def sample(x, mean, sd):
    return jm.observe(x, Normal(mean, sd))


def test_ragged_samples_give_the_pooled_variance():
    rng = np.random.default_rng(1)
    rows = [rng.normal(rng.normal(), 2, size) for size in rng.integers(2, 12, 5000)]
    fits = jm.fit_batch(sample, {"x": jm.each([*rows, []])}, {"mean": 0, "sd": 1}, shared="sd")
    sizes = np.array([len(row) for row in rows])
    sd = np.sqrt(sum(len(row) * row.var() for row in rows) / sizes.sum())
    assert fits.shared.values["sd"] == pytest.approx(sd, rel=1e-8)
    assert fits.shared.errors["sd"] == pytest.approx(sd / np.sqrt(2 * sizes.sum()), rel=1e-6)
    assert_allclose(fits.errors["mean"][:-1], sd / np.sqrt(sizes), rtol=1e-6)
    assert not fits.ok[-1]


def line(x, y, offset, c):
    return jm.observe(y, Normal(offset + c[0] * x + c[1] * x**2, 1))


def test_a_mapped_file_and_a_contour_of_a_linear_model(tmp_path):
    rng, x = np.random.default_rng(2), np.linspace(0, 2, 6)
    np.save(tmp_path / "y.npy", rng.integers(0, 9, (30, 6), dtype=np.uint8))
    y = np.load(tmp_path / "y.npy", mmap_mode="r")
    fits = jm.fit_batch(line, {"x": x, "y": jm.each(y)}, {"offset": 0, "c": [0, 0]}, shared=["c"])
    design = np.column_stack([x - x.mean(), x**2 - np.mean(x**2)])
    information = len(y) * design.T @ design
    best = np.linalg.solve(information, design.T @ y.sum(axis=0))
    assert_allclose(fits.shared.values["c"], best, rtol=1e-8)
    assert_allclose(fits.shared.covariance, np.linalg.inv(information), rtol=1e-8)
    contour = fits.shared.contour("c[0]", "c[1]", size=5)
    shifts = np.stack(np.meshgrid(contour.x, contour.y), axis=-1) - best
    assert_allclose(contour.delta_w, -(shifts @ information * shifts).sum(axis=-1) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"shared": ["tua"]}, "Did you mean 'tau'"),
        ({"start": START | {"tau": jm.each(np.ones(8))}}, "cannot be marked with jm.each"),
        ({"dtype": "float32"}, "float32"),
        ({"start": START | {"b": -500.0}}, "None of the 8 fits"),
    ],
)
def test_refusals(counts, change, text):
    arguments = {"start": START, "shared": ["tau"]} | change
    with pytest.raises(ValueError, match=text):
        jm.fit_batch(decay, {"n": jm.each(counts), "t": T}, **arguments)
