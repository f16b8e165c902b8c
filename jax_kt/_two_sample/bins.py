"""Split two samples into bins, compress each bin, and average the kernel between bins."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from .._backend.arrays import ceil_div, get_value_dtype
from .._backend.config import BackendConfig
from .._kernels.base import Kernel, convert_to_tiled_kernel
from .._kernels.pairwise import FUSED_COORDINATE_COUNT
from .._linalg.gram_operator import GramOperator
from .._summary.subset import WeightedSubset, arrange_for_halving, halve_slots
from .._summary.summary import correct_at_landmarks
from .block_sums import compute_block_sums

_TOTAL_BIN_COUNT = 64
# Limits for each sample. Beyond the maximum, more bins of the larger sample add little power.
_MIN_BIN_COUNT = 16
_MAX_BIN_COUNT = 256
# Compression keeps this multiple of the square root of the number of draws, or a minimum.
_OVERSAMPLING = 16
_MIN_COMPRESSED_SIZE = 8192
# The default kernel is wide, so in few dimensions a lower minimum loses little power.
_MIN_DEFAULT_SIZE = 2048
_DEFAULT_SIZE_PER_DIMENSION = 400
_MAX_DEFAULT_REDUCTION = 4
# A smaller reduction would not repay the time to compile and run the compression.
_MIN_COMPRESSION_RATIO = 1.5
_MAX_HALVING_LEVELS = 3
_HALVING_BLOCK_SIZE = 8
_LANDMARK_COUNT = 96


class BinLayout(NamedTuple):
    """The bins of x come first, then those of y. All have `length` draws."""

    x_count: int
    y_count: int
    length: int

    @property
    def bin_count(self) -> int:
        return self.x_count + self.y_count


class _CompressedBins(NamedTuple):
    points: Shaped[Array, "*bins size d"]
    weights: Float[Array, "*bins size"]


def plan_bins(x_draw_count: int, y_draw_count: int) -> BinLayout:
    smaller_count = min(x_draw_count, y_draw_count)
    proportional_bin_count = _TOTAL_BIN_COUNT * smaller_count // (x_draw_count + y_draw_count)
    length = max(smaller_count // max(proportional_bin_count, _MIN_BIN_COUNT), 1)
    return BinLayout(
        x_count=min(x_draw_count // length, _MAX_BIN_COUNT),
        y_count=min(y_draw_count // length, _MAX_BIN_COUNT),
        length=length,
    )


def plan_compressed_length(layout: BinLayout, dimension: int, *, is_default_kernel: bool) -> int:
    """The number of points that represent each bin."""
    bin_count = layout.bin_count
    min_size = _MIN_COMPRESSED_SIZE
    if is_default_kernel:
        default_size = max(
            _MIN_DEFAULT_SIZE,
            _DEFAULT_SIZE_PER_DIMENSION * dimension,
            bin_count * layout.length // _MAX_DEFAULT_REDUCTION,
        )
        min_size = min(default_size, min_size)
    total_size = max(_OVERSAMPLING * math.isqrt(bin_count * layout.length), min_size)
    return ceil_div(total_size, bin_count)


def compute_bin_gram(
    backend: BackendConfig,
    *,
    key: PRNGKeyArray,
    bins: Shaped[Array, "bins length d"],
    kernel: Kernel,
    compressed_length: int,
) -> Float[Array, "bins bins"]:
    """The mean of the kernel between each two compressed bins, up to an additive constant."""
    bin_count, length, dimension = bins.shape
    # In few dimensions the exact form of a tile is as fast, and leaves no branch to compile.
    max_exact_dimension = max(backend.max_exact_dimension, FUSED_COORDINATE_COUNT)
    backend = replace(backend, max_exact_dimension=max_exact_dimension)

    def compress_bin(bin_index: Array) -> _CompressedBins:
        bin_key = jax.random.fold_in(key, bin_index)
        return _compress_bin(backend, bin_key, bins[bin_index], kernel, compressed_length)

    if length > _MIN_COMPRESSION_RATIO * compressed_length:
        points, weights = lax.map(compress_bin, jnp.arange(bin_count))
    else:
        points = bins
        weights = jnp.ones((bin_count, length), get_value_dtype(bins))
    operator = GramOperator(
        convert_to_tiled_kernel(kernel).subtract_constant(), points.reshape(-1, dimension), backend
    )
    return compute_block_sums(operator, weights / weights.sum(axis=1, keepdims=True))


def _compress_bin(
    backend: BackendConfig,
    key: PRNGKeyArray,
    points: Shaped[Array, "length d"],
    kernel: Kernel,
    compressed_length: int,
) -> _CompressedBins:
    """Halve a random subset of the bin, then correct its weights against the whole bin.

    The subset's error lies mostly in the kernel's leading features, which the correction restores.
    """
    length = len(points)
    operator = GramOperator(kernel, points, backend)
    ones = jnp.ones(length, operator.dtype)
    # The bin is already shuffled, so its first rows are a random subset.
    level_count = min((length // compressed_length).bit_length() - 1, _MAX_HALVING_LEVELS)
    if compressed_length <= _LANDMARK_COUNT:
        # Every point then gets its optimal weight, which leaves little for halving to gain.
        level_count = 0
    subset_size = compressed_length << level_count
    subset_weights = ones[:subset_size] * (length / subset_size)
    subset = WeightedSubset(
        jnp.arange(subset_size, dtype=jnp.int32), subset_weights, subset_weights
    )
    slots = arrange_for_halving(
        subset,
        block_size=_HALVING_BLOCK_SIZE,
        level_count=level_count,
        has_even_weights=True,
        backend=backend,
    )
    slots = halve_slots(
        key, operator, slots, block_size=_HALVING_BLOCK_SIZE, level_count=level_count
    )
    halved = correct_at_landmarks(operator, ones, slots, _LANDMARK_COUNT)
    return _CompressedBins(points[halved.indices], halved.corrected_weights)
