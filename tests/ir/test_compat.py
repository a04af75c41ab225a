"""What is assumed of JAX still holds, and no guard depends on it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmle.distributions.special import log_sigmoid
from jaxmle.ir import compat
from jaxmle.ir.program import Builder


def only_equation(function, argument=1.0):
    (equation,) = jax.make_jaxpr(function)(argument).eqns
    return equation.primitive, equation.params


def users_function():
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvps(lambda tangent, *_: tangent)
    return function


def test_bodies_of_calls():
    for function in jax.jit(lambda x: jnp.sin(x)), users_function():
        (inner,) = compat.called_jaxpr(*only_equation(function)).eqns
        assert inner.primitive.name == "sin"
    assert compat.called_jaxpr(*only_equation(jax.lax.sin)) is None


def test_rules():
    primitive, params = only_equation(users_function())
    assert primitive.name == compat.CUSTOM_JVP
    assert compat.library_rule(params) is None
    assert compat.library_rule(only_equation(log_sigmoid)[1])
    assert compat.library_rule(only_equation(lambda x: jax.scipy.special.xlogy(x, x))[1])
    assert compat.library_rule(only_equation(jax.scipy.special.dawsn, jnp.ones(2))[1])
    for function in jax.scipy.special.dawsn, jax.nn.relu, jax.nn.relu.fun:
        borrowed = jax.custom_jvp(function)
        borrowed.defjvps(lambda tangent, *_: tangent)
        assert compat.library_rule(only_equation(borrowed, jnp.ones(2))[1]) is None

    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (g,))
    assert params.keys() | only_equation(reverse)[1].keys() >= compat.RULES


def test_transparent_bodies():
    for function in jax.checkpoint(jnp.sin), lambda x: jax.nn.softmax(x[None]), jax.nn.logsumexp:
        builder = Builder()
        closed = jax.make_jaxpr(function)(jnp.ones(3))
        builder.inline(closed, [builder.new_input(closed.in_avals[0])])
        assert any(compat.transparent_body(op.primitive, op.params) for op in builder.program.ops)
    assert compat.transparent_body(*only_equation(users_function())) is None


def test_high_level_primitives_are_expanded():
    table = jnp.arange(9.0)
    assert "SearchSorted" in str(jax.make_jaxpr(jnp.searchsorted)(table, table))
    assert "SearchSorted" not in str(compat.expanded(jnp.searchsorted, table, table))


def test_the_side_of_a_search():
    def side(search):
        program, _ = Builder.of(jax.make_jaxpr(search)(jnp.ones((2, 9))))
        return [found for op in program.ops if (found := compat.search_side(op.params))]

    assert side(lambda a: jnp.searchsorted(a[0], a, "right")) == ["right"]
    assert side(lambda a: jnp.searchsorted(a[0], a)) == ["left"]
    assert side(lambda a: jax.vmap(jnp.searchsorted)(a, a)) == []


def test_error_texts():
    with pytest.raises((TypeError, ValueError)) as raised:
        jnp.ones(2) + jnp.ones(3)
    assert compat.is_shape_mismatch(raised.value)
    with pytest.raises(Exception, match="division") as raised:
        np.asarray(jax.jit(lambda x: jax.pure_callback(lambda: 1 / 0, x))(1.0))
    assert compat.came_from_callback(raised.value)


def test_the_options_of_quick_compilation_are_known():
    quick = jax.jit(jnp.sum, compiler_options=compat.QUICK_COMPILATION)
    assert quick(np.arange(100.0)) == 4950


NEXT_JAX = """
import warnings, jax, numpy as np, jax.numpy as jnp, jaxmle as jm
from jax.scipy.stats import poisson
from jaxmle.distributions import Density
warnings.simplefilter("ignore")
data = {"S": [0, 0.5, 1], "n": [0, 2, 7]}
assert np.isclose(jm.fit(lambda n, S, C: poisson.logpmf(n, C * S), data, {"C": 1}).values["C"], 6)

def spike(x, a):
    shape = lambda t: jnp.log1p(a * jnp.exp(-(((t - 5.003) / 0.0003) ** 2)))
    return jm.observe(x, Density(shape, 0, 10))
assert "integral" in jm.fit(spike, {"x": [1, 5.003, 9]}, {"a": 1000}, max_steps=3).message

same = jax.custom_jvp(lambda a: a)
same.defjvps(lambda tangent, *_: factor * tangent)
for factor in (1.0, 2.0):
    assert jm.fit(lambda y, a: y * same(a), {"y": [3.0]}, {"a": 0}, max_steps=0).score == 3 * factor
"""


def test_guards_hold_with_the_next_custom_jvp():
    environment = os.environ | {"JAX_CUSTOM_JVP3": "1"}
    assert subprocess.run([sys.executable, "-c", NEXT_JAX], env=environment).returncode == 0
