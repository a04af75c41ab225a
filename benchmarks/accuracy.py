"""`python -m benchmarks.accuracy`: jaxmle and its peers on NIST's problems and hard cases.

With `--headline` it prints only the first table, which is much quicker.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmle as jm
from benchmarks import hard_cases, nist, reference

Answer = tuple[Any, bool]  # the values, and whether the fitter claims success


def residuals(pair: nist.Pair, b: Any, xp: Any = np) -> Any:
    return (pair.curve(b * pair.units, pair.columns, xp) - pair.response) / pair.response_unit


def by_scipy(pair: nist.Pair) -> Answer:
    from scipy.optimize import curve_fit

    return curve_fit(
        lambda _, *b: residuals(pair, np.array(b)), None, 0 * pair.response, pair.start / pair.units
    )[0], True


def by_lmfit(pair: nist.Pair) -> Answer:
    import lmfit

    start = lmfit.create_params(
        **{f"b{i}": value for i, value in enumerate(pair.start / pair.units)}
    )
    result = lmfit.minimize(lambda p: residuals(pair, np.array(p)), start)
    return np.array(result.params), result.success


def by_iminuit(pair: nist.Pair) -> Answer:
    from iminuit import Minuit

    sigma = pair.residual_sd / pair.response_unit
    result = Minuit(
        lambda b: np.sum((residuals(pair, b) / sigma) ** 2), pair.start / pair.units
    ).migrad()
    return np.array(result.values), result.valid


def by_optimistix(pair: nist.Pair) -> Answer:
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=1e-12, atol=1e-12)
    with jax.enable_x64():
        start = jnp.asarray(pair.start / pair.units)
        found = optimistix.least_squares(
            _residuals_of(pair.name), solver, start, max_steps=10_000, throw=False
        )
        return np.array(found.value), bool(found.result == optimistix.RESULTS.successful)


@functools.cache
def _residuals_of(name: str) -> Callable[[jax.Array, None], jax.Array]:
    """One function for both starts of a problem, so that Optimistix compiles it once."""
    pair = nist.problems()[name][0]
    return lambda b, _: residuals(pair, b, jnp)


def by_jaxmle(observed: bool, free_sigma: bool) -> Callable[[nist.Pair], Answer]:
    def fit(pair: nist.Pair) -> Answer:
        found = pair.fit(observed, free_sigma)
        return found.values["b"], found.ok

    return fit


FITTERS = {
    "jaxmle, `observe`, σ fixed": by_jaxmle(True, False),
    "jaxmle, `observe`, σ free from 1": by_jaxmle(True, True),
    "jaxmle, bare, σ fixed": by_jaxmle(False, False),
    "jaxmle, bare, σ free from 1": by_jaxmle(False, True),
    "SciPy `curve_fit`": by_scipy,
    "lmfit": by_lmfit,
    "iminuit": by_iminuit,
}


def attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    """None if the fitter gives up with an error."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return call(*arguments)
        except RuntimeError, ValueError, np.linalg.LinAlgError:
            return None


def score_headline() -> None:
    """Both counts for the problems as given: by digits, and by what matters to a statistician."""
    print("| Fitter | Six digits | Within 0.1 certified deviations |\n" + "|---" * 3 + "|")
    fitters = {"jaxmle": by_jaxmle(True, False)}
    fitters |= {name: fitter for name, fitter in FITTERS.items() if "jaxmle" not in name}
    fitters["Optimistix, tuned"] = by_optimistix
    pairs = [pair for both in nist.problems().values() for pair in both]
    for name, fitter in fitters.items():
        answers = [(pair, answer[0]) for pair in pairs if (answer := attempt(fitter, pair))]
        exact = sum(pair.digits(b) >= 6 for pair, b in answers)
        close = sum(pair.distance(b) <= 0.1 for pair, b in answers)
        print(f"| {name} | {exact} | {close} |", flush=True)
        jax.clear_caches()


def score_nist() -> None:
    print(
        "\n| Fitter | As given | Rescaled | Moved starts | Far off, yet claims success |\n"
        + "|---" * 5
        + "|"
    )
    for name, fitter in FITTERS.items():
        rng = np.random.default_rng(0)
        right = np.zeros(3, int)
        wrong = np.zeros(3, int)
        for given in (pair for pairs in nist.problems().values() for pair in pairs):
            for i, pair in enumerate([given, given.rescaled(rng), given.moved(rng)]):
                if answer := attempt(fitter, pair):
                    right[i] += pair.digits(answer[0]) >= 6
                    wrong[i] += answer[1] and pair.digits(answer[0]) < 2
        print(
            f"| {name} | {' | '.join(map(str, right))} | {', '.join(map(str, wrong))} |", flush=True
        )
        jax.clear_caches()


def ours(case: hard_cases.Case) -> tuple[Any, Any, bool]:
    fit = jm.fit(case.model, {}, {"p": case.start}, bounds={"p": case.bounds})
    return fit.values["p"], fit.errors["p"], fit.ok


def minuit(case: hard_cases.Case) -> tuple[Any, Any, bool]:
    from iminuit import Minuit

    cost = jax.jit(lambda p: -2 * case.model(p).sum())
    fit = Minuit(lambda p: float(cost(p)), np.array(case.start, float))
    fit.limits = np.transpose([np.broadcast_to(end, len(case.start)) for end in case.bounds])
    fit.migrad().hesse()
    return np.array(fit.values), np.array(fit.errors), fit.valid


def scipy(case: hard_cases.Case) -> tuple[Any, Any, bool]:
    from scipy import optimize

    cost = jax.jit(jax.value_and_grad(lambda p: -jnp.sum(case.model(p))))
    bounds = optimize.Bounds(*case.bounds) if np.isfinite(np.hstack(case.bounds)).any() else None
    fit = optimize.minimize(lambda p: jax.device_get(cost(p)), case.start, jac=True, bounds=bounds)
    return fit.x, np.sqrt(np.diag(fit.hess_inv @ np.eye(len(fit.x)))), fit.success


def score_hard_cases() -> None:
    print("\n| Case | jaxmle | iminuit | SciPy `minimize` |\n" + "|---" * 4 + "|")
    with jax.enable_x64():
        for name, case in hard_cases.cases().items():
            verdicts = (case.verdict(attempt(fitter, case)) for fitter in (ours, minuit, scipy))
            print(f"| {name} | {' | '.join(verdicts)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--headline", action="store_true")
    only_headline = parser.parse_args().headline
    if not nist.problems():
        raise SystemExit(reference.ABSENT)
    score_headline()
    if not only_headline:
        score_nist()
        score_hard_cases()
