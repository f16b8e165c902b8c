"""The loop that runs a BlackJAX sampler."""

from typing import Any

import jax
from blackjax.base import SamplingAlgorithm


def run_chain(
    key: jax.Array, sampler: SamplingAlgorithm, start: jax.Array, draw_count: int, burn_in: int
) -> jax.Array:
    """Return `draw_count` positions, after discarding the first `burn_in`."""

    def take_step(state: Any, step_key: jax.Array) -> tuple[Any, jax.Array]:
        state, _ = sampler.step(step_key, state)
        return state, state.position

    # One program for the initialisation and the loop compiles faster than each operation alone.
    @jax.jit
    def run_steps(key: jax.Array, start: jax.Array) -> jax.Array:
        step_keys = jax.random.split(key, burn_in + draw_count)
        _, positions = jax.lax.scan(take_step, sampler.init(start), step_keys)
        return positions[burn_in:]

    return run_steps(key, start)
