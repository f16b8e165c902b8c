"""`keep=` and `exclude=`: draws that must, or must not, be in the coreset."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt32

from .._backend.arrays import get_array_namespace
from .._validation import format_value, is_traced, require, require_each, require_indices
from .sample import PreparedSample
from .table import Table

# The hash that replaces that of a row with invalid values.
_INVALID_ROW_HASH = np.uint32(2**32 - 1)


def apply_constraints(sample: PreparedSample, keep: Any, exclude: Any, size: int) -> PreparedSample:
    """The sample with the draws that are in the coreset already, and those that may be added."""
    draw_count = sample.table.draws
    kept = _convert_to_indices(keep, "keep")
    excluded = _convert_to_indices(exclude, "exclude")
    if not len(kept) + len(excluded):
        return sample
    deferred_checks = require_indices(kept, "keep", draw_count)
    deferred_checks += require_indices(excluded, "exclude", draw_count)
    if len(kept) > size:
        raise ValueError(f"keep has {len(kept)} indices, but size, which includes them, is {size}.")
    xp = jnp if is_traced((kept, excluded, sample.table.leaves, sample.weights)) else np
    deferred_checks += require_each(
        ~xp.isin(kept, excluded), kept, "No index may be in both keep and exclude"
    )
    allowed = xp.ones(draw_count, bool)
    if len(excluded):
        allowed = ~_find_equal_rows(xp, sample, excluded)
    if sample.weights is None:
        ascending = xp.sort(kept)
        deferred_checks += require_each(
            xp.diff(ascending) > 0, ascending[1:], "keep repeats an index"
        )
        allowed &= ~xp.isin(xp.arange(draw_count), kept)
        eligible_count = allowed.sum()
        has_enough_draws = eligible_count >= size - len(kept)
    else:
        # Weighted draws may be selected more than once.
        eligible_count = (allowed & (xp.asarray(sample.weights) > 0)).sum()
        has_enough_draws = (eligible_count > 0) | (len(kept) == size)
    count_text = "fewer" if is_traced(eligible_count) else f"only {eligible_count}"
    deferred_checks += require(
        has_enough_draws,
        f"Too few draws are left: size={size} requires {size - len(kept)} new draws, but "
        f"{count_text} remain after removing exclude and its duplicate rows.",
    )
    return replace(
        sample,
        kept=kept if len(kept) else None,
        allowed=allowed,
        deferred_checks=sample.deferred_checks + deferred_checks,
    )


def _convert_to_indices(value: Any, name: str) -> Int[Any, " m"]:
    if value is None:
        return np.zeros(0, int)
    xp = jnp if is_traced(value) else np
    indices = xp.atleast_1d(xp.asarray(sorted(value) if isinstance(value, set) else value))
    if indices.ndim != 1 or (indices.size and not jnp.issubdtype(indices.dtype, jnp.integer)):
        raise TypeError(
            f"{name} must be integer indices of draws, such as coreset.indices[failed], got "
            f"{format_value(indices)}."
        )
    return indices.astype(int)


def _find_equal_rows(xp: Any, sample: PreparedSample, indices: Int[Any, " m"]) -> Bool[Any, " n"]:
    """Which rows of the sample equal one of those at `indices`."""

    def hash_table(table: Table) -> UInt32[Any, " rows"]:
        return _hash_rows(xp.asarray(sample.centring.compute_points(table)))

    hashes = xp.concatenate([hash_table(block) for _, block in sample.table.iterate_blocks()])
    target_hashes = hash_table(sample.table.take_rows(indices))
    if sample.unfilled_table is not None:
        # An invalid row has been filled with a copy of a valid one, which it does not equal.
        for leaf in sample.unfilled_table.take_rows(indices).leaves:
            is_finite = xp.asarray(get_array_namespace(leaf).isfinite(leaf).all(axis=1))
            target_hashes = xp.where(is_finite, target_hashes, _INVALID_ROW_HASH)
    return xp.isin(hashes, target_hashes)


def _hash_rows(points: Shaped[Any, "n d"]) -> UInt32[Any, " n"]:
    """Equal for equal rows. A rare collision only costs one candidate."""
    xp = get_array_namespace(points)
    # Adding zero turns -0.0 into 0.0.
    points = points.astype(np.int32) if points.dtype == bool else points + 0
    words = (points if xp is jnp else np.ascontiguousarray(points)).view(np.uint32)
    generator = np.random.default_rng(0)
    multipliers = generator.integers(2**32, size=(1, words.shape[1]), dtype=np.uint32) | 1
    words = words * multipliers
    return ((words ^ (words >> 15)) * multipliers).sum(axis=1, dtype=np.uint32)
