"""A weighted sample on the host, read one float64 column at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._input.sample import PreparedSample
from .._input.table import BLOCK, Table

# A standardised function with less variance than this is constant except for rounding.
CONSTANT_VARIANCE = 1e-9
_DIRECTION_COUNT_LIMITS = (8, 128)
_WHITENING_PILOT_LIMITS = (128, 4096)
# A direction this much narrower than the widest is only the rounding error of collinear columns.
_RANK_TOLERANCE = 1e-4


class Moments(NamedTuple):
    mean: Float[np.ndarray, " d"]
    sd: Float[np.ndarray, " d"]

    @property
    def inverse_sd(self) -> Float[np.ndarray, " d"]:
        """It is 0 for a constant coordinate."""
        return 1 / np.where(self.sd > 0, self.sd, np.inf)


class StandardisedColumn(NamedTuple):
    values: Float[np.ndarray, " n"]
    mean: float
    sd: float


class EmpiricalDistribution:
    """The distribution of one weighted column."""

    def __init__(self, values: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]):
        if weights.min() == weights.max():
            self.sorted_values = np.sort(values)
        else:
            order = np.argsort(values)
            self.sorted_values = values[order]
            weights = weights[order]
        self.cumulative_weights = np.zeros(len(weights) + 1)
        weights.cumsum(out=self.cumulative_weights[1:])

    def compute_quantiles(self, levels: Float[np.ndarray, "*k"]) -> Float[np.ndarray, "*k"]:
        # Rounding in the cumulative weights must not decide on which side of a draw a level falls.
        return self.sorted_values[np.searchsorted(self.cumulative_weights, levels - 1e-10) - 1]

    def compute_cdf(
        self, thresholds: Float[np.ndarray, "*k"], *, strict: bool = False
    ) -> Float[np.ndarray, "*k"]:
        """The weight up to each threshold, which is excluded if `strict`."""
        side = "left" if strict else "right"
        return self.cumulative_weights[np.searchsorted(self.sorted_values, thresholds, side)]


def get_normalised_weights(sample: PreparedSample) -> Float[np.ndarray, " n"]:
    weights = np.asarray(sample.get_weights(), np.float64)
    return weights / weights.sum()


def sample_independent_indices(sample: PreparedSample, count: int) -> Int[np.ndarray, " count"]:
    """Independent draws in proportion to the weights, from a fixed seed."""
    weights = get_normalised_weights(sample)
    return np.random.default_rng(0).choice(sample.table.draws, count, p=weights)


def read_matrix(table: Table) -> Float[np.ndarray, "n d"]:
    return np.concatenate(table.leaves, axis=1, dtype=np.float64)


def read_column(table: Table, column_index: int) -> Float[np.ndarray, " n"]:
    starts = np.cumsum([0, *table.widths])
    leaf_index = np.searchsorted(starts, column_index, side="right") - 1
    return np.asarray(table.leaves[leaf_index][:, column_index - starts[leaf_index]], np.float64)


def iterate_columns(table: Table) -> Iterator[Float[np.ndarray, " n"]]:
    """Every column. They are transposed a block at a time, which is faster than one by one."""
    step = max(BLOCK // table.draws, 1)
    for leaf in table.leaves:
        for start in range(0, leaf.shape[1], step):
            yield from np.ascontiguousarray(leaf[:, start : start + step].T, np.float64)


def iterate_projections(
    sample: PreparedSample, moments: Moments
) -> Iterator[Float[np.ndarray, " n"]]:
    """Projections on random directions of the whitened sample, which thinning did not target."""
    table = sample.table
    direction_count = int(np.clip(2 * BLOCK // table.draws, *_DIRECTION_COUNT_LIMITS))
    pilot_size = int(np.clip(BLOCK // table.dimension, *_WHITENING_PILOT_LIMITS))
    pilot = read_matrix(table.take_rows(sample_independent_indices(sample, pilot_size)))
    pilot = (pilot - moments.mean) * moments.inverse_sd
    # Regressing noise on the draws gives coefficients whose covariance is the inverse of theirs.
    noise = np.random.default_rng(1).normal(size=(pilot_size, direction_count))
    coefficients, *_ = np.linalg.lstsq(pilot, noise, _RANK_TOLERANCE)
    directions = coefficients.T * moments.inverse_sd
    step = max(2 * BLOCK // table.draws, 1)
    for start in range(0, direction_count, step):
        projections = [
            directions[start : start + step] @ (read_matrix(block) - moments.mean).T
            for _, block in table.iterate_blocks()
        ]
        yield from np.hstack(projections)


def standardise_column(
    values: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
) -> StandardisedColumn:
    # Offsets from one of the values are exactly 0 in a constant column.
    origin = values[weights.argmax()]
    offsets = values - origin
    mean_offset = weights @ offsets
    offsets -= mean_offset
    sd = np.sqrt(max(np.einsum("n,n,n", weights, offsets, offsets), 0))
    offsets *= 1 / sd if sd else 0
    return StandardisedColumn(offsets, origin + mean_offset, sd)


def compute_moments(sample: PreparedSample) -> Moments:
    weights = get_normalised_weights(sample)
    columns = (standardise_column(column, weights) for column in iterate_columns(sample.table))
    mean, sd = np.transpose([(column.mean, column.sd) for column in columns])
    return Moments(mean, sd)
