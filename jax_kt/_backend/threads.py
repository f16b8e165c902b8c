"""BLAS threads, for steps that run in NumPy."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Use one BLAS thread from now on, or until the returned context exits.

    Small products gain nothing from more. Idle BLAS threads also spin for a while afterwards, and
    so slow down the XLA program or the workers that follow.
    """
    return _get_thread_controller().limit(limits=1, user_api="blas")


@cache
def _get_thread_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
