import contextlib

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import HealthCheck, settings

import jaxmle as jm
from jaxmle.demo import CCN_DATA, ccn

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ccn_fit():
    return jm.fit(ccn, CCN_DATA, {"C": 100, "k": 1})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True, scope="module")
def release_executables():
    """Thousands of compiled kernels would exhaust the memory maps of one process."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A context manager that lists the compilations made inside it."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **_):
            if event.endswith("backend_compile_duration"):
                seen.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
