"""Parameters that are named by a pandas Series, and the table and summary of a regression."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle.distributions import Poisson

COLUMNS = ["Intercept", "C(g)[T.b]", "age in years"]
NAMES = tuple(f"b[{column}]" for column in COLUMNS)
rng = np.random.default_rng(0)
X = pd.DataFrame({"a": 1.0, "b": np.arange(40) % 2, "c": rng.normal(size=40)}).set_axis(
    COLUMNS, axis=1
)
DATA = {"X": X, "y": rng.poisson(np.exp(X @ [1, 0.3, 0.2]))}
START = {"b": pd.Series(0.0, COLUMNS)}


def regression(X, y, b):
    return jm.observe(y, Poisson(jax.numpy.exp(X @ b + 0 * b[2])))


@pytest.fixture(scope="module")
def fit():
    return jm.fit(regression, DATA, START)


def test_the_table_equals_that_of_statsmodels(fit):
    peer, frame = sm.Poisson(DATA["y"], X).fit(disp=0), fit.to_frame()
    assert fit.names == NAMES == tuple(frame.index)
    expected = np.transpose([peer.params, peer.bse, peer.tvalues, peer.pvalues])
    assert_allclose(frame[["value", "error", "z", "p"]], expected, rtol=1e-5)
    assert all(name in str(fit) for name in NAMES)


def test_every_spelling_finds_the_same_element(fit):
    for name in ("b[2]", "b[age in years]", "b['age in years']", "age in years"):
        assert fit.covariance_of(name) == fit.covariance[2, 2]
    assert fit.intervals("b[1]")["b[1]"] == fit.interval("b[C(g)[T.b]]")
    with pytest.raises(ValueError, match="Did you mean"):
        fit.interval("b[age in yeras]")


@pytest.mark.parametrize("name", ["b[1]", "b[C(g)[T.b]]"])
def test_an_element_is_fixed_and_bounded_by_position_or_label(fit, name):
    held = fit.refit(fixed={name: 0.1})
    assert held.names == (NAMES[0], NAMES[2])
    assert held.to_frame().loc[NAMES[1]].isna()[["z", "p"]].all()
    bounded = jm.fit(regression, DATA, START, bounds={name: (-1, 0.1)})
    assert_allclose(bounded.values["b"], held.values["b"], rtol=1e-6)
    with pytest.raises(ValueError, match="is fixed"):
        held.interval(name)


def test_another_series_is_matched_by_its_labels(fit):
    values = pd.Series([1, 0.3, 0.2], COLUMNS)
    assert_allclose(fit.refit(fixed={"b": values[::-1]}).values["b"], values)
    upper = pd.Series([9, 0.1, 9], COLUMNS).iloc[[1, 2, 0]]
    bounded = jm.fit(regression, DATA, START, bounds={"b": (None, upper)})
    assert bounded.at_bound["b"].tolist() == [False, True, False]
    with pytest.raises(ValueError, match="must have the labels"):
        fit.refit(start={"b": pd.Series(0.0, ["x", "y", "z"])})


def test_labels_survive_saving_and_attaching(fit, tmp_path):
    held = fit.refit(fixed={"b[1]": 0.1})
    held.save(tmp_path / "b.fit")
    for copy in (jm.load(tmp_path / "b.fit"), pickle.loads(pickle.dumps(held))):
        assert copy.attach(regression, DATA).refit(fixed={}).names == NAMES


@pytest.mark.parametrize(
    ("start", "names"),
    [
        (pd.Series([0.0, 0]), ("m[0]", "m[1]")),
        (pd.Series([0.0, 0], ["u", "u"]), ("m[0]", "m[1]")),
        (pd.Series([0.0, 0], [1, 0]), ("m['1']", "m['0']")),
        (pd.DataFrame(0.0, ["r"], ["u", "v"]), ("m[r, u]", "m[r, v]")),
    ],
)
def test_a_number_in_brackets_is_always_a_position(start, names):
    fit = jm.fit(lambda m: -0.5 * (m * np.array([1, 2])) ** 2, {}, {"m": start})
    assert fit.names == names
    assert_allclose(fit.covariance_of("m[1]" if start.ndim == 1 else "m[0, 1]"), 0.25)


def test_labels_in_a_ragged_batch(fit):
    groups = X.assign(y=DATA["y"], g=np.arange(40) < 15).groupby("g")
    data = {"X": jm.each([part[COLUMNS] for _, part in groups]), "y": jm.each(groups["y"])}
    fits = jm.fit_batch(regression, data, START)
    assert fits.names == fits[0].names == NAMES
    frame = fits.to_frame()
    assert_allclose(frame[f"{NAMES[2]}_z"], fits.values["b"][:, 2] / fits.errors["b"][:, 2])


def test_a_summary_of_many_parameters_is_short_and_keeps_the_scalars():
    def model(gamma, mu):
        return {"a": -0.5 * (gamma - np.linspace(-1, 1, 200)) ** 2, "b": -0.5 * (mu - 2) ** 2}

    fixed = {f"gamma[{i}]": 0 for i in range(120, 200)}
    start, bounds = {"gamma": np.ones(200), "mu": 0}, {"gamma": (-0.5, None)}
    text = str(jm.fit(model, {}, start, fixed=fixed, bounds=bounds))
    assert len(text.splitlines()) < 35
    assert len(text) < 2000
    assert "\nmu " in text
    assert "109 more" in text
    assert "76 more fixed" in text


def test_columns_in_another_order_are_refused():
    with pytest.raises(ValueError, match="labels of 'b' in another order"):
        jm.fit(regression, DATA | {"X": X[COLUMNS[::-1]]}, START)
    with pytest.raises(ValueError, match="labels of 'b' in another order"):
        jm.fit(regression, DATA, START).refit({"X": X[COLUMNS[::-1]]})
