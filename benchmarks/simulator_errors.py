"""The error in a simulator's mean output, when each method chooses the same number of runs."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from scipy.stats import gmean

import jax_kt as kt

from .common import selectors
from .common.tables import write_table
from .simulators import SIMULATORS

# goodpoints selects exactly sqrt(n) of n points, where n is a power of 4.
DRAW_COUNT = 4096
RUN_COUNT = 64
SEED_COUNT = 25
SIMULATOR_NAMES = [
    "four-branch system",
    "oscillator",
    "project network, kinked",
    "wing weight",
    "wing weight, 20% noise",
    "epidemic peak",
]
PEERS = {
    "twinning": selectors.select_with_twinning,
    "goodpoints": selectors.select_with_goodpoints,
    "coreax": selectors.select_with_iterative_herding,
}

# Maps the draws, the outputs at all of them and a seed to one or more estimates of the mean.
Estimator = Callable[[np.ndarray, np.ndarray, int], float | list[float]]


def measure_errors() -> None:
    standard_errors = compute_errors(estimate_after_standard_thinning)
    thin_errors = compute_errors(estimate_after_thin)
    columns = {"standard thinning": standard_errors[:, 0]}
    for package, select in PEERS.items():
        estimator = partial(compute_plain_average, selectors.standardise_input(select))
        columns[package] = selectors.get_cached_peer_errors(
            f"simulators, {package}", package, SEED_COUNT, partial(compute_errors, estimator)
        )
    columns["`thin`"] = thin_errors[:, 0]
    columns["standard thinning and `estimate`"] = standard_errors[:, 1]
    columns["`thin` and `estimate`"] = thin_errors[:, 1]

    errors = np.column_stack(list(columns.values()))
    rows = []
    for name, simulator_errors in zip(SIMULATOR_NAMES, errors, strict=True):
        input_count = SIMULATORS[name].draw_inputs(np.random.default_rng(0), 1).shape[1]
        rows.append([f"{name} ({input_count})", *map(format_percentage, simulator_errors)])
    rows.append(["**geometric mean**", *map(format_percentage, gmean(errors))])
    write_table("headline error", ["simulator (inputs)", *columns], rows)


def compute_errors(estimator: Estimator) -> np.ndarray:
    """Return each simulator's root-mean-square error, as a percentage of its output's sd."""
    rms_errors = []
    for name in SIMULATOR_NAMES:
        simulator = SIMULATORS[name]
        errors = []
        for seed in range(SEED_COUNT):
            samples = simulator.draw_inputs(np.random.default_rng([5, seed]), DRAW_COUNT)
            outputs = simulator.compute_output(samples)
            estimates = np.array(estimator(samples, outputs, seed))
            errors.append(100 * (estimates - outputs.mean()) / outputs.std())
        rms_errors.append(np.sqrt(np.mean(np.square(errors), axis=0)))
    return np.array(rms_errors)


def compute_plain_average(
    select: selectors.Selector, samples: np.ndarray, outputs: np.ndarray, seed: int
) -> float:
    return outputs[select(samples, RUN_COUNT, seed)].mean()


def estimate_after_standard_thinning(
    samples: np.ndarray, outputs: np.ndarray, seed: int
) -> list[float]:
    """Return the plain average of the runs, and the mean from `estimate`."""
    indices = selectors.select_with_standard_thinning(samples, RUN_COUNT, seed)
    values = outputs[indices]
    return [values.mean(), kt.estimate(samples, None, values, indices).mean.value]


def estimate_after_thin(samples: np.ndarray, outputs: np.ndarray, seed: int) -> list[float]:
    """Return the plain average of the runs, and the mean from `estimate`."""
    coreset = kt.thin(jax.random.key(seed), samples, RUN_COUNT)
    values = coreset.take(outputs)
    return [values.mean(), kt.estimate(samples, coreset, values).mean.value]


def format_percentage(percentage: float) -> str:
    """Keep two significant digits, as sampling error makes a third meaningless."""
    return f"{percentage:#.2g}".rstrip(".") + "%"
