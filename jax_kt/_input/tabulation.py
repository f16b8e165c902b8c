"""Convert selected columns to a `Table`, without reading large numeric arrays."""

from dataclasses import replace
from typing import Any

from jax.tree_util import keystr
from jaxtyping import PyTree

from .._validation import is_traced
from .arrays import convert_to_array, convert_to_matrix
from .categorical import encode_levels, is_categorical
from .columns import select_named_columns
from .containers import list_columns, read_row_labels
from .layout import DrawLayout, format_shape
from .row_labels import find_row_order
from .schema import Column, Schema, Shape
from .table import Table
from .weight_names import CORESET_WEIGHTS, INDEX_WEIGHTS


def encode_columns(columns: list[Column], label: str, schema: Schema | None) -> list[Column]:
    """The columns as numeric arrays. What is categorical in `schema` is so here too."""
    variables = schema.variables if schema else ()
    categorical_keys = {variable.key for variable in variables if variable.levels is not None}
    encoded = []
    for variable, values in columns:
        title = label + keystr(variable.path)
        was_categorical = variable.key in categorical_keys and not is_traced(values)
        if was_categorical or is_categorical(values):
            indicators, levels = encode_levels(values, title, is_new=not was_categorical)
            encoded.append(Column(replace(variable, levels=levels), indicators))
        else:
            encoded.append(Column(variable, convert_to_array(values, title)))
    return encoded


def get_value_shape(column: Column) -> Shape:
    """The shape of an encoded column, without its axis of levels."""
    shape = tuple(column.values.shape)
    return shape if column.variable.levels is None else shape[:-1]


def build_table(columns: list[Column], label: str, layout: DrawLayout) -> Table:
    """A table of encoded columns, whose draws must agree with each other and with `layout`."""
    leaves = []
    variables = []
    draw_shapes = {}
    for column in columns:
        title = label + keystr(column.variable.path)
        shape = get_value_shape(column)
        ndim = column.variable.sample_ndim or layout.sample_ndim or layout.count_draw_axes(shape)
        if len(shape) < ndim:
            raise ValueError(f"sample_ndim is 2, but {title} has shape {shape}.")
        if not layout.is_compatible(shape[:ndim]):
            raise ValueError(
                f"{title} has {format_shape(shape[:ndim])} rows, but there are "
                f"{layout.format_draw_count()} draws."
            )
        leaves.append(convert_to_matrix(column.values, ndim))
        variables.append(replace(column.variable, shape=shape[ndim:]))
        draw_shapes[title] = shape[:ndim]
    sample_shapes = {shape for shape in draw_shapes.values() if len(shape) > 1}
    if len(set(map(len, leaves))) > 1 or len(sample_shapes) > 1:
        lengths = [f"{title} has {format_shape(shape)}" for title, shape in draw_shapes.items()]
        raise ValueError(
            f"The variables of {label} must have the same length, one row for each draw: "
            f"{', '.join(lengths)}."
        )
    if not any(leaf.shape[1] for leaf in leaves) or not len(leaves[0]):
        shapes = [tuple(leaf.shape) for leaf in leaves]
        raise ValueError(
            f"{label} is empty: it needs at least one draw of one coordinate, but its variables "
            f"have shapes {shapes}."
        )
    return Table(leaves, Schema(tuple(variables)), label, next(iter(sample_shapes), ()))


def build_numeric_table(columns: list[Column], label: str, layout: DrawLayout) -> Table:
    """A table of columns for which categories make no sense, such as weights or scores."""
    arrays = [
        Column(variable, convert_to_array(values, label + keystr(variable.path)))
        for variable, values in columns
    ]
    return build_table(arrays, label, layout)


def read_aligned_values(
    values: PyTree, table: Table, label: str, *, by_name: bool = False
) -> Table:
    """Numbers that have one row for each draw of `table`, in the order of its row labels.

    With `by_name`, and if `values` has any variable of `table`, its other variables are left out.
    """
    columns = list_columns(values, label, table.layout)
    keys = set(table.names.variable_keys) if by_name else set()
    selected = [column for column in columns if column.variable.key in keys]
    if not selected:
        weight_names = (INDEX_WEIGHTS, CORESET_WEIGHTS)
        selected = [column for column in columns if column.variable.name not in weight_names]
    aligned = build_numeric_table(selected, label, table.layout)
    order = find_row_order(
        labels=read_row_labels(values, label, table.layout),
        sample_labels=table.row_labels,
        draw_shape=table.sample_shape or (table.draws,),
        label=label,
    )
    return aligned if order is None else aligned.take_rows(order)


def read_named_values(samples: PyTree, names: Any, table: Table, argument: str) -> Table:
    """The variables of `samples` that `argument` names. `table` was read from `samples`."""
    columns = list_columns(samples, table.label, table.layout)
    selected = select_named_columns(columns, names, argument, table.label)
    return build_table(encode_columns(selected, table.label, None), table.label, table.layout)
