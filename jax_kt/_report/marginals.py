"""The errors of subsets of a sample, in one column at a time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .columns import CONSTANT_VARIANCE, EmpiricalDistribution, standardise_column

# The errors for a mean, a variance and two kinds of tail probability.
SQUARED_ERROR_COUNT = 4
_QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Far tails, then near tails. There are too many for each to hold a whole number of coreset points.
_TAIL_LEVELS = np.geomspace([0.01, 0.1], [0.1, 0.5], 24, axis=1)


class Subset(NamedTuple):
    indices: Int[np.ndarray, " size"]
    weights: Float[np.ndarray, " size"]
    """They sum to 1."""


class ColumnErrors(NamedTuple):
    """How a subset differs from its sample, in one column or in each of several."""

    mean: Float[Any, "*columns"]
    sd: Float[Any, "*columns"]
    quantile: Float[Any, "*columns"]
    gap: Float[Any, "*columns"]
    """The largest fraction of the sample that lies between two adjacent points of the subset."""
    gap_bounds: Float[np.ndarray, "*columns 2"]
    squared_errors: Float[np.ndarray, "*columns 4"]
    """Mean squared errors for the column, its square, its far tails and its near tails.

    The unit is the error of one independent draw. A constant function has NaN.
    """


class _Expectations(NamedTuple):
    """For a standardised column, its square, and the indicators of its tails."""

    means: Float[np.ndarray, " functions"]
    variances: Float[np.ndarray, " functions"]


def compare_columns(
    columns: Iterable[Float[np.ndarray, " n"]],
    weights: Float[np.ndarray, " n"],
    subsets: list[Subset],
) -> list[ColumnErrors]:
    """The errors of each subset in all the `columns`, which are read once."""
    errors_by_subset = [[] for _ in subsets]
    for values in columns:
        column = _SampleColumn(values, weights)
        for errors, subset in zip(errors_by_subset, subsets, strict=True):
            errors.append(column.compare_subset(subset))
    return [ColumnErrors(*map(np.array, zip(*errors, strict=True))) for errors in errors_by_subset]


def compute_worths(*column_sets: ColumnErrors) -> dict[str, float]:
    """How many independent draws would have the same error, in the worst set of columns."""
    mean_squared_errors = [
        np.ma.masked_invalid(errors.squared_errors).mean(axis=0).filled(0) for errors in column_sets
    ]
    return convert_to_draw_counts(np.max(mean_squared_errors, axis=0))


def convert_to_draw_counts(squared_errors: Float[np.ndarray, " 4"]) -> dict[str, float]:
    """Invert the errors for a mean, a variance and two tails, in units of one draw's error."""
    mean_error, variance_error, *tail_errors = squared_errors.tolist()
    errors = {"means": mean_error, "variances": variance_error, "tails": max(tail_errors)}
    return {family: 1 / error if error else np.inf for family, error in errors.items()}


class _SampleColumn:
    """One column of the whole sample, with the statistics that subsets are compared with."""

    def __init__(self, values: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]):
        self.values = values
        self.standardised_values = standardise_column(values, weights).values
        self.distribution = EmpiricalDistribution(values, weights)
        self.quantiles = self.distribution.compute_quantiles(_QUANTILE_LEVELS)
        self.lower_thresholds = self.distribution.compute_quantiles(_TAIL_LEVELS)
        self.upper_thresholds = self.distribution.compute_quantiles(1 - _TAIL_LEVELS)
        self.expectations = self._compute_expectations(
            self.standardised_values, weights, self.distribution
        )

    def compare_subset(self, subset: Subset) -> ColumnErrors:
        values = self.values[subset.indices]
        distribution = EmpiricalDistribution(values, subset.weights)
        expected = self.expectations
        actual = self._compute_expectations(
            self.standardised_values[subset.indices], subset.weights, distribution
        )
        cdf_errors = distribution.compute_cdf(self.quantiles)
        cdf_errors -= self.distribution.compute_cdf(self.quantiles)
        is_constant = expected.variances[0] <= CONSTANT_VARIANCE

        bounds = np.concatenate([[-np.inf], np.sort(values[subset.weights != 0]), [np.inf]])
        gaps = self.distribution.compute_cdf(bounds[1:], strict=True)
        gaps -= self.distribution.compute_cdf(bounds[:-1])
        gap_index = gaps.argmax()
        return ColumnErrors(
            mean=abs(actual.means[0] - expected.means[0]),
            sd=abs(np.sqrt(actual.variances[0]) - np.sqrt(expected.variances[0])),
            quantile=np.zeros(()) if is_constant else abs(cdf_errors).max(),
            gap=gaps[gap_index],
            gap_bounds=bounds[gap_index : gap_index + 2],
            squared_errors=_compute_squared_errors(actual, expected, len(subset.indices)),
        )

    def _compute_expectations(
        self,
        standardised_values: Float[np.ndarray, " m"],
        weights: Float[np.ndarray, " m"],
        distribution: EmpiricalDistribution,
    ) -> _Expectations:
        squares = standardised_values**2
        second_moment = weights @ squares
        fourth_moment = np.einsum("n,n,n", weights, squares, squares)
        lower_cdf = distribution.compute_cdf(self.lower_thresholds)
        upper_cdf = distribution.compute_cdf(self.upper_thresholds, strict=True)
        probabilities = np.hstack([lower_cdf, upper_cdf]).ravel()
        means = np.array([weights @ standardised_values, second_moment, *probabilities])
        mean_squares = np.array([second_moment, fourth_moment, *probabilities])
        return _Expectations(means, np.maximum(mean_squares - means**2, 0))


def _compute_squared_errors(
    actual: _Expectations, expected: _Expectations, size: int
) -> Float[np.ndarray, " 4"]:
    """`ColumnErrors.squared_errors` for a subset of `size` points."""
    errors = (actual.means - expected.means) ** 2
    sample_variances = np.where(expected.variances > CONSTANT_VARIANCE, expected.variances, np.nan)
    # Points that miss a heavy tail have a small error relative to the sample's variance, but a
    # large one relative to their own. They then count as no more than `size` independent draws.
    floors = np.minimum(errors / np.maximum(actual.variances, CONSTANT_VARIANCE), 1 / size)
    errors = np.maximum(errors / sample_variances, floors)
    tail_errors = [band[~np.isnan(band)] for band in errors[2:].reshape(len(_TAIL_LEVELS), -1)]
    return np.array([*errors[:2], *(band.mean() if len(band) else np.nan for band in tail_errors)])
