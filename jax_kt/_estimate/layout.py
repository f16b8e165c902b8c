"""The containers that the values came in, so that results can be structured like them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import GetAttrKey
from jaxtyping import Bool, Float, PyTree

from .._input.schema import VariableSpec


class Coordinate(NamedTuple):
    """A coordinate of an xarray object that does not vary with the draws."""

    name: str
    dims: tuple[str, ...]
    values: Any


class Container(NamedTuple):
    """One leaf of the values' pytree.

    Attributes:
        kind: "array", "pandas", "frame", "DataArray" or "Dataset".
        attributes: For each variable of an xarray object, the attributes that are text.
    """

    kind: str
    variables: tuple[VariableSpec, ...]
    coordinates: tuple[Coordinate, ...] = ()
    attributes: tuple[dict[str, str], ...] = ()


class Axis(NamedTuple):
    """A leading axis of a result, such as that of several quantiles."""

    name: str
    labels: Sequence[Any] | np.ndarray


class Layout(NamedTuple):
    """`structure` is the `PyTreeDef` whose leaves are the `containers`."""

    structure: Any
    containers: tuple[Container, ...]

    @property
    def labels(self) -> list[str]:
        """The name of each output."""
        return [
            label for variable, _ in self.iterate_variables() for label in _format_labels(variable)
        ]

    def iterate_variables(self) -> Iterator[tuple[VariableSpec, slice]]:
        """Each variable, with its columns among the outputs."""
        start = 0
        for container in self.containers:
            for variable in container.variables:
                yield variable, slice(start, start + math.prod(variable.shape))
                start += math.prod(variable.shape)

    def build_tree(self, numbers: Float[np.ndarray, "*rows k"], axis: Axis | None = None) -> PyTree:
        """Structure `numbers` like one row of the values, or with `axis`, like several rows."""
        arrays = (
            numbers[..., columns].reshape((*numbers.shape[:-1], *variable.shape)).copy()[()]
            for variable, columns in self.iterate_variables()
        )
        return self.structure.unflatten([
            _build_container(container, [next(arrays) for _ in container.variables], axis)
            for container in self.containers
        ])  # fmt: skip

    def select_outputs(self, output: Any) -> Bool[np.ndarray, " k"]:
        """A mask of the outputs that `output` names. An integer that is no name counts outputs."""
        labels = np.array(self.labels)
        if output is None:
            return np.ones(len(labels), bool)
        is_selected = np.zeros(len(labels), bool)
        for entry in [output] if np.ndim(output) == 0 else output:
            name = str(entry)
            matches = np.array([
                label == name or label.startswith((f"{name}[", f"{name}.")) for label in labels
            ])  # fmt: skip
            is_index = np.issubdtype(np.asarray(entry).dtype, np.integer)
            if not matches.any() and is_index and -len(labels) <= entry < len(labels):
                matches[entry] = True
            if not matches.any():
                names = [get_variable_name(variable) for variable, _ in self.iterate_variables()]
                raise ValueError(
                    f"output={entry!r} is not among the {len(labels)} outputs, of the variables "
                    f"{', '.join(map(repr, names[:30]))}."
                )
            is_selected |= matches
        if not is_selected.any():
            raise ValueError(f"output={output!r} must name at least one output.")
        return is_selected

    def read_thresholds(
        self, threshold: Any, name: str, is_selected: Bool[np.ndarray, " k"]
    ) -> Float[np.ndarray, "*thresholds k"]:
        """One row of thresholds, or several if `threshold` cannot be read as one row."""
        try:
            try:
                thresholds = self._read_row(threshold, is_selected)
            except (LookupError, AttributeError, TypeError, ValueError):
                thresholds = self._read_rows(threshold, is_selected)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a number, be structured like one row of the values, or be a "
                f"sequence of those, but is {threshold!r}."
            ) from error
        if np.isnan(thresholds).any():
            raise ValueError(f"{name} must not be NaN, but is {threshold!r}.")
        return thresholds

    def _read_row(self, row: Any, is_selected: Bool[np.ndarray, " k"]) -> Float[np.ndarray, " k"]:
        numbers = np.zeros(len(is_selected))
        for variable, columns in self.iterate_variables():
            if is_selected[columns].any():
                part = _follow_path(row, variable.path)
                numbers[columns] = np.broadcast_to(part, variable.shape).ravel()
        return numbers

    def _read_rows(
        self, rows: Any, is_selected: Bool[np.ndarray, " k"]
    ) -> Float[np.ndarray, "thresholds k"]:
        """From a sequence of rows, or from a tree whose arrays have a leading axis."""
        if isinstance(rows, list | tuple | range) or hasattr(rows, "__array_namespace__"):
            return np.stack([self._read_row(row, is_selected) for row in rows])
        parts = {
            (columns.start, columns.stop): (_follow_path(rows, variable.path), variable.shape)
            for variable, columns in self.iterate_variables()
            if is_selected[columns].any()
        }
        count = max(len(part) for part, _ in parts.values() if part.ndim)
        numbers = np.zeros((count, len(is_selected)))
        for (start, stop), (part, shape) in parts.items():
            # Transposed, the leading axis is the one that broadcasting aligns.
            part = np.broadcast_to(part.T, (count, *shape)[::-1]).T
            numbers[:, start:stop] = part.reshape(count, -1)
        return numbers

    def convert_objects_to_text(self) -> "Layout":
        """Files hold no Python objects, so coordinates of those or of text become lists of text."""

        def convert_coordinate(coordinate: Coordinate) -> Coordinate:
            values = np.asarray(coordinate.values)
            is_text = values.dtype.kind in "OSUT"
            return coordinate._replace(values=_convert_to_text(values) if is_text else values)

        containers = tuple(
            container._replace(coordinates=tuple(map(convert_coordinate, container.coordinates)))
            for container in self.containers
        )
        return self._replace(containers=containers)


def describe_container(node: Any, variables: tuple[VariableSpec, ...], depth: int) -> Container:
    """`node` is a leaf of the values' pytree, and its path has `depth` keys."""
    if all(len(variable.path) == depth and variable.axes is None for variable in variables):
        return Container("array", variables)
    kind = get_container_kind(node)
    if kind not in ("DataArray", "Dataset"):
        return Container(kind, variables)
    group = get_xarray_group(node)
    inner_dims = {name for variable in variables for name, _ in variable.axes or ()}
    coordinates = tuple(
        Coordinate(str(name), tuple(map(str, coordinate.dims)), coordinate.to_numpy())
        for name, coordinate in group.coords.items()
        if set(map(str, coordinate.dims)) <= inner_dims
    )
    arrays = [group if kind == "DataArray" else group[each.path[-1].key] for each in variables]
    attributes = tuple(
        {str(name): text for name, text in array.attrs.items() if isinstance(text, str)}
        for array in arrays
    )
    return Container(kind, variables, coordinates, attributes)


def get_container_kind(node: Any) -> str:
    libraries = {base.__module__.partition(".")[0] for base in type(node).__mro__}
    if libraries & {"xarray", "arviz"}:
        return "DataArray" if hasattr(type(node), "variable") else "Dataset"
    return "pandas" if "pandas" in libraries else "frame"


def get_xarray_group(node: Any) -> Any:
    """The posterior group of an ArviZ object, and any other xarray object itself."""
    has_groups = hasattr(type(node), "groups")
    return node["posterior"] if has_groups and "posterior" in node else node


def get_variable_name(variable: VariableSpec) -> str:
    return variable.key or variable.title or "values"


def _format_labels(variable: VariableSpec) -> list[str]:
    return replace(variable, title=get_variable_name(variable)).format_labels()


def _build_container(container: Container, arrays: list[Any], axis: Axis | None) -> Any:
    if container.kind == "array":
        return arrays[0] if arrays else None
    if container.kind in ("DataArray", "Dataset"):
        return _build_xarray(container, arrays, axis)
    names = [variable.path[-1].key for variable in container.variables]
    columns = dict(zip(names, arrays, strict=True))
    if container.kind == "frame":
        return columns
    import pandas as pd

    if axis is None:
        return pd.Series(columns)
    return pd.DataFrame(columns, index=pd.Index(axis.labels, name=axis.name))


def _build_xarray(container: Container, arrays: list[Any], axis: Axis | None) -> Any:
    import xarray as xr

    coordinates = {
        each.name: (each.dims, np.asarray(each.values)) for each in container.coordinates
    }
    inner_dims = [[name for name, _ in variable.axes or ()] for variable in container.variables]
    leading_dims = []
    if axis is not None:
        is_taken = axis.name in coordinates or any(axis.name in dims for dims in inner_dims)
        leading_dims = [f"{axis.name}_" if is_taken else axis.name]
        coordinates[leading_dims[0]] = (tuple(leading_dims), np.asarray(axis.labels))
    variables = [
        xr.Variable(leading_dims + dims, array, attributes)
        for dims, array, attributes in zip(inner_dims, arrays, container.attributes, strict=True)
    ]
    if container.kind == "DataArray":
        return xr.DataArray(variables[0], coordinates, name=container.variables[0].title or None)
    names = [variable.path[-1].key for variable in container.variables]
    return xr.Dataset(dict(zip(names, variables, strict=True)), coordinates)


def _follow_path(tree: Any, path: tuple[Any, ...]) -> np.ndarray:
    """The numbers at `path`. A lone number on the way stands for its whole branch."""
    for key in path:
        if np.isscalar(tree) or getattr(tree, "ndim", None) == 0:
            break
        if isinstance(key, GetAttrKey):
            tree = getattr(tree, key.name)
        else:
            tree = tree[key.key if hasattr(key, "key") else key.idx]
    return np.asarray(tree, float)


def _convert_to_text(values: np.ndarray) -> Any:
    """Nested lists of strings, or one string for a scalar."""
    return values.astype(str).tolist()
