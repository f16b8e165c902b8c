"""Draws and their 64-bit positions, in the 32-bit arrays that JAX has without x64."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped, UInt32

from .._backend.arrays import AnyArray, get_array_namespace
from .._validation import is_traced

StoredLeaf = tuple[Shaped[Any, "*shape"], UInt32[Any, "*shape 2"] | None]
"""Values in the nearest dtype that JAX has, and the raw words of any wider values from the host."""


def add_to_counter(counter: UInt32[Array, "2"], steps: AnyArray) -> UInt32[Array, "*batch 2"]:
    """Add to a 64-bit count that is held as (high, low) words."""
    low = counter[1] + get_array_namespace(counter, steps).asarray(steps).astype(np.uint32)
    return jnp.stack([counter[0] + (low < counter[1]), low], axis=-1)


def convert_counters_to_integers(counters: UInt32[AnyArray, "*batch 2"]) -> Any:
    """64-bit integers; under `jit` without x64, only their low words."""
    if is_traced(counters):
        words = counters.astype(jax.dtypes.canonicalize_dtype(int))
    else:
        words = np.asarray(counters).astype(np.int64)
    return words[..., 0] << 32 | words[..., 1]


def store_leaf(leaf: AnyArray, dtype: np.dtype) -> StoredLeaf:
    """The words are all zero where the narrow value is exact."""
    narrow_dtype = jax.dtypes.canonicalize_dtype(dtype)
    with np.errstate(over="ignore"):
        values = leaf.astype(narrow_dtype)
    if narrow_dtype == dtype:
        return values, None
    if isinstance(leaf, np.ndarray):
        return values, np.ascontiguousarray(leaf, dtype)[..., None].view(np.uint32)
    return values, jnp.zeros((*leaf.shape, 2), jnp.uint32)


def restore_leaf(stored: StoredLeaf, dtype: np.dtype) -> AnyArray:
    """The values in their own dtype; under `jit`, in the nearest that JAX has."""
    values, words = stored
    if words is None or is_traced(stored):
        return values
    words = np.ascontiguousarray(words)
    return np.where(words.any(axis=-1), words.view(dtype)[..., 0], np.asarray(values, dtype))
