"""The executor of plain calls: it chooses between steps on the host and a fused loop."""

import functools
from collections.abc import Callable

import numpy as np

from jaxmle.engine import compile as policy
from jaxmle.engine import compiled_step, evaluate, fused, kernels, large_fit, precision
from jaxmle.engine.blocks import CORES, Blocks, padded
from jaxmle.engine.executor import Executor
from jaxmle.engine.fused import FEW
from jaxmle.engine.kernels import Ascents, Haste, Inputs, Kernel
from jaxmle.engine.problem import Problem
from jaxmle.engine.progress import SILENT, Progress
from jaxmle.ir import shortcuts
from jaxmle.ir.derivatives import lower_triangle
from jaxmle.ir.program import Values
from jaxmle.model.checks import has_invalid_values
from jaxmle.objective import verification
from jaxmle.objective.block_loop import FINISHED, SHARE
from jaxmle.objective.plan import INVALID, Plan
from jaxmle.solver.arrays import Numeric, take
from jaxmle.solver.linalg import LARGEST_SWEPT
from jaxmle.solver.records import QuadraticModel, SolverOptions, as_model
from jaxmle.solver.solution import CAUSE, LOGLIK, STATUS, STEPS, WORST_OK, from_rows
from jaxmle.solver.status import Cause, Status
from jaxmle.solver.tolerances import SAME_HEIGHT, STEPS_PER_ASCENT, noise

QUICK_STEPS = 32  # for the first ascent in a batch; most fits need under ten
USUAL_STEPS = 8  # for estimates of time
NARROW = 16  # lanes of a block of doubtful fits, or of a block whose steps the host takes
FEW_VALUES = 256  # lanes of a block that needs no derivatives, unless there are very many
# A fused loop cannot be interrupted, so it gets only the steps that it can take in this time. If
# those are very few, the model is so slow that fusing gains nothing.
FUSED_SECONDS, FEWEST_FUSED_STEPS = 1.0, 32
THREAD_SECONDS = 1e-3  # less work than this is not worth waking a thread for
# Lanes run one at a time if a step of them all takes less than this. For one set of data that is
# enough for a profile, which would not repay compiling a program for blocks.
LITTLE_SECONDS, LITTLE_BATCH_SECONDS = 0.02, 0.002
EXAMINING = kernels.expand_along, kernels.grouped_values  # what a doubtful fit of a batch calls
_CHECKED: Values = {INVALID: None}  # leaves the check of the data out of a program


class HostExecutor(Executor):
    """In a batch, the fits that do not converge quickly start again in narrow blocks.

    Such fits can be sensitive to rounding. Giving them the same compiled programs in a batch of
    any size, whatever ran before, makes each result depend on its own data alone.
    """

    def __init__(self, problem: Problem, progress: Progress = SILENT, narrow: bool = False) -> None:
        units = problem.weight_units() if problem.likelihood.weighted else None
        super().__init__(problem.likelihood, problem.settings.dtype, units, progress)
        self.problem, self.executables, self.blocks = problem, problem.executables, Blocks(problem)
        self.narrow = narrow
        # What counts is the time before this call: a call that is under way is not held up.
        self.seconds_before = dict(self.executables.host_seconds)
        self.known: dict[tuple[Plan, int], Values] = {}
        self.thinning = 1  # while it is above 1, ascents see only a sample of the rows

    def for_examination(self) -> HostExecutor:
        if self.problem.fits is None or self.narrow:
            return self
        return HostExecutor(self.problem.on_one_device(), self.progress, narrow=True)

    def run(self, kernel: Kernel, fits: np.ndarray, requests: np.ndarray) -> np.ndarray:
        plan, width = self._plan_and_width(kernel, len(fits))
        program = self.executables.kernel(kernel, plan, self.problem.per_fit, width)
        known = self._prepared(plan) if kernel is kernels.expand else {}
        if SHARE in known and len(fits) == width == 1:
            return self._on_all_cores(program, known, requests, plan)
        if kernel is kernels.along_pair and self._is_valid:
            known = _CHECKED
        elif kernel is not kernels.expand and large_fit.thinning_of(plan) > 1:
            known = self._kept(plan)
        answers = np.empty((len(fits), kernels.lengths(kernel, self.size)[1]), self.dtype)

        def work(some: slice) -> None:
            block = requests[some].astype(self.dtype, copy=False)
            block = block if len(block) == width else padded(block, width, self.dtype)
            found = program(self.blocks.inputs(fits[some], width), known, self.blocks.spread(block))
            answers[some] = np.asarray(found)[: len(fits[some])]

        seconds = len(fits) * self.executables.seconds(plan.jets)
        threaded = seconds > THREAD_SECONDS and kernel is not kernels.along_pair
        self.blocks.run(plan, work, len(fits), width, threaded, inverts=False)
        return answers

    def _on_all_cores(
        self, program: Callable[..., Numeric], known: Values, request: np.ndarray, plan: Plan
    ) -> np.ndarray:
        """Each thread sums its share of the rows, in one stage after another."""
        threads = CORES if self.thinning == 1 else 1
        sums = np.empty((threads, kernels.lengths(kernels.expand, self.size)[1]), self.dtype)
        finished = np.zeros_like(known[FINISHED])

        def work(stage: int, some: slice) -> None:
            share = np.array([some.start, threads, self.thinning, stage], np.int32)
            given = known | {SHARE: share, FINISHED: finished}
            sums[some] = np.asarray(program(self.blocks.shared, given, request))

        inner = [i for i in range(-len(plan.stages), -1) if plan.stages[i].parts[0].block]
        for stage in [*inner, -1] if threads > 1 else [-1]:
            self.blocks.run(plan, functools.partial(work, stage), threads, 1, inverts=False)
            finished[stage] = sums.sum(axis=0)
        return finished[-1:]

    def run_ascents(self, fits: np.ndarray, ascents: Ascents) -> np.ndarray:
        if self.problem.fits is None or self.narrow:
            return self._ascents(fits, ascents)
        rows = self._quick_ascents(fits, ascents.limited(QUICK_STEPS))
        unfinished = (rows[:, STATUS] > WORST_OK) & np.isfinite(rows[:, LOGLIK])
        if len(again := np.flatnonzero(unfinished)):
            rows[again] = self.for_examination().run_ascents(fits[again], take(ascents, again))
        return rows

    def _quick_ascents(self, fits: np.ndarray, ascents: Ascents) -> np.ndarray:
        """By the model's shortcuts, except in the fits where they change W."""
        if (cheaper := self._with_shortcuts()) is None:
            return self._ascents(fits, ascents)
        rows = cheaper._ascents(fits, ascents)
        end, unsure = from_rows(rows, self.size), np.arange(len(fits))
        if shortcuts.are_checked(self.likelihood.program):
            passed = Executor.failed_checks(cheaper, fits, end.x) == 0
            self.passed[fits[passed]], unsure = end.x[passed], unsure[~passed]
        loglik = end.loglik[unsure]
        with np.errstate(invalid="ignore"):
            gap = abs(self.values(fits[unsure], end.x[unsure]) - loglik)
            is_exact = gap <= SAME_HEIGHT + noise(loglik, np.zeros_like(gap))
        if len(again := unsure[~is_exact]):
            rows[again] = self._ascents(fits[again], take(ascents, again))
        return rows

    @functools.cached_property
    def passed(self) -> np.ndarray:
        """For each fit of a batch, a point that is known to pass the model's checks, or NaN."""
        return np.full((self.problem.fits or 0, self.size), np.nan, self.dtype)

    def failed_checks(self, fits: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self.problem.fits is None or not self.size:
            return super().failed_checks(fits, x)
        failed, new = np.zeros(len(fits), np.int32), (x != self.passed[fits]).any(axis=1)
        failed[new] = super().failed_checks(fits[new], x[new])
        return failed

    def _with_shortcuts(self) -> HostExecutor | None:
        if (cheaper := self.executables.with_shortcuts) is None:
            return None
        return HostExecutor(self.problem._replace(executables=cheaper), self.progress)

    def values_around(self, fits: np.ndarray, points: np.ndarray) -> np.ndarray:
        if not self.narrow or self.likelihood.convolves:
            return super().values_around(fits, points)
        # Points that share a lane share its data, and what is prepared from that.
        count, groups = points.shape[1], -(-points.shape[1] // kernels.GROUP)
        if count % kernels.GROUP:
            points = points[:, np.arange(groups * kernels.GROUP) % count]
        rows = points.reshape(len(fits) * groups, -1)
        found = self._normalised(kernels.grouped_values, fits.repeat(groups), rows)
        return found.reshape(len(fits), -1)[:, :count]

    def expand(self, fits: np.ndarray, x: np.ndarray) -> QuadraticModel:
        is_many = self.problem.fits and self._is_hot(self._fused_width(len(x)), len(x))
        if self._is_large or is_many:
            return self._expand(fits, x, np.ones(len(x), bool), None)
        return super().expand(fits, x)

    @property
    def _is_large(self) -> bool:
        """Whether it is one set of data, whose steps on the host use the fastest program."""
        return self.executables.is_heavy and self.problem.fits is None and self.blocks.on_cpu

    def _expand(
        self, fits: np.ndarray, x: np.ndarray, exact: np.ndarray, basis: np.ndarray | None
    ) -> QuadraticModel:
        if basis is None or not self._takes_pairs(len(x)):
            return super()._expand(fits, x, exact, basis)
        rows, columns, picked = lower_triangle(self.size)
        requests = np.empty((len(x), len(rows), 3 * self.size + 1), self.dtype)
        requests[..., : self.size], requests[..., -1] = x[:, None], exact[:, None]
        requests[..., self.size : -1] = np.concatenate([basis.mT[:, rows], basis.mT[:, columns]], 2)
        lanes = np.zeros(len(x) * len(rows), int)
        found = self._normalised(kernels.along_pair, lanes, requests.reshape(len(lanes), -1))
        value, score, hessian = as_model(found.reshape(len(x), -1)[:, picked], self.size)
        return QuadraticModel(value, score, -hessian)

    @functools.cached_property
    def _is_valid(self) -> bool:
        inputs = [
            a if a is None else np.asarray(a)
            for a in self.problem.inputs[: len(self.likelihood.traced.slots)]
        ]
        return not any(has_invalid_values(self.likelihood, inputs).values())

    def _takes_pairs(self, count: int) -> bool:
        is_small = self.executables.seconds(jets=False) < policy.UNOPTIMISED_SECONDS
        is_plain = self.problem.fits is None and self.blocks.on_cpu and not self.blocks.devices
        return is_plain and is_small and self.likelihood.suits_jets and self._is_little(count)

    def _is_little(self, count: int) -> bool:
        """Whether so many lanes can run one at a time, which needs no program for blocks."""
        seconds = count * (self.executables.seconds(jets=False) + policy.STEP_SECONDS / 20)
        most = LITTLE_SECONDS if self.problem.fits is None else LITTLE_BATCH_SECONDS
        return not self.narrow and (count <= FEW or seconds < most)

    def _ascents(self, fits: np.ndarray, ascents: Ascents) -> np.ndarray:
        """Choose how to run them, and verify a rewritten program when it is first used."""
        executables, width = self.executables, self._fused_width(len(fits))
        is_hot = width in executables.fused_widths or self._is_hot(width, len(fits))
        if is_hot or executables.is_heavy:
            return self._verified(fits, ascents, width if is_hot else 0)

        rows = self.ascend_on_host(fits, ascents, kernels.expand_along)
        evaluations = rows[:, STEPS] + 1
        executables.host_seconds[width] += self._host_seconds(evaluations.sum(), evaluations.max())
        # Forward mode spreads a NaN derivative to every parameter. Jets keep them apart.
        broken = np.flatnonzero(rows[:, CAUSE] == Cause.DERIVATIVE.value)
        if len(broken) and executables.rewritten.jets:
            rows[broken] = self._verified(fits[broken], take(ascents, broken), 0)
        return rows

    def _is_hot(self, width: int, count: int) -> bool:
        if self.narrow or (self.blocks.devices and self.problem.fits is not None):
            return True
        ahead = self._host_seconds(USUAL_STEPS * count, USUAL_STEPS) if count > 1 else 0
        spent = self.executables.host_seconds.get(width, 0) + ahead
        if self.problem.fits is not None:
            return spent > policy.HOT_SECONDS
        return self.seconds_before.get(width, 0) > policy.HOT_SECONDS or spent > policy.FUSE_SECONDS

    def _host_seconds(self, evaluations: float, steps: float) -> float:
        """What fusing would save."""
        per_lane = policy.CALL_SECONDS if self._is_large else self.executables.seconds(jets=False)
        per_lane += policy.LANE_SECONDS * self.size**2
        return evaluations * per_lane + steps * policy.STEP_SECONDS

    def _verified(self, fits: np.ndarray, ascents: Ascents, width: int) -> np.ndarray:
        """With the fastest program: fused in blocks of `width` lanes, or with 0, on the host."""
        executables = self.executables
        rows = self._with_fastest(fits, ascents, width)
        if executables.verified is not None:
            return rows
        if not executables.fastest.is_rewritten:
            executables.verified = True
            return rows
        # The rewritten program is compared where it matters: at a maximum, if one was found.
        lane = np.argmax(2 * (rows[:, STATUS] <= WORST_OK) + np.isfinite(rows[:, LOGLIK]))[None]
        x = from_rows(rows[lane], self.size).x
        only_evaluate = SolverOptions(max_steps=0, accuracy=0, exact_steps=1)
        table = np.array([only_evaluate[: ascents.options.shape[1]]], self.dtype)
        there = take(ascents, lane)._replace(x0=x, options=table)
        end = from_rows(self._with_fastest(fits[lane], there, width)[0], self.size)
        with np.errstate(all="ignore"):
            model = QuadraticModel(end.loglik, end.score, -end.hessian)
            direction = verification.direction_at(x[0], model.curvature)
            one = (
                self.problem if self.problem.fits is None else self.problem.take(int(fits[lane[0]]))
            )
            reference = evaluate.as_written_along(one, x[0], direction)
            reference = QuadraticModel(*(part / there.unit[0, 0] for part in reference))
            if verification.is_finite(reference):
                executables.verified = bool(verification.agrees(model, x[0], direction, reference))
        return rows if executables.verified is not False else self._ascents(fits, ascents)

    def _with_fastest(self, fits: np.ndarray, ascents: Ascents, width: int) -> np.ndarray:
        thinning = large_fit.thinning_of(self.executables.fastest)
        if thinning == 1 or self.problem.fits is not None:
            return self._fused_or_on_host(fits, ascents, width)

        def ascend(ascents: Ascents, thinning: int) -> np.ndarray:
            self.thinning, seconds = thinning, self.executables.seconds(jets=True)
            # The few steps on all the rows gain more from threads than from a fused loop.
            is_slow = thinning == 1 and CORES > 1 and seconds > policy.STEP_SECONDS
            return self._fused_or_on_host(fits, ascents, 0 if is_slow else width)

        if len(fits) > 1:
            return ascend(ascents, 1)
        return large_fit.by_way_of_sample(ascend, ascents, thinning)

    def _fused_or_on_host(self, fits: np.ndarray, ascents: Ascents, width: int) -> np.ndarray:
        plan = self.executables.fastest
        lanes = width // len(self.blocks.devices or [None]) or 1
        steps = FUSED_SECONDS // (lanes * self.executables.seconds(plan.jets) + 1e-9)
        if not width or (steps < FEWEST_FUSED_STEPS and self.blocks.on_cpu):
            if step := self._compiled_step() if len(fits) == 1 else None:
                expand = functools.partial(self._normalised, kernels.expand, fits)
                rows = step.ascend(ascents, expand, self.progress)
            else:
                rows = self.ascend_on_host(fits, ascents, kernels.expand)
            # With a cold cache, a step on NumPy takes twice its usual time.
            seconds = (0.5 if step else 2) * policy.STEP_SECONDS * (rows[:, STEPS].max() + 1)
            self.executables.host_seconds[self._fused_width(len(fits))] += seconds
            return rows
        self.executables.fused_widths.add(width)
        known = self._prepared(plan) if large_fit.thinning_of(plan) > 1 else {}
        is_limited = steps < STEPS_PER_ASCENT and self.blocks.on_cpu
        limited = ascents.limited(steps) if is_limited else ascents
        # Doubtful fits take so many steps that starting one again costs more than waiting for it.
        haste = Haste.NONE if self.narrow else Haste.DAMPINGS
        rows = fused.ascend_in_blocks(
            self.blocks, fits, limited, width, known, self.progress, haste
        )
        if not is_limited:
            return rows
        cut_off = (rows[:, STATUS] == Status.MAX_STEPS.value) & (ascents.options[:, 0] > steps)
        if len(again := np.flatnonzero(cut_off)):
            rows[again] = self.ascend_on_host(fits[again], take(ascents, again), kernels.expand)
        return rows

    def _compiled_step(self) -> compiled_step.CompiledStep | None:
        """A small model would not repay it, and a very slow one has no use for it."""
        is_quick = self.executables.seconds(jets=True) < policy.SLOW_SECONDS
        suits = self.executables.is_heavy and is_quick and self.size <= LARGEST_SWEPT
        poles = (False,) * self.size if self.poles is None else tuple(self.poles.tolist())
        return compiled_step.step_for(poles, self.dtype) if suits and self.blocks.on_cpu else None

    def _fused_width(self, count: int) -> int:
        if self.problem.fits is None and (count <= FEW or self.blocks.devices):
            return 1
        # Only a plan tells whether jets suit a model, and a small job would not repay making it.
        jets = self.likelihood.suits_jets
        jets = jets or (self.problem.fits is not None and self.executables.rewritten.jets)
        width = self.executables.width(self.dtype, jets)
        if self.narrow:
            is_lanewise = kernels.takes_lanewise_steps(self.size, width)
            on_cpu = kernels.FEWEST_LANEWISE_LANES if is_lanewise else NARROW
            return min(width, on_cpu if self.blocks.on_cpu else NARROW**2)
        return fused.width_for(self.blocks, count, width * len(self.blocks.devices or [None]))

    def _plan_and_width(self, kernel: Kernel, count: int) -> tuple[Plan, int]:
        executables, devices = self.executables, self.blocks.devices
        is_frequent = kernel is kernels.expand or (self.narrow and kernel in EXAMINING)
        plan = executables.fastest if is_frequent else executables.general
        if self.problem.fits is None and devices:
            return plan, 1
        if kernel in (kernels.values, kernels.failed_check):
            width = executables.width(self.dtype, plan.jets, derivatives=False)
            if count > width and not self.narrow:
                plan = executables.fastest if executables.verified else plan
            else:
                width = min(width, FEW_VALUES)
        elif kernel is kernels.grouped_values:
            width = executables.width(self.dtype, plan.jets, derivatives=False)
            width = min(max(width // kernels.GROUP, 1), 4 * NARROW)
        elif kernel is kernels.along_pair:
            width = len(lower_triangle(self.size)[0])
        elif kernel is kernels.expand:
            width = self._fused_width(count) // len(devices or [None])
        else:
            jets = plan.jets_along_basis
            width = min(executables.width(self.dtype, jets), NARROW * (4 if jets else 1))
            width = 1 if self._is_little(count) else width
        return plan, width * len(devices or [None])

    def _kept(self, plan: Plan) -> Values:
        """For one set of data, what does not depend on the parameters is computed once."""
        if self.problem.fits is not None:
            return {}
        if (plan, 0) not in self.known:
            with precision.scope(self.dtype):
                prepare = self.executables.program(_prepare, plan)
                self.known[plan, 0] = prepare(self.blocks.shared) if plan.kept else {}
            if not plan.kept and large_fit.thinning_of(plan) > 1 and self._is_valid:
                self.known[plan, 0] = _CHECKED
        return self.known[plan, 0]

    def _prepared(self, plan: Plan) -> Values:
        """`_kept`, and for very many rows those of the current sample."""
        if self.problem.fits is not None or large_fit.thinning_of(plan) == 1:
            return self._kept(plan)
        if (key := (plan, self.thinning)) not in self.known:
            arrays = dict(zip(plan.program.inputs, self.blocks.shared, strict=True))
            rows = large_fit.rows_for_blocks(plan, arrays | self._kept(plan), self.thinning)
            sums = len(plan.stages), kernels.lengths(kernels.expand, self.size)[1]
            share = np.array([0, 1, self.thinning, -1], np.int32)
            whole = {SHARE: share, FINISHED: np.zeros(sums, self.dtype)}
            self.known[key] = self._kept(plan) | rows | whole
        return self.known[key]


def _prepare(plan: Plan, inputs: Inputs) -> Values:
    return {k: v for k, v in plan.prepare(inputs).items() if k not in plan.program.inputs}
