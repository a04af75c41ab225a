"""What gets compiled and when, the check of rewritten programs, and interrupts."""

import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import laplace, norm
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle as jm
from jaxmle.engine import compile as policy
from jaxmle.engine import padding, progress
from jaxmle.engine.host_executor import HostExecutor
from jaxmle.ir import jets

RNG = np.random.default_rng(0)
START = {"a": 1.0, "b": 1.0, "sigma": 1.0}
_numbers = itertools.count(1)


def new_line():
    """A model that no other test has compiled."""
    unique = 1 + next(_numbers) * 2.0**-40
    return lambda x, y, a, b, sigma: norm.logpdf(y, a + b * x * unique, sigma)


def line_data(rows):
    x = np.linspace(0, 1, rows)
    return {"x": x, "y": RNG.normal(2 + 3 * x, 0.5)}


def assert_line(fit, data):
    assert_allclose([fit.values["b"], fit.values["a"]], np.polyfit(data["x"], data["y"], 1))
    assert_allclose(fit.errors["sigma"], fit.values["sigma"] / np.sqrt(2 * len(data["x"])), 1e-6)


def test_one_compilation_serves_a_fit_its_intervals_and_fixed_parameters(compilations):
    data = line_data(30)
    with compilations() as seen:
        fit = jm.fit(new_line(), data, START)
        fit.intervals()
        held = fit.refit(fixed={"a": 0, "sigma": 2})
    assert len(seen) == 1
    assert held.names == ("b",)
    slope = data["x"] @ data["y"] / (data["x"] @ data["x"])
    assert_allclose([held.values["b"], held.errors["b"]], [slope, 2 / np.linalg.norm(data["x"])])


def test_new_lengths_soon_compile_nothing(compilations):
    fit = jm.fit(new_line(), line_data(500), START)
    fit.refit(line_data(470))
    with compilations() as seen:
        for data in map(line_data, range(480, 530, 11)):
            assert_line(fit.refit(data), data)
    assert not seen


def test_a_hot_model_is_fused_once(compilations):
    data = line_data(30)
    fit = jm.fit(new_line(), data, START)
    with compilations() as seen:
        for _ in range(150):
            again = fit.refit(start=START)
    assert len(seen) == 2  # the fused loop, and plain JAX to check it by
    assert_line(again, data)


@pytest.fixture
def faulty_jets(monkeypatch):
    scaled = jets.scaled
    monkeypatch.setattr(jets, "scaled", lambda factor, parts: scaled(1.01 * factor, parts))


@pytest.mark.usefixtures("faulty_jets")
@pytest.mark.parametrize("path", ["fused", "large", "jit"])
def test_a_fault_in_a_rewrite_costs_only_time(path, monkeypatch):
    data, model = line_data(30), new_line()
    if path == "jit":
        with jax.enable_x64():
            fit = jax.jit(lambda: jm.fit(model, data, START), compiler_options=policy.UNOPTIMISED)()
    else:
        monkeypatch.setattr(
            policy, *(("HOT_SECONDS", -1) if path == "fused" else ("PLAIN_SECONDS", 1))
        )
        fit = jm.fit(model, data, START).refit(start=START)
        assert fit._source.executables.verified is False
    assert_line(jax.device_get(fit), data)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_very_many_rows_are_checked_in_blocks(is_faulty, monkeypatch, request):
    monkeypatch.setattr("jaxmle.engine.evaluate.MOST_AT_ONCE", 1000)
    if is_faulty:
        request.getfixturevalue("faulty_jets")
    data = line_data(400_001)
    fit = jm.fit(new_line(), data, START)
    assert fit._source.executables.verified is not is_faulty
    assert vars(fit._source.executables)["written_blocks"].has_blocks
    assert_line(fit, data)


def test_a_fault_in_the_proof_of_padding_costs_only_time(monkeypatch):
    monkeypatch.setattr(padding, "paddable_terms", lambda *_: [None])
    xs = [np.array([1.0, 2, 6]), np.array([1.0, 2, 3, 8])]
    fits = jm.fit_batch(lambda x, s: norm.logpdf(x, x.mean(), s), {"x": jm.each(xs)}, {"s": 1})
    assert_allclose(fits.values["s"], list(map(np.std, xs)))


def test_an_interrupt_stops_a_single_fit(monkeypatch):
    run, calls = HostExecutor.run, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(HostExecutor, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jm.fit(new_line(), line_data(30), START)


def test_a_slow_model_is_never_fused(monkeypatch):
    def slow(x, a):
        return (
            -((a - 2) ** 2) + 0 * jax.lax.fori_loop(0, 10**5, lambda _, v: jnp.sin(v), a * x).sum()
        )

    monkeypatch.setattr(policy, "HOT_SECONDS", -1)
    monkeypatch.setattr(policy, "PLAIN_SECONDS", 1e-6)
    fit = jm.fit(slow, {"x": np.ones(2)}, {"a": 1.9})
    assert_allclose(fit.values["a"], 2)
    assert not fit._source.executables.fused_widths


def test_a_long_single_fit_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    jm.fit(new_line(), line_data(30), START)
    assert "step" in capsys.readouterr().err


def test_traced_fits_that_need_the_host_run_in_threads_and_in_several_blocks(monkeypatch):
    def medians(x):
        return jm.fit_batch(laplace.logpdf, {"x": jm.each(x)}, {"loc": 0.1}).values["loc"]

    monkeypatch.setattr(policy, "CPU_BLOCK", (2**14, 2))
    function = jax.jit(medians, compiler_options=policy.UNOPTIMISED)
    samples = RNG.normal(size=(4, 5, 7)).astype(np.float32)
    function(samples[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: np.asarray(function(x)), samples))
    assert_allclose(found, np.median(samples, axis=-1), atol=1e-4)


@pytest.mark.parametrize("of", ["values", "interval"])
def test_a_kink_passes_no_derivative(of):
    def shifted(by):
        fit = jm.fit(laplace.logpdf, {"x": np.array([-1, 0.2, 3]) + by}, {"loc": 0.0, "scale": 1.0})
        return fit.interval("scale") if of == "interval" else (*fit.values.values(), fit.loglik)

    with jax.enable_x64():
        assert_array_equal(
            jax.jit(jax.jacfwd(shifted), compiler_options=policy.UNOPTIMISED)(0.0), 0
        )
