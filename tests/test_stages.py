"""Each stage alone, against the reference algorithm with the same random numbers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_kt as kt
from jax_kt._backend.config import ACCELERATOR, CPU
from jax_kt._halving.levels import halve_levels
from jax_kt._halving.tiled import halve_blocks
from jax_kt._methods import compress
from jax_kt._methods.base import BlockLevel
from jax_kt._statistics import resampling

KEY = jax.random.key(0)
KERNEL = kt.Gaussian(1.5)
X = reference.draw_normal(600, 3)
GRAM = reference.compute_gram(X, X, 1.5)


def draw_split_uniforms(key, level_count):
    """The random numbers that KT-split draws for `X`, with one row for each level."""
    uniforms = jax.random.uniform(key, (level_count * len(X) // 2 + 1,), jnp.float32)
    return np.asarray(uniforms)[:-1].reshape(level_count, -1)


@pytest.mark.parametrize("seed", range(3))
def test_kernel_halve_matches_reference(seed):
    key = jax.random.key(seed)
    (uniforms,) = draw_split_uniforms(key, level_count=1)
    expected, _ = reference.halve_members(GRAM, range(600), uniforms, 0.5 / 600)
    np.testing.assert_array_equal(kt.kernel_halve(key, X, KERNEL), expected)


def test_kernel_halve_beats_random_halving():
    halves = [kt.kernel_halve(jax.random.key(seed), X, KERNEL) for seed in range(20)]
    mean_square = np.mean([reference.compute_mmd(X, X[half], 1.5) ** 2 for half in halves])
    assert np.sqrt(mean_square) < 0.85 * reference.compute_random_mmd(X, 300, 1.5)


def test_kt_split_matches_reference_and_uses_delta():
    actual = kt.kt_split(KEY, X, KERNEL, 75, delta=1e-6)
    uniforms = draw_split_uniforms(KEY, level_count=3)
    np.testing.assert_array_equal(actual, reference.run_kt_split(GRAM, uniforms, 1e-6))
    assert not np.array_equal(actual, reference.run_kt_split(GRAM, uniforms, 0.5))


@pytest.mark.parametrize("unique", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_kt_swap_matches_reference(unique):
    for seed in range(3):
        candidates = np.random.default_rng(seed).permutation(600).reshape(4, 150)
        # Some of these swaps depend on 2e-5 in sums near 100, which float32 cannot resolve.
        with jax.enable_x64():
            actual = kt.kt_swap(X, KERNEL, candidates, unique=unique)
        np.testing.assert_array_equal(actual, reference.run_kt_swap(GRAM, candidates, unique))
        assert (len(set(actual.tolist())) == 150) == unique


@pytest.mark.slow
def test_kernel_thinning_splits_with_split_kernel_and_swaps_with_target_kernel():
    method = kt.KernelThinning(split_kernel=kt.Gaussian(0.7))
    uniforms = draw_split_uniforms(KEY, level_count=3)
    candidates = reference.run_kt_split(reference.compute_gram(X, X, 0.7), uniforms, 0.5)
    coreset = kt.thin(KEY, X, 75, kernel=KERNEL, method=method)
    np.testing.assert_array_equal(coreset.indices, reference.run_kt_swap(GRAM, candidates))


@pytest.mark.parametrize(
    ("split_bandwidth", "backend"),
    [
        (None, CPU),
        pytest.param(0.7, CPU, marks=pytest.mark.slow),
        pytest.param(None, replace(ACCELERATOR, unroll=2), marks=pytest.mark.slow),
    ],
    ids=["CPU", "split kernel", "accelerator"],
)
def test_each_compress_level_matches_reference_kernel_thinning(split_bandwidth, backend):
    method = kt.KernelThinning(split_bandwidth and kt.Gaussian(split_bandwidth))
    split_gram = reference.compute_gram(X, X, split_bandwidth or 1.5)
    levels = [BlockLevel(50, 0.01), BlockLevel(100, 0.04), BlockLevel(200, 0.16)]
    window = kt.Measure(jnp.asarray(X), None, KERNEL, replace(backend, decisions_per_tile=8))
    halve_level = jax.jit(lambda level_index: method.halve_blocks(KEY, window, levels, level_index))
    uniforms = np.asarray(jax.random.uniform(KEY, (12, 25), jnp.float32)).ravel()
    for level_index, (block_size, failure_share) in enumerate(levels):
        is_kept = np.isin(np.arange(600), halve_level(level_index))
        for start in range(0, 600, block_size):
            block = slice(start, start + block_size)
            half, _ = reference.halve_members(
                split_gram[block, block],
                range(block_size),
                uniforms[block.start // 2 : block.stop // 2],
                delta=0.5 * failure_share / block_size,
            )
            expected = reference.run_kt_swap(GRAM[block, block], [half])
            np.testing.assert_array_equal(np.flatnonzero(is_kept[block]), expected)


@pytest.mark.parametrize("unique", [True, False])
def test_herding_matches_reference(unique):
    coreset = kt.thin(KEY, X, 150, kernel=KERNEL, method=kt.Herding(unique=unique))
    np.testing.assert_array_equal(coreset.indices, reference.run_herding(GRAM, 150, unique))
    assert (len(set(coreset.indices.tolist())) == 150) == unique


@pytest.mark.parametrize(
    ("kernel", "gram"), [(None, X @ X.T), (KERNEL, GRAM)], ids=["rows", "kernel"]
)
def test_self_balancing_walk_matches_reference(kernel, gram):
    thresholds = np.linspace(2, 4, 600) * np.diag(gram).mean()
    uniforms = np.asarray(jax.random.uniform(KEY, (600,)))
    expected = reference.run_balancing_walk(gram, thresholds, uniforms)
    assert (np.abs(expected) > 1).any()
    actual = kt.self_balancing_walk(KEY, X, thresholds, kernel=kernel)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
def test_kt_split_respects_published_bound_that_random_halves_exceed():
    # The points of each pair are far apart, so every choice changes the mean of `values`.
    x = np.tile([[0.0], [9.0]], (4096, 1)) + 0.1 * reference.draw_normal(8192, 1)
    values = reference.compute_gram(x, x[:2], 1.5) @ [1, -1]
    bound = kt.integration_error_bound(8192, 4096, norm=2**0.5)
    assert bound == pytest.approx(2**0.5 / 4096 * np.sqrt(8 / 3 * np.log(8) * np.log(12 * 4096)))
    halves = [kt.kt_split(jax.random.key(seed), x, KERNEL, 4096)[0] for seed in range(10)]
    assert max(abs(values[half].mean() - values.mean()) for half in halves) < bound
    random_halves = np.random.default_rng(0).integers(0, 2, (10, 4096)) + np.arange(0, 8192, 2)
    assert np.median(np.abs(values[random_halves].mean(axis=1) - values.mean())) > bound


def test_halve_blocks_is_unbiased_for_weighted_points():
    weights = np.tile([1.0, 3.0, 0.0, 2.0, 5.0, 1.0, 1.0, 1.0], 4)

    @jax.jit
    def halve_copies(points, weights):
        operator = kt.Measure(points, None, KERNEL, CPU).build_operator()
        indices = jnp.tile(jnp.arange(32), (4000, 1))
        uniforms = jax.random.uniform(KEY, (4000, 16))
        halves = halve_blocks(operator, indices, jnp.tile(weights, (4000, 1)), uniforms, 0.01)
        return halves.kept.ravel(), halves.weights.ravel()

    mean_weights = np.bincount(*halve_copies(X[:32], weights), minlength=32) / 4000
    np.testing.assert_allclose(mean_weights, weights, atol=0.15)
    assert (mean_weights[weights == 0] == 0).all()


class FirstHalf(kt.Method):
    def __call__(self, key, measure, size):
        """Each index appears twice, which Compress must undo."""
        return jnp.arange(size) // 2


@pytest.mark.slow
@pytest.mark.parametrize("halve", [FirstHalf(), kt.Herding(), kt.KernelThinning()])
def test_compress_symmetrises_any_halving(halve):
    @jax.jit
    def select_with_each_key(keys, points):
        measure = kt.Measure(points, None, KERNEL, CPU)
        return jax.lax.map(lambda key: kt.Compress(halve=halve)(key, measure, 8), keys)

    indices = np.asarray(select_with_each_key(jax.random.split(KEY, 4000), X[:64]))
    np.testing.assert_allclose(np.bincount(indices.ravel(), minlength=64) / 4000, 1 / 8, atol=0.025)


def test_failure_probabilities_follow_published_schedules():
    n = 4**8
    g = 3
    level_count = 5
    block_sizes = np.array(compress.compute_block_sizes(n, 2**g * 4**4))
    np.testing.assert_array_equal(block_sizes, 4 ** (g + 1) * 2 ** np.arange(level_count))

    def get_shares(total):
        return [level.failure_share for level in compress.plan_levels(list(block_sizes), total)]

    np.testing.assert_allclose(get_shares(1.0), block_sizes**2 / (4 ** (g + 1) * n * level_count))
    thinning_share = compress.compute_thinning_share(level_count, g)
    assert thinning_share == pytest.approx(g / (g + 2**g * level_count))
    expected = block_sizes**2 / (4 * n * 2**g * (g + 2**g * level_count))
    np.testing.assert_allclose(get_shares(1 - thinning_share), expected)


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(16, 3000), st.integers(0, 2))
def test_halve_levels_preserves_total_weight_at_any_length(length, g):
    block_sizes = compress.compute_block_sizes(length, 2**g * length**0.5) or [2]

    def merge_pairs(window):
        indices, weights = window.slots
        return resampling.Slots(indices[0::2], weights[0::2] + weights[1::2])

    @jax.jit
    def run_levels(weights):
        return halve_levels(
            merge_pairs,
            resampling.Slots(jnp.arange(length), weights),
            block_sizes=block_sizes,
            window_size=block_sizes[-1],
            backend=CPU,
        )

    indices, weights = jax.device_get(run_levels(np.arange(length, dtype=np.float32)))
    assert len(set(indices.tolist())) == len(indices)
    assert weights.sum() == length * (length - 1) // 2


@jax.jit
def resample_and_select(weights, offset, size):
    slots = resampling.resample_to_slots(weights, 128, offset, 4 * size)
    max_multiplicities = resampling.compute_max_multiplicities(weights, size)
    selected = resampling.enforce_multiplicities(slots.indices[::4], max_multiplicities, size)
    return slots, max_multiplicities, selected


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 32), st.booleans())
def test_resampling_respects_weights_and_multiplicities(seed, size, has_equal_weights):
    generator = np.random.default_rng(seed)
    weights = np.zeros(64, np.float32)
    support = generator.choice(64, generator.integers(size, 65), replace=False)
    weights[support] = 1 if has_equal_weights else generator.lognormal(sigma=3, size=len(support))
    slots, max_multiplicities, selected = jax.device_get(
        resample_and_select(weights, generator.uniform(), size)
    )
    assert (weights[slots.indices] > 0).all()
    if has_equal_weights and 4 * size >= len(support):
        totals = np.bincount(slots.indices, slots.weights, minlength=64)
        np.testing.assert_allclose(totals[support], 4 * size / len(support), rtol=1e-5)
    counts = np.bincount(selected[:size], minlength=64)
    assert (counts <= (weights > 0 if has_equal_weights else max_multiplicities)).all()
