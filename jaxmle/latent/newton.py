"""Newton's method for many independent blocks at once, each with its own step length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_STEPS = 200
SHRINKAGE = 0.25  # of a step that went downhill


class Trial(NamedTuple):
    """What an evaluation tells."""

    heights: Array  # for each block
    step: Array  # for each variable
    decrements: Array  # for each block, the gradient times the step
    extra: Any  # whatever else is wanted at the end


class _State(NamedTuple):
    point: Array  # the best so far
    best: Trial  # there, but with the `extra` of the latest trial
    lengths: Array
    settled: Array
    steps: Array


def maximise(
    evaluate: Callable[[Array], Trial],
    start: Array,
    spread: Callable[[Array], Array],
    project: Callable[[Array], Array] = lambda point: point,
    to_rounding: bool = True,
    most_steps: int = MOST_STEPS,
) -> tuple[Array, Trial, Array]:
    """The highest point, the trial there, and for each block whether it converged.

    Args:
        evaluate: It is traced once.
        start: Where to begin.
        spread: From a value for each block to one for each variable.
        project: Onto the bounds, if there are any.
        to_rounding: False if the caller allows for the last step itself, so that half the digits
            of the point are enough.
        most_steps: After so many evaluations it gives up.
    """
    eps = float(jnp.finfo(start.dtype).eps)
    enough = eps ** (1.3 if to_rounding else 0.65)

    def advance(state: _State) -> _State:
        best, first = state.best, state.steps == 0
        target = project(state.point + spread(state.lengths) * best.step)
        trial = evaluate(target)
        finite = jnp.isfinite(trial.heights + trial.decrements)
        # So near the top, rounding may hide the gain, and the full step is safe.
        near = (best.decrements < eps**0.3) & (trial.heights > best.heights - eps**0.15)
        accept = first | (finite & (near | (trial.heights >= best.heights)))
        # One more step after a small one squares the error, to the level of rounding.
        small = (trial.decrements < enough) | (~first & (best.decrements < eps**0.65))
        lengths = jnp.where(accept, jnp.minimum(state.lengths / SHRINKAGE, 1), state.lengths)
        # The last trial is made at the best point, to give the `extra` that belongs to it.
        lengths = jnp.where(accept, lengths, SHRINKAGE * lengths) * (state.steps < most_steps - 2)
        moves = spread(accept)
        return _State(
            jnp.where(moves, target, state.point),
            Trial(
                jnp.where(accept, trial.heights, best.heights),
                jnp.where(moves, trial.step, best.step),
                jnp.where(accept, trial.decrements, best.decrements),
                trial.extra,
            ),
            lengths,
            accept & small & finite,
            state.steps + 1,
        )

    def unfinished(state: _State) -> Array:
        hopeless = ~jnp.isfinite(state.best.heights + state.best.decrements)
        return (state.steps < most_steps) & ~jnp.all(state.settled | hopeless)

    evaluate = jax.jit(evaluate)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    unsettled = jnp.zeros(blank.heights.shape, bool)
    state = _State(start, blank, blank.heights + 1, unsettled, jnp.zeros((), int))
    state = lax.while_loop(unfinished, advance, state)
    return state.point, state.best, state.settled
