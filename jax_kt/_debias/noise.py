"""Detect noise in the scores, such as that of minibatch gradients, where it leaves a bias.

Weights that depend on noisy scores can satisfy Stein's identity by favouring draws for their noise,
and then do not move the draws at all. Noise is told from the non-linear part of an exact score by
its independence between neighbouring draws.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .._backend.arrays import AnyArray, find_top_indices, get_array_namespace
from .._backend.control_flow import is_statically_false
from .._backend.factorisation import compute_eigh
from .checked_draws import CheckedDraws, compute_sd
from .draws import ScoredDraws

# The most bias that noise may leave in a mean or a standard deviation, in standard deviations.
_MAX_BIAS = 0.05
# Noise that could hide this much bias is refused even if the sample shows none.
_MAX_UNCERTAINTY = 0.15
# The residuals of a linear fit count as noise if this fraction of their variance is.
_MIN_NOISE_FRACTION = 0.6
_NEIGHBOUR_SEARCH_SIZE = 1024


class NoiseEstimate(NamedTuple):
    bias: Float[AnyArray, ""]
    """The largest bias that the residuals of a linear fit would leave, if they were noise."""
    is_harmful: Bool[AnyArray, ""]


def estimate_noise(checked: CheckedDraws) -> NoiseEstimate:
    xp = checked.draws.xp
    whitened = checked.whitening.whiten_draws(checked.draws)
    prior = whitened.weights
    is_joint = checked.whitening.point_matrix is not None
    residuals = _compute_residuals(whitened.scores, whitened.points, prior, is_joint)

    # For a Gaussian, the weighted means of these terms are the errors in the means and the sds.
    changes = checked.probabilities - prior
    offsets = whitened.points - (whitened.points @ checked.probabilities)[:, None]
    terms = xp.concatenate([residuals, offsets * residuals / 2])
    biases = xp.abs(terms @ changes)
    standard_errors = xp.sqrt(xp.square(terms) @ xp.square(checked.probabilities))
    bias = biases.max()
    is_significant = ((biases > _MAX_BIAS) & (biases > 4 * standard_errors)).any()
    is_suspect = is_significant | (bias > _MAX_UNCERTAINTY)
    if is_statically_false(is_suspect):
        return NoiseEstimate(bias, is_suspect)

    is_usable = checked.is_distinct & (prior > 0)
    priorities = np.random.default_rng(0).random(len(prior), np.float32) + is_usable
    indices = find_top_indices(priorities, min(len(prior), _NEIGHBOUR_SEARCH_SIZE))
    counts = is_usable[indices].astype(prior.dtype)
    pilot = checked.draws.select_draws(indices)._replace(weights=counts / counts.sum())
    is_noise = _is_independent_of_neighbours(checked.whitening.whiten_draws(pilot), is_joint)
    is_noise &= _is_independent_of_own_coordinate(
        checked.whitening.standardise_draws(pilot), is_joint
    )
    is_noise &= _is_visible_in_virial(whitened, residuals)
    has_constant_variance = _has_constant_variance(residuals, prior)
    return NoiseEstimate(bias, is_suspect & is_noise & (is_significant | has_constant_variance))


def _compute_residuals(
    values: Float[AnyArray, "d n"],
    points: Float[AnyArray, "d n"],
    probabilities: Float[AnyArray, " n"],
    is_joint: bool,
) -> Float[AnyArray, "d n"]:
    """Regress each row of `values` on all the coordinates if `is_joint`, and else on its own."""
    values = values - (values @ probabilities)[:, None]
    points = points - (points @ probabilities)[:, None]
    weighted = points * probabilities[None]
    if not is_joint:
        slopes = (values * weighted).sum(axis=1) / ((points * weighted).sum(axis=1) + 1e-6)
        return values - slopes[:, None] * points
    variances, axes = compute_eigh(weighted @ points.T)
    slopes = ((values @ weighted.T) @ axes / (abs(variances) + 1e-6)[None]) @ axes.T
    return values - slopes @ points


def _scale_residuals(
    values: Float[AnyArray, "d n"], pilot: ScoredDraws, is_joint: bool
) -> Float[AnyArray, "d n"]:
    """Residuals of a linear fit, with unit norm in each draw so that no draw dominates."""
    residuals = _compute_residuals(values, pilot.points, pilot.weights, is_joint)
    # A coordinate whose score is nearly linear has only rounding errors as residuals.
    variances = (residuals**2 + 0.01 * values**2) @ pilot.weights
    return _normalise_columns(residuals / (variances[:, None] + 1e-12) ** 0.5)


def _is_independent_of_neighbours(pilot: ScoredDraws, is_joint: bool) -> Bool[AnyArray, ""]:
    """Compare the correlation of neighbours' residuals with that of a quadratic and of noise."""
    xp = pilot.xp
    neighbours = _find_nearest_neighbours(pilot, is_joint)

    def compute_correlation(values: AnyArray) -> AnyArray:
        residuals = _scale_residuals(values, pilot, is_joint)
        return (residuals * xp.take(residuals, neighbours, axis=1)).sum(axis=0) @ pilot.weights

    # The linear fit makes even the residuals of noise slightly correlated.
    noise = np.random.default_rng(0).standard_normal(pilot.points.shape, np.float32)
    noise_correlation = compute_correlation(xp.asarray(noise, pilot.points.dtype))
    quadratic_correlation = compute_correlation(xp.square(pilot.points))
    contrast = quadratic_correlation - noise_correlation
    standard_error = xp.sqrt(pilot.weights @ pilot.weights / len(pilot.points))
    noise_fraction = (quadratic_correlation - compute_correlation(pilot.scores)) / contrast
    return (contrast > 5 * standard_error) & (noise_fraction > _MIN_NOISE_FRACTION)


def _find_nearest_neighbours(pilot: ScoredDraws, is_joint: bool) -> Int[AnyArray, " n"]:
    """In the metric of the scores' covariance, which resolves narrow modes that are far apart."""
    xp = pilot.xp
    points = pilot.points
    transformed = points
    if is_joint:
        directions = _normalise_columns(pilot.scores - (pilot.scores @ pilot.weights)[:, None])
        transformed = ((directions * pilot.weights[None]) @ directions.T) @ points
    distances = (points * transformed).sum(axis=0)[None] - 2 * points.T @ transformed
    keys = xp.square(points).sum(axis=0)
    is_candidate = (keys[:, None] != keys[None]) & (pilot.weights > 0)[None]
    return xp.where(is_candidate, distances, xp.inf).argmin(axis=1)


def _is_independent_of_own_coordinate(pilot: ScoredDraws, is_joint: bool) -> Bool[AnyArray, ""]:
    """In many dimensions no draws are close, but a score may depend on one coordinate alone."""
    xp = pilot.xp
    order = xp.argsort(pilot.points, axis=1)
    points = xp.take_along_axis(pilot.points, order, axis=1)
    residuals = xp.take_along_axis(_scale_residuals(pilot.scores, pilot, is_joint), order, axis=1)
    weights = pilot.weights[order]
    is_pair = (points[:, 1:] > points[:, :-1]) & (weights[:, 1:] > 0) & (weights[:, :-1] > 0)
    covariance = xp.where(is_pair, residuals[:, 1:] * residuals[:, :-1], 0).sum()
    variance = xp.where(is_pair, xp.square(residuals[:, 1:]), 0).sum()
    return covariance < (1 - _MIN_NOISE_FRACTION) * variance


def _is_visible_in_virial(
    whitened: ScoredDraws, residuals: Float[AnyArray, "d n"]
) -> Bool[AnyArray, ""]:
    """Noise adds its variance to that of point . score. Unmodelled correlations add nothing."""
    points, scores, probabilities = whitened
    virial_sd = compute_sd((points * scores).sum(axis=0, keepdims=True), probabilities)[0]
    return virial_sd**2 > 0.3 * (points**2 * residuals**2).sum(axis=0) @ probabilities


def _has_constant_variance(
    residuals: Float[AnyArray, "d n"], probabilities: Float[AnyArray, " n"]
) -> Bool[AnyArray, ""]:
    """Whether the residuals' norms vary as little as a Gaussian's. A funnel's vary far more."""
    xp = get_array_namespace(residuals, probabilities)
    squared_norms = xp.square(residuals).sum(axis=0)
    ratios = squared_norms / (squared_norms @ probabilities)
    return xp.square(ratios - 1) @ probabilities < 0.2 + 3 / len(residuals)


def _normalise_columns(values: Float[AnyArray, "d n"]) -> Float[AnyArray, "d n"]:
    return values / ((values**2).sum(axis=0, keepdims=True) + 1e-12) ** 0.5
