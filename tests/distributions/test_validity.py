"""Fits that would stop being likelihoods: negative densities, and events that nothing explains."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmle as jm
from jaxmle import distributions as jd
from tests.distributions.compiling import quickly, run


class Bump:
    """A foreign density that says nothing of where it is."""

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, 6.3, 0.002)


def flat():
    return jd.Uniform(0, 10)


def lowest_ratio(dip, rest, x):
    return np.min(rest(x) / dip(x))


PEAK = np.sqrt(2 * np.pi)
# Two components, a value, and the greatest dip of the first that one unit of the second fills.
DIPS = {
    "a narrow peak": (lambda: [jd.Normal(3.21, 1e-4), flat()], 9.0, 1e-5 * PEAK),
    "a tail beyond the background": (lambda: [jd.Normal(5, 1), flat()], 9.0, 0.1 * PEAK),
    "off the centre": (
        lambda: [jd.Normal(5, 0.5), jd.Exponential(1)],
        0.1,
        lowest_ratio(stats.norm(5, 0.5).pdf, stats.expon.pdf, np.linspace(4, 6, 9001)),
    ),
    "at an end": (
        lambda: [jd.Truncated(jd.Exponential(3), 1, 10), jd.Uniform(1, 10)],
        9.0,
        3 * -np.expm1(-3) / 9,
    ),
    "in a mixture": (
        lambda: [jd.Mixture([0.9], [jd.Normal(2, 0.3), jd.Normal(7, 0.001)]), flat()],
        9.0,
        0.001 * PEAK,
    ),
    "in a valley of the background": (
        lambda: [jd.Uniform(-1, 1), jd.Density(lambda x: jnp.log(0.01 + (x - 0.3) ** 2), -1, 1)],
        -0.9,
        2 * 0.01 / (0.02 + (0.7**3 + 1.3**3) / 3),
    ),
    "counts": (
        lambda: [jd.Binomial(8, 0.5), jd.Poisson(3)],
        0.0,
        lowest_ratio(stats.binom(8, 0.5).pmf, stats.poisson(3).pmf, np.arange(9)),
    ),
    "by row": (lambda: [jd.Normal(5, np.array([0.5, 0.1])), flat()], [9.0, 9.0], 0.01 * PEAK),
    "two dimensions": (
        lambda: [jd.MultivariateNormal([3, 4], 0.01 * np.eye(2)), (flat(), flat())],
        [[9.0, 9.0]],
        2 * np.pi * 1e-4,
    ),
    "foreign": (lambda: [numpyro.Normal(5, 0.01), flat()], 9.0, 0.001 * PEAK),
    "homemade": (lambda: [Bump(), flat()], 9.0, 0.0002 * PEAK),
}


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("name", DIPS)
def test_a_dip_is_found_just_as_it_goes_below_zero(name):
    components, x, most = DIPS[name]
    log_prob = quickly(lambda dip: jd.Extended([-dip, 1], components()).log_prob(x).sum())
    assert np.isfinite(log_prob(0.999 * most))
    assert np.isnan(log_prob(1.001 * most))


@pytest.mark.usefixtures("strict")
def test_a_histogram_looks_within_its_bins_and_not_beyond_its_edges():
    def log_prob(dip, loc, scale):
        shape = jd.Extended([-dip, 100], [jd.Normal(loc, scale), flat()])
        return jd.Binned(shape, [0, 5, 10]).log_prob([40, 40]).sum()

    cases = np.array([[2, 2, 0.1], [3, 2, 0.1], [5, 10, 3]]).T
    assert np.isfinite(run(jax.vmap(log_prob), *cases)).tolist() == [True, False, True]


def peak(x, s, b):
    return jm.observe(x, jd.Extended([s, b], [jd.Normal(5, 0.2), flat()]))


GAP = np.r_[np.linspace(0, 4.55, 10), np.linspace(5.45, 10, 10)]
SHALLOW = np.append(np.linspace(0, 10, 19), 5.75)
SHALLOW[9] = 4.8


def test_a_fit_with_a_negative_density_is_not_ok_on_any_path():
    start, both = {"s": 1, "b": 20}, np.stack([GAP, SHALLOW])
    with pytest.warns(jm.FitWarning, match="density is negative"):
        assert not jm.fit(peak, {"x": GAP}, start).ok
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        fits = jm.fit_batch(peak, {"x": jm.each(both)}, start)
    assert fits.ok.tolist() == [False, True]
    assert fits.values["s"][1] < 0
    with jax.enable_x64():
        traced = quickly(lambda x: jm.fit(peak, {"x": x}, start).ok)
        assert [bool(traced(x)) for x in both] == [False, True]


def test_the_interval_of_a_yield_may_reach_a_negative_density():
    signal = stats.norm.pdf(SHALLOW, 5, 0.2)

    def profile(s):
        def minus(b):
            return s + b - np.log(s * signal + b / 10).sum()

        low = max(-10 * s * signal.max(), 0) + 1e-9
        return -optimize.minimize_scalar(minus, bounds=(low, 60), options={"xatol": 1e-9}).fun

    fit = jm.fit(peak, {"x": SHALLOW}, {"s": 1, "b": 20})
    low, high = fit.interval("s")
    assert low / (0.2 * PEAK) + 2.5 < 0
    assert_allclose([fit.loglik - profile(end) for end in (low, high)], 0.5, atol=1e-3)


SHAPES = np.array([[0, 0, 200, 500, 200, 0, 0, 0], [900, 700, 500, 400, 300, 200, 0, 0]], float)
COVERED, BEYOND = [90, 70, 70, 90, 50, 20, 0, 0], [90, 70, 70, 90, 50, 20, 300, 250]


def templates(counts, yields):
    return jm.observe(counts, jd.Template(yields, SHAPES))


def test_a_template_loses_no_events():
    start = {"yields": [100, 500]}
    with pytest.raises(ValueError, match=r"observation 6 .* all its histograms are empty"):
        jm.fit(templates, {"counts": BEYOND}, start)
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        fits = jm.fit_batch(templates, {"counts": jm.each(np.array([COVERED, BEYOND]))}, start)
    assert fits.ok.tolist() == [True, False]
    assert_allclose(fits.values["yields"][0].sum(), sum(COVERED), rtol=1e-3)
    with jax.enable_x64():
        traced = quickly(lambda counts: jm.fit(templates, {"counts": counts}, start).ok)
        assert [bool(traced(np.array(counts))) for counts in (COVERED, BEYOND)] == [True, False]


@pytest.mark.usefixtures("strict")
def test_a_template_that_is_known_exactly_is_poisson():
    means = np.array([80, 300]) @ (SHAPES / SHAPES.sum(axis=1, keepdims=True))
    found = run(
        lambda: [
            jd.Template([80, 300], shapes, variances).log_prob(BEYOND)
            for shapes, variances in [(SHAPES, 0 * SHAPES), (1e30 * SHAPES, None)]
        ]
    )
    assert_allclose(found, 2 * [stats.poisson.logpmf(BEYOND, means)], rtol=1e-12)


def test_counts_with_no_overdispersion():
    def model(k, mean, alpha):
        return jm.observe(k, jd.NegativeBinomial(mean, alpha=alpha))

    counts = np.random.default_rng(0).poisson(6, (40, 8))
    fits = jm.fit_batch(
        model, {"k": jm.each(counts)}, {"mean": 5, "alpha": 0.1}, bounds={"alpha": (0, None)}
    )
    assert fits.ok.all()
    assert_allclose(fits.values["mean"], counts.mean(axis=1), rtol=1e-6)
    assert np.array_equal(fits.values["alpha"] > 1e-9, counts.var(axis=1) > counts.mean(axis=1))
