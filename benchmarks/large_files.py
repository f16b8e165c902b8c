"""The time and memory to thin a chain on disk, from a memory map and as a stream."""

import resource
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jax_kt as kt

from .common.discrepancies import compute_mmd_to_standard_normal
from .common.processes import read_memory_megabytes, run_in_new_process
from .common.tables import write_table
from .common.timing import time_call

DIMENSION = 4
BANDWIDTH = (2 * DIMENSION) ** 0.5
BATCH_COUNT = 100
# The operating system enforces both limits. The file is larger than `MAX_ALLOCATED_BYTES`.
MAX_ALLOCATED_BYTES = 1_500_000_000
MAX_CPU_SECONDS = 600


class Case(NamedTuple):
    name: str
    select_points: Callable[[np.ndarray, int], np.ndarray]
    draw_count: int
    size: int
    warm_count: int


class MemoryMonitor:
    """Polls this process's anonymous memory, which excludes the pages of a mapped file."""

    def __init__(self) -> None:
        self.peak_megabytes = 0
        threading.Thread(target=self._update_peak, daemon=True).start()

    def _update_peak(self) -> None:
        while True:
            self.peak_megabytes = max(self.peak_megabytes, read_memory_megabytes("RssAnon"))
            time.sleep(0.02)


def thin_memory_map(chain: np.ndarray, size: int) -> np.ndarray:
    return kt.thin(jax.random.key(0), chain, size, kernel=kt.Gaussian(BANDWIDTH)).take(chain)


def thin_stream(chain: np.ndarray, size: int) -> np.ndarray:
    key = jax.random.key(0)
    stream = kt.Stream(chain[:1000], size, kt.Gaussian(BANDWIDTH))
    for batch in np.split(chain, BATCH_COUNT):
        stream = stream.update(key, batch)
    points, _ = stream.finish(key)
    return points


CASES = [
    Case("`thin`, memory map", thin_memory_map, draw_count=10**8, size=10_000, warm_count=0),
    Case("`thin`, memory map", thin_memory_map, draw_count=10**7, size=1000, warm_count=1),
    Case("`Stream`", thin_stream, draw_count=10**7, size=1000, warm_count=1),
]


def measure_times() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "chain.npy"
        write_chain(path, max(case.draw_count for case in CASES))
        rows = [run_in_new_process(measure_case, case, path) for case in CASES]
    header = ["call", "n", "size", "first call, s", "warm, s", "peak MB allocated"]
    write_table("scale", [*header, "MMD to N(0, I)"], rows)


def write_chain(path: Path, draw_count: int) -> None:
    chain = np.lib.format.open_memmap(path, "w+", np.float32, (draw_count, DIMENSION))
    for seed, batch in enumerate(np.split(chain, BATCH_COUNT)):
        np.random.default_rng(seed).standard_normal(dtype=np.float32, out=batch)
    chain.flush()


def measure_case(case: Case, path: Path) -> list[str | float]:
    """Return a table row. This sets resource limits, so it needs a process of its own."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_ALLOCATED_BYTES, MAX_ALLOCATED_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    chain = np.load(path, mmap_mode="r")[: case.draw_count]
    monitor = MemoryMonitor()
    timing = time_call(partial(case.select_points, chain, case.size), case.warm_count)
    return [
        case.name,
        case.draw_count,
        case.size,
        timing.first_seconds,
        timing.warm_seconds if case.warm_count else "not timed",
        monitor.peak_megabytes,
        compute_mmd_to_standard_normal(np.asarray(timing.result, float), BANDWIDTH),
    ]
