"""Timings, a sweep of settings and numerical checks on a GPU or TPU, in under ten minutes.

Run `python -m benchmarks.accelerator`. `--peer` adds goodpoints.jax.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_kt as kt
from jax_kt._backend.compilation import COMPILER_OPTIONS
from jax_kt._backend.config import ACCELERATOR
from jax_kt._methods.base import call_method

from .common.discrepancies import ReferenceMMD, compute_mmd_to_standard_normal
from .common.processes import run_in_new_process
from .common.tables import write_table
from .common.timing import NamedCalls, time_call, time_in_new_processes

BATCH_SIZE = 64
# XLA captures a loop in a CUDA graph only if WHILE is added to this list.
CUDA_GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
    )
}


class Problem(NamedTuple):
    key: jax.Array
    points: jax.Array
    """Standard normal draws, on the device."""
    size: int
    kernel: kt.Gaussian


class Case(NamedTuple):
    name: str
    select_indices: Callable[[Problem], Any]
    draw_count: int = 4**10
    dimension: int = 10
    size: int = 1024


class Setting(NamedTuple):
    name: str
    backend_changes: dict[str, int]
    compiler_options: dict[str, str]


def thin_default(problem: Problem) -> jax.Array:
    return kt.thin(problem.key, problem.points, problem.size).indices


def thin_with_scores(problem: Problem) -> jax.Array:
    return kt.thin(problem.key, problem.points, problem.size, scores=-problem.points).indices


def thin_with_kernel(problem: Problem, method: kt.Method | None = None) -> jax.Array:
    key, points, size, kernel = problem
    return kt.thin(key, points, size, kernel=kernel, method=method).indices


@partial(jax.jit, static_argnames="size")
def thin_samples(key: jax.Array, points: jax.Array, size: int) -> jax.Array:
    samples = points.reshape(BATCH_SIZE, -1, points.shape[1])
    keys = jax.random.split(key, BATCH_SIZE)
    return jax.vmap(lambda key, sample: kt.thin(key, sample, size).indices)(keys, samples)


def thin_batch(problem: Problem) -> np.ndarray:
    """Thin `BATCH_SIZE` equal ranges of the draws, and return the first range's indices."""
    return np.asarray(thin_samples(problem.key, problem.points, problem.size))[0]


def compute_peer_kernel(x: Any, y: Any) -> jax.Array:
    return jnp.exp(-0.5 * jnp.square(x.get("p") - y.get("p")).sum(axis=-1))


def thin_with_peer(problem: Problem) -> np.ndarray:
    """Compress++ with g=4, then KT-swap among the compressed points."""
    from goodpoints.jax.compress import compresspp
    from goodpoints.jax.kt import kernel_swap
    from goodpoints.jax.sliceable_points import SliceablePoints

    points = SliceablePoints({"p": problem.points / problem.kernel.bandwidth})
    generator = np.random.default_rng(0)
    pool = np.concatenate(compresspp(compute_peer_kernel, points, 4, 0.5, generator))
    candidates = list(np.arange(len(pool)).reshape(-1, problem.size))
    pool_points = points.subset(pool)
    return pool[
        kernel_swap(compute_peer_kernel, pool_points, candidates, generator, mean_zero=False)
    ]


CASES = [
    Case("default", thin_default, draw_count=4000, size=100),
    Case("default", thin_default),
    Case("default", thin_default, draw_count=4**12, size=4096),
    Case("default", thin_default, dimension=50),
    Case("with scores", thin_with_scores),
    Case(f"`vmap` over {BATCH_SIZE} samples", thin_batch, draw_count=BATCH_SIZE * 4096, size=64),
    Case("Gaussian kernel", thin_with_kernel),
    Case("`CompressPP`, Gaussian kernel", partial(thin_with_kernel, method=kt.CompressPP())),
]
PEER_CASE = Case("goodpoints.jax g=4, Gaussian kernel", thin_with_peer)
SETTINGS = [
    Setting("as shipped", {}, {}),
    Setting("loops in CUDA graphs", {}, CUDA_GRAPH_OPTIONS),
    Setting("`tile_size` 4,096", {"tile_size": 4096}, {}),
    Setting("`max_exact_dimension` 0", {"max_exact_dimension": 0}, {}),
    Setting("`unroll` 8", {"unroll": 8}, {}),
    Setting("`unroll` 32", {"unroll": 32}, {}),
]


def measure_calls(options: argparse.Namespace) -> None:
    """Each case has its own processes, so that its first call shares no program."""
    rows = []
    for case in CASES + [PEER_CASE] * options.peer:
        case = shrink_case(case, options.shrink)
        if case.select_indices is thin_with_peer:
            # The peer has no cache for a later process, and a warm call is long.
            timing = run_in_new_process(time_once_warm, case)
            later_seconds = ""
        else:
            timing = time_in_new_processes(partial(build_calls, case))[case.name]
            later_seconds = timing.later_process_seconds
        shape = [case.name, case.draw_count, case.dimension, case.size]
        times = [timing.first_seconds, later_seconds, timing.warm_seconds]
        rows.append([*shape, *times, compute_error(case, timing.result)])
        print(rows[-1], flush=True)
    header = ["n", "d", "size", "first, s", "later process, s", "warm, s", "MMD to N(0, I)"]
    write_device_table("calls", header, rows)


def measure_settings(options: argparse.Namespace) -> None:
    """The programs of all `SETTINGS` compile side by side, and then each is timed alone."""
    case = shrink_case(Case("Gaussian kernel", thin_with_kernel), options.shrink)
    problem = build_problem(case)

    def compile_setting(setting: Setting) -> jax.stages.Compiled:
        backend = replace(ACCELERATOR, **setting.backend_changes)

        def select_indices(key: jax.Array, points: jax.Array) -> jax.Array:
            measure = kt.Measure(points, None, problem.kernel)
            return call_method(backend, key, measure, kt.Auto(), problem.size).indices

        lowered = jax.jit(select_indices).lower(problem.key, problem.points)
        return lowered.compile(COMPILER_OPTIONS | setting.compiler_options)

    with ThreadPoolExecutor() as executor:
        programs = list(executor.map(compile_setting, SETTINGS))
    rows = []
    for setting, program in zip(SETTINGS, programs, strict=True):
        timing = time_call(partial(program, problem.key, problem.points), warm_count=5)
        rows.append([setting.name, timing.warm_seconds, compute_error(case, timing.result)])
    write_device_table("settings", ["warm, s", "MMD to N(0, I)"], rows)


def check_numerics(options: argparse.Namespace) -> None:
    """Compare `mmd` with float64, and this device's coresets with the CPU's."""
    keys = jax.random.split(jax.random.key(0), 4)
    rows = []
    for dimension in (2, 10, 100):
        points = np.random.default_rng(dimension).normal(size=(4**7 // options.shrink, dimension))
        bandwidth = (2 * dimension) ** 0.5
        kernel = kt.Gaussian(bandwidth)
        reference = ReferenceMMD(points, bandwidth)
        # The offset would swamp float32 if the points were not centred.
        coresets = [kt.thin(key, points + 1e9, 128, kernel=kernel) for key in keys]
        with jax.default_device(jax.devices("cpu")[0]):
            cpu_coresets = [kt.thin(key, points, 128, kernel=kernel) for key in keys]
        errors = [reference.compute_mmd(coreset.indices) for coreset in coresets]
        cpu_errors = [reference.compute_mmd(coreset.indices) for coreset in cpu_coresets]
        device_mmd = float(kt.mmd(points, coresets[0].take(points), kernel))
        error_ratio = np.mean(errors) / np.mean(cpu_errors)
        rows.append([f"d = {dimension}", error_ratio, device_mmd / errors[0]])
    write_device_table("numerics", ["MMD, over the CPU's", "`mmd`, over float64's"], rows)
    for name, error_ratio, mmd_ratio in rows:
        if error_ratio > 1.3 or abs(mmd_ratio - 1) > 0.02:
            raise SystemExit(f"The check failed at {name}: {error_ratio=:.3g}, {mmd_ratio=:.3g}.")


def shrink_case(case: Case, factor: int) -> Case:
    return case._replace(draw_count=case.draw_count // factor**2, size=case.size // factor)


def draw_points(case: Case) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((case.draw_count, case.dimension), np.float32)


def get_bandwidth(case: Case) -> float:
    return (2 * case.dimension) ** 0.5


def build_problem(case: Case) -> Problem:
    points = jax.device_put(draw_points(case))
    problem = Problem(jax.random.key(0), points, case.size, kt.Gaussian(get_bandwidth(case)))
    return jax.block_until_ready(problem)


def build_calls(case: Case) -> NamedCalls:
    problem = build_problem(case)
    return {case.name: lambda: np.asarray(case.select_indices(problem))}


def time_once_warm(case: Case) -> Any:
    return time_call(build_calls(case)[case.name], warm_count=1)


def compute_error(case: Case, indices: Any) -> float:
    points = draw_points(case)[np.asarray(indices)].astype(float)
    return compute_mmd_to_standard_normal(points, get_bandwidth(case))


def write_device_table(name: str, header: Sequence[str], rows: list) -> None:
    device = jax.devices()[0]
    title = f"{device.device_kind}, jax {jax.__version__}"
    write_table(f"{device.platform} {name}", [title, *header], rows)


SECTIONS = {"calls": measure_calls, "settings": measure_settings, "numerics": check_numerics}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--peer", action="store_true", help="also time goodpoints.jax")
    parser.add_argument("--shrink", type=int, default=1, help="divide sizes by this power of 2")
    arguments = parser.parse_args()
    # A section and the processes that it starts share the device's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for section_name in arguments.only:
        run_in_new_process(SECTIONS[section_name], arguments)
