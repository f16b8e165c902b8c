"""How much the optimal weights of `reweight` lower the error of a default coreset."""

import jax
import numpy as np
from scipy.stats import gmean

import jax_kt as kt

from .common.distributions import draw_exact_sample
from .common.integrands import FAMILIES, Integrands
from .common.tables import write_table

DRAW_COUNT = 10_000
SIZE = 200
SEED_COUNT = 4
DIMENSIONS = [2, 3, 10]


def measure_errors() -> None:
    rows = []
    for dimension in DIMENSIONS:
        ratios = compute_error_ratios(dimension)
        rows.append([dimension, ratios[FAMILIES.index("smooth")], gmean(ratios), ratios.min()])
    write_table("reweighting", ["d", "smooth family", "all families", "worst family"], rows)


def compute_error_ratios(dimension: int) -> np.ndarray:
    """Return each family's error with equal weights, divided by its error after `reweight`."""
    points = draw_exact_sample("skewed", DRAW_COUNT, dimension, seed=1)
    coresets = [
        kt.reweight(points, kt.thin(jax.random.key(seed), points, SIZE))
        for seed in range(SEED_COUNT)
    ]
    point_sets = [coreset.take(points) for coreset in coresets]
    weight_sets = [coreset.weights for coreset in coresets]
    integrands = Integrands(points)
    return np.sqrt(
        integrands.compute_squared_errors(point_sets)
        / integrands.compute_squared_errors(point_sets, weight_sets)
    )
