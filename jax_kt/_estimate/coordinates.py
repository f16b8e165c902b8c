"""The coordinate systems in which a surrogate may see the draws."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._statistics.whitening import Whitening, fit_whitening

# Wider samples are reduced to this many principal components.
_MAX_DIMENSION = 256
# Whitening is a candidate if the principal standard deviations differ by more than this factor.
_MIN_CONDITION_NUMBER = 1.5
# The logarithm of a positive column is a candidate if the column is more skewed than this.
_MIN_SKEWNESS = 0.3


class Coordinates(NamedTuple):
    """A map from rows of the sample to the inputs of a kernel.

    Attributes:
        log_mask: The columns that are replaced by their logarithms first.
        is_whitened: Whether the result is decorrelated. Otherwise it keeps the sample's columns.
    """

    log_mask: Bool[np.ndarray, " d"]
    whitening: Whitening
    is_whitened: bool

    def transform_rows(self, rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n dimension"]:
        rows = _apply_logarithm(rows, self.log_mask)
        if self.is_whitened:
            return self.whitening.whiten_rows(rows)
        return self.whitening.standardise_rows(rows)


def list_coordinates(
    rows: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"]
) -> list[Coordinates]:
    """The distinct candidates for a pilot sample. The first takes no logarithm."""
    log_masks = [np.zeros(rows.shape[1], bool)]
    is_positive = rows.min(axis=0) > 0
    skewness = _compute_skewness(rows, weights)
    log_skewness = _compute_skewness(_apply_logarithm(rows, is_positive), weights)
    log_mask = is_positive & (skewness > _MIN_SKEWNESS) & (abs(log_skewness) < 0.9 * skewness)
    if log_mask.any():
        log_masks.append(log_mask)

    candidates = []
    for log_mask in log_masks:
        whitening = fit_whitening(_apply_logarithm(rows, log_mask), weights, _MAX_DIMENSION)
        is_wide = rows.shape[1] > _MAX_DIMENSION
        condition_number = whitening.singular_values[0] / whitening.singular_values[-1]
        if is_wide:
            # Principal components at their relative sizes stand in for the columns.
            common_size = np.sqrt(np.mean(whitening.singular_values**2))
            sizes = np.full_like(whitening.singular_values, common_size)
            projection = whitening._replace(singular_values=sizes)
            candidates.append(Coordinates(log_mask, projection, is_whitened=True))
        else:
            candidates.append(Coordinates(log_mask, whitening, is_whitened=False))
        if condition_number > _MIN_CONDITION_NUMBER:
            candidates.append(Coordinates(log_mask, whitening, is_whitened=True))
    return candidates


def _apply_logarithm(
    rows: Float[np.ndarray, "n d"], log_mask: Bool[np.ndarray, " d"]
) -> Float[np.ndarray, "n d"]:
    if not log_mask.any():
        return rows
    # A draw outside the pilot sample may be zero or negative.
    return np.log(np.maximum(rows, np.finfo(float).tiny), out=rows.copy(), where=log_mask)


def _compute_skewness(
    rows: Float[np.ndarray, "n d"], weights: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " d"]:
    deviations = rows - weights @ rows
    deviations /= np.maximum(abs(deviations).max(axis=0), np.finfo(float).tiny)
    squares = deviations**2
    return weights @ (squares * deviations) / np.maximum(weights @ squares, 1e-100) ** 1.5
