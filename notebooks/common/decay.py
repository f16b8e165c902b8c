"""Measure and plot how an error decays as n grows, when n draws are thinned to sqrt(n)."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes

import jax_kt as kt


class Slope(NamedTuple):
    """The exponent p in mean error ~ n^-p, and its standard error over the seeds."""

    value: float
    standard_error: float


class Decay(NamedTuple):
    """`measurements` holds each error and "seconds", in arrays with the axes n and seed."""

    draw_counts: np.ndarray
    measurements: dict[str, np.ndarray]

    def get_final_error(self, name: str = "MMD") -> float:
        """Return the mean error at the largest n."""
        return self.measurements[name][-1].mean()

    def fit_slope(self, name: str = "MMD") -> Slope:
        """Fit a line to the log of the mean error against log n, by least squares."""
        errors = self.measurements[name]
        mean_errors = errors.mean(axis=1)
        seed_count = errors.shape[1]
        log_standard_errors = errors.std(axis=1) / mean_errors / math.sqrt(max(seed_count - 1, 1))
        # The fitted slope is a linear combination of the log errors, with these coefficients.
        coefficients = np.linalg.pinv(np.vander(np.log(self.draw_counts), 2))[0]
        return Slope(
            value=-coefficients @ np.log(mean_errors),
            standard_error=np.linalg.norm(coefficients * log_standard_errors),
        )

    def format_summary(self, name: str = "MMD") -> str:
        """Return the slope, with the final error in brackets."""
        return f"{self.fit_slope(name).value:.2f} ({self.get_final_error(name):.2g})"


def measure_decay(
    *,
    method: kt.Method,
    kernel: kt.Kernel,
    draw_sample: Callable[[int, int], np.ndarray],
    compute_errors: Callable[[np.ndarray, np.ndarray], dict[str, float]],
    smallest_power: int,
    largest_power: int,
    seed_count: int,
) -> Decay:
    """Thin `draw_sample(n, seed)` to sqrt(n) points, for each seed and each n that is a power of 4.

    `compute_errors(samples, indices)` returns the errors of one coreset, by name.
    """
    draw_counts = [4**power for power in range(smallest_power, largest_power + 1)]
    measurements = defaultdict(lambda: np.empty((len(draw_counts), seed_count)))
    for row, draw_count in enumerate(draw_counts):
        for seed in range(seed_count):
            samples = draw_sample(draw_count, seed)
            key = jax.random.fold_in(jax.random.key(seed), draw_count)
            start_time = time.perf_counter()
            coreset = kt.thin(key, samples, math.isqrt(draw_count), kernel=kernel, method=method)
            indices = np.asarray(coreset.indices)
            measurements["seconds"][row, seed] = time.perf_counter() - start_time
            for name, error in compute_errors(samples, indices).items():
                measurements[name][row, seed] = error
    return Decay(np.array(draw_counts), dict(measurements))


def plot_decays(
    axes: Axes,
    decays: dict[str, Decay],
    *,
    title: str,
    all_methods: Iterable[str],
    name: str = "MMD",
    summarise_seeds: Callable[..., np.ndarray] = np.mean,
) -> None:
    """Plot the measurement `name` against n. A method's index in `all_methods` sets its colour."""
    for method, decay in decays.items():
        values = summarise_seeds(decay.measurements[name], axis=1)
        colour = f"C{list(all_methods).index(method)}"
        axes.loglog(decay.draw_counts, values, "o-", markersize=3, color=colour, label=method)
    draw_counts = max((decay.draw_counts for decay in decays.values()), key=len)
    axes.set_xticks(draw_counts, [f"$4^{{{math.log(n, 4):.0f}}}$" for n in draw_counts])
    axes.tick_params(which="minor", bottom=False, labelbottom=False, labelleft=False)
    axes.set_title(title, fontsize=10)
    axes.set_xlabel("n")
