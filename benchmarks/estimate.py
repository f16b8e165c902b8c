"""The accuracy, error bars and cost of `estimate`."""

from collections import defaultdict

import jax
import numpy as np
from scipy.signal import lfilter

import jax_kt as kt

from .common import distributions
from .common.processes import read_memory_megabytes, run_in_new_process
from .common.tables import write_table
from .common.timing import time_call

DRAW_COUNT = 10_000
SMOOTH = ["exp", "tanh", "two directions"]
ROUGH = ["kinked", "noisy", "jump", "heavy-tailed", "0/1"]
STATISTICS = ["mean", "95% quantile", "probability"]
# For each number of runs, the number of seeds and the posteriors with their dimensions.
CASES = {
    30: (12, [("two modes", 2), ("skewed", 10)]),
    200: (4, [("two modes", 2), ("correlated", 10), ("Student t", 10)]),
}
WIDE_POSTERIORS = [("skewed", 30), ("correlated", 100)]
WIDE_SEED_COUNT = 5
HARD_SEED_COUNT = 50
TOTAL_ERROR_SEED_COUNT = 24


def measure_errors() -> None:
    measure_accuracy()
    measure_hard_coverage()
    measure_total_error()


def measure_times() -> None:
    measure_cost()
    rows = [[count, *run_in_new_process(measure_many_outputs, count)] for count in (1000, 10_000)]
    write_table("cost of many outputs", ["outputs", "`estimate` and its means, s", "peak MB"], rows)


def measure_accuracy() -> None:
    error_bar_rows = []
    gain_rows = []
    cases = [(run_count, *case) for run_count, case in CASES.items()]
    cases += [(max(CASES), WIDE_SEED_COUNT, [posterior]) for posterior in WIDE_POSTERIORS]
    for run_count, seed_count, posteriors in cases:
        dimensions = ", ".join(map(str, sorted({dimension for _, dimension in posteriors})))
        # The axes are the posterior, the seed, the kind of error, the statistic and the function.
        trials = np.array([run_trials(*each, run_count, seed_count) for each in posteriors])
        actual, plain, error_bars = np.moveaxis(trials, 2, 0)
        cells = format_error_bars(actual, error_bars)
        error_bar_rows.append([run_count, dimensions, actual[:, :, 0].size, *cells])
        if run_count == max(CASES):
            gains = list_gains(compute_rms(actual), compute_rms(plain))
            gain_rows += [[dimensions, *row] for row in gains]
    write_table("estimate", ["d", "function", *STATISTICS], gain_rows)
    write_table("error bars", ["runs", "d", "trials", *STATISTICS], error_bar_rows)


def format_error_bars(actual: np.ndarray, error_bars: np.ndarray) -> list[str]:
    """For each statistic, the coverage and the ratio of the error bars to the actual errors."""
    cells = []
    for index in range(len(STATISTICS)):
        # The quantile of a 0/1 value is nearly always exact, with no error.
        selection = (..., index, slice(-1 if index == 1 else None))
        coverage = np.mean(abs(actual[selection]) <= 1.96 * error_bars[selection] + 1e-9)
        # An unbounded interval has no length to compare.
        is_bounded = np.isfinite(error_bars[selection])
        bounded_bars = np.where(is_bounded, error_bars[selection], 0)
        ratios = compute_rms(bounded_bars) / compute_rms(is_bounded * actual[selection])
        cells.append(f"{coverage:.2f} ({compute_geometric_mean(ratios):.1f})")
    return cells


def list_gains(actual: np.ndarray, plain: np.ndarray) -> list[list[str | float]]:
    """Both arrays have the axes posterior, statistic and function."""
    smooth = slice(len(SMOOTH))
    gains = {"smooth, against independent draws": 1 / actual[..., smooth]}
    gains["smooth"] = (plain / actual)[..., smooth]
    gains |= {name: (plain / actual)[..., j] for j, name in enumerate(ROUGH, len(SMOOTH))}
    return [
        [name, *map(compute_geometric_mean, each.swapaxes(0, 1))] for name, each in gains.items()
    ]


def measure_hard_coverage() -> None:
    """Each case gives its samples, values and number of runs, and a level for a quantile."""
    outcomes = defaultdict(list)
    for seed in range(HARD_SEED_COUNT):
        generator = np.random.default_rng([4, seed])
        x = generator.normal(size=(DRAW_COUNT, 4))
        wide = x[:1000, :1] + 0.3 * generator.normal(size=(1000, 100))
        cases = {
            "Boolean event of 7%": (x, x.sum(axis=1) > 3, 100, None),
            "event of 0.5%, as floats": (x, 1.0 * (x[:, 0] * x[:, 1] > 3.6), 100, None),
            "convex, 100 correlated inputs": (wide, np.cosh(wide.mean(axis=1) + 1), 50, None),
            "0.999 quantile": (x, np.exp(x[:, 0]) + x[:, 1] ** 2, 100, 0.999),
            "8 runs": (x, np.exp(x[:, 0] / 2) + np.sin(x[:, 1]), 8, None),
            "Pareto noise": (x, x[:, 0] + 3 * generator.pareto(3, DRAW_COUNT), 100, None),
        }
        # Cases with the same sample and number of runs share a coreset.
        coresets = {}
        for name, (samples, values, run_count, level) in cases.items():
            shape = (samples.shape, run_count)
            if shape not in coresets:
                coresets[shape] = kt.thin(jax.random.key(seed), samples, run_count)
            coreset = coresets[shape]
            result = kt.estimate(samples, coreset, coreset.take(values))
            statistic = result.quantile(level) if level else result.mean
            expected = np.quantile(values, level) if level else values.mean()
            lower, upper = statistic.interval()
            is_within_error = abs(statistic.value - expected) <= 1.96 * statistic.error
            outcomes[name].append([lower <= expected <= upper, is_within_error, np.isinf(upper)])
    rows = [[name, *np.mean(each, axis=0)] for name, each in outcomes.items()]
    write_table("hard intervals", ["case", "`interval()`", "1.96 `error`", "unbounded"], rows)


def measure_total_error() -> None:
    """New samples of a standard normal, short enough for their own error to count."""
    exact = compute_functions(np.random.default_rng(0).normal(size=(10**6, 2)), np.eye(2), 0)
    thresholds = choose_thresholds(exact)
    expected = compute_plain_statistics(exact, thresholds)
    outcomes = defaultdict(list)
    for seed in range(TOTAL_ERROR_SEED_COUNT):
        noise = np.random.default_rng([1, seed]).normal(size=(DRAW_COUNT, 2))
        chain = lfilter([(1 - 0.98**2) ** 0.5], [1, -0.98], noise, axis=0, zi=0.98 * noise[-1:])[0]
        proposals = 4 * noise + 6
        importances = np.exp(np.sum(noise**2 - proposals**2, axis=1) / 2)
        samples = {"autocorrelated": (chain, None), "weighted": (proposals, importances)}
        for name, (x, weights) in samples.items():
            coreset = kt.thin(jax.random.key(seed), x, min(CASES), weights=weights)
            values = coreset.take(compute_functions(x, np.eye(2), seed + 1))
            estimates = list_estimates(kt.estimate(x, coreset, values), thresholds)
            ends = np.array([each.interval() for each in estimates])
            outcomes[name].append((ends[:, 0] <= expected) & (expected <= ends[:, 1]))
    rows = [[name, *np.mean(each, axis=(0, 2))] for name, each in outcomes.items()]
    write_table("intervals", ["sample", *STATISTICS], rows)


def measure_cost() -> None:
    x = np.random.default_rng(0).normal(size=(10**6, 10)).astype(np.float32)
    thinning = time_call(lambda: kt.thin(jax.random.key(0), x, 1000), warm_count=2)
    coreset = thinning.result
    values = np.tanh(coreset.take(x) @ x[:10].T / 3 + 0.5)
    estimation = time_call(lambda: kt.estimate(x, coreset, values).mean.value, warm_count=2)
    header = ["`estimate` and the means of 10 outputs, s", "relative to `thin`"]
    row = [estimation.warm_seconds, estimation.warm_seconds / thinning.warm_seconds]
    write_table("cost of estimate", header, [row])


def measure_many_outputs(output_count: int) -> tuple[float, float]:
    x = np.random.default_rng(0).normal(size=(10**6, 10)).astype(np.float32)
    indices = np.arange(1000)
    values = np.sin(x[indices, :1] + x[indices, 1:2] * np.linspace(0, 1, output_count))
    timing = time_call(lambda: kt.estimate(x, None, values, indices).mean.value, warm_count=0)
    return timing.first_seconds, read_memory_megabytes("VmHWM")


def run_trials(name: str, dimension: int, run_count: int, seed_count: int) -> np.ndarray:
    """The actual error, the plain average's and `error`, over that of independent draws."""
    x = distributions.draw_exact_sample(name, DRAW_COUNT, dimension, 1)
    whitened = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[0] * DRAW_COUNT**0.5
    trials = []
    for seed in range(seed_count):
        generator = np.random.default_rng([2, seed])
        directions = np.linalg.qr(generator.normal(size=(dimension, 2)))[0]
        values = compute_functions(whitened, directions, seed)
        thresholds = choose_thresholds(values)
        expected = compute_plain_statistics(values, thresholds)
        independent = [
            compute_plain_statistics(
                values[generator.integers(DRAW_COUNT, size=run_count)], thresholds
            )
            for _ in range(200)
        ]
        unit = np.sqrt(np.mean((independent - expected) ** 2, axis=0)).clip(min=1e-3)
        coreset = kt.thin(jax.random.key(seed), x, run_count)
        estimates = list_estimates(kt.estimate(x, coreset, coreset.take(values)), thresholds)
        actual = np.array([each.value for each in estimates])
        plain = compute_plain_statistics(coreset.take(values), thresholds)
        error_bars = [each.error for each in estimates]
        trials.append([actual - expected, plain - expected, error_bars] / unit)
    return np.array(trials)


def compute_functions(whitened: np.ndarray, directions: np.ndarray, seed: int) -> np.ndarray:
    """A column for each of `SMOOTH` and `ROUGH`."""
    p, q = (whitened @ directions).T
    generator = np.random.default_rng([3, seed])
    smooth = [np.exp(p / 2), np.tanh(p + 0.5), np.sin(p) + np.tanh(q)]
    noisy = np.tanh(p) + 0.3 * generator.normal(size=len(p))
    heavy_tailed = p + generator.standard_t(3, len(p))
    rough = [np.maximum(p, q), noisy, (p > 0.5) + 0.3 * q, heavy_tailed, p + q * q / 2 > 1]
    return np.stack(smooth + rough, axis=1)


def choose_thresholds(values: np.ndarray) -> np.ndarray:
    return np.r_[np.quantile(values[:, :-1], 0.8, axis=0), 0.5]


def compute_plain_statistics(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    quantiles = np.quantile(values, 0.95, axis=0, method="hazen")
    return np.array([values.mean(axis=0), quantiles, np.mean(values > thresholds, axis=0)])


def list_estimates(result: kt.Estimates, thresholds: np.ndarray) -> list[kt.Estimate]:
    return [result.mean, result.quantile(0.95), result.exceeds(thresholds)]


def compute_rms(errors: np.ndarray) -> np.ndarray:
    """Over the seeds. A hundredth of the error of independent draws counts as exact."""
    return np.sqrt(np.mean(errors**2, axis=1)).clip(min=0.01)


def compute_geometric_mean(ratios: np.ndarray) -> float:
    return float(np.exp(np.mean(np.log(ratios))))
