"""Whether the model describes the data."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.display import summary
from jaxmle.engine import evaluate
from jaxmle.engine.problem import Problem
from jaxmle.inference import misfit, simulation
from jaxmle.inference.profiler import has_height
from jaxmle.model import checks
from jaxmle.objective import information
from jaxmle.objective.objective import Objective
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

EXACT = "against χ²"
MOMENTS = "against its exact mean and variance"
SIMULATED = "against simulation"
# How far a deviance's moments may be from those of χ², in its standard deviations.
NEGLIGIBLE, MILD = 0.1, 0.25
MANY_BINS = 1000  # from here on, a deviance is nearly normal whatever the counts
ALARM, ROUGH_ALARM = 1e-3, 1e-6  # p-values at which a plain fit warns
MOST_TOYS, FEWEST_TOYS, TOY_ELEMENTS = 1999, 199, 2 * 10**6
POOR = "The model does not describe the data, so the errors should not be trusted."
MOST_CHEAP = 2 * 10**7  # elements, for a check that nobody asked for
MOST_SIMULATED = 2000  # fits of a batch


class Share(NamedTuple):
    """One term's part in a test."""

    statistic: Any
    dof: Any
    pvalue: Any
    name: str  # of the statistic


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Goodness(summary.Printable):
    """A test of fit. A small `pvalue` says that the model is wrong, and its errors with it."""

    statistic: Any
    dof: Any  # values less fitted parameters
    pvalue: Any
    method: Any  # which statistic, and what it was judged against
    terms: dict[str | None, Share]

    def _summary(self) -> summary.Summary:
        if np.ndim(self.pvalue):
            low = np.count_nonzero(self.pvalue < 0.01)
            return summary.Summary(
                f"{len(self.pvalue):,} tests of fit: {low:,} with p < 0.01",
                "; ".join(np.unique(self.method)),
                [],
                [],
            )
        rows = [
            [
                str(name),
                f"{share.name} = {share.statistic:.4g}",
                f"{share.dof:.1f}",
                f"{share.pvalue:.3g}",
            ]
            for name, share in self.terms.items()
        ]
        table = [["term", "statistic", "dof", "p"], *rows] if len(rows) > 1 else []
        return summary.Summary(
            _sentence(self.statistic, self.dof, self.pvalue, self.method), "", [], table
        )


def _sentence(statistic: float, dof: float, pvalue: float, method: str) -> str:
    return (
        f"Goodness of fit: {statistic:.4g} on {dof:g} degrees of freedom, p = {pvalue:.3g} "
        f"({method})"
    )


def goodness_of_fit(
    problem: Problem,
    solution: Solution,
    alone: Callable[[int], Problem],
    toys: int | None,
    seed: int,
) -> dict[str, Any]:
    """The fields of a `Goodness`, as arrays over the fits. `alone(i)` is fit i by itself."""
    likelihood = problem.likelihood
    checks.require_distributions(likelihood, "goodness_of_fit()")
    if likelihood.weighted:
        raise ValueError(
            "With `weights` the rows are not draws from the model, so no test of fit is calibrated."
        )
    top, terms = solution.as_batch(), simulation.observed_terms(likelihood)
    count, usable = len(top.x), top.at_top
    table = np.full((count, len(terms) + 1, 3), np.nan)
    methods = np.full(count, "", object)
    if _has_sums(problem):
        table, methods, rough = _by_sums(problem, top, apart=len(terms) > 1)
        # An approximation has to do in a large batch with enough bins, and for repeated rows.
        rough &= (count <= MOST_SIMULATED) | (table[:, 0, 1] < 10)
        if toys is not None or (rough.any() and not alone(0).likelihood.repeated):
            methods[rough | (toys is not None)] = ""
    pending = np.flatnonzero(usable & (methods == ""))
    if len(pending) > MOST_SIMULATED:
        raise ValueError(
            f"{len(pending):,} of these fits need a simulation each, and the limit is "
            f"{MOST_SIMULATED:,}. Test a part, as in fits[:100].goodness_of_fit()."
        )
    for i in pending.tolist():
        table[i], methods[i] = _by_simulation(alone(i), top.take(i), toys, seed)
    table[~usable], methods[~usable] = np.nan, "not tested: no maximum"
    return {"table": table, "methods": methods}


def assembled(problem: Problem, found: dict[str, Any], single: bool) -> Goodness:
    likelihood = problem.likelihood
    table = found["table"][0] if single else np.moveaxis(found["table"], 0, -1)
    statistic, dof, pvalue = table[0]
    terms = {
        term.name: Share(row[0], row[1], row[2], misfit.name_of(likelihood, term))
        for term, row in zip(simulation.observed_terms(likelihood), table[1:], strict=True)
    }
    whole = single and float(dof).is_integer()
    return Goodness(
        statistic, int(dof) if whole else dof, pvalue, found["methods"][0 if single else ...], terms
    )


def quick_look(problem: Problem, solution: Solution) -> tuple[str, bool]:
    """A line for the summary, if the test is cheap, and whether the fit is clearly poor."""
    likelihood = problem.likelihood
    if not _has_sums(problem) or likelihood.weighted or likelihood.largest > MOST_CHEAP:
        return "", False
    table, (method,), (rough,) = _by_sums(problem, solution.as_batch(), apart=False)
    statistic, dof, pvalue = table[0, 0]
    poor = pvalue < (ROUGH_ALARM if rough else ALARM)
    if not dof > 0 or (rough and not poor):
        return "", False
    line = _sentence(statistic, dof, pvalue, method) + "."
    return (f"{line} {POOR}" if poor else line), poor


def _has_sums(problem: Problem) -> bool:
    likelihood = problem.likelihood
    return all(term.family and misfit.kind_of(likelihood, term) for term in likelihood.terms)


def _fitted(top: Solution) -> np.ndarray:
    """The number of parameters that took up a degree of freedom."""
    return np.count_nonzero(~top.held, axis=-1) - (top.status == Status.NOT_IDENTIFIED.value)


def _by_sums(
    problem: Problem, top: Solution, apart: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(statistic, dof, p) of the whole and of each term, the methods, and where they are rough."""
    covariance, function = np.nan_to_num(top.covariance), misfit.Moments(apart)
    if problem.fits is None:
        found = jax.tree.map(
            lambda a: a[None], evaluate.call(problem, function, top.x[0], covariance[0])
        )
    else:
        found = evaluate.call_each(problem, function, top.x, covariance)
    terms = misfit.Sums(*np.array(found, float).transpose(1, 2, 0))
    whole = misfit.Sums(*(field.sum(axis=1, keepdims=True) for field in terms))._replace(
        leverage=_fitted(top)[:, None]
    )
    terms = terms._replace(absorbed=0 * terms.absorbed) if apart else whole
    sums = misfit.Sums(*map(np.column_stack, zip(whole, terms, strict=True)))

    dof, mean = sums.count - sums.leverage, sums.mean - sums.leverage
    variance = sums.variance - sums.absorbed - 2 * sums.leverage
    with np.errstate(all="ignore"):
        departure = sums.departure / np.sqrt(2 * dof)
        exact = ~(departure > NEGLIGIBLE)
        pvalue = np.where(
            exact,
            _chi2_sf(dof, sums.statistic),
            _chi2_sf(2 * mean**2 / variance, sums.statistic * 2 * mean / variance),
        )
    rough = (departure > MILD) & ~((dof >= MANY_BINS) & (variance > MANY_BINS / 10))
    names = " and ".join(
        dict.fromkeys(misfit.kind_of(problem.likelihood, t) or "" for t in problem.likelihood.terms)
    )
    methods = np.array(
        [f"{names} {MOMENTS}", names if names == misfit.CHI2 else f"{names} {EXACT}"], object
    )
    table = np.stack([sums.statistic, dof, np.where(dof > 1e-6, pvalue, np.nan)], axis=-1)
    return table, methods[exact[:, 0].astype(int)], rough[:, 0]


def _chi2_sf(dof: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    from scipy.special import chdtrc

    return chdtrc(dof, np.maximum(statistic, 0))


def _by_simulation(
    problem: Problem, top: Solution, count: int | None, seed: int
) -> tuple[np.ndarray, str]:
    """The ranks of the data's statistics among those of toys, combined by Fisher's method."""
    likelihood = problem.likelihood
    terms = simulation.observed_terms(problem.likelihood)
    sizes = np.array([likelihood.program.size(term.value or term.rows) for term in terms])
    count = count or int(np.clip(TOY_ELEMENTS // sizes.sum(), FEWEST_TOYS, MOST_TOYS))
    statistics, seen = zip(*evaluate.call(problem, misfit.probes, top.x), strict=True)
    samples = [[own[None] for own in seen]]
    try:
        for toys in simulation.toy_problems(problem.with_covariance("hessian"), top.x, count, seed):
            found = simulation.maximised(toys, top.x)
            samples.append(
                [
                    own[has_height(found)]
                    for _, own in evaluate.call_each(toys, misfit.probes, found.x)
                ]
            )
    except simulation.CannotSimulate as error:
        raise ValueError(f"This test of fit needs toys. {error.args[0]}") from None
    columns = [np.concatenate(parts) for parts in zip(*samples, strict=True)]
    # Sums of squares add up, which is stronger than combining their ranks.
    pairs = [
        (own, bool(misfit.kind_of(likelihood, t))) for own, t in zip(columns, terms, strict=True)
    ]
    additive = [own[:, :1] for own, is_sum in pairs if is_sum]
    others = [own[:, is_sum:] for own, is_sum in pairs]
    whole = np.column_stack([sum(additive), *others] if additive else others)

    if _has_sums(problem):
        dofs = _by_sums(problem, top.take(None), len(terms) > 1)[0][0, :, 1]
    else:
        dofs = np.append(sizes.sum(), sizes) * (1 - _fitted(top) / sizes.sum())
    pvalues = [_combined(own) for own in (whole, *columns)]
    names = " and ".join(dict.fromkeys(misfit.name_of(likelihood, term) for term in terms))
    runs = " and runs of residuals" * any(own.shape[1] > 1 for own in columns)
    table = np.column_stack([[sum(statistics), *statistics], np.round(dofs, 9), pvalues])
    return table, f"{names}{runs} {SIMULATED} of {len(whole) - 1} toys"


def _combined(columns: np.ndarray) -> float:
    """The p-value of the first row among all rows. Ties count half."""

    def chances(column: np.ndarray) -> np.ndarray:
        column = np.round(column, 7)
        ordered = np.sort(column)
        below = (
            np.searchsorted(ordered, column) + np.searchsorted(ordered, column, "right") - 1
        ) / 2
        return 1 - below / len(column)

    return float(chances(-np.log(list(map(chances, columns.T))).sum(axis=0))[0])


def score_mismatch(problem: Problem, solution: Solution) -> str:
    """For bare log-densities: a remark if the scores scatter unlike the curvature."""
    likelihood, size = problem.likelihood, problem.layout.size
    bare = any(term.family is None for term in filter(likelihood.has_rows, likelihood.terms))
    if not bare or problem.settings.covariance == "sandwich" or likelihood.weighted or not size:
        return ""
    if any(map(likelihood.hides_rows, likelihood.terms)) or likelihood.largest * size > MOST_CHEAP:
        return ""
    errors = np.asarray(solution.errors)
    basis = np.nan_to_num(np.asarray(solution.covariance) / errors)
    with np.errstate(all="ignore"):
        ratio, fourth = evaluate.call(problem, _score_moments, solution.x, basis)
        # The fourth moment says how many rows the ratio rests on, and so how far it may stray.
        clear = np.abs(np.log(ratio)) > np.maximum(0.7, 5 * np.sqrt(fourth) / ratio)
    clear &= (errors > 0) & ((ratio > 1) | (likelihood.observations > 10 * size))
    if not clear.any():
        return ""
    worst = np.where(clear, np.abs(np.log(np.where(clear, ratio, 1))), 0).argmax()
    return (
        f"The scores of the rows scatter {np.sqrt(ratio[worst]):.2g} times as widely as the "
        f"curvature implies, for {problem.layout.names[worst]}. That is a mismatch between model "
        "and data, so the errors should not be trusted; covariance='sandwich' gives errors that "
        "allow for it."
    )


def _score_moments(
    objective: Objective, x: jax.Array, basis: jax.Array
) -> tuple[jax.Array, jax.Array]:
    second, fourth = information.sum_of_scores(
        objective, x, basis, lambda s: jnp.stack([(s**2).sum(0), (s**4).sum(0)])
    )
    return second + jnp.diag(information.of_constraints(objective, x, basis)), fourth
