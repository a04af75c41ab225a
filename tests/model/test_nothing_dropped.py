"""Masks, units and the order of dicts are never lost on the way to the model."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm

MASKED = np.ma.masked_greater([1.0, 1.2, 999.0, 1.1], 99)
DESIGN = np.column_stack([np.ones(5), np.arange(5.0)])
LINE, COEFFICIENTS = {"design": DESIGN, "y": DESIGN @ [2, 7]}, {"intercept": 0, "age": 0}


class Quantity(np.ndarray):
    unit = "Jy"


def quantity(values):
    return np.array(values, float).view(Quantity)


class Holder:
    def __init__(self):
        self.columns = {"y": MASKED}

    def __call__(self, loc):
        return norm.logpdf(self.columns["y"], loc)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (norm.logpdf, {"x": [MASKED, MASKED]}),
        (lambda loc: norm.logpdf(MASKED, loc), {}),
        (lambda loc: norm.logpdf(2 * MASKED, loc), {}),
        (lambda loc: norm.logpdf(jnp.array([MASKED, MASKED]), loc), {}),
        (functools.partial(norm.logpdf, MASKED), {}),
        (Holder(), {}),
    ],
    ids=["list", "global", "scaled", "stacked", "partial", "object"],
)
def test_masked_values_are_refused(model, data):
    with pytest.raises(ValueError, match="masked"):
        jm.fit(model, data, {"loc": 1})


def test_a_model_may_apply_the_mask_itself():
    for model in (
        lambda loc: jnp.where(MASKED.mask, 0, norm.logpdf(MASKED.data, loc)),
        lambda loc: norm.logpdf(MASKED.compressed(), loc),
    ):
        assert_allclose(jm.fit(model, {}, {"loc": 1}).values["loc"], 1.1)


def test_masked_values_fail_their_own_fit():
    fits = jm.fit_batch(norm.logpdf, {"x": jm.each([MASKED, MASKED.filled(1.1)])}, {"loc": 1})
    assert fits.ok.tolist() == [False, True]


@pytest.mark.parametrize(
    "given",
    [
        {"data": {"x": quantity([1, 2])}},
        {"data": {"x": [quantity(1), quantity(2)]}},
        {"start": {"loc": quantity(1)}},
        {"fixed": {"scale": quantity(1)}},
        {"bounds": {"loc": (quantity(0), None)}},
        {"bounds": {"loc": quantity([0, 5])}},
        {"weights": quantity([1, 2])},
    ],
)
def test_units_are_refused(given):
    with pytest.raises(TypeError, match=r"unit \(Jy\)"):
        jm.fit(norm.logpdf, **{"data": {"x": [1, 2]}, "start": {"loc": 1}} | given)


def regression(design, y, b):
    return norm.logpdf(y, design @ jnp.stack(list(b.values())))


def test_a_dict_keeps_its_order(tmp_path):
    fit = jm.fit(regression, LINE, {"b": COEFFICIENTS})
    fit.save(tmp_path / "line.fit")
    loaded = jm.load(tmp_path / "line.fit").attach(regression, LINE)
    shorter = {name: column[:4] for name, column in LINE.items()}
    columns = {name: jm.each([column, column[:4]]) for name, column in LINE.items()}
    ragged = jm.fit_batch(regression, columns, {"b": COEFFICIENTS})
    for found in (fit, loaded.refit(shorter), ragged[1]):
        assert list(found.values["b"]) == ["intercept", "age"]
        assert_allclose(list(found.values["b"].values()), [2, 7])


def test_keyword_arguments_keep_their_order():
    fit = jm.fit(lambda design, y, **b: regression(design, y, b), LINE, COEFFICIENTS)
    assert_allclose([fit.values["intercept"], fit.values["age"]], [2, 7])
