"""Solve a problem with latent variables, with as accurate an integral as the estimates need."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmle.engine import precision
from jaxmle.engine.build import update_problem
from jaxmle.engine.modes import compiled, compiling_modes, inputs_at, method_of, peak
from jaxmle.engine.problem import Problem
from jaxmle.engine.solve import solve
from jaxmle.latent import quadrature, spreads
from jaxmle.latent.integral import Mode
from jaxmle.latent.marginal import Method
from jaxmle.model import checks
from jaxmle.model.likelihood import Likelihood
from jaxmle.solver.arrays import Numeric
from jaxmle.solver.solution import Solution
from jaxmle.solver.tolerances import NOTABLE_SHIFT

SETTLED_SHIFT, SETTLED_HEIGHT = 1e-3, 2e-4  # what more nodes may change, in errors and in W
STEP = 0.25  # errors, of the differences that give the slope of a correction
DRAWN_ELEMENTS, FEWEST_DRAWS, MOST_DRAWS = 2_000_000, 16, 1000
MOST_ROUNDS = 6


class Integrated(NamedTuple):
    """A solution, with the problem that it belongs to and a sentence about its integral."""

    problem: Problem
    solution: Solution
    note: str = ""
    is_alarming: bool = False


def solve_latent(problem: Problem, warm: bool) -> Integrated:
    """Add nodes until the estimates stop moving, or else judge Laplace's method."""
    if problem.fits is not None or precision.under_transform():
        return Integrated(problem, solve(problem, warm))
    try:
        solution = _solve_from_mode(problem, warm)
    except ValueError:
        _explain_start(problem)
        raise
    shift = None
    with precision.scope(problem.settings.dtype):
        for _ in range(MOST_ROUNDS):
            nodes = method_of(problem).nodes
            if not _has_stale_floor(problem, solution.x):
                if not problem.settings.adds_nodes or not solution.at_top:
                    break
                nodes, shift = _Surroundings(problem, solution).judge()
                if nodes == method_of(problem).nodes:
                    break
            problem = with_nodes(problem, solution.x, nodes)
            earlier, solution, shift = solution, _solve_from_mode(problem, warm=True), None
            solution = solution._replace(steps=np.asarray(solution.steps + earlier.steps))
    return Integrated(problem, solution, *_described(problem, shift))


def _solve_from_mode(problem: Problem, warm: bool) -> Solution:
    """Each evaluation searches for the mode, which takes fewer steps from that of the start."""
    method, dtype = method_of(problem), problem.settings.dtype
    with precision.scope(dtype):
        inputs = inputs_at(problem.layout, problem.inputs, problem.start)
        mode = peak(method, inputs)
    if not np.isfinite(mode.penalty):
        return solve(problem, warm)
    joint = method.model.joint
    starts = dict(
        zip(method.model.positions, joint.unpack(np.asarray(mode.u)).values(), strict=True)
    )
    nearer = tuple(starts.get(i, array) for i, array in enumerate(problem.inputs))
    with compiling_modes(problem, inputs, mode):
        return solve(problem._replace(inputs=nearer), warm)


def with_nodes(problem: Problem, x: np.ndarray, nodes: int) -> Problem:
    """The problem with this many nodes, started at `x`."""
    settings = problem.settings._replace(nodes=nodes)
    return update_problem(problem._replace(settings=settings), x, None, None, None)


class _Surroundings:
    """The modes at the estimates and a little way along each parameter, to try corrections on."""

    def __init__(self, problem: Problem, solution: Solution) -> None:
        self.method, self.size = method_of(problem), problem.likelihood.largest
        x, errors = solution.x, np.nan_to_num(solution.errors)
        self.covariance, self.errors = np.nan_to_num(solution.covariance), errors
        # Each moves with the others held, which is a short way if they are correlated.
        with np.errstate(all="ignore"):
            steps = np.where(errors > 0, STEP / np.sqrt(abs(np.diag(solution.hessian))), 0)
        self.steps = np.where(x + steps < problem.upper, steps, -steps)
        points = [x, *(x + np.diag(self.steps)[errors > 0])]
        self.inputs = [inputs_at(problem.layout, problem.inputs, point) for point in points]
        self.modes = [peak(self.method, inputs) for inputs in self.inputs]

    def judge(self) -> tuple[int, np.ndarray]:
        """The nodes to use, and how far each estimate may still be off, in its errors."""
        block, nodes = self.method.block, self.method.nodes
        if block is None or block > quadrature.LARGEST_BLOCK:
            draws = int(np.clip(DRAWN_ELEMENTS // self.size, FEWEST_DRAWS, MOST_DRAWS))
            pairs = zip(self.inputs, self.modes, strict=True)
            terms = [float(_next_term(self.method, *pair, static=draws)) for pair in pairs]
            return nodes, self._shift(terms)
        ladder = [count for count in quadrature.ladder(block) if count > nodes]
        # At the top of the ladder, the rule before it shows how far the estimates still move.
        ladder = ladder or quadrature.ladder(block)[-2:-1]
        correction = functools.cache(self._by_quadrature)
        for count in ladder:
            # The other points are asked only once W itself has settled.
            is_level = abs(correction(count, 0) - correction(nodes, 0)) < SETTLED_HEIGHT
            if is_level or count == ladder[-1]:
                points = range(len(self.modes))
                shift = self._shift([correction(count, i) - correction(nodes, i) for i in points])
                if is_level and np.all(abs(shift) < SETTLED_SHIFT):
                    break
            nodes = max(count, nodes)
        return nodes, shift

    def _by_quadrature(self, nodes: int, point: int) -> float:
        if nodes == 1:
            return 0.0
        rule = quadrature.rule(nodes, self.method.block or 0)
        padded = np.pad(rule, ((0, quadrature.MOST_POINTS - len(rule)), (0, 0)))
        inputs, mode = self.inputs[point], self.modes[point]
        return float(_correction(self.method, inputs, mode, padded, len(rule)))

    def _shift(self, change: list[float]) -> np.ndarray:
        """Of the maximum, in errors, if W changed so much at the points."""
        varied, slopes = self.errors > 0, np.zeros(len(self.errors))
        slopes[varied] = np.nan_to_num(np.subtract(change[1:], change[0])) / self.steps[varied]
        return self.covariance @ slopes / np.where(varied, self.errors, 1)


@compiled
def _correction(
    method: Method, inputs: Sequence[Numeric], mode: Mode, rule: Array, count: Array
) -> Array:
    return method.integrand(inputs).correction(mode, rule, count)


@compiled
def _next_term(method: Method, inputs: Sequence[Numeric], mode: Mode, static: int) -> Array:
    return method.integrand(inputs).next_term(mode, static)


def _has_stale_floor(problem: Problem, x: np.ndarray) -> bool:
    """Whether a spread ended near a floor that was set at a start of quite another scale."""
    method = method_of(problem)
    inputs, (pattern, floors) = method.split(inputs_at(problem.layout, problem.inputs, x))
    near = [
        (inputs[i] < spreads.REACH * floor) & (floor > 0)
        for i, floor in zip(method.model.small, floors, strict=True)
    ]
    if not any(map(np.any, near)):
        return False
    fresh = method.model.floors(pattern, list(map(np.asarray, inputs)))
    return any(
        np.any(flags & (new > 0) & ((new < old / 10) | (new > 10 * old)))
        for flags, old, new in zip(near, floors, fresh, strict=True)
    )


def _described(problem: Problem, shift: np.ndarray | None) -> tuple[str, bool]:
    method, names = method_of(problem), ", ".join(problem.settings.latent)
    how = "Laplace's method"
    if method.nodes > 1:
        how = f"adaptive Gauss-Hermite quadrature with {method.nodes} nodes"
        how += f" along each of {method.block} axes" * (method.block != 1)
    note = f"Integrated over {sum(method.model.joint.sizes):,} latent values ({names}) by {how}."
    if shift is None or not shift.size:
        return note, False
    worst = int(abs(shift).argmax())
    size, name = abs(shift[worst]), problem.layout.names[worst]
    if size < NOTABLE_SHIFT:
        return (
            f"{note} Its estimated bias is under {max(np.ceil(100 * size), 1) / 100:g} errors.",
            False,
        )
    return (
        f"{note} That is not accurate here: it is estimated to bias {name} by {size:.2g} errors. "
        "The data say too little about each latent value for its distribution to be near normal. "
        "toys() measures the bias.",
        True,
    )


def _explain_start(problem: Problem) -> None:
    """Raise the cause, if the marginal W is not finite at the start."""
    method = method_of(problem)
    joint, inputs = method.model.traced, inputs_at(problem.layout, problem.inputs, problem.start)
    with precision.scope(problem.settings.dtype):
        if np.isfinite(peak(method, inputs).penalty):
            return
        rows = jax.tree.map(np.asarray, _rows(method, inputs))
    if not all(np.isfinite(term).all() for term in rows):
        whole = Likelihood(joint, problem.layout.free)
        raise checks.explain_start(whole, method.split(inputs)[0], rows) from None
    names = ", ".join(problem.settings.latent)
    raise ValueError(
        f"At the start, the model has no smooth peak in its latent variables ({names}), so it "
        "cannot be integrated over them. Each element needs a density, such as "
        "jm.observe(u, Normal(0, sd)), or data that determine it, and W needs second derivatives "
        "in them. If it has those, choose a nearer `start`."
    ) from None


@compiled
def _rows(method: Method, inputs: Sequence[Numeric]) -> list[Array]:
    joint = method.model.joint
    return joint.program.run(method.integrand(inputs).values, joint.rows)
