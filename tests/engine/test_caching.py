"""Never stale, and never compiled twice."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxmle as jm

DATA = {"y": [1.0, 2.0, 6.0]}


def fitted(model, **data):
    return jm.fit(model, DATA | data, {"a": 0}).values["a"]


def by_number(shift):
    return lambda a: a + shift


def by_array(shift):
    return lambda a: a + np.full(3, shift)


def in_a_nested_jit(shift):
    return jax.jit(by_array(shift))


def in_a_loop(shift):
    return lambda a: jax.lax.fori_loop(
        0, 2, lambda _, v: v + np.full(3, shift / 2), a + jnp.zeros(3)
    )


def in_a_branch(shift):
    return lambda a: jax.lax.cond(a > -100, by_number(shift), by_number(0.0), a)


def in_a_callback(shift):
    kind = jax.ShapeDtypeStruct((), np.float64)
    return lambda a: a + jax.pure_callback(lambda: np.full((), shift), kind)


@pytest.mark.parametrize("shifter", [by_number, by_array, in_a_nested_jit, in_a_loop, in_a_branch])
def test_a_changed_constant_changes_the_answer(shifter):
    def model(y, a):
        return norm.logpdf(y, move(a))

    for shift in (1.0, 2.0):
        move = shifter(shift)
        assert fitted(model) == pytest.approx(3 - shift)


def test_a_changed_callback_changes_the_answer():
    for shift in (1.0, 2.0):
        move = in_a_callback(shift)
        assert fitted(lambda y, a, move=move: norm.logpdf(y, move(a))) == pytest.approx(3 - shift)


def test_an_array_edited_in_place_changes_the_answer():
    shifts = np.zeros(3)

    def model(y, a):
        return norm.logpdf(y, a + shifts)

    assert fitted(model) == pytest.approx(3)
    shifts += 1
    assert fitted(model) == pytest.approx(2)


def test_fits_of_one_large_array_share_a_copy_until_it_is_edited():
    def mean_of(x):
        return jm.fit(lambda x, mu: -0.5 * (x - mu) ** 2, {"x": x}, {"mu": 0})

    x = np.ones(5000)
    first, second = mean_of(x), mean_of(x)
    assert first._source.inputs[-1] is second._source.inputs[-1]
    x[-1] = 5001
    assert mean_of(x).values["mu"] == pytest.approx(2)
    assert first.refit().values["mu"] == pytest.approx(1)


def test_a_changed_derivative_rule_is_not_reused():
    def score(factor):
        same = jax.custom_jvp(lambda a: a)
        same.defjvps(lambda tangent, *_: factor * tangent)
        with pytest.warns(jm.FitWarning):
            return jm.fit(lambda y, a: y * same(a), DATA, {"a": 0}, max_steps=0).score[0]

    assert [score(1.0), score(2.0)] == [9, 18]


def test_a_custom_root_is_reused_only_if_it_is_the_same(compilations):
    def fitted(power):
        def model(y, a):
            def solve(f, root):
                return jax.lax.fori_loop(0, 20, lambda _, r: r - f(r) / jax.grad(f)(r), root)

            root = jax.lax.custom_root(lambda r: r**power - a, 2.0, solve, lambda g, y: y / g(1.0))
            return norm.logpdf(y, root)

        return jm.fit(model, DATA, {"a": 5}).values["a"]

    fitted(2)
    with compilations() as seen:
        assert fitted(2) == pytest.approx(np.mean(DATA["y"]) ** 2)
    assert not seen
    assert fitted(3) == pytest.approx(np.mean(DATA["y"]) ** 3)


def test_a_changed_root_inside_a_rule_is_not_reused():
    def fitted(target):
        @jax.custom_jvp
        def shifted(a):
            return a + jax.lax.custom_root(lambda r: r - 1, 0.0, lambda *_: target, lambda g, y: y)

        shifted.defjvp(lambda primals, tangents: (shifted(*primals), *tangents))
        return jm.fit(lambda y, a: norm.logpdf(y, shifted(a)), DATA, {"a": 0}).values["a"]

    assert fitted(1.0) - fitted(3.0) == pytest.approx(2)


def test_rerun_cell_with_new_numbers_compiles_nothing(compilations):
    def cell(seed):
        table = np.random.default_rng(seed).normal(size=3)

        def model(y, a, width):
            return norm.logpdf(y, jax.nn.softplus(a) + table, width)

        data = {"y": np.array(DATA["y"]) + seed}
        return jm.fit(model, data, {"a": seed}, fixed={"width": seed}, bounds={"a": (-seed, None)})

    cell(1).interval("a")
    with compilations() as seen:
        cell(2).refit({"y": [4, 5, 6]}, fixed={"width": 3}).interval("a")
    assert not seen


def test_importing_and_fitting_have_no_side_effect():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxmle as jm
assert not jax.live_arrays() and "matplotlib" not in sys.modules
fit = jm.fit(lambda y, a: -(y - a) ** 2, {"y": [0.1]}, {"a": 0})
assert fit.values["a"] == 0.1 and jax.numpy.ones(1).dtype == "float32"
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_whole_numbers_are_floats_again_once_the_model_allows_it():
    """As integers, the squares would overflow."""
    indexes = True

    def model(k, a):
        return -((a - (jnp.arange(3.0)[k] if indexes else k * k * 1e-24)) ** 2)

    for _ in range(2):
        assert_allclose(jm.fit(model, {"k": np.array([1, 2])}, {"a": 1}).values["a"], 1.5)
    indexes = False
    assert_allclose(jm.fit(model, {"k": np.array([1, 2]) * 10**12}, {"a": 1}).values["a"], 2.5)
