"""Whether the model describes the data.

A p-value comes from the distribution of a χ² or a deviance where that is known well enough, and
otherwise from toys. The choice rests on each fit's own expected counts.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from jaxmle.display import summary
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Fits, Ragged, merged
from jaxmle.inference import deviance, residuals, simulation, toy_test
from jaxmle.inference.residuals import Cells
from jaxmle.model import checks
from jaxmle.model.structure import Structure
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Status

# A plain fit warns if so large a misfit has a chance below `TOO_LARGE`, or so small a one below
# `TOO_SMALL`. Errors that are a little generous do less harm than errors that are too small.
TOO_LARGE, TOO_SMALL = 1e-3, 1e-4
SUSPECT = 1e-6  # a rough p at which a plain fit pays for toys, to get a calibrated one
NOISELESS = 1e-6  # residuals below this fraction of the signal are those of data without noise
MOST_CHEAP = 2 * 10**7  # elements, for a check that nobody asked for
# With more elements, the derivatives that p needs cost several times the fit. A plain fit then
# skips them if its misfit is surely within so many σ, which is too few for either warning.
MOST_INSTANT, HARMLESS_PULL = 10**5, 3.0
MOST_ELEMENTS = 2**27  # cells times parameters of one fit; a larger one is tested by toys
CHUNK_ELEMENTS = 2**15  # cells of the fits that are worked on together, to stay in the cache
MOST_SIMULATED = 100_000  # fits of a batch that need toys
MOST_SIMULATED_ALONE = 2000  # the same for a ragged batch, whose lengths each compile

POOR = "The model does not describe the data, so the errors should not be trusted."
TOO_GOOD = (
    "That is far too small: the data scatter much less than the model says, so the errors should "
    "not be trusted. Give the data's real σ, or fit it."
)


class Share(NamedTuple):
    """One term's part in a test of fit."""

    statistic: Numeric
    dof: Numeric  # its values, less its share of the fitted parameters
    pvalue: Numeric
    name: str  # of the statistic


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Goodness(summary.Printable):
    """A test of fit. A small `pvalue` says that the model is wrong, and its errors with it.

    For a batch, each number is an array with an element for each fit.

    Attributes:
        statistic: The sum of the statistics of the terms.
        dof: The number of values, less that of the fitted parameters.
        pvalue: The chance of a misfit at least as large, if the model is right. It is NaN for a
            fit without a maximum, and for one with no degree of freedom left.
        method: Which statistic it is, and what it was judged against.
        terms: The same three numbers for each term, by its name.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> test = fit.goodness_of_fit()
        >>> print(f"{test.statistic:.3f} on {test.dof:.0f}: p = {test.pvalue:.2f}")
        0.167 on 1: p = 0.68
    """

    statistic: Numeric
    dof: Numeric
    pvalue: Numeric
    method: str | np.ndarray
    terms: dict[str | None, Share]

    def _summary(self) -> summary.Summary:
        if not isinstance(self.method, str):
            low = np.count_nonzero(self.pvalue < 0.01)
            methods = {re.sub(r" of \d+ toys", "", method) for method in self.method.tolist()}
            title = f"{len(self.pvalue):,} tests of fit: {low:,} with p < 0.01"
            return summary.Summary(title, "; ".join(sorted(methods)), [], [])
        rows = [
            [str(term), f"{name} = {statistic:.4g}", f"{dof:.1f}", f"{pvalue:.3g}"]
            for term, (statistic, dof, pvalue, name) in self.terms.items()
        ]
        table = [["term", "statistic", "dof", "p"], *rows] if len(rows) > 1 else []
        sentence = _sentence(self.statistic, self.dof, f"= {self.pvalue:.3g}", self.method)
        return summary.Summary(sentence, "", [], table)


class _Tests(NamedTuple):
    """A row for each fit. The columns are the whole, and then each term."""

    statistic: np.ndarray
    dof: np.ndarray
    pvalue: np.ndarray  # NaN where it needs toys
    method: np.ndarray  # of the whole
    lower_tail: np.ndarray  # of the whole; at least the chance of so small a statistic

    @staticmethod
    def blank(fits: int, terms: int) -> _Tests:
        numbers = np.full((3, fits, terms + 1), np.nan)
        method = np.full(fits, "not tested: no maximum", object)
        return _Tests(numbers[0], numbers[1], numbers[2], method, np.ones(fits))

    def put(self, fits: np.ndarray, other: _Tests) -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours[fits] = theirs


def goodness_of_fit(
    source: Problem | Ragged, solution: Solution, toys: int | None, seed: int
) -> Goodness:
    """See `Fit.goodness_of_fit`."""

    def test(fits: Fits, problem: Problem) -> _Tests:
        checks.require_distributions(problem.likelihood, "goodness_of_fit()")
        if problem.likelihood.weighted:
            raise ValueError(
                "With `weights` the rows are not draws from the model, so no test of fit is "
                "calibrated."
            )
        top = solution.take(fits).as_batch()
        tests = _without_toys(problem, top)
        if toys is not None:
            tests.pvalue[:] = np.nan
        pending = np.flatnonzero(_lacks_pvalue(tests).any(axis=1) & top.at_top)
        # The padding of a ragged batch is no part of a fit's data, so each is simulated alone.
        alone = isinstance(source, Ragged)
        _check_affordable(len(pending), MOST_SIMULATED_ALONE if alone else MOST_SIMULATED)
        for some in pending[:, None] if alone else [pending] * bool(len(pending)):
            if isinstance(source, Ragged):
                own = source.one(np.asarray(fits)[some[0]])
            else:
                own = _part(problem, some)
            _add_simulation(tests, some, own, top.take(some), toys, seed)
        return tests

    tests: _Tests = merged(source, test)
    structure = (
        source if isinstance(source, Problem) else source.groups[0][1]
    ).likelihood.structure
    single = not np.ndim(solution.status)
    statistic, dof, pvalue = (table[0] if single else table.T for table in tests[:3])
    terms = {
        term.name: Share(statistic[i], dof[i], pvalue[i], toy_test.name_of(structure, term))
        for i, term in enumerate(structure.observed_terms, 1)
    }
    whole = int(dof[0]) if single and dof[0].is_integer() else dof[0]
    return Goodness(statistic[0], whole, pvalue[0], tests.method[0 if single else ...], terms)


def quick_look(problem: Problem, solution: Solution) -> tuple[str, bool]:
    """A line for the summary of one fit, if its test is cheap, and whether to warn with it."""
    likelihood, structure = problem.likelihood, problem.likelihood.structure
    are_draws = not likelihood.weighted and not structure.units.is_clustered
    if not are_draws or not residuals.are_sums(structure) or likelihood.largest > MOST_CHEAP:
        return "", False
    top = solution.as_batch()
    cells = residuals.cells_at(problem, top.x)
    tests = _by_sums(problem, top, cells, apart=False, most_elements=MOST_INSTANT)
    is_put_off = _lacks_pvalue(tests)[0, 0] and _elements(top, cells) > MOST_INSTANT
    if is_put_off and not deviance.have_few_trials(cells)[0]:
        if deviance.most_pull(cells, tests.statistic[:, 0], tests.dof[:, 0])[0] < HARMLESS_PULL:
            line = _sentence(tests.statistic[0, 0], tests.dof[0, 0], f"> {TOO_LARGE}", "a bound")
            return f"{line}. For p itself, call goodness_of_fit().", False
        tests = _by_sums(problem, top, cells, apart=False, most_elements=MOST_CHEAP)
    if _lacks_pvalue(tests)[0, 0] and _is_suspect(structure, cells, tests.statistic[0, 0]):
        _add_simulation(tests, np.zeros(1, int), problem, top, None, 0)
    statistic, dof, pvalue = (table[0, 0] for table in tests[:3])
    if np.isnan(pvalue):
        return "", False
    line = _sentence(statistic, dof, f"= {pvalue:.3g}", tests.method[0]) + "."
    if pvalue < TOO_LARGE:
        return f"{line} {POOR}", True
    if tests.lower_tail[0] < TOO_SMALL and not _is_noiseless(top, cells, statistic):
        return f"{line} {TOO_GOOD}", True
    return line, False


def _sentence(statistic: float, dof: float, pvalue: str, method: str) -> str:
    return f"Goodness of fit: {statistic:.4g} on {dof:g} degrees of freedom, p {pvalue} ({method})"


def _elements(top: Solution, cells: list[Cells]) -> int:
    """Of the derivatives of one fit's cells by its parameters."""
    return sum(own.misfit[0].size for own in cells) * top.x.shape[1]


def _is_suspect(structure: Structure, cells: list[Cells], statistic: float) -> bool:
    """Whether a misfit would be huge even at the true parameters, and toys can be drawn."""
    with np.errstate(all="ignore"):
        rough = deviance.before_fitting(cells).upper_tail(np.array([statistic]))[0]
    if not rough < SUSPECT:
        return False
    try:
        structure.require_replaceable("This")
    except ValueError:
        return False
    return True


def _is_noiseless(top: Solution, cells: list[Cells], statistic: float) -> bool:
    """Whether the data lie on the model, as when someone tries a fit on its own prediction."""
    counts = sum(own.total(own.expected)[0] for own in cells if own.expected is not None)
    signal = counts + np.abs(top.x[0]) @ np.abs(top.hessian[0]) @ np.abs(top.x[0])
    return bool(statistic <= max(NOISELESS, 10 * np.finfo(top.x.dtype).eps) ** 2 * signal)


def _lacks_pvalue(tests: _Tests) -> np.ndarray:
    return np.isnan(tests.pvalue) & (tests.dof > 1e-6)


def _check_affordable(count: int, most: int) -> None:
    if count > most:
        raise ValueError(
            f"{count:,} of these fits need toys for their test, and the limit is {most:,}. Test a "
            f"part at a time, as in fits[:{most}].goodness_of_fit()."
        )


def _part(problem: Problem, fits: np.ndarray) -> Problem:
    return problem if problem.fits is None else problem.take(fits)


def _fitted(top: Solution) -> np.ndarray:
    """The number of parameters that took up a degree of freedom."""
    return np.count_nonzero(~top.held, axis=-1) - (top.status == Status.NOT_IDENTIFIED.value)


def _without_toys(problem: Problem, top: Solution) -> _Tests:
    """All that can be said without simulation. For some terms that is only their `dof`."""
    structure = problem.likelihood.structure
    sizes = np.array([structure.size_of_values(term) for term in structure.observed_terms])
    tests, usable = _Tests.blank(len(top.x), len(sizes)), np.flatnonzero(top.at_top)
    if not residuals.are_sums(structure):
        left = 1 - _fitted(top)[usable, None] / sizes.sum()
        tests.dof[usable] = np.round(left * np.append(sizes.sum(), sizes), 9)
        return tests
    together = max(CHUNK_ELEMENTS // int(sizes.sum()), 1)
    for fits in (usable[i : i + together] for i in range(0, len(usable), together)):
        some, ends = _part(problem, fits), top.take(fits)
        cells = residuals.cells_at(some, ends.x)
        tests.put(fits, _by_sums(some, ends, cells, len(sizes) > 1, MOST_ELEMENTS))
    return tests


@np.errstate(all="ignore")
def _by_sums(
    problem: Problem, top: Solution, cells: list[Cells], apart: bool, most_elements: int
) -> _Tests:
    """The tests of χ² and deviances. Unless `apart`, each term's column repeats the whole."""

    def with_whole(parts: list[np.ndarray]) -> np.ndarray:
        whole = np.sum(parts, axis=0)
        return np.column_stack([whole, *(parts if apart else [whole] * len(parts))])

    statistic = with_whole([own.total(own.misfit) for own in cells])
    departure = with_whole([deviance.departure(own) for own in cells])
    dof = with_whole([own.dof() for own in cells])
    dof[:, : 1 if apart else None] -= _fitted(top)[:, None]
    exact = departure[:, 0] <= deviance.NEGLIGIBLE * np.sqrt(2 * np.abs(dof[:, 0]))
    pvalue = np.full(dof.shape, np.nan)
    pvalue[:, 0] = np.where(exact, deviance.chi2_tail(dof[:, 0], statistic[:, 0]), np.nan)
    lower_tail = np.where(exact, deviance.chi2_tail(dof[:, 0], statistic[:, 0], upper=False), 1)

    if (apart or not exact.all()) and _elements(top, cells) <= most_elements:
        given = deviance.Conditional(cells, residuals.fitted_directions(problem, top, cells))
        every = list(range(len(cells)))
        for column, chosen in enumerate([every] + [[i] for i in every if apart]):
            if column:
                dof[:, column] -= cells[chosen[0]].total(given.leverages[chosen[0]])
            cumulants, error = given.cumulants(chosen)
            distance = departure[:, column] / np.sqrt(2 * dof[:, column])
            wanted = deviance.are_enough(cumulants, error, distance) & np.isnan(pvalue[:, column])
            pvalue[wanted, column] = cumulants.upper_tail(statistic[:, column])[wanted]
            if not column:
                # The three cumulants end abruptly on the left, where a normal tail is cautious.
                pull = (statistic[:, 0] - cumulants.mean) / np.sqrt(cumulants.variance)
                below = deviance.chi2_tail(np.ones(1), np.minimum(pull, 0) ** 2)
                lower_tail = np.where(wanted, below, lower_tail)
    pvalue = np.where(dof > 1e-6, pvalue if apart else pvalue[:, :1], np.nan)

    structure = problem.likelihood.structure
    names = " and ".join(dict.fromkeys(toy_test.name_of(structure, t) for t in structure.terms))
    against_chi2 = names if names == residuals.CHI2 else f"{names} against χ²"
    methods = np.array([f"{names} against its own moments", against_chi2], object)
    return _Tests(statistic, dof, pvalue, methods[exact.astype(int)], lower_tail)


def _add_simulation(
    tests: _Tests, fits: np.ndarray, problem: Problem, top: Solution, toys: int | None, seed: int
) -> None:
    """Fill in the p-values that some fits lack. `problem` and `top` are of those fits alone."""
    lacking = _lacks_pvalue(tests)[fits]
    try:
        statistics, pvalues, methods = toy_test.by_simulation(problem, top, toys, seed)
    except simulation.CannotSimulate as error:
        if lacking[:, 0].any():
            raise ValueError(f"This test of fit needs toys. {error.args[0]}") from None
        return
    tests.statistic[fits] = np.where(lacking, statistics, tests.statistic[fits])
    tests.pvalue[fits] = np.where(lacking, pvalues, tests.pvalue[fits])
    tests.method[fits] = np.where(lacking[:, 0], methods, tests.method[fits])
