"""Order the draws so that a surrogate has similar values at neighbours, and sample in that order.

The order runs through slabs across the direction in which the surrogate varies most, and within
each slab along the second such direction.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt16
from scipy.special import logit

from .model import OutputGroup
from .nodes import Nodes
from .tuning import subsample_outputs

# NumPy sorts 16-bit keys in linear time.
_KEY_COUNT = 2**16
# The number of slabs if the surrogate varies equally in both directions.
_MIN_SLAB_COUNT = 64
_GRADIENT_COUNT = 128
# Strata narrow towards both ends of the order, down to this fraction of the weight from an end.
_TAIL_RESOLUTION = 1e-4


class SortingPlane(NamedTuple):
    """`directions` project the surrogate's coordinates to two variables of unit variance."""

    directions: Float[np.ndarray, "2 d"]
    slab_count: int

    def compute_keys(self, points: Float[np.ndarray, "d n"]) -> UInt16[np.ndarray, " n"]:
        projections = self.directions.astype(points.dtype) @ points
        # This maps the real line into (-1, 1), and keeps the order of the tails.
        projections /= 2.01 + 1.001 * abs(projections)
        slabs = ((projections[0] + 1) * (self.slab_count / 2)).astype(np.uint16)
        # Every other slab runs backwards, so that one ends where the next begins.
        positions = projections[1] * (1 - 2 * (slabs & 1).astype(points.dtype))
        slab_length = (_KEY_COUNT - 1) // self.slab_count
        return slabs * slab_length + ((positions + 1) * (slab_length / 2)).astype(np.uint16)


class Ordering(NamedTuple):
    """The draws in sorted order, with their cumulative weights."""

    indices: Int[np.ndarray, " n"]
    cumulative_weights: Float[np.ndarray, " n"]

    def select_nodes(self, weights: Float[np.ndarray, " n"], count: int) -> Nodes:
        """One draw from each of `count` strata. Half of the strata are spent on the two tails."""
        grid = (1 - np.cos(np.linspace(0, np.pi, 2048))) / 2
        log_odds = logit((grid + _TAIL_RESOLUTION) / (1 + 2 * _TAIL_RESOLUTION))
        levels = grid + (log_odds - log_odds[0]) / np.ptp(log_odds)
        edges = np.interp(np.linspace(0, 2, count + 1), levels, grid) * self.cumulative_weights[-1]
        widths = np.diff(edges)
        targets = edges[1:] - widths * np.random.default_rng(0).random(count)
        positions = np.searchsorted(self.cumulative_weights, targets)
        # A draw with much weight spans several strata.
        positions, first_strata = np.unique(positions, return_index=True)
        indices = self.indices[positions]
        return Nodes(indices, np.add.reduceat(widths, first_strata), weights[indices])


def find_sorting_plane(group: OutputGroup) -> SortingPlane:
    """The two principal components of the surrogate's linearisations at some of the runs."""
    surrogate = group.surrogate
    points = surrogate.centres.points
    members = subsample_outputs(np.arange(len(group.outputs)))
    coefficients = surrogate.coefficients[:, members]
    coefficients = coefficients / [group.outputs[member].latent.std() for member in members]
    gradients = surrogate.kernel.compute_gradients(
        points[:_GRADIENT_COUNT], surrogate.centres, coefficients
    )
    slopes = np.linalg.qr(np.concatenate(gradients), mode="r")
    # Rows of zeros give two components, even with one coordinate.
    slopes = np.pad(slopes, [(0, 1), (0, 0)])
    variances, components = np.linalg.eigh(np.cov(slopes @ points.T))
    variances = variances[:-3:-1].clip(min=1e-12 * variances[-1] + 1e-60)
    directions = components.T[:-3:-1] @ slopes / np.sqrt(variances)[:, None]
    slab_count = _MIN_SLAB_COUNT * (variances[0] / variances[1]) ** 0.25
    return SortingPlane(directions, int(min(slab_count, _KEY_COUNT - 1)))


def sort_draws(keys: UInt16[np.ndarray, " n"], weights: Float[np.ndarray, " n"]) -> Ordering:
    indices = np.argsort(keys, kind="stable")
    return Ordering(indices, np.cumsum(weights[indices]))
