"""The solver's tolerances, each with its reason.

Distances are counted in standard errors and heights in W, so that none depends on units.
"""

import numpy as np

from jaxmle.solver.arrays import Numeric, array_module

# The relative error allowed in a variance; the values themselves come out far more accurate.
# A batch or an integral stops a step sooner, and float32 cannot do better than this.
SINGLE_ACCURACY, BATCH_ACCURACY, FLOAT32_ACCURACY = 1e-9, 1e-7, 1e-3
# A large fit has its errors to six digits, because each further step is a pass over all its rows.
SAMPLED_ACCURACY = 4e-6
# One ascent is cut off here, so that other attempts get a share of the steps.
STEPS_PER_ASCENT = 1000
# Two values of W that differ by less are the same height for any statistical purpose.
SAME_HEIGHT = 1e-6
# Gaining less than this over tens of steps would never add up to a change that matters.
SLOW_GAIN = 1e-3
# A coordinate that would gain less than this by going to its bound is there.
AT_BOUND_GAIN = 1e-8
# A maximum is located only while adjacent floating-point numbers are closer than this, in errors.
COARSEST_RESOLUTION = 0.1
# A bias of so many errors takes a 95% interval down to 94%, and is worth a warning.
NOTABLE_SHIFT = 0.3
# A coordinate that is this many times its start, with an error larger still, has diverged.
DIVERGED_GROWTH = 1e4


def epsilon(like: Numeric) -> float:
    return float(np.finfo(like.dtype).eps)


def spacing(x: Numeric, x0: Numeric) -> Numeric:
    """The smallest change of `x` that counts. Far below its start, a coordinate is just zero."""
    eps = epsilon(x)
    return eps * array_module(x).maximum(abs(x), eps * abs(x0))


def squared_resolutions(x: Numeric, x0: Numeric, curvatures: Numeric) -> Numeric:
    """The square of each coordinate's `spacing`, in errors, given the curvature's diagonal.

    The root of their sum is the *resolution*. No Newton decrement can be expected to fall below
    it, and W is uncertain by about as much.
    """
    return (array_module(x).sqrt(abs(curvatures)) * spacing(x, x0)) ** 2


def collapsed(x: Numeric, x0: Numeric, curvatures: Numeric) -> Numeric:
    """Whether `spacing` takes a coordinate for zero, although its error shows that it is not."""
    return (abs(x) < epsilon(x) * abs(x0)) & (squared_resolutions(x, x0, curvatures) > epsilon(x))


def noise(value: Numeric, resolution: Numeric) -> Numeric:
    """A difference of two values of W that is smaller than this is rounding."""
    from_x = array_module(value).minimum(resolution, COARSEST_RESOLUTION)
    return 16 * epsilon(value) * abs(value) + 2 * from_x


def small_decrement(resolution: Numeric) -> Numeric:
    """The Newton decrement at which a point is stationary: one more step squares it to √ε."""
    return array_module(resolution).maximum(epsilon(resolution) ** 0.25, 4 * resolution)


def most_inflation(like: Numeric) -> float:
    """A variance that correlations have inflated by more than this has lost half its digits."""
    return epsilon(like) ** -0.5


def singular_inflation(like: Numeric) -> float:
    """Beyond this, rounding has left a variance fewer than three digits."""
    return 1e-3 / epsilon(like)


def is_level(score: Numeric, curvatures: Numeric) -> Numeric:
    """Whether each coordinate, moving alone, is within a `small_decrement` of stationary."""
    return score * score <= epsilon(score) ** 0.5 * abs(curvatures)


def near_overflow(x: Numeric, x0: Numeric) -> Numeric:
    """Whether a coordinate has run so far that its square is about to overflow."""
    limit = float(np.finfo(x.dtype).max) ** 0.4
    return abs(x) > limit * array_module(x).maximum(abs(x0), 1)


def diverged(x: Numeric, x0: Numeric, variance: Numeric) -> Numeric:
    """Whether the derivatives at `x` may be rounding noise that only looks like a maximum."""
    return (abs(x) > DIVERGED_GROWTH * magnitude(x0, x0)) & ~(variance < x * x)


def is_vague(x: Numeric, variance: Numeric) -> Numeric:
    """Whether a coordinate could double with no effect on W that matters."""
    return variance > 1e4 * x * x


def is_running_away(x: Numeric, x0: Numeric, variance: Numeric) -> Numeric:
    """Whether a coordinate has grown tenfold, and `is_vague`.

    It is best left there. Much further out, a formula such as a gamma function's loses its digits.
    """
    return (abs(x) > 10 * magnitude(x0, x0)) & is_vague(x, variance)


def magnitude(x: Numeric, x0: Numeric) -> Numeric:
    """A positive scale for each coordinate, where there is no curvature to give one."""
    xp = array_module(x)
    larger = xp.maximum(abs(x), abs(x0))
    return xp.where(larger > 0, larger, 1)


def generic_weights(count: int, dtype: np.dtype) -> np.ndarray:
    """Numbers near one in no simple ratio, so that no symmetry cancels a sum weighted by them."""
    return (0.5 + (np.arange(1, count + 1) * (np.sqrt(5) - 1) / 2) % 1).astype(dtype)
