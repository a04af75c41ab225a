"""Latent variables and shared parameters: first calls with their errors, beside R's packages."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal

import jaxmle as jm
from benchmarks.timing import Row, agree
from jaxmle.distributions import Normal, Poisson

Problem = tuple[Any, dict[str, np.ndarray], dict[str, Any], list[str]]

# Each script reads `d`, and prints its seconds and its W.
GLMMTMB = """library(glmmTMB)
seconds <- system.time(fit <- glmmTMB({formula}, data = d, family = {family}))[["elapsed"]]
cat(seconds, format(as.numeric(logLik(fit)), digits = 15))"""
TMB = """library(TMB)
writeLines('#include <TMB.hpp>
template<class Type> Type objective_function<Type>::operator() () {
  DATA_VECTOR(y); PARAMETER(mu); PARAMETER(log_sigma); PARAMETER(z); PARAMETER_VECTOR(u);
  Type sigma = exp(log_sigma), phi = tanh(z);
  Type w = dnorm(u(0), Type(0), sigma / sqrt(1 - phi * phi), true);
  for (int t = 1; t < u.size(); t++) w += dnorm(u(t), phi * u(t - 1), sigma, true);
  for (int t = 0; t < u.size(); t++) w += dpois(y(t), exp(mu + u(t)), true);
  return -w;
}', "series.cpp")
invisible(compile("series.cpp")); dyn.load(dynlib("series"))
seconds <- system.time({
  start <- list(mu = 0, log_sigma = 0, z = 0, u = numeric(nrow(d)))
  f <- MakeADFun(list(y = d$y), start, random = "u", DLL = "series", silent = TRUE)
  fit <- nlminb(f$par, f$fn, f$gr); errors <- sdreport(f)
})[["elapsed"]]
cat("", seconds, format(-fit$objective, digits = 15))"""


def grouped(groups: int = 10**5) -> Problem:
    def model(y: Any, x: Any, g: Any, a: Any, b: Any, sd: Any, u: Any) -> Any:
        rate = jnp.exp(a + b * x + u[g])
        return {"y": jm.observe(y, Poisson(rate)), "u": jm.observe(u, Normal(0, sd))}

    rng, g = np.random.default_rng(0), np.arange(groups).repeat(10)
    x = rng.normal(size=len(g))
    y = rng.poisson(np.exp(0.5 + 0.3 * x + rng.normal(0, 0.7, groups)[g]))
    return model, {"y": y, "x": x, "g": g}, {"a": 0, "b": 0, "sd": 1, "u": np.zeros(groups)}, ["u"]


def serial(steps: int = 10**5) -> Problem:
    def model(y: Any, mu: Any, sigma: Any, phi: Any, u: Any) -> Any:
        return {
            "y": jm.observe(y, Poisson(jnp.exp(mu + u))),
            "first": jm.observe(u[0], Normal(0, sigma / jnp.sqrt(1 - phi**2))),
            "rest": jm.observe(u[1:], Normal(phi * u[:-1], sigma)),
        }

    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(1 + signal.lfilter([0.3], [1, -0.8], rng.normal(size=steps))))
    return model, {"y": y}, {"mu": 0, "sigma": 1, "phi": 0, "u": np.zeros(steps)}, ["u"]


def crossed(rows: int = 70_000, sizes: tuple[int, int] = (3000, 1100)) -> Problem:
    def model(y: Any, g: Any, h: Any, a: Any, su: Any, sv: Any, sigma: Any, u: Any, v: Any) -> Any:
        return {
            "y": jm.observe(y, Normal(a + u[g] + v[h], sigma)),
            "u": jm.observe(u, Normal(0, su)),
            "v": jm.observe(v, Normal(0, sv)),
        }

    rng = np.random.default_rng(0)
    g, h = (rng.integers(size, size=rows) for size in sizes)
    y = rng.normal(3 + rng.normal(0, 0.3, sizes[0])[g] + rng.normal(0, 0.5, sizes[1])[h], 1.2)
    start = {"a": 0, "su": 1, "sv": 1, "sigma": 1, "u": np.zeros(sizes[0]), "v": np.zeros(sizes[1])}
    return model, {"y": y, "g": g, "h": h}, start, ["u", "v"]


def timed(problem: Problem, nodes: int | None) -> tuple[float, jm.Fit]:
    model, data, start, latent = problem
    began = time.perf_counter()
    fit = jm.fit(model, data, start, latent=latent, nodes=nodes)
    if not fit.ok:
        raise AssertionError(str(fit))
    return time.perf_counter() - began, fit


def in_r(package: str, script: str, data: dict[str, np.ndarray]) -> tuple[float, float] | None:
    """The peer's seconds and W, or None if it is not installed."""
    if not shutil.which("Rscript"):
        return None
    if subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode:
        return None
    with tempfile.TemporaryDirectory() as folder:
        table, header = np.column_stack(list(data.values())), ",".join(data)
        np.savetxt(Path(folder, "d.csv"), table, delimiter=",", header=header, comments="")
        Path(folder, "fit.R").write_text(f'd <- read.csv("d.csv")\n{script}\n')
        done = subprocess.run(["Rscript", "fit.R"], cwd=folder, capture_output=True, check=True)
    seconds, loglik = map(float, done.stdout.split()[-2:])
    return seconds, loglik


def beside(workload: str, problem: Problem, package: str, script: str) -> Row:
    seconds, fit = timed(problem, nodes=1)
    if (peer := in_r(package, script, problem[1])) is None:
        return Row(workload, seconds, remark=f"{package} is not installed")
    agree(fit.loglik, peer[1], 1, within=0.01)
    return Row(workload, seconds, package, peer[0])


def lifetimes(count: int = 10**5) -> Row:
    def decay(n: Any, t: Any, a1: Any, a2: Any, tau1: Any, tau2: Any) -> Any:
        return jm.observe(n, Poisson(a1 * jnp.exp(-t / tau1) + a2 * jnp.exp(-t / tau2)))

    rng, t = np.random.default_rng(0), np.linspace(0, 12, 64)
    a1, a2 = rng.uniform(50, 150, (2, count, 1))
    data = {"n": jm.each(rng.poisson(a1 * np.exp(-t / 0.6) + a2 * np.exp(-t / 3))), "t": t}
    start, began = {"a1": 100, "a2": 100, "tau1": 0.5, "tau2": 2.5}, time.perf_counter()
    fits = jm.fit_batch(decay, data, start, shared=["tau1", "tau2"])
    middle = time.perf_counter()
    held = jm.fit_batch(decay, data, start, fixed=fits.shared.values)
    seconds = time.perf_counter() - middle
    agree(fits.values["a1"], held.values["a1"], held.errors["a1"], within=1e-3)
    return Row(f"{count:,} decays, two shared lifetimes", middle - began, "them fixed", seconds)


def run() -> Iterator[Row]:
    script = GLMMTMB.format(formula="y ~ x + (1 | g)", family="poisson")
    laplace = beside("Poisson, 10⁵ groups of 10, nodes=1", grouped(), "glmmTMB", script)
    yield laplace
    jax.clear_caches()
    yield laplace._replace(workload="The same by default", ours=timed(grouped(), None)[0])
    yield beside("Poisson AR(1), 10⁵ steps, nodes=1", serial(), "TMB", TMB)
    script = GLMMTMB.format(formula="y ~ (1 | g) + (1 | h)", family="gaussian")
    yield beside("70,000 rows, 3,000 × 1,100 crossed, nodes=1", crossed(), "glmmTMB", script)
    yield lifetimes()
