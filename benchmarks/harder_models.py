"""More bare densities, which look values up, loop, join their rows or call special functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import scipy.stats
from jax import lax
from jax.scipy import special, stats
from jax.scipy.stats import norm

from benchmarks.models import Model


def harder_models(rows: int) -> dict[str, Model]:
    rng, found = np.random.default_rng(1), {}
    x, (z, noise) = rng.uniform(0, 10, rows), rng.normal(size=(2, rows))

    def curve(name: str, f: Callable[..., Any], truth: list[float], start: list[float]) -> None:
        with jax.enable_x64():
            y = np.asarray(f(x, jnp.array(truth))) + noise
        found[name] = Model(lambda x, y, p: norm.logpdf(y, f(x, p)), {"x": x, "y": y}, start)

    def orbit(x: Any, p: Any) -> Any:
        angle = lax.fori_loop(0, 20, lambda _, angle: x + p[2] + p[1] * jnp.sin(angle), x)
        return p[0] * jnp.cos(angle)

    def converged_orbit(x: Any, p: Any) -> Any:
        def anomaly(mean: Any) -> Any:
            def miss(angle: Any) -> Any:
                return angle - p[1] * jnp.sin(angle) - mean

            def newton(angle: Any) -> Any:
                return angle - miss(angle) / (1 - p[1] * jnp.cos(angle))

            return lax.while_loop(lambda angle: abs(miss(angle)) > 1e-12, newton, mean)

        return p[0] * jnp.cos(jax.vmap(anomaly)(x + p[2]))

    def diffusion(x: Any, p: Any) -> Any:
        root = jnp.sqrt(1j * x * p[2])
        return jnp.abs(p[0] + p[1] * jnp.tanh(root) / root)

    def voigt(x: Any, p: Any) -> Any:
        return p[0] * special.wofz((x - p[1] + 1j * p[3]) / (p[2] * np.sqrt(2))).real

    def two_runs(x: Any, p: Any) -> Any:
        first, second = jnp.exp(-x[: rows // 2] / p[2]), jnp.exp(-x[rows // 2 :] / p[2])
        return jnp.concatenate([p[0] * first, p[1] * second])

    def normalised(x: Any, p: Any) -> Any:
        shape = jnp.exp(-x / p[1]) + p[2]
        return p[0] * rows * shape / shape.sum()

    knots, grid = np.linspace(0, 10, 8), np.linspace(-5, 15, 500)
    shape = scipy.stats.norm.pdf(grid, 5)
    curve("knots by `interp`", lambda x, p: jnp.interp(x, knots, p), [*np.sin(knots)], [0] * 8)
    curve(
        "a shifted template by `interp`",
        lambda x, p: p[0] * jnp.interp(x - p[1], grid, shape),
        [8, 0.4],
        [5, 0.2],
    )
    curve("Kepler's equation by `fori_loop`", orbit, [3, 0.3, 0.2], [2, 0.2, 0])
    curve("Kepler's equation by `while_loop`", converged_orbit, [3, 0.3, 0.2], [2, 0.2, 0])
    curve("a finite Warburg impedance", diffusion, [1, 20, 0.7], [0.5, 15, 1])
    curve("Voigt by `wofz`", voigt, [100, 5, 0.5, 0.3], [80, 4.8, 0.6, 0.4])
    curve("a shape over its sum", normalised, [3, 2, 0.2], [2, 1, 0.1])
    curve("two runs by `concatenate`", two_runs, [3, 5, 2], [1, 1, 1])
    curve(
        "a hinge by `relu`",
        lambda x, p: p[0] + p[1] * jax.nn.relu(x - p[2]) ** 2,
        [1, 0.5, 5],
        [0, 1, 4],
    )

    def ordinal(z: Any, grade: Any, p: Any) -> Any:
        cuts = jnp.concatenate([jnp.array([-1e3]), p[1:], jnp.array([1e3])])
        below, above = (jax.nn.sigmoid(cuts[k] - p[0] * z) for k in (grade, grade + 1))
        return jnp.log(above - below)

    def choice(z: Any, chosen: Any, p: Any) -> Any:
        utility = jnp.column_stack([0 * z, p[:2] + p[2:] * z[:, None]])
        return jnp.log(jax.nn.softmax(utility)[jnp.arange(rows), chosen])

    def truncated(y: Any, p: Any) -> Any:
        return stats.truncnorm.logpdf(y, -p[0] / p[1], (3 - p[0]) / p[1], *p)

    def garch(y: Any, p: Any) -> Any:
        variance = lax.scan(lambda v, y: (p[0] + p[1] * y**2 + p[2] * v, v), 1.0, y)[1]
        return norm.logpdf(y, 0, jnp.sqrt(variance))

    def kalman(y: Any, p: Any) -> Any:
        def update(state: Any, y: Any) -> Any:
            mean, variance = p[0] * state[0], p[0] ** 2 * state[1] + p[1] ** 2
            gain = variance / (total := variance + p[2] ** 2)
            state = mean + gain * (y - mean), (1 - gain) * variance
            return state, norm.logpdf(y, mean, jnp.sqrt(total))

        return lax.scan(update, (0.0, 1.0), y)[1]

    def hidden_markov(y: Any, p: Any) -> Any:
        moves = jnp.array([[1 - p[0], p[0]], [p[1], 1 - p[1]]])

        def forward(chances: Any, densities: Any) -> Any:
            joint = chances @ moves * densities
            return joint / joint.sum(), joint.sum()

        return jnp.log(lax.scan(forward, jnp.full(2, 0.5), norm.pdf(y[:, None], p[2:4], p[4]))[1])

    def lognormal_counts(n: Any, p: Any) -> Any:
        nodes, weights = np.polynomial.hermite_e.hermegauss(20)
        return jnp.log(stats.poisson.pmf(n[:, None], jnp.exp(p[0] + p[1] * nodes)) @ weights)

    def bivariate(pairs: Any, p: Any) -> Any:
        covariance, offsets = jnp.array([[p[2], p[3]], [p[3], p[4]]]), (pairs - p[:2]).T
        squares = (offsets * jnp.linalg.solve(covariance, offsets)).sum(0)
        return -0.5 * (squares + jnp.linalg.slogdet(covariance)[1])

    def squares(x: Any, y: Any, p: Any) -> Any:
        residuals = y - p[0] * jnp.exp(-x / p[1])
        return -0.5 * residuals @ residuals / p[2] ** 2 - rows * jnp.log(p[2])

    def concentrated(x: Any, y: Any, p: Any) -> Any:
        return -rows / 2 * jnp.log(jnp.mean((y - p[0] * jnp.exp(-x / p[1])) ** 2))

    def box_cox(y: Any, p: Any) -> Any:
        return (p[0] - 1) * jnp.log(y).sum() - rows / 2 * jnp.log(jnp.var((y ** p[0] - 1) / p[0]))

    def by_simulation(x: Any, flat: Any, p: Any) -> Any:
        data, simulated = (1 + p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) for t in (x, flat))
        return jnp.log(data / simulated.mean())

    def cox(pairs: Any, p: Any) -> Any:
        return pairs @ p - jnp.log(jnp.cumsum(jnp.exp(pairs @ p)))

    def von_mises(angle: Any, p: Any) -> Any:
        return p[1] * jnp.cos(angle - p[0]) - jnp.log(special.i0(p[1]))

    def levels(group: Any, x: Any, y: Any, p: Any) -> Any:
        return norm.logpdf(y, p[group] * jnp.exp(-x / p[-1]))

    def contests(pair: Any, outcome: Any, p: Any) -> Any:
        strength = jnp.append(p, 0)
        return jax.nn.log_sigmoid(outcome * (strength[pair[:, 0]] - strength[pair[:, 1]]))

    def choice_sets(pairs: Any, taken: Any, p: Any) -> Any:
        return (taken * jax.nn.log_softmax((pairs @ p).reshape(-1, 5))).sum(axis=1)

    returns, variance = z.copy(), 1.0
    for i in range(rows):
        returns[i] *= np.sqrt(variance)
        variance = 0.1 + 0.1 * returns[i] ** 2 + 0.8 * variance
    grade = np.digitize(z + rng.logistic(size=rows), [-1, 0, 1.5])
    chosen = np.argmax(z[:, None] * [0, 1, -0.5] + rng.gumbel(size=(rows, 3)), axis=1)
    inside = scipy.stats.truncnorm.rvs(-1, 2, loc=1, size=rows, random_state=rng)
    pairs = np.column_stack([1 + z, z / 2 + noise])
    by_time = np.argsort(-rng.exponential(np.exp(pairs @ [-0.5, 0.3])))
    hidden = scipy.signal.lfilter([1], [1, -0.8], z) + noise
    decay = {"x": x, "y": 3 * np.exp(-x / 2) + 0.3 * noise}
    events = {"x": np.where(rng.random(rows) < 0.3, 5 + z / 2, x), "flat": rng.uniform(0, 10, rows)}
    regimes = 2 * (np.cumsum(rng.random(rows) < 0.05) % 2) + z
    counts = rng.poisson(np.exp(1 + z / 2)).astype(float)
    group, pair, skill = rng.integers(0, 30, rows), rng.integers(0, 20, (rows, 2)), z[:20]
    grouped = {"group": group, "x": x, "y": (6 + z[:30])[group] * np.exp(-x / 3) + noise}
    played = {"pair": pair, "outcome": np.sign(skill[pair] @ [1, -1] + rng.logistic(size=rows))}
    utility = (pairs @ [1, -0.5] + rng.gumbel(size=rows)).reshape(-1, 5)
    sets = {"pairs": pairs, "taken": np.eye(5)[utility.argmax(axis=1)]}
    return found | {
        "a height for each of 30 groups": Model(levels, grouped, [5] * 30 + [2]),
        "contests of 20 players": Model(contests, played, [0] * 19),
        "choice sets by `reshape`": Model(choice_sets, sets, [0, 0]),
        "two hidden states": Model(hidden_markov, {"y": regimes}, [0.1, 0.1, -0.2, 1.8, 1.1]),
        "a Poisson mixed over 20 nodes": Model(lognormal_counts, {"n": counts}, [0.8, 0.4]),
        "a peak normalised by Monte Carlo": Model(by_simulation, events, [2, 4.5, 1]),
        "Box-Cox": Model(box_cox, {"y": (3 + 0.4 * z) ** 2}, [1]),
        "`stats.norm`": Model(lambda y, p: norm.logpdf(y, *p), {"y": 1 + 2 * z}, [0, 1]),
        "Kalman filter by `scan`": Model(kalman, {"y": hidden}, [0.5, 0.7, 0.7]),
        "a normal by `linalg.solve`": Model(bivariate, {"pairs": pairs}, [0, 0, 1, 0, 1]),
        "squares by `@`": Model(squares, decay, [1, 1, 1]),
        "the logarithm of a mean square": Model(concentrated, decay, [1, 1]),
        "Cox regression by `cumsum`": Model(cox, {"pairs": pairs[by_time]}, [0, 0]),
        "von Mises": Model(von_mises, {"angle": rng.vonmises(0.5, 2, rows)}, [0, 1]),
        "ordinal regression": Model(ordinal, {"z": z, "grade": grade}, [0.5, -0.5, 0.2, 1]),
        "choices by `softmax`": Model(choice, {"z": z, "chosen": chosen}, [0] * 4),
        "`stats.truncnorm`": Model(truncated, {"y": inside}, [1.3, 1.3]),
        "GARCH by `scan`": Model(garch, {"y": returns}, [0.2, 0.2, 0.6]),
    }
