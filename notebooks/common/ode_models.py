"""The Goodwin and Lotka-Volterra models, and their posteriors given simulated data."""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

LogDensity = Callable[[jax.Array], jax.Array]
LAST_OBSERVATION_TIME = 25.0


class Model(NamedTuple):
    """An ODE with two states and four positive parameters."""

    compute_derivative: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    true_parameters: tuple[float, float, float, float]
    initial_state: tuple[float, float]
    first_observation_time: float
    noise_sds: tuple[float, float]


def compute_goodwin_derivative(
    time: jax.Array, state: jax.Array, parameters: jax.Array
) -> jax.Array:
    a1, a2, k1, alpha = parameters
    messenger, protein = state
    return jnp.stack([a1 / (1 + a2 * protein**10), k1 * messenger]) - alpha * state


def compute_lotka_volterra_derivative(
    time: jax.Array, state: jax.Array, parameters: jax.Array
) -> jax.Array:
    birth, predation, death, growth = parameters
    prey, predators = state
    return state * jnp.stack([birth - predation * predators, growth * prey - death])


MODELS = {
    "Goodwin": Model(
        compute_goodwin_derivative,
        true_parameters=(1.0, 3.0, 1.0, 0.5),
        initial_state=(0.0, 0.0),
        first_observation_time=1.0,
        noise_sds=(0.1, 0.05),
    ),
    "Lotka-Volterra": Model(
        compute_lotka_volterra_derivative,
        true_parameters=(0.67, 1.33, 1.0, 1.0),
        initial_state=(1.0, 1.0),
        first_observation_time=0.0,
        noise_sds=(0.2, 0.2),
    ),
}


def solve_model(
    model: Model, log_parameters: jax.Array, times: np.ndarray, time_step: float = 0.25
) -> jax.Array:
    """Return both states at `times`. A fixed `time_step` keeps the likelihood smooth."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(model.compute_derivative),
        diffrax.Tsit5(),
        t0=0.0,
        t1=float(times[-1]),
        dt0=time_step,
        y0=jnp.array(model.initial_state),
        args=jnp.exp(log_parameters),
        saveat=diffrax.SaveAt(ts=times),
        adjoint=diffrax.ForwardMode(),
        throw=False,
    )
    return solution.ys


def build_log_density(model: Model, observation_count: int) -> LogDensity:
    """Simulate data, and return the log posterior of the log parameters under a N(0, I) prior."""
    times = np.linspace(model.first_observation_time, LAST_OBSERVATION_TIME, observation_count)
    noise_sds = np.array([model.noise_sds])
    true_states = np.asarray(solve_model(model, np.log(model.true_parameters), times))
    observations = true_states + noise_sds * np.random.default_rng(0).normal(size=true_states.shape)

    # With `jit`, the solver is traced once, and not at each use in each sampler.
    @jax.jit
    def compute_value(position: jax.Array) -> jax.Array:
        residuals = (solve_model(model, position, times) - observations) / noise_sds
        return -0.5 * (jnp.sum(residuals**2) + jnp.sum(position**2))

    # BlackJAX asks for reverse mode, but four forward passes through the solver cost less.
    compute_log_density = jax.custom_jvp(compute_value)

    @compute_log_density.defjvp
    def compute_jvp(
        primals: tuple[jax.Array], tangents: tuple[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        def compute_partial_derivative(direction: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(compute_value, primals, (direction,))

        value, gradient = jax.vmap(compute_partial_derivative, out_axes=(None, 0))(jnp.eye(4))
        return value, gradient @ tangents[0]

    return compute_log_density
