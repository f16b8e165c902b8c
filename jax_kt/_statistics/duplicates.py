"""Find the rows of a sample that are copies of one draw, as resampling makes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

# The number of elements that are hashed at a time.
_BLOCK_SIZE = 2**18
# Fewer repeated rows than this are taken for point masses, as of a spike-and-slab prior.
_MIN_REPEATED_ROW_COUNT = 8
# The number of columns whose spacing is examined.
_MAX_PROBED_COLUMNS = 32
# Pairs of (t, f). A column is discrete if, at more than a fraction f of its repeated values, the
# gaps to both neighbours differ by at most t of their sum. If it is continuous, that fraction is t.
# The first pair detects a sparse lattice, and the second a dense one that was transformed.
_LATTICE_CRITERIA = ((0.02, 0.15), (0.25, 0.6))
# Whole numbers are discrete, unless they are so large that a float has no fraction.
_MAX_INTEGER_RANGE = 2**20
# Rounded rows are copies if each would equal fewer than this many others by chance.
_MAX_RANDOM_MATCHES = 0.1


def find_original_indices(
    matrices: Sequence[Any], is_active: Bool[np.ndarray, " n"]
) -> Int[np.ndarray, " n"] | None:
    """For each row, the index of the first row of which it is a copy; None if there are no copies.

    Independent draws from a discrete distribution also repeat, but they are not copies.

    Args:
        matrices: The sample's columns, in matrices that support slices and index arrays.
        is_active: The rows to consider. Every other row is its own original.
    """
    active_indices = np.flatnonzero(is_active)
    hashes = hash_rows(matrices)[active_indices]
    if np.diff(np.sort(hashes)).all():
        return None
    _, first_indices, groups, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    distinct_indices = active_indices[first_indices]
    if np.count_nonzero(counts > 1) < _MIN_REPEATED_ROW_COUNT:
        return None
    if not _are_repeats_copies(matrices, distinct_indices, counts):
        return None
    original_indices = np.arange(len(is_active))
    original_indices[active_indices] = distinct_indices[groups]
    return original_indices


def read_spaced_columns(
    matrices: Sequence[Any], indices: Int[np.ndarray, " m"], max_column_count: int
) -> Float[np.ndarray, "m k"]:
    """The rows at `indices`, in up to `max_column_count` columns from all over the sample."""
    dimension = sum(matrix.shape[1] for matrix in matrices)
    columns = np.linspace(0, dimension - 1, min(dimension, max_column_count)).round().astype(int)
    order = np.argsort(indices)
    result = np.empty((len(indices), len(columns)))
    for block in np.array_split(order, len(indices) * dimension // _BLOCK_SIZE + 1):
        rows = np.hstack([np.asarray(matrix[indices[block]], float) for matrix in matrices])
        result[block] = rows[:, columns]
    return result


def hash_rows(matrices: Sequence[Any]) -> UInt64[np.ndarray, " n"]:
    """Equal rows have equal hashes, also between calls with the same numbers of columns."""
    generator = np.random.default_rng(0)
    hashes = np.zeros(len(matrices[0]), np.uint64)
    for matrix in matrices:
        multipliers = generator.integers(2**64, size=matrix.shape[1], dtype=np.uint64) | 1
        step = max(_BLOCK_SIZE // max(matrix.shape[1], 1), 1)
        for start in range(0, len(matrix), step):
            bits = np.asarray(matrix[start : start + step], np.float64).view(np.uint64)
            # A product loses the high bits, which are all that distinguishes round numbers.
            hashes[start : start + step] += (bits ^ (bits >> 32)) @ multipliers
    return hashes


def _are_repeats_copies(
    matrices: Sequence[Any], distinct_indices: Int[np.ndarray, " m"], counts: Int[np.ndarray, " m"]
) -> bool:
    """Whether the distinct rows, which occur `counts` times, cannot have repeated by chance."""
    columns = read_spaced_columns(matrices, distinct_indices, _MAX_PROBED_COLUMNS).T
    if any(_is_continuous(column, counts > 1) for column in columns):
        return True
    # Every column is discrete or rounded, but two of them together may still identify a draw.
    match_probabilities = []
    for column in columns:
        levels, level_indices = np.unique(column, return_inverse=True)
        # A column that identifies the rows alone determines the others, so they add no evidence.
        if len(levels) == len(column):
            return False
        level_weights = np.bincount(level_indices, counts) / counts.sum()
        match_probabilities.append(level_weights @ level_weights)
    return bool(counts.sum() * np.prod(sorted(match_probabilities)[:2]) < _MAX_RANDOM_MATCHES)


def _is_continuous(values: Float[np.ndarray, " m"], is_repeated: Bool[np.ndarray, " m"]) -> bool:
    """Whether the repeated values are irregularly spaced among all the `values`."""
    if np.array_equal(values, values.round()) and np.ptp(values) < _MAX_INTEGER_RANGE:
        return False
    order = np.argsort(values)
    gaps = np.diff(values[order])
    is_probed = is_repeated[order][1:-1]
    left_gaps = gaps[:-1][is_probed]
    right_gaps = gaps[1:][is_probed]
    is_tied = (left_gaps == 0) | (right_gaps == 0)
    return all(
        np.mean(is_tied | (abs(left_gaps - right_gaps) <= tolerance * (left_gaps + right_gaps)))
        <= max_fraction
        for tolerance, max_fraction in _LATTICE_CRITERIA
    )
