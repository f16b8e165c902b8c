"""Read the arguments of `estimate`. No other module of this package reads containers."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr
from jaxtyping import Float, Int, PyTree

from .._coreset import Coreset, get_target_sample, open_coreset_sample
from .._input.arrays import convert_to_array
from .._input.containers import is_container_leaf, list_columns, take_container_rows
from .._input.fingerprint import check_fingerprint
from .._input.layout import DrawLayout, RowSelection
from .._input.pipeline import open_sample, read_sample
from .._input.table import Table
from .._input.weight_names import CORESET_WEIGHTS, INDEX_WEIGHTS
from .._validation import is_traced
from .labels import find_run_rows, list_row_labels
from .layout import Layout, describe_container
from .population import Population

# A sample with at most this many values is copied into the result. A larger one is referenced.
_MAX_COPIED_VALUES = 2**26
_CHECKED_ROW_COUNT = 16
_MAX_LISTED_ROWS = 20
_MIN_RUN_COUNT = 3
_TRACED_MESSAGE = "estimate runs on the host, so call it outside jit, vmap and grad."


class RunData(NamedTuple):
    """All that a result is computed from. `save` stores this.

    Attributes:
        indices: The draw of each row of `values`.
        coreset_weights: Each row's weight, if the rows are those of a coreset.
        layout: The containers that the values came in.
    """

    population: Population
    indices: Int[np.ndarray, " rows"]
    values: Float[np.ndarray, "rows k"]
    coreset_weights: Float[np.ndarray, " rows"] | None
    layout: Layout


class TableMatrix:
    """A table's variables as one matrix, of which only the requested rows are read.

    The table refers to the user's arrays, so a few of its rows are checked for changes.
    """

    def __init__(self, table: Table):
        self._table = table
        self.shape = (table.draws, table.dimension)
        self._checked_indices = np.unique(
            np.linspace(0, table.draws - 1, _CHECKED_ROW_COUNT, dtype=int)
        )
        self._checked_bytes = self._read_checked_bytes()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        # A pass over the sample reads many blocks, and always comes with a read by index.
        is_block = isinstance(rows, slice) and rows != slice(None)
        if not is_block and self._read_checked_bytes() != self._checked_bytes:
            raise ValueError(
                f"samples has changed since estimate was called. A result does not copy a sample "
                f"of more than {_MAX_COPIED_VALUES:,} values, so call estimate again."
            )
        if isinstance(rows, slice):
            return _load_matrix(self._table.slice_rows(*rows.indices(self.shape[0])[:2]))
        return _load_matrix(self._table.take_rows(rows))

    def _read_checked_bytes(self) -> bytes:
        return _load_matrix(self._table.take_rows(self._checked_indices)).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)


def read_run_data(
    samples: PyTree,
    coreset: Coreset | None,
    values: PyTree,
    indices: Any,
    *,
    weights: Any,
    scores: PyTree | None,
    variables: Any,
    sample_ndim: int | None,
) -> RunData:
    if is_traced((samples, coreset, values, indices, weights, scores)):
        raise TypeError(_TRACED_MESSAGE)
    if coreset is None:
        if indices is None:
            raise ValueError("With coreset=None, pass indices= to say which draws were run.")
        source = open_sample(
            samples, weights=weights, scores=scores, variables=variables, sample_ndim=sample_ndim
        )
    elif variables is not None or sample_ndim is not None:
        raise ValueError("variables= and sample_ndim= need coreset=None: a coreset has its own.")
    else:
        source = open_coreset_sample(samples, coreset, weights=weights, scores=scores)
    sample = read_sample(source)
    table = sample.table
    if coreset is not None and coreset.fingerprint is not None:
        check_fingerprint(table, coreset.fingerprint)
    if coreset is not None and indices is None:
        indices = coreset.indices
    indices = read_indices(indices, "indices", table.draws)
    if not len(indices):
        raise ValueError("indices is empty, but estimate needs the values of some runs.")

    rows = RowSelection(indices, table.layout)
    matrix, layout = _read_values(values, samples, rows)
    coreset_weights = None
    # A coreset's weights hold only for the sample's weights as `thin` saw them.
    if coreset is not None and (weights is None or coreset.weights_dropped is not None):
        coreset_weights = _get_coreset_weights(coreset, indices)

    target_weights = np.asarray(get_target_sample(sample, coreset).get_weights(), float)
    if (run_count := len(np.unique(indices))) < min(
        _MIN_RUN_COUNT, np.count_nonzero(target_weights)
    ):
        raise ValueError(
            f"An error bar needs values at {_MIN_RUN_COUNT} or more distinct draws, "
            f"but indices has {run_count}."
        )
    population = _build_population(table, target_weights / target_weights.sum())
    return RunData(population, indices, matrix, coreset_weights, layout)


def read_indices(indices: Any, name: str, draw_count: int) -> Int[np.ndarray, " m"]:
    array = np.asarray(sorted(indices) if isinstance(indices, set | frozenset) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a vector of integer positions in the samples, such as "
            f"coreset.indices[ok], but has shape {array.shape} and dtype {array.dtype}."
        )
    if len(outside := array[(array < 0) | (array >= draw_count)]):
        raise ValueError(f"{name} holds {outside[0]}, but there are {draw_count} draws.")
    return array.astype(int)


def _load_matrix(table: Table) -> np.ndarray:
    return np.concatenate([np.asarray(leaf) for leaf in table.load_leaves().leaves], axis=1)


def _build_population(table: Table, weights: Float[np.ndarray, " n"]) -> Population:
    is_copied = table.draws * table.dimension <= _MAX_COPIED_VALUES
    labels = []
    widths = []
    for variable in table.names.variables:
        # The indicator columns of a categorical variable are one input.
        variable_labels = replace(variable, levels=None).format_labels()
        labels += variable_labels
        widths += [len(variable.levels) if variable.levels else 1] * len(variable_labels)
    return Population(
        matrix=_load_matrix(table) if is_copied else TableMatrix(table),
        weights=weights,
        sample_shape=table.sample_shape,
        labels=tuple(labels),
        widths=tuple(widths),
    )


def _read_values(
    values: PyTree, samples: PyTree, rows: RowSelection
) -> tuple[Float[np.ndarray, "rows k"], Layout]:
    """A column for each output, with its rows in the order of `rows.indices`."""
    row_count = len(rows.indices)
    nodes, structure = jax.tree.flatten_with_path(values, is_leaf=is_container_leaf)
    if isinstance(values, list) and len(values) == row_count <= len(nodes):
        raise ValueError("values is a list with an entry for each run. Stack them first.")
    schema = rows.layout.schema
    value_layout = DrawLayout(draw_count=row_count, schema=schema)
    containers = []
    matrices = []
    for path, node in nodes:
        name = "values" + keystr(path)
        variables = []
        order = slice(None)
        for variable, column in list_columns(node, name, value_layout):
            if variable.name in (INDEX_WEIGHTS, CORESET_WEIGHTS):
                continue
            array = _read_column(column, name + keystr(variable.path), variable, row_count)
            if not variables and (labels := list_row_labels(node, name, value_layout)):
                order = find_run_rows(labels, _list_run_labels(samples, rows), rows.indices, name)
            variables.append(replace(variable, path=path + variable.path, shape=array.shape[1:]))
            matrices.append(array.reshape(row_count, -1)[order])
        containers.append(describe_container(node, tuple(variables), len(path)))
    if not sum(matrix.size for matrix in matrices):
        raise ValueError("values is empty: it needs at least one number for each draw.")

    matrix = np.concatenate(matrices, axis=1, dtype=float)
    if len(failed := np.flatnonzero(~np.isfinite(matrix).all(axis=1))):
        raise ValueError(
            f"values has NaN or inf in rows {_format_list(failed)} (draws "
            f"{_format_list(rows.indices[failed])}). Run those again, or leave them out: pass "
            "values[ok] with indices=coreset.indices[ok]. Failures that depend on the value "
            "bias any estimate."
        )
    return matrix, Layout(structure, tuple(containers))


def _read_column(column: Any, name: str, variable: Any, row_count: int) -> np.ndarray:
    """The values of one variable, with one leading axis of runs."""
    if (not hasattr(column, "shape") and not isinstance(column, list | tuple)) or variable.levels:
        raise TypeError(f"{name} is not numeric, or has no axis of runs. Leave it out.")
    array = np.asarray(convert_to_array(column, name))
    sample_ndim = variable.sample_ndim or 1
    if (actual_count := math.prod(array.shape[:sample_ndim])) != row_count:
        raise ValueError(
            f"{name} has {actual_count} rows, but there are {row_count} chosen draws. "
            "Pass indices= to say which draws the rows belong to."
        )
    return array.reshape(row_count, *array.shape[sample_ndim:])


def _list_run_labels(samples: PyTree, rows: RowSelection) -> list[Any]:
    """The row labels that `take` gives to the runs. Without any, the draws' indices serve."""
    taken = take_container_rows(samples, rows, lambda variable, get_values: None)
    layout = DrawLayout(draw_count=len(rows.indices), schema=rows.layout.schema)
    for node in jax.tree.leaves(taken, is_leaf=is_container_leaf):
        if labels := list_row_labels(node, "samples", layout):
            return labels
    return rows.indices.tolist()


def _get_coreset_weights(
    coreset: Coreset, indices: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"] | None:
    """Each row's weight in the coreset, if the rows are all its draws of any weight and no more."""
    chosen, positions = np.unique(np.asarray(coreset.indices), return_inverse=True)
    weights = np.bincount(positions, np.asarray(coreset.weights, float))
    if not np.isfinite(weights).all():
        raise ValueError("The coreset has NaN weights, as thin was given bad input.")
    if not (np.isin(indices, chosen).all() and np.isin(chosen[weights != 0], indices).all()):
        return None
    positions = np.searchsorted(chosen, indices)
    return weights[positions] / np.bincount(positions)[positions]


def _format_list(numbers: Int[np.ndarray, " n"]) -> str:
    listed = ", ".join(map(str, numbers[:_MAX_LISTED_ROWS]))
    hidden_count = len(numbers) - _MAX_LISTED_ROWS
    return f"{listed} and {hidden_count} more" if hidden_count > 0 else listed
