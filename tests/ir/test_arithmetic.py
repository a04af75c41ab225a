"""The faster arithmetic of large fits gives the results of the plain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxmle.engine.compile import REORDERED
from jaxmle.ir.operations import COMPARISONS, LINEAR, REORDERABLE
from jaxmle.ir.vectorised import vector_log, vector_log1p, vector_power

SIZES = np.geomspace(1e-12, 30, 300)
X = np.concatenate([SIZES, -SIZES * 1.01, [0, np.inf, -np.inf, np.nan]])
CALLS = {
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
    "integer_pow": lambda x: x**-3,
    "iota": lambda x: jnp.arange(len(x)) + x,
    "reduce_max": lambda x: jnp.stack([x, -x]).max(0),
    "reduce_or": lambda x: jnp.stack([x > 1, x < 0]).any(0) + x,
} | {
    name: lambda x, name=name: getattr(lax, name)(x, x[::-1])
    for name in ("div", "max", "min", "mul", "pow")
}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def test_every_reorderable_operation_keeps_its_values():
    names = sorted(REORDERABLE - LINEAR - COMPARISONS)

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
        assert_allclose(jax.jit(vector_log, compiler_options=options)(x), np.log(x), rtol=1e-15)
        assert_allclose(
            jax.jit(vector_power, compiler_options=options)(base, exponent),
            base**exponent,
            rtol=2e-14,
        )
