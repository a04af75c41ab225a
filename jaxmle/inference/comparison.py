"""Compare fits of the same data by information criteria."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxmle.display import summary
from jaxmle.engine import precision
from jaxmle.engine.problem import Problem
from jaxmle.engine.record import Record
from jaxmle.inference import same_data
from jaxmle.solver.solution import WORST_OK

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(summary.Printable):
    """Models compared on the same data. A lower criterion is better.

    The arrays have one element for each model, in the order given. For batches, all but
    `parameters` have a leading axis of fits, and are NaN where they rest on a fit that is not `ok`.

    Attributes:
        names: The models.
        parameters: The number of free parameters.
        loglik: W at the maximum.
        aic: Akaike's information criterion.
        aicc: AIC with the correction for small samples.
        bic: The Bayesian information criterion.
        weights: Akaike's weights, from AIC. They add up to 1.

    Example:
        >>> from jaxmle.demo import CCN_DATA, ccn
        >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
        >>> jm.compare(flat=fit.refit(fixed={"k": 0}), power=fit).weights.round(3)
        array([0., 1.])
    """

    names: tuple[str, ...]
    parameters: np.ndarray
    loglik: np.ndarray
    aic: np.ndarray
    aicc: np.ndarray
    bic: np.ndarray
    weights: np.ndarray

    @property
    def best(self) -> str | np.ndarray:
        """The name with the lowest AIC; for batches an array, with "" where one is not `ok`.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> jm.compare(flat=fit.refit(fixed={"k": 0}), power=fit).best
            'power'
        """
        places = np.where(np.isnan(self.aic).any(axis=-1), -1, self.aic.argmin(axis=-1))
        return np.array([*self.names, ""])[places] if places.ndim else self.names[places]

    def to_frame(self) -> "pandas.DataFrame":
        """Tabulate the comparison.

        Returns:
            A pandas data frame with a row for each model, or for batches each fit and model.

        Example:
            >>> from jaxmle.demo import CCN_DATA, ccn
            >>> fit = jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})
            >>> jm.compare(power=fit).to_frame().shape
            (1, 6)
        """
        import pandas

        columns = dataclasses.asdict(self)
        index = names = list(columns.pop("names"))
        if self.aic.ndim > 1:
            levels = range(len(self.aic)), names
            index = pandas.MultiIndex.from_product(levels, names=["fit", "model"])
        flat = {name: np.broadcast_to(a, self.aic.shape).ravel() for name, a in columns.items()}
        return pandas.DataFrame(flat, index=index)

    def _summary(self) -> summary.Summary:
        if self.aic.ndim > 1:
            return self._summary_of_batches()
        scores = np.transpose([self.loglik, self.aic, self.aicc, self.bic])
        rows = [
            [name, str(self.parameters[i]), *map("{:.2f}".format, scores[i]), f"{weight:.3f}"]
            for i, (name, weight) in enumerate(zip(self.names, self.weights, strict=True))
        ]
        header = ["model", "parameters", "W", "AIC", "AICc", "BIC", "weight"]
        return summary.Summary(f"Best by AIC: {self.best}", "", [], [header, *rows])

    def _summary_of_batches(self) -> summary.Summary:
        known = ~np.isnan(self.aic).any(axis=1)
        wins = [
            np.bincount(
                scores[np.isfinite(scores).all(axis=1)].argmin(axis=1), minlength=len(self.names)
            )
            for scores in (self.aic, self.bic)
        ]
        rows = [
            [name, str(self.parameters[i]), *(f"{count[i]:,}" for count in wins)]
            for i, name in enumerate(self.names)
        ]
        header = ["model", "parameters", "best by AIC", "best by BIC"]
        remark = f"{(~known).sum():,} are left out, as a fit is not ok." * (not known.all())
        return summary.Summary(f"{len(known):,} comparisons", remark, [], [header, *rows])


def compare(records: Mapping[str, Record], attached: Sequence[same_data.Sourced]) -> Comparison:
    """The table for some fits or batches, of which the `attached` ones still have their data."""
    if precision.under_transform():
        raise TypeError("compare() cannot be used under jit, vmap or grad; use fit.aic or fit.bic.")
    same_data.require_same_shape(list(records.values()), "compare()")
    size = np.array([record.parameter_count for record in records.values()])
    fields = ((r.solution.loglik, r.observations, r.solution.status) for r in records.values())
    loglik, counts, status = (np.stack(a, axis=-1).astype(float) for a in zip(*fields, strict=True))
    ok = status <= WORST_OK
    if ok.ndim > 1:
        same_data.require_same_batches(attached, ok.all(axis=1), "compare()")
    else:
        singles = [(source, record) for source, record in attached if isinstance(source, Problem)]
        same_data.require_same_data(singles, "compare()")
    unequal = np.ptp(counts, axis=-1) > same_data.COUNT_SLACK
    if len(attached) < len(records) and unequal.any():
        odd = counts[unequal][0]
        raise ValueError(
            f"compare() needs fits of the same data, but one has {odd.min():g} observations "
            f"and another {odd.max():g}. If the data are the same, attach() them first."
        )
    # The data are the same, so all get one n, even if a model splits a row into several values.
    count, loglik = np.fmin.reduce(counts, axis=-1, keepdims=True), np.where(ok, loglik, np.nan)
    aic, bic = 2 * size - 2 * loglik, np.log(np.maximum(count, 1)) * size - 2 * loglik
    with np.errstate(all="ignore"):
        aicc = aic + np.where(count <= size + 1, np.inf, 2 * size * (size + 1) / (count - size - 1))
    odds = np.exp((aic.min(axis=-1, keepdims=True) - aic) / 2)
    weights = odds / odds.sum(axis=-1, keepdims=True)
    return Comparison(tuple(records), size, loglik, aic, aicc, bic, weights)
