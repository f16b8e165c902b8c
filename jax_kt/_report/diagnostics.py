"""What errors against the sample do not show: its own error, and regions with no point."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from .._input.containers import list_columns
from .._input.sample import PreparedSample
from .._input.table import BLOCK
from .._statistics.monte_carlo_error import analyse_draws, estimate_variance_of_mean
from .columns import (
    CONSTANT_VARIANCE,
    Moments,
    get_normalised_weights,
    iterate_columns,
    read_matrix,
    sample_independent_indices,
    standardise_column,
)
from .marginals import SQUARED_ERROR_COUNT, convert_to_draw_counts

_MIN_PILOT_SIZE = 128
_MAX_PILOT_SIZE = 8192
_TAIL_LEVELS = (0.05, 0.95)


class SamplerRecords(NamedTuple):
    divergence_count: int | None
    """None if the container does not record divergences."""
    is_nested_sampling: bool


class UncoveredRegion(NamedTuple):
    fraction: float
    """The fraction of the sample that is far from every point of the coreset."""
    example: str
    """The index of a typical such draw, and the coordinate in which it is farthest."""


def read_sampler_records(samples: PyTree, sample: PreparedSample) -> SamplerRecords:
    columns = list_columns(samples, "samples", sample.table.layout)
    flags: list[Any] = [values for variable, values in columns if variable.name == "divergent__"]
    flags.append(getattr(getattr(samples, "sample_stats", None), "diverging", None))
    counts = [int((np.asarray(flag, float) > 0).sum()) for flag in flags if flag is not None]
    return SamplerRecords(
        divergence_count=sum(counts) if counts else None,
        is_nested_sampling=any(variable.name == "logL_birth" for variable, _ in columns),
    )


def compute_effective_sizes(sample: PreparedSample, *, is_sorted: bool) -> dict[str, float]:
    """For each family, the minimum over the coordinates, and no more than the weights allow.

    If `is_sorted`, the order of the rows is known not to be time.
    """
    weights = get_normalised_weights(sample)
    structure = analyse_draws(sample.table.leaves, weights, sample.table.sample_shape)
    squared_errors = np.full(SQUARED_ERROR_COUNT, 1 / structure.compute_max_effective_size())
    if is_sorted or structure.is_sorted:
        return convert_to_draw_counts(squared_errors)
    pilot_indices = sample_independent_indices(sample, _MAX_PILOT_SIZE)
    for column in iterate_columns(sample.table):
        values = standardise_column(column, weights).values
        low, high = np.quantile(values[pilot_indices], _TAIL_LEVELS)
        functions = np.stack([values, values**2, values <= low, values >= high]).T
        mean_squares = np.einsum("n,nk,nk->k", weights, functions, functions)
        variances = mean_squares - (weights @ functions) ** 2
        errors = estimate_variance_of_mean(functions, structure)
        # A variance is taken about the mean, so an error in the mean adds to its error.
        errors[1] += 2 * errors[0] ** 2
        errors /= np.where(variances > CONSTANT_VARIANCE, variances, np.inf)
        squared_errors = np.maximum(squared_errors, errors)
    return convert_to_draw_counts(np.minimum(squared_errors, 1))


def find_uncovered_region(
    sample: PreparedSample, coreset: PreparedSample, moments: Moments
) -> UncoveredRegion:
    table = sample.table
    pilot_size = int(np.clip(2 * BLOCK // table.dimension, _MIN_PILOT_SIZE, _MAX_PILOT_SIZE))
    pilot_indices = sample_independent_indices(sample, pilot_size)
    pilot = read_matrix(table.take_rows(pilot_indices))
    draws = (pilot - moments.mean) * moments.inverse_sd
    points = read_matrix(coreset.table)[get_normalised_weights(coreset) != 0]
    points = (points - moments.mean) * moments.inverse_sd

    half_norms = np.square(points).sum(axis=1) / 2
    blocks = np.array_split(draws, len(draws) * len(points) // BLOCK + 1)
    nearest_indices = [(block @ points.T - half_norms).argmax(axis=1) for block in blocks]
    offsets = draws - points[np.concatenate(nearest_indices)]
    distances = np.linalg.norm(offsets, axis=1)
    # In many dimensions no draw is close to its nearest point, so the threshold is relative.
    far_indices = np.flatnonzero(distances > 1 + 2 * np.median(distances))
    if not len(far_indices):
        return UncoveredRegion(0.0, "")
    median_index = far_indices[np.argsort(distances[far_indices])[len(far_indices) // 2]]
    column_index = abs(offsets[median_index]).argmax()
    coordinate = f"{table.labels[column_index]} = {pilot[median_index, column_index]:.5g}"
    example = f"draw {pilot_indices[median_index]:,}, where {coordinate}"
    return UncoveredRegion(len(far_indices) / pilot_size, example)
