"""The bins and the scale of one coordinate in a plot."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from .columns import EmpiricalDistribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The outer levels exclude a few outliers, which would otherwise put all other draws in one bin.
_QUANTILE_LEVELS = np.array([0.001, 0.25, 0.5, 0.75, 0.999])
# A range of more interquartile ranges than this gets a nonlinear scale. A normal's is 4.6.
_HEAVY_TAIL_RATIO = 12


class ArcsinhScale(NamedTuple):
    centre: float
    width: float

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.centre) / self.width)

    def invert_values(self, values: np.ndarray) -> np.ndarray:
        return self.centre + self.width * np.sinh(values)

    def build_grid(self, low: float, high: float, count: int) -> Float[np.ndarray, " count"]:
        start, stop = self.transform_values(np.array([low, high]))
        inner_values = self.invert_values(np.linspace(start, stop, count)[1:-1])
        return np.array([low, *inner_values, high])


class AxisLayout(NamedTuple):
    edges: Float[np.ndarray, " edges"]
    """Those of bins that have equal widths on the scale."""
    scale: Literal["linear", "log"] | ArcsinhScale


def plan_axis(
    distribution: EmpiricalDistribution, coreset_values: Float[np.ndarray, " size"], bin_count: int
) -> AxisLayout:
    """Cover the coreset and nearly all of the sample's `distribution`.

    The bins end at draws, because values beyond the last draw may be impossible.
    """
    low, lower_quartile, median, upper_quartile, high = distribution.compute_quantiles(
        _QUANTILE_LEVELS
    )
    low = min(low, coreset_values.min())
    high = max(high, coreset_values.max())
    interquartile_range = upper_quartile - lower_quartile
    if low == high:
        # The middle bin has almost no width, so a constant is drawn as a line.
        return AxisLayout(low + np.array([-1, 0, 1e-9, 1]) * (abs(low) or 1), "linear")
    if not 0 < _HEAVY_TAIL_RATIO * interquartile_range < high - low:
        return AxisLayout(np.linspace(low, high, bin_count + 1), "linear")
    if low > 0:
        max_log_range = _HEAVY_TAIL_RATIO * np.log(upper_quartile / lower_quartile)
        if np.log(10) < np.log(high / low) < max_log_range:
            return AxisLayout(np.geomspace(low, high, bin_count + 1), "log")
    scale = ArcsinhScale(median, interquartile_range)
    return AxisLayout(scale.build_grid(low, high, bin_count + 1), scale)


def apply_axis_layout(axes: "Axes", axis_name: Literal["x", "y"], layout: AxisLayout) -> None:
    axis = getattr(axes, f"{axis_name}axis")
    set_scale = getattr(axes, f"set_{axis_name}scale")
    edges, scale = layout
    if isinstance(scale, ArcsinhScale):
        set_scale("function", functions=(scale.transform_values, scale.invert_values))
        grid = scale.build_grid(edges[0], edges[-1], 7)
        # Each tick is rounded to one digit of its distance from the next grid value.
        digit_counts = -np.floor(np.log10(np.diff(grid)[1::2])).astype(int)
        # Adding 0.0 turns -0.0 into 0.0.
        ticks = [tick + 0.0 for tick in map(round, grid[1::2], digit_counts)]
        axis.set_ticks(ticks, [f"{tick:.10g}" for tick in ticks])
    else:
        set_scale(scale)
        axis.get_major_locator().set_params(**{"numticks" if scale == "log" else "nbins": 4})
    axis.set_ticks([], minor=True)
    axes.set(**{f"{axis_name}lim": edges[[0, -1]]})
