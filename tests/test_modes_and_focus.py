"""Separate modes, degenerate values of focus=, and many coordinates, under default settings."""

import jax
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE_4D as X
from path_support import shard_array, use_smallest_chunks

import jax_kt as kt

pytestmark = pytest.mark.slow

KEYS = jax.random.split(jax.random.key(0), 3)
DRAW_COUNT = len(X)
SIZE = 200
# For each minor mode, its number of draws and its shift.
MODES = {
    "far": [(200, 50)],
    "near": [(215, 12)],
    "one coordinate": [(185, [10, 0, 0, 0])],
    "oblique": [(185, 5)],
    "collinear": [(170, 50), (170, 100), (180, 150)],
    "nearly equal": [(4515, 1e4)],
}


def make_modes(modes):
    labels = np.zeros(DRAW_COUNT, int)
    x = X.copy()
    start = 3000
    for label, (draw_count, shift) in enumerate(modes, 1):
        labels[start : start + draw_count] = label
        x[start : start + draw_count] += shift
        start += draw_count
    return x, labels


def assert_nearest_counts(labels, indices, weights=None):
    totals = np.bincount(labels, weights)
    actual = np.bincount(labels[indices], minlength=len(totals))
    np.testing.assert_array_equal(actual, np.round(SIZE * totals / totals.sum()))


@pytest.mark.parametrize("name", MODES)
def test_thin_gives_each_mode_its_share_to_the_nearest_point(name):
    x, labels = make_modes(MODES[name])
    for key in KEYS:
        assert_nearest_counts(labels, kt.thin(key, x, SIZE).indices)


@pytest.mark.parametrize("path", ["weights", "chunks", "shards", "stream", "jit"])
def test_thin_matches_mode_shares_in_every_path(path, monkeypatch):
    x, labels = make_modes(MODES["far"])
    weights = np.where(labels, 2.0, 1.0) if path == "weights" else None
    if path == "chunks":
        use_smallest_chunks(monkeypatch)
    if path == "shards":
        x = shard_array(x)

    def select_indices(key, x):
        if path == "stream":
            return kt.Stream(x[:100], SIZE).update(key, x).finish(key)[1].indices
        return kt.thin(key, x, SIZE, weights=weights).indices

    select = jax.jit(select_indices) if path == "jit" else select_indices
    for key in KEYS[:2]:
        assert_nearest_counts(labels, np.asarray(select(key, x)), weights)


FOCUS_VALUES = {
    "rare event": X[:, 0] > 3.1,
    "single event": np.arange(DRAW_COUNT) == 7,
    "hinge": np.maximum(X[:, 0] - 3, 0),
    "constant": np.ones(DRAW_COUNT),
    "heavy tail": np.exp(5 * X[:, 0]),
}


@pytest.mark.parametrize("name", FOCUS_VALUES)
def test_focus_keeps_other_variables_better_than_random_draws(name):
    features = np.c_[X, (X**2 - 1) / 2**0.5]
    errors = [
        kt.thin(key, X, SIZE, focus=1.0 * FOCUS_VALUES[name]).take(features).mean(axis=0)
        - features.mean(axis=0)
        for key in KEYS
    ]
    random_error = SIZE**-0.5
    assert np.abs(errors)[:, :4].max() < random_error / 4
    assert np.sqrt(np.mean(np.square(errors))) < random_error / 2


def test_thin_matches_many_modes_on_an_oblique_line_in_any_units():
    generator = np.random.default_rng(1)
    labels = np.arange(3960) % 9
    direction = generator.normal(size=50)
    centres = 12 * labels[:, None] * direction / np.linalg.norm(direction)
    samples = (centres + generator.normal(size=(3960, 50))) * generator.lognormal(size=50)
    np.testing.assert_array_equal(np.bincount(labels[kt.thin(KEYS[0], samples, 90).indices]), 10)


@pytest.mark.parametrize("value_count", [5, 8])
def test_thin_matches_the_shares_of_a_model_index(value_count):
    samples = np.random.default_rng(1).normal(size=(3960, 50))
    labels = np.arange(3960) % value_count
    samples[:, 3] = labels
    counts = np.bincount(labels[kt.thin(KEYS[0], samples, 80).indices])
    np.testing.assert_array_equal(counts, 80 // value_count)


def test_focus_matches_the_share_of_a_rare_event():
    is_event = X[:, 0] > np.quantile(X[:, 0], 0.989)
    assert kt.thin(KEYS[0], X, SIZE, focus=1.0 * is_event).take(is_event).sum() == 2


def test_focus_accepts_hundreds_of_columns():
    x = reference.draw_normal(2000, 300)
    predictions = np.tanh(x[:, :8] @ reference.draw_normal(8, 400, seed=1) / 3)
    coreset = kt.thin(KEYS[0], x, 100, focus=predictions)

    def compute_gain(values):
        errors = coreset.take(values).mean(axis=0) - values.mean(axis=0)
        return np.sqrt(values.var(axis=0).mean() / 100 / np.mean(errors**2))

    assert compute_gain(predictions) > 4
    assert compute_gain(x) > 0.95
    assert compute_gain(x**2) > 0.9


@pytest.mark.parametrize("dimension", [128, 129, 1500])
def test_thin_keeps_the_quantiles_and_spread_of_a_wide_funnel(dimension):
    x = reference.draw_normal(2000, dimension)
    log_scale = x[:, 0]
    standardised = x[:, 1:].copy()
    x[:, 1:] *= np.exp(log_scale)[:, None]
    coreset = kt.thin(KEYS[0], x, 100)
    levels = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
    fractions = (coreset.take(log_scale)[:, None] < np.quantile(log_scale, levels)).mean(axis=0)
    np.testing.assert_allclose(fractions, levels, atol=0.035)
    assert np.mean(coreset.take(standardised) ** 2) == pytest.approx(1, abs=0.04)
