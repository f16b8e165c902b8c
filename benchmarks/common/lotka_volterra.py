"""A Lotka-Volterra posterior of four log parameters, with a reference sample and biased chains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

_TRUE_LOG_PARAMETERS = np.log([0.67, 1.33, 1, 1])
_OBSERVATION_COUNT = 50
_NOISE_SD = 0.2
_TIME_STEP = 0.2
_PROPOSAL_SD = 1.5


class LangevinSettings(NamedTuple):
    """`start_offset` is the distance from the mode in each whitened coordinate."""

    step_size: float
    temperature: float = 1.0
    start_offset: float = 0.0


_SETTINGS_BY_BIAS = {
    "burn-in": LangevinSettings(step_size=0.02, start_offset=8.0),
    "tempered": LangevinSettings(step_size=0.05, temperature=2.0),
    "step size": LangevinSettings(step_size=0.4),
}


class LotkaVolterraPosterior:
    """The posterior given simulated data, with a standard normal prior."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        noise = _NOISE_SD * self._generator.normal(size=(_OBSERVATION_COUNT, 2))
        self._observations = _solve_populations(_TRUE_LOG_PARAMETERS) + noise
        self._compute_score = jax.jit(jax.grad(self._compute_log_density))
        self._run_chain = jax.jit(self._run_langevin)

        # The Laplace approximation preconditions the chains, and gives the importance proposal.
        self._mode = minimize(
            lambda position: -float(self._compute_log_density(position)),
            _TRUE_LOG_PARAMETERS,
            jac=lambda position: -np.array(self._compute_score(position), float),
        ).x
        hessian = np.array(jax.jit(jax.hessian(self._compute_log_density))(self._mode), float)
        self._cholesky_factor = np.linalg.cholesky(np.linalg.inv(-hessian))

    def draw_importance_sample(self, draw_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return draws of a widened Laplace approximation, and their importance weights."""
        normals = self._generator.normal(size=(draw_count, 4))
        draws = self._mode + _PROPOSAL_SD * normals @ self._cholesky_factor.T
        log_densities = jax.jit(jax.vmap(self._compute_log_density))(draws)
        log_weights = np.nan_to_num(log_densities, nan=-np.inf) + np.sum(normals**2, axis=1) / 2
        return draws, np.exp(log_weights - log_weights.max())

    def draw_biased_chain(
        self, bias: str, draw_count: int, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a Langevin chain with one of `distributions.BIASES`, and its scores."""
        noise = jax.random.normal(jax.random.key(seed), (draw_count, 4))
        chain, scores = self._run_chain(_SETTINGS_BY_BIAS[bias], noise)
        return np.array(chain, float), np.array(scores, float)

    def _compute_log_density(self, log_parameters: jax.Array) -> jax.Array:
        residuals = (_solve_populations(log_parameters) - self._observations) / _NOISE_SD
        return -0.5 * jnp.sum(residuals**2) - 0.5 * log_parameters @ log_parameters

    def _run_langevin(
        self, settings: LangevinSettings, noise: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        factor = self._cholesky_factor
        noise_scale = jnp.sqrt(2 * settings.step_size * settings.temperature)

        def take_step(position: jax.Array, step_noise: jax.Array) -> tuple[jax.Array, jax.Array]:
            drift = settings.step_size * factor.T @ self._compute_score(position)
            position = position + factor @ (drift + noise_scale * step_noise)
            return position, position

        start = self._mode + factor @ jnp.full(4, settings.start_offset)
        _, chain = jax.lax.scan(take_step, start, noise)
        return chain, jax.vmap(self._compute_score)(chain)


@jax.jit
def _solve_populations(log_parameters: jax.Array) -> jax.Array:
    """Return the prey and predators at each observation time, by the midpoint method."""
    birth, predation, death, growth = jnp.exp(log_parameters)

    def compute_derivative(log_populations: jax.Array) -> jax.Array:
        prey, predators = jnp.exp(log_populations)
        return jnp.stack([birth - predation * predators, growth * prey - death])

    def take_step(log_populations: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        midpoint = log_populations + _TIME_STEP / 2 * compute_derivative(log_populations)
        log_populations = log_populations + _TIME_STEP * compute_derivative(midpoint)
        return log_populations, log_populations

    _, log_trajectory = jax.lax.scan(take_step, jnp.zeros(2), length=_OBSERVATION_COUNT)
    return jnp.exp(log_trajectory)
