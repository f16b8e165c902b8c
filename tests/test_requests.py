"""focus=, keep= and exclude=."""

import jax
import numpy as np
import pytest
import reference
from canonical import LONG_SAMPLE_4D as X
from path_support import shard_array, use_smallest_chunks

import jax_kt as kt

KEYS = jax.random.split(jax.random.key(0), 4)
DRAW_COUNT = len(X)


def compute_error(coreset):
    return float(kt.mmd(X, coreset.take(X), coreset.kernel))


@pytest.mark.slow
def test_extended_coreset_is_nearly_as_accurate_as_new_one():
    extended_errors = []
    new_errors = []
    for key in KEYS:
        first = np.asarray(kt.thin(key, X, 100).indices)
        # The runs that failed are the most extreme, and one kept point is a larger outlier still.
        failed, completed = np.split(first[np.argsort(-X[first, 0])], [8])
        completed = np.union1d(completed, np.abs(X[:, 1]).argmax())
        coreset = kt.thin(key, X, len(completed) + 100, keep=completed, exclude=failed)
        indices = set(coreset.indices.tolist())
        assert len(indices) == len(completed) + 100
        assert set(completed) <= indices
        assert not set(failed) & indices
        extended_errors.append(compute_error(coreset))
        new_errors.append(compute_error(kt.thin(key, X, 193)))
    assert np.mean(extended_errors) < 1.3 * np.mean(new_errors)


@pytest.mark.parametrize(
    "path",
    [
        "weights",
        "scores",
        *(pytest.param(path, marks=pytest.mark.slow) for path in ("chunks", "shards", "jit")),
    ],
)
def test_thin_applies_keep_and_exclude_for_each_input_type(path, monkeypatch):
    # Every draw appears twice. The kept ones all lie to one side.
    distinct_count = DRAW_COUNT // 2
    x = np.tile(X[:distinct_count], (2, 1))
    keep = np.flatnonzero(x[:, 0] > 1)[:10]
    exclude = np.setdiff1d(np.flatnonzero(x[:distinct_count, 1] < 0)[::2], keep)
    options = {"keep": keep, "exclude": exclude}
    expected_mean = x.mean(axis=0)
    if path == "weights":
        options["weights"] = np.exp(x[:, 2] / 2)
        expected_mean = np.average(x, 0, options["weights"])
    if path == "scores":
        options["scores"] = 0.3 - x
        expected_mean = 0.3
    if path == "chunks":
        use_smallest_chunks(monkeypatch)
    samples = shard_array(x) if path == "shards" else x

    def select_indices(samples, options):
        return kt.thin(KEYS[0], samples, 60, **options).indices

    select = jax.jit(select_indices) if path == "jit" else select_indices
    indices = np.asarray(select(samples, options))
    assert np.isin(keep, indices).all()
    assert len(set(indices)) == 60
    assert not np.isin(np.setdiff1d(indices, keep) % distinct_count, exclude).any()
    np.testing.assert_allclose(x[indices].mean(axis=0), expected_mean, atol=0.03)


def test_thin_accepts_full_and_empty_keep():
    x = X[:1000, :3]
    assert kt.thin(KEYS[0], x, 3, keep=[7, 2, 5]).indices.tolist() == [2, 5, 7]
    unconstrained = kt.thin(KEYS[0], x, 40, keep=[], exclude=np.zeros(0, int))
    np.testing.assert_array_equal(unconstrained.indices, kt.thin(KEYS[0], x, 40).indices)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"keep": [1], "method": kt.Herding()}, ValueError, "Herding.* cannot honour"),
        ({"keep": np.arange(6)}, ValueError, "size, which includes them, is 5"),
        ({"keep": [1], "exclude": [1]}, ValueError, "both keep and exclude"),
        ({"keep": [1, 1]}, ValueError, "repeats an index"),
        ({"exclude": [DRAW_COUNT]}, ValueError, "from 0 to 9999"),
        ({"exclude": X[:, 0] > 0}, TypeError, "integer indices"),
        ({"exclude": np.arange(4, DRAW_COUNT)}, ValueError, "Too few draws"),
        ({"focus": X[:5]}, ValueError, "focus has 5 rows"),
        ({"focus": "mu"}, ValueError, "names 'mu'"),
        (
            {"focus": X[:, 0], "method": kt.KernelThinning(kt.IMQ())},
            ValueError,
            "cannot honour focus",
        ),
    ],
)
def test_errors_name_their_cause(options, error_type, message):
    with pytest.raises(error_type, match=message):
        kt.thin(KEYS[0], X, 5, **options)


@pytest.mark.slow
def test_focus_is_matched_best_and_other_variables_beat_random_draws():
    x = reference.draw_normal(DRAW_COUNT, 50)
    samples = {"a": x[:, 0], "rest": x[:, 1:]}
    predictions = np.sin(x[:, 1]) + x[:, 2] * x[:, 3]

    def select_with_each_key(focus):
        selections = [np.asarray(kt.thin(key, samples, 200, focus=focus).indices) for key in KEYS]
        assert compute_mean_error(x, selections) < 200**-0.5 / 3
        return selections

    def compute_mean_error(values, selections):
        errors = [values[indices].mean(axis=0) - values.mean(axis=0) for indices in selections]
        return np.sqrt(np.mean(np.square(errors)))

    unfocused = select_with_each_key(None)
    for values, focus in [(predictions, predictions + 1e9), (x[:, 0], "a")]:
        focused = select_with_each_key(focus)
        is_below = values[:, None] <= np.quantile(values, np.linspace(0.03, 0.97, 30))[None]
        assert 3 * compute_mean_error(values, focused) < compute_mean_error(values, unfocused)
        assert 3 * compute_mean_error(is_below, focused) < compute_mean_error(is_below, unfocused)


@pytest.mark.slow
def test_focus_on_response_improves_regression_and_persists_in_reweight():
    y = X @ [1, 2, 3, 4] + reference.draw_normal(DRAW_COUNT, 1, seed=1)[:, 0]
    expected = np.linalg.lstsq(X, y)[0]
    coresets = [kt.thin(key, X, 100, focus=y) for key in KEYS]
    actual = [np.linalg.lstsq(coreset.take(X), coreset.take(y))[0] for coreset in coresets]
    assert np.sqrt(np.mean(np.square(actual - expected))) < 100**-0.5 / 4
    assert abs(kt.reweight(X, coresets[0]).weights @ coresets[0].take(y) - y.mean()) < 0.02
