"""The names and shapes of a sample's variables, which coresets and kernels remember."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import keystr
from jaxtyping import Int

Shape = tuple[int, ...]


@dataclass(frozen=True)
class VariableSpec:
    """The name of one array or column of a container, and the layout of one draw of it."""

    path: tuple[Any, ...] = ()
    title: str = ""
    """The name of a lone series or array, which is shown but not matched."""
    shape: Shape = ()
    axes: tuple[tuple[str, tuple[str, ...]], ...] | None = None
    """The name and labels of each axis of `shape`, if the container has those."""
    in_frame: bool = False
    sample_ndim: int | None = field(default=None, compare=False)
    """The number of draw axes, if the container determines it."""
    sample_dims: tuple[str, ...] = field(default=(), compare=False)
    """The names of the draw axes, if the container names them."""
    levels: tuple[str, ...] | None = None
    """For a categorical variable, the level of each indicator column."""

    @property
    def key(self) -> str:
        """The name within the container, by which variables are matched. A lone array has none."""
        return keystr(self.path, simple=True, separator=".")

    @property
    def name_parts(self) -> tuple[str, ...]:
        """The last part of the key. A column of a pandas MultiIndex has one part for each level."""
        name = getattr(self.path[-1], "key", None) if self.path else None
        if isinstance(name, tuple):
            return tuple(str(part) for part in name if part != "") or ("",)
        return (keystr(self.path[-1:], simple=True),)

    @property
    def name(self) -> str:
        return self.name_parts[-1]

    @property
    def column_count(self) -> int:
        return math.prod(self.shape) * (1 if self.levels is None else len(self.levels))

    def format_labels(self) -> list[str]:
        """A label for each column, such as `theta[0]` or `model=SIR`."""
        labels = [self.key or self.title or "x"]
        if self.shape:
            ticks = [ticks for _, ticks in self.axes] if self.axes else map(range, self.shape)
            indices = itertools.product(*ticks)
            labels = [f"{labels[0]}[{', '.join(map(str, index))}]" for index in indices]
        if self.levels is None:
            return labels
        return [f"{label}={level}" for label in labels for level in self.levels]


class Schema(NamedTuple):
    """What a coreset or a fitted kernel remembers of the container that it came from."""

    variables: tuple[VariableSpec, ...]
    weights: str | None = None
    """The key of the variable that held the weights, if one did."""

    @property
    def variable_keys(self) -> list[str]:
        return [variable.key for variable in self.variables]


class Factorisation(NamedTuple):
    codes: Int[np.ndarray, "..."]
    """For each value, its index in `distinct_values`, or -1 if it is missing."""
    distinct_values: list[Any]


@dataclass(frozen=True)
class Categorical:
    """The values of a column whose dtype is categorical or text."""

    shape: Shape
    factorise: Callable[[], Factorisation]
    """Runs only if the variable is used."""
    is_text: bool
    """False if the dtype declares categories, which may then be numbers."""


class Column(NamedTuple):
    """One variable of a container, with its values as the container holds them."""

    variable: VariableSpec
    values: Any
    """An array of any library, a `Categorical`, or None for a type that cannot be read."""


def normalise_name(name: str) -> str:
    """A column name without letter case, and without the spaces, quotes or `#` of a header."""
    return name.strip(" \t\r\n\xa0\ufeff\"'#").casefold()
