"""The time and the integration error of `thin`, compared with the twinning package."""

from functools import partial

from scipy.stats import gmean

from .common.distributions import draw_exact_sample
from .common.integrands import Integrands
from .common.selectors import select_with_thin, select_with_twinning
from .common.tables import write_table
from .common.timing import time_call

# The number of draws, their dimension and the coreset's size.
SHAPES = [(10**5, 10, 200), (10**6, 4, 1000), (10**5, 6, 20_000)]


def measure_times() -> None:
    rows = []
    for draw_count, dimension, size in SHAPES:
        points = draw_exact_sample("skewed", draw_count, dimension, seed=1)
        timing = time_call(partial(select_with_thin, points, size, seed=0), warm_count=1)
        peer_timing = time_call(partial(select_with_twinning, points, size, seed=0), warm_count=1)
        integrands = Integrands(points)
        rows.append(
            [
                f"{draw_count:,} × {dimension} to {size:,}",
                timing.warm_seconds,
                peer_timing.warm_seconds / timing.warm_seconds,
                gmean(integrands.compute_gains([points[timing.result]])),
                gmean(integrands.compute_gains([points[peer_timing.result]])),
            ]
        )
    write_table("twinning", ["input", "warm, s", "times faster", "gain", "twinning's gain"], rows)
