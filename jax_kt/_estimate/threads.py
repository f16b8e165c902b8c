"""Worker threads, for outputs that are fitted or integrated side by side."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from .._backend.threads import limit_blas_threads

# Each thread holds several Gram matrices.
_MAX_THREADS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Each worker sets its own BLAS limit, as that is local to a thread under OpenMP."""
    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(thread_count, initializer=limit_blas_threads) as executor,
    ):
        yield executor


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with open_thread_pool() as executor:
        return list(executor.map(function, items))
