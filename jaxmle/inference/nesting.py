"""Find a fitted null model as a point of the alternative, which verifies that it is nested.

W alone cannot be searched for, since any height below the maximum is reached somewhere. So the
point is either guessed from the null's own values, and then has its W, or is the one at which
every row has the log-density that the null gives it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.engine import evaluate
from jaxmle.engine.record import Record
from jaxmle.inference.profiler import scales_of
from jaxmle.inference.same_data import Fitted
from jaxmle.ir import derivatives
from jaxmle.model.likelihood import Likelihood
from jaxmle.model.parameters import Layout, scalar_names
from jaxmle.objective.objective import Objective
from jaxmle.solver.arrays import Numeric, array_module

MOST_RENAMINGS = 120  # ways of matching the null's parameters to those with other names
MOST_SWITCHES = 20  # parameters that are each tried as the one that turns the others off
MOST_EVALUATIONS = 60  # of one least-squares search
FAR = (40.0, 1e13)  # where a logarithm, and a number such as a dispersion, has reached its limit
SPECIAL = (0.0, 1.0, *(sign * size for size in FAR for sign in (1, -1)))

Box = tuple[Numeric, Numeric]  # the alternative's bounds
# For each of the alternative's scalars: where in `pool` its value is, and whether it is held.
Guess = tuple[tuple[int, ...], tuple[bool, ...]]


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
        self.scales = scales_of(jax.tree.map(np.asarray, large.solution))
        self.eps = float(np.finfo(self.best.dtype).eps)

    def is_null(self, point: np.ndarray) -> bool:
        """Whether a point is allowed, and has the null's W."""
        allowed = is_allowed(point, self.lower, self.upper)
        return bool(allowed and same_height(self._value(point), self.height, point.dtype))

    def by_values(self, far: bool) -> Found | None:
        """Try each of the `guesses`."""
        layout, idle = self.small.layout, np.asarray(self.small.solution.direction) != 0
        varied = [name for name, flag in zip(layout.names, idle, strict=True) if not flag]
        scalars = scalars_of(jax.tree.map(np.asarray, self.small))
        values = pool(scalars, self.best, self.lower, self.upper)
        for sources, held in guesses(layout, varied, self.problem.layout, far):
            if self.is_null(point := values[list(sources)]):
                return point, np.array(held)
        return None

    def by_rows(self) -> Found | None:
        """Match the log-densities of the rows by least squares, for any other parametrisation."""
        x = np.asarray(self.small.solution.x)
        several = max(len(p.likelihood.terms) for p in (self.null, self.problem)) > 1
        for rows in map(Rows, (False, True) if several else (False,)):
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
        """See the function `described`."""
        box, tried = (self.lower, self.upper), np.flatnonzero(held)
        heights = np.array(
            list(map(self._value, probes(point, self.best, self.scales, box, tried)))
        )
        return described(self.problem.likelihood, point, held, box, tried, heights)

    def _value(self, point: np.ndarray) -> float:
        return float(evaluate.call(self.problem, Objective.value, point))

    def _slopes(self, rows: Rows, point: np.ndarray) -> np.ndarray:
        slopes = evaluate.call(self.problem, Slopes(rows), point)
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
        self, rows: Rows, target: np.ndarray, start: np.ndarray, free: np.ndarray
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
            gap = evaluate.call(self.problem, rows, point) - target
            return bool(rows_match(gap, target)) and self.is_null(point)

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

    def _lasts(self, rows: Rows, point: np.ndarray) -> bool:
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

    def _held(self, rows: Rows, point: np.ndarray) -> np.ndarray | None:
        """What stays put as the null's parameters vary; None if the alternative cannot follow."""
        theirs = evaluate.call(self.null, Slopes(rows), np.asarray(self.small.solution.x))
        follows, held = followed(self._slopes(rows, point), theirs)
        return held if follows else None


# What follows works on NumPy's arrays and on JAX's, for `embedding` shares it.


def scalars_of(record: Record) -> Numeric:
    """The value of every scalar parameter, free or fixed, along the last axis."""
    arrays = record.layout.unpack(record.solution.x, record.fixed)
    sizes = (math.prod(slot.shape) for slot in record.layout.slots)
    flat = [a.reshape(*record.shape, size) for a, size in zip(arrays, sizes, strict=True)]
    return array_module(*flat).concatenate([*flat, record.solution.x[..., :0]], axis=-1)


def pool(scalars: Numeric, best: Numeric, lower: Numeric, upper: Numeric) -> Numeric:
    """The values that guesses are made of."""
    xp = array_module(scalars, best, lower, upper)
    return xp.concatenate([scalars, best, lower, upper, np.array(SPECIAL)]).astype(best.dtype)


def guesses(null: Layout, varied: Sequence[str], alternative: Layout, far: bool) -> Iterator[Guess]:
    """Give the null's values to some of the parameters, and special values to the rest."""
    known = {name: i for i, name in enumerate(n for s in null.slots for n in scalar_names(s))}
    names, size = alternative.names, alternative.size
    best, lower, upper = len(known) + np.arange(3 * size).reshape(3, size)
    zero, one, *limits = len(known) + 3 * size + np.arange(len(SPECIAL))
    renamed = [known[name] for name in varied if name not in names]
    spare = [i for i, name in enumerate(names) if name not in known]
    seen = set()
    for places in itertools.islice(itertools.permutations(spare, len(renamed)), MOST_RENAMINGS):
        base = np.array([known.get(name, own) for name, own in zip(names, best, strict=True)])
        base[list(places)] = renamed
        rest = np.isin(np.arange(size), np.setdiff1d(spare, places))
        held = tuple(name not in varied and i not in places for i, name in enumerate(names))
        masks = [*np.eye(size, dtype=bool)[rest][:MOST_SWITCHES], rest]
        for special, mask in itertools.product(limits if far else [zero, lower, upper, one], masks):
            if (guess := (tuple(np.where(mask, special, base).tolist()), held)) not in seen:
                seen.add(guess)
                yield guess


def is_allowed(point: Numeric, lower: Numeric, upper: Numeric) -> Numeric:
    """Whether a point is finite and within the bounds."""
    return ((lower <= point) & (point <= upper) & (abs(point) < np.inf)).all()


def same_height(value: Numeric, height: Numeric, dtype: np.dtype) -> Numeric:
    """Whether W at a point is the null's."""
    return abs(value - height) < 1e-6 + 1e3 * float(np.finfo(dtype).eps) * abs(height)


def rows_match(gap: Numeric, target: Numeric) -> Numeric:
    """Whether the log-densities at a point, which are `gap` from the null's, are the same."""
    return (abs(gap) < float(np.finfo(gap.dtype).eps) ** 0.4 * (1 + abs(target))).all()


def followed(ours: Numeric, theirs: Numeric) -> tuple[Numeric, Numeric]:
    """Whether the alternative's rows can follow the null's, and which parameters then stay put.

    The arguments are the derivatives of both models' rows in their own parameters.
    """
    xp, eps = array_module(ours, theirs), float(np.finfo(theirs.dtype).eps)
    if not theirs.shape[1]:
        return xp.array(True), xp.ones(ours.shape[1], bool)
    lengths = xp.linalg.norm(theirs, axis=0)
    theirs = xp.where(lengths > 0, theirs / xp.where(lengths > 0, lengths, 1), 0)
    moves, slack = xp.linalg.lstsq(ours, theirs, rcond=eps**0.5)[0], eps**0.25
    follows = (abs(ours @ moves - theirs) < slack).all()
    return follows, (abs(moves) <= slack * abs(moves).max(axis=0)).all(axis=1)


def probes(point: Numeric, best: Numeric, scales: Numeric, box: Box, tried: np.ndarray) -> Numeric:
    """The point, and then with each `tried` parameter an error down, one up, and at its best."""
    xp, moves = array_module(point, best), np.eye(len(point), dtype=bool)[tried]
    places = (xp.clip(place, *box) for place in (point - scales, point + scales, best))
    moved = [xp.where(moves, place, point) for place in places]
    return xp.concatenate([point[None], *moved]).astype(point.dtype)


def described(
    likelihood: Likelihood,
    point: Numeric,
    held: Numeric,
    box: Box,
    tried: np.ndarray,
    heights: Numeric,
) -> Null:
    """Tell the parameters that have no effect from those that are on a bound or at a limit.

    `heights` are W at the `probes`.
    """
    slack = 1e-9 + min(500 * float(np.finfo(point.dtype).eps), 5e-7) * abs(heights[0])
    changes = (abs(heights[1:] - heights[0]) > slack).reshape(3, len(tried), 1)
    down, up, at_best = (changes & np.eye(len(point), dtype=bool)[tried]).any(axis=1)
    level = held & ~down & ~up
    flat, at_end = level & ~at_best, (point <= box[0]) | (point >= box[1]) | (level & at_best)
    # W ignores the sign of a width, so zero is its bound whether or not that is declared.
    if (even := likelihood.symmetries.even) is not None:
        at_end |= even & (point == 0)
    return Null(point, held, flat, held & ~flat & at_end)


@dataclasses.dataclass(frozen=True)
class Rows:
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
class Slopes:
    """The derivatives of the rows in the parameters."""

    rows: Rows

    def __call__(self, objective: Objective, x: jax.Array) -> jax.Array:
        slopes: jax.Array = derivatives.jacobian(functools.partial(self.rows, objective), x)
        return slopes
