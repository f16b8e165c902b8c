"""Ten families of functions that users average, in float64 and independently of jax_kt."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from .discrepancies import normalise_weights

FAMILIES = [
    "means",
    "squares",
    "products",
    "tails",
    "quartiles",
    "projections",
    "squared projections",
    "smooth",
    "tails of projections",
    "radius",
]
MAX_GAIN = 100

_RANDOM_FUNCTION_COUNT = 64
_CHUNK_ROW_COUNT = 8192


class Integrands:
    """The functions of `FAMILIES`, scaled to a reference sample, and their means over it."""

    def __init__(self, reference: np.ndarray, weights: np.ndarray | None = None):
        generator = np.random.default_rng(0)
        row_count, dimension = reference.shape
        weights = normalise_weights(weights, row_count)

        self._mean = weights @ reference
        self._sd = np.sqrt(weights @ (reference - self._mean) ** 2)
        standardised = (reference - self._mean) / self._sd
        eigenvalues, eigenvectors = np.linalg.eigh((standardised.T * weights) @ standardised)
        is_positive = eigenvalues > 1e-9
        self._whitening = eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])

        directions = generator.normal(size=(is_positive.sum(), _RANDOM_FUNCTION_COUNT))
        self._directions = directions / np.linalg.norm(directions, axis=0)
        self._first_factors = generator.integers(dimension, size=_RANDOM_FUNCTION_COUNT)
        column_offsets = generator.integers(1, max(dimension, 2), _RANDOM_FUNCTION_COUNT)
        self._second_factors = (self._first_factors + column_offsets) % dimension
        self._shifts = generator.normal(size=_RANDOM_FUNCTION_COUNT)

        def compute_quantiles(columns: np.ndarray, levels: list[float]) -> np.ndarray:
            return np.quantile(columns, levels, axis=0, method="inverted_cdf", weights=weights)

        projections = standardised @ self._whitening @ self._directions
        self._tail_thresholds = compute_quantiles(standardised, [0.027, 0.053, 0.947, 0.973])
        self._quartiles = compute_quantiles(standardised, [0.25, 0.5, 0.75])
        self._projection_thresholds = compute_quantiles(projections, [0.053, 0.947])

        moments = self._compute_moments(reference, weights)
        self._expected_means = [means for means, _ in moments]
        variances = [np.mean(mean_squares - means**2) for means, mean_squares in moments]
        self._variances = np.maximum(variances, 0)

    def compute_squared_errors(
        self, point_sets: Sequence[np.ndarray], weight_sets: Sequence[np.ndarray] | None = None
    ) -> np.ndarray:
        """Return each family's squared error, averaged over its functions and `point_sets`."""
        squared_errors = np.zeros(len(FAMILIES))
        for points, weights in zip_longest(point_sets, weight_sets or []):
            weights = normalise_weights(weights, len(points))
            family_values = self._evaluate_families(np.asarray(points, float))
            for index, values in enumerate(family_values):
                errors = weights @ values - self._expected_means[index]
                squared_errors[index] += np.mean(errors**2)
        return squared_errors / len(point_sets)

    def compute_gains(self, point_sets: Sequence[np.ndarray]) -> np.ndarray:
        """Return how many times lower each family's error is than with as many independent draws.

        The sets have one size. A gain is at most `MAX_GAIN`.
        """
        independent_squared_errors = self._variances / len(point_sets[0])
        squared_errors = np.maximum(self.compute_squared_errors(point_sets), 1e-30)
        return np.minimum(np.sqrt(independent_squared_errors / squared_errors), MAX_GAIN)

    def _compute_moments(self, points: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
        """Return two rows for each family: its functions' means, and their mean squares."""
        moments = [0.0] * len(FAMILIES)
        for start in range(0, len(points), _CHUNK_ROW_COUNT):
            chunk = slice(start, start + _CHUNK_ROW_COUNT)
            for index, values in enumerate(self._evaluate_families(points[chunk])):
                moments[index] += np.array([weights[chunk] @ values, weights[chunk] @ values**2])
        return moments

    def _evaluate_families(self, points: np.ndarray) -> list[np.ndarray]:
        """Return a matrix for each of `FAMILIES`, with one column for each function."""
        standardised = (points - self._mean) / self._sd
        whitened = standardised @ self._whitening
        projections = whitened @ self._directions
        return [
            standardised,
            standardised**2,
            standardised[:, self._first_factors] * standardised[:, self._second_factors],
            _compute_indicators(standardised, self._tail_thresholds),
            _compute_indicators(standardised, self._quartiles),
            projections,
            projections**2,
            np.tanh(projections + self._shifts),
            _compute_indicators(projections, self._projection_thresholds),
            np.sum(whitened**2, axis=1, keepdims=True),
        ]


def _compute_indicators(columns: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return 1 where a column is at most its threshold, for each row of `thresholds`."""
    return (columns[:, None] <= thresholds[None]).reshape(len(columns), -1).astype(float)
