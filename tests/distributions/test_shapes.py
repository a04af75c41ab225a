"""DoubleCrystalBall, Bernstein, Product and ZeroInflated, against SciPy and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, stats
from statsmodels.discrete.count_model import ZeroInflatedPoisson

import jaxmle as jm
from jaxmle import distributions as jd
from tests.distributions.compiling import run

CHANCES = np.array([1e-9, 0.01, 0.35, 0.6, 0.999])


def everything(make, x):
    def ours():
        one = make()
        tails = jnp.exp(jnp.stack([one.log_prob(x), one.log_cdf(x), one.log_sf(x)]))
        sample = one.sample(jax.random.key(0), 3000)
        return tails, one.quantile(CHANCES), (one.mean, one.variance), sample

    return run(ours)


@pytest.mark.usefixtures("strict")
def test_a_double_crystal_ball_is_two_halves_of_scipys():
    left, right = stats.crystalball(1.2, 4.5, 0, 2), stats.crystalball(0.7, 6, 0, 2)
    area = left.cdf(0) / left.pdf(0) + right.cdf(0) / right.pdf(0)

    def pdf(x):
        return (
            np.where(x < 1, left.pdf(x - 1) / left.pdf(0), right.pdf(1 - x) / right.pdf(0)) / area
        )

    def cdf(x):
        below, above = left.cdf(x - 1) / left.pdf(0), right.cdf(1 - x) / right.pdf(0)
        return np.where(x < 1, below / area, 1 - above / area)

    x = np.array([-40, -2, 0, 1, 2, 9.0])
    found = everything(lambda: jd.DoubleCrystalBall(1.2, 4.5, 0.7, 6, 1, 2), x)
    assert_allclose(found[0], [pdf(x), cdf(x), 1 - cdf(x)], rtol=1e-10)
    assert_allclose(cdf(found[1]), CHANCES, rtol=1e-9)
    mean, square = (
        integrate.quad(lambda x, k=k: x**k * pdf(x), -np.inf, np.inf)[0] for k in (1, 2)
    )
    assert_allclose(found[2], [mean, square - mean**2], rtol=1e-7)


@pytest.mark.usefixtures("strict")
def test_bernstein_is_scipys_polynomial():
    c = np.array([1, -0.2, 2, 0])
    curve = interpolate.BPoly(c[:, None] * 4 / c.sum() / 5, [2, 7], extrapolate=False)
    cdf, x = curve.antiderivative(), np.array([2, 2.001, 4, 6.9, 7])
    tails, quantiles, moments, sample = everything(lambda: jd.Bernstein(c, 2, 7), np.append(x, 8))
    assert_allclose(tails[:, :-1], [curve(x), cdf(x), 1 - cdf(x)], atol=1e-14)
    assert_allclose(tails[:, -1], [0, 1, 0])
    assert_allclose(cdf(quantiles), CHANCES, rtol=1e-6)
    mean, square = (integrate.quad(lambda x, k=k: x**k * curve(x), 2, 7)[0] for k in (1, 2))
    assert_allclose(moments, [mean, square - mean**2])
    assert stats.kstest(sample, cdf).pvalue > 1e-3
    invalid = run(lambda: [jd.Bernstein(c, 0, 1).log_prob(0.01) for c in ([1, -2, 2], [0, 0])])
    assert np.isnan(invalid).all()


def test_a_polynomial_that_dips_below_zero_between_the_data_is_not_ok():
    def model(x, c):
        return jm.observe(x, jd.Bernstein([1, c, 1], 0, 1))

    with pytest.warns(jm.FitWarning, match="negative"):
        assert not jm.fit(model, {"x": [0.01, 0.02, 0.05, 0.3, 0.95, 0.97, 0.99]}, {"c": 1}).ok


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("discrete", [True, False])
def test_zero_inflated_counts_and_amounts(discrete):
    peer, x = stats.poisson(3) if discrete else stats.gamma(0.7, 0, 2), np.array([-1, 0, 1, 8.0])

    def make():
        return jd.ZeroInflated(jd.Poisson(3) if discrete else jd.Gamma(0.7, 2), 0.3)

    tails, quantiles, moments, sample = everything(make, x)
    others = peer.pmf(x) if discrete else np.where(x == 0, 0, peer.pdf(x + (x == 0)))
    cdf = 0.3 * (x >= 0) + 0.7 * peer.cdf(x)
    assert_allclose(tails, [0.3 * (x == 0) + 0.7 * others, cdf, 1 - cdf], atol=1e-14)
    assert_allclose(quantiles, [0, 0, *peer.ppf((CHANCES[2:] - 0.3) / 0.7)], rtol=1e-9)
    assert_allclose(moments, [0.7 * peer.mean(), 0.7 * peer.moment(2) - (0.7 * peer.mean()) ** 2])
    assert stats.binomtest(int((sample == 0).sum()), 3000, cdf[1]).pvalue > 1e-3
    seen = run(lambda: jd.Truncated(make(), 0, 8).log_prob(0))
    assert_allclose(np.exp(seen), cdf[1] / cdf[3])


def test_a_zero_inflated_regression_equals_that_of_statsmodels():
    def model(X, y, g, b):
        return jm.observe(y, jd.ZeroInflated(jd.Poisson(jnp.exp(X @ b)), jax.nn.sigmoid(X @ g)))

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300), rng.normal(size=300)])
    y = rng.poisson(np.exp(X @ [1, 0.4])) * (rng.random(300) > 0.3)
    fit = jm.fit(model, {"X": X, "y": y}, {"g": np.zeros(2), "b": np.zeros(2)})
    peer = ZeroInflatedPoisson(y, X, X).fit(disp=0, gtol=1e-9, maxiter=500)
    assert_allclose(fit.to_frame()["value"], peer.params, atol=1e-5)
    assert fit.loglik == pytest.approx(peer.llf)


def test_a_product_has_the_information_of_its_factors():
    def model(xy, loc, scale):
        return jm.observe(xy, jd.Product([jd.Normal(loc, 2), jd.Exponential(scale)]))

    xy = np.random.default_rng(0).exponential(3, (50, 2))
    fit = jm.fit(model, {"xy": xy}, {"loc": 0, "scale": 1}, covariance="fisher")
    loc, scale = xy.mean(axis=0)
    expected = stats.norm(loc, 2).logpdf(xy[:, 0]) + stats.expon(0, scale).logpdf(xy[:, 1])
    assert fit.loglik == pytest.approx(expected.sum())
    assert_allclose(fit.covariance, np.diag([4, scale**2]) / 50, atol=1e-7)
    assert fit.goodness_of_fit(toys=99).pvalue < 0.03  # the first column is far from normal
    with pytest.raises(ValueError, match="needs as many columns"):
        jm.fit(model, {"xy": xy.T}, {"loc": 0, "scale": 1})


@pytest.mark.usefixtures("strict")
def test_products_are_truncated_and_mixed():
    def ours():
        one, other = (jd.Product([jd.Normal(loc, 1), jd.Exponential(2)]) for loc in (0, 3))
        mixed = jd.Mixture([0.25], [one, other]).expectation(lambda v: v[..., 0] * v[..., 1])
        return jd.Truncated(one, [0, 0], [np.inf, 2]).log_prob([1, 1]), mixed

    cut = stats.halfnorm.logpdf(1) + stats.truncexpon(1, 0, 2).logpdf(1)
    assert_allclose(run(ours), [cut, 0.75 * 3 * 2])
