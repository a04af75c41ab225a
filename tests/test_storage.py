"""Saved fits, pickles, copies and tables."""

import copy
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle as jm
from jaxmle.demo import CCN_DATA, ccn

DATA = {"x": [0, 1, 2, 3.0], "y": [3, 2.5, 1, 0.2]}


def line(x, y, p, sigma):
    return norm.logpdf(y, p["ends"][0] + p["slope"] * x + p["ends"][1], sigma)


def awkward():
    return jm.fit(
        line,
        DATA,
        {"p": {"ends": [0.0, 0.0], "slope": 1}},
        fixed={"sigma": 2, "p['ends'][1]": 0.5},
        bounds={"p": {"slope": (0, np.inf)}},
        frequencies=[1, 2, 1, 1],
    )


def assert_identical(fit, other):
    assert jax.tree.structure(fit) == jax.tree.structure(other)
    for ours, theirs in zip(jax.tree.leaves(fit), jax.tree.leaves(other), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    assert str(fit) == str(other)
    assert fit.to_frame().equals(other.to_frame())


def test_round_trip_and_attach(tmp_path):
    fit = awkward()
    fit.save(tmp_path / "fit")
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
    loaded = jm.load(tmp_path / "fit")
    for twin in (loaded, pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert_identical(fit, twin)
    with pytest.raises(ValueError, match="attach"):
        loaded.interval("p['slope']")
    assert loaded.attach(line, DATA).intervals() == fit.intervals()
    with pytest.raises(ValueError, match="not those that were fitted"):
        loaded.attach(line, DATA | {"y": [3, 2.5, 1, 0.3]})
    assert fit.to_frame()["fixed"].tolist() == [False, True, False, True]


def test_batch_with_a_failure(tmp_path):
    data = {"x": jm.each([[1, 2.0], [np.nan, 1], [5, 6]])}
    fits = jm.fit_batch(norm.logpdf, data, {"loc": 0}, fixed={"scale": jm.each([1, 2, 3])})
    fits.save(tmp_path / "fits")
    loaded = jm.load(tmp_path / "fits")
    assert_identical(fits, loaded)
    assert_array_equal(loaded.attach(norm.logpdf, data).interval("loc"), fits.interval("loc"))
    assert loaded.to_frame()["ok"].tolist() == [True, False, True]


def test_attach_after_a_transform():
    with jax.enable_x64():
        fit = jax.jit(
            lambda: jm.fit(norm.logpdf, {"x": DATA["y"]}, {"loc": 3}, bounds={"loc": (1.5, None)})
        )()
    assert_allclose(fit.attach(norm.logpdf, {"x": DATA["y"]}).interval("loc"), (1.5, 2.175))


def test_version_1_file_opens():
    fit = jm.load(Path(__file__).parent / "fixtures/version1.fit")
    assert_allclose([fit.values["C"], fit.errors["k"]], [196.7759692, 0.1958732], rtol=2e-7)
    assert_allclose(fit.attach(ccn, CCN_DATA).interval("k"), (0.692604, 1.084537), rtol=1e-6)


def test_bad_files(ccn_fit, tmp_path):
    path = tmp_path / "fit"
    ccn_fit.save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    value = np.float64(ccn_fit.values["C"]).tobytes()
    for contents in (
        b"",
        b"text",
        whole[: len(whole) // 2],
        whole[:-5],
        whole.replace(value, bytes(8)),
        pickle.dumps(ccn_fit)[:99],
    ):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a saved fit"):
            jm.load(path)
    header = json.loads(arrays["header"].tobytes()) | {"version": 3}
    np.savez(
        tmp_path / "new.npz",
        **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)},
    )
    with pytest.raises(ValueError, match="newer release"):
        jm.load(tmp_path / "new.npz")


def test_failed_save_keeps_the_old_file(ccn_fit, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left")

    (tmp_path / "fit").write_text("old")
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        ccn_fit.save(tmp_path / "fit")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
