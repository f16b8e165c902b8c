"""Learn a bandwidth for each coordinate by gradient descent, and sweep a single one under vmap."""

# %%
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common.options import make_parser
from common.output import print_table, save_figure
from common.sampling import run_chain
from matplotlib.figure import Figure
from scipy.special import expit

import jax_kt as kt

parser = make_parser(__doc__)
parser.add_argument("--draws", type=int, default=4096, help="the length of the chain")
parser.add_argument("--size", type=int, default=64, help="the number of draws to keep")
parser.add_argument("--keys", type=int, default=8, help="the number of coresets for each error")
parser.add_argument("--steps", type=int, default=60, help="the number of gradient steps")
options, _ = parser.parse_known_args()
sampler_key, training_key, test_key = jax.random.split(jax.random.key(0), 3)
generator = np.random.default_rng(0)

# %% [markdown]
# ## The posterior
#
# NUTS samples the six coefficients of a logistic regression. The draws are then standardised, so
# that one bandwidth is a fair baseline.

# %%
DIMENSION = 6
OBSERVATION_COUNT = 200
covariates = generator.normal(size=(OBSERVATION_COUNT, DIMENSION))
uniforms = generator.random(OBSERVATION_COUNT)
true_coefficients = generator.normal(size=DIMENSION)
label_signs = np.where(uniforms < expit(covariates @ true_coefficients), 1, -1)


def compute_log_density(coefficients: jax.Array) -> jax.Array:
    log_likelihood = jax.nn.log_sigmoid(label_signs * (covariates @ coefficients)).sum()
    return log_likelihood - coefficients @ coefficients / 8


sampler = blackjax.nuts(compute_log_density, step_size=0.1, inverse_mass_matrix=jnp.ones(DIMENSION))
chain = np.asarray(run_chain(sampler_key, sampler, np.zeros(DIMENSION), options.draws, burn_in=200))
samples = (chain - chain.mean(axis=0)) / chain.std(axis=0)

# %% [markdown]
# ## The integrands
#
# They are random cosines that vary quickly along two coordinates, and slowly along the others.
# The descent uses 32 of them, and another 32 are held out to test the result.

# %%
FREQUENCY_SCALES = np.array([1.0, 0.7, 0.05, 0.05, 0.02, 0.02])


def draw_integrand_values(integrand_count: int) -> np.ndarray:
    """Return a row for each draw, and a column for each integrand."""
    frequencies = FREQUENCY_SCALES[:, None] * generator.normal(size=(DIMENSION, integrand_count))
    phases = generator.uniform(0, 2 * np.pi, integrand_count)
    return np.cos(samples @ frequencies + phases)


training_values = draw_integrand_values(32)
held_out_values = draw_integrand_values(32)

# %% [markdown]
# ## The loss
#
# The indices from `thin` are constant under `jax.grad`. The derivative comes through the weights
# of `reweight`, which depend smoothly on the bandwidths.


# %%
def compute_squared_error(
    log_bandwidths: jax.Array, key: jax.Array, values: np.ndarray
) -> jax.Array:
    kernel = kt.Gaussian(jnp.exp(log_bandwidths))
    coreset = kt.reweight(samples, kt.thin(key, samples, options.size, kernel=kernel))
    estimated_means = coreset.weights @ coreset.take(values)
    return jnp.mean((estimated_means - values.mean(axis=0)) ** 2)


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradient(log_bandwidths: jax.Array, key: jax.Array) -> jax.Array:
    """The loss is the log of the root-mean-square error, so its gradient has a steady scale."""
    return jnp.log(compute_squared_error(log_bandwidths, key, training_values)) / 2


# %% [markdown]
# ## Gradient descent
#
# The descent starts at the median heuristic. A new key in each step stops it from fitting one
# particular coreset.

# %%
median_log_bandwidths = np.full(DIMENSION, np.log(kt.median_heuristic(samples)))
learned_log_bandwidths = jnp.asarray(median_log_bandwidths)
optimiser = optax.adam(0.1)
optimiser_state = optimiser.init(learned_log_bandwidths)
training_errors = []
for key in jax.random.split(training_key, options.steps):
    loss, gradient = compute_loss_and_gradient(learned_log_bandwidths, key)
    updates, optimiser_state = optimiser.update(gradient, optimiser_state)
    learned_log_bandwidths = optax.apply_updates(learned_log_bandwidths, updates)
    training_errors.append(np.exp(loss))

# %% [markdown]
# ## A batched sweep, on the held-out integrands
#
# `jax.vmap` thins for every bandwidth and key in one compiled program. The batch holds five
# multiples of the median heuristic, and the learned bandwidths.


# %%
@jax.jit
@jax.vmap
def compute_held_out_errors(log_bandwidths: jax.Array) -> jax.Array:
    def compute_for_key(key: jax.Array) -> jax.Array:
        return compute_squared_error(log_bandwidths, key, held_out_values)

    return jnp.sqrt(jax.vmap(compute_for_key)(jax.random.split(test_key, options.keys)).mean())


FACTORS = [0.25, 0.5, 1, 2, 4]
sweep_log_bandwidths = median_log_bandwidths + np.log(FACTORS)[:, None]
batch = np.vstack([sweep_log_bandwidths, learned_log_bandwidths])
*sweep_errors, learned_error = np.asarray(compute_held_out_errors(batch))
median_error = sweep_errors[FACTORS.index(1)]
error_table = [
    ["bandwidths", "held-out error"],
    ["median heuristic", f"{median_error:.2g}"],
    ["best single bandwidth of the sweep", f"{min(sweep_errors):.2g}"],
    ["learned, one for each coordinate", f"{learned_error:.2g}"],
]
print_table("Root-mean-square error in the integrands' means", error_table)

# %% [markdown]
# ## Plot

# %%
figure = Figure(figsize=(12, 3.5), layout="constrained")
sweep_axes, descent_axes, bandwidth_axes = figure.subplots(1, 3)

sweep_axes.loglog(FACTORS, sweep_errors, "o-", label="one bandwidth")
sweep_axes.axhline(learned_error, color="C2", label="learned bandwidths")
sweep_axes.set(xlabel="bandwidth / median heuristic", title="Held-out error")
sweep_axes.set_xticks(FACTORS, [f"{factor:g}" for factor in FACTORS])
sweep_axes.set_xticks([], minor=True)

descent_axes.semilogy(training_errors, color="C2")
descent_axes.set(xlabel="step", title="Training error")

learned_factors = np.exp(learned_log_bandwidths - median_log_bandwidths)
bandwidth_axes.bar(range(DIMENSION), learned_factors, log=True, color="C2")
bandwidth_axes.set(xlabel="coordinate", title="Learned bandwidth / median heuristic")
save_figure(figure, options.pictures / "bandwidth_study.png")
