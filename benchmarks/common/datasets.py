"""Synthetic and real datasets, each with the bandwidth that every method uses on it."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist


class Dataset(NamedTuple):
    points: np.ndarray
    bandwidth: float


def draw_gaussian(row_count: int, dimension: int) -> Dataset:
    """Standard normal draws. The bandwidth is their root-mean-square distance."""
    points = np.random.default_rng(dimension).normal(size=(row_count, dimension))
    return Dataset(points, bandwidth=(2 * dimension) ** 0.5)


def draw_mixture(row_count: int) -> Dataset:
    """A mixture of eight normal distributions in two dimensions."""
    generator = np.random.default_rng(1)
    centres = np.array([[3, 3], [3, -3], [-3, 3], [-3, -3], [0, 6], [6, 0], [0, -6], [-6, 0]])
    points = generator.choice(centres, row_count) + generator.normal(size=(row_count, 2))
    return Dataset(points, bandwidth=2.0)


def draw_metropolis_chain(row_count: int) -> Dataset:
    """Random-walk Metropolis on N(0, I_4), with steps so long that 90% are rejected."""
    generator = np.random.default_rng(2)
    steps = 2.1 * generator.normal(size=(row_count, 4))
    negative_log_uniforms = generator.exponential(size=row_count)
    chain = np.empty((row_count, 4))
    position = np.zeros(4)
    for index, step in enumerate(steps):
        proposal = position + step
        log_density_decrease = (proposal @ proposal - position @ position) / 2
        if log_density_decrease < negative_log_uniforms[index]:
            position = proposal
        chain[index] = position
    return standardise_points(chain)


def draw_student_t(row_count: int) -> Dataset:
    """Student's t with three degrees of freedom, in four dimensions."""
    generator = np.random.default_rng(3)
    normals = generator.normal(size=(row_count, 4))
    return standardise_points(normals / np.sqrt(generator.chisquare(3, (row_count, 1)) / 3))


def load_pixels(row_count: int) -> Dataset:
    """The colours of a photograph that ships with scikit-learn."""
    from sklearn.datasets import load_sample_image

    pixels = load_sample_image("china.jpg").reshape(-1, 3).astype(float)
    return standardise_points(_take_evenly_spaced(pixels, row_count))


def load_diamonds(row_count: int) -> Dataset:
    """The seven numeric columns of the diamonds data that ship with plotnine."""
    from plotnine.data import diamonds

    numeric_columns = diamonds.select_dtypes("number").to_numpy(float)
    return standardise_points(_take_evenly_spaced(numeric_columns, row_count))


def standardise_points(points: np.ndarray) -> Dataset:
    """Give each column mean 0 and variance 1. The bandwidth is the median distance."""
    standardised = np.ascontiguousarray((points - points.mean(axis=0)) / points.std(axis=0))
    subsample = np.random.default_rng(0).permutation(standardised)[:2000]
    return Dataset(standardised, bandwidth=float(np.median(pdist(subsample))))


def _take_evenly_spaced(rows: np.ndarray, row_count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, row_count, dtype=int)]
