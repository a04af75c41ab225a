"""Small linear algebra, written out, equals LAPACK's; and so does our incomplete gamma function."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special
from numpy.testing import assert_allclose
from scipy import special as scipy_special

from jaxmle.ir.lowering import lowered
from jaxmle.ir.operations import FACTORISING, uses
from jaxmle.ir.program import Builder

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def written_out(function, *arguments, without=FACTORISING):
    program, outputs = Builder.of(jax.make_jaxpr(function)(*arguments))
    program = lowered(program, program.inputs, outputs)
    assert not any(uses(op, without) for op in program.needed(outputs))
    return lambda *given: program.run(dict(zip(program.inputs, given, strict=True)), outputs)


def assert_same(function, a):
    """The results and their slopes along a direction."""
    direction = np.random.default_rng(1).normal(size=a.shape)
    found, expected = (
        jax.tree.leaves(jax.jit(lambda a, f=f: jax.jvp(f, (a,), (direction,)))(a))
        for f in (written_out(function, a), function)
    )
    for ours, theirs in zip(found, expected, strict=True):
        if ours.dtype != jax.dtypes.float0:
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)


def matrices(size):
    """The first has a zero in its corner, which needs a pivot."""
    a = np.random.default_rng(size).normal(size=(5, size, size))
    a[0, 0, 0] *= size == 1
    return a


CALLS = {
    "inv": jnp.linalg.inv,
    "solve": lambda a: jnp.linalg.solve(a, jnp.cos(a[..., :2])),
    "one matrix": lambda a: jax.vmap(jnp.linalg.solve, (None, 0))(a[0], a[:, 0] ** 2),
    "mapped last": lambda a: jax.vmap(jnp.linalg.solve, (2, 0))(a.T, a[:, 0] ** 2),
    "lu": lax.linalg.lu,
    "det": jnp.linalg.det,
    "slogdet": lambda a: jax.vmap(jnp.linalg.slogdet, 1)(a.swapaxes(0, 1)),
    "cholesky": lambda a: jnp.linalg.cholesky(a @ a.mT),
    "cho_solve": lambda a: linalg.cho_solve(linalg.cho_factor(a[1] @ a[1].T), a[2]),
}


@pytest.mark.parametrize(
    ("name", "size"), [(name, 3) for name in CALLS] + [("inv", 1), ("inv", 4), ("det", 2)]
)
def test_a_call_of_lapack(name, size):
    assert_same(CALLS[name], matrices(size))


def test_every_kind_of_triangular_solve():
    def solutions(a):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        return [
            lax.linalg.triangular_solve(a, a.mT**2, **dict(zip(names, flags, strict=True)))
            for flags in itertools.product([False, True], repeat=4)
        ]

    assert_same(solutions, matrices(2)[1:])


def test_no_factor_of_a_matrix_that_is_not_positive_definite():
    a = np.array([[[1.0, 2], [2, 1]], [[1, 1], [1, 1]], [[4, 2], [2, 2]]])
    (factors,) = written_out(jnp.linalg.cholesky, a)(a)
    assert_allclose(factors, [[[np.nan, 0], [np.nan, np.nan]]] * 2 + [[[2, 0], [1, 1]]])


def test_an_iterative_solver_is_left_alone():
    def solve(a):
        return jax.scipy.sparse.linalg.cg(a, a[0], maxiter=1)[0]

    a = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]])
    assert_allclose(written_out(solve, a)(a)[0], solve(a))


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_the_incomplete_gamma_function(name):
    a, x = np.meshgrid([0.01, 0.7, 3, 40, 900], [-1, 0, 1e-9, 0.3, 5, 45, 880, np.inf, np.nan])
    ours = written_out(getattr(special, name), a, x, without=["igamma", "igammac"])
    assert_allclose(jax.jit(ours)(a, x)[0], getattr(scipy_special, name)(a, x), rtol=1e-9)
