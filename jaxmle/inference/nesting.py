"""Find a fitted null model as a point of the alternative, which verifies that it is nested.

W alone cannot be searched for, since any height below the maximum is reached somewhere. So the
point is either guessed from the null's own values, and then has its W, or is the one at which
every row has the log-density that the null gives it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import evaluate
from jaxmle.engine.record import Record
from jaxmle.inference.comparison import Fitted
from jaxmle.inference.profiler import Profiler
from jaxmle.ir import derivatives
from jaxmle.model.parameters import scalar_name
from jaxmle.objective.objective import Objective

MOST_RENAMINGS = 120  # ways of matching the null's parameters to those with other names
MOST_SWITCHES = 20  # parameters that are each tried as the one that turns the others off
MOST_EVALUATIONS = 60  # of one least-squares search
FAR = (40.0, 1e13)  # where a logarithm, and a number such as a dispersion, has reached its limit


class Null(NamedTuple):
    """The null within the alternative. The flags are over the alternative's free scalars."""

    point: np.ndarray
    held: np.ndarray  # those that the null does not vary
    flat: np.ndarray  # those of them that have no effect there
    on_bound: np.ndarray  # those of them that can leave the null in one direction only


def find_null(null: Fitted, alternative: Fitted) -> Null:
    """Where the null lies, or an error if it is not found."""
    search = _Search(null, alternative)
    found = search.by_values(far=False) or search.by_rows() or search.by_values(far=True)
    if found is None:
        raise ValueError(
            "The null is not found in the alternative: no point of it was found with the null's "
            f"W = {search.height:.6g}. Either the models are not nested, or the bounds "
            "exclude the null, or one log-density leaves out a constant that the other has. Make "
            "the null with alternative.refit(fixed=...), or for models that are not nested use "
            "compare()."
        )
    return search.described(*found)


Found = tuple[np.ndarray, np.ndarray]  # the point, and which of its elements the null holds


class _Search:
    def __init__(self, null: Fitted, alternative: Fitted) -> None:
        (self.null, self.small), (self.problem, large) = null, alternative
        self.best, self.height = np.asarray(large.solution.x), float(self.small.solution.loglik)
        self.lower, self.upper = self.problem.lower, self.problem.upper
        self.scales = Profiler(self.problem, large.solution).scales()[0]
        self.eps = float(np.finfo(self.best.dtype).eps)

    def is_null(self, point: np.ndarray) -> bool:
        """Whether a point is allowed, and has the null's W."""
        if not np.all((self.lower <= point) & (point <= self.upper) & np.isfinite(point)):
            return False
        return abs(self._value(point) - self.height) < 1e-6 + 1e3 * self.eps * abs(self.height)

    def by_values(self, far: bool) -> Found | None:
        """Give the null's values to some of the parameters, and special values to the rest."""
        names, values = self.problem.layout.names, _scalars(self.small)
        idle = np.asarray(self.small.solution.direction) != 0
        varied = [n for n, flag in zip(self.small.layout.names, idle, strict=True) if not flag]
        renamed = [name for name in varied if name not in names]
        spare = [i for i, name in enumerate(names) if name not in values]
        specials = (
            [sign * size for size in FAR for sign in (1, -1)]
            if far
            else [0.0, self.lower, self.upper, 1.0]
        )
        for places in itertools.islice(itertools.permutations(spare, len(renamed)), MOST_RENAMINGS):
            base = np.array([values.get(n, v) for n, v in zip(names, self.best, strict=True)])
            base[list(places)] = [values[name] for name in renamed]
            rest = np.isin(np.arange(len(names)), np.setdiff1d(spare, places))
            held = np.array([n not in varied and i not in places for i, n in enumerate(names)])
            switches = np.eye(len(names), dtype=bool)[rest][:MOST_SWITCHES]
            for special, mask in itertools.product(specials, [*switches, rest]):
                point = np.where(mask, special, base).astype(self.best.dtype)
                if self.is_null(point):
                    return point, held
        return None

    def by_rows(self) -> Found | None:
        """Match the log-densities of the rows by least squares, for any other parametrisation."""
        x = np.asarray(self.small.solution.x)
        several = max(len(p.likelihood.terms) for p in (self.null, self.problem)) > 1
        for rows in map(_Rows, (False, True) if several else (False,)):
            target = np.asarray(evaluate.call(self.null, rows, x))
            if target.shape != evaluate.call(self.problem, rows, self.best).shape:
                continue
            for start, free in self._starts():
                point = self._matched(rows, target, start, free)
                if point is None or (len(target) <= len(point) and not self._lasts(rows, point)):
                    continue
                if (held := self._held(rows, point)) is not None:
                    return point, held
        return None

    def described(self, point: np.ndarray, held: np.ndarray) -> Null:
        """Tell the parameters that have no effect from those that are on a bound or at a limit."""
        height = self._value(point)

        def changes(i: int, *values: float) -> bool:
            moved = (self._moved(point, i, value) for value in values)
            slack = 1e-9 + 500 * self.eps * abs(height)
            return any(abs(self._value(other) - height) > slack for other in moved)

        flat, at_limit = np.zeros_like(held), np.zeros_like(held)
        for i in np.flatnonzero(held).tolist():
            if not changes(i, point[i] - self.scales[i], point[i] + self.scales[i]):
                at_limit[i] = changes(i, self.best[i])
                flat[i] = not at_limit[i]
        # W ignores the sign of a width, so zero is its bound whether or not that is declared.
        at_end = (point <= self.lower) | (point >= self.upper) | at_limit
        if (even := self.problem.likelihood.symmetries.even) is not None:
            at_end |= even & (point == 0)
        return Null(point, held, flat, held & ~flat & at_end)

    def _value(self, point: np.ndarray) -> float:
        return float(evaluate.call(self.problem, Objective.value, point))

    def _slopes(self, rows: "_Rows", point: np.ndarray) -> np.ndarray:
        slopes = evaluate.call(self.problem, _Slopes(rows), point)
        return np.where(np.isfinite(np.asarray(slopes)), slopes, 0) * self.scales

    def _moved(self, point: np.ndarray, i: int, value: float) -> np.ndarray:
        moved = point.copy()
        moved[i] = np.clip(value, self.lower[i], self.upper[i])
        return moved

    def _starts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Points to search from, each with the parameters that may move."""
        every = np.ones(len(self.best), bool)
        yield self.best, every
        # A saturated model has no slope at its maximum, and matches a row on either side of it.
        for value in np.asarray(self.small.solution.x)[:MOST_SWITCHES]:
            yield np.clip(np.full_like(self.best, value), self.lower, self.upper), every
        for i in range(min(len(self.best), MOST_SWITCHES)):
            for value in {0.0, self.lower[i], self.upper[i]}:
                if math.isfinite(value) and self.lower[i] <= value <= self.upper[i]:
                    yield self._moved(self.best, i, value), np.arange(len(every)) != i

    def _matched(
        self, rows: "_Rows", target: np.ndarray, start: np.ndarray, free: np.ndarray
    ) -> np.ndarray | None:
        from scipy.optimize import least_squares

        free = free & (self.lower < self.upper)
        scales = self.scales[free]

        def at(z: np.ndarray) -> np.ndarray:
            point = start.copy()
            point[free] += scales * z
            return np.clip(point, self.lower, self.upper)

        def residuals(z: np.ndarray) -> np.ndarray:
            return np.asarray(evaluate.call(self.problem, rows, at(z))) - target

        def slopes(z: np.ndarray) -> np.ndarray:
            return self._slopes(rows, at(z))[:, free]

        def matches(point: np.ndarray) -> bool:
            gap = np.abs(evaluate.call(self.problem, rows, point) - target)
            return bool(np.all(gap < self.eps**0.4 * (1 + np.abs(target)))) and self.is_null(point)

        z = np.zeros(len(scales))
        if len(z) and np.isfinite(residuals(z)).all():
            bounds = tuple((end - start)[free] / scales for end in (self.lower, self.upper))
            tight = {"ftol": 1e-10, "xtol": 1e-14, "gtol": None, "max_nfev": MOST_EVALUATIONS}
            with np.errstate(all="ignore"):
                z = least_squares(residuals, z, slopes, bounds, "dogbox", **tight).x
        point = at(z)
        if not matches(point):
            return None
        # The search only nears a bound or a zero, and lets what has no effect there wander off.
        for i, values in enumerate(zip(self.lower, self.upper, 0 * point, strict=True)):
            near = (v for v in values if abs(v - point[i]) < 0.1 * self.scales[i])
            point = next(filter(matches, (self._moved(point, i, v) for v in near)), point)
        for i, value in enumerate(self.best):
            point = moved if matches(moved := self._moved(point, i, value)) else point
        return point

    def _lasts(self, rows: "_Rows", point: np.ndarray) -> bool:
        """Whether the rows also match for other data. With so few, any could be matched."""
        problems = self.null, self.problem
        if all(t.family or not t.observations for p in problems for t in p.likelihood.terms):
            return True
        columns = [
            {c.label: c.position for c in p.likelihood.structure.columns.values() if c.label}
            for p in problems
        ]
        found, common = [], columns[0].keys() & columns[1].keys()
        for problem, own, x in zip(problems, columns, (self.small.solution.x, point), strict=True):
            inputs = list(problem.inputs)
            for i in map(own.__getitem__, common):
                inputs[i] = inputs[i] + 1 if inputs[i].dtype.kind == "f" else inputs[i]
            found.append(evaluate.call(problem._replace(inputs=tuple(inputs)), rows, x))
        return bool(common) and np.allclose(found[0], found[1], self.eps**0.25, equal_nan=True)

    def _held(self, rows: "_Rows", point: np.ndarray) -> np.ndarray | None:
        """What stays put as the null's parameters vary; None if the alternative cannot follow."""
        theirs = evaluate.call(self.null, _Slopes(rows), np.asarray(self.small.solution.x))
        ours = self._slopes(rows, point)
        lengths = np.linalg.norm(theirs, axis=0)
        theirs = theirs[:, lengths > 0] / lengths[lengths > 0]
        moves, slack = np.linalg.lstsq(ours, theirs, rcond=self.eps**0.5)[0], self.eps**0.25
        if not np.all(np.abs(ours @ moves - theirs) < slack):
            return None
        return np.all(np.abs(moves) <= slack * np.abs(moves).max(axis=0), axis=1)


def _scalars(record: Record) -> dict[str, float]:
    """The value of every scalar parameter, free or fixed, by name."""
    arrays = record.layout.unpack(np.asarray(record.solution.x), record.fixed)
    return {
        scalar_name(slot, i): value
        for slot, array in zip(record.layout.slots, arrays, strict=True)
        for i, value in enumerate(np.ravel(array))
    }


@dataclasses.dataclass(frozen=True)
class _Rows:
    """All the log-densities of a model in one vector, in an order that two models may share."""

    merge: bool  # whether to add up the terms of one shape, whatever their order

    def __call__(self, objective: Objective, x: jax.Array) -> jax.Array:
        structure = objective.likelihood.structure
        wanted = [v for term in structure.terms for v in structure.ingredients(term)]
        values = objective.evaluate(x, wanted)
        arrays = [jnp.asarray(values[v], x.dtype) for v in wanted]
        by_shape: dict[tuple[int, ...], list[jax.Array]] = {}
        for array in arrays:
            by_shape.setdefault(array.shape, []).append(array)
        if self.merge:
            arrays = [functools.reduce(jnp.add, by_shape[shape]) for shape in sorted(by_shape)]
        return jnp.concatenate([array.ravel() for array in arrays])


@dataclasses.dataclass(frozen=True)
class _Slopes:
    rows: _Rows

    def __call__(self, objective: Objective, x: jax.Array) -> jax.Array:
        slopes: jax.Array = derivatives.jacobian(functools.partial(self.rows, objective), x)
        return slopes
