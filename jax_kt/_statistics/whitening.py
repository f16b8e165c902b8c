"""Standardisation and whitening of weighted rows, in NumPy."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# Coordinates are clipped here, so that one extreme draw cannot dominate a fit or overflow.
_CLIP_BOUND = 100
# A direction with a smaller standard deviation holds only the rounding of collinear columns.
_MIN_SINGULAR_VALUE = 1e-5


class Whitening(NamedTuple):
    """An affine map to coordinates of mean 0 and variance 1.

    Attributes:
        scale: Each column's standard deviation, or infinity for a constant column.
        singular_values: The standard deviation of the standardised rows along each of `axes`.
    """

    centre: Float[np.ndarray, " d"]
    scale: Float[np.ndarray, " d"]
    axes: Float[np.ndarray, "d rank"]
    singular_values: Float[np.ndarray, " rank"]

    def standardise_rows(self, rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """Scale each column separately."""
        standardised = rows - self.centre
        standardised /= self.scale
        return standardised.clip(-_CLIP_BOUND, _CLIP_BOUND, out=standardised)

    def whiten_rows(self, rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n rank"]:
        """Uncorrelated coordinates along the principal axes."""
        whitened = self.standardise_rows(rows) @ (self.axes / self.singular_values)
        return whitened.clip(-_CLIP_BOUND, _CLIP_BOUND, out=whitened)


def fit_whitening(
    rows: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"], max_rank: int
) -> Whitening:
    """Fit to `rows`, whose positive `weights` sum to 1. At least one axis is kept."""
    # An extreme outlier would otherwise set the scale.
    lower, upper = np.quantile(rows, [0.01, 0.99], 0, method="inverted_cdf", weights=weights)
    margin = np.where(upper > lower, 10 * (upper - lower), np.inf)
    rows = rows.clip(lower - margin, upper + margin)

    # Relative to the first row and the range, constant columns are 0 and no square overflows.
    ranges = np.maximum(np.ptp(rows, axis=0), np.finfo(float).tiny)
    relative = (rows - rows[0]) / ranges
    mean = weights @ relative
    sd = np.sqrt(weights @ (relative - mean) ** 2)
    weighted = np.sqrt(weights)[:, None] * (relative - mean) / np.where(sd > 0, sd, 1)

    if len(weighted) > weighted.shape[1]:
        _, variances, axes = np.linalg.svd(weighted.T @ weighted, hermitian=True)
        singular_values = np.sqrt(variances)
    else:
        _, singular_values, axes = np.linalg.svd(weighted, full_matrices=False)
    rank = np.clip(np.sum(singular_values > _MIN_SINGULAR_VALUE), 1, max_rank)
    return Whitening(
        centre=rows[0] + ranges * mean,
        scale=np.where(sd > 0, ranges * sd, np.inf),
        axes=axes[:rank].T,
        singular_values=np.maximum(singular_values[:rank], _MIN_SINGULAR_VALUE),
    )
