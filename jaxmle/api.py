"""The entry points."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from numpy.typing import DTypeLike

from jaxmle import storage
from jaxmle.engine import placement, precision
from jaxmle.engine.coupling import require_own_rows, require_repeatable
from jaxmle.engine.latent_inputs import check_nodes, read_names
from jaxmle.engine.latent_solve import with_nodes
from jaxmle.engine.log_likelihood import pure_log_likelihood
from jaxmle.engine.modes import method_of
from jaxmle.engine.problem import Problem, Settings
from jaxmle.engine.ragged import Ragged, build_source
from jaxmle.engine.shared import check_settings, parts_of, solve_shared
from jaxmle.estimation import solved, tested
from jaxmle.inference import comparison, many_ratios, ratio
from jaxmle.inference.simulation import Simulate
from jaxmle.model.binding import FREQUENCIES, Model, Signature, mapping, with_factors
from jaxmle.model.data import column_names
from jaxmle.model.groups import common_keys, keys_for
from jaxmle.model.hierarchy import maximised_effects
from jaxmle.result import Fit, PerRow
from jaxmle.warning import warn

if TYPE_CHECKING:
    import optax

DeviceChoice = int | Sequence[jax.Device] | jax.sharding.Mesh


def fit(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    weights: PerRow | None = None,
    frequencies: PerRow | None = None,
    clusters: PerRow | None = None,
    covariance: str | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int | None = None,
    devices: DeviceChoice | None = None,
    latent: Sequence[str] | None = None,
    nodes: int | None = None,
) -> Fit:
    """Maximise the log-likelihood W of a model.

    Args:
        model: A pure function that returns log-densities, `jm.observe(...)`, or a dict of
            those. Its arguments are bound by name to `data`, `start` and `fixed`.
        data: A mapping or a data frame. Only the entries that the model names are read.
        start: A first guess for each parameter: a number, an array or a pytree.
        bounds: `(lower, upper)` by name, with None for no bound.
        fixed: Parameters to hold, by name. These win over `start`.
        weights: An event or sampling weight for each row, or a dict of those by term.
        frequencies: How often each row occurred, or a dict of those by term.
        clusters: A label, number or text, for each row, or a dict of those by term. Rows with one
            label are one independent unit of the sandwich and of the bootstrap.
        covariance: "hessian" (observed information, the default), "fisher" (expected
            information) or "sandwich" (robust to a wrong model; the default with `weights` or
            `clusters`).
        optimizer: An optax transformation to run first. Newton steps finish and verify.
        max_steps: The most steps to take, over all attempts.
        devices: Devices to spread the rows over, such as `jax.devices()`.
        latent: Entries of `start` to integrate out, such as random effects. The model is then
            their joint log-density with the data. `values` holds their modes, and `errors` include
            the uncertainty of the parameters.
        nodes: The nodes of adaptive Gauss-Hermite quadrature for each latent variable; 1 is
            Laplace's method. By default they are added until the estimates stop moving, where the
            latent variables fall into small independent blocks.

    Returns:
        The fit. If it is not `ok`, or clearly poor, a `FitWarning` says why.

    Raises:
        ValueError: If the arguments do not suit the model, W is not finite at the start, or the
            sandwich is asked for where the independent rows are not known.
        TypeError: If an argument holds no numbers, or JAX cannot trace the model.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> print(f"{fit.values['b']:.2f} ± {fit.errors['b']:.2f}")
        2.05 ± 0.35
    """
    covariance = _covariance(covariance, weights, clusters)
    settings = _settings(model, covariance, optimizer, max_steps, devices, None)
    names = read_names(latent, "latent", list(mapping(start, "start")))
    check_nodes(nodes, names)
    adds = bool(names) and nodes is None and not precision.under_transform()
    settings = settings._replace(latent=names, nodes=1 if adds else nodes, adds_nodes=adds)
    data = with_factors(data, weights, frequencies, clusters)
    source = _source(settings, data, start, fixed, bounds)
    _warn_of_effects(source, scaled=False)
    record, solved_source = solved(source)
    result = Fit(tested(record, solved_source), solved_source)
    if result.ok is False:
        _warn_of_effects(source, scaled=True)
    return result


def fit_batch(
    model: Model,
    data: Any,
    start: Mapping[str, Any],
    *,
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    weights: PerRow | None = None,
    frequencies: PerRow | None = None,
    clusters: PerRow | None = None,
    covariance: str | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int | None = None,
    devices: DeviceChoice | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    shared: Sequence[str] | None = None,
) -> Fit:
    """Fit one model many times. Entries marked with `jm.each` differ per fit.

    Args:
        model: The model of one fit.
        data: As in `fit`. Entries that differ per fit are marked with `jm.each`.
        start: As in `fit`, or with `jm.each` one for each fit.
        bounds: As in `fit`, or with `jm.each` one for each fit.
        fixed: As in `fit`, or with `jm.each` one for each fit.
        weights: As in `fit`, or with `jm.each` one for each fit.
        frequencies: As in `fit`, or with `jm.each` one for each fit.
        clusters: As in `fit`, or with `jm.each` one for each fit.
        covariance: As in `fit`.
        optimizer: As in `fit`.
        max_steps: The most steps that each fit may take.
        devices: Devices to spread the fits over.
        dtype: "float64" (the default) or "float32".
        progress: Whether to show a progress bar. By default one appears on long work.
        shared: Entries of `start` that are common to all fits. The result's `shared` is a `Fit` of
            them, and each fit's errors include their uncertainty.

    Returns:
        One `Fit` whose fields have a leading axis. Each fit has its own `status`, and none warns.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": jm.each([[1.1, 2.9, 5.2], [0.8, 3.1, 4.7]])}
        >>> print(jm.fit_batch(line, data, {"a": 0, "b": 1}).values["b"])
        [2.05 1.95]
    """
    covariance = _covariance(covariance, weights, clusters)
    settings = _settings(model, covariance, optimizer, max_steps, devices, dtype)
    settings = settings._replace(batch=True, progress=progress)
    data = with_factors(data, weights, frequencies, clusters)
    groups = common_keys(data, start, fixed)
    names = read_names(shared, "shared", list(mapping(start, "start")))
    if not names:
        record, source = solved(_source(settings, data, start, fixed, bounds))
        return Fit(record, source, keys_for(record.shape, groups))
    own = [parts_of(names, given) for given in (start, fixed, bounds)]
    check_settings(settings, own)
    record, problem = solve_shared(_source(settings, data, start, fixed, bounds), names, *own)
    result = Fit(record, _groups=groups, _shared_source=problem)
    if not result.shared.ok:
        warn(f"The shared parameters are {result.shared.status}: {result.shared.message}")
    return result


def log_likelihood(model: Model, data: Any) -> Callable[[Mapping[str, Any]], jax.Array]:
    """W as a pure function of a dict of parameters, for a sampler or a loss.

    Under `jit`, `vmap` or `grad` it follows the caller's precision; called plainly, it
    returns float64.

    Args:
        model: As in `fit`.
        data: As in `fit`.

    Returns:
        A function from the parameters, by name, to W.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> loglik = jm.log_likelihood(line, data)
        >>> print(f"{loglik({'a': 1.0, 'b': 2.0}):.3f}")
        -0.797
    """
    return pure_log_likelihood(Signature(model), data)


def likelihood_ratio(
    null: Fit,
    alternative: Fit,
    *,
    toys: int | None = None,
    seed: int = 0,
    simulate: Simulate | None = None,
) -> ratio.Ratio:
    """Test a model against a larger one that contains it, fitted to the same data.

    The null must be found as a point of the alternative, at the same W; the names of the
    parameters do not matter. The test is against χ², or a mixture of two if the null puts a
    parameter on its bound. Where the null leaves a parameter without effect, such as the position
    of an absent peak, it is against toys.

    Two batches are tested fit by fit. There, and under `jit`, `vmap` or `grad`, a pair that cannot
    be tested gives NaN.

    Args:
        null: The smaller model's fit.
        alternative: The larger model's.
        toys: Their number. Giving it forces the use of toys.
        seed: Of the toys.
        simulate: How to draw them, as in `Fit.toys`.

    Returns:
        The statistic, its degrees of freedom, the p-value and the significance.

    Raises:
        ValueError: If the null is not found in the alternative, the data differ, or a fit is not
            `ok` or has `weights` or `clusters`.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> test = jm.likelihood_ratio(fit.refit(fixed={"b": 1}), fit)
        >>> print(f"{test.statistic:.2f}")
        8.82
    """
    for role, one in (("null", null), ("alternative", alternative)):
        # With a signal held at zero, its position has no effect; the test allows for that.
        _require_ok(one, f"The {role}", idle_allowed=one is null)
    pair = _with_same_nodes([null, alternative])
    small, large = ((one._attached("likelihood_ratio"), one._record) for one in pair)
    return many_ratios.likelihood_ratio(small, large, toys, seed, simulate)


def compare(*fits: Fit, **named: Fit) -> comparison.Comparison:
    """Compare fits to the same data by W, AIC, AICc, BIC and Akaike weights.

    Args:
        *fits: Fits, or batches of one size, each named after its model.
        **named: More, named by their keywords.

    Returns:
        A table with a row for each fit, in the order given.

    Raises:
        ValueError: If a fit is not `ok` or has `weights`, or the data differ.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> table = jm.compare(unit_slope=fit.refit(fixed={"b": 1}), free_slope=fit)
        >>> table.names
        ('unit_slope', 'free_slope')
    """
    labelled: dict[str, Fit] = {}
    for i, one in enumerate(fits, 1):
        _require_ok(one, f"Fit {i}")
        name = getattr(one._source and one._source.settings.model.function, "__name__", "")
        name = name if name.isidentifier() else f"fit {i}"
        while name in labelled or name in named:
            name += f" ({i})"
        labelled[name] = one
    for name, one in named.items():
        _require_ok(one, f"The fit {name!r}")
    labelled |= named
    if not labelled:
        raise ValueError("compare() needs at least one fit.")
    attached = [(one._attached("compare"), one._record) for one in labelled.values() if one._source]
    return comparison.compare({name: one._record for name, one in labelled.items()}, attached)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read what `Fit.save` wrote. It prints and tabulates; after `attach` it does everything.

    Args:
        path: The file.

    Returns:
        The fit, without its model and data.

    Raises:
        ValueError: If the file is damaged, is not a saved fit, or is from a newer release.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe(y, jm.distributions.Normal(a + b * x, 0.5))
        >>> data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.2]}
        >>> fit = jm.fit(line, data, {"a": 0, "b": 1})
        >>> fit.save("line.fit")
        >>> print(f"{jm.load('line.fit').values['b']:.2f}")
        2.05
    """
    return Fit(storage.load(path))


def _with_same_nodes(fits: list[Fit]) -> list[Fit]:
    """Two integrals over the same latent variables are compared by one rule, the finer."""
    if not all(one._record.latent for one in fits):
        return fits
    problems = [one._single("likelihood_ratio") for one in fits]
    nodes = max(one._record.nodes for one in fits)
    if len({method_of(problem).block for problem in problems}) > 1:
        return fits
    return [
        one
        if one._record.nodes == nodes
        else Fit(*solved(with_nodes(problem, one._record.x, nodes), warm=True))
        for one, problem in zip(fits, problems, strict=True)
    ]


def _warn_of_effects(source: Problem | Ragged, scaled: bool) -> None:
    assert isinstance(source, Problem)
    if found := maximised_effects(source.likelihood, scaled):
        effects, spread = found
        warn(
            f"{effects!r} has a density of its own whose spread, {spread!r}, is fitted too. "
            "Maximising over such random effects biases that spread, however many there are. "
            f"Integrate them out with latent=[{effects!r}]."
        )


def _require_ok(one: object, role: str, idle_allowed: bool = False) -> None:
    """In a batch or under a transform, a fit that is not ok gives NaN instead."""
    if not isinstance(one, Fit):
        raise TypeError(f"{role} must be the result of a fit; got {type(one).__name__}.")
    if one._record.shape or one._record.is_traced:
        return
    if not one.ok and not (idle_allowed and ratio.is_only_idle(one._record.solution)):
        raise ValueError(
            f"{role} is not ok, so its W is not that of a proper maximum. {one.message}"
        )


def _source(
    settings: Settings,
    data: Any,
    start: Mapping[str, Any],
    fixed: Mapping[str, Any] | None,
    bounds: Mapping[str, Any] | None,
) -> Problem | Ragged:
    """The problem, after the checks that need the model to be traced or evaluated again."""
    source = build_source(settings, data, start, fixed, bounds)
    if settings.covariance == "sandwich" or FREQUENCIES in column_names(data):
        example = source if isinstance(source, Problem) else source.groups[-1][1]
        if FREQUENCIES in column_names(data):
            require_repeatable(example)
        if settings.covariance == "sandwich":
            require_own_rows(example, "The sandwich covariance")
    return source


def _covariance(given: str | None, weights: object, clusters: object) -> str:
    if given not in (None, "hessian", "fisher", "sandwich"):
        raise ValueError(f"`covariance` must be 'hessian', 'fisher' or 'sandwich'; got {given!r}.")
    return given or ("hessian" if weights is None and clusters is None else "sandwich")


def _settings(
    model: Model,
    covariance: str,
    optimizer: "optax.GradientTransformation | None",
    max_steps: int | None,
    devices: DeviceChoice | None,
    dtype: DTypeLike | None,
) -> Settings:
    if max_steps is not None and (not isinstance(max_steps, numbers.Integral) or max_steps < 0):
        raise ValueError(f"`max_steps` must be a whole number, zero or more; got {max_steps!r}.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "`optimizer` must be an optax transformation, such as optax.adam(0.1); got "
            f"{optimizer!r}."
        )
    return Settings(
        Signature(model),
        covariance,
        max_steps,
        precision.working_dtype(dtype),
        # Under a transform, the caller's own sharding decides where things run.
        devices=None if precision.under_transform() else placement.read_devices(devices),
        optimizer=optimizer,
    )
