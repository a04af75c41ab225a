"""No part of a distribution's input is dropped, and nothing about a foreign one is guessed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import pandas as pd
import pytest
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmle as jm
from jaxmle import distributions as jd
from jaxmle.distributions.inputs import as_float, unwrapped
from tests.distributions.compiling import run

MASKED = np.ma.masked_greater([1, 999], 99)
KEY = jax.random.key(0)


class Quantity(np.ndarray):
    """Like astropy's and unyt's."""

    unit = "Jy"


class Wrapper:
    """Like pint's, which is no array."""

    units = "metre"

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Homemade:
    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale

    def log_prob(self, x):
        return jax_stats.norm.logpdf(x, self.loc, self.scale)


@pytest.mark.parametrize(
    "value",
    [
        pd.Series([1, None], dtype="Int64"),
        MASKED,
        [MASKED],
        ([MASKED],),
        [1, np.ma.masked],
        np.array([1, np.ma.masked], object),
    ],
)
def test_masked_elements_become_nan(value):
    assert_array_equal(as_float(value).ravel(), [1, np.nan])


def test_masks_reach_every_distribution():
    def rows(one):
        terms = [
            jm.observe([one, np.ma.masked], jd.Normal()),
            jm.observe(MASKED, Homemade(0, 1)),
            jm.observe(one, Homemade(MASKED, 1)),
            jm.observe(MASKED, jd.Poisson(one)),
            jm.observe(one, jd.Truncated(jd.Normal(), high=MASKED)),
            jm.observe(one, jd.Censored(jd.Normal(), right=MASKED)),
            jm.observe(MASKED, jd.Template([one], [[1, 1]])),
        ]
        return [term.distribution.log_prob(term.value) for term in terms]

    assert np.isnan(run(rows, 1.0)).tolist() == 7 * [[False, True]]


@pytest.mark.parametrize("quantity", [np.ones(2).view(Quantity), Wrapper()])
def test_units_are_refused(quantity):
    for call in (
        lambda: jd.Normal(quantity),
        lambda: jd.Normal(0, [quantity]),
        lambda: jd.Mixture(quantity, [jd.Normal(), jd.Normal()]),
        lambda: jd.Binned(jd.Normal(), quantity),
        lambda: jm.observe(quantity, jd.Poisson(1)),
        lambda: jm.observe(quantity, Homemade(0, 1)),
        lambda: jm.observe(1.0, Homemade(quantity, 1)),
    ):
        with pytest.raises(TypeError, match="carries a unit"):
            call()


def test_a_label_called_unit_is_no_unit():
    series = pd.Series({"unit": 3.0, "units": 4.0})
    assert unwrapped(series, "It") is series


def test_only_a_plain_normal_takes_complex_numbers():
    for call in (
        lambda: jd.Normal(0, 1j),
        lambda: jd.Normal(1j).cdf(0),
        lambda: jd.Normal().cdf(1j),
        lambda: jd.Laplace(np.array([1j])),
        lambda: jm.observe([1, 2j], jd.StudentT(3)),
        lambda: jm.observe_xy([1], [1j], lambda x: x, 1, 1),
        lambda: jm.observe_xy([1], [1], lambda x: 1j * x, 1, 1),
        lambda: jd.Truncated(jd.Normal(1j), 0),
        lambda: jd.MultivariateNormal([1j, 0], np.eye(2)),
        lambda: jd.Density(lambda x: 1j * x, 0, 1),
        lambda: jd.Foreign(Homemade(1j, 1)).log_prob(0.0),
    ):
        with pytest.raises(TypeError, match="Only a plain Normal takes complex"):
            call()


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("loc", [1 + 2j, 1.0])
def test_a_complex_normal_has_its_scale_on_each_part(loc):
    z = np.array([0.5 + 1j, 3 - 2j])

    def ours():
        normal = jd.Normal(loc, 2)
        return (
            normal.log_prob(z),
            normal.standardised(z),
            normal.redraw(KEY, jnp.zeros(3000, complex)),
            normal.expected_log_prob(jd.Normal(1j, 3), z),
        )

    log_prob, standardised, drawn, expected = run(ours)
    parts = np.column_stack([z.real - 1, z.imag - loc.imag])
    assert_allclose(log_prob, stats.norm.logpdf(parts, 0, 2).sum(axis=1))
    assert_allclose(standardised, parts / 2)
    assert_allclose(expected, -(abs(loc - 1j) ** 2 + 8) / 18 - np.log(18 * np.pi))
    assert_allclose(drawn.mean(), loc, atol=0.15)
    assert_allclose(np.cov(drawn.real, drawn.imag), 4 * np.eye(2), atol=0.4)


def test_a_fit_of_complex_data():
    def model(z, a, b, sigma):
        return jm.observe(z, jd.Normal(a + 1j * b, sigma))

    z = 5 + 3j + 0.1 * (np.random.default_rng(0).normal(size=(20, 2)) @ [1, 1j])
    fit = jm.fit(model, {"z": z}, {"a": 1, "b": 1, "sigma": 1}, covariance="fisher")
    sigma = z.std() / np.sqrt(2)
    assert_allclose(list(fit.values.values()), [z.mean().real, z.mean().imag, sigma])
    assert_allclose(list(fit.errors.values()), sigma / np.sqrt([20, 20, 80]))

    known = jm.fit(model, {"z": z, "sigma": 0.1}, {"a": 1, "b": 1})
    test = known.goodness_of_fit()
    assert test.dof == 38
    assert {"z real", "z imag"} <= {axes.get_xlabel() for axes in known.plot().axes}
    assert_allclose(test.pvalue, stats.chi2.sf(20 * z.var() / 0.01, 38))
    assert_allclose(known.toys(400).variance["b"], 0.01 / 20, rtol=4 * np.sqrt(2 / 400))


class SilentPoisson:
    """Nothing says that it is discrete."""

    def __init__(self, rate):
        self.rate = rate

    def log_prob(self, k):
        return jax_stats.poisson.logpmf(k, self.rate)

    def cdf(self, k):
        return jax_stats.poisson.cdf(k, self.rate)


class IntegerPoisson(SilentPoisson):
    """Like distrax's distributions."""

    def sample(self, *, seed, sample_shape=()):
        return jax.random.poisson(seed, self.rate, sample_shape)


class FloatPoisson(SilentPoisson):
    """Like TensorFlow Probability's."""

    def sample(self, sample_shape=(), seed=None):
        return jax.random.poisson(seed, self.rate, sample_shape).astype(float)


@pytest.mark.parametrize("family", [SilentPoisson, FloatPoisson])
def test_a_foreign_distribution_is_not_taken_for_continuous(family):
    with pytest.raises(ValueError, match=rf"Foreign\({family.__name__}\(...\), discrete=True\)"):
        jd.Truncated(family(3.0), 1).log_prob(2)
    with pytest.raises(ValueError, match="whether it is discrete"):
        jd.Binned(family(3.0), [0, 1, 2])


@pytest.mark.usefixtures("strict")
def test_a_foreign_distribution_that_is_proven_or_declared():
    def ours():
        counts = [
            jd.Foreign(SilentPoisson(3.0), discrete=True),
            IntegerPoisson(3.0),
            numpyro.Poisson(3.0),
        ]
        return [jd.Truncated(one, 1).log_prob(2) for one in (*counts, numpyro.Normal(0.0, 1.0))]

    expected = stats.poisson.logpmf(2, 3) - stats.poisson.logsf(0, 3)
    assert_allclose(run(ours), [*3 * [expected], stats.truncnorm.logpdf(2, 1, np.inf)])


@pytest.mark.parametrize("family", [IntegerPoisson, FloatPoisson, numpyro.Poisson])
def test_each_library_s_way_to_sample(family):
    drawn = run(lambda: jd.Foreign(family(3.0)).sample(KEY, 2000))
    assert_allclose([drawn.mean(), drawn.var()], 3, atol=0.4)


@pytest.mark.parametrize("family", [numpyro.Normal, Homemade])
def test_any_object_with_log_prob(family):
    x = np.random.default_rng(0).normal(5, 0.5, 200)
    fit = jm.fit(
        lambda x, loc, scale: jm.observe(x, family(loc, scale)), {"x": x}, {"loc": 4, "scale": 1}
    )
    assert_allclose(list(fit.values.values()), [x.mean(), x.std()])
    if family is Homemade:
        with pytest.raises(ValueError, match="Homemade has no `sample`"):
            fit.toys(10)
    else:
        assert fit.goodness_of_fit(toys=200).pvalue > 0.01
    assert len(fit.plot().axes) == 2
