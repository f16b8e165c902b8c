"""Make the predicted frequency of exceeding a threshold agree with the runs' own frequency.

A prediction plus a residual blurs what the surrogate misses, such as a jump or a saturation. The
runs still show it. So the latent value that stands for a threshold, its cut, is moved as far as
the runs disagree with the predictions by more than chance.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import brentq

from .calibration import Calibrated
from .intervals import UNSEEN_RUN_COUNT
from .residuals import GRID_BOUND, ResidualTable

# A disagreement is halved if its square is this multiple of its variance.
_BOUND_TOLERANCE = 0.25
# The same for other cuts, times the fraction of the variance that the surrogate leaves
# unexplained. An accurate surrogate is more precise than the runs' frequencies.
_TOLERANCE = 0.5
# Below this unexplained fraction, only the cuts at bounds are moved.
_MIN_UNEXPLAINED = 0.03
# From this fraction on, a probability is no more certain than the runs' frequency. A coreset then
# represents the nodes better than its own predictions do.
_FULLY_UNEXPLAINED = 0.3
# Simulations with half-spaces set this factor of a coreset's own error in a frequency.
_BOUNDARY_FACTOR = 0.7
_MAX_KNOTS = 24
_MIN_RUNS_PER_KNOT = 4
# The number of runs that share the weight of the draws that resemble them.
_GROUP_SIZE = 8


class Cut(NamedTuple):
    """The latent value above which the output exceeds a threshold.

    Attributes:
        variance: That of the weight on either side, if the runs' outcomes alone determined it.
        step: How much one more run near the cut could change that weight.
    """

    latent: float
    variance: float
    step: float


class CutCorrection(NamedTuple):
    """An increasing map of cuts, which is linear between `knots` and a shift beyond them."""

    knots: Float[np.ndarray, " knots"]
    shifts: Float[np.ndarray, " knots"]
    variances: Float[np.ndarray, " knots"]

    def correct_cut(self, cut: float) -> float:
        return cut + float(np.interp(cut, self.knots, self.shifts))

    def get_min_variance(self, corrected_cut: float) -> float:
        """The least variance that a probability may claim. Beyond the knots it is 0."""
        return float(np.interp(corrected_cut, self.knots + self.shifts, self.variances, 0, 0))


NO_CORRECTION = CutCorrection(knots=np.zeros(1), shifts=np.zeros(1), variances=np.zeros(1))


@dataclass(frozen=True)
class CutCalibrator:
    """One output's predictions for the runs, had they been left out, and for the nodes."""

    table: ResidualTable
    at_runs: Calibrated
    at_nodes: Calibrated
    node_weights: Float[np.ndarray, " nodes"]
    coreset_weights: Float[np.ndarray, " m"] | None
    dimension: int

    def calibrate_bound(self, cut: float, is_above: Bool[np.ndarray, " m"]) -> Cut:
        """The cut that separates a bound from the other values."""
        if self.coreset_weights is None:
            return self._move_cut(cut, is_above, _BOUND_TOLERANCE, represents_nodes=False)
        # Predictions for runs left out are unreliable at a bound, and a coreset does not need them.
        moved = self._move_cut(cut, is_above, _BOUND_TOLERANCE, represents_nodes=True)
        # The coreset's frequency also errs where the predictions are certain. Each run represents
        # a cell of the sample, and the event's boundary crosses about this fraction of the cells.
        crossed_fraction = len(is_above) ** (-1 / self.dimension)
        probabilities = self._compute_probabilities(self.at_nodes, moved.latent)
        explained = self.node_weights @ (probabilities - self.node_weights @ probabilities) ** 2
        independent_variance = explained * (self.coreset_weights @ self.coreset_weights)
        boundary_variance = _BOUNDARY_FACTOR * crossed_fraction * independent_variance
        return moved._replace(variance=moved.variance + boundary_variance)

    def fit_correction(self, latent: Float[np.ndarray, " m"], unexplained: float) -> CutCorrection:
        """For the cuts between the runs' `latent` values."""
        levels = np.unique(latent)
        knot_count = min(len(levels) // _MIN_RUNS_PER_KNOT, _MAX_KNOTS)
        if unexplained < _MIN_UNEXPLAINED or not knot_count:
            return NO_CORRECTION
        # The knots are densest in the tails.
        fractions = (1 - np.cos(np.pi * np.arange(1, knot_count + 1) / (knot_count + 1))) / 2
        ranks = np.unique((fractions * (len(levels) - 1)).astype(int))
        knots = (levels[ranks] + levels[ranks + 1]) / 2
        tolerance = _TOLERANCE / min(unexplained, 1)
        represents_nodes = self.coreset_weights is not None and unexplained > _FULLY_UNEXPLAINED
        cuts = [self._move_cut(knot, latent > knot, tolerance, represents_nodes) for knot in knots]
        return CutCorrection(
            knots=knots,
            shifts=np.sort([cut.latent for cut in cuts]) - knots,
            variances=min(unexplained / _FULLY_UNEXPLAINED, 1)
            * np.array([cut.variance for cut in cuts]),
        )

    def _move_cut(
        self, cut: float, is_above: Bool[np.ndarray, " m"], tolerance: float, represents_nodes: bool
    ) -> Cut:
        """Towards the cut above which the predictions have as much weight as the runs.

        The predictions are those for the nodes if the runs represent them, or else the runs' own.
        """
        run_weights = (
            self._match_runs(cut) if self.coreset_weights is None else self.coreset_weights
        )
        probabilities = self._compute_probabilities(self.at_runs, cut)
        squared_errors = np.maximum(
            (is_above - probabilities) ** 2, probabilities * (1 - probabilities)
        )
        variance = float(run_weights**2 @ squared_errors)
        typical_weight = abs(run_weights) @ squared_errors / max(squared_errors.sum(), 1e-300)

        predictions = self.at_nodes if represents_nodes else self.at_runs
        weights = self.node_weights if represents_nodes else run_weights
        frequency = run_weights @ is_above

        def compute_excess(latent: float) -> float:
            return float(frequency - weights @ self._compute_probabilities(predictions, latent))

        excess = compute_excess(cut)
        tolerated_variance = tolerance * variance + 1e-300
        target = excess * tolerated_variance / (excess**2 + tolerated_variance)
        margins = (GRID_BOUND + 1) * predictions.sds
        # The excess rises with the cut.
        limit = np.min(predictions.means - margins)
        if excess < 0:
            limit = np.max(predictions.means + margins)
        if (compute_excess(limit) - target) * (excess - target) < 0:
            precision = 1e-3 * predictions.sds.min()
            root = brentq(
                lambda latent: compute_excess(latent) - target, cut, limit, xtol=precision
            )
            cut = cast(float, root)
        return Cut(cut, variance, UNSEEN_RUN_COUNT * typical_weight)

    def _compute_probabilities(self, predictions: Calibrated, cut: float) -> np.ndarray:
        scores = (cut - predictions.means) / predictions.sds
        return self.table.interpolate_tail(predictions.bins, scores).probabilities

    def _match_runs(self, cut: float) -> Float[np.ndarray, " m"]:
        """Share the nodes' weights among groups of runs that are as many sds away from `cut`."""
        run_scores = (cut - self.at_runs.means) / self.at_runs.sds
        edges = np.sort(run_scores)[_GROUP_SIZE : -_GROUP_SIZE // 2 : _GROUP_SIZE]
        run_groups = np.searchsorted(edges, run_scores)
        node_groups = np.searchsorted(edges, (cut - self.at_nodes.means) / self.at_nodes.sds)
        group_weights = np.bincount(node_groups, self.node_weights, len(edges) + 1)
        return group_weights[run_groups] / np.bincount(run_groups)[run_groups]
