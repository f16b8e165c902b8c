"""Compile for an H100 on a machine with no GPU, and count what the card would run.

This needs `jax[cuda13]`, and so Python 3.12 or later:
`JAX_PLATFORMS=cpu EQX_ON_ERROR=nan python -m benchmarks.launches`. The second setting leaves out
the callbacks that raise errors, which need a real card. Nothing runs, and a count is no timing.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_kt as kt

from .common.tables import write_table

# The card's published specifications, as XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
# These instructions launch no kernel.
FREE_OPERATIONS = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
FREE_OPERATIONS |= {"after-all", "opt-barrier"}
# For a loop whose trip count depends on the data.
ASSUMED_TRIP_COUNT = 10


class Case(NamedTuple):
    name: str
    call: Callable[[jax.Array, jax.Array], Any]
    """A function of a key and the draws."""
    draw_count: int
    dimension: int


def count_launches(hlo: str) -> Counter:
    """Count the launches, and the waits for the host, in one run of an optimised program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", hlo, re.MULTILINE))

    def count_computation(name: str) -> Counter:
        total = Counter()
        for line in bodies[name].splitlines():
            operation = re.search(r" ([a-z][a-z-]*)\(", line)[1]
            if operation == "while":
                known_count = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                trip_count = int(known_count[1]) if known_count else ASSUMED_TRIP_COUNT
                step = count_computation(re.search(r"body=%([\w.-]+)", line)[1])
                step["waits"] += not known_count
                total.update({field: trip_count * count for field, count in step.items()})
            elif operation in ("call", "conditional"):
                callees = set(re.findall(r"%([\w.-]+)", line)) & bodies.keys()
                total += max(map(count_computation, callees), key=Counter.total)
                total["waits"] += operation == "conditional"
            elif operation not in FREE_OPERATIONS and not operation.endswith("-done"):
                total["launches"] += 1
        return total

    return count_computation(re.search(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[1])


def measure_case(case: Case) -> list[str | float]:
    """Compile the case for an H100, and return its row of the table."""
    topology = topologies.get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100)
    sharding = NamedSharding(Mesh(np.array(topology.devices), "device"), PartitionSpec())
    key = jax.ShapeDtypeStruct((2,), jnp.uint32, sharding=sharding)
    x = jax.ShapeDtypeStruct((case.draw_count, case.dimension), jnp.float32, sharding=sharding)
    lowered = jax.jit(case.call).lower(key, x)
    start_time = time.process_time()
    program = lowered.compile()
    compile_seconds = time.process_time() - start_time
    counts = count_launches(program.as_text())
    return [
        case.name,
        case.draw_count,
        case.dimension,
        counts["launches"],
        counts["waits"],
        program.memory_analysis().temp_size_in_bytes // 10**6,
        compile_seconds,
    ]


def thin_sample(
    key: jax.Array, x: jax.Array, size: int = 64, has_scores: bool = False, **options: Any
) -> tuple[jax.Array, jax.Array]:
    coreset = kt.thin(key, x, size, scores=-x if has_scores else None, throw=False, **options)
    return coreset.indices, coreset.weights


def thin_batch(key: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(thin_sample)(jax.random.split(key, 64), x.reshape(64, -1, x.shape[1]))


def thin_stream(key: jax.Array, x: jax.Array) -> jax.Array:
    points, _ = kt.Stream(x[:256], 32).update(key, x).finish(key)
    return points


def list_headline_cases() -> list[Case]:
    return [
        Case("default", partial(thin_sample, size=1024), 4**10, 10),
        Case("default", partial(thin_sample, size=4096), 4**12, 10),
        Case("with scores", partial(thin_sample, size=1024, has_scores=True), 4**10, 10),
        Case("`CompressPP`", partial(thin_sample, size=1024, method=kt.CompressPP()), 4**10, 10),
        Case("`vmap` over 64 samples of 4,096, to 64", thin_batch, 64 * 4096, 10),
    ]


def list_all_cases() -> list[Case]:
    """Each method, and each function that runs under `jit`."""
    kernel = kt.Gaussian(2.0)
    methods = [kt.KernelThinning(), kt.Compress(), kt.Herding(), kt.StandardThinning()]
    methods += [kt.Recombination(), kt.RPCholesky()]
    calls = {type(method).__name__: partial(thin_sample, method=method) for method in methods} | {
        "SteinThinning": partial(thin_sample, has_scores=True, method=kt.SteinThinning()),
        "Stream": thin_stream,
        "mmd": lambda key, x: kt.mmd(x, x[:64], kernel),
        "ksd": lambda key, x: kt.ksd(x, -x),
        "reweight": lambda key, x: kt.reweight(x, kt.thin(key, x, 64)).weights,
        "fit_kernel": lambda key, x: kt.fit_kernel(None, x[:64], x[:64, 0]).bandwidth,
        "two_sample_test": lambda key, x: kt.two_sample_test(key, x, x + 1).p_value,
        "kernel_halve": lambda key, x: kt.kernel_halve(key, x, kernel),
        "kt_swap": lambda key, x: kt.kt_swap(x, kernel, kt.kt_split(key, x, kernel, 64)),
        "self_balancing_walk": lambda key, x: kt.self_balancing_walk(key, x, 30.0),
        "median_heuristic": lambda key, x: kt.median_heuristic(x),
    }
    return [Case(name, call, 4096, 3) for name, call in calls.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every function, on a small sample")
    is_all = parser.parse_args().all
    cases = list_all_cases() if is_all else list_headline_cases()
    header = [
        "call",
        "n",
        "d",
        "launches",
        "waits for the host",
        "scratch, MB",
        "compilation, CPU s",
    ]
    rows = []
    for case in cases:
        rows.append(measure_case(case))
        print(rows[-1], flush=True)
    write_table("all launches" if is_all else "launches", header, rows)
