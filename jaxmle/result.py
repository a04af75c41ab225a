"""`Fit`: the result of a fit or a batch, and the calls that make one from another."""

import dataclasses
import functools
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmle import storage
from jaxmle.display import summary
from jaxmle.engine import attaching, precision
from jaxmle.engine.estimates import Estimates
from jaxmle.engine.posing import repose
from jaxmle.engine.problem import Problem
from jaxmle.engine.ragged import Ragged, merged
from jaxmle.engine.solve import solve
from jaxmle.inference import goodness
from jaxmle.inference.bootstrap import resampled_problems
from jaxmle.inference.restart import find_maxima
from jaxmle.inference.simulation import Simulate, toy_problems
from jaxmle.inference.small_sample import first_order_bias
from jaxmle.inference.study import Study, solve_all
from jaxmle.likelihood.binding import Model
from jaxmle.likelihood.surface import is_differenced
from jaxmle.questions import Questions
from jaxmle.reporting import is_traced, summarise
from jaxmle.solver.status import Status
from jaxmle.warning import warn

DIFFERENCED = (
    "The model has no second derivative, so the curvature is from differences of its exact "
    "gradient."
)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Questions, summary.Printable):
    """Estimates with their errors. Immutable, and a pytree whose leaves are the numbers alone.

    In a batch every field has a leading axis of fits. `names` lists the free scalars, in the
    order of `covariance`, `correlation`, `score` and `hessian`.
    """

    _estimates: Estimates
    _source: Problem | Ragged | None = None
    _kept: storage.Record | None = None  # notes, weights and other maxima, where there are any

    @property
    def maxima(self) -> list["Fit"]:
        """The distinct maxima that `restart` found, highest first."""
        if not self._kept or not self._kept.maxima:
            raise AttributeError("`maxima` belongs to the result of restart(n).")
        return [
            Fit(dataclasses.replace(self._estimates, solution=s, bias=None), self._source)
            for s in self._kept.maxima
        ]

    def refit(
        self,
        data: Any = None,
        start: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> "Fit":
        """Fit the same traced model to new numbers, starting from `values`.

        Entries that are not given stay as they are. `fixed={"k": None}` frees one parameter,
        and `fixed={}` frees all.
        """
        source = self._attached("refit")
        if isinstance(source, Ragged):
            return solved(attaching.repose_ragged(source, self._estimates, data, start, fixed))
        return solved(
            repose(source, self._estimates.solution.x, data, start, fixed), warm=start is None
        )

    def restart(self, n: int, seed: int = 0) -> "Fit":
        """The best of this fit and `n` more from dispersed starts. See `maxima` for the rest."""
        problem = self._single("restart")
        found = find_maxima(problem, self._estimates.solution, n, seed)
        estimates = Estimates.of(problem, found[0])
        return _warned(Fit(estimates, problem, storage.Record(estimates, (), {}, tuple(found))))

    def bias_corrected(self) -> "Fit":
        """This fit with the first-order bias (Cox and Snell) taken off its `values`.

        It needs terms from `observe`. Errors, W and intervals stay those of the maximum.
        """
        source = self._attached("bias_corrected")
        solution = self._estimates.solution
        if not self._estimates.shape and self.status is not Status.CONVERGED:
            raise ValueError(
                f"The formula for the bias needs a smooth maximum inside the bounds. {self.message}"
            )
        bias = merged(source, lambda fits, problem: first_order_bias(problem, solution.take(fits)))
        return dataclasses.replace(self, _estimates=dataclasses.replace(self._estimates, bias=bias))

    def toys(
        self,
        n: int,
        seed: int = 0,
        truth: Mapping[str, Any] | None = None,
        simulate: Simulate | None = None,
    ) -> Study:
        """Simulate and fit `n` sets of data, for the estimator's bias, variance and coverage.

        Args:
            n: The number of toys.
            seed: The same seed gives the same toys.
            truth: Values to simulate at, in place of the fitted ones.
            simulate: A function `(key, values) -> data`, for a model that cannot simulate
                itself. Entries that it leaves out stay as they are.
        """
        problem, point = self._single("toys"), np.asarray(self._estimates.x)
        if truth is not None:
            problem = attaching.at_truth(problem, point, truth)
            point = np.asarray(problem.start)
        estimates, toys = solve_all(toy_problems(problem, point, n, seed, simulate))
        return Study(Fit(estimates, toys), estimates, problem, point, _simulated=True)

    def bootstrap(self, n: int, seed: int = 0) -> Study:
        """Resample the rows `n` times and fit each. It does not assume that the model is right."""
        problem, solution = self._single("bootstrap"), self._estimates.solution
        estimates, resamples = solve_all(resampled_problems(problem, solution, n, seed))
        return Study(
            Fit(estimates, resamples), estimates, problem, np.asarray(solution.x), _simulated=False
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, without its model and data, to one file. `jm.load` reads it back."""
        storage.save(self._record(), path)

    def attach(
        self,
        model: Model,
        data: Any,
        *,
        weights: Any = None,
        frequencies: Any = None,
        like: Mapping[str, Any] | None = None,
    ) -> "Fit":
        """This fit with its model and data again, after checking that they give its W.

        Args:
            model: As in `jm.fit`.
            data: As in `jm.fit`, or with `jm.each` for a batch.
            weights: Needed only after a transform; a saved fit keeps its own.
            frequencies: Likewise.
            like: The `start` of a loaded fit whose parameters were objects, such as a network.
        """
        record = self._record()
        data = attaching.with_factors(data, weights, frequencies, record.factors)
        estimates, source = attaching.attach(record.estimates, model, data, like)
        return Fit(estimates, source, record._replace(estimates=estimates))

    def __len__(self) -> int:
        if not self._estimates.shape:
            raise TypeError("A single fit has no length; only the result of fit_batch does.")
        return self._estimates.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Fit":
        """One fit of a batch, or with a slice, a mask or indices, a smaller batch."""
        if not self._estimates.shape or isinstance(index, str):
            raise TypeError(
                "Only a batch can be indexed, by position. For a parameter, use fit.values[name]."
            )
        index = index if isinstance(index, slice) else np.asarray(index)[()]
        np.broadcast_to(0, len(self))[index]  # raises IndexError, where JAX would clamp
        estimates = self._estimates.take(index)
        if self._source is None or precision.under_transform():
            return Fit(estimates)
        with precision.scope(self._source.settings.dtype):
            return Fit(estimates, self._source.take(index))

    def __iter__(self) -> Iterator["Fit"]:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = io.BytesIO()
        storage.write(self._record(), buffer)
        structures = self._estimates.layout.structures
        return _unpickled, (buffer.getvalue(), structures)

    def __copy__(self) -> "Fit":
        return self

    def __deepcopy__(self, _: Any) -> "Fit":
        return self

    def tree_flatten(self) -> tuple[tuple[Estimates], None]:
        return (self._estimates,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Estimates]) -> "Fit":
        return cls(children[0])

    def _summary(self) -> summary.Summary:
        return summarise(self._estimates, () if is_traced(self._estimates) else self._notes)

    @functools.cached_property
    def _notes(self) -> tuple[str, ...]:
        """What the summary adds below the numbers. Most of it is worked out only when asked for."""
        notes, problem = list(self._kept.notes if self._kept else ()), self._source
        if (
            isinstance(problem, Problem)
            and problem.fits is None
            and self.ok
            and not precision.under_transform()
        ):
            notes.append(goodness.score_mismatch(problem, self._estimates.solution))
            with precision.scope(problem.settings.dtype):
                notes.append(DIFFERENCED * is_differenced(problem.likelihood))
        return tuple(filter(None, dict.fromkeys(notes)))

    def _record(self) -> storage.Record:
        if is_traced(self._estimates):
            raise TypeError(
                "A fit cannot be saved or attached under jit, vmap or grad. Return it first."
            )
        kept = self._kept or storage.Record(self._estimates, (), {}, ())
        factors = self._source.factors() if isinstance(self._source, Problem) else kept.factors
        return storage.Record(self._estimates, self._notes, factors, kept.maxima)


def solved(source: Problem | Ragged, warm: bool = False) -> Fit:
    if isinstance(source, Ragged):
        return Fit(merged(source, lambda _, problem: Estimates.of(problem, solve(problem))), source)
    fit = Fit(Estimates.of(source, solve(source, warm)), source)
    return fit if source.fits is not None else _warned(fit)


def tested(fit: Fit) -> Fit:
    """A single fit with the test of its goodness, wherever that is cheap."""
    if fit.ok is not True or not isinstance(fit._source, Problem) or precision.under_transform():
        return fit
    note, poor = goodness.quick_look(fit._source, fit._estimates.solution)
    if poor:
        warn(note)
    return dataclasses.replace(fit, _kept=storage.Record(fit._estimates, (note,), {}, ()))


def _warned(fit: Fit) -> Fit:
    if fit.ok is False and not is_traced(fit._estimates):
        warn(f"{fit.status}: {fit.message}")
    return fit


def _unpickled(saved: bytes, structures: Any) -> Fit:
    record = storage.read(io.BytesIO(saved), "The pickle")
    layout = dataclasses.replace(record.estimates.layout, structures=structures)
    return Fit(dataclasses.replace(record.estimates, layout=layout), None, record)
