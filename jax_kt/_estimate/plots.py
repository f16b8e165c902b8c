"""Plot what the estimates say of each output, beside how well the surrogate predicts it."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int

from .._input.schema import VariableSpec
from .._report.plots import PLAIN_TEXT, create_figure
from .distribution import Distribution
from .layout import Layout, get_variable_name
from .statistics import Estimator

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_VARIABLES = 6
# A longer forecast is drawn through this many of its outputs.
_MAX_BAND_POINTS = 100
_BAND_PROBABILITIES = (0.05, 0.25, 0.5, 0.75, 0.95)
_CURVE_POINTS = 60
_COLOUR = "#1f6fb4"
_REFERENCE_COLOUR = "#2b333c"


def plot_outputs(
    estimator: Estimator, layout: Layout, is_selected: Bool[np.ndarray, " k"]
) -> "Figure":
    """One row of two panels for each variable that has a selected output."""
    variables = [pair for pair in layout.iterate_variables() if is_selected[pair[1]].any()]
    variables = variables[:_MAX_VARIABLES]
    figure = create_figure(9.5, 3.2 * len(variables))
    grid = figure.subplots(len(variables), 2, squeeze=False, width_ratios=[3, 2])
    for (variable, span), (left, right) in zip(variables, grid, strict=True):
        offsets = np.flatnonzero(is_selected[span])
        subset = np.linspace(0, len(offsets) - 1, min(len(offsets), _MAX_BAND_POINTS))
        offsets = offsets[subset.round().astype(int)]
        columns = span.start + offsets
        if len(columns) == 1:
            name = layout.labels[columns[0]]
            _plot_survival(left, estimator, int(columns[0]), name)
        else:
            name = get_variable_name(variable)
            _plot_band(left, estimator, columns, _label_positions(left, layout, variable)[offsets])
            left.set_ylabel(name, **PLAIN_TEXT)
        _plot_validation(right, estimator, columns, name)
    return figure


def _label_positions(axes: "Axes", layout: Layout, variable: VariableSpec) -> np.ndarray:
    """Label the horizontal axis, and return the position of each of the variable's outputs."""
    positions = np.arange(np.prod(variable.shape))
    name = variable.axes[0][0] if variable.axes and len(variable.axes) == 1 else "index"
    for container in layout.containers:
        for coordinate in container.coordinates if variable in container.variables else ():
            if coordinate.name == name and np.asarray(coordinate.values).dtype.kind in "iufM":
                positions = coordinate.values
    axes.set_xlabel(name, **PLAIN_TEXT)
    return positions


def _plot_band(
    axes: "Axes", estimator: Estimator, columns: Int[np.ndarray, " m"], positions: np.ndarray
) -> None:
    units = estimator.model.units

    def find_quantiles(column: int, distribution: Distribution | None) -> list[float]:
        if distribution is None:
            return [estimator.means[column].value] * len(_BAND_PROBABILITIES)
        return list(map(distribution.find_quantile, _BAND_PROBABILITIES))

    quantiles = estimator.map_distributions(find_quantiles, np.isin(range(len(units)), columns))
    bands = np.array(list(quantiles.values())).T * units[columns]
    means = np.array([estimator.means[column].value for column in columns]) * units[columns]
    style = {"color": _COLOUR, "linewidth": 0}
    axes.fill_between(positions, bands[0], bands[4], alpha=0.2, label="5% to 95%", **style)
    axes.fill_between(positions, bands[1], bands[3], alpha=0.4, label="25% to 75%", **style)
    axes.plot(positions, bands[2], color=_COLOUR, label="median")
    axes.plot(positions, means, color=_REFERENCE_COLOUR, linestyle="--", label="mean")
    axes.legend(frameon=False)


def _plot_survival(axes: "Axes", estimator: Estimator, column: int, name: str) -> None:
    model = estimator.model
    is_selected = np.arange(len(model.units)) == column
    values = model.runs.values[:, column] / model.units[column]
    margin = np.ptp(values) / 10 or 0.5
    thresholds = np.linspace(values.min() - margin, values.max() + margin, _CURVE_POINTS)
    all_thresholds = np.broadcast_to(thresholds[:, None], (_CURVE_POINTS, len(model.units)))
    rows = estimator.estimate_probabilities(all_thresholds, is_selected)
    lower, upper = np.array([row[column].compute_interval(0.95, True) for row in rows]).T
    positions = thresholds * model.units[column]
    axes.fill_between(positions, lower, upper, color=_COLOUR, alpha=0.3, lw=0, label="95% interval")
    axes.plot(positions, [row[column].value for row in rows], color=_COLOUR, label="estimate")
    axes.set(yscale="log", ylim=(max(upper.min() / 3, 1e-6), 1.3))
    axes.set_xlabel(name, **PLAIN_TEXT)
    axes.set_ylabel("probability of exceeding")
    axes.legend(frameon=False)


def _plot_validation(
    axes: "Axes", estimator: Estimator, columns: Int[np.ndarray, " m"], name: str
) -> None:
    model = estimator.model
    actual = model.runs.values[:, columns]
    predicted = actual.copy()
    for output in (output for group in model.groups for output in group.outputs):
        if output.column in columns:
            left_out = output.compute_values(output.left_out) * model.units[output.column]
            predicted[:, np.searchsorted(columns, output.column)] = left_out
    axes.scatter(predicted.ravel(), actual.ravel(), s=8, color=_COLOUR, alpha=0.6, linewidths=0)
    centre = float(actual.mean())
    axes.axline((centre, centre), slope=1, color=_REFERENCE_COLOUR, linewidth=0.8)
    axes.set_xlabel("prediction with the run left out")
    axes.set_ylabel(f"actual {name}", **PLAIN_TEXT)
