"""Thin a stored BlackJAX chain, thin while sampling, and remove burn-in with scores."""

# %%
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from common.options import make_parser
from common.output import save_figure
from matplotlib.figure import Figure

import jax_kt as kt

parser = make_parser(__doc__)
parser.add_argument("--draws", type=int, default=100_000, help="the length of the chain")
parser.add_argument("--size", type=int, default=100, help="the number of draws to keep")
options, _ = parser.parse_known_args()
sampler_key, thin_key, reference_key = jax.random.split(jax.random.key(0), 3)
kernel = kt.Gaussian(1.5)

# %% [markdown]
# ## The posterior
#
# x is standard normal, and y is normal around x^2 / 2. Exact draws are therefore available, and
# serve as the reference for each coreset's error.


# %%
def compute_log_density(position: jax.Array) -> jax.Array:
    x, y = position
    return -0.5 * x**2 - 2 * (y - 0.5 * x**2) ** 2


exact_x, noise = np.asarray(jax.random.normal(reference_key, (2, 20_000)))
exact_draws = np.column_stack([exact_x, 0.5 * exact_x**2 + noise / 2])

# %% [markdown]
# ## Sample, and thin while sampling
#
# The chain starts far from the mode and takes short steps, so its burn-in is long.
#
# A `Stream` is a pytree of fixed size, so it can be part of a scan's carry. It needs no stored
# chain; the states are kept here only for the comparison. `kt.thin_sampler` runs such a loop for
# you.

# %%
sampler = blackjax.mala(compute_log_density, step_size=0.02)


class LoopState(NamedTuple):
    sampler_state: Any
    stream: kt.Stream


def take_step(loop_state: LoopState, key: jax.Array) -> tuple[LoopState, Any]:
    move_key, stream_key = jax.random.split(key)
    state, _ = sampler.step(move_key, loop_state.sampler_state)
    stream = loop_state.stream.update(stream_key, state.position[None])
    return LoopState(state, stream), state


initial_state = LoopState(
    sampler_state=sampler.init(jnp.array([5.0, 12.0])),
    stream=kt.Stream(jnp.zeros((1, 2)), options.size, kernel),
)
step_keys = jax.random.split(sampler_key, options.draws)
final_state, states = jax.lax.scan(take_step, initial_state, step_keys)
streamed_points, _ = final_state.stream.finish(thin_key)

# %% [markdown]
# ## Thin the stored chain, without and with scores
#
# Without scores, a coreset represents the chain, and so includes its burn-in. The scores are the
# gradients of the log density, which MALA has already computed. With them, the coreset represents
# the posterior.

# %%
samples = np.asarray(states.position)
plain_coreset = kt.thin(thin_key, samples, options.size)
debiased_coreset = kt.thin(thin_key, samples, options.size, scores=states.logdensity_grad)
points_by_method = {
    "stored chain": plain_coreset.take(samples),
    "stream": np.asarray(streamed_points),
    "with scores": debiased_coreset.take(samples),
}
errors = {
    name: float(kt.mmd(exact_draws, points, kernel)) for name, points in points_by_method.items()
}

# %% [markdown]
# ## Plot

# %%
figure = Figure(figsize=(12, 3.8), layout="constrained")
panels = figure.subplots(1, 3, sharex=True, sharey=True)
for axes, (name, points) in zip(panels, points_by_method.items(), strict=True):
    axes.scatter(*samples[::10].T, s=2, color="lightgrey")
    axes.scatter(*points.T, s=10)
    axes.set_title(f"{name}: MMD to the posterior {errors[name]:.3f}")
save_figure(figure, options.pictures / "blackjax_chains.png")
