"""Sample a curved posterior with BlackJAX, thin it, and compare with standard thinning."""

# %%
import argparse
import time
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jax_kt as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--draws", type=int, default=1_000_000, help="the length of the chain")
parser.add_argument("--size", type=int, default=200, help="the number of draws to keep")
parser.add_argument("--picture", default="quickstart.png", help="the output path")
options, _ = parser.parse_known_args()
sampler_key, thin_key = jax.random.split(jax.random.key(0))

# %% [markdown]
# ## Sample
#
# The posterior has two parameters, and is curved: y stays near x^2 / 2. Any sampler would do.


# %%
def compute_log_density(position: jax.Array) -> jax.Array:
    x, y = position
    return -0.5 * x**2 - 2 * (y - 0.5 * x**2) ** 2


sampler = blackjax.mala(compute_log_density, step_size=0.15)


def take_step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    state, _ = sampler.step(key, state)
    return state, state.position


step_keys = jax.random.split(sampler_key, options.draws)
_, chain = jax.lax.scan(take_step, sampler.init(jnp.zeros(2)), step_keys)
samples = np.asarray(chain, float)

# %% [markdown]
# ## Thin
#
# `thin` returns a coreset, which holds the indices of the chosen draws. `take` returns the draws.
# The first call compiles. The others only repeat it with new keys, to measure the typical error.

# %%
REPETITION_COUNT = 8
kernel_thinned_sets = []
durations = []
for key in jax.random.split(thin_key, REPETITION_COUNT):
    start_time = time.perf_counter()
    coreset = kt.thin(key, samples, options.size)
    kernel_thinned_sets.append(coreset.take(samples))
    durations.append(time.perf_counter() - start_time)
print(f"Thinned {options.draws:,} draws to {options.size:,}.")
print(f"The first call took {durations[0]:.2f} s, and the last {durations[-1]:.2f} s.")

# %% [markdown]
# ## Compare
#
# Standard thinning keeps evenly spaced draws. Each repetition starts at another offset.
# A subset is good if its statistics are close to those of all the draws.

# %%
stride = options.draws // options.size
offsets = np.linspace(0, stride, REPETITION_COUNT, endpoint=False, dtype=int)
point_sets_by_method = {
    "standard thinning": [samples[offset::stride][: options.size] for offset in offsets],
    "jax_kt": kernel_thinned_sets,
}


def compute_errors(point_sets: list[np.ndarray]) -> dict[str, float]:
    """Return root-mean-square errors, as percentages of the posterior standard deviation."""
    errors = {}
    for name, compute_statistic in {"means": np.mean, "standard deviations": np.std}.items():
        differences = compute_statistic(point_sets, axis=1) - compute_statistic(samples, axis=0)
        errors[name] = 100 * np.sqrt(np.mean((differences / samples.std(axis=0)) ** 2))
    return errors


errors_by_method = {name: compute_errors(sets) for name, sets in point_sets_by_method.items()}
print(f"\n{'error, % of the sd, in':24}{'means':>8}{'standard deviations':>22}")
for name, errors in errors_by_method.items():
    print(f"{name:24}{errors['means']:8.3f}{errors['standard deviations']:21.3f}%")

# %% [markdown]
# ## Plot
#
# Both subsets look like samples of the posterior. Only the coreset matches its statistics closely.

# %%
COLOURS = {"standard thinning": "C1", "jax_kt": "C0"}
figure = Figure(figsize=(11, 3.7), layout="constrained")
*scatter_axes, error_axes = figure.subplots(1, 3)
for axes, (name, point_sets) in zip(scatter_axes, point_sets_by_method.items(), strict=True):
    axes.hexbin(*samples.T, cmap="Greys", alpha=0.3, linewidths=0, mincnt=1, gridsize=150)
    axes.scatter(*point_sets[0].T, s=11, color=COLOURS[name])
    axes.set(xlim=(-3.3, 3.3), ylim=(-1.7, 5), xticks=[], yticks=[])
    axes.set_title(f"{name}: {options.size:,} of {options.draws:,} draws")

for bar_offset, (name, errors) in zip([-0.2, 0.2], errors_by_method.items(), strict=True):
    positions = np.arange(len(errors)) + bar_offset
    bars = error_axes.bar(positions, errors.values(), width=0.4, color=COLOURS[name])
    error_axes.bar_label(bars, fmt="%.2g%%", fontsize=12)
error_axes.set_xticks([0, 1], list(errors_by_method["jax_kt"]), fontsize=11)
error_axes.set(title="Error in the posterior's statistics", yticks=[], ylabel="% of posterior sd")
error_axes.margins(y=0.1)
error_axes.spines[["top", "right"]].set_visible(False)
figure.savefig(options.picture, dpi=110)
print(f"\nSaved {options.picture}")
