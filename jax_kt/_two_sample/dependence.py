"""Detect and measure the dependence between the successive draws of one sample."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from .._backend.arrays import AnyArray, ceil_div, get_array_namespace
from .._backend.floats import get_safe_denominator
from .._input.table import select_pilot_rows
from .._statistics.autocorrelation import estimate_significant_time

# The draws are summed into this many batches. Longer batches reveal faint, slow drifts.
_FINE_BATCH_COUNT = 2048
_COARSE_BATCH_COUNT = 256
# In standard errors, the correlation within batches that counts as dependence.
_WITHIN_BATCH_THRESHOLD = 3
# Ranks are relative to 8 quantiles of this many draws.
_RANK_PILOT_SIZE = 128
_RANK_STEP = 16
# The time axis is identified from this many entries of each leading axis.
_AXIS_PROBE_LENGTH = 64


class Dependence(NamedTuple):
    is_detected: Bool[Any, "*samples"]
    time: Float[Any, "*samples"]
    """The autocorrelation time of the slowest coordinate, or 0 if no lag is significant."""
    lag_one_correlation: Float[Any, "*samples"]
    """The mean over the coordinates, significant or not, and at least 0."""


def concatenate_chains(sample: Shaped[AnyArray, "*draws d"]) -> Shaped[AnyArray, "n d"]:
    """One row for each draw, chain by chain. The time axis is the one with the smaller steps."""
    xp = get_array_namespace(sample)
    rows = sample.reshape(-1, sample.shape[-1])
    if sample.ndim == 2 or 1 in sample.shape[:2]:
        return rows
    probe = sample[:_AXIS_PROBE_LENGTH, :_AXIS_PROBE_LENGTH]
    ranks = _compute_ranks(probe.reshape(-1, rows.shape[1])).reshape(*probe.shape[:2], -1)
    first_axis_step = xp.abs(xp.diff(ranks, axis=0)).mean()
    second_axis_step = xp.abs(xp.diff(ranks, axis=1)).mean()
    transposed_rows = sample.swapaxes(0, 1).reshape(rows.shape)
    return xp.where(first_axis_step < second_axis_step, transposed_rows, rows)


def measure_dependence(sample: Shaped[AnyArray, "n d"]) -> Dependence:
    xp = get_array_namespace(sample)
    ranks = _compute_ranks(sample)
    ranks -= ranks.mean(axis=0, keepdims=True)
    draw_count, column_count = ranks.shape
    squared_norms = (ranks**2).sum(axis=1)
    batch_sizes = {
        ceil_div(draw_count, _FINE_BATCH_COUNT),
        max(ceil_div(draw_count, _COARSE_BATCH_COUNT), 2),
    }
    is_detected = xp.asarray(False)
    time = xp.zeros((), ranks.dtype)
    for batch_size in sorted(batch_sizes):
        batches = ranks[: draw_count // batch_size * batch_size]
        batches = batches.reshape(-1, batch_size, column_count)
        # NumPy's `einsum` is several times faster than its `sum` along a short inner axis.
        sums = xp.einsum("bic->bc", batches)
        time = xp.maximum(time, estimate_significant_time(sums / batch_size**0.5, batch_size))
        if batch_size > 1:
            # Dependence that is brief or faint still shows in the products within a batch.
            batch_norms = squared_norms[: len(sums) * batch_size].reshape(-1, batch_size)
            products = (sums**2).sum(axis=1) - batch_norms.sum(axis=1)
            threshold = _WITHIN_BATCH_THRESHOLD * xp.linalg.norm(products)
            is_detected |= xp.abs(products.sum()) > threshold
    return Dependence(is_detected | (time > 0), time, _compute_lag_one_correlation(ranks))


def _compute_lag_one_correlation(ranks: Float[AnyArray, "n columns"]) -> Float[Any, ""]:
    """The larger of the values for the coordinates and for their distances from the median."""
    halves = ranks.reshape(len(ranks), 2, -1)
    covariances = (halves[1:] * halves[:-1]).sum(axis=0).sum(axis=1)
    variances = (halves**2).sum(axis=0).sum(axis=1)
    return (covariances / get_safe_denominator(variances)).max(initial=0)


def _compute_ranks(sample: Shaped[AnyArray, "n d"]) -> Float[AnyArray, "n 2*d"]:
    """Coarse ranks of each coordinate, then of its distance from the median, with variance near 1.

    Ranks are robust to heavy tails, and the distances reveal dependence in the variance alone.
    """
    xp = get_array_namespace(sample)
    pilot = xp.sort(sample[select_pilot_rows(*sample.shape, pilot_size=_RANK_PILOT_SIZE)], axis=0)
    quantiles = pilot[_RANK_STEP // 2 :: _RANK_STEP, :, None]
    # Comparisons vectorise along the draws, however few the coordinates.
    columns = sample.T.copy()
    signs = [(columns > quantile).astype(np.int8) - (columns < quantile) for quantile in quantiles]
    ranks = xp.asarray(sum(signs), np.float32) * (3**0.5 / len(signs))
    return xp.vstack([ranks, 2 * abs(ranks)]).T
