"""What the methods of `Estimates` return."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from .._report.display import TableData, TableDisplayMixin
from .intervals import REFERENCE_LEVEL, Statistic, compute_standard_error
from .layout import Axis, Layout

MAX_ROWS_SHOWN = 20
_MIN_RELIABLE_R_SQUARED = 0.9


class Estimate(TableDisplayMixin):
    """One statistic of each output. Every field is structured like one row of the values.

    For several quantiles or thresholds, the fields have a leading axis.

    Attributes:
        value: The estimate.
        error: Its standard error, against running the function on every draw. It is infinite
            where the runs cannot bound the answer.
        total_error: The same with the sample's own Monte Carlo error added, and so against
            the distribution that the sample was drawn from.
    """

    def __init__(
        self,
        title: str,
        statistics: list[list[Statistic]],
        units: Float[np.ndarray, " k"],
        layout: Layout,
        axis: Axis | None = None,
    ):
        self._title = title
        self._statistics = statistics
        self._units = units
        self._layout = layout
        self._axis = axis
        self._values = self._tabulate_numbers(lambda each: each.value)
        self._errors = self._tabulate_numbers(lambda each: compute_standard_error(each, False))
        self._total_errors = self._tabulate_numbers(lambda each: compute_standard_error(each, True))
        self.value = self._build_tree(self._values)
        self.error = self._build_tree(self._errors)
        self.total_error = self._build_tree(self._total_errors)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of a confidence interval that includes the total error.

        It is longer on the side to which the error is skewed. An end that the runs cannot bound
        is infinite.
        """
        if np.ndim(level) or not 0 < float(level) < 1:
            raise ValueError(f"level must be one number strictly between 0 and 1, got {level!r}.")
        lower, upper = self._compute_ends(float(level))
        return self._build_tree(lower), self._build_tree(upper)

    def _tabulate_numbers(self, compute_number: Any) -> Float[np.ndarray, "rows k"]:
        return np.array([list(map(compute_number, row)) for row in self._statistics]) * self._units

    def _compute_ends(self, level: float) -> Float[np.ndarray, "2 rows k"]:
        ends = [[each.compute_interval(level, True) for each in row] for row in self._statistics]
        return np.moveaxis(np.array(ends), -1, 0) * self._units

    def _build_tree(self, numbers: Float[np.ndarray, "rows k"]) -> PyTree:
        return self._layout.build_tree(numbers[0] if self._axis is None else numbers, self._axis)

    def _build_table(self) -> TableData:
        lower, upper = self._compute_ends(REFERENCE_LEVEL)
        labels = self._layout.labels
        rows = [["", "value", "error", "total error", "95% interval"]]
        for column, row in list(np.ndindex(self._values.T.shape))[:MAX_ROWS_SHOWN]:
            index = (row, column)
            label = labels[column]
            if self._axis is not None:
                label += f", {self._axis.name} {self._axis.labels[row]:g}"
            total_error = float(self._total_errors[index])
            ends = [_format_value(float(end[index]), total_error) for end in (lower, upper)]
            errors = [f"{self._errors[index]:.2g}", f"{total_error:.2g}"]
            value = _format_value(float(self._values[index]), total_error)
            rows.append([label, value, *errors, " to ".join(ends)])
        notes = [
            "The error is against running every draw. The total error and the interval add "
            "the sample's own Monte Carlo error."
        ]
        if not np.isfinite(self._total_errors).all():
            notes.append("An infinite end means that the runs do not bound the answer.")
        if (hidden_count := self._values.size - MAX_ROWS_SHOWN) > 0:
            notes.append(f"{hidden_count:,} more outputs are not shown.")
        return TableData(self._title, rows, notes)


class Prediction(NamedTuple):
    """The outputs at some draws. Both fields are structured like the values, a row for each draw.

    Attributes:
        value: The surrogate's expected value, or the known value at a draw that was run.
        error: The standard error, noise included. It is 0 at a draw that was run.
    """

    value: PyTree
    error: PyTree


class Sensitivity(TableDisplayMixin):
    """First-order indices: the fraction of each output's variance that one variable explains.

    `sensitivity[name]` is the row of one variable.

    Attributes:
        variables: The name of each input. Each coordinate of a vector is one.
        value: The indices, structured like the values, with a row for each of `variables`.
    """

    def __init__(
        self,
        variables: list[str],
        indices: Float[np.ndarray, "inputs k"],
        r_squared: Float[np.ndarray, " k"],
        layout: Layout,
    ):
        self._r_squared = r_squared
        self._indices = indices
        self._layout = layout
        self.variables = variables
        self.value = layout.build_tree(indices, Axis("variable", variables))

    def __getitem__(self, variable: str) -> PyTree:
        if variable not in self.variables:
            raise KeyError(f"variable={variable!r} is not among {self.variables[:30]}.")
        return self._layout.build_tree(self._indices[self.variables.index(variable)])

    def _build_table(self) -> TableData:
        max_columns = 6
        indices = self._indices[:, :max_columns]
        rows = [["", *self._layout.labels[:max_columns]]]
        for row in np.argsort(-indices.max(axis=1), kind="stable")[:MAX_ROWS_SHOWN]:
            rows.append([self.variables[row], *(f"{index:.3f}" for index in indices[row])])
        notes = [
            "Each is the fraction of the output's variance that the variable explains alone. "
            "Correlated variables each get the part that they share."
        ]
        if (r_squared := np.nanmin(self._r_squared, initial=1)) < _MIN_RELIABLE_R_SQUARED:
            label = self._layout.labels[np.nanargmin(self._r_squared)]
            notes.append(
                f"The surrogate's R² is only {r_squared:.2f} for {label}. Unless the rest of the "
                "variance is noise, these indices are too small, and more runs would raise them."
            )
        if len(indices) > MAX_ROWS_SHOWN or self._indices.shape[1] > max_columns:
            notes.append(
                f"There are {len(indices):,} variables and {self._indices.shape[1]:,} outputs."
            )
        return TableData("First-order sensitivity indices", rows, notes)


def _format_value(value: float, error: float) -> str:
    """With the digits that two digits of `error` reach."""
    if not (value and error and np.isfinite([value, error]).all()):
        return f"{value:.6g}" if np.isfinite(error) else f"{value:.3g}"
    digits = np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2
    return f"{value:#.{int(np.clip(digits, 2, 15))}g}".rstrip(".")
