"""Bad input gets a short error that names the argument and the cure, before any compilation."""

import datetime
import math
import traceback

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm, poisson

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

T, Y = [0.0, 1.0, 2.0], [1.0, 3.0, 4.0]


def line(t, y, offset, slope):
    return norm.logpdf(y, offset + slope * t)


def column_times_matrix(t, y, offset, slope):
    return jm.observe(y, Normal(offset + slope * t, 1))


def case(match, error=ValueError, model=line, start=None, options=None, **columns):
    start = {"offset": 1, "slope": 1} if start is None else start
    arguments = model, {"t": T, "y": Y} | columns, start
    return pytest.param(error, match, arguments, options or {}, id=match[:40])


CASES = [
    case("'y' has NaN.*first at index 1", y=[1, np.nan, 2]),
    case("'y' has NaN, missing", y=[1, None, 2]),
    case("'t' has NaN, missing", t=pd.array([1, pd.NA, 2], "Int64")),
    case("'t' has NaN, missing", t=pd.array([True, pd.NA, False], "boolean")),
    case("'t' has NaN, missing", t=pl.Series([1, None, 2])),
    case("'y' has NaN, missing or masked", y=np.ma.masked_equal([1, 2, 3], 2)),
    case(
        "'t' has NaN",
        model=lambda t, y, offset, slope: line(t > 0, y, offset, slope),
        t=[0, 1, None],
    ),
    case("'y' holds text, such as '1.5'", TypeError, y=["1.5", "2", "3"]),
    case("'y' holds text", TypeError, y=pd.Series([1, "n/a", 3])),
    case("'t' holds dates", TypeError, t=pd.date_range("2020", periods=3)),
    case("'t' holds dates", TypeError, t=pd.date_range("2020", periods=3, tz="UTC")),
    case("'t' holds dates", TypeError, t=[datetime.date(2020, 1, 1)] * 3),
    case("'t' is empty", t=[], y=[]),
    case(r"lengths differ.*'t' \(3,\), 'y' \(2,\)", y=[1, 2]),
    case("'y' has rows of different lengths", y=[[1, 2], [3]]),
    case(r"'y' has shape \(3, 1\).*ravel", y=np.ones((3, 1))),
    case(r"'t' has shape \(3, 1\).*ravel", model=column_times_matrix, t=pd.DataFrame({"t": T})),
    case("'slop'.*Did you mean 'slope'", start={"offset": 0, "slop": 1}),
    case("'slope' is not in `data`, `start` or `fixed`", start={"offset": 0}),
    case("`fixed` has 'Slope'.*Did you mean 'slope'", options={"fixed": {"Slope": 1}}),
    case("`bounds` has 'ofset'.*Did you mean 'offset'", options={"bounds": {"ofset": (0, 1)}}),
    case("'slope' is in both `data` and `start`", slope=T),
    case("start of 'slope', 1, is outside", options={"bounds": {"slope": (2, None)}}),
    case("bounds of 'slope' are reversed", options={"bounds": {"slope": (2, 0)}}),
    case("'slope' must be a pair", options={"bounds": {"slope": 0}}),
    case("start of 'slope' is nan", start={"offset": 0, "slope": np.nan}),
    case("`start` must be a dict", TypeError, start=[0, 1]),
    case(
        "'y' has negative counts",
        model=lambda y, offset, slope: jm.observe(y, Poisson(offset + slope)),
        y=[1, -2, 3],
    ),
    case(
        "'y' has negative counts",
        model=lambda y, offset, slope: poisson.logpmf(y, offset + slope),
        y=[1, -2, 3],
    ),
    case(
        "'t' indexes an array of length 2",
        model=lambda t, y, m: norm.logpdf(y, m[t]),
        start={"m": [0, 0]},
        t=[1, 2, 2],
    ),
    case("returned None", TypeError, model=lambda y, offset, slope: None),
    case(
        "returned a distribution", TypeError, model=lambda y, offset, slope: Normal(offset, slope)
    ),
    case("'fisher' needs to know the distribution", options={"covariance": "fisher"}),
    case("`covariance` must be", options={"covariance": "exact"}),
    case("`max_steps` must be", options={"max_steps": -1}),
    case("belongs in jm.fit_batch", TypeError, y=jm.each([Y, Y])),
    case("1,000,000 free parameters", model=lambda y, m: -(m**2), start={"m": np.zeros(10**6)}),
]


@pytest.mark.parametrize(("error", "match", "arguments", "options"), CASES)
def test_refused_before_compiling(error, match, arguments, options, compilations):
    with compilations() as seen, pytest.raises(error, match=match) as raised:
        jm.fit(*arguments, **options)
    assert not seen
    assert len(str(raised.value)) < 400


def with_numpy(y, a):
    return -((y - np.exp(a)) ** 2)


def with_math(y, a):
    return -((y - math.exp(a)) ** 2)


def with_if(y, a):
    return -((y - (a if a > 0 else 0)) ** 2)


def with_mask(y, a):
    return -((y[y > a] - a) ** 2)


@pytest.mark.parametrize(
    ("model", "cure"),
    [
        (with_numpy, "jax.numpy"),
        (with_math, "jax.numpy"),
        (with_if, "jnp.where"),
        (with_mask, "jnp.where"),
    ],
)
def test_untraceable_model_gets_the_cure_and_its_own_line(model, cure):
    with pytest.raises(TypeError, match=cure) as raised:
        jm.fit(model, {"y": Y}, {"a": 1})
    assert f"in {model.__name__}\n    return -((y" in "".join(
        traceback.format_exception(raised.value)
    )


def test_data_must_have_names():
    with pytest.raises(TypeError, match="`data` must be a mapping or a data frame"):
        jm.fit(norm.logpdf, np.array(Y), {"loc": 0})


def test_a_grid_from_a_column_and_a_row_is_no_mistake():
    def model(column, row, image, a):
        return norm.logpdf(image, a * column * row)

    data = {"column": np.ones((3, 1)), "row": np.ones(3), "image": np.full((3, 3), 2)}
    assert jm.fit(model, data, {"a": 0}).values["a"] == pytest.approx(2)


def test_infinite_data_is_named():
    with pytest.raises(ValueError, match=r"observation 1 \(t = 1, y = inf\)"):
        jm.fit(line, {"t": T, "y": [0, jnp.inf, 1]}, {"offset": 0, "slope": 0})
