"""From a BlackJAX posterior to a small failure probability, with runs chosen in batches."""

# %%
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from common.options import make_parser
from common.output import save_figure
from common.sampling import run_chain
from matplotlib.figure import Figure

import jax_kt as kt

parser = make_parser(__doc__)
parser.add_argument("--draws", type=int, default=50_000, help="the length of the chain")
options, _ = parser.parse_known_args()
sampler_key, thin_key, batch_key = jax.random.split(jax.random.key(0), 3)

# %% [markdown]
# ## The posterior
#
# The parameters are a structure's log frequency and log damping ratio. The data are six noisy
# readings of its displacement in free vibration.

# %%
TIMES = np.linspace(0.5, 3, 6)
READINGS = np.array([0.02, -0.81, 0.17, 0.49, -0.05, -0.47])
NOISE_SD = 0.2
PRIOR_MEAN = np.log([3, 0.1])
PRIOR_SD = np.array([0.1, 0.4])


def compute_log_density(position: jax.Array) -> jax.Array:
    frequency, damping = jnp.exp(position)
    displacements = jnp.exp(-damping * frequency * TIMES) * jnp.cos(frequency * TIMES)
    log_likelihood = -jnp.sum(((displacements - READINGS) / NOISE_SD) ** 2) / 2
    log_prior = -jnp.sum(((position - PRIOR_MEAN) / PRIOR_SD) ** 2) / 2
    return log_likelihood + log_prior


sampler = blackjax.hmc(
    compute_log_density,
    step_size=0.3,
    inverse_mass_matrix=jnp.array([0.002, 0.07]),
    num_integration_steps=5,
)
samples = np.asarray(run_chain(sampler_key, sampler, PRIOR_MEAN, options.draws, burn_in=100))

# %% [markdown]
# ## The simulator
#
# The structure fails if it amplifies a periodic load more than eight times. A real simulator would
# be too slow to run at every draw. This one is not, so the correct answer is known.

# %%
LOAD_FREQUENCY = 3.4
FAILURE_THRESHOLD = 8.0


def simulate_amplification(points: np.ndarray) -> np.ndarray:
    frequency, damping = np.exp(points).T
    frequency_ratio = LOAD_FREQUENCY / frequency
    return 1 / np.hypot(1 - frequency_ratio**2, 2 * damping * frequency_ratio)


expected_probability = np.mean(simulate_amplification(samples) > FAILURE_THRESHOLD)

# %% [markdown]
# ## The first batch
#
# Nothing is known about the simulator yet, so `thin` spreads the runs over the posterior.

# %%
FIRST_BATCH_SIZE = 20
coreset = kt.thin(thin_key, samples, FIRST_BATCH_SIZE)
indices = np.asarray(coreset.indices)
values = simulate_amplification(samples[indices])
result = kt.estimate(samples, coreset, values)
probabilities = [result.exceeds(FAILURE_THRESHOLD)]
run_counts = [len(indices)]

# %% [markdown]
# ## Four more batches
#
# `suggest_indices` chooses the draws for which failure is least certain, given the runs so far.
# `estimate` then takes all the runs, with their indices.

# %%
for key in jax.random.split(batch_key, 4):
    batch_indices = result.suggest_indices(key, 10, exceeds=FAILURE_THRESHOLD)
    indices = np.concatenate([indices, batch_indices])
    values = np.concatenate([values, simulate_amplification(samples[batch_indices])])
    result = kt.estimate(samples, coreset, values, indices=indices)
    probabilities.append(result.exceeds(FAILURE_THRESHOLD))
    run_counts.append(len(indices))
print(probabilities[-1])
print(f"From all {len(samples):,} draws: {expected_probability:.3g}")

# %% [markdown]
# ## Plot
#
# Many suggested runs lie along the boundary of the failure region, at low damping. The others check
# the edges of the posterior for further regions of failure.

# %%
figure = Figure(figsize=(10, 3.8), layout="constrained")
run_axes, probability_axes = figure.subplots(1, 2)

parameters = np.exp(samples)
run_axes.scatter(*parameters[::5].T, s=2, color="lightgrey")
run_axes.scatter(*parameters[indices[:FIRST_BATCH_SIZE]].T, s=12, label="from thin")
run_axes.scatter(*parameters[indices[FIRST_BATCH_SIZE:]].T, s=12, label="suggested")
run_axes.set(xlabel="frequency", ylabel="damping ratio")
run_axes.legend()

probability_axes.axhline(expected_probability, color="grey")
probability_axes.errorbar(
    run_counts,
    [probability.value for probability in probabilities],
    [1.96 * probability.error for probability in probabilities],
    fmt="o",
)
probability_axes.set(xlabel="runs", xticks=run_counts, ylabel="probability of failure")
probability_axes.set_title("Estimate ± 1.96 error; the line is from all draws")
save_figure(figure, options.pictures / "failure_probability.png")
