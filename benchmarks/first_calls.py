"""The time and peak memory of first calls, each in a new process."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_kt as kt

from .common.datasets import draw_gaussian
from .common.tables import write_table
from .common.timing import NamedCalls, time_in_new_processes


def measure_times() -> None:
    rows = []
    for build_calls in (build_small_calls, build_scores_call, build_stream_call, build_large_call):
        for name, timing in time_in_new_processes(build_calls).items():
            seconds = [timing.first_seconds, timing.later_process_seconds, timing.warm_seconds]
            rows.append([name, *seconds, timing.peak_megabytes])
    header = ["call", "first call, s", "first call in a later process, s", "warm, s", "peak MB"]
    write_table("first calls", header, rows)


def build_small_calls() -> NamedCalls:
    """These run in one process, to show how much the later calls reuse the first one's programs."""
    key = jax.random.key(0)
    points, bandwidth = draw_gaussian(4000, 10)
    other_points = draw_gaussian(4000, 7).points
    return {
        "4,000 to 100": partial(select_indices, key, points, 100),
        "then d = 7": partial(select_indices, key, other_points, 100),
        "then a Gaussian kernel": partial(
            select_indices, key, points, 100, kernel=kt.Gaussian(bandwidth)
        ),
        "then each size from 101 to 110": lambda: [
            select_indices(key, points, size) for size in range(101, 111)
        ],
    }


def build_scores_call() -> NamedCalls:
    points = draw_gaussian(4000, 10).points
    call = partial(select_indices, jax.random.key(0), points, 100, scores=-points)
    return {"4,000 to 100, with scores": call}


def build_stream_call() -> NamedCalls:
    key = jax.random.key(0)
    points = draw_gaussian(4000, 10).points

    def update_stream(stream: kt.Stream, draw: jax.Array) -> tuple[kt.Stream, None]:
        return stream.update(key, draw[None]), None

    def thin_in_scan() -> jax.Array:
        stream, _ = jax.lax.scan(update_stream, kt.Stream(points[:100], 100), jnp.asarray(points))
        _, coreset = stream.finish(key)
        return coreset.indices

    return {"4,000 to 100, `Stream` in a scan": thin_in_scan}


def build_large_call() -> NamedCalls:
    points = draw_gaussian(10_000, 10).points
    return {"10,000 to 200": partial(select_indices, jax.random.key(0), points, 200)}


def select_indices(key: jax.Array, points: np.ndarray, size: int, **options: Any) -> jax.Array:
    return kt.thin(key, points, size, **options).indices
