"""Weights, scores and other values are matched to a sample's rows by their labels."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from input_support import get_matrix, read_input

from jax_kt._input.focus import read_focus

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 2))
WEIGHTS = np.exp(X[:, 0]) / np.exp(X[:, 0]).max()
ORDER = GENERATOR.permutation(60)
INDEXES = {
    "after burn-in": pd.RangeIndex(20, 80),
    "named": pd.RangeIndex(60, name="draw"),
    "text": pd.Index([f"run {row}" for row in range(60)]),
    "chain and draw": pd.MultiIndex.from_product([range(3), range(20)]),
}
JOINED_INDEX = pd.Index(np.tile(np.arange(20), 3))


def make_frame(index):
    return pd.DataFrame(X, index=index, columns=["a", "b"])


@pytest.mark.parametrize("name", INDEXES)
def test_shuffled_pandas_values_are_matched_by_label(name):
    frame = make_frame(INDEXES[name])
    weights = pd.Series(WEIGHTS, index=frame.index)
    sample = read_input(frame, weights=weights.iloc[ORDER], scores=-frame.iloc[ORDER])
    np.testing.assert_allclose(sample.weights, WEIGHTS, rtol=1e-6)
    np.testing.assert_array_equal(get_matrix(sample.scores), -X)
    leaves, _ = read_focus(frame["a"].sort_values(), frame, sample)
    np.testing.assert_array_equal(leaves[0], X[:, :1])


def test_shuffled_xarray_values_are_matched_by_label():
    coordinates = {"chain": np.arange(3), "draw": np.arange(20)}
    data = xr.Dataset({"a": (("chain", "draw"), X[:, 0].reshape(3, 20))}, coordinates)
    shuffled = data.isel(chain=[2, 0, 1], draw=slice(None, None, -1)).transpose()
    sample = read_input(data, weights=np.exp(shuffled["a"]), scores=-shuffled)
    np.testing.assert_allclose(sample.weights, WEIGHTS, rtol=1e-6)
    np.testing.assert_array_equal(get_matrix(sample.scores), -X[:, :1])


@pytest.mark.parametrize(
    ("sample_index", "weight_index"),
    [
        (JOINED_INDEX, JOINED_INDEX),
        (JOINED_INDEX, None),
        (INDEXES["after burn-in"], None),
        (None, INDEXES["after burn-in"]),
        (INDEXES["chain and draw"], None),
        (INDEXES["text"], INDEXES["after burn-in"]),
    ],
)
def test_equal_or_unrelated_labels_are_matched_by_position(sample_index, weight_index):
    sample = read_input(make_frame(sample_index), weights=pd.Series(WEIGHTS, index=weight_index))
    np.testing.assert_allclose(sample.weights, WEIGHTS, rtol=1e-6)


@pytest.mark.parametrize(
    ("sample_index", "weight_index", "message"),
    [
        (None, ORDER, "default index"),
        (ORDER, None, "default index"),
        (JOINED_INDEX, JOINED_INDEX[ORDER], "labels repeat"),
        (pd.RangeIndex(20, 80), pd.RangeIndex(21, 81), "only some of the row labels"),
    ],
)
def test_ambiguous_labels_are_rejected(sample_index, weight_index, message):
    with pytest.raises(ValueError, match=f"weights has .*{message}"):
        read_input(make_frame(sample_index), weights=pd.Series(WEIGHTS, index=weight_index))


def test_dict_of_series_in_different_orders_is_rejected():
    frame = make_frame(None)
    with pytest.raises(ValueError, match="share row labels, but not in the same rows"):
        read_input({"a": frame["a"], "b": frame["b"].sort_values()})
