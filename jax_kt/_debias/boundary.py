"""Detect a hard boundary, where the density does not fall to zero and Stein's identity fails.

Along each of some projections, the scores of the outermost draws give the rate at which the density
falls. If it went on falling at that rate, k draws beyond a point would all lie within `depth`
of it with probability (1 - exp(-rate depth))^k. Minus its logarithm is the evidence of a
boundary, and is about exponential with mean 1 where there is none.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._backend.arrays import AnyArray, find_top_indices, get_array_namespace
from .._backend.control_flow import is_statically_false, map_leading_axis, run_loop
from .._backend.factorisation import compute_cholesky, compute_eigh, solve_cholesky
from .checked_draws import (
    MIN_CHECKED_DRAW_COUNT,
    PERIOD_COUNT,
    CheckedDraws,
    compute_sd,
    count_distinct,
)
from .draws import ScoredDraws
from .whitening import Whitening

_TAIL_DRAW_COUNT = 32
_EVIDENCE_THRESHOLD = 7.5
# A biased sample violates Stein's identity too, so a violation adds at most this much evidence.
_MAX_FLUX_EVIDENCE = 2.5
# A boundary moves a mean by about the density there, in standard deviations. Less is ignored.
_MIN_BOUNDARY_DENSITY = 0.01
# A projection with a smaller standard deviation is constant but for rounding.
_MIN_PROJECTION_SD = 1e-5
# Normals are fitted to at least this many of the draws, or 256 for each dimension.
_MIN_HULL_DRAW_COUNT = 4096
_ANNEALING_STEPS = 6
_STEP_LENGTHS = np.array([1.5, 0.7, 0.2, 0])


class _Projections(NamedTuple):
    values: Float[AnyArray, "m n"]
    scores: Float[AnyArray, "m n"]
    """Their mean at a given value is the derivative of that projection's log density."""


def measure_boundary_evidence(
    checked: CheckedDraws, is_continuous: Bool[AnyArray, " d"]
) -> Float[AnyArray, " projections"]:
    """The evidence for each projection of `format_projection`, as a multiple of its threshold."""
    xp = checked.draws.xp
    dimension = len(is_continuous)
    if len(checked.periods) < MIN_CHECKED_DRAW_COUNT:
        return xp.zeros(1, checked.probabilities.dtype)
    whitened = checked.whitening.whiten_draws(checked.draws)
    squared_radii = xp.square(whitened.points).sum(axis=0)
    threshold = _EVIDENCE_THRESHOLD + math.log(4 * dimension)
    measure_tails = partial(_measure_upper_tails, checked=checked, row_keys=squared_radii)
    measure_fixed = partial(measure_tails, tail_count=_TAIL_DRAW_COUNT, threshold=threshold)

    linear = _project_on_fixed_directions(checked)
    mirrored = _Projections(-linear.values, -linear.scores)
    radial = _project_on_radius(whitened, squared_radii, checked.whitening)
    upper_ratios, lower_ratios, radial_ratios = _measure_groups(
        measure_fixed, [linear, mirrored, radial]
    )
    ratios = [xp.maximum(upper_ratios, lower_ratios), radial_ratios]
    # Whitening gives few draws in many dimensions all the same radius, and a flat hull.
    is_well_whitened = checked.is_distinct.sum() >= 4 * dimension
    # A coordinate that seldom moves has many ties, which are not a boundary.
    is_tested = [
        is_continuous,
        is_continuous[1:] & is_continuous[:-1],
        is_continuous.any(keepdims=True),
        is_continuous.any(keepdims=True) & is_well_whitened,
    ]
    ratios = [xp.where(xp.concatenate(is_tested), xp.concatenate(ratios), 0)]
    if dimension > 1 and checked.whitening.point_matrix is not None:
        normals = _fit_normals(whitened, checked.is_distinct, is_continuous)
        fitted = _Projections(normals @ whitened.points, normals @ whitened.scores)
        # Fitting alone gives evidence of about 1 for each dimension, and 2 with few draws for each.
        overfit = dimension * (1.5 + 12 * dimension / checked.is_distinct.sum(dtype=normals.dtype))
        tail_count = _TAIL_DRAW_COUNT + 3 * dimension
        fitted_ratios = measure_tails(fitted, tail_count=tail_count, threshold=threshold + overfit)
        ratios.append(xp.where(is_well_whitened, fitted_ratios, 0))
    return xp.nan_to_num(xp.concatenate(ratios))


def format_projection(index: int, labels: list[str]) -> str:
    """Name entry `index` of `measure_boundary_evidence`, given the coordinates' `labels`."""
    differences = [f"{second} - {first}" for first, second in itertools.pairwise(labels)]
    names = [*labels, *differences, "the sum of the coordinates", "the distance from the mean"]
    return names[index] if index < len(names) else "a linear combination of the coordinates"


def _measure_groups(
    measure_rows: Callable[[_Projections], Float[AnyArray, " m"]], groups: list[_Projections]
) -> list[Float[AnyArray, "..."]]:
    """`measure_rows` of each group. A traced call measures all rows at once, to compile it once.

    NumPy takes the groups in turn, as it can skip most of the work for a group with no evidence.
    """
    xp = get_array_namespace(*groups[0])
    if xp is np:
        return [measure_rows(group) for group in groups]
    joined = _Projections(*(xp.concatenate(arrays) for arrays in zip(*groups, strict=True)))
    group_ends = np.cumsum([len(group.values) for group in groups])
    return xp.split(measure_rows(joined), group_ends[:-1])


def _project_on_fixed_directions(checked: CheckedDraws) -> _Projections:
    """Each coordinate, each difference of neighbours (an ordering), and the sum (a simplex)."""
    xp = checked.draws.xp
    points, scores, _ = checked.whitening.standardise_draws(checked.draws)
    sd = checked.whitening.sd * checked.whitening.varying + (1 - checked.whitening.varying) * 1e-30
    pair_norms = xp.hypot(sd[1:], sd[:-1])
    sum_direction = _normalise_vector(sd / sd.max())

    def project_columns(columns: AnyArray) -> AnyArray:
        differences = (sd[1:] / pair_norms)[:, None] * columns[1:]
        differences -= (sd[:-1] / pair_norms)[:, None] * columns[:-1]
        return xp.concatenate([columns, differences, sum_direction[None] @ columns])

    return _Projections(project_columns(points), project_columns(scores))


def _project_on_radius(
    whitened: ScoredDraws, squared_radii: Float[AnyArray, " n"], whitening: Whitening
) -> _Projections:
    radii = whitened.xp.sqrt(squared_radii + 1e-12)
    scores = ((whitened.points * whitened.scores).sum(axis=0) + whitening.varying.sum() - 1) / radii
    return _Projections(radii[None], scores[None])


def _fit_normals(
    whitened: ScoredDraws, is_distinct: Bool[AnyArray, " n"], is_continuous: Bool[AnyArray, " d"]
) -> Float[AnyArray, "rays d"]:
    """The normals of the sample's convex hull where a few rays from its mean leave it.

    A boundary makes the mean score point at it, and the skewness away from it. Two opposite
    boundaries instead make the covariance of the draws and their scores larger than -1.
    """
    xp = whitened.xp
    points = xp.where(is_continuous[:, None], whitened.points, 0)
    scores = xp.where(is_continuous[:, None], whitened.scores, 0)
    covariance = (points * whitened.weights[None]) @ scores.T
    covariance -= xp.diag(xp.where(is_continuous, 0, 1 + 2 * xp.abs(covariance).sum()))
    narrowest = compute_eigh(covariance + covariance.T)[1][:, -1]
    skewness = points @ (whitened.weights * xp.square(points).sum(axis=0))
    rays = xp.stack([scores @ whitened.weights, -skewness, narrowest, -narrowest])
    stride = max(len(is_distinct) // max(_MIN_HULL_DRAW_COUNT, 256 * len(points)), 1)
    points = xp.where(is_distinct[None, ::stride], points[:, ::stride], 0)
    return map_leading_axis(xp, lambda ray: _fit_normal(points, _normalise_vector(ray)), rays)


def _fit_normal(
    points: Float[AnyArray, "d n"], ray: Float[AnyArray, " d"]
) -> Float[AnyArray, " d"]:
    """Minimise a soft maximum of normal . points subject to normal . ray = 1, by Newton's method.

    The maximum hardens at each step, until it depends on a few draws for each dimension.
    """
    xp = get_array_namespace(points, ray)
    dimension, draw_count = points.shape
    final_hardness = max(draw_count / (16 * dimension), 4)
    hardnesses = xp.asarray(np.geomspace(3, final_hardness, _ANNEALING_STEPS), ray.dtype)
    lengths = xp.asarray(_STEP_LENGTHS, ray.dtype)
    identity = xp.eye(dimension, dtype=ray.dtype)
    tangent_points = (identity - xp.outer(ray, ray)) @ points

    def compute_terms(logits: AnyArray) -> tuple[AnyArray, AnyArray]:
        maxima = logits.max(axis=-1, keepdims=True)
        return xp.exp(xp.maximum(logits - maxima, -30)), maxima[..., 0]

    def update_normal(index: Any, normal: AnyArray) -> AnyArray:
        logits = (hardnesses[index] * normal) @ points
        terms, _ = compute_terms(logits)
        weighted = tangent_points * (terms / terms.sum())[None]
        gradient = weighted.sum(axis=1)
        hessian = weighted @ tangent_points.T - xp.outer(gradient, gradient) + 0.03 * identity
        direction = -solve_cholesky(compute_cholesky(hessian), gradient)
        # The ridge is far above rounding unless outliers dominate, and then no step is taken.
        direction = xp.where(xp.isfinite(direction).all(), direction, 0)
        trial_logits = logits[None] + lengths[:, None] * (direction @ tangent_points)[None]
        terms, maxima = compute_terms(trial_logits)
        length = lengths[(maxima + xp.log(terms.sum(axis=1))).argmin()]
        return normal + length / hardnesses[index] * direction

    return _normalise_vector(run_loop(xp, update_normal, ray, _ANNEALING_STEPS))


def _measure_upper_tails(
    projections: _Projections,
    *,
    checked: CheckedDraws,
    row_keys: Float[AnyArray, " n"],
    tail_count: int,
    threshold: Any,
) -> Float[AnyArray, " m"]:
    """The evidence that each projection ends at an upper bound, as a multiple of `threshold`.

    Equal draws have equal `row_keys`, and count once.
    """
    xp = checked.draws.xp
    prior = checked.draws.weights
    tail_count = min(tail_count, len(prior) // 4)
    candidates = xp.where(checked.is_distinct[None], projections.values, -xp.inf)
    indices = find_top_indices(candidates, tail_count)
    tails = _Projections(*(xp.take_along_axis(array, indices, axis=1) for array in projections))
    depths = tails.values.max(axis=1) - tails.values.min(axis=1)

    prior_sd = _compute_robust_sd(projections.values, prior)
    score_rates = _estimate_max_decay_rates(tails)
    # A shifted or narrow sample ends sooner than its scores predict, but no sooner than a Gaussian.
    distinct_count = checked.is_distinct.sum(dtype=prior.dtype)
    gaussian_rates = xp.sqrt(2 * xp.log(xp.maximum(distinct_count / tail_count, 2))) / prior_sd
    exponents = xp.maximum(xp.maximum(score_rates, gaussian_rates) * depths, 1e-3)
    evidence_per_draw = -xp.log(-xp.expm1(-exponents))
    upper_bounds = ((tail_count - 1) * evidence_per_draw + _MAX_FLUX_EVIDENCE) / threshold
    if is_statically_false((upper_bounds > 1).any()):
        return upper_bounds
    visit_counts = _estimate_visit_counts(projections.values, indices, checked)
    evidence = (xp.minimum(count_distinct(row_keys[indices]), visit_counts) - 1) * evidence_per_draw
    ratios = (evidence + _measure_flux_evidence(projections, prior)) / threshold

    # A proposal may end where the density is negligible, which the weights or scores then show.
    sd = xp.minimum(prior_sd, compute_sd(projections.values, checked.probabilities))
    min_weights = _MIN_BOUNDARY_DENSITY * depths / sd
    is_dense = checked.probabilities[indices].sum(axis=1) > min_weights
    is_dense |= (prior[indices].sum(axis=1) > min_weights) & (score_rates * prior_sd < 3)
    is_testable = (distinct_count >= 2 * tail_count) & (prior_sd > _MIN_PROJECTION_SD)
    return xp.where(is_dense & is_testable, ratios, 0)


def _measure_flux_evidence(
    projections: _Projections, probabilities: Float[AnyArray, " n"]
) -> Float[AnyArray, " m"]:
    """An upper bound makes the mean of the Stein feature of max(value - mean, 0) positive."""
    xp = get_array_namespace(*projections)
    offsets = projections.values - (projections.values @ probabilities)[:, None]
    features = xp.where(offsets > 0, offsets * projections.scores + 1, 0)
    variances = compute_sd(features, probabilities) ** 2 * (probabilities @ probabilities)
    squared_z_scores = xp.maximum(features @ probabilities, 0) ** 2 / variances
    return xp.minimum(squared_z_scores / 2, _MAX_FLUX_EVIDENCE)


def _estimate_max_decay_rates(tails: _Projections) -> Float[AnyArray, " m"]:
    """An upper confidence bound on the rate at which each log density falls in its tail.

    The outermost draws count most, as the rate diverges where a density falls to zero at a bound.
    """
    offsets = tails.values - tails.values.min(axis=1, keepdims=True)
    weights = (offsets / (offsets.max(axis=1, keepdims=True) + 1e-30)) ** 4 + 1e-6
    weights = weights / weights.sum(axis=1, keepdims=True)
    standard_errors = tails.scores.std(axis=1) * (weights**2).sum(axis=1) ** 0.5
    return 2.5 * standard_errors - (weights * tails.scores).sum(axis=1)


def _estimate_visit_counts(
    values: Float[AnyArray, "m n"], tail_indices: Int[AnyArray, "m k"], checked: CheckedDraws
) -> Float[AnyArray, " m"]:
    """How many independent draws each tail is worth. One visit of a chain can resemble an edge."""
    xp = checked.draws.xp
    occupancy = count_distinct(checked.periods[tail_indices]) / (PERIOD_COUNT + 0.5)
    counts = xp.minimum(
        -PERIOD_COUNT * xp.log1p(-occupancy), checked.estimate_effective_sizes(values) / 2
    )
    # Sorted values are not those of a chain.
    steps = values[:, 1:] - values[:, :-1]
    is_sorted = (steps.min(axis=1) >= 0) | (steps.max(axis=1) <= 0)
    return xp.where(is_sorted, tail_indices.shape[1], counts)


def _compute_robust_sd(
    values: Float[AnyArray, "m n"], probabilities: Float[AnyArray, " n"]
) -> Float[AnyArray, " m"]:
    """A Gaussian's sd, but less for a heavy tail, which makes the other tail seem short."""
    deviations = abs(values - (values @ probabilities)[:, None])
    clipped = deviations.clip(max=3 * (deviations @ probabilities)[:, None])
    return 1.25 * clipped @ probabilities + 1e-12


def _normalise_vector(vector: Float[AnyArray, " d"]) -> Float[AnyArray, " d"]:
    return vector / (vector @ vector + 1e-30) ** 0.5
