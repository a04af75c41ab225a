import copy
import pickle

import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.demo import CCN_DATA, ccn

COUNTS = [3, 9, 14, 15, 20, 31]


def assert_same(fit, expected):
    assert fit.names == expected.names
    assert_allclose(list(fit.values.values()), list(expected.values.values()), rtol=1e-8)
    assert_allclose(fit.covariance, expected.covariance, rtol=1e-8)


def fresh(data=None, **options):
    return jm.fit(ccn, CCN_DATA | (data or {}), {"C": 100, "k": 1}, **options)


def test_entries_that_are_not_given_stay(ccn_fit):
    assert_same(ccn_fit.refit({"n": COUNTS}), fresh({"n": COUNTS}))
    assert_same(ccn_fit.refit(), ccn_fit)
    assert ccn_fit.refit().steps <= 1


def test_model_is_not_traced_again():
    calls = []

    def model(x, loc, scale):
        calls.append(1)
        return norm.logpdf(x, loc, scale)

    fit = jm.fit(model, {"x": [1, 2, 3]}, {"loc": 0, "scale": 1})
    fit.refit({"x": [2, 5, 9]}).refit(start={"loc": 1}).refit(fixed={"scale": 2}).interval("loc")
    assert len(calls) == 1


def test_data_of_another_length(ccn_fit):
    data = {"S": [0.1, 0.5, 1.0], "n": [2, 10, 22]}
    assert_same(ccn_fit.refit(data), fresh(data))


def test_fixing_and_freeing(ccn_fit):
    held = ccn_fit.refit(fixed={"k": 0.5})
    assert_same(held, fresh(fixed={"k": 0.5}))
    assert held.refit({"n": COUNTS}, start={"k": 2}).values["k"] == 0.5
    assert_same(held.refit(fixed={}), ccn_fit)
    assert_same(held.refit(fixed={"k": None, "C": 150}), fresh(fixed={"C": 150}))


def test_bounds_stay_through_fixing():
    fit = fresh(bounds={"k": (0.95, None)}, fixed={"k": 1.2}).refit(fixed={})
    assert fit.at_bound["k"]


@pytest.mark.parametrize(
    ("data", "match"),
    [
        ({"N": COUNTS}, "Did you mean 'n'"),
        ({"n": [np.nan] * 6}, "'n' has NaN"),
        ({"n": [1, 2]}, "lengths differ"),
    ],
)
def test_bad_data(ccn_fit, data, match):
    with pytest.raises(ValueError, match=match):
        ccn_fit.refit(data)


def test_fit_is_immutable(ccn_fit):
    ccn_fit.values["C"] = 0
    assert ccn_fit.values["C"] > 0
    with pytest.raises(AttributeError):
        ccn_fit.loglik = 0
    with pytest.raises(ValueError, match="read-only"):
        ccn_fit.hessian[0, 0] = 0


def test_pickle_keeps_the_numbers_and_copy_the_model_too(ccn_fit):
    assert str(pickle.loads(pickle.dumps(ccn_fit))) == str(ccn_fit)
    assert copy.deepcopy(ccn_fit).interval("k") == ccn_fit.interval("k")


def test_covariance_by_name(ccn_fit):
    assert_allclose(ccn_fit.covariance_of("k", "C"), ccn_fit.covariance[::-1, ::-1])
