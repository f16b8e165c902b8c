"""What `estimate` reads, and how its results are structured, plotted and saved."""

import io
import pickle
from dataclasses import replace

import jax
import jaxtyping
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import jax_kt as kt
from jax_kt._estimate import inputs, quadrature

pytestmark = pytest.mark.usefixtures("no_shape_checks")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(600, 3))
MEANS = X.mean(axis=0)
FRAME = pd.DataFrame(X, columns=list("abc"), index=[f"run {index}" for index in range(600)])
RUNS = np.arange(20) * 30 + 7
CORESET = kt.Coreset(RUNS, np.full(20, 1 / 20), kt.Gaussian(), 600)
DIMS = ("chain", "draw", "year")
DATASET = xr.Dataset(
    {"a": (DIMS[:2], X[:, 0].reshape(2, 300)), "b": (DIMS, X[:, 1:].reshape(2, 300, 2))},
    {"chain": [0, 1], "draw": np.arange(300), "year": [2030, 2040]},
)
CHAIN_CORESET = replace(CORESET, sample_shape=(2, 300))
PERMUTATION = np.random.default_rng(1).permutation(20)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=4e-3, strict=True)


def test_array_shapes_match_annotations(monkeypatch):
    """The other tests turn the checks off, as they would take most of the time."""
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", False)
    monkeypatch.setattr(quadrature, "_EVALUATION_BUDGET", 1)
    x = np.random.default_rng(2).normal(size=(20_000, 2))
    values = np.maximum(x[RUNS].sum(axis=1), -1)
    result = kt.estimate(x, None, values, RUNS)
    assert result.mean.value < result.quantile(0.9).value
    assert result.sd.value > result.predict_values([0]).error[0]
    assert len({*result.suggest_indices(KEY, 2), *result.suggest_indices(KEY, 2, exceeds=4)}) > 2


def test_pytree_results_keep_structure():
    a = X[RUNS, 0]
    result = kt.estimate(X, CORESET, {"a": a, "rest": (X[RUNS, 1:], pd.Series(a))})
    assert_close(result.mean.value["rest"][0], MEANS[1:])
    assert_close(result.mean.value["rest"][1], MEANS[0])
    above = result.exceeds({"a": 1, "rest": ([0, -1], 1)}).value
    assert_close(above["rest"][0], np.mean(X[:, 1:] > [0, -1], axis=0))
    assert "rest.0[1]" in repr(result) and "<td" in result.mean._repr_html_()

    expected = np.mean(X[None, :, 1:] > np.reshape([0, 1, 2], (3, 1, 1)), axis=1)
    for thresholds in (
        [0, 1, 2],
        {"a": 0, "rest": [np.arange(3), 0]},
        [{"a": 0, "rest": t} for t in range(3)],
    ):
        assert_close(result.exceeds(thresholds).value["rest"][0], expected)
    assert result.quantile([0.1, 0.5, 0.9]).interval()[0]["rest"][0].shape == (3, 2)
    assert result.predict_values([1]).error["rest"][0].shape == (1, 2)


def test_threshold_vector_of_row_shape_is_one_row():
    result = kt.estimate(X, CORESET, X[RUNS, :2])
    assert_close(result.exceeds([0, 1]).value, np.mean(X[:, :2] > [0, 1], axis=0))
    assert result.exceeds([[0], [1]]).value.shape == (2, 2)


def test_frame_results_keep_names():
    result = kt.estimate(X, CORESET, pd.DataFrame({"z": X[RUNS, 0], "b": X[RUNS, 1]}))
    pd.testing.assert_series_equal(result.mean.value, pd.Series(MEANS[:2], ["z", "b"]), atol=1e-3)
    assert_close(result.exceeds(result.quantile(0.8).value[::-1]).value.to_numpy(), np.full(2, 0.2))
    quantiles = result.quantile([0.5, 0.8]).value
    assert (quantiles.index.tolist(), quantiles.columns.tolist()) == ([0.5, 0.8], ["z", "b"])
    assert_close(result.exceeds(quantiles).value["z"].to_numpy(), np.array([0.5, 0.2]))
    assert_close(kt.estimate(X, CORESET, pl.DataFrame({"z": X[RUNS, 0]})).mean.value["z"], MEANS[0])


def test_xarray_results_keep_coordinates():
    values = CHAIN_CORESET.take(DATASET)
    expected = DATASET.mean(["chain", "draw"])
    for container in (values, xr.DataTree.from_dict({"posterior": values})):
        result = kt.estimate(DATASET, CHAIN_CORESET, container)
        xr.testing.assert_allclose(result.mean.value, expected, atol=1e-3)
    result = kt.estimate(DATASET, CHAIN_CORESET, values.b.T)
    xr.testing.assert_allclose(result.mean.value, expected.b, atol=1e-3)
    assert dict(result.quantile([0.1, 0.5, 0.9]).value.sizes) == {"quantile": 3, "year": 2}


def test_coreset_weight_is_not_an_output():
    coreset = replace(CHAIN_CORESET, weights=np.linspace(0.03, 0.07, 20))
    values = coreset.take(DATASET).a
    assert "coreset_weight" in values.coords
    assert "coreset_weight" not in repr(kt.estimate(DATASET, coreset, values))


@pytest.mark.parametrize("kind", ["frame labels", "draw indices", "xarray"])
def test_shuffled_rows_are_matched_by_label(kind):
    if kind == "xarray":
        values = CHAIN_CORESET.take(DATASET).a.isel(draw=PERMUTATION)
        result = kt.estimate(DATASET, CHAIN_CORESET, values)
    elif kind == "frame labels":
        result = kt.estimate(FRAME, CORESET, CORESET.take(FRAME).a.iloc[PERMUTATION])
    else:
        result = kt.estimate(X, CORESET, pd.Series(X[RUNS, 0], RUNS).iloc[PERMUTATION])
    assert_close(np.asarray(result.predict_values(RUNS).value), X[RUNS, 0])


def test_ambiguous_labels_are_errors():
    values = CORESET.take(FRAME).a
    with pytest.raises(ValueError, match="no row labelled 'run 7'"):
        kt.estimate(FRAME, CORESET, values.rename({"run 7": "run 8"}))
    repeated = FRAME.set_axis(np.arange(600) % 300)
    with pytest.raises(ValueError, match="different draws share a label"):
        kt.estimate(repeated, CORESET, CORESET.take(repeated).a.iloc[PERMUTATION])
    with pytest.raises(ValueError, match="labelled 0 to 19"):
        kt.estimate(X, None, pd.Series(X[PERMUTATION, 0]), PERMUTATION)


def test_other_sample_is_rejected_but_rounding_is_not():
    coreset = kt.thin(KEY, FRAME, 20, method=kt.StandardThinning())
    values = coreset.take(X)[:, 0]
    from_text = pd.read_csv(io.StringIO(FRAME.to_csv(index=False, float_format="%.4g")))
    for samples in (from_text, FRAME[["c", "a", "b"]].astype("float32"), dict(FRAME.items())):
        assert_close(kt.estimate(samples, coreset, values).mean.value, MEANS[0])
    for samples in (FRAME[::-1], FRAME.assign(b=FRAME.b + 1), FRAME.sample(frac=1, random_state=0)):
        with pytest.raises(ValueError, match="not the sample that the coreset was chosen from"):
            kt.estimate(samples, coreset, values)


def test_chains_and_variables_without_coreset():
    chains = {"u": X[:, :2].reshape(2, 300, 2), "unused": X[:, 2].reshape(2, 300)}
    result = kt.estimate(chains, None, X[RUNS, 0], RUNS, variables=["u"], sample_ndim=2)
    assert_close(result.mean.value, MEANS[0])
    assert result.compute_sensitivity().variables == ["u[0]", "u[1]"]


def test_categorical_input_has_one_sensitivity_index():
    levels = np.digitize(X[:, 1], [-0.5, 0.5])
    samples = pd.DataFrame({"a": X[:, 0], "model": pd.Categorical(np.array(list("pqr"))[levels])})
    values = X[:, 0] + 3 * (levels == 1)
    sensitivity = kt.estimate(samples, None, values[RUNS], RUNS).compute_sensitivity()
    assert sensitivity["model"] == pytest.approx(1 - 1 / values.var(), abs=0.08)


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("storage", ["pickle", "file"])
def test_stored_result_answers_like_original(storage, is_copied, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_COPIED_VALUES", X.size if is_copied else 0)
    dates = np.array(["2030", "2040"], "datetime64[ns]")
    fields = CHAIN_CORESET.take(DATASET).b.assign_coords(
        date=("year", dates), site=("year", np.array(["n", "s"], object)), source="model"
    )
    values = {"field": fields, "frame": pd.DataFrame({"event": X[RUNS, 0] > 0})}
    original = kt.estimate(DATASET, CHAIN_CORESET, values)
    if storage == "pickle":
        loaded = pickle.loads(pickle.dumps(original))
    else:
        kt.save(tmp_path / "result.kt", original)
        loaded = kt.load(tmp_path / "result.kt")
    assert repr(loaded) == repr(original)
    xr.testing.assert_equal(
        loaded.quantile(0.9).value["field"], original.quantile(0.9).value["field"]
    )
    np.testing.assert_array_equal(
        loaded.suggest_indices(KEY, 5, exceeds=0.5), original.suggest_indices(KEY, 5, exceeds=0.5)
    )


def test_change_to_referenced_sample_is_an_error(monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_COPIED_VALUES", 0)
    x = X.copy()
    result = kt.estimate(x, CORESET, x[RUNS, 0])
    x[:, 1] += 1
    with pytest.raises(ValueError, match="samples has changed since estimate was called"):
        result.quantile(0.5)


def test_plot_shows_band_and_left_out_predictions():
    from matplotlib import pyplot

    values = CHAIN_CORESET.take(DATASET).rename(a="$a^$")
    figure = kt.estimate(DATASET, CHAIN_CORESET, values).plot()
    figure.savefig(io.BytesIO())
    survival, validation, band, _ = figure.axes
    assert survival.get_xlabel() == "$a^$"
    np.testing.assert_allclose(*validation.collections[0].get_offsets().T, atol=1e-2)
    assert_close(band.lines[0].get_xydata(), np.c_[[2030, 2040], np.median(X[:, 1:], axis=0)])
    pyplot.close(figure)


ONES = np.ones(20)
INVALID_CALLS = {
    r"rows 2, 12 \(draws 67, 367\).*indices=.*bias": lambda: kt.estimate(
        X, CORESET, {"a": ONES, "b": np.where(np.arange(20) % 10 == 2, np.nan, 1)}
    ),
    "19 rows, but there are 20 .* indices=": lambda: kt.estimate(X, CORESET, ONES[1:]),
    "holds 607": lambda: kt.estimate(X, CORESET, ONES, RUNS + 30),
    "integer positions": lambda: kt.estimate(X, CORESET, ONES, RUNS > 0),
    "3 or more distinct": lambda: kt.estimate(X, CORESET, ONES, np.arange(20) % 2),
    "With coreset=None, pass indices=": lambda: kt.estimate(X, None, ONES),
    "need coreset=None": lambda: kt.estimate(X, CORESET, ONES, sample_ndim=1),
    "Stack them": lambda: kt.estimate(X, CORESET, [ONES] * 20),
    "must be numeric": lambda: kt.estimate(X, CORESET, pd.DataFrame({"a": ["x"] * 20})),
    "outside jit": lambda: jax.jit(lambda values: kt.estimate(X, CORESET, values))(ONES),
    "between 0 and 1": lambda: kt.estimate(X, CORESET, ONES).quantile(95),
    "like one row": lambda: kt.estimate(X, CORESET, {"a": ONES}).exceeds({"b": 1}),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_calls_are_explained(message):
    error_type = TypeError if message in ("must be numeric", "outside jit") else ValueError
    with pytest.raises(error_type, match=message):
        INVALID_CALLS[message]()
