"""The test statistic under each relabelling of the bins. Entry 0 has the true labels."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._backend.arrays import AnyArray, get_array_namespace, matmul
from .._backend.control_flow import set_at
from .._backend.floats import get_safe_denominator
from .bins import BinLayout

# Dependent samples are split into this many segments of successive bins.
SEGMENT_COUNT = 16
# In standard errors, the largest correlation between successive draws that can go undetected.
_UNDETECTED_CORRELATION = 4
# A larger correlation shows at lag 1, and the caller's `inflation` then covers it.
_MAX_UNDETECTED_CORRELATION = 0.2
_MAX_BIN_CORRELATION = 0.95


def compute_permuted_statistics(
    bin_gram: Float[AnyArray, "bins bins"], labels: Bool[AnyArray, "r bins"], layout: BinLayout
) -> Float[AnyArray, " r"]:
    """The squared MMD. Omitting the diagonal removes the bias from noise and from compression."""
    off_diagonal = 1 - np.eye(len(bin_gram), dtype=bin_gram.dtype)
    # The statistic does not depend on the row means, which would only add rounding error.
    row_means = (bin_gram * off_diagonal).sum(axis=1) / (len(bin_gram) - 1)
    centred_gram = (
        bin_gram - row_means[None] - row_means[:, None] + row_means.mean()
    ) * off_diagonal
    x_mask = labels.astype(bin_gram.dtype)
    y_mask = 1 - x_mask
    x_sums = matmul(x_mask, centred_gram)
    y_sums = matmul(y_mask, centred_gram)
    within_x = (x_sums * x_mask).sum(axis=1) / (layout.x_count * (layout.x_count - 1))
    within_y = (y_sums * y_mask).sum(axis=1) / (layout.y_count * (layout.y_count - 1))
    between = (x_sums * y_mask).sum(axis=1) / (layout.x_count * layout.y_count)
    return within_x + within_y - 2 * between


def widen_permuted_statistics(
    statistics: Float[AnyArray, " r"],
    bin_gram: Float[AnyArray, "bins bins"],
    layout: BinLayout,
    *,
    inflation: Float[Any, ""],
    is_dependence_undetected: bool,
) -> Float[AnyArray, " r"]:
    """Rescale the permuted statistics to their spread if each sample's bins are an AR(1) chain.

    Permuting pools the two samples' variances, but the bins of a chain vary more than those of
    independent draws. As in Welch's test, each sample therefore contributes its own variance.
    """
    x_count, y_count, length = layout
    x_gram = bin_gram[:x_count, :x_count]
    y_gram = bin_gram[x_count:, x_count:]
    x_variance = _estimate_bin_variance(x_gram, length, is_dependence_undetected)
    y_variance = _estimate_bin_variance(y_gram, length, is_dependence_undetected)
    sum_of_squares = x_variance.sum_of_squares + y_variance.sum_of_squares
    permuted_variance = sum_of_squares / (x_count + y_count - 2) * (1 / x_count + 1 / y_count)
    true_variance = inflation * (x_variance.of_mean + y_variance.of_mean)
    # A statistic is a squared distance minus its expectation for independent bins.
    independent_variance = x_variance.sum_of_squares / (x_count * (x_count - 1))
    independent_variance += y_variance.sum_of_squares / (y_count * (y_count - 1))
    ratio = true_variance / get_safe_denominator(permuted_variance)
    widened = (statistics + permuted_variance) * ratio - independent_variance
    return set_at(get_array_namespace(widened).maximum(widened, statistics), 0, statistics[0])


class _BinVariance(NamedTuple):
    sum_of_squares: Float[Any, ""]
    of_mean: Float[Any, ""]


def _estimate_bin_variance(
    gram: Float[AnyArray, "bins bins"], length: int, is_dependence_undetected: bool
) -> _BinVariance:
    """The variance of one sample's bins in the kernel's feature space."""
    xp = get_array_namespace(gram)
    bin_count = len(gram)
    gram = gram - gram.mean(axis=0, keepdims=True)
    gram = gram - gram.mean(axis=1, keepdims=True)
    variance = xp.maximum(xp.diagonal(gram).mean(), 0)
    correlation = xp.diagonal(gram, 1).mean() / get_safe_denominator(variance)
    # Centring biases the correlation down. The estimate is also low exactly when the statistic is
    # high, which matters most in bins of few draws.
    correlation += (1 + 4 * correlation + 2 / length) / bin_count
    max_correlation = _MAX_BIN_CORRELATION
    if is_dependence_undetected:
        draw_correlation = _UNDETECTED_CORRELATION / math.sqrt(bin_count * length)
        max_correlation = min(draw_correlation, _MAX_UNDETECTED_CORRELATION) / length
    correlation = xp.clip(correlation, 0, max_correlation)
    time = (1 + correlation) / (1 - correlation)
    return _BinVariance(bin_count * variance, variance * time / xp.maximum(bin_count - time, 1))


def compute_swapped_statistics(
    bin_gram: Float[AnyArray, "bins bins"],
    swaps: Bool[AnyArray, "r segments"],
    layout: BinLayout,
    *,
    inflation: Float[Any, ""],
) -> Float[AnyArray, " r"]:
    """Pair each segment of x with one of y, and swap the pairs in each row of `swaps`.

    The bins of two chains can differ in variance, so they are not exchangeable. But the difference
    between two long segments is nearly normal, and so symmetric, whatever their variances.
    """
    xp = get_array_namespace(bin_gram)

    def build_averaging_matrix(bin_count: int) -> Float[np.ndarray, "segments bin_count"]:
        segment_indices = np.arange(bin_count) * SEGMENT_COUNT // bin_count
        membership = np.eye(SEGMENT_COUNT, dtype=bin_gram.dtype)[:, segment_indices]
        return membership / membership.sum(axis=1, keepdims=True)

    # Without the reversal, a chain that is tested against itself would leave only rounding error.
    contrasts = np.hstack(
        [build_averaging_matrix(layout.x_count), -build_averaging_matrix(layout.y_count)[::-1]]
    )
    # Adjacent segments are slightly correlated, so their products would add bias.
    products = xp.triu(matmul(matmul(contrasts, bin_gram), contrasts.T), 2)
    signs = 1 - 2 * swaps.astype(bin_gram.dtype)
    signs = set_at(signs * xp.sqrt(inflation).astype(signs.dtype), 0, 1)
    return (matmul(signs, products) * signs).sum(axis=1) / math.comb(SEGMENT_COUNT - 1, 2)
