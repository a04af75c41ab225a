"""Batches as users need them: mixed fortunes, ragged data, devices and files."""

import itertools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxmle as jm
from benchmarks import spots
from benchmarks.timing import flat
from jaxmle.engine.blocks import Blocks
from jaxmle.solver import cma_es

START = {"loc": 0, "scale": 1}


@pytest.fixture(scope="module")
def images():
    grid, counts, starts = spots.simulate(2100)
    return grid, counts, starts, spots.fit(grid, counts, starts)


def test_batch_agrees_with_single_fits_and_float32_with_float64(images):
    grid, counts, starts, fits = images
    for i in (0, 1234):
        one = jm.fit(
            spots.spot, grid | {"n": counts[i]}, dict(zip(spots.NAMES, starts[i], strict=True))
        )
        assert_allclose((flat(fits[i].values) - flat(one.values)) / flat(one.errors), 0, atol=1e-6)
        assert_allclose(fits.covariance[i], one.covariance, rtol=1e-4, atol=1e-8)
    rough = spots.fit(grid, counts, starts, dtype="float32")
    assert rough.ok.all()
    assert rough.values["x0"].dtype == np.float32
    assert np.abs((flat(rough.values) - flat(fits.values)) / flat(fits.errors)).max() < 0.02


def test_hopeless_fits_get_their_own_status_and_disturb_nobody(images):
    grid, counts, starts, clean = images
    counts = counts.copy()
    counts[::100], counts[1::100, 3, 3] = 0, np.nan
    fits, spoilt = spots.fit(grid, counts, starts), np.arange(len(counts)) % 100 < 2
    assert_array_equal(fits.ok, ~spoilt)
    assert_array_equal(fits.values["x0"][~spoilt], clean.values["x0"][~spoilt])
    assert fits[1].status is jm.Status.NOT_FINITE
    assert fits[0].status in (jm.Status.NOT_SMOOTH, jm.Status.NO_MAXIMUM)
    assert "2,058 CONVERGED" in str(fits)
    assert fits.to_frame()["status"].value_counts()["NOT_FINITE"] == 21


def test_images_of_zeros_reach_the_top_without_a_search(images, monkeypatch):
    """A third of the first ascents stop at an edge, well below a mean of zero everywhere."""
    grid, counts, starts, _ = images
    searched, search = [], cma_es.search
    monkeypatch.setattr(cma_es, "search", lambda *a: searched.append(len(a[1])) or search(*a))
    fits = spots.fit(grid, np.zeros_like(counts[:60]), starts[:60])
    assert_allclose(fits.loglik, 0, atol=1e-4)
    assert not fits.ok.any()
    assert sum(searched) < 3


def test_a_batch_finds_the_corner_of_a_support():
    """Every attempt stops at an edge, and only a search leads along it."""
    x = np.random.default_rng(0).uniform(1, 3, (20, 30))

    def model(x, centre, half):
        return jm.observe(x, jm.distributions.Uniform(centre - half, centre + half))

    fits = jm.fit_batch(model, {"x": jm.each(x)}, {"centre": 2.5, "half": 4})
    assert set(fits.status) == {jm.Status.NOT_SMOOTH}
    assert_allclose(fits.values["half"], np.ptp(x, axis=1) / 2, atol=1e-7)
    assert_allclose(fits.values["centre"], (x.min(axis=1) + x.max(axis=1)) / 2, atol=1e-7)


def test_a_runaway_is_recognised_in_tens_of_steps():
    """Ever narrower and higher spots come ever closer to four equal pixels on a flat image."""
    grid, _, starts = spots.simulate(3)
    counts = np.full((3, 7, 7), 10.0)
    counts[:, 2:4, 3:5] = np.reshape([14, 16, 20], (3, 1, 1))
    fits = spots.fit(grid, counts, starts)
    assert set(fits.status) <= {jm.Status.NOT_IDENTIFIED, jm.Status.NO_MAXIMUM}
    assert_allclose(fits.loglik, stats.poisson.logpmf(counts, counts).sum((1, 2)), atol=2e-3)
    assert fits.steps.max() < 5 * 60  # for all five attempts


def test_a_batch_creeps_up_to_a_bound_where_the_derivatives_are_nan():
    def model(x, w, mu):
        return jnp.logaddexp(jnp.log(w) + norm.logpdf(x, 6), jnp.log1p(-w) + norm.logpdf(x, mu))

    x = np.random.default_rng(0).normal(size=(4, 50))
    fits = jm.fit_batch(model, {"x": jm.each(x)}, {"w": 0.5, "mu": 1}, bounds={"w": (0, 1)})
    assert_array_equal(fits.status, jm.Status.AT_BOUND)
    assert_allclose(flat(fits.values), np.column_stack([np.zeros(4), x.mean(axis=1)]), atol=1e-6)


def test_decays_normalised_by_their_sum(monkeypatch):
    """Each total is that of the counts, and each rate matches their mean time."""
    monkeypatch.setattr("jaxmle.engine.compile.HOT_SECONDS", -1)
    t = np.linspace(0, 5, 40)
    n = np.random.default_rng(0).poisson(50 * np.exp(-t), (30, 40))

    def model(n, t, total, rate):
        shape = jnp.exp(-rate * t)
        return jm.observe(n, jm.distributions.Poisson(total * shape / shape.sum()))

    fits = jm.fit_batch(model, {"n": jm.each(n), "t": t}, {"total": 300, "rate": 0.5})
    assert fits._source.executables.verified
    weights = np.exp(-np.outer(fits.values["rate"], t))
    assert_allclose(fits.values["total"], n.sum(axis=1))
    assert_allclose(fits.errors["total"], np.sqrt(n.sum(axis=1)), rtol=1e-6)
    assert_allclose(weights @ t / weights.sum(axis=1), n @ t / n.sum(axis=1))


@pytest.mark.parametrize("epoch", [1.7e9, 1.7e12])
def test_lines_against_unix_time_are_no_runaways(epoch):
    """In seconds and in milliseconds. Most slopes are within their errors of the start."""
    t, y = np.arange(20.0), np.random.default_rng(0).normal(size=(200, 20))
    data = {"t": epoch + t, "y": jm.each(y)}
    fits = jm.fit_batch(lambda t, y, a, b: norm.logpdf(y, a + b * t), data, {"a": 0, "b": 0})
    error = 1 / np.linalg.norm(t - t.mean())
    assert fits.ok.all()
    assert_allclose(fits.values["b"], np.polyfit(t, y.T, 1)[0], atol=1e-3 * error)
    assert_allclose(fits.errors["b"], error, rtol=1e-3)


def test_a_fit_depends_on_its_own_data_alone():
    rng = np.random.default_rng(0)
    grid, counts, starts = spots.simulate(2100)
    counts[:12] = rng.poisson(
        10, (12, 7, 7)
    )  # noise alone, where rounding decides where a fit ends
    order = rng.permutation(len(counts))
    whole = spots.fit(grid, counts[order], starts[order])[np.argsort(order)[:12]]
    few = spots.fit(grid, counts[:12], starts[:12])
    assert not whole.ok.all()
    assert_array_equal(whole.status, few.status)
    assert_allclose(flat(whole.values), flat(few.values), rtol=1e-9)


def test_bad_bounds_fail_their_own_fit():
    lower, start = jm.each([0.0, 0, 5]), {"loc": jm.each([1.0, -1, 1])}
    fits = jm.fit_batch(norm.logpdf, {"x": [1.0, 2.0]}, start, bounds={"loc": (lower, 4)})
    assert fits.ok.tolist() == [True, False, False]
    assert "outside its bounds" in fits[1].message


@pytest.mark.parametrize("x", [np.zeros((0, 4)), []], ids=["array", "list"])
def test_an_empty_batch_is_empty(x, tmp_path):
    def model(x, loc, scale):
        return jm.observe(x, jm.distributions.Normal(loc, scale))

    fits = jm.fit_batch(model, {"x": jm.each(x)}, START, covariance="fisher")
    fits.save(tmp_path / "none.fit")
    for empty in (
        fits,
        fits.refit(),
        jm.load(tmp_path / "none.fit").attach(model, {"x": jm.each(x)}),
    ):
        assert str(empty) == "0 fits"
        assert empty.errors["loc"].shape == empty.interval("loc")[0].shape == (0,)
        assert empty.to_frame().empty


def test_a_minority_of_slow_fits_is_not_given_up():
    starts = np.where(np.arange(2000) % 50 == 0, 1e30, 1.0)
    fits = jm.fit_batch(norm.logpdf, {"x": [-1.0, 1.0]}, {"scale": jm.each(starts)})
    assert_allclose(fits.values["scale"], 1)


def test_new_batch_size_and_memory_map_compile_nothing(images, compilations, tmp_path):
    grid, counts, starts, fits = images
    np.save(tmp_path / "spots.npy", counts[:700].astype(">u2"))
    with compilations() as seen:
        mapped = spots.fit(grid, np.load(tmp_path / "spots.npy", mmap_mode="r"), starts[:700])
    assert not seen
    assert_array_equal(mapped.loglik, fits.loglik[:700])


def test_device_arrays_give_device_results(images):
    grid, counts, starts, fits = images
    placed = spots.fit(grid, jnp.asarray(counts[:300], np.int32), starts[:300])
    assert isinstance(placed.values["x0"], jax.Array)
    assert_array_equal(placed.errors["x0"], fits.errors["x0"][:300])


def test_questions_on_a_batch(images):
    fits = images[-1][:400]
    lower, upper = fits.interval("x0")
    assert_allclose([lower[5], upper[5]], fits[5].interval("x0"), rtol=1e-7)
    volume = fits.propagate(lambda height, width: 2 * np.pi * height * width**2)
    assert_allclose(
        volume.error[5],
        fits[5].propagate(lambda height, width: 2 * np.pi * height * width**2).error,
    )
    test = fits.goodness_of_fit()
    assert_allclose(test.pvalue[5], fits[5].goodness_of_fit().pvalue)
    assert abs(test.pvalue.mean() - 0.5) < 4 / np.sqrt(12 * 400)


@pytest.mark.parametrize("reach", [3, 12])
def test_a_nan_does_not_reach_other_fits_through_a_convolution(reach):
    def blurred(height, width, xp):
        return xp.convolve(
            height * (np.arange(40) > 20),
            xp.exp(-((np.arange(-reach, reach + 1) / width) ** 2)),
            "same",
        )

    def model(y, height, width):
        return norm.logpdf(y, blurred(height, width, jnp))

    start = {"height": jm.each([2, np.nan, 2, 2]), "width": jm.each([1, 1, np.nan, 1])}
    fits = jm.fit_batch(model, {"y": blurred(3, 2, np)}, start)
    assert fits.ok.tolist() == [True, False, False, True]
    assert_allclose(fits.values["width"][fits.ok], 2)


def test_an_interrupt_stops_a_batch_before_its_remaining_blocks(images, monkeypatch):
    grid, counts, starts, _ = images
    many, begun = Blocks.inputs, itertools.count()

    def interrupted(*arguments, **options):
        if next(begun) == 5:
            raise KeyboardInterrupt
        return many(*arguments, **options)

    monkeypatch.setattr(Blocks, "inputs", interrupted)
    monkeypatch.setattr("jaxmle.engine.blocks.CORES", 2)
    with pytest.raises(KeyboardInterrupt):
        spots.fit(grid, np.tile(counts, (100, 1, 1)), np.tile(starts, (100, 1)))
    assert next(begun) < 12  # calls, of over 20


def test_a_quantile_regression_that_creeps_along_a_crease_is_finished():
    t = np.linspace(0, 10, 40)
    y, table = 1 + t / 2 + np.random.default_rng(0).laplace(size=(30, 40)), np.vander(t, 3)

    def model(y, p):
        residuals = y - table @ p
        return -jnp.maximum(0.9 * residuals, -0.1 * residuals)

    fits = jm.fit_batch(model, {"y": jm.each(y)}, {"p": np.zeros(3)})
    costs, sides = (
        np.repeat([0, 0.9, 0.1], [3, 40, 40]),
        np.hstack([table, np.eye(40), -np.eye(40)]),
    )
    bounds = [(None, None)] * 3 + [(0, None)] * 80
    best = [optimize.linprog(costs, A_eq=sides, b_eq=row, bounds=bounds).fun for row in y]
    assert_array_equal(fits.status, jm.Status.NOT_SMOOTH)
    assert_allclose(-fits.loglik, best, atol=2e-3)


def test_progress_bar(capsys):
    jm.fit_batch(norm.logpdf, {"x": [-1.0, 1.0]}, {"scale": jm.each([1, 2.0])}, progress=True)
    assert "100%" in capsys.readouterr().err


def samples(lengths):
    rng = np.random.default_rng(0)
    return [rng.normal(3, 2, length) for length in lengths]


def test_ragged_weights_and_an_empty_fit():
    xs = samples([3, 8, 0, 5])
    fits = jm.fit_batch(
        norm.logpdf, {"x": jm.each(xs)}, {"loc": 0}, weights=jm.each([x * x for x in xs])
    )
    assert fits.ok.tolist() == [True, True, False, True]
    assert_allclose(
        fits.values["loc"][fits.ok], [np.average(x, weights=x * x) for x in xs if len(x)]
    )


def test_ragged_batch_does_not_compile_for_each_length(compilations):
    xs = samples(range(5, 200, 3))
    with compilations() as seen:
        fits = jm.fit_batch(norm.logpdf, {"x": jm.each(xs)}, START)
    assert len(seen) <= 4  # the model, for one lane and for many, and the two sides of its check
    assert_allclose(fits.errors["loc"], [x.std() / np.sqrt(len(x)) for x in xs], rtol=1e-6)
    assert_allclose(fits.bic - fits.aic, [2 * np.log(len(x)) - 4 for x in xs])
    assert_allclose(np.transpose(fits.interval("loc"))[9], fits[9].interval("loc"), rtol=1e-6)
    assert_allclose(
        fits[2:4].refit(fixed={"loc": 3}).values["scale"],
        [np.sqrt(np.mean((x - 3) ** 2)) for x in xs[2:4]],
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda x, a: norm.logpdf(x - x.mean(), 0, a), np.std),
        (lambda x, a: norm.logpdf(x, a * len(x)), lambda x: x.mean() / len(x)),
        (lambda x, a: norm.logpdf(x, a * x.shape[0]), lambda x: x.mean() / len(x)),
        (
            lambda x, a: norm.logpdf(x, a / jnp.arange(x.size).max()),
            lambda x: x.mean() * (len(x) - 1),
        ),
        (
            lambda x, a: {"misfit": -0.5 * (x / a) ** 2, "norm": jnp.full_like(x, -jnp.log(a))},
            lambda x: np.sqrt(np.mean(x * x)),
        ),
    ],
    ids=["mean", "len", "shape", "arange", "two terms"],
)
def test_ragged_model_that_uses_its_length(model, expected):
    xs = samples([4, 9, 4])
    fits = jm.fit_batch(model, {"x": jm.each(xs)}, {"a": 1})
    assert_allclose(fits.values["a"], list(map(expected, xs)))


def test_a_refit_may_be_ragged_or_not():
    even, uneven = samples([4, 4]), samples([3, 5])
    fits = jm.fit_batch(
        lambda energy, mu: norm.logpdf(energy, mu), {"energy": jm.each(even)}, {"mu": 0}
    )
    ragged = fits.refit({"energy": uneven})
    assert_allclose(ragged.values["mu"], list(map(np.mean, uneven)))
    assert_allclose(ragged.refit({"energy": even}).values["mu"], fits.values["mu"])
    with pytest.raises(ValueError, match="Did you mean 'energy'"):
        ragged.refit({"Energy": jm.each(uneven)})


def test_a_ragged_batch_under_grad():
    def total(scale):
        xs = [scale * x for x in samples([3, 5])]
        return jm.fit_batch(norm.logpdf, {"x": jm.each(xs)}, {"loc": 0}).values["loc"].sum()

    assert_allclose(jax.grad(total)(1.0), sum(map(np.mean, samples([3, 5]))), rtol=1e-5)


@pytest.mark.parametrize("length", [20_011, 20_000])
def test_blocks_of_rows_give_the_closed_form(length):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=length), rng.integers(30, size=length)
    y = rng.normal(x + group / 10)
    fit = jm.fit(
        lambda x, y, a, b: norm.logpdf(y, a + b * (x - x.mean())),
        {"x": x, "y": y},
        {"a": 0, "b": 0},
    )
    assert_allclose(
        [*fit.values.values(), fit.errors["a"]], [y.mean(), np.polyfit(x, y, 1)[0], length**-0.5]
    )
    fit = jm.fit(lambda g, y, m: norm.logpdf(y, m[g]), {"g": group, "y": y}, {"m": np.zeros(30)})
    assert_allclose(fit.values["m"], np.bincount(group, y) / np.bincount(group))
    assert_allclose(fit.errors["m"], np.bincount(group) ** -0.5)


SPREAD = """
import sys, jax
if len(sys.argv) > 1:
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import numpy as np, jaxmle as jm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

x, start = np.random.default_rng(0).normal(3, 2, (1003, 9)), {"loc": 0, "scale": 1}
assert len(jax.devices()) == 4
fits = jm.fit_batch(norm.logpdf, {"x": jm.each(x)}, start, devices=jax.devices())
assert_allclose([fits.values["loc"], fits.errors["loc"]], [x.mean(1), x.std(1) / 3], rtol=1e-6)
fit = jm.fit(norm.logpdf, {"x": x.ravel()}, start, devices=jax.devices())
assert_allclose([fit.values["loc"], fit.errors["loc"]], [x.mean(), x.std() / x.size**0.5])
assert_allclose(np.diff(fit.interval("loc")), 2 * fit.errors["loc"], rtol=1e-4)
assert "CONVERGED" in str(fit)
counts = np.round(np.abs(x)) + 1  # Poisson's density has derivative rules of its own
poisson = lambda n, mean: jm.observe(n, jm.distributions.Poisson(mean))
for devices in jax.devices(), None:
    fits = jm.fit_batch(poisson, {"n": jm.each(counts)}, {"mean": 1}, devices=devices)
    assert_allclose(fits.values["mean"], counts.mean(1), rtol=1e-6)
last = jax.local_devices()[-1]
fits = jm.fit_batch(norm.logpdf, {"x": jm.each(jax.device_put(x, last))}, start)
assert fits.values["loc"].devices() == {last}
"""


def launch(devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment = {
        name: value for name, value in environment.items() if "proxy" not in name.lower()
    }
    return subprocess.Popen([sys.executable, "-c", SPREAD, *arguments], env=environment)


def finish(processes):
    try:
        return [process.wait(200) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_several_devices():
    assert finish([launch(4)]) == [0]


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert finish([launch(2, address, rank) for rank in "01"]) == [0, 0]
