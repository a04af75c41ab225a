"""Points with normal errors in both coordinates, scattered about a curve."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions import closure
from jaxmle.distributions.base import Distribution, Shape
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.special import HALF_LOG_2PI, penalty

SCAN = 33  # trial positions along the curve, from which Newton's method sets out
MOST_STEPS = 60

# The shifts, their costs, the part of Newton's step to take, whether any still moves, the steps.
Descent = tuple[Array, Array, Array, Array, Array]


class AroundCurve(Distribution):
    """Values are pairs (x, y) along the last axis. Each point's true x is maximised out.

    Shifts of the true x from the recorded one are counted in `x_error`, which may be zero.
    """

    parameters = ("curve", "x_error", "y_error")

    def __init__(
        self,
        curve: Callable[[Array], ArrayLike],
        x_error: ArrayLike,
        y_error: ArrayLike,
        shape: Shape,
    ) -> None:
        self.curve = closure.of_function(curve, shape)
        self.x_error, self.y_error = (
            jnp.broadcast_to(as_float(e), shape) for e in (x_error, y_error)
        )

    @property
    def batch_shape(self) -> Shape:
        return self.x_error.shape

    @property
    def event_shape(self) -> Shape:
        return (2,)

    def log_prob(self, value: ArrayLike) -> Array:
        squares = self.standardised(as_float(value)) ** 2
        x_volume = jnp.where(
            self.x_error == 0,
            0,
            jnp.log(jnp.where(self.x_error == 0, 1, self.x_error)) + HALF_LOG_2PI,
        )
        return -0.5 * squares.sum(axis=-1) - (x_volume + jnp.log(self.y_error) + HALF_LOG_2PI)

    def standardised(self, value: Array) -> Array:
        """The distances from the nearest point of the curve, in errors."""
        shift = self._shift(value)
        return jnp.stack([-shift, self._misfit(value, shift)], axis=-1)

    def nearest(self, value: Array) -> Array:
        """The point of the curve that is nearest to each value."""
        x = value[..., 0] + self.x_error * self._shift(value)
        return jnp.stack([x, self.curve(x)], axis=-1)

    def redraw(self, key: Array, value: Array) -> Array:
        errors = jnp.stack([self.x_error, self.y_error], axis=-1)
        return self.nearest(value) + errors * jax.random.normal(key, value.shape)

    def expected_log_prob(self, other: Self, value: Array) -> Array:
        """To first order in the errors."""
        centre = lax.stop_gradient(self).nearest(value)
        return other.log_prob(centre.at[..., 1].set(self.curve(centre[..., 0])))

    def _misfit(self, value: Array, shift: Array) -> Array:
        return (value[..., 1] - self.curve(value[..., 0] + self.x_error * shift)) / self.y_error

    def _cost(self, value: Array, shift: Array) -> Array:
        cost = shift**2 + self._misfit(value, shift) ** 2
        return jnp.where(jnp.isnan(cost), np.inf, cost)

    def _newton(self, value: Array, shift: Array) -> Array:
        def with_slope(shift: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda s: self._misfit(value, s), (shift,), (jnp.ones_like(shift),))

        (misfit, slope), (_, bend) = jax.jvp(with_slope, (shift,), (jnp.ones_like(shift),))
        stiffness = 1 + slope**2 + misfit * bend
        return -(shift + misfit * slope) / jnp.where(stiffness > 0, stiffness, 1 + slope**2)

    def _shift(self, value: Array) -> Array:
        frozen, fixed = lax.stop_gradient((self, value))
        shift = lax.stop_gradient(frozen._search(fixed))
        # One step from the optimum has its first derivative, which makes W's second and third
        # exact.
        return shift + self._newton(value, shift) + penalty(self.x_error < 0, np.nan)

    def _search(self, value: Array) -> Array:
        # No shift can be longer than the distance to the curve straight above or below.
        zero = jnp.zeros(self.batch_shape)
        reach = jnp.nan_to_num(jnp.sqrt(self._cost(value, zero)), posinf=10)
        trials = jnp.sinh(
            jnp.linspace(-1, 1, SCAN).reshape(-1, *[1] * zero.ndim) * jnp.arcsinh(reach)
        )
        costs = jax.vmap(lambda shift: self._cost(value, shift))(trials)
        start = jnp.take_along_axis(trials, costs.argmin(axis=0, keepdims=True), axis=0)[0]
        small = jnp.finfo(zero.dtype).eps ** 0.5

        def advance(state: Descent) -> Descent:
            shift, cost, stride, _, count = state
            step = stride * self._newton(value, shift)
            new = self._cost(value, shift + step)
            better = new <= cost * (1 + small**1.5)
            return (
                jnp.where(better, shift + step, shift), jnp.where(better, new, cost),
                jnp.where(better, 1, stride / 4), jnp.any(jnp.abs(step) > small), count + 1,
            )  # fmt: skip

        begin = start, costs.min(axis=0), zero + 1, jnp.array(True), jnp.int32(0)
        return lax.while_loop(lambda state: state[3] & (state[4] < MOST_STEPS), advance, begin)[0]
