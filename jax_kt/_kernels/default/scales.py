"""The scale of each coordinate of a pilot sample, and bandwidths from those scales."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float

from ..._backend.arrays import AnyArray, get_array_namespace
from ..._backend.floats import get_safe_denominator, is_positive
from ..._validation import is_traced
from .marginals import PiecewiseLinear, SortedRows, fit_gap_closing, sort_rows

# The median distance is that between each of this many draws and its next few.
_DISTANCE_ROW_COUNT = 1024
_PARTNER_COUNT = 8


class PilotScales(NamedTuple):
    bandwidth: Float[AnyArray, " d"]
    sorted_rows: SortedRows
    gap_closing: PiecewiseLinear
    """These two are in the pilot's own units."""
    mean: Float[AnyArray, " d"]
    sd: Float[AnyArray, " d"]
    """These two follow `gap_closing`, in bandwidths. A constant coordinate has an sd of 1."""


def transpose_pilot(pilot: Float[AnyArray, "m d"]) -> Float[AnyArray, "d m"]:
    """One row for each coordinate: in NumPy if it is concrete, and constant under `grad` if not."""
    return (
        lax.stop_gradient(pilot.T)
        if is_traced(pilot)
        else np.ascontiguousarray(np.asarray(pilot).T)
    )


# Outliers may overflow before they are clipped.
@np.errstate(over="ignore", under="ignore")
def fit_scales(rows: Float[AnyArray, "d m"], max_deviation: Float[AnyArray, " d"]) -> PilotScales:
    """Each bandwidth is the coordinate's sd times the median distance between standardised draws.

    A coordinate that is constant in the pilot gets its `max_deviation` in the whole sample.
    """
    if is_traced(max_deviation):
        max_deviation = lax.stop_gradient(max_deviation)
    xp = get_array_namespace(rows, max_deviation)
    # Differences of values below this bound are finite.
    bound = np.finfo(rows.dtype).max / 4
    rows = xp.asarray(rows).clip(-bound, bound)
    sorted_rows = sort_rows(rows)
    gap_closing = fit_gap_closing(sorted_rows)
    extent = gap_closing.max_values
    varies = is_positive(extent)

    # On [0, 1], squares neither overflow nor vanish.
    closed = gap_closing.evaluate_at(rows) / get_safe_denominator(extent)[:, None]
    sd = xp.where(varies, closed.std(axis=1), 1)
    distance = compute_median_distance((closed / sd[:, None])[:, :_DISTANCE_ROW_COUNT].T)
    bandwidth = xp.where(varies, sd * distance * extent, get_safe_denominator(max_deviation))
    bandwidth = xp.minimum(bandwidth, bound).astype(rows.dtype)
    unit = extent / bandwidth
    return PilotScales(
        bandwidth=bandwidth,
        sorted_rows=sorted_rows,
        gap_closing=gap_closing,
        mean=closed.mean(axis=1) * unit,
        sd=xp.where(varies, sd * unit, 1),
    )


def compute_bandwidths(
    pilot: Float[AnyArray, "m d"], max_deviation: Float[AnyArray, " d"]
) -> Float[Any, " d"]:
    return fit_scales(transpose_pilot(pilot), max_deviation).bandwidth


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def compute_median_distance(points: Float[Any, "m d"]) -> Float[Any, ""]:
    """The median distance between distinct points, or 1 if all are the same."""
    xp = get_array_namespace(points)
    # Many coordinates make the distances nearly equal, so that fewer pairs suffice.
    shifts = np.arange(1, 1 + (_PARTNER_COUNT if points.shape[1] <= 32 else 1))
    partners = (np.arange(len(points))[None] + shifts[:, None]) % len(points)
    differences = abs(points[partners] - points[None])
    # Scaling by the largest difference keeps the squares in range.
    largest = differences.max(axis=2)
    ratios = differences / get_safe_denominator(largest)[..., None]
    distances = largest * xp.sqrt(xp.maximum((ratios * ratios).sum(axis=2), 1))
    distances = xp.sort(distances.ravel())
    positive_count = (distances > 0).sum()
    return xp.where(positive_count > 0, distances[len(distances) - 1 - positive_count // 2], 1)
