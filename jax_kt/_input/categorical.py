"""Encode a categorical variable as one 0/1 indicator column for each level."""

import enum
import itertools
import math
import re
import unicodedata
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from .arrays import is_missing
from .schema import Categorical, Factorisation
from .table import Table

MAX_LEVELS = 100
# Above this many levels, a column with under two rows for each level is taken for an identifier.
_MAX_RARE_LEVELS = 20
# Above this many, text that looks like numbers is a numeric column that was parsed wrongly.
_MAX_NUMERIC_LEVELS = 10
_NUMERIC_TEXT = re.compile(r"\W*\d[\d\s.,']*([eE][+-]?\d+)?\W*")


def is_categorical(values: Any) -> bool:
    """True for declared categories, strings and enum members."""
    if isinstance(values, Categorical) or _has_declared_levels(values):
        return True
    if isinstance(values, jax.Array):
        return False
    if isinstance(values, list | tuple):
        return bool(values) and (_is_label(values[0]) or is_categorical(values[0]))
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    if kind != "O":
        return kind in ("U", "S", "T") and bool(values.shape)
    present_values = (value for value in np.asarray(values).flat if not is_missing(value))
    return _is_label(next(present_values, None))


def encode_levels(
    values: Any, title: str, is_new: bool
) -> tuple[Shaped[np.ndarray, "... levels"], tuple[str, ...]]:
    """The indicators, on a new last axis, and the sorted levels. A missing value gives NaN.

    `is_new` says that no earlier sample had this variable, so it may be an identifier.
    """
    codes, distinct_values = (
        values.factorise() if isinstance(values, Categorical) else _factorise_values(values)
    )
    labels = [_format_level(value) for value in distinct_values]
    levels = tuple(sorted(set(labels)))
    if is_new and not _has_declared_levels(values):
        _reject_numeric_text(levels, title)
    is_identifier = is_new and len(levels) > max(_MAX_RARE_LEVELS, codes.size / 2)
    if is_identifier or len(levels) > MAX_LEVELS:
        raise ValueError(
            f"{title} has {len(levels):,} distinct labels in {codes.size:,} values, such as "
            f"{levels[0]!r} and {levels[-1]!r}: too many to match as categories. If it is an "
            "identifier, list the other columns as variables=. If it was read from a file, check "
            "the header and the separator."
        )
    # A variable with no value at all still needs a column for its NaN.
    levels = levels or ("",)
    indicators = np.eye(len(levels), dtype=np.uint8)[[levels.index(label) for label in labels]]
    if (codes < 0).any():
        indicators = np.vstack([indicators, np.full(len(levels), np.nan, np.float32)])
    return indicators.take(codes, axis=0), levels


def set_levels(table: Table, levels_by_key: dict[str, tuple[str, ...]], rule: str) -> Table:
    """`table` with these levels for its categorical variables. A level that it lacks is all 0."""
    leaves = list(table.leaves)
    variables = list(table.names.variables)
    for index, variable in enumerate(variables):
        levels = levels_by_key.get(variable.key)
        if variable.levels is None or levels is None or levels == variable.levels:
            continue
        if unknown_levels := sorted(set(variable.levels) - set(levels)):
            raise ValueError(
                f"{rule}, but {table.titles[index]} has the levels {unknown_levels}, which are "
                f"not among {list(levels)}."
            )
        cell_shape = (table.draws, math.prod(variable.shape))
        indicators = np.zeros((*cell_shape, len(levels)), leaves[index].dtype)
        level_indices = [levels.index(level) for level in variable.levels]
        indicators[..., level_indices] = leaves[index][:].reshape(*cell_shape, -1)
        leaves[index] = indicators.reshape(table.draws, -1)
        variables[index] = replace(variable, levels=levels)
    return table._replace(leaves=leaves, names=table.names._replace(variables=tuple(variables)))


def _factorise_values(values: Any) -> Factorisation:
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    cells = array.ravel().tolist()
    distinct_values = [cell for cell in set(cells) if not is_missing(cell)]
    indices = {value: index for index, value in enumerate(distinct_values)}
    codes = np.fromiter(map(indices.get, cells, itertools.repeat(-1)), int)
    return Factorisation(codes.reshape(array.shape), distinct_values)


def _reject_numeric_text(levels: tuple[str, ...], title: str) -> None:
    other_levels = [level for level in levels if not _NUMERIC_TEXT.fullmatch(level)]
    if len(levels) - len(other_levels) > max(_MAX_NUMERIC_LEVELS, len(other_levels)):
        raise ValueError(
            f"{title} holds numbers as text, among them {(other_levels or levels)[0]!r}. Convert "
            "it to numbers, after checking the file for extra header rows, error cells and decimal "
            "commas. If the values are labels, give the column a categorical dtype, or list the "
            "other columns as variables=."
        )


def _has_declared_levels(values: Any) -> bool:
    if isinstance(values, Categorical):
        return not values.is_text
    # pandas' Categorical and CategoricalIndex may be leaves of a pytree.
    return str(getattr(values, "dtype", "")) == "category"


def _is_label(value: Any) -> bool:
    return isinstance(value, str | bytes | enum.Enum)


def _format_level(value: Any) -> str:
    """The same text for one level in every library: 1.0 and 1, or b"a" and "a"."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value)).strip()
