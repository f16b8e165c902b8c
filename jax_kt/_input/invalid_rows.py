"""Overwrite NaN and infinity in rows of weight zero, which would survive multiplication by it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from .._backend.arrays import AnyArray
from .._backend.sharding import gather_rows, gather_shards
from .._validation import is_traced
from .lazy_matrix import FilledMatrix
from .table import BLOCK, Table, count_block_rows, move_to_device


def fill_invalid_rows(table: Table, weights: Float[AnyArray, " n"] | None) -> Table:
    """`table` with a copy of a valid row in each row of weight zero that is not finite."""
    if weights is None:
        return table
    row_weights: Any = gather_shards(weights) if is_traced(weights) else np.asarray(weights)
    if not is_traced(weights) and row_weights.all():
        return table
    return table.map_leaves(lambda leaf: _fill_leaf(leaf, row_weights))


def _fill_leaf(leaf: Any, weights: Float[AnyArray, " n"]) -> Any:
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    is_finite = _find_finite_rows(leaf)
    if not is_traced(is_finite) and is_finite.all():
        return leaf
    xp: Any = jnp if is_traced((is_finite, weights)) else np
    mask = ~is_finite & (weights == 0)
    # The copied row lies within the sample, and has the least weight, so the copies matter least
    # to anything that treats equal rows alike. Normalised weights are at most 1.
    priority = xp.where(is_finite, xp.where(weights == 0, 2, abs(weights)), 3)
    fill_index = xp.argmin(priority)[None]
    if xp is jnp or isinstance(leaf, jax.Array):
        leaf = move_to_device(leaf)
        fill_row = gather_rows(leaf, fill_index)
        return jnp.where(mask[:, None], jnp.where(jnp.isfinite(fill_row), fill_row, 0), leaf)
    fill_row = leaf[fill_index]
    filled = FilledMatrix(leaf, np.asarray(mask), np.where(np.isfinite(fill_row), fill_row, 0))
    return filled if len(leaf) * leaf.shape[1] > BLOCK else filled[:]


def _find_finite_rows(leaf: Any) -> Bool[AnyArray, " n"]:
    if isinstance(leaf, jax.Array):
        is_finite = jnp.isfinite(leaf).all(axis=1)
        return gather_shards(is_finite) if is_traced(is_finite) else np.asarray(is_finite)
    step = count_block_rows(leaf.shape[1])
    blocks = (leaf[start : start + step] for start in range(0, len(leaf), step))
    return np.concatenate([np.isfinite(block).all(axis=1) for block in blocks])
