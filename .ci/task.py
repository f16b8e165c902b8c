"""Run a project task in a virtual environment that this script sets up.

Usage: python .ci/task.py {quickstart,test,test-slow,test-all,lint,docs,benchmarks} [arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = str(ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
# Each worker gets a contiguous range of tests, as neighbouring tests share compiled programs.
PYTEST = ["-m", "pytest", "--numprocesses", "2", "--dist", "worksteal"]


class Task(NamedTuple):
    extra: str
    """The optional dependencies to install, by their name in pyproject.toml."""
    commands: list[list[str]]
    """The arguments of each call of Python."""


TASKS = {
    "quickstart": Task("examples", [["notebooks/quickstart.py"]]),
    "test": Task("test", [[*PYTEST, "-m", "not slow"]]),
    "test-slow": Task("test", [[*PYTEST, "-m", "slow"]]),
    "test-all": Task("test", [PYTEST]),
    "lint": Task(
        "lint",
        [
            ["-m", "ruff", "check", "."],
            ["-m", "ruff", "format", "--check", "."],
            ["-m", "pyright", "--pythonpath", PYTHON, "jax_kt"],
            [str(Path(PYTHON).with_name("lint-imports"))],
        ],
    ),
    "docs": Task("docs", [[".ci/generate_api.py"], ["-m", "mkdocs", "build", "--strict"]]),
    "benchmarks": Task("benchmarks", [["-m", "benchmarks"]]),
}


def run_python(arguments: list[str]) -> None:
    if exit_status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(exit_status)


def install_project(extra: str) -> None:
    if not Path(PYTHON).exists():
        venv.create(ENVIRONMENT, with_pip=True)
    # uv takes seconds for what takes pip minutes.
    run_python(["-m", "pip", "install", "--quiet", "uv"])
    run_python(
        ["-m", "uv", "pip", "install", "--quiet", "--python", PYTHON, "--editable", f".[{extra}]"]
    )


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    task = TASKS[sys.argv[1]]
    # uv installs no bytecode. Unless Python may write it, each process parses every package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if task.extra == "test":
        # Each call of `thin` allocates a Gram matrix. Huge pages save most of its page faults.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    install_project(task.extra)
    for command in task.commands:
        run_python(command + sys.argv[2:])


if __name__ == "__main__":
    main()
