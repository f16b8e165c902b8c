"""The MMD and KSD of a coreset, computed in float64 NumPy and independently of jax_kt."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

_TILE_COLUMN_COUNT = 256
_BLOCK_ROW_COUNT = 1024


class ReferenceMMD:
    """The MMD between `points` and subsets of them, under a Gaussian kernel."""

    def __init__(self, points: np.ndarray, bandwidth: float):
        self._points = points
        self._bandwidth = bandwidth
        # The kernel matrix is symmetric, so each block above the diagonal counts twice.
        blocks = np.array_split(points, max(len(points) // _BLOCK_ROW_COUNT, 1))
        kernel_sum = 0.0
        for index, block in enumerate(blocks):
            kernel_sum += _sum_kernel_matrix(block, block, bandwidth)
            for later_block in blocks[index + 1 :]:
                kernel_sum += 2 * _sum_kernel_matrix(block, later_block, bandwidth)
        self._input_term = kernel_sum / len(points) ** 2

    def compute_mmd(self, indices: ArrayLike, weights: ArrayLike | None = None) -> float:
        subset = self._points[np.asarray(indices).ravel()]
        weights = normalise_weights(weights, len(subset))
        cross_term = _multiply_kernel_matrix(weights, subset, self._points, self._bandwidth).mean()
        subset_term = _multiply_kernel_matrix(weights, subset, subset, self._bandwidth) @ weights
        return np.sqrt(self._input_term - 2 * cross_term + subset_term)


def compute_mmd_to_standard_normal(
    points: np.ndarray, bandwidth: float, weights: ArrayLike | None = None
) -> float:
    """The exact MMD to N(0, I), under a Gaussian kernel."""
    row_count, dimension = points.shape
    weights = normalise_weights(weights, row_count)
    variance = bandwidth**2
    normal_term = (variance / (variance + 2)) ** (dimension / 2)
    embedding_peak = (variance / (variance + 1)) ** (dimension / 2)
    embedding = embedding_peak * np.exp(-0.5 * np.sum(points**2, axis=1) / (variance + 1))
    points_term = _multiply_kernel_matrix(weights, points, points, bandwidth) @ weights
    return np.sqrt(normal_term - 2 * weights @ embedding + points_term)


def compute_ksd_to_standard_normal(points: np.ndarray, bandwidth: float) -> float:
    """The KSD to N(0, I), under the Stein kernel of (1 + r^2 / bandwidth^2)^-1/2."""
    dimension = points.shape[1]
    squared_distances = cdist(points, points, "sqeuclidean") / bandwidth**2
    base_kernel = (1 + squared_distances) ** -0.5
    stein_kernel = (
        base_kernel * (points @ points.T)
        + base_kernel**3 * (dimension / bandwidth**2 - squared_distances)
        - 3 * base_kernel**5 * squared_distances / bandwidth**2
    )
    return np.sqrt(stein_kernel.mean())


def normalise_weights(weights: ArrayLike | None, row_count: int) -> np.ndarray:
    """Return weights that sum to 1. None stands for equal weights."""
    weights = np.ones(row_count) if weights is None else np.asarray(weights, float).ravel()
    return weights / weights.sum()


def _sum_kernel_matrix(x: np.ndarray, y: np.ndarray, bandwidth: float) -> float:
    return sum(tile.sum() for tile in _iterate_kernel_tiles(x, y, bandwidth))


def _multiply_kernel_matrix(
    weights: np.ndarray, x: np.ndarray, y: np.ndarray, bandwidth: float
) -> np.ndarray:
    """Return `weights @ k(x, y)`."""
    return np.concatenate([weights @ tile for tile in _iterate_kernel_tiles(x, y, bandwidth)])


def _iterate_kernel_tiles(x: np.ndarray, y: np.ndarray, bandwidth: float) -> Iterator[np.ndarray]:
    """Yield the Gaussian kernel matrix k(x, y), a few columns at a time."""
    x = x / bandwidth
    y = y / bandwidth
    # With these two extra columns, one matrix product gives -|x - y|^2 / 2.
    left = np.column_stack([x, -0.5 * np.sum(x**2, axis=1), np.ones(len(x))])
    right = np.column_stack([y, np.ones(len(y)), -0.5 * np.sum(y**2, axis=1)])
    for start in range(0, len(y), _TILE_COLUMN_COUNT):
        exponents = left @ right[start : start + _TILE_COLUMN_COUNT].T
        yield np.exp(exponents, out=exponents)
