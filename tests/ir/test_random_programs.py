"""Every rewritten program equals plain JAX's derivatives, on seeded random models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose

from jaxmle.engine.build import build_problem
from jaxmle.engine.compile import UNOPTIMISED
from jaxmle.engine.problem import Settings
from jaxmle.model.binding import Signature
from jaxmle.objective import plan as plans
from jaxmle.objective.objective import Objective

ROWS = 37
UNARY = [
    jnp.sin, jnp.tanh, jnp.arctan, jax.nn.softplus, special.erf, jnp.square,
    lambda a: jnp.log1p(a * a), lambda a: jnp.sqrt(1 + a * a), lambda a: jnp.exp(-a * a),
    lambda a: jnp.abs(a - 0.123), lambda a: jnp.cumsum(a) / ROWS, lambda a: a[::-1],
    lambda a: a - a.mean(), lambda a: jnp.pad(a[1:], (0, 1), constant_values=2.0),
    lambda a: jnp.take(a, 2 * np.arange(ROWS), mode="fill", fill_value=1.5),
    lambda a: jnp.convolve(a, jnp.array([0.2, 0.5, 0.3]), "same"),
]  # fmt: skip
BINARY = [
    jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp, lambda a, b: jnp.maximum(a, b + 0.1),
    lambda a, b: a / (2 + b * b), lambda a, b: (1 + a * a) ** jnp.tanh(b),
    lambda a, b: jnp.where(a > 0.3, a, b), lambda a, b: special.xlogy(a, 1 + b * b),
    lambda a, b: a * jnp.log(1 + b * b), lambda a, b: jnp.stack([a, b], 1).sum(1),
]  # fmt: skip


def random_model(seed):
    def model(x, group, p):
        rng = np.random.default_rng(seed)
        pool = [p[0] * x, p[1] + x, p[group], x]
        for _ in range(7):
            other = pool[rng.integers(len(pool))]
            step = rng.choice([*UNARY, *BINARY, *BINARY])
            pool.append(step(pool[-1], other) if step in BINARY else step(pool[-1] + other))
        return pool[-1] * pool[2]

    return model


def agree(model, data, p):
    settings = Settings(Signature(model), "hessian", None, np.dtype(float))
    problem = build_problem(settings, data, {"p": p}, None, None)

    def both(p):
        plan = plans.Plan(problem.likelihood, "blocks")
        found = Objective(plan, plan.prepare(problem.inputs)).value_grad_hessian(p)

        def plain(p):
            return model(**data, p=p).sum()

        return found, (plain(p), jax.grad(plain)(p), -jax.hessian(plain)(p))

    with jax.enable_x64():
        for found, expected in zip(*jax.jit(both, compiler_options=UNOPTIMISED)(p), strict=True):
            assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(24))
def test_jets_and_blocks(seed, monkeypatch):
    monkeypatch.setattr(plans, "JETS_BLOCK", 8)
    rng = np.random.default_rng(seed)
    data = {"x": rng.normal(size=ROWS), "group": rng.integers(3, size=ROWS)}
    agree(random_model(seed), data, rng.normal(size=3))


@pytest.mark.parametrize("fill", [1.0, np.nan])
def test_a_fill_value_has_no_derivative(fill):
    def model(group, p):
        taken = jnp.take(p, group, mode="fill", fill_value=fill)
        return jnp.nan_to_num(taken) ** 3

    agree(model, {"group": np.array([0, 9, 1, 1])}, np.array([0.7, 1.3]))
