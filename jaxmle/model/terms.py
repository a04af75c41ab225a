"""What a model returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmle.distributions.base import Distribution, as_float
from jaxmle.distributions.foreign import Foreign
from jaxmle.distributions.paired import AroundCurve


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observed:
    """Log-densities that remember their values and their distribution."""

    value: Array
    distribution: Distribution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraint:
    """A term that is outside knowledge of parameters."""

    term: Observed | Array


class Term(NamedTuple):
    """The variables of one term in a traced program."""

    name: str | None
    rows: int  # the log-densities
    observations: int  # zero for what a distribution adds beside its rows
    summed: bool = False  # whether the model's own final sum was undone to find the rows
    constraint: bool = False  # whether the model marked it as one
    # From `observe`:
    value: int | None = None
    parameters: tuple[int, ...] = ()
    family: Any = None
    information: tuple[tuple[int, ...], ...] = ()  # see `Distribution.information`
    # Shaped like the rows:
    factor: int | None = None  # weight times frequency
    frequency: int | None = None
    unit_rank: int = 0  # the number of axes that its weights or frequencies were given with

    def distribution(self, parameters: Sequence[Any]) -> Distribution:
        """The term's family, with these arrays or variables as its parameters."""
        return self.family.unflatten(parameters)

    def summed_variables(self) -> list[int]:
        """All that W and its derivatives are summed from."""
        factors = [v for v in (self.factor, self.frequency) if v is not None]
        return [self.rows, *factors, *(v for product in self.information for v in product)]

    def renumbered(self, new: Callable[[int], int]) -> Term:
        """The same term in a rewritten program."""
        return self._replace(
            rows=new(self.rows),
            information=tuple(tuple(map(new, product)) for product in self.information),
            factor=None if self.factor is None else new(self.factor),
            frequency=None if self.frequency is None else new(self.frequency),
        )


def observe(value: Any, distribution: Any) -> Observed:
    """A term of the log-likelihood: `value` was drawn from `distribution`.

    It adds the same to W as `distribution.log_prob(value)`. Knowing the distribution, the fit
    can also test its goodness, simulate, plot the data and use the expected information.
    Any object with `log_prob` will do; its `sample`, `cdf` and `mean` are used if it has them.

    Args:
        value: What was measured. For toys and limits, it must not depend on a parameter.
        distribution: One of `jaxmle.distributions`, or any object with `log_prob`.

    Returns:
        A term for the model to return.

    Example:
        >>> def counts(n, t, rate):
        ...     return jm.observe(n, jm.distributions.Poisson(rate * t))
        >>> fit = jm.fit(counts, {"n": [18, 42], "t": [1, 2]}, {"rate": 1})
        >>> print(f"{fit.values['rate']:.1f}")
        20.0
    """
    if not hasattr(distribution, "log_prob"):
        raise TypeError(
            "observe(value, distribution) needs a distribution, such as Normal(loc, scale), as "
            f"its second argument; got {type(distribution).__name__}."
        )
    if not isinstance(distribution, Distribution):
        distribution = Foreign(distribution)
    return Observed(distribution.as_value(value), distribution)


def observe_xy(
    x: Any, y: Any, curve: Callable[[Array], Any], x_error: Any, y_error: Any
) -> Observed:
    """A term for points with known normal errors in both coordinates.

    The true x of each point is maximised out. For a straight line this is York's regression.

    Args:
        x: The recorded x of each point.
        y: The recorded y.
        curve: An elementwise function from x to y. It may close over parameters.
        x_error: The standard deviation of x, which may be zero.
        y_error: That of y.

    Returns:
        A term for the model to return.

    Example:
        >>> def line(x, y, a, b):
        ...     return jm.observe_xy(x, y, lambda x: a + b * x, 0.3, 0.3)
        >>> fit = jm.fit(line, {"x": [0, 1, 2, 3], "y": [0, 1.3, 1.7, 3]}, {"a": 0, "b": 1})
        >>> print(f"{fit.values['b']:.2f}")
        0.96
    """
    if not callable(curve):
        raise TypeError(
            "`curve` must be a function of x, such as lambda x: a + b * x, and not its values."
        )
    points = jnp.stack(jnp.broadcast_arrays(as_float(x), as_float(y)), axis=-1)
    return Observed(points, AroundCurve(curve, x_error, y_error, points.shape[:-1]))


def constraint(term: Observed | Constraint | ArrayLike) -> Constraint:
    """Mark a term as outside knowledge of parameters, such as a calibration, and not a sample.

    It adds the same to W. The sandwich keeps its information whole, the bootstrap varies it as a
    new measurement would, and BIC does not count it.

    Args:
        term: Log-densities, or the result of `observe`.

    Returns:
        A term for the model to return.

    Example:
        >>> Normal = jm.distributions.Normal
        >>> def model(y, mu, offset):
        ...     return {
        ...         "sample": jm.observe(y, Normal(mu + offset, 0.6)),
        ...         "calibration": jm.constraint(jm.observe(0.0, Normal(offset, 0.4))),
        ...     }
        >>> fit = jm.fit(model, {"y": [1.4, 2.6, 1.8, 2.2]}, {"mu": 1, "offset": 0})
        >>> print(f"{fit.values['mu']:.1f} ± {fit.errors['mu']:.1f}")
        2.0 ± 0.5
    """
    if isinstance(term, Mapping):
        raise TypeError("constraint() takes one term; mark each entry of the dict by itself.")
    checked = _checked(None, term)
    return checked if isinstance(checked, Constraint) else Constraint(checked)


def named_terms(returned: Any) -> dict[str | None, Observed | Constraint | Array]:
    """A model's result as terms by name. A lone term has none."""
    terms = dict(returned) if isinstance(returned, Mapping) else {None: returned}
    if not terms:
        raise ValueError("The model returned an empty dict; it must return at least one term.")
    return {
        name if name is None else str(name): _checked(name, term) for name, term in terms.items()
    }


def _checked(name: object, term: Any) -> Observed | Constraint | Array:
    if isinstance(term, Observed | Constraint):
        return term
    where = "" if name is None else f" for the term {name!r}"
    if hasattr(term, "log_prob"):
        raise TypeError(
            f"The model returned a distribution{where}; return jm.observe(y, distribution)."
        )
    if not isinstance(term, int | float) and not hasattr(term, "dtype"):
        raise TypeError(
            f"The model returned {'None' if term is None else f'a {type(term).__name__}'}{where}; "
            "it must return an array of log-densities, jm.observe(...), or a dict of those."
        )
    if jnp.result_type(term).kind in "bc":
        raise TypeError(
            f"The model returned {jnp.result_type(term)} values{where}; log-densities are real."
        )
    return as_float(term)
