"""Systematic resampling of weighted points, and limits on how often each may be selected.

These functions run in NumPy on NumPy arrays, and are traced on JAX arrays.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from .._backend.arrays import AnyArray, compute_running_max, get_array_namespace, sum_by_index
from .._backend.control_flow import run_loop
from .._backend.xla_workarounds import prevent_constant_folding


class Slots(NamedTuple):
    indices: Int[Any, " slots"]
    """The point in each slot."""
    weights: Float[Any, " slots"]


def count_halving_levels(point_count: int, size: int) -> int:
    """The least m for which size 2^m is at least `point_count`."""
    return ((point_count - 1) // size).bit_length()


def sample_systematic(
    weights: Float[AnyArray, " n"], fractions: Float[AnyArray, " m"]
) -> Int[Any, " m"]:
    """The points at these fractions of the total weight; never one of weight zero."""
    xp = get_array_namespace(weights, fractions)
    weights = prevent_constant_folding(weights)
    # NumPy adds term by term, which needs more precision than XLA's tree of sums.
    sums = np.cumsum(weights, dtype=float) if xp is np else xp.cumsum(weights)
    # A parallel running sum can dip or creep by rounding; neither may select a point.
    ends = compute_running_max(xp.where(weights > 0, sums, 0))
    positions = xp.clip(fractions * ends[-1], np.finfo(weights.dtype).tiny, ends[-1])
    return xp.searchsorted(ends, positions).astype(np.int32)


def sample_stratified(weights: Float[AnyArray, " n"], sample_count: int) -> Int[Any, " m"]:
    """Ascending indices in proportion to weight. A fixed stride could meet only one chain."""
    offsets = np.random.default_rng(0).uniform(size=sample_count)
    fractions = (np.arange(sample_count) + offsets) / sample_count
    return sample_systematic(weights, fractions.astype(weights.dtype))


def resample_to_slots(
    weights: Float[AnyArray, " n"], slot_count: int, offset: ArrayLike, active_count: ArrayLike
) -> Slots:
    """Spread the points over the first `active_count` slots, each of weight near 1.

    A point heavier than a slot shares its exact weight among the slots that it covers.
    A lighter one gets a slot with probability proportional to its weight, for `offset`
    uniform on [0, 1).
    """
    xp = get_array_namespace(weights, offset, active_count)
    dtype = weights.dtype
    positions = xp.arange(slot_count, dtype=dtype)
    active_count = xp.asarray(active_count, dtype)
    active_mask = positions < active_count
    # Equal weights must not meet the boundaries between points, where rounding decides.
    offset = xp.where(weights.max() * active_count == weights.sum(), 0.5, offset).astype(dtype)
    indices = sample_systematic(weights, (positions + offset) / active_count)
    copy_counts = sum_by_index(indices, active_mask.astype(dtype), len(weights))
    point_weights = xp.maximum(weights * (active_count / weights.sum()), 1)
    return Slots(indices, (point_weights / xp.maximum(copy_counts, 1))[indices] * active_mask)


def compute_max_multiplicities(
    weights: Float[AnyArray, " n"], size: ArrayLike, unique: bool = True
) -> Int[Any, " n"]:
    """How often each point may be selected: once, unless it outweighs a coreset point."""
    xp = get_array_namespace(weights, size)
    expected_counts = weights * (xp.asarray(size, weights.dtype) / weights.sum())
    limits = xp.ceil(expected_counts - 1e-3) if unique else size
    return xp.where(weights > 0, xp.maximum(limits, 1), 0).astype(np.int32)


def enforce_multiplicities(
    indices: Int[AnyArray, " s"], max_multiplicities: Int[AnyArray, " n"], size: ArrayLike
) -> Int[Any, " s"]:
    """Move ascending `indices` on to their neighbours wherever they repeat too often.

    Only the first `size` indices count.
    """
    xp = get_array_namespace(indices, max_multiplicities, size)
    # Give point i `max_multiplicities[i]` consecutive slot indices, then make the selected slot
    # indices strictly increasing.
    ends = xp.cumsum(prevent_constant_folding(max_multiplicities), dtype=np.int32)
    order = xp.arange(len(indices), dtype=np.int32)
    shifts = compute_running_max((ends - max_multiplicities)[indices] - order)
    slot_indices = xp.clip(order + xp.minimum(shifts, ends[-1] - size), 0, ends[-1] - 1)
    return xp.searchsorted(ends, slot_indices, side="right").astype(np.int32)


class _Bracket(NamedTuple):
    low: Any
    high: Any


def cap_weights(weights: Float[AnyArray, " n"], min_point_count: int) -> Float[Any, " n"]:
    """The weights, cut off at 1 / `min_point_count` of their new sum and scaled to sum to 1."""
    xp = get_array_namespace(weights)
    weights = weights / weights.max()

    def apply_cap(log_cap: Any) -> Any:
        return xp.minimum(weights * xp.exp(-log_cap), 1)

    def bisect_bracket(_: int, bracket: _Bracket) -> _Bracket:
        middle = (bracket.low + bracket.high) / 2
        is_low = apply_cap(middle).sum() >= min_point_count
        return _Bracket(
            xp.where(is_low, middle, bracket.low), xp.where(is_low, bracket.high, middle)
        )

    zero = xp.zeros((), weights.dtype)
    capped = apply_cap(run_loop(xp, bisect_bracket, _Bracket(zero - 80, zero), 24).low)
    return capped / capped.sum()


def select_evenly_spaced(
    point_count: int, weights: Float[AnyArray, " n"] | None, size: int, grid: tuple[int, ...] = ()
) -> Int[Any, " size"]:
    """The last point of each of `size` intervals of equal weight.

    On a `grid` of draws by chains, that stride could meet the same few chains in every row.
    The rows are then rotated, so that all chains are visited.
    """
    xp = get_array_namespace(weights)
    ends = np.arange(1, size + 1)
    row_count, column_count = grid or (1, point_count)
    period_count = math.gcd(size, row_count)
    stride = max(column_count * period_count // size, 1)
    is_aliased = size // period_count < min(size, row_count, column_count)
    periods = period_count - 1 - np.arange(row_count) * period_count // row_count
    rotations = xp.asarray(periods * max(stride // period_count, 1) % stride, np.int32)

    def rotate_rows(indices: Any) -> Any:
        rows, columns = xp.divmod(indices, column_count)
        return rows * column_count + (columns - rotations[rows]) % column_count

    if weights is None:
        indices = (ends * point_count // size - 1).astype(np.int32)
    else:
        weights = weights[rotate_rows(xp.arange(point_count))] if is_aliased else weights
        indices = sample_systematic(weights, (ends / size).astype(weights.dtype))
        indices = enforce_multiplicities(indices, compute_max_multiplicities(weights, size), size)
    return rotate_rows(indices) if is_aliased else indices
