import jax
import pytest


@pytest.fixture
def strict():
    """Float64, and JAX's strictest rules of promotion, which every distribution must live with."""
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
