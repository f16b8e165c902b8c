"""Align the scores of a sample with its variables."""

import itertools
from dataclasses import replace

from jaxtyping import PyTree

from .columns import format_keys
from .matching import is_positional_match_safe, match_schema
from .schema import Schema
from .table import Table
from .tabulation import read_aligned_values

_RULE = "scores must have the structure of the samples"


def open_scores(scores: PyTree, table: Table, *, is_reordered: bool) -> Table:
    """The scores with the columns of `table`.

    `is_reordered` says that `table` does not have its container's order of variables, so that
    the order of an unnamed array is unclear.
    """
    score_table = _read_score_values(scores, table)
    if is_reordered and not score_table.names.variables[0].key:
        raise ValueError(
            f"scores is an unnamed array, but the variables of {table.label} are reordered to "
            f"{table.names.variable_keys}, so scores need their names. Pass a dict or a frame."
        )
    return _match_scores(score_table, table)


def open_flat_scores(scores: PyTree, table: Table) -> Table:
    """Like `open_scores`, but an unnamed array is in the order of `table`, as a coreset's is."""
    score_table = _read_score_values(scores, table)
    if score_table.names.variables[0].key:
        return _match_scores(score_table, table)
    return match_schema(score_table, table.names, _RULE)


def _read_score_values(scores: PyTree, table: Table) -> Table:
    categorical = [variable for variable in table.names.variables if variable.levels is not None]
    if categorical:
        raise ValueError(
            f"scores= cannot apply to the categorical variables {format_keys(categorical)}, which "
            "have no gradient. List the other columns as variables=."
        )
    return read_aligned_values(scores, table, "scores", by_name=True)


def _match_scores(score_table: Table, table: Table) -> Table:
    schema = table.names
    if set(schema.variable_keys).isdisjoint(score_table.names.variable_keys):
        # The keys of a sampler's state begin with "position", and those of its gradient do not.
        relative_schema = _remove_common_prefix(schema)
        if set(relative_schema.variable_keys) == set(score_table.names.variable_keys):
            schema = relative_schema
    by_position = is_positional_match_safe(schema, score_table.names)
    return match_schema(score_table, schema, _RULE, by_position)


def _remove_common_prefix(schema: Schema) -> Schema:
    parents = [variable.path[:-1] for variable in schema.variables]
    keys_by_depth = zip(*parents, strict=False)
    depth = len(list(itertools.takewhile(lambda keys: len(set(keys)) == 1, keys_by_depth)))
    variables = [replace(variable, path=variable.path[depth:]) for variable in schema.variables]
    return Schema(tuple(variables))
