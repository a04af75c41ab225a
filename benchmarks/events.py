"""A Gaussian peak on an exponential, unbinned, as a bare log-density."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle as jm
from benchmarks import peers
from benchmarks.timing import Row, agree, flat, warm

START = {"share": 0.3, "mass": 4.8, "width": 0.6, "slope": 3.5}
PEER = "iminuit on `jax.jit`"


def peak(x: Any, share: Any, mass: Any, width: Any, slope: Any) -> Any:
    background = jnp.exp(-x / slope) / (slope * -jnp.expm1(-10 / slope))
    return jnp.log(share * norm.pdf(x, mass, width) + (1 - share) * background)


def simulate(count: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    background = -4 * np.log1p(rng.random(count) * np.expm1(-10 / 4))
    return np.where(rng.random(count) < 0.2, rng.normal(5, 0.5, count), background)


def minuit_for(x: np.ndarray) -> Any:
    """A function that fits. Numerical gradients are faster here than JAX's."""
    events, cost = jnp.asarray(x), jax.jit(lambda p, x: -peak(x, *p).sum())
    return lambda: peers.minuit(lambda p: float(cost(p, events)), list(START.values()))


def run() -> Iterator[Row]:
    x = simulate(10**6)
    ours, fit = warm(lambda: jm.fit(peak, {"x": x}, START))
    errors = flat(fit.errors)
    with jax.enable_x64():
        theirs, minuit = warm(minuit_for(x))
        agree(flat(fit.values), minuit.values, errors, 0.05)
        agree(errors, minuit.errors, errors, 0.01)
        yield Row("10⁶ events, 4 parameters", ours, PEER, theirs)

        ours, limits = warm(fit.intervals)
        theirs, _ = warm(minuit.minos)
        offsets = [(error.lower, error.upper) for error in minuit.merrors.values()]
        agree((flat(limits) - flat(fit.values)).T, offsets, errors[:, None], 0.05)
        yield Row("`intervals()` of that fit", ours, "MINOS on that cost", theirs)

        x = simulate(10**4)
        fit, minuit = jm.fit(peak, {"x": x}, START), minuit_for(x)()
        ours, contour = warm(lambda: fit.contour("share", "width"))
        theirs, lines = warm(
            lambda: [minuit.mncontour("x0", "x2", cl=cl, size=100) for cl in contour.coverage]
        )
        for (line,), points in zip(contour.lines, lines, strict=True):
            agree(line.max(0), points.max(0), flat(fit.errors)[[0, 2]], 0.05)
        yield Row("Two profiled contours, 10⁴ events", ours, "`mncontour`, 100 points", theirs)
