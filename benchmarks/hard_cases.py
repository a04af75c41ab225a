"""Ordinary inputs on which fitters go wrong, each with its right answer if it has one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats


class Case(NamedTuple):
    model: Callable[[Any], Any]  # log-densities, from one vector `p`
    start: list[float]
    answer: tuple[float, float] | None = (
        None  # the first parameter's value and error; None if it has no error
    )
    bounds: tuple[Any, Any] = (-np.inf, np.inf)

    def verdict(self, found: tuple[Any, Any, bool] | None) -> str:
        if found is None or not found[2] or np.isnan(found[1][0]):
            return "says so" if self.answer is None else "fails, and says so"
        if self.answer is None:
            return "**gives an error bar**"
        value, error = self.answer
        if abs(found[0][0] - value) > 0.1 * error:
            return "**wrong value**"
        return "right" if abs(found[1][0] / error - 1) < 0.1 else "**wrong error**"


def cases() -> dict[str, Case]:
    rng, t, normal = np.random.default_rng(0), np.arange(101.0), stats.norm.logpdf
    y, z = rng.normal(3 + 0.25 * t, 0.5), rng.normal(size=50)
    weibull, pair = 5 + 2 * rng.weibull(0.6, 60), np.concatenate([z + 6, -z - 6])
    slope = (np.polyfit(t, y, 1)[0], 0.5 / np.sqrt(101 * t.var()))
    centred = z - z.mean()
    root = 50**-0.5

    def mixture(x: Any, share: float, *parts: Any) -> Any:
        return jnp.logaddexp(
            np.log(share) + normal(x, *parts[:2]), np.log1p(-share) + normal(x, *parts[2:])
        )

    def threshold(p: Any) -> Any:
        u = (weibull - p[0]) / p[2]
        return jnp.log(p[1] / p[2]) + (p[1] - 1) * jnp.log(u) - u ** p[1]

    return {
        "Line against Unix time": Case(
            lambda p: normal(y, p[0] * (1.7e9 + t) + p[1], 0.5), [0, 0], slope
        ),
        "A slope of 2.5e11": Case(
            lambda p: normal(y, p[0] * 1e-12 * t + p[1], 0.5),
            [1e11, 0],
            tuple(np.multiply(slope, 1e12)),
        ),
        "Start on a saddle": Case(
            lambda p: mixture(pair, 0.5, p[1], p[0], p[2], p[0]),
            [6, 0, 0],
            (z.std(), z.std() / 200**0.5),
        ),
        "Best value exactly 0": Case(lambda p: normal(centred, p[0]), [1], (0, root)),
        "Poisson mean 0 with count 0": Case(
            lambda p: stats.poisson.logpmf(np.array([0, 3, 5]), p[0] * t[:3]),
            [1],
            (8 / 3, 8**0.5 / 3),
        ),
        "Maximum close to a bound": Case(
            lambda p: normal(centred + 1e-3, p[0]), [1], (1e-3, root), (0, np.inf)
        ),
        "NaN on the way": Case(lambda p: jnp.log(p[0]) - p[0] * t[1:4], [100], (0.5, 0.5 / 3**0.5)),
        "Maximum on a bound": Case(lambda p: normal(centred - 0.3, p[0]), [1], None, (0, np.inf)),
        "Only a·b matters": Case(lambda p: normal(y, p[0] * p[1] * t + p[2], 0.5), [1, 2, 0]),
        "Perfect separation": Case(
            lambda p: -jnp.logaddexp(0, -np.sign(z) * (p[0] * z + p[1])), [0, 0]
        ),
        "A mixture's σ collapses": Case(
            lambda p: mixture(np.append(z, 7), 0.9, 0, 1, p[1], p[0]), [0.5, 6.8]
        ),
        "Weibull threshold, shape below 1": Case(threshold, [4, 1, 2]),
        "Kink: Laplace location": Case(lambda p: stats.laplace.logpdf(z[1:], p[0]), [1]),
        "Edge: uniform end": Case(lambda p: stats.uniform.logpdf(np.abs(z), 0, p[0]), [10]),
    }
