"""Random-walk and Langevin samplers that tune their step size during burn-in."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.base import SamplingAlgorithm

# The asymptotically optimal acceptance rates.
RANDOM_WALK_ACCEPTANCE_RATE = 0.234
LANGEVIN_ACCEPTANCE_RATE = 0.574
# The initial covariance counts as this many draws, which keeps the estimate invertible.
PRIOR_DRAW_COUNT = 10


class Chain(NamedTuple):
    draws: jax.Array
    acceptance_rate: jax.Array


class _AdaptationState(NamedTuple):
    sampler_state: Any
    step_scale: jax.Array
    mean: jax.Array
    covariance: jax.Array


@partial(jax.jit, static_argnames=("log_density", "draw_count", "burn_in", "is_langevin"))
def run_adaptive_chain(
    key: jax.Array,
    *,
    log_density: Callable[[jax.Array], jax.Array],
    origin: jax.Array,
    preconditioner: jax.Array,
    draw_count: int,
    burn_in: int,
    is_langevin: bool,
    adapts_covariance: bool = False,
) -> Chain:
    """Sample in the coordinates z of `origin + preconditioner @ z`, starting at z = 0.

    With `adapts_covariance`, a random walk's proposal follows the covariance of its past draws.
    """
    dimension = len(origin)
    target_rate = LANGEVIN_ACCEPTANCE_RATE if is_langevin else RANDOM_WALK_ACCEPTANCE_RATE

    def compute_preconditioned_log_density(z: jax.Array) -> jax.Array:
        return log_density(origin + preconditioner @ z)

    def build_sampler(step_scale: jax.Array, covariance: jax.Array) -> SamplingAlgorithm:
        if is_langevin:
            return blackjax.mala(compute_preconditioned_log_density, step_scale**2 / 2)
        proposal_factor = step_scale * jnp.linalg.cholesky(covariance)
        return blackjax.normal_random_walk(compute_preconditioned_log_density, proposal_factor)

    def take_step(
        state: _AdaptationState, inputs: tuple[jax.Array, jax.Array]
    ) -> tuple[_AdaptationState, tuple[jax.Array, jax.Array]]:
        step_number, step_key = inputs
        sampler = build_sampler(state.step_scale, state.covariance)
        sampler_state, info = sampler.step(step_key, state.sampler_state)

        log_scale_change = (info.acceptance_rate - target_rate) / step_number**0.5
        log_scale_change = jnp.where(step_number <= burn_in, log_scale_change, 0)
        learning_rate = jnp.where(adapts_covariance, 1 / (step_number + PRIOR_DRAW_COUNT), 0)
        deviation = sampler_state.position - state.mean
        covariance_change = jnp.outer(deviation, deviation) - state.covariance
        next_state = _AdaptationState(
            sampler_state=sampler_state,
            step_scale=state.step_scale * jnp.exp(log_scale_change),
            mean=state.mean + learning_rate * deviation,
            covariance=state.covariance + learning_rate * covariance_change,
        )
        return next_state, (origin + preconditioner @ sampler_state.position, info.is_accepted)

    initial_state = _AdaptationState(
        sampler_state=build_sampler(jnp.ones(()), jnp.eye(dimension)).init(jnp.zeros(dimension)),
        step_scale=jnp.ones(()),
        mean=jnp.zeros(dimension),
        covariance=jnp.eye(dimension),
    )
    step_count = burn_in + draw_count
    inputs = (jnp.arange(1, step_count + 1), jax.random.split(key, step_count))
    _, (draws, is_accepted) = jax.lax.scan(take_step, initial_state, inputs)
    return Chain(draws[burn_in:], acceptance_rate=is_accepted[burn_in:].mean())
