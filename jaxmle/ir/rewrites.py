"""Replace operations of a traced model that would make a NaN where none belongs.

`0 * log(0)`, written out or as JAX's `xlogy`, makes W or its derivatives NaN at a Poisson mean
of zero, and wherever a probability rounds to 0 or 1; it becomes its limit, zero. Under `vmap`,
XLA's convolution lets a NaN in one fit reach its neighbours. JAX's `betaln` has thousands of
operations, which would take most of every trace and compilation. The derivatives of its `solve` are
very slow for one small matrix and many right-hand sides.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.scipy import special

from jaxmle.distributions.gamma import log_beta
from jaxmle.distributions.special import with_value, xlog1py, xlogy
from jaxmle.ir import compat, convolution, shortcuts
from jaxmle.ir.program import Builder, Op, Program, Replacement, Shape, rebuilt
from jaxmle.ir.scans import MANY_ROWS
from jaxmle.ir.unroll import LONGEST


def rewrite(parameter_count: int, program: Program, op: Op) -> Replacement | None:
    """What to trace in place of `op`, if anything. The parameters are the first inputs."""
    if shortcuts.is_offered(op):
        return jnp.copy, op.inputs[:1]
    if op.name == "jit":
        if compat.library_name(op.params["jaxpr"]) == "solve" and _has_many_sides(op):
            return functools.partial(_by_inverse, op.params["jaxpr"].out_avals[0].shape), op.inputs
        return (log_beta, op.inputs) if _is_log_beta(op) else None
    if op.primitive.multiple_results and (safer := _safer_xlogy(program, op)):
        return safer, op.inputs
    if op.name == convolution.CONVOLUTION:
        return functools.partial(convolution.directly, op), op.inputs
    if op.name == "dot_general":
        return _scaled_last(program, op, parameter_count)
    if op.name != "mul":
        return None
    for factor, other in (op.inputs, op.inputs[::-1]):
        logarithm = program.producers.get(other)
        if (
            logarithm
            and logarithm.name in ("log", "log1p")
            and _are_counts(program, factor)
            and other in program.downstream(program.inputs[:parameter_count])
        ):
            return (xlogy if logarithm.name == "log" else xlog1py), (factor, *logarithm.inputs)
    return None


def undone(program: Program) -> Program:
    """`Program.as_written`, but `betaln` keeps our derivatives. JAX's take seconds to compile."""

    def with_short_rule(op: Op, *both: Array) -> Array:
        return with_value(op(*lax.stop_gradient(both))[0], log_beta(*both))

    def instead(builder: Builder, op: Op) -> list[int]:
        is_beta = _is_log_beta(op)
        return builder.apply(functools.partial(with_short_rule, op), op.inputs) if is_beta else []

    return rebuilt(program.as_written(), instead)


def _is_log_beta(op: Op) -> bool:
    is_named = op.name == "jit" and compat.library_name(op.params["jaxpr"]) == "_betaln"
    return is_named and _broadcasts_plainly(op.params)


def _scaled_last(program: Program, op: Op, parameter_count: int) -> Replacement | None:
    """Python reads `a * X @ b` as `(a * X) @ b`, which would scale a whole matrix at every step."""
    scaling = program.producers.get(op.inputs[0])
    is_large = op.kinds[0].ndim > 1 and op.kinds[0].size > program.size(op.outputs[0])
    if not is_large or not scaling or scaling.name != "mul":
        return None
    factor, matrix = sorted(scaling.inputs, key=program.size)
    moving = program.downstream(program.inputs[:parameter_count])
    if program.shape(factor) or factor not in moving or matrix in moving:
        return None
    return functools.partial(_scaled_product, op), (factor, matrix, op.inputs[1])


def _scaled_product(op: Op, factor: Array, matrix: Array, other: Array) -> Array:
    return factor * op(matrix, other)[0]


def _has_many_sides(op: Op) -> bool:
    """Whether a call of `solve` has one small matrix, and many right-hand sides."""
    matrix, sides = (kind.shape for kind in op.kinds)
    is_plain = len(matrix) == len(sides) == 2 and matrix[0] == min(sides)
    return is_plain and matrix[0] <= LONGEST and max(sides) >= MANY_ROWS


def _by_inverse(shape: Shape, matrix: Array, sides: Array) -> Array:
    """After a `vmap`, the sides or the solutions may be rows and not columns."""
    solutions = jnp.linalg.inv(matrix) @ (sides if len(sides) == len(matrix) else sides.T)
    return solutions if solutions.shape == shape else solutions.T


def _safer_xlogy(program: Program, op: Op) -> Callable[[Array, Array], Array] | None:
    """The replacement, if `op` is JAX's `xlogy` or `xlog1py`."""
    kinds = tuple(program.types[v] for v in op.inputs)
    if (
        len(kinds) != 2
        or len(op.outputs) != 1
        or not all(program.kind(v) in "iuf" for v in op.inputs)
    ):
        return None
    shape = program.shape(op.outputs[0])
    if not all(_broadcasts_to(kind.shape, shape) for kind in kinds):
        return None
    if not _broadcasts_plainly(op.params):
        return None
    # They are recognised by comparison with a trace of the public functions.
    rule = compat.library_rule(op.params)
    text = rule or str(jax.make_jaxpr(op.__call__)(*kinds))
    for function, safer in (special.xlogy, _scipy_xlogy), (special.xlog1py, _scipy_xlog1py):
        if text in _descriptions(function, kinds):
            return safer
    return None


def _broadcasts_plainly(params: compat.Params) -> bool:
    """Whether a call pairs its arguments' axes as NumPy does. After a `vmap`, it may not."""
    return all(map(_keeps_axes, core.jaxprs_in_params(params)))


@functools.lru_cache(maxsize=64)
def _keeps_axes(body: core.Jaxpr) -> bool:
    for eqn in body.eqns:
        if eqn.primitive.name == "broadcast_in_dim":
            rank, axes = len(eqn.params["shape"]), tuple(eqn.params["broadcast_dimensions"])
            if axes != tuple(range(rank - len(axes), rank)):
                return False
        elif eqn.primitive.name == "transpose" or not _broadcasts_plainly(eqn.params):
            return False
    return True


def _broadcasts_to(shape: Shape, result: Shape) -> bool:
    pairs = zip(shape[::-1], result[::-1], strict=False)
    return len(shape) <= len(result) and all(own in (1, wanted) for own, wanted in pairs)


@functools.lru_cache(maxsize=64)
def _descriptions(
    function: Callable[..., Array], kinds: tuple[jax.core.ShapedArray, ...]
) -> list[str | None]:
    closed = jax.make_jaxpr(function)(*kinds)
    return [str(closed), *(compat.library_rule(eqn.params) for eqn in closed.jaxpr.eqns)]


def _are_counts(program: Program, variable: int) -> bool:
    """Whether it could be: a real array, and not one number that scales a whole sum."""
    return program.shape(variable) != () and program.kind(variable) == "f"


# SciPy's functions are zero at x = 0 even outside the domain of the logarithm.
def _scipy_xlogy(x: Array, y: Array) -> Array:
    return xlogy(x, jnp.where((x == 0) & ((y < 0) | (y == jnp.inf)), 1, y))


def _scipy_xlog1py(x: Array, y: Array) -> Array:
    return x * jnp.log1p(jnp.where((x == 0) & ((y <= -1) | (y == jnp.inf)), 0, y))
