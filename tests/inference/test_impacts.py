import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from iminuit import Minuit
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxmle as jm
from jaxmle.distributions import Normal, Poisson

rng = np.random.default_rng(0)
SIGNAL, BACKGROUND = 20 * np.exp(-0.5 * (np.arange(8) - 4) ** 2), np.linspace(90, 40, 8)
SHAPES = rng.normal(0, 0.08, (8, 3))
COUNTS = rng.poisson(SIGNAL + 1.1 * BACKGROUND)
LABELS = ["$jet^scale$", "<b>", "lumi"]


def expected(xp, mu, alpha, gamma, norm):
    return mu * SIGNAL + norm * gamma * BACKGROUND * xp.exp(SHAPES @ alpha)


def templates(n, auxiliary, alpha, mu, gamma, norm):
    return {
        "counts": jm.observe(n, Poisson(expected(jnp, mu, alpha, gamma, norm))),
        "alpha": jm.observe(auxiliary, Normal(alpha, np.array([1, 2, 0.5]))),
        "gamma": jm.observe(100.0, Poisson(100 * gamma)),
    }


def cost(x):
    alpha, (mu, gamma, norm) = x[:3], x[3:]
    counts = stats.poisson.logpmf(COUNTS, expected(np, mu, alpha, gamma, norm)).sum()
    constraints = stats.norm.logpdf([0, 1, 0], alpha, [1, 2, 0.5]).sum()
    return -2 * (counts + constraints + stats.poisson.logpmf(100, 100 * gamma))


@pytest.fixture(scope="module")
def fit():
    start = {"alpha": pd.Series(0.0, LABELS), "mu": 1, "gamma": 1, "norm": 1}
    return jm.fit(templates, {"n": COUNTS, "auxiliary": [0, 1, 0]}, start)


def test_impacts_equal_conditional_fits_by_minuit(fit):
    impacts, table = fit.impacts("mu"), fit.to_frame()
    assert set(impacts.names) == set(fit.names) - {"mu"}
    assert (np.diff(np.maximum(abs(impacts.up), abs(impacts.down))) <= 0).all()
    for sign, shifts in ((1, impacts.up), (-1, impacts.down)):
        for name, shift in zip(impacts.names, shifts, strict=True):
            held = table.index == name
            peer = Minuit(cost, (table["value"] + sign * held * table["error"]).to_numpy())
            peer.fixed, peer.tol = held, 1e-6
            assert shift == pytest.approx(peer.migrad().values[3] - fit.values["mu"], abs=2e-4)


def test_the_plot_draws_the_impacts_and_the_pulls(fit):
    impacts = fit.impacts("mu")
    nominal = pd.DataFrame({"centre": [0, 1, 0, np.nan, 1, np.nan]}, fit.names)
    nominal = nominal.assign(width=[1, 2, 0.5, np.nan, 0.1, np.nan]).loc[list(impacts.names)]
    pulls = (impacts.values - nominal["centre"]) / nominal["width"]
    assert_allclose(impacts.to_frame()["pull"], pulls, atol=1e-4)
    assert_allclose(impacts.pull_errors, impacts.errors / nominal["width"], rtol=1e-4)

    ax = impacts.plot()
    ax.figure.canvas.draw()
    assert tuple(label.get_text() for label in ax.get_yticklabels()) == impacts.names
    widths = [[bar.get_width() for bar in bars] for bars in ax.containers]
    assert_allclose(widths, [impacts.up, impacts.down])
    points = ax.figure.axes[1].containers[0][0]
    assert_allclose(points.get_xdata().astype(float), pulls.dropna(), atol=1e-4)
    assert_allclose(points.get_ydata().astype(float), np.flatnonzero(pulls.notna()))
    assert len(impacts.plot(top=2).containers[0]) == 2
    assert "&lt;b&gt;" in impacts._repr_html_()


def test_many_nuisances_compile_only_a_few_programs(compilations):
    def model(y, mu, theta):
        return {"y": norm.logpdf(y, mu + effects @ theta, 1), "theta": norm.logpdf(theta)}

    effects = rng.normal(0, 0.1, 40)
    fit = jm.fit(model, {"y": 1.0}, {"mu": 0, "theta": np.zeros(40)})
    with compilations() as seen:
        impacts = fit.impacts("mu")
    assert len(seen) <= 3
    order = np.argsort(-abs(effects))
    assert impacts.names == tuple(f"theta[{i}]" for i in order)
    assert_allclose([impacts.up, impacts.down], [-effects[order], effects[order]], atol=1e-8)
    assert len(str(impacts).splitlines()) < 20


def test_bounds_stop_a_nuisance():
    def model(mu, a, b):
        return -0.5 * ((mu - a - b) ** 2 + a**2 + (b + 1) ** 2)

    bounds = {"a": (-0.25, None), "b": (0, None)}
    impacts = jm.fit(model, {}, {"mu": 0, "a": 0, "b": 1}, bounds=bounds).impacts("mu")
    assert impacts.names == ("a", "b")
    assert_allclose([impacts.up, impacts.down], [[1, np.nan], [-0.25, np.nan]], atol=1e-8)
