"""Settings and fixtures for every test."""

import importlib
import os
import tempfile
import time
from pathlib import Path

import jax
import pytest
import threadpoolctl
from hypothesis import HealthCheck, Phase, settings

from tests import routes

# Compiling makes a first example slow, and the fixtures below hold no state between examples.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=300
)
settings.load_profile("seeded")
_next_count = [0.0]  # when to count the memory maps again


def pytest_configure(config):
    """Most of the suite's time is compiling, so its workers share what they compile in one run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="jaxsvm-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAXSVM_TEST_PROGRAMS"] = folder.name
        # XLA's older code generator is two to four times as quick. Later releases have removed it.
        if jax.__version__.startswith("0.10.") and "XLA_FLAGS" not in os.environ:
            os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
    for module in ("scipy.linalg", "cvxopt"):  # each has a BLAS of its own
        importlib.import_module(module)
    threadpoolctl.threadpool_limits(1, "blas")  # its waiting threads would slow the other worker
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXSVM_TEST_PROGRAMS"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def few_memory_maps():
    """Each compiled program keeps hundreds, and Linux ends a process that has 65,530."""
    maps = Path("/proc/self/maps")
    if time.monotonic() > _next_count[0] and maps.exists():  # counting takes milliseconds
        _next_count[0] = time.monotonic() + 5
        if maps.read_bytes().count(b"\n") > 35_000:
            jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compilation():
    """Skip XLA's optimisations, for a module that spends its time compiling many shapes.

    Such code rounds differently, so it must not outlive the module.
    """
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def either_precision(request):
    """Run the test with `jax_enable_x64` off, and again with it on."""
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def _following(route):
    routes.current.append(route)
    yield route
    routes.current.pop()


@pytest.fixture
def early_decomposition():
    """Send fits above 256 rows to the algorithms for large ones, so that tests stay small."""
    yield from _following(routes.EARLY_DECOMPOSITION)


@pytest.fixture
def route(request):
    """Run the test on each route, or on those that it names as this fixture's parameters."""
    yield from _following((routes.ROUTES | routes.COMPILED_ROUTES)[request.param])


def pytest_generate_tests(metafunc):
    named = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "route" in metafunc.fixturenames and "route" not in named:
        metafunc.parametrize("route", routes.route_names(), indirect=True)


@pytest.fixture
def compilations():
    """A list that grows by one entry for each program that JAX compiles."""
    seen = []

    def record(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield seen
    jax.monitoring.unregister_event_duration_listener(record)
