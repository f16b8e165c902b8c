"""Fit the default kernel to a pilot sample.

The code is written against the array namespace. On a concrete pilot it runs in NumPy and compiles
nothing, and under `jit` it is traced.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ..._backend.arrays import AnyArray, ceil_div, find_top_indices, get_array_namespace, matmul
from ..._backend.floats import get_safe_denominator
from ..._backend.threads import limit_blas_threads
from ..._validation import is_traced
from ..radial import ScaledGaussian
from .kernel import (
    FALLOFF,
    DefaultKernel,
    Standardisation,
    TermWeights,
    apply_soft_clip,
    compute_radii,
)
from .marginals import GAP_KNOT_COUNT, PiecewiseLinear, SortedRows, fit_normal_scores, sort_rows
from .modes import (
    ModePartition,
    find_factor_direction,
    find_non_gaussian_directions,
    fit_mode_partition,
)
from .scales import PilotScales, fit_scales, transpose_pilot
from .whitening import Whitening, fit_whitening

# A pilot has this many rows up to 128 coordinates, and then fewer, down to the second figure.
_MAX_PILOT_ROWS = 4096
_WIDE_PILOT_ROWS = 1024
_PILOT_NUMBER_COUNT = 2**19
# Beyond this many numbers, it shrinks again, to twice the components that whitening needs.
_MAX_PILOT_NUMBER_COUNT = 2**23
_MIN_PILOT_ROWS = 256
# Normal scores cost time for each coordinate, and too few points are left for more to gain.
_MAX_RANKED_COUNT = 128
_COORDINATE_KNOT_COUNT = 21
_RADIUS_KNOT_COUNT = 7
# The squared error of one misplaced point of a mode or a category. Other terms are about 1 to 10.
_MODE_WEIGHT = 50.0
# Categorical coordinates have at most this many values, so that every gap lies between knots.
_MAX_CATEGORY_COUNT = GAP_KNOT_COUNT + 1
# Beyond this many categorical coordinates, their weights fall so as not to drown the others.
_MAX_FULL_WEIGHT_CATEGORICALS = 16
# Gaps in a coordinate with at most this many values separate modes only if no others do.
_MAX_DISCRETE_COUNT = 16
# Values are clipped to this many bandwidths, so that their squares stay finite.
_CLIP_BOUND = 1e16


def count_pilot_rows(dimension: int) -> int:
    row_count = np.clip(_PILOT_NUMBER_COUNT // dimension, _WIDE_PILOT_ROWS, _MAX_PILOT_ROWS)
    return int(np.clip(_MAX_PILOT_NUMBER_COUNT // dimension, _MIN_PILOT_ROWS, row_count))


def fit_default_kernel(
    pilot: Float[AnyArray, "m d"],
    max_deviation: Float[AnyArray, " d"],
    *,
    draw_count: int,
    moving: Bool[Any, " d"] | None = None,
    find_modes: bool = True,
) -> DefaultKernel:
    """The kernel for a sample of `draw_count` draws, about the origin of its `pilot`.

    Args:
        max_deviation: Each coordinate's largest absolute value in the whole sample.
        moving: As in `ScaledGaussian`.
        find_modes: Whether to search for separate modes.
    """
    rows = transpose_pilot(pilot)
    scales = fit_scales(rows, max_deviation)
    with limit_blas_threads():
        fields = _fit_fields(rows, scales, min(draw_count, len(pilot)), find_modes)
    # With data that are concrete, the kernel is too, even under `jit`.
    with jax.ensure_compile_time_eval():
        fields = fields if is_traced(fields) else jax.device_put(fields)
    return DefaultKernel(gaussian=ScaledGaussian(scales.bandwidth, moving), **fields)


# Outliers may overflow before they are clipped.
@np.errstate(over="ignore", under="ignore")
def _fit_fields(
    rows: Float[AnyArray, "d m"], scales: PilotScales, distinct_count: int, find_modes: bool
) -> dict[str, Any]:
    """The fields of `DefaultKernel` other than `gaussian`."""
    xp = get_array_namespace(rows, scales.bandwidth)
    dimension, row_length = rows.shape
    x = _scale_rows(rows, scales.bandwidth)

    # The polynomial and Gaussian terms.
    standardisation = _build_standardisation(scales)
    unclipped_standardised = standardisation.standardise_values(x)
    whitening = fit_whitening(unclipped_standardised, distinct_count=distinct_count)
    unclipped_whitened = whitening.whiten_values(unclipped_standardised)
    rank = xp.maximum((unclipped_whitened * unclipped_whitened).sum() / row_length, 1)
    whitened = apply_soft_clip(unclipped_whitened)
    standardised = apply_soft_clip(unclipped_standardised)
    radii = compute_radii(whitened, standardised)
    weights = _compute_term_weights(dimension, rank, mean_fourth_power=(radii[1] * radii[1]).mean())

    # The terms for quantiles.
    ranked_coordinates = _select_ranked_coordinates(scales.sorted_rows, standardised, radii[0])
    coordinate_scores = _fit_coordinate_scores(scales, ranked_coordinates, weights)

    if find_modes:
        modes = fit_mode_partition(
            x,
            _propose_directions(scales, ranked_coordinates, whitening, whitened, standardised),
            fallback_direction=_select_discrete_axis(scales.sorted_rows),
            repeat_count=ceil_div(row_length, distinct_count),
        )
    else:
        empty = xp.zeros(0, x.dtype)
        modes = ModePartition(xp.zeros((0, dimension), x.dtype), empty, empty)
    return {
        "origin": xp.zeros((3, dimension), x.dtype),
        "standardisation": standardisation,
        "whitening": whitening,
        "ranked_coordinates": ranked_coordinates,
        "coordinate_scores": coordinate_scores,
        "radius_scores": _fit_radius_scores(radii, dimension, weights),
        "modes": modes,
        "rank": rank,
        "falloff": FALLOFF / rank,
        "weights": weights,
    }


def _scale_rows(
    rows: Float[AnyArray, "d m"], bandwidth: Float[AnyArray, " d"]
) -> Float[AnyArray, "d m"]:
    return (rows / bandwidth[:, None]).clip(-_CLIP_BOUND, _CLIP_BOUND)


def _build_standardisation(scales: PilotScales) -> Standardisation:
    knots = (scales.gap_closing.knots / scales.bandwidth[None]).clip(-_CLIP_BOUND, _CLIP_BOUND)
    return Standardisation(
        inner_map=PiecewiseLinear(knots, scales.gap_closing.slopes / scales.sd[None]),
        outer_slope=1 / scales.sd,
        start=-scales.mean / scales.sd,
    )


def _compute_term_weights(
    dimension: int, rank: Float[Any, ""], mean_fourth_power: Float[Any, ""]
) -> TermWeights:
    """The error in a term's features falls with the root of its weight.

    Few features cost little, so those get more: the linear ones, the radius, and in a few
    dimensions the Gaussian's. Dividing by the mean of |z|^4 keeps heavy tails from giving the
    squares too much.
    """
    xp = get_array_namespace(rank)
    weights = TermWeights(
        linear=6 / dimension**1.5,
        quadratic=1.8 / xp.maximum(mean_fourth_power, 1),
        radial=0.3 / dimension**0.5,
        gaussian=(0.15 * rank + 6 / rank + 40 / rank**2) / dimension,
        ranks=1 / dimension,
        modes=_MODE_WEIGHT,
    )
    return TermWeights(*(xp.asarray(weight, rank.dtype) for weight in weights))


def _fit_coordinate_scores(
    scales: PilotScales, ranked_coordinates: Int[AnyArray, " ranked"], weights: TermWeights
) -> PiecewiseLinear:
    """Scores of the `ranked_coordinates`, with a jump between the values of a categorical one."""
    rows = scales.sorted_rows.select_rows(ranked_coordinates)
    rows = rows._replace(values=_scale_rows(rows.values, scales.bandwidth[ranked_coordinates]))
    return fit_normal_scores(
        rows,
        knot_count=_COORDINATE_KNOT_COUNT,
        gap_knot_count=GAP_KNOT_COUNT,
        jumps=_compute_category_weights(rows) / weights.ranks,
    )


def _fit_radius_scores(
    radii: Float[AnyArray, "2 m"], dimension: int, weights: TermWeights
) -> PiecewiseLinear:
    """Scores of the radii, scaled to their own weight.

    Where the features outnumber the points, the least MMD comes from points with a small k(x, x),
    such as those in the neck of a funnel. k(x, x) follows the radii, so matching their quantiles
    removes that bias. It grows with the dimension, and so does the weight.
    """
    scores = fit_normal_scores(sort_rows(radii), knot_count=_RADIUS_KNOT_COUNT, gap_knot_count=0)
    weight = 2 * dimension / (dimension + 200)
    return scores._replace(slopes=scores.slopes * (weight / weights.ranks))


def _select_ranked_coordinates(
    rows: SortedRows, standardised: Float[AnyArray, "d m"], radius: Float[AnyArray, " m"]
) -> Int[AnyArray, " ranked"]:
    """All coordinates, or those with the widest gaps and the most bearing on the radius."""
    xp = get_array_namespace(standardised)
    if len(standardised) <= _MAX_RANKED_COUNT:
        return xp.arange(len(standardised), dtype=np.int32)
    log_radius = xp.log1p(radius)
    log_radius = (log_radius - log_radius.mean()) / get_safe_denominator(log_radius.std())
    correlations = abs(matmul(standardised, log_radius)) / len(radius)
    # The outermost gaps are wide in any tail.
    widest_gaps = rows.gaps[:, 4:-4].max(axis=1)
    gap_fractions = widest_gaps / get_safe_denominator(widest_gaps + rows.occupied_width)
    return xp.sort(find_top_indices(correlations + gap_fractions, _MAX_RANKED_COUNT))


def _compute_category_weights(rows: SortedRows) -> Float[AnyArray, " ranked"]:
    """The weight of each step between the values of a categorical coordinate; 0 for others."""
    xp = get_array_namespace(rows.values)
    distinct_counts = rows.distinct_counts
    is_categorical = (distinct_counts > 1) & (distinct_counts <= _MAX_CATEGORY_COUNT)
    is_categorical = is_categorical.astype(rows.values.dtype)
    excess = xp.maximum(is_categorical.sum() / _MAX_FULL_WEIGHT_CATEGORICALS, 1)
    return is_categorical * _MODE_WEIGHT / excess**2


def _propose_directions(
    scales: PilotScales,
    ranked_coordinates: Int[AnyArray, " ranked"],
    whitening: Whitening,
    whitened: Float[AnyArray, "k m"],
    standardised: Float[AnyArray, "d m"],
) -> Float[AnyArray, "directions d"]:
    """Directions in x along which modes may be separate: some axes, and some oblique ones."""
    xp = get_array_namespace(whitened)
    axes = ranked_coordinates[:, None] == xp.arange(len(scales.sd))[None]
    components = whitened[: len(whitening.matrix)]
    non_gaussian = matmul(find_non_gaussian_directions(components), whitening.matrix)
    factor = find_factor_direction(standardised, initial_scores=components[-1])
    oblique = xp.vstack([non_gaussian, factor[None]]) / scales.sd[None]
    oblique = oblique / get_safe_denominator(abs(oblique).max(axis=1, keepdims=True))
    is_continuous = scales.sorted_rows.distinct_counts > _MAX_DISCRETE_COUNT
    return xp.vstack([axes.astype(oblique.dtype), oblique]) * is_continuous[None]


def _select_discrete_axis(rows: SortedRows) -> Float[AnyArray, " d"]:
    """The axis of the discrete coordinate with the fewest values that is not categorical, or 0.

    The values of a model index are then modes. Several such axes would cut too many cells.
    """
    xp = get_array_namespace(rows.values)
    counts = rows.distinct_counts
    is_eligible = (counts > _MAX_CATEGORY_COUNT) & (counts <= _MAX_DISCRETE_COUNT)
    index = xp.where(is_eligible, counts, _MAX_DISCRETE_COUNT + 1).argmin()
    return (is_eligible & (xp.arange(len(counts)) == index)).astype(rows.values.dtype)
