"""`estimate`, and the result that answers questions about all draws."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._backend.threads import limit_blas_threads
from .._coreset import Coreset
from .._report.display import TableData, TableDisplayMixin
from .._validation import check_integer, check_key
from .answers import MAX_ROWS_SHOWN, Estimate, Prediction, Sensitivity
from .design import Request, suggest_for_means, suggest_for_thresholds
from .distribution import Distribution
from .inputs import RunData, read_indices, read_run_data
from .intervals import Statistic
from .layout import Axis
from .model import fit_model
from .plots import plot_outputs
from .population import collect_runs
from .predictions import compute_first_order_indices, iterate_output_predictions
from .statistics import Estimator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# `predict_values` reads this many draws at a time.
_PREDICTION_BLOCK_SIZE = 2**16


def estimate(
    samples: PyTree,
    coreset: Coreset | None,
    values: PyTree,
    indices: Int[ArrayLike, " runs"] | None = None,
    *,
    weights: Any = None,
    scores: PyTree | None = None,
    variables: Sequence[str] | None = None,
    sample_ndim: int | None = None,
) -> "Estimates":
    """What running a function on every draw would give, from its values at a few of them.

    It fits a surrogate to the values, and predicts the other draws with it. It works in NumPy
    on the host, so not under `jit`, `vmap` or `grad`.

    Args:
        samples: What was passed to `thin`. Its variables are matched by name.
        coreset: What `thin` returned. It may be None if `indices` is given.
        values: An array, pytree, frame or xarray object with one row for each run. Rows that
            carry the labels of the sample's rows are matched by label, and others by position.
        indices: The draw that each row belongs to, counted as in `coreset.indices`, which is
            the default. They may be any draws in any order, so batches can be pooled and failed
            runs left out. Failures that depend on the value bias any estimate.
        weights: Those of the samples; by default the ones that `thin` was given.
        scores: Those of the samples. A coreset that `thin` made with scores does not need them.
        variables: As for `thin`, if `coreset` is None.
        sample_ndim: As for `thin`, if `coreset` is None.
    """
    data = read_run_data(
        samples,
        coreset,
        values,
        indices,
        weights=weights,
        scores=scores,
        variables=variables,
        sample_ndim=sample_ndim,
    )
    result = Estimates(data)
    # A loaded result is fitted on first use. A new one is fitted here, so that errors arise here.
    _ = result._estimator
    return result


class Estimates(TableDisplayMixin):
    """What `estimate` returns. It prints as the table of means, with the surrogate's accuracy."""

    def __init__(self, data: RunData):
        self._data = data

    @cached_property
    def mean(self) -> Estimate:
        """The mean of each output."""
        with limit_blas_threads():
            return self._build_estimate("Mean", [self._estimator.means], self._units)

    @cached_property
    def sd(self) -> Estimate:
        """The standard deviation of each output."""
        return self._build_estimate("Standard deviation", [self._estimator.sds], self._units)

    @property
    def r_squared(self) -> PyTree:
        """The fraction of the runs' variance that the surrogate predicts for runs left out."""
        return self._data.layout.build_tree(self._r_squared)

    def quantile(self, p: float | Sequence[float]) -> Estimate:
        """The value that each output stays at or below with probability `p`.

        A sequence of probabilities gives the result a leading axis.
        """
        probabilities = _read_probabilities(p, "p")
        statistics = self._estimator.estimate_quantiles(probabilities)
        if np.ndim(p):
            axis = Axis("quantile", probabilities)
            return self._build_estimate("Quantiles", statistics, self._units, axis)
        return self._build_estimate(
            f"{100 * probabilities[0]:g}% quantile", statistics, self._units
        )

    def exceeds(self, threshold: PyTree) -> Estimate:
        """The probability that each output is strictly above `threshold`.

        That is one number, or is structured like one row of the values. A sequence of those
        gives the result a leading axis, unless the sequence itself has the shape of one row.
        """
        layout = self._data.layout
        is_selected = layout.select_outputs(None)
        thresholds = layout.read_thresholds(threshold, "threshold", is_selected)
        rows = np.atleast_2d(thresholds)
        by_row = self._estimator.estimate_probabilities(self._scale_thresholds(rows), is_selected)
        statistics = [list(row.values()) for row in by_row]
        is_common = (rows == rows[:, :1]).all()
        name = f"{rows[0, 0]:g}" if is_common and len(rows) == 1 else "the thresholds"
        axis = Axis("threshold", rows[:, 0] if is_common else range(len(rows)))
        return self._build_estimate(
            f"Probability of exceeding {name}",
            statistics,
            np.ones_like(self._units),
            axis if thresholds.ndim > 1 else None,
        )

    def suggest_indices(
        self,
        key: PRNGKeyArray,
        count: int,
        *,
        exceeds: PyTree | None = None,
        quantile: float | Sequence[float] | None = None,
        output: str | int | Sequence[str | int] | None = None,
        exclude: ArrayLike | Sequence[int] | None = None,
    ) -> Int[np.ndarray, " count"]:
        """The draws to run next, most useful first. By default they improve the means.

        Pass their values to `estimate` together with all earlier ones. The result depends only
        on the arguments and on the runs so far.

        Args:
            key: A JAX PRNG key.
            count: How many draws to suggest. None has been run, has weight zero, or repeats
                another.
            exceeds: Improve the probabilities of `exceeds` with this threshold.
            quantile: Improve these quantiles.
            output: The names or column numbers of the outputs that count; by default all.
            exclude: The indices of failed or pending runs. Neither they nor their repeats are
                suggested, and the suggestions avoid their neighbourhoods.
        """
        check_key(key)
        layout = self._data.layout
        is_selected = layout.select_outputs(output)
        draw_count = len(self._data.population.weights)
        request = Request(
            model=self._estimator.model,
            generator=np.random.default_rng(np.asarray(jax.random.key_data(key))),
            batch_size=check_integer(count, "count", 1),
            excluded=np.unique(
                read_indices(() if exclude is None else exclude, "exclude", draw_count)
            ),
        )
        if exceeds is None and quantile is None:
            with limit_blas_threads():
                return suggest_for_means(request, is_selected)

        probabilities = [] if quantile is None else _read_probabilities(quantile, "quantile")
        thresholds = np.zeros((0, len(is_selected)))
        if exceeds is not None:
            thresholds = np.atleast_2d(layout.read_thresholds(exceeds, "exceeds", is_selected))
        thresholds = self._scale_thresholds(thresholds)

        def list_thresholds(distribution: Distribution) -> list[float]:
            quantiles = map(distribution.find_quantile, probabilities)
            return [*thresholds[:, distribution.output.column], *quantiles]

        group_indices = range(len(request.model.groups))
        with limit_blas_threads():
            distributions = self._estimator.iterate_distributions(is_selected, group_indices)
            return suggest_for_thresholds(request, distributions, list_thresholds)

    def predict_values(self, indices: ArrayLike | Sequence[int] | None = None) -> Prediction:
        """The outputs at the draws with these `indices`; by default at all draws."""
        draw_count = len(self._data.population.weights)
        if indices is None:
            indices = np.arange(draw_count)
        indices = read_indices(indices, "indices", draw_count)
        model = self._estimator.model
        values = np.tile(self._data.values[0], (len(indices), 1))
        errors = np.zeros_like(values)
        with limit_blas_threads():
            for start in range(0, len(indices), _PREDICTION_BLOCK_SIZE):
                block = slice(start, start + _PREDICTION_BLOCK_SIZE)
                for each in iterate_output_predictions(model, self._data, indices[block]):
                    values[block, each.column] = each.means * model.units[each.column]
                    errors[block, each.column] = each.errors * model.units[each.column]
        axis = Axis("draw", indices)
        layout = self._data.layout
        return Prediction(layout.build_tree(values, axis), layout.build_tree(errors, axis))

    def compute_sensitivity(self) -> Sensitivity:
        """The first-order index of each variable, for each output."""
        with limit_blas_threads():
            indices = compute_first_order_indices(self._estimator.model, self._data)
        return Sensitivity(
            list(self._data.population.labels), indices, self._r_squared, self._data.layout
        )

    def plot(self, output: str | int | Sequence[str | int] | None = None) -> "Figure":
        """Each variable's forecast band or distribution, beside its left-out predictions.

        Args:
            output: As for `suggest_indices`. The first six variables are shown.
        """
        layout = self._data.layout
        return plot_outputs(self._estimator, layout, layout.select_outputs(output))

    @cached_property
    def _estimator(self) -> Estimator:
        data = self._data
        runs = collect_runs(data.population, data.indices, data.values, data.coreset_weights)
        return Estimator(fit_model(data.population, runs))

    @cached_property
    def _r_squared(self) -> Float[np.ndarray, " k"]:
        r_squared = np.full(len(self._units), np.nan)
        for group in self._estimator.model.groups:
            for output in group.outputs:
                errors = output.values - output.compute_values(output.left_out)
                r_squared[output.column] = max(1 - np.mean(errors**2) / output.values.var(), 0)
        return r_squared

    @property
    def _units(self) -> Float[np.ndarray, " k"]:
        return self._estimator.model.units

    @property
    def _stored_data(self) -> RunData:
        """The data in the form that `save` writes and `load` assigns."""
        population = self._data.population
        return self._data._replace(
            population=replace(population, matrix=population.matrix[:]),
            layout=self._data.layout.convert_objects_to_text(),
        )

    @_stored_data.setter
    def _stored_data(self, data: RunData) -> None:
        self._data = data

    def _scale_thresholds(
        self, thresholds: Float[np.ndarray, "rows k"]
    ) -> Float[np.ndarray, "rows k"]:
        # A threshold that overflows is beyond every value.
        with np.errstate(over="ignore"):
            return thresholds / self._units

    def _build_estimate(
        self,
        name: str,
        statistics: list[list[Statistic]],
        units: Float[np.ndarray, " k"],
        axis: Axis | None = None,
    ) -> Estimate:
        title = f"{name}, from {len(self._data.indices):,} runs"
        return Estimate(title, statistics, units, self._data.layout, axis)

    def _build_table(self) -> TableData:
        title, rows, notes = self.mean._build_table()
        cells = ["surrogate R²", *map(_format_r_squared, self._r_squared[:MAX_ROWS_SHOWN])]
        note = (
            "R² is the fraction of the runs' variance that the surrogate predicts for runs left "
            "out. Near 0, the estimates are no better than the runs' own averages."
        )
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        return TableData(title, rows, [*notes, note])


def _read_probabilities(probabilities: Any, name: str) -> list[float]:
    array = np.atleast_1d(np.asarray(probabilities, float))
    if array.ndim > 1 or not array.size or not ((array > 0) & (array < 1)).all():
        raise ValueError(
            f"{name} must be a number strictly between 0 and 1, or a sequence of those, "
            f"got {probabilities!r}."
        )
    return array.tolist()


def _format_r_squared(r_squared: float) -> str:
    if np.isnan(r_squared):
        return "constant"
    if r_squared > 0.9999:
        return "> 0.9999"
    return f"{r_squared:.{4 if r_squared > 0.99 else 2}f}"
