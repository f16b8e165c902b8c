"""The figures of a report and of an error curve."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._input.sample import PreparedSample
from .axis_layout import apply_axis_layout, plan_axis
from .columns import (
    EmpiricalDistribution,
    get_normalised_weights,
    read_column,
    sample_independent_indices,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CORESET_COLOUR = "#c8401e"
_NEGATIVE_COLOUR = "#1f6fb4"
_SAMPLE_COLOUR = "#b4bdc6"
_STANDARD_COLOUR = "#2b333c"
_BACKGROUND_POINT_COUNT = 8000
# A name such as "price in $ per $" is not a formula.
PLAIN_TEXT: Any = {"parse_math": False, "usetex": False}


class _PlottedPoints(NamedTuple):
    columns: list[Float[np.ndarray, " n"]]
    weights: Float[np.ndarray, " n"]

    @staticmethod
    def from_sample(sample: PreparedSample, column_indices: list[int]) -> "_PlottedPoints":
        columns = [read_column(sample.table, index) for index in column_indices]
        return _PlottedPoints(columns, get_normalised_weights(sample))

    def compute_histogram(self, index: int, edges: np.ndarray) -> np.ndarray:
        heights, _ = np.histogram(self.columns[index], edges, weights=self.weights)
        return heights


class _CornerData(NamedTuple):
    sample: _PlottedPoints
    coreset: _PlottedPoints
    standard: _PlottedPoints
    background_indices: Int[np.ndarray, " m"]
    sample_label: str


def create_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install the `plot` extra.") from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def plot_corner(
    *,
    sample: PreparedSample,
    coreset: PreparedSample,
    standard: PreparedSample,
    column_indices: list[int],
    sample_label: str,
) -> "Figure":
    """Marginals on the diagonal and pairs below it."""
    data = _CornerData(
        sample=_PlottedPoints.from_sample(sample, column_indices),
        coreset=_PlottedPoints.from_sample(coreset, column_indices),
        standard=_PlottedPoints.from_sample(standard, column_indices),
        background_indices=sample_independent_indices(sample, _BACKGROUND_POINT_COUNT),
        sample_label=sample_label,
    )
    bin_count = int(np.clip(1.5 * np.sqrt(coreset.table.draws), 5, 50))
    layouts = [
        plan_axis(EmpiricalDistribution(values, data.sample.weights), coreset_values, bin_count)
        for values, coreset_values in zip(data.sample.columns, data.coreset.columns, strict=True)
    ]
    count = len(column_indices)
    width = max(2.1 * count, 5.2)
    figure = create_figure(width, width + 0.3)
    grid = figure.subplots(count, count, sharex="col", squeeze=False, gridspec_kw={"wspace": 0.08})
    labels = sample.table.labels
    for row, column_index in enumerate(column_indices):
        _draw_marginal(grid[row, row], data, row, layouts[row].edges)
        grid[-1, row].set_xlabel(labels[column_index], **PLAIN_TEXT)
        if row > 0:
            grid[row, 0].set_ylabel(labels[column_index], **PLAIN_TEXT)
        for column in range(row):
            _draw_pair(grid[row, column], data, x_index=column, y_index=row)
            apply_axis_layout(grid[row, column], "y", layouts[row])
            grid[row, column].tick_params(labelleft=column == 0)
            grid[column, row].remove()
    for axes, layout in zip(grid[-1], layouts, strict=True):
        apply_axis_layout(axes, "x", layout)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)

    handles, _ = grid[0, 0].get_legend_handles_labels()
    if (data.coreset.weights < 0).any():
        handles.append(grid[0, 0].scatter([], [], color=_NEGATIVE_COLOUR, label="negative weight"))
    legend_columns = 2 if count < 4 else 4
    figure.legend(handles=handles, loc="outside upper right", ncols=legend_columns, frameon=False)
    return figure


def _draw_marginal(axes: "Axes", data: _CornerData, index: int, edges: np.ndarray) -> None:
    series: list[tuple[_PlottedPoints, str, dict[str, Any]]] = [
        (data.sample, data.sample_label, {"color": _SAMPLE_COLOUR, "fill": True}),
        (data.standard, "standard thinning", {"color": _STANDARD_COLOUR, "linestyle": ":"}),
        (data.coreset, "coreset", {"color": _CORESET_COLOUR, "linewidth": 1.5}),
    ]
    for points, label, style in series:
        axes.stairs(points.compute_histogram(index, edges), edges, label=label, **style)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _draw_pair(axes: "Axes", data: _CornerData, *, x_index: int, y_index: int) -> None:
    weights = data.coreset.weights
    marker_area = np.clip(1200 / len(weights), 1.5, 14)
    axes.scatter(
        data.sample.columns[x_index][data.background_indices],
        data.sample.columns[y_index][data.background_indices],
        s=4,
        c=_SAMPLE_COLOUR,
        alpha=0.4,
        linewidths=0,
        rasterized=True,
    )
    axes.scatter(
        data.standard.columns[x_index],
        data.standard.columns[y_index],
        s=marker_area,
        c=_STANDARD_COLOUR,
        marker="x",
        linewidths=0.5,
    )
    axes.scatter(
        data.coreset.columns[x_index],
        data.coreset.columns[y_index],
        s=marker_area * np.abs(weights) / np.abs(weights).mean(),
        c=np.where(weights < 0, _NEGATIVE_COLOUR, _CORESET_COLOUR),
        linewidths=0,
        clip_on=False,
    )


def plot_curves(
    sizes: Int[np.ndarray, " sizes"], curves: dict[str, Float[np.ndarray, " sizes"]], y_label: str
) -> "Figure":
    """`curves` are the errors of the coreset, standard thinning and independent draws, by label."""
    figure = create_figure(5.5, 4)
    axes = figure.subplots()
    styles = [("o-", _CORESET_COLOUR), ("s-", _STANDARD_COLOUR), ("--", _SAMPLE_COLOUR)]
    for (label, errors), (line_style, colour) in zip(curves.items(), styles, strict=True):
        axes.plot(
            sizes, np.where(errors > 0, errors, np.nan), line_style, color=colour, label=label
        )
    axes.set(xscale="log", yscale="log", xlabel="Points kept", ylabel=y_label)
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
