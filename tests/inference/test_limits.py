"""Upper limits, against pyhf and against exact Poisson sums."""

import numpy as np
import pyhf
import pytest
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Poisson

SIGNAL = np.array([12.0, 11.0])
BACKGROUND = np.array([50.0, 52.0])
SPREAD = np.array([3.0, 7.0])


def counting(n, aside, mu, gamma):
    return {
        "counts": jm.observe(n, Poisson(mu * SIGNAL + gamma * BACKGROUND)),
        "control": jm.observe(aside, Poisson(gamma * (BACKGROUND / SPREAD) ** 2)),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("n", [(51, 48), (42, 45), (66, 64)])
def test_upper_limit_agrees_with_pyhf(n):
    peer = pyhf.simplemodels.uncorrelated_background(
        SIGNAL.tolist(), BACKGROUND.tolist(), SPREAD.tolist()
    )
    observed, expected = pyhf.infer.intervals.upper_limits.upper_limit(
        [*n, *peer.config.auxdata], peer
    )
    fit = jm.fit(counting, {"n": n, "aside": peer.config.auxdata}, {"mu": 1, "gamma": [1, 1]})
    limit = fit.upper_limit("mu")
    assert_allclose([limit.observed, *limit.expected], [observed, *expected], rtol=2e-3)
    assert limit.plot().get_ylabel() == "CLs"


def test_upper_limit_by_toys_with_no_events():
    def model(n, signal):
        return jm.observe(n, Poisson(signal + 0.5))

    fit = jm.fit(model, {"n": [0]}, {"signal": 1}, bounds={"signal": (0, None)})
    assert_allclose(fit.upper_limit("signal", toys=4000).observed, -np.log(0.05), rtol=0.08)
