"""Write complex arithmetic in real and imaginary parts, which XLA can vectorise.

A part that is known to be zero is None, so `1j * w` costs no more than `w`. An operation without a
rule stays complex, and its result is taken apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmle.ir.operations import LINEAR, is_square
from jaxmle.ir.program import Builder, Op, Program, rebuilt
from jaxmle.ir.unroll import LONGEST
from jaxmle.solver.arrays import Numeric


class Parts(NamedTuple):
    real: Numeric
    imag: Numeric = None


def in_real_arithmetic(program: Program) -> Program:
    """The same variables, with the real ones computed from real ones wherever there is a rule."""

    def is_complex(variable: int) -> bool:
        return program.kind(variable) == "c"

    if not any(map(is_complex, range(len(program.types)))):
        return program
    split: dict[int, Parts] = {}

    def parts_of(builder: Builder, variable: int) -> Parts:
        if not is_complex(variable):
            return Parts(variable)
        if variable not in split:
            value = program.literals.get(variable)
            has_imag = value is None or value.imag.any()
            # Zero itself keeps its real part, so that every number has a shape and a type.
            wanted = value is None or value.real.any() or not has_imag, has_imag
            found = builder.apply(lambda z: [lax.real(z), lax.imag(z)], [variable])
            split[variable] = Parts(*(v if w else None for v, w in zip(found, wanted, strict=True)))
        return split[variable]

    def applied(
        builder: Builder, rule: Callable[..., Parts], inputs: Sequence[int], output: int
    ) -> Parts:
        given = [parts_of(builder, v) for v in inputs]
        kind, found = program.types[output], list[Parts]()
        variables = [v for parts in given for v in parts if v is not None]

        def function(*arrays: Numeric) -> list[Numeric]:
            values = dict(zip(variables, arrays, strict=True))
            real, imag = rule(*(Parts(*map(values.get, parts)) for parts in given))
            found.append(Parts(0.0 if real is None and imag is None else real, imag))
            dtype = np.finfo(kind.dtype).dtype if is_complex(output) else kind.dtype
            return [jnp.full(kind.shape, part, dtype) for part in found[0] if part is not None]

        results = iter(builder.apply(function, variables))
        return Parts(*(None if part is None else next(results) for part in found[0]))

    def instead(builder: Builder, op: Op) -> list[int]:
        inputs, has_complex = op.inputs, any(map(is_complex, op.inputs + op.outputs))
        rules = [_rule(program, op, i) for i in range(len(op.outputs))] if has_complex else []
        source = program.producers.get(inputs[0]) if inputs else None
        if is_square(op) and source and source.name == "abs" and is_complex(source.inputs[0]):
            # Unlike the modulus, its square has derivatives at zero.
            rules, inputs = [_squared_modulus], source.inputs
        for rule, output in zip(rules, op.outputs, strict=False):
            if rule and not is_complex(output):
                return [applied(builder, rule, inputs, output).real]
            if rule:
                split[output] = applied(builder, rule, inputs, output)
        return []  # the operation stays, for whatever needs its result whole

    return rebuilt(program, instead)


def _rule(program: Program, op: Op, position: int) -> Callable[..., Parts] | None:
    """For one of the operation's results."""
    kind = program.kind(op.outputs[position])
    if op.name == "eq":
        return _are_equal
    if kind not in "fc":
        return None
    if op.name == "integer_pow":
        return functools.partial(_integer_power, op.params["y"])
    if op.name == "convert_element_type":
        return (lambda z: z) if kind == "c" else None
    if op.name == "dot_general":
        return functools.partial(_contraction, op)
    if op.name == "reduce_prod" and len(axes := op.params["axes"]) == 1:
        length = program.shape(op.inputs[0])[axes[0]]
        return functools.partial(_product_along, axes[0], length) if 0 < length <= LONGEST else None
    if op.name in _RULES:
        return _RULES[op.name]
    if op.name in LINEAR - {"gather", "scatter-add"} or op.name in ("split", "stop_gradient"):
        return functools.partial(_each_part, op, program, position)
    return None


def _each_part(op: Op, program: Program, position: int, *arguments: Parts) -> Parts:
    """Real arguments, such as an index or a condition, serve both parts."""

    def of(side: int) -> Numeric:
        arrays, is_zero = [], True
        for parts, kind in zip(arguments, program.shapes(op.inputs), strict=True):
            part = parts[side if kind.dtype.kind == "c" else 0]
            is_zero &= kind.dtype.kind != "c" or part is None
            arrays.append(
                jnp.zeros(kind.shape, np.finfo(kind.dtype).dtype) if part is None else part
            )
        return None if is_zero else op(*arrays)[position]

    return Parts(of(0), of(1))


def _plus(a: Numeric, b: Numeric) -> Numeric:
    return b if a is None else a if b is None else a + b


def _times(a: Numeric, b: Numeric) -> Numeric:
    return None if a is None or b is None else a * b


def _minus(a: Numeric) -> Numeric:
    return None if a is None else -a


def _filled(z: Parts) -> tuple[Numeric, Numeric]:
    some = z.imag if z.real is None else z.real
    real, imag = (jnp.zeros_like(some) if part is None else part for part in z)
    return real, imag


def _scaled(factor: Numeric, z: Parts) -> Parts:
    return Parts(_times(factor, z.real), _times(factor, z.imag))


def _conjugate(z: Parts) -> Parts:
    return Parts(z.real, _minus(z.imag))


def _product(a: Parts, b: Parts, times: Callable[[Numeric, Numeric], Numeric] = _times) -> Parts:
    return Parts(
        _plus(times(a.real, b.real), _minus(times(a.imag, b.imag))),
        _plus(times(a.real, b.imag), times(a.imag, b.real)),
    )


def _product_along(axis: int, length: int, z: Parts) -> Parts:
    sides = ([None] * length if part is None else jnp.unstack(part, axis=axis) for part in z)
    return functools.reduce(_product, map(Parts, *sides, strict=True))


def _contraction(op: Op, a: Parts, b: Parts) -> Parts:
    real = op._replace(params={**op.params, "preferred_element_type": None})
    return _product(a, b, lambda x, y: None if x is None or y is None else real(x, y)[0])


def _are_equal(a: Parts, b: Parts) -> Parts:
    real, imag = map(jnp.equal, _filled(a), _filled(b), strict=True)
    return Parts(real & imag)


def _squared_modulus(z: Parts) -> Parts:
    return Parts(_plus(_times(z.real, z.real), _times(z.imag, z.imag)))


def _near_one(z: Parts) -> tuple[Parts, Numeric, Numeric]:
    """`z` times a constant that keeps its square in range, that square, and the constant."""
    size = lax.stop_gradient(jnp.maximum(*map(jnp.abs, _filled(z))))
    unit = 1 / jnp.where(size > 0, size, 1)
    return _scaled(unit, z), _squared_modulus(_scaled(unit, z)).real, unit


def _quotient(a: Parts, b: Parts) -> Parts:
    if b.imag is None:
        return _scaled(1 / _filled(b)[0], a)
    b, square, unit = _near_one(b)
    return _scaled(unit / square, _product(a, _conjugate(b)))


def _modulus(z: Parts) -> Parts:
    _, square, unit = _near_one(z)
    return Parts(jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square))) / unit)


def _integer_power(exponent: int, z: Parts) -> Parts:
    one = Parts(jnp.ones_like(_filled(z)[0]))
    power = functools.reduce(_product, [z] * abs(exponent) or [one])
    return _quotient(one, power) if exponent < 0 else power


def _exponential(z: Parts) -> Parts:
    turn = Parts(1.0) if z.imag is None else Parts(jnp.cos(z.imag), jnp.sin(z.imag))
    return turn if z.real is None else _scaled(jnp.exp(z.real), turn)


def _logarithm(z: Parts) -> Parts:
    real, imag = _filled(z)
    return Parts(jnp.log(_modulus(z).real), jnp.arctan2(imag, real))


def _root(z: Parts) -> Parts:
    """The larger part comes from a sum that cannot cancel, and the smaller from their product."""
    real, imag = _filled(z)
    larger = jnp.sqrt((_modulus(z).real + jnp.abs(real)) / 2)
    smaller = imag / jnp.where(larger == 0, 1, 2 * larger)
    sign = jnp.where(jnp.signbit(imag), -1, 1).astype(imag.dtype)
    return Parts(
        jnp.where(real < 0, sign * smaller, larger), jnp.where(real < 0, sign * larger, smaller)
    )


def _hyperbolic(even: Numeric, odd: Numeric, z: Parts) -> Parts:
    """cosh z, given the cosh and the sinh of its real part. With those swapped, it is sinh z."""
    return Parts(even * jnp.cos(_filled(z)[1]), odd * jnp.sin(_filled(z)[1]))


def _cosh(z: Parts) -> Parts:
    return _hyperbolic(jnp.cosh(_filled(z)[0]), jnp.sinh(_filled(z)[0]), z)


def _sinh(z: Parts) -> Parts:
    return _hyperbolic(jnp.sinh(_filled(z)[0]), jnp.cosh(_filled(z)[0]), z)


def _tanh(z: Parts) -> Parts:
    """Both sides of the quotient are divided by the cosh of the real part, which may overflow."""
    real = jnp.tanh(_filled(z)[0])
    return _quotient(_hyperbolic(real, 1, z), _hyperbolic(1, real, z))


def _times_i(z: Parts) -> Parts:
    return Parts(_minus(z.imag), z.real)


def _over_i(z: Parts) -> Parts:
    return Parts(z.imag, _minus(z.real))


_RULES: dict[str, Callable[..., Parts]] = {
    "abs": _modulus,
    "add": lambda a, b: Parts(*map(_plus, a, b, strict=True)),
    "complex": lambda real, imag: Parts(real.real, imag.real),
    "conj": _conjugate,
    "cos": lambda z: _cosh(_times_i(z)),
    "cosh": _cosh,
    "div": _quotient,
    "exp": _exponential,
    "imag": lambda z: Parts(z.imag),
    "log": _logarithm,
    "mul": _product,
    "pow": lambda z, exponent: _exponential(_product(exponent, _logarithm(z))),
    "real": lambda z: Parts(z.real),
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "sinh": _sinh,
    "sqrt": _root,
    "square": lambda z: _product(z, z),
    "sub": lambda a, b: Parts(*map(_plus, a, map(_minus, b), strict=True)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "tanh": _tanh,
}
