"""Search along one parameter, maximising over the others, for where W has dropped so far.

Many searches advance together, one batch of fits per round. Each uses Newton's method on the
root of the drop, which is nearly linear, or along a kink or an edge the secant method. A bracket
lets both fall back on bisection.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmle.inference.profiler import PinnedFits, Profiler
from jaxmle.solver.status import Status

MOST_ROUNDS = 120
CLOSE = 1e-3  # in the root of twice the drop; the Newton step from there is good to its square
FARTHEST = 1e7  # times the first guess; a search that gets so far is open


class Searches(NamedTuple):
    """One row per search."""

    fits: np.ndarray
    x: np.ndarray  # where it sets out: the maximum with the `pinned` parameters held
    value: np.ndarray
    pinned: np.ndarray
    moving: np.ndarray  # the index of the parameter that moves
    sign: np.ndarray
    drop: np.ndarray
    scale: np.ndarray  # a guess at that parameter's error
    tangent: np.ndarray  # a guess at how the others follow it
    last_step: float = 0.0  # a Newton step that is a smaller part of the distance also ends it


def interval_ends(
    profiler: Profiler,
    indices: Sequence[int],
    drop: float | np.ndarray,
    pinned: np.ndarray | None = None,
    last_step: float = 0.0,
) -> np.ndarray:
    """The ends of each parameter's interval: (fits, parameters, 2). `drop` may differ for each.

    Parameters that are `pinned` stay at their best values.
    """
    return ends_and_points(profiler, indices, drop, pinned, last_step)[0]


def ends_and_points(
    profiler: Profiler,
    indices: Sequence[int],
    drop: float | np.ndarray,
    pinned: np.ndarray | None = None,
    last_step: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """`interval_ends`, and for each end the last point of its search, in all parameters."""
    top = profiler.top
    shape = (len(top.x), len(indices), 2)
    fits, places, sides = (a.ravel() for a in np.indices(shape))
    index, sign = np.asarray(indices, int)[places], 2.0 * sides - 1
    ends, points = np.full(len(fits), np.nan), top.x[fits]
    runs_away = (
        (top.status[fits] == Status.NO_MAXIMUM)
        & (top.direction[fits, index] * sign > 0)
        & (pinned is None)
    )
    ends[runs_away & profiler.usable[fits]] = (sign * np.inf)[runs_away & profiler.usable[fits]]

    rows = np.flatnonzero(profiler.usable[fits] & ~runs_away)
    fits, index = fits[rows], index[rows]
    with np.errstate(all="ignore"):
        tangent = top.covariance[fits, index] / top.covariance[fits, index, index][:, None]
    searches = Searches(
        fits=fits,
        x=top.x[fits],
        value=top.loglik[fits],
        pinned=np.broadcast_to(False if pinned is None else pinned, tangent.shape),
        moving=index,
        sign=sign[rows],
        drop=np.broadcast_to(drop, shape[:2])[fits, places[rows]] * profiler.inflation[fits, index],
        scale=profiler.scales()[fits, index],
        tangent=np.where(np.isfinite(tangent), tangent, 0),
        last_step=last_step,
    )
    ends[rows], points[rows] = find_crossings(profiler, searches)
    return ends.reshape(shape), points.reshape(*shape, top.x.shape[1])


def find_crossings(profiler: Profiler, searches: Searches) -> tuple[np.ndarray, np.ndarray]:
    """Where each search ends, and its last point in all parameters.

    It ends at the drop, at a bound, at ±inf if it is open, or at NaN if fits failed.
    """
    state = RootBracket(profiler, searches)
    with np.errstate(all="ignore"):
        for _ in range(MOST_ROUNDS):
            live = np.flatnonzero(~state.done)
            if not len(live):
                break
            state.update(live, state.probe(live))
    ends = state.origin + searches.sign * state.answer
    return np.where(state.answer == state.room, state.bound, ends), state.last_x


class RootBracket:
    """Distances are from the origin of the search. The crossing lies between `near` and `far`."""

    def __init__(self, profiler: Profiler, searches: Searches) -> None:
        self.profiler, self.searches = profiler, searches
        count, at = len(searches.fits), (searches.fits, searches.moving)
        self.origin = searches.x[np.arange(count), searches.moving].astype(float)
        self.bound = np.where(searches.sign > 0, profiler.upper[at], profiler.lower[at])
        self.room = np.abs(self.bound - self.origin)
        self.target = np.sqrt(2 * searches.drop)
        self.pinned = searches.pinned | (np.arange(searches.x.shape[1]) == searches.moving[:, None])
        self.rough = profiler.top.status[searches.fits] == Status.NOT_SMOOTH

        self.trial = np.minimum(self.target * searches.scale, self.room)
        self.near, self.near_drop = np.zeros(count), np.zeros(count)
        self.near_x, self.tangent = searches.x.astype(float), searches.tangent.copy()
        self.last_x = self.near_x.copy()
        self.far, self.far_failed = np.full(count, np.inf), np.zeros(count, bool)
        self.far_retried = np.zeros(count, bool)
        self.level_rounds = np.zeros(count, int)
        self.last_trial, self.last_root = np.zeros((2, count))
        self.done = self.room == 0
        self.answer = np.where(self.done, 0.0, np.nan)

    def probe(self, live: np.ndarray) -> PinnedFits:
        """Fit at the trial distances: along the tangent, from the last point, then with care."""
        searches, trial = self.searches, self.trial[live]
        place = np.where(
            trial == self.room[live],
            self.bound[live],
            self.origin[live] + searches.sign[live] * trial,
        )
        moves = np.arange(searches.x.shape[1]) == searches.moving[live, None]
        plain = np.where(moves, place[:, None], self.near_x[live])
        shift = (searches.sign[live] * (trial - self.near[live]))[:, None] * self.tangent[live]
        guided = np.where(self.pinned[live], plain, plain + shift)

        def fit(rows: np.ndarray, starts: np.ndarray, thorough: bool = False) -> PinnedFits:
            return self.profiler.maximise(
                starts[rows], self.pinned[live[rows]], searches.fits[live[rows]], thorough
            )

        found = fit(np.arange(len(live)), guided)
        if len(rows := np.flatnonzero(~found.good & np.any(guided != plain, axis=1))):
            found.put(rows, fit(rows, plain))
        insist = (self.rough[live] | (trial == self.far[live])) & (trial != self.room[live])
        doubtful = (
            ~found.good & ~self.pinned[live].all(axis=1) & (np.isfinite(found.value) | insist)
        )
        if len(rows := np.flatnonzero(doubtful)):
            found.put(rows, fit(rows, found.x, thorough=True))
        return found

    def update(self, live: np.ndarray, found: PinnedFits) -> None:
        searches, rows, trial = self.searches, np.arange(len(live)), self.trial[live]
        drop = np.where(np.isfinite(found.value), searches.value[live] - found.value, np.inf)
        root, target = np.sqrt(2 * np.maximum(drop, 0)), self.target[live]
        inside = root < target
        self._narrow(live, found, drop, inside)
        self.last_x[live[found.good]] = found.x[found.good]
        near, far = self.near[live], self.far[live]

        slope = -searches.sign[live] * found.score[rows, searches.moving[live]] / root
        falling = found.smooth & (slope > 0) & (root > 1e-5)
        newton = np.where(falling, trial + (target - root) / slope, np.nan)
        leap = np.where(drop < 1e-6, 30, 4) * trial
        guess = np.where(falling, newton, self._secant(live, np.where(found.good, root, np.nan)))
        outward = np.minimum(np.fmin(guess, leap), self.room[live])
        between = np.where(
            near > 0, np.where(far > 8 * near, np.sqrt(near * far), (near + far) / 2), far / 4
        )
        bracketed = (near < guess) & (guess < far)
        # A fit that began far from its answer may have failed, or found a lower branch.
        retry = inside & ~bracketed & ~self.far_retried[live] & (far - near < 0.1 * far)
        self.trial[live] = np.select(
            [far == np.inf, bracketed, retry], [outward, guess, far], between
        )

        resolution = 1e-9 * far + 4 * np.spacing(np.abs(self.origin[live]).astype(found.x.dtype))
        close = CLOSE if found.x.dtype == np.float64 else 30 * CLOSE
        is_near = (abs(root - target) < close) | (abs(newton - trial) < searches.last_step * trial)
        pinched = (far < np.inf) & (
            far - near <= np.maximum(resolution, 1e-12 * searches.scale[live])
        )
        endings = [
            (inside & (trial == self.room[live]), trial),
            (is_near & np.isfinite(newton), np.minimum(newton, self.room[live])),
            (found.good & (np.abs(root - target) < 1e-7), trial),
            (
                pinched,
                np.where(
                    self.far_failed[live], np.nan, np.where(far == self.room[live], far, near)
                ),
            ),
            (
                (self.level_rounds[live] >= 2) | (near > FARTHEST * searches.scale[live]),
                self.room[live],
            ),
        ]
        conditions, answers = zip(*endings, strict=True)
        self.answer[live] = np.select(conditions, answers, np.nan)
        self.done[live] = np.any(conditions, axis=0)

    def _secant(self, live: np.ndarray, root: np.ndarray) -> np.ndarray:
        """The next trial, or NaN unless the last one at least halved the miss."""
        trial, miss = self.trial[live], self.target[live] - root
        slope = (root - self.last_root[live]) / (trial - self.last_trial[live])
        is_closing = (slope > 0) & (abs(miss) < abs(self.target - self.last_root)[live] / 2)
        self.last_trial[live], self.last_root[live] = trial, root
        return np.where(is_closing, trial + miss / slope, np.nan)

    def _narrow(
        self, live: np.ndarray, found: PinnedFits, drop: np.ndarray, inside: np.ndarray
    ) -> None:
        searches, trial = self.searches, self.trial[live]
        retried = trial == self.far[live]
        out = live[~inside]
        self.far[out], self.far_retried[out] = trial[~inside], retried[~inside]
        self.far_failed[out] = (~found.good & np.isfinite(found.value))[~inside]
        self.far[live[inside & retried]] = np.inf

        # A profile that has levelled off above the threshold is taken to stay there.
        change = np.abs(drop - self.near_drop[live]) / (searches.drop[live] - drop)
        distant = (trial > 2 * self.near[live]) & (trial > 20 * searches.scale[live])
        level = inside & distant & (drop > 1e-4) & (change < 1e-3)
        self.level_rounds[live] = np.where(level, self.level_rounds[live] + 1 + (change < 1e-6), 0)

        column = found.hessian[np.arange(len(live)), :, searches.moving[live]]
        exact = np.einsum("wij,wj->wi", found.covariance, column)
        secant = (found.x - self.near_x[live]) / (searches.sign[live] * (trial - self.near[live]))[
            :, None
        ]
        within = live[inside]
        self.tangent[within] = np.nan_to_num(np.where(found.smooth[:, None], exact, secant))[inside]
        self.near[within] = trial[inside]
        self.near_drop[within] = drop[inside]
        self.near_x[within] = found.x[inside]
