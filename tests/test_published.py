"""Ten published data sets, from their starts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmle as jm
from benchmarks import reference

PROBLEMS = reference.load("published")
pytestmark = pytest.mark.skipif(not PROBLEMS, reason=reference.ABSENT)


def fit_of(name):
    problem = PROBLEMS[name]

    def model(**variables):
        return reference.evaluate(problem["model"]["loglik"], variables)

    return jm.fit(model, problem["data"], problem["start"], bounds=problem["bounds"])


@pytest.mark.parametrize("name", PROBLEMS)
def test_estimates_errors_and_limits(name):
    fit, known = fit_of(name), PROBLEMS[name]["computed"]
    assert fit.status is jm.Status.CONVERGED
    assert_allclose(fit.loglik, known["loglik"], atol=1e-8)
    limits = fit.intervals(cl=0.95)
    for parameter, error in known["se"].items():
        assert abs(fit.values[parameter] - known["estimates"][parameter]) < 1e-6 * error
        assert_allclose(fit.errors[parameter], error, rtol=1e-6)
        assert_allclose(limits[parameter], known["profile95"][parameter], rtol=0, atol=1e-4 * error)


def test_open_ends():
    fit = fit_of("bod_first_order")
    known = PROBLEMS["bod_first_order"]["computed"]
    assert fit.interval("lrc", cl=0.999) == (-np.inf, np.inf)
    assert_allclose(fit.interval("A", cl=0.999), (known["profile999"]["A"][0], np.inf), atol=2e-4)
    for name, ends in fit.intervals(cl=0.99).items():
        assert_allclose(ends, known["profile99"][name], atol=2e-4)
    with pytest.warns(jm.FitWarning, match="open towards high A"):
        fit.contour("A", "lrc", levels=-5.4)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("beetles_cloglog", ("a", "b")),
        ("bod_first_order", ("A", "lrc")),
        ("bearings_expexp", ("rate", "shape")),
        ("faithful_mixture", ("var1", "mu1")),
        ("stats4_poisson", ("ymax", "xhalf")),
    ],
)
def test_contours_are_single_closed_lines_that_reach_the_limits(name, axes):
    fit = fit_of(name)
    for sigma, (line,) in zip((1, 2), fit.contour(*axes).lines, strict=True):
        assert_allclose(line[0], line[-1])
        for axis, along in zip(axes, line.T, strict=True):
            limits = fit.interval(axis, sigma)
            assert_allclose([along.min(), along.max()], limits, atol=0.01 * fit.errors[axis])


def test_thin_tilted_region_lies_on_its_level():
    fit, problem = fit_of("beetles_cloglog"), PROBLEMS["beetles_cloglog"]
    contour = fit.contour("a", "b")
    for level, (line,) in zip(contour.levels, contour.lines, strict=True):
        on_line = jm.fit_batch(
            lambda **variables: reference.evaluate(problem["model"]["loglik"], variables),
            problem["data"],
            {},
            fixed={"a": jm.each(line[:, 0]), "b": jm.each(line[:, 1])},
        )
        assert_allclose(on_line.loglik - fit.loglik, level, atol=0.005)
