"""Traverse a pytree whose leaves are arrays, or containers that have a reader."""

import enum
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr
from jaxtyping import PyTree

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.sharding import gather_shards
from .arrays import convert_to_array, get_shape, take_array_rows
from .bookkeeping import find_bookkeeping_paths
from .layout import DrawLayout, RowSelection
from .readers import WeightReplacer, find_reader
from .row_labels import RowLabels, merge_row_labels
from .schema import Column, Shape, VariableSpec

_UNKNOWN_LAYOUT = DrawLayout()


class _FlatContainer(NamedTuple):
    nodes: list[tuple[Any, Any]]
    """The path and the value of each array, and of each container that has a reader."""
    structure: Any


def list_columns(samples: PyTree, label: str, layout: DrawLayout = _UNKNOWN_LAYOUT) -> list[Column]:
    """Every variable of a container, in order, with its unread values."""
    columns = []
    for path, node in _flatten_container(samples).nodes:
        reader = find_reader(node)
        if reader is None:
            columns.append(Column(VariableSpec(path), node))
            continue
        for variable, values in reader.list_columns(node, label + keystr(path), layout):
            columns.append(Column(replace(variable, path=path + variable.path), values))
    return columns


def read_row_labels(samples: PyTree, label: str, layout: DrawLayout) -> RowLabels:
    """The pandas or xarray labels of a container's draws. They are empty if it has none."""
    labels_by_title = {}
    for path, node in _flatten_container(samples).nodes:
        get_row_labels = getattr(find_reader(node), "get_row_labels", None)
        title = label + keystr(path)
        if get_row_labels and (labels := get_row_labels(node, title, layout)):
            labels_by_title[title] = labels
    return merge_row_labels(labels_by_title)


def list_array_shapes(samples: PyTree) -> list[Shape]:
    """The shapes of the leaves that do not say which of their axes count draws."""
    nodes, _ = _flatten_container(samples)
    return [get_shape(node) for _, node in nodes if not find_reader(node)]


def take_container_rows(
    samples: PyTree, rows: RowSelection, replace_weights: WeightReplacer
) -> PyTree:
    nodes, structure = _flatten_container(samples)
    bookkeeping_paths = find_bookkeeping_paths([path for path, _ in nodes])

    def take_node_rows(path: tuple[Any, ...], node: Any) -> Any:
        if reader := find_reader(node):

            def replace_nested_weights(variable: VariableSpec, get_values: Any) -> Any:
                return replace_weights(replace(variable, path=path + variable.path), get_values)

            return reader.take_rows(node, rows, replace_nested_weights)
        shape = get_shape(node)
        has_draws = rows.layout.is_compatible(shape[: rows.layout.count_draw_axes(shape)])
        # A temperature, or a step size that all particles share, belongs to no draw.
        if (not shape and len(nodes) > 1) or (path in bookkeeping_paths and not has_draws):
            return node
        taken = take_array_rows(node, rows)
        xp = get_array_namespace(taken)
        weights = replace_weights(VariableSpec(path), lambda: xp.asarray(taken))
        return taken if weights is None else get_array_namespace(taken, weights).asarray(weights)

    return structure.unflatten([take_node_rows(path, node) for path, node in nodes])


def flatten_arrays(samples: PyTree, label: str) -> tuple[list[AnyArray], Any]:
    """The leaves and structure of a container that can be rebuilt from numeric arrays alone."""
    nodes, structure = _flatten_container(samples)
    arrays = []
    for path, node in nodes:
        if find_reader(node):
            raise TypeError(
                f"{label} must be an array or a pytree of arrays, not a {type(node).__name__} of "
                "named variables. Pass its columns or variables as a dict of NumPy arrays."
            )
        array = gather_shards(convert_to_array(node, label + keystr(path)))
        arrays.append(get_array_namespace(array).asarray(array))
    return arrays, structure


def is_container_leaf(node: Any) -> bool:
    """True for a node that holds arrays, but must not be traversed as a pytree."""
    return _is_nested_list(node) or find_reader(node) is not None


def _flatten_container(samples: PyTree) -> _FlatContainer:
    tree = _convert_mappings(samples)
    return _FlatContainer(*jax.tree.flatten_with_path(tree, is_leaf=is_container_leaf))


def _convert_mappings(samples: PyTree) -> PyTree:
    """Replace mappings that JAX does not traverse, such as an `.npz` file, by dicts."""

    def convert_mapping(node: Any) -> Any:
        if isinstance(node, Mapping) and not find_reader(node):
            return _convert_mappings(dict(node))
        return node

    return jax.tree.map(convert_mapping, samples, is_leaf=is_container_leaf)


def _is_nested_list(node: Any) -> bool:
    """Whether `node` is an array written as a list, rather than a branch of a pytree."""
    if type(node) not in (list, tuple) or not node:
        return False
    return np.isscalar(node[0]) or isinstance(node[0], enum.Enum) or _is_nested_list(node[0])
