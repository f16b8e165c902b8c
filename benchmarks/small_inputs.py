"""The MMD on the input of coreax's own benchmark, compared with the best that coreax publishes."""

import jax
import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import make_blobs

import jax_kt as kt

from .common.discrepancies import ReferenceMMD
from .common.tables import write_table

DATA_SEEDS = [42, 45, 46, 47, 48]
KEY_COUNT = 2
# For each size, the MMD of coreax's probabilistic iterative herding with a cubic schedule.
PUBLISHED_MMDS = {25: 0.00454, 100: 0.000805, 200: 0.000582}


def measure_errors() -> None:
    rows = []
    for size, published_mmd in PUBLISHED_MMDS.items():
        mmd = np.mean([compute_mean_mmd(size, seed) for seed in DATA_SEEDS])
        rows.append([size, mmd, published_mmd, published_mmd / mmd])
    write_table("small inputs", ["size", "MMD", "coreax, published", "times lower"], rows)


def compute_mean_mmd(size: int, seed: int) -> float:
    points, _ = make_blobs(1024, 2, centers=10, random_state=seed)
    # coreax's median heuristic is the root of half the median squared distance.
    bandwidth = float(np.sqrt(np.median(pdist(points, "sqeuclidean")) / 2))
    reference = ReferenceMMD(points, bandwidth)
    mmds = []
    for key in jax.random.split(jax.random.key(seed), KEY_COUNT):
        coreset = kt.thin(key, points, size, kernel=kt.Gaussian(bandwidth))
        mmds.append(reference.compute_mmd(coreset.indices))
    return np.mean(mmds)
