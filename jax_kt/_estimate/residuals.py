"""The smoothed distribution of the standardised residuals in each bin of a calibration."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from .calibration import Calibration

GRID_BOUND = 12
_GRID_STEP = 1 / 8
_GRID = np.arange(-GRID_BOUND, GRID_BOUND + _GRID_STEP / 2, _GRID_STEP)
# Larger residuals are clipped, so that their smoothing kernels end within the grid.
_RESIDUAL_BOUND = 8
# The smoothing kernel's sd. The residuals are shrunk to match, which preserves their variance.
_BANDWIDTH = 0.5
# Entry [i, j] is the probability that a smoothed residual at _GRID[j] exceeds _GRID[i].
_SURVIVAL_KERNEL = ndtr((_GRID - _GRID[:, None]) / _BANDWIDTH)
# The scale of a residual that is more extreme than any run's.
_HEAVY_TAIL_SCALE = 2.0


class TailValues(NamedTuple):
    probabilities: Float[np.ndarray, " n"]
    densities: Float[np.ndarray, " n"]


class ResidualTable(NamedTuple):
    """For each bin, the probability that a residual exceeds each point of a grid.

    Attributes:
        grid_indices: The grid point nearest to each run's residual, in the units of each bin.
    """

    survival: Float[np.ndarray, "bins grid"]
    run_weights: Float[np.ndarray, "bins m"]
    grid_indices: Int[np.ndarray, "bins m"]

    def interpolate_tail(
        self, bins: Int[np.ndarray, " n"], scores: Float[np.ndarray, " n"]
    ) -> TailValues:
        """The survival function and the density at `scores`, by linear interpolation."""
        positions = _locate_scores(scores)
        cells = positions.astype(int)
        flat_indices = bins * len(_GRID) + cells
        left = self.survival.take(flat_indices)
        decrements = left - self.survival.take(flat_indices + 1)
        return TailValues(left - (positions - cells) * decrements, decrements / _GRID_STEP)

    def compute_variance(
        self,
        bins: Int[np.ndarray, " n"],
        scores: Float[np.ndarray, " n"],
        weights: Float[np.ndarray, " n"],
    ) -> float:
        """The variance of a weighted sum of probabilities, were the residuals independent."""
        flat_indices = bins * len(_GRID) + _locate_scores(scores).round().astype(int)
        histograms = np.bincount(flat_indices, weights, self.survival.size)
        # The sum that each bin would give if all its residuals were those of one run.
        sums = histograms.reshape(self.survival.shape) @ _SURVIVAL_KERNEL
        sums = np.take_along_axis(sums, self.grid_indices, axis=1)
        sums -= np.sum(self.run_weights * sums, axis=1, keepdims=True)
        influences = np.sum(self.run_weights * sums, axis=0)
        return float(influences @ influences) / (1 - _BANDWIDTH**2)


def tabulate_residuals(calibration: Calibration) -> ResidualTable:
    run_weights = calibration.run_weights
    centred = calibration.residuals - (run_weights @ calibration.residuals)[:, None]
    scores = np.sqrt(1 - _BANDWIDTH**2) * centred / calibration.amplitudes[:, None]
    grid_indices = (
        _locate_scores(scores.clip(-_RESIDUAL_BOUND, _RESIDUAL_BOUND)).round().astype(int)
    )
    flat_indices = grid_indices + len(_GRID) * np.arange(len(scores))[:, None]
    histograms = np.bincount(flat_indices.ravel(), run_weights.ravel(), len(scores) * len(_GRID))
    survival = (histograms.reshape(len(scores), -1) @ _SURVIVAL_KERNEL.T).clip(0, 1)
    # Beyond the grid, outcomes are certain.
    survival[:, :2] = 1
    survival[:, -2:] = 0
    return ResidualTable(survival, run_weights, grid_indices)


def compute_heavy_tail(scores: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """The probability that an extreme residual exceeds `scores`: Student's t, with 4 degrees."""
    sines = scores / np.hypot(scores, 2 * _HEAVY_TAIL_SCALE)
    return (1 - sines) ** 2 * (2 + sines) / 4


def _locate_scores(scores: np.ndarray) -> np.ndarray:
    """Fractional indices into the grid, before its last point."""
    return ((scores + GRID_BOUND) / _GRID_STEP).clip(0, len(_GRID) - 1.25)
