"""Kernels that a file holds only as their leaves in pytree order, without field names."""

from collections import deque
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._backend.metadata import HasSchema
from .._kernels.base import Kernel, find_instances
from .records import RECORD_NAMES, IncompatibleFileError, build_record, get_fields

# The leaves of the record "Default" in file format 1, after those of its "gaussian".
_FORMAT_1_DEFAULT_LEAVES = (
    "origin",
    "knots",
    "slopes",
    "start",
    "whitening",
    "rank",
    "falloff",
    "weights",
)


def is_default_kernel(node: Any) -> bool:
    return RECORD_NAMES.get(type(node)) in ("Default", "ScaledGaussian")


def restore_kernel(
    template: Kernel, leaves: list[Any], is_stored: Callable[[Any], bool], *, check_shapes: bool
) -> Kernel:
    """Replace the leaves of `template` that satisfy `is_stored` by `leaves`.

    If `leaves` do not have the template's shapes, each default kernel within the template is read
    with the fields that it had in file format 1.
    """
    stored_shapes = [np.shape(leaf) for leaf in leaves]
    template_shapes = [np.shape(leaf) for leaf in jax.tree.leaves(template) if is_stored(leaf)]
    mismatch_error = IncompatibleFileError(
        f"the file's kernel has parameters of shapes {stored_shapes}, but the kernel in like= "
        f"has {template_shapes}"
    )
    remaining_leaves = deque(leaves)

    def restore_node(node: Any) -> Any:
        if not is_default_kernel(node) and not is_stored(node):
            return node
        if not remaining_leaves:
            raise mismatch_error
        if is_default_kernel(node):
            return _restore_format_1_default(node, remaining_leaves)
        leaf = remaining_leaves.popleft()
        if check_shapes and np.shape(leaf) != np.shape(node):
            raise mismatch_error
        return leaf if eqx.is_array(node) else type(node)(leaf.item())

    is_leaf = None if stored_shapes == template_shapes else is_default_kernel
    kernel = jax.tree.map(restore_node, template, is_leaf=is_leaf)
    if remaining_leaves:
        raise mismatch_error
    return kernel


def _restore_format_1_default(template: Kernel, leaves: deque) -> Kernel:
    """Consume a Gaussian's leaves, then those that followed for up to 128 coordinates."""
    bandwidth = leaves.popleft()
    has_mask = bool(leaves) and leaves[0].dtype == bool and leaves[0].shape == bandwidth.shape
    fields = {
        "names": get_fields(find_instances(template, HasSchema)[0])["names"],
        "bandwidth": bandwidth,
        "moving": leaves.popleft() if has_mask else None,
    }
    gaussian = build_record("ScaledGaussian", fields, file_format=1)
    if not leaves or leaves[0].shape[-2:] != (3, bandwidth.shape[-1]):
        return gaussian
    fields = {name: leaves.popleft() for name in _FORMAT_1_DEFAULT_LEAVES}
    return build_record("Default", fields | {"gaussian": gaussian}, file_format=1)
