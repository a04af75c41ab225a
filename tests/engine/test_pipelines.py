"""Batches from stored arrays and from a pandas groupby."""

import h5py
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import jaxmle as jm
from jaxmle.model.lazy import Lazy, Reader

START = {"loc": 0, "scale": 1}
X = np.random.default_rng(0).normal(3, 2, (3000, 20))


class Stored:
    """It can only be sliced, and notes how many rows each read takes."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks, self.reads = chunks, []

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.reads.append(len(self.array[rows]))
        return self.array[rows]


def test_a_stored_array_is_read_in_blocks_and_gives_the_same_fits():
    x = X.copy()
    x[[5, 2900], 3] = np.nan
    stored = Stored(x)
    fits, plain = (jm.fit_batch(norm.logpdf, {"x": jm.each(a)}, START) for a in (stored, x))
    assert max(stored.reads) < 500
    assert_array_equal(fits.status, plain.status)
    assert_allclose(fits.values["scale"][fits.ok], x.std(axis=1)[fits.ok], rtol=1e-6)
    stored.reads.clear()
    some = fits[fits.ok][::-700]
    assert not stored.reads
    assert_allclose(some.refit().values["loc"], x.mean(axis=1)[fits.ok][::-700], rtol=1e-6)
    assert "20 observations in each fit" in str(fits)


@pytest.mark.parametrize("chunks", [None, (700, 20), ((1000, 2000), (20,))])
def test_rows_are_read_in_any_order(chunks):
    lazy, rng = Lazy(Reader(Stored(X, chunks), "x")), np.random.default_rng(1)
    for index in (slice(None, None, -7), rng.integers(-3000, 3000, 40), X[:, 0] > 3, -1, slice(0)):
        for _ in range(2):
            assert_array_equal(np.asarray(lazy[index]), X[index])
    assert_array_equal(np.asarray(lazy[100:][[5, 5, 2]]), X[[105, 105, 102]])


def test_the_numbers_outlive_an_hdf5_file(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmle.model.lazy.KEPT", 2**12)  # or all of so small a file is kept
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = file.create_dataset("x", data=X.astype(">f4"), chunks=(100, 20))
        fits = jm.fit_batch(norm.logpdf, {"x": jm.each(stored)}, START)
        assert fits[7].refit().ok
    assert_allclose(fits.values["loc"], X.mean(axis=1), rtol=1e-5)
    assert all(one.ok for one in fits[::500])
    with pytest.raises(ValueError, match="keep its file open"):
        fits.refit()


TABLE = pd.DataFrame(
    {
        "site": pd.Categorical(["b", "a", None, "c"] * 9, ["c", "unused", "b", "a"]),
        "note": "text",
        "x": pd.array(X[:36, 0], "Float64"),
    },
    index=np.arange(36) % 5,
).iloc[:-3]


@pytest.mark.parametrize("options", [{}, {"sort": False}, {"as_index": False}, {"observed": False}])
def test_a_groupby_gives_a_fit_for_each_group(options):
    grouped = TABLE.groupby("site", **{"observed": True} | options)
    means = TABLE.groupby("site", observed=True)["x"].mean()
    for data in (jm.each(grouped), {"x": jm.each(grouped["x"])}):
        fits = jm.fit_batch(norm.logpdf, data, START)
        frame = fits.to_frame()
        assert sorted(frame.index) == ["a", "b", "c"]
        assert_allclose(frame["loc"], means[frame.index].to_numpy(float), rtol=1e-6)
    assert list(fits[1:].to_frame().index) == list(frame.index[1:])
    assert "8 to 9 observations in each fit" in str(fits)


@pytest.mark.parametrize("by", ["site", ["site", "half"]])
def test_a_saved_batch_keeps_its_keys(by, tmp_path):
    grouped = TABLE.assign(half=np.arange(len(TABLE)) // 17).groupby(by, observed=True)
    fits = jm.fit_batch(norm.logpdf, {"x": jm.each(grouped["x"])}, START)
    fits.save(tmp_path / "groups.fit")
    loaded, index = jm.load(tmp_path / "groups.fit"), fits.to_frame().index
    assert loaded.to_frame().index.names == index.names
    assert list(loaded[1:].to_frame().index) == list(index[1:])
    attached = loaded.attach(norm.logpdf, {"x": jm.each(grouped["x"])})
    assert list(attached.to_frame().index) == list(index)
    assert_allclose(loaded[0].to_frame()["value"], fits[0].to_frame()["value"])


def test_groupbys_must_agree():
    x, loc = (jm.each(TABLE.groupby("site", observed=True, sort=s)["x"]) for s in (True, False))
    with pytest.raises(ValueError, match="same groups in the same order"):
        jm.fit_batch(norm.logpdf, {"x": x, "loc": loc}, {"scale": 1})
