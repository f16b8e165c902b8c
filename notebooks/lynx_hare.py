"""A complete study of a real posterior: thin, save, simulate, replace failed runs, and estimate.

The data are the Hudson's Bay Company's pelt counts, and the posterior is the one that posteriordb
calls hudson_lynx_hare-lotka_volterra.
"""

# %%
import tempfile
from pathlib import Path
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from common.options import make_parser
from common.output import print_table, save_figure
from common.sampling import run_chain
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from scipy.optimize import minimize

import jax_kt as kt

parser = make_parser(__doc__)
parser.add_argument("--draws", type=int, default=20_000, help="the length of each of four chains")
options, _ = parser.parse_known_args()
sampler_key, first_key, second_key = jax.random.split(jax.random.key(0), 3)

# %% [markdown]
# ## The data and the model
#
# The counts are thousands of hare and lynx pelts in each year from 1900 to 1920. The model has four
# rates, two initial populations and two noise levels. The sampler works on their logarithms.

# %%
# fmt: off
HARE_COUNTS = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1,
               40.3, 57, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
LYNX_COUNTS = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4,
               8, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
# fmt: on
LOG_COUNTS = np.log(np.column_stack([HARE_COUNTS, LYNX_COUNTS]))
FORECAST_YEARS = np.arange(1921, 1931)
INITIAL_GUESS = {
    "birth": 0.55,
    "predation": 0.028,
    "death": 0.8,
    "growth": 0.024,
    "hares": 33,
    "lynxes": 6,
    "hare noise": 0.25,
    "lynx noise": 0.25,
}
PARAMETER_NAMES = list(INITIAL_GUESS)
STEPS_PER_YEAR = 4


def solve_log_populations(log_parameters: jax.Array, year_count: int) -> jax.Array:
    """Solve the Lotka-Volterra equations by fourth-order Runge-Kutta, with a row for each year."""
    birth, predation, death, growth = jnp.exp(log_parameters[:4])
    time_step = 1 / STEPS_PER_YEAR

    def compute_derivative(log_populations: jax.Array) -> jax.Array:
        hares, lynxes = jnp.exp(log_populations)
        return jnp.stack([birth - predation * lynxes, growth * hares - death])

    def take_step(log_populations: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        k1 = compute_derivative(log_populations)
        k2 = compute_derivative(log_populations + time_step / 2 * k1)
        k3 = compute_derivative(log_populations + time_step / 2 * k2)
        k4 = compute_derivative(log_populations + time_step * k3)
        return log_populations + time_step / 6 * (k1 + 2 * k2 + 2 * k3 + k4), log_populations

    step_count = STEPS_PER_YEAR * year_count
    _, trajectory = jax.lax.scan(take_step, log_parameters[4:6], length=step_count)
    return trajectory[::STEPS_PER_YEAR]


def compute_log_density(log_parameters: jax.Array) -> jax.Array:
    log_rates = log_parameters[:4]
    # The rates' priors are normal, so their logarithms need a Jacobian term.
    rate_prior = log_rates + norm.logpdf(
        jnp.exp(log_rates), loc=np.array([1, 0.05, 1, 0.05]), scale=np.array([0.5, 0.05, 0.5, 0.05])
    )
    other_prior = norm.logpdf(log_parameters[4:], loc=np.array([np.log(10), np.log(10), -1, -1]))
    log_likelihood = norm.logpdf(
        LOG_COUNTS,
        loc=solve_log_populations(log_parameters, len(LOG_COUNTS)),
        scale=jnp.exp(log_parameters[None, 6:]),
    )
    return rate_prior.sum() + other_prior.sum() + log_likelihood.sum()


@jax.jit
def simulate_lynxes(draws: dict[str, jax.Array]) -> jax.Array:
    """Return the lynxes in each forecast year, for each draw. It stands for a costly simulator."""
    parameters = jnp.stack([draws[name].ravel() for name in PARAMETER_NAMES], axis=1)
    year_count = len(LOG_COUNTS) + len(FORECAST_YEARS)
    trajectories = jax.vmap(solve_log_populations, (0, None))(jnp.log(parameters), year_count)
    return jnp.exp(trajectories[:, len(LOG_COUNTS) :, 1])


# %% [markdown]
# ## Sample
#
# Four random-walk chains start at the mode, with steps scaled by the curvature there. `samples`
# then has a (chain, draw) array for each parameter, as NumPyro would return.


# %%
@jax.jit
@jax.value_and_grad
def compute_loss_and_gradient(log_parameters: jax.Array) -> jax.Array:
    return -compute_log_density(log_parameters)


mode = minimize(
    lambda log_parameters: jax.tree.map(np.float64, compute_loss_and_gradient(log_parameters)),
    np.log(list(INITIAL_GUESS.values())),
    jac=True,
).x
hessian = np.asarray(jax.jit(jax.hessian(compute_log_density))(mode))
proposal_factor = 0.75 * np.linalg.cholesky(np.linalg.inv(-hessian))
sampler = blackjax.normal_random_walk(compute_log_density, proposal_factor)

run_chains = jax.vmap(lambda key: run_chain(key, sampler, mode, options.draws, burn_in=1000))
chains = np.exp(run_chains(jax.random.split(sampler_key, 4)))
samples = {name: chains[:, :, index] for index, name in enumerate(PARAMETER_NAMES)}

# %% [markdown]
# ## Thin, and save the coreset
#
# Real runs may take days, so the coreset goes into a file until they finish.

# %%
with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "first.kt"
    kt.save(path, kt.thin(first_key, samples, 100, sample_ndim=2))
    first_coreset = kt.load(path)

# %% [markdown]
# ## Simulate
#
# Suppose that seven of the 100 runs fail.

# %%
first_indices = np.asarray(first_coreset.indices)
first_outputs = np.asarray(simulate_lynxes(first_coreset.take(samples)))
outputs_by_index = dict(zip(first_indices, first_outputs, strict=True))
failed_indices = np.random.default_rng(0).choice(first_indices, 7, replace=False)
for index in failed_indices:
    del outputs_by_index[index]

# %% [markdown]
# ## Add 100 runs
#
# `keep` retains the 93 completed runs, and `exclude` avoids the draws that failed. Only the new
# draws need the simulator.

# %%
completed_indices = list(outputs_by_index)
second_coreset = kt.thin(
    second_key,
    samples,
    len(completed_indices) + 100,
    keep=completed_indices,
    exclude=failed_indices,
    sample_ndim=2,
)
second_indices = np.asarray(second_coreset.indices)
is_new = ~np.isin(second_indices, completed_indices)
new_draws = {name: values[is_new] for name, values in second_coreset.take(samples).items()}
new_outputs = np.asarray(simulate_lynxes(new_draws))
outputs_by_index.update(zip(second_indices[is_new], new_outputs, strict=True))

# %% [markdown]
# ## Estimate
#
# `estimate` takes the outputs in the coreset's order. This simulator is cheap, so the estimates can
# be compared with the answers from all the draws.


# %%
class Answer(NamedTuple):
    estimate: kt.Estimate
    expected: np.ndarray


outputs = np.array([outputs_by_index[index] for index in second_indices])
result = kt.estimate(samples, second_coreset, outputs)
all_outputs = np.asarray(simulate_lynxes(samples), float)
answers = {
    "mean": Answer(result.mean, all_outputs.mean(axis=0)),
    "5% quantile": Answer(result.quantile(0.05), np.quantile(all_outputs, 0.05, axis=0)),
    "95% quantile": Answer(result.quantile(0.95), np.quantile(all_outputs, 0.95, axis=0)),
}

YEAR_INDEX = 4
table = [["", f"from {len(outputs)} runs", "lower", "upper", f"from {len(all_outputs):,} runs"]]
for name, (estimate, expected) in answers.items():
    columns = [estimate.value, *estimate.interval(0.95), expected]
    table.append([name, *(f"{column[YEAR_INDEX]:.2f}" for column in columns)])
print_table(f"Thousands of lynxes in {FORECAST_YEARS[YEAR_INDEX]}, with 95% intervals", table)

# %% [markdown]
# ## Plot

# %%
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
run_label = f"{len(outputs)} runs, with 95% intervals"
for estimate, expected in answers.values():
    axes.plot(FORECAST_YEARS, expected, color="grey", label="all draws")
    axes.vlines(FORECAST_YEARS, *estimate.interval(0.95), color="C3")
    axes.plot(FORECAST_YEARS, estimate.value, ".", color="C3", label=run_label)
axes.set(ylabel="thousands of lynxes", title="The forecast's mean, and its 5% and 95% quantiles")
save_figure(figure, options.pictures / "lynx_hare.png")
