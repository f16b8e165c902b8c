"""Why the MMD cannot choose a bandwidth, and how `fit_kernel` chooses one for each coordinate."""

# %%
import jax
import numpy as np
from common.options import make_parser
from common.output import save_figure
from matplotlib.figure import Figure

import jax_kt as kt

parser = make_parser(__doc__)
parser.add_argument("--draws", type=int, default=16_384, help="the size of the sample")
parser.add_argument("--size", type=int, default=128, help="the number of draws to keep")
parser.add_argument("--seeds", type=int, default=20, help="the number of coresets for each error")
options, _ = parser.parse_known_args()
keys = jax.random.split(jax.random.key(0), options.seeds)

# %% [markdown]
# ## The problem
#
# The sample has 20 coordinates, and the integrand depends on only three of them.

# %%
DIMENSION = 20
ACTIVE_COORDINATES = [2, 7, 11]
samples = np.random.default_rng(0).normal(size=(options.draws, DIMENSION))


def evaluate_integrand(points: np.ndarray) -> np.ndarray:
    u, v, w = points[:, ACTIVE_COORDINATES].T
    return np.sin(u) * np.cos(v) + np.exp(-0.5 * w**2) + 0.3 * u * w


def select_points(key: jax.Array, kernel: kt.Kernel | None) -> np.ndarray:
    return kt.thin(key, samples, options.size, kernel=kernel).take(samples)


def compute_integration_error(kernel: kt.Kernel | None) -> float:
    """Return the root-mean-square error of the integrand's mean, over one coreset for each key."""
    means = np.array([evaluate_integrand(select_points(key, kernel)).mean() for key in keys])
    return np.sqrt(np.mean((means - evaluate_integrand(samples).mean()) ** 2))


# %% [markdown]
# ## The MMD always prefers a wider kernel
#
# `mmd` is differentiable in the bandwidth, with the coreset held fixed. The derivative is negative
# at every bandwidth, because a wider kernel tells fewer distributions apart. The integration error
# does not fall with it, so minimising the MMD is no way to choose a bandwidth.


# %%
@jax.jit
@jax.value_and_grad
def compute_mmd_and_derivative(bandwidth: jax.Array, points: jax.Array) -> jax.Array:
    return kt.mmd(samples, points, kt.Gaussian(bandwidth))


bandwidths = np.geomspace(2, 32, 5)
mmds = []
derivatives = []
integration_errors = []
for bandwidth in bandwidths:
    # With a bandwidth for each coordinate, the fitted kernel below reuses this compiled program.
    kernel = kt.Gaussian(np.full(DIMENSION, bandwidth))
    mmd, derivative = compute_mmd_and_derivative(bandwidth, select_points(keys[0], kernel))
    mmds.append(float(mmd))
    derivatives.append(float(derivative))
    integration_errors.append(compute_integration_error(kernel))

# %% [markdown]
# ## Let the integrand choose
#
# Evaluate the integrand on a first coreset, and fit the kernel to those values. The coordinates
# that the integrand ignores get long bandwidths, so the next coreset balances only the others.

# %%
first_coreset = kt.thin(keys[0], samples, options.size)
first_points = first_coreset.take(samples)
fitted_kernel = kt.fit_kernel(first_coreset.kernel, first_points, evaluate_integrand(first_points))
default_error = compute_integration_error(None)
fitted_error = compute_integration_error(fitted_kernel)
print(f"Root-mean-square error: default kernel {default_error:.2g}, fitted {fitted_error:.2g}")

# %% [markdown]
# ## Plot

# %%
figure = Figure(figsize=(12, 3.5), layout="constrained")
mmd_axes, error_axes, bandwidth_axes = figure.subplots(1, 3)

mmd_axes.loglog(bandwidths, mmds, "o")
for bandwidth, mmd, derivative in zip(bandwidths, mmds, derivatives, strict=True):
    # On logarithmic axes, a tangent is a power law with this exponent.
    exponent = derivative * bandwidth / mmd
    factors = np.array([0.8, 1.25])
    mmd_axes.plot(bandwidth * factors, mmd * factors**exponent, color="grey")
mmd_axes.set(xlabel="bandwidth", title="MMD, and its gradient")

error_axes.loglog(bandwidths, integration_errors, "o-", label="one bandwidth")
error_axes.axhline(default_error, color="C1", label="default kernel")
error_axes.axhline(fitted_error, color="C2", label="fitted kernel")
error_axes.set(xlabel="bandwidth", title="Integration error")
for axes in (mmd_axes, error_axes):
    axes.set_xticks(bandwidths, [f"{bandwidth:.0f}" for bandwidth in bandwidths])
    axes.set_xticks([], minor=True)

bandwidth_axes.bar(range(DIMENSION), fitted_kernel.bandwidth, log=True, color="C2")
bandwidth_axes.set(xlabel="coordinate", xticks=ACTIVE_COORDINATES, title="Fitted bandwidths")
save_figure(figure, options.pictures / "bandwidths.png")
