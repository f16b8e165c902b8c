"""Each statistic for all outputs, whether those are continuous, events or constant."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float

from .distribution import Distribution, iterate_distributions, select_screened_nodes
from .intervals import (
    REFERENCE_LEVEL,
    UNSEEN_RUN_COUNT,
    EventVariance,
    Exact,
    Interval,
    Probability,
    Quantile,
    StandardDeviation,
    Statistic,
)
from .model import Model
from .moments import Integrand, estimate_expectation, iterate_integrands
from .nodes import Nodes
from .quadrature import Quadrature, build_quadratures
from .threads import map_in_threads
from .transforms import Identity

# With more outputs than this, their distributions are not kept between queries.
_MAX_CACHED_OUTPUTS = 64

Result = TypeVar("Result")


class Estimator:
    """Computes statistics of the outputs divided by `model.units`, and caches what they share."""

    def __init__(self, model: Model):
        self.model = model
        self._distributions: dict[int, Distribution] = {}

    @cached_property
    def means(self) -> list[Statistic]:
        model = self.model
        means = self._map_integrands(lambda each: estimate_expectation(each, lambda values: values))
        thresholds = np.full((1, len(model.units)), 0.5)
        means |= self.estimate_probabilities(thresholds, model.is_event)[0]
        return [means.get(j) or Exact(self._get_first_value(j)) for j in range(len(model.units))]

    @cached_property
    def sds(self) -> list[Statistic]:
        means = self.means

        def estimate_variance(integrand: Integrand) -> Statistic:
            mean = means[integrand.output.column].value
            return estimate_expectation(integrand, lambda values: (values - mean) ** 2)

        variances = self._map_integrands(estimate_variance)
        variances |= {j: EventVariance(means[j]) for j in np.flatnonzero(self.model.is_event)}
        return [StandardDeviation(variances.get(j, Exact(0.0))) for j in range(len(means))]

    def estimate_probabilities(
        self, thresholds: Float[np.ndarray, "rows k"], is_selected: Bool[np.ndarray, " k"]
    ) -> list[dict[int, Statistic]]:
        """For each row of `thresholds`, the selected outputs' probabilities of exceeding it."""

        def estimate_column(column: int, distribution: Distribution | None) -> list[Statistic]:
            probabilities = []
            for threshold in thresholds[:, column]:
                is_outside_event = self.model.is_event[column] and not 0 <= threshold < 1
                if np.isinf(threshold) or is_outside_event:
                    probabilities.append(Exact(float(threshold < 0)))
                elif distribution is None:
                    is_above = self._get_first_value(column) > threshold
                    probabilities.append(self._estimate_unseen_probability(is_above))
                else:
                    probabilities.append(distribution.estimate_probability(threshold))
            return probabilities

        columns = self.map_distributions(estimate_column, is_selected)
        return [{j: columns[j][row] for j in columns} for row in range(len(thresholds))]

    def estimate_quantiles(self, probabilities: Sequence[float]) -> list[list[Statistic]]:
        def estimate_column(column: int, distribution: Distribution | None) -> list[Statistic]:
            if distribution is None:
                return [self._estimate_constant_quantile(column, p) for p in probabilities]
            return [distribution.estimate_quantile(p) for p in probabilities]

        columns = self.map_distributions(estimate_column, np.ones(len(self.model.units), bool))
        return [[columns[j][row] for j in sorted(columns)] for row in range(len(probabilities))]

    def map_distributions(
        self,
        function: Callable[[int, Distribution | None], Result],
        is_selected: Bool[np.ndarray, " k"],
    ) -> dict[int, Result]:
        """Call `function` for each selected output. A constant output has no distribution."""

        def map_group(index: int) -> dict[int, Result]:
            distributions = self.iterate_distributions(is_selected, [index])
            return {
                each.output.column: function(each.output.column, each) for each in distributions
            }

        parts = map_in_threads(map_group, range(len(self.model.groups)))
        results = {column: result for part in parts for column, result in part.items()}
        selected = np.flatnonzero(is_selected).tolist()
        return {j: results[j] if j in results else function(j, None) for j in selected}

    def iterate_distributions(
        self, is_selected: Bool[np.ndarray, " k"], group_indices: Sequence[int]
    ) -> Iterator[Distribution]:
        """Those of the selected outputs in some of the model's groups."""
        for index in group_indices:
            group = self.model.groups[index]
            if not any(is_selected[output.column] for output in group.outputs):
                continue
            if len(is_selected) > _MAX_CACHED_OUTPUTS:
                yield from iterate_distributions(self.model, group, self._screened, is_selected)
                continue
            columns = [output.column for output in group.outputs]
            if columns[-1] not in self._distributions:
                all_outputs = np.ones_like(is_selected)
                for each in iterate_distributions(self.model, group, self._screened, all_outputs):
                    self._distributions[each.output.column] = each
            yield from (self._distributions[column] for column in columns if is_selected[column])

    @cached_property
    def _screened(self) -> Nodes:
        return select_screened_nodes(self.model)

    @cached_property
    def _quadratures(self) -> list[Quadrature]:
        return build_quadratures(self.model)

    def _map_integrands(self, function: Callable[[Integrand], Statistic]) -> dict[int, Statistic]:
        """Call `function` for each output that is neither constant nor an event."""
        model = self.model
        if all(model.is_event[output.column] for group in model.groups for output in group.outputs):
            return {}
        quadratures = self._quadratures

        def map_group(index: int) -> dict[int, Statistic]:
            return {
                integrand.output.column: function(integrand)
                for integrand in iterate_integrands(model, model.groups[index], quadratures[index])
                if not model.is_event[integrand.output.column]
            }

        parts = map_in_threads(map_group, range(len(model.groups)))
        return {column: result for part in parts for column, result in part.items()}

    def _get_first_value(self, column: int) -> float:
        return self.model.runs.values[0, column] / self.model.units[column]

    def _estimate_unseen_probability(self, is_above: bool) -> Probability:
        """For an event that occurred in every run, or in none."""
        runs = self.model.runs
        remaining = runs.remaining_weights.sum()
        # Runs with equal inputs were merged, and so do not count twice.
        unseen = UNSEEN_RUN_COUNT * remaining / len(runs.indices)
        return Probability(
            known=is_above * (1 - remaining),
            predicted=is_above * remaining,
            remaining=remaining,
            variance=0.0,
            unseen_above=unseen,
            unseen_below=unseen,
            sample_variance=0.0,
            sample_step=np.sum(self.model.population.weights**2),
        )

    def _estimate_constant_quantile(self, column: int, p: float) -> Quantile:
        """An end is unbounded if values on that side could be frequent enough to go unseen."""
        value = self._get_first_value(column)
        support = Interval(0.0, 1.0) if self.model.is_event[column] else Interval(-np.inf, np.inf)
        unseen = self._estimate_unseen_probability(is_above=False)
        intervals = []
        for is_total in (False, True):
            limit = unseen.compute_interval(REFERENCE_LEVEL, is_total).upper
            lower = support.lower if limit >= p else value
            intervals.append(Interval(lower, support.upper if limit > 1 - p else value))
        return Quantile(value, intervals[0], intervals[1], Identity())
