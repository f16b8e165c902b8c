"""The surrogate's error as a function of its prediction, learnt from leave-one-out residuals.

A run informs only the draws whose predictions are near its own. Runs that cluster in one tail
therefore do not distort what is inferred for the other draws.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_MAX_BINS = 24
# A bin's kernel covers at least this many runs, and at least this fraction of them.
_MIN_NEIGHBOURS = 10
_NEIGHBOUR_FRACTION = 1 / 8
# The residuals of all runs together count as this many more neighbours of each bin.
_PRIOR_COUNT = 0.25
_MAX_FAR_RATIO = 2


class Calibrated(NamedTuple):
    """Latent predictions, each with its bin."""

    bins: Int[np.ndarray, " n"]
    means: Float[np.ndarray, " n"]
    sds: Float[np.ndarray, " n"]


class Calibration(NamedTuple):
    """The standardised residuals in each bin of predicted value.

    Attributes:
        edges: The predicted values between neighbouring bins.
        run_weights: Each run's weight in each bin. A row sums to 1.
        effective_counts: The effective number of runs in each bin.
        residuals: Each run's leave-one-out residual, over its sd for an amplitude of 1.
        biases: Each bin's mean residual, as far as that is significant.
        amplitudes: Each bin's root-mean-square residual about its bias.
        process_amplitude: The Gaussian process's own most likely amplitude.
        reference_sd: A large sd among the runs', for an amplitude of 1.
    """

    edges: Float[np.ndarray, " bins_minus_1"]
    run_weights: Float[np.ndarray, "bins m"]
    effective_counts: Float[np.ndarray, " bins"]
    residuals: Float[np.ndarray, " m"]
    biases: Float[np.ndarray, " bins"]
    amplitudes: Float[np.ndarray, " bins"]
    process_amplitude: float
    reference_sd: float

    def find_bins(self, predictions: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return np.searchsorted(self.edges, predictions)

    def calibrate_predictions(
        self, means: Float[np.ndarray, " n"], unit_sds: Float[np.ndarray, " n"]
    ) -> Calibrated:
        """`unit_sds` are the surrogate's, for an amplitude of 1."""
        bins = self.find_bins(means)
        amplitudes = self.amplitudes[bins]
        # The residuals say little of the error far from the runs, so the amplitude there stays
        # near the process's own. They are far smaller for a smooth function, and larger at a jump.
        far_amplitudes = amplitudes.clip(
            self.process_amplitude, _MAX_FAR_RATIO * self.process_amplitude
        )
        near_sds = np.minimum(unit_sds, self.reference_sd)
        sds = amplitudes * near_sds + far_amplitudes * (unit_sds - near_sds)
        biases = self.biases[bins] * near_sds
        return Calibrated(bins, means + biases, sds)

    def match_runs(
        self, predictions: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]
    ) -> Float[np.ndarray, " m"]:
        """Share the `weights` of some draws among the runs that have similar predictions."""
        bin_weights = np.bincount(self.find_bins(predictions), weights, len(self.biases))
        return bin_weights @ self.run_weights


def fit_calibration(
    latent: Float[np.ndarray, " m"],
    left_out: Float[np.ndarray, " m"],
    left_out_sds: Float[np.ndarray, " m"],
    process_amplitude: float,
) -> Calibration:
    run_count = len(latent)
    errors = latent - left_out
    bin_count = int(np.clip(run_count // 5, 1, _MAX_BINS))
    sorted_predictions = np.sort(left_out)
    centre_ranks = np.linspace(0, run_count - 1, bin_count).round().astype(int)
    centres = sorted_predictions[centre_ranks]
    neighbour_count = min(max(_MIN_NEIGHBOURS, int(_NEIGHBOUR_FRACTION * run_count)), run_count)
    # A centre's nearest runs are one of the windows of successive runs that contain it.
    starts = (centre_ranks[:, None] - np.arange(neighbour_count)).clip(
        0, run_count - neighbour_count
    )
    below = centres[:, None] - sorted_predictions[starts]
    above = sorted_predictions[starts + neighbour_count - 1] - centres[:, None]
    radii = np.maximum(below, above).min(axis=1)
    # Predictions that differ by less than their error do not distinguish runs.
    bandwidths = np.maximum(radii / 1.5, max(np.mean(abs(errors)), 1e-100))
    scores = ((left_out - centres[:, None]) / bandwidths[:, None]).clip(-12, 12).astype(np.float32)
    run_weights = np.exp(-0.5 * scores**2).astype(float) + _PRIOR_COUNT / run_count
    run_weights /= run_weights.sum(axis=1, keepdims=True)
    effective_counts = 1 / np.sum(run_weights**2, axis=1)

    residuals = errors / left_out_sds
    means = run_weights @ residuals
    mean_squares = np.maximum(run_weights @ residuals**2, 1e-200)
    noise_fractions = mean_squares / effective_counts / np.maximum(means**2, 1e-300)
    biases = means * (1 - 2 * np.minimum(noise_fractions, 0.5))
    variances = np.maximum(mean_squares - 2 * biases * means + biases**2, 1e-3 * mean_squares)
    return Calibration(
        edges=(centres[1:] + centres[:-1]) / 2,
        run_weights=run_weights,
        effective_counts=effective_counts,
        residuals=residuals,
        biases=biases,
        amplitudes=np.sqrt(variances),
        process_amplitude=process_amplitude,
        reference_sd=float(np.sort(left_out_sds)[int(0.8 * run_count)]),
    )
