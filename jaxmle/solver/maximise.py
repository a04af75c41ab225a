"""What follows an ascent that was not conclusive: examine its end, and try again.

This runs on the host, for many lanes together. What happens to a lane depends on that lane alone.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.solver import cma_es, tolerances
from jaxmle.solver.arrays import Numeric, diagonals, put, take
from jaxmle.solver.diagnosis import diagnose
from jaxmle.solver.polish import Polished, polish
from jaxmle.solver.rays import Survey, shrink, survey
from jaxmle.solver.records import Lanes, SolverOptions
from jaxmle.solver.solution import Solution
from jaxmle.solver.status import Cause, Status
from jaxmle.solver.tolerances import SAME_HEIGHT, STEPS_PER_ASCENT

# Each attempt's first radius, its scaling, and whether it keeps to the Hessian. They fail on
# different problems. The second sets out from beside the first one's end, to break a symmetry.
ATTEMPTS = np.array([(0.5, 0.25, 0), (0.5, 0.25, 0), (0.25, 0.25, 1), (0.1, 0, 0), (1, 0.75, 1)])
RUNAWAY_GAIN = 2 * tolerances.SLOW_GAIN  # what a runaway may have left to gain when it is stopped
MOST_RESUMPTIONS = 4  # of one attempt, from a higher point that the examination found
LEVEL_SLOPE = 0.01  # over the distance in which W falls by a half; beside a kink it is about 0.5
FEWEST_ASCENT_STEPS = 100  # a budget of so few is not shared
HUGE_GROWTH, MUCH_FURTHER, LEVEL_GAIN = 1e4, 100, 0.1  # two factors, and a gain in W


class Outcome(NamedTuple):
    solution: Solution
    # Columns along which the curvature is well conditioned, and others of zeros. None if unwanted.
    basis: Numeric


class _Examination(NamedTuple):
    outcome: Outcome
    overtaken: np.ndarray  # whether a higher point is in sight
    highest: np.ndarray  # that point, or else the end itself
    beside: np.ndarray  # a point off the axes that are not identified
    widths: np.ndarray  # for a search by values, or zeros if none is called for


class _Progress(NamedTuple):
    best: Outcome
    start: np.ndarray  # of the next ascent
    widths: np.ndarray  # where not all zero, a search by values comes before that ascent
    attempt: np.ndarray
    resumptions: np.ndarray
    steps: np.ndarray


def steps_per_ascent(max_steps: int) -> int:
    """An ascent that creeps along a crease must leave steps for what follows its examination."""
    return min(max(max_steps // 2, min(max_steps, FEWEST_ASCENT_STEPS)), STEPS_PER_ASCENT)


def is_doubtful(end: Solution, options: SolverOptions) -> Numeric:
    """Whether there is more to find out about the end of a first ascent, and steps left for it."""
    no_start = (end.status == Status.NOT_FINITE.value) & (end.cause == Cause.PLAIN.value)
    hopeless = no_start & (not options.rescue_starts)
    return ~end.ok & ~hopeless & (end.steps < options.max_steps) & (options.attempts > 0)


def maximise(lanes: Lanes, end: Solution, options: SolverOptions) -> Outcome:
    """The best of up to `options.attempts` attempts, of which the first has reached `end`."""
    count = len(end.x)
    live, zeros = np.arange(count), np.zeros((3, count), np.int32)
    best = take(Outcome(end, end.basis), live)
    progress = _Progress(best, lanes.x0.copy(), np.zeros_like(lanes.x0), *zeros)
    is_brief = _is_brief(options)
    some, before, is_news = lanes, take(progress, live), np.ones(count, bool)
    with np.errstate(all="ignore"):
        while True:
            budget = np.where(is_news, options.max_steps - before.steps - end.steps, 0)
            found = _examine(some, end, budget, options)
            if is_brief and options.attempts > 1:
                _postpone_searches(found, before.attempt + before.resumptions == 0)
            after, done = _plan(before, found, some.x0, options)
            put(progress, live, after)
            live = live[~done]
            if not len(live):
                return best._replace(solution=best.solution._replace(steps=progress.steps))
            some, before = lanes.take(live), take(progress, live)

            # To save examinations, all the fresh attempts run together and only one end is kept.
            together = is_brief & (before.resumptions == 0)
            counts = np.where(together, options.attempts - before.attempt, 1)
            ends = _ascend_again(some, before, counts, options, is_brief)
            end, is_news = _best_of(ends, counts, before.best.solution, together)
            before.attempt[:] += counts - 1


def _is_brief(options: SolverOptions) -> bool:
    """A small budget of steps also limits the examinations, as very many rows do."""
    return options.max_steps < STEPS_PER_ASCENT or options.is_costly


def _ascend_again(
    lanes: Lanes, progress: _Progress, counts: np.ndarray, options: SolverOptions, is_brief: bool
) -> Solution:
    """Each lane's next `counts` attempts, one after another in the result."""
    start = progress.start
    if len(rows := np.flatnonzero(progress.widths.any(axis=1))):
        some = lanes.take(rows).on_side_of(start[rows])
        start[rows] = cma_es.search(some, start[rows], progress.widths[rows], is_brief)
    lane, later = np.nonzero(np.arange(counts.max()) < counts[:, None])
    radius, scaling, exact = ATTEMPTS[progress.attempt[lane] + later].T
    # Without a diagnosis so far, a share is kept for the examination and for what it leads to.
    is_open = (counts > 1) & (progress.best.solution.status == Status.STALLED)
    shares = (options.max_steps - progress.steps) // (counts + is_open)
    options = options._replace(
        max_steps=np.minimum(shares, steps_per_ascent(options.max_steps))[lane],
        exact_steps=np.where(exact, np.inf, options.exact_steps),
        radius=radius,
        scaling=scaling,
    )
    some = lanes.take(lane)
    starts = np.where(later[:, None] > 0, some.x0, start[lane])
    return lanes.executor.ascend(some.fits, starts, some.bounds, options)


def _best_of(
    ends: Solution, counts: np.ndarray, best: Solution, together: np.ndarray
) -> tuple[Solution, np.ndarray]:
    """Each lane's first maximum that nothing earlier is above, or else its highest end.

    The second result is false where attempts that ran `together` have all failed, no higher than
    a `best` end that is already understood. Such an end gets a W of -inf, which discards it.
    """
    used = np.arange(counts.max()) < counts[:, None]
    heights, ok = np.full(used.shape, -np.inf), np.zeros(used.shape, bool)
    heights[used], ok[used] = np.fmax(ends.loglik, -np.inf), ends.ok
    highest = np.fmax(np.maximum.accumulate(heights, axis=1), best.loglik[:, None])
    wins = ok & (heights >= highest - SAME_HEIGHT)
    firsts = counts.cumsum() - counts
    end = ends.take(
        firsts + np.where(wins.any(axis=1), wins.argmax(axis=1), heights.argmax(axis=1))
    )
    end.steps[:] = np.add.reduceat(ends.steps, firsts)

    margin = np.where(best.status == Status.NOT_SMOOTH, SAME_HEIGHT, RUNAWAY_GAIN)
    is_news = ~together | ~best.at_top | end.ok | (end.loglik >= best.loglik + margin)
    end.loglik[~is_news] = -np.inf
    return end, is_news


def _examine(
    lanes: Lanes, end: Solution, budget: np.ndarray, options: SolverOptions
) -> _Examination:
    """An end that is a plain maximum, or has no steps left, is taken as it is."""
    nowhere = np.zeros_like(end.x)
    found = _Examination(Outcome(end, end.basis), np.zeros(len(end.x), bool), end.x, end.x, nowhere)
    found = take(found, np.arange(len(end.x)))  # a copy of each array, to write to
    diverged = tolerances.diverged(end.x, lanes.x0, diagonals(end.covariance)).any(axis=1)
    if not len(rows := np.flatnonzero((~end.ok | diverged) & (budget > 0))):
        return found

    lanes, end = lanes.take(rows), end.take(rows)
    # The polish is cheap beside the rest, so only a small budget of steps cuts it short.
    point = polish(lanes, end, budget[rows], options.max_steps < STEPS_PER_ASCENT)
    is_brief = _is_brief(options)
    rays = _with_levelled_runaways(lanes, point, survey(lanes, point, is_brief))
    solution = _snapped_to_bounds(lanes, diagnose(lanes, end, point, rays))
    status, cause, value = solution.status, solution.cause, solution.loglik
    clearly_above = value + SAME_HEIGHT + 4 * tolerances.noise(value, point.resolution)
    on_ridge = (status == Status.NO_MAXIMUM) | (is_brief & (status == Status.NOT_IDENTIFIED))
    clearly_above += np.where(on_ridge, RUNAWAY_GAIN, 0)
    higher = rays.best_value > np.where(np.isfinite(value), clearly_above, -np.inf)
    stuck = (status == Status.NOT_SMOOTH) | ((status == Status.STALLED) & (cause == Cause.PLAIN))
    # A search is at its slowest on a plateau, where it cannot end in a proper maximum.
    is_level = np.all(abs(point.model.score) * rays.widths < LEVEL_SLOPE, axis=1)
    stuck &= ~(is_brief & (is_level | rays.idle.any(axis=1)))
    examined = _Examination(
        outcome=Outcome(solution, point.basis),
        overtaken=higher & (cause != Cause.POLE) & (status != Status.MAX_STEPS),
        highest=np.where(higher[:, None], rays.best, point.x),
        beside=_beside(lanes.on_side_of(point.x), point, rays),
        widths=np.where(stuck[:, None], rays.widths, 0),
    )
    _follow_collapse(lanes, examined)
    put(found, rows, examined)
    return found


def _postpone_searches(found: _Examination, first: np.ndarray) -> None:
    """An edge may only be in the way, and fresh attempts cost far less than a search along it.

    So a `first` end there counts as undiagnosed, and the best of all attempts is examined anew.
    """
    end = found.outcome.solution
    rows = first & (end.cause == Cause.EDGE) & found.widths.any(axis=1)
    end.status[rows], end.cause[rows], end.covariance[rows] = Status.STALLED, Cause.PLAIN, np.nan
    found.beside[rows], found.widths[rows], found.overtaken[rows] = found.highest[rows], 0, False


def _with_levelled_runaways(lanes: Lanes, point: Polished, rays: Survey) -> Survey:
    """A coordinate that has grown huge, and gains next to nothing much further out, runs away.

    Out there W may be all rounding, which hides the runaway and must not be climbed.
    """
    outward = _is_huge(point.x, lanes.x0) & (rays.best / point.x > MUCH_FURTHER)
    gain = rays.best_value - point.model.value
    levelled = outward.any(axis=1) & (gain > 0) & (gain < LEVEL_GAIN) & ~rays.runaway.any(axis=1)
    levelled &= ~point.identified.all(axis=1)
    return rays._replace(
        runaway=np.where(levelled[:, None], np.sign(point.x) * outward, rays.runaway),
        best_value=np.where(levelled, point.model.value, rays.best_value),
    )


def _is_huge(x: np.ndarray, x0: np.ndarray) -> np.ndarray:
    return abs(x) > HUGE_GROWTH * tolerances.magnitude(x0, x0)


def _follow_collapse(lanes: Lanes, found: _Examination) -> None:
    """A coordinate that has shrunk by more digits than a number has was taken to be zero.

    Either the function has a pole there, or its maximum is just that small. In that case the
    ascent resumes, and takes its scale from the new start.
    """
    end = found.outcome.solution
    collapsed = ~end.held & tolerances.collapsed(end.x, lanes.x0, diagonals(end.hessian))
    collapsed &= (end.status != Status.NOT_FINITE)[:, None]
    if not len(rows := np.flatnonzero(collapsed.any(axis=1))):
        return
    found.highest[rows], rising = shrink(lanes.take(rows), end.x[rows], collapsed[rows])
    found.overtaken[rows], poles = ~rising, rows[rising]
    end.status[rows], end.cause[rows] = Status.STALLED, Cause.PRECISION
    end.covariance[rows] = np.nan
    end.status[poles], end.cause[poles] = Status.NO_MAXIMUM, Cause.POLE
    end.direction[poles] = (-np.sign(lanes.x0) * collapsed)[poles]


def _snapped_to_bounds(lanes: Lanes, end: Solution) -> Solution:
    """Put coordinates that crept up to a bound on it, if the function allows."""
    lower, upper = lanes.bounds
    x = np.where(end.held, np.where(end.x - lower < upper - end.x, lower, upper), end.x)
    value = lanes.values(x)
    allowed = abs(value - end.loglik) < SAME_HEIGHT
    return end._replace(
        x=np.where(allowed[:, None], x, end.x), loglik=np.where(allowed, value, end.loglik)
    )


def _beside(lanes: Lanes, point: Polished, rays: Survey) -> np.ndarray:
    weights = tolerances.generic_weights(point.x.shape[1], point.x.dtype)
    shift = rays.widths * np.matvec(point.axes, ~point.identified * weights)
    blocked = abs(shift) >= lanes.bounds.room(point.x, shift)
    return lanes.clip(point.x + np.where(blocked, -shift, shift))


def _plan(
    before: _Progress, found: _Examination, x0: np.ndarray, options: SolverOptions
) -> tuple[_Progress, np.ndarray]:
    """Keep the better outcome. Then resume, try afresh, or stop, which the second result flags."""
    new, old = found.outcome.solution, before.best.solution
    first = (before.attempt == 0) & (before.resumptions == 0)
    margin = SAME_HEIGHT + 64 * tolerances.epsilon(x0) * abs(old.loglik)
    margin += np.where(old.status == Status.NO_MAXIMUM, RUNAWAY_GAIN, 0)
    gained = first | (new.loglik > old.loglik + margin) | ~np.isfinite(old.loglik)

    # A fresh attempt that ends level with a known runaway, and far along it, has found that again.
    along = (_is_huge(new.x, x0) & (old.direction * new.x > 0)).any(axis=1)
    again = (before.attempt > 0) & (old.status == Status.NO_MAXIMUM) & along & ~new.ok
    again &= abs(new.loglik - old.loglik) < LEVEL_GAIN
    gained &= ~again

    # A kink or edge that is followed to its very point has no derivative there.
    on_kink = ~first & (old.status == Status.NOT_SMOOTH) & (new.cause == Cause.DERIVATIVE)
    new.status[on_kink], new.cause[on_kink] = Status.NOT_SMOOTH, old.cause[on_kink]

    # A search by values is repeated until it gains nothing: its population can shrink too soon.
    searched = before.widths.any(axis=1)
    # An attempt that ends below a known kink or edge would only find that again.
    known = searched | (old.status == Status.NOT_SMOOTH)
    search_next = found.widths.any(axis=1) & (gained | ~known)
    # In a brief examination, a search that only crept along an edge is not repeated.
    is_slow = (new.cause == Cause.EDGE) & (new.loglik < old.loglik + tolerances.SLOW_GAIN)
    search_next &= ~(searched & is_slow & _is_brief(options))
    resume = (found.overtaken | search_next) & (before.resumptions < MOST_RESUMPTIONS) & ~again
    # A point that has a higher one in sight is no maximum of any kind.
    refuted = found.overtaken & (new.ok | (~resume & (new.status <= Status.NOT_IDENTIFIED)))
    new.status[refuted], new.covariance[refuted] = Status.STALLED, np.nan

    # Of two equal heights, a maximum is the better account; so is the later of one attempt,
    # and so is any diagnosis beside none.
    # But on the plateau of a runaway, rounding alone makes maxima.
    level = new.loglik >= old.loglik - margin
    preferred = new.ok | (searched & (new.status == Status.NOT_SMOOTH))
    preferred |= (old.status == Status.STALLED) & (new.status <= Status.NO_MAXIMUM)
    preferred &= old.status != Status.NO_MAXIMUM
    # Following a runaway ends in overflow, which says less than the runaway did.
    overflowed = (old.status == Status.NO_MAXIMUM) & (new.status > Status.NO_MAXIMUM)
    # So does creeping a little further along a ridge.
    crept = (old.status == Status.NOT_IDENTIFIED) & (new.status >= Status.STALLED) & ~first
    crept &= new.loglik < old.loglik + RUNAWAY_GAIN
    better = (gained & ~overflowed & ~crept) | (level & preferred)
    put(before.best, better, take(found.outcome, better))

    best = before.best.solution
    final = (
        best.ok
        | ~np.isfinite(best.loglik)
        | (best.cause == Cause.POLE)
        | ((best.status == Status.NOT_SMOOTH) & (best.cause == Cause.PLAIN))
        # An edge may only be in the way. It is believed once a fresh attempt has done no better.
        | ((best.cause == Cause.EDGE) & (before.attempt >= 2) & ~gained)
    )
    attempt, steps = before.attempt + ~resume, before.steps + new.steps
    afresh = np.where(attempt[:, None] == 1, found.beside, x0)
    after = _Progress(
        best=before.best,
        start=np.where(resume[:, None], found.highest, afresh),
        widths=np.where((resume & search_next)[:, None], found.widths, 0),
        attempt=attempt,
        resumptions=np.where(resume, before.resumptions + 1, 0),
        steps=steps,
    )
    return after, (~resume & (final | (attempt >= options.attempts))) | (steps >= options.max_steps)
