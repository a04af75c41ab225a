"""The three examples of the demo, against their known answers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle import demo
from jaxmle.distributions import Poisson

CCN_LIMITS = {
    -0.5: {"C": (175.92698, 219.17162), "k": (0.692604, 1.084537)},
    -2.0: {"C": (156.58538, 243.15107), "k": (0.506168, 1.291149)},
}


def observed_ccn(n, S, C, k):
    return jm.observe(n, Poisson(C * S**k * demo.VOLUME))


@pytest.mark.parametrize("model", [demo.ccn, observed_ccn])
def test_ccn_estimates(model):
    fit = jm.fit(model, demo.CCN_DATA, {"C": 100, "k": 1})
    assert fit.status is jm.Status.CONVERGED
    assert_allclose([fit.values["C"], fit.values["k"]], [196.7759692, 0.8852018818], rtol=1e-9)
    assert_allclose([fit.errors["C"], fit.errors["k"]], [21.615958, 0.1958732], rtol=2e-7)
    assert_allclose(fit.correlation[0, 1], 0.2814727, atol=1e-7)
    assert_allclose(fit.loglik, -17.0620997, atol=1e-7)
    assert_allclose([fit.aic, fit.bic], 34.1241994 + np.array([4, 2 * np.log(6)]))
    assert_allclose(fit.hessian @ fit.covariance, -np.eye(2), atol=1e-10)


@pytest.mark.parametrize(("sigma", "level"), [(1, -0.5), (2, -2.0)])
def test_ccn_intervals(ccn_fit, sigma, level):
    for name, ends in ccn_fit.intervals(sigma=sigma).items():
        assert_allclose(ends, CCN_LIMITS[level][name], rtol=1e-6)


def test_ccn_contours_reach_the_profile_limits(ccn_fit):
    contour = ccn_fit.contour("C", "k")
    assert_allclose(contour.coverage, [0.393469, 0.864665], atol=1e-6)
    for level, (line,) in zip(contour.levels, contour.lines, strict=True):
        assert_allclose(line[0], line[-1])
        for name, along in zip("Ck", line.T, strict=True):
            extremes = along.min(), along.max()
            assert_allclose(extremes, CCN_LIMITS[level][name], atol=0.002 * ccn_fit.errors[name])


def test_mean_of_ten_numbers():
    x, sigma = np.array(demo.TEN_NUMBERS), 100 / np.sqrt(12)
    fit = jm.fit(norm.logpdf, {"x": x}, {"loc": 0}, fixed={"scale": sigma})
    assert_allclose([fit.values["loc"], fit.errors["loc"]], [41.79, 9.128709])
    assert_allclose(fit.interval("loc"), [41.79 - 9.128709, 41.79 + 9.128709])
    chi2 = [np.sum((x - mean) ** 2) / sigma**2 for mean in (41.79, *fit.interval("loc"))]
    assert_allclose(np.subtract(chi2[1:], chi2[0]), 1)
    profile = fit.profile("loc")
    assert_allclose(profile.delta_w, -0.5 * ((profile.values - 41.79) / 9.128709) ** 2, atol=1e-6)


@pytest.mark.parametrize("bounds", [None, {"sigma_F": (0, None), "sigma_r": (0, None)}])
@pytest.mark.parametrize("sigmas", [(100, 1e-8), (1, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_tensile(seed, sigmas, bounds):
    data = demo.tensile_data(seed)
    start = {"E": 1e11, "nu": 0.2, "sigma_F": sigmas[0], "sigma_r": sigmas[1]}
    fit = jm.fit(demo.tensile, data, start, bounds=bounds)
    assert fit.status is jm.Status.CONVERGED
    for names, y, factor in [
        (("E", "sigma_F"), data["force"], demo.AREA),
        (("nu", "sigma_r"), data["shrink"], -demo.RADIUS),
    ]:
        x = factor * data["strain"]
        slope = x @ y / (x @ x)
        sigma = np.sqrt(np.mean((y - slope * x) ** 2))
        assert_allclose([fit.values[name] for name in names], [slope, sigma], rtol=1e-8)
        errors = sigma / np.sqrt([x @ x, 2 * len(x)])
        assert_allclose([fit.errors[name] for name in names], errors, rtol=1e-8)


def test_demo_prints_and_writes_its_figures(tmp_path):
    printed = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-m", "jaxmle.demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout
    assert "C = 197 ± 22" in printed
    assert printed.count("CONVERGED") == 3
    assert {file.name for file in tmp_path.iterdir()} == {"ccn.png", "mean.png", "tensile.png"}
