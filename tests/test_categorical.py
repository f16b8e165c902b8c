"""Categorical variables become indicator columns, with the same levels in every later sample."""

import enum

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from input_support import get_matrix, list_labels, make_coreset, read_input

import jax_kt as kt
from jax_kt._backend.metadata import set_kernel_schema
from jax_kt._coreset import open_coreset_sample
from jax_kt._input.focus import read_focus
from jax_kt._input.pairs import open_sample_pair

RNG = np.random.default_rng(0)
LEVELS = ["SEIR", "SIR", "SIS"]
CODES = RNG.choice(3, size=200, p=[0.6, 0.3, 0.1])
MODELS = np.array(LEVELS)[CODES]
VALUES = RNG.normal(size=200)
EXPECTED = np.c_[np.eye(3)[CODES], VALUES]
FRAME = pd.DataFrame({"model": MODELS, "x": VALUES})
# These rows lack the first level.
SUBSET = np.flatnonzero(CODES > 0)[:20]
Model = enum.Enum("Model", LEVELS)

CONTAINERS = {
    "pandas strings": lambda: FRAME,
    "pandas objects": lambda: FRAME.astype({"model": object}),
    "pandas nullable strings": lambda: FRAME.astype({"model": "string"}),
    "pandas categories": lambda: FRAME.astype({"model": pd.CategoricalDtype(["?", *LEVELS[::-1]])}),
    "pandas ordered": lambda: FRAME.astype({"model": pd.CategoricalDtype(LEVELS, ordered=True)}),
    "pandas enum members": lambda: FRAME.assign(model=[Model[name] for name in MODELS]),
    "polars strings": lambda: pl.DataFrame({"model": MODELS, "x": VALUES}),
    "polars categories": lambda: CONTAINERS["polars strings"]().cast({"model": pl.Categorical}),
    "polars enum": lambda: CONTAINERS["polars strings"]().cast({"model": pl.Enum(LEVELS[::-1])}),
    "dict of strings": lambda: {"model": MODELS, "x": VALUES},
    "dict of lists": lambda: {"model": MODELS.tolist(), "x": VALUES},
    "dict of enum members": lambda: {"model": [Model[name] for name in MODELS], "x": VALUES},
    "dict of pandas.Categorical": lambda: {"model": pd.Categorical(MODELS), "x": VALUES},
    "records of bytes": lambda: np.rec.fromarrays([MODELS.astype("S"), VALUES], names="model,x"),
    "xarray chains": lambda: xr.Dataset(
        {name: (("chain", "draw"), np.asarray(FRAME[name]).reshape(4, 50)) for name in FRAME}
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_categories_are_encoded_alike_in_every_container(name):
    samples = CONTAINERS[name]()
    table = read_input(samples).table
    assert table.labels == ["model=SEIR", "model=SIR", "model=SIS", "x"]
    np.testing.assert_array_equal(get_matrix(table), EXPECTED)

    coreset = make_coreset(samples, SUBSET)
    assert coreset.variables == ["model", "x"]
    np.testing.assert_array_equal(get_matrix(open_coreset_sample(FRAME, coreset).table), EXPECTED)
    kernel = set_kernel_schema(kt.Gaussian(np.ones(4)), table.names)
    points = read_input(coreset.take(samples), kernel=kernel).table
    np.testing.assert_array_equal(get_matrix(points), EXPECTED[SUBSET])


@pytest.mark.parametrize("variables", [None, ["model", "x"]])
def test_sample_pair_uses_levels_of_both_samples(variables):
    other_subset = np.flatnonzero(CODES < 2)
    sources = open_sample_pair(FRAME.iloc[SUBSET], FRAME.iloc[other_subset], variables=variables)
    for source, rows in zip(sources, (SUBSET, other_subset), strict=True):
        np.testing.assert_array_equal(get_matrix(source.table), EXPECTED[rows])


def test_integer_categories_are_encoded_also_after_losing_their_dtype():
    frame = FRAME.assign(model=pd.Categorical(CODES))
    assert list_labels(frame) == ["model=0", "model=1", "model=2", "x"]
    assert list_labels({"model": pd.Categorical(CODES)}) == ["model=0", "model=1", "model=2"]
    coreset = make_coreset(frame, SUBSET)
    for dtype in (int, float):
        source = open_coreset_sample(frame.astype({"model": dtype}), coreset)
        np.testing.assert_array_equal(get_matrix(source.table), EXPECTED)


def test_vector_of_categories_has_indicators_for_each_entry():
    table = read_input({"site": np.array([["a", "b"], ["b", "b"]])}).table
    assert table.labels == ["site[0]=a", "site[0]=b", "site[1]=a", "site[1]=b"]
    np.testing.assert_array_equal(get_matrix(table), [[1, 0, 0, 1], [0, 1, 0, 1]])


def test_focus_names_categorical_variable():
    leaves, _ = read_focus("model", FRAME, read_input(FRAME, variables="x"))
    np.testing.assert_array_equal(leaves[0], EXPECTED[:, :3])


def test_unknown_level_is_named():
    with pytest.raises(ValueError, match=r"\['model'\] has the levels \['SI'\]"):
        open_coreset_sample(FRAME.replace("SIS", "SI"), make_coreset(FRAME, SUBSET))


def test_variable_must_be_categorical_in_both_samples():
    with pytest.raises(ValueError, match=r"y\['model'\] is categorical in only one"):
        open_sample_pair(FRAME.assign(model=1.0), FRAME.assign(model="SIR"))


@pytest.mark.parametrize("row_count, level_count", [(60, 60), (200, 200), (2000, 150)])
def test_identifier_column_is_named(row_count, level_count):
    identifiers = [f"run{index % level_count}" for index in range(row_count)]
    frame = pl.DataFrame({"id": identifiers, "x": np.arange(row_count)})
    with pytest.raises(ValueError, match=rf"\['id'\] has {level_count} distinct.*variables="):
        read_input(frame)
    assert list_labels(frame, variables="x") == ["x"]


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(["a", None, "b"]),
        pd.Series(["a", None, "b"], dtype="string"),
        pd.Series([1, None, 2], dtype="category"),
        pl.Series(["a", None, "b"], dtype=pl.Categorical),
    ],
)
def test_missing_category_is_named(series):
    with pytest.raises(ValueError, match=r"samples\['k'\].*row 1.*missing value"):
        read_input({"k": series})


def test_scores_are_rejected_for_categorical_variables():
    with pytest.raises(ValueError, match="categorical variables 'model'"):
        read_input(FRAME, scores=-FRAME[["x"]])


@pytest.mark.parametrize("text", ["#DIV/0!", "1,043.5", "x"])
def test_numeric_column_that_was_parsed_as_text_is_rejected(text):
    cells = [str(value) for value in np.repeat(VALUES[:20], 10)]
    series = pd.Series([*cells, text])
    with pytest.raises(ValueError, match=r"\['k'\] holds numbers as text"):
        read_input({"k": series})
    assert len(list_labels({"k": series.astype("category")})) == 21


def test_levels_ignore_surrounding_spaces_and_unicode_composition():
    names = np.array(["caf\u00e9", " cafe\u0301 ", "1", "2"])
    assert list_labels({"k": names}) == ["k=1", "k=2", "k=caf\u00e9"]


@pytest.mark.slow
def test_thin_matches_share_of_each_level_to_nearest_point():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "model": rng.choice(LEVELS, size=2000, p=[0.8, 0.197, 0.003]),
            "scenario": pd.Categorical(rng.integers(4, size=2000)),
            "x": rng.lognormal(size=2000),
        }
    )
    for seed in range(3):
        coreset = kt.thin(jax.random.key(seed), frame, 50)
        points = coreset.take(frame)
        for name in ("model", "scenario"):
            expected = frame[name].value_counts(normalize=True) * 50
            errors = points[name].value_counts().sub(expected, fill_value=0)
            assert errors.abs().max() < 1

    # The points lack the rarest level, and are still encoded like the sample.
    assert "SIS" not in set(points["model"])
    matrix = get_matrix(read_input(frame).table)
    expected_mmd = kt.mmd(matrix, coreset.take(matrix), coreset.kernel)
    assert kt.mmd(frame, points, coreset.kernel) == pytest.approx(float(expected_mmd), rel=1e-3)


def test_saved_coreset_records_levels_and_xarray_dimension(tmp_path):
    dataset = xr.Dataset({"model": ("run", MODELS), "x": (("run", "time"), EXPECTED)})
    kt.save(tmp_path / "coreset.kt", make_coreset(dataset, SUBSET, sample_ndim=1))
    variable = kt.load(tmp_path / "coreset.kt").names.variables[0]
    assert variable.levels == tuple(LEVELS)
    assert variable.sample_dims == ("run",)
