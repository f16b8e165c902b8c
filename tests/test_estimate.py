"""The statistics of `estimate`. Coresets are built by hand, so that nothing compiles."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.signal import lfilter
from scipy.special import ndtr

import jax_kt as kt
from jax_kt._estimate import (
    kernel,
    likelihood,
    model,
    nodes,
    quadrature,
    strata,
    surrogate,
    threads,
)

pytestmark = pytest.mark.usefixtures("no_shape_checks")

DRAW_COUNT = 3000
RUN_COUNT = 80
X = np.random.default_rng(0).normal(size=(DRAW_COUNT, 4))
PROJECTION = X @ [0.5, -0.5, 0.5, 0.5]
SMOOTH = np.tanh(PROJECTION + 0.5)
RUNS = np.arange(RUN_COUNT)


def make_coreset(indices, draw_count=DRAW_COUNT, **fields):
    weights = np.full(len(indices), 1 / len(indices))
    return kt.Coreset(indices, weights, kt.Gaussian(), draw_count, **fields)


def estimate_at(values, indices=RUNS, samples=X, **options):
    return kt.estimate(samples, None, values[indices], indices, **options)


def assert_accurate(actual, expected, tolerance):
    """The estimate is close, and its error bar is neither too narrow nor wider than `tolerance`."""
    assert np.all(abs(actual.value - expected) <= np.minimum(tolerance, 3.5 * actual.error + 1e-9))
    assert np.all(actual.error <= tolerance)


@pytest.fixture(scope="module")
def result():
    return estimate_at(SMOOTH)


def test_smooth_output_is_far_more_accurate_than_independent_draws(result):
    assert_accurate(result.mean, SMOOTH.mean(), SMOOTH.std() / RUN_COUNT**0.5 / 15)
    assert_accurate(result.sd, SMOOTH.std(), 0.005)
    assert_accurate(result.exceeds(0.3), np.mean(SMOOTH > 0.3), 0.002)
    assert_accurate(result.quantile(0.1), np.quantile(SMOOTH, 0.1, method="inverted_cdf"), 0.005)
    assert result.r_squared > 0.999 and "surrogate R²" in repr(result)


def test_total_error_adds_monte_carlo_error(result):
    assert result.mean.total_error == pytest.approx(SMOOTH.std() / DRAW_COUNT**0.5, rel=0.2)
    lower, upper = result.mean.interval(0.9)
    assert (upper - lower) / 2 == pytest.approx(1.645 * result.mean.total_error, rel=0.01)
    assert result.exceeds(np.inf).value == 0 == result.exceeds(5.0).interval()[0]


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("scale_count", [1, 4])
def test_loss_gradient_matches_finite_differences(order, scale_count):
    inputs = kernel.make_inputs(X[:20])
    latent = X[20:40, :2]
    template = kernel.SurrogateKernel(np.ones(scale_count), np.ones((4, 2)), 1, 1, 1, order)

    def evaluate_loss(parameters):
        candidate = likelihood.unpack_parameters(parameters, template)
        return likelihood.evaluate_loss(candidate, inputs, latent)

    parameters = np.random.default_rng(1).normal(size=11 + scale_count) / 3 - 0.3
    expected = approx_fprime(parameters, lambda each: evaluate_loss(each).loss, 1e-6)
    actual = likelihood.differentiate_loss(evaluate_loss(parameters), inputs, latent)
    np.testing.assert_allclose(actual.gradient, expected, atol=1e-3)
    assert np.linalg.eigvalsh(actual.curvature).min() > 0


@pytest.mark.parametrize("order", [1, 2, 4])
def test_kernel_gradients_match_finite_differences(order):
    candidate = kernel.SurrogateKernel(abs(X[0]), X[1:5, :2], 0.3, 0.2, 0.0, order)
    centres = kernel.make_inputs(X[:20])
    coefficients = X[20:40, :2]

    def predict_values(point):
        return candidate.multiply_gram(kernel.make_inputs(point[None]), centres, coefficients)[0]

    actual = candidate.compute_gradients(X[50:51], centres, coefficients)[:, 0]
    np.testing.assert_allclose(actual, approx_fprime(X[50], predict_values, 1e-6), atol=1e-4)


def test_strata_give_heavy_draws_their_own_weight():
    weights = np.random.default_rng(2).exponential(size=DRAW_COUNT) * (X[:, 0] < 1)
    weights[0] = weights.sum()
    weights /= weights.sum()
    keys = (1000 * (PROJECTION + 10)).astype(np.uint16)
    subset = strata.sort_draws(keys, weights).select_nodes(weights, 500)
    assert subset.weights.sum() == pytest.approx(1) and subset.draw_weights.all()
    assert subset.weights[subset.indices == 0] == pytest.approx(0.5, abs=0.005)
    assert subset.weights @ SMOOTH[subset.indices] == pytest.approx(weights @ SMOOTH, abs=1e-3)


def test_few_nodes_integrate_function_of_two_directions(monkeypatch):
    x = np.random.default_rng(2).normal(size=(50_000, 4))
    values = np.sin(x[:, 0] + x[:, 1]) + np.tanh(x[:, 2] - x[:, 3])
    expected = estimate_at(values, samples=x).mean.value
    monkeypatch.setattr(quadrature, "_EVALUATION_BUDGET", 1)
    monkeypatch.setattr(quadrature, "_MIN_EVALUATIONS", 1)
    # A few thousand independent nodes would have an error of about 0.02.
    assert 0 < abs(estimate_at(values, samples=x).mean.value - expected) < 0.002


def test_factorise_gram_adds_jitter_and_then_raises():
    singular = np.ones((3, 3)) - 1e-10 * np.eye(3)
    factor = kernel.factorise_gram(singular, 0.0)
    np.testing.assert_allclose(factor @ factor.T, singular, atol=1e-6)
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        kernel.factorise_gram(np.array([[1.0, 2.0], [2.0, 1.0]]), 0.0)


def test_select_nodes_keeps_tail_weights():
    generator = np.random.default_rng(2)
    scores = generator.normal(size=(2, 200_000))
    weights = generator.exponential(size=200_000)
    subset = nodes.select_nodes(weights, 4000, list(scores))
    for threshold in (-3.3, 0, 3, 3.5):
        actual = subset.weights @ (scores[0, subset.indices] > threshold)
        assert actual == pytest.approx(weights @ (scores[0] > threshold), rel=0.03)


@pytest.mark.parametrize("kind", ["direction", "coordinates"])
def test_structure_is_found_among_thirty_coordinates(kind):
    x = np.random.default_rng(1).normal(size=(DRAW_COUNT, 30))
    values = np.tanh(x.sum(axis=1) / 30**0.5)
    if kind == "coordinates":
        values = np.sin(x[:, 3]) * np.tanh(x[:, 7])
    mean = estimate_at(values, np.arange(150), x).mean
    assert_accurate(mean, values.mean(), values.std() / 150**0.5 / 3)


def test_directions_are_found_although_fewer_of_them_gain_nothing():
    x = np.random.default_rng(1).normal(size=(DRAW_COUNT, 8))
    values = np.max(x.reshape(-1, 4, 2).sum(axis=2), axis=1)
    errors = [
        np.std(estimate_at(values, start + np.arange(100), x).predict_values().value - values)
        for start in (0, 100, 200)
    ]
    # Without directions, the error is 0.4 times the output's sd.
    assert np.median(errors) < 0.25 * values.std()


def test_probabilities_follow_runs_where_surrogate_blurs_jump():
    x = np.random.default_rng(1).normal(size=(DRAW_COUNT, 60))
    values = (x.sum(axis=1) > 4) + 0.1 * x[:, 0]
    thresholds = [-0.25, 0.25, 0.75, 1.25]
    expected = np.mean(values[:, None] > thresholds, axis=0)
    indices = np.argsort(x.sum(axis=1))[12::25]
    probabilities = kt.estimate(x, make_coreset(indices), values[indices]).exceeds(thresholds)
    assert_accurate(probabilities, expected, 0.04)


def test_uncertain_extrapolation_gives_way_to_coreset_mean():
    values = np.maximum(np.exp(X[:, :1] / 2 + X[:, 1:2] * np.linspace(-0.5, 0.5, 8)) - 2.2, 0)
    result = kt.estimate(X, make_coreset(RUNS), values[RUNS])
    shifts = result.mean.value - values[RUNS].mean(axis=0)
    assert np.all(abs(shifts) < 2 * values[RUNS].std(axis=0) / RUN_COUNT**0.5)
    assert_accurate(result.mean, values.mean(axis=0), 0.2)


def test_noise_gives_plain_average_and_its_standard_error():
    noise = np.random.default_rng(2).normal(size=(RUN_COUNT, 8))
    mean = kt.estimate(X, make_coreset(RUNS), noise).mean
    assert np.sqrt(np.mean((mean.value - noise.mean(axis=0)) ** 2)) < 0.25 / RUN_COUNT**0.5
    assert mean.error.mean() == pytest.approx(RUN_COUNT**-0.5, rel=0.2)


@pytest.mark.slow
def test_error_bars_cover_rough_outputs():
    generator = np.random.default_rng(3)
    heavy_tailed = PROJECTION + generator.standard_t(3, DRAW_COUNT)
    values = np.c_[abs(PROJECTION), (PROJECTION > 0.5) + 0.3 * X[:, 0], heavy_tailed]
    expected = [values.mean(axis=0), np.quantile(values, 0.9, axis=0), np.mean(values > 0.4, 0)]
    scores = []
    for _ in range(12):
        result = estimate_at(values, generator.choice(DRAW_COUNT, 40, replace=False))
        estimates = [result.mean, result.quantile(0.9), result.exceeds(0.4)]
        scores += [abs(a.value - e) / a.error for a, e in zip(estimates, expected, strict=True)]
    assert np.mean(np.array(scores) < 1.96) >= 0.92
    assert np.sqrt(np.mean(np.square(scores))) > 1 / 2


@pytest.mark.slow
def test_intervals_cover_mean_of_pareto_noise():
    generator = np.random.default_rng(15)
    is_covered = []
    for _ in range(10):
        values = X[:, :1] + 3 * generator.pareto(3, (DRAW_COUNT, 10))
        lower, upper = estimate_at(values, np.arange(100), X[:, :2]).mean.interval()
        is_covered.append((lower <= values.mean(axis=0)) & (values.mean(axis=0) <= upper))
    assert np.mean(is_covered) >= 0.92


def test_intervals_cover_rare_event():
    is_event = PROJECTION > 2
    is_covered = []
    for start in range(0, 1000, 50):
        lower, upper = estimate_at(1.0 * is_event, start + np.arange(50)).mean.interval()
        is_covered.append(0 <= lower <= is_event.mean() <= upper < 0.3)
    assert np.mean(is_covered) >= 0.9


def test_error_bar_of_event_covers_error_of_coreset_frequency():
    x = np.random.default_rng(3).normal(size=(DRAW_COUNT, 10))
    # Mirrored pairs match the means, as a coreset does, but not the frequency of a half-space.
    x = np.stack([x, -x], axis=1).reshape(-1, 10)
    events = x @ np.linalg.qr(x[200:220].T)[0] > 0.7
    mean = kt.estimate(x, make_coreset(RUNS, len(x)), events[RUNS]).mean
    scores = (mean.value - events.mean(axis=0)) / mean.error
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.2


def test_known_exceedances_are_exact_and_agree_with_quantiles():
    values = X.sum(axis=1) + 2 * abs(X).sum(axis=1)
    result = estimate_at(values, np.union1d(RUNS, np.argsort(-values)[:30]))
    threshold = np.quantile(values, 0.998)
    assert 6 / DRAW_COUNT <= result.exceeds(threshold).value + 1e-12 < 6.3 / DRAW_COUNT
    assert result.quantile(0.9985).value == np.quantile(values, 0.9985, method="inverted_cdf")
    assert_accurate(result.mean, values.mean(), 0.05)

    probabilities = np.array([0.01, 0.3, 0.9, 0.998])
    survival = result.exceeds(result.quantile(probabilities).value).value
    np.testing.assert_allclose(survival, 1 - probabilities, atol=1.01 / DRAW_COUNT)
    assert np.all(np.diff(result.exceeds(np.linspace(-2, 25, 40)).value) <= 1e-12)


@pytest.mark.parametrize("is_coreset", [False, True])
def test_quantiles_agree_with_probabilities_of_rough_outputs(is_coreset):
    noise = np.random.default_rng(17).standard_t(3, DRAW_COUNT)
    values = np.c_[np.sign(PROJECTION) + noise / 10, np.maximum(PROJECTION + noise, 0), noise]
    coreset = make_coreset(RUNS) if is_coreset else None
    result = kt.estimate(X, coreset, values[RUNS], RUNS)
    survival = result.exceeds(np.linspace(-5, 5, 50)).value
    assert np.all(np.diff(survival, axis=0) <= 1e-12)
    survival = result.exceeds(result.quantile([0.7, 0.99]).value).value
    np.testing.assert_allclose(survival.T, [[0.3, 0.01]] * 3, atol=1.01 / DRAW_COUNT)


def test_positive_output_gets_narrow_asymmetric_intervals():
    values = np.exp(2 * X[:, 0])
    quantiles = estimate_at(values).quantile([0.01, 0.995])
    expected = np.quantile(values, [0.01, 0.995], method="inverted_cdf")
    np.testing.assert_allclose(quantiles.value, expected, rtol=0.02)
    lower, upper = quantiles.interval()
    assert np.all((expected / 2 < lower) & (lower < expected) & (upper < 3 * expected))
    assert np.all(quantiles.interval(0.5)[1] < upper)


def test_convex_output_of_many_correlated_inputs():
    generator = np.random.default_rng(4)
    x = generator.normal(size=(1000, 1)) + 0.3 * generator.normal(size=(1000, 100))
    values = np.exp(x.mean(axis=1))
    assert_accurate(estimate_at(values, np.arange(50), x).mean, values.mean(), 0.05)


def test_power_law_of_lognormal_inputs():
    values = np.exp(X[:, 0]) ** 2 / np.exp(X[:, 1])
    mean = estimate_at(values, np.arange(30), np.exp(X)).mean
    assert mean.value == pytest.approx(values.mean(), rel=0.01)


def test_quantile_beyond_noisy_runs_is_unbounded():
    noise = np.random.default_rng(5).normal(size=DRAW_COUNT)
    quantiles = estimate_at(noise, np.arange(40)).quantile([0.0005, 0.5, 0.9995])
    lower, upper = quantiles.interval()
    assert (lower[0], upper[2]) == (-np.inf, np.inf)
    assert np.isfinite([lower[1:], upper[:2]]).all() and np.isfinite(quantiles.value).all()
    assert "do not bound" in " ".join(repr(quantiles).split())


def test_constant_and_discrete_outputs():
    counts = np.floor(PROJECTION + 0.5)
    values = {
        "fixed": np.full(DRAW_COUNT, 0.1),
        "event": PROJECTION > 1,
        "never": np.zeros(DRAW_COUNT),
        "count": counts,
        "loss": np.maximum(PROJECTION - 0.5, 0),
    }
    result = kt.estimate(X, make_coreset(RUNS), {name: v[RUNS] for name, v in values.items()})
    assert (result.mean.value["fixed"], result.mean.total_error["fixed"]) == (0.1, 0)
    assert result.mean.value["event"] == pytest.approx(np.mean(PROJECTION > 1), abs=0.05)
    assert result.mean.interval()[1]["never"] == pytest.approx(3 / RUN_COUNT, rel=0.1)
    assert result.exceeds(0.5).interval()[1]["fixed"] == pytest.approx(3 / RUN_COUNT, rel=0.1)
    assert result.quantile(0.999).interval()[1]["fixed"] == np.inf
    assert result.quantile(0.5).value == dict.fromkeys(values, 0) | {"fixed": 0.1}
    assert result.quantile(0.88).value["count"] == 1
    above = result.exceeds(0).value
    assert (above["fixed"], above["event"]) == (1, result.mean.value["event"])
    assert above["count"] == pytest.approx(np.mean(counts > 0), abs=0.05)
    assert above["loss"] == pytest.approx(np.mean(values["loss"] > 0), abs=0.08)
    assert result.sd.value["event"] == pytest.approx(values["event"].std(), abs=0.05)


def test_running_every_draw_leaves_only_monte_carlo_error():
    noise = np.random.default_rng(4).normal(size=60)
    weights = np.exp(X[:60, 0])
    result = estimate_at(noise, np.arange(60), X[:60], weights=weights)
    assert result.mean.value == pytest.approx(np.average(noise, weights=weights))
    assert result.exceeds(0).value == pytest.approx(np.average(noise > 0, weights=weights))
    median = result.quantile(0.5)
    assert median.value == np.quantile(noise, 0.5, method="inverted_cdf", weights=weights)
    assert max(result.mean.error, median.error) < 1e-6 < 0.1 < result.mean.total_error


def test_three_runs_give_wide_intervals():
    result = estimate_at(SMOOTH, np.arange(3))
    for actual, expected in [
        (result.mean, SMOOTH.mean()),
        (result.quantile(0.5), np.median(SMOOTH)),
    ]:
        lower, upper = actual.interval()
        assert lower < expected < upper


def test_units_and_order_do_not_matter(result):
    x = X * [1e-6, 1, 1e6, 1] + 1e3 * np.eye(4)[1]
    scaled = estimate_at(1e200 * SMOOTH, np.random.default_rng(5).permutation(RUN_COUNT), x)
    assert scaled.mean.value / 1e200 == pytest.approx(result.mean.value, abs=result.mean.error / 3)
    assert scaled.mean.error / 1e200 == pytest.approx(result.mean.error, rel=0.3)


def test_runs_on_one_side_are_not_treated_as_representative():
    indices = RUNS[X[RUNS, 0] < 0.5]
    assert abs(SMOOTH[indices].mean() - SMOOTH.mean()) > 0.08
    result = estimate_at(SMOOTH, indices)
    assert_accurate(result.mean, SMOOTH.mean(), 0.01)
    assert_accurate(result.exceeds(0.3), np.mean(SMOOTH > 0.3), 0.01)


def test_repeated_draws_do_not_reduce_error():
    values = PROJECTION + np.random.default_rng(6).normal(size=DRAW_COUNT)
    once = estimate_at(values).mean
    twice = estimate_at(np.tile(values, 2), np.r_[RUNS, RUNS + DRAW_COUNT], np.r_[X, X]).mean
    assert twice.value == pytest.approx(once.value, abs=0.02)
    assert twice.error == pytest.approx(once.error, rel=0.1)


@pytest.mark.parametrize("selection", ["by weight", "without repeats", "regardless of weight"])
def test_weighted_sample(selection):
    weights = np.exp(0.7 * PROJECTION)
    weights[0] = weights.sum() / 4
    weights /= weights.sum()
    noise = np.random.default_rng(7).normal(size=DRAW_COUNT) + 3 * (np.arange(DRAW_COUNT) == 0)
    values = np.c_[SMOOTH, PROJECTION + noise]
    thinned = np.searchsorted(np.cumsum(weights), (np.arange(120) + 0.5) / 120)
    options = {"without repeats": np.unique(thinned), "regardless of weight": np.arange(120)}
    indices = options.get(selection, thinned)
    result = kt.estimate(X, make_coreset(thinned, input_weights=weights), values[indices], indices)
    assert_accurate(result.mean, weights @ values, [0.01, 0.4])
    assert_accurate(result.exceeds(0.5), weights @ (values > 0.5), [0.02, 0.1])


def test_coreset_may_have_zero_and_negative_weights():
    weights = np.r_[np.zeros(10), -0.01, np.full(RUN_COUNT - 11, 1.01 / (RUN_COUNT - 11))]
    coreset = replace(make_coreset(RUNS), weights=weights)
    values = np.c_[SMOOTH, np.random.default_rng(8).normal(size=DRAW_COUNT)]
    for indices in (RUNS, RUNS[10:]):
        mean = kt.estimate(X, coreset, values[indices], indices).mean
        assert mean.value[0] == pytest.approx(SMOOTH.mean(), abs=0.003)
        assert mean.value[1] == pytest.approx(weights @ values[RUNS, 1], abs=0.04)


def test_coreset_of_weighted_stream_needs_weights_again():
    weights = np.exp(0.5 * PROJECTION)
    coreset = make_coreset(RUNS, weights_dropped=np.array(True))
    with pytest.raises(ValueError, match="weighted stream"):
        kt.estimate(X, coreset, SMOOTH[RUNS])
    mean = kt.estimate(X, coreset, SMOOTH[RUNS], weights=weights).mean
    assert_accurate(mean, np.average(SMOOTH, weights=weights), 0.01)


def test_scores_make_density_the_target():
    biased = 1.2 * X + 0.3
    result = estimate_at(biased[:, 0], RUNS, biased, scores=-biased)
    assert result.mean.value == pytest.approx(0, abs=0.02)
    assert result.exceeds(1).value == pytest.approx(ndtr(-1), abs=0.02)

    weights = np.exp(np.sum(X**2 - biased**2, axis=1) / 2)
    coreset = make_coreset(RUNS, debiased_weights=weights / weights.max())
    mean = kt.estimate(biased, coreset, biased[RUNS, 0]).mean
    assert mean.value == pytest.approx(np.average(biased[:, 0], weights=weights), abs=1e-3)
    with pytest.raises(ValueError, match="need scores= too"):
        kt.estimate(biased, coreset, biased[RUNS, 0], weights=np.ones(DRAW_COUNT))


@pytest.mark.parametrize("evaluation_budget", [2**26, 1])
def test_long_chain_with_and_without_subsampling(evaluation_budget, monkeypatch):
    monkeypatch.setattr(quadrature, "_EVALUATION_BUDGET", evaluation_budget)
    noise = np.random.default_rng(9).normal(size=(100_000, 2))
    x = lfilter([0.19**0.5], [1, -0.9], noise, axis=0)
    values = np.c_[x[:, 0], np.cos(x[:, 1])]
    result = estimate_at(values, np.arange(60) * 1600, x)
    assert_accurate(result.mean, values.mean(axis=0), [1e-4, 0.02])
    assert result.mean.total_error[0] == pytest.approx((19 / len(x)) ** 0.5, rel=0.2)
    assert_accurate(result.quantile(0.9), np.quantile(values, 0.9, axis=0), 0.02)


@pytest.mark.slow
def test_total_error_covers_mean_of_short_chain():
    generator = np.random.default_rng(9)
    is_covered = []
    for _ in range(100):
        # These 600 draws are worth about 15 independent ones.
        x = lfilter([(1 - 0.95**2) ** 0.5], [1, -0.95], generator.normal(size=700))[100:, None]
        lower, upper = estimate_at(x[:, 0], np.arange(5) * 120, x).mean.interval()
        is_covered.append(lower < 0 < upper)
    assert np.mean(is_covered) >= 0.92


def test_many_outputs_share_kernels_but_not_noise(monkeypatch):
    monkeypatch.setattr(model, "_MAX_KERNELS", 3)
    monkeypatch.setattr(model, "_MAX_PREDICTIONS", 2 * DRAW_COUNT)
    values = np.tanh(PROJECTION[:, None] + np.linspace(-1, 1, 24))
    is_noisy = np.arange(24) % 3 == 1
    values[:, is_noisy] += np.random.default_rng(10).normal(size=(DRAW_COUNT, 8))
    result = estimate_at(values)
    assert_accurate(result.mean, values.mean(axis=0), np.where(is_noisy, 0.4, 0.015))
    assert_accurate(result.exceeds(0), np.mean(values > 0, axis=0), np.where(is_noisy, 0.2, 0.02))
    assert "4 more outputs" in " ".join(repr(result).split())


def test_runs_beyond_centre_limit_correct_surrogate(monkeypatch):
    monkeypatch.setattr(surrogate, "MAX_CENTRES", 40)
    values = SMOOTH + 0.3 * np.random.default_rng(11).normal(size=DRAW_COUNT)
    mean = estimate_at(values).mean
    assert_accurate(mean, values.mean(), 0.1)
    assert 1 < mean.error / (0.3 / RUN_COUNT**0.5) < 2.5


def test_constant_and_collinear_columns_are_harmless():
    x = np.c_[X, np.full(DRAW_COUNT, 0.1), X[:, 0] + X[:, 1]]
    assert_accurate(estimate_at(SMOOTH, RUNS, x).mean, SMOOTH.mean(), 0.005)


def test_sample_wider_than_dimension_limit():
    x = X[:500] @ np.random.default_rng(12).normal(size=(4, 300))
    assert_accurate(estimate_at(SMOOTH, RUNS, x).mean, SMOOTH[:500].mean(), 0.005)


def test_estimate_is_robust_to_outlier_draw():
    result = estimate_at(SMOOTH, RUNS, np.r_[X, np.full((1, 4), 1e30)])
    assert result.mean.value == pytest.approx(SMOOTH.mean(), abs=0.03)
    assert_accurate(result.exceeds(0.3), np.mean(np.r_[SMOOTH, 1] > 0.3), 0.004)


def test_equal_draws_with_different_values_count_as_noise():
    mean = estimate_at(PROJECTION, RUNS, np.ones((DRAW_COUNT, 1))).mean
    assert mean.value == pytest.approx(PROJECTION[RUNS].mean(), abs=0.01)
    assert mean.error == pytest.approx(PROJECTION[RUNS].std() / RUN_COUNT**0.5, rel=0.2)


def test_sample_of_few_distinct_draws_is_known_exactly():
    x = np.sign(X[:, :3])
    values = np.exp(x[:, 0]) + x[:, 1] * x[:, 2]
    result = estimate_at(values, RUNS, x)
    assert_accurate(result.mean, values.mean(), 1e-9)
    assert_accurate(result.exceeds(1.5), np.mean(values > 1.5), 1e-9)
    assert_accurate(result.quantile(0.6), np.quantile(values, 0.6), 1e-9)
    assert result.mean.total_error == pytest.approx(values.std() / DRAW_COUNT**0.5, rel=0.3)
    assert estimate_at(values + X[:, 3], RUNS, x).mean.error > 0.05


def test_copies_of_runs_are_known_unless_output_is_noisy():
    x = np.repeat(X[:300, :2], 10, axis=0)
    values = np.sin(x[:, 0]) + x[:, 1] ** 2
    indices = np.union1d(10 * RUNS, 10 * np.argsort(values[::10])[-10:])
    threshold = np.sort(values)[-31]
    assert_accurate(estimate_at(values, indices, x).exceeds(threshold), 30 / len(x), 1e-4)
    noisy = estimate_at(values + X[:, 3], indices, x)
    assert noisy.exceeds(threshold).error > 1e-3


def test_tail_of_length_beyond_all_runs_is_covered():
    x = np.random.default_rng(18).normal(size=(20_000, 12))
    values = np.linalg.norm(x, axis=1)
    threshold = np.quantile(values, 0.998)
    indices = np.flatnonzero(values < threshold)[:120]
    assert_accurate(estimate_at(values, indices, x).exceeds(threshold), 0.002, 0.0005)


def test_sensitivity_warns_of_inaccurate_surrogate(result):
    noisy = estimate_at(SMOOTH + np.random.default_rng(16).normal(size=DRAW_COUNT))
    assert "R²" in repr(noisy.compute_sensitivity())
    assert "R²" not in repr(result.compute_sensitivity())


def test_predict_values_is_exact_at_runs_and_covers_other_draws():
    values = SMOOTH + 0.1 * np.random.default_rng(13).normal(size=DRAW_COUNT)
    result = estimate_at(values)
    prediction = result.predict_values()
    np.testing.assert_array_equal(prediction.value[RUNS], values[RUNS])
    assert not prediction.error[RUNS].any()
    scores = (prediction.value - values)[RUN_COUNT:] / prediction.error[RUN_COUNT:]
    assert 0.6 < scores.std() < 1.1 and np.median(prediction.error) < 0.2
    np.testing.assert_allclose(result.predict_values([900, 3]).value, prediction.value[[900, 3]])


def test_compute_sensitivity_matches_ishigami_indices():
    x = np.random.default_rng(14).uniform(-np.pi, np.pi, (20_000, 3))
    values = np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2
    sensitivity = estimate_at(values, np.arange(200), x).compute_sensitivity()
    np.testing.assert_allclose(sensitivity.value, [0.3139, 0.4424, 0], atol=0.03)
    assert sensitivity["x[1]"] == sensitivity.value[1]
    assert repr(sensitivity).index("x[1]") < repr(sensitivity).index("x[0]")


def test_each_worker_limits_blas_threads(monkeypatch):
    thread_ids = set()
    limit_blas_threads = threads.limit_blas_threads

    def record_thread():
        thread_ids.add(threading.get_ident())
        return limit_blas_threads()

    monkeypatch.setattr(threads, "limit_blas_threads", record_thread)
    assert set(threads.map_in_threads(lambda _: threading.get_ident(), range(8))) < thread_ids
