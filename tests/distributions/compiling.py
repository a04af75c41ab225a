"""Compilation is most of what these tests cost, so it is done without optimisation."""

import functools

import jax

from jaxmle.ir.compat import QUICK_COMPILATION

quickly = functools.partial(jax.jit, compiler_options=QUICK_COMPILATION)


def run(function, *arguments):
    return jax.device_get(quickly(function)(*arguments))
