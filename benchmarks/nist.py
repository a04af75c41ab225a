"""NIST's 27 nonlinear regression problems, each with two starts, and the digits of an answer."""

import dataclasses
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle as jm
from benchmarks import reference
from jaxmle.distributions import Normal


@dataclasses.dataclass(frozen=True)
class Pair:
    """A problem and one start. A fitter sees parameters and response divided by their units."""

    name: str
    formula: str
    columns: dict[str, np.ndarray]
    response: np.ndarray
    start: np.ndarray
    certified: np.ndarray
    certified_sd: np.ndarray
    residual_sd: float
    units: np.ndarray
    response_unit: float = 1.0

    def rescaled(self, rng: np.random.Generator) -> Pair:
        units = 10.0 ** rng.integers(-9, 10, len(self.start) + 1)
        return dataclasses.replace(self, units=units[1:], response_unit=units[0])

    def moved(self, rng: np.random.Generator) -> Pair:
        return dataclasses.replace(self, start=self.start * rng.uniform(0.9, 1.1, len(self.start)))

    def curve(self, b: Any, columns: dict[str, Any], xp: Any) -> Any:
        named = {f"b{i + 1}": b[i] for i in range(len(self.start))}
        return reference.evaluate(self.formula, named | columns, xp)

    def digits(self, b: np.ndarray) -> float:
        """Correct digits of the worst parameter, given in the fitter's units."""
        ours, theirs = (_canonical(self.name, c) for c in (b * self.units, self.certified))
        return correct_digits(ours, theirs)

    def distance(self, b: np.ndarray) -> float:
        """How far the worst parameter is from its certified value, in certified deviations."""
        ours, theirs = (_canonical(self.name, c) for c in (b * self.units, self.certified))
        places = [np.flatnonzero(np.abs(self.certified) == abs(value))[0] for value in theirs]
        return float(np.max(np.abs(ours - theirs) / self.certified_sd[places]))

    def fit(self, observed: bool, free_sigma: bool, covariance: str | None = None) -> jm.Fit:
        """By jaxmle, with default settings. A free σ starts at 1."""

        def model(columns: Any, y: Any, units: Any, y_unit: Any, b: Any, sigma: Any) -> Any:
            mean = self.curve([b[i] * units[i] for i in range(len(b))], columns, jnp) / y_unit
            return jm.observe(y, Normal(mean, sigma)) if observed else norm.logpdf(y, mean, sigma)

        unit = self.response_unit
        data = {"columns": self.columns, "y": self.response / unit, "units": self.units}
        with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
            return jm.fit(
                model,
                data | {"y_unit": unit},
                {"b": self.start / self.units, "sigma": 1.0},
                fixed=None if free_sigma else {"sigma": self.residual_sd / unit},
                covariance=covariance,
            )


def problems() -> dict[str, list[Pair]]:
    return {
        name: [_pair(entry, start) for start in ("start1", "start2")]
        for name, entry in reference.load("nist").items()
    }


def correct_digits(ours: np.ndarray, theirs: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(-np.log10(np.abs(ours / theirs - 1).max() + 1e-16), nan=0))


def _pair(entry: dict[str, Any], start: str) -> Pair:
    return Pair(
        entry["name"],
        entry["formula"],
        {name: np.array(entry[name], float) for name in ("x", "x1", "x2") if name in entry},
        reference.evaluate(entry["response"], {"y": np.array(entry["y"], float)}, np),
        *(np.array(entry[key], float) for key in (start, "certified", "certified_sd")),
        entry["residual_sd"],
        np.ones(len(entry[start])),
    )


# For problems with equivalent maxima: the groups of parameters that may swap, each led by the
# one to sort by, and the groups whose signs may flip together.
_SYMMETRIES = {
    "Lanczos": ([[1, 0], [3, 2], [5, 4]], []),
    "Gauss": ([[3, 2, 4], [6, 5, 7]], [[4], [7]]),
    "MGH17": ([[3, 1], [4, 2]], []),
    "ENSO": ([[3, 4, 5], [6, 7, 8]], [[3, 5], [6, 8]]),
    "Eckerle4": ([], [[1, 0]]),
}


def _canonical(name: str, b: np.ndarray) -> np.ndarray:
    swaps, flips = next((s for stem, s in _SYMMETRIES.items() if name.startswith(stem)), ([], []))
    b = np.array(b)
    for group in flips:
        b[group] *= np.sign(b[group[0]])
    if swaps:
        b[np.ravel(swaps)] = b[np.ravel(sorted(swaps, key=lambda group: b[group[0]]))]
    return b
