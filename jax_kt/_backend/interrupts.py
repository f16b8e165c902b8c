"""Let Ctrl-C end a compiled program that calls `raise_if_interrupted` now and then."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

_interrupted = threading.Event()


def raise_if_interrupted() -> None:
    if _interrupted.is_set():
        raise KeyboardInterrupt


def run_until_interrupted(program: Callable[[list], Any], arrays: list) -> Any:
    """JAX may run a program within the call, and a thread hears no signal meanwhile."""

    def run_program(arrays: list) -> Any:
        return jax.block_until_ready(program(arrays))

    # Placed here, under this thread's settings for precision and device.
    with jax.ensure_compile_time_eval():
        arrays = jax.device_put(arrays)
    with ThreadPoolExecutor(1) as worker:
        running = worker.submit(run_program, arrays)
        try:
            return running.result()
        except KeyboardInterrupt:
            _interrupted.set()
            with contextlib.suppress(Exception):
                running.result()
            raise
        finally:
            _interrupted.clear()
