"""Each output's value at single draws, and the sensitivity indices that follow from those."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

from .inputs import RunData
from .intervals import REFERENCE_LEVEL, compute_normal_quantile
from .levels import find_bounds
from .model import Model
from .moments import compute_normal_moments
from .nodes import select_nodes

_SENSITIVITY_NODE_COUNT = 2**16


class OutputPrediction(NamedTuple):
    """One output at some draws, divided by its unit.

    Attributes:
        errors: `sds`, widened because they are themselves estimated from a few runs.
    """

    column: int
    means: Float[np.ndarray, " n"]
    sds: Float[np.ndarray, " n"]
    errors: Float[np.ndarray, " n"]


def iterate_output_predictions(
    model: Model, data: RunData, indices: Int[np.ndarray, " n"]
) -> Iterator[OutputPrediction]:
    """For each output that is not constant. A draw that was run has its known value."""
    rows = model.population.read_rows(indices)
    run_indices, run_of_row = np.unique(data.indices, return_inverse=True)
    is_known = np.isin(indices, run_indices)
    known_runs = np.searchsorted(run_indices, indices[is_known])
    for group in model.groups:
        unit_sds = group.surrogate.predict_sds(rows)
        for output, latent_means in group.iterate_predictions(rows):
            calibration = output.calibrate_errors()
            bins, means, sds = calibration.calibrate_predictions(latent_means, unit_sds)
            moments = compute_normal_moments(output.compute_values, means, sds)
            means = moments.means.clip(*find_bounds(output.values))
            sds = np.sqrt(moments.variances)
            values = data.values[:, output.column] / model.units[output.column]
            means[is_known] = (np.bincount(run_of_row, values) / np.bincount(run_of_row))[
                known_runs
            ]
            sds[is_known] = 0
            # Heavy tails leave fewer degrees of freedom than there are runs.
            widths = stdtrit(calibration.effective_counts / 2, (1 + REFERENCE_LEVEL) / 2)
            errors = sds * widths[bins] / compute_normal_quantile(REFERENCE_LEVEL)
            yield OutputPrediction(output.column, means, sds, errors)


def compute_first_order_indices(model: Model, data: RunData) -> Float[np.ndarray, "inputs k"]:
    """The variance of each output's mean given one input, over the output's variance.

    The conditional means are those within bins of the input, so inputs may be dependent.
    """
    population = model.population
    nodes = select_nodes(population.weights, _SENSITIVITY_NODE_COUNT)
    weights = nodes.weights
    columns = np.split(population.read_rows(nodes.indices), np.cumsum(population.widths)[:-1], 1)
    all_bins = [_bin_input(column, weights) for column in columns]
    indices = np.zeros((len(all_bins), len(model.units)))
    for column, means, sds, _ in iterate_output_predictions(model, data, nodes.indices):
        deviations = means - weights @ means
        variance = weights @ (deviations**2 + sds**2)
        explained = [_compute_explained_variance(deviations, weights, bins) for bins in all_bins]
        indices[:, column] = np.clip(np.array(explained) / max(variance, 1e-300), 0, 1)
    return indices


def _bin_input(
    columns: Float[np.ndarray, "n width"], weights: Float[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    """The level of a categorical input, or bins of a numeric one that narrow towards its tails."""
    if columns.shape[1] > 1:
        return columns.argmax(axis=1)
    bin_count = int(np.clip(np.sqrt(1 / np.sum(weights**2)) / 2, 2, 128))
    probabilities = (1 - np.cos(np.pi * np.arange(1, bin_count) / bin_count)) / 2
    edges = np.quantile(columns[:, 0], probabilities, method="inverted_cdf", weights=weights)
    return np.searchsorted(edges, columns[:, 0])


def _compute_explained_variance(
    deviations: Float[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    bins: Int[np.ndarray, " n"],
) -> float:
    """The variance between the bins' means, less what sampling noise contributes to it."""
    bin_weights = np.maximum(np.bincount(bins, weights), 1e-300)
    bin_means = np.bincount(bins, weights * deviations) / bin_weights
    noise = np.bincount(bins, (weights * (deviations - bin_means[bins])) ** 2) / bin_weights
    return float(bin_weights @ bin_means**2 - noise.sum())
