import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmle as jm
from jaxmle.display.rounding import with_error


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (196.776, 21.6, "197 ± 22"),
        (0.8852, 0.1959, "0.89 ± 0.20"),
        (1.23456, 0.0996, "1.23 ± 0.10"),
        (-0.001, 3.0, "0.0 ± 3.0"),
        (2.0003e11, 1.3e9, "(2.000 ± 0.013)e+11"),
        (2.1e-8, 2.4e-9, "(2.10 ± 0.24)e-08"),
        (1.5, np.nan, "1.5 ± nan"),
    ],
)
def test_values_are_rounded_to_their_errors(value, error, text):
    assert with_error(value, error) == text


def test_summary(ccn_fit):
    for part in ("197 ± 22", "0.89 ± 0.20", "0.28", "W = -17.0621", "CONVERGED"):
        assert part in str(ccn_fit)
        assert part in ccn_fit._repr_html_()


def test_names_stay_text():
    names = ["<script>alert(1)</script>", r"$\undefined$"]

    def model(x, **named):
        return norm.logpdf(x, named[names[0]], named[names[1]])

    fit = jm.fit(model, {"x": [1, 2, 4, 3, 3, 0]}, dict.fromkeys(names, 1))
    assert "<script>" not in fit._repr_html_()
    assert "&lt;script&gt;" in fit._repr_html_()
    ax = fit.contour(*names).plot()
    ax.figure.savefig(io.BytesIO())
    assert [ax.get_xlabel(), ax.get_ylabel()] == names


def test_contour_legend_says_what_each_level_means(ccn_fit):
    _, ax = plt.subplots()
    assert ccn_fit.contour("C", "k").plot(ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "ΔW = −0.5: projects to ±1σ, encloses 39.3%",
        "ΔW = −2.0: projects to ±2σ, encloses 86.5%",
        "maximum",
    ]


def test_profile_as_relative_likelihood(ccn_fit):
    profile = ccn_fit.profile("k")
    assert np.array_equal(profile.plot().lines[0].get_ydata(), profile.delta_w)
    assert np.array_equal(profile.plot(relative=True).lines[0].get_ydata(), np.exp(profile.delta_w))


def test_corner(ccn_fit):
    axes = np.reshape(ccn_fit.corner().axes, (2, 2))
    assert [ax.get_xlabel() for ax in axes[1]] == ["C", "k"]
    assert axes[0, 0].get_xlim() == axes[1, 0].get_xlim()
