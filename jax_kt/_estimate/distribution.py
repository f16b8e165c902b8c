"""One output's distribution over the sample, from which probabilities and quantiles both follow.

A draw that was run has its known value. Any other draw has the surrogate's prediction, plus a
residual like those of the runs with similar predictions.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import brentq

from .calibration import Calibration
from .cuts import CutCalibrator
from .intervals import REFERENCE_LEVEL, UNSEEN_RUN_COUNT, Interval, Probability, Quantile
from .levels import Levels, find_levels
from .model import Model, Output, OutputGroup, count_nodes
from .nodes import Nodes, sample_by_density, select_nodes
from .residuals import ResidualTable, compute_heavy_tail, tabulate_residuals
from .surrogate import Surrogate

# The kernel evaluations with which a group's draws are screened for its tails.
_EVALUATION_BUDGET = 2**28
# The most predictions that all outputs together keep for those draws.
_PREDICTION_BUDGET = 2**24
# All outputs together keep about this many nodes, within these limits for each.
_TOTAL_NODE_COUNT = 2**19
_NODE_LIMITS = (1024, 16384)
_PROBE_COUNT = 256
# The weights of the terms of a probability's error, which simulations set. With few runs on one
# side of the threshold the surrogate extrapolates, and its own account of its error is too low.
_VARIANCE_FACTOR = 0.75
_UNSEEN_FACTOR = 0.25
_EXTRAPOLATION_FACTOR = 6
# The search for a quantile ends beyond 2 to this power times the runs' latent range.
_MAX_DOUBLINGS = 12


class Context(NamedTuple):
    """What a probability's error depends on, and what changes only slowly with the threshold.

    Attributes:
        correlation: The mean posterior correlation of two draws near the threshold.
        squared_correlation: The mean of its square.
        inflation: The factor by which autocorrelation raises the sample's own variance.
    """

    correlation: float
    squared_correlation: float
    inflation: float


@dataclass(frozen=True)
class Distribution:
    """One output's latent predictions at some nodes.

    Attributes:
        means: With the calibration's biases added.
        sds: Multiplied by the calibration's amplitudes.
        screened: All draws at which the surrogate's mean was evaluated.
    """

    model: Model
    surrogate: Surrogate
    output: Output
    calibration: Calibration
    table: ResidualTable
    levels: Levels
    nodes: Nodes
    bins: Int[np.ndarray, " nodes"]
    means: Float[np.ndarray, " nodes"]
    sds: Float[np.ndarray, " nodes"]
    screened: Nodes
    screened_means: Float[np.ndarray, " screened"]

    def compute_scores(self, threshold: float) -> Float[np.ndarray, " nodes"]:
        """The standardised residual that each node needs to exceed `threshold`."""
        return ((self.levels.find_cut(threshold) - self.means) / self.sds).clip(-1e6, 1e6)

    def estimate_probability(self, threshold: float) -> Probability:
        """Of a value strictly above `threshold`."""
        return self._compute_probability(threshold, self._compute_context(threshold))

    def estimate_quantile(self, p: float) -> Quantile:
        value = self.find_quantile(p)
        context = self._compute_context(value)
        compute_probability = cache(lambda threshold: self._compute_probability(threshold, context))

        # Definitions of a sample's quantile differ by one draw, so the interval spans that too.
        draw_weight = self.nodes.squared_weights.sum() / max(self.nodes.weights.sum(), 1e-300)
        step = min(draw_weight, p / 2, (1 - p) / 2)

        def find_end(side: int, is_total: bool) -> float:
            def compute_end(threshold: float) -> float:
                probability = compute_probability(threshold)
                return probability.compute_interval(REFERENCE_LEVEL, is_total)[side]

            return self._invert_survival(compute_end, 1 - p + (-step if side else step))

        limits = self._find_limits(value, p)
        intervals = []
        for is_total in (False, True):
            lower = min(find_end(0, is_total), limits.lower)
            upper = max(find_end(1, is_total), limits.upper)
            limits = Interval(lower, upper)
            intervals.append(Interval(*np.clip(limits, *self.levels.support)))
        return Quantile(value, intervals[0], intervals[1], self.output.transform)

    def find_quantile(self, p: float) -> float:
        return self._invert_survival(self._compute_survival, 1 - p)

    def _compute_survival(self, threshold: float) -> float:
        probabilities = self.table.interpolate_tail(
            self.bins, self.compute_scores(threshold)
        ).probabilities
        known = self.model.runs.weights @ (self.output.values > threshold)
        return float(known + self.nodes.weights @ probabilities)

    def _compute_probability(self, threshold: float, context: Context) -> Probability:
        runs = self.model.runs
        nodes = self.nodes
        scores = self.compute_scores(threshold)
        probabilities, densities = self.table.interpolate_tail(self.bins, scores)
        is_above = self.output.values > threshold
        known = runs.weights @ is_above
        predicted = nodes.weights @ probabilities
        remaining = nodes.weights.sum()
        inverse_counts = 1 / (self.calibration.effective_counts[self.bins] + 1)

        # The first two terms of the Hermite expansion: a shared shift, and a shared spread.
        shift_sensitivities = nodes.weights * densities
        spread_sensitivity = shift_sensitivities @ scores
        spread_variance = (
            shift_sensitivities @ inverse_counts / (shift_sensitivities.sum() + 1e-300)
        )
        posterior_variance = context.correlation * shift_sensitivities.sum() ** 2
        posterior_variance += (
            (context.squared_correlation + spread_variance) / 2 * spread_sensitivity**2
        )
        residual_variance = self.table.compute_variance(self.bins, scores, nodes.weights)
        draw_variance = nodes.squared_weights @ (probabilities * (1 - probabilities))
        minority_count = min(np.count_nonzero(is_above), np.count_nonzero(~is_above))
        extrapolation_factor = _EXTRAPOLATION_FACTOR / (1 + minority_count)
        variance = (_VARIANCE_FACTOR + extrapolation_factor) * (
            posterior_variance + residual_variance
        )
        # A tail that almost no run reached rests on the output's shape beyond the runs' values.
        tail_error = self.output.extrapolation_error * min(predicted, remaining - predicted)
        variance = max(variance, tail_error**2 * np.exp(-minority_count))
        variance += draw_variance + nodes.compute_sampling_variance(probabilities)

        unseen_count = (_UNSEEN_FACTOR + extrapolation_factor) * UNSEEN_RUN_COUNT
        unseen_weights = unseen_count * nodes.weights * inverse_counts
        excesses = compute_heavy_tail(scores) - probabilities
        unseen_above = unseen_weights @ excesses.clip(min=0)
        unseen_below = unseen_weights @ (-excesses).clip(min=0)
        cut = self.levels.find_cut(threshold)
        variance = max(variance, self.levels.correction.get_min_variance(cut))
        # Bounds are inferred from the runs, and so may be wrong.
        if np.isinf(cut):
            unseen_above = unseen_below = UNSEEN_RUN_COUNT * remaining / len(is_above)
        elif bound_cut := self.levels.find_bound_cut(threshold):
            variance = max(variance, bound_cut.variance)
            unseen_above = max(unseen_above, bound_cut.step)
            unseen_below = max(unseen_below, bound_cut.step)

        value = known + predicted
        sample_variance = draw_variance + nodes.squared_weights @ (probabilities - value) ** 2
        sample_variance += runs.squared_weights @ (is_above - value) ** 2
        squared_weight = nodes.squared_weights.sum() + runs.squared_weights.sum()
        return Probability(
            known=float(known),
            predicted=float(predicted),
            remaining=remaining,
            variance=variance,
            unseen_above=float(unseen_above),
            unseen_below=float(unseen_below),
            sample_variance=context.inflation * sample_variance,
            sample_step=context.inflation * squared_weight,
        )

    def _compute_context(self, threshold: float) -> Context:
        population = self.model.population
        if not len(self.nodes.indices):
            return Context(0.0, 0.0, population.typical_inflation)
        scores = self.compute_scores(threshold)
        probabilities, densities = self.table.interpolate_tail(self.bins, scores)
        tails = compute_heavy_tail(abs(scores))
        weights = self.nodes.weights * (densities + 1e-3 * tails + 1e-30)
        probes = sample_by_density(weights, weights, _PROBE_COUNT, np.random.default_rng(0))
        embedding = self.surrogate.embed_rows(
            population.read_rows(self.nodes.indices[probes.indices])
        )
        sds = self.surrogate.compute_sds(embedding)
        correlations = self.surrogate.compute_covariance(embedding, embedding) / np.outer(sds, sds)
        np.fill_diagonal(correlations, 0)
        probe_weights = probes.weights / probes.weights.sum()
        return Context(
            correlation=max(probe_weights @ correlations @ probe_weights, 0),
            squared_correlation=probe_weights @ correlations**2 @ probe_weights,
            inflation=self._compute_inflation(probabilities),
        )

    def _compute_inflation(self, probabilities: Float[np.ndarray, " nodes"]) -> float:
        """As far as the surrogate explains the event, the event's own; otherwise the typical."""
        population = self.model.population
        if len(self.screened.indices) < np.count_nonzero(self.model.runs.remaining_weights):
            return population.typical_inflation
        weights = self.nodes.weights / self.nodes.weights.sum()
        mean = weights @ probabilities
        explained = min(weights @ (probabilities - mean) ** 2 / max(mean * (1 - mean), 1e-300), 1)
        order = np.argsort(self.means)
        totals = np.cumsum(weights[order])
        cut = self.means[order[min(np.searchsorted(totals, 1 - mean), len(order) - 1)]]
        series = np.zeros((1, len(population.weights)))
        series[0, self.screened.indices] = (self.screened_means > cut) - mean
        inflation = population.compute_inflation(series)
        return explained * inflation + (1 - explained) * population.typical_inflation

    def _find_limits(self, value: float, p: float) -> Interval:
        """The shortest interval for a quantile. It is unbounded on the side of a tail that rests
        mostly on residuals larger than any run had."""
        sign = 1 if p > 0.5 else -1
        scores = self.compute_scores(value)
        probabilities = self.table.interpolate_tail(self.bins, scores).probabilities
        tail_weights = self.nodes.weights * (probabilities if sign > 0 else 1 - probabilities)
        calibration = self.calibration
        amplitudes = calibration.amplitudes[calibration.find_bins(self.output.left_out)]
        largest_score = np.max(sign * calibration.residuals / amplitudes)
        if tail_weights @ (sign * scores > largest_score) < min(p, 1 - p) / 2:
            return Interval(value, value)
        return Interval(value, np.inf) if sign > 0 else Interval(-np.inf, value)

    def _invert_survival(self, compute_survival: Callable[[float], float], target: float) -> float:
        """The least threshold at which a decreasing function is at most `target`."""
        transform = self.output.transform
        levels = self.levels.values
        target += 1e-12

        def compute_excess(latent: float) -> float:
            return compute_survival(float(transform.compute_values(np.array(latent)))) - target

        index = bisect.bisect_left(
            levels, True, key=lambda level: compute_survival(level) <= target
        )
        # The function steps down at each run's value.
        if index < len(levels) and compute_survival(np.nextafter(levels[index], -np.inf)) > target:
            return levels[index]
        latent_levels = transform.compute_latent(levels)
        steps = np.ptp(latent_levels) * 2.0 ** np.arange(-2, _MAX_DOUBLINGS)
        lower = latent_levels[index - 1] if index > 0 else None
        upper = latent_levels[index] if index < len(levels) else None
        if lower is None:
            lower = next((z for z in latent_levels[0] - steps if compute_excess(z) > 0), -np.inf)
        if upper is None:
            upper = next((z for z in latent_levels[-1] + steps if compute_excess(z) <= 0), np.inf)
        if np.isinf(lower) or np.isinf(upper):
            return lower if np.isinf(lower) else upper
        # The transform's rounding can move an end across a step.
        margin = 1e-9 * (upper - lower)
        if compute_excess(upper - margin) > 0:
            root = upper
        elif compute_excess(lower + margin) <= 0:
            root = lower + margin
        else:
            root = cast(
                float, brentq(compute_excess, lower + margin, upper - margin, xtol=1e3 * margin)
            )
            root = min(root + 2e3 * margin, upper)
        return self.levels.round_value(float(transform.compute_values(np.array(root))))


def select_screened_nodes(model: Model) -> Nodes:
    """The draws at which every surrogate's mean is evaluated: all of them, if affordable."""
    count = count_nodes(model, _EVALUATION_BUDGET, _PREDICTION_BUDGET)
    return select_nodes(model.runs.remaining_weights, count)


def iterate_distributions(
    model: Model, group: OutputGroup, screened: Nodes, is_selected: Bool[np.ndarray, " k"]
) -> Iterator[Distribution]:
    """Those of the group's outputs that are selected."""
    population = model.population
    surrogate = group.surrogate
    output_count = len(model.units)
    rows = population.read_rows(screened.indices)
    node_count = int(np.clip(_TOTAL_NODE_COUNT // output_count, *_NODE_LIMITS))
    # Draws far from the centre are where a failure region that no run has found would be.
    radii = surrogate.compute_radii(rows)
    # Each draw's sd is computed when the first output needs it.
    unit_sds = np.full(len(rows), np.nan)
    for output, screened_means in group.iterate_predictions(rows):
        if not is_selected[output.column]:
            continue
        subset = select_nodes(screened.weights, node_count, [screened_means, radii])
        missing = subset.indices[np.isnan(unit_sds[subset.indices])]
        unit_sds[missing] = surrogate.predict_sds(rows[missing])
        calibration = output.calibrate_errors()
        means = screened_means[subset.indices]
        calibrated = calibration.calibrate_predictions(means, unit_sds[subset.indices])
        table = tabulate_residuals(calibration)
        calibrator = CutCalibrator(
            table=table,
            at_runs=calibration.calibrate_predictions(output.left_out, output.left_out_sds),
            at_nodes=calibrated,
            node_weights=subset.weights,
            coreset_weights=model.runs.quadrature_weights,
            dimension=population.dimension,
        )
        yield Distribution(
            model=model,
            surrogate=surrogate,
            output=output,
            calibration=calibration,
            table=table,
            levels=find_levels(model, output, calibrator),
            nodes=screened.take_subset(subset),
            bins=calibrated.bins,
            means=calibrated.means,
            sds=calibrated.sds,
            screened=screened,
            screened_means=screened_means,
        )
