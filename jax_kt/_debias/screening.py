"""Remove far burn-in, and set aside draws with outlying scores, before any fit.

Both would dominate a fit: a trace of weight on one huge score satisfies any constraint.

The test statistic is the virial, (centre - x) . score. Under the density its mean is d, and its
mean at a given distance from the centre, less d, is the rate at which the probability falls with
the logarithm of that distance. Far burn-in has large virials only. A far mode has scores that point
both towards the centre and away from it, and so has small or negative virials too.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._backend.arrays import AnyArray, get_array_namespace, sum_by_index
from .._backend.config import BackendConfig
from .._backend.control_flow import run_until_done
from .draws import PassResult, ScoredDraws

_MAX_CONCENTRATION_STEPS = 10
# Standardised values are clipped to this, so that sums of their squares are finite in float32.
_CLIP_BOUND = 1e15
# Distances and score norms are binned by their logarithm, in steps of a factor of sqrt(2).
_BIN_COUNT = 64
_LOG_BIN_WIDTH = float(np.log(2)) / 2
_UNIT_BIN = 8
# Distances of under 2.8 median absolute deviations are always in equilibrium.
_LAST_CENTRAL_BIN = _UNIT_BIN + 2
# A score norm this many bins above the pilot's limit is an outlier, even with no gap below it.
_MAX_OUTLIER_BIN_OFFSET = 6


class Bulk(NamedTuple):
    """Robust estimates from the draws that are not far burn-in."""

    centre: Float[AnyArray, " d"]
    scale: Float[AnyArray, " d"]
    score_scale: Float[AnyArray, " d"]
    score_norm_limit: Float[AnyArray, ""]
    """Where the quantiles of the standardised score norms suggest that the norms should end."""
    is_continuous: Bool[AnyArray, " d"]
    """False for a coordinate that has the same value in at least half of the draws."""
    burn_in_direction: Float[AnyArray, " d"]
    """The mean direction from the centre to the far burn-in, in units of `scale`; or else zero."""


class _ConcentrationState(NamedTuple):
    mask: Bool[AnyArray, " n"]
    """The draws that count as the bulk."""
    previous_mask: Bool[AnyArray, " n"]


class DrawStatistics(NamedTuple):
    virials: Float[AnyArray, " n"]
    distances: Float[AnyArray, " n"]
    relative_score_norms: Float[AnyArray, " n"]
    """In units of `Bulk.score_norm_limit`."""


class ScreenedWeights(NamedTuple):
    adjustable: Float[AnyArray, " n"]
    """The weights of the draws that the fit sees, and 0 for the others."""
    fixed: Float[AnyArray, " n"]
    """The weights of the draws that are plausible but have outlying scores. These do not change."""


def estimate_bulk(backend: BackendConfig, pilot: ScoredDraws) -> Bulk:
    """Alternate between the median of some draws and the draws with a small virial about it.

    Each step discards the burn-in beyond the median, so burn-in may be most of the sample.
    """
    xp = pilot.xp
    dimension, draw_count = pilot.points.shape

    def update_mask(state: _ConcentrationState) -> _ConcentrationState:
        virials = _compute_virials(pilot, _compute_quantile(pilot.points, state.mask, 0.5))
        limit = xp.maximum(_get_virial_limit(dimension), xp.sort(virials)[draw_count // 64])
        return _ConcentrationState(virials <= limit, previous_mask=state.mask)

    mask = run_until_done(
        xp,
        update_mask,
        _ConcentrationState(xp.ones(draw_count, bool), xp.zeros(draw_count, bool)),
        is_done=lambda state: (state.mask == state.previous_mask).all(),
        max_step_count=_MAX_CONCENTRATION_STEPS,
        static_trip_count=backend.is_accelerator,
    ).mask
    centre = _compute_quantile(pilot.points, mask, 0.5)
    deviation = _compute_quantile(xp.abs(pilot.points - centre[:, None]), mask, 0.5)
    typical_score = _compute_quantile(xp.abs(pilot.scores), mask, 0.5)
    tiny = 1e3 * float(np.finfo(centre.dtype).tiny)
    is_continuous = deviation > tiny
    scale = xp.where(is_continuous, deviation, 1 / xp.where(typical_score > tiny, typical_score, 1))
    # A flat density has scores of 0 in most draws. A Gaussian's are 0.45 / scale.
    score_scale = xp.maximum(typical_score, 0.4 / scale)
    score_norms = xp.maximum(_compute_norms(pilot.scores, score_scale), 1)[None]
    median = _compute_quantile(score_norms, mask, 0.5)[0]
    upper = _compute_quantile(score_norms, mask, 0.95)[0]
    limit = 2 * upper * xp.minimum(upper / median, 1e6) ** 2
    offsets = xp.clip((pilot.points - centre[:, None]) / scale[:, None], -_CLIP_BOUND, _CLIP_BOUND)
    directions = offsets / xp.maximum(abs(offsets).max(axis=0, keepdims=True), 1)
    return Bulk(
        centre=centre,
        scale=scale,
        score_scale=score_scale,
        score_norm_limit=limit,
        is_continuous=is_continuous,
        burn_in_direction=xp.where(mask[None], 0, directions).mean(axis=1),
    )


def measure_draws(bulk: Bulk, draws: ScoredDraws) -> PassResult:
    """Each draw's `DrawStatistics`, and for each coordinate the weight that is off the centre."""
    offsets = draws.points - bulk.centre[:, None]
    statistics = DrawStatistics(
        virials=_compute_virials(draws, bulk.centre),
        distances=_compute_norms(offsets, bulk.scale),
        relative_score_norms=_compute_norms(draws.scores, bulk.score_scale) / bulk.score_norm_limit,
    )
    return PassResult(statistics, (offsets != 0).astype(offsets.dtype) @ draws.weights)


def compute_screened_weights(
    backend: BackendConfig,
    statistics: DrawStatistics,
    weights: Float[AnyArray, " n"],
    dimension: int,
) -> ScreenedWeights:
    """Split the weights between the fit and the score outliers. Far burn-in is in neither."""
    xp = get_array_namespace(weights, *statistics)
    virials = statistics.virials
    weights = weights.astype(virials.dtype)
    bins = _assign_bins(statistics.distances)
    has_weight = weights > 0

    min_counts = xp.maximum(0.1 * _sum_near_bins(has_weight.astype(virials.dtype), bins), 3)

    def is_common(mask: AnyArray) -> AnyArray:
        counts = _sum_near_bins((has_weight & mask).astype(virials.dtype), bins)
        return (counts >= min_counts) | (np.arange(_BIN_COUNT) <= _LAST_CENTRAL_BIN)

    is_tail = ~is_common(virials < dimension)
    is_transient = (is_tail | ~is_common(virials > 0))[bins]
    is_outlier = _find_score_outliers(statistics.relative_score_norms, has_weight & ~is_transient)

    virial_limit = _get_virial_limit(dimension)
    mode_limits = _compute_mode_virial_limits(virials, bins, is_outlier & has_weight)
    is_removed = xp.where(
        is_transient,
        is_outlier | (xp.abs(virials) > virial_limit),
        is_outlier & (virials > xp.maximum(mode_limits, virial_limit)[bins]),
    )
    # If no draw is plausible, the fit gets them all, and the checks then report its failure.
    has_no_plausible_draw = ~(has_weight & ~is_removed & ~is_outlier).any()
    kept = xp.where(is_removed, 0, weights)
    kept = kept * _compute_tail_factors(virials - dimension, bins, kept, is_tail)[bins]
    return ScreenedWeights(
        adjustable=xp.where(has_no_plausible_draw, weights, xp.where(is_outlier, 0, kept)),
        fixed=xp.where(is_outlier & ~has_no_plausible_draw, kept, 0),
    )


def _get_virial_limit(dimension: int) -> float:
    """A Gaussian's virial is chi-squared, and exceeds this with probability under 1e-8."""
    return dimension + 8 * dimension**0.5 + 30


def _compute_virials(draws: ScoredDraws, centre: Float[AnyArray, " d"]) -> Float[AnyArray, " n"]:
    terms = (centre[:, None] - draws.points) * draws.scores
    return draws.xp.clip(terms, -(_CLIP_BOUND**2), _CLIP_BOUND**2).sum(axis=0)


def _compute_norms(
    columns: Float[AnyArray, "d n"], scale: Float[AnyArray, " d"]
) -> Float[AnyArray, " n"]:
    """The root mean square of each standardised column."""
    xp = get_array_namespace(columns, scale)
    standardised = xp.clip(columns / scale[:, None], -_CLIP_BOUND, _CLIP_BOUND)
    return xp.sqrt(xp.square(standardised).mean(axis=0))


def _compute_quantile(
    values: Float[AnyArray, "d n"], mask: Bool[AnyArray, " n"], level: float
) -> Float[AnyArray, " d"]:
    """The quantile of each row, over the columns in `mask`."""
    xp = get_array_namespace(values, mask)
    ascending = xp.sort(xp.where(mask[None], values, xp.inf), axis=1)
    return ascending[:, (mask.sum() - 1) * round(100 * level) // 100]


def _assign_bins(values: Float[AnyArray, " n"]) -> Int[AnyArray, " n"]:
    xp = get_array_namespace(values)
    bins = xp.log(values) / _LOG_BIN_WIDTH + _UNIT_BIN
    return xp.clip(bins, 0, _BIN_COUNT - 1).astype(np.int32)


def _sum_near_bins(values: Float[AnyArray, " n"], bins: Int[AnyArray, " n"]) -> Any:
    """The sum over each bin and its two neighbours, since a bin's edge can split a mode."""
    sums = get_array_namespace(values, bins).pad(sum_by_index(bins, values, _BIN_COUNT), 1)
    return sums[:-2] + sums[1:-1] + sums[2:]


def _find_score_outliers(
    relative_norms: Float[AnyArray, " n"], mask: Bool[AnyArray, " n"]
) -> Bool[AnyArray, " n"]:
    """Norms beyond the first gap above the limit. A steep part of a density leaves no gap."""
    bins = _assign_bins(relative_norms)
    counts = sum_by_index(bins, mask.astype(relative_norms.dtype), _BIN_COUNT)
    indices = np.arange(_BIN_COUNT)
    is_gap = (counts == 0) | (indices >= _UNIT_BIN + _MAX_OUTLIER_BIN_OFFSET)
    return bins >= (is_gap & (indices >= _UNIT_BIN)).argmax()


def _compute_mode_virial_limits(
    virials: Float[AnyArray, " n"], bins: Int[AnyArray, " n"], is_outlier: Bool[AnyArray, " n"]
) -> Float[AnyArray, " bins"]:
    """The largest virial that a narrow mode explains at each distance, or 0 if there is no mode.

    Such a mode's virials are about normal with mean 0, so the negative ones give their scale.
    """
    xp = get_array_namespace(virials, bins)
    is_negative = is_outlier & (virials < 0)
    counts = _sum_near_bins(is_outlier.astype(virials.dtype), bins)
    negative_counts = _sum_near_bins(is_negative.astype(virials.dtype), bins)
    log_sums = _sum_near_bins(xp.log(xp.where(is_negative, -virials, 1)), bins)
    # Ten geometric means of |z| are 5.3 standard deviations.
    limits = 10 * xp.exp(log_sums / xp.maximum(negative_counts, 1))
    return xp.where(negative_counts >= xp.maximum(0.2 * counts, 3), limits, 0)


def _compute_tail_factors(
    decay_rates: Float[AnyArray, " n"],
    bins: Int[AnyArray, " n"],
    weights: Float[AnyArray, " n"],
    is_tail: Bool[AnyArray, " bins"],
) -> Float[AnyArray, " bins"]:
    """Factors that cap each tail bin's weight at what the decay since the tail's start allows.

    This removes burn-in from heavy tails, where the virial stays small at any distance.
    """
    xp = get_array_namespace(decay_rates, bins, weights)
    indices = np.arange(_BIN_COUNT, dtype=np.int32)
    is_at_or_below = indices[None] <= indices[:, None]

    def find_last(mask: AnyArray) -> AnyArray:
        return xp.where(is_at_or_below & mask[None], indices[None], 0).max(axis=1)

    totals = sum_by_index(bins, weights, _BIN_COUNT)
    rate_sums = sum_by_index(bins, weights * xp.clip(decay_rates, 0, 1e6), _BIN_COUNT)
    # An empty bin takes the rate of the last bin that has draws.
    rates = (rate_sums / xp.where(totals > 0, totals, 1))[find_last(totals > 0)]
    references = find_last(~is_tail)
    is_between = is_at_or_below & (indices[None] > references[:, None])
    log_decays = _LOG_BIN_WIDTH * (xp.where(is_between, rates[None], 0).sum(axis=1) - rates)
    draw_weight = xp.square(weights).sum() / weights.sum()
    expected = (totals[references] + 3 * draw_weight) * xp.exp(-log_decays)
    # A few draws occur by chance in bins whose expected weight is below that of one draw.
    caps = expected + xp.minimum(30 * expected, 4 * draw_weight)
    # A GPU adds up the bins in another order in each run. Rounding keeps the result reproducible.
    factors = xp.exp2(xp.round(4 * xp.log2(caps / totals)) / 4)
    return xp.where(is_tail & (totals > caps), factors, 1)
