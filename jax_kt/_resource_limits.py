"""Reject calls that could not finish or fit in memory, before they read any data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import psutil

# Each limit is a few hours of work.
_MAX_CPU_EVALUATIONS = 2e13
_MAX_ACCELERATOR_EVALUATIONS = 2e15
_MAX_DENSE_POINTS = 2**14
# Any process that can import JAX has this much memory, and reading the limit takes a millisecond.
_MIN_CHECKED_BYTES = 50_000_000
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_default_device() -> Any:
    """JAX's default device. Within `use_data_device`, that is the one that holds the data."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(0).device


def check_evaluation_count(evaluation_count: float, task: str, advice: str) -> None:
    platform = get_default_device().platform
    limit = _MAX_CPU_EVALUATIONS if platform == "cpu" else _MAX_ACCELERATOR_EVALUATIONS
    if evaluation_count > limit:
        raise ValueError(
            f"{task} needs {evaluation_count:.2g} kernel evaluations, and the limit on a "
            f"{platform.upper()} is {limit:.0e}. {advice}"
        )


def check_quadratic(draw_count: int, task: str) -> None:
    """For tasks that evaluate the kernel on every pair of draws."""
    advice = "The default method and CompressPP take near-linear time."
    check_evaluation_count(draw_count**2, f"{task} on {draw_count:,} draws", advice)


def get_memory_limit() -> int:
    """In bytes, the machine's memory or the limit of this process's cgroup, whichever is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _list_cgroup_limit_paths():
        # A cgroup without a limit has no such file, or has the word "max" in it.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_paths() -> Iterator[Path]:
    """The files of the process's cgroup and its ancestors, for cgroup versions 2 and 1.

    The ancestors include the root, where a container sees its own cgroup mounted.
    """
    try:
        memberships = _CGROUP_MEMBERSHIP_PATH.read_text().splitlines()
    except OSError:
        # Only Linux has cgroups.
        return
    for membership in memberships:
        _, controllers, cgroup_name = membership.split(":", 2)
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            if not controllers:
                yield _CGROUP_ROOT / ancestor / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / controllers / ancestor / "memory.limit_in_bytes"


def check_memory(required_bytes: float, task: str, advice: str) -> None:
    """An accelerator rejects a program that does not fit, but a host would swap or be killed."""
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    limit = get_memory_limit()
    if required_bytes > limit and get_default_device().platform == "cpu":
        raise ValueError(
            f"{task} needs about {required_bytes / 1e9:,.1f} GB, and this process is limited to "
            f"{limit / 1e9:,.1f} GB of memory. {advice}"
        )


def check_sample_memory(draw_count: int, dimension: int, task: str, advice: str) -> None:
    """For tasks that hold a few copies of all the points."""
    check_memory(draw_count * (16 * dimension + 64), f"{task} on {draw_count:,} draws", advice)


def check_dense_size(point_count: int, task: str, advice: str = "Use fewer points.") -> None:
    """For tasks that factorise the Gram matrix of `point_count` points."""
    if point_count > _MAX_DENSE_POINTS:
        raise ValueError(f"{task} is over the limit of {_MAX_DENSE_POINTS:,} points. {advice}")
    check_memory(32 * point_count**2, task, advice)
