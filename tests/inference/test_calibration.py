"""A quick part of `benchmarks.calibration`. Other tests compare the rest with exact values."""

import numpy as np
import pytest

from benchmarks import calibration


@pytest.mark.parametrize("part", [calibration.ordinary, calibration.tests_by_sums])
def test_rates_are_nominal(part):
    for row in part(np.random.default_rng(1), 1000):
        assert abs(row.rate - row.nominal) < 3.5 * row.error, str(row)
