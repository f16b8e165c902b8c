"""Compiled programs, in memory and on disk."""

import gc
import importlib
import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import reference
from jax.experimental.compilation_cache import compilation_cache

import jax_kt as kt
from jax_kt._backend import compilation, executable_cache, floats
from jax_kt._backend.dispatch import run_compiled
from jax_kt._methods.auto.pool import _compute_features

KEY = jax.random.key(0)
X = reference.draw_normal(100, 2)
EXPECTED = np.sqrt(reference.compute_stein_gram(X[:10], -X[:10], 1.0).mean())


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_KT_CACHE")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    # The executable cache is off while JAX's own cache has a directory.
    shared_directory = jax.config.jax_compilation_cache_dir
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(None)
    # Even without a directory, JAX would compute keys with the jaxlib function that tests replace.
    jax.config.update("jax_enable_compilation_cache", False)
    yield tmp_path / "cache"
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(shared_directory)


def compute_ksd_as_in_new_process(kernel=None):
    """The KSD has the smallest program of the public functions, and each test compiles it anew."""
    compilation._get_program.cache_clear()
    return float(kt.ksd(X[:10], -X[:10], kernel or kt.IMQ(1.0)))


def compute_features_as_in_new_process(kernel=None, row_count=10):
    """The smallest stage of `thin`, for tests of the cache's files that compile several times."""
    compilation._get_program.cache_clear()
    operator = run_compiled(_compute_features, kernel=kernel or kt.IMQ(1.0), points=X[:row_count])
    return operator.features.tolist()


def test_cached_programs_are_private_and_load_without_compilation(cache_directory, no_compilation):
    first = compute_ksd_as_in_new_process()
    with no_compilation():
        assert compute_ksd_as_in_new_process() == first == pytest.approx(EXPECTED, rel=1e-4)
    assert cache_directory.stat().st_mode & 0o077 == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[100:]],
    ids=["empty", "truncated", "missing byte"],
)
def test_executable_cache_replaces_corrupt_entry(cache_directory, corrupt, no_compilation):
    first = compute_features_as_in_new_process()
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert compute_features_as_in_new_process() == first
    with no_compilation():
        compute_features_as_in_new_process()


@pytest.mark.slow
def test_cache_key_depends_on_code_machine_and_settings(cache_directory, monkeypatch):
    compute_features_as_in_new_process()
    monkeypatch.setattr(executable_cache, "_VERSIONS", "edited")
    compute_features_as_in_new_process()
    topology = types.SimpleNamespace(fingerprint=lambda: "another instruction set")
    monkeypatch.setattr("jaxlib.xla_client.get_topology_for_devices", lambda _: topology)
    compute_features_as_in_new_process()
    with jax.threefry_partitionable(False):
        compute_features_as_in_new_process()
    compute_features_as_in_new_process(kt.Gaussian(1.0))
    assert len(list(cache_directory.iterdir())) == 5


def test_executable_cache_is_shared_between_host_names(
    cache_directory, monkeypatch, no_compilation
):
    compute_ksd_as_in_new_process()
    monkeypatch.setattr("platform.node", lambda: "another")
    with no_compilation():
        compute_ksd_as_in_new_process()


def test_executable_cache_is_off_without_the_private_jaxlib_function(cache_directory, monkeypatch):
    monkeypatch.delattr("jaxlib.xla_client.get_topology_for_devices")
    importlib.reload(executable_cache)
    assert compute_ksd_as_in_new_process() == pytest.approx(EXPECTED, rel=1e-4)
    assert not list(cache_directory.glob("*"))


class UserIMQ(kt.Radial):
    def profile(self, squared_distance):
        return (1 + squared_distance) ** -0.5


def evaluate_user_imq(x, y):
    return (1 + jnp.sum((x - y) ** 2)) ** -0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "scale"),
    [(UserIMQ(1.0), 1), (evaluate_user_imq, 1), (kt.IMQ(1.0) * 0.5 + evaluate_user_imq, 1.5)],
    ids=["class", "function", "sum"],
)
def test_executable_cache_never_stores_user_code(cache_directory, kernel, scale):
    assert compute_ksd_as_in_new_process(kernel) == pytest.approx(scale**0.5 * EXPECTED, rel=1e-3)
    assert not list(cache_directory.glob("*"))


@pytest.mark.slow
@pytest.mark.parametrize("state", ["off", "not a directory", "shared"])
def test_unusable_cache_directory_does_not_change_result(cache_directory, state, monkeypatch):
    if state == "off":
        monkeypatch.setenv("JAX_KT_CACHE", "0")
    elif state == "not a directory":
        cache_directory.touch()
    else:
        cache_directory.mkdir()
        cache_directory.chmod(0o777)
    assert compute_ksd_as_in_new_process() == pytest.approx(EXPECTED, rel=1e-4)
    assert not list(cache_directory.glob("*"))


@pytest.mark.slow
def test_executable_cache_evicts_least_recently_used_entry(cache_directory, monkeypatch):
    compute_features_as_in_new_process()
    (used,) = cache_directory.iterdir()
    monkeypatch.setattr(executable_cache, "MAX_CACHE_BYTES", 10**7)
    (cache_directory / "unused").write_bytes(bytes(10**7))
    os.utime(used, (1, 1))
    os.utime(cache_directory / "unused", (2, 2))
    compute_features_as_in_new_process()
    compute_features_as_in_new_process(row_count=20)
    assert used.exists() and not (cache_directory / "unused").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
@pytest.mark.usefixtures("on_cpu")
def test_memory_maps_stop_growing():
    def count_maps_after(lengths):
        for length in lengths:
            compilation.jit_with_cache(jnp.sin)(np.ones(length))
        gc.collect()
        return len(psutil.Process().memory_maps(grouped=False))

    max_count = compilation.MAX_PROGRAM_COUNT
    full_count = count_maps_after(range(2, 2 + max_count))
    assert count_maps_after(range(100, 100 + 3 * max_count)) < full_count + max_count
    compilation._get_program.cache_clear()
    assert count_maps_after([]) < full_count - max_count


def test_matrix_products_of_user_kernel_keep_full_precision():
    def select_indices(x):
        return kt.thin(KEY, x, 10, kernel=lambda a, b: (1 + a @ b) ** 2).indices

    lines = jax.jit(select_indices).lower(X).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_powers_of_two_are_exact():
    exponents = np.arange(-126, 128, dtype=np.int32)
    actual = floats.compute_power_of_two(jnp.asarray(exponents), jnp.float32)
    np.testing.assert_array_equal(actual, np.ldexp(1.0, exponents))
    assert floats.compute_power_of_two(jnp.array([-999, 999]), jnp.float32).tolist() == [0, np.inf]


def test_expm1_is_accurate_and_unbiased():
    x = -np.geomspace(1e-30, 200, 200_001).astype(np.float32)
    errors = np.asarray(jax.jit(floats.expm1)(x)) / np.expm1(x.astype(float)) - 1
    assert np.abs(errors).max() < 2e-7 and abs(errors[(x > -5) & (x < -0.01)].mean()) < 2e-9
    gradients = jax.vmap(jax.grad(floats.expm1))(x[x > -20])
    np.testing.assert_allclose(gradients, np.exp(x[x > -20]), rtol=1e-5)
    assert np.array_equal(floats.expm1(jnp.array([-np.inf, np.nan, 0])), [-1, np.nan, 0], True)
