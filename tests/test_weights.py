"""Weighted input."""

import jax
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE_2D, SIZE
from path_support import disable_gathering, use_smallest_chunks

import jax_kt as kt

KEY = jax.random.key(0)
X = 2 * LONG_SAMPLE_2D
DRAW_COUNT = len(X)
KERNEL = kt.Gaussian(1.0)
# Importance weights for a narrow target, over hundreds of orders of magnitude.
WEIGHTS = 1e250 * np.exp(-4 * np.sum((X - 1) ** 2, axis=1)) * (np.arange(DRAW_COUNT) % 3 > 0)


def compute_error(coreset, weights):
    assert (weights[coreset.indices] > 0).all()
    return reference.compute_mmd(X, coreset.take(X), 1.0, weights, coreset.weights)


@pytest.mark.parametrize(
    "method",
    [kt.Auto(), pytest.param(kt.CompressPP(g=2), marks=pytest.mark.slow), kt.Herding()],
    ids=lambda method: type(method).__name__,
)
def test_thin_represents_importance_weights(method):
    coreset = kt.thin(KEY, X, SIZE, kernel=KERNEL, method=method, weights=WEIGHTS)
    # Independent draws from the target have an MMD of 0.07.
    assert compute_error(coreset, WEIGHTS) < 0.015
    sparse_weights = np.zeros(DRAW_COUNT)
    sparse_weights[[5, 70, 900]] = [1, 2, 5]
    coreset = kt.thin(KEY, X, SIZE, kernel=KERNEL, method=method, weights=sparse_weights)
    counts = np.bincount(coreset.indices, minlength=DRAW_COUNT)
    np.testing.assert_array_equal(counts, 5 * sparse_weights)


def test_default_kernel_is_scaled_to_weighted_sample():
    coreset = kt.thin(KEY, X, SIZE, weights=WEIGHTS)
    # The target's sd is 0.348, and the median distance in two dimensions is 1.665 sd.
    np.testing.assert_allclose(coreset.kernel.bandwidth, 0.58, rtol=0.1)


def test_thin_accepts_chunks_of_weight_zero(monkeypatch):
    use_smallest_chunks(monkeypatch)
    disable_gathering(monkeypatch)
    weights = WEIGHTS * (np.arange(DRAW_COUNT) > 4000)
    assert compute_error(kt.thin(KEY, X, SIZE, kernel=KERNEL, weights=weights), weights) < 0.015


@pytest.mark.slow
def test_large_coreset_repeats_heavy_points_in_proportion():
    samples = np.random.default_rng(0).normal(size=(5000, 10))
    weights = np.ones(5000)
    weights[:3] = [5000, 2000, 300]
    indices = kt.thin(jax.random.key(0), samples, 2500, weights=weights).indices
    expected = 2500 * weights[:3] / weights.sum()
    np.testing.assert_allclose(np.bincount(indices)[:3], expected, atol=3)
