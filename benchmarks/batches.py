"""The time of `jax.vmap` over `thin`, compared with a Python loop of separate calls."""

from functools import partial
from typing import NamedTuple

import jax

import jax_kt as kt

from .common.tables import write_table
from .common.timing import time_call

SAMPLE_COUNT = 16
DIMENSION = 10


class Case(NamedTuple):
    method: kt.Method
    draw_count: int
    size: int


CASES = {
    "default": Case(kt.Auto(), draw_count=4096, size=64),
    "`KernelThinning`": Case(kt.KernelThinning(), draw_count=1024, size=32),
}


def measure_times() -> None:
    rows = []
    for name, case in CASES.items():
        loop_seconds, vmap_seconds = time_loop_and_vmap(case)
        speedup = loop_seconds / vmap_seconds
        rows.append([name, case.draw_count, case.size, loop_seconds, vmap_seconds, speedup])
    write_table("batches", ["method", "n", "size", "loop, s", "`vmap`, s", "times faster"], rows)


def time_loop_and_vmap(case: Case) -> tuple[float, float]:
    """Return the warm seconds of each way to thin all the samples."""
    sample_key, thin_key = jax.random.split(jax.random.key(0))
    samples = jax.random.normal(sample_key, (SAMPLE_COUNT, case.draw_count, DIMENSION))
    keys = jax.random.split(thin_key, SAMPLE_COUNT)

    def select_indices(key: jax.Array, sample: jax.Array) -> jax.Array:
        return kt.thin(key, sample, case.size, method=case.method).indices

    loop_timing = time_call(lambda: list(map(select_indices, keys, samples)), warm_count=1)
    select_batch = jax.jit(jax.vmap(select_indices))
    vmap_timing = time_call(partial(select_batch, keys, samples), warm_count=1)
    return loop_timing.warm_seconds, vmap_timing.warm_seconds
