"""The published problems, through `observe`."""

import warnings

import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxmle as jm
from benchmarks import reference
from jaxmle import distributions as jd

PUBLISHED = reference.load("published")
OBSERVED = {
    "bearings_expexp": lambda t, rate, shape: jm.observe(
        t, jd.Density(lambda t: (shape - 1) * jnp.log(-jnp.expm1(-rate * t)) - rate * t, 0, None)
    ),
    "beetles_cloglog": lambda dose, n, k, a, b: jm.observe(
        k, jd.Binomial(n, -jnp.expm1(-jnp.exp(a + b * dose)))
    ),
    "bod_first_order": lambda x, y, A, lrc, sigma: jm.observe(
        y, jd.Normal(-A * jnp.expm1(-jnp.exp(lrc) * x), sigma)
    ),
    "budworm_logit": lambda ldose, male, n, k, a_f, a_m, slope: jm.observe(
        k, jd.Binomial(n, logits=jnp.where(male, a_m, a_f) + slope * ldose)
    ),
    "dobson_poisson": lambda y, outcome, treatment, b0, o2, o3, t2, t3: jm.observe(
        y,
        jd.Poisson(
            jnp.exp(
                b0 + jnp.array([0, o2, o3])[outcome - 1] + jnp.array([0, t2, t3])[treatment - 1]
            )
        ),
    ),
    "faithful_mixture": lambda x, w, mu1, mu2, var1, var2: jm.observe(
        x, jd.Mixture([w, 1 - w], [jd.Normal(mu1, var1**0.5), jd.Normal(mu2, var2**0.5)])
    ),
    "gehan_weibull": lambda t, event, control, b0, b_control, log_scale: jm.observe(
        t,
        jd.Censored(
            jd.Weibull(jnp.exp(-log_scale), jnp.exp(b0 + b_control * control)), right=event == 0
        ),
    ),
    "pearson_york": lambda x, y, wx, wy, a, b: jm.observe_xy(
        x, y, lambda x: a + b * x, wx**-0.5, wy**-0.5
    ),
    "rain_gpd": lambda x, sigma, xi: jm.observe(x, jd.GeneralizedPareto(sigma, xi)),
    "stats4_poisson": lambda x, y, ymax, xhalf: jm.observe(y, jd.Poisson(ymax / (1 + x / xhalf))),
}


@pytest.mark.skipif(not PUBLISHED, reason=reference.ABSENT)
@pytest.mark.parametrize("name", OBSERVED)
def test_published_problems_through_observe(name):
    problem, known = PUBLISHED[name], PUBLISHED[name]["computed"]
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        fit = jm.fit(OBSERVED[name], problem["data"], problem["start"], bounds=problem["bounds"])
    assert fit.ok
    assert_allclose(fit.loglik, known["loglik"], atol=1e-8)
    for parameter, error in known["se"].items():
        assert abs(fit.values[parameter] - known["estimates"][parameter]) < 1e-6 * error
        assert_allclose(fit.errors[parameter], error, rtol=1e-6)
    assert len(fit.plot().axes) == 2


@pytest.mark.skipif(not PUBLISHED, reason=reference.ABSENT)
def test_budworm_ld50_is_the_interval_of_the_reparametrised_model():
    problem, model = PUBLISHED["budworm_logit"], OBSERVED["budworm_logit"]
    direct = jm.fit(
        lambda ldose, male, n, k, ld50, a_m, slope: model(
            ldose, male, n, k, -ld50 * slope, a_m, slope
        ),
        problem["data"],
        {"ld50": 3, "a_m": -2, "slope": 1},
    )
    ends = jm.fit(model, problem["data"], problem["start"]).interval(
        lambda a_f, slope: -a_f / slope, cl=0.95
    )
    assert_allclose(ends, direct.interval("ld50", cl=0.95), rtol=1e-5)
