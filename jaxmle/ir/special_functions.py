"""Special functions that JAX computes with tables or loops, as one elementwise operation.

Their traces fit one shape only, and do not show that the elements are independent. The operation
here holds the public function instead, and calls it for whatever shape it gets.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

from jaxmle.ir import compat
from jaxmle.ir.program import Builder, Op

Function = Callable[..., Array]

# With the number of their arguments.
FUNCTIONS: dict[Callable[..., object], int] = {
    special.dawsn: 1,
    special.expi: 1,
    special.fresnel: 1,
    special.sici: 1,
    special.wofz: 1,
    special.zeta: 2,
}


def as_elementwise(op: Op) -> tuple[Callable[..., list[Array]], tuple[int, ...]] | None:
    """If `op` calls one of the `FUNCTIONS`, what to trace in its place, and the arguments."""
    body = compat.called_jaxpr(op.primitive, op.params)
    name = compat.library_name(body) if body else ""
    for function, count in FUNCTIONS.items():
        if function.__name__ in name and _is_call_of(function, count, op):
            is_complex = op.kinds[-1].dtype.kind == "c"
            call = functools.partial(
                _in_parts if is_complex else _results, function, len(op.outputs)
            )
            return call, op.inputs[-count:]  # its tables come first
    return None


def _is_call_of(function: Callable[..., object], count: int, op: Op) -> bool:
    kinds = op.kinds[-count:]
    # After a `vmap`, arguments of different shapes may not be paired as NumPy would pair them.
    if len(kinds) != count or len({kind.shape for kind in kinds} - {()}) > 1:
        return False
    program, _ = Builder.of(jax.make_jaxpr(function)(*kinds))

    def text(op: Op) -> tuple[str, str | None]:
        return str(compat.called_jaxpr(op.primitive, op.params)), compat.library_rule(op.params)

    return list(map(text, program.ops)) == [text(op)]


def _results(function: Callable[..., object], count: int, *arguments: Array) -> list[Array]:
    def result(position: int, *arguments: Array) -> Array:
        return jax.tree.leaves(function(*arguments))[position]

    return [_call(functools.partial(result, i), *arguments) for i in range(count)]


def _in_parts(function: Callable[..., object], count: int, z: Array) -> list[Array]:
    """Jets are real, so a complex function becomes two of two real arguments."""

    def parts(x: Array, y: Array) -> list[Array]:
        results = jax.tree.leaves(function(lax.complex(x, y)))
        return [part for result in results for part in (result.real, result.imag)]

    found = _results(parts, 2 * count, z.real, z.imag)
    return list(map(lax.complex, found[::2], found[1::2], strict=True))


def _call(function: Function, *arguments: Array) -> Array:
    return _primitive.bind(*jnp.broadcast_arrays(*arguments), function=function)


def _evaluate(*arguments: Array, function: Function) -> Array:
    return function(*arguments)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Array], *, function: Function
) -> tuple[Array, Array]:
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _map(
    arguments: Sequence[Array], axes: Sequence[int | None], *, function: Function
) -> tuple[Array, int]:
    pairs = zip(arguments, axes, strict=True)
    return _call(function, *(a if i is None else jnp.moveaxis(a, i, 0) for a, i in pairs)), 0


_primitive = core.Primitive("special_function")
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *kinds, function: kinds[0])
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _map
