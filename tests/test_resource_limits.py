"""The memory limit, against mock cgroup files."""

import numpy as np
import psutil
import pytest

import jax_kt as kt
from jax_kt import _resource_limits

VERSION_1_UNLIMITED = 9223372036854771712


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(_resource_limits, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(_resource_limits, "_CGROUP_ROOT", tmp_path)

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": 5000},
        {"membership": "0::/job/step", "job/memory.max": 5000, "job/step/memory.max": "max"},
        {"membership": "0::/job/step", "job/memory.max": 9000, "job/step/memory.max": 5000},
        {"membership": "4:memory:/docker/a:b\n0::/", "memory/memory.limit_in_bytes": 5000},
        {
            "membership": "5:cpu,cpuacct:/other\n4:memory:/job",
            "memory/memory.limit_in_bytes": VERSION_1_UNLIMITED,
            "memory/job/memory.limit_in_bytes": 5000,
            "memory/other/memory.limit_in_bytes": 1000,
        },
    ],
)
def test_memory_limit_is_lowest_of_cgroup_and_ancestors(files, write_cgroups):
    write_cgroups(files)
    assert _resource_limits.get_memory_limit() == 5000


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"membership": "0::/", "memory.max": "max"},
        {"membership": "4:memory:/", "memory/memory.limit_in_bytes": VERSION_1_UNLIMITED},
    ],
)
def test_memory_limit_without_cgroup_limit_is_physical_memory(files, write_cgroups):
    write_cgroups(files)
    assert _resource_limits.get_memory_limit() == psutil.virtual_memory().total


def test_call_over_cgroup_limit_raises(write_cgroups, on_cpu):
    write_cgroups({"membership": "0::/", "memory.max": 2 * 10**8})
    with pytest.raises(ValueError, match=r"limited to 0\.2 GB of memory"):
        kt.Stream(np.eye(100), 10_000)
