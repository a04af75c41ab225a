"""Compilation is most of what these tests cost, so it is done without optimisation."""

import functools

import jax

quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def run(function, *arguments):
    return jax.device_get(quickly(function)(*arguments))
