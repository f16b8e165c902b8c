"""Ill-conditioned data under default settings, in float32. All share one shape."""

import jax
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE

import jax_kt as kt
from jax_kt._backend.config import CPU
from jax_kt._summary.summary import ROUGH_SUMMARY, summarise_measure

KEY = jax.random.key(0)
X = LONG_SAMPLE[:9000]
DRAW_COUNT = len(X)
SIZE = 60
BANDWIDTH = 2.0


def compute_error(data, clean=X, **options):
    """The mean MMD on `clean` of the indices that are selected from `data`."""
    errors = []
    for seed in range(3):
        indices = np.asarray(kt.thin(jax.random.key(seed), data, SIZE, **options).indices)
        assert len(set(indices)) == SIZE
        errors.append(reference.compute_mmd(clean, clean[indices], BANDWIDTH))
    return np.mean(errors)


def compute_random_error(data):
    return reference.compute_random_mmd(data, SIZE, BANDWIDTH)


@pytest.fixture(scope="module")
def baseline_error():
    error = compute_error(X)
    assert error < compute_random_error(X) / 10
    return error


RESCALED_SAMPLES = {
    "offset": X + 1e9,
    "mixed": X * [1e-30, 1.0, 1e30],
    "tiny": X * 1e-30,
    "huge": (X * 1e30).astype(np.float32),
    "int64": (X * 1e3).astype(np.int64) + 2**62,
    "uint16": ((X + 8) * 1e3).astype(np.uint16),
    "float16": X.astype(np.float16),
    "bfloat16": X.astype(jax.numpy.bfloat16),
}


@pytest.mark.parametrize("name", RESCALED_SAMPLES)
def test_thin_is_invariant_to_units_and_dtypes(name, baseline_error):
    assert compute_error(RESCALED_SAMPLES[name]) < 1.3 * baseline_error


def test_thin_is_invariant_to_row_order(baseline_error):
    ordered = X[np.argsort(X[:, 0])]
    assert compute_error(ordered, ordered) < 1.3 * baseline_error


@pytest.mark.parametrize("factor", [1e6, 1e30, 1e300])
def test_thin_is_robust_to_outliers(factor, baseline_error):
    data = X.copy()
    data[::1500] *= factor
    assert compute_error(data) < 1.5 * baseline_error


@pytest.mark.slow
def test_thin_ignores_constant_column():
    flat = X * [1, 1, 0]
    assert compute_error(flat + np.array([0, 0, 1e9]), flat) < compute_random_error(flat) / 25


def test_default_bandwidth_follows_units_of_column_that_rarely_varies():
    data = X * [1, 1, 0]
    data[17, 2] = 1e-20
    assert 1e-22 < kt.thin(KEY, data, SIZE).kernel.bandwidth[2] < 1e-18


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, kt.Gaussian(BANDWIDTH)], ids=["default", "Gaussian"])
@pytest.mark.parametrize("shift", [[1e4, 0, 0], [1e4, -1e4, 1e4]], ids=str)
def test_thin_resolves_each_of_two_distant_modes(kernel, shift):
    is_shifted = np.random.default_rng(1).permutation(DRAW_COUNT)[:, None] % 2
    distant = X + is_shifted * np.array(shift)
    near = X + is_shifted * 30
    assert compute_error(distant, near, kernel=kernel) < compute_random_error(near) / 4


@pytest.mark.slow
def test_thin_beats_random_draws_on_mostly_repeated_rows():
    data = X * (np.arange(DRAW_COUNT) % 10 == 0)[:, None]
    assert compute_error(data, data) < compute_random_error(data) / 2.5


def test_thin_selects_distinct_indices_of_identical_rows():
    assert compute_error(np.ones(X.shape), np.ones(X.shape)) < 2e-5


@pytest.mark.slow
def test_thin_beats_random_draws_with_more_coordinates_than_draws():
    x = reference.draw_normal(60, 200)
    coreset = kt.thin(KEY, x, 10)
    bandwidth = np.asarray(coreset.kernel.bandwidth)
    error = reference.compute_mmd(x, coreset.take(x), bandwidth)
    assert error < reference.compute_random_mmd(x, 10, bandwidth)


def test_default_bandwidth_is_spread_times_median_distance():
    scales = np.array([0.01, 1, 300])
    median = np.median(np.linalg.norm(X[:4000] - X[4000:8000], axis=1))
    kernel = kt.thin(KEY, X * scales + 5, SIZE).kernel
    np.testing.assert_allclose(kernel.bandwidth, scales * median, rtol=0.08)
    assert kt.median_heuristic(X * 1e25) == pytest.approx(median * 1e25, rel=0.05)
    assert kt.median_heuristic([0, 0, 0, 0, 0, 0, 2]) == 2


def test_nearby_sizes_compile_nothing(no_compilation):
    kt.thin(KEY, X, 57)
    with no_compilation():
        selections = {size: kt.thin(KEY, X, size).indices for size in (58, 61, 64)}
    for size, indices in selections.items():
        assert len(set(indices.tolist())) == len(indices) == size
        assert indices.max() < DRAW_COUNT


@pytest.mark.usefixtures("on_cpu")
def test_new_keys_bandwidths_data_and_nearby_lengths_compile_nothing(no_compilation):
    kt.thin(jax.random.key(0), X, SIZE)
    kt.thin(jax.random.key(0), X, SIZE, kernel=kt.Gaussian(1.0))
    key = jax.random.key(1)
    on_device = jax.numpy.asarray(X[:8950])
    with no_compilation():
        kt.thin(key, X[:8900] * 3, SIZE)
        kt.thin(key, on_device, SIZE)
        kt.thin(key, X, SIZE, kernel=kt.Gaussian(7))
        kt.thin(key, X, SIZE, kernel=kt.Gaussian(np.float64(0.001)))


@pytest.mark.slow
@pytest.mark.parametrize("level_count", [1, 2])
def test_summarise_measure_preserves_total_of_uneven_weights(level_count):
    @jax.jit
    def halve_weights(weights):
        measure = kt.Measure(X.astype(np.float32), weights, kt.Gaussian(), has_even_weights=False)
        max_length = DRAW_COUNT >> level_count
        return summarise_measure(CPU, KEY, measure, max_length, ROUGH_SUMMARY).weights

    weights = np.exp(X[:, 0])
    assert np.asarray(halve_weights(weights)).sum() == pytest.approx(weights.sum(), rel=1e-5)
