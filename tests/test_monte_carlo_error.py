"""A sample's own Monte Carlo error, against theory, ArviZ and simulation."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from sampling import draw_chain, draw_ensemble, draw_nested_run, draw_resampled

from jax_kt._statistics.autocorrelation import compute_lagged_products
from jax_kt._statistics.monte_carlo_error import analyse_draws, estimate_variance_of_mean


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def analyse_sample(draws, weights=None, sample_shape=()):
    weights = np.ones(len(draws)) if weights is None else weights
    return analyse_draws([draws], weights / weights.sum(), sample_shape)


def estimate_variance(draws, weights=None, sample_shape=()):
    return estimate_variance_of_mean(draws, analyse_sample(draws, weights, sample_shape))


def assert_intervals_cover_zero(samples):
    """Check 95% intervals for the mean of each (draws, weights), and that they are not too wide."""
    squared_means = np.array([np.average(draws, 0, weights) ** 2 for draws, weights in samples])
    variances = np.array([estimate_variance(draws, weights) for draws, weights in samples])
    assert np.mean(squared_means < 1.96**2 * variances) > 0.92
    assert variances.mean() < 1.35 * squared_means.mean()


@pytest.mark.parametrize("xp", [np, jnp])
def test_lagged_products_match_definition(xp, generator):
    series = generator.normal(size=(8, 2))
    expected = [(series[: 8 - lag] * series[lag:]).sum(axis=0) for lag in range(8)]
    np.testing.assert_allclose(compute_lagged_products(xp.asarray(series)), expected, atol=1e-5)


@pytest.mark.parametrize("correlation", [0, 0.9, -0.3])
@pytest.mark.parametrize("shape", [(800,), (4, 1000), (1000, 4)])
def test_variance_matches_ar1_theory(correlation, shape, generator):
    chains = draw_chain(generator, correlation, (max(shape), *sorted(shape)[:-1], 200))
    draws = (chains.swapaxes(0, 1) if shape[0] == 4 else chains).reshape(-1, 200)
    actual = estimate_variance(draws, sample_shape=shape if shape[1:] else ()).mean()
    assert 0.9 < actual * len(draws) * (1 - correlation) / (1 + correlation) < 1.25


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9, -0.3])
def test_effective_size_matches_arviz_in_each_layout(correlation, generator):
    steps = draw_chain(generator, correlation, (1000, 4, 20))
    chains = steps.swapaxes(0, 1)
    expected = [float(az.ess(chains[..., index], method="mean")) for index in range(20)]
    layouts = [(chains, (4, 1000)), (steps, (1000, 4)), (chains, ())]
    if correlation >= 0:
        layouts.append((steps, ()))
    for layout, sample_shape in layouts:
        draws = layout.reshape(-1, 20)
        ratios = draws.var(axis=0) / estimate_variance(draws, None, sample_shape) / expected
        assert np.median(abs(ratios - 1)) < 0.05


@pytest.mark.parametrize("walker_count", [6, 32, 100])
def test_variance_matches_theory_for_interleaved_walkers(walker_count, generator):
    # The last step is incomplete.
    draws = draw_chain(generator, 0.8, (200, walker_count, 200)).reshape(-1, 200)[:-1]
    assert analyse_sample(draws).interleaved_chain_count == walker_count
    assert 0.8 < estimate_variance(draws).mean() * len(draws) / 9 < 1.25


def test_interleaving_is_detected_from_one_slow_coordinate(generator):
    draws = generator.normal(size=(200, 10, 12))
    draws[..., 7] = draw_chain(generator, 0.8, (200, 10))
    assert analyse_sample(draws.reshape(-1, 12)).interleaved_chain_count == 10


def test_variance_includes_correlation_between_chains(generator):
    common = draw_chain(generator, 0.5, (500, 1, 100))
    draws = (common + 2 * draw_chain(generator, 0.5, (500, 20, 100))).reshape(-1, 100)
    actual = estimate_variance(draws, sample_shape=(500, 20)).mean()
    assert actual == pytest.approx(3 * (1 + 4 / 20) / 500, rel=0.15)


def test_variance_matches_theory_for_weighted_draws(generator):
    weights = generator.lognormal(sigma=2, size=400)
    actual = estimate_variance(generator.normal(size=(400, 2000)), weights).mean()
    assert 0.85 < actual * weights.sum() ** 2 / (weights @ weights) < 1.15


@pytest.mark.parametrize("shape", [(100, 200, 16, 5), (100, 30, 100, 5)])
def test_intervals_cover_for_flattened_walkers(shape, generator):
    ensembles = draw_ensemble(generator, shape)
    assert_intervals_cover_zero([(ensemble.reshape(-1, 5), None) for ensemble in ensembles])


@pytest.mark.parametrize("distinct_count", [100, 2000])
def test_intervals_cover_for_resampled_rows(distinct_count, generator):
    samples = [(draw_resampled(generator, distinct_count, (1000, 5)), None) for _ in range(150)]
    assert_intervals_cover_zero(samples)


def test_intervals_cover_for_nested_sampling(generator):
    assert_intervals_cover_zero([draw_nested_run(generator, 50, (1200, 5)) for _ in range(150)])


def test_rejected_moves_are_not_counted_twice(generator):
    indices = [np.cumsum(generator.random(1000) < 0.2) for _ in range(150)]
    assert_intervals_cover_zero([(generator.normal(size=(1000, 5))[row], None) for row in indices])


RESAMPLED_TRANSFORMS = {
    "plain": lambda draws: draws,
    "one column": lambda draws: draws[:, :1],
    "rounded": lambda draws: draws.round(2),
    "large float32": lambda draws: (1e10 * draws).astype(np.float32),
    "with an indicator": lambda draws: np.c_[draws[:, 0] > 0, draws[:, 1]],
}


@pytest.mark.parametrize("name", RESAMPLED_TRANSFORMS)
def test_copies_count_as_one_draw(name, generator):
    draws = RESAMPLED_TRANSFORMS[name](draw_resampled(generator, 400, (2000, 3)))
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    assert analyse_sample(draws).compute_max_effective_size() == pytest.approx(
        2000**2 / (counts @ counts)
    )


DISCRETE_TRANSFORMS = {
    "binary": lambda draws: 1.0 * (draws > 0),
    "one decimal": lambda draws: draws[:, :2].round(1),
    "three decimals": lambda draws: draws[:, :1].round(3),
    "heavy-tailed counts": lambda draws: np.exp(2 * draws[:, :1]).round(),
    "functions of a count": lambda draws: np.exp((5 * draws[:, :1]).round() * [[0.1, 0.2, -0.3]]),
    "point mass": lambda draws: draws * (draws[:, :1] > 0),
    "censored": lambda draws: draws.clip(-0.3, 0.3),
    "constant": lambda draws: np.ones_like(draws),
}


@pytest.mark.parametrize("name", DISCRETE_TRANSFORMS)
def test_repeats_of_discrete_draws_are_independent(name, generator):
    draws = DISCRETE_TRANSFORMS[name](generator.normal(size=(2000, 4)))
    assert analyse_sample(draws).compute_max_effective_size() == pytest.approx(2000)


@pytest.mark.parametrize("shape", [(1000, 1), (2000, 3), (3000, 10), (40_000, 2)])
def test_nested_sampling_order_is_not_autocorrelation(shape, generator):
    draws, weights = draw_nested_run(generator, shape[0] // (10 + 3 * shape[1]), shape)
    jittered_weights = weights * generator.exponential(size=len(weights))
    assert analyse_sample(draws, weights).is_sorted
    assert analyse_sample(draws[::-1], weights[::-1]).is_sorted
    assert analyse_sample(draws, jittered_weights).is_sorted


CHAIN_WEIGHTS = {
    "warm-up mask": 1.0 * (np.arange(3000) > 2000),
    "small warm-up weights": 1e-9 + (np.arange(3000) > 500),
    "decay": np.exp(-np.arange(3000) / 600),
}


@pytest.mark.parametrize("name", CHAIN_WEIGHTS)
@pytest.mark.parametrize("walker_count", [1, 10])
def test_weighted_chain_keeps_its_autocorrelation(name, walker_count, generator):
    weights = CHAIN_WEIGHTS[name]
    draws = draw_chain(generator, 0.8, (3000 // walker_count, walker_count, 50)).reshape(3000, 50)
    expected = 9 * (weights @ weights) / weights.sum() ** 2
    assert estimate_variance(draws, weights).mean() == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("draw_count", [1, 2, 3])
def test_tiny_samples_have_finite_variance(draw_count, generator):
    assert np.isfinite(estimate_variance(generator.normal(size=(draw_count, 2)))).all()
