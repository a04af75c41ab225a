"""Each hard case gets the right answer, or the right status with a message that names the parameter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import optimize

import jaxmle as jm
from jaxmle import Status
from jaxmle.distributions import NegativeBinomial, Normal, Poisson, StudentT


def rng(seed=0):
    return np.random.default_rng(seed)


def failing(status, *arguments, **options):
    with pytest.warns(jm.FitWarning, match=status.name):
        fit = jm.fit(*arguments, **options)
    assert fit.status is status
    assert fit.ok is False
    return fit


def line(t, y, a, b):
    return jm.observe(y, Normal(a + b * t, 0.5))


def bare_line(t, y, a, b):
    return stats.norm.logpdf(y, a + b * t, 0.5)


def mixture(x, w, mu1, mu2, s1, s2):
    return jnp.logaddexp(
        jnp.log(w) + stats.norm.logpdf(x, mu1, s1), jnp.log1p(-w) + stats.norm.logpdf(x, mu2, s2)
    )


def counts(n, mean):
    return jm.observe(n, Poisson(mean))


def bare_counts(n, mean):
    return stats.poisson.logpmf(n, mean)


def written_counts(n, mean):
    return n * jnp.log(mean) - mean


@pytest.mark.parametrize("model", [line, bare_line])
@pytest.mark.parametrize("start", [{"a": 0, "b": 0}, {"a": 1, "b": 1}])
@pytest.mark.parametrize("slope", [0.25, 0.0])
def test_line_against_unix_time(model, start, slope):
    seconds = np.arange(101.0)
    y = rng().normal(3 + slope * seconds, 0.5)
    fit = jm.fit(model, {"t": 1.7e9 + seconds, "y": y}, start)
    error = 0.5 / np.sqrt(np.sum((seconds - 50) ** 2))
    assert fit.status is Status.CONVERGED
    assert_allclose(fit.values["b"], np.polyfit(seconds, y, 1)[0], atol=1e-5 * error)
    assert_allclose([fit.errors["a"], fit.errors["b"]], [(1.7e9 + 50) * error, error], rtol=1e-6)
    assert_allclose(np.subtract(fit.interval("b"), fit.values["b"]), [-error, error], rtol=1e-3)


def test_poisson_rate_against_unix_time():
    def model(t, n, a, b):
        return jm.observe(n, Poisson(jnp.exp(a + b * t)))

    seconds = np.arange(100.0)
    n = rng().poisson(np.exp(3 - 0.02 * seconds))
    centred = jm.fit(model, {"t": seconds, "n": n}, {"a": 0, "b": 0})
    fit = jm.fit(model, {"t": 1.7e9 + seconds, "n": n}, {"a": 0, "b": 0})
    assert_allclose(
        [fit.values["b"], fit.errors["b"]], [centred.values["b"], centred.errors["b"]], rtol=1e-5
    )


def test_narrow_peak_far_from_zero():
    def model(t, y, height, centre, width):
        return jm.observe(y, Normal(height * jnp.exp(-0.5 * ((t - centre) / width) ** 2), 0.1))

    seconds = np.linspace(-20, 20, 80)
    y = rng().normal(5 * np.exp(-0.5 * ((seconds - 1) / 3) ** 2), 0.1)
    near = jm.fit(model, {"t": seconds, "y": y}, {"height": 1, "centre": -2, "width": 5})
    far = jm.fit(
        model, {"t": seconds + 1.7e9, "y": y}, {"height": 1, "centre": 1.7e9 - 2, "width": 5}
    )
    assert_allclose(far.values["centre"] - 1.7e9, near.values["centre"], atol=1e-5)
    assert_allclose(far.covariance, near.covariance, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("start", [0.0, 1e-12, 1e9])
def test_best_value_exactly_zero(start):
    fit = jm.fit(stats.norm.logpdf, {"x": [-1.0, 1.0, -2.0, 2.0]}, {"loc": start})
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [0, 0.5], atol=1e-12)


@pytest.mark.parametrize("scale", [1.0, 1e-6, 1e-9])
def test_least_squares_with_tiny_residuals_is_still_solved(scale):
    def model(x, y, height, rate):
        return -0.5 * (y - height * jnp.exp(-rate * x)) ** 2

    x = np.linspace(0, 5, 30)
    y = 3 * np.exp(-0.7 * x) + rng().normal(0, 0.05, 30)
    best = optimize.least_squares(
        lambda p: p[0] * np.exp(-p[1] * x) - y, [1, 1], xtol=1e-15, ftol=1e-15, gtol=1e-15
    ).x
    fit = jm.fit(model, {"x": x, "y": scale * y}, {"height": scale, "rate": 2})
    assert_allclose([fit.values["height"] / scale, fit.values["rate"]], best, rtol=1e-7)


TWO_GROUPS = np.concatenate([rng(1).normal(-2, 1, 200), rng(2).normal(3, 0.7, 100)])
MIXTURE_BOUNDS = {"w": (0, 1), "s1": (0, None), "s2": (0, None)}


@pytest.mark.parametrize(
    "start",
    [
        {"w": 0.5, "mu1": 0, "mu2": 0, "s1": 1, "s2": 1},
        {
            "w": 0.5,
            "mu1": TWO_GROUPS.mean(),
            "mu2": TWO_GROUPS.mean(),
            "s1": TWO_GROUPS.std(),
            "s2": TWO_GROUPS.std(),
        },
        {"w": 0, "mu1": -1, "mu2": 1, "s1": 1, "s2": 1},
        {"w": 1, "mu1": -1, "mu2": 1, "s1": 1, "s2": 1},
    ],
    ids=["equal components", "on the saddle", "lower bound", "upper bound"],
)
def test_start_on_a_saddle_or_a_bound(start):
    fit = jm.fit(mixture, {"x": TWO_GROUPS}, start, bounds=MIXTURE_BOUNDS)
    assert fit.status is Status.CONVERGED
    means = sorted([fit.values["mu1"], fit.values["mu2"]])
    assert_allclose(means, [TWO_GROUPS[:200].mean(), TWO_GROUPS[200:].mean()], atol=0.02)


def test_start_on_a_saddle_whose_curvature_is_zero():
    def model(x, mu1, mu2, s):
        return mixture(x, 0.5, mu1, mu2, s, s)

    x = np.concatenate([half := rng().normal(2, 1, 150), -half])
    fit = jm.fit(model, {"x": x}, {"mu1": 0, "mu2": 0, "s": x.std()})
    assert fit.status is Status.CONVERGED
    assert_allclose(abs(fit.values["mu1"]), half.mean(), atol=0.03)


def test_start_where_every_derivative_is_zero():
    def model(y, a):
        return stats.norm.logpdf(y, a**3)

    assert_allclose(jm.fit(model, {"y": [7.0, 9.0]}, {"a": 0}).values["a"], 2)


def test_start_where_the_gradient_is_infinite():
    def model(y, variance):
        return stats.norm.logpdf(y, jnp.sqrt(variance))

    assert_allclose(
        jm.fit(model, {"y": [2.0, 4.0]}, {"variance": 0}, bounds={"variance": (0, None)}).values[
            "variance"
        ],
        9,
    )


@pytest.mark.parametrize("model", [counts, bare_counts, written_counts])
def test_poisson_mean_of_zero_with_a_count_of_zero(model):
    def scaled(n, x, rate):
        return model(n, rate * x)

    fit = jm.fit(scaled, {"n": [0, 3, 5, 0], "x": [0, 1, 2, 1e-200]}, {"rate": 1})
    assert_allclose([fit.values["rate"], fit.errors["rate"]], [8 / 3, np.sqrt(8) / 3])


@pytest.mark.parametrize("model", [counts, bare_counts, written_counts])
def test_all_counts_zero(model):
    fit = jm.fit(model, {"n": np.zeros(5)}, {"mean": 1}, bounds={"mean": (0, None)})
    assert (fit.status, fit.values["mean"], fit.loglik) == (Status.AT_BOUND, 0, 0)
    assert_allclose(fit.score, [-5])
    assert_allclose(fit.interval("mean"), (0, 0.1), atol=1e-7)


def test_maximum_on_a_bound():
    t = np.arange(10.0)
    y = rng().normal(2 - 0.1 * t, 0.5)
    fit = jm.fit(line, {"t": t, "y": y}, {"a": 0, "b": 1}, bounds={"b": (0, None)})
    assert fit.ok
    assert fit.status is Status.AT_BOUND
    assert fit.at_bound == {"a": False, "b": True}
    assert fit.values["b"] == 0
    assert np.isnan(fit.errors["b"])
    assert_allclose([fit.values["a"], fit.errors["a"]], [y.mean(), 0.5 / np.sqrt(10)])
    assert "b is on its lower bound" in fit.message
    assert "conditional on b" in str(fit)
    slope, error = np.polyfit(t, y, 1)[0], 0.5 / np.sqrt(82.5)
    assert_allclose(fit.interval("b"), (0, slope + np.hypot(slope, error)), atol=1e-7)


@pytest.mark.parametrize("gap", [1e-3, 1e-7])
def test_maximum_merely_close_to_a_bound(gap):
    fit = jm.fit(
        stats.norm.logpdf, {"x": [gap - 1, gap + 1]}, {"loc": 1}, bounds={"loc": (0, None)}
    )
    assert fit.status is Status.CONVERGED
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [gap, np.sqrt(0.5)], rtol=1e-7)


def test_maximum_on_a_bound_where_the_derivatives_are_nan():
    def model(x, w, mu):
        return mixture(x, w, 6.0, mu, 1.0, 1.0)

    x = rng().normal(size=50)
    fit = jm.fit(model, {"x": x}, {"w": 0.5, "mu": 1}, bounds={"w": (0, 1)})
    assert (fit.status, fit.values["w"]) == (Status.AT_BOUND, 0)
    assert_allclose([fit.values["mu"], fit.errors["mu"]], [x.mean(), 50**-0.5], rtol=1e-6)


def test_every_parameter_fixed():
    fit = jm.fit(stats.norm.logpdf, {"x": [1.0, 3.0]}, {"loc": 0}, fixed={"loc": 2})
    assert fit.ok
    assert (fit.values, fit.errors, fit.names) == ({"loc": 2}, {"loc": 0}, ())
    assert_allclose(fit.loglik, -1 - np.log(2 * np.pi))
    assert "loc" in str(fit)


X = np.linspace(0, 1, 30)
Y = rng(3).normal(1 + 2 * X, 0.5)


def intercept_error():
    return 0.5 * np.sqrt(np.mean(X**2) / (30 * X.var()))


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize(
    "slope", [lambda p, q: p * q, lambda p, q: p + q, lambda p, q: p / q, lambda p, q: jnp.exp(p) * q**2],
    ids=["product", "sum", "ratio", "curved"],
)  # fmt: skip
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
        assert "df → +∞" in failing(Status.NO_MAXIMUM, model, {"x": x}, {"df": 4, "scale": 1}).message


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
    [lambda x, gain: jnp.sqrt(gain * x), lambda x, gain: (gain * x) ** 0.7],
    ids=["sqrt", "power"],
)
def test_nan_gradient_names_the_parameter_and_the_cure(mean):
    def model(x, y, gain, offset):
        return stats.norm.logpdf(y, offset + mean(x, gain))

    fit = failing(Status.NOT_FINITE, model, {"x": X, "y": Y}, {"gain": 1, "offset": 0})
    assert "NaN or infinite for gain." in fit.message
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
    fit = jm.fit(lambda y, a: stats.norm.logpdf(y, liar(a)), {"y": Y}, {"a": 5})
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
