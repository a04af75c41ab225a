"""Complex arithmetic is left with no complex operation, and equals plain JAX."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmle.objective import plan as plans
from tests.ir.test_many_models import X, checked_jets


def matrices(z):
    return jnp.eye(2) + jnp.array([[1, 2j], [0.5, -1]]) * z[:, None, None]


FUNCTIONS = {
    name: getattr(jnp, name) for name in ("cos", "cosh", "sin", "sinh", "sqrt", "tan", "tanh")
} | {
    "a far tanh": lambda z: jnp.tanh(z + 800),
    "an imaginary argument": lambda z: jnp.tanh(1j * z.real) * jnp.sqrt(1j * z.imag),
    "a real argument": lambda z: jnp.sqrt(z.real + 0j) * jnp.cos(z.imag + 0j),
    "zero": lambda z: jnp.where(z == 0, 0j, z + 0j * z),
    "product": lambda z: jnp.prod(z[:, None] + jnp.arange(3), axis=1),
    "unstacked": lambda z: jnp.multiply(*jnp.unstack(jnp.stack([z, z + 1]))),
    "matmul": lambda z: (matrices(z) @ matrices(z.conj()) @ jnp.ones(2))[:, 1],
    "det": lambda z: jnp.linalg.det(matrices(z)),
    "solve": lambda z: jnp.linalg.solve(matrices(z), jnp.array([1, 1j]))[:, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, monkeypatch):
    def density(x, p):
        found = FUNCTIONS[name]((x - 1.5) * p[0] + 1j * jnp.sin(5 * x + p[0]))
        return found.real * x + jnp.sin(found.imag)

    monkeypatch.setattr(plans, "JETS_BLOCK", 100)
    plan = checked_jets(density, {"x": X}, np.array([0.8]), np.ones(1), rtol=1e-9, atol=1e-9)
    ops = plan.program.needed(plan.stages[-1].summed)
    moving = (v for op in ops for v in op.outputs if v in plan.active)
    assert plan.has_blocks
    assert "c" not in map(plan.program.kind, moving)
