"""Walk along one parameter, maximising over the others, to where W has dropped by a given amount.

Many walks advance together, one batch of fits per round. Each uses Newton's method on the
root of the drop, which is nearly linear, inside a bracket that falls back on bisection.
"""

from typing import NamedTuple

import numpy as np

from jaxmle.inference.slices import Slice, Slicer
from jaxmle.solver.status import Status

MOST_ROUNDS = 120
CLOSE = 1e-3  # in the root of twice the drop; the Newton step from there is good to its square
FARTHEST = 1e7  # times the first guess; a walk that gets so far is open


class Walks(NamedTuple):
    """One row per walk."""

    fits: np.ndarray
    x: np.ndarray  # where it sets out: the maximum with the `pinned` parameters held
    value: np.ndarray
    pinned: np.ndarray
    moving: np.ndarray  # the index of the parameter that moves
    sign: np.ndarray
    drop: np.ndarray
    scale: np.ndarray  # a guess at that parameter's error
    tangent: np.ndarray  # a guess at how the others follow it


def cross(slicer: Slicer, walks: Walks) -> np.ndarray:
    """Where each walk ends: at the drop, a bound, ±inf if it is open, or NaN if fits failed."""
    state = _State(slicer, walks)
    with np.errstate(all="ignore"):
        for _ in range(MOST_ROUNDS):
            live = np.flatnonzero(~state.done)
            if not len(live):
                break
            state.update(live, state.probe(live))
    ends = state.origin + walks.sign * state.answer
    return np.where(state.answer == state.room, state.bound, ends)


class _State:
    """Distances are from the origin of the walk. The crossing lies between `near` and `far`."""

    def __init__(self, slicer: Slicer, walks: Walks) -> None:
        self.slicer, self.walks = slicer, walks
        count, at = len(walks.fits), (walks.fits, walks.moving)
        self.origin = walks.x[np.arange(count), walks.moving].astype(float)
        self.bound = np.where(walks.sign > 0, slicer.upper[at], slicer.lower[at])
        self.room = np.abs(self.bound - self.origin)
        self.target = np.sqrt(2 * walks.drop)
        self.pinned = walks.pinned | (np.arange(walks.x.shape[1]) == walks.moving[:, None])
        self.rough = slicer.top.status[walks.fits] == Status.NOT_SMOOTH

        self.trial = np.minimum(self.target * walks.scale, self.room)
        self.near, self.near_drop = np.zeros(count), np.zeros(count)
        self.near_x, self.tangent = walks.x.astype(float), walks.tangent.copy()
        self.far, self.far_failed = np.full(count, np.inf), np.zeros(count, bool)
        self.far_retried = np.zeros(count, bool)
        self.level_rounds = np.zeros(count, int)
        self.done = self.room == 0
        self.answer = np.where(self.done, 0.0, np.nan)

    def probe(self, live: np.ndarray) -> Slice:
        """Fit at the trial distances: along the tangent, from the last point, then with care."""
        walks, trial = self.walks, self.trial[live]
        place = np.where(
            trial == self.room[live], self.bound[live], self.origin[live] + walks.sign[live] * trial
        )
        moves = np.arange(walks.x.shape[1]) == walks.moving[live, None]
        plain = np.where(moves, place[:, None], self.near_x[live])
        shift = (walks.sign[live] * (trial - self.near[live]))[:, None] * self.tangent[live]
        guided = np.where(self.pinned[live], plain, plain + shift)

        def fit(rows: np.ndarray, starts: np.ndarray, **care: bool) -> Slice:
            return self.slicer.maximise(
                starts[rows], self.pinned[live[rows]], walks.fits[live[rows]], **care
            )

        found = fit(np.arange(len(live)), guided)
        if len(rows := np.flatnonzero(~found.good & np.any(guided != plain, axis=1))):
            found.put(rows, fit(rows, plain))
        insist = (self.rough[live] | (trial == self.far[live])) & (trial != self.room[live])
        doubtful = (
            ~found.good & ~self.pinned[live].all(axis=1) & (np.isfinite(found.value) | insist)
        )
        if len(rows := np.flatnonzero(doubtful)):
            found.put(rows, fit(rows, found.x, thorough=True, rescue=True))
        return found

    def update(self, live: np.ndarray, found: Slice) -> None:
        walks, rows, trial = self.walks, np.arange(len(live)), self.trial[live]
        drop = np.where(np.isfinite(found.value), walks.value[live] - found.value, np.inf)
        root, target = np.sqrt(2 * np.maximum(drop, 0)), self.target[live]
        inside = root < target
        self._narrow(live, found, drop, inside)
        near, far = self.near[live], self.far[live]

        slope = -walks.sign[live] * found.score[rows, walks.moving[live]] / root
        falling = found.smooth & (slope > 0) & (root > 1e-5)
        newton = np.where(falling, trial + (target - root) / slope, np.nan)
        leap = np.where(drop < 1e-6, 30, 4) * trial
        outward = np.minimum(np.fmin(newton, leap), self.room[live])
        between = np.where(
            near > 0, np.where(far > 8 * near, np.sqrt(near * far), (near + far) / 2), far / 4
        )
        bracketed = (near < newton) & (newton < far)
        # A fit that began far from its answer may have failed, or found a lower branch.
        retry = inside & ~bracketed & ~self.far_retried[live] & (far - near < 0.1 * far)
        self.trial[live] = np.select(
            [far == np.inf, bracketed, retry], [outward, newton, far], between
        )

        resolution = 1e-9 * far + 4 * np.spacing(np.abs(self.origin[live]).astype(found.x.dtype))
        close = CLOSE if found.x.dtype == np.float64 else 30 * CLOSE
        pinched = (far < np.inf) & (far - near <= np.maximum(resolution, 1e-12 * walks.scale[live]))
        endings = [
            (inside & (trial == self.room[live]), trial),
            (
                (np.abs(root - target) < close) & np.isfinite(newton),
                np.minimum(newton, self.room[live]),
            ),
            (found.good & (np.abs(root - target) < 1e-7), trial),
            (
                pinched,
                np.where(
                    self.far_failed[live], np.nan, np.where(far == self.room[live], far, near)
                ),
            ),
            (
                (self.level_rounds[live] >= 2) | (near > FARTHEST * walks.scale[live]),
                self.room[live],
            ),
        ]
        conditions, answers = zip(*endings, strict=True)
        self.answer[live] = np.select(conditions, answers, np.nan)
        self.done[live] = np.any(conditions, axis=0)

    def _narrow(self, live: np.ndarray, found: Slice, drop: np.ndarray, inside: np.ndarray) -> None:
        walks, trial = self.walks, self.trial[live]
        retried = trial == self.far[live]
        out = live[~inside]
        self.far[out], self.far_retried[out] = trial[~inside], retried[~inside]
        self.far_failed[out] = (~found.good & np.isfinite(found.value))[~inside]
        self.far[live[inside & retried]] = np.inf

        # A profile that has levelled off above the threshold is taken to stay there.
        change = np.abs(drop - self.near_drop[live]) / (walks.drop[live] - drop)
        distant = (trial > 2 * self.near[live]) & (trial > 20 * walks.scale[live])
        level = inside & distant & (drop > 1e-4) & (change < 1e-3)
        self.level_rounds[live] = np.where(level, self.level_rounds[live] + 1 + (change < 1e-6), 0)

        column = found.hessian[np.arange(len(live)), :, walks.moving[live]]
        exact = np.einsum("wij,wj->wi", found.covariance, column)
        secant = (found.x - self.near_x[live]) / (walks.sign[live] * (trial - self.near[live]))[
            :, None
        ]
        within = live[inside]
        self.tangent[within] = np.nan_to_num(np.where(found.smooth[:, None], exact, secant))[inside]
        self.near[within] = trial[inside]
        self.near_drop[within] = drop[inside]
        self.near_x[within] = found.x[inside]
