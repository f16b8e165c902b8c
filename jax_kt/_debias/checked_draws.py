"""The subset of a sample on which the checks of a fit are computed."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from .._backend.arrays import AnyArray, get_array_namespace
from .draws import ScoredDraws
from .whitening import Whitening

# Fewer draws than this give too little evidence for any check.
MIN_CHECKED_DRAW_COUNT = 20
# The sample's rows are divided into this many consecutive periods, to measure their dependence.
PERIOD_COUNT = 64


class CheckedDraws(NamedTuple):
    """Draws before and after debiasing, in the order of the sample's rows."""

    draws: ScoredDraws
    """Their weights are the probabilities that the fit started from."""
    whitening: Whitening
    """Fitted to those probabilities."""
    probabilities: Float[AnyArray, " n"]
    """The same draws' probabilities after the fit."""
    is_distinct: Bool[AnyArray, " n"]
    """False for burn-in, for a draw of weight zero, and for a repeat of the previous draw."""
    periods: Int[AnyArray, " n"]

    def estimate_effective_sizes(self, values: Float[AnyArray, "m n"]) -> Float[AnyArray, " m"]:
        """That of each row's mean, taking its sums over the periods for an autoregression."""
        xp = self.draws.xp
        prior = self.draws.weights
        offsets = values - (values @ prior)[:, None]
        is_in_period = self.periods[:, None] == np.arange(PERIOD_COUNT, dtype=np.int32)[None]
        sums = offsets @ xp.where(is_in_period, prior[:, None], 0)
        variances = xp.square(sums).sum(axis=1) + 1e-20
        correlations = xp.maximum((sums[:, 1:] * sums[:, :-1]).sum(axis=1) / variances, 0)
        return (xp.square(offsets) @ prior) / variances * (1 - correlations) / (1 + correlations)


def compute_sd(
    values: Float[AnyArray, "m n"], probabilities: Float[AnyArray, " n"]
) -> Float[AnyArray, " m"]:
    return ((values - (values @ probabilities)[:, None]) ** 2 @ probabilities + 1e-12) ** 0.5


def count_distinct(values: Shaped[AnyArray, "m n"]) -> Float[AnyArray, " m"]:
    """The number of distinct values in each row."""
    ascending = get_array_namespace(values).sort(values, axis=1)
    return 1 + (ascending[:, 1:] > ascending[:, :-1]).sum(axis=1, dtype=np.float32)
