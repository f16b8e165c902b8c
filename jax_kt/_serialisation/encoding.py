"""Objects as a JSON layout and named arrays. An entry of the layout is a scalar or [tag, body]."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from .._kernels.base import Kernel, convert_to_kernel
from .arrays import get_storage_dtype
from .kernel_leaves import restore_kernel
from .records import RECORD_NAMES, IncompatibleFileError, build_record, check_record, get_fields
from .schema import RECORDS
from .structure import (
    PATH_KEY_CLASSES,
    decode_label,
    decode_structure,
    encode_path_key,
    encode_structure,
)

_USER_KERNEL_TAG = "own kernel"


def encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Return the layout of `value`, and add its arrays to `arrays`."""
    if isinstance(value, np.ndarray | jax.Array):
        name = str(len(arrays))
        array = np.asarray(value)
        arrays[name] = array.view(get_storage_dtype(array.dtype))
        return ["array", [name, array.dtype.name, isinstance(value, jax.Array), array.shape]]
    if type(value) in RECORD_NAMES:
        # What `load` would reject must fail now, while the object still exists.
        check_record(value)
        fields = {name: encode_value(field, arrays) for name, field in get_fields(value).items()}
        return [RECORD_NAMES[type(value)], fields]
    if isinstance(value, Kernel):
        leaves = jax.tree.leaves(eqx.filter(value, eqx.is_array))
        return [_USER_KERNEL_TAG, encode_value(leaves, arrays)]
    if isinstance(value, PyTreeDef):
        return ["structure", encode_structure(value)]
    if type(value) in PATH_KEY_CLASSES.values():
        return [type(value).__name__, encode_path_key(value)]
    if type(value) in (list, tuple):
        return [type(value).__name__, [encode_value(item, arrays) for item in value]]
    if type(value) is dict:
        return ["dict", encode_value(list(value.items()), arrays)]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, np.bool_ | np.number):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(f"The file format has no record for a value of type {type(value).__name__}.")


@dataclasses.dataclass(frozen=True)
class Decoder:
    read_named_array: Callable[[str], np.ndarray]
    file_format: int

    def decode_value(self, entry: Any, template: Any = None) -> Any:
        """Build the value of a layout `entry`. `template` is the matching part of `like`."""
        match entry:
            case str() | int() | float() | None:
                return entry
            case ["array", [str(name), str(dtype_name), bool(is_jax_array), *shapes]]:
                return self._decode_array(name, jnp.dtype(dtype_name), is_jax_array, shapes)
            case ["list", list(items)]:
                return self._decode_items(items, template)
            case ["tuple", list(items)]:
                return tuple(self._decode_items(items, template))
            case ["dict", items]:
                return dict(self.decode_value(items))
            case ["dtype", str(dtype_name)]:
                return jnp.dtype(dtype_name)
            case ["structure", body]:
                is_same = isinstance(template, PyTreeDef) and encode_structure(template) == body
                return template if is_same else decode_structure(body)
            case [str(tag), body] if tag in PATH_KEY_CLASSES:
                return PATH_KEY_CLASSES[tag](decode_label(body))
            case [str(tag), ["list", _] as body] if tag == _USER_KERNEL_TAG:
                return self._decode_user_kernel(body, template)
            case [str(tag), dict(body)] if tag in RECORDS:
                return self._decode_record(tag, body, template)
        raise ValueError(f"the layout has the invalid entry {reprlib.repr(entry)}")

    def _decode_array(self, name: str, dtype: np.dtype, is_jax_array: bool, shapes: list) -> Any:
        array = self.read_named_array(name)
        # The layout of format 1 has no shape.
        expected_shapes = [] if self.file_format == 1 else [list(array.shape)]
        if array.dtype != get_storage_dtype(dtype) or shapes != expected_shapes:
            raise ValueError(
                f"array {name} has dtype {array.dtype} and shape {array.shape}, unlike its layout"
            )
        array = array.view(dtype)
        # Without x64, 64-bit arrays stay in NumPy so that they lose no precision.
        is_supported = jax.dtypes.canonicalize_dtype(dtype) == dtype
        return jax.device_put(array) if is_jax_array and is_supported else array

    def _decode_items(self, items: list, template: Any) -> list:
        if not isinstance(template, list | tuple) or len(template) != len(items):
            template = [None] * len(items)
        return list(map(self.decode_value, items, template))

    def _decode_record(self, record_name: str, body: dict[str, Any], template: Any) -> Any:
        templates = get_fields(template) if type(template) in RECORD_NAMES else {}
        if callable(template):
            # `like` may be the kernel alone.
            templates["kernel"] = template
        fields = {name: self.decode_value(body[name], templates.get(name)) for name in body}
        return build_record(record_name, fields, self.file_format)

    def _decode_user_kernel(self, body: Any, template: Any) -> Kernel:
        leaves = self.decode_value(body)
        if not all(map(eqx.is_array, leaves)):
            raise ValueError("a user-defined kernel has a parameter that is not an array")
        if not callable(template):
            raise IncompatibleFileError(
                "the file has a user-defined kernel, whose code it cannot hold. Pass it as like="
            )
        return restore_kernel(convert_to_kernel(template), leaves, eqx.is_array, check_shapes=True)
