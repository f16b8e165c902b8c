"""Sample two ODE posteriors, thin the chains, and run a costly forecast on the coresets only."""

# %%
from functools import partial
from pathlib import Path

import jax
import numpy as np
from common.adaptive_sampling import Chain, run_adaptive_chain
from common.decay import Decay, measure_decay, plot_decays
from common.ode_models import MODELS, Model, build_log_density, solve_model
from common.options import add_decay_options, add_subset_option, make_parser
from common.output import print_table, save_figure
from matplotlib.figure import Figure
from scipy.signal import lfilter

import jax_kt as kt

METHODS = {
    "standard": kt.StandardThinning(),
    "KT": kt.KernelThinning(),
    "Compress++": kt.CompressPP(g=4),
    "default": kt.Auto(),
}

parser = make_parser(__doc__)
add_decay_options(parser, largest_power=7)
add_subset_option(parser, "--models", MODELS)
add_subset_option(parser, "--methods", METHODS)
parser.add_argument("--observations", type=int, default=2400, help="the number of observed times")
parser.add_argument("--burn-in", type=int, default=4000, help="the number of tuning steps")
parser.add_argument("--cardiac", type=Path, help="a .npy or .csv chain, with one draw in each row")
parser.add_argument("--cardiac-burn-in", type=int, default=0, help="the rows of it to discard")
parser.add_argument("--no-cardiac", action="store_true", help="omit the cardiac chain")
options, _ = parser.parse_known_args()
draw_count = 4**options.largest

# %% [markdown]
# ## Sample
#
# Four samplers run on each posterior: a random walk (RW) and MALA, each without and with knowledge
# of the posterior's covariance. The models are in `common/ode_models.py`.


# %%
def run_samplers(model: Model) -> dict[str, Chain]:
    run_chain = partial(
        run_adaptive_chain,
        log_density=build_log_density(model, options.observations),
        origin=np.log(model.true_parameters),
        preconditioner=0.003 * np.eye(4),
        draw_count=draw_count,
        burn_in=options.burn_in,
    )
    keys = jax.random.split(jax.random.key(0), 4)
    results = {
        "RW": run_chain(keys[0], is_langevin=False, adapts_covariance=False),
        "adaptive RW": run_chain(keys[1], is_langevin=False, adapts_covariance=True),
        "MALA": run_chain(keys[2], is_langevin=True),
    }
    covariance = np.cov(results["adaptive RW"].draws, rowvar=False)
    results["preconditioned MALA"] = run_chain(
        keys[3], is_langevin=True, preconditioner=np.linalg.cholesky(covariance)
    )
    return results


chains = {}
acceptance_rates = {}
for model_name in options.models:
    print(f"Sampling the {model_name} posterior", flush=True)
    for sampler_name, chain in run_samplers(MODELS[model_name]).items():
        chains[f"{model_name}, {sampler_name}"] = np.asarray(chain.draws, float)
        acceptance_rates[f"{model_name}, {sampler_name}"] = float(chain.acceptance_rate)

# %% [markdown]
# ## The cardiac chain
#
# The papers also thin chains of a cardiac model with 38 parameters, which are too costly to sample
# here. Without `--cardiac`, a synthetic chain of the same dimension takes its row in the results.


# %%
def draw_synthetic_chain() -> np.ndarray:
    """Return a skewed, correlated autoregression. It is not the cardiac posterior."""
    generator = np.random.default_rng(0)
    burn_in = 1000
    noise = generator.normal(size=(burn_in + draw_count, 38))
    autoregression = lfilter([np.sqrt(1 - 0.99**2)], [1, -0.99], noise, axis=0)
    return np.exp(0.05 * autoregression[burn_in:] @ generator.normal(size=(38, 38)))


def load_cardiac_chain(path: Path) -> np.ndarray:
    draws = np.load(path) if path.suffix == ".npy" else np.loadtxt(path, delimiter=",")
    draws = draws[options.cardiac_burn_in :]
    if len(draws) < draw_count:
        parser.error(
            f"--cardiac={path} has {len(draws)} draws after burn-in, "
            f"but --largest={options.largest} needs {draw_count}."
        )
    return draws


if not options.no_cardiac:
    if options.cardiac:
        name = f"cardiac, {options.cardiac.name}"
        draws = load_cardiac_chain(options.cardiac)
    else:
        name = "STAND-IN for cardiac"
        draws = draw_synthetic_chain()
    chains[name] = (draws - draws.mean(axis=0)) / draws.std(axis=0)

# %% [markdown]
# ## Thin
#
# n evenly spaced draws of each chain are thinned to sqrt(n). The error is the MMD to those n.


# %%
def measure_chain_decay(draws: np.ndarray, method: kt.Method) -> Decay:
    kernel = kt.Gaussian(kt.median_heuristic(draws))

    def take_evenly_spaced(row_count: int, seed: int) -> np.ndarray:
        return draws[np.linspace(0, len(draws) - 1, row_count, dtype=int)]

    def compute_errors(samples: np.ndarray, indices: np.ndarray) -> dict[str, float]:
        return {"MMD": float(kt.mmd(samples, samples[indices], kernel))}

    return measure_decay(
        method=method,
        kernel=kernel,
        draw_sample=take_evenly_spaced,
        compute_errors=compute_errors,
        smallest_power=options.smallest,
        largest_power=options.largest,
        seed_count=options.seeds,
    )


decays_by_chain = {}
mmd_table = [["chain", "accepted", *options.methods]]
for name, draws in chains.items():
    print(f"Thinning {name}", flush=True)
    decays = {method: measure_chain_decay(draws, METHODS[method]) for method in options.methods}
    decays_by_chain[name] = decays
    accepted = f"{acceptance_rates[name]:.0%}" if name in acceptance_rates else ""
    mmd_table.append([name, accepted, *(decay.format_summary() for decay in decays.values())])
print_table(f"Slope (and MMD to the input at n = {draw_count})", mmd_table)

figure = Figure(figsize=(12, 7.5), layout="constrained")
for panel_number, (name, decays) in enumerate(decays_by_chain.items(), start=1):
    plot_decays(figure.add_subplot(3, 4, panel_number), decays, title=name, all_methods=METHODS)
figure.supylabel("MMD to the input")
save_figure(figure, options.pictures / "ode_decay.png")

# %% [markdown]
# ## Forecast
#
# The costly simulation is the response to a shock, with a time step 25 times shorter. A real study
# could run it only on the coreset. Here it also runs at every draw, to measure the coreset's error.

# %%
SHOCKED_STATE = (2.0, 0.25)
FORECAST_TIMES = np.linspace(0.5, 20.0, 157)


def simulate_forecasts(model: Model, draws: np.ndarray) -> np.ndarray:
    """Return the first state, with a row for each draw and a column for each forecast time."""
    shocked_model = model._replace(initial_state=SHOCKED_STATE)

    def simulate_draw(log_parameters: jax.Array) -> jax.Array:
        return solve_model(shocked_model, log_parameters, FORECAST_TIMES, time_step=0.01)[:, 0]

    return np.asarray(jax.jit(jax.vmap(simulate_draw))(draws), float)


figure = Figure(figsize=(11, 3.2 * len(options.models)), layout="constrained")
panel_rows = figure.subplots(len(options.models), 2, squeeze=False)
forecast_errors = {}
for model_name, (forecast_axes, error_axes) in zip(options.models, panel_rows, strict=True):
    draws = chains[f"{model_name}, preconditioned MALA"]
    forecasts = simulate_forecasts(MODELS[model_name], draws)
    kernel = kt.Gaussian(kt.median_heuristic(draws))
    thin_chain = partial(kt.thin, samples=draws, size=2**options.largest, kernel=kernel)
    forecast_errors[model_name] = {}
    for method in options.methods:
        coreset_forecasts = [
            thin_chain(jax.random.key(seed), method=METHODS[method]).take(forecasts)
            for seed in range(options.seeds)
        ]
        errors = np.mean(coreset_forecasts, axis=1) - forecasts.mean(axis=0)
        errors /= forecasts.std(axis=0)
        forecast_errors[model_name][method] = np.sqrt(np.mean(errors**2))
        error_axes.plot(FORECAST_TIMES, errors[0], label=method)
    error_axes.set(title="Error in the mean forecast", xlabel="time", ylabel="posterior sd")
    forecast_axes.plot(FORECAST_TIMES, coreset_forecasts[0].T, color="grey", lw=0.3, alpha=0.4)
    forecast_axes.set_title(f"{model_name}: forecasts from one coreset")
    forecast_axes.set(xlabel="time", ylabel="first state")
save_figure(figure, options.pictures / "ode_forecast.png")

forecast_table = [["model", *options.methods]]
for model_name, errors_by_method in forecast_errors.items():
    forecast_table.append([model_name, *(f"{error:.2g}" for error in errors_by_method.values())])
print_table("Root-mean-square error of the mean forecast, in posterior sd", forecast_table)
