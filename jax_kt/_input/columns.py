"""Select the variables that are used for selection, and the one that holds the weights."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

from .bookkeeping import find_bookkeeping_variables, get_top_level
from .schema import Column, Schema, VariableSpec, normalise_name
from .weight_names import is_reserved_weight_name

_MAX_LISTED_NAMES = 30


def is_column_name(value: Any) -> bool:
    """True for a string, an integer label, or the tuple of a MultiIndex column."""
    if isinstance(value, tuple):
        return any(isinstance(part, str) for part in value)
    return isinstance(value, str | numbers.Integral) and not isinstance(value, bool)


def find_weight_column(
    columns: list[Column], name: Any, schema: Schema | None, label: str
) -> Column | None:
    """The column called `name`, else the one in `schema`, else one with a reserved name."""
    if name is not None:
        matches = select_named_columns(columns, [name], "weights", label)
        if len(matches) > 1:
            keys = format_keys([column.variable for column in matches])
            raise ValueError(f"weights={name!r} must name one column, but matches {keys}.")
        return matches[0]
    by_key = {column.variable.key: column for column in columns}
    if schema and schema.weights in by_key:
        return by_key[schema.weights]
    for key, column in by_key.items():
        if is_reserved_weight_name(column.variable.name) or _is_smc_weights(key, by_key):
            return column
    return None


def select_named_columns(
    columns: list[Column], names: Any, argument: str, label: str
) -> list[Column]:
    """The columns that `names` lists, in that order. `argument` is its name in error messages."""
    by_key = {column.variable.key: column for column in columns}
    selected = {}
    for name in [names] if isinstance(names, str | numbers.Integral) else names:
        matches = [by_key[str(name)]] if str(name) in by_key else _find_parts(columns, name)
        if not matches:
            keys = format_keys([column.variable for column in columns])
            raise ValueError(
                f"{argument} names {name!r}, but {label} has {keys if any(by_key) else 'no names'}."
            )
        selected |= {column.variable: column for column in matches}
    return list(selected.values())


def select_schema_columns(columns: list[Column], schema: Schema) -> list[Column]:
    """The columns that `schema` also has, in its order."""
    by_key = {column.variable.key: column for column in columns}
    return [by_key[key] for key in schema.variable_keys if key in by_key]


def select_parameter_columns(columns: list[Column]) -> list[Column]:
    bookkeeping_variables = find_bookkeeping_variables(columns)
    return [column for column in columns if column.variable not in bookkeeping_variables]


def format_keys(variables: list[VariableSpec]) -> str:
    keys = [repr(variable.key) for variable in variables[:_MAX_LISTED_NAMES]]
    return ", ".join(keys + ["..."] * (len(variables) > _MAX_LISTED_NAMES))


def _find_parts(columns: list[Column], name: Any) -> list[Column]:
    """A name selects all its parts, as "theta" does for "theta.1", "theta[1]" and ("theta", 1)."""
    if isinstance(name, tuple):
        parts = tuple(map(str, name))
        return [column for column in columns if column.variable.name_parts[: len(parts)] == parts]

    def find_matches(convert_name: Callable[[Any], str]) -> list[Column]:
        prefix = convert_name(str(name))
        return [
            column
            for column in columns
            if _is_part(column.variable, convert_name(column.variable.key), prefix)
        ]

    return find_matches(str) or find_matches(normalise_name)


def _is_part(variable: VariableSpec, key: str, name: str) -> bool:
    top_level_names = (get_top_level(variable), variable.name_parts[0])
    is_top_level = len(variable.path) == 1 and name in top_level_names
    return is_top_level or key == name or key.startswith((f"{name}.", f"{name}["))


def _is_smc_weights(key: str, keys: Iterable[str]) -> bool:
    """True for the `weights` of a BlackJAX SMC state, which has `particles` as a sibling."""
    parent, _, name = key.rpartition(".")
    if name != "weights":
        return False
    particles = f"{parent}.particles" if parent else "particles"
    return any(other == particles or other.startswith(f"{particles}.") for other in keys)
