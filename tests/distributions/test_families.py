"""Every family against mpmath and SciPy, under strict promotion. A new family needs one row."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxmle import distributions as jd
from tests.distributions import exact, exact_tails
from tests.distributions.compiling import quickly, run

pytestmark = pytest.mark.usefixtures("strict")

SIZES = [1e-300, 1e-90, 1e-17, 1e-5, 0.3, 1, 7, 1e3, 1e9, 1e18, 1e90, 1e300]
SCALES = [3e-300, 2e-17, 0.4, 6, 3e18, 2e300]
OFFSETS = [-1e300, -1e18, -30, -2, *SIZES]
COUNTS = [0, 1, 7, 30, 1e3, 1e9, 1e18, 1e90, 1e300]
XI = [0, 1e-300, -1e-300, 1e-9, -1e-9, 0.2, -0.2, -2.3, 1e17, -1e17, 1e300]
LANES = 2000  # every call of a family's compiled function has this many points
DIGITS = 700  # enough to differentiate a difference of two logarithms of Γ(1e300)


class Row(NamedTuple):
    make: Callable
    exact: str  # its name in `exact` and `exact_tails`
    ordinary: tuple
    scipy: object  # at the ordinary parameters
    invalid: tuple
    grid: tuple  # the values, then each parameter
    smooth: bool = True  # whether the support is fixed and the density has no kink


def located(make, name, scipy, **options):
    return Row(make, name, (1, 2), scipy(1, 2), (1, -2), (OFFSETS, [0], SCALES), **options)


FAMILIES = {
    "Normal": located(jd.Normal, "normal", stats.norm),
    "Laplace": located(jd.Laplace, "laplace", stats.laplace, smooth=False),
    "Cauchy": located(jd.Cauchy, "cauchy", stats.cauchy),
    "Logistic": located(jd.Logistic, "logistic", stats.logistic),
    "StudentT": Row(
        jd.StudentT, "student", (4.5, 1, 2), stats.t(4.5, 1, 2), (-1, 1, 2),
        ([0, *OFFSETS], [*SIZES, inf], [0], SCALES),
    ),
    "Uniform": Row(
        jd.Uniform, "uniform", (0, 4), stats.uniform(0, 4), (3, 0),
        (OFFSETS, [-5e-300, -5, -5e299], SCALES), smooth=False,
    ),
    "LogNormal": Row(
        jd.LogNormal, "log_normal", (1, 0.5), stats.lognorm(0.5, 0, np.e), (1, -1),
        (SIZES, [5, -1e300], SCALES),
    ),
    "Exponential": Row(
        jd.Exponential, "exponential", (2,), stats.expon(0, 2), (-2,), (SIZES, SCALES)
    ),
    "Gamma": Row(
        jd.Gamma, "gamma", (2.5, 3), stats.gamma(2.5, 0, 3), (-0.5, 3), (SIZES, SIZES, [1, *SCALES])
    ),
    "Weibull": Row(
        jd.Weibull, "weibull", (1.7, 3), stats.weibull_min(1.7, 0, 3), (-1, 3),
        ([*SIZES, 6 + 6e-9], SIZES, SCALES),
    ),
    "Beta": Row(
        jd.Beta, "beta", (0.8, 3.5), stats.beta(0.8, 3.5), (-0.5, 2),
        ([2e-300, 2e-18, 2e-5, 0.3, 0.5, 1 - 2e-9], SIZES, SIZES),
    ),
    "GEV": Row(
        jd.GEV, "gev", (1, 2, 0.2), stats.genextreme(-0.2, 1, 2), (1, -2, 0.2),
        (OFFSETS, [0], [3e-300, 3e-17, 0.7, 3e18, 3e300], XI),
    ),
    "GeneralizedPareto": Row(
        jd.GeneralizedPareto, "pareto", (2, -0.1), stats.genpareto(-0.1, 0, 2), (-2, 0.1),
        (SIZES, SCALES, XI),
    ),
    "CrystalBall": Row(
        jd.CrystalBall, "crystal_ball", (1.2, 4.5, 1, 2), stats.crystalball(1.2, 4.5, 1, 2),
        (1, 0.5, 1, 2),
        (
            [0, 2, -2, -20, -1e18, -1e300], [1e-200, 0.3, 7, 30, 1e17, 1e300, inf],
            [1.001, 3, 1e18, 1e300, inf], [0], [3e-300, 1, 2e300],
        ),
    ),
    "DoubleCrystalBall": Row(
        jd.DoubleCrystalBall, "double_crystal_ball", (1.2, 4.5, 0.7, 6, 1, 2), None,
        (1, 3, 1, 0.5, 1, 2),
        (
            [0, 2, -2, 20, -1e18, 1e300], [0.3, 7, inf], [1.001, 3, inf], [0.5, 30, inf],
            [1.5, 1e18, inf], [0], [3e-300, 1, 2e300],
        ),
    ),
    "Voigt": Row(
        jd.Voigt, "voigt", (1, 2, 0.7), None, (1, 2, -0.1),
        ([1e-300, 2, 50, 500, 8000, -1e18, 1e300], [0], SCALES, [0, *SIZES]),
    ),
    "Poisson": Row(
        jd.Poisson, "poisson", (6.5,), stats.poisson(6.5), (-1,), (COUNTS, [0, *SIZES, inf])
    ),
    "Binomial": Row(
        jd.Binomial, "binomial", (30, 0.3), stats.binom(30, 0.3), (30, 1.2),
        ([*COUNTS, 5e17], COUNTS, [0, 1e-300, 2e-18, 2e-9, 0.5, 1 - 1e-9, 1]), smooth=False,
    ),
    "Binomial by logits": Row(
        lambda n, logit: jd.Binomial(n, logits=logit), "binomial_by_logits", (30, 1),
        stats.binom(30, special.expit(1)), (-1, 1),
        ([*COUNTS, 5e17], COUNTS, [0, 1, -40, 800, -1e200, inf, -inf]), smooth=False,
    ),
    "Bernoulli": Row(
        jd.Bernoulli, "bernoulli", (0.3,), stats.bernoulli(0.3), (-0.1,),
        ([0, 1, 2], [0, 1e-300, 0.3, 1 - 1e-9, 1]),
    ),
    "NegativeBinomial": Row(
        jd.NegativeBinomial, "negative_binomial", (6, 2), stats.nbinom(2, 0.25), (6, -2),
        (COUNTS, [0, *SCALES], [*SIZES, inf]),
    ),
    "NegativeBinomial by alpha": Row(
        lambda mean, alpha: jd.NegativeBinomial(mean, alpha=alpha), "negative_binomial_by_alpha",
        (6, 0.5), stats.nbinom(2, 0.25), (6, -0.1), (COUNTS, SCALES, [0, *SIZES]),
    ),
}  # fmt: skip

# These share their tails with another row, where the derivatives are tested.
SAME_TAILS = {"Binomial by logits", "Bernoulli", "NegativeBinomial"}
each_family = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def compiled(name, method):
    """From a value, the parameters and a direction: the result, its gradient and that's slope."""

    def result(parameters, x):
        family = FAMILIES[name].make(*parameters)
        if method == "log_prob":
            return family.log_prob(x), family.log_prob(x)
        tails = jnp.stack(family.log_tails(x))
        return jnp.where(tails[0] < tails[1], *tails), tails

    def derivatives(x, parameters, direction):
        if method == "log_tails" and name in SAME_TAILS:
            return result(parameters, x)[1], direction, direction
        gradient = jax.grad(lambda p: result(p, x), has_aux=True)
        first, second, value = jax.jvp(gradient, (parameters,), (direction,), has_aux=True)
        return value, first, second

    return quickly(jax.vmap(derivatives))


def evaluate(name, method, points, directions=0.0):
    """At rows of a value and the parameters. The derivatives of tails are those of the smaller."""
    points = np.array(points, float)
    assert len(points) <= LANES
    arguments = points[:, 0], points[:, 1:], directions + np.zeros_like(points[:, 1:])
    found = compiled(name, method)(*(np.resize(a, (LANES, *a.shape[1:])) for a in arguments))
    return [np.asarray(part)[: len(points)] for part in found]


def at_values(x, parameters):
    return [(value, *parameters) for value in x]


def grid(name):
    return np.array(list(itertools.product(*FAMILIES[name].grid)), float)


def some(points, count):
    return np.random.default_rng(0).permutation(points)[:count]


def exactly(module, name, points):
    function = getattr(module, FAMILIES[name].exact)
    with mp.workdps(DIGITS):
        return np.array([function(*map(mp.mpf, point)) for point in points], float)


@each_family
def test_log_prob_over_the_whole_range(name):
    everywhere = evaluate(name, "log_prob", grid(name))[0]
    assert everywhere.max() <= (0 if hasattr(FAMILIES[name].scipy, "pmf") else inf)
    points = some(grid(name), 300)
    found = evaluate(name, "log_prob", points)[0]
    assert_allclose(found, exactly(exact, name, points), rtol=1e-10, atol=1e-12)


@each_family
def test_tails_over_the_whole_range(name):
    tails = evaluate(name, "log_tails", grid(name))[0]
    assert_allclose(np.exp(tails).sum(axis=1), 1, rtol=1e-14)
    points = some(grid(name), 30)
    # Beyond 2**53, a count and the next one are the same number.
    points = points[points[:, 0] < 2**53] if hasattr(FAMILIES[name].scipy, "pmf") else points
    found = evaluate(name, "log_tails", points)[0]
    assert_allclose(found, exactly(exact_tails, name, points), rtol=1e-9, atol=1e-290)


def exact_derivatives(function, point, i, j):
    """The first in parameter i, and the second in i and j, in units of those parameters."""
    with mp.workdps(DIGITS):
        step = mp.mpf(10) ** -120

        def moved(along_i, along_j):
            at = list(map(mp.mpf, point))
            at[1 + i] += along_i * step * unit(point, i)
            at[1 + j] += along_j * step * unit(point, j)
            return function(*at)

        a, b, c, d = (moved(*signs) for signs in itertools.product((1, -1), (1, -1)))
        return float((a + b - c - d) / (4 * step)), float((a - b - c + d) / (4 * step**2))


def unit(point, i):
    """A location of zero is measured against the value, or the scale that follows it."""
    return abs(point[1 + i]) or max(abs(point[0]), point[2 + i])


def differentiable_points(name):
    """Those of the grid that are inside the range of every parameter, with slopes in range too."""
    points, kind = grid(name), FAMILIES[name].exact
    varied = [len(axis) > 1 for axis in FAMILIES[name].grid[1:]]
    inside = np.isfinite(points).all(axis=1) & (points[:, 1:] != 0)[:, varied].all(axis=1)
    inside &= np.abs(evaluate(name, "log_prob", points)[0]) < 1e100
    x, first, last = points[:, 0], points[:, 1], points[:, -1]
    if kind in ("bernoulli", "binomial"):
        inside &= last != 1
    if kind.startswith("binomial"):
        inside &= x < first
    if kind.startswith("negative_binomial"):
        inside &= x / 1e300 < first
    if kind in ("gev", "pareto"):
        inside &= (np.abs(last) < 1e100) & (np.abs(x) / 1e300 * np.abs(last) < 1e5)
    return points[inside]


@each_family
def test_derivatives_of_log_prob_over_the_range(name):
    """Second derivatives hold up to three powers of a parameter, so their range is narrower."""
    points, size = differentiable_points(name), len(FAMILIES[name].ordinary)
    function, rng = getattr(exact, FAMILIES[name].exact), np.random.default_rng(0)
    mild = np.all((points == 0) | ((np.abs(points) > 1e-95) & (np.abs(points) < 1e95)), axis=1)
    for order, chosen in enumerate([some(points, 20), some(points[mild], 20)]):
        pairs = rng.integers(size, size=(len(chosen), 2))
        units = np.array([[unit(point, i) for i in range(size)] for point in chosen])
        found = evaluate(name, "log_prob", chosen, np.eye(size)[pairs[:, 1]] * units)[1 + order]
        for point, (i, j), ours in zip(chosen, pairs, found * units, strict=True):
            expected = exact_derivatives(function, point, i, j)[order]
            if abs(expected) / 1e300 < unit(point, i):  # or else it is no float
                # Rounding a parameter moves the first derivative by that part of the second.
                rounding = 1e-11 + 1e-14 * abs(exact_derivatives(function, point, i, i)[1])
                assert abs(ours[i] - expected) <= 1e-8 * abs(expected) + rounding, (point, i, j)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in SAME_TAILS])
def test_derivatives_of_tails_follow_their_values(name):
    row = FAMILIES[name]
    x = (row.scipy or stats.cauchy(1, 2)).ppf([1e-6, 0.02, 0.4, 0.6, 0.97])
    points, direction = np.array(at_values(x, row.ordinary)), np.cos(np.arange(len(row.ordinary)))
    step = 1e-4 * np.abs(row.ordinary).clip(0.1) * direction
    if not row.smooth or row.exact in ("gev", "pareto"):
        points = points[1:]
    _, first, second = evaluate(name, "log_tails", points, step)
    moved = [evaluate(name, "log_tails", points + np.append(0, k * step)) for k in (-2, -1, 1, 2)]
    weights = np.array([1, -8, 8, -1]) / 12
    values, slopes = (np.array([part[i] for part in moved]) for i in (0, 1))
    assert_allclose(first @ step, weights @ values.min(axis=2), rtol=1e-7, atol=1e-14)
    assert_allclose(second, np.tensordot(weights, slopes, 1), rtol=1e-6, atol=1e-13)


@each_family
def test_ordinary_values_agree_with_scipy(name):
    row, peer = FAMILIES[name], FAMILIES[name].scipy
    ends = evaluate(name, "log_tails", at_values([-inf, inf], row.ordinary))[0]
    assert_allclose(ends, [[-inf, 0], [0, -inf]])
    for method in ("log_prob", "log_tails"):
        assert not np.isfinite(evaluate(name, method, at_values([0, 1], row.invalid))[0]).any()
        assert np.isnan(evaluate(name, method, at_values([np.nan], row.ordinary))[0]).all()
    if name == "DoubleCrystalBall":  # SciPy has none; see test_shapes.py
        return
    if peer is None:
        x = np.array([-7, 0, 1, 90])
        expected = special.voigt_profile(x - 1, 2, 0.7)
        assert_allclose(np.exp(evaluate(name, "log_prob", at_values(x, row.ordinary))[0]), expected)
        return
    x = np.append(peer.ppf([1e-14, 1e-8, 1e-3, 0.2, 0.5, 0.8, 1 - 1e-8]), [-7, 0, 90])
    density, tails = (
        np.exp(evaluate(name, method, at_values(x, row.ordinary))[0])
        for method in ("log_prob", "log_tails")
    )
    with np.errstate(divide="ignore"):
        expected = (peer.pmf if hasattr(peer, "pmf") else peer.pdf)(x), peer.cdf(x), peer.sf(x)
    assert_allclose([density, *tails.T], expected, rtol=1e-10, atol=1e-300)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "NegativeBinomial"])
def test_samples_quantiles_moments_and_information(name):
    row, chances = FAMILIES[name], np.array([0.01, 0.4, 0.99])
    direction = np.cos(np.arange(len(row.ordinary))) if row.smooth else np.zeros(len(row.ordinary))

    def ours(parameters):
        family, x = row.make(*parameters), jnp.zeros(())

        def score(truth):
            def expected(other):
                return row.make(*truth).expected_log_prob(row.make(*other), x)

            return jax.jvp(expected, (parameters,), (direction,))[1]

        pairs, moved = jax.jvp(lambda p: row.make(*p).information(x), (parameters,), (direction,))
        stated = sum(
            weight * slope**2 for (weight, _), (_, slope) in zip(pairs, moved, strict=True)
        )
        return (
            jnp.sort(family.sample(jax.random.key(0), LANES)),
            family.quantile(chances),
            (family.mean, family.variance),
            [jax.jvp(score, (parameters,), (direction,))[1], stated] if row.smooth else [],
        )

    sample, quantiles, moments, informations = run(ours, np.array(row.ordinary, float))
    points = at_values(sample, row.ordinary)
    cdf = np.exp(evaluate(name, "log_tails", points)[0][:, 0])
    empirical = np.searchsorted(sample, sample, side="right") / LANES
    assert np.abs(empirical - cdf).max() < 1.95 / np.sqrt(LANES)  # Kolmogorov's 0.1% point
    if row.scipy:
        assert_allclose(quantiles, row.scipy.ppf(chances), rtol=1e-8)
        assert_allclose(moments, row.scipy.stats(), rtol=1e-10)
    if row.smooth:
        squares = (evaluate(name, "log_prob", points)[1] @ direction) ** 2
        assert abs(informations[0] - squares.mean()) < 4 * squares.std() / np.sqrt(LANES)
        assert informations[1] == 0 or informations[1] == pytest.approx(informations[0])


@pytest.mark.parametrize(
    ("name", "point", "i"),
    [
        ("StudentT", (2.5, None, 1, 2), 0),
        ("NegativeBinomial", (10, 6, None), 1),
        ("NegativeBinomial", (0, 6, None), 1),
        ("CrystalBall", (-5, 1.2, None, 1, 2), 1),
    ],
)
def test_a_runaway_levels_off_without_noise(name, point, i):
    """Near a limiting family the derivatives are tiny, and they must be right all the same."""
    points = [[size if p is None else p for p in point] for size in 10.0 ** np.arange(2, 60, 5)]
    sizes = np.array(points)[:, 1 + i]
    directions = np.outer(sizes, np.eye(len(point) - 1)[i])
    _, first, second = evaluate(name, "log_prob", points, directions)
    function = getattr(exact, FAMILIES[name].exact)
    expected = [exact_derivatives(function, point, i, i) for point in points]
    assert_allclose(np.transpose([first[:, i] * sizes, second[:, i] * sizes]), expected, rtol=1e-9)


def test_the_tail_of_student_levels_off_without_noise():
    """Its first correction to the normal's is φ(z) (z³ + z) / (4 df)."""
    df, z = 10.0 ** np.arange(12, 60, 5), 1.7
    _, first, _ = evaluate("StudentT", "log_tails", [(z, size, 0, 1) for size in df])
    correction = stats.norm.pdf(z) * (z**3 + z) / 4 / stats.norm.sf(z)
    assert_allclose(first[:, 0], -correction / df**2, rtol=1e-9)


@pytest.mark.parametrize("count", [0, 3, 11])
def test_alpha_of_zero_is_poisson_with_the_right_derivatives(count):
    def log_prob(k, alpha):
        rising = mp.fsum(mp.log1p(alpha * j) for j in range(k))
        return exact.poisson(k, 6) + 6 + rising - (1 + alpha * k) * exact.reduced(6, alpha)

    def smaller_tail(alpha):
        below = mp.fsum(mp.exp(log_prob(k, alpha)) for k in range(count + 1))
        return mp.log(min(below, 1 - below))

    for method, function in [
        ("log_prob", lambda a: log_prob(count, a)),
        ("log_tails", smaller_tail),
    ]:
        value, first, second = evaluate(
            "NegativeBinomial by alpha", method, [(count, 6, 0)], [0, 1]
        )
        with mp.workdps(40):
            expected = [float(mp.diff(function, 0, order)) for order in range(3)]
        assert_allclose([value.min(), first[0, 1], second[0, 1]], expected, rtol=1e-9)


def test_the_cdf_of_counts_has_derivatives_at_a_mean_of_zero():
    def slope(mean):
        return jax.jvp(lambda m: jd.Poisson(m).log_cdf(np.arange(3)), (mean,), (1.0,))[1]

    # P(X ≤ k) is exp(-m) times the first k + 1 terms of exp(m).
    assert_allclose(run(lambda m: jax.jvp(slope, (m,), (1.0,)), 0.0), [[-1, 0, 0], [0, -1, 0]])


def test_no_count_comes_of_an_infinite_mean():
    assert evaluate("NegativeBinomial", "log_prob", [(5, inf, 2)])[0] == -inf


def test_a_voigt_without_sigma_is_a_cauchy():
    x = [0, 0.3, -40, 1e200]
    for method in ("log_prob", "log_tails"):
        voigt = evaluate("Voigt", method, at_values(x, (0, 0, 2)))
        cauchy = evaluate("Cauchy", method, at_values(x, (0, 2)))
        assert_allclose(voigt[0], cauchy[0], rtol=1e-13)
        assert_allclose(voigt[1], np.insert(cauchy[1], 1, 0, axis=1), rtol=1e-12, atol=1e-300)


def test_a_quantile_without_a_closed_form_has_derivatives():
    def median(shape):
        return jd.Gamma(shape, 3).quantile(0.5)

    found = run(lambda shape: jax.jvp(jax.grad(median), (shape,), (1.0,)), 2.5)
    before, here, after = stats.gamma([2.499, 2.5, 2.501], scale=3).median()
    assert_allclose(found, [(after - before) / 2e-3, (after + before - 2 * here) / 1e-6], rtol=1e-5)


def test_moments_near_a_limit():
    found = run(
        lambda: [
            jd.Weibull(1e12, 3).variance,
            jd.StudentT(inf, 0, 2).variance,
            jd.Beta(1e200, 1e200).variance,
            jd.CrystalBall(inf, 5, 0, 2).variance,
            jd.NegativeBinomial(6, alpha=0).variance,
        ]
    )
    assert_allclose(found, [9e-24 * np.pi**2 / 6, 4, 1 / 8e200, 4, 6], rtol=1e-10)


def test_samples_at_a_limit():
    key = jax.random.key(0)
    t, counts = run(
        lambda: (
            jd.StudentT(inf).sample(key, 2000),
            jd.NegativeBinomial(6, alpha=0).sample(key, 2000),
        )
    )
    assert stats.kstest(t, "norm").pvalue > 1e-3
    assert_allclose([counts.mean(), counts.var()], 6, atol=0.7)


def test_multinomial_far_out():
    counts, logits = np.array([2.0, 3, 0]), np.array([0, -900, -inf])
    found = run(
        lambda: [
            jd.Multinomial(5, logits=logits).log_prob(counts),
            jd.Multinomial(5, [0.2, 0.8, 0]).log_prob(counts),
            jd.Multinomial(2e30, [0.5, 0.5]).log_prob([1e30, 1e30]),
        ]
    )
    expected = [np.log(10) - 2700, stats.binom.logpmf(2, 5, 0.2), -np.log(np.pi * 1e30) / 2]
    assert_allclose(found, expected, rtol=1e-12)


def test_negative_binomial_takes_one_of_its_two_forms():
    for arguments in ({}, {"dispersion": 2, "alpha": 0.5}):
        with pytest.raises(TypeError, match="either `dispersion` or `alpha`"):
            jd.NegativeBinomial(6, **arguments)
