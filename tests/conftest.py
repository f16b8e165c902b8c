import contextlib
import gc
import os
import sys
from pathlib import Path

import jax
import jaxtyping
import pytest
import shapes

# Tests patch the package, and must neither read nor fill the user's cache.
os.environ["JAX_KT_CACHE"] = "0"
# Workers and subprocesses share a GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# The workers already fill the cores, and idle BLAS threads spin.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The workers already fill the cores, so each compiles on one thread.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get(
    "XLA_FLAGS", ""
)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
shapes.install_import_hook("jax_kt")


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would scan every imported module for each."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="session")
def share_compiled_programs(pytestconfig):
    """Between workers and between runs. `--cache-clear` removes them.

    JAX's cache key is the traced program, so an edit to the package never gets a stale one.
    """
    default_directory = str(pytestconfig.cache.mkdir("programs"))
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", default_directory)
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each compiled program holds hundreds of memory maps, and Linux kills a process at 65,530."""
    yield
    if sys.platform == "linux" and Path("/proc/self/maps").read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module")
def no_shape_checks():
    """For tests that fit many surrogates, where the checks would take most of the time."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture
def on_cpu(monkeypatch):
    """For tests of the CPU's own limits, compiler or plan, on a machine that also has a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        yield


@pytest.fixture
def no_compilation():
    """A context in which any compilation fails the test."""

    @contextlib.contextmanager
    def assert_no_compilation():
        compiled = []

        def record_compilation(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                compiled.append(details)

        jax.monitoring.register_event_duration_secs_listener(record_compilation)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(record_compilation)
        assert not compiled

    return assert_no_compilation
