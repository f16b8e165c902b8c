"""Structured and record arrays. Each field is a variable."""

from typing import Any

import numpy as np
from jax.tree_util import DictKey

from ..arrays import take_array_rows
from ..layout import DrawLayout, RowSelection
from ..schema import Column, VariableSpec
from . import WeightReplacer


def list_columns(records: Any, label: str, layout: DrawLayout) -> list[Column]:
    sample_ndim = 1 if len(records.shape) == 1 else None
    return [
        Column(VariableSpec(path, in_frame=True, sample_ndim=sample_ndim), values)
        for path, values in _list_fields(records, ())
    ]


def take_rows(records: Any, rows: RowSelection, replace_weights: WeightReplacer) -> Any:
    rows = rows._replace(indices=rows.get_host_indices(records))
    taken = take_array_rows(records, rows)
    for name in taken.dtype.names:
        values = taken[name]
        weights = replace_weights(VariableSpec((DictKey(name),)), lambda values=values: values)
        if weights is None:
            continue
        if values.dtype.kind != "f":
            # Integer multiplicities cannot hold the coreset's weights.
            dtypes = {field: taken.dtype[field] for field in taken.dtype.names} | {name: float}
            taken = taken.astype(list(dtypes.items()))
        taken[name] = np.reshape(weights, values.shape)
    return taken


def _list_fields(array: Any, path: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], Any]]:
    if not array.dtype.names:
        return [(path, array)]
    return [
        field
        for name in array.dtype.names
        for field in _list_fields(array[name], (*path, DictKey(name)))
    ]
