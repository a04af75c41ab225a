"""The peers, each set up as well as we know how."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Fits in one vmap. Small chunks on threads are twice as fast as one large vmap, and chunks of a
# hundred can deadlock in XLA's batched factorisations.
CHUNK = 20


def minuit(cost: Callable[..., Any], start: Any, gradient: Any = None) -> Any:
    """MIGRAD and HESSE on -W, given as a function of one array."""
    from iminuit import Minuit

    fit = Minuit(cost, np.asarray(start, float), grad=gradient)
    fit.errordef = Minuit.LIKELIHOOD
    return fit.migrad().hesse()


def optimistix_fit(residuals: Callable[..., Any], start: Any, *data: Any) -> Any:
    """Levenberg-Marquardt on residuals whose squares add up to -2 W."""
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    return optimistix.least_squares(
        lambda p, _: residuals(p, *data), solver, start, max_steps=100, throw=False
    ).value


def optimistix_batch(
    residuals: Callable[..., Any], cost: Callable[..., Any], chunk: int = CHUNK
) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """(starts, data) -> values and errors, by a vmap of the fit and of `jax.hessian` of -W."""

    @jax.jit
    @jax.vmap
    def some(start: Any, data: Any) -> Any:
        best = optimistix_fit(residuals, start, data)
        return best, jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(cost)(best, data))))

    def run(starts: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def part(first: int) -> Any:
            with jax.enable_x64():
                return jax.device_get(
                    some(starts[first : first + chunk], data[first : first + chunk])
                )

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            parts = list(pool.map(part, range(0, len(data), chunk)))
        values, errors = map(np.concatenate, zip(*parts, strict=True))
        return values, errors

    return run


def deviance_residuals(counts: Any, mean: Any) -> Any:
    """What a least-squares solver needs in order to maximise a Poisson likelihood."""
    deviance = 2 * (mean - counts + counts * jnp.log(jnp.maximum(counts, 1) / mean))
    return jnp.sign(mean - counts) * jnp.sqrt(jnp.maximum(deviance, 1e-30))
