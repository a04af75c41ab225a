"""`python -m jaxmle.demo`: three fits, printed, with their figures in the current folder."""

import io
import math
import sys
from typing import Any

import numpy as np
from jax import Array
from jax.scipy.stats import norm, poisson

import jaxmle as jm
from jaxmle.distributions import Normal

CCN_DATA = {"S": [0.2, 0.4, 0.6, 0.8, 1.0, 1.5], "n": [2, 14, 11, 12, 26, 25]}
VOLUME = 0.1  # cm³

TEN_NUMBERS = [67.6, 60.2, 41.5, 84.9, 40.1, 2.5, 9.6, 45.7, 50.2, 15.6]

RADIUS = 5e-3  # m
AREA = math.pi * RADIUS**2


def ccn(n: Array, S: Array, C: Array, k: Array) -> Array:
    """Counts n of cloud condensation nuclei at supersaturations S, in percent."""
    return poisson.logpmf(n, C * S**k * VOLUME)


def tensile(
    strain: Array, force: Array, shrink: Array, E: Array, nu: Array, sigma_F: Array, sigma_r: Array
) -> dict[str, Any]:
    """The force on a stretched rod and the change of its radius, each with its own noise."""
    return {
        "force": jm.observe(force, Normal(E * AREA * strain, sigma_F)),
        "shrink": jm.observe(shrink, Normal(-nu * RADIUS * strain, sigma_r)),
    }


def tensile_data(seed: int = 0) -> dict[str, np.ndarray]:
    """A simulated test of steel, E = 2e11 Pa and nu = 0.3, in SI units."""
    rng, strain = np.random.default_rng(seed), np.linspace(0, 1e-3, 37)
    return {
        "strain": strain,
        "force": rng.normal(2e11 * AREA * strain, 200.0),
        "shrink": rng.normal(-0.3 * RADIUS * strain, 2e-8),
    }


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe has no Greek letters
    fit = jm.fit(ccn, CCN_DATA, start={"C": 100, "k": 1})
    _show("Cloud condensation nuclei", fit)
    ax = fit.contour("C", "k").plot()
    ax.set_xlabel("C (cm⁻³)")
    _save(ax.figure, "ccn.png")

    fit = jm.fit(norm.logpdf, {"x": TEN_NUMBERS}, {"loc": 0}, fixed={"scale": 100 / math.sqrt(12)})
    _show("The mean of ten numbers", fit)
    ax = fit.profile("loc", limits=(10, 74)).plot(relative=True)
    ax.set_xlabel("mean")
    _save(ax.figure, "mean.png")

    fit = jm.fit(tensile, tensile_data(), {"E": 1e11, "nu": 0.2, "sigma_F": 1, "sigma_r": 1})
    _show("A tensile test, with both noise levels started at 1", fit)
    _save(fit.corner(), "tensile.png")


def _show(title: str, fit: jm.Fit) -> None:
    print(f"\n{title}\n{'=' * len(title)}\n{fit}\n")
    for name, (lower, upper) in fit.intervals().items():
        print(f"ΔW = -0.5 for {name}: {lower:.6g} to {upper:.6g}")


def _save(figure: Any, path: str) -> None:
    figure.savefig(path, dpi=150)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
