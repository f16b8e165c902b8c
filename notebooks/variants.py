"""Compare target KT, root KT, power KT and KT+, by their MMD and on single functions.

The variants are those of Dwivedi and Mackey (arXiv 2110.01593).
"""

# %%
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from common.decay import measure_decay, plot_decays
from common.mixtures import CENTRES, Mixture
from common.options import add_decay_options, add_subset_option, make_parser
from common.output import print_table, save_figure
from matplotlib.figure import Figure

import jax_kt as kt

TARGET = Mixture(CENTRES)

# %% [markdown]
# ## The kernels and the variants
#
# Kernel thinning splits the sample with one kernel, and then swaps points with the target kernel.
# The variants differ only in the kernel that splits. Power KT and KT+ build it from the target
# kernel and an exponent alpha.


# %%
class KernelCase(NamedTuple):
    kernel: kt.Kernel
    alpha: float


KERNEL_CASES = {
    "Gaussian": KernelCase(kt.Gaussian(2.0), alpha=0.75),
    "Laplace": KernelCase(kt.Laplace(2.0), alpha=0.7),
    "Matern": KernelCase(kt.Matern(2.5, 2.0), alpha=0.75),
    "IMQ": KernelCase(kt.IMQ(2.0), alpha=0.5),
    "B-spline": KernelCase(kt.BSpline(5, 2.0), alpha=2 / 3),
    "sinc": KernelCase(kt.Sinc(2.0), alpha=0.75),
}
VARIANTS: dict[str, Callable[[KernelCase], kt.Method]] = {
    "standard": lambda case: kt.StandardThinning(),
    "target KT": lambda case: kt.KernelThinning(),
    "root KT": lambda case: kt.KernelThinning(case.kernel.root(TARGET.dimension)),
    "power KT": lambda case: kt.KernelThinning(case.kernel.power(case.alpha, TARGET.dimension)),
    "KT+": lambda case: kt.KernelThinning(case.kernel.plus(case.alpha, TARGET.dimension)),
}

parser = make_parser(__doc__)
add_decay_options(parser, largest_power=6)
add_subset_option(parser, "--kernels", KERNEL_CASES)
options, _ = parser.parse_known_args()
largest_draw_count = 4**options.largest

# %% [markdown]
# ## The test functions
#
# k(X', x) is the kernel at a random draw X' of the target. It is the only function here that lies
# in the reproducing kernel Hilbert space (RKHS) of every kernel. X' and u each take 16 values.

# %%
kernel_centres = TARGET.draw_sample(16, seed=options.seeds)
peak_locations = np.random.default_rng(0).uniform(size=(16, TARGET.dimension))


@jax.jit
def evaluate_kernel_at_centres(kernel: kt.Kernel, points: jax.Array) -> jax.Array:
    def evaluate_row(point: jax.Array) -> jax.Array:
        return jax.vmap(kernel, (0, None))(kernel_centres, point)

    return jax.vmap(evaluate_row)(points)


def evaluate_peaks(kernel: kt.Kernel, points: np.ndarray) -> np.ndarray:
    return np.exp(-np.abs(points[:, None] - peak_locations).mean(axis=2))


# Each returns a row for each point, and a column for each version of the function.
FUNCTIONS = {
    "k(X', x)": evaluate_kernel_at_centres,
    "x_1": lambda kernel, points: points[:, :1],
    "x_1^2": lambda kernel, points: points[:, :1] ** 2,
    "exp(-mean abs(x - u))": evaluate_peaks,
}


def compute_errors(kernel: kt.Kernel, samples: np.ndarray, indices: np.ndarray) -> dict[str, float]:
    errors = {"MMD": float(kt.mmd(samples, samples[indices], kernel))}
    for name, evaluate_function in FUNCTIONS.items():
        values = np.asarray(evaluate_function(kernel, samples), float)
        errors[name] = np.abs(values[indices].mean(axis=0) - values.mean(axis=0)).mean()
    return errors


# %% [markdown]
# ## Run each variant with each kernel

# %%
decays_by_kernel = {}
for kernel_name in options.kernels:
    print(f"Thinning with the {kernel_name} kernel", flush=True)
    case = KERNEL_CASES[kernel_name]
    decays_by_kernel[kernel_name] = {}
    for variant, make_method in VARIANTS.items():
        try:
            method = make_method(case)
        except ValueError as error:
            # The Laplace kernel has no square root.
            print(f"No {variant} for {kernel_name}: {error}")
            continue
        decays_by_kernel[kernel_name][variant] = measure_decay(
            method=method,
            kernel=case.kernel,
            draw_sample=TARGET.draw_sample,
            compute_errors=partial(compute_errors, case.kernel),
            smallest_power=options.smallest,
            largest_power=options.largest,
            seed_count=options.seeds,
        )

# %% [markdown]
# ## The MMD

# %%
mmd_table = [["kernel", *VARIANTS]]
for kernel_name, decays in decays_by_kernel.items():
    cells = [decays[variant].format_summary() if variant in decays else "" for variant in VARIANTS]
    mmd_table.append([kernel_name, *cells])
print_table(f"Slope (and MMD to the input at n = {largest_draw_count})", mmd_table)

figure = Figure(figsize=(10, 6), layout="constrained")
for panel_number, (kernel_name, decays) in enumerate(decays_by_kernel.items(), start=1):
    axes = figure.add_subplot(2, 3, panel_number)
    plot_decays(axes, decays, title=kernel_name, all_methods=VARIANTS)
figure.supylabel("MMD to the input")
save_figure(figure, options.pictures / "variants_mmd.png")

# %% [markdown]
# ## Single functions, with the first kernel

# %%
kernel_name = options.kernels[0]
decays = decays_by_kernel[kernel_name]
function_table = [["function", *decays]]
for name in FUNCTIONS:
    function_table.append([name, *(decay.format_summary(name) for decay in decays.values())])
title = f"{kernel_name} kernel: slope (and mean absolute error at n = {largest_draw_count})"
print_table(title, function_table)

figure = Figure(figsize=(12, 3.4), layout="constrained")
for axes, name in zip(figure.subplots(1, len(FUNCTIONS)), FUNCTIONS, strict=True):
    plot_decays(axes, decays, title=name, all_methods=VARIANTS, name=name)
figure.supylabel("mean absolute error")
save_figure(figure, options.pictures / "variants_functions.png")

# %% [markdown]
# ## The published bound
#
# The paper bounds the error in one function for each candidate of KT-split, before any swap. The
# bound needs the function's RKHS norm, which for k(X', x) is sqrt(k(X', X')).

# %%
kernel = KERNEL_CASES[kernel_name].kernel
samples = TARGET.draw_sample(largest_draw_count, seed=0)
size = math.isqrt(largest_draw_count)
values = np.asarray(evaluate_kernel_at_centres(kernel, samples), float)
candidates = np.asarray(kt.kt_split(jax.random.key(0), samples, kernel, size))
worst_error = np.abs(values[candidates].mean(axis=1) - values.mean(axis=0)).max()
kernel_max = float(kernel(kernel_centres[0], kernel_centres[0]))
error_bound = kt.integration_error_bound(
    largest_draw_count, size, norm=math.sqrt(kernel_max), kernel_max=kernel_max
)
print(f"\nWorst error of {len(candidates)} candidates: {worst_error:.2g}; bound: {error_bound:.2g}")
