"""Every family against SciPy and mpmath. A new family needs one row here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxmle as jm
from jaxmle import distributions as jd

QUICKLY = {"xla_backend_optimization_level": 0}


class Row(NamedTuple):
    make: object
    parameters: tuple
    scipy: object
    exact: object  # the density in mpmath, of a value and the parameters
    invalid: tuple
    regular: bool = True  # whether its parameters have a finite information


def student(x, df, loc, scale):
    peak = mp.gamma((df + 1) / 2) / mp.gamma(df / 2) / mp.sqrt(df * mp.pi) / scale
    return peak * (1 + ((x - loc) / scale) ** 2 / df) ** (-(df + 1) / 2)


def gev(x, loc, scale, xi):
    z = (x - loc) / scale
    t = mp.exp(-mp.log1p(xi * z) / xi if xi else -z)
    return t ** (xi + 1) * mp.exp(-t) / scale


def pareto(x, scale, xi):
    return mp.exp(-(1 + xi) * (mp.log1p(xi * x / scale) / xi if xi else x / scale)) / scale


def crystal_ball(x, beta, m, loc, scale):
    z, edge = (x - loc) / scale, mp.exp(-(beta**2) / 2)
    area = m / beta / (m - 1) * edge + mp.sqrt(2 * mp.pi) * mp.ncdf(beta)
    height = mp.exp(-z * z / 2) if z > -beta else edge * (1 - beta / m * (z + beta)) ** -m
    return height / area / scale


def voigt(x, loc, sigma, gamma):
    z = mp.mpc(x - loc, gamma) / sigma / mp.sqrt(2)
    return (mp.exp(-z * z) * mp.erfc(-1j * z)).real / sigma / mp.sqrt(2 * mp.pi)


def negative_binomial(k, mean, r):
    return mp.binomial(k + r - 1, k) * (r / (r + mean)) ** r * (mean / (r + mean)) ** k


def binomial(k, n, p):
    return mp.binomial(n, k) * p**k * (1 - p) ** (n - k)


class ScipyVoigt:
    def __init__(self, loc, sigma, gamma):
        self.loc, self.sigma, self.gamma = loc, sigma, gamma
        self.ppf = self.isf = stats.cauchy(loc, gamma).ppf

    def logpdf(self, x):
        return np.log(special.voigt_profile(x - self.loc, self.sigma, self.gamma))

    def cdf(self, x):
        def one(x):
            def weighted(z):
                return stats.norm.pdf(z) * np.arctan2(self.gamma, self.sigma * z - x) / np.pi

            return integrate.quad(weighted, -10, 10, epsabs=0, epsrel=1e-13)[0]

        return np.vectorize(one)(x - self.loc)

    def sf(self, x):
        return self.cdf(2 * self.loc - x)

    def stats(self):
        return np.nan, np.nan


FAMILIES = {
    "Normal": Row(jd.Normal, (1, 2), stats.norm(1, 2), mp.npdf, (1, -2)),
    "StudentT": Row(jd.StudentT, (4.5, 1, 2), stats.t(4.5, 1, 2), student, (-1, 1, 2)),
    "Laplace": Row(
        jd.Laplace,
        (1, 2),
        stats.laplace(1, 2),
        lambda x, m, s: mp.exp(-abs(x - m) / s) / 2 / s,
        (1, -2),
    ),
    "Cauchy": Row(
        jd.Cauchy, (1, 2), stats.cauchy(1, 2), lambda x, m, s: student(x, 1, m, s), (1, -2)
    ),
    "Logistic": Row(
        jd.Logistic,
        (1, 2),
        stats.logistic(1, 2),
        lambda x, m, s: mp.sech((x - m) / s / 2) ** 2 / 4 / s,
        (1, 0),
    ),
    "Uniform": Row(
        jd.Uniform, (0, 4), stats.uniform(0, 4), lambda x, a, b: 1 / (b - a), (3, 0), False
    ),
    "LogNormal": Row(
        jd.LogNormal,
        (1, 0.5),
        stats.lognorm(0.5, 0, np.e),
        lambda x, m, s: mp.npdf(mp.log(x), m, s) / x,
        (1, -1),
    ),
    "Exponential": Row(
        jd.Exponential, (2,), stats.expon(0, 2), lambda x, s: mp.exp(-x / s) / s, (-2,)
    ),
    "Gamma": Row(
        jd.Gamma,
        (2.5, 3),
        stats.gamma(2.5, 0, 3),
        lambda x, a, s: (x / s) ** a * mp.exp(-x / s) / x / mp.gamma(a),
        (-0.5, 3),
    ),
    "Weibull": Row(
        jd.Weibull,
        (1.7, 3),
        stats.weibull_min(1.7, 0, 3),
        lambda x, k, s: k / x * (x / s) ** k * mp.exp(-((x / s) ** k)),
        (-1, 3),
    ),
    "Beta": Row(
        jd.Beta,
        (0.8, 3.5),
        stats.beta(0.8, 3.5),
        lambda x, a, b: x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b),
        (-0.5, 2),
    ),
    "GEV": Row(jd.GEV, (1, 2, 0.2), stats.genextreme(-0.2, 1, 2), gev, (1, -2, 0.2)),
    "GEV at 0": Row(jd.GEV, (1, 2, 0), stats.gumbel_r(1, 2), gev, (1, 0, 0)),
    "GeneralizedPareto": Row(
        jd.GeneralizedPareto, (2, -0.1), stats.genpareto(-0.1, 0, 2), pareto, (-2, 0.1)
    ),
    "CrystalBall": Row(
        jd.CrystalBall,
        (1.2, 4.5, 1, 2),
        stats.crystalball(1.2, 4.5, 1, 2),
        crystal_ball,
        (1, 0.5, 1, 2),
    ),
    "Voigt": Row(jd.Voigt, (1, 2, 0.7), ScipyVoigt(1, 2, 0.7), voigt, (1, 2, -0.1)),
    "Poisson": Row(
        jd.Poisson,
        (6.5,),
        stats.poisson(6.5),
        lambda k, m: m**k * mp.exp(-m) / mp.factorial(k),
        (-1,),
    ),
    "Binomial": Row(
        lambda p: jd.Binomial(30, p),
        (0.3,),
        stats.binom(30, 0.3),
        lambda k, p: binomial(k, 30, p),
        (1.2,),
    ),
    "Binomial by logits": Row(
        lambda t: jd.Binomial(30, logits=t),
        (1,),
        stats.binom(30, special.expit(1)),
        lambda k, t: binomial(k, 30, mp.sigmoid(t)),
        (np.nan,),
    ),
    "Bernoulli": Row(
        jd.Bernoulli, (0.3,), stats.bernoulli(0.3), lambda k, p: binomial(k, 1, p), (-0.1,)
    ),
    "NegativeBinomial": Row(
        jd.NegativeBinomial, (6, 2), stats.nbinom(2, 0.25), negative_binomial, (6, -2)
    ),
}


@pytest.fixture(params=FAMILIES)
def row(request):
    with jax.enable_x64():
        yield FAMILIES[request.param]


def run(function, *arguments):
    return jax.device_get(jax.jit(function, compiler_options=QUICKLY)(*arguments))


def is_discrete(row):
    return hasattr(row.scipy, "pmf")


def test_values_far_into_the_tails(row):
    peer, chances = row.scipy, np.array([1e-14, 1e-8, 1e-3, 0.2, 0.5])
    x = np.concatenate([peer.ppf(chances), peer.isf(chances[1:]), [-7.0, 0.0, 90.0]])

    def ours(parameters, invalid):
        family = row.make(*parameters)
        values = family.log_prob(x), family.log_cdf(x), family.log_sf(x), family.cdf(x)
        moments = family.mean, family.variance
        return (
            values,
            moments,
            family.log_tails(jnp.array([-np.inf, np.inf])),
            row.make(*invalid).log_prob(x),
        )

    values, moments, ends, invalid = run(
        ours, np.array(row.parameters, float), np.array(row.invalid, float)
    )
    below, above = peer.cdf(x), peer.sf(x)
    with np.errstate(divide="ignore"):
        density = (peer.logpmf if is_discrete(row) else peer.logpdf)(x)
        tails = [
            np.where(a < b, np.log(a), np.log1p(-b)) for a, b in [(below, above), (above, below)]
        ]
    for found, expected in zip(values, [density, *tails, below], strict=True):
        # SciPy's tails underflow where ours are still finite.
        known = (expected > -700) | (found == expected) | (found > -700)
        assert_allclose(found[known], expected[known], rtol=1e-10, atol=1e-300)
    assert_allclose(moments, peer.stats(), rtol=1e-10)
    assert_allclose(ends, [[-np.inf, 0], [0, -np.inf]])
    assert not np.isfinite(invalid).any()


def test_first_and_second_derivatives(row):
    x = row.scipy.ppf([0.02, 0.6, 0.97])
    at, size = [mp.mpf(p) for p in row.parameters], len(row.parameters)
    orders = [tuple(int(k) for k in unit) for unit in np.eye(size)]
    orders += [tuple(np.add(a, b).tolist()) for a in orders for b in orders]

    def ours(parameters):
        def both(p):
            return jnp.append(row.make(*p).log_prob(x), row.make(*p).log_cdf(x[0]))

        return jax.jacrev(both)(parameters), jax.jacfwd(jax.jacrev(both))(parameters)

    first, second = run(ours, np.array(row.parameters, float))
    found = np.concatenate([first, second.reshape(4, -1)], axis=1)
    with mp.workdps(30):
        expected = [
            [
                float(mp.diff(lambda *p, v=v: mp.log(row.exact(mp.mpf(v), *p)), at, n))
                for n in orders
            ]
            for v in x
        ]
    assert_allclose(found[:3], expected, rtol=1e-9, atol=1e-11)

    # The derivatives of the cdf are integrals of those of the density.
    if row.regular:

        def integrand(v, p):
            def density(p):
                return jnp.exp(row.make(*p).log_prob(v))

            return jnp.concatenate(
                [density(p)[None], jax.grad(density)(p), jax.hessian(density)(p).ravel()]
            )

        integrand = jax.jit(integrand, compiler_options=QUICKLY)
        p = np.array(row.parameters, float)
        low = getattr(row.scipy, "support", lambda: [-np.inf])()[0]
        if is_discrete(row):
            sums = sum(integrand(k, p) for k in np.arange(x[0] + 1))
        else:
            sums = integrate.quad_vec(
                lambda v: np.nan_to_num(integrand(v, p)), low, x[0], epsrel=1e-10
            )[0]
        slope, bend = sums[1 : size + 1] / sums[0], sums[size + 1 :] / sums[0]
        assert_allclose(
            found[3], [*slope, *(bend - np.outer(slope, slope).ravel())], rtol=1e-7, atol=1e-9
        )


def test_samples_follow_the_cdf_and_fits_find_the_information(row):
    count, truth = 4000, np.array(row.parameters, float)

    def ours(parameters):
        family = row.make(*parameters)
        x = jnp.sort(family.sample(jax.random.key(0), (2, count)))
        return x, family.cdf(x[0]), family.quantile(np.array([0.01, 0.4, 0.99]))

    samples, cdf, quantiles = run(ours, truth)
    empirical = np.searchsorted(samples[0], samples[0], side="right") / count
    assert np.abs(empirical - cdf).max() < 1.95 / np.sqrt(count)  # Kolmogorov's 0.1% point
    if not isinstance(row.scipy, ScipyVoigt):
        assert_allclose(quantiles, row.scipy.ppf([0.01, 0.4, 0.99]), rtol=1e-8)
    if not row.regular or row.make is jd.Laplace:
        return

    def model(x, p):
        return jm.observe(x, row.make(*p))

    fits = jm.fit_batch(model, {"x": jm.each(samples)}, {"p": truth}, covariance="fisher")
    assert fits.ok.all()
    assert np.abs((fits.values["p"] - truth) / fits.errors["p"]).max() < 4
    # The observed information scatters about the expected by a few times 1/√n.
    expected = np.linalg.inv(fits.covariance[0])
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert np.abs((expected + fits.hessian[0]) / scale).max() < 10 / np.sqrt(count)
