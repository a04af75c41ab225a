"""A problem with no proper maximum gets its status, and a message that names the parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle as jm
from jaxmle import Status
from jaxmle.distributions import NegativeBinomial, Normal, StudentT
from tests.solver.cases import MIXTURE_BOUNDS, bare_line, failing, line, mixture, rng

X = np.linspace(0, 1, 30)
Y = rng(3).normal(1 + 2 * X, 0.5)


def intercept_error():
    return 0.5 * np.sqrt(np.mean(X**2) / (30 * X.var()))


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize(
    "slope",
    [lambda p, q: p * q, lambda p, q: p + q, lambda p, q: p / q, lambda p, q: jnp.exp(p) * q**2],
    ids=["product", "sum", "ratio", "curved"],
)
def test_only_a_combination_matters(slope, observed):
    def model(t, y, c, p, q):
        return (line if observed else bare_line)(t, y, c, slope(p, q))

    fit = failing(Status.NOT_IDENTIFIED, model, {"t": X, "y": Y}, {"c": 0, "p": 0.7, "q": 1.9})
    assert "p and q are not identified" in fit.message
    assert np.isnan([fit.errors["p"], fit.errors["q"]]).all()
    assert_allclose(
        [fit.values["c"], fit.errors["c"]], [np.polyfit(X, Y, 1)[1], intercept_error()], rtol=1e-6
    )


def test_parameter_without_effect():
    def model(t, y, a, b, idle):
        return line(t, y, a, b)

    fit = failing(Status.NOT_IDENTIFIED, model, {"t": X, "y": Y}, {"a": 0, "b": 0, "idle": 3})
    assert fit.message.startswith("idle is not identified")
    assert fit.values["idle"] == 3
    assert np.isnan(fit.errors["idle"])
    assert_allclose(fit.errors["a"], intercept_error())
    assert fit.interval("idle") == (-np.inf, np.inf)
    assert_allclose(np.diff(fit.interval("a")), 2 * intercept_error(), rtol=1e-6)


@pytest.mark.parametrize("unit", [1.0, 1e9])
def test_collinear_columns(unit):
    def model(design, y, beta):
        return jm.observe(y, Normal(design @ beta, 0.5))

    u, v, w = rng().normal(size=(3, 30))
    design = np.column_stack([w, u, v * unit, 0.1 * u + 0.3 * v])
    fit = failing(Status.NOT_IDENTIFIED, model, {"design": design, "y": Y}, {"beta": np.zeros(4)})
    assert fit.message.startswith("beta[1], beta[2] and beta[3] are")
    full_rank = np.column_stack([w, u, v])
    assert_allclose(
        fit.errors["beta"],
        [0.5 * np.linalg.inv(full_rank.T @ full_rank)[0, 0] ** 0.5, *[np.nan] * 3],
    )


def stable_logistic(y, eta):
    return y * eta - jnp.logaddexp(0, eta)


def naive_logistic(y, eta):
    p = 1 / (1 + jnp.exp(-eta))
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


def scipy_logistic(y, eta):
    return stats.bernoulli.logpmf(y, jax.nn.sigmoid(eta))


@pytest.mark.parametrize("logistic", [stable_logistic, naive_logistic, scipy_logistic])
def test_perfect_separation(logistic):
    def model(x, y, a, slope):
        return logistic(y, a + slope * x)

    for seed, threshold in enumerate([0.0, 0.4, -1.0]):
        x = rng(seed).normal(size=40)
        fit = failing(Status.NO_MAXIMUM, model, {"x": x, "y": x > threshold}, {"a": 0, "slope": 0})
        assert "slope → +∞" in fit.message
        assert np.isnan(fit.errors["slope"])


@pytest.mark.parametrize(
    ("separated", "runaway"), [(1, "effect → +∞"), (0, "a → +∞ and effect → -∞")]
)
def test_separation_in_one_group(separated, runaway):
    def model(x, group, y, a, slope, effect):
        return stable_logistic(y, a + slope * x + effect * group)

    x, group = rng().normal(size=80), np.arange(80) % 2
    y = (rng(1).logistic(size=80) < x) | (group == separated)
    fit = failing(
        Status.NO_MAXIMUM,
        model,
        {"x": x, "group": group, "y": y},
        {"a": 0, "slope": 0, "effect": 0},
    )
    assert f"as {runaway}, so" in fit.message


@pytest.mark.parametrize("lone", [7.0, 0.0])
def test_collapsing_mixture_component(lone):
    x = np.append(rng().normal(lone - 7, 1, 40), lone)
    start = {"w": 0.9, "mu1": lone - 7, "mu2": lone - 0.2, "s1": 1, "s2": 0.5}
    fit = failing(Status.NO_MAXIMUM, mixture, {"x": x}, start, bounds=MIXTURE_BOUNDS)
    assert "s2 falls" in fit.message


def test_collapsing_logarithm_of_a_width():
    def model(x, mu, log_s):
        return mixture(x, 0.9, 0.0, mu, 1.0, jnp.exp(log_s))

    fit = failing(
        Status.NO_MAXIMUM,
        model,
        {"x": np.append(rng().normal(size=40), 7)},
        {"mu": 6.8, "log_s": -1},
    )
    assert "log_s falls" in fit.message


@pytest.mark.parametrize("guarded", [True, False])
def test_weibull_with_a_threshold_and_shape_below_one(guarded):
    def model(x, threshold, shape, scale):
        z = (x - threshold) / scale
        density = jnp.log(shape / scale) + (shape - 1) * jnp.log(z) - z**shape
        return jnp.where(z > 0, density, -jnp.inf) if guarded else density

    x = 5 + 2 * rng().weibull(0.6, 60)
    fit = failing(Status.NO_MAXIMUM, model, {"x": x}, {"threshold": 4, "shape": 1, "scale": 2})
    assert "threshold rises" in fit.message


@pytest.mark.parametrize(
    "shape",
    [lambda a: a, jnp.log, jnp.exp, lambda a: -1 / a],
    ids=["line", "log", "exp", "hyperbola"],
)
def test_endless_rise(shape):
    fit = failing(
        Status.NO_MAXIMUM, lambda x, gain: x * shape(gain), {"x": [1.0, 2.0]}, {"gain": 1}
    )
    assert "gain" in fit.message


def test_dispersion_of_counts_that_are_not_overdispersed():
    def model(n, mean, dispersion):
        return jm.observe(n, NegativeBinomial(mean, dispersion))

    for seed in range(6):
        n = rng(seed).binomial(10, 0.5, 300)
        fit = failing(Status.NO_MAXIMUM, model, {"n": n}, {"mean": 1, "dispersion": 1})
        assert "dispersion → +∞" in fit.message


def test_degrees_of_freedom_of_a_light_tailed_sample():
    def model(x, df, scale):
        return jm.observe(x, StudentT(df, 0, scale))

    for seed in range(6):
        x = rng(seed).uniform(-1, 1, 300)
        assert (
            "df → +∞" in failing(Status.NO_MAXIMUM, model, {"x": x}, {"df": 4, "scale": 1}).message
        )


@pytest.mark.parametrize("count", [51, 50])
def test_laplace_location(count):
    x = np.sort(rng().laplace(3, 2, count))
    fit = failing(Status.NOT_SMOOTH, stats.laplace.logpdf, {"x": x}, {"loc": 0, "scale": 1})
    assert x[(count - 1) // 2] - 1e-9 <= fit.values["loc"] <= x[count // 2] + 1e-9
    assert "kink or a flat top in loc," in fit.message
    assert np.isnan(fit.errors["loc"])
    spread = np.abs(x - np.median(x)).mean()
    assert_allclose(
        [fit.values["scale"], fit.errors["scale"]], [spread, spread / np.sqrt(count)], rtol=1e-6
    )
    drops = [count * np.log(np.abs(x - end).mean() / spread) for end in fit.interval("loc")]
    assert_allclose(drops, 0.5, atol=1e-4)
    drops = [count * (np.log(end / spread) + spread / end - 1) for end in fit.interval("scale")]
    assert_allclose(drops, 0.5, atol=1e-4)


@pytest.mark.parametrize("columns", [2, 5])
def test_least_absolute_deviations(columns):
    def model(design, y, beta):
        return stats.laplace.logpdf(y, design @ beta)

    design = np.column_stack([np.ones(41), rng().normal(3, 1, (41, columns - 1))])
    y = design.sum(axis=1) + rng(1).laplace(size=41)
    fit = failing(Status.NOT_SMOOTH, model, {"design": design, "y": y}, {"beta": np.zeros(columns)})
    dual = optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(columns), bounds=(-1, 1))
    assert_allclose(fit.values["beta"], -dual.eqlin.marginals, atol=1e-6)


def test_uniform_end():
    def model(x, end):
        return stats.uniform.logpdf(x, 0, end)

    x = rng().uniform(0, 3, 20)
    fit = failing(Status.NOT_SMOOTH, model, {"x": x}, {"end": 10})
    assert_allclose(fit.values["end"], x.max(), rtol=1e-10)
    assert np.isnan(fit.errors["end"])
    with pytest.warns(jm.FitWarning, match="coverage"):
        assert_allclose(fit.interval("end"), x.max() * np.exp([0, 0.5 / 20]), rtol=1e-6)


def test_edges_at_an_angle_to_the_parameters():
    x = rng().uniform(2, 5, 30)
    fit = failing(Status.NOT_SMOOTH, stats.uniform.logpdf, {"x": x}, {"loc": 0, "scale": 10})
    assert_allclose([fit.values["loc"], fit.values["scale"]], [x.min(), np.ptp(x)], rtol=1e-8)
    with pytest.warns(jm.FitWarning, match="coverage"):
        assert_allclose(
            fit.interval("loc"), (x.max() - np.ptp(x) * np.exp(0.5 / 30), x.min()), rtol=1e-6
        )


def test_shifted_exponential():
    x = 2 + rng().exponential(3, 40)
    fit = failing(Status.NOT_SMOOTH, stats.expon.logpdf, {"x": x}, {"loc": 0, "scale": 1})
    spread = x.mean() - x.min()
    assert_allclose(
        [*fit.values.values(), fit.errors["scale"]],
        [x.min(), spread, spread / np.sqrt(40)],
        rtol=1e-6,
    )


def test_change_point():
    def model(t, y, when, before, after):
        return stats.norm.logpdf(y, jnp.where(t < when, before, after), 0.3)

    t = np.arange(40.0)
    y = rng().normal(np.where(t < 24.5, 1, 3), 0.3)
    fit = failing(
        Status.NOT_SMOOTH, model, {"t": t, "y": y}, {"when": 18.2, "before": 0, "after": 2}
    )
    assert 24 < fit.values["when"] <= 25
    assert_allclose(
        [fit.values["before"], fit.errors["before"]], [y[:25].mean(), 0.3 / 5], rtol=1e-6
    )


def test_start_that_is_impossible_names_the_observation_and_the_term():
    def model(x, y, end):
        return {"fine": stats.norm.logpdf(y, end), "range": stats.uniform.logpdf(x, 0, end)}

    with pytest.raises(
        ValueError, match=r"observation 2 of the term 'range' \(x = 4\) gives -inf, like 1 more"
    ):
        jm.fit(model, {"x": [1, 2, 4, 5], "y": [1.0]}, {"end": 3})


@pytest.mark.parametrize(
    "mean",
    [
        lambda x, gain: jnp.sqrt(gain * (1 + x) - gain),
        lambda x, gain: (gain * (1 + x) - gain) ** 0.7,
    ],
    ids=["sqrt", "power"],
)
def test_nan_gradient_names_the_parameter_and_the_cure(mean):
    def model(x, y, gain, offset):
        return stats.norm.logpdf(y, offset + mean(x, gain))

    fit = failing(Status.NOT_FINITE, model, {"x": X, "y": Y}, {"gain": 1, "offset": 0})
    assert "NaN or infinite for gain." in fit.message
    assert "observation 0 (x = 0," in fit.message
    assert "jnp.where" in fit.message
    assert np.isnan(fit.errors["offset"])


def test_nan_in_the_unused_branch_of_where_does_no_harm():
    def model(x, y, gain):
        return stats.norm.logpdf(y, jnp.where(x > 0, jnp.sqrt(gain * x), 0))

    assert_allclose(
        jm.fit(model, {"x": [-1, 0, 1, 4], "y": [0, 0, 2, 4]}, {"gain": 1}).values["gain"], 4
    )


@pytest.mark.parametrize("start", [1e-6, 1e6])
def test_steps_back_from_nan(start):
    def model(x, rate):
        return jnp.log(rate) - rate * x

    assert_allclose(
        jm.fit(model, {"x": [1.0, 2.0, 3.0]}, {"rate": start}).values["rate"], 0.5, rtol=1e-12
    )


def test_max_steps():
    fit = failing(
        Status.MAX_STEPS, stats.norm.logpdf, {"x": Y}, {"loc": 100, "scale": 1}, max_steps=2
    )
    assert fit.steps == 2
    assert np.isnan(fit.covariance).all()
    assert "max_steps" in fit.message


def test_wrong_custom_derivative_does_not_mislead():
    @jax.custom_jvp
    def liar(a):
        return a

    liar.defjvp(lambda primals, tangents: (primals[0], -tangents[0]))
    fit = failing(Status.NOT_SMOOTH, lambda y, a: stats.norm.logpdf(y, liar(a)), {"y": Y}, {"a": 5})
    assert_allclose(fit.values["a"], Y.mean(), atol=1e-5)


def test_exact_data_with_a_free_noise_level_is_not_ok():
    def model(t, y, a, b, sigma):
        return jm.observe(y, Normal(a + b * t, sigma))

    with pytest.warns(jm.FitWarning):
        fit = jm.fit(model, {"t": X, "y": 1 + 2 * X}, {"a": 0, "b": 0, "sigma": 1})
    assert not fit.ok
    assert_allclose([fit.values["a"], fit.values["b"]], [1, 2], rtol=1e-12)


def test_width_keeps_the_sign_that_it_started_with():
    starts = np.geomspace(1e-3, 1e6, 40)
    fits = jm.fit_batch(stats.norm.logpdf, {"x": Y}, {"loc": 0, "scale": jm.each(starts)})
    assert_allclose(fits.values["scale"], Y.std())


def test_a_ridge_keeps_its_diagnosis_when_later_attempts_run_out_of_steps():
    """From this start the exponential flattens into a line, with ever larger a and -c."""

    def model(x, y, a, b, c, sigma):
        return jm.observe(y, jm.distributions.Normal(a * jnp.exp(-b * x) + c, sigma))

    x = np.arange(36.0, 73)
    y = rng().normal(1.7 * np.exp(0.1 * x) - 100, 60)
    start = dict.fromkeys(["a", "b", "c", "sigma"], 1)
    fit = failing(Status.NOT_IDENTIFIED, model, {"x": x, "y": y}, start)
    residuals = y - np.polyval(np.polyfit(x, y, 1), x)
    assert_allclose(fit.loglik, stats.norm.logpdf(residuals, 0, residuals.std()).sum(), atol=0.01)
