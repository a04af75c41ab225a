"""Derivatives through a fit, against closed forms, and models with unusual derivatives."""

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

X = np.linspace(0, 2, 12)
Y = np.random.default_rng(0).normal(1 + 2 * X, 0.3)
QUICKLY = {"xla_backend_optimization_level": 0}


def run(function, *arguments):
    with jax.enable_x64():
        return jax.device_get(
            jax.jit(function, compiler_options=QUICKLY)(*map(jnp.asarray, arguments))
        )


def test_second_derivatives_in_a_closure_the_weights_and_the_start():
    def through(p):
        fit = jm.fit(
            lambda y, a: norm.logpdf(y, a * X ** p[0]), {"y": Y}, {"a": p[2]}, weights=1 + p[1] * X
        )
        return jnp.stack([fit.values["a"], fit.errors["a"]])

    def closed_form(p):
        u, w = X ** p[0], 1 + p[1] * X
        a = jnp.sum(w * u * Y) / jnp.sum(w * u * u)
        return jnp.stack([a, jnp.linalg.norm(w * u * (Y - a * u)) / jnp.sum(w * u * u)])

    found, expected = (run(jax.hessian(f), [1.3, 0.5, 1.0]) for f in (through, closed_form))
    assert_allclose(found, expected, atol=1e-9)


def test_bounds_fixed_values_and_interval_ends():
    def through(p):
        fit = jm.fit(
            lambda y, a, b, sigma: norm.logpdf(y, a + b * X, sigma), {"y": Y}, {"a": 0, "b": 0},
            bounds={"b": (None, p[0])}, fixed={"sigma": p[1]},
        )  # fmt: skip
        return jnp.stack(
            [fit.values["a"], fit.values["b"], *fit.interval("a", 2), fit.interval("b")[1]]
        )

    def closed_form(p):
        a, error = Y.mean() - p[0] * X.mean(), p[1] / np.sqrt(12)
        return jnp.stack([a, p[0], a - 2 * error, a + 2 * error, p[0]])

    found, expected = (
        run(lambda p, f=f: (f(p), jax.jacrev(f)(p)), [1.0, 0.3]) for f in (through, closed_form)
    )
    assert_allclose(found[0], expected[0])
    assert_allclose(found[1], expected[1], atol=1e-7)


def test_flat_direction_spoils_nothing():
    def through(y):
        fit = jm.fit(
            lambda y, c, p, q: norm.logpdf(y, c + p * q * X), {"y": y}, {"c": 0, "p": 1, "q": 2}
        )
        return fit.values["c"] + fit.errors["c"]

    assert_allclose(
        run(jax.grad(through), Y), np.linalg.pinv(np.column_stack([X**0, X]))[0], atol=1e-7
    )


def test_masked_failure_in_a_batch_leaves_no_nan():
    ys = np.stack([Y, Y * np.nan, 2 * Y])

    def loss(gain, ys):
        fits = jm.fit_batch(
            lambda y, a: norm.logpdf(gain * y, a, gain), {"y": jm.each(ys)}, {"a": 0}
        )
        return jnp.where(
            fits.ok, fits.values["a"] + fits.errors["a"] + fits.correlation[:, 0, 0], 0
        ).sum()

    by_gain, by_data = run(jax.grad(loss, (0, 1)), 1.5, ys)
    assert_allclose(by_gain, 3 * Y.mean() + 2 / np.sqrt(12))
    assert_allclose(by_data, np.outer([1, 0, 1], X**0) * 1.5 / 12, atol=1e-12)


def test_inside_scan_and_nested_vmaps_in_float32():
    def step(total, y):
        return total + jm.fit(norm.logpdf, {"x": y}, {"loc": total}).values["loc"], None

    def total(ys):
        return jax.lax.scan(step, 0.0, ys)[0]

    slopes = jax.jit(jax.vmap(jax.vmap(jax.grad(total))), compiler_options=QUICKLY)(
        jnp.ones((2, 3, 2, 4))
    )
    assert_allclose(slopes, 0.25, rtol=1e-5)


DECAY = np.random.default_rng(0).normal(3 * np.exp(-0.8 * X), 0.1)
START = {"first": 2, "rate": 1}


@pytest.fixture(scope="module")
def closed_decay():
    return jm.fit(
        lambda y, first, rate: norm.logpdf(y, first * jnp.exp(-rate * X), 0.1), {"y": DECAY}, START
    )


def assert_same(fit, expected, rtol=1e-6):
    assert fit.ok
    assert_allclose(
        [*fit.values.values(), *fit.errors.values()],
        [*expected.values.values(), *expected.errors.values()],
        rtol=rtol,
    )


def solved(first, rate, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.Tsit5(), 0, 2, 0.05, first, rate,
        saveat=diffrax.SaveAt(ts=X), **options,
    ).ys  # fmt: skip


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.ForwardMode])
def test_ode(adjoint, closed_decay):
    def model(y, first, rate):
        return jm.observe(y, Normal(solved(first, rate, adjoint=adjoint()), 0.1))

    assert_same(jm.fit(model, {"y": DECAY}, START), closed_decay)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_solver_that_raises_gets_the_cure():
    def model(y, first, rate):
        return norm.logpdf(y, solved(first, rate, adjoint=diffrax.ForwardMode(), max_steps=10))

    with pytest.raises(ValueError, match="throw=False"):
        jm.fit(model, {"y": DECAY}, START)


def test_model_with_only_a_first_derivative(closed_decay):
    def on_host(function, x):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
        )

    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (g * on_host(np.exp, x),))
    with jax.enable_x64():
        fit = jm.fit(
            lambda y, first, rate: norm.logpdf(y, first * exp(-rate * X), 0.1), {"y": DECAY}, START
        )
    assert_same(fit, closed_decay)
    assert "differences of its exact gradient" in str(fit)
    assert "differences" not in str(closed_decay)


def test_scan_and_linear_solve(closed_decay):
    def model(y, first, rate):
        factor = jnp.linalg.solve(jnp.exp(rate * X[1]) * jnp.eye(2), jnp.ones(2))[0]
        return jax.lax.scan(
            lambda level, y: (level * factor, norm.logpdf(y, level, 0.1)), first, y
        )[1]

    assert_same(jm.fit(model, {"y": DECAY}, START), closed_decay)


def test_networks_as_parameters(tmp_path):
    layer, dense = equinox.nn.Linear(1, 1, key=jax.random.key(0)), linen.Dense(1)

    def module(y, net):
        return norm.logpdf(y, jax.vmap(net)(X[:, None])[:, 0])

    fit = jm.fit(module, {"y": Y}, {"net": layer})
    assert_allclose(
        [fit.values["net"].weight[0, 0], fit.values["net"].bias[0]], np.polyfit(X, Y, 1)
    )
    fit.save(tmp_path / "net.fit")
    again = jm.load(tmp_path / "net.fit").attach(module, {"y": Y}, like={"net": layer})
    assert_allclose(again.refit().errors["net"].bias, fit.errors["net"].bias)

    start = dense.init(jax.random.key(0), X[:, None])
    fit = jm.fit(
        lambda y, net: norm.logpdf(y, dense.apply(net, X[:, None])[:, 0]), {"y": Y}, {"net": start}
    )
    assert_allclose(fit.values["net"]["params"]["kernel"], np.polyfit(X, Y, 1)[0])


def test_parts_of_a_module_that_are_not_numbers_are_left_alone():
    def model(y, net):
        return norm.logpdf(y, net.layers[1](net.layers[0](jnp.ones(1))))

    net = equinox.nn.Sequential(
        [equinox.nn.Linear(1, 1, False, key=jax.random.key(0)), equinox.nn.Lambda(jnp.exp)]
    )
    assert_allclose(
        jm.fit(model, {"y": Y}, {"net": net}).values["net"].layers[0].weight, np.log(Y.mean())
    )


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_first_stage(optimizer, closed_decay):
    fit = jm.fit(
        closed_decay._source.settings.model.function, {"y": DECAY}, START, optimizer=optimizer
    )
    assert_same(fit, closed_decay)
    assert fit.steps < closed_decay.steps


def test_many_parameters():
    rng = np.random.default_rng(0)
    group = np.arange(8000) % 400
    n = rng.poisson(np.exp(rng.normal(2, 0.5, 400))[group])
    fit = jm.fit(
        lambda n, g, b: jm.observe(n, Poisson(jnp.exp(b[g]))),
        {"n": n, "g": group},
        {"b": np.zeros(400)},
    )
    totals = np.bincount(group, n)
    assert_allclose([fit.values["b"], fit.errors["b"]], [np.log(totals / 20), totals**-0.5])
