"""First calls on a new model, in units of the time that `jax.jit` takes to compile it."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle as jm
from benchmarks import inference
from benchmarks.timing import Row
from jaxmle.distributions import Normal

START = {"height": 1.0, "centre": 0.4, "width": 0.2, "floor": 0.1}
UNIT = "`jax.jit` of value, gradient and Hessian"
REPEATS = 5
_numbers = itertools.count(1)


def new_curve() -> Callable[..., Any]:
    """One that nothing has been compiled for: a number in it is new."""
    half = 0.5 + 1e-9 * next(_numbers)
    return lambda x, height, centre, width, floor: (
        height * jnp.exp(-half * ((x - centre) / width) ** 2) + floor
    )


def new_model(observed: bool = True, ridge: bool = False) -> Callable[..., Any]:
    curve = new_curve()

    def model(x: Any, y: Any, height: Any, centre: Any, width: Any, floor: Any) -> Any:
        mean = curve(x, height * floor, centre, width, 0.3) if ridge else None
        mean = curve(x, height, centre, width, floor) if mean is None else mean
        return jm.observe(y, Normal(mean, 0.1)) if observed else norm.logpdf(y, mean, 0.1)

    return model


def simulate(rows: int) -> dict[str, np.ndarray]:
    x = np.linspace(0, 1, rows)
    mean = 2 * np.exp(-0.5 * ((x - 0.5) / 0.1) ** 2) + 0.3
    return {"x": x, "y": np.random.default_rng(rows).normal(mean, 0.1)}


def first(call: Callable[[Any], Any], prepare: Callable[[], Any], repeats: int = REPEATS) -> float:
    """The median time of a call on something newly prepared."""
    times = []
    for _ in range(repeats):
        prepared, began = prepare(), time.perf_counter()
        jax.block_until_ready(call(prepared))
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def run() -> Iterator[Row]:
    data, lengths = simulate(60), list(map(simulate, range(470, 530, 5)))

    def compile_derivatives(model: Callable[..., Any]) -> Any:
        def w(p: Any, data: Any) -> Any:
            return model(data["x"], data["y"], *p).sum()

        with jax.enable_x64():
            derivatives = jax.jit(lambda *a: (w(*a), jax.grad(w)(*a), jax.hessian(w)(*a)))
            return derivatives(np.array(list(START.values())), data)

    def fitted() -> jm.Fit:
        return jm.fit(new_model(), data, START)

    def printed(model: Callable[..., Any]) -> str:
        with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
            return str(jm.fit(model, data, START))

    unit = first(compile_derivatives, lambda: new_model(observed=False))
    for name, call, prepare in [
        ("`fit` with `observe`, and printing it", printed, new_model),
        ("`fit` of a bare density, and printing it", printed, lambda: new_model(observed=False)),
        ("`intervals()`", lambda fit: fit.intervals(), fitted),
        ("A profiled `contour`", lambda fit: fit.contour("height", "width").lines, fitted),
        ("A fit that is not identified", printed, lambda: new_model(ridge=True)),
        ("`refit` with a parameter fixed", lambda fit: fit.refit(fixed={"floor": 0.3}), fitted),
        ("12 refits of lengths near 500", lambda fit: list(map(fit.refit, lengths)), fitted),
    ]:
        seconds = first(call, prepare)
        yield Row(f"First call: {name}", seconds, UNIT, unit, f"{seconds / unit:.2g} units")

    with jax.enable_x64():
        ours, theirs = (
            first(
                lambda both, i=i: both[i](both[2]),
                lambda: inference.gradients(1e-9 * next(_numbers)),
                3,
            )
            for i in (0, 1)
        )
    remark = f"{ours / theirs:.2g} units"
    yield Row("First call: `jit(grad)` through 10⁴ fits", ours, "Optimistix", theirs, remark)
