"""The constants of the default method, and the array shapes that follow from them."""

from typing import NamedTuple

import numpy as np

from ..._backend.arrays import ceil_div, round_up_to_bucket
from ..._backend.config import BackendConfig
from ..._statistics.resampling import count_halving_levels
from ..._summary.summary import FINE_SUMMARY, ROUGH_SUMMARY, STANDARD_SUMMARY, SummaryConfig


class AutoConfig(NamedTuple):
    """The defaults are those of `effort="balanced"`. None depends on the scale of the kernel."""

    summary: SummaryConfig = STANDARD_SUMMARY
    """For chunks and shards, whose errors add up, so that they need more care than a pool."""

    block_size: int = 16
    """Points that are halved together on the way to the pool. Time grows in proportion."""
    landmark_count: int = 320
    """Points at which the pool's error is measured against the whole input."""
    oversampling: int = 10
    """The most pool points for each coreset point. A larger pool gains only a few percent."""
    min_pool_limit: int = 5120
    """Small coresets may have a pool this large whatever their size, as it costs little."""
    max_pool_limit: int = 10240
    """The Gram matrix takes 4 bytes for each pair of pool points: here, 420 MB."""
    high_dimension: int = 128
    """Above this, the Gram matrix is most of the time, so `min_pool_limit` is halved."""

    max_single_part_size: int = 2048
    """Swaps take time quadratic in the size, so larger coresets are built in parts."""
    max_part_size: int = 1024
    size_times_part_size: int = 2**22
    """Parts shrink as the coreset grows, which holds the time level."""

    evaluation_budget: float = 900
    """Entries of the Gram matrix that the swaps may read, for each draw up to 4^8."""
    min_round_count: int = 28
    """Feedback needs about this many rounds to build up and settle."""
    max_round_count: int = 256
    """The budget buys no more than this, as the gain is then a percent or two."""
    low_cost_threshold: int = 2**21
    """If a round reads no more entries than this, `min_round_count` is doubled."""
    small_input_budget: int = 7 * 2**27
    """n draws get this / n^2 rounds, up to n. They cost little, and good coresets are rarer."""
    dense_ratio: int = 16
    """With fewer draws for each point, a coreset in parts errs far less than the draws do."""
    dense_round_count: int = 10
    """Its rounds then fall in proportion, down to this many."""

    candidates_per_slot: int = 4
    """Replacements that each coreset point is offered in a round."""
    swaps_per_step: int = 8
    """Swaps whose subsets are compared in one step. It errs 3% more than one, in far fewer."""
    slots_per_step: int = 16
    """A round's chain has one step for this many slots, as few swaps of a long chain are kept."""
    min_step_count: int = 4
    """Uphill swaps need a few steps to cancel each other."""
    max_step_count: int = 16
    """Each step costs a GPU several launches."""
    feedback_gain: float = 0.5
    """The part of a round's error that is added to the feedback."""
    feedback_duration: float = 1 / 4
    """How long feedback lasts, as a part of all the rounds."""
    max_feedback_round_count: int = 50
    """Feedback that lasts longer overshoots."""
    settling_fraction: float = 0.07
    """The final part of the rounds, which has no feedback."""
    first_search_weight: float = 0.02
    """The part of the error that guides the first candidates. It doubles in each round.

    The error is at first so large that all slots would ask for the same few points.
    """

    def count_steps(self, slot_count: int) -> int:
        return int(
            np.clip(slot_count // self.slots_per_step, self.min_step_count, self.max_step_count)
        )

    def get_pool_limit(self, capacity: int, dimension: int) -> int:
        """The most points in the pool for a coreset of up to `capacity` points."""
        limit = self.oversampling * capacity
        if capacity > self.max_single_part_size:
            return min(limit, self.max_pool_limit * ceil_div(capacity, self.max_part_size))
        min_limit = self.min_pool_limit // (2 if dimension > self.high_dimension else 1)
        return min(max(limit, min_limit), self.max_pool_limit)


AUTO_CONFIGS = {
    "fast": AutoConfig(
        summary=ROUGH_SUMMARY,
        block_size=8,
        landmark_count=64,
        oversampling=4,
        min_pool_limit=1024,
        evaluation_budget=32,
        min_round_count=8,
        max_round_count=32,
        low_cost_threshold=0,
        small_input_budget=0,
        max_step_count=32,
    ),
    "balanced": AutoConfig(),
    "best": AutoConfig(
        summary=FINE_SUMMARY,
        block_size=64,
        landmark_count=1024,
        oversampling=64,
        min_pool_limit=16384,
        max_pool_limit=16384,
        evaluation_budget=40000,
        min_round_count=128,
        max_round_count=2048,
        low_cost_threshold=0,
        dense_round_count=128,
        max_step_count=64,
    ),
}


class SelectionShape(NamedTuple):
    """The static shapes of the selection, which nearby n and sizes share."""

    part_count: int
    slot_count: int
    """The most coreset points in a part."""
    part_length: int
    """Pool points in a part, with padding."""
    level_count: int
    """Halvings from a part of the pool to its candidate."""
    round_count: int


def plan_selection(
    config: AutoConfig,
    backend: BackendConfig,
    *,
    capacity: int,
    pool_length: int,
    draw_count: int,
) -> SelectionShape:
    draw_count = round_up_to_bucket(draw_count)
    part_count = 1
    if capacity > config.max_single_part_size:
        part_size = min(config.size_times_part_size // capacity, config.max_part_size)
        part_count = ceil_div(capacity, max(part_size, backend.min_part_size))
    slot_count = config.swaps_per_step * ceil_div(capacity, part_count * config.swaps_per_step)
    length = 64 * ceil_div(pool_length, 64 * part_count)

    round_count = _count_rounds(config, draw_count, entry_count=pool_length * slot_count)
    if part_count == 1:
        round_count = max(round_count, min(config.small_input_budget // draw_count**2, length))
    else:
        dense_count = round_count * draw_count // (config.dense_ratio * capacity)
        round_count = min(max(dense_count, config.dense_round_count), round_count)
    return SelectionShape(
        part_count=part_count,
        slot_count=slot_count,
        # Rows whose length is a multiple of a large power of two collide in a CPU's cache.
        part_length=length + 32,
        level_count=max(count_halving_levels(length, slot_count), 1),
        round_count=round_count,
    )


def _count_rounds(config: AutoConfig, draw_count: int, entry_count: int) -> int:
    """For rounds that each read `entry_count` entries of the Gram matrix."""
    budget = config.evaluation_budget * min(draw_count, 256 * draw_count**0.5)
    affordable_count = round_up_to_bucket(int(budget / entry_count), finest=1)
    min_count = config.min_round_count * (2 if entry_count <= config.low_cost_threshold else 1)
    return min(max(affordable_count, min_count), config.max_round_count)
