"""Data frames and series of pandas, Polars and PyArrow, through Narwhals."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jax.tree_util import DictKey

from ..layout import DrawLayout, RowSelection
from ..row_labels import RowLabels
from ..schema import Categorical, Column, Factorisation, VariableSpec
from ..weight_names import INDEX_WEIGHTS
from . import WeightReplacer


def list_columns(native: Any, label: str, layout: DrawLayout) -> list[Column]:
    frame = _wrap_frame(native, label)
    if isinstance(frame, nw.Series):
        title = "" if frame.name is None else str(frame.name)
        columns = [Column(VariableSpec(title=title, sample_ndim=1), _get_values(frame))]
    else:
        _check_header(frame, label)
        columns = [
            Column(_make_variable(series.name), _get_values(series))
            for series in frame.iter_columns()
        ]
    if _has_weighted_index(native):
        weights = native.index.get_level_values("weights").to_numpy()
        columns.append(Column(_make_variable(INDEX_WEIGHTS), weights))
    return columns


def get_row_labels(native: Any, label: str, layout: DrawLayout) -> RowLabels:
    if not hasattr(native, "iloc"):
        return ()
    if not _has_weighted_index(native):
        return (native.index,)
    return (native.index.droplevel("weights"),) if native.index.nlevels > 1 else ()


def take_rows(native: Any, rows: RowSelection, replace_weights: WeightReplacer) -> Any:
    frame = _wrap_frame(native, "samples")
    rows.check_draw_shape((len(frame),))
    indices = rows.get_host_indices(native)
    frame = frame[indices]
    new_columns = {}
    if isinstance(frame, nw.DataFrame):
        for index, series in enumerate(frame.iter_columns()):
            weights = replace_weights(_make_variable(series.name), series.to_numpy)
            if weights is not None:
                new_columns[index] = weights
    if hasattr(native, "iloc"):
        return _take_pandas_rows(native, indices, new_columns, replace_weights)
    if isinstance(frame, nw.DataFrame):
        for index, weights in new_columns.items():
            series = nw.new_series(frame.columns[index], weights, backend=frame.implementation)
            frame = frame.with_columns(series)
    return frame if type(frame) is type(native) else frame.to_native()


def _take_pandas_rows(
    native: Any, indices: np.ndarray, new_columns: dict[int, Any], replace_weights: WeightReplacer
) -> Any:
    """pandas' own indexing preserves subclasses, such as anesthetic's."""
    taken = native.iloc[indices].copy()
    for index, weights in new_columns.items():
        taken.isetitem(index, weights)
    if _has_weighted_index(taken):
        weights = replace_weights(_make_variable(INDEX_WEIGHTS), list)
        if weights is not None:
            levels = taken.index.to_frame(index=False).assign(weights=weights)
            taken.index = levels.set_index(list(levels.columns)).index.set_names(taken.index.names)
    return taken


def _make_variable(name: Any) -> VariableSpec:
    return VariableSpec((DictKey(name),), in_frame=True, sample_ndim=1)


def _has_weighted_index(native: Any) -> bool:
    return "weights" in getattr(getattr(native, "index", None), "names", ())


def _wrap_frame(native: Any, label: str) -> nw.DataFrame | nw.Series:
    if type(native).__module__.startswith("anesthetic"):
        native = _convert_anesthetic(native)
    frame = nw.from_native(native, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{label} is a lazy frame ({type(native).__name__}). Collect it first.")
    return frame


def _convert_anesthetic(native: Any) -> Any:
    """anesthetic's subclasses as plain pandas, without the level of TeX column labels."""
    pandas = nw.dependencies.get_pandas()
    if native.ndim == 1:
        return pandas.Series(native.to_numpy(), name=native.name)
    return pandas.DataFrame(native).set_axis(native.columns.get_level_values(0), axis=1)


def _check_header(frame: nw.DataFrame, label: str) -> None:
    """In "# weight a b", split on spaces, the "#" moves each name to the next column."""
    if frame.columns[:1] == ["#"] and len(frame) and frame[:, -1].is_null().all():
        raise ValueError(
            f"{label} has a first column named '#' and an empty last column, so each name is one "
            "column too far right. Pass frame.iloc[:, :-1].set_axis(frame.columns[1:], axis=1)."
        )


def _get_values(series: Any) -> Any:
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        return Categorical(
            (len(series),), lambda: _factorise_series(series), is_text=dtype == nw.String
        )
    if dtype == nw.List:
        return _get_list_values(series)
    if dtype == nw.Object:
        return _convert_to_objects(series)
    while dtype == nw.Array:
        dtype = dtype.inner
    if dtype == nw.Unknown:
        # Narwhals has no name for some of NumPy's floats.
        return series.to_numpy() if series.to_numpy().dtype.kind == "f" else None
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        return None
    values = series.to_numpy()
    # Decimals, and Booleans with nulls, arrive as objects. A null becomes NaN.
    return series.cast(nw.Float64).to_numpy() if values.dtype == object else values


def _get_list_values(series: Any) -> Any:
    """Lists of one length as a matrix, without a Python object for each row."""
    lengths = series.list.len()
    is_rectangular = len(series) and not lengths.null_count() and lengths.min() == lengths.max()
    # Narwhals cannot explode a PyArrow table.
    if is_rectangular and lengths.min() and not series.implementation.is_pyarrow():
        entries = _get_values(series.alias("entries").to_frame().explode("entries")["entries"])
        if isinstance(entries, np.ndarray):
            return entries.reshape(len(series), -1, *entries.shape[1:])
    return series.to_numpy()


def _factorise_series(series: Any) -> Factorisation:
    if series.implementation.is_pandas():
        codes, distinct_values = series.to_native().factorize()
        return Factorisation(codes, distinct_values.tolist())
    text = series.cast(nw.String)
    labels = text.drop_nulls().unique().to_list()
    codes = text.replace_strict(labels, range(len(labels)), return_dtype=nw.Int64)
    return Factorisation(codes.fill_null(-1).to_numpy(), labels)


def _convert_to_objects(series: Any) -> np.ndarray:
    """The values in NumPy, with None for each library's own missing value."""
    if series.implementation.is_pandas():
        return series.to_native().to_numpy(object, na_value=None)
    return series.to_numpy()
