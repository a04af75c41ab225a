"""Compilation is most of what these tests cost, so it is done without optimisation."""

import functools

import jax

from jaxmle.ir.compat import QUICK_CODE_GENERATOR

OPTIONS = QUICK_CODE_GENERATOR | {"xla_backend_optimization_level": 0}
quickly = functools.partial(jax.jit, compiler_options=OPTIONS)


def run(function, *arguments):
    return jax.device_get(quickly(function)(*arguments))
