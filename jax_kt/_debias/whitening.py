"""An affine map of draws to unit covariance, and the matching map of their scores."""

from typing import NamedTuple

from jaxtyping import Float

from .._backend.arrays import AnyArray
from .._backend.factorisation import compute_eigh
from .draws import ScoredDraws

# In more dimensions than this, each coordinate is only standardised.
MAX_WHITENED_DIMENSION = 128
# Whitened values are clipped to this, so that products of several of them are finite in float32.
_CLIP_BOUND = 1e6
# The rounding error of a float32 correlation matrix's eigenvalues, for each dimension.
_EIGENVALUE_FLOOR = 2e-6


class Whitening(NamedTuple):
    mean: Float[AnyArray, " d"]
    sd: Float[AnyArray, " d"]
    varying: Float[AnyArray, " d"]
    """0 for a coordinate that is constant in the whole sample, whose scores are ignored; else 1."""
    point_matrix: Float[AnyArray, "d d"] | None
    """The inverse square root of the correlation matrix."""
    score_matrix: Float[AnyArray, "d d"] | None
    """The square root of the correlation matrix."""

    def standardise_draws(self, draws: ScoredDraws) -> ScoredDraws:
        """Shift and scale each coordinate, but leave the correlations."""
        points = _clip_to_bound((draws.points - self.mean[:, None]) / self.sd[:, None])
        scores = _clip_to_bound(draws.scores * (self.sd * self.varying)[:, None])
        return ScoredDraws(points, scores, draws.weights)

    def whiten_draws(self, draws: ScoredDraws) -> ScoredDraws:
        draws = self.standardise_draws(draws)
        if self.point_matrix is None or self.score_matrix is None:
            return draws
        points = _clip_to_bound(self.point_matrix @ draws.points)
        return ScoredDraws(points, self.score_matrix @ draws.scores, draws.weights)


def fit_whitening(
    draws: ScoredDraws,
    probabilities: Float[AnyArray, " n"],
    scale: Float[AnyArray, " d"],
    varying: Float[AnyArray, " d"],
) -> Whitening:
    """Whiten `draws` under `probabilities`. A rough `scale` keeps their squares in range."""
    xp = draws.xp
    dimension = len(scale)
    mean = draws.points @ probabilities
    scaled = Whitening(mean, scale, varying, None, None).standardise_draws(draws)
    # By the Cramer-Rao bound, the density is at least as wide as the inverse of its scores' mean
    # square, however little a chain has moved. A flat density would give an infinite bound.
    variances = xp.square(scaled.points) @ probabilities
    information = xp.square(scaled.scores) @ probabilities
    variances = xp.maximum(variances, xp.where(information > 1e-12, 1 / information, 0))
    sd = xp.sqrt(xp.where(variances > 1e-14, variances, 1))
    if dimension > MAX_WHITENED_DIMENSION:
        return Whitening(mean, sd * scale, varying, None, None)
    weighted = scaled.points / sd[:, None] * xp.sqrt(probabilities)[None]
    correlations = xp.where(xp.eye(dimension, dtype=bool), 1, weighted @ weighted.T)
    # Unlike a Cholesky factorisation, this cannot fail on a matrix that rounding made indefinite.
    eigenvalues, eigenvectors = compute_eigh(correlations)
    roots = xp.sqrt(xp.abs(eigenvalues) + _EIGENVALUE_FLOOR * dimension)[None]
    return Whitening(
        mean,
        sd * scale,
        varying,
        point_matrix=(eigenvectors / roots) @ eigenvectors.T,
        score_matrix=(eigenvectors * roots) @ eigenvectors.T,
    )


def _clip_to_bound(values: Float[AnyArray, "d n"]) -> Float[AnyArray, "d n"]:
    return values.clip(-_CLIP_BOUND, _CLIP_BOUND)
