"""Put the columns of a table in the order of another sample's."""

import reprlib

import numpy as np

from .._backend.arrays import get_array_namespace
from .categorical import set_levels
from .schema import Schema
from .table import Table, join_columns


def match_schema(table: Table, schema: Schema, rule: str, by_position: bool = True) -> Table:
    """`table` with the variables of `schema`: by name, or by position if no name is shared.

    `rule` is the first part of any error message.
    """
    indices = {key: index for index, key in enumerate(table.names.variable_keys)}
    expected_keys = schema.variable_keys
    expected_widths = [variable.column_count for variable in schema.variables]
    if set(indices) == set(expected_keys):
        table = _reorder_variables(table, [indices[key] for key in expected_keys])
        table = _match_levels(table, schema, rule)
    elif (
        by_position
        and indices.keys().isdisjoint(expected_keys)
        and table.dimension == sum(expected_widths)
    ):
        return table
    elif [""] not in (list(indices), expected_keys):
        keys = [*expected_keys, *indices]
        unmatched = [repr(key) for key in keys if (key in indices) != (key in expected_keys)]
        raise ValueError(f"{rule}, but these have no counterpart: {', '.join(unmatched)}.")
    if table.widths != expected_widths:
        raise ValueError(
            f"{rule}, but {table.titles} have widths {table.widths}, not {expected_widths}."
        )
    variables = zip(table.titles, table.names.variables, schema.variables, strict=True)
    for title, actual, expected in variables:
        if actual.axes and expected.axes and actual.axes != expected.axes:
            raise ValueError(
                f"{rule}, but the dimensions or labels of {title} differ: it has "
                f"{reprlib.repr(dict(actual.axes))}, not {reprlib.repr(dict(expected.axes))}. "
                "Transpose or reindex it to match."
            )
    return table


def is_positional_match_safe(first: Schema, second: Schema) -> bool:
    """A lone array may be matched to a frame, whose order of columns is visible.

    A dict may not, because its keys are sorted, and so are not in the order that the user wrote.
    """
    variable_lists = (first.variables, second.variables)
    are_ordered = all(len(variables) == 1 or variables[0].in_frame for variables in variable_lists)
    return are_ordered and any(not variables[0].key for variables in variable_lists)


def split_like(table: Table, template: Table) -> Table:
    """The columns of `table`, in leaves as wide as those of `template`."""
    if table.widths == template.widths:
        return table
    matrix = join_columns(table.load_leaves().leaves)
    xp = get_array_namespace(matrix)
    return table._replace(
        leaves=xp.split(matrix, np.cumsum(template.widths)[:-1], axis=1),
        names=table.names._replace(variables=template.names.variables),
    )


def _reorder_variables(table: Table, order: list[int]) -> Table:
    variables = tuple(table.names.variables[index] for index in order)
    return table._replace(
        leaves=[table.leaves[index] for index in order],
        names=table.names._replace(variables=variables),
    )


def _match_levels(table: Table, schema: Schema, rule: str) -> Table:
    variables = zip(table.titles, table.names.variables, schema.variables, strict=True)
    for title, actual, expected in variables:
        if (actual.levels is None) != (expected.levels is None):
            raise ValueError(f"{rule}, but {title} is categorical in only one of the two.")
    levels = {variable.key: variable.levels for variable in schema.variables if variable.levels}
    return set_levels(table, levels, rule)
