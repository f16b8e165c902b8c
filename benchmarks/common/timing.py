"""Time calls, with and without compilation."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .processes import read_memory_megabytes, run_in_new_process

NamedCalls = dict[str, Callable[[], Any]]


class Timing(NamedTuple):
    first_seconds: float
    warm_seconds: float
    result: Any


class ProcessTiming(NamedTuple):
    """The times of one call with an empty executable cache, with a filled one, and when warm."""

    first_seconds: float
    later_process_seconds: float
    warm_seconds: float
    peak_megabytes: int
    result: Any


def time_call(call: Callable[[], Any], warm_count: int = 3) -> Timing:
    """Time the first call, and the fastest of `warm_count` further calls.

    With `warm_count=0`, both times are those of the only call.
    """
    durations = []
    result = None
    for _ in range(1 + warm_count):
        start_time = time.perf_counter()
        result = jax.block_until_ready(call())
        durations.append(time.perf_counter() - start_time)
    return Timing(
        first_seconds=durations[0],
        warm_seconds=min(durations[1:], default=durations[0]),
        result=result,
    )


def time_in_new_processes(build_calls: Callable[[], NamedCalls]) -> dict[str, ProcessTiming]:
    """Time the calls, in order, in one new process and then in a second with the same cache.

    `build_calls` runs in each process, untimed. It and the calls' results must be picklable.
    """
    with tempfile.TemporaryDirectory() as cache_directory:
        first_process = run_in_new_process(_time_calls, build_calls, cache_directory, 3)
        later_process = run_in_new_process(_time_calls, build_calls, cache_directory, 0)
    return {
        name: ProcessTiming(
            first_seconds=timing.first_seconds,
            later_process_seconds=later_process[name][0].first_seconds,
            warm_seconds=timing.warm_seconds,
            peak_megabytes=peak_megabytes,
            result=timing.result,
        )
        for name, (timing, peak_megabytes) in first_process.items()
    }


def _time_calls(
    build_calls: Callable[[], NamedCalls], cache_directory: str, warm_count: int
) -> dict[str, tuple[Timing, int]]:
    """Return each call's timing, and the peak memory of the process up to its end."""
    os.environ["XDG_CACHE_HOME"] = cache_directory
    return {
        name: (time_call(call, warm_count), read_memory_megabytes("VmHWM"))
        for name, call in build_calls().items()
    }
