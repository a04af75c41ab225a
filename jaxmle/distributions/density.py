"""A distribution from any unnormalised function, by adaptive quadrature."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxmle.distributions import closure
from jaxmle.distributions.base import Distribution, Shape
from jaxmle.distributions.inputs import as_float
from jaxmle.distributions.inversion import gauss_rule, with_derivatives
from jaxmle.distributions.special import Tails, both_tails, penalty
from jaxmle.distributions.validity import exact_or_shortcut, nan_unless

NODES = 16  # in each panel
FIXED_PANELS = 16  # of the rule that a batch tries first
PANELS, SPLITS = 48, 48  # equal ones to begin with, and how often the worst may be halved
CHECK_PANELS, CHECK_VALUES = 512, 256  # the check has edges at this many of the values as well
TABLE_STEPS = 16  # cells in a panel, for draws
CELL_NODES, NEWTON_STEPS = 4, 2  # to integrate over such a cell, and to find a quantile in it
FAR = 40.0  # without a limit, x is the sinh of a variable that runs this far
INSIDE = 0.37  # a place to evaluate in vain: not an end nor the middle, where poles tend to be


class Panels(NamedTuple):
    """The state of the adaptation. Rows from `used` on are room for more panels."""

    starts: Array
    widths: Array
    log_errors: Array
    log_sizes: Array
    used: Array


class Density(Distribution):
    """The distribution whose density is in proportion to exp(log_shape(x)) from `low` to `high`.

    The quadrature adapts to the shape at every step. At its end a fit checks it against a
    finer rule that also looks where the data are, and is not `ok` if the two differ.

    Args:
        log_shape: An elementwise function of x. It may close over parameters.
        low: The lower limit; None or -inf for none.
        high: The upper limit; None or inf for none.
        points: Places where the function has a kink, a jump or a very narrow peak.

    Raises:
        ValueError: If a limit is not a single number.

    Example:
        >>> print(f"{jm.distributions.Density(lambda x: jnp.log(x), 0, 3).mean:.3f}")
        2.000
    """

    parameters = ("log_shape", "low", "high", "edges", "log_top", "areas", "log_total")

    def __init__(
        self,
        log_shape: Callable[[Array], ArrayLike],
        low: ArrayLike | None,
        high: ArrayLike | None,
        points: ArrayLike = (),
    ) -> None:
        self.low = as_float(-np.inf if low is None else low)
        self.high = as_float(np.inf if high is None else high)
        if self.low.shape or self.high.shape:
            raise ValueError(
                "The limits of a Density are single numbers; for one per row, use Truncated."
            )
        shape = jnp.broadcast_shapes(
            (1,), jax.eval_shape(lambda x: as_float(log_shape(x)), jnp.zeros(1)).shape
        )
        self.log_shape = closure.of_function(log_shape, shape)
        # Stand-ins, so that it is a whole pytree while its own panels are being found.
        self.log_top = jnp.zeros(() if shape == (1,) else shape)
        self.edges = self.areas = self.log_total = self.log_top
        self.edges, self.log_top, self.areas, self.log_total, fixed = self._normalise(
            as_float(points)
        )
        if not any(
            end is None or (isinstance(end, float) and np.isinf(end)) for end in (low, high)
        ):
            self.log_total = exact_or_shortcut(self.log_total, fixed)

    @property
    def batch_shape(self) -> Shape:
        return self.log_top.shape

    def log_prob(self, value: ArrayLike) -> Array:
        value = as_float(value)
        outside = (value < self.low) | (value > self.high)
        heights = self._evaluate(
            jnp.where(outside, lax.stop_gradient(self._position(INSIDE)[0]), value)
        )
        return heights - self._log_total(value) + penalty(outside, -np.inf)

    def log_tails(self, value: Array) -> Tails:
        shape = jnp.broadcast_shapes(value.shape, self.batch_shape)
        place = jnp.broadcast_to(self._place(value), shape)
        panel = jnp.clip(
            jnp.searchsorted(self.edges, place, method="compare_all") - 1, 0, len(self.areas) - 1
        )

        def at(table: Array) -> Array:
            table = jnp.expand_dims(table, range(1, len(shape) + 2 - table.ndim))
            return jnp.take_along_axis(table, panel[None], axis=0)[0]

        before, after = (lax.cumsum(self.areas, reverse=side) for side in (False, True))
        before = jnp.concatenate([0 * before[:1], before[:-1]])
        after = jnp.concatenate([after[1:], 0 * after[:1]])
        lower = at(before + self.areas / 2 < after + self.areas / 2) & (place < 1) | (place <= 0)
        edge = jnp.where(lower, self.edges[panel], self.edges[panel + 1])
        tail = jnp.where(lower, at(before), at(after)) + self._integrate(
            edge, jnp.where(lower, 1, -1) * (place - edge), lower
        )
        log_tail = jnp.log(jnp.where(tail > 0, tail, 1)) + penalty(tail <= 0, -np.inf)
        return both_tails(log_tail + self.log_top - self._log_total(None), lower)

    def draw(self, key: Array, shape: Shape) -> Array:
        if self.batch_shape:
            return super().draw(key, shape)
        logit = jax.random.logistic(key, shape)
        values = lax.stop_gradient(self)._quantiles(lax.logistic(logit))
        tails = jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)
        return with_derivatives(values, self.log_tails, *tails)

    def _quantiles(self, chances: Array) -> Array:
        """From a table of the cdf and Newton's method: quicker than `invert`, but not for tails."""
        steps = jnp.linspace(0, len(self.areas), len(self.areas) * TABLE_STEPS + 1)
        edges = jnp.interp(steps, jnp.arange(len(self.edges), dtype=steps.dtype), self.edges)
        areas = self._many_areas(edges[:-1], jnp.diff(edges), CELL_NODES)
        ends = areas.cumsum()
        cell = jnp.searchsorted(ends, chances * ends[-1]).clip(max=len(areas) - 1)
        start, width, area = edges[cell], jnp.diff(edges)[cell], areas[cell]
        wanted = chances * ends[-1] - (ends[cell] - area)
        offset = width * jnp.clip(wanted / jnp.where(area > 0, area, 1), 0, 1)
        for _ in range(NEWTON_STEPS):
            x, stretch = self._position(start + offset)
            height = stretch * jnp.exp(self._evaluate(x) - self.log_total)
            better = offset + (wanted - self._many_areas(start, offset, CELL_NODES)) / height
            offset = jnp.where((better > 0) & (better < width), better, offset)
        return self._position(start + offset)[0] + penalty(~(ends[-1] > 0), np.nan)

    def nodes(self) -> tuple[Array, Array]:
        places, weights = (a.reshape(-1, *[1] * len(self.batch_shape)) for a in _rule(self.edges))
        x, stretch = self._position(jnp.where(weights > 0, places, INSIDE))
        return x, weights * stretch * jnp.exp(self._evaluate(x) - self._log_total(None))

    def landmarks(self, place: Array) -> list[Array]:
        areas = self.areas.reshape(len(self.areas), -1).sum(axis=1)
        by_mass = jnp.interp(place * areas.sum(), jnp.append(0, areas.cumsum()), self.edges)
        return [self._position(place)[0], self._position(by_mass)[0]]

    @closure.traced_once
    def _normalise(self, points: Array) -> tuple[Array, ...]:
        """The edges, `log_top`, the areas and `log_total`; last, that by the fixed rule."""
        frozen = lax.stop_gradient(self)
        places = frozen._place(points)
        edges, self.log_top = lax.stop_gradient(frozen._adapt(_edges(PANELS, places)))
        areas, fixed = self._areas(edges), self._by_fixed_rule(_edges(FIXED_PANELS, places))
        return edges, self.log_top, areas, jnp.log(areas.sum(axis=0)) + self.log_top, fixed

    def _log_total(self, value: Array | None) -> Array:
        return self.log_total + penalty(~(self.low < self.high), np.nan) + self._check(value)

    def _by_fixed_rule(self, edges: Array) -> Array:
        """The logarithm of the integral."""
        edges = edges.reshape(-1, *[1] * len(self.batch_shape))
        widths, weights = edges[1:] - edges[:-1], gauss_rule(NODES, edges.dtype)[1]
        logs = self._log_heights(edges[:-1], widths)
        logs += jnp.log(widths * weights.reshape(-1, *[1] * widths.ndim))
        return jax.nn.logsumexp(logs.reshape(-1, *self.batch_shape), axis=0)

    @closure.traced_once
    def _check(self, value: Array | None) -> Array:
        """NaN unless a finer rule, with edges at the values too, gives the same integral."""
        frozen = lax.stop_gradient(self)
        edges = [frozen.edges, (frozen.edges[1:] + frozen.edges[:-1]) / 2]
        # A batch trusts its shortcut only if that passes a far stricter test.
        eps = float(jnp.finfo(self.edges.dtype).eps)
        if self.batch_shape:
            error = frozen._change(_sorted(jnp.concatenate(edges)))
            quick = error / eps**0.25
        else:
            places = jnp.zeros(0, self.edges.dtype) if value is None else frozen._places_of(value)
            even = np.linspace(0, 1, CHECK_PANELS + 1, dtype=self.edges.dtype)
            error = frozen._change(_sorted(jnp.concatenate([*edges, even, places])))
            # A smooth shape needs neither the adaptation nor a sort for it.
            quick = frozen._change(jnp.asarray(even)) / eps**0.25 + frozen._spikes(places)
        accurate = exact_or_shortcut(error, quick) < 10 * eps**0.5
        return nan_unless(accurate & (self.low < self.high), "INTEGRAL")

    def _places_of(self, value: Array) -> Array:
        picks = (jnp.asarray(np.linspace(0, 1, CHECK_VALUES)) * (value.size - 1)).astype(int)
        return self._place(jnp.nan_to_num(lax.stop_gradient(value).ravel()[picks]))

    def _change(self, edges: Array) -> Array:
        """The relative change of the integral, if the panels had these edges."""
        edges = edges.reshape(-1, *[1] * len(self.batch_shape))
        areas = self._many_areas(edges[:-1], edges[1:] - edges[:-1], NODES)
        return jnp.abs(jnp.log(areas.sum(axis=0)))

    def _spikes(self, places: Array) -> Array:
        """The largest share of the integral that may lie at one of the places, between nodes."""
        gap = 1 / (CHECK_PANELS * NODES)
        x, stretch = self._position(jnp.clip(places + gap * np.arange(-1, 2)[:, None], 0, 1))
        before, here, after = stretch * jnp.exp(self._evaluate(x) - self.log_total)
        return gap * jnp.max(jnp.abs(here - (before + after) / 2), initial=0)

    def _evaluate(self, x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape, self.batch_shape)
        rows = jnp.broadcast_to(x, shape).reshape(-1, *(self.batch_shape or (1,)))
        return jax.vmap(self.log_shape)(rows).reshape(shape)

    def _ends(self) -> tuple[Array, Array, Array, Array]:
        """Whether both limits are finite, a finite anchor, and the range of sinh's argument."""
        low, high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        anchor = jnp.where(low, self.low, jnp.where(high, self.high, 0))
        return low & high, anchor, jnp.where(low, 0, -FAR), jnp.where(high & ~low, 0, FAR)

    def _position(self, place: Array | float) -> tuple[Array, Array]:
        """x at a place from 0 to 1 along the range, and its derivative."""
        bounded, anchor, start, stop = self._ends()
        width = jnp.where(bounded, self.high - self.low, 1)
        t = start + (stop - start) * place
        return (
            anchor + jnp.where(bounded, width * place, jnp.sinh(t)),
            jnp.where(bounded, width, (stop - start) * jnp.cosh(t)),
        )

    def _place(self, x: Array) -> Array:
        """The inverse of `_position`."""
        bounded, anchor, start, stop = self._ends()
        offset = jnp.where(jnp.isinf(x), 0, x) - anchor
        width = jnp.where(bounded, self.high - self.low, 1)
        place = jnp.where(bounded, offset / width, (jnp.arcsinh(offset) - start) / (stop - start))
        return jnp.where(
            (x <= self.low) | (place < 0), 0, jnp.where((x >= self.high) | (place > 1), 1, place)
        )

    def _log_heights(self, start: Array, width: Array, nodes: Array | None = None) -> Array:
        """At the nodes of panels, along a new first axis. An empty panel is moved inside."""
        if nodes is None:
            nodes = jnp.reshape(gauss_rule(NODES, start.dtype)[0], (-1, *[1] * start.ndim))
        x, stretch = self._position(jnp.where(width == 0, INSIDE, start + width * nodes))
        return self._evaluate(x) + jnp.log(stretch)

    def _integrate(self, edge: Array, width: Array, forwards: Array | bool = True) -> Array:
        """Over panels that reach `width` from `edge`, in units of exp(log_top)."""
        heights = jnp.exp(
            self._log_heights(edge, jnp.where(forwards, width, -width)) - self.log_top
        )
        return width * jnp.tensordot(gauss_rule(NODES, edge.dtype)[1], heights, 1)

    def _areas(self, edges: Array) -> Array:
        edges = edges.reshape(-1, *[1] * len(self.batch_shape))
        return self._integrate(edges[:-1], edges[1:] - edges[:-1])

    def _many_areas(self, start: Array, width: Array, count: int) -> Array:
        """`_integrate` as shares of the whole, with `count` nodes in turn to stay in the cache."""

        def add(total: Array, rule: tuple[Array, ...]) -> tuple[Array, None]:
            node, weight = rule
            height = jnp.exp(self._log_heights(start, width, node) - self.log_total)
            return total + weight * height, None

        zeros = jnp.zeros_like(width + self.log_total)
        return (
            width * lax.scan(add, zeros, tuple(map(jnp.asarray, gauss_rule(count, start.dtype))))[0]
        )

    def _adapt(self, edges: Array) -> tuple[Array, Array]:
        """Halve the worst panel until none is bad.

        Returns the edges and the greatest log-height.
        """
        column = (-1, *[1] * len(self.batch_shape))

        def assess(starts: Array, widths: Array) -> tuple[Array, Array]:
            """The logarithms of each panel's error and of its size."""
            logs = self._log_heights(starts.reshape(column), widths.reshape(column))
            top = jnp.nan_to_num(logs.max(axis=0), nan=0, neginf=jnp.finfo(logs.dtype).min / 4)
            rough = jnp.abs(
                jnp.tensordot(_roughness().astype(logs.dtype), jnp.exp(logs - top), 1)
            ).sum(0)
            size = top + jnp.log(widths.reshape(column))
            return size + jnp.log(rough), size

        def excess(panels: Panels) -> Array:
            """The logarithm of each panel's error, relative to the largest panel."""
            relative = panels.log_errors - panels.log_sizes.max(axis=0)
            return relative.reshape(len(relative), -1).max(axis=1)

        def halve(panels: Panels) -> Panels:
            worst, used = excess(panels).argmax(), panels.used
            half = panels.widths[worst] / 2
            both = jnp.stack([worst.astype(used.dtype), used])
            new = panels.starts[worst] + half * jnp.arange(2), jnp.stack([half, half])
            fields = zip(panels[:-1], (*new, *assess(*new)), strict=True)
            return Panels._make([*(table.at[both].set(pair) for table, pair in fields), used + 1])

        count, tolerance = len(edges) - 1, 0.7 * np.log(jnp.finfo(edges.dtype).eps)
        starts = jnp.pad(edges[:-1], (0, SPLITS), constant_values=1)
        widths = jnp.pad(jnp.diff(edges), (0, SPLITS))
        errors, sizes = (
            jnp.concatenate([part, jnp.full((SPLITS, *part.shape[1:]), -np.inf)])
            for part in assess(edges[:-1], jnp.diff(edges))
        )
        panels = lax.while_loop(
            lambda panels: (panels.used < count + SPLITS) & (excess(panels).max() > tolerance),
            halve,
            Panels(starts, widths, errors, sizes, jnp.int32(count)),
        )
        return jnp.append(_sorted(panels.starts), 1), panels.log_sizes.max(axis=0)


class _Unchecked(Density):
    def _check(self, value: Array | None) -> Array:
        return jnp.zeros_like(self.log_total)


def unchecked(distribution: Distribution) -> Distribution:
    """The same, with no `Density` in it checking its integral: for use inside a loop."""

    def replace(node: object) -> object:
        if not isinstance(node, Density):
            return node
        return _Unchecked.tree_unflatten(None, node.tree_flatten()[0])

    return jax.tree.map(replace, distribution, is_leaf=lambda node: isinstance(node, Density))


def _edges(panels: int, places: Array) -> Array:
    """Of so many equal panels, which are also cut at the `places`."""
    return _sorted(jnp.append(jnp.linspace(0, 1, panels + 1), places))


def _sorted(places: Array) -> Array:
    """Numbers from 0 to 1 are in the order of their bits, and XLA sorts integers far faster."""
    bits = lax.bitcast_convert_type(places, np.dtype(f"i{places.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.sort(bits), places.dtype)


def _rule(edges: Array) -> tuple[Array, Array]:
    nodes, weights = gauss_rule(NODES, edges.dtype)
    widths = jnp.diff(edges)[:, None]
    return edges[:-1, None] + widths * nodes, widths * weights


@functools.cache
def _roughness() -> np.ndarray:
    """From the heights at a panel's nodes to their two highest Legendre coefficients."""
    nodes, weights = gauss_rule(NODES)
    return (np.polynomial.legendre.legvander(2 * nodes - 1, NODES - 1)[:, -2:] * weights[:, None]).T
