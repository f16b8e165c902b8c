"""Stein features: functions whose mean under the density is zero.

For any smooth vector field g, the mean of score . g + div g under the density is zero. Each field
here gives one feature. For a Gaussian, the constant and linear fields fix the mean and covariance.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._backend.arrays import AnyArray, get_array_namespace
from .._backend.control_flow import set_at
from .._backend.floats import get_safe_denominator
from .._statistics.resampling import sample_stratified
from .draws import ScoredDraws
from .whitening import MAX_WHITENED_DIMENSION, Whitening, fit_whitening

# The first three features are the constant 1, the virial, and the score along the direction of any
# burn-in. Then come d features for the coordinates' locations, and d for their scales.
CONSTANT_INDEX = 0
VIRIAL_INDEX = 1
BURN_IN_INDEX = 2
FIRST_LOCATION_INDEX = 3
# Up to this dimension there are fields for each pair of coordinates, and radial fields.
_MAX_PAIRED_DIMENSION = 24
# In standard deviations. Beyond this, linear fields saturate and draws can hardly gain weight.
# Otherwise a few outliers could satisfy every constraint by themselves.
_SATURATION_DISTANCE = 4
# In root mean squares. Draws with larger scores can hardly gain weight, for the same reason.
_LARGE_SCORE = 6
# In mean absolute deviations. Draws beyond this do not affect the whitening.
_OUTLIER_DISTANCE = 12


class FeatureMap(NamedTuple):
    whitening: Whitening
    is_underdispersed: Bool[AnyArray, " d"]
    """Where the sample is narrower than its scores allow, so that outliers are its best draws."""
    score_sd: Float[AnyArray, " d"]
    """The root mean square of each whitened score, or 1 if that is more."""
    burn_in_direction: Float[AnyArray, " d"]
    """In whitened coordinates. Its largest entry is 1 in magnitude, or all are 0."""
    radial_centres: Float[AnyArray, "centres d"] | None


class _PairFeatures(NamedTuple):
    """saturated[i] scores[j] + saturated[j] scores[i], for each i < j."""

    saturated: Float[AnyArray, "d n"]
    scores: Float[AnyArray, "d n"]

    @property
    def row_count(self) -> int:
        return math.comb(len(self.scores), 2)

    def build_matrix(self) -> Float[AnyArray, "r n"]:
        first, second = np.triu_indices(len(self.scores), 1)
        return (
            self.saturated[first] * self.scores[second]
            + self.saturated[second] * self.scores[first]
        )

    def combine_rows(self, coefficients: Float[AnyArray, " r"]) -> Float[AnyArray, " n"]:
        dimension = len(self.scores)
        zeros = np.zeros((dimension, dimension), coefficients.dtype)
        upper = set_at(zeros, np.triu_indices(dimension, 1), coefficients)
        return (self.saturated * ((upper + upper.T) @ self.scores)).sum(axis=0)

    def sum_weighted(self, weights: Float[AnyArray, " n"]) -> Float[AnyArray, " r"]:
        products = (self.saturated * weights[None]) @ self.scores.T
        return (products + products.T)[np.triu_indices(len(products), 1)]


class _RadialFeatures(NamedTuple):
    """envelopes[k] (scores[j] + envelopes[k] (points[j] - centres[k, j])), for each k and j.

    The points and centres include the factor that the envelopes' derivative gives them.
    """

    envelopes: Float[AnyArray, "k n"]
    scores: Float[AnyArray, "d n"]
    points: Float[AnyArray, "d n"]
    centres: Float[AnyArray, "k d"]

    @property
    def row_count(self) -> int:
        return self.centres.size

    def build_matrix(self) -> Float[AnyArray, "r n"]:
        # In place, because these are the largest arrays of a fit.
        values = self.points[None] - self.centres[:, :, None]
        values *= self.envelopes[:, None]
        values += self.scores[None]
        values *= self.envelopes[:, None]
        return values.reshape(self.row_count, -1)

    def combine_rows(self, coefficients: Float[AnyArray, " r"]) -> Float[AnyArray, " n"]:
        matrix = coefficients.reshape(self.centres.shape)
        offsets = matrix @ self.points - (matrix * self.centres).sum(axis=1, keepdims=True)
        return (self.envelopes * (matrix @ self.scores + self.envelopes * offsets)).sum(axis=0)

    def sum_weighted(self, weights: Float[AnyArray, " n"]) -> Float[AnyArray, " r"]:
        weighted = self.envelopes * weights[None]
        squared = weighted * self.envelopes
        offsets = squared @ self.points.T - squared.sum(axis=1, keepdims=True) * self.centres
        return (weighted @ self.scores.T + offsets).reshape(-1)


class Features(NamedTuple):
    """The matrix of features by draws. Most rows stay factorised, which makes products cheap."""

    marginal: Float[AnyArray, "m n"]
    """The first three features, and those of one coordinate each."""
    joint: tuple[_PairFeatures | _RadialFeatures, ...]
    centrality: Float[AnyArray, " n"]
    """Near 1 for the draws that may gain weight, and near 0 for far draws and large scores."""

    def build_matrix(self) -> Float[AnyArray, "r n"]:
        blocks = [self.marginal, *(block.build_matrix() for block in self.joint)]
        return get_array_namespace(*blocks).concatenate(blocks)

    def combine_rows(self, coefficients: Float[AnyArray, " r"]) -> Float[AnyArray, " n"]:
        """coefficients @ matrix."""
        start = len(self.marginal)
        result = coefficients[:start] @ self.marginal
        for block in self.joint:
            result += block.combine_rows(coefficients[start : start + block.row_count])
            start += block.row_count
        return result

    def sum_weighted(self, weights: Float[AnyArray, " n"]) -> Float[AnyArray, " r"]:
        """matrix @ weights."""
        sums = [self.marginal @ weights, *(block.sum_weighted(weights) for block in self.joint)]
        return get_array_namespace(*sums).concatenate(sums)


def fit_feature_map(
    draws: ScoredDraws,
    probabilities: Float[AnyArray, " n"],
    *,
    scale: Float[AnyArray, " d"],
    varying: Float[AnyArray, " d"],
    radial_field_count: int,
    burn_in_direction: Float[AnyArray, " d"] | None = None,
) -> FeatureMap:
    """Fit the fields to `probabilities`, the current estimate of the debiased weights.

    `burn_in_direction` is in units of `scale`.
    """
    xp = draws.xp
    dimension = len(scale)
    whitening = fit_whitening(draws, probabilities, scale, varying)

    standardised = whitening.standardise_draws(draws)
    prior = draws.weights / draws.weights.sum()
    variances = xp.square(standardised.points) @ prior
    is_underdispersed = variances * (xp.square(standardised.scores) @ prior) < 0.5
    whitened = whitening.whiten_draws(draws)
    score_sd = xp.sqrt(xp.maximum(xp.square(whitened.scores) @ probabilities, 1))
    direction = xp.zeros_like(scale)
    if burn_in_direction is not None:
        direction = burn_in_direction * (scale / whitening.sd)
    if whitening.point_matrix is not None:
        direction = whitening.point_matrix @ direction
    direction = direction / get_safe_denominator(abs(direction).max())

    radial_centres = None
    if dimension <= _MAX_PAIRED_DIMENSION:
        centre_indices = sample_stratified(probabilities, radial_field_count // dimension)
        radial_centres = whitened.select_draws(centre_indices).points.T
    return FeatureMap(whitening, is_underdispersed, score_sd, direction, radial_centres)


def trim_outliers(
    points: Float[AnyArray, "d n"], weights: Float[AnyArray, " n"]
) -> Float[AnyArray, " n"]:
    """Probabilities without the far draws, a trace of which would dominate the variances."""
    probabilities = weights / weights.sum()
    deviations = abs(points - (points @ probabilities)[:, None])
    is_near = (deviations <= _OUTLIER_DISTANCE * (deviations @ probabilities)[:, None]).all(axis=0)
    probabilities = probabilities * (is_near.astype(weights.dtype) + 1e-20)
    return probabilities / probabilities.sum()


def compute_features(feature_map: FeatureMap, draws: ScoredDraws) -> Features:
    xp = draws.xp
    points, scores, _ = feature_map.whitening.whiten_draws(draws)
    dimension = len(points)
    varying = feature_map.whitening.varying[:, None]
    # Constraints that an underdispersed coordinate cannot satisfy must not distort the others.
    dispersed = (~feature_map.is_underdispersed).astype(points.dtype)[:, None]

    relative_score = xp.abs(scores / (_LARGE_SCORE * feature_map.score_sd[:, None])).max(axis=0)
    squares = xp.square(points)
    # The field x compression(x) in each coordinate is linear near 0, and saturates far from it.
    attenuation = 1 / (1 + xp.square(squares / _SATURATION_DISTANCE**2))
    compression = xp.sqrt(xp.sqrt(attenuation))
    products = points * scores
    blocks = [
        xp.ones_like(points[:1]),
        dispersed.T @ (products + varying),
        (feature_map.burn_in_direction[None] * dispersed.T) @ scores,
        scores,
        compression * (products + varying * attenuation),
    ]
    if dimension <= MAX_WHITENED_DIMENSION:
        # The fields h(x) and x h(x) in each coordinate, for h(x) = 1 / (1 + x^2 / 2).
        envelope = 2 / (2 + squares)
        blocks.append(envelope * (scores - varying * envelope * points))
        blocks.append(envelope * (products + varying * (2 * envelope - 1)))
    centrality = xp.square(xp.square(xp.maximum(attenuation, 1 - dispersed).min(axis=0)))
    centrality /= 1 + xp.square(relative_score * xp.square(relative_score))
    centres = feature_map.radial_centres
    if centres is None:
        return Features(xp.concatenate(blocks), (), centrality)

    scores = scores * dispersed
    pairs = _PairFeatures(points * compression * dispersed, scores)
    # The fields h_k(x) in each direction, for h_k(x) = 1 / (1 + |x - centre_k|^2 / d).
    squared_distances = squares.sum(axis=0)[None] - (2 * centres) @ points
    squared_distances += xp.square(centres).sum(axis=1, keepdims=True)
    envelopes = dimension / (dimension + xp.abs(squared_distances))
    factors = varying * dispersed * (-2 / dimension)
    radial = _RadialFeatures(envelopes, scores, points * factors, centres * factors.T)
    return Features(xp.concatenate(blocks), (pairs, radial), centrality)
