"""The time that `thin_sampler` adds to a sampler, and its memory and error on a very long run."""

import time
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jax_kt as kt

from .common.discrepancies import compute_mmd_to_standard_normal
from .common.processes import read_memory_megabytes
from .common.tables import write_table
from .common.timing import time_call

NUTS_STEP_COUNT = 100_000
NUTS_SIZE = 200
GROUP_COUNT = 14
LONG_RUN_STEP_COUNT = 10**8
LONG_RUN_CHAIN_COUNT = 100
LONG_RUN_SIZE = 256


def measure_times() -> None:
    """Time NUTS on a non-centred hierarchical model, alone and inside `thin_sampler`."""
    key = jax.random.key(0)
    observations = np.random.default_rng(0).normal(1, 2, size=GROUP_COUNT)

    def compute_log_density(position: dict[str, jax.Array]) -> jax.Array:
        effects = position["mu"] + jnp.exp(position["log_tau"]) * position["z"]
        prior = position["mu"] ** 2 / 25 + position["log_tau"] ** 2 + jnp.sum(position["z"] ** 2)
        return -0.5 * (prior + jnp.sum((observations - effects) ** 2))

    start = {"mu": jnp.zeros(()), "log_tau": jnp.zeros(()), "z": jnp.zeros(GROUP_COUNT)}
    adaptation = blackjax.window_adaptation(blackjax.nuts, compute_log_density)
    (initial_state, parameters), _ = adaptation.run(key, start, 500)
    sampler = blackjax.nuts(compute_log_density, **parameters)

    def take_step(index: jax.Array, state: Any) -> Any:
        state, _ = sampler.step(jax.random.fold_in(key, index), state)
        return state

    @jax.jit
    def run_sampler_alone() -> Any:
        return jax.lax.fori_loop(0, NUTS_STEP_COUNT, take_step, initial_state)

    def run_thin_sampler() -> Any:
        return kt.thin_sampler(key, sampler, initial_state, NUTS_STEP_COUNT, NUTS_SIZE)

    sampler_seconds = time_call(run_sampler_alone, warm_count=1).warm_seconds
    total_seconds = time_call(run_thin_sampler, warm_count=1).warm_seconds
    header = ["steps", "NUTS alone, s", "`thin_sampler`, s", "ratio"]
    row = [NUTS_STEP_COUNT, sampler_seconds, total_seconds, total_seconds / sampler_seconds]
    write_table("sampler overhead", header, [row])


def measure_errors() -> None:
    """Run random walks on N(0, I). Another section runs at the same time, so count CPU time."""
    start_key, sampler_key = jax.random.split(jax.random.key(0))
    sampler = blackjax.normal_random_walk(lambda x: -0.5 * x @ x, jnp.full(2, 1.7))
    states = jax.vmap(sampler.init)(jax.random.normal(start_key, (LONG_RUN_CHAIN_COUNT, 2)))
    steps_per_chain = LONG_RUN_STEP_COUNT // LONG_RUN_CHAIN_COUNT

    start_time = time.process_time()
    points, _ = kt.thin_sampler(sampler_key, sampler, states, steps_per_chain, LONG_RUN_SIZE)
    points = np.asarray(points, float)
    cpu_seconds = time.process_time() - start_time

    cells = {
        "steps": LONG_RUN_STEP_COUNT,
        "chains": LONG_RUN_CHAIN_COUNT,
        "size": LONG_RUN_SIZE,
        "CPU seconds": cpu_seconds,
        "peak MB": read_memory_megabytes("VmHWM"),
        "MMD to N(0, I)": compute_mmd_to_standard_normal(points, bandwidth=2.0),
    }
    write_table("long run", list(cells), [list(cells.values())])
