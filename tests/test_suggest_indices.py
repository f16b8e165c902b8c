"""Choosing further runs from the runs so far."""

import jax
import numpy as np
import pytest

import jax_kt as kt
from jax_kt._estimate.design import Posterior

pytestmark = pytest.mark.usefixtures("no_shape_checks")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(10_000, 2))
FIRST_RUNS = np.arange(24)
PAIR = {"up": X[:, 0] + 0.2 * np.sin(X[:, 1]), "right": X[:, 1] + 0.2 * np.sin(X[:, 0])}


def compute_four_branches(x):
    """Positive in four separate regions, which hold 0.4% of a standard normal."""
    difference = x[:, 0] - x[:, 1]
    curved = abs(x.sum(axis=1)) / 2**0.5 - 3 - 0.1 * difference**2
    return np.maximum(curved, abs(difference) - 6 / 2**0.5)


def run_batches(values, batch_count, batch_size, weights=None, **objective):
    indices = FIRST_RUNS
    for batch in range(batch_count + 1):
        result = kt.estimate(X, None, values[indices], indices, weights=weights)
        if batch == batch_count:
            return result, indices
        suggested = result.suggest_indices(jax.random.key(batch), batch_size, **objective)
        indices = np.concatenate([indices, suggested])


@pytest.fixture(scope="module")
def result():
    return kt.estimate(X, None, {name: v[FIRST_RUNS] for name, v in PAIR.items()}, FIRST_RUNS)


def test_batches_find_separate_failure_regions():
    values = compute_four_branches(X)
    result, indices = run_batches(values, 5, 16, exceeds=0)
    assert result.exceeds(0).value == pytest.approx(np.mean(values > 0), rel=0.03)
    assert len(np.unique(indices)) == 104


def test_batches_resolve_weighted_quantile():
    values = np.maximum(X[:, 0], X[:, 1] ** 2 / 3)
    weights = np.exp(0.5 * X[:, 1]) * (X[:, 0] < 3)
    result, indices = run_batches(values, 3, 12, weights, quantile=0.99)
    expected = np.quantile(values, 0.99, method="inverted_cdf", weights=weights)
    assert result.quantile(0.99).value == pytest.approx(expected, abs=0.02)
    assert weights[indices[len(FIRST_RUNS) :]].all()


def test_batches_for_mean_beat_random_draws():
    values = np.exp(X[:, 0] / 2) * np.cos(X[:, 1])
    mean = run_batches(values, 2, 12)[0].mean
    assert abs(mean.value - values.mean()) < 3 * mean.error
    assert mean.error < kt.estimate(X, None, values[:48], np.arange(48)).mean.error / 2


def test_batches_for_mean_find_jump_after_exactly_linear_runs():
    is_raised = X[:, 0] - X[:, 1] > 3
    assert not is_raised[FIRST_RUNS].any()
    _, indices = run_batches(X.sum(axis=1) + 2 * is_raised, 1, 20)
    assert is_raised[indices].any()


def test_output_selects_which_threshold_counts():
    # With more runs, no draw's side of the threshold would still be in doubt.
    runs = FIRST_RUNS[:16]
    result = kt.estimate(X, None, {name: values[runs] for name, values in PAIR.items()}, runs)
    for name in PAIR:
        indices = result.suggest_indices(KEY, 6, exceeds={name: 2.0}, output=name)
        # A threshold that is nearly resolved leaves part of the batch to explore. By chance, 1%
        # of the draws lie this close.
        counts = {other: np.sum(abs(PAIR[other][indices] - 2) < 0.1) for other in PAIR}
        assert counts[name] >= 2
        assert counts[name] > sum(counts.values()) - counts[name]
    indices = result.suggest_indices(KEY, 12, exceeds=2.0)
    assert all(np.sum(abs(values[indices] - 2) < 0.3) >= 3 for values in PAIR.values())


def test_suggestions_are_stateless_and_respect_exclude(result):
    first = result.suggest_indices(KEY, 10, quantile=[0.05, 0.95])
    np.testing.assert_array_equal(first, result.suggest_indices(KEY, 10, quantile=[0.05, 0.95]))
    second = result.suggest_indices(KEY, 10, quantile=[0.05, 0.95], exclude=first)
    assert len({*first, *second, *FIRST_RUNS}) == 44


@pytest.mark.parametrize("objective", [{}, {"exceeds": 0.5}, {"quantile": 0.9}])
@pytest.mark.parametrize("is_constant", [False, True])
def test_repeated_rows_are_suggested_once(objective, is_constant):
    x = np.tile(X[:30], (4, 1))
    result = kt.estimate(x, None, x[:10, 0] * (not is_constant), np.arange(10))
    indices = result.suggest_indices(KEY, 19, exclude=[10], **objective)
    assert sorted(indices % 30) == list(range(11, 30))
    with pytest.raises(ValueError, match="count=20 exceeds the 19 distinct draws"):
        result.suggest_indices(KEY, 20, exclude=[10], **objective)


def test_conditioning_does_not_amplify_rounding_errors():
    noise = np.random.default_rng(1).normal(size=(40, 40)) / 10
    posterior = Posterior(1 + noise + noise.T, noise_variances=np.zeros(40))
    for index in range(30):
        posterior.condition_on_pick(index)
    assert abs(posterior.covariance).max() < 4


def test_unseen_event_is_sought_among_outlying_draws():
    result = kt.estimate(X, None, np.zeros(24, bool), FIRST_RUNS)
    indices = result.suggest_indices(KEY, 12, exceeds=0.5)
    assert np.median(np.linalg.norm(X[indices], axis=1)) > 2.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count must be at least 1"),
        ({"output": "down"}, "output='down' is not among"),
        ({"exclude": [-1]}, "exclude holds -1"),
        ({"quantile": 99}, "quantile must be a number strictly between"),
        ({"exceeds": {"up": 1}}, "exceeds must be a number"),
    ],
)
def test_invalid_arguments_are_explained(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.suggest_indices(**{"key": KEY, "count": 5} | options)


def test_invalid_key_is_explained(result):
    with pytest.raises(TypeError, match="PRNG key"):
        result.suggest_indices(0, 5)
