import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm
from numpy.testing import assert_allclose

import jaxmle as jm


def test_lists_the_distinct_maxima_highest_first():
    x = np.array([-20, 5, 5.1, 30, 30.1, 30.2])
    fit = jm.fit(cauchy.logpdf, {"x": x}, {"loc": -19}, fixed={"scale": 0.5})
    best = fit.restart(60)
    grid = np.linspace(-40, 40, 80_001)
    w = -np.log1p((2 * (x[:, None] - grid)) ** 2).sum(axis=0)
    peaks = grid[1:-1][(w[1:-1] > w[2:]) & (w[1:-1] > w[:-2])]
    assert_allclose([maximum.values["loc"] for maximum in best.maxima], peaks[::-1], atol=1e-3)
    assert best.values == best.maxima[0].values
    assert best.interval("loc")[0] > 29


def test_finds_a_frequency_inside_its_bounds_and_repeats_with_its_seed():
    def model(t, y, frequency, amplitude):
        return norm.logpdf(y, amplitude * jnp.sin(frequency * t), 0.3)

    t = np.sort(np.random.default_rng(0).uniform(0, 10, 60))
    start, bounds = {"frequency": 1, "amplitude": 1}, {"frequency": (0.1, 10)}
    fit = jm.fit(model, {"t": t, "y": 2 * np.sin(7.3 * t)}, start, bounds=bounds)
    best = fit.restart(50, seed=1)
    assert best.values == pytest.approx({"frequency": 7.3, "amplitude": 2})
    assert [m.loglik for m in best.maxima] == [m.loglik for m in fit.restart(50, seed=1).maxima]


def test_one_maximum_is_listed_once(ccn_fit):
    assert [m.loglik for m in ccn_fit.restart(40).maxima] == [pytest.approx(ccn_fit.loglik)]
    with pytest.raises(ValueError, match="`n` must be"):
        ccn_fit.restart(0)
