"""Runs that `suggest_indices` chose in batches, beside as many from `thin` and at random."""

from typing import Any, NamedTuple

import jax
import numpy as np

import jax_kt as kt

from .common.tables import write_table
from .common.timing import time_call
from .simulators import SIMULATORS, Simulator

DRAW_COUNT = 50_000
BATCH_COUNT = 5
STATISTICS = ["probability", "0.99 quantile", "mean"]
SEED_COUNT = 6
MAX_RATIO = 100


class Objective(NamedTuple):
    """A statistic, with its value for all draws and the unit of its errors."""

    arguments: dict[str, Any]
    expected: float
    unit: float

    def compute_estimate(self, result: kt.Estimates) -> kt.Estimate:
        if "exceeds" in self.arguments:
            return result.exceeds(self.arguments["exceeds"])
        if "quantile" in self.arguments:
            return result.quantile(self.arguments["quantile"])
        return result.mean

    def compute_error(self, estimate: kt.Estimate) -> float:
        return (estimate.value - self.expected) / self.unit


class Errors(NamedTuple):
    """Relative to a probability, and otherwise in standard deviations of the output."""

    random: float
    thinned: float
    adaptive: float
    error_bar: float


def measure_errors() -> None:
    rows = {statistic: [] for statistic in STATISTICS}
    for name, simulator in SIMULATORS.items():
        input_count = simulator.draw_inputs(np.random.default_rng(0), 1).shape[1]
        trials = np.array([run_trial(simulator, seed) for seed in range(SEED_COUNT)])
        for statistic, errors in zip(STATISTICS, trials.swapaxes(0, 1), strict=True):
            columns = Errors(*errors.T)
            # A billionth is rounding error.
            covered_count = np.sum(abs(columns.adaptive) <= 1.96 * columns.error_bar + 1e-9)
            rms = Errors(*np.sqrt(np.mean(errors**2, axis=0)))
            rows[statistic].append(
                [
                    name,
                    input_count,
                    simulator.run_count,
                    *(f"{100 * each:.3f}%" for each in rms),
                    f"{covered_count} of {SEED_COUNT}",
                    rms.thinned / max(rms.adaptive, rms.thinned / MAX_RATIO),
                ]
            )
    header = ["simulator", "d", "runs", "random", "`thin`", "adaptive", "its `error`"]
    header += ["covered", "times lower"]
    for statistic in STATISTICS:
        write_table(f"adaptive {statistic}", header, rows[statistic])


def measure_times() -> None:
    simulator = SIMULATORS["wing weight"]
    samples = simulator.draw_inputs(np.random.default_rng(0), 10**6)
    indices = np.arange(200)
    values = simulator.compute_output(samples[indices])
    key = jax.random.key(0)

    def estimate_mean() -> kt.Estimates:
        result = kt.estimate(samples, None, values, indices)
        _ = result.mean
        return result

    fit = time_call(estimate_mean, warm_count=0)
    batch = time_call(lambda: fit.result.suggest_indices(key, 30, exceeds=400.0), warm_count=0)
    header = ["`estimate` and its mean, s", "`suggest_indices`, s"]
    write_table("cost of a batch", header, [[fit.first_seconds, batch.first_seconds]])


def run_trial(simulator: Simulator, seed: int) -> list[Errors]:
    """The errors for each of `STATISTICS`, on one sample."""
    generator = np.random.default_rng(seed)
    samples = simulator.draw_inputs(generator, DRAW_COUNT)
    values = simulator.compute_output(samples)
    run_count = simulator.run_count

    def estimate_at(indices: np.ndarray) -> kt.Estimates:
        return kt.estimate(samples, None, values[indices], indices)

    key = jax.random.key(seed)
    coreset = kt.thin(key, samples, run_count)
    thinned = kt.estimate(samples, coreset, coreset.take(values))
    at_random = estimate_at(generator.choice(DRAW_COUNT, run_count, replace=False))
    first_indices = np.asarray(kt.thin(key, samples, run_count // 4).indices)
    first_result = estimate_at(first_indices)
    batches = np.array_split(np.arange(run_count - len(first_indices)), BATCH_COUNT)

    errors = []
    for objective in list_objectives(values, simulator.failure_threshold):
        indices = first_indices
        result = first_result
        for batch, batch_key in zip(batches, jax.random.split(key, BATCH_COUNT), strict=True):
            suggested = result.suggest_indices(batch_key, len(batch), **objective.arguments)
            indices = np.concatenate([indices, suggested])
            result = estimate_at(indices)
        adaptive = objective.compute_estimate(result)
        errors.append(
            Errors(
                random=objective.compute_error(objective.compute_estimate(at_random)),
                thinned=objective.compute_error(objective.compute_estimate(thinned)),
                adaptive=objective.compute_error(adaptive),
                error_bar=adaptive.error / objective.unit,
            )
        )
    return errors


def list_objectives(values: np.ndarray, failure_threshold: float | None) -> list[Objective]:
    threshold = np.quantile(values, 0.998) if failure_threshold is None else failure_threshold
    probability = np.mean(values > threshold)
    quantile = np.quantile(values, 0.99, method="inverted_cdf")
    return [
        Objective({"exceeds": threshold}, expected=probability, unit=probability),
        Objective({"quantile": 0.99}, expected=quantile, unit=values.std()),
        Objective({}, expected=values.mean(), unit=values.std()),
    ]
