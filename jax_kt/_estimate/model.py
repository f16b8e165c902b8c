"""Fit surrogates to all outputs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._backend.threads import limit_blas_threads
from .calibration import Calibration, fit_calibration
from .population import Population, Runs, assign_copies
from .surrogate import Surrogate, Validation, fit_surrogate
from .threads import open_thread_pool
from .transforms import Transform, list_transforms
from .tuning import tune_model

# With more outputs than this, adjacent outputs share a kernel.
_MAX_KERNELS = 16
# Tuning takes cubic time, so it sees this many runs for each column, within these limits.
_TUNED_RUNS_PER_COLUMN = 10
_MIN_TUNED_RUNS = 256
_MAX_TUNED_RUNS = 512
# With this many times more runs than tuning sees, the surrogate is far more accurate than tuning
# finds it. A kernel whose error is this fraction of the output's sd is then good enough.
_MIN_UNTUNED_RATIO = 4
_TUNING_TOLERANCE = 0.02
# The part of an answer that lies beyond the runs' values has this relative error. It has less if
# the leave-one-out error is below `_ACCURATE_ERROR` of the output's sd.
_EXTRAPOLATION_ERROR = 0.5
_ACCURATE_ERROR = 0.025
# Residuals of the fit that are below this fraction of the leave-one-out residuals are not noise.
_MAX_NOISE_FRACTION = 0.1
# The number of predictions that are held at a time.
_MAX_PREDICTIONS = 2**22
# The limits on the number of draws that a budget allows, and on the values in their rows.
_NODE_LIMITS = (2**14, 2**20)
_MAX_ROW_VALUES = 2**24


class Output(NamedTuple):
    """One output at the runs. Its values are divided by its entry in `Model.units`."""

    column: int
    values: Float[np.ndarray, " m"]
    transform: Transform
    latent: Float[np.ndarray, " m"]
    fitted: Float[np.ndarray, " m"]
    left_out: Float[np.ndarray, " m"]
    left_out_sds: Float[np.ndarray, " m"]
    amplitude: float

    @property
    def unexplained_fraction(self) -> float:
        """The mean squared leave-one-out residual, over the variance of the latent values."""
        return float(np.mean((self.latent - self.left_out) ** 2) / self.latent.var())

    @property
    def extrapolation_error(self) -> float:
        """The relative error of what the surrogate predicts beyond the runs' values."""
        return _EXTRAPOLATION_ERROR * min(self.unexplained_fraction**0.5 / _ACCURATE_ERROR, 1)

    @property
    def is_interpolated(self) -> bool:
        """Whether the surrogate finds no noise, so that equal draws have equal values."""
        noise = np.linalg.norm(self.latent - self.fitted)
        return bool(noise < _MAX_NOISE_FRACTION * np.linalg.norm(self.latent - self.left_out))

    def calibrate_errors(self) -> Calibration:
        return fit_calibration(self.latent, self.left_out, self.left_out_sds, self.amplitude)

    def compute_values(self, latent: np.ndarray, range_multiple: float = 1) -> np.ndarray:
        """Undo the transform, up to `range_multiple` latent ranges beyond the runs."""
        if self.transform.is_linear:
            return latent
        margin = range_multiple * np.ptp(self.latent)
        latent = latent.clip(self.latent.min() - margin, self.latent.max() + margin)
        return self.transform.compute_values(latent)


class OutputGroup(NamedTuple):
    """Outputs that share a kernel and a noise variance."""

    surrogate: Surrogate
    outputs: list[Output]

    def iterate_predictions(
        self, rows: Float[np.ndarray, "n d"]
    ) -> Iterator[tuple[Output, Float[np.ndarray, " n"]]]:
        """Each output, with its latent means at `rows`."""
        step = max(_MAX_PREDICTIONS // max(len(rows), 1), 1)
        for start in range(0, len(self.outputs), step):
            block = slice(start, start + step)
            means = np.ascontiguousarray(self.surrogate.predict_means(rows, block).T)
            yield from zip(self.outputs[block], means, strict=True)


class Model(NamedTuple):
    """Everything that the statistics are computed from.

    Attributes:
        units: A power of two for each output. Dividing by it keeps ties, and squares finite.
        is_event: Whether each output is 0 or 1 in every run.
        groups: The outputs that are not constant.
    """

    population: Population
    runs: Runs
    units: Float[np.ndarray, " k"]
    is_event: Bool[np.ndarray, " k"]
    groups: list[OutputGroup]


def fit_model(population: Population, runs: Runs) -> Model:
    values = runs.values
    units = np.ldexp(1.0, np.frexp(abs(values).max(axis=0))[1] - 1)
    is_event = ((values == 0) | (values == 1)).all(axis=0)
    units[is_event] = 1
    varying_columns = np.flatnonzero((values != values[:1]).any(axis=0))
    column_groups = [part for part in np.array_split(varying_columns, _MAX_KERNELS) if len(part)]
    with limit_blas_threads():
        all_coordinates = population.all_coordinates
    tuned = slice(_count_tuned_runs(*runs.rows.shape, kernel_count=len(column_groups)))
    tolerance = _TUNING_TOLERANCE if len(values) > _MIN_UNTUNED_RATIO * tuned.stop else 0.0

    def fit_groups(columns: Int[np.ndarray, " k"]) -> list[OutputGroup]:
        scaled = values[:, columns] / units[columns]
        all_transforms = list(map(list_transforms, scaled.T, units[columns]))
        model = tune_model(
            runs.rows[tuned], scaled[tuned], all_coordinates, all_transforms, tolerance
        )
        groups = []
        for noise_variance in np.unique(model.noise_variances):
            members = np.flatnonzero(model.noise_variances == noise_variance)
            transforms = [model.transforms[member] for member in members]
            latent = np.stack(
                [model.transforms[j].compute_latent(scaled[:, j]) for j in members], 1
            )
            kernel = model.kernel._replace(noise_variance=noise_variance)
            surrogate, validation = fit_surrogate(model.coordinates, kernel, runs.rows, latent)
            outputs = _list_outputs(
                columns[members], scaled[:, members], transforms, latent, validation
            )
            groups.append(OutputGroup(surrogate, outputs))
        return groups

    with open_thread_pool() as executor:
        # Every total error needs this pass over the sample, which overlaps well with tuning.
        inflation = executor.submit(lambda: population.typical_inflation)
        groups = [group for part in executor.map(fit_groups, column_groups) for group in part]
        inflation.result()
    if groups and all(output.is_interpolated for group in groups for output in group.outputs):
        runs = assign_copies(population, runs)
    return Model(population, runs, units, is_event, groups)


def count_nodes(model: Model, evaluation_budget: int, prediction_budget: int) -> int:
    """How many draws the budgets for kernel evaluations and for predicted values cover."""
    count = min(evaluation_budget // len(model.runs.indices), prediction_budget // len(model.units))
    count = int(np.clip(count, *_NODE_LIMITS))
    return min(count, max(_MAX_ROW_VALUES // model.population.dimension, 4096))


def _count_tuned_runs(run_count: int, dimension: int, kernel_count: int) -> int:
    minimum = _MIN_TUNED_RUNS
    if run_count > _MAX_TUNED_RUNS:
        # With so many runs the hyperparameters matter less, so all kernels share one budget.
        minimum = int(_MIN_TUNED_RUNS / max(kernel_count, 1) ** (1 / 3))
    return int(np.clip(_TUNED_RUNS_PER_COLUMN * dimension, minimum, _MAX_TUNED_RUNS))


def _list_outputs(
    columns: Int[np.ndarray, " k"],
    values: Float[np.ndarray, "m k"],
    transforms: list[Transform],
    latent: Float[np.ndarray, "m k"],
    validation: Validation,
) -> list[Output]:
    return [
        Output(
            column=int(column),
            values=values[:, index],
            transform=transforms[index],
            latent=latent[:, index],
            fitted=validation.fitted[:, index],
            left_out=validation.left_out[:, index],
            left_out_sds=validation.left_out_sds,
            amplitude=validation.amplitudes[index],
        )
        for index, column in enumerate(columns)
    ]
