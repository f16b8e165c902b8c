"""Streams that `equinox.tree_serialise_leaves` wrote: arrays in pytree order, without names.

The arrays are the stream's format number, its kernel, its origins and its state. Their order for
each stream format is fixed here by stored name, so it does not depend on the current classes.
"""

import io
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._execution.stream import Stream
from .._execution.stream_state import WITHOUT_SCORES
from .._kernels.base import Kernel
from .._kernels.radial import Gaussian
from .arrays import read_array
from .kernel_leaves import is_default_kernel, restore_kernel
from .migrations import FILE_FORMAT, Fields
from .records import IncompatibleFileError, build_record, get_fields

# By stream format: the fields of the records "Buffers" and "Buffer", named as in file format 1.
_STATE_FIELDS = {
    1: ("seen", "filled", "exponent", "weighted", "newest", "occupied", "levels"),
    2: ("seen", "filled", "exponent", "weighted", "newest", "occupied", "levels", "scored"),
}
_BUFFER_FIELDS = {
    1: ("points", "weights", "signed", "positions", "draws"),
    2: ("points", "weights", "signed", "positions", "draws", "scores"),
}
_MISMATCH_MESSAGE = (
    "the file is truncated or does not fit like=, which needs the same structure, dtypes and "
    "kind of kernel"
)


def read_equinox_stream(content: bytes, like: Any) -> Stream:
    """Build the stream in a file's `content`. `like` supplies all that is not an array."""
    buffer = io.BytesIO(content)
    stream_format = _read_stream_format(buffer)
    if not isinstance(like, Stream):
        raise IncompatibleFileError(
            "the file was written by Equinox. Pass a Stream with the same arguments as like="
        )
    leaves = []
    while buffer.tell() < len(content):
        array = read_array(buffer)
        # NumPy's format has no name for bfloat16.
        leaves.append(jnp.asarray(array.view(jnp.bfloat16) if array.dtype == "V2" else array))

    fields = get_fields(like)
    buffer_template = get_fields(get_fields(fields["state"])["newest"])
    # Only the kernel has an unknown number of leaves.
    buffer_leaves = jax.tree.leaves(
        [buffer_template[name] for name in _BUFFER_FIELDS[stream_format]]
    )
    state_leaf_count = len(_STATE_FIELDS[stream_format]) - 2 + 2 * len(buffer_leaves)
    kernel_leaf_count = len(leaves) - len(jax.tree.leaves(fields["origins"])) - state_leaf_count
    if kernel_leaf_count < 0:
        raise IncompatibleFileError(_MISMATCH_MESSAGE)
    remaining_leaves = iter(leaves[kernel_leaf_count:])
    fields["origins"] = _read_like(fields["origins"], remaining_leaves, row_ndim=1)
    fields["state"] = _read_state(buffer_template, remaining_leaves, stream_format)
    fields["kernel"] = _read_kernel(fields["kernel"], leaves[:kernel_leaf_count], stream_format)
    return build_record("Stream", fields, FILE_FORMAT)


def _read_stream_format(buffer: io.BytesIO) -> int:
    array = read_array(buffer)
    if array.shape != () or array.dtype != np.int32 or array < 1:
        raise ValueError("its first array is not the format number of a stream")
    if int(array) not in _STATE_FIELDS:
        raise IncompatibleFileError(
            f"the file holds a stream of format {array}, which needs a newer jax_kt"
        )
    return int(array)


def _read_kernel(template: Kernel | None, leaves: list[Any], stream_format: int) -> Kernel | None:
    if template is None and not leaves:
        return None
    # The default kernel of stream format 1 is a Gaussian, which the stream keeps once loaded.
    if template is None or (stream_format == 1 and is_default_kernel(template)):
        template = Gaussian(jnp.ones(()))
    return restore_kernel(template, leaves, eqx.is_array_like, check_shapes=False)


def _read_state(buffer_template: Fields, leaves: Iterator[Any], stream_format: int) -> Any:
    fields = {}
    for name in _STATE_FIELDS[stream_format]:
        if name in ("newest", "levels"):
            row_ndim = 1 if name == "newest" else 2
            fields[name] = _read_buffer(buffer_template, leaves, stream_format, row_ndim)
        else:
            fields[name] = next(leaves)
    if stream_format == 1:
        fields["scored"] = jnp.where(fields["seen"].any(), WITHOUT_SCORES, 0).astype(jnp.int32)
    return build_record("Buffers", fields, file_format=1)


def _read_buffer(template: Fields, leaves: Iterator[Any], stream_format: int, row_ndim: int) -> Any:
    names = _BUFFER_FIELDS[stream_format]
    fields = {name: _read_like(template[name], leaves, row_ndim) for name in names}
    if stream_format == 1:
        fields["scores"] = jnp.zeros_like(fields["points"], fields["weights"].dtype)
    return build_record("Buffer", fields, file_format=1)


def _read_like(template: Any, leaves: Iterator[Any], row_ndim: int) -> Any:
    """Read a pytree like `template`, except for the number of rows, which varies by format."""

    def read_leaf(template_leaf: Any) -> Any:
        leaf = next(leaves)
        if leaf.shape[row_ndim:] != template_leaf.shape[1:] or leaf.dtype != template_leaf.dtype:
            raise IncompatibleFileError(_MISMATCH_MESSAGE)
        return leaf

    return jax.tree.map(read_leaf, template)
