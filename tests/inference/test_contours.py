import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.engine import compile as policy

COVARIANCE = np.array([[4, 1.2, -1], [1.2, 1, 0.1], [-1, 0.1, 2]])


def bowl(precision, a, b, c):
    p = jnp.stack([a - 1, b - 2, c - 3])
    return -0.5 * p @ precision @ p


def bowl_fit(covariance=COVARIANCE, **options):
    data = {"precision": np.linalg.inv(covariance)}
    return jm.fit(bowl, data, {"a": 1.5, "b": 2.5, "c": 3.5}, **options)


def quadratic(points, precision):
    offsets = points - [1, 2]
    return -0.5 * np.einsum("...i,ij,...j", offsets, precision, offsets)


@pytest.mark.parametrize(
    ("profile", "precision"),
    [(True, np.linalg.inv(COVARIANCE[:2, :2])), (False, np.linalg.inv(COVARIANCE)[:2, :2])],
)
def test_others_are_maximised_or_held(profile, precision):
    contour = bowl_fit().contour("a", "b", size=(31, 25), profile=profile)
    assert contour.delta_w.shape == (25, 31)
    points = np.stack(np.meshgrid(contour.x, contour.y), axis=-1)
    assert_allclose(contour.delta_w, quadratic(points, precision), atol=1e-8)
    for level, (line,) in zip((-0.5, -2.0), contour.lines, strict=True):
        assert_allclose(quadratic(line, precision), level, atol=2e-3)


@pytest.mark.parametrize("correlation", [0.99, -0.9997, 0.9999999])
def test_thin_region_stays_smooth(correlation):
    covariance = np.array([[1, correlation, 0], [correlation, 1, 0], [0, 0, 1]])
    contour = bowl_fit(covariance).contour("a", "b")
    for level, (line,) in zip(contour.levels, contour.lines, strict=True):
        assert_allclose(quadratic(line, np.linalg.inv(covariance[:2, :2])), level, atol=5e-3)
        assert_allclose(np.ptp(line, axis=0), 2 * np.sqrt(-2 * level), atol=0.01)


def bent(a, b, c):
    """`a` spans two decades along a thin ridge, as the prefactor of an Arrhenius law does."""
    return -0.5 * (((jnp.log(a) - b) / 0.05) ** 2 + b**2 + (c - b) ** 2)


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_the_lines_of_a_thin_and_bent_region(names):
    contour = jm.fit(bent, {}, {"a": 1.1, "b": 0.1, "c": 0.2}).contour(*names)
    assert not contour.notes
    for level, (line,) in zip(contour.levels, contour.lines, strict=True):
        a, b = (line[:, names.index(name)] for name in "ab")
        assert_allclose(-0.5 * (((np.log(a) - b) / 0.05) ** 2 + b**2), level, atol=0.03)


def test_lines_that_cannot_be_resolved_say_so():
    fit = jm.fit(lambda a, b: -0.5 * (((a**2 + a - b) / 1e-7) ** 2 + a**2), {}, {"a": 0, "b": 0})
    with pytest.warns(jm.FitWarning, match="off by"):
        fit.contour("a", "b", limits=((-3, 3), (-1, 12)))


def test_coverage_asks_for_joint_probabilities():
    contour = bowl_fit().contour("a", "b", coverage=(0.683, 0.95))
    assert_allclose(contour.levels, [-2.2977 / 2, -5.9915 / 2], rtol=1e-4)
    assert_allclose(contour.coverage, [0.683, 0.95])


def test_given_limits():
    contour = bowl_fit().contour("a", "b", size=5, limits=((-7, 9), (-2, 6)))
    assert_allclose([contour.x, contour.y], [[-7, -3, 1, 5, 9], [-2, 0, 2, 4, 6]])


def test_region_that_meets_a_bound():
    with pytest.warns(jm.FitWarning, match="meets the lower bound of a"):
        contour = bowl_fit(bounds={"a": (0, None)}).contour("a", "b")
    assert contour.x[0] == 0
    assert np.isfinite(contour.delta_w).all()


def test_failed_inner_fits_are_retried_from_a_neighbour():
    def model(y, a, b, c):
        # The first guess of c, along its tangent, is impossible in much of the grid.
        return norm.logpdf(y, jnp.stack([a, b, jnp.log(c - a**2)]))

    contour = jm.fit(model, {"y": [0, 0, 0]}, {"a": 0.1, "b": 1, "c": 2}).contour("a", "b")
    assert_allclose(contour.delta_w, -0.5 * (contour.x**2 + contour.y[:, None] ** 2), atol=1e-5)


def test_points_that_cannot_be_fitted_are_masked():
    def model(y, a, b, c):
        return -0.5 * ((y - a) ** 2 + b**2 + c**2 * jnp.where((a > 1) & (b > 0), -1, 1)) + 0.1 * c

    fit = jm.fit(model, {"y": 0.0}, {"a": 0, "b": 0, "c": 0})
    with pytest.warns(jm.FitWarning) as caught:
        contour = fit.contour("a", "b", size=15, limits=((-3, 3), (-3, 3)))
    assert any("masked" in str(warning.message) for warning in caught)
    assert np.array_equal(np.isnan(contour.delta_w), (contour.x > 1) & (contour.y[:, None] > 0))


def test_better_maximum_is_reported():
    def model(y, a, b):
        return jnp.logaddexp(norm.logpdf(y, a), 1 + norm.logpdf(y + 5, a)) - b**2

    fit = jm.fit(model, {"y": 0.0}, {"a": -0.1, "b": 1})
    with pytest.warns(jm.FitWarning, match="better maximum"):
        contour = fit.contour("a", "b", limits=((-4, 8), (-2, 2)))
    assert contour.better == pytest.approx({"a": 5, "b": 0}, abs=0.2)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"size": 100_000}, "`size` must be"),
        ({"levels": (0.5, 2)}, "negative"),
        ({"coverage": 68}, "between 0 and 1"),
        ({"limits": ((1, 0), (0, 1))}, "`limits` for 'a'"),
    ],
)
def test_bad_options(options, match):
    with pytest.raises(ValueError, match=match):
        bowl_fit().contour("a", "b", **options)


@pytest.mark.parametrize("hot", [False, True])
def test_a_profiled_grid_on_many_rows(hot, monkeypatch):
    """The best scale at each point is the root mean square of its residuals."""
    monkeypatch.setattr(policy, "HOT_SECONDS", -1 if hot else np.inf)
    monkeypatch.setattr(policy, "FUSE_SECONDS", np.inf)
    x = np.linspace(-1, 1, 9000)
    y = np.random.default_rng(0).normal(1 + 2 * x)

    def line(x, y, a, b, scale):
        return norm.logpdf(y, a + b * x, scale)

    fit = jm.fit(line, {"x": x, "y": y}, {"a": 0, "b": 1, "scale": 2})
    found = fit.contour("a", "b", size=17)
    variances = np.mean((y - found.x[:, None] - found.y[:, None, None] * x) ** 2, axis=2)
    expected = -len(x) / 2 * np.log(variances / fit.values["scale"] ** 2)
    assert_allclose(found.delta_w, expected, atol=1e-6)
