"""Summaries: a few points that represent many, and that can be joined and summarised again."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._backend.arrays import ceil_div
from .._backend.config import BackendConfig
from .._backend.xla_workarounds import make_indices
from .._linalg.gram_operator import GramOperator
from .._linalg.products import sum_kernel_columns
from .._statistics.resampling import Slots, count_halving_levels
from .landmarks import Landmarks
from .measure import Measure
from .subset import (
    WeightedSubset,
    arrange_for_halving,
    halve_slots,
    make_fixed_permutation,
    subtract_slots,
)


class SummaryConfig(NamedTuple):
    block_size: int
    """Points that are halved together."""
    landmark_count: int
    oversampling: int
    """The most summary points for each coreset point,"""
    min_length: int
    """unless that is fewer than this."""
    allows_rough_pass: bool = True
    """Whether chunks may get a longer but rougher summary instead, which takes less time."""

    def get_max_length(self, size: int, piece_count: int = 1) -> int:
        """The most points to keep of each of `piece_count` equal pieces, to select `size`."""
        total = max(self.oversampling * size, self.min_length)
        return max(ceil_div(total, piece_count), 4 * self.landmark_count)


ROUGH_SUMMARY = SummaryConfig(block_size=8, landmark_count=64, oversampling=6, min_length=1024)
STANDARD_SUMMARY = SummaryConfig(
    block_size=64, landmark_count=512, oversampling=24, min_length=8192
)
FINE_SUMMARY = SummaryConfig(
    block_size=64, landmark_count=1024, oversampling=64, min_length=16384, allows_rough_pass=False
)


def summarise_measure(
    backend: BackendConfig,
    key: PRNGKeyArray,
    measure: Measure,
    max_length: int,
    config: SummaryConfig = STANDARD_SUMMARY,
    *,
    piece_index: ArrayLike = 0,
    is_rough: Bool[Array, ""] | None = None,
    operator: GramOperator | None = None,
) -> WeightedSubset:
    """About `max_length` points or fewer. Summaries with different `piece_index` are independent.

    One that `is_rough` is corrected at few landmarks, which will do if many are to be joined.
    A caller that has the measure's `operator` passes it, so that its features are computed once.
    """
    input_subset = WeightedSubset.from_measure(measure)
    level_count = count_halving_levels(len(measure), max_length)
    if level_count == 0:
        return input_subset
    if operator is None:
        operator = GramOperator(measure.kernel, measure.points, backend)
    block_size = min(config.block_size, max_length)
    slots = arrange_for_halving(
        input_subset,
        block_size=block_size,
        level_count=level_count,
        has_even_weights=measure.has_even_weights,
        backend=backend,
    )
    key = jax.random.fold_in(key, piece_index)
    slots = halve_slots(key, operator, slots, block_size=block_size, level_count=level_count)
    order = make_fixed_permutation(len(slots.indices))
    slots = Slots(slots.indices[order], slots.weights[order])

    correct_slots = partial(correct_at_landmarks, operator, input_subset.corrected_weights, slots)
    if is_rough is None:
        return correct_slots(config.landmark_count)
    return lax.cond(
        is_rough,
        partial(correct_slots, ROUGH_SUMMARY.landmark_count),
        partial(correct_slots, config.landmark_count),
    )


def correct_at_landmarks(
    operator: GramOperator, target_weights: Float[Array, " n"], slots: Slots, landmark_count: int
) -> WeightedSubset:
    """`slots`, with signed weights whose embedding equals the target's at their first points."""
    landmarks = Landmarks.from_indices(operator, slots.indices[:landmark_count])
    errors = sum_kernel_columns(
        operator,
        landmarks.indices,
        make_indices(len(target_weights)),
        subtract_slots(target_weights, slots),
    )
    corrected_weights = (
        jnp.asarray(slots.weights).at[: len(errors)].add(landmarks.fit_weights(errors))
    )
    return WeightedSubset(slots.indices, slots.weights, corrected_weights)
