"""Fields of kernels that no program reads, such as variable names.

They are removed before a call, or each value would compile a program of its own.
"""

import copy
from typing import Any, ClassVar

import equinox as eqx
import jax
from jaxtyping import PyTree


class HasSchema(eqx.Module):
    names: Any = eqx.field(static=True, default=None, kw_only=True, repr=False)
    """The variables that the parameters belong to, if they were fitted to a sample."""
    metadata_fields: ClassVar[tuple[str, ...]] = ("names",)


def remove_kernel_metadata(kernels: PyTree) -> PyTree:
    """A copy of a pytree in which the `metadata_fields` of every kernel are None."""

    def remove_metadata(node: Any) -> Any:
        for name in node.metadata_fields if _has_schema(node) else ():
            if getattr(node, name) is not None:
                node = _replace_field(node, name, None)
        return node

    return jax.tree.map(remove_metadata, kernels, is_leaf=_has_schema)


def set_kernel_schema(kernels: PyTree, names: Any) -> PyTree:
    """A copy of a pytree in which every kernel with a bandwidth has these variable `names`."""

    def set_names(node: Any) -> Any:
        if _has_schema(node) and node.names != names:
            return _replace_field(node, "names", names)
        return node

    return jax.tree.map(set_names, kernels, is_leaf=_has_schema)


def _has_schema(node: Any) -> bool:
    return isinstance(node, HasSchema)


def _replace_field(kernel: HasSchema, name: str, value: Any) -> HasSchema:
    """`dataclasses.replace` would call `__init__`, which validates the parameters again."""
    kernel = copy.copy(kernel)
    object.__setattr__(kernel, name, value)
    return kernel
