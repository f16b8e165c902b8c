"""How fast the MMD to Gaussian and mixture targets falls, as n draws are thinned to sqrt(n).

This reproduces the experiment of Shetty, Dwivedi and Mackey (arXiv 2111.07941).
"""

# %%
import math

import numpy as np
from common.decay import Decay, measure_decay, plot_decays
from common.mixtures import CENTRES, Mixture
from common.options import add_decay_options, add_subset_option, make_parser
from common.output import print_table, save_figure
from matplotlib.figure import Figure

import jax_kt as kt

TARGETS = {
    **{f"gaussian-{d}": Mixture(np.zeros((1, d))) for d in (2, 4, 10, 100)},
    **{f"mixture-{count}": Mixture(CENTRES[:count]) for count in (4, 6, 8)},
}
METHODS = {
    "standard": kt.StandardThinning(),
    "KT": kt.KernelThinning(),
    "Compress++": kt.CompressPP(g=4),
    "default": kt.Auto(),
    "Compress": kt.Compress(g=0),
    "herding": kt.Herding(),
    "herding-Compress++": kt.CompressPP(g=4, halve=kt.Herding(), thin=kt.Herding()),
}
QUADRATIC_METHODS = {"KT", "herding"}
# Read from the paper's plots.
PUBLISHED_SLOPES = {
    "gaussian-2": {"standard": 0.25, "Compress": 0.46, "Compress++": 0.51, "KT": 0.53},
    "gaussian-4": {"standard": 0.22, "Compress": 0.42, "Compress++": 0.46, "KT": 0.47},
    "gaussian-10": {"standard": 0.25, "Compress": 0.38, "Compress++": 0.41, "KT": 0.43},
    "gaussian-100": {"standard": 0.25, "Compress": 0.32, "Compress++": 0.31, "KT": 0.32},
}

parser = make_parser(__doc__)
add_decay_options(parser, largest_power=9)
add_subset_option(parser, "--targets", TARGETS)
add_subset_option(parser, "--methods", METHODS)
parser.add_argument(
    "--largest-quadratic", type=int, default=8, help="a limit on --largest for KT and herding"
)
options, _ = parser.parse_known_args()

# %% [markdown]
# ## Thin
#
# Each n and seed gets new draws. The error is the exact MMD to the target distribution, so it
# includes the sampling error of the n draws.


# %%
def measure_target_decay(target: Mixture, method_name: str) -> Decay:
    bandwidth = math.sqrt(2 * target.dimension)
    largest_power = options.largest
    if method_name in QUADRATIC_METHODS:
        largest_power = min(largest_power, options.largest_quadratic)

    def compute_errors(samples: np.ndarray, indices: np.ndarray) -> dict[str, float]:
        return {"MMD": target.compute_mmd(samples[indices], bandwidth)}

    return measure_decay(
        method=METHODS[method_name],
        kernel=kt.Gaussian(bandwidth),
        draw_sample=target.draw_sample,
        compute_errors=compute_errors,
        smallest_power=options.smallest,
        largest_power=largest_power,
        seed_count=options.seeds,
    )


decays_by_target = {}
for target_name in options.targets:
    print(f"Thinning draws of {target_name}", flush=True)
    decays_by_target[target_name] = {
        method_name: measure_target_decay(TARGETS[target_name], method_name)
        for method_name in options.methods
    }

# %% [markdown]
# ## Compare the slopes with the published ones
#
# The error of sqrt(n) independent draws has a slope of 0.25, and that of all n draws 0.5.


# %%
def format_slope(target_name: str, method_name: str) -> str:
    slope = decays_by_target[target_name][method_name].fit_slope()
    text = f"{slope.value:.3f} ± {slope.standard_error:.3f}"
    published_slope = PUBLISHED_SLOPES.get(target_name, {}).get(method_name)
    return text if published_slope is None else f"{text} ({published_slope:.2f})"


slope_table = [["method", *options.targets]]
for method_name in options.methods:
    cells = [format_slope(target_name, method_name) for target_name in options.targets]
    slope_table.append([method_name, *cells])
print_table("Slope ± standard error (published slope)", slope_table)

# %% [markdown]
# ## Plot the errors, and the times for the first target

# %%
figure = Figure(figsize=(12, 6.5), layout="constrained")
for panel_number, (target_name, decays) in enumerate(decays_by_target.items(), start=1):
    axes = figure.add_subplot(2, 4, panel_number)
    plot_decays(axes, decays, title=f"{target_name}: MMD to the target", all_methods=METHODS)

# The first seed's time includes compilation, so the plot shows the fastest seed.
plot_decays(
    figure.add_subplot(2, 4, len(decays_by_target) + 1),
    decays_by_target[options.targets[0]],
    title=f"{options.targets[0]}: seconds",
    all_methods=METHODS,
    name="seconds",
    summarise_seeds=np.min,
)
save_figure(figure, options.pictures / "decay_rates.png")
