"""The weights that scores give a sample, and the checks on them."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from canonical import DEBIASED_DRAW_COUNT
from path_support import shard_array
from reference import draw_normal
from scipy.signal import lfilter

import jax_kt as kt
from jax_kt._backend.config import ACCELERATOR, CPU
from jax_kt._debias import newton
from jax_kt._debias.debias import debias_sample, debias_sample_unchecked
from jax_kt._debias.distinct import cap_to_distinct, require_distinct_draws
from jax_kt._debias.draws import ScoredDraws
from jax_kt._debias.features import BURN_IN_INDEX, compute_features, fit_feature_map
from jax_kt._input.pipeline import open_sample, read_sample


def draw_autoregression(row_count, dimension, correlation, seed=0):
    noise = draw_normal(row_count, dimension, seed)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=0)


def draw_metropolis(row_count, dimension, step_size, lower_bound=-np.inf):
    """A random-walk chain on a standard normal, whose first coordinate may be bounded."""
    rng = np.random.default_rng(0)
    chain = np.zeros((row_count, dimension))
    for index in range(1, row_count):
        current = chain[index - 1]
        proposal = current + step_size * rng.normal(size=dimension)
        log_ratio = (current @ current - proposal @ proposal) / 2
        is_accepted = proposal[0] > lower_bound and np.log(rng.random()) < log_ratio
        chain[index] = proposal if is_accepted else current
    return chain


def make_sample(x, scores, weights=None):
    return read_sample(open_sample(x, weights=weights, scores=scores, sample_ndim=1))


def compute_probabilities(x, scores, weights=None):
    debiased = np.asarray(debias_sample(make_sample(x, scores, weights)).weights, float)
    return debiased / debiased.sum()


def assert_standard_normal(x, weights, tolerance=0.02):
    weights = np.asarray(weights, float)
    np.testing.assert_allclose(np.average(x, 0, weights), 0, atol=tolerance)
    np.testing.assert_allclose(np.sqrt(np.average(x**2, 0, weights)), 1, atol=tolerance)


DECAYS = {
    "fast": lambda steps: 0.5**steps,
    "slow": lambda steps: np.exp(-14 * steps / len(steps)),
    "linear": lambda steps: np.maximum(1 - 1.5 * steps / len(steps), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("distance", [10, 1e4])
@pytest.mark.parametrize(
    ("row_count", "dimension", "tolerance"), [(400, 2, 0.06), (3000, 30, 0.02), (20_000, 1, 0.01)]
)
def test_burn_in_is_removed(row_count, dimension, tolerance, distance, decay):
    x = draw_normal(row_count, dimension) + distance * DECAYS[decay](np.arange(row_count)[:, None])
    assert_standard_normal(x, compute_probabilities(x, -x), tolerance)


def test_burn_in_and_tempering_are_removed_from_long_sample_in_any_units():
    x = 1.5 * draw_normal(100_000, 4) + 0.5 + 1000 * 0.5 ** np.arange(100_000)[:, None]
    units = np.array([1e-12, 1, 1e4, 1e15])
    assert_standard_normal(x, compute_probabilities(x * units, -x / units), 0.005)


@pytest.mark.parametrize("chain_axis", [0, 1])
def test_burn_in_is_removed_from_several_chains(chain_axis):
    starts = 1000 * draw_normal(4, 3, seed=1)
    chains = draw_normal(20_000, 3).reshape(4, -1, 3)
    chains += starts[:, None] * 0.99 ** np.arange(5000)[:, None]
    x = np.moveaxis(chains, 0, chain_axis).reshape(-1, 3)
    assert_standard_normal(x, compute_probabilities(x, -x), 0.01)


def test_burn_in_is_removed_from_narrow_direction_of_correlated_target():
    root = np.linalg.cholesky([[1, 0.999], [0.999, 1]])
    z = 1.3 * draw_normal(20_000, 2) + [0, 1000] * 0.99 ** np.arange(20_000)[:, None]
    assert_standard_normal(z, compute_probabilities(z @ root.T, -z @ np.linalg.inv(root)))


def test_burn_in_is_removed_from_heavy_tails():
    x = draw_normal(10_000, 4) / np.sqrt(np.random.default_rng(1).chisquare(5, (10_000, 1)) / 5)
    x += 1000 * 0.99 ** np.arange(10_000)[:, None]
    probabilities = compute_probabilities(x, -9 * x / (5 + (x**2).sum(axis=1, keepdims=True)))
    assert_standard_normal(x / np.sqrt(5 / 3), probabilities, 0.1)


def test_bias_is_removed_in_hundreds_of_dimensions():
    x = draw_normal(2000, 400)
    x[:, :3] += 0.4
    x[:100] *= 3
    probabilities = compute_probabilities(x, -x)
    assert probabilities[:100].sum() < 1e-3
    # With 802 constraints on 2,000 draws, they are soft: at least four fifths of the shift goes.
    assert np.abs(probabilities @ x[:, :3]).max() < 0.08


@pytest.mark.parametrize("row_count", [3000, 30_000])
def test_weighted_sample_is_debiased_and_keeps_its_zero_weights(row_count):
    z = 2 * draw_normal(row_count, 2)
    weights = np.exp(-0.375 * (z**2).sum(axis=1)) * (np.arange(row_count) % 7 > 0)
    x = z + 0.4 + 1000 * 0.9 ** np.arange(row_count)[:, None]
    probabilities = compute_probabilities(x, -x, weights)
    assert_standard_normal(x, probabilities)
    assert not probabilities[weights == 0].any()


@pytest.mark.slow
@pytest.mark.parametrize("magnitude", [1e2, 1e4, 1e300])
@pytest.mark.parametrize("dimension", [1, 5])
def test_huge_scores_do_not_absorb_the_bias(dimension, magnitude):
    x = draw_normal(20_000, dimension) + 0.3
    x[:5] += 1000
    scores = -x
    scores[1::2000] = magnitude * np.sign(draw_normal(10, dimension, seed=1))
    assert_standard_normal(x, compute_probabilities(x, scores))


@pytest.mark.slow
@pytest.mark.parametrize("period", [2, 50])
@pytest.mark.parametrize(("distance", "width"), [(6, 0.2), (6, 0.005), (20, 1), (1000, 1)])
def test_separate_mode_keeps_its_mass_while_burn_in_is_removed(distance, width, period):
    steps = np.arange(10_000)[:, None]
    is_in_mode = (steps % period == 0) & (steps > 200)
    z = draw_normal(10_000, 2) - 1e4 * 0.9**steps
    x = np.where(is_in_mode, distance + width * z, z)
    probabilities = compute_probabilities(x, np.where(is_in_mode, -z / width, -z))
    assert probabilities @ is_in_mode[:, 0] == pytest.approx(1 / period, rel=0.05)
    assert_standard_normal(z, probabilities, 0.03)


def test_constant_coordinate_does_not_affect_the_others():
    x = draw_normal(2000, 2) * [1.3, 0] + [0.3, 3]
    assert_standard_normal(x[:, :1], compute_probabilities(x, -x))


def test_short_exact_sample_keeps_most_of_its_effective_size():
    x = draw_normal(500, 20)
    probabilities = compute_probabilities(x, -x)
    assert 1 / (probabilities @ probabilities) > 350


@pytest.mark.parametrize("row_count", [1, 2, 5, 19])
def test_tiny_sample_gets_positive_weights(row_count):
    x = draw_normal(row_count, 2)
    assert (compute_probabilities(x, -x) > 0).all()


def make_funnel(z):
    log_scale = z[:, :1]
    others = z[:, 1:]
    first_score = -log_scale + (others**2 - 1).sum(axis=1, keepdims=True)
    x = np.c_[log_scale, others * np.exp(log_scale)]
    return x, np.c_[first_score, -others * np.exp(-log_scale)]


def make_banana(z):
    x = np.c_[z[:, 0], z[:, 0] ** 2 + 0.01 * z[:, 1]]
    return x, np.c_[-z[:, 0] + 200 * z[:, 0] * z[:, 1], -100 * z[:, 1]]


def make_valid_samples():
    """Smooth densities that resemble a boundary, noise or burn-in in some way."""
    rng = np.random.default_rng(0)
    gamma = rng.gamma(2, size=(4000, 2))
    beta = rng.beta(2, 2, size=(4000, 2))
    cauchy = rng.standard_cauchy((4000, 3))
    log_gamma = np.log(rng.gamma(1.5, size=(1000, 30)))
    z = draw_normal(4000, 30)
    return {
        "gamma": (gamma, 1 / gamma - 1),
        "beta": (beta, 1 / beta - 1 / (1 - beta)),
        "Cauchy": (cauchy, -2 * cauchy / (1 + cauchy**2)),
        "skewed": (log_gamma, 1.5 - np.exp(log_gamma)),
        "funnel": make_funnel(z[:, :10]),
        "short funnel": make_funnel(z[:200, :3]),
        "thin banana": make_banana(z),
        "ten modes": (z + 10 * draw_normal(10, 30, seed=1)[np.arange(4000) % 10], -z),
        "two modes in each coordinate": (z + 10 * (draw_normal(4000, 30, seed=1) > 0), -z),
    }


VALID_SAMPLES = make_valid_samples()


@pytest.mark.parametrize("name", VALID_SAMPLES)
def test_exact_draws_are_accepted_and_barely_reweighted(name):
    x, scores = VALID_SAMPLES[name]
    probabilities = compute_probabilities(x, scores)
    assert 1 / (probabilities @ probabilities) > 0.75 * len(x)


@pytest.mark.parametrize(
    ("row_count", "dimension", "step_size"), [(500, 2, 0.3), (2000, 2, 6), (1000, 10, 0.2)]
)
def test_slowly_mixing_chain_is_accepted_and_improved(row_count, dimension, step_size):
    x = draw_metropolis(row_count, dimension, step_size)
    errors = compute_probabilities(x, -x) @ x
    assert np.linalg.norm(errors) < 0.7 * np.linalg.norm(x.mean(axis=0))


@pytest.mark.parametrize("seed", range(8))
def test_autocorrelation_is_not_taken_for_a_boundary(seed):
    x = draw_autoregression(400, 3, 0.95, seed)
    errors = compute_probabilities(x, -x) @ x
    assert np.linalg.norm(errors) < 0.7 * np.linalg.norm(x.mean(axis=0))


def test_bounded_proposal_is_accepted_where_the_density_is_negligible():
    x = np.random.default_rng(0).uniform(-5, 5, (10_000, 2))
    assert_standard_normal(x, compute_probabilities(x, -x))
    assert_standard_normal(x, compute_probabilities(x, -x, np.exp(-(x**2).sum(axis=1) / 2)))


def make_bounded_sample(name, row_count):
    if name == "simplex":
        x = np.random.default_rng(0).dirichlet([3, 3, 3, 3, 1], row_count)[:, :4]
        return x, 2 / x
    x = draw_normal(3 * row_count, 4)
    if name == "ordered":
        x[:, :2] = np.sort(x[:, :2], axis=1)
    elif name == "all ordered":
        x.sort(axis=1)
    elif name == "truncated":
        x = x[x[:, 0] > -1.5]
    elif name == "shifted and truncated":
        x = x[x[:, 0] > -1.5] + 0.4
    elif name == "two-sided":
        x = x[abs(x[:, 0]) < 1.5]
    elif name == "ball":
        x = x[(x**2).sum(axis=1) < 6]
    return x[:row_count], -x[:row_count]


BOUNDARY_NAMES = {
    "ordered": r"x\[1\] - x\[0\]",
    "all ordered": r"x\[1\] - x\[0\]",
    "truncated": r"x\[0\]\.",
    "shifted and truncated": r"x\[0\]\.",
    "two-sided": r"x\[0\]\.",
    "simplex": "the sum",
    "ball": "the distance",
}


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [800, 20_000])
@pytest.mark.parametrize("name", BOUNDARY_NAMES)
def test_boundary_is_rejected_by_name(name, row_count):
    with pytest.raises(ValueError, match=f"boundary in {BOUNDARY_NAMES[name]}"):
        compute_probabilities(*make_bounded_sample(name, row_count))


@pytest.mark.parametrize("name", BOUNDARY_NAMES)
def test_oblique_boundary_is_rejected(name):
    x, scores = make_bounded_sample(name, 2000)
    rotation = np.linalg.qr(draw_normal(4, 4, seed=1))[0]
    with pytest.raises(ValueError, match="hard edge"):
        compute_probabilities(x @ rotation, scores @ rotation)


@pytest.mark.parametrize("name", ["ordered", "all ordered", "simplex"])
def test_boundary_is_rejected_in_short_sample(name):
    with pytest.raises(ValueError, match="hard edge"):
        compute_probabilities(*make_bounded_sample(name, 150))


def test_boundary_is_rejected_in_chain_sorted_sample_and_flat_density():
    chain = draw_metropolis(6000, 2, 1, lower_bound=-1.5)
    ascending = np.sort(abs(draw_normal(1000, 1)), axis=0)
    uniform = np.random.default_rng(0).random((1000, 2))
    for x, scores in [(chain, -chain), (ascending, -ascending), (uniform, 0 * uniform)]:
        with pytest.raises(ValueError, match="hard edge"):
            compute_probabilities(x, scores)


@pytest.mark.slow
@pytest.mark.parametrize("noise_sd", [1, 5, 50])
@pytest.mark.parametrize(("row_count", "dimension"), [(500, 4), (20_000, 1), (3000, 40)])
def test_noise_that_leaves_a_bias_is_rejected(row_count, dimension, noise_sd):
    x = draw_normal(row_count, dimension) + 0.5 * (np.arange(dimension) < 4)
    with pytest.raises(ValueError, match="scores are noisy"):
        compute_probabilities(x, -x + noise_sd * draw_normal(row_count, dimension, seed=1))


@pytest.mark.parametrize(("shift", "noise_sd"), [(0.5, 0.15), (0, 1)])
def test_harmless_noise_is_accepted(shift, noise_sd):
    x = draw_normal(10_000, 4) + shift
    scores = -x + noise_sd * draw_normal(10_000, 4, seed=1)
    assert_standard_normal(x, compute_probabilities(x, scores), 0.03)


UNREPAIRABLE_SAMPLES = {
    "shifted": draw_normal(5000, 2) + 6,
    "too narrow": 0.3 * draw_normal(5000, 2),
    "too wide": 10 * draw_normal(5000, 10),
    "all burn-in": draw_normal(5000, 2) + np.linspace(1000, 500, 5000)[:, None],
}


@pytest.mark.parametrize("name", UNREPAIRABLE_SAMPLES)
def test_sample_that_no_weights_repair_is_rejected_unless_unchecked(name):
    x = UNREPAIRABLE_SAMPLES[name]
    with pytest.raises(ValueError, match=r"(converge|collapsed).*Check that the chain"):
        compute_probabilities(x, -x)
    assert (debias_sample_unchecked(make_sample(x, -x)).weights > 0).all()


def test_wrong_sign_is_rejected():
    x = draw_normal(100, 2)
    with pytest.raises(ValueError, match="sign is wrong"):
        compute_probabilities(x, x)


def test_distinct_selection_never_needs_burn_in():
    weights = np.where(np.arange(1000) < 105, np.linspace(0.01, 1, 1000), 1e-20).astype(np.float32)
    assert require_distinct_draws(weights, 100) == []
    capped = np.asarray(cap_to_distinct(weights, 100))
    assert capped.max() <= 1 / 100
    assert capped[105:].sum() < 1e-4
    with pytest.raises(ValueError, match=r"size=200 .* only 105"):
        require_distinct_draws(weights, 200)


def make_dual_problem():
    x = draw_normal(200, 1)[:, 0] + 0.5
    arrays = np.stack([x**0, x]), np.full(200, 1 / 200), np.full(200, 100), [1, 0], [0, 1e-6]
    return newton.DualProblem(*(np.asarray(array, np.float32) for array in arrays))


def test_newton_step_is_repeated_after_failed_factorisation(monkeypatch):
    results = [np.full((2, 2), np.nan, np.float32)]
    monkeypatch.setattr(
        newton,
        "compute_cholesky",
        lambda matrix: results.pop() if results else np.linalg.cholesky(matrix),
    )
    problem = make_dual_problem()
    state = newton.solve_dual(CPU, problem, np.zeros(2, np.float32), 10)
    assert state.has_converged
    np.testing.assert_allclose(
        problem.features @ np.exp(state.log_factors) / 200, [1, 0], atol=1e-3
    )


@pytest.mark.slow
def test_debiasing_has_static_trip_counts_on_accelerator(monkeypatch):
    monkeypatch.setattr(
        "jax_kt._debias.draws.run_nondifferentiable",
        lambda function, *arguments: function(ACCELERATOR, *arguments),
    )
    x = make_long_biased_sample()
    traced = jax.jit(lambda x: debias_sample(make_sample(x, -x)).weights).trace(x)
    assert "while[" not in str(traced.jaxpr)
    assert_standard_normal(x, traced.lower().compile()(x), 0.01)


def make_long_biased_sample(draw_count=20_000):
    x = 1.4 * draw_normal(draw_count, 2) + 0.4 + 1e4 * 0.99 ** np.arange(draw_count)[:, None]
    return x.astype(np.float32)


class TracedResult(NamedTuple):
    coreset_weights: np.ndarray
    debiased_weights: np.ndarray
    failure_messages: list[str]


@pytest.fixture(scope="module")
def thin_under_jit():
    """`thin` with scores as one program, which takes so long to compile that the tests share it."""
    messages = []

    @jax.jit
    def run_compiled(x, scores):
        debiased_samples = []

        def record_sample(sample):
            debiased_samples.append(debias_sample(sample))
            return debiased_samples[-1]

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("jax_kt._thin.debias_sample", record_sample)
            coreset = thin_without_raising(x, scores)
        (sample,) = debiased_samples
        messages[:] = [message for _, message in sample.deferred_checks]
        failure_mask = [has_failed for has_failed, _ in sample.deferred_checks]
        return coreset.weights, sample.weights, failure_mask

    def thin_sample(x, scores):
        outputs = run_compiled(x.astype(np.float32), scores.astype(np.float32))
        coreset_weights, debiased_weights, failure_mask = jax.device_get(outputs)
        failure_messages = list(itertools.compress(messages, failure_mask))
        return TracedResult(coreset_weights, debiased_weights, failure_messages)

    return thin_sample


def thin_without_raising(x, scores):
    method = kt.StandardThinning()
    return kt.thin(jax.random.key(0), x, 10, method=method, scores=scores, throw=False)


@pytest.mark.slow
def test_traced_sample_is_debiased_and_defers_its_checks(thin_under_jit):
    def find_first_failure(x, scores):
        return thin_under_jit(x, scores).failure_messages[0]

    x = make_long_biased_sample()
    result = thin_under_jit(x, -x)
    assert_standard_normal(x, result.debiased_weights, 0.01)
    assert not result.failure_messages
    z = draw_normal(20_000, 2)
    assert "hard edge" in find_first_failure(np.sort(z, axis=1), -np.sort(z, axis=1))
    assert "noisy" in find_first_failure(z + 0.5, -z - 0.5 + 5 * draw_normal(20_000, 2, seed=1))
    assert "converge" in find_first_failure(0.3 * z, -0.3 * z)


@pytest.mark.slow
def test_thin_under_jit_marks_boundary_with_nan_weights(thin_under_jit):
    z = draw_normal(20_000, 2)
    assert np.isfinite(thin_under_jit(z, -z).coreset_weights).all()
    assert np.isnan(thin_under_jit(abs(z), -abs(z)).coreset_weights).all()
    # A short sample is fitted whole, without a subset or refits.
    compute_weights = jax.jit(lambda x: thin_without_raising(x, -x).weights)
    assert np.isfinite(compute_weights(z[:500])).all()
    assert np.isnan(compute_weights(abs(z[:500]))).all()


def test_file_is_debiased_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_kt._input.table.BLOCK", 2**13)
    x = make_long_biased_sample()
    np.save(tmp_path / "x.npy", np.stack([x, -x]))
    assert_standard_normal(x, compute_probabilities(*np.load(tmp_path / "x.npy", "r")), 0.01)


@pytest.mark.slow
def test_shards_are_debiased():
    x = make_long_biased_sample(DEBIASED_DRAW_COUNT)
    assert_standard_normal(x, compute_probabilities(shard_array(x), shard_array(-x)), 0.01)


def test_host_sample_is_debiased_without_compiling(no_compilation):
    x = make_long_biased_sample()
    with no_compilation():
        assert_standard_normal(x, compute_probabilities(x, -x), 0.01)


def test_factorised_features_match_their_matrix_and_have_mean_zero():
    x = draw_normal(20_000, 3).T
    probabilities = np.full(20_000, 1 / 20_000)
    draws = ScoredDraws(x, -x, probabilities)
    feature_map = fit_feature_map(
        draws, probabilities, scale=np.ones(3), varying=np.ones(3), radial_field_count=12
    )
    features = compute_features(feature_map, draws)
    matrix = features.build_matrix()
    coefficients = draw_normal(len(matrix), 1)[:, 0]
    np.testing.assert_allclose(
        features.combine_rows(coefficients), coefficients @ matrix, atol=1e-9
    )
    means = features.sum_weighted(probabilities)
    np.testing.assert_allclose(means, matrix @ probabilities, atol=1e-9)
    # The burn-in indicator is zero for exact draws, and so has no standard error.
    assert not matrix[BURN_IN_INDEX].any()
    stein_rows = np.delete(matrix, [0, BURN_IN_INDEX], axis=0)
    assert (abs(stein_rows @ probabilities) < 4 * stein_rows.std(axis=1) / np.sqrt(20_000)).all()


def test_wide_exact_sample_with_few_draws_is_accepted():
    z = draw_normal(100, 200)
    root = np.linalg.cholesky(np.where(np.eye(200), 1, 0.99))
    for x, scores in [(z @ root.T, -z @ np.linalg.inv(root)), (z[:60, :100], -z[:60, :100])]:
        probabilities = compute_probabilities(x, scores)
        assert 1 / (probabilities @ probabilities) > 0.75 * len(x)
