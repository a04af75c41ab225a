"""A likelihood stays a likelihood, and what is said about it is true, from many starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from scipy import stats as scipy_stats

import jaxmle as jm
from jaxmle import Status
from jaxmle import distributions as jd
from tests.solver.cases import failing, rng

DOSES = np.array([0, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3])


def test_a_shape_does_not_leap_its_pole():
    x = rng().gamma(0.3, size=300)
    fits = jm.fit_batch(stats.gamma.logpdf, {"x": x}, {"a": jm.each(np.geomspace(0.5, 100, 30))})
    assert_allclose(fits.values["a"], scipy_stats.gamma.fit(x, floc=0, fscale=1)[0], rtol=1e-5)


def test_a_singularity_that_is_no_pole_is_crossed():
    def box_cox(y, power, mean, sigma):
        return stats.norm.logpdf((y**power - 1) / power, mean, sigma) + (power - 1) * jnp.log(y)

    y = rng().normal(5, 1, 200) ** -2.0
    fit = jm.fit(box_cox, {"y": y}, {"power": 1, "mean": 0, "sigma": 1})
    assert_allclose(fit.values["power"], scipy_stats.boxcox_normmax(y, method="mle"), rtol=1e-5)


@pytest.mark.parametrize(
    ("wave", "turn"),
    [
        (lambda t, phase: jnp.cos(3 * t + phase), 2 * np.pi),
        (lambda t, phase: jnp.cos(3 * t + jnp.deg2rad(phase)), 360),
        (lambda t, phase: jnp.exp(1j * (3 * t + 2 * np.pi * phase)).real, 1),
    ],
    ids=["radians", "degrees", "complex"],
)
def test_a_phase_gets_past_its_seam_and_stays_near_its_start(wave, turn):
    def model(t, y, height, phase):
        return stats.norm.logpdf(y, height * wave(t, phase), 0.2)

    t = np.linspace(0, 10, 60)
    for share in (0.5, 0.95):
        data, start = (
            {"t": t, "y": 2 * np.cos(3 * t + 2 * np.pi * share)},
            {"height": 1, "phase": 0},
        )
        fit = jm.fit(model, data, start, bounds={"phase": (0, turn), "height": (0, None)})
        assert_allclose(fit.values["phase"], share * turn)
    fit = jm.fit(model, data, start | {"phase": 0.3 * turn}, bounds={"height": (0, None)})
    assert_allclose(fit.values["phase"], -0.05 * turn)


@pytest.mark.parametrize(
    "curve",
    [
        lambda x, k, h: 1 / (1 + (k / x) ** h),
        lambda x, k, h: jax.nn.sigmoid(h * (jnp.log(x) - jnp.log(k))),
        lambda x, k, h: jnp.exp(-((x / k) ** (h / 3))),
        lambda x, k, h: h * jnp.exp(-k / x),
        lambda x, k, h: k * jnp.sqrt(jnp.maximum(x - h / 20, 0)),
    ],
    ids=["hill", "logit", "stretched", "arrhenius", "threshold"],
)
def test_a_row_that_a_zero_makes_constant(curve):
    def model(x, y, k, h):
        return stats.norm.logpdf(y, curve(x, k, h), 0.03)

    with jax.enable_x64():
        y = rng().normal(curve(jnp.asarray(DOSES), 0.9, 2.0), 0.03)
    fit, others = (
        jm.fit(model, {"x": DOSES[first:], "y": y[first:]}, {"k": 1, "h": 1}) for first in (0, 1)
    )
    assert_allclose(list(fit.values.values()), list(others.values.values()), rtol=1e-7)
    assert_allclose(fit.covariance, others.covariance, rtol=1e-6)


def test_a_constant_row_in_reverse_mode():
    def model(x, y, weights, k):
        return stats.norm.logpdf(y, jnp.eye(9) @ weights + jnp.exp(-k / x), 1)

    fit = jm.fit(
        model, {"x": DOSES, "y": DOSES}, {"weights": np.zeros(9), "k": 1}, fixed={"weights[8]": 2.5}
    )
    assert_allclose(fit.values["k"], 3 * np.log(2))


def test_a_ridge_that_ends_on_a_bound_is_not_ok():
    def model(x, a, b):
        return stats.norm.logpdf(x, a / (a + b))

    starts = rng().uniform(0.1, 1, (2, 100))
    start, bounds = dict(zip("ab", map(jm.each, starts), strict=True)), dict.fromkeys("ab", (0, 1))
    fits = jm.fit_batch(model, {"x": [0.1, 0.3]}, start, bounds=bounds)
    assert_array_equal(fits.status, Status.NOT_IDENTIFIED)


@pytest.mark.filterwarnings("ignore::jaxmle.FitWarning")
def test_rounding_gives_free_mixture_weights_no_curvature():
    def model(x, w, mu):
        return jm.observe(x, jd.Mixture(w, [jd.Normal(mu[0], 6), jd.Normal(mu[1], 6)]))

    data = {"x": rng().normal(np.repeat([55, 80], [100, 170]), 6)}
    for w in rng().uniform(0.1, 1, (40, 2)):
        fit = jm.fit(model, data, {"w": w, "mu": [55, 80]}, bounds={"w": (0, 1)})
        assert fit.status is Status.NOT_IDENTIFIED


def test_separation_is_never_ok_even_when_refitted():
    def model(x, y, a, b):
        return y * (a + b * x) - jnp.logaddexp(0, a + b * x)

    x = rng().normal(size=(100, 40))
    data = {"x": jm.each(x), "y": jm.each(x > rng(1).uniform(-1, 1, (100, 1)))}
    fits = jm.fit_batch(model, data, {"a": 0, "b": 0})
    assert_array_equal([fits.status, fits.refit().status], Status.NO_MAXIMUM)
    assert np.isnan(fits.errors["a"]).all()
    assert "restart()" in fits[0].message


def test_a_runaway_to_a_limiting_family_leaves_the_other_errors():
    x = rng().uniform(-1, 1, 100)
    fit = failing(Status.NO_MAXIMUM, stats.t.logpdf, {"x": x}, {"df": 4, "loc": 0, "scale": 1})
    assert_allclose(list(fit.errors.values()), x.std() / np.sqrt([np.nan, 100, 200]), rtol=1e-3)


def test_a_runaway_that_squeezes_another_error_is_not_blamed_on_rounding():
    def model(t, running, shape, scale):
        return jm.observe(t, jd.Censored(jd.Weibull(shape, scale), right=running))

    data = {"t": [13467, 13760, 12011, 7798, 7928], "running": [1, 0, 1, 1, 1]}
    assert "shape" in failing(Status.NO_MAXIMUM, model, data, {"shape": 1, "scale": 1}).message


@pytest.mark.parametrize("size", [1e-31, 1e-40, 1e-70])
def test_an_answer_far_below_its_start(size):
    fit = jm.fit(stats.norm.logpdf, {"x": [-size, size]}, {"scale": 1})
    assert_allclose([fit.values["scale"], fit.errors["scale"]], [size, size / 2])


def test_the_message_names_the_right_bound():
    fit = jm.fit(
        lambda a, b: -((a - 3) ** 2) - (b + 3) ** 2,
        {},
        {"a": 0, "b": 0},
        bounds=dict.fromkeys("ab", (-1, 1)),
    )
    assert "a is on its upper bound, 1 and b is on its lower bound, -1" in fit.message


def test_a_covariance_matrix_as_a_parameter_has_no_wrong_errors():
    def model(y, matrix):
        return jm.observe(y, jd.MultivariateNormal(np.zeros(2), matrix))

    y = rng().multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 50)
    with pytest.warns(jm.FitWarning, match="not identified|not symmetric"):
        error = jm.fit(model, {"y": y}, {"matrix": np.eye(2)}).errors["matrix"][0, 0]
    assert np.isnan(error) or error == pytest.approx(np.mean(y[:, 0] ** 2) / 5, rel=1e-4)


def test_a_missing_derivative_is_explained():
    def model(x, a):
        return stats.beta.logpdf(x, a, 2.0) - jnp.log(special.betainc(a, 2.0, 0.9))

    with pytest.raises(ValueError, match=r"cannot differentiate.*jaxmle\.distributions"):
        jm.fit(model, {"x": [0.2, 0.5]}, {"a": 1})


@jax.custom_jvp
def with_a_rule(a):
    return special.gammainc(a, 3.0)


with_a_rule.defjvps(lambda tangent, _, a: tangent * jax.lax.igamma_grad_a(a, 3.0))


@pytest.mark.parametrize("cdf", [lambda a: special.gammainc(a, 3.0), with_a_rule])
def test_a_function_with_only_a_first_derivative_in_jax(cdf):
    def model(x, a):
        return stats.gamma.logpdf(x, a) - jnp.log(cdf(a))

    x = np.array([0.5, 1.0, 2.5])
    best = optimize.minimize_scalar(
        lambda a: 3 * scipy_stats.gamma.logcdf(3, a) - scipy_stats.gamma.logpdf(x, a).sum(),
        bounds=(1, 3),
        options={"xatol": 1e-9},
    )
    assert_allclose(jm.fit(model, {"x": x}, {"a": 1}).values["a"], best.x, rtol=1e-6)
    batch = jm.fit_batch(model, {"x": jm.each(np.tile(x, (2000, 1)))}, {"a": 1})
    assert_allclose(batch.values["a"], best.x, rtol=1e-6)
