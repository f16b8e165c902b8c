"""The Gaussian mixtures that the kernel thinning papers use as targets."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

# The published mixtures take the first 4, 6 or 8 of these.
CENTRES = [(3, 3), (3, -3), (-3, 3), (-3, -3), (0, 6), (-6, 0), (6, 0), (0, -6)]


class Mixture:
    """Equally weighted normal distributions with identity covariance."""

    def __init__(self, centres: ArrayLike):
        self.centres = np.asarray(centres, float)
        self.dimension = self.centres.shape[1]

    def draw_sample(self, draw_count: int, seed: int) -> np.ndarray:
        generator = np.random.default_rng([draw_count, seed])
        centres = generator.choice(self.centres, draw_count)
        return centres + generator.normal(size=centres.shape)

    def compute_mmd(self, points: np.ndarray, bandwidth: float) -> float:
        """Return the exact MMD between the mixture and `points`, under a Gaussian kernel."""

        def compute_mean_kernel(x: np.ndarray, y: np.ndarray, noise_variance: float) -> float:
            # Averaging over normal noise widens the kernel and lowers its peak.
            variance = bandwidth**2 + noise_variance
            peak = (bandwidth**2 / variance) ** (self.dimension / 2)
            return peak * np.exp(-cdist(x, y, "sqeuclidean") / (2 * variance)).mean()

        mixture_term = compute_mean_kernel(self.centres, self.centres, noise_variance=2)
        cross_term = compute_mean_kernel(self.centres, points, noise_variance=1)
        points_term = compute_mean_kernel(points, points, noise_variance=0)
        return math.sqrt(mixture_term - 2 * cross_term + points_term)
