"""Models from textbooks and tutorials, as bare densities, written in many different ways.

Each has its true values, a start such as a user would guess, and a way to simulate its data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from jax.scipy.stats import norm

Data = dict[str, np.ndarray]


class Model(NamedTuple):
    density: Callable[..., Any]  # of the data by name, and the vector `p`
    data: Data
    start: list[float]


def collection(rows: int) -> dict[str, Model]:
    rng, found = np.random.default_rng(0), {}
    x, z, noise = np.linspace(0.05, 10, rows), rng.normal(size=rows), rng.normal(size=rows)
    table = np.column_stack([np.ones(rows), rng.normal(size=(rows, 3))])
    eta, group = table @ [0.8, 0.4, -0.3, 0.2], rng.integers(4, size=rows)

    def add(name: str, start: list[float], density: Callable[..., Any], **data: np.ndarray) -> None:
        found[name] = Model(density, data, start)

    def curve(name: str, f: Callable[..., Any], truth: list[float], start: list[float]) -> None:
        with jax.enable_x64():
            y = np.asarray(f(x, jnp.array(truth))) + 0.1 * noise
        add(name, start, lambda x, y, p: -0.5 * ((y - f(x, p)) / 0.1) ** 2, x=x, y=y)

    decays = -4 * np.log1p(rng.random(rows) * np.expm1(-2.5))
    events = np.where(rng.random(rows) < 0.2, 5 + 0.5 * z, decays)

    def shapes(x: Any, mass: Any, width: Any, slope: Any) -> tuple[Any, Any]:
        inside = norm.cdf(10, mass, width) - norm.cdf(0, mass, width)
        falling = jnp.exp(-x / slope) / (slope * -jnp.expm1(-10 / slope))
        return norm.pdf(x, mass, width) / inside, falling

    def peak(x: Any, p: Any) -> Any:
        signal, background = shapes(x, *p[1:])
        return jnp.log(p[0] * signal + (1 - p[0]) * background)

    def extended(x: Any, p: Any) -> Any:
        signal, background = shapes(x, *p[2:])
        return jnp.sum(jnp.log(p[0] * signal + p[1] * background)) - (p[0] + p[1])

    def by_quadrature(x: Any, p: Any) -> Any:
        def shape(x: Any) -> Any:
            return jnp.exp(-x / p[3]) + p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2)

        grid = jnp.linspace(0, 10, 501)
        return jnp.log(shape(x) / jnp.trapezoid(shape(grid), grid))

    add("peak normalised by `norm.cdf`", [0.3, 4.8, 0.6, 3], peak, x=events)
    add("extended peak, summed", [0.3 * rows, 0.6 * rows, 4.8, 0.6, 3], extended, x=events)
    add("peak normalised by quadrature", [1, 4.8, 0.6, 3], by_quadrature, x=events)

    def mixture(x: Any, p: Any) -> Any:
        shares = jax.nn.log_softmax(jnp.append(p[:2], 0))
        return special.logsumexp(shares + norm.logpdf(x[:, None], p[2:5], p[5:]), axis=1)

    def two_normals(x: Any, p: Any) -> Any:
        first, second = norm.logpdf(x, p[1], p[2]), norm.logpdf(x, p[3], p[4])
        return jnp.logaddexp(jnp.log(p[0]) + first, jnp.log1p(-p[0]) + second)

    three = np.choose(group % 3, [z - 4, 0.7 * z, 1.2 * z + 5])
    add("three normals by `logsumexp`", [0, 0, -3, 0.5, 4, 1, 1, 1], mixture, x=three)
    two = np.where(group == 0, z - 2, 0.7 * z + 2)
    add("two normals by `logaddexp`", [0.5, -1, 1, 1, 1], two_normals, x=two)

    def negative_binomial(table: Any, y: Any, p: Any) -> Any:
        return stats.nbinom.logpmf(y, p[4], p[4] / (p[4] + jnp.exp(table @ p[:4])))

    def probit(table: Any, y: Any, p: Any) -> Any:
        return norm.logcdf((2 * y - 1) * (table @ p))

    def logistic(table: Any, y: Any, p: Any) -> Any:
        return y * (table @ p) - jax.nn.softplus(table @ p)

    def softmax(z: Any, label: Any, p: Any) -> Any:
        scores = jnp.append(0, p[:3]) + z[:, None] * jnp.append(0, p[3:])
        return jnp.take_along_axis(jax.nn.log_softmax(scores), label[:, None], 1)[:, 0]

    def by_group(group: Any, y: Any, p: Any) -> Any:
        return stats.poisson.logpmf(y, p[group])

    counts, hits = rng.negative_binomial(3, 3 / (3 + np.exp(eta))), 1.0 * (eta + noise > 0)
    add("regression with `nbinom`", [0, 0, 0, 0, 1], negative_binomial, table=table, y=counts)
    add("probit regression", [0, 0, 0, 0], probit, table=table, y=hits)
    add("logistic regression", [0, 0, 0, 0], logistic, table=table, y=hits)
    labels = np.argmax(z[:, None] * [0, 0.5, 1, -1] + rng.gumbel(size=(rows, 4)), axis=1)
    add("multinomial regression", [0] * 6, softmax, z=z, label=labels)
    add("Poisson rates by group", [1] * 4, by_group, group=group, y=rng.poisson(1.5 + group))

    def weibull(t: Any, seen: Any, p: Any) -> Any:
        return seen * jnp.log(p[0] / p[1] * (t / p[1]) ** (p[0] - 1)) - (t / p[1]) ** p[0]

    def bivariate(x: Any, p: Any) -> Any:
        return stats.multivariate_normal.logpdf(x, p[:2], jnp.array([[p[2], p[3]], [p[3], p[4]]]))

    def autoregression(x: Any, p: Any) -> Any:
        return norm.logpdf(x[1:], p[0] + p[1] * x[:-1], p[2])

    heavy, lives = 1 + 2 * rng.standard_t(4, rows), 3 * rng.weibull(1.7, rows)
    add("`stats.t`", [8, 0, 1], lambda x, p: stats.t.logpdf(x, *p), x=heavy)
    add("`stats.cauchy`", [0, 1], lambda x, p: stats.cauchy.logpdf(x, *p), x=heavy)
    add("`stats.gamma`", [1, 1], lambda x, p: stats.gamma.logpdf(x, p[0], scale=p[1]), x=lives)
    add("`stats.beta`", [1, 1], lambda x, p: stats.beta.logpdf(x, *p), x=rng.beta(2, 5, rows))
    add("censored Weibull", [1, 1], weibull, t=np.minimum(lives, 4), seen=1.0 * (lives < 4))
    pairs = np.column_stack([1 + z, 0.5 * z + noise])
    add("`multivariate_normal`", [0, 0, 1, 0, 1], bivariate, x=pairs)
    add(
        "a normal for each column", [0, 0, 1, 1], lambda x, p: norm.logpdf(x, p[:2], p[2:]), x=pairs
    )
    add("autoregression", [0, 0, 1], autoregression, x=1 + np.convolve(z, [1, 0.5], "same"))

    def impedance(w: Any, p: Any) -> Any:
        return p[0] + p[1] / (1 + 1j * w * p[2])

    def response(w: Any, y: Any, p: Any) -> Any:
        return -0.5 * jnp.abs((y - impedance(w, p)) / 0.1) ** 2

    y = impedance(x, [1, 4, 0.7]) + 0.1 * (z + 1j * noise)
    add("complex response", [0.5, 3, 1], response, w=x, y=y)

    def peaks(x: Any, p: Any) -> Any:
        return (p[:3] * jnp.exp(-0.5 * ((x[:, None] - p[3:6]) / p[6:]) ** 2)).sum(1)

    def oscillation(x: Any, p: Any) -> Any:
        return p[0] * jnp.exp(-x / p[1]) * jnp.sin(p[2] * x + p[3])

    truth, guess = [2, 3, 1.5, 2, 5, 8, 0.4, 0.6, 0.5], [1, 2, 1, 2.2, 4.8, 8.2, 0.5, 0.5, 0.5]
    curve("three peaks as arrays", peaks, truth, guess)
    curve(
        "`arctan`",
        lambda x, p: p[0] * jnp.arctan((x - p[1]) / p[2]) + p[3],
        [2, 5, 0.7, 1],
        [1, 4, 1, 0],
    )
    curve("`polyval`", lambda x, p: jnp.polyval(p, x), [0.01, -0.2, 1, 2], [0, 0, 0, 1])
    curve(
        "`sinc`", lambda x, p: p[0] * jnp.sinc((x - p[1]) / p[2]) ** 2, [3, 5, 1.5], [2, 4.8, 1.2]
    )
    curve("damped oscillation", oscillation, [2, 4, 3, 0.5], [1, 3, 2.9, 0.2])
    curve(
        "Hill's equation",
        lambda x, p: p[0] * x ** p[1] / (p[2] ** p[1] + x ** p[1]),
        [3, 2.2, 4],
        [2, 1, 3],
    )
    curve(
        "two decays by `@`",
        lambda x, p: jnp.exp(-jnp.outer(x, p[:2])) @ p[2:],
        [2, 0.3, 3, 2],
        [1, 0.2, 1, 1],
    )
    curve(
        "an edge by `erf`",
        lambda x, p: p[0] * special.erf((x - p[1]) / p[2]),
        [2, 5, 0.7],
        [1, 4, 1],
    )
    return found
