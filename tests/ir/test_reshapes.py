"""Rows that a model reshapes, updates or groups equal plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import multivariate_normal

import jaxmle as jm
from jaxmle.ir.lowering import lowered
from tests.ir.test_many_models import checked_jets

LONG = np.linspace(0.1, 3, 65_000)
RESHAPED = {
    "choice sets": lambda x, p: jax.nn.log_softmax(jnp.sin(p[0] * x + p[1]).reshape(-1, 5))[:, 0],
    "one number": lambda x, p: jnp.sin(jnp.full(len(x), p[0]).reshape(-1, 5) * x[::5, None] + p[1]),
    "two long runs": lambda x, p: jnp.sin(p[0] * x + p[1]).reshape(2, -1).prod(0),
    "a table in sets": lambda x, p: (
        jnp.sin(jnp.stack([x, x**2], 1) * p).reshape(-1, 4, 2).sum(1).prod(1)
    ),
    "panel": lambda x, p: multivariate_normal.logpdf(
        (jnp.cos(9 * x) - p[0] * x).reshape(-1, 5), jnp.zeros(5), jnp.eye(5) + p[1]
    ),
    "flattened": lambda x, p: jnp.sin(x * jnp.exp(x[:13_000, None] * p[0] - p[1] * x[:5]).ravel()),
    "mapped in batches": lambda x, p: lax.map(lambda s: jnp.sin(p[0] * s) * p[1], x, batch_size=50),
    "a run updated": lambda x, p: jnp.sin((p[0] * x).at[9:30_000].add(p[1] * x[:29_991])),
    "every other row": lambda x, p: jnp.sin((p[0] * x).at[::2].multiply(p[1]).at[1::7].set(p[0])),
    "repeated places": lambda x, p: jnp.sin((p[0] * x).at[np.arange(99) // 3].add(p[1])),
    "a loop over components": lambda x, p: lax.fori_loop(
        0, 3, lambda k, total: total + jnp.sin(p[k] * x + p[-k]), 0 * x
    ),
}


@pytest.mark.parametrize("name", RESHAPED)
def test_rows_that_are_rearranged_still_go_in_blocks(name):
    p, direction = np.array([0.7, 1.3]), np.array([1.0, -0.4])
    plan = checked_jets(RESHAPED[name], {"x": LONG}, p, direction, rtol=1e-9, atol=1e-8)
    assert any(part.block for part in plan.all_parts)
    assert not any(op.name == "dynamic_slice" for op in plan.program.needed(plan.stages[0].summed))


@pytest.mark.parametrize("factor", [1, 0.5 + 0.1j])
def test_a_sum_by_group_inside_a_model(factor):
    def density(x, p):
        terms = jnp.exp(factor * (jnp.stack([x, -(x**2)], 1) @ p))
        return jnp.log(abs(jax.ops.segment_sum(terms, np.arange(len(x)) % 14, 14)))

    checked_jets(density, {"x": LONG}, np.array([0.1, 0.3]), np.ones(2), rtol=1e-9)


def test_a_map_that_saves_memory_stays_a_loop():
    def density(x, p):
        return lax.map(lambda s: jnp.exp(-((s - p[0] * x) ** 2)).mean(), x)

    fit = jm.fit(density, {"x": LONG[::200]}, {"p": np.ones(1)})
    likelihood = fit._source.likelihood
    with jax.enable_x64():
        program = lowered(likelihood.program, likelihood.sources, likelihood.rows)
    assert any(op.name == "scan" for op in program.needed(likelihood.rows))
