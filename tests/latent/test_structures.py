"""The pattern and the factorisation of models in many styles, against JAX's dense Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats
from numpy.testing import assert_allclose

from jaxmle.engine.build import build_problem
from jaxmle.engine.modes import inputs_at, method_of
from jaxmle.engine.problem import Settings
from jaxmle.latent import factorisation
from jaxmle.model.binding import Signature

rng = np.random.default_rng(0)
G, H = rng.integers(12, size=90), rng.integers(20, size=90)
DATA = {"y": rng.poisson(2, 90), "g": G, "h": H, "Z": np.eye(12)[G]}
RING = 2.5 * np.eye(60) - np.roll(np.eye(60), 1, 0) - np.roll(np.eye(60), -1, 0)


def counts(y, eta):
    return y * eta - jnp.exp(eta)


def design_matrix(y, Z, s, u):
    eta = Z @ u
    return y @ eta - jnp.exp(eta).sum() - 0.5 * jnp.dot(u, u) / s**2


def scaled_vectors(y, g, s, u):
    effects = u @ jnp.array([[s, 0], [0.3, 1]]).T
    return counts(y, (effects[g] * jnp.column_stack([y * 0 + 1, y / 5])).sum(1)).sum() - (
        jnp.einsum("ij,ij", u, u) / 2
    )


def two_arrays(y, g, s, u, v):
    pairs = stats.multivariate_normal.logpdf(jnp.stack([u, v], 1), jnp.zeros(2), s + jnp.eye(2))
    return {"y": counts(y, jnp.take(u, g) + v[g] * y / 5), "u": pairs}


def panel(y, s, u):
    return counts(y.reshape(9, 10), u[:, None]).sum(axis=1) + stats.norm.logpdf(u, 0, s)


def nested(y, g, s, u, v):
    prior = stats.norm.logpdf(u, v[jnp.arange(12) // 3], s).sum() + stats.t.logpdf(v, 4).sum()
    return counts(y, u[g]).sum() + prior


def crossed(y, g, h, s, u):
    return counts(y, u["g"][g] + s * u["h"][h]).sum() - sum(jnp.sum(a**2) for a in u.values())


def second_differences(y, s, u):
    return counts(y, u).sum() + stats.norm.logpdf(jnp.diff(u, 2), 0, s).sum()


def scanned(y, s, u):
    def step(carry, now):
        return (now, carry[1] + stats.norm.logpdf(now, 0.5 * carry[0], s)), None

    return counts(y, u).sum() + lax.scan(step, (0.0, 0.0), u)[0][1]


def precision_matrix(y, s, u):
    return counts(y[:60], u).sum() - u @ RING @ u / s


def cumulative(y, s, u):
    return {"y": counts(y, s * jnp.cumsum(u)), "u": stats.norm.logpdf(u)}


z = np.zeros


@pytest.mark.parametrize(
    ("model", "latent", "largest_block"),
    [
        (design_matrix, {"u": z(12)}, 1),
        (scaled_vectors, {"u": z((12, 2))}, 2),
        (two_arrays, {"u": z(12), "v": z(12)}, 2),
        (panel, {"u": z(9)}, 1),
        (nested, {"u": z(12), "v": z(4)}, 4),
        (crossed, {"u": {"g": z(12), "h": z(20)}}, 32),
        (second_differences, {"u": z(90)}, 90),
        (scanned, {"u": z(90)}, 90),
        (precision_matrix, {"u": z(60)}, 60),
        (cumulative, {"u": z(90)}, 90),
    ],
)
def test_the_factor_is_that_of_the_dense_hessian(model, latent, largest_block):
    settings = Settings(Signature(model), "hessian", None, np.dtype(float))
    settings = settings._replace(latent=tuple(latent), nodes=1)
    problem = build_problem(settings, DATA, {"s": 0.7} | latent, None, None)
    method, inputs = method_of(problem), inputs_at(problem.layout, problem.inputs, problem.start)
    assert method.split(inputs)[1].pattern.block_sizes.max() == largest_block

    def both(inputs, u):
        integrand = method.integrand(inputs)
        schedule = integrand.pattern.schedule
        factor = factorisation.factorise(schedule, integrand.curvature(u))
        return factorisation.solve(schedule, factor, u), -jax.hessian(integrand.value)(u)

    u = np.random.default_rng(1).normal(0, 0.1, sum(method.model.joint.sizes))
    with jax.enable_x64(True):
        solved, dense = jax.jit(both)(inputs, u)
    assert_allclose(solved, np.linalg.solve(dense, u), rtol=1e-8, atol=1e-12)
