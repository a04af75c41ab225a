"""Counts and samples as histograms, for `Fit.plot`."""

import numbers
from collections.abc import Sequence

import jax
import numpy as np

from jaxmle.display.contents import Axis, Band, Histogram, Image
from jaxmle.distributions import Distribution, Truncated
from jaxmle.distributions.combinators import Sum
from jaxmle.distributions.foreign import Undeclared
from jaxmle.distributions.histograms import Histogram as Binned
from jaxmle.inference import bands
from jaxmle.inference.abscissa import Abscissa
from jaxmle.inference.components import component_names, unwrapped
from jaxmle.inference.prediction import FittedTerm

Bins = int | np.ndarray | None  # a number of bins, or their edges
CURVE_POINTS = 600  # of a density
FINER = 16  # points in each bin, for the mass of a density that has no cdf


def read_bins(bins: int | Sequence[float] | np.ndarray | None) -> Bins:
    """The user's `bins`, checked."""
    if bins is None:
        return None
    if isinstance(bins, numbers.Integral) and not isinstance(bins, bool) and int(bins) > 0:
        return int(bins)
    edges = np.asarray(bins)
    if edges.dtype.kind in "iuf" and edges.ndim == 1 and len(edges) > 1:
        edges = edges.astype(float)
        if np.isfinite(edges).all() and np.all(np.diff(edges) > 0):
            return edges
    raise ValueError(
        f"`bins` must be a number of bins, 1 or more, or their edges in rising order; got {bins!r}."
    )


def cuts(places: np.ndarray, bins: Bins) -> np.ndarray:
    """Where each group of some rising places starts, and where the last ends."""
    if not isinstance(bins, np.ndarray):
        count = min(bins or len(places), len(places))
        return np.arange(count + 1) * len(places) // count
    found = np.unique(
        [*np.searchsorted(places, bins[:-1]), np.searchsorted(places, bins[-1], "right")]
    )
    if len(found) < 2:
        raise ValueError(
            f"`bins` runs from {bins[0]:g} to {bins[-1]:g}, which holds none of the data: they "
            f"are from {places[0]:g} to {places[-1]:g} along the horizontal axis."
        )
    return found


def summed(array: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The sum over each group from `cuts`, along the last axis."""
    return np.add.reduceat(array[..., : groups[-1]], groups[:-1], axis=-1)


def of_counts(fitted: FittedTerm, x: Abscissa | None, bins: Bins) -> Histogram:
    """Counts that are already in bins. `x` has the centre of each, or their edges."""
    distribution, is_binned = fitted.distribution, isinstance(fitted.distribution, Binned)
    mean, _, scatter = map(np.ravel, fitted.predict())
    if x is None and is_binned and distribution.edges:
        x = Abscissa("x", np.asarray(distribution.edges[0]))
    x = x or Abscissa("bin", np.arange(len(mean)))
    across, has_edges = x.axis, len(x.values) > len(mean)
    centres = (x.values[1:] + x.values[:-1]) / 2 if has_edges else x.values
    order = np.argsort(centres, kind="stable")
    edges = np.sort(x.values) if has_edges else _edges_around(centres[order], across.log)
    groups = cuts(centres[order], bins)

    value, all_counts = np.broadcast_to(fitted.value.ravel(), mean.shape), mean.sum()
    parts = np.array(distribution.parts) if is_binned else mean[None]
    counts, mean, variance, parts = (
        summed(array[..., order], groups)
        for array in (value, mean, scatter**2, parts * all_counts / parts.sum())
    )
    if getattr(distribution, "total_axes", ()):  # counts with a fixed total are not independent
        variance = mean * np.maximum(1 - mean / all_counts, 0)

    if has_edges:
        scale, name = _per_width(edges[groups], across.log)
    else:  # the true widths are not known, only how many bins were merged
        scale, merged = _to_the_usual(np.diff(groups))
        name = f"{fitted.label} per " + ("bin" if merged == 1 else f"{merged:g} bins")
    band = None
    if not is_binned:
        band = bands.of_counts(mean, variance)
        if len(mean) == len(value):
            whole = bands.of_new_values(distribution, *fitted.predict())
            band = Band(whole.name, whole.low.ravel()[order], whole.high.ravel()[order])
        band = Band(band.name, scale * band.low, scale * band.high)
    return Histogram(
        across,
        vertical(name, across, scale * counts, scale * mean),
        edges[groups],
        scale * counts,
        scale * np.sqrt(np.abs(counts)) if is_binned else None,
        in_errors(counts - mean, np.sqrt(variance)),
        None,
        scale * mean,
        _named(fitted, scale * parts),
        band,
    )


def of_sample(fitted: FittedTerm, bins: Bins) -> Histogram:
    """Values that all have one distribution."""
    weights, total = row_weights(fitted), _total(fitted)
    edges = bins if isinstance(bins, np.ndarray) else _edges(fitted.value, fitted.discrete, bins)
    across = Abscissa(fitted.label, edges).axis
    counts = np.histogram(fitted.value, edges, weights=weights)[0]
    # An event of weight w adds w² to the variance, and one that occurred w times adds w.
    squares = weights**2 if fitted.problem.likelihood.weighted else weights
    errors = np.sqrt(np.histogram(fitted.value, edges, weights=squares)[0])

    shares, components = _components(fitted.distribution)
    parts = total * shares * np.array([_masses(c, edges, fitted.discrete) for c in components])
    mean, x = parts.sum(axis=0), None
    scale, name = _per_width(edges, across.log)
    if fitted.discrete:
        parts, name = scale * parts, name.removesuffix(" per 1")
    else:
        x = (np.geomspace if across.log else np.linspace)(edges[0], edges[-1], CURVE_POINTS)
        usual = scale[0] * (x * np.log(edges[1] / edges[0]) if across.log else edges[1] - edges[0])
        densities = total * shares * usual * np.exp([_log_prob(part, x) for part in components])
        # A mass at one point, as of added zeros, has no density; it is drawn across its bin.
        steps = (scale * parts)[:, np.digitize(x, edges[1:-1])]
        parts = np.where([[_is_surely_discrete(part)] for part in components], steps, densities)
    return Histogram(
        across,
        vertical(name, across, scale * counts, scale * mean),
        edges,
        scale * counts,
        scale * errors,
        in_errors(counts - mean, np.sqrt(np.abs(mean) * squares.sum() / weights.sum())),
        x,
        parts.sum(axis=0),
        _named(fitted, parts),
    )


def of_pairs(fitted: FittedTerm, bins: Bins) -> Image:
    """Pairs of values that all have one distribution."""
    (x, y), usual = fitted.value.T, int(np.clip(len(fitted.value) ** 0.4, 6, 40))
    counts, *edges = np.histogram2d(
        x, y, usual if bins is None else [bins, bins], weights=row_weights(fitted)
    )
    mean = _total(fitted) * np.asarray(_bin_masses(fitted.distribution, edges))
    return Image(counts, mean, in_errors(counts - mean, np.sqrt(mean)), edges)


def vertical(name: str, across: Axis, values: np.ndarray, mean: np.ndarray) -> Axis:
    """Beside a logarithmic axis, this one is too if the model spans decades and nothing is lost."""
    positive = values.min() > 0 and mean.min() > 0
    return Axis(name, bool(across.log and positive and mean.max() > 100 * mean.min()))


def in_errors(difference: np.ndarray, scatter: np.ndarray) -> np.ndarray:
    """A residual, which is NaN where there is no scatter."""
    return difference / np.where(scatter > 0, scatter, np.nan)


def row_weights(fitted: FittedTerm) -> np.ndarray:
    """Each row's weight times its frequency."""
    return np.broadcast_to(fitted.factor, len(fitted.value))


def _named(fitted: FittedTerm, parts: np.ndarray) -> tuple[tuple[str, np.ndarray], ...]:
    return tuple(zip(component_names(fitted), parts, strict=True)) if len(parts) > 1 else ()


def _to_the_usual(widths: np.ndarray) -> tuple[np.ndarray, float]:
    """The factors that bring bins to the middle one of their widths, and that width.

    Without them, a wide bin would look like a peak.
    """
    usual = np.sort(widths)[len(widths) // 2]
    return np.where(np.isclose(widths, usual, rtol=1e-4, atol=0), 1, usual / widths), usual


def _per_width(edges: np.ndarray, log: bool) -> tuple[np.ndarray, str]:
    """The factor for each bin, and the name of what is then drawn."""
    scale, width = _to_the_usual(np.diff(np.log10(edges) if log else edges))
    return scale, f"count per {width:.3g}" + " decades" * log


def _edges_around(centres: np.ndarray, log: bool) -> np.ndarray:
    if log:
        return np.exp(_edges_around(np.log(centres), False))
    if len(centres) == 1:
        return centres + np.array([-0.5, 0.5])
    middles = (centres[1:] + centres[:-1]) / 2
    return np.array([2 * centres[0] - middles[0], *middles, 2 * centres[-1] - middles[-1]])


def _components(distribution: Distribution) -> tuple[np.ndarray, list[Distribution]]:
    """A column of shares, and the distribution that each belongs to."""
    whole = unwrapped(distribution)
    if not isinstance(whole, Sum):
        return np.ones((1, 1)), [distribution]
    shares, parts = np.array(whole.shares, float), list(whole.components)
    if isinstance(distribution, Truncated):
        if distribution.distribution is not whole:
            return np.ones((1, 1)), [distribution]
        ends = np.array([distribution.low, distribution.high])
        shares *= [_bin_masses(part, [ends])[0] for part in parts]
        shares, parts = shares / shares.sum(), [Truncated(part, *ends) for part in parts]
    return shares[:, None], parts


def _is_surely_discrete(distribution: Distribution) -> bool:
    try:
        return distribution.discrete
    except Undeclared:
        return False


def _masses(distribution: Distribution, edges: np.ndarray, discrete: bool) -> np.ndarray:
    try:
        # The first bin holds its left edge too.
        first = edges[0] - (0 if discrete else 1e-9 * (edges[1] - edges[0]))
        return np.asarray(_bin_masses(distribution, [np.append(first, edges[1:])]))
    except ValueError:  # it has no cdf
        if discrete:
            whole = np.arange(np.ceil(edges[0]), np.floor(edges[-1]) + 1)
            return np.histogram(whole, edges, weights=np.exp(_log_prob(distribution, whole)))[0]
        nodes, weights = np.polynomial.legendre.leggauss(FINER)
        halves = np.diff(edges) / 2
        places = edges[:-1, None] + halves[:, None] * (1 + nodes)
        return halves * (
            np.exp(_log_prob(distribution, places.ravel())).reshape(-1, FINER) @ weights
        )


@jax.jit
def _bin_masses(distribution: Distribution, edges: list[jax.Array]) -> jax.Array:
    return distribution.bin_masses(edges)


@jax.jit
def _log_prob(distribution: Distribution, x: np.ndarray) -> jax.Array:
    return distribution.log_prob(x)


def _total(fitted: FittedTerm) -> float:
    """The number of values that the model expects."""
    distribution = fitted.distribution
    return float(row_weights(fitted).sum() if distribution.has_fixed_size else distribution.total)


def _edges(value: np.ndarray, discrete: bool, count: int | None) -> np.ndarray:
    """Equal bins. A heavy tail is left out, so that the bulk can be seen."""
    (low, high) = np.quantile(value, [0, 1])
    quartiles = np.quantile(value, [0.25, 0.75])
    if reach := 8 * np.ptp(quartiles):
        low, high = max(low, quartiles[0] - reach), min(high, quartiles[1] + reach)
    wanted = count or int(np.clip(2.5 * len(value) ** (1 / 3), 5, 100))
    if not discrete:
        return np.histogram_bin_edges([low, high], wanted)
    width = np.ceil((high - low + 1) / count) if count else max((high - low) // wanted, 1)
    return np.arange(np.floor(low), high + width + 0.5, width) - 0.5
