"""Weights inside a container, rows of weight zero, and the weights that a coreset needs again."""

import dataclasses
import io

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from input_support import get_matrix, list_labels, make_coreset, read_input
from path_support import shard_array

import jax_kt as kt
from jax_kt._coreset import open_coreset_sample
from jax_kt._input.focus import read_focus
from jax_kt._input.pipeline import open_sample, read_sample
from jax_kt._input.weights import BATCH_WEIGHTS

X = np.random.default_rng(0).normal(size=(200, 2))
COLUMNS = {"a": X[:, 0], "b": X[:, 1]}
LOG_WEIGHTS = 0.8 * X[:, 0] + 5
WEIGHTS = np.exp(LOG_WEIGHTS)
INDICES = np.arange(5, 200, 20)
BUILDERS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "dict": dict,
    "records": lambda columns: pd.DataFrame(columns).to_records(index=False),
    "xarray": lambda columns: xr.Dataset({name: ("draw", columns[name]) for name in columns}),
}
WEIGHT_NAMES = [
    *("w", "W", " w", "wt", "wts", "wgt", "#weight", "# weight", "Weight ", "WEIGHTS"),
    *("importance_weight", "Importance Weight", "sampleWeight", "weight_norm", "\ufeffweight"),
]
LOG_WEIGHT_NAMES = [
    *("log_weight", "ln_weight", "old_log_weight", "logwt", "logW", "lnw", "lw", " Log Weight"),
    *("log_importance_weights", "weight_log", "LOGWEIGHT", "log(weight)"),
]


@pytest.mark.parametrize("container", BUILDERS)
@pytest.mark.parametrize(
    "name, values",
    [(name, WEIGHTS) for name in WEIGHT_NAMES] + [(name, LOG_WEIGHTS) for name in LOG_WEIGHT_NAMES],
    ids=WEIGHT_NAMES + LOG_WEIGHT_NAMES,
)
def test_weight_like_column_must_be_named_and_is_replaced_in_take(container, name, values):
    samples = BUILDERS[container](COLUMNS | {name: values})
    with pytest.raises(ValueError, match="looks like weights") as error:
        read_input(samples)
    assert f'weights="{name}"' in str(error.value)
    assert list_labels(samples, variables=["a", name]) == ["a", name]

    sample = read_input(samples, weights=name)
    assert sample.table.labels == ["a", "b"]
    np.testing.assert_allclose(sample.weights, WEIGHTS / WEIGHTS.max(), rtol=1e-6)
    taken = make_coreset(samples, INDICES, weights=name).take(samples)
    np.testing.assert_allclose(taken[name], 0.1 if values is WEIGHTS else np.log(0.1))


@pytest.mark.parametrize("name", ["sigma_w", "b_wt", "birth_weight", "w1", "w[1]", "width", "law"])
def test_positive_parameter_with_similar_name_is_selected(name):
    assert name in list_labels(pd.DataFrame(COLUMNS | {name: WEIGHTS}))


def test_signed_or_vector_variable_named_like_weights_is_selected():
    assert list_labels(pd.DataFrame({"w": X[:, 0], "b": X[:, 1]})) == ["w", "b"]
    assert list_labels({"weights": abs(X)}) == ["weights[0]", "weights[1]"]


def test_weight_like_variable_is_checked_at_run_time_under_jit():
    def has_failed(values):
        source = open_sample({"a": X[:, 0], "w": values})
        return source.deferred_checks[0][0]

    assert jax.jit(has_failed)(WEIGHTS)
    assert not jax.jit(has_failed)(X[:, 1])


@pytest.mark.parametrize("name", ["catalog_weight", "analog_w", "logistic_weight", "count"])
def test_name_that_only_contains_log_holds_plain_weights(name):
    sample = read_input(pd.DataFrame(COLUMNS | {name: WEIGHTS}), weights=name)
    np.testing.assert_allclose(sample.weights, WEIGHTS / WEIGHTS.max(), rtol=1e-6)


@pytest.mark.parametrize("name", ["log10_weight", "neg_log_weight", "logL", "log_ratio"])
def test_weights_on_unclear_log_scale_are_rejected(name):
    with pytest.raises(ValueError, match="Rename it to 'log_weight'"):
        read_input(pd.DataFrame(COLUMNS | {name: LOG_WEIGHTS}), weights=name)


def test_names_are_found_despite_spaces_and_letter_case():
    frame = pd.DataFrame({"# Weight": WEIGHTS, " a": X[:, 0], " b": X[:, 1]})
    sample = read_input(frame, weights="weight", variables=["b"])
    assert sample.table.labels == [" b"]
    assert sample.table.names.weights == "# Weight"
    sample = read_input(pd.DataFrame(COLUMNS | {" .Log_Weight": LOG_WEIGHTS}))
    np.testing.assert_allclose(sample.weights, WEIGHTS / WEIGHTS.max(), rtol=1e-6)


def test_weights_name_must_match_one_column():
    with pytest.raises(ValueError, match=r"one column, but matches 'p\.1', 'p\.2'"):
        read_input(pd.DataFrame({"a": X[:, 0], "p.1": WEIGHTS, "p.2": WEIGHTS}), weights="p")


def test_integer_names_weights_of_frame_without_header():
    multiplicities = np.arange(200) % 4 + 1
    text = pd.DataFrame({"m": multiplicities} | COLUMNS).to_csv(index=False, header=False)
    frame = pd.read_csv(io.StringIO(text), header=None)
    sample = read_input(frame, weights=0)
    assert sample.table.labels == ["1", "2"]
    np.testing.assert_array_equal(sample.weights, multiplicities / 4)
    np.testing.assert_allclose(make_coreset(frame, INDICES, weights=0).take(frame)[0], 0.1)
    assert list_labels(frame, weights=0, variables=[2]) == ["2"]


def test_take_widens_integer_weight_field_of_record_array():
    records = np.rec.fromarrays([np.arange(200) + 1, X[:, 0]], names="weight,a")
    taken = make_coreset(records, INDICES, weights="weight").take(records)
    np.testing.assert_allclose(taken.weight, 0.1)
    np.testing.assert_array_equal(taken.a, X[INDICES, 0])


INVALID = X.copy()
INVALID[[0, 7, 199], [0, 1, 1]] = np.nan, -np.inf, np.inf
IS_VALID = np.isfinite(INVALID).all(axis=1)
MASKED_WEIGHTS = WEIGHTS * IS_VALID


def assert_rows_are_filled(matrix):
    np.testing.assert_allclose(matrix[IS_VALID], X[IS_VALID], rtol=1e-6)
    fill_row = X[IS_VALID][WEIGHTS[IS_VALID].argmin()]
    np.testing.assert_allclose(matrix[~IS_VALID], np.tile(fill_row, (3, 1)), rtol=1e-6)


@pytest.mark.parametrize("convert", [np.copy, jnp.asarray, shard_array, dask.array.from_array])
def test_invalid_rows_of_weight_zero_are_filled_in_points_scores_and_focus(convert):
    samples = convert(INVALID)
    sample = read_input(samples, weights=MASKED_WEIGHTS, scores=samples)
    focus, _ = read_focus(samples, samples, sample)
    for matrix in (get_matrix(sample.table), get_matrix(sample.scores), focus[0]):
        assert_rows_are_filled(np.asarray(matrix))
    np.testing.assert_allclose(np.asarray(samples), INVALID, rtol=1e-6)


def test_invalid_rows_of_large_array_are_filled_when_read(monkeypatch):
    monkeypatch.setattr("jax_kt._input.invalid_rows.BLOCK", 64)
    table = read_input(INVALID, weights=MASKED_WEIGHTS).table
    assert not isinstance(table.leaves[0], np.ndarray)
    assert_rows_are_filled(get_matrix(table))
    assert_rows_are_filled(get_matrix(table.take_rows(np.arange(200))))


@pytest.mark.parametrize("convert", [jnp.asarray, shard_array])
def test_invalid_rows_are_filled_under_jit(convert):
    def read_points(samples, weights):
        sample = read_input(samples, weights=weights)
        return sample.table.leaves[0], jnp.stack([failed for failed, _ in sample.deferred_checks])

    points, failures = jax.jit(read_points)(convert(INVALID), convert(MASKED_WEIGHTS))
    assert_rows_are_filled(np.asarray(points))
    assert not failures.any()
    assert jax.jit(read_points)(convert(INVALID), convert(WEIGHTS))[1].any()


def test_invalid_row_of_positive_weight_is_named():
    weights = MASKED_WEIGHTS.copy()
    weights[7] = 1e-9
    with pytest.raises(ValueError, match="row 7 contains NaN or inf"):
        read_input(INVALID, weights=weights)


def test_missing_values_are_allowed_where_log_weight_is_minus_infinity():
    frame = pd.DataFrame({"a": INVALID[:, 0], "model": np.where(IS_VALID, "SIR", None)})
    frame[".log_weight"] = np.where(IS_VALID, LOG_WEIGHTS, -np.inf)
    assert np.isfinite(get_matrix(read_input(frame).table)).all()


def test_batch_of_only_invalid_rows_is_finite():
    source = open_sample(np.full((5, 2), np.nan), weights=np.zeros(5))
    assert np.isfinite(get_matrix(read_sample(source, BATCH_WEIGHTS).table)).all()


FUNCTIONS = {
    "report": kt.report,
    "reweight": kt.reweight,
    "estimate": lambda x, coreset, **options: kt.estimate(x, coreset, X[INDICES, 0], **options),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_new_weights_for_debiased_coreset_require_scores(name):
    coreset = dataclasses.replace(make_coreset(X, INDICES), debiased_weights=WEIGHTS)
    with pytest.raises(ValueError, match="need scores= too"):
        FUNCTIONS[name](X, coreset, weights=WEIGHTS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_coreset_of_stream_with_weights_and_scores_requires_both(name):
    flags = {"weights_dropped": np.array(True), "scores_dropped": np.array(True)}
    coreset = dataclasses.replace(make_coreset(X, INDICES), **flags)
    with pytest.raises(ValueError, match="as scores="):
        FUNCTIONS[name](X, coreset, weights=WEIGHTS)
    with pytest.raises(ValueError, match="as weights="):
        FUNCTIONS[name](X, coreset, scores=-X)
    source = open_coreset_sample(X, coreset, weights=WEIGHTS, scores=-X)
    assert source.weights is not None and source.scores is not None
