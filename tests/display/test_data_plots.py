"""The numbers that `Fit.plot` draws, read back from the figure. All data are simulated."""

import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as numpyro
import pandas as pd
import pytest
from jax.scipy.stats import norm
from matplotlib.patches import StepPatch
from numpy.testing import assert_allclose
from scipy import linalg, stats

import jaxmle as jm
from jaxmle import distributions as jd

TAILS = stats.norm.cdf([[-1], [1]])


def panels(figure):
    """Each panel's upper and lower axes. Those of the residuals are added last."""
    lower = [ax for ax in figure.axes if "residual" in ax.get_ylabel()]
    return list(zip(figure.axes, lower, strict=False))


def dots(ax):
    return next(line for line in ax.lines if line.get_linestyle() == "None").get_xydata().T


def curves(ax):
    return [line.get_xydata().T for line in ax.lines if line.get_linestyle() != "None"]


def steps(ax):
    return [patch.get_data() for patch in ax.patches if isinstance(patch, StepPatch)]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def pulls(figure):
    """Each pull and its error, by name."""
    (ax,) = (ax for ax in figure.axes if ax.get_xlabel().startswith("pull"))
    (bars,) = ax.containers[0].lines[2]
    errors = [np.ptp(segment[:, 0]) / 2 for segment in bars.get_segments()]
    names = [label.get_text() for label in ax.get_yticklabels()]
    return dict(zip(names, zip(dots(ax)[0], errors, strict=True), strict=True))


# A binned spectrum with nuisances

CENTRES = np.arange(6) + 0.5
SIGNAL, BACKGROUND = 30 * np.exp(-0.5 * (CENTRES - 3) ** 2), 200 * np.exp(-CENTRES / 4)
COUNTS = np.random.default_rng(0).poisson(SIGNAL + 1.05 * BACKGROUND)
CONSTRAINTS = {
    "marked": lambda g, aux: jm.constraint(jm.observe(aux, jd.Normal(g, 0.1))),
    "unmarked": lambda g, aux: jm.observe(aux, jd.Normal(g, 0.1)),
    "parameter observed": lambda g, aux: jm.observe(g, jd.Normal(1, 0.1)),
    "bare": lambda g, aux: norm.logpdf(g, 1, 0.1),
    "auxiliary counts": lambda g, aux: jm.observe(100 * aux, jd.Poisson(100 * g)),
}


@pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_a_spectrum_with_nuisances_is_a_histogram_and_pulls(constraint):
    def model(n, s, aux, mu, g):
        return {"main": jm.observe(n, jd.Poisson(mu * s + g * BACKGROUND)), "g": constraint(g, aux)}

    fit = jm.fit(model, {"n": COUNTS, "s": SIGNAL, "aux": np.ones(6)}, {"mu": 1, "g": np.ones(6)})
    figure = fit.plot()
    ((top, bottom),) = panels(figure)
    mean = fit.values["mu"] * SIGNAL + fit.values["g"] * BACKGROUND
    assert_allclose(dots(top), [np.arange(6), COUNTS])
    assert_allclose(steps(top)[0].values, mean)
    assert_allclose(dots(bottom)[1], (COUNTS - mean) / np.sqrt(mean))
    drawn = pulls(figure)
    assert list(drawn) == [f"g[{i}]" for i in range(6)]
    expected = np.transpose([fit.values["g"] - 1, fit.errors["g"]]) / 0.1
    assert_allclose(list(drawn.values()), expected, rtol=1e-6)
    assert len(fit.plot(plt.subplots()[1]).axes) == 2  # one axes still holds the sample alone


def test_a_template_is_no_axis_and_a_constraint_on_a_sum_has_its_terms_name():
    def model(n, s, mu, b):
        return {
            "main": jm.observe(n, jd.Poisson(mu * s + b)),
            "total": jm.observe(52.0, jd.Normal(mu + b, 2)),
        }

    n = np.random.default_rng(1).poisson(SIGNAL + 50)
    fit = jm.fit(model, {"n": n, "s": SIGNAL}, {"mu": 1, "b": 40})
    figure = fit.plot()
    assert_allclose(dots(figure.axes[0]), [np.arange(6), n])
    total = fit.propagate(lambda mu, b: mu + b)
    assert_allclose(pulls(figure)["total"], [(total.value - 52) / 2, total.error / 2])


def test_a_counting_experiment_shows_its_count():
    def model(n, control, mu, b):
        return {"n": jm.observe(n, jd.Poisson(mu + b)), "b": jm.observe(control, jd.Poisson(4 * b))}

    data, bounds = {"n": 40, "control": 200}, {"mu": (0, None)}
    figure = jm.fit(model, data, {"mu": 1, "b": 40}, bounds=bounds).plot()
    assert_allclose([dots(figure.axes[0])[1], steps(figure.axes[0])[0].values], [[40], [48]])
    assert_allclose(pulls(figure)["b"][0], (4 * 48 - 200) / np.sqrt(200))


# An X-ray spectrum

ENERGY = np.linspace(0.5, 8, 120)
RESPONSE = np.exp(-0.5 * ((ENERGY[:, None] - ENERGY[::2]) / 0.2) ** 2) / 4
PHOTONS = np.random.default_rng(0).poisson(RESPONSE @ (8 * ENERGY[::2] ** -1.7))


def folded(k, height, index):
    return jm.observe(k, jd.Poisson(RESPONSE @ (height * ENERGY[::2] ** -index)))


@pytest.fixture(scope="module")
def spectrum():
    fit = jm.fit(folded, {"k": PHOTONS, "keV": ENERGY}, {"height": 5, "index": 1.5})
    return fit, RESPONSE @ (fit.values["height"] * ENERGY[::2] ** -fit.values["index"])


def test_x_may_be_an_entry_that_the_model_does_not_read(spectrum):
    fit, mean = spectrum
    ((top, bottom),) = panels(fit.plot(x="keV"))
    assert bottom.get_xlabel() == "keV"
    assert_allclose(dots(top), [ENERGY, PHOTONS])
    model, band = steps(top)
    assert_allclose(model.values, mean)
    assert_allclose([band.baseline, band.values], stats.poisson.ppf(TAILS, mean))


def test_x_follows_a_frame_and_a_refit(spectrum):
    frame = pd.DataFrame({"k": PHOTONS, "keV": ENERGY, "source": "simulated"})
    fit = jm.fit(folded, frame, spectrum[0].values)
    assert_allclose(dots(fit.refit({"k": PHOTONS}).plot(x="keV").axes[0])[0], ENERGY)
    moved = fit.refit({"k": PHOTONS, "keV": ENERGY + 1})
    assert_allclose(dots(moved.plot(x="keV").axes[0])[0], ENERGY + 1)
    assert_allclose(dots(fit.plot(x=-ENERGY).axes[0]), [-ENERGY[::-1], PHOTONS[::-1]])


def test_x_may_hold_dates_or_text():
    days = pd.date_range("2020-01-01", periods=3, tz="UTC")
    frame = pd.DataFrame({"n": [4, 9, 5], "day": days, "region": ["$b", "a", "c"]})
    fit = jm.fit(lambda n, mean: jm.observe(n, jd.Poisson(mean)), frame, {"mean": 1})
    assert_allclose(dots(fit.plot(x="day").axes[0]), [18262 + np.arange(3), frame["n"]])
    figure = fit.plot(x="region")
    figure.savefig(io.BytesIO())
    assert_allclose(dots(figure.axes[0]), [np.arange(3), frame["n"]])
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == ["$b", "a", "c"]


def test_merged_bins_add_up(spectrum):
    fit, mean = spectrum
    ((top, bottom),) = panels(fit.plot(x="keV", bins=12))
    centres, counts, mean = (a.reshape(12, 10).sum(axis=1) for a in (ENERGY / 10, PHOTONS, mean))
    assert top.get_ylabel() == "k per 10 bins"
    assert_allclose(dots(top), [centres, counts])
    model, band = steps(top)
    assert_allclose(model.values, mean)
    assert_allclose([band.baseline, band.values], stats.poisson.ppf(TAILS, mean))
    assert_allclose(dots(bottom)[1], (counts - mean) / np.sqrt(mean))


def test_wide_bins_do_not_look_like_peaks(spectrum):
    edges = [0.4, 1.4, 2.4, 8.1]
    channels = np.histogram(ENERGY, edges)[0]
    counts = np.histogram(ENERGY, edges, weights=PHOTONS)[0]
    top = spectrum[0].plot(x="keV", bins=edges).axes[0]
    assert top.get_ylabel() == f"k per {channels[1]} bins"
    assert_allclose(dots(top)[1], counts / channels * channels[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": "kev"}, "Did you mean 'keV'"),
        ({"x": "height"}, "must name an entry of `data`"),
        ({"x": [1, 2, 3]}, r"has shape \(3,\)"),
        ({"x": ENERGY * np.nan}, "finite"),
        ({"bins": 0}, "1 or more"),
        ({"bins": 2.5}, "1 or more"),
        ({"bins": [3, 2, 1]}, "rising order"),
        ({"x": "keV", "bins": [10, 20]}, "holds none of the data"),
    ],
)
def test_bad_options_name_their_cause(spectrum, options, cause):
    with pytest.raises(ValueError, match=cause):
        spectrum[0].plot(**options)


@pytest.mark.parametrize(
    ("family", "peer"),
    [
        (jd.Poisson, stats.poisson),
        (lambda m: jd.NegativeBinomial(m, 2.0), lambda m: stats.nbinom(2, 2 / (2 + m))),
        (lambda m: jd.Binomial(5, m / 5), lambda m: stats.binom(5, m / 5)),
        (jd.Exponential, lambda m: stats.expon(scale=m)),
    ],
    ids=["Poisson", "NegativeBinomial", "Binomial", "Exponential"],
)
def test_the_band_of_a_curve_holds_possible_values(family, peer):
    t = np.linspace(0, 4, 50)
    y = peer(3 * np.exp(-t)).rvs(random_state=1)
    fit = jm.fit(
        lambda t, y, a: jm.observe(y, family(a * jnp.exp(-t))), {"t": t, "y": y}, {"a": 2.0}
    )
    top = fit.plot().axes[0]
    ((x, mean),) = curves(top)
    assert_allclose(mean, fit.values["a"] * np.exp(-x))
    wide, narrow = (band.get_paths()[0].vertices for band in top.collections)
    ends = [[f(wide[wide[:, 0] == at, 1]) for at in x] for f in (np.min, np.max)]
    assert_allclose(ends, peer(mean).ppf(TAILS), rtol=1e-6)
    assert narrow[:, 1].min() >= 0


def test_merged_points_are_weighted_means():
    t, sigma = np.linspace(0, 1, 12), np.tile([0.1, 1], 6)
    y = np.random.default_rng(0).normal(t, sigma)
    data = {"t": t, "y": y, "sigma": sigma}
    fit = jm.fit(lambda t, y, sigma, b: jm.observe(y, jd.Normal(b * t, sigma)), data, {"b": 1})
    ((top, bottom),) = panels(fit.plot(bins=3))
    t, y = (np.average(a.reshape(3, 4), 1, sigma.reshape(3, 4) ** -2) for a in (t, y))
    assert_allclose(dots(top), [t, y])
    assert_allclose(dots(bottom)[1], (y - fit.values["b"] * t) * np.sqrt(202))


# Log-spaced frequencies, and complex data


@pytest.mark.parametrize(
    ("f", "scale"),
    [(np.geomspace(1e4, 1, 25), "log"), (np.linspace(1, 1e4, 25), "linear")],
    ids=["log", "linear"],
)
def test_complex_data_have_both_parts_on_the_scale_of_their_frequencies(f, scale):
    def circuit(f, r):
        return r / (1 + 0.01j * f)

    z = circuit(f, 100) + np.random.default_rng(0).normal(size=(25, 2)) @ [1, 1j]
    fit = jm.fit(
        lambda f, z, r: jm.observe(z, jd.Normal(circuit(f, r))), {"f": f, "z": z}, {"r": 1}
    )
    for (top, bottom), part in zip(panels(fit.plot()), (np.real, np.imag), strict=True):
        assert (top.get_xscale(), top.get_ylabel()) == (scale, f"z {part.__name__}")
        assert_allclose(dots(top), [f, part(z)])
        assert_allclose(dots(bottom)[1], part(z - circuit(f, fit.values["r"])))
        ((x, mean),) = curves(top)
        assert_allclose(mean, part(circuit(x, fit.values["r"])))
        assert_allclose(x, (np.geomspace if scale == "log" else np.linspace)(1, 1e4, len(x)))


# Many curves

TIMES, HEIGHTS = np.linspace(0, 5, 20), np.linspace(1, 4, 30)
DECAYS = np.random.default_rng(0).normal(HEIGHTS[:, None] * np.exp(-TIMES / 2), 0.05)
LAYOUTS = {
    "rows": (lambda t, a, tau: a[:, None] * jnp.exp(-t / tau), {"t": TIMES, "y": DECAYS}),
    "columns": (lambda t, a, tau: a * jnp.exp(-t[:, None] / tau), {"t": TIMES, "y": DECAYS.T}),
    "closed over": (lambda t, a, tau: jnp.outer(a, jnp.exp(-TIMES / tau)), {"t": 0, "y": DECAYS}),
    "long table": (
        lambda t, a, tau: a[t["run"]] * jnp.exp(-t["s"] / tau),
        {"t": {"run": np.arange(600) // 20, "s": np.tile(TIMES, 30)}, "y": DECAYS.ravel()},
    ),
}


@pytest.mark.parametrize(("centre", "data"), LAYOUTS.values(), ids=LAYOUTS)
def test_thirty_curves_are_curves(centre, data):
    def model(t, y, a, tau):
        return jm.observe(y, jd.Normal(centre(t, a, tau), 0.05))

    fit = jm.fit(model, data, {"a": HEIGHTS, "tau": 1})
    ((top, bottom),) = panels(fit.plot())
    mean = fit.values["a"][:, None] * np.exp(-TIMES / fit.values["tau"])
    places = np.arange(20) if centre is LAYOUTS["closed over"][0] else TIMES
    assert_allclose(curves(top), np.stack([places + 0 * mean, mean], axis=1))
    assert_allclose([line.get_ydata() for line in top.lines[::2]], DECAYS)
    assert_allclose([line.get_ydata() for line in bottom.lines[1:]], (DECAYS - mean) / 0.05)


def test_many_terms_share_a_panel():
    def model(t, y, tau):
        runs = enumerate(HEIGHTS[:13])
        return {
            f"run {i}": jm.observe(y[i], jd.Normal(a * jnp.exp(-t / tau), 0.05)) for i, a in runs
        }

    fit = jm.fit(model, {"t": TIMES, "y": DECAYS[:13]}, {"tau": 1})
    ((top, _),) = panels(fit.plot())
    for (x, mean), height in zip(curves(top), HEIGHTS[:13], strict=True):
        assert_allclose(mean, height * np.exp(-x / fit.values["tau"]))


def test_a_spot_stays_a_picture():
    rows, columns = np.mgrid[:7, :7]

    def spot(x0, xp):
        return 5 + 80 * xp.exp(-((columns - x0) ** 2 + (rows - 3) ** 2) / 3)

    k = np.random.default_rng(0).poisson(spot(3, np))
    fit = jm.fit(lambda k, x0: jm.observe(k, jd.Poisson(spot(x0, jnp))), {"k": k}, {"x0": 2.5})
    mean = spot(fit.values["x0"], np)
    drawn = [ax.images[0].get_array() for ax in fit.plot().axes if ax.images]
    assert_allclose(drawn, [k, mean, (k - mean) / np.sqrt(mean)])
    with pytest.raises(ValueError, match="cannot merge arrays"):
        fit.plot(bins=3)


# Correlated errors


@pytest.mark.parametrize("family", [jd.MultivariateNormal, numpyro.MultivariateNormal])
@pytest.mark.parametrize("shape", [(), (3,)], ids=["one vector", "three"])
def test_correlated_residuals_are_whitened(family, shape):
    covariance = 0.25 * np.exp(-np.abs(TIMES[:, None] - TIMES) / 2)
    y = np.random.default_rng(0).multivariate_normal(TIMES, covariance, shape)
    fit = jm.fit(
        lambda t, y, b: jm.observe(y, family(b * t, covariance)), {"t": TIMES, "y": y}, {"b": 0}
    )
    ((_, bottom),) = panels(fit.plot())
    factor = linalg.cholesky(covariance, lower=True)
    whitened = linalg.solve_triangular(factor, (y - fit.values["b"] * TIMES).T, lower=True).T
    assert "whitened" in bottom.get_ylabel()
    assert_allclose([line.get_ydata() for line in bottom.lines[1:]], np.atleast_2d(whitened))
    if not shape:
        with pytest.raises(ValueError, match="correlated"):
            fit.plot(bins=4)


# Mixtures

RANDOM = np.random.default_rng(0)
EVENTS = np.append(RANDOM.normal(5, 0.4, 200), RANDOM.uniform(0, 10, 600))
EDGES = np.linspace(0, 10, 21)


def shapes(loc):
    return [jd.Normal(loc, 0.4), jd.Uniform(0, 10)]


def test_components_have_the_names_of_their_yields_and_the_axis_has_the_width():
    names = ["_$signal", r"$\undefined$"]

    def model(mass, loc, **yields):
        return jm.observe(mass, jd.Extended([yields[name] for name in names], shapes(loc)))

    fit = jm.fit(model, {"mass": EVENTS}, {"loc": 5, **dict.fromkeys(names, 300)})
    figure = fit.plot(bins=EDGES)
    figure.savefig(io.BytesIO())
    ((top, bottom),) = panels(figure)
    assert legend(top) == ["data", "model", *names]
    assert (top.get_ylabel(), bottom.get_xlabel()) == ("count per 0.5", "mass")
    counts, (signal, flat) = np.histogram(EVENTS, EDGES)[0], map(fit.values.get, names)
    peak = stats.norm(fit.values["loc"], 0.4)
    (x, total), *parts = curves(top)
    assert_allclose(dots(top)[1], counts)
    assert_allclose([parts[0][1], parts[1][1]], [0.5 * signal * peak.pdf(x), flat / 20 + 0 * x])
    assert_allclose(total, parts[0][1] + parts[1][1])
    mean = signal * np.diff(peak.cdf(EDGES)) + flat / 20
    assert_allclose(dots(bottom)[1], (counts - mean) / np.sqrt(mean))


@pytest.mark.parametrize(
    ("whole", "names"),
    [
        (lambda f, loc: jd.Mixture([f], shapes(loc)), ["f", "1 − f"]),
        (lambda f, loc: jd.Truncated(jd.Mixture([f], shapes(loc)), 0, 10), ["f", "1 − f"]),
        (lambda f, loc: jd.Mixture([1, 3], shapes(loc + f)), ["Normal(f, loc)", "Uniform"]),
    ],
    ids=["fraction", "truncated", "constant weights"],
)
def test_the_components_of_a_mixture_are_named(whole, names):
    def model(mass, f, loc):
        return {"mass": jm.observe(mass, whole(f, loc)), "f": jm.observe(0.3, jd.Normal(f, 0.1))}

    top = jm.fit(model, {"mass": EVENTS}, {"f": 0.3, "loc": 4.8}).plot(bins=25).axes[0]
    assert legend(top)[2:] == names
    (x, total), width = curves(top)[0], np.ptp(EVENTS) / 25
    assert top.get_ylabel() == f"count per {width:.3g}"
    assert_allclose(np.trapezoid(total, x) / width, 800, rtol=0.01)


def test_a_histogram_with_unequal_bins_is_scaled_to_one_width():
    edges = np.array([0, 2, 4, 4.5, 5, 5.5, 6, 7, 8, 10])
    counts = np.histogram(EVENTS, edges)[0]

    def model(counts, yields, loc):
        return jm.observe(counts, jd.Binned(jd.Extended(yields, shapes(loc)), edges))

    fit = jm.fit(model, {"counts": counts}, {"yields": [100, 500], "loc": 5})
    top = fit.plot().axes[0]
    assert (top.get_ylabel(), legend(top)[2:]) == ("count per 1", ["yields[0]", "yields[1]"])
    assert_allclose(dots(top)[1], counts / np.diff(edges))
    assert_allclose(steps(top)[2].values, fit.values["yields"][1] / 10)
    merged = fit.plot(bins=[0, 2, 4, 6, 8, 10]).axes[0]
    assert_allclose(dots(merged)[1], np.histogram(EVENTS, 5, (0, 10))[0])


def test_weighted_events_have_the_errors_of_their_weights():
    weights = np.random.default_rng(1).uniform(-0.5, 2, 200)
    fit = jm.fit(
        lambda x, loc: jm.observe(x, jd.Normal(loc, 0.4)),
        {"x": EVENTS[:200]},
        {"loc": 5},
        weights=weights,
    )
    edges = np.linspace(4, 6, 6)
    top = fit.plot(bins=edges).axes[0]
    sums, squares = (np.histogram(EVENTS[:200], edges, weights=w)[0] for w in (weights, weights**2))
    assert_allclose(dots(top)[1], sums)
    bars = top.containers[0].lines[2][0].get_segments()
    assert_allclose([np.ptp(bar[:, 1]) / 2 for bar in bars], np.sqrt(squares))
