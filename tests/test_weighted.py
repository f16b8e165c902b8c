"""`reweight`, and the methods that return unequal weights."""

import jax
import numpy as np
import pytest
import reference
from canonical import SHORT_SAMPLE, SIZE

import jax_kt as kt
from jax_kt._backend.config import CPU
from jax_kt._weighted.caratheodory import recombine_points
from jax_kt._weighted.pivots import sample_pivots

KEY = jax.random.key(0)
# The weighted methods halve a sample of this length once.
DRAW_COUNT = 2400
SAMPLE = reference.draw_normal(DRAW_COUNT, 2)
WEIGHTS = np.exp(SAMPLE[:, 0])
KERNEL = kt.Gaussian(1.0)


def build_coreset(size, input_weights=None):
    """The first `size` draws, with equal weights."""
    weights = np.full(size, 1 / size)
    return kt.Coreset(np.arange(size), weights, KERNEL, DRAW_COUNT, input_weights=input_weights)


def compute_coreset_mmd(samples, coreset, input_weights=None):
    """Equal rows are merged, which shortens the quadratic sum for degenerate samples."""
    rows, row_indices = np.unique(samples, axis=0, return_inverse=True)
    row_weights = np.bincount(row_indices, input_weights).astype(float)
    weights = np.asarray(coreset.weights, float)
    return reference.compute_mmd(rows, coreset.take(samples), 1.0, row_weights, weights)


def test_default_reweight_integrates_cosine_with_fifty_points():
    samples = np.random.default_rng(0).normal(size=(5000, 2))
    coreset = kt.reweight(samples, kt.thin(jax.random.key(0), samples, 50))
    actual = coreset.weights @ np.cos(coreset.take(samples)[:, 0])
    assert actual == pytest.approx(np.cos(samples[:, 0]).mean(), abs=0.002)


def test_default_reweight_lowers_moment_errors_and_preserves_quantiles():
    x = SHORT_SAMPLE + 0.15 * SHORT_SAMPLE**2
    coresets = [kt.thin(key, x, 5 * SIZE) for key in jax.random.split(KEY, 4)]
    reweighted = [kt.reweight(x, coreset) for coreset in coresets]

    def compute_gain(values):
        centred = values - values.mean(axis=0)
        equal_errors = [coreset.weights @ coreset.take(centred) for coreset in coresets]
        new_errors = [coreset.weights @ coreset.take(centred) for coreset in reweighted]
        return np.linalg.norm(equal_errors) / np.linalg.norm(new_errors)

    thresholds = np.quantile(x, np.linspace(0.027, 0.973, 20), axis=0)
    assert compute_gain(x) > 5
    assert compute_gain(x**2) > 2
    assert compute_gain(np.cos(x)) > 1
    assert compute_gain((x[:, None] <= thresholds[None]).reshape(len(x), -1)) > 0.9
    np.testing.assert_allclose(
        kt.reweight(x, reweighted[0]).weights, reweighted[0].weights, atol=1e-6
    )


@pytest.mark.parametrize(
    "weights", [None, pytest.param(WEIGHTS, marks=pytest.mark.slow)], ids=["equal", "weighted"]
)
def test_reweight_finds_optimal_weights(weights):
    points = SAMPLE[:60]
    embedding = np.average(reference.compute_gram(points, SAMPLE, 1.0), axis=1, weights=weights)
    gram = reference.compute_gram(points, points, 1.0)
    optimal_weights = reference.solve_simplex_weights(gram, embedding)
    optimal_mmd = reference.compute_mmd(SAMPLE, points, 1.0, weights, optimal_weights)

    nonnegative = kt.reweight(SAMPLE, build_coreset(60, weights), nonnegative=True)
    signed = kt.reweight(SAMPLE, build_coreset(60, weights), nonnegative=False)
    nonnegative_mmd = compute_coreset_mmd(SAMPLE, nonnegative, weights)
    assert nonnegative_mmd < 1.01 * optimal_mmd
    assert compute_coreset_mmd(SAMPLE, signed, weights) < nonnegative_mmd
    assert nonnegative.weights.min() == 0
    assert signed.weights.min() < 0
    np.testing.assert_allclose([nonnegative.weights.sum(), signed.weights.sum()], 1, atol=1e-5)


@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-3])
@pytest.mark.parametrize("distinct_count", [1, 5])
def test_reweight_is_stable_with_near_duplicates(distinct_count, jitter):
    samples = SAMPLE[np.arange(DRAW_COUNT) ** 2 % 11 % distinct_count] + jitter * SAMPLE
    samples[:60] = samples[:60][np.arange(60) % 7] + jitter * SAMPLE[:60]
    equal_weight_mmd = compute_coreset_mmd(samples, build_coreset(60))
    for nonnegative in (True, False):
        coreset = kt.reweight(samples, build_coreset(60), nonnegative=nonnegative)
        assert np.abs(coreset.weights).sum() < 2
        assert compute_coreset_mmd(samples, coreset) < 1e-4 + equal_weight_mmd / 100


def test_recombine_points_preserves_feature_sums():
    features = np.c_[np.ones(DRAW_COUNT), SAMPLE, np.sin(SAMPLE), SAMPLE**2, 2 * SAMPLE]
    weights = WEIGHTS * (SAMPLE[:, 1] > 0)
    result = jax.device_get(jax.jit(recombine_points)(features, weights))
    assert len(set(result.indices)) == 9
    assert result.weights.min() >= 0
    actual = result.weights @ features[result.indices]
    np.testing.assert_allclose(actual, weights @ features, rtol=1e-3)


def test_sample_pivots_spans_every_cluster():
    # Sixteen tight clusters, one of which has nearly all the points.
    cluster_indices = np.maximum(np.arange(300) - 284, 0)
    points = np.float32(10 * cluster_indices[:, None] + 1e-3 * SAMPLE[:300])

    @jax.jit
    def select_pivots(points):
        operator = kt.Measure(points, None, KERNEL, CPU).build_operator()
        return sample_pivots(KEY, operator, jax.numpy.ones(300), 16)

    pivots = jax.device_get(select_pivots(points))
    assert len(set(cluster_indices[pivots.indices])) >= 15
    # The factor is exact in the pivots' rows, for the kernel plus its mean diagonal value.
    expected = reference.compute_gram(points[pivots.indices], points, 1.0) + 1
    actual = pivots.coordinates[:, pivots.indices].T @ pivots.coordinates
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    "method",
    [kt.Recombination(), pytest.param(kt.RPCholesky(), marks=pytest.mark.slow)],
    ids=lambda method: type(method).__name__,
)
def test_weighted_method_is_accurate_on_regular_and_degenerate_samples(method):
    def thin_sample(samples, weights):
        coreset = kt.thin(KEY, samples, 40, kernel=KERNEL, method=method, weights=weights)
        assert np.sum(coreset.weights) == pytest.approx(1, abs=1e-5)
        assert (weights[coreset.indices] > 0).all()
        assert np.min(coreset.weights) >= 0 or not method.nonnegative
        return coreset

    ones = np.ones(DRAW_COUNT)
    random_mmd = reference.compute_random_mmd(SAMPLE, 40, 1.0)
    assert compute_coreset_mmd(SAMPLE, thin_sample(SAMPLE, ones)) < random_mmd / 15
    for low_rank_sample in (0 * SAMPLE, np.sign(SAMPLE), 1e-3 * SAMPLE):
        coreset = thin_sample(low_rank_sample, ones)
        assert len(set(coreset.indices.tolist())) == 40
        assert compute_coreset_mmd(low_rank_sample, coreset) < 2e-4
    sparse_weights = ones * (np.arange(DRAW_COUNT) % 400 == 1)
    assert compute_coreset_mmd(SAMPLE, thin_sample(SAMPLE, sparse_weights), sparse_weights) < 1e-3


@pytest.mark.slow
def test_recombination_with_scores_represents_their_density():
    samples = 1.5 * SAMPLE + 0.3
    method = kt.Recombination()
    coreset = kt.thin(KEY, samples, 40, kernel=kt.IMQ(2.0), method=method, scores=-samples)
    points = coreset.take(samples)
    weights = np.asarray(coreset.weights, float)
    np.testing.assert_allclose(weights @ points, 0, atol=0.01)
    np.testing.assert_allclose(weights @ points**2, 1, atol=0.05)

    stein_gram = reference.compute_stein_gram(samples[:1000], -samples[:1000], 2.0)
    greedy_indices = reference.run_herding(stein_gram, 40, target=np.zeros(1000))
    greedy_squared_ksd = stein_gram[np.ix_(greedy_indices, greedy_indices)].mean()
    squared_ksd = weights @ reference.compute_stein_gram(points, -points, 2.0) @ weights
    assert squared_ksd < greedy_squared_ksd / 9
