"""A sample's own Monte Carlo error, from its weights, its copied rows and its autocorrelation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .autocorrelation import compute_lagged_products, estimate_variance_of_sum
from .duplicates import find_original_indices, read_spaced_columns

# The order of the rows is identified from this many successive rows and this many columns.
_PROBE_ROW_COUNT = 2**14
_PROBE_COLUMN_COUNT = 16
_MEDIAN_PILOT_SIZE = 512
# In standard errors, the correlation at a lag that shows that many chains are interleaved.
_INTERLEAVING_THRESHOLD = 5
# Chains count as correlated with each other if that multiplies the variance by more than this.
_COUPLING_RATIO = 2
# The profile of the weights along the rows is their total in each of this many blocks.
_PROFILE_BLOCK_COUNT = 32
# Limits for a profile with a single peak, relative to that peak. A plateau has a high mean.
_MAX_PROFILE_VARIATION = 3
_MAX_PROFILE_MINIMUM = 0.05
_MAX_PROFILE_MEAN = 0.6
# Sorted draws jump across their contour, so a typical coordinate has less correlation than this.
_MAX_SORTED_CORRELATION = 0.25


class DrawStructure(NamedTuple):
    """How the rows of a sample depend on each other."""

    weights: Float[np.ndarray, " n"]
    """They sum to 1."""
    original_indices: Int[np.ndarray, " n"] | None = None
    """If any rows are copies: for each row, the first row that holds the same draw."""
    interleaved_chain_count: int = 1
    """The number of chains that alternate in the rows. It is 1 if they are end to end."""
    is_sorted: bool = False
    """Whether the rows are sorted, as by nested sampling, so that their order is not time."""

    def compute_max_effective_size(self) -> float:
        """Kish's effective sample size, with the copies of a draw as one draw."""
        weights = _merge_copies(self.weights[:, None], self.original_indices)
        return float(1 / np.square(weights).sum())


class _Correlations(NamedTuple):
    values: Float[np.ndarray, "lags indicators"]
    """From lag 1. The first half of the columns are for coordinates, the rest for their spread."""
    standard_error: float
    """That of each value, if the draws are independent."""


def analyse_draws(
    matrices: Sequence[Any], weights: Float[np.ndarray, " n"], sample_shape: tuple[int, ...] = ()
) -> DrawStructure:
    """Identify the copied rows, the interleaved chains and any sorting of a sample.

    Args:
        matrices: The sample's columns, in host matrices that support slices and index arrays.
        weights: One for each row, summing to 1.
        sample_shape: The two axes of draws that the rows were flattened from, in either order.
    """
    correlations, standard_error = _estimate_correlations(matrices, weights)
    chain_count = _count_interleaved_chains(correlations, standard_error)
    if sample_shape:
        is_time_first = chain_count == sample_shape[1] or sample_shape[0] > sample_shape[1]
        chain_count = sample_shape[1] if is_time_first else 1
    # A function of the contour follows the order of sorted rows, but most coordinates do not.
    coordinate_correlations = np.sort(correlations[:, : correlations.shape[1] // 2], axis=1)
    typical_correlations = coordinate_correlations[:, (coordinate_correlations.shape[1] - 1) // 2]
    is_sorted = (
        not sample_shape
        and _has_single_peak(weights[weights > 0])
        and typical_correlations.max(initial=0) < _MAX_SORTED_CORRELATION + 3 * standard_error
    )
    original_indices = find_original_indices(matrices, weights > 0)
    return DrawStructure(weights, original_indices, chain_count, bool(is_sorted))


def estimate_variance_of_mean(
    values: Float[np.ndarray, "n k"], structure: DrawStructure
) -> Float[np.ndarray, " k"]:
    """The Monte Carlo variance of the weighted mean of each column of `values`."""
    weights = structure.weights
    terms = weights[:, None] * (values - weights @ values)
    terms = _merge_copies(terms, structure.original_indices)
    chain_count = structure.interleaved_chain_count
    if structure.is_sorted:
        variances = np.square(terms).sum(axis=0)
    else:
        variances = estimate_variance_of_sum(terms, batch_multiple=chain_count)
        if chain_count > 1:
            # That series of totals over the chains is short, and hides chains that disagree. It
            # counts only if it shows that the chains are correlated with each other.
            steps = np.pad(terms, [(0, -len(terms) % chain_count), (0, 0)])
            chains = steps.reshape(-1, chain_count, terms.shape[1]).swapaxes(0, 1)
            end_to_end = estimate_variance_of_sum(chains.reshape(steps.shape))
            variances = np.where(variances > _COUPLING_RATIO * end_to_end, variances, end_to_end)
    # Centring on the sample's own mean removes this fraction of the variance.
    removed_fraction = 1 / structure.compute_max_effective_size()
    return variances / max(1 - removed_fraction, 1e-12)


def _merge_copies(
    terms: Float[np.ndarray, "n k"], original_indices: Int[np.ndarray, " n"] | None
) -> Float[np.ndarray, "n k"]:
    """Add each copy's terms to its original's. Rows keep their positions, and so their chains."""
    if original_indices is None:
        return terms
    return np.stack([np.bincount(original_indices, column, len(terms)) for column in terms.T], 1)


def _estimate_correlations(
    matrices: Sequence[Any], weights: Float[np.ndarray, " n"]
) -> _Correlations:
    """Autocorrelations in the part of the sample that has most of the weight.

    They are those of two indicators, which heavy tails do not affect: whether a coordinate is
    above its median, and then whether it is far from its median.
    """
    centre = int(np.searchsorted(weights.cumsum(), 0.5))
    start = max(min(centre - _PROBE_ROW_COUNT // 2, len(weights) - _PROBE_ROW_COUNT), 0)
    indices = np.arange(start, min(start + _PROBE_ROW_COUNT, len(weights)))
    weights = weights[indices] / weights[indices].sum()
    pilot_indices = np.random.default_rng(0).choice(len(weights), _MEDIAN_PILOT_SIZE, p=weights)
    offsets = read_spaced_columns(matrices, indices, _PROBE_COLUMN_COUNT)
    offsets -= np.median(offsets[pilot_indices], axis=0, keepdims=True)
    distances = abs(offsets) - np.median(abs(offsets[pilot_indices]), axis=0, keepdims=True)
    indicators = np.sign(np.hstack([offsets, distances]))
    terms = weights[:, None] * (indicators - weights @ indicators)
    products = compute_lagged_products(terms, lag_count=len(terms) // 2 + 1)
    squared_weight = weights @ weights
    # The floor keeps the rounding error of a constant column from counting as correlation.
    correlations = products[1:] / np.maximum(products[:1], 1e-6 * squared_weight)
    return _Correlations(correlations, standard_error=float(np.sqrt(squared_weight)))


def _count_interleaved_chains(
    correlations: Float[np.ndarray, "lags k"], standard_error: float
) -> int:
    """The lag with the most correlation, if that is significant."""
    if not len(correlations):
        return 1
    # Squares let one slow coordinate count among many fast ones.
    scores = (correlations * abs(correlations)).sum(axis=1)
    best_index = int(scores.argmax())
    # For independent draws, each column adds a variance of 3 standard_error^4 to a score.
    noise_sd = np.sqrt(3 * correlations.shape[1])
    threshold = _INTERLEAVING_THRESHOLD * (_INTERLEAVING_THRESHOLD + noise_sd) * standard_error**2
    is_significant = scores[best_index] > threshold
    # A single antithetic chain is correlated at lag 2, but less than negatively at lag 1.
    return best_index + 1 if is_significant and scores[best_index] > -scores[0] / 2 else 1


def _has_single_peak(weights: Float[np.ndarray, " m"]) -> bool:
    """Whether the weights rise and fall once along the rows, which a stationary chain's do not."""
    if len(weights) < 2 * _PROFILE_BLOCK_COUNT:
        return False
    profile = np.array([block.mean() for block in np.array_split(weights, _PROFILE_BLOCK_COUNT)])
    profile /= profile.max()
    return bool(
        abs(np.diff(profile, prepend=0, append=0)).sum() < _MAX_PROFILE_VARIATION
        and profile.min() < _MAX_PROFILE_MINIMUM
        and profile.mean() < _MAX_PROFILE_MEAN
    )
