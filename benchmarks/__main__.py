"""Run the benchmarks, and rewrite the tables of docs/benchmarks.md and README.md.

A section is a module with a function `measure_times`, `measure_errors` or both. Each function runs
in a new process, and writes each table when it is complete, so a failure loses no other result.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .common.tables import PROJECT_ROOT

# The sections with `measure_times`. They run one at a time.
TIME_SECTIONS = [
    "million_draws",
    "first_calls",
    "published_methods",
    "efforts",
    "twinning_comparison",
    "batches",
    "containers",
    "large_files",
    "sampler",
    "two_sample",
    "estimate",
    "adaptive",
    "every_function",
]
# The sections with `measure_errors`. They run in parallel, the longest first.
ERROR_SECTIONS = [
    "adaptive",
    "estimate",
    "scores",
    "sampler",
    "integration_errors",
    "high_dimensions",
    "simulator_errors",
    "two_sample",
    "containers",
    "reweighting",
    "small_inputs",
]
PARALLEL_SECTION_COUNT = 2


def run_section(section: str, function_name: str, environment: dict[str, str]) -> bool:
    """Call one function of a section in a new process, and return whether it succeeded."""
    script = f"from benchmarks.{section} import {function_name}; {function_name}()"
    start_time = time.perf_counter()
    exit_code = subprocess.call(
        [sys.executable, "-c", script], cwd=PROJECT_ROOT, env=os.environ | environment
    )
    seconds = time.perf_counter() - start_time
    print(f"{section}.{function_name}: {seconds:.0f} s, exit code {exit_code}", flush=True)
    return exit_code == 0


def run_time_sections(sections: list[str]) -> list[str]:
    """Return the sections that failed. Each starts with an empty executable cache."""
    failed_sections = []
    for section in sections:
        with tempfile.TemporaryDirectory() as cache_directory:
            if not run_section(section, "measure_times", {"XDG_CACHE_HOME": cache_directory}):
                failed_sections.append(section)
    return failed_sections


def run_error_sections(sections: list[str]) -> list[str]:
    """Return the sections that failed. All share one executable cache."""
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        ThreadPoolExecutor(PARALLEL_SECTION_COUNT) as executor,
    ):
        # The sections already occupy the cores, and idle BLAS threads spin.
        environment = {"XDG_CACHE_HOME": cache_directory, "OPENBLAS_NUM_THREADS": "1"}
        run = partial(run_section, function_name="measure_errors", environment=environment)
        outcomes = dict(zip(sections, executor.map(run, sections), strict=True))
    return [section for section, has_succeeded in outcomes.items() if not has_succeeded]


def main() -> None:
    all_sections = sorted({*TIME_SECTIONS, *ERROR_SECTIONS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=all_sections, default=all_sections, help="the sections to run"
    )
    selected_sections = parser.parse_args().only

    # JAX's own persistent cache would hide the compilation time of first calls.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    start_time = time.perf_counter()
    failed_sections = run_time_sections(
        [section for section in TIME_SECTIONS if section in selected_sections]
    )
    failed_sections += run_error_sections(
        [section for section in ERROR_SECTIONS if section in selected_sections]
    )
    print(f"Total: {(time.perf_counter() - start_time) / 60:.1f} minutes")
    if failed_sections:
        sys.exit(f"Some tables were not rewritten. Rerun with --only {' '.join(failed_sections)}")


if __name__ == "__main__":
    main()
