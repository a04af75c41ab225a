"""Samples, clusters and constraints, as the sandwich, BIC and the bootstrap see them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm
from jaxmle import distributions as jd

RNG = np.random.default_rng(0)
GROUP = RNG.integers(0, 12, 60)
X = RNG.normal(size=60)
Y = 1 + 3 * X + RNG.normal(size=12)[GROUP] + RNG.normal(size=60)
DATA, START = {"x": X, "y": Y}, {"a": 0.0, "b": 0.0}
RESAMPLES = 1000
NOISE = 4 / np.sqrt(2 * RESAMPLES)  # four errors of a standard deviation


def line(x, y, a, b):
    return norm.logpdf(y, a + b * x)


def centred(x, y, a, b):
    return norm.logpdf(y, a + b * (x - x.mean()))


def clustered(rows=slice(None)):
    ols = sm.OLS(Y[rows], sm.add_constant(X[rows]))
    options = {"groups": GROUP[rows], "use_correction": False}
    return ols.fit(cov_type="cluster", cov_kwds=options).cov_params()


def observations(fit):
    return np.exp((fit.bic + 2 * fit.loglik) / len(fit.names))


def spread(fit, name):
    return fit.bootstrap(RESAMPLES).variance[name] ** 0.5


@pytest.mark.parametrize(
    "labels", [GROUP, GROUP + 10**17, GROUP / 7 - 1, [f"subject {g}" for g in GROUP]]
)
def test_clusters_agree_with_statsmodels(labels):
    fit = jm.fit(line, DATA, START, clusters=labels)
    assert_allclose(fit.covariance, clustered())
    assert "sandwich errors, 12 clusters" in str(fit)


def test_clusters_are_kept(tmp_path):
    fit = jm.fit(line, DATA, START, clusters=GROUP)
    assert_allclose(fit.refit({"y": 2 * Y}).covariance, 4 * clustered())
    assert_allclose(np.diff(fit.interval("b")), 2 * fit.errors["b"], rtol=1e-6)
    fit.save(tmp_path / "fit")
    loaded = jm.load(tmp_path / "fit")
    assert str(loaded) == str(fit)
    assert_allclose(loaded.attach(line, DATA).refit().covariance, clustered())
    with pytest.raises(ValueError, match="clusters"):
        jm.likelihood_ratio(fit.refit(fixed={"b": 0}), fit)


def test_clusters_under_jit():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fit = jax.jit(lambda labels: jm.fit(line, DATA, START, clusters=labels))(GROUP + 10**9)
    assert_allclose(fit.covariance, clustered(), rtol=1e-3)
    assert "12 clusters" in str(fit)
    with pytest.raises(ValueError, match="clusters"):
        fit.attach(line, DATA)


def test_clusters_in_a_ragged_batch():
    parts = [slice(25), slice(25, 60)]
    data = {name: jm.each([column[p] for p in parts]) for name, column in DATA.items()}
    fits = jm.fit_batch(line, data, START, clusters=jm.each([GROUP[p].astype(str) for p in parts]))
    assert_allclose(fits.covariance, [clustered(p) for p in parts], rtol=1e-6)
    assert f"{len(set(GROUP[:25]))} clusters" in str(fits[0])


def test_one_cluster_has_no_errors():
    fits = jm.fit_batch(line, DATA, START, clusters=jm.each([GROUP, 0 * GROUP]))
    assert_allclose(fits.covariance, [clustered(), np.full((2, 2), np.nan)], rtol=1e-6)


def test_clusters_across_terms():
    def halves(x, y, a, b):
        return {"early": line(x[:30], y[:30], a, b), "late": line(x[30:], y[30:], a, b)}

    for labels in (GROUP, {"early": GROUP[:30], "late": GROUP[30:]}):
        fit = jm.fit(halves, DATA, START, clusters=labels)
        assert_allclose(fit.covariance, clustered())
    assert_allclose(observations(fit), 60)


def test_terms_of_the_same_rows_are_one_unit():
    def pieces(x, y, a, b):
        mean = a + b * x
        return {"square": -(mean**2) / 2, "product": y * mean, "rest": -(y**2) / 2}

    times = RNG.integers(0, 3, 60)
    for frequencies in (None, times):
        by_term = (
            None if frequencies is None else dict.fromkeys(["square", "product", "rest"], times)
        )
        whole = jm.fit(line, DATA, START, frequencies=frequencies, covariance="sandwich")
        parts = jm.fit(pieces, DATA, START, frequencies=by_term, covariance="sandwich")
        assert_allclose(parts.covariance, whole.covariance)
        assert_allclose(observations(parts), observations(whole))
        assert str(parts).splitlines()[0].endswith(f"{observations(whole):.0f} rows")


def test_tables_with_different_frequencies_are_different_samples():
    def two(k, a, b):
        return {"a": norm.logpdf(k, a), "b": norm.logpdf(k, b)}

    times = {"a": [5, 3, 2], "b": [1, 4, 9]}
    fit = jm.fit(two, {"k": [0, 1, 2]}, START, frequencies=times, covariance="sandwich")
    samples = [np.repeat([0, 1, 2], own) for own in times.values()]
    assert_allclose(fit.covariance, np.diag([s.var() / len(s) for s in samples]), atol=1e-12)
    assert_allclose(observations(fit), 24)


def test_one_long_vector_is_many_observations():
    def joint(x, y, a, b):
        return jm.observe(y, jd.MultivariateNormal(a + b * x, 2 * np.eye(60) + 0.1))

    assert_allclose(observations(jm.fit(joint, DATA, START)), 60)


@pytest.mark.parametrize(
    "known",
    [
        lambda b, control: jm.constraint(norm.logpdf(control, b)),
        lambda b, control: norm.logpdf(b),
        lambda b, control: jm.observe(np.zeros(2), jd.Normal(b, 1)),
    ],
)
def test_a_constraint_keeps_its_information(known):
    def model(y, control, a, b):
        return {"y": norm.logpdf(y, a + b.sum()), "known": known(b, control)}

    data, start = {"y": Y, "control": np.zeros(2)}, {"a": 0, "b": np.zeros(2)}
    fit = jm.fit(model, data, start, covariance="sandwich")
    assert_allclose(fit.errors["a"] ** 2, Y.var() / 60 + 2)
    assert_allclose(fit.refit(fixed={"b[1]": 0}).errors["a"] ** 2, Y.var() / 60 + 1)
    assert_allclose(observations(fit), 60)


@pytest.mark.parametrize(
    ("model", "options", "match"),
    [
        (lambda y, a: norm.logpdf(y.reshape(30, 2), a), {}, r"clusters=np.arange\(30\)"),
        (lambda y, a: {"y": jnp.log(a) + norm.logpdf(y), "n": -a}, {}, "Extended"),
        (lambda y, a: {"y": jnp.log(a**2) + norm.logpdf(y), "n": -(a**2)}, {}, "Extended"),
        (lambda y, a: {"y": norm.logpdf(y, a), "z": norm.logpdf(X[:3], a)}, {}, "jm.constraint"),
        (lambda y, a: jnp.log(a) + norm.logpdf(y) - a / len(y), {}, "shares a number out"),
        (lambda y, t, a: {"y": jnp.log(a) + norm.logpdf(y), "n": -a * t}, {}, "Extended"),
        (lambda y, a: jm.observe(y[0], jd.Normal(a, 1)), {}, "single observation"),
        (lambda a: jm.observe(1.0, jd.Normal(a, 1)), {}, "needs a sample"),
        (lambda y, a: norm.logpdf(y, a), {"clusters": GROUP[1:]}, "a label for each row"),
        (lambda y, a: norm.logpdf(y, a), {"clusters": "subject"}, "a label for each row"),
        (lambda y, a: norm.logpdf(y, a), {"clusters": 0 * GROUP}, "one label only"),
        (lambda y, a: norm.logpdf(y, a), {"clusters": [None, *"ab" * 29, "c"]}, "missing"),
        (lambda y, a: {"y": norm.logpdf(y, a)}, {"clusters": {"z": GROUP}}, "not a term"),
        (lambda y, a: norm.logpdf(y - y.mean(), a), {"frequencies": GROUP}, "other rows"),
        (lambda y, a: norm.logpdf(y.cumsum(), a), {"frequencies": GROUP}, "other rows"),
        (lambda y, a: norm.logpdf(y, a) - a / len(y), {"frequencies": GROUP}, "number of rows"),
    ],
)
def test_what_is_not_known_is_refused(model, options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        jm.fit(model, DATA | {"t": 2.0}, {"a": 1}, covariance="sandwich", **options)


def test_bootstrap_recomputes_a_statistic():
    assert_allclose(spread(jm.fit(centred, DATA, START), "a"), Y.std() / np.sqrt(60), rtol=NOISE)


@pytest.mark.parametrize("model", [line, centred])
def test_bootstrap_draws_clusters(model):
    y = np.repeat(RNG.normal(size=20), 3)
    fit = jm.fit(model, {"x": X, "y": y}, {"a": 0}, fixed={"b": 0}, clusters=np.arange(60) // 3)
    study = fit.bootstrap(RESAMPLES)
    assert_allclose(study.variance["a"] ** 0.5, y.std() / np.sqrt(20), rtol=NOISE)
    assert_allclose(np.mean(study.fits.errors["a"] ** 2), y.var() * 19 / 400, rtol=0.05)


def test_the_units_of_a_histogram_are_its_events():
    def model(counts, share):
        return jm.observe(counts, jd.Multinomial(400, jnp.array([share, 1 - share])))

    fit = jm.fit(model, {"counts": [100, 300]}, {"share": 0.5}, covariance="sandwich")
    assert_allclose(fit.errors["share"], np.sqrt(0.25 * 0.75 / 400))
    assert_allclose(spread(fit, "share"), fit.errors["share"], rtol=NOISE)


def test_the_total_of_a_histogram_varies():
    def model(counts, total):
        return jm.observe(counts, jd.Binned(jd.Uniform(0, 2), [0, 1, 2], total))

    fit = jm.fit(model, {"counts": [190, 210]}, {"total": 300}, covariance="sandwich")
    assert_allclose(fit.errors["total"], 20)
    assert_allclose(spread(fit, "total"), 20, rtol=NOISE)


def test_bootstrap_refuses_rows_that_depend_on_their_order():
    fit = jm.fit(lambda y, a: norm.logpdf(y, a * jnp.roll(y, 1), 4), DATA, {"a": 0})
    with pytest.raises(ValueError, match="order"):
        fit.bootstrap(10)
