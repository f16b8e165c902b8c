"""What every method guarantees, and the error of the published ones."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import reference

import jax_kt as kt
from jax_kt._backend.config import ACCELERATOR, CPU
from jax_kt._methods.base import call_method
from jax_kt._summary.pool import Summary

KEY = jax.random.key(0)
KERNEL = kt.Gaussian(2.0)


def get_class_name(value):
    return type(value).__name__


def assert_valid_coreset(coreset, draw_count, size):
    indices = np.asarray(coreset.indices)
    assert indices.shape == (size,)
    assert (np.diff(indices) > 0).all()
    assert indices[0] >= 0
    assert indices[-1] < draw_count
    np.testing.assert_allclose(coreset.weights, 1 / size, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [kt.Auto(), kt.KernelThinning(), kt.CompressPP(g=1)], ids=get_class_name
)
@pytest.mark.parametrize(("draw_count", "size", "dimension"), [(1, 1, 1), (997, 37, 20)])
def test_thin_accepts_single_draw_and_prime_lengths(method, draw_count, size, dimension):
    coreset = kt.thin(KEY, reference.draw_normal(draw_count, dimension), size, method=method)
    assert_valid_coreset(coreset, draw_count, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "sizes", "dimension"),
    [
        (range(1, 65), range(1, 2), 1),
        (range(57, 65), range(57, 65), 3),
        (range(897, 1025), range(41, 49), 17),
    ],
)
def test_thin_accepts_every_length_and_size_that_share_a_program(lengths, sizes, dimension):
    for draw_count in lengths:
        valid_sizes = [size for size in sizes if size <= draw_count]
        # The shortest and the longest input get every size, and the others take them in turn.
        if draw_count not in (lengths[0], lengths[-1]):
            valid_sizes = [valid_sizes[draw_count % len(valid_sizes)]]
        for size in valid_sizes:
            x = reference.draw_normal(draw_count, dimension, seed=size)
            coreset = kt.thin(KEY, x, size, kernel=kt.Gaussian(), method=kt.Auto("fast"))
            assert_valid_coreset(coreset, draw_count, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [kt.Auto(), kt.KernelThinning(), kt.Compress(), kt.CompressPP(g=1)],
    ids=get_class_name,
)
def test_thin_beats_random_draws_when_size_is_near_length(method):
    x = reference.draw_normal(301, 2)
    coreset = kt.thin(KEY, x, 297, kernel=KERNEL, method=method)
    assert_valid_coreset(coreset, 301, 297)
    error = reference.compute_mmd(x, coreset.take(x), 2.0)
    assert error < reference.compute_random_mmd(x, 297, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "gain"), [(kt.Compress(), 1.5), (kt.CompressPP(g=2), 4)], ids=get_class_name
)
def test_compress_represents_rows_beyond_last_full_block(method, gain):
    x = reference.draw_normal(4001, 2)
    x[-800:] += 6
    coreset = kt.thin(KEY, x, 50, kernel=KERNEL, method=method)
    assert_valid_coreset(coreset, 4001, 50)
    assert abs(np.sum(np.asarray(coreset.indices) >= 3201) - 10) <= 2
    error = reference.compute_mmd(x, coreset.take(x), 2.0)
    assert gain * error < reference.compute_random_mmd(x, 50, 2.0)


@pytest.mark.slow
def test_compress_pp_has_same_error_on_both_backends():
    x = reference.draw_normal(4001, 2)
    summary = Summary(kt.Measure(x.astype(np.float32), None, kt.Gaussian(1.5)), len(x))

    def compute_mean_error(backend):
        errors = []
        for seed in range(8):
            key = jax.random.key(seed)
            selection = kt.CompressPP(g=2).select_points(backend, key=key, summary=summary, size=50)
            assert len(set(selection.indices.tolist())) == 50
            errors.append(reference.compute_mmd(x, x[selection.indices], 1.5))
        return np.mean(errors)

    assert compute_mean_error(replace(ACCELERATOR, unroll=1)) < 1.25 * compute_mean_error(CPU)


def test_compress_pp_accepts_any_inner_methods():
    standard = kt.StandardThinning()
    method = kt.CompressPP(g=1, halve=standard, thin=standard)
    indices = kt.thin(KEY, reference.draw_normal(1024, 1), 32, method=method).indices
    np.testing.assert_array_equal(np.asarray(indices) // 32, np.arange(32))


def test_standard_thinning_ends_with_last_draw():
    coreset = kt.thin(KEY, np.arange(10.0), 3, method=kt.StandardThinning())
    np.testing.assert_array_equal(coreset.indices, [2, 5, 9])


def lower_method(method, draw_count, size):
    def select_points(x):
        return call_method(CPU, KEY, kt.Measure(x, None, kt.Gaussian(1.0)), method, size)

    return jax.jit(select_points).lower(jax.ShapeDtypeStruct((draw_count, 10), np.float32))


@pytest.mark.slow
def test_compress_pp_program_does_not_grow_with_level_count():
    def count_lines(size):
        return lower_method(kt.CompressPP(), size**2, size).as_text().count("\n")

    assert count_lines(2**11) < 1.05 * count_lines(2**7)


@pytest.mark.slow
def test_kernel_thinning_needs_linear_memory():
    memory = lower_method(kt.KernelThinning(), 4**8, 256).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4**8 * 4000
