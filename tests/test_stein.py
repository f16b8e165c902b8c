"""Stein kernels, and thinning with scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from canonical import DEBIASED_DRAW_COUNT, SIZE
from canonical import LONG_SAMPLE_2D as X
from path_support import disable_gathering, shard_array, use_smallest_chunks
from scipy.signal import lfilter
from stein_thinning.thinning import thin as run_stein_thinning

import jax_kt as kt

KEY = jax.random.key(0)
DRAW_COUNT = len(X)
EXACT_DRAWS = reference.draw_normal(2**14, 2, seed=1)


@pytest.mark.parametrize("dimension", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_ksd_matches_formula_for_radial_kernel_and_function(dimension):
    x = reference.draw_normal(SIZE, dimension) + 1e3
    bandwidth = np.linspace(2, 5, dimension)
    scores = np.sin(x)
    weights = np.arange(SIZE, dtype=float)
    gram = reference.compute_stein_gram(x, scores, bandwidth)
    expected = np.sqrt(weights @ gram @ weights) / weights.sum()

    def evaluate_imq(x, y):
        return (1 + jnp.sum(((x - y) / bandwidth) ** 2)) ** -0.5

    for kernel in (kt.IMQ(bandwidth), evaluate_imq):
        assert kt.ksd(x, scores, kernel, weights=weights) == pytest.approx(expected, rel=1e-3)


@jax.jit
def evaluate_pairs(kernel, x, y):
    """The Gram matrix of a Stein `kernel` for a standard normal, from calls on single points."""
    evaluate_row = jax.vmap(kernel, (None, 0))
    return jax.vmap(evaluate_row, (0, None))(jnp.hstack([x, -x]), jnp.hstack([y, -y]))


@pytest.mark.parametrize(
    "base", [kt.Gaussian([1.0, 2.0]), kt.Matern(2.5, 1.5)], ids=["Gaussian", "Matern"]
)
def test_stein_kernel_matches_its_definition_and_has_mean_zero(base):
    kernel = kt.Stein(base, unitless=True)
    gram = np.asarray(evaluate_pairs(kernel, X[:9], X))
    assert abs(gram[0].mean()) < 0.05
    assert kt.ksd(X[:9], -X[:9], kernel) == pytest.approx(np.sqrt(gram[:, :9].mean()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unitless", [False, True])
@pytest.mark.parametrize("bandwidth", [1.0, [1.0, 2.0]], ids=str)
def test_ksd_matches_definition_with_moving_mask(bandwidth, unitless):
    kernel = kt.Stein(kt.IMQ(bandwidth), unitless=unitless, moving=[True, False])
    x = X[:SIZE]
    expected = np.sqrt(np.asarray(evaluate_pairs(kernel, x, x)).mean())
    assert kt.ksd(x, -x, kernel) == pytest.approx(expected, rel=1e-4)


def test_stein_thinning_matches_authors_package():
    x = 1.5 * X[:500] + 1
    method = kt.SteinThinning(unique=False)
    coreset = kt.thin(KEY, x, 30, kernel=kt.IMQ(1.0), method=method, scores=-x)
    np.testing.assert_array_equal(coreset.indices, np.sort(run_stein_thinning(x, -x, 30, False)))


PROGRESS = np.arange(DRAW_COUNT)[:, None] / DRAW_COUNT
BIASED_SAMPLES = {
    "burn-in": X + [[1000, 0]] * np.exp(-20 * PROGRESS),
    "scattered": X * (1 + 100 * np.exp(-16 * PROGRESS)),
    "tempered": 1.6 * X,
    "shifted": X + 0.5,
}
UNITS = np.array([1e-3, 1e4])


@pytest.mark.parametrize("bias", BIASED_SAMPLES)
def test_scores_remove_bias_in_any_units(bias):
    x = BIASED_SAMPLES[bias]
    coreset = kt.thin(KEY, x * UNITS + 1e6, SIZE, scores=-x / UNITS)
    assert len(set(coreset.indices.tolist())) == SIZE
    np.testing.assert_allclose(coreset.kernel.bandwidth / UNITS, 1.67, rtol=0.3)
    np.testing.assert_allclose(coreset.take(x).mean(axis=0), 0, atol=0.01)
    np.testing.assert_allclose(coreset.take(x).std(axis=0), 1, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("bias", BIASED_SAMPLES)
def test_scores_remove_bias_under_user_kernel(bias):
    x = BIASED_SAMPLES[bias]
    coreset = kt.thin(KEY, x * UNITS + 1e6, SIZE, scores=-x / UNITS, kernel=kt.Gaussian(2 * UNITS))
    assert reference.compute_mmd(EXACT_DRAWS, coreset.take(x), 2.0) < 0.012


@pytest.mark.slow
def test_thin_has_lower_moment_errors_than_greedy_selection_on_short_chain():
    actual_errors = []
    greedy_errors = []
    for seed in range(4):
        noise = 0.3 * reference.draw_normal(500, 2, seed)
        x = lfilter([1], [1, -0.95], noise, axis=0) + 4 * np.exp(-np.arange(500) / 20)[:, None]
        coreset = kt.thin(KEY, x, SIZE, scores=-x)
        gram = reference.compute_stein_gram(x, -x, float(coreset.kernel.bandwidth.mean()))
        greedy_indices = reference.run_herding(gram, SIZE, target=np.zeros(500))
        moments = np.c_[x, x**2 - 1, x[:, 0] * x[:, 1]]
        actual_errors.append(moments[coreset.indices].mean(axis=0))
        greedy_errors.append(moments[greedy_indices].mean(axis=0))
    assert np.linalg.norm(actual_errors) < np.linalg.norm(greedy_errors)


def test_thin_shares_programs_between_samples_with_and_without_scores(monkeypatch):
    kt.thin(KEY, X, SIZE)
    # Tracing the pool's program again would call this.
    monkeypatch.setattr("jax_kt._methods.auto.pool.halve_slots", None)
    points = kt.thin(KEY, X + 0.5, SIZE, scores=-X - 0.5).take(X + 0.5)
    np.testing.assert_allclose(points.mean(axis=0), 0, atol=0.01)


def test_thin_with_scores_ignores_constant_column():
    values = kt.thin(KEY, X * [[1, 0]] + 3, SIZE, scores=X * [[-1, 0]]).take(X)[:, 0]
    np.testing.assert_allclose([values.mean(), values.std()], [0, 1], atol=0.04)


@pytest.mark.slow
def test_distant_modes_keep_their_mass_and_reweight_is_optimal():
    x = X + [[20, 0]] * (np.arange(DRAW_COUNT) % 5 == 0)[:, None]
    coreset = kt.thin(KEY, x, SIZE, scores=-X)
    reweighted = kt.reweight(x, coreset)
    for result in (coreset, reweighted):
        assert result.weights @ (result.take(x)[:, 0] > 10) == pytest.approx(0.2, abs=0.03)

    @jax.jit
    def compute_gram_rows(kernel, points, indices):
        operator = kt.Measure(points, None, kernel).build_operator()
        return operator.compute_rows(indices, operator.gather_columns(jnp.arange(len(points))))

    gram_rows = np.asarray(compute_gram_rows(reweighted.kernel, x, coreset.indices), float)
    gram = gram_rows[:, coreset.indices]
    embedding = np.average(gram_rows, axis=1, weights=np.asarray(coreset.debiased_weights))

    def compute_loss(weights):
        """The squared MMD to the debiased sample, less a constant."""
        weights = np.asarray(weights, float)
        weights = weights / weights.sum()
        return weights @ gram @ weights - 2 * weights @ embedding

    min_loss = compute_loss(reference.solve_simplex_weights(gram, embedding))
    attainable_gain = compute_loss(coreset.weights) - min_loss
    assert attainable_gain > 0
    # The solver's ridge against float32 rounding gives up some of so small a gain.
    assert compute_loss(reweighted.weights) - min_loss < 0.1 * attainable_gain


@pytest.mark.slow
def test_scores_preserve_spread_of_exact_draws():
    x = reference.draw_normal(DRAW_COUNT, 50)
    coreset = kt.thin(KEY, x, 100, scores=-x)
    assert (coreset.take(x) ** 2).mean() == pytest.approx(1, abs=0.03)
    reweighted = kt.reweight(x, coreset)
    assert (reweighted.weights @ reweighted.take(x) ** 2).mean() == pytest.approx(1, abs=0.03)

    # Neal's funnel: the first coordinate is the logarithm of the scale of the others.
    log_scale = x[:, :1]
    others = x[:, 1:]
    first_score = -log_scale + (others**2 - 1).sum(axis=1, keepdims=True)
    scores = np.c_[first_score, -others * np.exp(-log_scale)]
    coreset = kt.thin(KEY, np.c_[log_scale, others * np.exp(log_scale)], 100, scores=scores)
    assert coreset.take(log_scale).std() == pytest.approx(1, abs=0.07)


def test_thin_uses_scores_of_coordinate_that_rarely_moves():
    moved_indices = [1234, 5678, 9012]
    x = X * [[1, 0]] + [[0, 2]]
    x[moved_indices, 1] = [-0.5, 0.1, 0.6]
    coreset = kt.thin(KEY, x, SIZE, scores=-x)
    # No draw may get more than 1 / sqrt(n) of the weight, so the three get about one point.
    weights = np.asarray(coreset.debiased_weights)
    np.testing.assert_allclose(weights[moved_indices] / weights.sum(), 0.01, rtol=0.1)
    assert np.isin(moved_indices, coreset.indices).any()
    assert abs(coreset.take(x)[:, 0].mean()) < 0.1
    assert kt.ksd(coreset.take(x), coreset.scores, coreset.kernel) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, kt.Stein(kt.IMQ(2.0))], ids=["default", "Stein"])
def test_coreset_kernel_is_accepted_by_mmd_and_ksd(kernel):
    exact = X[:500]
    x = exact + 0.5
    coreset = kt.thin(KEY, x, SIZE, scores=-x, kernel=kernel)
    points = coreset.take(x)
    assert kt.mmd(exact, points, coreset.kernel) < kt.mmd(x, points, coreset.kernel) / 3
    assert kt.ksd(x, -x, kernel) == pytest.approx(float(kt.ksd(x, -x, coreset.kernel)), rel=1e-5)
    # The default kernel measures points, and so scores, in bandwidths.
    unit = 1 if kernel else np.asarray(coreset.kernel.bandwidth, float)
    gram = reference.compute_stein_gram(points / unit, -points * unit, 2.0 if kernel else 1.0)
    actual = kt.ksd(points, coreset.scores, coreset.kernel)
    assert actual == pytest.approx(np.sqrt(gram.mean()), rel=1e-3)


@pytest.fixture(scope="module")
def long_chain():
    x = (1.4 * reference.draw_normal(DEBIASED_DRAW_COUNT, 2) + 0.4).astype(np.float32)
    x += 1e4 * 0.995 ** np.arange(DEBIASED_DRAW_COUNT)[:, None]
    return x


def assert_standard_normal(points):
    np.testing.assert_allclose(np.asarray(points).mean(axis=0), 0, atol=0.005)
    np.testing.assert_allclose(np.asarray(points).std(axis=0), 1, atol=0.03)


@pytest.mark.slow
def test_thin_debiases_memmap_without_gathering_it(long_chain, tmp_path, monkeypatch):
    use_smallest_chunks(monkeypatch)
    disable_gathering(monkeypatch)
    monkeypatch.setattr("jax_kt._input.table.BLOCK", 2**14)
    np.save(tmp_path / "x.npy", np.stack([long_chain, -long_chain]))
    samples, scores = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_standard_normal(kt.thin(KEY, samples, SIZE, scores=scores).take(long_chain))


@pytest.mark.slow
def test_thin_debiases_shards_without_gathering_them(long_chain, monkeypatch):
    disable_gathering(monkeypatch)
    coreset = kt.thin(KEY, shard_array(long_chain), SIZE, scores=shard_array(-long_chain))
    assert_standard_normal(coreset.take(long_chain))


@pytest.mark.slow
def test_stream_debiases_batches_in_scan(long_chain):
    stream, _ = jax.lax.scan(
        lambda stream, batch: (stream.update(KEY, batch, scores=-batch), None),
        kt.Stream(long_chain[:100], SIZE),
        long_chain.reshape(-1, 1000, 2),
    )
    points, coreset = stream.finish(KEY)
    assert_standard_normal(points)
    np.testing.assert_array_equal(coreset.scores, -points)
    with pytest.raises(ValueError, match="every batch"):
        stream.update(KEY, long_chain[:5])
    with pytest.raises(ValueError, match="scores="):
        kt.reweight(long_chain, coreset)


def test_thin_rejects_boundary_but_ksd_and_stein_thinning_accept_it():
    x = abs(X[:500])
    with pytest.raises(ValueError, match=r"boundary in x\[0\]"):
        kt.thin(KEY, x, 30, scores=-x)
    method = kt.SteinThinning(unique=False)
    coreset = kt.thin(KEY, x, 30, kernel=kt.IMQ(1.0), method=method, scores=-x)
    np.testing.assert_array_equal(coreset.indices, np.sort(run_stein_thinning(x, -x, 30, False)))
    assert kt.ksd(x, -x) > 5 * kt.ksd(X[:500], -X[:500])


def test_thin_rejects_size_that_needs_burn_in():
    x = X[:500] + 1000 * (np.arange(500) < 400)[:, None]
    with pytest.raises(ValueError, match=r"size=200 .* only 100"):
        kt.thin(KEY, x, 200, scores=-x)


def test_reweight_and_report_reject_boundary():
    x = abs(X[:500])
    coreset = kt.Coreset(np.arange(10), np.full(10, 0.1), kt.Gaussian(1.0), 500)
    for function in (kt.reweight, kt.report):
        with pytest.raises(ValueError, match="hard edge"):
            function(x, coreset, scores=-x)
