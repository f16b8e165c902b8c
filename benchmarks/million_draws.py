"""The time to thin a million draws, with and without compilation, compared with goodpoints."""

import math
from functools import partial

import jax

import jax_kt as kt

from .common.datasets import draw_gaussian
from .common.discrepancies import compute_mmd_to_standard_normal
from .common.selectors import select_with_goodpoints
from .common.tables import write_table
from .common.timing import NamedCalls, time_call, time_in_new_processes

DRAW_COUNT = 4**10
DIMENSION = 10


def measure_times() -> None:
    points, bandwidth = draw_gaussian(DRAW_COUNT, DIMENSION)
    size = math.isqrt(DRAW_COUNT)
    thin_timings = time_in_new_processes(partial(build_thin_call, DRAW_COUNT, is_default=True))
    thin_timings |= time_in_new_processes(partial(build_thin_call, DRAW_COUNT, is_default=False))
    run_goodpoints = partial(select_with_goodpoints, points, size, seed=0, bandwidth=bandwidth)
    goodpoints_timings = {
        "goodpoints g=0": time_call(partial(run_goodpoints, g=0)),
        # One call takes minutes.
        "goodpoints g=4": time_call(partial(run_goodpoints, g=4), warm_count=0),
    }

    baseline_seconds = goodpoints_timings["goodpoints g=4"].warm_seconds
    rows = []
    for name, timing in (thin_timings | goodpoints_timings).items():
        if name in thin_timings:
            first_call_cells = [timing.first_seconds, timing.later_process_seconds]
        else:
            first_call_cells = ["as warm", "as warm"]
        mmd = compute_mmd_to_standard_normal(points[timing.result], bandwidth)
        speedup = baseline_seconds / timing.warm_seconds
        rows.append([name, *first_call_cells, timing.warm_seconds, speedup, mmd])
    header = [
        "method",
        "first call, s",
        "first call in a later process, s",
        "warm, s",
        "times faster, warm",
        "MMD",
    ]
    write_table("headline speed", header, rows)


def build_thin_call(draw_count: int, is_default: bool) -> NamedCalls:
    points, bandwidth = draw_gaussian(draw_count, DIMENSION)
    key = jax.random.key(0)
    kernel = None if is_default else kt.Gaussian(bandwidth)
    name = "`thin`" if is_default else "`thin`, with goodpoints' kernel"
    return {name: lambda: kt.thin(key, points, math.isqrt(draw_count), kernel=kernel).indices}
