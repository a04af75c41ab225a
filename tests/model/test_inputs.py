"""Data as users hold it gives the result of clean float64 input."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle as jm
from jaxmle.distributions import Normal

T = np.array([0, 1, 2, 3, 4, 5, 6, 7])
Y = np.array([200, 180, 150, 160, 110, 90, 95, 60])
START = {"a": 100, "b": 0}


def line(t, y, a, b):
    return norm.logpdf(y - 100, a + b * (t - 4), 10)


def clean():
    return jm.fit(line, {"t": T * 1.0, "y": Y * 1.0}, {"a": 100.0, "b": 0.0})


def assert_same(fit, expected):
    assert fit.names == expected.names
    assert_allclose(list(fit.values.values()), list(expected.values.values()), rtol=1e-13)
    assert_allclose(fit.covariance, expected.covariance, rtol=1e-13)


COLUMNS = {
    "list": lambda a: a.tolist(),
    "tuple": lambda a: tuple(a.tolist()),
    "uint8": lambda a: a.astype(np.uint8),
    "uint16": lambda a: a.astype(np.uint16),
    "float16": lambda a: a.astype(np.float16),
    "float32": lambda a: a.astype(np.float32),
    "long double": lambda a: a.astype(np.longdouble),
    "big-endian float": lambda a: a.astype(">f4"),
    "big-endian integer": lambda a: a.astype(">i2"),
    "objects": lambda a: a.astype(object),
    "strided": lambda a: np.repeat(a * 1.0, 2)[::2],
    "masked, with nothing hidden": lambda a: np.ma.masked_less(a, -1),
    "jax integer": jnp.asarray,
    "jax unsigned": lambda a: jnp.asarray(a, np.uint8),
    "jax float32": lambda a: jnp.asarray(a, np.float32),
    "pandas, odd index": lambda a: pd.Series(a, index=a[::-1]),
    "pandas Int64": lambda a: pd.Series(a, dtype="Int64"),
    "pandas Float32": lambda a: pd.Series(a, dtype="Float32"),
    "pandas category": lambda a: pd.Series(a, dtype="category"),
    "polars": pl.Series,
    "polars UInt8": lambda a: pl.Series(a, dtype=pl.UInt8),
    "polars Decimal": lambda a: pl.Series(a).cast(pl.Decimal(10, 2)),
}


@pytest.mark.parametrize("convert", COLUMNS.values(), ids=COLUMNS)
def test_column_types(convert):
    fit = jm.fit(line, {"t": convert(T), "y": convert(Y)}, START)
    assert_same(fit, clean())
    assert_same(clean().refit({"y": convert(Y)}, START), clean())
    assert type(fit.values["a"]) is np.float64


@pytest.mark.parametrize("dtype", ["u1", ">u2", ">f8", "f4", "g"])
def test_column_types_in_a_batch(dtype):
    fits = jm.fit_batch(line, {"t": T, "y": jm.each(np.array([Y, Y], dtype))}, START)
    assert_same(fits[1], clean())


@pytest.mark.parametrize(
    "table", [dict, pd.DataFrame, pl.DataFrame, lambda d: pd.DataFrame(d).to_records()]
)
def test_tables_whose_other_columns_hold_anything(table):
    others = {"note": list("abcdefgh"), "gap": [np.nan] * 8, "day": T.astype("datetime64[D]")}
    assert_same(jm.fit(line, table({"t": T, "y": Y} | others), START), clean())


def test_integers_do_not_overflow():
    def model(t, y, c):
        return norm.logpdf(y, c * t**3 * 1e-27)

    t = 1_700_000_000 + T
    assert_allclose(jm.fit(model, {"t": t, "y": 2e-27 * (t * 1.0) ** 3}, {"c": 1}).values["c"], 2)


@pytest.mark.parametrize("dtype", ["i8", "u1", ">i4"])
def test_integers_still_index_while_their_neighbours_become_floats(dtype):
    def model(group, t, y, means):
        return norm.logpdf(y, means[group] + 1e-27 * t**3)

    data = {"group": (T % 2).astype(dtype), "t": np.full(8, 2_000_000_000), "y": Y}
    fit = jm.fit(model, data, {"means": [0, 0]})
    assert fit.names == ("means[0]", "means[1]")
    assert_allclose(fit.values["means"], [Y[::2].mean() - 8, Y[1::2].mean() - 8])


@pytest.mark.parametrize("convert", [np.asarray, list, lambda a: pd.array(a, "boolean")])
@pytest.mark.parametrize(
    "pick",
    [
        lambda flag, a, b: jnp.where(flag, a, b),
        lambda flag, a, b: jnp.where(~flag, b, a),
        lambda flag, a, b: flag * a + (1 - flag) * b,
        lambda flag, a, b: (flag + flag) * (a - b) / 2 + b,
    ],
)
def test_booleans_mask_and_count(pick, convert):
    def model(flag, y, a, b):
        return norm.logpdf(y, pick(flag, a, b))

    fit = jm.fit(model, {"flag": convert(T < 3), "y": Y}, START)
    assert_allclose([fit.values["a"], fit.values["b"]], [Y[:3].mean(), Y[3:].mean()])


def test_whole_number_as_a_loop_count():
    def model(y, repeats, a):
        return norm.logpdf(y, sum(a for _ in range(repeats)))

    for repeats in (2, 5):
        fit = jm.fit(model, {"y": Y, "repeats": repeats}, {"a": 0})
        assert_allclose(fit.values["a"], Y.mean() / repeats)


def test_missing_values_that_the_model_skips():
    def model(y, a):
        known = ~jnp.isnan(y)
        return jnp.where(known, norm.logpdf(jnp.where(known, y, 0), a), 0)

    assert_allclose(jm.fit(model, {"y": [1, None, 3, np.nan]}, {"a": 0}).values["a"], 2)


class Callable:
    def __call__(self, t, y, a, b):
        return line(t, y, a, b)


def with_options(t, y, a, b, *, wrong, unused="text"):
    return line(t, y, a, b) + wrong


@pytest.mark.parametrize(
    "model",
    [
        jax.jit(line),
        Callable(),
        functools.partial(with_options, wrong=0),
        lambda **everything: line(**everything),
        lambda t, y, /, a, *, b: line(t, y, a, b),
        lambda t, y, a, b: line(t, y, a, b).sum(),
        lambda t, y, a, b: {"early": line(t, y, a, b)[:3], "late": line(t, y, a, b)[3:]},
        jax.jit(lambda t, y, a, b: {"y": jm.observe(y - 100, Normal(a + b * (t - 4), 10))}),
    ],
)
def test_kinds_of_model(model):
    fit = jm.fit(model, {"t": T, "y": Y}, {"b": 0, "a": 100})
    assert fit.names == ("a", "b")
    assert_allclose(list(fit.values.values()), list(clean().values.values()))
    assert_allclose(fit.covariance, clean().covariance)


def test_model_sees_whole_arrays():
    def model(t, y, a, b):
        return norm.logpdf(y, a + b * (t - t.mean()) / len(t))

    fit = jm.fit(model, {"t": T, "y": Y}, START)
    assert_allclose([fit.values["a"], fit.values["b"]], [Y.mean(), 8 * np.polyfit(T, Y, 1)[0]])


class Line(NamedTuple):
    offset: float
    slope: float


def test_pytree_parameters_with_bounds_and_fixed_elements():
    def model(t, y, net):
        return line(t, y, net["line"].offset + net["extra"].sum(), net["line"].slope)

    fit = jm.fit(
        model,
        {"t": T, "y": Y},
        {"net": {"line": Line(0, 0), "extra": np.zeros((1, 2))}},
        fixed={"net['extra'][0, 1]": 7, "net['line'].offset": 3},
        bounds={"net['line'].slope": (-5, None)},
    )
    assert fit.names == ("net['extra'][0, 0]", "net['line'].slope")
    assert fit.values["net"]["line"] == Line(3, -5)
    assert fit.at_bound["net"]["line"] == Line(False, True)
    assert_allclose(fit.values["net"]["extra"], [[Y.mean() - 110 - 2.5, 7]])
    assert_allclose(fit.errors["net"]["extra"], [[10 / np.sqrt(8), 0]])


def test_fixed_wins_over_start_and_has_no_error():
    fit = jm.fit(poisson.logpmf, {"k": [3, 5]}, {"mu": 1, "loc": 2}, fixed={"loc": 1})
    assert fit.names == ("mu",)
    assert_allclose([fit.values["mu"], fit.values["loc"], fit.errors["loc"]], [3, 1, 0])


def test_later_edits_of_the_data_change_nothing():
    y = Y * 1.0
    fit = jm.fit(line, {"t": T, "y": y}, START)
    before = fit.interval("a")
    y[:] = 0
    assert_array_equal(fit.interval("a"), before)
    assert_same(fit.refit(), clean())


def test_annotations_of_a_model_are_not_evaluated():
    def model(x: Imported, mu: ForCheckersAlone):  # noqa: F821
        return -0.5 * (x - mu) ** 2

    fit = jm.fit(model, {"x": np.array([1.0, 2.0, 6.0])}, {"mu": 0.0})
    assert fit.values["mu"] == pytest.approx(3)
