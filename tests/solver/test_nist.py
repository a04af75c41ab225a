"""NIST's certified values. `benchmarks/accuracy.py` runs every form of every problem."""

import numpy as np
import pytest

from benchmarks import nist, reference

PROBLEMS = nist.problems()
pytestmark = pytest.mark.skipif(not PROBLEMS, reason=reference.ABSENT)
HARDEST = ["Bennett5", "BoxBOD", "Eckerle4", "MGH09", "MGH10", "MGH17", "Rat43"]


def with_rescaled(name):
    rng = np.random.default_rng(0)
    return [pair for given in PROBLEMS[name] for pair in (given, given.rescaled(rng))]


@pytest.mark.parametrize("name", PROBLEMS)
def test_certified_values_and_deviations(name):
    for pair in with_rescaled(name):
        fit = pair.fit(observed=True, free_sigma=False, covariance="fisher")
        assert pair.digits(fit.values["b"]) >= 6
        if name != "Lanczos1":  # its residuals are rounding noise
            assert fit.ok
            errors = np.sort(fit.errors["b"] * pair.units)
            assert nist.correct_digits(errors, np.sort(pair.certified_sd)) >= 4


@pytest.mark.parametrize("observed", [True, False])
@pytest.mark.parametrize("name", HARDEST)
def test_noise_level_free_from_a_start_of_one(name, observed):
    for pair in with_rescaled(name):
        fit = pair.fit(observed, free_sigma=True)
        assert fit.ok
        assert pair.digits(fit.values["b"]) >= 6
