"""Every public class, method and derivative rule, traced under JAX's strict promotion."""

import contextlib

import jax
import numpy as np
import numpyro.distributions as numpyro
import pytest

from jaxmle import distributions as jd
from jaxmle.distributions.paired import AroundCurve

# Parameters of one rank and values of another, integers and float32: what strict rules refuse.
ROW, VALUES = np.array([1, 2], np.int32), np.ones((3, 2), np.float32)
EDGES = np.arange(3)


def peak(p):
    return [jd.Normal(p, 1), jd.Uniform(0, 10)]


MAKERS = {
    "Bernoulli": lambda p: jd.Bernoulli(logits=p),
    "Bernstein": lambda p: jd.Bernstein([p, 1], 0, 2),
    "Beta": lambda p: jd.Beta(p, ROW),
    "Binned": lambda p: jd.Binned(jd.Extended([p, 3], peak(p)), EDGES),
    "Binomial": lambda p: jd.Binomial(ROW, p),
    "Cauchy": lambda p: jd.Cauchy(ROW, p),
    "Censored": lambda p: jd.Censored(jd.Normal(p), ROW > 1, ROW < 1, ROW),
    "CrystalBall": lambda p: jd.CrystalBall(p, ROW, p, p),
    "Density": lambda p: jd.Density(lambda x: -p * x * ROW, 0, None, EDGES),
    "DoubleCrystalBall": lambda p: jd.DoubleCrystalBall(p, ROW + 1, p, 3, p, p),
    "Exponential": jd.Exponential,
    "Extended": lambda p: jd.Extended([p, 3], peak(p)),
    "Foreign": lambda p: jd.Foreign(numpyro.Normal(p, 1.0)),
    "Gamma": lambda p: jd.Gamma(p, ROW),
    "GeneralizedPareto": lambda p: jd.GeneralizedPareto(ROW, p),
    "GEV": lambda p: jd.GEV(ROW, p, p),
    "Laplace": lambda p: jd.Laplace(ROW, p),
    "Logistic": lambda p: jd.Logistic(ROW, p),
    "LogNormal": lambda p: jd.LogNormal(ROW, p),
    "Mixture": lambda p: jd.Mixture([p, ROW], peak(p)),
    "Multinomial": lambda p: jd.Multinomial(2, logits=[p, 1]),
    "MultivariateNormal": lambda p: jd.MultivariateNormal(ROW, [[p, 0], [0, 1]]),
    "NegativeBinomial": lambda p: jd.NegativeBinomial(ROW, alpha=p),
    "Normal": lambda p: jd.Normal(ROW, p),
    "Poisson": lambda p: jd.Poisson([p, 1]),
    "Product": lambda p: jd.Product(peak(p)),
    "StudentT": lambda p: jd.StudentT(p, ROW, p),
    "Template": lambda p: jd.Template([p], [ROW]),
    "Truncated": lambda p: jd.Truncated(jd.Normal(p), ROW),
    "Uniform": lambda p: jd.Uniform(p, ROW),
    "Voigt": lambda p: jd.Voigt(ROW, p, p),
    "Weibull": lambda p: jd.Weibull(p, ROW),
    "ZeroInflated": lambda p: jd.ZeroInflated(jd.Poisson(ROW), p),
}
WITHOUT_CDF = {"Binned", "Multinomial", "MultivariateNormal", "Product", "Template"}


def test_no_class_is_left_out():
    assert set(MAKERS) == set(jd.__all__) - {"Distribution"}


@pytest.fixture
def newest_rules():
    """JAX's planned implementation of `custom_jvp`."""
    with contextlib.ExitStack() as stack:
        stack.callback(jax.config.update, "jax_custom_jvp3", jax.config.values["jax_custom_jvp3"])
        jax.config.update("jax_custom_jvp3", True)
        yield


def second_derivative(function):
    return jax.eval_shape(lambda p: jax.jvp(jax.grad(function), (p,), (p,)), np.float64(0.5))


@pytest.mark.usefixtures("strict", "newest_rules")
@pytest.mark.parametrize("name", MAKERS)
def test_every_method_and_its_derivatives(name):
    def others(p):
        one = MAKERS[name](p)
        results = [one.mean, one.variance, one.sample(jax.random.key(0), 3)]
        if name not in WITHOUT_CDF:
            results += [f(VALUES) for f in (one.cdf, one.log_cdf, one.log_sf, one.quantile)]
        return results

    second_derivative(lambda p: MAKERS[name](p).log_prob(VALUES).sum())
    assert all(result.dtype == np.float64 for result in jax.eval_shape(others, np.float32(0.5)))


@pytest.mark.usefixtures("strict", "newest_rules")
def test_derivatives_of_tails_quantiles_and_curves():
    def total(p):
        curve = AroundCurve(lambda x: p * x, 1, 1, (3,))
        quantile = jd.Mixture([p], peak(p)).quantile(VALUES)
        return jd.Beta(p, ROW).log_sf(VALUES).sum() + quantile.sum() + curve.log_prob(VALUES).sum()

    second_derivative(total)
