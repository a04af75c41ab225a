"""However a model is written, it gets the fast program, and that equals plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from benchmarks.models import Model, collection
from jaxmle.engine.build import build_problem
from jaxmle.engine.compile import UNOPTIMISED
from jaxmle.engine.problem import Settings
from jaxmle.model.binding import Signature
from jaxmle.objective import plan as plans
from jaxmle.objective.objective import Objective

X = np.linspace(0.1, 3, 403)


def circuit(x, p):
    z = jnp.stack([p[0] / (1 + (1j * x * p[1]) ** p[2]), jnp.sqrt(p[1] - 1j * x) ** -2], 1).sum(1)
    z = jnp.where(x > 1, z.conj(), jnp.exp(1j * p[2] * x) - z)
    return jnp.log(z).imag + jnp.abs(z) + jnp.angle(z) * jnp.real(z * z)


def looked_up(x, p):
    return jnp.take(p, (2 * x).astype(int), fill_value=0.5) * jnp.cumsum(p[::-1])[1] * x


def sums(x, p):
    spread = jnp.sum((x - p[0]) ** 2) / p[1]
    return 2 * (jnp.log(p[2] + x).sum() - spread) - jnp.log(jnp.sum(x ** p[2]))


def normalised_by_a_loop(x, p):
    return jnp.sin(x * p[0]) / lax.scan(lambda a, _: (jnp.cos(a) + p[1], 0), p[2], length=20)[0]


def short_scan(x, p):
    last, steps = lax.scan(lambda a, c: (jnp.sin(a * c) + x, a * c), x, p, reverse=True)
    return last * steps[0] + steps[2] ** 2


MODELS = collection(len(X)) | {
    f.__name__: Model(f, {"x": X}, [1.3, 0.7, 0.8])
    for f in (circuit, looked_up, sums, short_scan, normalised_by_a_loop)
}


@pytest.mark.parametrize("name", MODELS)
def test_jets_in_blocks(name, monkeypatch):
    monkeypatch.setattr(plans, "JETS_BLOCK", 100)
    density, data, start = MODELS[name]
    p = 1.01 * np.array(start) + 0.01
    settings = Settings(Signature(density), "hessian", None, np.dtype(float))
    problem = build_problem(settings, data, {"p": p}, None, None)

    def both(p):
        found = Objective(plan, plan.prepare(problem.inputs)).value_grad_hessian(p)
        plain = jax.value_and_grad(lambda p: density(**data, p=p).sum())
        (value, score), (_, bend) = jax.jvp(plain, (p,), (direction,))
        return (*found[:2], -found.curvature @ direction), (value, score, bend)

    with jax.enable_x64():
        plan, direction = plans.Plan(problem.likelihood, "blocks"), np.arange(1.0, len(p) + 1)
        assert plan.jets
        assert plan.has_blocks
        for found, expected in zip(*jax.jit(both, compiler_options=UNOPTIMISED)(p), strict=True):
            assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
