"""Run a function in a new process, and read a process's memory use."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def run_in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Return `function(*arguments)`, computed in a process that has compiled nothing yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def read_memory_megabytes(field: str) -> int:
    """Read a field of Linux's /proc/self/status, such as "VmHWM", the peak resident memory."""
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.findall(rf"{field}:\s*(\d+)", status)[0])
    return kilobytes // 1000
