"""KT-swap: replace each coreset point in turn by the point that lowers the MMD most."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._backend.xla_workarounds import gather_in_bounds, gather_one_each, make_indices
from .._kernels.base import Columns
from .._linalg.gram_operator import GramOperator
from .._linalg.products import sum_kernel_columns
from .._statistics.resampling import compute_max_multiplicities

# The progress bar, which needs a known total, advances once for this many tiles of slots.
_TILES_PER_SEGMENT = 4
# A step evaluates the kernel twice, so each unrolled copy takes long to compile.
_MAX_UNROLL = 4


class _Coreset(NamedTuple):
    indices: Int[Array, "lanes size"]
    errors: Float[Array, "lanes width"]
    """At each point, the kernel summed over the coreset, less the target for that sum."""


class _SwapState(NamedTuple):
    indices: Int[Array, " slots"]
    """The point in each slot, lane after lane."""
    next_slots: Int[Array, " lanes"]
    """The first undecided slot of each lane's block."""
    marginal_costs: Float[Array, "lanes width"]
    """Half the growth in (size x MMD)^2 from adding each point to its block's coreset."""
    remaining_multiplicities: Int[Array, "lanes width"]


class _Swap(NamedTuple):
    """The point `new` replaces the point `old`, which may be the same, in `slot`."""

    slot: Int[Array, " lanes"]
    old: Int[Array, " lanes"]
    new: Int[Array, " lanes"]


class _SwapProblem(NamedTuple):
    """What stays constant while the slots are visited."""

    operator: GramOperator
    columns: Columns
    """The points of each lane."""
    diagonal: Float[Array, " n"]
    initial_indices: Int[Array, " slots"]
    lanes_per_block: int | Int[Array, ""]
    first_lanes: Int[Array, " lanes"]
    """The first lane of each lane's block."""
    end_slots: Int[Array, " lanes"]
    """The slot after the last one of each lane's block."""
    lookahead: int
    """The number of slots that one step examines."""

    def compute_block_minimum(self, values: Array) -> Array:
        """For each lane, the minimum of `values` over the lanes of its block."""
        if isinstance(self.lanes_per_block, int) and self.lanes_per_block == 1:
            return values
        return values.at[self.first_lanes].min(values)[self.first_lanes]


def run_kt_swap(
    operator: GramOperator,
    weights: Float[Array, " n"],
    candidates: Int[Array, "c lanes size"],
    *,
    unique: bool,
    errors: Float[Array, "c lanes width"] | None = None,
    lanes_per_block: int | Int[Array, ""] = 1,
) -> Int[Array, "lanes size"]:
    """In each block of lanes, refine the candidate that has the least MMD.

    `errors` are those of each candidate, as in `_Coreset`. Halving finds them on its way; for one
    lane, they can be measured here instead.
    """
    _, lane_count, size = candidates.shape
    if errors is None:
        best = _measure_best_candidate(operator, weights, candidates)
    else:
        best = _select_best_half(candidates, errors, lanes_per_block)
    max_multiplicities = compute_max_multiplicities(weights, lane_count * size, unique)
    return _swap_each_slot(operator, best, max_multiplicities, lanes_per_block)


def _measure_best_candidate(
    operator: GramOperator, weights: Float[Array, " n"], candidates: Int[Array, "c 1 size"]
) -> _Coreset:
    size = candidates.shape[2]
    all_indices = make_indices(len(operator))
    ones = jnp.ones(size, operator.dtype)
    target_weights = weights * (size / weights.sum())
    target = sum_kernel_columns(operator, all_indices, all_indices, target_weights)
    # A constant changes no comparison, and keeps the sum below from cancelling.
    centred_target = target - target.mean()

    def compute_loss(candidate: Array) -> Array:
        errors = sum_kernel_columns(operator, candidate, candidate, ones) - target[candidate]
        return jnp.sum(errors - centred_target[candidate])

    best = candidates[jnp.argmin(lax.map(compute_loss, candidates[:, 0]))]
    return _Coreset(best, (sum_kernel_columns(operator, all_indices, best[0], ones) - target)[None])


def _select_best_half(
    candidates: Int[Array, "c lanes size"],
    errors: Float[Array, "c lanes width"],
    lanes_per_block: int | Int[Array, ""],
) -> _Coreset:
    lane_count = candidates.shape[1]
    negative_ones = jnp.full(errors[0].size, -1, errors.dtype)
    signs = jax.vmap(lambda candidate: negative_ones.at[candidate].set(1))(candidates)
    losses = (signs.reshape(errors.shape) * errors).sum(axis=2)
    # Sum over each block by doubling, in an order that is the same in every run.
    for stride in 1 << np.arange((lane_count - 1).bit_length()):
        partners = np.minimum(np.arange(lane_count) ^ stride, lane_count - 1)
        losses += jnp.where(int(stride) < lanes_per_block, losses[:, partners], 0)
    best = jnp.argmin(losses, axis=0), jnp.arange(lane_count)
    return _Coreset(candidates[best], errors[best])


def _swap_each_slot(
    operator: GramOperator,
    coreset: _Coreset,
    max_multiplicities: Int[Array, " n"],
    lanes_per_block: int | Int[Array, ""],
) -> Int[Array, "lanes size"]:
    """The result of visiting each block's slots one by one, in fewer sequential steps.

    Most slots keep their points. So a step examines several slots of each block at once, and
    advances to the first of them that has a better point.
    """
    backend = operator.backend
    lane_count, width = coreset.errors.shape
    size = coreset.indices.shape[1]
    lanes = jnp.arange(lane_count, dtype=jnp.int32)
    first_lanes = (lanes // lanes_per_block * lanes_per_block).astype(jnp.int32)
    first_slots = first_lanes * size
    problem = _SwapProblem(
        operator=operator,
        columns=operator.gather_columns(_make_lane_indices(lane_count, width)),
        diagonal=operator.compute_diagonal(),
        initial_indices=coreset.indices.ravel().astype(jnp.int32),
        lanes_per_block=lanes_per_block,
        first_lanes=first_lanes,
        end_slots=(first_slots + lanes_per_block * size).astype(jnp.int32),
        lookahead=min(backend.swap_lookahead, size),
    )
    segment_length = _TILES_PER_SEGMENT * backend.decisions_per_tile
    segment_count = (lanes_per_block * size + segment_length - 1) // segment_length

    def run_segment(segment: Array, state: _SwapState) -> _SwapState:
        backend.report_progress("swapping", segment_count)
        segment_ends = jnp.minimum(first_slots + (segment + 1) * segment_length, problem.end_slots)
        return lax.while_loop(
            lambda state: jnp.any(state.next_slots < segment_ends),
            partial(_make_swaps, problem),
            state,
        )

    remaining = max_multiplicities.at[problem.initial_indices].add(-1)
    state = _SwapState(
        indices=problem.initial_indices,
        next_slots=first_slots,
        marginal_costs=coreset.errors + problem.diagonal.reshape(lane_count, width) / 2,
        remaining_multiplicities=remaining.reshape(lane_count, width),
    )
    return lax.fori_loop(0, segment_count, run_segment, state).indices.reshape(lane_count, size)


def _make_swaps(problem: _SwapProblem, state: _SwapState) -> _SwapState:
    """An accelerator waits for the host at each test for the end, so one serves many steps."""
    step_count = problem.operator.backend.unroll

    def take_step(state: _SwapState, _: None) -> tuple[_SwapState, _Swap]:
        swap, old_row = _find_next_swap(problem, state)
        return _account_for_swap(problem, state, swap, old_row), swap

    state, swaps = lax.scan(
        take_step, state, length=step_count, unroll=min(step_count, _MAX_UNROLL)
    )
    changed_slots = jnp.where(swaps.new == swaps.old, len(state.indices), swaps.slot)
    indices = state.indices.at[changed_slots].set(
        swaps.new, mode="drop", wrap_negative_indices=False
    )
    return state._replace(indices=indices)


def _find_next_swap(
    problem: _SwapProblem, state: _SwapState
) -> tuple[_Swap, Float[Array, "lanes width"]]:
    """The first improvement among the next slots, and the kernel's row for its old point."""
    operator = problem.operator
    lane_count, width = state.marginal_costs.shape

    # The best replacement for each of the next slots, if the slots before it stay as they are.
    all_offsets = np.arange(problem.lookahead, dtype=np.int32)
    slots = state.next_slots[:, None] + all_offsets[None]
    points = problem.initial_indices.at[slots].get(mode="clip", wrap_negative_indices=False)
    rows = operator.compute_rows(points, problem.columns)
    entry_costs = jnp.where(state.remaining_multiplicities > 0, state.marginal_costs, jnp.inf)
    lane_minima = operator.backend.find_row_minima(entry_costs[:, None] - rows)
    min_costs = problem.compute_block_minimum(lane_minima.values)
    current_costs = gather_in_bounds(state.marginal_costs.ravel() - problem.diagonal, points)
    improves = (min_costs < current_costs) & (slots < problem.end_slots[:, None])

    # If no slot improves, the last one swaps its point for itself.
    offsets = jnp.where(improves, all_offsets[None], all_offsets[-1]).min(axis=1)
    old = gather_one_each(points, offsets)

    # Each lane has a best point. The first of those that attain the block's minimum is chosen.
    lane_best = jnp.arange(lane_count, dtype=jnp.int32) * width + lane_minima.find_indices(offsets)
    attains_minimum = gather_one_each(lane_minima.values == min_costs, offsets)
    max_index = lane_count * width - 1
    best = problem.compute_block_minimum(jnp.where(attains_minimum, lane_best, max_index))
    new = jnp.where(gather_one_each(improves, offsets), best, old)
    return _Swap(state.next_slots + offsets, old, new), gather_one_each(rows, offsets)


def _account_for_swap(
    problem: _SwapProblem, state: _SwapState, swap: _Swap, old_row: Float[Array, "lanes width"]
) -> _SwapState:
    """Update all of `state` but its indices, which `_make_swaps` writes for many swaps at once."""
    new_row = problem.operator.compute_rows(swap.new[:, None], problem.columns)[:, 0]
    change = jnp.where((swap.new == swap.old)[:, None], 0, new_row - old_row)
    all_indices = _make_lane_indices(*old_row.shape)
    freed = (all_indices == swap.old[:, None]).astype(jnp.int32)
    taken = (all_indices == swap.new[:, None]).astype(jnp.int32)
    return state._replace(
        next_slots=jnp.minimum(swap.slot + 1, problem.end_slots),
        marginal_costs=state.marginal_costs + change,
        remaining_multiplicities=state.remaining_multiplicities + freed - taken,
    )


def _make_lane_indices(lane_count: int, width: int) -> Int[Array, "lanes width"]:
    return jnp.arange(lane_count * width, dtype=jnp.int32).reshape(lane_count, width)
