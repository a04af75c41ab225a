"""Batches of models that nothing was tuned on, against the vmapped peer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle as jm
from benchmarks import peers
from benchmarks.timing import Row, agree, warm
from jaxmle.distributions import Normal, Poisson

NOISE = 0.02


def decay(x: Any, p: Any) -> Any:
    return p[0] * jnp.exp(-p[1] * x) + p[2]


def damped_wave(x: Any, p: Any) -> Any:
    return p[0] * jnp.exp(-p[1] * x) * jnp.sin(p[2] * x + p[3]) + p[4] + p[5] * x


def lines(x: Any, p: Any) -> Any:
    peaks = (p[i] / (1 + ((x - p[i + 1]) / p[i + 2]) ** 2) for i in range(2, len(p), 3))
    return sum(peaks, p[0] + p[1] * x)


def blurred_decay(x: Any, p: Any) -> Any:
    return jnp.convolve(decay(x, p), jnp.exp(-((jnp.arange(-4, 5) / p[3]) ** 2)), "same") / p[3]


def peaks(count: int) -> list[float]:
    return [0.3, 0.1, *(v for i in range(count) for v in (1, (i + 0.5) / count, 0.15 / count))]


# The curve, its true parameters, the points and the fits, and whether it uses `observe`.
MODELS = {
    "Decay": (decay, [2, 4, 0.5], 10, 20_000, False),
    "Damped wave": (damped_wave, [2, 1.5, 14, 0.5, 0.3, 0.2], 200, 4000, True),
    "Two lines": (lines, peaks(2), 10_000, 100, False),
    "Six lines": (lines, peaks(6), 500, 400, True),
    "Convolved decay, not elementwise": (blurred_decay, [2, 4, 0.5, 2], 100, 2000, False),
}


def race(
    name: str,
    curve: Callable[..., Any],
    truth: list[float],
    points: int,
    count: int,
    observed: bool,
) -> Row:
    rng, x = np.random.default_rng(0), np.linspace(0, 1, points)
    ys = rng.normal(curve(x, np.array(truth)), NOISE, (count, points))
    # Guesses are off by up to a fifth, and the place of a line by up to half its width.
    misses = 0.2 * np.array(truth, float)
    if curve is lines:
        misses[3::3] = np.array(truth[4::3]) / 2
    if curve is damped_wave:
        misses[2] = 1  # a sixth of a turn over the whole range
    starts = truth + misses * rng.uniform(-1, 1, (count, len(truth)))

    def model(x: Any, y: Any, p: Any) -> Any:
        return (
            jm.observe(y, Normal(curve(x, p), NOISE))
            if observed
            else norm.logpdf(y, curve(x, p), NOISE)
        )

    def residuals(p: Any, y: Any) -> Any:
        return (y - curve(x, p)) / NOISE

    chunk = peers.CHUNK if points * len(truth) ** 2 < 2000 else 1
    peer = peers.optimistix_batch(
        residuals, lambda p, y: 0.5 * jnp.sum(residuals(p, y) ** 2), chunk
    )
    theirs, (values, errors) = warm(lambda: peer(starts, ys), repeats=1)
    ours, fits = warm(
        lambda: jm.fit_batch(model, {"x": x, "y": jm.each(ys)}, {"p": jm.each(starts)}), 3
    )
    agree([fits.values["p"], fits.errors["p"]], [values, errors], errors, 0.02, share=0.99)
    size = f"{count:,} fits, {len(truth)} parameters, {points:,} points"
    return Row(
        f"{name}: {size}",
        ours,
        "Optimistix LM, vmapped",
        theirs,
        "`observe`" if observed else "bare",
    )


def convolution(points: int, size: int, count: int = 500) -> Row:
    """One batch of decays seen through a response, by `jnp.convolve` and by an FFT."""
    t, response = np.arange(points) / points, np.hanning(size) / np.hanning(size).sum()
    y = np.random.default_rng(0).poisson(
        5 + np.convolve(200 * np.exp(-4 * t), response)[:points], (count, points)
    )

    def by_fft(a: Any, b: Any) -> Any:
        return jnp.fft.irfft(jnp.fft.rfft(a, 2 * points) * jnp.fft.rfft(b, 2 * points))

    def timed(convolve: Callable[..., Any]) -> tuple[float, jm.Fit]:
        def model(y: Any, p: Any) -> Any:
            mean = p[2] + convolve(p[0] * jnp.exp(-p[1] * t), response)[:points]
            return jm.observe(y, Poisson(mean))

        return warm(lambda: jm.fit_batch(model, {"y": jm.each(y)}, {"p": np.array([150, 3, 8])}), 3)

    (ours, fits), (theirs, others) = timed(jnp.convolve), timed(by_fft)
    agree(fits.values["p"], others.values["p"], fits.errors["p"], 0.01)
    return Row(f"`jnp.convolve`: {count} fits, {points:,} by {size} points", ours, "an FFT", theirs)


def run() -> Iterator[Row]:
    yield from (race(name, *model) for name, model in MODELS.items())
    yield from (convolution(256, 41), convolution(1024, 1024))
