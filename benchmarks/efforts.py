"""The MMD and time of `Auto`'s three efforts, compared with goodpoints under the same kernel."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import gmean

import jax_kt as kt

from .common import datasets
from .common.discrepancies import ReferenceMMD
from .common.selectors import Selector, select_with_goodpoints, select_with_thin
from .common.tables import write_table
from .common.timing import time_call

DRAW_COUNT = 4**7
SEED_COUNT = 3
DATASETS = {
    "mixture, d = 2": datasets.draw_mixture,
    "Metropolis chain, d = 4": datasets.draw_metropolis_chain,
    "Student t, d = 4": datasets.draw_student_t,
    "Gaussian, d = 10": partial(datasets.draw_gaussian, dimension=10),
    "Gaussian, d = 38": partial(datasets.draw_gaussian, dimension=38),
}
EFFORTS = ["fast", "balanced", "best"]


class Measurement(NamedTuple):
    mmd: float
    seconds: float


def measure_times() -> None:
    rows = []
    speedups = []
    for name, draw_dataset in DATASETS.items():
        points, bandwidth = draw_dataset(DRAW_COUNT)
        measure = partial(measure_selector, points, ReferenceMMD(points, bandwidth))
        baseline = measure(partial(select_with_goodpoints, bandwidth=bandwidth, g=4))
        results = [measure(partial(select_with_goodpoints, bandwidth=bandwidth, g=0))]
        for effort in EFFORTS:
            options = {"kernel": kt.Gaussian(bandwidth), "method": kt.Auto(effort)}
            results.append(measure(partial(select_with_thin, **options)))
        rows.append([name, *(baseline.mmd / result.mmd for result in results)])
        speedups.append([baseline.seconds / result.seconds for result in results])
    rows.append(["**times faster**, over all inputs", *gmean(speedups)])
    write_table("fixed kernel", ["times lower MMD", "goodpoints g=0", *EFFORTS], rows)


def measure_selector(points: np.ndarray, reference: ReferenceMMD, select: Selector) -> Measurement:
    """Return the mean MMD over the seeds, and the shortest time, which excludes compilation."""
    size = math.isqrt(len(points))
    timings = [
        time_call(partial(select, points, size, seed), warm_count=0) for seed in range(SEED_COUNT)
    ]
    return Measurement(
        mmd=np.mean([reference.compute_mmd(timing.result) for timing in timings]),
        seconds=min(timing.first_seconds for timing in timings),
    )
