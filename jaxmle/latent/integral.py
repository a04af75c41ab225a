"""The integral of a joint density over its latent variables, with exact derivatives.

The mode is found without derivatives, and gets them from the implicit function theorem. Laplace's
method then needs the determinant of the curvature there (Kristensen and others, 2016), and
quadrature adds a correction for each block.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir.common import without_repeats
from jaxmle.ir.program import Values
from jaxmle.latent import factorisation, newton
from jaxmle.latent.factorisation import Factor, take
from jaxmle.latent.joint import Joint
from jaxmle.latent.pattern import Pattern, by_block, curvature
from jaxmle.solver.tolerances import generic_weights

STRIDE = 0.25  # errors, of the differences that give third and fourth derivatives


class Mode(NamedTuple):
    """The peak of the integrand. It carries no derivatives."""

    u: Array
    factor: Factor  # of the curvature
    penalty: Array  # zero, or NaN if no proper peak was found


class Integrand(NamedTuple):
    """A joint density, with the values of all that is not latent."""

    joint: Joint
    pattern: Pattern
    values: Values

    def value(self, u: Array) -> Array:
        """The log-density."""
        return self.joint.value(self.values, u)

    def heights(self, u: Array) -> Array:
        """Each block's share of it."""
        return by_block(self.pattern, self.pattern.owners, self.joint.shares(self.values, u))

    def curvature(self, u: Array) -> Array:
        """Minus its Hessian."""
        return curvature(self.joint, self.pattern, self.values, u)

    def spread(self, per_block: Array) -> Array:
        """For each variable, the value of its block."""
        return per_block[0] if len(per_block) == 1 else take(per_block, self.pattern.blocks)

    def find_mode(self, is_proven: bool) -> Mode:
        """From the start among the values. A pattern that is not proven is checked at the mode."""
        still = self._replace(values=lax.stop_gradient(self.values))
        pattern, slope = self.pattern, jax.grad(still.value)

        @without_repeats
        def evaluate(u: Array) -> newton.Trial:
            factor = factorisation.factorise(pattern.schedule, still.curvature(u))
            gradient = slope(u)
            step = factorisation.solve(pattern.schedule, factor, gradient)
            decrements = by_block(pattern, (pattern.blocks,), [gradient * step])
            return newton.Trial(still.heights(u), step, decrements, factor)

        u, trial, settled = newton.maximise(evaluate, self.joint.pack(still.values), self.spread)
        factor, found = trial.extra, settled.all() & trial.extra.definite
        if not is_proven:
            noise = jnp.asarray(generic_weights(len(u), u.dtype))
            one, other = (
                factorisation.correlate(pattern.schedule, factor, z) for z in (noise, 1 / noise)
            )
            gap = one @ jax.jvp(slope, (u,), (other,))[1] / len(u) + 1
            found &= abs(gap) < jnp.finfo(u.dtype).eps ** 0.35
        penalty = jnp.where(found, 0, jnp.nan) + self.joint.failed_checks(still.values, u)
        return Mode(u, factor, penalty.astype(u.dtype))

    def following(self, mode: Mode) -> Array:
        """The mode, with its derivatives of every order."""

        def inverse(_: object, right: Array) -> Array:
            return -factorisation.solve(self.pattern.schedule, mode.factor, right)

        def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
            return lax.custom_linear_solve(linear, right, inverse, symmetric=True)

        slope = without_repeats(jax.grad(self.value))
        return lax.custom_root(slope, mode.u, lambda _, u: u, solve_linear)

    def log_integral(self, mode: Mode, rule: np.ndarray | None) -> Array:
        """By a rule of quadrature, or with none by Laplace's method."""
        u, root = self.following(mode), mode.factor.root
        pivots, multipliers, corner = factorisation.eliminate(
            self.pattern.schedule, self.curvature(u)
        )
        volume = len(u) * math.log(2 * math.pi) - factorisation.log_determinant(
            pivots, corner, root
        )
        laplace = self.value(u) + volume / 2 + mode.penalty
        if rule is None:
            return laplace
        factor = Factor(pivots, multipliers, root, mode.factor.definite)
        # Each point is computed again for the derivatives, so that memory does not grow with them.
        at_point = jax.checkpoint(self._at_point(u, factor, rule.shape[1] - 1), prevent_cse=False)
        zeros, points = jnp.zeros(len(self.pattern.block_sizes), u.dtype), rule.astype(u.dtype)
        sums = lax.scan(lambda sums, point: (sums + at_point(point), None), zeros, points)[0]
        return laplace + jnp.log(sums).sum()

    def correction(self, mode: Mode, rule: Array, count: Array) -> Array:
        """What the first points of a rule add to Laplace's value. One program suits any count."""
        at_point = self._at_point(mode.u, mode.factor, rule.shape[1] - 1, guarded=False)
        zeros = jnp.zeros(len(self.pattern.block_sizes), mode.u.dtype)
        return jnp.log(lax.fori_loop(0, count, lambda i, s: s + at_point(rule[i]), zeros)).sum()

    def next_term(self, mode: Mode, draws: int) -> Array:
        """An estimate of the term that follows Laplace's (Shun and McCullagh, 1995).

        Along a draw from the normal approximation, let the log-density be c₃t³ + c₄t⁴ more than
        its quadratic. The term is the mean of c₄ + c₃²/2. The draws are the same in every call.
        """
        peak = self.value(mode.u)

        def along(key: Array) -> Array:
            noise = STRIDE * jax.random.normal(key, mode.u.shape, mode.u.dtype)
            shift = factorisation.correlate(self.pattern.schedule, mode.factor, noise)
            ends = jax.vmap(self.value)(jnp.stack([mode.u + shift, mode.u - shift]))
            up, down = ends - peak + noise @ noise / 2
            return (up + down) / (2 * STRIDE**4) + ((up - down) / (2 * STRIDE**3)) ** 2 / 2

        return jnp.nanmean(lax.map(along, jax.random.split(jax.random.key(0), draws)))

    def variances(self, mode: Mode) -> Array:
        """The diagonal of the inverse curvature, which is a gradient of its log-determinant."""

        def log_determinant(matrix: Array) -> Array:
            pivots, _, corner = factorisation.eliminate(self.pattern.schedule, matrix)
            return factorisation.log_determinant(pivots, corner, mode.factor.root)

        return jax.grad(log_determinant)(self.curvature(self.following(mode)))[: len(mode.u)]

    def _at_point(
        self, u: Array, factor: Factor, block: int, guarded: bool = True
    ) -> Callable[[Array], Array]:
        """From a row of a rule to each block's weighted ratio of its density to the normal one."""
        pattern, peaks = self.pattern, self.heights(u)
        units = (pattern.ranks == np.arange(block)[:, None]).astype(u.dtype)
        axes = jax.vmap(functools.partial(factorisation.correlate, pattern.schedule, factor))(units)

        def at_point(point: Array) -> Array:
            shift = (point[1:, None] * axes).sum(axis=0)
            # Outside its support the density is zero, and must not be differentiated.
            still = self._replace(values=lax.stop_gradient(self.values))
            drops = still.heights(lax.stop_gradient(u + shift)) - lax.stop_gradient(peaks)
            inside = drops > math.log(jnp.finfo(u.dtype).tiny)
            if guarded:
                drops = self.heights(u + jnp.where(self.spread(inside), shift, 0)) - peaks
            normal = take(jnp.cumsum(point[1:] ** 2) / 2, pattern.block_sizes - 1)
            return jnp.where(inside, jnp.exp(point[0] + normal + drops), 0)

        return at_point
