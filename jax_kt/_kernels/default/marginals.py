"""Monotone maps of single coordinates: one closes empty gaps, and one gives normal scores.

Arrays here have one row for each coordinate, so that sorts and ramps run along contiguous memory.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr, ndtri

from ..._backend.arrays import (
    AnyArray,
    find_top_indices,
    find_top_values,
    get_array_namespace,
    matmul,
)
from ..._backend.floats import get_safe_denominator

# A gap is empty space if it is this many times wider than the ordinary gaps put together.
GAP_RATIO_THRESHOLD = 4
# This fraction of the gaps, the widest, does not count as ordinary.
_WIDE_GAP_FRACTION = 1 / 32
# The edges of this many of the widest gaps are knots.
GAP_KNOT_COUNT = 3
# The other knots of the map that closes gaps. Outliers make many gaps, all in the tails.
_GAP_CLOSING_LEVELS = np.array([0, 0.002, 0.03, 0.97, 0.998, 1])
# Normal scores are cut off here.
MAX_NORMAL_SCORE = 3.0
# They are stretched in a band around each of these scores, which covers tail probabilities from
# about 1% to 10%. Further out, a coreset has too few points to match anything.
_TAIL_SCORE = 1.8
_TAIL_WIDTH = 0.4
_TAIL_WEIGHT = 1.8
_BASE_SLOPE = 0.55


class PiecewiseLinear(NamedTuple):
    """For each coordinate, a map that is 0 up to its first knot and constant after its last."""

    knots: Float[AnyArray, "knots d"]
    slopes: Float[AnyArray, "intervals d"]

    def evaluate_at(self, values: Float[AnyArray, "d n"]) -> Float[AnyArray, "d n"]:
        """A sum of ramps vectorises, where a search would not."""
        xp = get_array_namespace(values, self.knots)
        knots = self.knots.astype(values.dtype)[..., None]
        slopes = self.slopes.astype(values.dtype)[..., None]
        total: Any = 0
        for index in range(len(slopes)):
            low = knots[index]
            high = knots[index + 1]
            # XLA's `clip` must pass NaN on, which costs several instructions.
            clipped = (
                values.clip(low, high)
                if xp is np
                else xp.where(values < low, low, xp.where(values < high, values, high))
            )
            ramp = clipped - low
            total = total + ramp * slopes[index]
        return total

    @property
    def max_values(self) -> Float[AnyArray, " d"]:
        return ((self.knots[1:] - self.knots[:-1]) * self.slopes).sum(axis=0)


class SortedRows(NamedTuple):
    """Each coordinate's values in ascending order."""

    values: Float[AnyArray, "d m"]
    gaps: Float[AnyArray, "d intervals"]
    """The differences between successive values."""
    occupied_width: Float[AnyArray, " d"]
    """The sum of the ordinary gaps."""

    @property
    def distinct_counts(self) -> Int[AnyArray, " d"]:
        return 1 + (self.gaps > 0).sum(axis=1)

    @property
    def closed_gaps(self) -> Float[AnyArray, "d intervals"]:
        """The gaps, with zero for the empty space around outliers and far modes."""
        return self.gaps * (self.gaps / GAP_RATIO_THRESHOLD <= self.occupied_width[:, None])

    def select_rows(self, indices: Int[AnyArray, " k"]) -> "SortedRows":
        return SortedRows(self.values[indices], self.gaps[indices], self.occupied_width[indices])


def sort_rows(rows: Float[AnyArray, "d m"]) -> SortedRows:
    xp = get_array_namespace(rows)
    values = xp.sort(rows, axis=1)
    gaps = values[:, 1:] - values[:, :-1]
    gap_counts = (gaps > 0).sum(axis=1, keepdims=True)
    wide_counts = xp.minimum(-(-gap_counts // round(1 / _WIDE_GAP_FRACTION)), gap_counts - 1)
    widest = find_top_values(gaps, int(_WIDE_GAP_FRACTION * gaps.shape[1]) + 2)
    widest_ordinary = xp.take_along_axis(widest, xp.maximum(wide_counts, 0), axis=1)
    return SortedRows(values, gaps, (gaps * (gaps <= widest_ordinary)).sum(axis=1))


def fit_gap_closing(rows: SortedRows) -> PiecewiseLinear:
    """A map of slope 1, except that it skips empty space."""
    xp = get_array_namespace(rows.values)
    knot_indices = _select_knot_indices(rows, _GAP_CLOSING_LEVELS, GAP_KNOT_COUNT)
    closed_values = xp.pad(xp.cumsum(rows.closed_gaps, axis=1), [(0, 0), (1, 0)])
    heights = xp.take_along_axis(closed_values, knot_indices, axis=1)
    rises = heights[:, 1:] - heights[:, :-1]
    return _build_map(xp.take_along_axis(rows.values, knot_indices, axis=1), rises)


def fit_normal_scores(
    rows: SortedRows, *, knot_count: int, gap_knot_count: int, jumps: Float[Any, " d"] | float = 0.0
) -> PiecewiseLinear:
    """A map to normal scores, which also rises by `jumps` between any two distinct knots."""
    xp = get_array_namespace(rows.values)
    row_length = rows.values.shape[1]
    levels = ndtr(np.linspace(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE, knot_count))
    knot_indices = _select_knot_indices(rows, levels, gap_knot_count)
    knots = xp.take_along_axis(rows.values, knot_indices, axis=1)

    # Tied draws share the mean of their scores.
    scores = _stretch_tails(ndtri((np.arange(row_length) + 0.5) / row_length)).astype(knots.dtype)
    is_tied = (rows.values[:, None] == knots[:, :, None]).astype(knots.dtype)
    sums = matmul(is_tied, np.stack([scores, np.ones_like(scores)], axis=1))
    heights = sums[..., 0] / sums[..., 1]
    rises = xp.maximum(heights[:, 1:] - heights[:, :-1], 0)
    return _build_map(knots, rises + xp.reshape(xp.asarray(jumps, knots.dtype), (-1, 1)))


def _stretch_tails(scores: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
    """The slope of this map at a quantile is the weight of the squared error in its probability."""
    scores = scores.clip(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
    lower_tail = ndtr((scores + _TAIL_SCORE) / _TAIL_WIDTH)
    upper_tail = ndtr((scores - _TAIL_SCORE) / _TAIL_WIDTH)
    return _BASE_SLOPE * scores + _TAIL_WEIGHT * (lower_tail + upper_tail - 1)


def _select_knot_indices(
    rows: SortedRows, levels: Float[np.ndarray, " levels"], gap_knot_count: int
) -> Int[AnyArray, "d knots"]:
    """Ascending indices of the quantiles at `levels`, and of the edges of the widest gaps."""
    xp = get_array_namespace(rows.values)
    dimension, row_length = rows.values.shape
    quantile_indices = np.minimum(levels * row_length, row_length - 1).astype(np.int32)
    quantile_indices = xp.asarray(np.tile(quantile_indices, (dimension, 1)))
    if gap_knot_count == 0:
        return quantile_indices
    gap_indices = find_top_indices(rows.gaps, gap_knot_count)
    return xp.sort(xp.hstack([quantile_indices, gap_indices, gap_indices + 1]), axis=1)


def _build_map(
    knots: Float[AnyArray, "d knots"], rises: Float[AnyArray, "d intervals"]
) -> PiecewiseLinear:
    xp = get_array_namespace(knots)
    widths = knots[:, 1:] - knots[:, :-1]
    # The bound keeps the slopes finite.
    slopes = xp.where(widths > 1e-30, rises / get_safe_denominator(widths), 0)
    return PiecewiseLinear(knots.T, slopes.T)
