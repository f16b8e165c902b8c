"""The result of `report`, and its table."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from .._debias.whitening import MAX_WHITENED_DIMENSION
from .._input.sample import PreparedSample
from .display import (
    ESTIMATE_NOTE,
    SUMMARY_NOTE,
    TableData,
    TableDisplayMixin,
    format_discrepancy,
    format_draw_count,
)
from .plots import plot_corner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_PLOT_COUNT = 4
_MAX_SHIFT_ROW_COUNT = 10
# Even a normal sample has a few outliers.
_MIN_REPORTED_UNCOVERED = 0.001
# A worth twice as high is an error 1.4 times lower.
_MIN_USEFUL_WORTH_RATIO = 2
# Debiasing imposes at least this many constraints for each coordinate.
_MIN_DRAWS_PER_COORDINATE = 2
# Near the median, one standard deviation spans about this probability.
_PROBABILITY_PER_SD = 0.4


@dataclass(frozen=True, repr=False, eq=False)
class Errors:
    """The errors of a coreset, or of standard thinning. `Report` documents the attributes."""

    mmd: float
    worths: dict[str, float]
    mean: Float[np.ndarray, " d"]
    sd: Float[np.ndarray, " d"]
    quantile: Float[np.ndarray, " d"]
    gap: Float[np.ndarray, " d"]
    _gap_bounds: Float[np.ndarray, "d 2"]
    _points: PreparedSample

    @property
    def worth(self) -> float:
        """The minimum of `worths`."""
        return min(self.worths.values())


@dataclass(frozen=True, repr=False, eq=False)
class Report(Errors, TableDisplayMixin):
    """The result of `report`. It prints as a table, and renders as one in notebooks.

    The errors are relative to the sample, after any debiasing by scores.

    Attributes:
        mmd: The maximum mean discrepancy under the coreset's kernel.
        worths: For each of "means", "variances" and "tails", the number of independent draws from
            the sample that would have the same mean squared error. `worth` is their minimum.
        mean: For each coordinate, the error in its mean, in standard deviations of the sample.
        sd: For each coordinate, the error in its standard deviation, in the same unit.
        quantile: For each coordinate, the largest error in the cumulative probability at the
            sample's 5%, 25%, 50%, 75% and 95% quantiles.
        gap: For each coordinate, the largest fraction of the sample that lies in an interval with
            no selected point.
        standard: The attributes above for standard thinning to the same size.
        names: The name of each coordinate.
        estimated: Whether the MMDs were measured against a summary of the sample, as they are for
            long samples. They are then slightly too high.
        effective_sizes: The effective sample size of the whole sample, from its weights, repeated
            rows and autocorrelation, with the keys of `worths`. No coreset is worth more than this
            for the posterior.
        divergences: The number of divergent transitions, or `None` if the container does not
            record them.
        uncovered: The fraction of the sample that lies far from every selected point.
        ksd: With `scores=`, the coreset's kernel Stein discrepancy; otherwise `None`.
        mean_shift: With `scores=`, the change that debiasing made to each mean, in standard
            deviations of the input; otherwise `None`.
        sd_ratio: With `scores=`, the factor by which debiasing changed each standard deviation;
            otherwise `None`.
    """

    standard: Errors
    names: list[str]
    estimated: bool
    effective_sizes: dict[str, float]
    divergences: int | None
    uncovered: float
    _uncovered_example: str
    _sample: PreparedSample
    ksd: float | None = None
    mean_shift: Float[np.ndarray, " d"] | None = None
    sd_ratio: Float[np.ndarray, " d"] | None = None
    _input_effective_sizes: dict[str, float] | None = None

    @property
    def effective_size(self) -> float:
        """The minimum of `effective_sizes`."""
        return min(self.effective_sizes.values())

    def plot(self, names: Sequence[str] | None = None) -> "Figure":
        """Plot the coreset and standard thinning over the sample, in marginals and in pairs.

        Args:
            names: The coordinates to plot, from `self.names`; by default the four with the largest
                errors.

        Returns:
            The Matplotlib figure.
        """
        if names is None:
            errors = np.max([self.mean, self.sd, self.quantile / _PROBABILITY_PER_SD], axis=0)
            descending_indices = np.argsort(-errors, kind="stable")
            column_indices = sorted(descending_indices[:_DEFAULT_PLOT_COUNT].tolist())
        else:
            names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
            if not names or not set(names) <= set(self.names):
                raise ValueError(f"names must be some of {self.names}, got {names}.")
            column_indices = [self.names.index(name) for name in names]
        return plot_corner(
            sample=self._sample,
            coreset=self._points,
            standard=self.standard._points,
            column_indices=column_indices,
            sample_label="reweighted sample" if self._is_debiased else "sample",
        )

    @property
    def _is_debiased(self) -> bool:
        return self.mean_shift is not None

    def _build_table(self) -> TableData:
        is_weighted = self._sample.weights is not None and not self._is_debiased
        title = (
            f"Coreset of {self._points.table.draws:,} of {self._sample.table.draws:,} "
            f"{'weighted draws' if is_weighted else 'draws'}, d = {len(self.names):,}"
        )
        rows = [
            ["", "coreset", "standard thinning", "whole sample"],
            *self._build_worth_rows(),
            *self._build_error_rows(),
            *self._build_shift_rows(),
        ]
        return TableData(title, rows, self._build_notes())

    def _build_worth_rows(self) -> list[list[str]]:
        rows = [["Worth, in independent draws"]]
        for family, effective_size in self.effective_sizes.items():
            # The squared errors of thinning and of sampling add.
            worths = [
                1 / (1 / errors.worths[family] + 1 / effective_size)
                for errors in (self, self.standard)
            ]
            label = "tail probabilities" if family == "tails" else family
            rows.append([f"  for {label}", *map(format_draw_count, [*worths, effective_size])])
        return rows

    def _build_error_rows(self) -> list[list[str]]:
        coreset_cells = self._format_errors(self)
        standard_cells = self._format_errors(self.standard)
        rows = [
            ["Against the reweighted sample" if self._is_debiased else "Against the sample alone"]
        ]
        rows += [
            [f"  {label}", cell, standard_cells[label]] for label, cell in coreset_cells.items()
        ]
        if self.ksd is not None:
            ksd = format_discrepancy(self.ksd, is_estimated=False)
            rows.append(["KSD to the scores' density", ksd])
        return rows

    def _format_errors(self, errors: Errors) -> dict[str, str]:
        exceeds_sample = errors.worth > self.effective_size
        worth = "over the sample's own" if exceeds_sample else format_draw_count(errors.worth)
        return {
            "least worth": worth,
            "MMD": format_discrepancy(errors.mmd, is_estimated=self.estimated),
            "worst mean, in sds": self._format_largest_error(errors.mean),
            "worst sd, in sds": self._format_largest_error(errors.sd),
            "worst quantile, in probability": self._format_largest_error(errors.quantile),
            "fullest range with no point": self._format_largest_gap(errors),
        }

    def _format_largest_error(self, errors: Float[np.ndarray, " d"]) -> str:
        return f"{errors.max():.3f}  {self.names[errors.argmax()]}" if errors.any() else "0"

    def _format_largest_gap(self, errors: Errors) -> str:
        if not errors.gap.any():
            return "none"
        index = errors.gap.argmax()
        low, high = errors._gap_bounds[index]
        lower_bound = f"{low:.5g} < " if low > -np.inf else ""
        upper_bound = f" < {high:.5g}" if high < np.inf else ""
        return f"{errors.gap[index]:.1%}  {lower_bound}{self.names[index]}{upper_bound}"

    def _build_shift_rows(self) -> list[list[str]]:
        if self.mean_shift is None or self.sd_ratio is None:
            return []
        changes = np.maximum(abs(self.mean_shift), abs(self.sd_ratio - 1))
        rows = [["The scores moved", "the mean by", "the sd by a factor of"]]
        for index in np.argsort(-changes, kind="stable")[:_MAX_SHIFT_ROW_COUNT]:
            shift = f"{self.mean_shift[index]:+.3f} sd"
            rows.append([f"  {self.names[index]}", shift, f"{self.sd_ratio[index]:.3f}"])
        omitted_count = len(changes) - _MAX_SHIFT_ROW_COUNT
        if omitted_count > 0:
            rows.append([f"  {omitted_count:,} more, by less", "`mean_shift`", "`sd_ratio`"])
        return rows

    def _build_notes(self) -> list[str]:
        notes = [
            "The first three rows include the sample's own Monte Carlo error. The last column is "
            "its effective size, from weights, repeated draws and autocorrelation. No coreset can "
            f"be worth more than that. {ESTIMATE_NOTE}"
        ]
        if self.estimated:
            notes[0] += f" {SUMMARY_NOTE}"
        worth, standard_worth = (
            statistics.geometric_mean(errors.worths.values()) for errors in (self, self.standard)
        )
        if worth < _MIN_USEFUL_WORTH_RATIO * standard_worth:
            notes.append(
                "This coreset is barely better than standard thinning. That is usual "
                "where coordinates far outnumber points. Thin on the predictions that you need, "
                "pass them as focus=, or list fewer variables=."
            )
        if self.divergences:
            notes.append(
                f"The sampler diverged at {self.divergences:,} of the draws. The sample itself "
                "may be biased, which no figure here shows and thinning does not repair."
            )
        if self.uncovered >= _MIN_REPORTED_UNCOVERED:
            notes.append(
                f"About {self.uncovered:.1%} of the sample lies far from every chosen point, as "
                f"does {self._uncovered_example}. The coreset says nothing of what happens there."
            )
        if self._input_effective_sizes is not None:
            notes.append(self._build_score_note(self._input_effective_sizes))
            notes += self._build_partial_debiasing_notes()
        return notes

    def _build_partial_debiasing_notes(self) -> list[str]:
        dimension = len(self.names)
        notes = []
        effective_size = self.effective_sizes["means"]
        if effective_size < _MIN_DRAWS_PER_COORDINATE * dimension:
            notes.append(
                f"The sample may be only partly debiased: {format_draw_count(effective_size)} "
                f"effective draws are too few for {dimension:,} coordinates. Run the chain for "
                "longer."
            )
        if dimension > MAX_WHITENED_DIMENSION:
            notes.append(
                f"Above {MAX_WHITENED_DIMENSION} coordinates, debiasing ignores correlations, so "
                "bias can remain in the wide directions of a strongly correlated posterior."
            )
        return notes

    def _build_score_note(self, input_sizes: dict[str, float]) -> str:
        max_random_shift = 2 / input_sizes["means"] ** 0.5
        return (
            f"The sample had {format_draw_count(min(input_sizes.values()))} effective draws, and "
            f"{format_draw_count(self.effective_size)} remain once the scores reweight it. Chance "
            f"would move a converged chain's mean by up to about {max_random_shift:.2g} sd. "
            "If your chain has converged, a larger shift, or an sd that changes as much, "
            "suggests wrong scores: those of other coordinates, such as log tau's for tau, or of "
            "another density. The coreset is then wrong too, and neither worth nor KSD shows it, "
            "as both trust the scores. Small shifts do not prove the scores right."
        )
