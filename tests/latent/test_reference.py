"""The reference problems, against TMB and lme4."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmle as jm
from benchmarks import reference
from tests.latent import problems

PROBLEMS = reference.load("latent")
pytestmark = pytest.mark.skipif(not PROBLEMS, reason=reference.ABSENT)


def result(name, *words):
    results = PROBLEMS[name]["results"]
    labels = [f"{r['program']} {r['criterion']} {r['method']}" for r in results]
    return next(r for r, text in zip(results, labels, strict=True) if all(w in text for w in words))


def assert_matches(fit, expected):
    errors = np.array(list(expected["errors"].values()))
    assert fit.status is jm.Status.CONVERGED
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-4)
    gaps = fit.to_frame().value[list(fit.names)] - list(expected["estimates"].values())
    assert np.all(abs(gaps) < 0.002 * errors)
    assert_allclose(np.sqrt(np.diag(fit.covariance)), errors, rtol=0.003)


@pytest.mark.parametrize("name", problems.CASES)
def test_laplace_matches_tmb(name):
    case, expected = problems.CASES[name], result(name, "TMB")
    fit = jm.fit(case.model, PROBLEMS[name]["data"], case.start, latent=case.latent, nodes=1)
    assert_matches(fit, expected)
    for key, pick in case.modes.items():
        modes = expected["modes"][key]
        gaps = pick(fit.values)[modes["index"]] - modes["mode"]
        assert np.all(abs(gaps) < 0.002 * np.array(modes["se_total"]))
        assert_allclose(pick(fit.errors)[modes["index"]], modes["se_total"], rtol=0.003)


def test_the_default_is_right_where_laplace_is_not():
    case = problems.CASES["toenail"]
    fit = jm.fit(case.model, PROBLEMS["toenail"]["data"], case.start, latent=["u"])
    expected = result("toenail", "100 nodes")
    assert fit.loglik == pytest.approx(expected["loglik"], abs=3e-4)
    values, errors = np.append(fit.values["b"], fit.values["sd"]), np.sqrt(np.diag(fit.covariance))
    assert np.all(abs(values - list(expected["estimates"].values())) < 0.002 * errors)
    assert_allclose(fit.errors["b"], list(expected["errors"].values()), rtol=0.003)
    assert "Gauss-Hermite" in str(fit)
    assert len(str(fit).splitlines()) < 20


def test_latent_fixed_effects_give_reml():
    case, expected = problems.CASES["penicillin"], result("penicillin", "REML")
    data = PROBLEMS["penicillin"]["data"]
    fit = jm.fit(case.model, data, case.start, latent=["b0", "u", "v"], nodes=1)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-6)
    for name in fit.names:
        assert fit.values[name] == pytest.approx(expected["estimates"][name], rel=1e-4)
    assert fit.errors["b0"] == pytest.approx(expected["errors"]["(Intercept)"], rel=1e-4)


def scaled(Yield, Batch, b0, sd, sigma, u):
    return problems.dyestuff(Yield, Batch, b0, 1.0, sigma, sd * u) | {"u": -(u @ u) / 2}


@pytest.mark.parametrize(("model", "constant"), [(problems.dyestuff, 0), (scaled, 3)])
def test_a_variance_of_zero_is_at_its_bound(model, constant):
    expected, start = result("dyestuff2", " ML"), {"b0": 0, "sd": 1, "sigma": 1, "u": np.zeros(6)}
    fit = jm.fit(model, PROBLEMS["dyestuff2"]["data"], start, latent=["u"])
    assert fit.status is jm.Status.AT_BOUND
    assert fit.values["sd"] == 0
    assert fit.loglik - constant * np.log(2 * np.pi) == pytest.approx(expected["loglik"], abs=1e-6)
    assert fit.errors["b0"] == pytest.approx(expected["errors"]["(Intercept)"], rel=1e-5)
    assert_allclose(fit.interval("sd", cl=0.95), expected["profile_95_sd"], rtol=1e-4)
