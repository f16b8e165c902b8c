"""Pytree structures and path keys as JSON. The classes of a user's containers are not stored."""

import collections
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

PATH_KEY_CLASSES = {
    cls.__name__: cls for cls in (DictKey, GetAttrKey, SequenceKey, FlattenedIndexKey)
}
_LABEL_ATTRIBUTES = {
    DictKey: "key",
    GetAttrKey: "name",
    SequenceKey: "idx",
    FlattenedIndexKey: "key",
}
_MAPPING_CLASSES = {"dict": dict, "OrderedDict": collections.OrderedDict}


def encode_path_key(path_key: Any) -> Any:
    """The key's label. One that JSON lacks, such as a date, becomes the text that matches it."""
    return _encode_label(getattr(path_key, _LABEL_ATTRIBUTES[type(path_key)]))


def _encode_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return ["tuple", [_encode_label(part) for part in label]]
    if isinstance(label, np.generic):
        label = label.item()
    return label if isinstance(label, str | int | float | None) else str(label)


def decode_label(entry: Any) -> Any:
    match entry:
        case ["tuple", list(parts)]:
            return tuple(map(decode_label, parts))
        case str() | int() | float() | None:
            return entry
    raise ValueError(f"a variable has the invalid label {entry!r}")


def encode_structure(structure: Any) -> Any:
    """A leaf is its index, and any other node is [class name, labels, children]."""
    return _encode_node(structure.unflatten(range(structure.num_leaves)))


def _encode_node(node: Any) -> Any:
    if node is None or isinstance(node, int):
        return node
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    class_name = type(node).__name__
    if isinstance(node, dict):
        # JAX sorts the keys of all other mappings, as it does those of a dict.
        class_name = "OrderedDict" if isinstance(node, collections.OrderedDict) else "dict"
    labels = [encode_path_key(path_key) for (path_key,), _ in children]
    return [class_name, labels, [_encode_node(child) for _, child in children]]


def decode_structure(entry: Any) -> Any:
    """A user's class becomes a named tuple with the same fields."""
    return jax.tree.structure(_decode_node(entry))


def _decode_node(entry: Any) -> Any:
    match entry:
        case int() | None:
            return entry
        case ["list", list(), list(children)]:
            return list(map(_decode_node, children))
        case ["tuple", list(), list(children)]:
            return tuple(map(_decode_node, children))
        case [str(class_name), list(labels), list(children)]:
            labels = list(map(decode_label, labels))
            children = list(map(_decode_node, children))
            if class_name in _MAPPING_CLASSES:
                return _MAPPING_CLASSES[class_name](zip(labels, children, strict=True))
            return collections.namedtuple(class_name, map(str, labels), rename=True)(*children)
    raise ValueError(f"the stream's structure has the invalid node {entry!r}")
