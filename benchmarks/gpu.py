"""Batches and one large fit with their arrays on the default device, checked against the CPU."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxmle as jm
from benchmarks import events, spots
from benchmarks.timing import Row, agree, flat, warm


def run(times: int = 100) -> Iterator[Row]:
    grid, images, starts = spots.simulate(100_000, side=5)
    x = events.simulate(10**6)
    with jax.default_device(jax.devices("cpu")[0]):
        small_fits = spots.fit(grid, images, starts)
        small_fit = jm.fit(events.peak, {"x": x}, events.START)

    images, starts = (
        jnp.concatenate([jnp.asarray(a, np.float32)] * times) for a in (images, starts)
    )
    seconds, fits = warm(lambda: spots.fit(grid, images, starts, dtype="float32"), 3)
    agree(
        flat(fits[:100_000].values),
        flat(small_fits.values),
        flat(small_fits.errors),
        0.02,
        share=0.999,
    )
    yield Row(
        f"{len(images):,} spots of 5×5, float32, on the device",
        seconds,
        remark=f"{len(images) / seconds:,.0f} fits/s",
    )

    with jax.enable_x64():
        many = jnp.tile(jnp.asarray(x), times)
    seconds, fit = warm(lambda: jm.fit(events.peak, {"x": many}, events.START), 3)
    agree(flat(fit.values), flat(small_fit.values), flat(fit.errors), 1e-3)
    yield Row(f"{len(many):,} events, on the device", seconds)
