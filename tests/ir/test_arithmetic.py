"""The faster arithmetic of large fits gives the results of the plain."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import special

import jaxmle as jm
from jaxmle.distributions.gamma import log_beta
from jaxmle.engine.compile import REORDERED
from jaxmle.ir.operations import COMPARISONS, ELEMENTWISE, LINEAR, NOT_REORDERABLE
from jaxmle.ir.vectorised import (
    FLOAT32_REPLACEMENTS,
    REPLACEMENTS,
    vector_atan,
    vector_atan2,
    vector_erf,
    vector_log1p,
    vector_log_gamma,
    vector_power,
)

SIZES = np.geomspace(1e-12, 30, 300)
X = np.concatenate([SIZES, -SIZES * 1.01, [0, np.inf, -np.inf, np.nan]])
CALLS = {
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
    "integer_pow": lambda x: x**-3,
    "polygamma": lambda x: lax.polygamma(1.0, abs(x)),
    "iota": lambda x: jnp.arange(len(x)) + x,
    "reduce_max": lambda x: jnp.stack([x, -x]).max(0),
    "reduce_or": lambda x: jnp.stack([x > 1, x < 0]).any(0) + x,
} | {
    name: lambda x, name=name: getattr(lax, name)(x, x[::-1])
    for name in ("atan2", "div", "igamma", "igammac", "max", "min", "mul", "pow", "rem")
}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def test_every_reorderable_operation_keeps_its_values():
    names = sorted((ELEMENTWISE | CALLS.keys()) - LINEAR - COMPARISONS - NOT_REORDERABLE)

    def everything(x):
        return {name: (CALLS.get(name) or getattr(lax, name))(x) for name in names}

    fast = jax.jit(everything, compiler_options=REORDERED)(X)
    plain = jax.jit(everything)(X)
    for name in names:
        finite = np.isfinite(plain[name])
        assert_allclose(
            fast[name][finite], plain[name][finite], rtol=1e-10, atol=1e-14, err_msg=name
        )
        assert not np.isfinite(fast[name][~finite]).any(), name


@pytest.mark.parametrize("options", [None, REORDERED])
def test_vectorised_logarithm_and_power(options):
    x = np.concatenate([X, np.geomspace(1e-300, 1e300, 500), 1 + SIZES])
    base, exponent = np.meshgrid([-2.5, -1, 0, 0.3, 1, 7, 1e8, np.nan], [-3, -0.5, 0, 1, 2, 2.5, 3])
    with np.errstate(all="ignore"):
        assert_allclose(jax.jit(vector_log1p, compiler_options=options)(x), np.log1p(x), rtol=1e-15)
        assert_allclose(
            jax.jit(vector_power, compiler_options=options)(base, exponent),
            base**exponent,
            rtol=2e-14,
        )


@pytest.mark.parametrize("options", [None, REORDERED])
def test_vectorised_arctangent(options):
    y, x = np.meshgrid(*[[-1e200, -3, -0.42, -1e-200, 0, 1e-9, 0.41, 1, 2.5, np.nan]] * 2)
    assert_allclose(jax.jit(vector_atan, compiler_options=options)(X), np.arctan(X), rtol=1e-15)
    found = jax.jit(vector_atan2, compiler_options=options)(y, x)
    assert_allclose(found, np.arctan2(y, x), rtol=1e-15)


@pytest.mark.parametrize("options", [None, REORDERED])
def test_vectorised_log_gamma_and_its_derivatives(options):
    x = np.concatenate([np.geomspace(1e-100, 1e100, 301), SIZES, -np.linspace(0.013, 20.513, 83)])
    slope = jax.grad(vector_log_gamma)
    both = jax.vmap(lambda x: (vector_log_gamma(x), slope(x), jax.grad(slope)(x)))
    expected = special.gammaln(x), special.digamma(x), special.polygamma(1, x)
    for found, known in zip(jax.jit(both, compiler_options=options)(x), expected, strict=True):
        assert_allclose(found, known, rtol=1e-12, atol=1e-13)
    assert np.isposinf(vector_log_gamma(jnp.array([0, -3, np.inf]))).all()
    digamma = jax.jit(REPLACEMENTS["digamma"], compiler_options=options)
    assert_allclose(digamma(np.append(x, np.inf)), [*expected[1], np.inf], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", FLOAT32_REPLACEMENTS)
def test_vectorised_function_in_float32(name):
    x = np.concatenate([np.geomspace(1e-6, 1e6, 200), -0.3 - np.arange(9)]).astype(np.float32)
    arguments = (x, x[::-1]) if name == "atan2" else (x,)
    found = jax.jit(FLOAT32_REPLACEMENTS[name], compiler_options=REORDERED)(*arguments)
    expected = getattr(lax, name)(*(a.astype(float) for a in arguments))
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=2e-6, atol=1e-5 * ("gamma" in name))


@pytest.mark.parametrize("options", [None, REORDERED])
def test_vectorised_tangent(options):
    x = np.linspace(-1.5, 1.5, 301) + np.pi * np.arange(-1, 2)[:, None]
    tangent = jax.jit(REPLACEMENTS["tan"], compiler_options=options)
    assert_allclose(tangent(x), np.tan(x), rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("options", [None, REORDERED])
def test_vectorised_error_function(options):
    assert_allclose(jax.jit(vector_erf, compiler_options=options)(X), special.erf(X), rtol=1e-15)


@pytest.mark.parametrize("options", [None, REORDERED])
@pytest.mark.parametrize("name", ["acos", "asin", "cbrt", "cos", "rsqrt", "sin", "sqrt"])
def test_vectorised_function_and_its_derivatives(name, options):
    def orders(function):
        slope = jax.grad(function)
        return jax.vmap(lambda x: (function(x), slope(x), jax.grad(slope)(x)))

    x = X[X != 0] if name.endswith("rt") else np.concatenate([X, 1e4 * SIZES])
    found = jax.jit(orders(REPLACEMENTS[name]), compiler_options=options)(x)
    for ours, known in zip(found, orders(getattr(lax, name))(x), strict=True):
        # An angle is as right as if it had been rounded once more.
        slack = np.nan_to_num(2e-16 * abs(x), posinf=0) if name in ("cos", "sin") else 0
        is_close = np.isclose(ours, known, rtol=1e-13, atol=slack, equal_nan=True)
        assert is_close.all(), x[~is_close]


def test_log_beta():
    a, b = np.meshgrid(*[[-0.3, 1e-8, 0.6, 3, 9.9, 10.1, 500, 1e9]] * 2)
    with mpmath.workdps(40):
        expected = np.vectorize(lambda a, b: float(mpmath.log(abs(mpmath.beta(a, b)))))(a, b)
    assert_allclose(log_beta(a, b), expected, rtol=1e-13, atol=1e-13)
    a, b = np.array([[0, np.inf, 3], [2, 2, np.inf]])
    assert log_beta(a, b).tolist() == [np.inf, -np.inf, -np.inf]


@pytest.mark.parametrize("point", [(-2.3, 0.6), (1e-8, 3), (9.9, 9.9), (4, 1e9), (1e9, 2e9)])
def test_derivatives_of_log_beta(point):
    """Where one argument is huge, the two gamma functions that hold it nearly cancel."""
    with mpmath.workdps(40):
        (a, b), trigamma = map(mpmath.mpf, point), functools.partial(mpmath.psi, 1)
        slopes = [mpmath.psi(0, x) - mpmath.psi(0, a + b) for x in (a, b)]
        bends = np.diag([trigamma(a), trigamma(b)]) - trigamma(a + b)
    slope = jax.jacfwd(lambda p: log_beta(*p))
    found = jax.jit(lambda p: (slope(p), jax.jacfwd(slope)(p)))(np.array(point, float))
    assert_allclose(found[0], np.array(slopes, float), rtol=1e-12, atol=1e-15)
    assert_allclose(found[1], bends.astype(float), rtol=1e-11, atol=1e-14 / max(point) ** 2)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(("length", "size"), [(100, 17), (333, 33), (40, 300), (512, 512)])
def test_long_convolutions(length, size, mode):
    signal, kernel = (np.random.default_rng(n).random(n) for n in (length, size))
    likelihood = jm.log_likelihood(
        lambda s, k, a: jnp.sin(jnp.convolve(a * s, k, mode)), {"s": signal, "k": kernel}
    )
    assert_allclose(likelihood({"a": 0.7}), np.sin(np.convolve(0.7 * signal, kernel, mode)).sum())
