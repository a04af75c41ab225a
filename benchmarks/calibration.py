"""`python -m benchmarks.calibration`: coverage and false alarms, by simulation.

Each row draws data from a known truth with NumPy, asks jaxmle, and counts. `repeats` scales the
number of data sets, so that a test can run a quick part.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmle as jm
from jaxmle.distributions import Bernoulli, Exponential, Normal, Poisson

CL, ONE_SIGMA, ALPHA = 0.9, math.erf(0.5**0.5), 0.05
X = np.linspace(-1, 1, 40)
POSITIVE = {"s": (0, None)}


class Row(NamedTuple):
    problem: str
    method: str
    nominal: float
    hits: np.ndarray  # for each data set, whether it covered, or raised an alarm

    @property
    def rate(self) -> float:
        return float(np.mean(self.hits))

    @property
    def error(self) -> float:
        """The binomial error of `rate`, if it is the nominal one."""
        return math.sqrt(self.nominal * (1 - self.nominal) / len(self.hits))

    def __str__(self) -> str:
        numbers = f"{self.nominal:.1%} | {self.rate:.1%} | {self.error:.1%} | {len(self.hits):,}"
        return f"| {self.problem} | {self.method} | {numbers} |"


def curve(n: Any, x: Any, a: Any, b: Any) -> Any:
    return jm.observe(n, Poisson(jnp.exp(a + b * x)))


def sample(y: Any, m: Any, s: Any) -> Any:
    return jm.observe(y, Normal(m, s))


def count(n: Any, b: Any, s: Any) -> Any:
    return jm.observe(n, Poisson(s + b))


def measurement(y: Any, s: Any) -> Any:
    return jm.observe(y, Normal(s, 1))


def line(y: Any, x: Any, a: Any, b: Any) -> Any:
    return jm.observe(y, Normal(a + b * x, 1))


def bare_line(y: Any, x: Any, a: Any, b: Any) -> Any:
    return norm.logpdf(y, a + b * x)


def covers(ends: Any, truth: float) -> np.ndarray:
    return (ends[0] <= truth) & (truth <= ends[1])


def within_error(value: Any, error: Any, truth: float) -> np.ndarray:
    return np.abs(value - truth) <= error


def for_each(ask: Callable[[int], Any], counts: np.ndarray) -> np.ndarray:
    """The answers for each of many counts, of which few are distinct."""
    return np.array(list(map(functools.cache(ask), counts.tolist()))).T


def warns(call: Callable[[], object]) -> bool:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        call()
    return any(issubclass(warning.category, jm.FitWarning) for warning in seen)


def curves(rng: np.random.Generator, mean: float, repeats: int, **options: Any) -> jm.Fit:
    data = {"n": jm.each(rng.poisson(mean * np.exp(0.5 * X), (repeats, len(X)))), "x": X}
    fits = jm.fit_batch(curve, data, {"a": math.log(mean), "b": 0}, **options)
    return fits[fits.ok]


def ordinary(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    name, fits = "Poisson regression, 40 bins of 20", curves(rng, 20, repeats)
    yield Row(name, "error", ONE_SIGMA, within_error(fits.values["b"], fits.errors["b"], 0.5))
    yield Row(name, "`interval`", CL, covers(fits.interval("b", cl=CL), 0.5))

    def at_two(a: Any, b: Any) -> Any:
        return jnp.exp(a + 2 * b)

    derived = fits.propagate(at_two)
    yield Row(name, "`propagate`", ONE_SIGMA, within_error(derived.value, derived.error, 20 * np.e))
    ends = fits[: repeats // 4].interval(at_two, cl=CL)
    yield Row(name, "`interval` of a function", CL, covers(ends, 20 * np.e))


def small(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    name, y = "Mean of 5 normal values, σ fitted", rng.normal(size=(repeats, 5))
    fits = jm.fit_batch(sample, {"y": jm.each(y)}, {"m": 0, "s": 1})
    yield Row(name, "error", ONE_SIGMA, within_error(fits.values["m"], fits.errors["m"], 0))
    yield Row(name, "`interval`", CL, covers(fits.interval("m", cl=CL), 0))
    # In units of the error, the calibrated interval is the same for all data.
    ends = fits[0].interval("m", cl=CL, calibrate=10_000)
    pulls = np.subtract(ends, fits.values["m"][0]) / fits.errors["m"][0]
    yield Row(
        name, "`calibrate`", CL, covers(fits.values["m"] + np.outer(pulls, fits.errors["m"]), 0)
    )


def low_counts(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    name, fits = "Poisson regression, 40 bins of 0.3", curves(rng, 0.3, repeats)
    yield Row(name, "`interval`", CL, covers(fits.interval("b", cl=CL), 0.5))
    for s, b in [(1.5, 0), (2, 3)]:
        name, n = f"One count: signal {s:g}, background {b:g}", rng.poisson(s + b, repeats)

        def fit(n: int, b: float = b) -> jm.Fit:
            return jm.fit(count, {"n": n, "b": b}, {"s": 1}, bounds=POSITIVE)

        plain = covers(for_each(lambda n: fit(n).interval("s", cl=CL), n), s)
        warned = for_each(lambda n: warns(lambda: fit(n).interval("s", cl=CL)), n)
        yield Row(name, "`interval`", CL, plain)
        yield Row(name, "`interval` covers or warns", CL, plain | warned)
        ends = for_each(lambda n: fit(n).interval("s", cl=CL, calibrate=5000), n)
        yield Row(name, "`calibrate`", CL, covers(ends, s))


def bounded(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    name, y = "Normal mean, 0.5σ above its bound", rng.normal(0.5, 1, repeats)
    fits = jm.fit_batch(measurement, {"y": jm.each(y)}, {"s": 1}, bounds=POSITIVE)
    yield Row(name, "`interval`", CL, covers(fits.interval("s", cl=CL), 0.5))
    # The ends are interpolated between those for a grid of measurements.
    grid, one = np.arange(-2.5, 3.1, 0.5), fits[0]
    table = [one.refit({"y": value}).interval("s", cl=CL, calibrate=4000) for value in grid]
    ends = [np.interp(y, grid, column) for column in np.transpose(table)]
    yield Row(name, "`calibrate`", CL, covers(ends, 0.5))


def limits(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    for s, b, toys in [(40, 100, None), (5, 0.5, 2000)]:

        def limit(n: int, b: float = b, toys: int | None = toys) -> float:
            fit = jm.fit(count, {"n": n, "b": b}, {"s": 1}, bounds=POSITIVE)
            return fit.upper_limit("s", toys=toys).observed

        name, method = f"One count: signal {s:g}, background {b:g}", " from toys" * bool(toys)
        found = for_each(limit, rng.poisson(s + b, repeats))
        yield Row(name, f"`upper_limit`{method}", 0.95, found >= s)


def robust(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    fits = curves(rng, 20, repeats, covariance="fisher")
    hits = within_error(fits.values["b"], fits.errors["b"], 0.5)
    yield Row("Poisson regression, 40 bins of 20", "Fisher's error", ONE_SIGMA, hits)

    x, start = np.linspace(-1, 1, 200), {"a": 0, "b": 0}
    name, y = "Line, 200 rows of unequal, unmodelled σ", rng.normal(0, 3 * abs(x), (repeats, 200))
    for kind in ("hessian", "sandwich"):
        fits = jm.fit_batch(bare_line, {"y": jm.each(y), "x": x}, start, covariance=kind)
        yield Row(
            name, f"{kind} error", ONE_SIGMA, within_error(fits.values["b"], fits.errors["b"], 0)
        )
    some = fits[: repeats // 20]
    errors = np.sqrt([fit.bootstrap(200, seed=i).variance["b"] for i, fit in enumerate(some)])
    yield Row(name, "`bootstrap`", ONE_SIGMA, within_error(some.values["b"], errors, 0))

    name, labels = "Line, 50 clusters of 4 rows", np.arange(200) // 4
    y = rng.normal(size=(repeats, 50))[:, labels] + rng.normal(0, 0.5, (repeats, 200))
    fits = jm.fit_batch(bare_line, {"y": jm.each(y), "x": x}, start, clusters=labels)
    yield Row(name, "`clusters`", ONE_SIGMA, within_error(fits.values["b"], fits.errors["b"], 0))


def tests_by_sums(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    data = {"y": jm.each(rng.normal(size=(repeats, len(X)))), "x": X}
    batches = {"Line with known errors": jm.fit_batch(line, data, {"a": 0, "b": 0})}
    batches |= {f"40 bins of {mean:g}": curves(rng, mean, repeats) for mean in (200, 2)}
    for name, fits in batches.items():
        yield Row(name, "`goodness_of_fit`", ALPHA, fits.goodness_of_fit().pvalue < ALPHA)


def tests_by_toys(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    repeats //= 8
    hits = rng.random((repeats, len(X))) < 1 / (1 + np.exp(-X))
    batches = {
        "40 bins of 0.3": curves(rng, 0.3, repeats),
        "Logistic regression, 40 trials": jm.fit_batch(
            lambda y, a, b: jm.observe(y, Bernoulli(logits=a + b * X)),
            {"y": jm.each(hits)},
            {"a": 0, "b": 0},
        ),
        "20 unbinned lifetimes": jm.fit_batch(
            lambda t, s: jm.observe(t, Exponential(s)),
            {"t": jm.each(rng.exponential(size=(repeats, 20)))},
            {"s": 1},
        ),
    }
    for name, fits in batches.items():
        yield Row(name, "`goodness_of_fit`", ALPHA, fits[fits.ok].goodness_of_fit().pvalue < ALPHA)


def alarms(rng: np.random.Generator, repeats: int) -> Iterator[Row]:
    start = {"a": 0, "b": 0}
    for mean in (20, 0.3):
        data = [{"n": n, "x": X} for n in rng.poisson(mean, (repeats // 4, len(X)))]
        found = [warns(functools.partial(jm.fit, curve, own, start)) for own in data]
        yield Row(f"40 bins of {mean:g}", "any warning of `fit`", 0.0011, np.array(found))
    data = [{"y": y, "x": X} for y in rng.normal(size=(repeats // 10, len(X)))]
    found = ["mismatch" in str(jm.fit(bare_line, own, start)) for own in data]
    yield Row("Line as a bare log-density", "remark on the scores", 0, np.array(found))
    for name, bounds in [("Slope of a line", None), ("Slope on its bound", {"b": (0, None)})]:
        fits = [jm.fit(line, own, {"a": 0, "b": 1}, bounds=bounds) for own in data]
        tests = [jm.likelihood_ratio(fit.refit(fixed={"b": 0}), fit) for fit in fits]
        yield Row(name, "`likelihood_ratio`", ALPHA, np.array([t.pvalue for t in tests]) < ALPHA)


TABLES = {
    "Coverage": [ordinary, small, low_counts, bounded, limits, robust],
    "False alarms": [tests_by_sums, tests_by_toys, alarms],
}


def main(repeats: int = 4000) -> None:
    warnings.simplefilter("ignore", jm.FitWarning)
    print(f"JAX {jax.__version__}")
    for title, parts in TABLES.items():
        print(f"\n| Problem | Method | Nominal | {title} | ± | Data sets |\n{'|---' * 6}|")
        for part in parts:
            for row in part(np.random.default_rng(0), repeats):
                print(row, flush=True)


if __name__ == "__main__":
    main()
